#include <math.h>

#include "formats/hub.h"
#include "formats/model_folder.h"
#include "nn/weights.h"
#include "plan.h"
#include "trainer.h"
#include "wire/events.h"

static bool settle_fingerprint(trainer *self, const model_location *location, error *err) {
    uint64_t weights = 0;
    tensor_store *files = NULL;
    bool ok = !location->has_weights ||
              (tensor_store_open(location->folder.text, &files, err) && tensor_store_fingerprint(files, &weights, err));
    tensor_store_free(files);
    json_t *written;
    if (!ok || !json_read_file(location->config_path.text, &written, err))
        return false;
    stage_fingerprint(self->stage, "run.model", json_hash(weights, written));
    json_decref(written);
    return true;
}

/* A branch needs no run.model, since its checkpoint describes itself. */
static bool read_model(trainer *self, model_location *location, error *err) {
    const char *typed = self->settings.model;
    if (!typed)
        typed = json_get_text(stage_fact(self->stage, "start"), "checkpoint");
    if (!typed)
        typed = json_get_flag(stage_fact(self->stage, "start"), "finished") ? self->stage->folder : self->settings.from;
    hub_join(self->stage);
    if (!model_locate_config(typed, location, err) ||
        !model_config_read(location->config_path.text, &self->config, err) ||
        (!location->has_weights && !stage_command_is(self->stage, "data") && !model_locate(typed, location, err)) ||
        (self->settings.model && !settle_fingerprint(self, location, err)))
        return blame(err, self->settings.model ? "run.model" : "run.from");
    stage_publish(self->stage, "model",
                  json_build("{sI sI sI si so sO}", "vocabulary", self->config.vocabulary, "max_positions",
                             self->config.max_positions, "pass_tokens", plan_pass_tokens(&self->config), "replicas",
                             self->stage->processes, "folder", json_text(location->folder.text), "config",
                             self->config.json));
    return true;
}

static bool open_device(trainer *self, device **out, error *err) {
    stage *owner = self->stage;
    int64_t threads = self->settings.threads;
    if (threads == OPTION_UNSET)
        threads = MAX(device_host_cores() / owner->processes, 1);
    if (!device_open(json_get_text(owner->values, "kernels"), (int)threads, out, err))
        return blame(err, "kernels");
    stage_resolve(owner, "run.device", "cpu");
    stage_resolve(owner, "threads", "%" PRId64, threads);
    stage_resolve(owner, "kernels", "%s", (*out)->table_name);
    return true;
}

static void settle_warmup(trainer *self) {
    schedule_settings *schedule = &self->settings.schedule;
    if (json_get_text(self->stage->values, "warmup"))
        return;
    schedule->warmup = schedule_usual_warmup(schedule);
    stage_resolve(self->stage, "warmup", "%g%s", schedule->warmup.value, schedule->warmup.percent ? "%" : "");
}

static bool learn_of_data(trainer *self, engine_capacity *capacity, error *err) {
    const json_t *data = stage_fact(self->stage, "data");
    int64_t longest;
    if (!json_take(data, err, "the loader's fact `data`", "{sI sI sI s?I s?I}", "steps", &self->steps, "micro_batch",
                   &self->micro_rows, "longest_row", &longest, "valid_batches", &self->held_out_batches[SPLIT_VALID],
                   "test_batches", &self->held_out_batches[SPLIT_TEST]))
        return false;
    if (self->micro_rows < 1 || longest < 1 || self->micro_rows > INT32_MAX / longest)
        return fail(err, ERR_INPUT, "a micro-batch of %" PRId64 " rows of %" PRId64 " tokens is impossible",
                    self->micro_rows, longest);
    if (self->settings.eval_every.unit != EVERY_NEVER && !self->held_out_batches[SPLIT_VALID])
        return fail_key(err, "eval_every", "there is nothing to evaluate on; set loader.split or loader.valid");
    *capacity = (engine_capacity){self->micro_rows * longest, longest};
    self->feed =
        (feed){self->stage, stage_port(self->stage, "batches"), self->config.vocabulary, .longest_row = longest};
    const char *every = json_get_text(stage_fact(self->stage, "saving"), "every");
    return !every || interval_parse(every, &self->save_every) ||
           fail(err, ERR_INPUT, "the checkpointer's fact `saving` has no valid interval");
}

/* What must be in memory at once: the trainers, and the averager's sum. */
static int64_t needed_host_bytes(const trainer *self, const memory_plan *plan) {
    return self->stage->processes * plan->device_bytes + (self->stage->processes > 1 ? plan->gradient_bytes : 0);
}

static json_t *plan_report(const trainer *self, const memory_plan *plan) {
    int64_t saving = self->save_every.unit == EVERY_NEVER ? 0 : plan->state_bytes;
    return json_build("{sI sI sI sI}", "parameters", plan->parameters, "device_bytes", plan->device_bytes, "host_bytes",
                      needed_host_bytes(self, plan) + saving, "checkpoint_bytes", plan->state_bytes);
}

static bool check_fit(trainer *self, const memory_plan *plan, error *err) {
    int64_t needed = needed_host_bytes(self, plan), have = memory_total_bytes();
    if (needed <= have)
        return true;
    error_set(err, ERR_INPUT,
              "the run needs %s of memory and this machine has %s; each of %d replicas takes %s, of which %s shrink "
              "with loader.micro_batch and loader.seq_len",
              figure_bytes(needed).text, figure_bytes(have).text, self->stage->processes,
              figure_bytes(plan->device_bytes).text, figure_bytes(plan->activation_bytes).text);
    if (!stage_command_is(self->stage, "check"))
        return false;
    if (self->stage->rank == 0)
        event_warn(self->stage, "%s", err->text); /* the plan may be for another machine */
    return true;
}

static bool load_first_weights(trainer *self, const model_location *location, error *err) {
    model *fresh = self->engine->model;
    if (location->has_weights)
        return (model_folder_verify(location->folder.text, err) && model_load(fresh, location->folder.text, err)) ||
               blame(err, "run.model");
    weights_randomize(&fresh->parameters, self->settings.seed, self->config.init_deviation);
    return true;
}

static bool restore(trainer *self, const json_t *start, error *err) {
    run_state *run = &self->state.run;
    bool same_optimizer, branch = json_get_flag(start, "branch"), speaks = self->stage->rank == 0;
    if (!state_restore(&self->state, json_get_text(start, "checkpoint"), &same_optimizer, err))
        return blame(err, branch ? "run.from" : "");
    if (speaks && !same_optimizer)
        event_warn(self->stage,
                   "the checkpoint was trained with another optimizer, so the optimizer's state starts afresh");
    const schedule_settings *schedule = &self->settings.schedule;
    if (speaks && !branch && run->steps != self->steps)
        event_warn(self->stage,
                   "the length changed from %" PRId64 " to %" PRId64 " steps, so the schedule moves: step %" PRId64
                   " gets the rate %.3g, not %.3g",
                   run->steps, self->steps, run->step + 1, schedule_rate(schedule, run->step + 1, self->steps),
                   schedule_rate(schedule, run->step + 1, run->steps));
    if (branch) { /* it keeps its own record, perhaps on other data */
        run->best_loss = NAN;
        run->valid_step = run->test_step = -1;
    }
    return true;
}

static bool prepare_training(trainer *self, const model_location *location, error *err) {
    float *shared;
    if (!reducer_gradient_memory(&self->reducer, &shared, err))
        return false;
    engine_prepare_training(self->engine, &self->settings.optimizer, shared);
    state_init(&self->state, self->engine->model, &self->settings.optimizer);
    const json_t *start = stage_fact(self->stage, "start");
    if (!(json_get_text(start, "checkpoint") ? restore(self, start, err) : load_first_weights(self, location, err)))
        return false;
    self->state.run.steps = self->steps;
    return self->stage->rank > 0 || snapshots_new(self->stage, &self->state, &self->snapshots, err);
}

/* Finds missing and misshapen tensors without holding the model. */
static bool check_weights(trainer *self, const device *on, const model_location *location, error *err) {
    engine *counter = engine_new(&self->config, device_counting_twin(on), (engine_capacity){1, 1});
    bool ok =
        !location->has_weights || model_load(counter->model, location->folder.text, err) || blame(err, "run.model");
    engine_free(counter);
    return ok;
}

bool trainer_start(trainer *self, error *err) {
    stage *owner = self->stage;
    bool training = !stage_command_is(owner, "eval");
    model_location location;
    device *on;
    engine_capacity capacity;
    settle_warmup(self);
    if (!read_model(self, &location, err) || !open_device(self, &on, err))
        return false;
    bool finished = stage_command_is(owner, "run") && json_get_flag(stage_fact(owner, "start"), "finished");
    if (finished || stage_command_is(owner, "data"))
        stage_ready(owner, NULL); /* no go follows */
    if (training && owner->rank == 0 && optimizer_has_idle_settings(&self->settings.optimizer))
        event_warn(owner, "trainer.betas and trainer.eps have no effect on optimizer = sgd");
    if (!learn_of_data(self, &capacity, err))
        return false;
    memory_plan plan = plan_memory(&self->config, on, capacity, training ? &self->settings.optimizer : NULL);
    if (!check_fit(self, &plan, err))
        return false;
    if (stage_command_is(owner, "check")) {
        if (!check_weights(self, on, &location, err))
            return false;
        stage_ready(owner, plan_report(self, &plan)); /* no go follows */
    }
    stage_progress(owner, 0, "loading the weights");
    self->engine = engine_new(&self->config, on, capacity);
    reducer_init(&self->reducer, owner, &self->engine->model->parameters);
    if (!(training ? prepare_training(self, &location, err) : load_first_weights(self, &location, err)))
        return false;
    stage_ready(owner, NULL);
    return true;
}
