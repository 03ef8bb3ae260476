#include "speed.h"

static const char *const names[SPEED_FIGURES] = {"step_seconds",
                                                 "forward_seconds",
                                                 "backward_seconds",
                                                 "optimizer_seconds",
                                                 "tokens_per_second",
                                                 "tflops",
                                                 "mfu",
                                                 "device_bytes",
                                                 "host_bytes",
                                                 "images_per_second",
                                                 "forward_tokens_per_second",
                                                 "backward_tokens_per_second"};

static const char image_formula[] =
    "6 x weights x the pixels of their layer's result, padding included (4 x for the first layer); "
    "without what is recomputed";
static const char formula[] =
    "6 x matmul weights x tokens (targets, for the head) + 12 x layers x heads x head width x pairs "
    "that attention sees; less for what is frozen, and without what is recomputed";

void speed_note(speed_meter *self, const json_t *step, int64_t warmup) {
    if (self->steps_seen++ < warmup)
        return;
    for (size_t i = 0; i < COUNT(names); i++)
        if (json_is_number(json_object_get(step, names[i])))
            PUSH(&self->figures[i], json_get_figure(step, names[i]));
}

static int compare_figures(const void *a, const void *b) {
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median(double *values, size_t count) {
    qsort(values, count, sizeof *values, compare_figures);
    return (values[(count - 1) / 2] + values[count / 2]) / 2;
}

json_t *speed_record(speed_meter *self, int64_t step) {
    if (!self->figures[0].count)
        return NULL;
    json_t *record = json_build("{sI sI}", "step", step, "measured_steps", (int64_t)self->figures[0].count);
    for (size_t i = 0; i < COUNT(names); i++)
        if (self->figures[i].count)
            json_object_set_new(record, names[i], json_figure(median(self->figures[i].items, self->figures[i].count)));
    json_object_set_new(record, "flops_formula",
                        json_string(json_object_get(record, "images_per_second") ? image_formula : formula));
    return record;
}
