#include "remote_schedule.h"

#include "base/clock.h"

typedef struct {
    trip trip;
    int64_t first, end; /* of its records */
    double sent_time;   /* when it set out, forward or backward */
} remote_pass;

struct remote_schedule {
    engine *engine;
    relay *relay;
    dtype type;
    const parameter *deep_prompts; /* or NULL */
    remote_pass *ring;
    int64_t most;

    /* The batch under way. */
    const data_batch *batch; /* NULL between batches */
    const engine_job *job;
    int64_t started, past_head, finished;
    char *prompts;           /* packed */
    float *prompt_gradients; /* the step's sums so far */
    double start_time, travel_seconds[2];

    double phase_seconds[2]; /* of the last batch */
};

static const model_architecture *architecture_of(const remote_schedule *self) {
    return self->engine->model->architecture;
}

static call_shape shape_of_loaded(const remote_schedule *self) {
    const ragged_batch *rows = &self->engine->rows;
    return (call_shape){.trains = self->job->trains,
                        self->type,
                        architecture_of(self)->width,
                        rows->shape.tokens,
                        rows->shape.records,
                        self->deep_prompts ? rows->capacity.prompt_rows : 0};
}

static char *packed(const remote_schedule *self, const tensor *like, activation *data) {
    const call_shape shape = shape_of_loaded(self);
    char *bytes = allocate(1, (size_t)call_tensor_bytes(&shape));
    call_pack(tensor_array(self->engine->device, like, data), self->type, bytes);
    return bytes;
}

static int64_t deep_prompt_bytes(const remote_schedule *self) {
    return parameter_elements(self->deep_prompts) * (int64_t)sizeof(float);
}

static void begin_batch(remote_schedule *self, const data_batch *batch, const engine_job *job) {
    self->batch = batch;
    self->job = job;
    self->started = self->past_head = self->finished = 0;
    self->start_time = clock_seconds();
    self->travel_seconds[0] = self->travel_seconds[1] = 0;
    device *on = self->engine->device;
    on->peak_bytes = on->used_bytes;
    const parameter *deep = self->deep_prompts;
    if (!deep)
        return;
    const call_shape shape = shape_of_loaded(self);
    const int64_t count = shape.prompt_rows * shape.width;
    self->prompts = allocate((size_t)architecture_of(self)->layers, (size_t)call_prompt_bytes(&shape));
    for (int64_t layer = 0; layer < architecture_of(self)->layers; layer++)
        call_pack((device_array){on, dtype_at(deep->type, parameter_values(deep), layer * count), deep->type, count},
                  self->type, self->prompts + layer * call_prompt_bytes(&shape));
    if (!job->trains)
        return;
    self->prompt_gradients = allocate(1, (size_t)deep_prompt_bytes(self));
    device_read(on, self->prompt_gradients, parameter_gradient(deep), deep_prompt_bytes(self));
}

static tape *load(remote_schedule *self, const remote_pass *one) {
    engine *of = self->engine;
    ragged_load(&of->rows, of->device, self->batch, &of->targets, self->job->place, one->first, one->end);
    engine_prepare_tape(of, self->job);
    return &of->tape;
}

/* Runs the blocks before the layers, and the first layer's block, which adds the prompt. */
static tensor *run_front(remote_schedule *self) {
    model *of = self->engine->model;
    return blocks_run(&of->blocks, &self->engine->tape, 0, of->first_layer + 1, NULL);
}

static void start_pass(remote_schedule *self, remote_pass *one) {
    tape *t = load(self, one);
    const call_shape shape = shape_of_loaded(self);
    int32_t *outline = allocate(1, (size_t)call_outline_bytes(&shape));
    memcpy(outline, ragged_offsets(t->rows), (size_t)(shape.records + 1) * sizeof *outline);
    if (shape.trains)
        memcpy(outline + shape.records + 1, ragged_token_keys(t->rows), (size_t)shape.tokens * sizeof *outline);
    one->trip = (trip){shape, outline, .prompts = self->prompts};
    t->masks = t->recording;
    t->recording = false;
    const tensor *x = run_front(self);
    PUSH(&one->trip.cuts, (cut){0, packed(self, x, x->data)});
    tape_forget(t, NULL);
    t->masks = false;
    one->sent_time = clock_seconds();
    relay_send(self->relay, &one->trip);
}

static void note_arrival(remote_schedule *self, remote_pass *one, phase which) {
    const double now = clock_seconds();
    self->travel_seconds[which] += now - one->sent_time;
    one->sent_time = now;
}

/* Runs the head, and sends the gradient back. */
static void run_head(remote_schedule *self, remote_pass *one) {
    tape *t = load(self, one);
    model *of = self->engine->model;
    trip *way = &one->trip;
    activation *gradient = NULL;
    tensor *x = blocks_enter(t, architecture_of(self)->width, &gradient);
    const tensor like = *x;
    char *output = way->cuts.items[--way->cuts.count].input;
    call_unpack(output, self->type, tensor_array(t->device, x, x->data));
    free(output);
    tensor *hidden =
        blocks_run(&of->blocks, t, of->first_layer + (size_t)architecture_of(self)->layers, of->blocks.count, x);
    objective_forward(self->engine->objective, t, hidden, &of->output);
    engine_fetch_statistics(self->engine);
    note_arrival(self, one, PHASE_FORWARD);
    if (!self->job->trains)
        return;
    tape_unwind(t, 0);
    way->gradient = packed(self, &like, gradient);
    device_release(t->device, gradient, like.bytes);
    way->reached = architecture_of(self)->layers;
    if (self->deep_prompts)
        way->prompt_gradients = allocate((size_t)way->reached, (size_t)call_prompt_bytes(&way->shape));
    relay_send(self->relay, way);
}

static void run_front_backward(remote_schedule *self, remote_pass *one) {
    tape *t = load(self, one);
    const trip *way = &one->trip;
    tensor *x = run_front(self);
    call_unpack(way->gradient, self->type, tensor_array(t->device, x, tape_grad(t, x, &(bool){0})));
    tape_unwind(t, 0);
    const int64_t count = way->shape.prompt_rows * way->shape.width;
    for (int64_t layer = 0; count && layer < architecture_of(self)->layers; layer++)
        call_accumulate(way->prompt_gradients + layer * call_prompt_bytes(&way->shape), self->type, count,
                        tape_unscale(t), self->prompt_gradients + layer * count);
    note_arrival(self, one, PHASE_BACKWARD);
}

static void finish_pass(remote_schedule *self, remote_pass *one) {
    if (self->job->trains)
        run_front_backward(self, one);
    self->engine->tape.flops += one->trip.flops;
    trip_clear(&one->trip);
}

static void work_on(remote_schedule *self, remote_pass *one, void (*work)(remote_schedule *, remote_pass *),
                    phase which) {
    const double start = clock_seconds();
    work(self, one);
    self->engine->tally.seconds[which] += clock_seconds() - start;
}

/* Works until at most `in_flight` are left. Running the head comes first, since that gives the servers work. */
static void finish_until(remote_schedule *self, int64_t in_flight) {
    while (!self->relay->gave_up && self->started - self->finished > in_flight) {
        remote_pass *out = self->past_head < self->started ? &self->ring[self->past_head % self->most] : NULL,
                    *back = self->finished < self->past_head ? &self->ring[self->finished % self->most] : NULL;
        const trip *arrived = relay_await(self->relay, out ? &out->trip : NULL, back ? &back->trip : NULL);
        if (out && arrived == &out->trip) {
            work_on(self, out, run_head, PHASE_FORWARD);
            self->past_head++;
        } else if (back && arrived) {
            work_on(self, back, finish_pass, PHASE_BACKWARD);
            self->finished++;
        }
    }
}

/* If there is no room for another in flight, it first finishes an earlier one. */
static void add_micro_batch(engine *of, const engine_job *job, micro_batch micro) {
    remote_schedule *self = of->schedule_state;
    if (!self->engine->rows.shape.targets)
        return;
    if (!self->batch)
        begin_batch(self, micro.batch, job);
    finish_until(self, self->most - 1);
    if (self->relay->gave_up)
        return;
    remote_pass *one = &self->ring[self->started++ % self->most];
    *one = (remote_pass){.first = micro.first, .end = micro.end};
    work_on(self, one, start_pass, PHASE_FORWARD);
}

static void end_batch(remote_schedule *self) {
    engine *of = self->engine;
    const double seconds = clock_seconds() - self->start_time,
                 travelled = self->travel_seconds[0] + self->travel_seconds[1];
    for (phase which = PHASE_FORWARD; travelled > 0 && which <= PHASE_BACKWARD; which++) {
        self->phase_seconds[which] = seconds * self->travel_seconds[which] / travelled;
        of->tally.peak_bytes[which] = MAX(of->tally.peak_bytes[which], of->device->peak_bytes);
    }
    if (self->prompt_gradients)
        device_write(of->device, parameter_gradient(self->deep_prompts), self->prompt_gradients,
                     deep_prompt_bytes(self));
    for (int64_t i = 0; i < self->most; i++)
        trip_clear(&self->ring[i].trip);
    free(self->prompts);
    free(self->prompt_gradients);
    self->prompts = NULL;
    self->prompt_gradients = NULL;
    self->batch = NULL;
}

static bool finish_batch(engine *of, const engine_job *job) {
    remote_schedule *self = of->schedule_state;
    if (self->batch) {
        finish_until(self, 0);
        end_batch(self);
    } else {
        self->phase_seconds[0] = self->phase_seconds[1] = 0;
    }
    blocks_announce(&self->engine->model->blocks, job->listener);
    return !self->relay->gave_up;
}

remote_schedule *remote_schedule_install(engine *of, relay *by, int64_t most, dtype travel_type) {
    static const pass_schedule schedule = {.add = add_micro_batch, .finish = finish_batch};
    remote_schedule *self = NEW(remote_schedule);
    *self = (remote_schedule){of,
                              by,
                              travel_type,
                              of->model->blocks.items[of->model->first_layer].deep_prompts,
                              NEW_ARRAY(remote_pass, most),
                              .most = most};
    of->schedule = &schedule;
    of->schedule_state = self;
    return self;
}

double remote_schedule_phase_seconds(const remote_schedule *self, phase which) {
    return self->phase_seconds[which];
}
