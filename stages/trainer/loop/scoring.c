#include "scoring.h"

#include "reward/reward.h"
#include "stages/trainer/commands/generate/base_model.h"
#include "stages/trainer/commands/generate/printing.h"
#include "stages/trainer/startup/startup.h"
#include "wire/events.h"
#include "wire/prompts.h"

typedef struct {
    int64_t records, tokens, unfinished;
    double total;
    json_t *parts; /* their sums, by name */
} score_sums;

typedef struct {
    stage *stage;
    const char *lines; /* of wire/prompts.h, in the loader's segment */
    int64_t bytes;
    int64_t count, longest; /* of the prompts; of a prompt and its answer */
    reward *reward;
    inference_session session;
    completer completer;
    const char *whose; /* answers are being scored */
    score_sums sums;
} scoring;

typedef bool line_visitor(scoring *self, json_t *line, error *err);

static bool each_line(scoring *self, line_visitor *visit, error *err) {
    bool ok = true;
    for (const char *at = self->lines, *end = at + self->bytes, *newline; ok && at < end; at = newline + 1) {
        newline = memchr(at, '\n', (size_t)(end - at));
        json_t *line = newline ? json_loadb(at, (size_t)(newline - at), JSON_ALLOW_NUL, NULL) : NULL;
        if (!json_get_text(line, "place"))
            return fail(err, ERR_INPUT, "the loader's prompts must be lines of JSON, each with a `place`");
        ok = visit(self, line, err);
        json_decref(line);
    }
    return ok;
}

static text_slice slice_of_json(const json_t *text) {
    return (text_slice){json_string_value(text), json_string_length(text)};
}

/* Every fault of the data is found before the weights are read. */
static bool check_line(scoring *self, json_t *line, error *err) {
    token_list ids = completer_ids_of(line);
    int64_t most = 0;
    const bool ok = reward_check_answer(self->reward, json_object_get(line, "answer"), err) &&
                    completer_count_tokens(&self->completer, (completer_prompt){&ids, .is_chat = true}, &most, err);
    self->count++;
    self->longest = MAX(self->longest, (int64_t)ids.count + most);
    free(ids.items);
    return ok || wrap(err, "%s", json_get_text(line, "place"));
}

static void tell_progress(void *context) {
    scoring *self = context;
    stage_progress(self->stage, 0, "scoring %s answer %" PRId64 " of %" PRId64, self->whose, self->sums.records + 1,
                   self->count);
}

static bool score_completion(const completion *made, void *context, error *err) {
    scoring *self = context;
    score_sums *sums = &self->sums;
    json_t *text = completion_text(self->session.tokenizer, &made->ids), *part;
    const reward_sample sample = {json_object_get(made->note, "record"), json_object_get(made->note, "answer"),
                                  slice_of_json(text)};
    reward_value value;
    const bool ok =
        made->fault ? fail(err, ERR_INPUT, "%s", made->fault) : reward_score(self->reward, &sample, &value, err);
    json_decref(text);
    if (!ok)
        return wrap(err, "scoring %s answer to %s", self->whose, json_get_text(made->note, "place"));
    const char *name;
    json_object_foreach (value.parts, name, part)
        json_object_set_new(
            sums->parts, name,
            json_figure(json_number_value(json_object_get(sums->parts, name)) + json_number_value(part)));
    json_decref(value.parts);
    sums->total += value.total;
    sums->tokens += (int64_t)made->ids.count;
    sums->unfinished += made->stopped != STOP_TOKEN;
    sums->records++;
    tell_progress(self);
    return true;
}

static bool add_line(scoring *self, json_t *line, error *err) {
    return completer_add_line(&self->completer, line, err);
}

static void add_figures(const score_sums *sums, const char *prefix, json_t *report) {
    const double count = (double)sums->records;
    const char *name;
    json_t *part, *means = json_object();
    json_object_foreach (sums->parts, name, part)
        json_object_set_new(means, name, json_figure(json_number_value(part) / count));
    json_object_set_new(report, path_format("%sscore", prefix).text, json_figure(sums->total / count));
    if (json_object_size(means))
        json_object_set(report, path_format("%sparts", prefix).text, means);
    json_object_set_new(report, path_format("%scompletion_tokens", prefix).text,
                        json_figure((double)sums->tokens / count));
    json_object_set_new(report, path_format("%sunfinished", prefix).text, json_integer(sums->unfinished));
    json_decref(means);
}

/* Scores the session's model on the device, and closes both. */
static bool score_model(scoring *self, device *on, const char *prefix, json_t *report, error *err) {
    inference *running = &self->session.model;
    self->whose = *prefix ? "the base's" : "the model's";
    self->sums = (score_sums){.parts = json_object()};
    json_object_clear(self->completer.occurrences);
    stage_progress(self->stage, 0, "loading the weights");
    if (!inference_load(running, on, MIN(self->longest, inference_context(running)), err))
        return false;
    tell_progress(self);
    if (!each_line(self, add_line, err) || !completer_finish(&self->completer, err))
        return false;
    add_figures(&self->sums, prefix, report);
    json_decref(self->sums.parts);
    completer_release(&self->completer);
    inference_close(running);
    return true;
}

static bool check_layout(const trainer *t, error *err) {
    const layout_settings *given = &t->settings.layout;
    const struct {
        const char *key;
        bool is_set;
    } keys[] = {{"tensor_parallel", given->tensor_parallel > 1},
                {"replicas", t->stage->processes > 1},
                {"zero", given->zero > 0},
                {"remote", t->settings.remote.endpoints.count > 0},
                {"device_memory", given->device_memory != NULL},
                {"chunk_tokens", given->chunk_tokens > 0},
                {"offload", given->offload != OFFLOAD_NONE && given->offload != OFFLOAD_AUTO},
                {"offload_embedding",
                 given->offload_embedding != TABLE_ON_DEVICE && given->offload_embedding != TABLE_HOME_AUTO}};
    for (size_t i = 0; i < COUNT(keys); i++)
        if (keys[i].is_set)
            return fail_key(err, keys[i].key, "does not apply to a score, for which one process holds the whole model");
    return true;
}

static bool find_prompts(scoring *self, error *err) {
    self->bytes = json_get_integer(stage_fact(self->stage, "data"), PROMPTS_BYTES_KEY, 0);
    segment *loader = &stage_port(self->stage, "batches")->peers[0].memory;
    self->lines = self->bytes > 0 ? segment_view(loader, 0, self->bytes) : NULL;
    return self->lines ||
           fail(err, ERR_INPUT, "a score needs prompts, and this loader's fact `data` has no valid " PROMPTS_BYTES_KEY);
}

/* Only the stop ids come from the model's generation settings, so that two models are asked alike. */
static bool prepare(scoring *self, trainer *t, error *err) {
    const json_t *flags = t->stage->arguments;
    const reward_settings rewarding = {json_get_text(flags, "score"), json_get_text(flags, "program"),
                                       json_get_figure(flags, "program_timeout"), tell_progress, self};
    self->session.model = (inference){t->source, t->architecture, .tuning = model_source_tuning(&t->source)};
    self->completer = (completer){&self->session, .most_tokens = json_get_integer(flags, "tokens", USUAL_CHAT_TOKENS),
                                  .seed = t->settings.seed, .take = score_completion, .context = self};
    sampling *rules = &self->completer.rules;
    if (!reward_open(&rewarding, &self->reward, err) || !find_prompts(self, err) ||
        !trainer_open_tokenizer(t, &self->session.tokenizer, err) ||
        !session_read_sampling(&self->session, true, rules, err))
        return false;
    rules->temperature = json_get_figure(flags, "temperature");
    rules->top_k = 0;
    return each_line(self, check_line, err);
}

static bool check_prompt(scoring *self, json_t *line, error *err) {
    token_list ids = completer_ids_of(line);
    const bool ok =
        completer_count_tokens(&self->completer, (completer_prompt){&ids, .is_chat = true}, &(int64_t){0}, err);
    free(ids.items);
    return ok || wrap(err, "%s", json_get_text(line, "place"));
}

/* A base may have no rows for the tokens that the run added. */
static bool open_base(scoring *self, inference *base, error *err) {
    const inference tuned = self->session.model;
    if (!base_model_open(&tuned, base, err))
        return false;
    self->session.model = *base;
    const bool ok = each_line(self, check_prompt, err);
    self->session.model = tuned;
    return ok;
}

bool scoring_check(const trainer *t, error *err) {
    const inference outline = {t->source, t->architecture, .tuning = model_source_tuning(&t->source)};
    return check_layout(t, err) && session_check_generates(&outline, t->settings.model, err) &&
           (t->source.base.has_weights || t->source.base_seed >= 0 ||
            fail(err, ERR_INPUT, "%s has no weights; name a model's folder or a run", t->settings.model));
}

bool scoring_command(trainer *t, error *err) {
    static scoring self;
    static inference base;
    self.stage = t->stage;
    if (!prepare(&self, t, err))
        return false;
    bool has_base = json_get_flag(t->stage->arguments, "base") && base_model_exists(&self.session.model);
    if (has_base && !(has_base = open_base(&self, &base, err)))
        event_warn(t->stage, "there is no score for the base: %s", err->text);
    trainer_publish_export(t, &self.session.model.tuning);
    stage_ready(t->stage, NULL);
    const device_settings settings = t->placement.device->settings;
    json_t *report = json_build("{sI}", "records", self.count);
    device *on = t->placement.device;
    if (!score_model(&self, on, "", report, err))
        return false;
    self.session.model = base;
    if (has_base && !(device_open(settings, &on, err) && score_model(&self, on, "base_", report, err)))
        return false;
    stage_tell(t->stage, message_new("end", 0, json_build("{ss so}", "outcome", "finished", "report", report)));
    return true;
}
