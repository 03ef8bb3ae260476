/* The rate, the warm-up, the regularization and the validation of a run that was given none. They follow what is
 * trained and for how long, and nothing of the layout or the machine. docs/training.md and docs/experts.md have the
 * same tables. */
#include <math.h>

#include "startup.h"

enum { SHORT_RUN_STEPS = 100, USUAL_WARMUP_STEPS = 100, VALIDATIONS = 10, MOST_STEPS_UNVALIDATED = 1000 };

/* LoRA's best rate hardly depends on its rank, and falls with the root of alpha. */
static double lora_factor(const adapter_settings *lora) {
    const double alpha = lora->stabilised ? lora->alpha * sqrt((double)lora->rank) : lora->alpha;
    return fmin(1, sqrt(16 / alpha));
}

/* The customary rates fall with the depth as well as the width: 1e-4 for DistilBERT, 5e-5 for a base model of 12
 * layers, and 2e-5 for a large one, which diverges at much more. LoRA takes ten times as much. */
static double trained_encoder_rate(const trainer *self) {
    const double full = 0.46 / (double)(self->architecture.width * MAX(self->architecture.layers, 1));
    return self->adapter.kind == ADAPTER_NONE ? fmin(3e-4, full) : fmin(1e-3, 10 * full) * lora_factor(&self->adapter);
}

static double adamw_rate(const trainer *self) {
    const model_tuning *tuning = &self->tuning;
    const bool is_pretrained = self->source.base.has_weights;
    if (self->architecture.input == INPUT_PIXELS)
        return is_pretrained ? 1e-4 : 1e-3;
    /* A prompt's rows start at a deviation of 1, but a head or a layer's rows would not bear such a rate. */
    if (adapter_prompt_rows(&self->adapter))
        return tuning->classes ? 3e-3 : self->adapter.kind == ADAPTER_PROMPT ? 0.3 : 1e-2;
    if (self->architecture.is_encoder && is_pretrained)
        return trained_encoder_rate(self);
    const double width = (double)self->architecture.width;
    if (self->adapter.kind == ADAPTER_NONE)
        return is_pretrained ? fmin(1e-4, 0.1 / width) : fmin(3e-3, 0.5 / width);
    const bool is_short = self->steps <= SHORT_RUN_STEPS && !tuning->classes;
    return fmin(1e-3, 1 / width) * lora_factor(&self->adapter) * (is_short ? 1.5 : 1);
}

static char *usual_rate(const trainer *self) {
    return text_format("%.2g", optimizer_usual_rate(&self->settings.optimizer, adamw_rate(self)));
}

static char *usual_warmup(const trainer *self) {
    const int64_t steps = MAX(MIN(divide_up(self->steps, 10), USUAL_WARMUP_STEPS), divide_up(self->steps, 50));
    return text_format("%" PRId64, self->settings.schedule.kind == SCHEDULE_CONSTANT ? 0 : steps);
}

/* Resolves a key of the schedule. A given value comes first, then the checkpoint's if that `applies`, then `usual`. */
static bool resolve_key(trainer *self, const char *key, bool applies, char *(*usual)(const trainer *),
                        schedule_settings *read, error *err) {
    const char *given = json_get_text(self->stage->values, key), *earlier = stage_trained_with(self->stage, key);
    applies &= !stage_is_reset(self->stage, key);
    char *text = given ? text_copy(given) : earlier && applies ? text_copy(earlier) : usual(self);
    char *flag = text_format("--%s=%s", key, text);
    json_t *values;
    const bool ok = options_parse((const option_group[]){{schedule_options, read}, {0}}, 1, &flag, NULL, &values, err);
    if (ok) {
        stage_resolve(self->stage, key, "%s", json_get_text(values, key));
        json_decref(values);
    }
    free(flag);
    free(text);
    return ok;
}

bool trainer_resolve_schedule(trainer *self, error *err) {
    schedule_settings rate = {0}, warmup = {0};
    const bool same_optimizer =
        text_equal(stage_trained_with(self->stage, "optimizer"), json_get_text(self->stage->values, "optimizer"));
    if (!resolve_key(self, "lr", same_optimizer, usual_rate, &rate, err) ||
        !resolve_key(self, "warmup", true, usual_warmup, &warmup, err))
        return false;
    self->settings.schedule.lr = rate.lr;
    self->settings.schedule.warmup = warmup.warmup;
    return true;
}

/* A given value comes first, then the checkpoint's. A trained router has found its balance, and forcing an even one on
 * narrow data would undo what its experts have learned. */
static bool resolve_router_balance(trainer *self, error *err) {
    stage *owner = self->stage;
    double *weight = &self->settings.router_balance;
    const bool is_given = *weight != OPTION_UNSET;
    if (!self->architecture.has.experts || stage_command_is(owner, "eval")) {
        *weight = 0;
        return !is_given || fail_key(err, "router_balance",
                                     "is for a mixture of experts, and this %s model has none; "
                                     "`trainer.router_balance=` unsets it",
                                     self->architecture.family->type);
    }
    if (!is_given) {
        const char *earlier =
            stage_is_reset(owner, "router_balance") ? NULL : stage_trained_with(owner, "router_balance");
        const bool starts_afresh = !self->source.base.has_weights && self->adapter.kind == ADAPTER_NONE;
        *weight = earlier ? strtod(earlier, NULL) : starts_afresh ? self->architecture.router_balance : 0;
        stage_resolve(owner, "router_balance", "%s", figure_exact(*weight).text);
    }
    return *weight == 0 || !self->settings.remote.endpoints.count ||
           fail_key(err, "router_balance", "must be 0 with trainer.remote, since the routers are on the servers");
}

bool trainer_resolve_regularization(trainer *self, error *err) {
    if (!json_get_text(self->stage->values, "weight_decay")) {
        self->settings.optimizer.weight_decay = self->adapter.kind == ADAPTER_NONE ? 0.1 : 0;
        stage_resolve(self->stage, "weight_decay", "%s", figure_exact(self->settings.optimizer.weight_decay).text);
    }
    return resolve_router_balance(self, err);
}

/* A validation batch costs up to half a step, so validating adds a quarter to the run at most. */
void trainer_resolve_validation(trainer *self) {
    if (json_get_text(self->stage->values, "eval_every"))
        return;
    const int64_t batches = MIN(self->held_out_batches[SPLIT_VALID], MOST_STEPS);
    const int64_t steps = MAX(MIN(divide_up(self->steps, VALIDATIONS), MOST_STEPS_UNVALIDATED), 2 * batches);
    const bool evaluates = batches || self->settings.samples.prompts;
    self->settings.eval_every = (interval){evaluates ? EVERY_STEPS : EVERY_NEVER, (double)steps};
    if (batches || !evaluates) /* else it stays unset, so that a resume may drop the prompts */
        stage_resolve(self->stage, "eval_every", "%s", batches ? path_format("%" PRId64, steps).text : "never");
}

json_t *trainer_describe_schedule(const trainer *self) {
    const trainer_settings *settings = &self->settings;
    const char *given = json_get_text(self->stage->values, "eval_every");
    const file_path chosen = path_format("%.0f", settings->eval_every.length);
    const int64_t batch = json_get_integer(self->feed.schema.data, "batch", 0),
                  epochs = json_get_integer(self->feed.schema.data, "epochs", 0);
    return json_build("{so* so* sf sI ss*}", "epochs", epochs > 0 ? json_integer(epochs) : NULL, "batch",
                      batch > 0 ? json_integer(batch) : NULL, "lr", settings->schedule.lr, "warmup",
                      schedule_warmup_steps(&settings->schedule, self->steps), "eval_every",
                      settings->eval_every.unit == EVERY_NEVER ? NULL
                      : given                                  ? given
                                                               : chosen.text);
}
