#include "view.h"

#include <math.h>

#include "base/text.h"

static bool is(const json_t *record, const char *event) {
    return text_equal(json_get_text(record, "event"), event);
}

static const char *text_of(const json_t *record, const char *key) {
    const char *text = json_get_text(record, key);
    return text ? text : "?";
}

static int64_t whole(const json_t *record, const char *key) {
    double value = json_get_figure(record, key);
    return fabs(value) < 0x1p62 ? (int64_t)value : 0;
}

void view_follow(view *self, const json_t *record) {
    if (is(record, "start"))
        *self = (view){.steps = whole(record, "steps")};
    if (!is(record, "step"))
        return;
    double time = json_get_figure(record, "time");
    double seconds = self->timed_steps ? time - self->last_time : json_get_figure(record, "step_seconds");
    self->last_time = time;
    if (seconds >= 0) /* a plain mean at first, then one over the last 200 steps or so */
        self->seconds_a_step += (seconds - self->seconds_a_step) / (double)MIN(self->timed_steps + 1, 200);
    self->timed_steps++;
}

static void describe_step(const view *self, const json_t *record, bool bar, buffer *out) {
    enum { BAR_WIDTH = 10 };
    int64_t step = whole(record, "step");
    bool known = step <= self->steps && self->steps > 0;
    if (bar && known) {
        int filled = (int)((double)step / (double)self->steps * BAR_WIDTH);
        buffer_print(out, "[%.*s%*s] ", filled, "##########", BAR_WIDTH - filled, "");
    }
    buffer_print(out, "step %" PRId64, step);
    if (known)
        buffer_print(out, "/%" PRId64, self->steps);
    buffer_print(out, "  loss %.4f  %s tokens/s", json_get_figure(record, "loss"),
                 figure_count(whole(record, "tokens_per_second")).text);
    if (known)
        buffer_print(out, "  %s left", figure_seconds((double)(self->steps - step) * self->seconds_a_step).text);
    buffer_print(out, "  lr %.2e  grad norm %.3g  epoch %" PRId64, json_get_figure(record, "lr"),
                 json_get_figure(record, "grad_norm"), whole(record, "epoch"));
}

static void describe_start(const json_t *record, buffer *out) {
    int64_t done = whole(record, "step"), replicas = whole(record, "replicas"), threads = whole(record, "threads");
    if (done)
        buffer_print(out, "resuming after step %" PRId64 " of %" PRId64, done, whole(record, "steps"));
    else
        buffer_print(out, "training for %" PRId64 " steps", whole(record, "steps"));
    buffer_print(out, ": %s parameters, %" PRId64 " replica%s of %" PRId64 " thread%s, %s kernels",
                 figure_count(whole(record, "parameters")).text, replicas, replicas == 1 ? "" : "s", threads,
                 threads == 1 ? "" : "s", text_of(record, "kernels"));
}

static void describe(const view *self, const json_t *record, bool bar, buffer *out) {
    int64_t step = whole(record, "step");
    if (is(record, "step"))
        describe_step(self, record, bar, out);
    else if (is(record, "start"))
        describe_start(record, out);
    else if (is(record, "eval"))
        buffer_print(out, "step %" PRId64 "  %s loss %.4f  perplexity %.2f", step, text_of(record, "split"),
                     json_get_figure(record, "loss"), json_get_figure(record, "perplexity"));
    else if (is(record, "checkpoint"))
        buffer_print(out, "step %" PRId64 "  saved %s (%s, %s)", step, text_of(record, "path"),
                     text_of(record, "reason"), figure_bytes(whole(record, "bytes")).text);
    else if (is(record, "skip"))
        buffer_print(out, "step %" PRId64 "  skipped: %s", step, text_of(record, "reason"));
    else if (is(record, "bad_record"))
        buffer_print(out, "bad record: %s:%" PRId64 ": %s", text_of(record, "file"), whole(record, "line"),
                     text_of(record, "cause"));
    else if (is(record, "warning"))
        buffer_print(out, "warning: %s", text_of(record, "message"));
    else if (is(record, "done") || is(record, "stopped"))
        buffer_print(out, "%s at step %" PRId64 "; weights_hash %s", text_of(record, "event"), step,
                     text_of(record, "weights_hash"));
    else
        json_append(out, record, 0);
}

char *view_line(const view *self, const json_t *record, bool bar) {
    buffer line = {0};
    describe(self, record, bar, &line);
    char *safe = text_printable(line.items, line.count, false);
    free(line.items);
    return safe;
}
