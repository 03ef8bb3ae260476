/* The first values of the tensors that a tuning derives from its base: a table of a changed vocabulary, a module's
 * copy, tokens' rows, and DoRA's magnitudes. None depends on the layout. */
#pragma once

#include "models/load.h"
#include "nn/store/weights.h"

/* A tensor of the base, as the tuned model sees it. A table comes from the adapter's files if peft saved it there, and
 * the rows of new tokens are the mean of the old ones. */
typedef struct {
    weight_source source;
    const model_architecture *architecture;
    int64_t columns, stored_rows;
    float *mean; /* NULL if no row is new */
} base_tensor;

/* `base` is NULL for random weights, and `adapter` may be. Close `out` after a failure too. */
bool base_tensor_open(const model *of, const tensor_view *view, const tensor_store *base, const tensor_store *adapter,
                      int64_t seed, base_tensor *out, error *err);
/* Elements of the whole tensor. Several threads may read at a time. */
bool base_tensor_read(const base_tensor *self, int64_t first, int64_t count, float *out, error *err);
void base_tensor_close(base_tensor *self);

/* Whether the view is a table that cannot be read from the base's files as it lies there. */
bool first_values_amend(const model *of, const tensor_view *view);
/* Whether a lookup in the frozen embedding may need a row that the base's files do not have as it is. */
bool first_values_need_embedding(const model *of);
/* Fills those tables and all that is copied from the base; or only the table `only`, unless that is NULL. `seed` is
 * that of a base with random weights. */
bool first_values_fill(model *self, const model_source *source, int64_t seed, const tensor_view *only, error *err);
/* Refuses to go on training an adapter whose own frozen tables matter, since a checkpoint holds only what trains. */
bool first_values_check_tables(const model *of, const model_source *source, error *err);

/* Sets each magnitude to its row's norm, so that DoRA starts as the base. This is a pass on the tape, which all ranks
 * and replicas make together. The new weights must then be published. */
void first_values_measure_magnitudes(model *self, tape *t);
