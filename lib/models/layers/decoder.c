#include "models/layers/decoder.h"

typedef struct {
    norm_layer attention_norm, mlp_norm;
    mixer_kind mixer;
    attention_layer attention;
    mlp_layer mlp;
} decoder_layer;

static void mixer_declare(const scope *in, decoder_layer *w, const decoder_options *options) {
    w->mixer = options->mixer;
    attention_declare(in, &w->attention, &options->attention);
}

static tensor *mixer_apply(tape *t, const decoder_layer *w, tensor *x, tensor *residual) {
    return attention_apply(t, &w->attention, x, residual);
}

static tensor *forward_norm_before_branch(tape *t, const void *weights, tensor *x) {
    const decoder_layer *w = weights;
    x = mixer_apply(t, w, consume(op_norm(t, x, &w->attention_norm)), x);
    return mlp_apply(t, &w->mlp, consume(op_norm(t, x, &w->mlp_norm)), x);
}

static tensor *forward_norm_before_residual(tape *t, const void *weights, tensor *x) {
    const decoder_layer *w = weights;
    x = op_norm(t, x, &w->attention_norm);
    x = op_norm(t, mixer_apply(t, w, x, x), &w->mlp_norm);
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
    mixer_declare(&in, w, options);
    w->mlp_norm = norm_declare(&in, options->mlp_norm, width, options->norm);
    mlp_declare(&in, &w->mlp, &options->mlp);
    if (index == 0)
        self->first_layer = self->blocks.count;
    PUSH(&self->blocks, (block){forwards[options->placement], w, .groups = {in.group}});
}
