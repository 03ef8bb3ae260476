#include "generate/logits.h"

#include <math.h>

#include "nn/ops/split.h"

static int64_t piece_bytes(const pass_logits *self, int64_t rows) {
    return rows * self->share * (int64_t)sizeof(float);
}

static bool is_in_place(const pass_logits *self) {
    return self->host == self->device && self->ranks == 1;
}

void pass_logits_init(pass_logits *self, const model *of, const tape *t, int64_t most_rows) {
    device *on = t->device;
    *self = (pass_logits){&of->output, on,
                          on,          model_outputs(of),
                          most_rows,   .ranks = is_split(of->output.weight) ? of->parameters.place.size : 1};
    self->share = divide_up(self->outputs, self->ranks);
    error err;
    if (on->traits.has_own_memory || on->counting)
        CHECK(device_open((device_settings){"auto", .threads = MAX(on->settings.threads, 1)}, &self->host, &err));
    self->pieces = device_take(on, self->ranks * piece_bytes(self, most_rows));
    self->values =
        is_in_place(self) ? self->pieces : device_host_take(on, most_rows * self->outputs * (int64_t)sizeof(float));
    self->statistics = NEW_ARRAY(softmax_statistics, most_rows);
    self->no_labels = memset(NEW_ARRAY(int32_t, most_rows), -1, (size_t)most_rows * sizeof(int32_t));
}

void pass_logits_free(pass_logits *self) {
    if (!is_in_place(self))
        device_host_release(self->device, self->values);
    device_release(self->device, self->pieces, self->ranks * piece_bytes(self, self->most_rows));
    if (self->host != self->device)
        device_free(self->host);
    free(self->statistics);
    free(self->no_labels);
}

static void fetch_pieces(pass_logits *self, int64_t rows) {
    const int64_t runs = self->ranks > 1 ? rows : 1; /* a whole matrix is one run */
    for (parallel_rank place = {0, (int)self->ranks}; place.rank < place.size; place.rank++) {
        const int64_t width = rank_share(place, self->outputs);
        for (int64_t run = 0; run < runs; run++)
            device_fetch(self->device, STREAM_MAIN,
                         self->values + run * self->outputs + rank_first(place, self->outputs),
                         self->pieces + place.rank * rows * self->share + run * width,
                         rows / runs * width * (int64_t)sizeof(float));
    }
    device_wait(self->device, STREAM_MAIN);
}

/* The loss sees logits that were rounded before their cap. Only a CPU can have its very bits, so only a CPU does this.
 */
static void compute_rounded(const pass_logits *self, tape *t, tensor *x, float *out) {
    output_layer uncapped = *self->layer;
    uncapped.logits.cap = 0;
    op_logits(t, x, &uncapped, out);
    const int64_t count = t->rows->shape.targets * uncapped.weight->rows;
    dtype_round(self->device->settings.precision.activations, out, count);
    if (self->layer->logits.cap != 0)
        LAUNCH(self->device, soft_cap, .count = count, .cap = self->layer->logits.cap, .x = out);
}

void pass_logits_compute(pass_logits *self, tape *t, tensor *x) {
    const int64_t rows = t->rows->shape.targets;
    CHECK(rows <= self->most_rows);
    float *own = self->pieces + split_place(t, self->layer->weight).rank * rows * self->share;
    if (self->host == self->device && precision_is_mixed(self->device->settings.precision))
        compute_rounded(self, t, x, own);
    else
        op_logits(t, x, self->layer, own);
    if (self->ranks > 1)
        all_gather(t->tensor_group, STREAM_MAIN, own, self->pieces, piece_bytes(self, rows));
    if (!is_in_place(self))
        fetch_pieces(self, rows);
    LAUNCH(self->host, softmax_sums, .rows = rows, .width = self->outputs, .stride = self->outputs,
           .labels = self->no_labels, .logits = (activation *)self->values, .statistics = self->statistics,
           .whole_width = (int32_t)self->outputs);
}

double pass_logits_log_probability(const pass_logits *self, int64_t row, int32_t id) {
    const softmax_statistics *of = &self->statistics[row];
    return (double)self->values[row * self->outputs + id] - of->highest - log((double)of->sum);
}
