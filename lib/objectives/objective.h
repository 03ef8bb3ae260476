/* An objective is what a model is trained for. It is one file in this folder, and a line in OBJECTIVES.
 *
 * For each batch it chooses the targets and their weights. In each pass it gets the model's last hidden states, and
 * applies the head, which forms the gradient. When the device is done, it scores each record from the head's results.
 *
 * Losses and gradients are sums, never means: the step divides them by the sum of the records' counts, over all
 * micro-batches and replicas. So the layout cannot change the result. */
#pragma once

#include "base/options.h"
#include "nn/ops/head.h"
#include "parallel/named_sums.h"
#include "wire/problem.h"

/* What an objective is chosen by. */
typedef struct {
    bool reads_images, has_classes;
    head_problem head;
} learning_problem;

/* What the head found for a whole batch, on the host. */
typedef struct {
    const data_batch *batch;
    const batch_targets *targets;
    const softmax_statistics *statistics; /* one for each target */
    const float *outputs;                 /* [targets, classes]: the logits, if the head fits values */
    const int32_t *predictions; /* each target's likeliest class, in an evaluation of a head that ranks labels */
} head_results;

typedef struct {
    double sum;
    int64_t count; /* what it adds to the step's divisor, which the records call `targets` */
} record_loss;

typedef struct {
    bool (*applies)(learning_problem problem); /* the first in the table that applies is taken */
    const option_group *options;               /* the keys of [trainer] that it reads, ending with {0} */
    const array_spec *const *arrays;           /* that a batch must have besides the input, ending with NULL */
    /* The rows of a micro-batch stay together, as one pass. Otherwise a pass may end after any record. */
    bool keeps_micro_batches;
    bool weighs_targets; /* with other weights than 1 */

    /* Calls targets_add for each target of the record. */
    void (*choose_targets)(const data_batch *batch, int64_t record, batch_targets *out);
    /* Launches the loss of one pass, and records its gradient if the tape is recording. It may only launch kernels,
     * since a GPU replays the pass as a graph. */
    void (*forward)(tape *t, tensor *hidden, const output_layer *output);
    /* The loss whose gradient `forward` formed. It may add to named sums. */
    record_loss (*score)(const head_results *results, int64_t record, named_sums *sums);
    const metric *metrics; /* what the records make of those sums; or NULL */
} objective;

/* A line O(name) stands for `name_objective`. The first that applies is taken. */
#define OBJECTIVES(O) \
    O(multi_label)    \
    O(regression)     \
    O(image)          \
    O(classify)       \
    O(causal_lm)

#define DECLARE_OBJECTIVE(name) extern const objective name##_objective;
OBJECTIVES(DECLARE_OBJECTIVE)
/* Ended by NULL. */
extern const objective *const objective_table[];

const objective *objective_choose(learning_problem problem);
/* `groups`, and then the options of all objectives. The list lives as long as the process. */
const option_group *objective_add_options(const option_group *groups);
/* Refuses a changed option that only other objectives read. */
bool objective_check_options(const objective *chosen, error *err);

/* Replaces what `out` held. */
void objective_choose_targets(const objective *self, const data_batch *batch, batch_targets *out);
/* Ends a forward pass. `hidden` is the last block's result, which is NULL if the pass has no target. */
void objective_forward(const objective *self, tape *t, tensor *hidden, const output_layer *output);
