#include "engine.h"

#include "base/clock.h"
#include "nn/optim/loss_scale.h"
#include "nn/store/tracking.h"

static void run_pass(engine *self, const engine_job *job, micro_batch micro);
static const pass_schedule local_schedule = {.fills_buffers = true, .add = run_pass};

static void list_metrics(engine *self, const metric *metrics) {
    for (; metrics && metrics->field; metrics++)
        PUSH(&self->metrics, *metrics);
}

engine *engine_new(const model_spec *spec, const objective *goal, device *on, ragged_capacity capacity,
                   int64_t positions, frozen_home frozen) {
    engine *self = NEW(engine);
    self->device = on;
    self->objective = goal;
    self->schedule = &local_schedule;
    self->model = model_new(spec, on, MAX(capacity.record_tokens, positions), frozen);
    self->tape = (tape){.device = on, .rows = &self->rows, .chunk_tokens = spec->layout.savings.chunk_tokens};
    ragged_init(&self->rows, on, model_capacity(spec->architecture, capacity));
    if (!spec->layout.layers_are_remote) /* servers do not send their layers' sums */
        self->tape.sums = block_sums_open(&self->model->sums, on, capacity.tokens);
    list_metrics(self, goal->metrics);
    list_metrics(self, self->model->sums.metrics);
    PUSH(&self->metrics, (metric){0});
    return self;
}

static void release_results(engine *self) {
    device_host_release(self->device, self->statistics);
    device_host_release(self->device, self->predictions);
    device_host_release(self->device, self->outputs);
}

void engine_free(engine *self) {
    release_results(self);
    targets_free(&self->targets);
    free(self->metrics.items);
    free(self->results.items);
    free(self->timings.items);
    ragged_free(&self->rows);
    shard_prefetch_free(self->tape.shard_prefetch);
    tape_free(&self->tape);
    model_free(self->model);
    device_free(self->device);
    free(self);
}

void engine_connect(engine *self, process_group *replicas, process_group *tensor_group, bool trains) {
    self->replicas = replicas;
    self->tape.tensor_group = tensor_group;
    self->tape.shard_prefetch = shard_prefetch_new(&self->model->parameters, &self->model->blocks, replicas, trains);
}

void engine_gather_weights(engine *self) {
    EACH (group, &self->model->parameters.groups)
        shard_prefetch_publish(self->tape.shard_prefetch, *group);
    shard_prefetch_end_publish(self->tape.shard_prefetch);
}

void engine_prepare_training(engine *self, const optimizer_settings *optimizer, float *shared) {
    self->gradient = parameters_allocate_gradient(&self->model->parameters, shared);
    optimizer_allocate(optimizer, &self->model->parameters);
}

/* It stands still while this process waits for another. */
static double working_clock(const engine *self) {
    return clock_seconds() - process_group_waited_seconds(self->replicas) -
           process_group_waited_seconds(self->tape.tensor_group);
}

static void begin_phase(engine *self, phase which) {
    device *on = self->device;
    on->peak_bytes = on->used_bytes;
    self->phase_start = working_clock(self);
    if (device_is_asynchronous(on))
        PUSH(&self->timings, (timed_phase){which, device_mark(on, STREAM_MAIN), NULL});
}

static void end_phase(engine *self, phase which) {
    device *on = self->device;
    if (device_is_asynchronous(on))
        self->timings.items[self->timings.count - 1].end = device_mark(on, STREAM_MAIN);
    else
        self->tally.seconds[which] += working_clock(self) - self->phase_start;
    self->tally.peak_bytes[which] = MAX(self->tally.peak_bytes[which], on->peak_bytes);
}

void engine_prepare_tape(engine *self, const engine_job *job) {
    tape *t = &self->tape;
    const int64_t targets = self->rows.shape.targets;
    t->recording = job->trains;
    t->gradient_scale =
        precision_is_mixed(self->device->settings.precision) ? loss_scale_factor(job->loss_scale, targets) : 1;
}

void engine_fetch_statistics(engine *self) {
    const int64_t targets = self->rows.shape.targets - self->rows.fillers.targets;
    const int64_t first = self->statistics_count, width = self->rows.capacity.value_width;
    if (width)
        device_fetch(self->device, STREAM_MAIN, self->outputs + first * width, self->rows.outputs,
                     targets * width * (int64_t)sizeof *self->outputs);
    else
        device_fetch(self->device, STREAM_MAIN, self->statistics + first, self->rows.statistics,
                     targets * (int64_t)sizeof *self->statistics);
    if (self->rows.predictions && !self->tape.recording)
        device_fetch(self->device, STREAM_MAIN, self->predictions + first, self->rows.predictions,
                     targets * (int64_t)sizeof *self->predictions);
    self->statistics_count += targets;
}

static void run_pass(engine *self, const engine_job *job, micro_batch micro) {
    const gradient_listener *listener = micro.is_last ? job->listener : NULL;
    tape *t = &self->tape;
    engine_prepare_tape(self, job);
    /* What a listener, a process group or a transfer does is no launch, and cannot be recorded. */
    cuda_graph_begin_pass(&self->cuda_graphs, t,
                          !listener && !t->tensor_group && !shard_prefetch_is_busy(t->shard_prefetch) &&
                              !model_moves_activations(self->model));
    const phase last = job->trains ? PHASE_BACKWARD : PHASE_FORWARD;
    for (phase which = PHASE_FORWARD; which <= last; which++) {
        begin_phase(self, which);
        cuda_graph_begin_phase(&self->cuda_graphs, self->device, (int)which);
        if (which == PHASE_BACKWARD)
            blocks_backward(&self->model->blocks, t, listener);
        else
            objective_forward(self->objective, t, blocks_forward(&self->model->blocks, t), &self->model->output);
        cuda_graph_end_phase(&self->cuda_graphs, self->device, (int)which);
        if (which == last)
            shard_prefetch_end_pass(t->shard_prefetch);
        end_phase(self, which);
    }
    cuda_graph_end_pass(&self->cuda_graphs, t);
    engine_fetch_statistics(self);
}

static void choose_targets(engine *self, const data_batch *batch) {
    objective_choose_targets(self->objective, batch, &self->targets);
    const int64_t count = (int64_t)self->targets.all.count;
    if (count >= self->statistics_room) {
        const int64_t room = self->statistics_room = 2 * count + 1, width = self->rows.capacity.value_width;
        release_results(self);
        self->statistics = device_host_take(self->device, room * (int64_t)sizeof *self->statistics);
        if (self->rows.predictions)
            self->predictions = device_host_take(self->device, room * (int64_t)sizeof *self->predictions);
        if (width)
            self->outputs = device_host_take(self->device, room * width * (int64_t)sizeof *self->outputs);
    }
    self->statistics_count = 0;
}

void engine_run(engine *self, const data_batch *batch, const engine_job *job) {
    if (job->trains)
        tracking_begin(&self->model->parameters);
    choose_targets(self, batch);
    block_sums_clear(self->tape.sums, self->device);
    /* The buffers hold micro_rows of the longest row. A GPU wants them full, however short the rows are. */
    const bool fills_buffers = self->device->traits.wants_long_passes && !self->objective->keeps_micro_batches &&
                               self->schedule->fills_buffers;
    const int64_t most_rows = fills_buffers ? batch->row_count : job->micro_rows;
    int64_t row = 0, record = 0;
    for (bool last = false; !last;) { /* also without rows, for the listener's and the other replicas' sake */
        if (record == batch_first_record(batch, row))
            row = MIN(row + most_rows, batch->row_count);
        const int64_t first = record;
        record = ragged_load(&self->rows, self->device, batch, &self->targets, job->place, record,
                             batch_first_record(batch, row));
        last = shard_prefetch_begin_pass(self->tape.shard_prefetch, job->trains, record < batch->record_count);
        self->schedule->add(self, job, (micro_batch){batch, first, record, last});
    }
    self->tally.abandoned |= self->schedule->finish && !self->schedule->finish(self, job);
}

static void collect_timings(engine *self) {
    device *on = self->device;
    EACH (timed, &self->timings) {
        self->tally.seconds[timed->which] += device_mark_seconds(on, timed->start, timed->end);
        device_mark_release(on, timed->start);
        device_mark_release(on, timed->end);
    }
    self->timings.count = 0;
}

head_results engine_head_results(const engine *self, const data_batch *batch) {
    return (head_results){batch, &self->targets, self->statistics, self->outputs, self->predictions};
}

void engine_collect(engine *self, const data_batch *batch) {
    device_wait(self->device, STREAM_MAIN);
    collect_timings(self);
    self->results.count = 0;
    while (self->tally.abandoned && (int64_t)self->results.count < batch->record_count)
        PUSH(&self->results, (record_loss){0});
    if (self->tally.abandoned)
        return;
    CHECK(self->statistics_count == (int64_t)self->targets.all.count);
    const head_results found = engine_head_results(self, batch);
    for (int64_t record = 0; record < batch->record_count; record++) {
        const record_loss loss = self->objective->score(&found, record, &self->tally.named);
        PUSH(&self->results, loss);
        self->tally.loss += loss.sum;
        self->tally.targets += loss.count;
    }
    block_sums_collect(self->tape.sums, self->device, &self->tally.named);
    self->tally.rows += batch->row_count;
    self->tally.tokens += batch->token_count;
}

engine_tally engine_take_tally(engine *self) {
    engine_tally tally = self->tally;
    tally.flops = self->tape.flops;
    tally.calls = self->device->paths.calls;
    self->device->paths.calls = (path_counts){0};
    self->tally = (engine_tally){0};
    self->tape.flops = 0;
    return tally;
}

void engine_tally_add_costs(engine_tally *total, const engine_tally *more) {
    path_counts_add(&total->calls, &more->calls, 1);
    for (phase which = 0; which < PHASE_COUNT; which++) {
        total->seconds[which] += more->seconds[which];
        total->peak_bytes[which] = MAX(total->peak_bytes[which], more->peak_bytes[which]);
    }
}

void engine_update(engine *self, const optimizer_settings *optimizer, const optimizer_step *step) {
    begin_phase(self, PHASE_OPTIMIZER);
    parameter_store *store = &self->model->parameters;
    if (step) {
        EACH (group, &store->groups) { /* one group is on its way while the next is updated */
            optimizer_update(optimizer, store, *group, step);
            shard_prefetch_publish(self->tape.shard_prefetch, *group);
        }
        shard_prefetch_end_publish(self->tape.shard_prefetch);
        tracking_adopt(store);
    } else {
        parameters_clear_gradient(store);
    }
    end_phase(self, PHASE_OPTIMIZER);
}
