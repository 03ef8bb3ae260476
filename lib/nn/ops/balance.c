#include "nn/ops/balance.h"

/* The arrays of the scratch, by where they start for one token. A pass has at most as many records as tokens. */
enum { TOKEN_RECORDS = 0, FACTORS = 4, RECORD_LOSSES = 8, TABLES = 12, ELEMENT_BYTES = 4 };

balance_layer balance_declare(balance_loss *loss, block_sums *sums, int64_t experts, float weight) {
    if (!loss->layers)
        *loss = (balance_loss){.experts = experts,
                               .weight = weight,
                               .sum = block_sums_declare(sums, "balance_loss"),
                               .scratch = block_sums_declare_scratch(sums, TABLES + 2 * experts * ELEMENT_BYTES)};
    CHECK(experts == loss->experts);
    return (balance_layer){loss, loss->layers++, block_sums_declare_counts(sums, experts)};
}

static void *scratch_at(const tape *t, const balance_loss *loss, int64_t place) {
    return block_sums_scratch(t->sums, loss->scratch + place);
}

static balance_state state_of(const tape *t, const balance_loss *loss) {
    return (balance_state){.tokens = t->rows->shape.tokens,
                           .records = t->rows->shape.records,
                           .experts = loss->experts,
                           .offsets = t->rows->offsets,
                           .token_records = scratch_at(t, loss, TOKEN_RECORDS),
                           .factors = scratch_at(t, loss, FACTORS),
                           .chosen = scratch_at(t, loss, TABLES),
                           .probabilities = scratch_at(t, loss, TABLES + loss->experts * ELEMENT_BYTES)};
}

static void take_in_layer(tape *t, const tensor *logits, const routing *chosen, const balance_layer *layer) {
    const balance_loss *loss = layer->loss;
    const balance_state state = state_of(t, loss);
    if (layer->index == 0)
        LAUNCH(t->device, balance_begin, .state = state, .layers = loss->layers,
               .target_places = t->rows->target_places, .target_weights = t->rows->target_weights);
    LAUNCH(t->device, balance_add, .state = state, .accumulate = layer->index > 0, .top_k = chosen->groups.top_k,
           .choices = chosen->groups.choices, .logits = logits->data, .load = t->sums->counts + layer->load);
    if (layer->index == loss->layers - 1)
        LAUNCH(t->device, balance_sum, .state = state, .workspace = scratch_at(t, loss, RECORD_LOSSES),
               .loss = t->sums->sums + loss->sum);
}

typedef struct {
    const balance_loss *loss;
    tensor *logits;
} balance_saved;

/* By now the state has the choices of all layers. Every rank of a tensor-parallel group has the whole gradient. */
static void balance_backward(tape *t, const void *saved) {
    const balance_saved *s = saved;
    bool accumulate;
    activation *grad = tape_grad(t, s->logits, &accumulate);
    LAUNCH(t->device, balance_grad, .state = state_of(t, s->loss), .factor = s->loss->weight * t->gradient_scale,
           .logits = s->logits->data, .logits_grad = grad, .accumulate = accumulate);
}

void op_balance(tape *t, tensor *logits, const routing *chosen, const balance_layer *layer) {
    const balance_saved s = {layer->loss, logits};
    const bool trains = t->sums && s.loss->weight > 0 && logits->needs_grad;
    tape_save_if(t, logits, trains);
    if (t->sums && !t->repeating)
        take_in_layer(t, logits, chosen, layer);
    RECORD(t, trains, NULL, balance_backward, s);
}
