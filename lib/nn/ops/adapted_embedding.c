/* What an adapter does to the rows that op_embed has looked up. Every rank of a tensor-parallel group has those whole,
 * and so does the same work here, but for its own tokens' columns of A. */
#include "nn/ops/lora.h"
#include "nn/ops/split.h"

typedef struct {
    const embedding_layer *layer;
    tensor *out;
    tensor *lowered, *unscaled; /* as in lora_product */
    int32_t *places;            /* of each token among the rows that train, or -1 */
} embedding_saved;

static product raising(const tape *t, const embedding_saved *s) {
    const low_rank *part = s->layer->table.low_ranks;
    product up = product_of(t, part->up, false, s->out->rows);
    up.factor = part->scale;
    return up;
}

static void scale_rows(tape *t, const embedding_saved *s, const activation *x, activation *out) {
    LAUNCH(t->device, scale_columns, .rows = s->out->rows, .width = s->out->width, .stride = s->out->width, .x = x,
           .scales = s->layer->table.dora->scales, .out = out);
}

static void low_rank_backward(tape *t, const void *saved) {
    const embedding_saved *s = saved;
    const linear_layer *table = &s->layer->table;
    const tensor *out = s->out;
    if (table->dora) {
        LAUNCH(t->device, column_dots, .rows = out->rows, .width = out->width, .stride = out->width, .a = out->grad,
               .b = s->unscaled->data, .weights = table->dora->inverse_norms, .factor = tape_unscale(t),
               .out = parameter_gradient(table->low_ranks->magnitude));
        scale_rows(t, s, out->grad, out->grad);
    }
    const product up = raising(t, s);
    product_weight_grad(t, &up, s->lowered->data, out->grad);
    product_input_grad(t, &up, out->grad, s->lowered->data, false);
    LAUNCH(t->device, scatter_columns, .rows = out->rows, .width = s->lowered->width, .index = t->rows->ids.index,
           .order = t->rows->ids.order, .skipped = s->layer->padding_id, .x = s->lowered->data,
           .factor = tape_unscale(t), .table = parameter_gradient(table->downs), .held = split_rows(t, table->weight));
}

static tensor *add_low_rank(tape *t, tensor *x, const embedding_layer *layer) {
    const linear_layer *table = &layer->table;
    lora_prepare(t, table);
    tape_read(t, x);
    const activation *values = x->data;
    embedding_saved s = {layer, .lowered = tape_tensor(t, x->rows, table->downs->rows)};
    tensor *sum = tape_tensor_reusing(t, x);
    s.unscaled = table->dora ? sum : NULL;
    s.out = table->dora ? tape_tensor(t, x->rows, x->width) : sum;
    LAUNCH(t->device, gather_columns, .rows = x->rows, .width = s.lowered->width, .index = t->rows->ids.index,
           .table = parameter_values(table->downs), .table_type = table->downs->type, .out = s.lowered->data,
           .held = split_rows(t, table->weight));
    all_reduce_activations(split_process_group(t, table->weight), s.lowered->data, x->rows * s.lowered->width);
    const product up = raising(t, &s);
    product_forward(t, &up, s.lowered->data, values, NULL, sum->data);
    if (table->dora)
        scale_rows(t, &s, sum->data, s.out->data);
    RECORD(t, true, s.out, low_rank_backward, s);
    return s.out;
}

/* Equal ids have equal places, so the ids' order serves the places too. */
static void token_rows_backward(tape *t, const void *saved) {
    const embedding_saved *s = saved;
    const token_rows *tokens = &s->layer->tokens;
    LAUNCH(t->device, scatter_rows, .rows = s->out->rows, .width = s->out->width, .index = s->places,
           .order = t->rows->ids.order, .skipped = tokens->padding_slot, .x = s->out->grad, .factor = tape_unscale(t),
           .table = parameter_gradient(tokens->rows));
}

static tensor *replace_token_rows(tape *t, tensor *x, const embedding_layer *layer) {
    const token_rows *tokens = &layer->tokens;
    tape_read(t, x);
    CHECK(tensor_is_expendable(x));
    const embedding_saved s = {layer, tape_tensor_reusing(t, x), .places = tape_scratch(t, sizeof(int32_t))};
    LAUNCH(t->device, replace_rows, .rows = x->rows, .width = x->width, .index = t->rows->ids.index,
           .slots = tokens->slots, .table = parameter_values(tokens->rows), .table_type = tokens->rows->type,
           .out = s.out->data, .places = s.places);
    RECORD(t, true, s.out, token_rows_backward, s);
    return s.out;
}

tensor *op_embed_adapted(tape *t, const embedding_layer *layer) {
    tensor *x = op_embed(t, layer->table.weight, layer->padding_id);
    if (layer->table.low_rank_count)
        return add_low_rank(t, consume(x), layer);
    return layer->tokens.rows ? replace_token_rows(t, consume(x), layer) : x;
}
