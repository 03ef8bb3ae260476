#include "models/layers/decoder.h"

typedef struct {
    norm_layer attention_norm, mlp_norm;
    attention_layer attention;
    mlp_layer mlp;
} decoder_layer;

static tensor *forward_norm_before_branch(tape *t, const void *weights, tensor *x) {
    const decoder_layer *w = weights;
    x = attention_apply(t, &w->attention, consume(op_norm(t, x, &w->attention_norm)), x);
    return mlp_apply(t, &w->mlp, consume(op_norm(t, x, &w->mlp_norm)), x);
}

static tensor *forward_norm_before_residual(tape *t, const void *weights, tensor *x) {
    const decoder_layer *w = weights;
    x = op_norm(t, x, &w->attention_norm);
    x = op_norm(t, attention_apply(t, &w->attention, x, x), &w->mlp_norm);
    return mlp_apply(t, &w->mlp, x, x);
}

void decoder_declare(model *self, const char *stack, int64_t index, const decoder_options *options) {
    static block_forward *const forwards[] = {
        [NORM_BEFORE_BRANCH] = forward_norm_before_branch,
        [NORM_BEFORE_RESIDUAL] = forward_norm_before_residual,
    };
    const int64_t width = self->architecture->width;
    const scope in = scope_new(self, "%s.%" PRId64 ".", stack, index);
    decoder_layer *w = NEW(decoder_layer);
    w->attention_norm = norm_declare(&in, options->attention_norm, width, options->norm);
    attention_declare(&in, &w->attention, &options->attention);
    w->mlp_norm = norm_declare(&in, options->mlp_norm, width, options->norm);
    mlp_declare(&in, &w->mlp, &options->mlp);
    if (index == 0)
        self->first_layer = self->blocks.count;
    PUSH(&self->blocks, (block){forwards[options->placement], w, .groups = {in.group}});
}
