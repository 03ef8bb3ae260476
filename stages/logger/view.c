#include "view.h"

#include <math.h>

#include "base/text.h"

/* These keep a record's text within what display.c writes at once. metrics.jsonl has the rest. */
enum { SHOWN_TASKS = 8, SHOWN_TENSORS = 12, SHOWN_RECORDS = 5, NAME_BYTES = 64, PATH_BYTES = 400 };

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

void view_follow_step(view *self, double time, double step_seconds) {
    double seconds = self->timed_steps ? time - self->last_time : step_seconds;
    self->last_time = time;
    if (seconds >= 0) /* a plain mean at first, then one over the last 200 steps or so */
        self->seconds_a_step += (seconds - self->seconds_a_step) / (double)MIN(self->timed_steps + 1, 200);
    self->timed_steps++;
}

void view_follow(view *self, const json_t *record) {
    if (is(record, "start"))
        *self = (view){.steps = whole(record, "steps")};
    else if (is(record, "step"))
        view_follow_step(self, json_get_figure(record, "time"), json_get_figure(record, "step_seconds"));
    else if (is(record, "pause") || is(record, "continue") || is(record, "restart"))
        self->last_time = NAN; /* this gap says nothing about the steps to come */
}

/* Keeps the end of a long name, where names differ. */
static char *shortened(const char *text, size_t most_bytes) {
    char *safe = text_printable(text, strlen(text), false);
    size_t size = strlen(safe);
    if (size <= most_bytes)
        return safe;
    const char *end = safe + size - (most_bytes - strlen("..."));
    while (*end && !text_valid_utf8(end, strlen(end)))
        end++;
    char *brief = text_format("...%s", end);
    free(safe);
    return brief;
}

static void add_percentage(const json_t *record, const char *key, const char *label, buffer *out) {
    double share = json_get_figure(record, key);
    if (!isnan(share))
        buffer_print(out, "  %s %.1f%%", label, 100 * share);
}

static void add_task_losses(const json_t *record, buffer *out) {
    const char *task;
    json_t *losses = json_object_get(record, "task_loss"), *loss;
    size_t count = 0;
    json_object_foreach (losses, task, loss) {
        if (!json_is_number(loss) || count++ >= SHOWN_TASKS)
            continue;
        char *name = shortened(task, NAME_BYTES);
        buffer_print(out, "  %s loss %.4f", name, json_number_value(loss));
        free(name);
    }
    if (count > SHOWN_TASKS)
        buffer_print(out, "  and %zu more tasks", count - SHOWN_TASKS);
}

static void add_timing(const json_t *record, buffer *out) {
    double seconds = json_get_figure(record, "step_seconds"), waited = 0;
    if (!(seconds > 0))
        return;
    const char *stage;
    json_t *wait;
    json_object_foreach (json_object_get(record, "wait_seconds"), stage, wait)
        waited += json_number_value(wait);
    buffer_print(out, seconds < 1 ? "  %.1f ms" : "  %.2f s", seconds < 1 ? 1000 * seconds : seconds);
    if (json_object_get(record, "forward_seconds"))
        buffer_print(out, " (forward %.0f%%, backward %.0f%%, optimizer %.0f%%, waiting %.0f%%)",
                     100 * json_get_figure(record, "forward_seconds") / seconds,
                     100 * json_get_figure(record, "backward_seconds") / seconds,
                     100 * json_get_figure(record, "optimizer_seconds") / seconds, 100 * waited / seconds);
}

static void add_accuracies(const json_t *record, buffer *out) {
    add_percentage(record, "accuracy", "accuracy", out);
    add_percentage(record, "top5_accuracy", "top-5", out);
}

static void add_throughput(const json_t *record, buffer *out) {
    const double images = json_get_figure(record, "images_per_second");
    if (!json_object_get(record, "images_per_second"))
        buffer_print(out, "  %s tokens/s", figure_count(whole(record, "tokens_per_second")).text);
    else if (images < 100)
        buffer_print(out, "  %.1f images/s", images);
    else
        buffer_print(out, "  %s images/s", figure_count(whole(record, "images_per_second")).text);
}

/* The most telling come first, since a live line is cut to the terminal's width. */
static void add_step_details(const json_t *record, buffer *out) {
    add_accuracies(record, out);
    add_task_losses(record, out);
    if (json_object_get(record, "loss_scale"))
        buffer_print(out, "  loss scale %.10g", json_get_figure(record, "loss_scale"));
    add_percentage(record, "mfu", "mfu", out);
    add_percentage(record, "real_share", "real", out);
    add_percentage(record, "target_share", "targets", out);
    if (whole(record, "device_bytes"))
        buffer_print(out, "  device %s", figure_bytes(whole(record, "device_bytes")).text);
    if (whole(record, "host_bytes"))
        buffer_print(out, "  host %s", figure_bytes(whole(record, "host_bytes")).text);
    add_timing(record, out);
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
    buffer_print(out, "  loss %.4f", json_get_figure(record, "loss"));
    add_throughput(record, out);
    if (whole(record, "peers"))
        buffer_print(out, "  %" PRId64 " peer%s", whole(record, "peers"), whole(record, "peers") == 1 ? "" : "s");
    if (known)
        buffer_print(out, "  %s left", figure_seconds((double)(self->steps - step) * self->seconds_a_step).text);
    buffer_print(out, "  lr %.2e  grad norm %.3g  epoch %" PRId64, json_get_figure(record, "lr"),
                 json_get_figure(record, "grad_norm"), whole(record, "epoch"));
    add_step_details(record, out);
}

static void add_parameters(const json_t *record, buffer *out) {
    int64_t all = whole(record, "parameters"), trainable = whole(record, "trainable");
    if (json_is_number(json_object_get(record, "trainable")) && trainable != all && all > 0)
        buffer_print(out, "%s trainable of %s parameters (%.3g%%)", figure_count(trainable).text,
                     figure_count(all).text, 100 * (double)trainable / (double)all);
    else
        buffer_print(out, "%s parameters", figure_count(all).text);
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
    if (json_get_text(record, "offload") && !text_equal(json_get_text(record, "offload"), "none"))
        buffer_print(out, ", offload = %s", text_of(record, "offload"));
    if (json_get_text(record, "device"))
        buffer_print(out, ", %s", text_of(record, "device"));
    else
        buffer_print(out, " of %" PRId64 " thread%s, %s kernels", threads, threads == 1 ? "" : "s",
                     text_of(record, "kernels"));
    if (json_get_text(record, "precision"))
        buffer_print(out, ", %s", text_of(record, "precision"));
}

static void describe_evaluation(const json_t *record, buffer *out) {
    buffer_print(out, "step %" PRId64 "  %s loss %.4f", whole(record, "step"), text_of(record, "split"),
                 json_get_figure(record, "loss"));
    if (json_object_get(record, "perplexity") && !json_object_get(record, "top5_accuracy"))
        buffer_print(out, "  perplexity %.2f", json_get_figure(record, "perplexity"));
    add_accuracies(record, out);
    add_task_losses(record, out);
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

/* The records of remote blocks; false for any other. */
static bool describe_remote(const json_t *record, buffer *out) {
    if (is(record, "serving"))
        describe_serving(record, out);
    else if (is(record, "served"))
        describe_served(record, out);
    else if (is(record, "server"))
        buffer_print(out, "found the server %s, with layers %s", text_of(record, "endpoint"),
                     text_of(record, "layers"));
    else if (is(record, "stopped") && !json_object_get(record, "weights_hash"))
        buffer_print(out, "stopped");
    else
        return false;
    return true;
}

static void describe(const view *self, const json_t *record, bool bar, buffer *out) {
    int64_t step = whole(record, "step");
    if (describe_remote(record, out))
        return;
    if (is(record, "step"))
        describe_step(self, record, bar, out);
    else if (is(record, "start"))
        describe_start(record, out);
    else if (is(record, "eval"))
        describe_evaluation(record, out);
    else if (is(record, "spike"))
        describe_spike(record, out);
    else if (is(record, "restart"))
        describe_restart(record, out);
    else if (is(record, "swap"))
        describe_swap(record, out);
    else if (is(record, "pause") || is(record, "continue"))
        buffer_print(out, "step %" PRId64 "  %s", step, is(record, "pause") ? "paused" : "continued");
    else if (is(record, "rollback"))
        buffer_print(out, "back to step %" PRId64 "; the steps after it will come again", step);
    else if (is(record, "speed"))
        describe_speed(record, out);
    else if (is(record, "inspect"))
        buffer_print(out, "step %" PRId64 "  inspected %zu tensors", step,
                     json_array_size(json_object_get(record, "tensors")));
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
    else if (is(record, "round"))
        buffer_print(out, "step %" PRId64 "  round of %" PRId64 " peer%s: %s rows, loss %.4f, sent %s", step,
                     whole(record, "peers"), whole(record, "peers") == 1 ? "" : "s",
                     figure_count(whole(record, "rows")).text, json_get_figure(record, "loss"),
                     figure_bytes(whole(record, "sent_bytes")).text);
    else if (is(record, "peer") || is(record, "resync") || is(record, "redo") || is(record, "left_out") ||
             is(record, "waiting"))
        buffer_print(out, "swarm: %s", text_of(record, "message"));
    else
        json_append(out, record, 0);
}

/* ---- The lines under a record's first. Each name in them has been made printable. ---- */

static void add_spike_records(const json_t *records, buffer *out) {
    size_t count = json_array_size(records);
    for (size_t i = 0; i < MIN(count, SHOWN_RECORDS); i++) {
        const json_t *each = json_array_get(records, i);
        char *file = shortened(text_of(each, "file"), PATH_BYTES);
        buffer_print(out, "\n  %s", file);
        if (whole(each, "line"))
            buffer_print(out, ":%" PRId64, whole(each, "line"));
        buffer_print(out, "  loss %.4f", json_get_figure(each, "loss"));
        free(file);
    }
    if (count > SHOWN_RECORDS)
        buffer_print(out, "\n  and %zu more in metrics.jsonl", count - SHOWN_RECORDS);
}

static void add_speed_details(const json_t *record, buffer *out) {
    char *formula = shortened(text_of(record, "flops_formula"), PATH_BYTES);
    buffer_print(out, "\n");
    add_throughput(record, out);
    buffer_print(out, "  %.4g TFLOPS", json_get_figure(record, "tflops"));
    add_percentage(record, "mfu", "mfu", out);
    if (json_object_get(record, "forward_tokens_per_second"))
        buffer_print(out, "  forward %s tokens/s  backward %s tokens/s",
                     figure_count(whole(record, "forward_tokens_per_second")).text,
                     figure_count(whole(record, "backward_tokens_per_second")).text);
    buffer_print(out, "  device %s  host %s\n  FLOPs = %s", figure_bytes(whole(record, "device_bytes")).text,
                 figure_bytes(whole(record, "host_bytes")).text, formula);
    free(formula);
}

static figure shape_of(const json_t *tensor) {
    figure shape = {"-"};
    size_t index, used = 0;
    const json_t *length;
    json_array_foreach (json_object_get(tensor, "shape"), index, length)
        if (used < sizeof shape.text)
            used += (size_t)snprintf(shape.text + used, sizeof shape.text - used, "%s%lld", index ? "x" : "",
                                     (long long)json_integer_value(length));
    return shape;
}

static const char *const tensor_figures[] = {"max", "min", "std", "mean", "grad_std", "grad_mean"};

static void add_tensor_row(const json_t *tensor, int name_width, buffer *out) {
    char *name = shortened(text_of(tensor, "name"), NAME_BYTES);
    buffer_print(out, "\n  %-*s %12s", name_width, name, shape_of(tensor).text);
    for (size_t i = 0; i < COUNT(tensor_figures); i++) {
        if (json_object_get(tensor, tensor_figures[i]))
            buffer_print(out, " %9.3g", json_get_figure(tensor, tensor_figures[i]));
        else
            buffer_print(out, " %9s", "-");
    }
    free(name);
}

/* Of a long list, the two ends: the embedding and first layer, and the last layer and head. */
static void add_tensor_table(const json_t *tensors, buffer *out) {
    size_t count = json_array_size(tensors), hidden = count > SHOWN_TENSORS ? count - SHOWN_TENSORS : 0, index;
    size_t name_width = strlen("tensor");
    const json_t *tensor;
    json_array_foreach (tensors, index, tensor)
        name_width = MAX(name_width, MIN(strlen(text_of(tensor, "name")), NAME_BYTES));
    buffer_print(out, "\n  %-*s %12s", (int)name_width, "tensor", "shape");
    for (size_t i = 0; i < COUNT(tensor_figures); i++)
        buffer_print(out, " %9s", tensor_figures[i]);
    json_array_foreach (tensors, index, tensor) {
        if (index < SHOWN_TENSORS / 2 || index >= SHOWN_TENSORS / 2 + hidden)
            add_tensor_row(tensor, (int)name_width, out);
        else if (index == SHOWN_TENSORS / 2)
            buffer_print(out, "\n  ... %zu more in metrics.jsonl", hidden);
    }
}

char *view_text(const view *self, const json_t *record, bool bar) {
    buffer line = {0}, text = {0};
    describe(self, record, bar, &line);
    char *safe = text_printable(line.items, line.count, false);
    buffer_append(&text, safe, strlen(safe));
    if (is(record, "spike"))
        add_spike_records(json_object_get(record, "records"), &text);
    if (is(record, "speed"))
        add_speed_details(record, &text);
    if (is(record, "inspect"))
        add_tensor_table(json_object_get(record, "tensors"), &text);
    free(safe);
    free(line.items);
    return text.items;
}
