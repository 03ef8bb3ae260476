#include "view.h"

#include <math.h>

#include "base/text.h"
#include "formats/run/scores_text.h"
#include "sample_text.h"
#include "step_text.h"
#include "tensor_text.h"

/* These keep a record's text within what display.c writes at once. metrics.jsonl has the rest. */
enum { SHOWN_KERNELS = 12, SHOWN_RECORDS = 5, PATH_BYTES = 400 };
enum { PROMPT_LINES = 3, PROMPT_BYTES = 400, ANSWER_LINES = 8, ANSWER_BYTES = 1200 };

static bool is(const json_t *record, const char *event) {
    return text_equal(json_get_text(record, "event"), event);
}

static const char *text_of(const json_t *record, const char *key) {
    const char *text = json_get_text(record, key);
    return text ? text : "?";
}

static int64_t whole(const json_t *record, const char *key) {
    return whole_number(json_get_figure(record, key));
}

void view_follow_step(view *self, double time, double step_seconds) {
    double seconds = self->timed_steps ? time - self->last_time : step_seconds;
    self->last_time = time;
    if (seconds >= 0) /* a plain mean at first, then one over the last 200 steps or so */
        self->seconds_a_step += (seconds - self->seconds_a_step) / (double)MIN(self->timed_steps + 1, 200);
    self->timed_steps++;
}

void view_free(view *self) {
    json_decref(self->validation);
    self->validation = NULL;
}

void view_follow(view *self, const json_t *record) {
    const bool is_validation = is(record, "eval") && text_equal(json_get_text(record, "split"), "valid");
    if (is_validation || is(record, "start"))
        view_free(self);
    if (is_validation)
        self->validation = json_incref((json_t *)record);
    if (is(record, "start"))
        *self = (view){.steps = whole(record, "steps"), .columns = self->columns};
    else if (is(record, "finish"))
        self->last_step = whole(record, "step");
    else if (is(record, "step"))
        view_follow_step(self, json_get_figure(record, "time"), json_get_figure(record, "step_seconds"));
    else if (is(record, "pause") || is(record, "continue") || is(record, "restart"))
        self->last_time = NAN; /* this gap says nothing about the steps to come */
}

static void add_name(const json_t *record, const char *key, size_t most_bytes, buffer *out) {
    add_shortened(out, text_of(record, key), strlen(text_of(record, key)), most_bytes);
}

/* For a record that has some of a step's figures. */
static void add_as_of_step(void (*add)(buffer *out, const step_line *line), const json_t *record, buffer *out) {
    step_line figures = {0};
    step_line_take(&figures, record);
    add(out, &figures);
    step_line_free(&figures);
}

/* ---- A record's first line ---- */

static void add_parameters(const json_t *record, buffer *out) {
    int64_t all = whole(record, "parameters"), trainable = whole(record, "trainable");
    if (json_is_number(json_object_get(record, "trainable")) && trainable != all && all > 0)
        buffer_print(out, "%s trainable of %s parameters (%.3g%%)", figure_count(trainable).text,
                     figure_count(all).text, 100 * (double)trainable / (double)all);
    else
        buffer_print(out, "%s parameters", figure_count(all).text);
    if (whole(record, "active_parameters"))
        buffer_print(out, ", %s active", figure_count(whole(record, "active_parameters")).text);
}

static void describe_start(const json_t *record, buffer *out) {
    int64_t done = whole(record, "step"), replicas = whole(record, "replicas"), threads = whole(record, "threads");
    if (done)
        buffer_print(out, "resuming after step %" PRId64 " of %" PRId64, done, whole(record, "steps"));
    else
        buffer_print(out, "training for %" PRId64 " steps", whole(record, "steps"));
    buffer_print(out, ": ");
    add_parameters(record, out);
    buffer_print(out, ", %" PRId64 " replica%s", replicas, replicas == 1 ? "" : "s");
    if (whole(record, "tensor_parallel") > 1)
        buffer_print(out, " of %" PRId64 " processes", whole(record, "tensor_parallel"));
    if (whole(record, "zero"))
        buffer_print(out, ", ZeRO-%" PRId64, whole(record, "zero"));
    if (!json_get_text(record, "plan") && json_get_text(record, "offload") &&
        !text_equal(json_get_text(record, "offload"), "none"))
        buffer_print(out, ", offload = %s", text_of(record, "offload"));
    if (json_get_text(record, "device"))
        buffer_print(out, ", %s", text_of(record, "device"));
    else
        buffer_print(out, " of %" PRId64 " thread%s, %s kernels", threads, threads == 1 ? "" : "s",
                     text_of(record, "kernels"));
    if (json_get_text(record, "precision"))
        buffer_print(out, ", %s", text_of(record, "precision"));
}

static void add_scores(const json_t *record, buffer *out) {
    if (json_object_get(record, "perplexity") && !json_object_get(record, "accuracy")) /* older runs have both */
        buffer_print(out, "  perplexity %.2f", json_get_figure(record, "perplexity"));
    if (json_object_get(record, "rmse"))
        buffer_print(out, "  rmse %.4g", json_get_figure(record, "rmse"));
    if (!isnan(json_get_figure(record, "pearson")))
        buffer_print(out, "  pearson %.4f", json_get_figure(record, "pearson"));
    step_text_add_share(out, "macro F1", json_get_figure(record, "macro_f1"));
    step_text_add_share(out, "micro F1", json_get_figure(record, "micro_f1"));
    add_as_of_step(step_text_add_scores, record, out);
}

static void describe_evaluation(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  ", whole(record, "step"));
    if (json_object_get(record, "best_step"))
        buffer_print(out, "test loss of step %" PRId64 ", the best,", whole(record, "best_step"));
    else
        buffer_print(out, "%s loss", text_of(record, "split"));
    buffer_print(out, " %.4f", json_get_figure(record, "loss"));
    add_scores(record, out);
}

static void describe_sample(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  sample", whole(record, "step"));
}

static void describe_spike(const json_t *record, buffer *out) {
    const char *task = json_get_text(record, "task");
    buffer_print(out, "step %" PRId64 "  loss spike%s%s: %.4f after %.4f; the update was %s", whole(record, "step"),
                 task ? " in " : "", task ? task : "", json_get_figure(record, "loss"),
                 json_get_figure(record, "previous"), json_get_flag(record, "skipped") ? "skipped" : "applied");
}

static void describe_restart(const json_t *record, buffer *out) {
    const char *stage = text_of(record, "stage"), *cause = text_of(record, "cause");
    buffer_print(out, "step %" PRId64 "  restart %" PRId64 ", %s: ", whole(record, "step"), whole(record, "count"),
                 json_get_flag(record, "rollback") ? "rolling back" : "in place");
    if (!text_starts(cause, stage) && !json_object_get(record, "host"))
        buffer_print(out, "%s: ", stage);
    buffer_print(out, "%s", cause);
}

static void describe_swap(const json_t *record, buffer *out) {
    const char *command = json_get_text(record, "command");
    if (json_get_flag(record, "added"))
        buffer_print(out, "step %" PRId64 "  %s added: %s", whole(record, "step"), text_of(record, "stage"),
                     text_of(record, "command"));
    else
        buffer_print(out, "step %" PRId64 "  %s swapped %s for %s", whole(record, "step"), text_of(record, "stage"),
                     json_get_flag(record, "in_place") ? "in place" : "at a checkpoint",
                     command ? command : "the shipped program");
}

static void describe_speed(const json_t *record, buffer *out) {
    static const char *const parts[] = {"step", "forward", "backward", "optimizer"};
    buffer_print(out, "median of %" PRId64 " steps:", whole(record, "measured_steps"));
    for (size_t i = 0; i < COUNT(parts); i++) {
        char key[32];
        snprintf(key, sizeof key, "%s_seconds", parts[i]);
        buffer_print(out, "  %s %.1f ms", parts[i], 1000 * json_get_figure(record, key));
    }
}

static void describe_serving(const json_t *record, buffer *out) {
    buffer_print(out, "serving layers %s of %" PRId64 " at %s: %s tokens/s forward, %s kernels, %s",
                 text_of(record, "layers"), whole(record, "model_layers"), text_of(record, "endpoint"),
                 figure_count(whole(record, "tokens_per_second")).text, text_of(record, "kernels"),
                 text_of(record, "precision"));
}

static void describe_served(const json_t *record, buffer *out) {
    const double seconds = json_get_figure(record, "seconds");
    buffer_print(out, "in %s: %s calls  %s tokens  %s refusals  busy %.0f%%  host %s", figure_seconds(seconds).text,
                 figure_count(whole(record, "calls")).text, figure_count(whole(record, "tokens")).text,
                 figure_count(whole(record, "refusals")).text, 100 * json_get_figure(record, "busy_seconds") / seconds,
                 figure_bytes(whole(record, "host_bytes")).text);
}

static void describe_server(const json_t *record, buffer *out) {
    buffer_print(out, "found the server %s, with layers %s", text_of(record, "endpoint"), text_of(record, "layers"));
}

static void describe_pause(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  %s", whole(record, "step"), is(record, "pause") ? "paused" : "continued");
}

static void describe_rollback(const json_t *record, buffer *out) {
    buffer_print(out, "back to step %" PRId64 "; the steps after it will come again", whole(record, "step"));
}

static void describe_inspection(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  inspected %zu tensors", whole(record, "step"),
                 json_array_size(json_object_get(record, "tensors")));
}

static void describe_experts(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  experts: a layer's busiest has %.2f times an even share, and %.1f%% are idle",
                 whole(record, "step"), json_get_figure(record, "peak_expert_load"),
                 100 * json_get_figure(record, "idle_expert_share"));
}

static void describe_profile(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  %.1f ms in kernels", whole(record, "step"),
                 1000 * json_get_figure(record, "seconds"));
}

static void describe_slow_path(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  slow path: %s, %.0f%% of the step", whole(record, "step"),
                 text_of(record, "kernel"), 100 * json_get_figure(record, "share"));
}

static void describe_checkpoint(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  saved %s (%s, %s)", whole(record, "step"), text_of(record, "path"),
                 text_of(record, "reason"), figure_bytes(whole(record, "bytes")).text);
}

static void describe_skip(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  skipped: %s", whole(record, "step"), text_of(record, "reason"));
}

static void describe_bad_record(const json_t *record, buffer *out) {
    buffer_print(out, "bad record: %s:%" PRId64 ": %s", text_of(record, "file"), whole(record, "line"),
                 text_of(record, "cause"));
}

static void describe_note(const json_t *record, buffer *out) {
    buffer_print(out, "%s", text_of(record, "message"));
}

static void describe_warning(const json_t *record, buffer *out) {
    buffer_print(out, "warning: %s", text_of(record, "message"));
}

static void describe_ending(const json_t *record, buffer *out) {
    if (is(record, "stopped") && !json_object_get(record, "weights_hash")) /* a block server's */
        buffer_print(out, "stopped");
    else
        buffer_print(out, "%s at step %" PRId64 "; weights_hash %s", text_of(record, "event"), whole(record, "step"),
                     text_of(record, "weights_hash"));
}

static void describe_finish(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  finishing early: %s", whole(record, "step"), text_of(record, "cause"));
}

static void describe_round(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  round of %" PRId64 " peer%s: %s rows, loss %.4f, sent %s",
                 whole(record, "step"), whole(record, "peers"), whole(record, "peers") == 1 ? "" : "s",
                 figure_count(whole(record, "rows")).text, json_get_figure(record, "loss"),
                 figure_bytes(whole(record, "sent_bytes")).text);
}

static void describe_swarm(const json_t *record, buffer *out) {
    buffer_print(out, "swarm: %s", text_of(record, "message"));
}

/* ---- The lines under a record's first. Each name in them has been made printable. ---- */

static void add_schedule(const json_t *record, buffer *out) {
    if (!json_object_get(record, "lr"))
        return;
    buffer_print(out, "\n  ");
    if (whole(record, "epochs"))
        buffer_print(out, "epochs = %" PRId64 ", ", whole(record, "epochs"));
    if (whole(record, "batch"))
        buffer_print(out, "batch = %" PRId64 ", ", whole(record, "batch"));
    buffer_print(out, "lr = %g, warmup = %" PRId64, json_get_figure(record, "lr"), whole(record, "warmup"));
    if (json_get_text(record, "eval_every")) {
        buffer_print(out, ", eval_every = ");
        add_name(record, "eval_every", SHOWN_NAME_BYTES, out);
    }
    if (json_get_text(record, "plan")) {
        buffer_print(out, "\n  to save memory: ");
        add_name(record, "plan", 256, out);
    }
}

static void add_passage(const json_t *text, const char *margin, size_t most_lines, size_t most_bytes, buffer *out) {
    bool is_cut;
    text_list lines = sample_lines(text, most_lines, most_bytes, &is_cut);
    EACH (line, &lines)
        buffer_print(out, "\n%s%s", margin, *line);
    if (is_cut)
        buffer_print(out, "\n  ... the rest is in metrics.jsonl");
    text_list_free(&lines);
}

static void add_sample(const json_t *record, buffer *out) {
    add_passage(json_object_get(record, "prompt"), VIEW_PROMPT_MARGIN, PROMPT_LINES, PROMPT_BYTES, out);
    if (!json_string_length(json_object_get(record, "answer")))
        buffer_print(out, "\n  (no answer: the model stopped at once)");
    else
        add_passage(json_object_get(record, "answer"), VIEW_ANSWER_MARGIN, ANSWER_LINES, ANSWER_BYTES, out);
}

static void add_spike_records(const json_t *record, buffer *out) {
    const json_t *records = json_object_get(record, "records");
    size_t count = json_array_size(records);
    for (size_t i = 0; i < MIN(count, SHOWN_RECORDS); i++) {
        const json_t *each = json_array_get(records, i);
        buffer_print(out, "\n  ");
        add_name(each, "file", PATH_BYTES, out);
        if (whole(each, "line"))
            buffer_print(out, ":%" PRId64, whole(each, "line"));
        buffer_print(out, "  loss %.4f", json_get_figure(each, "loss"));
    }
    if (count > SHOWN_RECORDS)
        buffer_print(out, "\n  and %zu more in metrics.jsonl", count - SHOWN_RECORDS);
}

static void add_speed_details(const json_t *record, buffer *out) {
    buffer_print(out, "\n");
    add_as_of_step(step_text_add_throughput, record, out);
    buffer_print(out, "  %.4g TFLOPS", json_get_figure(record, "tflops"));
    step_text_add_share(out, "mfu", json_get_figure(record, "mfu"));
    if (json_object_get(record, "forward_tokens_per_second"))
        buffer_print(out, "  forward %s tokens/s  backward %s tokens/s",
                     figure_count(whole(record, "forward_tokens_per_second")).text,
                     figure_count(whole(record, "backward_tokens_per_second")).text);
    buffer_print(out, "  device %s  host %s\n  FLOPs = ", figure_bytes(whole(record, "device_bytes")).text,
                 figure_bytes(whole(record, "host_bytes")).text);
    add_name(record, "flops_formula", PATH_BYTES, out);
}

static void add_kernel_table(const json_t *record, buffer *out) {
    const json_t *kernels = json_object_get(record, "kernels");
    for (size_t i = 0; i < MIN(json_array_size(kernels), SHOWN_KERNELS); i++) {
        const json_t *kernel = json_array_get(kernels, i);
        const double seconds = json_get_figure(kernel, "seconds");
        buffer_print(out, "\n  %5.1f%% %10.2f ms %8s calls  ", 100 * seconds / json_get_figure(record, "seconds"),
                     1000 * seconds, figure_count(whole(kernel, "calls")).text);
        add_name(kernel, "name", SHOWN_NAME_BYTES, out);
        if (json_object_get(kernel, "path")) {
            buffer_print(out, ", ");
            add_name(kernel, "path", SHOWN_NAME_BYTES, out);
        }
    }
    if (json_array_size(kernels) > SHOWN_KERNELS)
        buffer_print(out, "\n  and %zu more in metrics.jsonl", json_array_size(kernels) - SHOWN_KERNELS);
}

/* ---- Each kind of record but `step`. One that is not listed shows as its JSON. ---- */

typedef struct {
    const char *event;
    void (*first_line)(const json_t *record, buffer *out);
    void (*more_lines)(const json_t *record, buffer *out); /* or NULL */
} wording;

static const wording wordings[] = {
    {"start", describe_start, add_schedule},         {"eval", .first_line = describe_evaluation},
    {"spike", describe_spike, add_spike_records},    {"speed", describe_speed, add_speed_details},
    {"sample", describe_sample, add_sample},         {"inspect", .first_line = describe_inspection},
    {"experts", .first_line = describe_experts},     {"profile", describe_profile, add_kernel_table},
    {"slow_path", .first_line = describe_slow_path}, {"checkpoint", .first_line = describe_checkpoint},
    {"skip", .first_line = describe_skip},           {"bad_record", .first_line = describe_bad_record},
    {"note", .first_line = describe_note},           {"warning", .first_line = describe_warning},
    {"restart", .first_line = describe_restart},     {"rollback", .first_line = describe_rollback},
    {"swap", .first_line = describe_swap},           {"pause", .first_line = describe_pause},
    {"continue", .first_line = describe_pause},      {"finish", .first_line = describe_finish},
    {"done", .first_line = describe_ending},         {"stopped", .first_line = describe_ending},
    {"server", .first_line = describe_server},       {"serving", .first_line = describe_serving},
    {"served", .first_line = describe_served},       {"round", .first_line = describe_round},
    {"peer", .first_line = describe_swarm},          {"resync", .first_line = describe_swarm},
    {"redo", .first_line = describe_swarm},          {"left_out", .first_line = describe_swarm},
    {"waiting", .first_line = describe_swarm},
};

static const wording *wording_of(const json_t *record) {
    for (size_t i = 0; i < COUNT(wordings); i++)
        if (is(record, wordings[i].event))
            return &wordings[i];
    return NULL;
}

static char *step_text(const view *self, const json_t *record) {
    step_line figures = {0};
    buffer text = {0};
    step_line_take(&figures, record);
    step_text_add(&text, &figures, self->steps, self->seconds_a_step);
    step_line_free(&figures);
    return text.items;
}

/* Takes over the first line, which is not yet printable. */
static char *complete(const view *self, const json_t *record, buffer line) {
    const wording *known = wording_of(record);
    buffer text = {0};
    char *safe = text_printable(line.items, line.count, false);
    buffer_append(&text, safe, strlen(safe));
    if (known && known->more_lines)
        known->more_lines(record, &text);
    if (is(record, "inspect"))
        tensor_text_add(&text, json_object_get(record, "tensors"), self->columns);
    if (is(record, "eval") && whole(record, "step") >= (self->last_step ? self->last_step : self->steps))
        scores_text_add(&text, record, &scores_brief);
    if (is(record, "finish") && self->validation && whole(self->validation, "step") == whole(record, "step"))
        scores_text_add(&text, self->validation, &scores_brief);
    free(safe);
    free(line.items);
    return text.items;
}

char *view_text(const view *self, const json_t *record) {
    if (is(record, "step"))
        return step_text(self, record);
    const wording *known = wording_of(record);
    buffer line = {0};
    if (known)
        known->first_line(record, &line);
    else
        json_append(&line, record, 0);
    return complete(self, record, line);
}

char *view_scores_text(const view *self, const json_t *record) {
    buffer line = {0};
    add_scores(record, &line);
    return complete(self, record, line);
}

ink view_ink(const json_t *record) {
    static const struct {
        const char *event;
        ink colour;
    } inks[] = {{"restart", INK_BAD},  {"warning", INK_WARNING},    {"spike", INK_WARNING},
                {"skip", INK_WARNING}, {"bad_record", INK_WARNING}, {"rollback", INK_WARNING},
                {"eval", INK_ACCENT},  {"sample", INK_ACCENT},      {"finish", INK_GOOD},
                {"done", INK_GOOD},    {"checkpoint", INK_FAINT}};
    for (size_t i = 0; i < COUNT(inks); i++)
        if (is(record, inks[i].event))
            return inks[i].colour;
    return INK_PLAIN;
}
