#include "remote.h"

#include "compute/choice.h"
#include "models/adapters/apply.h"
#include "wire/events.h"

enum { USUAL_IN_FLIGHT = 16 };
static const double USUAL_TIMEOUT_SECONDS = 20, USUAL_WAIT_SECONDS = 300;

/* None has a fallback, so that a run without servers has none of them in its run.pipe. */
#define AT(field) OPTION_AT(remote_settings, field), .resume = RESUME_FREE
const option remote_options[] = {
    {"run.key", AT(key), .per_host = true, .local = true,
     .help = "A file from `gradpipe keygen`, the same as the servers'."},
    {"remote", AT(endpoints), .uses = "run.key", .local = true,
     .help = "Endpoints of block servers, which then run the layers. One that is up leads to the rest."},
    {"remote_dtype", AT(type), .choices = DTYPE_CHOICES,
     .help = "The type in which activations and their gradients travel; unless set, that of `precision`."},
    {"remote_in_flight", AT(in_flight), .min = 1, .max = 1024,
     .help = "How many micro-batches may be on their way at once; 16 unless set."},
    {"remote_timeout", AT(timeout), .help = "A time after which a silent server counts as lost; 20s unless set."},
    {"remote_wait", AT(wait),
     .help = "How long to wait for a server, or for room at one, before the run saves and fails; 5m unless set."},
    {0},
};

static const char *layout_at_odds(const layout_settings *laid_out) {
    if (laid_out->zero || laid_out->tensor_parallel > 1)
        return laid_out->zero ? "zero" : "tensor_parallel";
    if (laid_out->offload != OFFLOAD_NONE && laid_out->offload != OFFLOAD_AUTO)
        return "offload";
    if (laid_out->offload_embedding != TABLE_ON_DEVICE && laid_out->offload_embedding != TABLE_HOME_AUTO)
        return "offload_embedding";
    return laid_out->recompute == RECOMPUTE_TRUE ? "recompute" : NULL;
}

static bool check_time(const json_t *values, const char *key, interval time, error *err) {
    return !json_get_text(values, key) || (time.unit == EVERY_SECONDS && time.length >= 1) ||
           fail_key(err, key, "must be a time of 1s or more, such as 30s or 5m");
}

bool remote_check(const remote_settings *settings, const layout_settings *laid_out, error *err) {
    if (!settings->endpoints.count)
        return true;
    if (!directory_check_endpoints(&settings->endpoints, err))
        return blame(err, "remote");
    if (!settings->key)
        return fail_key(err, "run.key", "is needed with trainer.remote: the servers' file from `gradpipe keygen`");
    return !layout_at_odds(laid_out) ||
           fail_key(err, layout_at_odds(laid_out),
                    "does not go with trainer.remote, under which the layers are not here");
}

static void warn_of_idle_keys(stage *owner) {
    for (const option *row = remote_options; row->name; row++)
        if (text_starts(row->name, "remote_") && json_get_text(owner->values, row->name) && owner->rank == 0)
            event_warn(owner, "trainer.%s has no effect without trainer.remote", row->name);
}

bool remote_settle(remote_client *self, stage *owner, const remote_settings *settings,
                   const model_architecture *architecture, const adapter_settings *adapter, error *err) {
    const adapter_kind kind = adapter->kind;
    if (!settings->endpoints.count) {
        warn_of_idle_keys(owner);
        return true;
    }
    if (architecture->input != INPUT_TOKENS)
        return fail_key(err, "remote", "is for language models, and this is a %s", architecture->family->type);
    if (!architecture_check_remote(architecture, err))
        return blame(err, "remote");
    if (kind == ADAPTER_LORA || (kind == ADAPTER_NONE && !stage_command_is(owner, "eval")))
        return fail_key(err, "tune",
                        "is %s, which changes the layers, and with trainer.remote those are frozen on servers; it may "
                        "be prompt or deep_prompt",
                        adapter_kind_name(kind));
    if (adapter_trains_layers(adapter, architecture))
        return fail_key(err, "train_modules",
                        "changes the layers, and with trainer.remote those are frozen on servers");
    return check_time(owner->values, "remote_timeout", settings->timeout, err) &&
           check_time(owner->values, "remote_wait", settings->wait, err) &&
           (stage_command_is(owner, "data") || link_key_read(path_expand(settings->key).text, &self->key, err) ||
            blame(err, "run.key"));
}

static double seconds_or(interval time, double usual) {
    return time.unit == EVERY_SECONDS ? time.length : usual;
}

bool remote_connect(remote_client *self, stage *owner, const remote_settings *settings, const model_source *source,
                    int64_t seed, engine *of, error *err) {
    const model_architecture *architecture = of->model->architecture;
    if (!of->model->layout.layers_are_remote)
        return true;
    stage_progress(owner, 0, "hashing the layers' weights, to tell the servers' by");
    if (!fingerprint_sample(architecture, source, seed, &self->model, err) ||
        !fingerprint_hash(&self->model, architecture, source, (layer_range){0, architecture->layers}, err))
        return blame(err, "run.model");
    const precision_policy precision = of->device->settings.precision;
    const dtype type = json_get_text(owner->values, "remote_dtype") ? (dtype)settings->type : precision.activations;
    const int64_t in_flight = settings->in_flight == OPTION_UNSET ? USUAL_IN_FLIGHT : settings->in_flight;
    const ragged_capacity *capacity = &of->rows.capacity;
    const call_shape largest = {.tokens = capacity->tokens,
                                .prompt_rows =
                                    of->model->tuning.adapter.kind == ADAPTER_DEEP_PROMPT ? capacity->prompt_rows : 0};
    self->relay =
        relay_new(owner, &(relay_settings){&self->key, &settings->endpoints, &self->model, architecture->layers,
                                           largest, precision, seconds_or(settings->timeout, USUAL_TIMEOUT_SECONDS),
                                           seconds_or(settings->wait, USUAL_WAIT_SECONDS)});
    self->schedule = remote_schedule_install(of, self->relay, in_flight, type);
    return true;
}

void remote_add_figures(remote_client *self, json_t *record) {
    if (!self->relay)
        return;
    const relay_tally tally = relay_take_tally(self->relay);
    const double tokens = json_get_figure(record, "tokens");
    json_object_set_new(record, "forward_tokens_per_second",
                        json_figure(tokens / remote_schedule_phase_seconds(self->schedule, PHASE_FORWARD)));
    json_object_set_new(record, "backward_tokens_per_second",
                        json_figure(tokens / remote_schedule_phase_seconds(self->schedule, PHASE_BACKWARD)));
    json_object_set_new(json_object_get(record, "wait_seconds"), "server", json_figure(tally.waited_seconds));
    json_object_set_new(record, "remote",
                        json_build("{sI sI sI sI}", "calls", tally.calls, "repeated_calls", tally.repeated_calls,
                                   "sent_bytes", tally.sent_bytes, "received_bytes", tally.received_bytes));
}

void remote_drop_figures(remote_client *self) {
    if (self->relay)
        relay_take_tally(self->relay);
}

void remote_vote(const remote_client *self, step_summary *own) {
    own->abandoned = self->relay && self->relay->gave_up;
    own->timed_out = own->abandoned && self->relay->timed_out;
}

bool remote_read_votes(remote_client *self, const step_summary *total) {
    self->timed_out |= total->timed_out;
    return self->abandoned |= total->abandoned;
}

bool remote_check_outcome(const remote_client *self, error *err) {
    if (!self->timed_out)
        return true;
    if (!self->relay->timed_out)
        return fail(err, ERR_SYSTEM, "another trainer has waited in vain for a server; its log names the layers");
    *err = self->relay->cause;
    return false;
}
