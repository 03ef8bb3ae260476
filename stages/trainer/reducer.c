#include "reducer.h"

#include "base/clock.h"
#include "collective/verdict.h"

static int64_t gradient_bytes(const reducer *self) {
    return self->store->flat_count * (int64_t)sizeof(float);
}

void reducer_init(reducer *self, stage *owner, const parameter_store *store) {
    bool shared = owner->processes > 1 || json_get_flag(stage_fact(owner, "averaging"), "changes_gradients");
    *self = (reducer){owner, shared ? stage_port(owner, "gradients") : NULL, .store = store};
    self->square_sum = device_take(store->device, sizeof(double));
}

bool reducer_gradient_memory(reducer *self, float **shared, error *err) {
    *shared = NULL;
    if (!self->averager)
        return true;
    segment *own = &self->averager->memory;
    if (!segment_size(own, gradient_bytes(self), err) || !segment_reserve(own, 0, gradient_bytes(self), err))
        return false;
    *shared = (float *)own->base;
    return true;
}

static void group_done(void *context, const parameter_group *group) {
    reducer *self = context;
    if (self->averager)
        port_send(self->averager, 0,
                  message_new("bucket", self->step,
                              json_build("{sI sI}", "first", group->flat_offset, "count", group->count)));
    else
        LAUNCH(self->store->device, square_sum, group->count, group->planes[PLANE_GRADIENT], self->square_sum);
}

gradient_listener reducer_begin(reducer *self, int64_t step) {
    self->step = step;
    device_zero(self->store->device, self->square_sum, sizeof(double));
    return (gradient_listener){group_done, self};
}

static json_t *exchange(reducer *self, const char *question, const char *answer, int64_t step, json_t *summary) {
    double start = clock_seconds();
    const char *split = json_get_text(summary, "split");
    port_send(self->averager, 0, message_new(question, step, json_incref(summary)));
    json_t *message = NULL;
    do {
        json_decref(message);
        message = stage_receive(self->stage, self->averager, NULL);
        CHECK(message);
    } while (!message_is(message, answer) || message_step(message) != step ||
             (split && !text_equal(split, json_get_text(message, "split"))));
    json_decref(summary);
    message_take(message, "{s{}}", "sums");
    self->waited_seconds += clock_seconds() - start;
    return message;
}

json_t *reducer_verdict(reducer *self, json_t *summary, double clip) {
    if (self->averager) {
        json_object_set_new(summary, "clip", json_real(clip));
        return exchange(self, "summary", "verdict", self->step, summary);
    }
    double square_sum;
    device_read(self->store->device, &square_sum, self->square_sum, sizeof square_sum);
    json_t *verdict = verdict_decide(summary, square_sum, clip);
    json_decref(summary);
    return verdict;
}

json_t *reducer_total(reducer *self, int64_t step, const char *split, json_t *summary) {
    json_object_set_new(summary, "split", json_string(split));
    return self->averager ? exchange(self, "tally", "total", step, summary) : summary;
}

const float *reducer_gradient(reducer *self) {
    if (!self->averager)
        return NULL;
    const float *sum = segment_view(&self->averager->peers[0].memory, 0, gradient_bytes(self));
    if (!sum)
        die("the averager's segment is smaller than the gradient's %" PRId64 " bytes", gradient_bytes(self));
    return sum;
}
