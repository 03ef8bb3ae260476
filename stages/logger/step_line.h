/* The figures of a `step` record, read straight from its line. Nearly all of a long run's records are these, and
 * building a json_t for each would take most of the time of `top` and `report`. */
#pragma once

#include "base/json.h"

typedef struct {
    const char *name; /* not ended by a NUL, and not checked for UTF-8 */
    size_t name_bytes;
    double value;
} named_figure;

typedef VECTOR(named_figure) named_figures;

/* Ready when zeroed, and to be used again for each line. A figure that is null or absent is NaN. Figures may be off
 * in their last bit. */
typedef struct {
    double step, time, epoch, loss, accuracy, lr, grad_norm, tokens, tokens_per_second, device_bytes, host_bytes;
    double step_seconds, forward_seconds, backward_seconds, optimizer_seconds, images_per_second;
    named_figures task_loss, wait_seconds; /* the names last as long as the line, and until the next call */
    json_t *unescaped;
} step_line;

/* False unless `line`, which must end with a newline, is a whole `step` record. */
bool step_line_read(step_line *self, const char *line, size_t size);
void step_line_free(step_line *self);
