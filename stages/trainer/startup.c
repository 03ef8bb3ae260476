#include <sys/mman.h>

#include "nn/square_root_rule.h"
#include "trainer.h"
#include "wire/events.h"

static void settle_warmup(trainer *self) {
    schedule_settings *schedule = &self->settings.schedule;
    if (json_get_text(self->stage->values, "warmup"))
        return;
    schedule->warmup = schedule_usual_warmup(schedule);
    stage_resolve(self->stage, "warmup", "%g%s", schedule->warmup.value, schedule->warmup.percent ? "%" : "");
}

static void warn_of_idle_settings(trainer *self) {
    if (optimizer_has_idle_settings(&self->settings.optimizer))
        event_warn(self->stage, "trainer.betas and trainer.eps have no effect on optimizer = sgd");
    const dtype precision = self->placement.device->settings.precision;
    if (precision != DTYPE_F16 && loss_scale_is_changed(&self->settings.loss_scale))
        event_warn(self->stage, "the loss scale's keys have no effect on precision = %s", dtype_name(precision));
}

static bool is_list_of_texts(const json_t *list) {
    bool texts = json_array_size(list) > 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        texts &= json_is_string(json_array_get(list, i));
    return !list || texts;
}

static bool settle_head(trainer *self, error *err) {
    const model_config *config = &self->config;
    const bool replaces = model_config_replaces_head(config);
    if (!replaces && config->saved_classes)
        return true;
    if (self->settings.from)
        return fail_key(err, "run.from", "was trained on other classes; to give it a new head, name it as run.model");
    if (stage_command_is(self->stage, "eval"))
        return !self->source.base.has_weights ||
               fail(err, ERR_INPUT, "the model has no head for the data's %zu classes",
                    json_array_size(config->classes));
    if (replaces && self->source.base.has_weights && self->layout.speaks &&
        !json_get_text(stage_fact(self->stage, "start"), "checkpoint"))
        event_warn(self->stage,
                   "the data's %zu classes are not the model's %zu, so it gets a new head with random weights",
                   json_array_size(config->classes), json_array_size(config->saved_classes));
    return true;
}

static bool learn_of_images(trainer *self, const json_t *data, error *err) {
    const int64_t size = json_get_integer(data, "image_size", 0);
    if (!self->config.images)
        return !size || fail(err, ERR_INPUT, "the loader deals images, and a %s reads text", self->config.family->type);
    if (size < 1 || size > LARGEST_IMAGE_SIZE || !self->config.classes || self->subject.row_tokens != 1)
        return fail(err, ERR_INPUT,
                    "a %s reads images, so the loader's fact `data` needs classes, a longest_row of 1 and an "
                    "image_size of up to %d",
                    self->config.family->type, LARGEST_IMAGE_SIZE);
    self->subject.image_size = self->feed.image_size = size;
    return settle_head(self, err);
}

static bool learn_of_data(trainer *self, error *err) {
    const json_t *data = stage_fact(self->stage, "data"), *classes = json_object_get(data, "classes");
    int64_t longest;
    if (!json_take(data, err, "the loader's fact `data`", "{sI sI sI s?I s?I}", "steps", &self->steps, "micro_batch",
                   &self->micro_rows, "longest_row", &longest, "valid_batches", &self->held_out_batches[SPLIT_VALID],
                   "test_batches", &self->held_out_batches[SPLIT_TEST]))
        return false;
    self->tasks = (task_list){json_object_get(data, "tasks"), json_object_get(data, "files")};
    if (!is_list_of_texts(classes) || !is_list_of_texts(self->tasks.names) || !is_list_of_texts(self->tasks.files))
        return fail(err, ERR_INPUT, "the loader's fact `data`: classes, tasks and files must be lists of texts");
    const int64_t prompt_rows = adapter_prompt_rows(&self->config.adapter);
    if (self->micro_rows < 1 || longest < 1 || longest > INT32_MAX ||
        self->micro_rows > INT32_MAX / (longest + prompt_rows))
        return fail(err, ERR_INPUT, "a micro-batch of %" PRId64 " rows of %" PRId64 " tokens is impossible",
                    self->micro_rows, longest);
    if (self->config.learns_positions && longest + prompt_rows > self->config.max_positions)
        return fail(err, ERR_INPUT,
                    "rows of %" PRId64 " tokens%s pass the model's %" PRId64 " positions; lower loader.seq_len",
                    longest, prompt_rows ? " and the prompt" : "", self->config.max_positions);
    if (self->settings.eval_every.unit != EVERY_NEVER && !self->held_out_batches[SPLIT_VALID])
        return fail_key(err, "eval_every", "there is nothing to evaluate on; set loader.split or loader.valid");
    if (self->layout.shape.tensor.size > 1 && !json_get_flag(data, "reads_replica"))
        return fail_key(err, "tensor_parallel",
                        "needs a loader that gives all processes of a replica the same rows, and this one's fact "
                        "`data` lacks reads_replica");
    if (self->stage->hosts > 1 && !json_get_flag(data, "reads_replica"))
        return fail_key(err, "run.hosts",
                        "needs a loader that gives each host rows of its own, and this one's fact `data` lacks "
                        "reads_replica");
    if (classes)
        model_config_classify(&self->config, classes);
    self->subject.rows = self->micro_rows;
    self->subject.row_tokens = longest;
    self->feed = (feed){self->stage,
                        stage_port(self->stage, "batches"),
                        self->config.vocabulary,
                        longest,
                        .data = data,
                        .replica = layout_replica_in_run(&self->layout).rank};
    if (!learn_of_images(self, data, err))
        return false;
    if (self->settings.speed_warmup >= self->steps && !stage_command_is(self->stage, "eval"))
        return fail_key(err, "speed_warmup", "leaves none of the run's %" PRId64 " steps to measure", self->steps);
    const json_t *saving = stage_fact(self->stage, "saving");
    const char *every = json_get_text(saving, "every");
    self->saves_at_end = !json_get_flag(saving, "not_at_end");
    return !every || interval_parse(every, &self->save_every) ||
           fail(err, ERR_INPUT, "the checkpointer's fact `saving` has no valid interval");
}

static bool scale_to_batch(trainer *self, error *err) {
    trainer_settings *settings = &self->settings;
    const int64_t batch = json_get_integer(self->member.settings, "target_batch",
                                           json_get_integer(stage_fact(self->stage, "data"), "batch", 0));
    if (settings->base_batch == OPTION_UNSET)
        return true;
    if (batch < 1)
        return fail_key(err, "base_batch", "needs a loader that gives `batch` in its fact `data`");
    return square_root_rule_apply(batch, settings->base_batch, &settings->optimizer, &settings->schedule, err);
}

static bool load_first_weights(const trainer *self, model *into, error *err) {
    const model_source *source = &self->source;
    if (!self->settings.tune.adapter)
        return model_start(into, source, self->settings.seed, err) || blame(err, "run.model");
    return (model_start_frozen(into, source, self->settings.seed, err) || blame(err, "run.model")) &&
           (model_load_trained(into, source->adapter_folder.text, err) || blame(err, "adapter"));
}

/* `gradpipe check`: finds missing and misshapen tensors without holding the model, and reports the plan. */
static bool report_plan(trainer *self, error *err) {
    engine *counter = engine_new(&self->config, device_open_counting(self->subject.device),
                                 (ragged_capacity){.tokens = 1, 1}, (frozen_home){0});
    const bool ok = load_first_weights(self, counter->model, err) && trainer_check_fit(self, err);
    engine_free(counter);
    if (ok) /* no go follows */
        stage_ready(self->stage, trainer_plan_report(self));
    return ok;
}

/* CPU replicas read one copy, which rank 0 fills before it is ready. */
static bool house_frozen(trainer *self, frozen_home *home, error *err) {
    stage *owner = self->stage;
    const int64_t bytes = plan_memory(&self->subject).frozen_bytes, offset = self->layout.team_bytes;
    *home = (frozen_home){.type = self->subject.frozen_type};
    if (bytes == 0 || !plan_shares_frozen(&self->subject))
        return true;
    if (!segment_size(&owner->common, offset + bytes, err) ||
        (owner->rank == 0 && !segment_reserve(&owner->common, offset, bytes, err)))
        return false;
    home->shared = owner->common.base + offset;
    home->read_only = owner->rank > 0;
    return !home->read_only || mprotect(home->shared, (size_t)bytes, PROT_READ) == 0 ||
           fail_errno(err, ERR_SYSTEM, "protecting the frozen weights");
}

static bool restore(trainer *self, const json_t *start, error *err) {
    run_state *run = &self->state.run;
    bool same_optimizer, branch = json_get_flag(start, "branch"), speaks = self->layout.speaks;
    if (!model_start_frozen(self->engine->model, &self->source, self->settings.seed, err))
        return blame(err, "run.model");
    if (!state_restore(&self->state, json_get_text(start, "checkpoint"), &same_optimizer, err))
        return blame(err, branch ? "run.from" : "");
    if (speaks && !same_optimizer)
        event_warn(self->stage,
                   "the checkpoint was trained with another optimizer or head, so the optimizer's state starts afresh");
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
        json_object_clear(run->task_losses);
        json_decref(run->swarm);
        run->swarm = NULL;
    }
    return true;
}

static bool prepare_training(trainer *self, error *err) {
    float *shared;
    if (!reducer_prepare(&self->reducer, self->engine, &shared, err))
        return false;
    engine_prepare_training(self->engine, &self->settings.optimizer, shared);
    state_init(&self->state, self->engine->model, &self->settings.optimizer);
    const json_t *start = stage_fact(self->stage, "start");
    if (!(json_get_text(start, "checkpoint") ? restore(self, start, err)
                                             : load_first_weights(self, self->engine->model, err)))
        return false;
    run_state *run = &self->state.run;
    const device *on = self->engine->device;
    run->steps = self->steps;
    run->gpu_pass_tokens = on->is_gpu ? self->pass_tokens : 0;
    run->gpu_offload_rung = self->gpu_offload_rung;
    if (on->settings.precision == DTYPE_F16)
        loss_scale_settle(&self->settings.loss_scale, &run->scaling);
    else
        run->scaling = (loss_scale){0};
    return snapshots_new(self->stage, &self->state, self->save_every.unit != EVERY_NEVER, &self->snapshots, err);
}

static bool load_state(trainer *self, bool training, error *err) {
    frozen_home frozen;
    if (!trainer_check_fit(self, err) || !house_frozen(self, &frozen, err))
        return false;
    stage_progress(self->stage, 0, "loading the weights");
    self->placement.device->limit_bytes = self->placement.limit_bytes;
    self->engine = engine_new(&self->config, self->placement.device, plan_capacity(&self->subject), frozen);
    engine_connect(self->engine, self->layout.replicas, self->layout.tensor_team, training);
    return training ? prepare_training(self, err) : load_first_weights(self, self->engine->model, err);
}

bool trainer_start(trainer *self, error *err) {
    stage *owner = self->stage;
    trainer_settings *settings = &self->settings;
    const bool training = !stage_command_is(owner, "eval");
    settle_warmup(self);
    if (!trainer_read_model(self, err) || !model_check_split(&self->config, settings->layout.tensor_parallel, err) ||
        !placement_open(owner, &settings->placement, &settings->layout, &self->placement, err) ||
        !layout_open(&self->layout, owner, &settings->layout, self->placement.device, training && self->config.images,
                     err))
        return false;
    self->config.frozen = !training;
    member_read_settings(self);
    trainer_plan_passes(self, training);
    trainer_publish_model(self);
    if (stage_command_is(owner, "data") ||
        (stage_command_is(owner, "run") && json_get_flag(stage_fact(owner, "start"), "finished"))) {
        trainer_publish_export(self);
        stage_ready(owner, NULL); /* no go follows */
    }
    if (training && self->layout.speaks)
        warn_of_idle_settings(self);
    if (!learn_of_data(self, err) || (training && !scale_to_batch(self, err)))
        return false;
    trainer_settle_layout(self);
    if (!member_check(self, err) ||
        !reducer_init(&self->reducer, &self->layout, (reduce_route)settings->reduce, &self->placement, err) ||
        (training && !snapshots_check(owner, &self->config, err)))
        return false;
    self->reducer.contributes = self->member.settings && !self->member.is_diloco;
    trainer_publish_export(self);
    if (stage_command_is(owner, "check"))
        return report_plan(self, err);
    if (!load_state(self, training, err) ||
        !remote_connect(&self->remote, owner, &settings->remote, &self->source, settings->seed, self->engine, err))
        return false;
    stage_ready(owner, NULL);
    if (!reducer_bridge_hosts(&self->reducer, err))
        return false;
    if (self->reducer.teams_use_nccl && !layout_use_nccl(&self->layout, self->reducer.shares_gpu, err))
        return false;
    engine_spread_weights(self->engine);
    layout_take_waited_seconds(&self->layout); /* not a step's */
    return true;
}
