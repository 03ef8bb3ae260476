/* The figures of a `step` record, read straight from its line. Nearly all of a long run's records are these, and
 * building a json_t for each would take most of the time of `tail`, `top` and `report`. */
#pragma once

#include "base/json.h"

typedef struct {
    const char *name; /* not ended by a NUL, and not checked for UTF-8 */
    size_t name_bytes;
    double value;
} named_figure;

typedef VECTOR(named_figure) named_figures;

/* The numbers that any view shows. */
/* clang-format off */
#define STEP_FIGURES(F) \
    F(step) F(time) F(epoch) F(loss) F(accuracy) F(top5_accuracy) F(lr) F(grad_norm) F(loss_scale) F(peers) \
    F(tokens) F(real_share) F(target_share) F(tokens_per_second) F(images_per_second) F(mfu) F(device_bytes) \
    F(host_bytes) F(step_seconds) F(forward_seconds) F(backward_seconds) F(optimizer_seconds) \
    F(balance_loss) F(peak_expert_load) F(idle_expert_share)
/* clang-format on */

/* Ready when zeroed, and to be used again for each line. A figure that is null or absent is NaN. */
typedef struct {
#define FIELD(name) double name;
    STEP_FIGURES(FIELD)
#undef FIELD
    named_figures task_loss, wait_seconds; /* the names last as long as the line or record, and until the next call */
    json_t *unescaped;
} step_line;

/* False unless `line`, which must end with a newline, is a whole `step` record. */
bool step_line_read(step_line *self, const char *line, size_t size);
/* The same figures, of a record of any kind that is already parsed. */
void step_line_take(step_line *self, const json_t *record);
void step_line_free(step_line *self);

/* 0 for what is no number, or is absurd. */
static inline int64_t whole_number(double value) {
    return value > -0x1p62 && value < 0x1p62 ? (int64_t)value : 0;
}
