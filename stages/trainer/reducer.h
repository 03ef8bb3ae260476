/* From this trainer's gradient to the step's verdict. Among replicas the gradient lives in shared memory, each group is
 * announced to the averager as backward finishes it, and the sum comes back in the averager's segment. A lone trainer
 * works the verdict out itself and waits for nobody. */
#pragma once

#include "nn/span.h"
#include "wire/stage.h"

typedef struct {
    stage *stage;
    port *averager; /* NULL when alone */
    const parameter_store *store;
    int64_t step;
    double *square_sum; /* on the device, when alone */
    double waited_seconds;
} reducer;

void reducer_init(reducer *self, stage *owner, const parameter_store *store);
/* Where the gradient must live: in *shared, or anywhere if that is NULL. */
bool reducer_gradient_memory(reducer *self, float **shared, error *err);

/* For the backward pass of `step`. */
gradient_listener reducer_begin(reducer *self, int64_t step);
/* Both take over this trainer's summary (collective/verdict.h) and return a new reference. */
json_t *reducer_verdict(reducer *self, json_t *summary, double clip);
json_t *reducer_total(reducer *self, int64_t step, const char *split, json_t *summary);

/* The summed gradient, flat, valid until the next backward pass; NULL when it is this trainer's own. */
const float *reducer_gradient(reducer *self);
