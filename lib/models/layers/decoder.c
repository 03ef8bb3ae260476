#include "models/layers/decoder.h"

typedef struct {
    norm_layer attention_norm, mlp_norm, attention_post_norm, mlp_post_norm;
    float branch_scale;
    mixer_kind mixer;
    attention_layer attention;
    deltanet_layer deltanet;
    short_convolution_layer short_convolution;
    bool has_experts;
    mlp_layer mlp;
    experts_layer experts;
} decoder_layer;

static void mixer_declare(const scope *in, decoder_layer *w, const decoder_options *options) {
    w->mixer = options->mixer;
    if (w->mixer == MIXER_DELTANET)
        deltanet_declare(in, &w->deltanet, &options->deltanet);
    else if (w->mixer == MIXER_SHORT_CONVOLUTION)
        short_convolution_declare(in, &w->short_convolution, &options->short_convolution);
    else
        attention_declare(in, &w->attention, &options->attention);
}

static tensor *mixer_apply(tape *t, const decoder_layer *w, tensor *x, tensor *residual) {
    if (w->mixer == MIXER_DELTANET)
        return deltanet_apply(t, &w->deltanet, x, residual);
    if (w->mixer == MIXER_SHORT_CONVOLUTION)
        return short_convolution_apply(t, &w->short_convolution, x, residual);
    return attention_apply(t, &w->attention, x, residual);
}

static void feed_forward_declare(const scope *in, decoder_layer *w, const decoder_options *options) {
    w->has_experts = options->has_experts;
    if (w->has_experts)
        experts_declare(in, &w->experts, &options->experts);
    else
        mlp_declare(in, &w->mlp, &options->mlp);
}

static tensor *feed_forward_apply(tape *t, const decoder_layer *w, tensor *x, tensor *residual) {
    return w->has_experts ? experts_apply(t, &w->experts, x, residual) : mlp_apply(t, &w->mlp, x, residual);
}

static tensor *forward_norm_before_branch(tape *t, const void *weights, tensor *x) {
    const decoder_layer *w = weights;
    x = mixer_apply(t, w, consume(op_norm(t, x, &w->attention_norm)), x);
    return feed_forward_apply(t, w, consume(op_norm(t, x, &w->mlp_norm)), x);
}

static tensor *forward_norm_before_residual(tape *t, const void *weights, tensor *x) {
    const decoder_layer *w = weights;
    x = op_norm(t, x, &w->attention_norm);
    x = op_norm(t, mixer_apply(t, w, x, x), &w->mlp_norm);
    return feed_forward_apply(t, w, x, x);
}

static tensor *forward_norm_after_branch(tape *t, const void *weights, tensor *x) {
    const decoder_layer *w = weights;
    x = op_norm_add(t, consume(mixer_apply(t, w, x, NULL)), &w->attention_post_norm, x);
    tensor *branch = feed_forward_apply(t, w, x, NULL);
    return op_norm_add(t, consume(branch), &w->mlp_post_norm, consume(x));
}

static tensor *forward_norm_around_branch(tape *t, const void *weights, tensor *x) {
    const decoder_layer *w = weights;
    tensor *branch = mixer_apply(t, w, consume(op_norm(t, x, &w->attention_norm)), NULL);
    x = op_norm_add(t, consume(branch), &w->attention_post_norm, x);
    branch = feed_forward_apply(t, w, consume(op_norm(t, x, &w->mlp_norm)), NULL);
    return op_norm_add(t, consume(branch), &w->mlp_post_norm, consume(x));
}

/* If the sum is unused, so is the branch's last product, which recomputation may then skip. */
static tensor *add_scaled_branch(tape *t, const decoder_layer *w, tensor *branch, tensor *x) {
    const void *producer = branch->producer;
    branch->producer = NULL;
    tensor *sum = op_scale_add(t, consume(branch), w->branch_scale, x);
    sum->producer = producer;
    return sum;
}

static tensor *forward_norm_before_scaled_branch(tape *t, const void *weights, tensor *x) {
    const decoder_layer *w = weights;
    x = add_scaled_branch(t, w, mixer_apply(t, w, consume(op_norm(t, x, &w->attention_norm)), NULL), x);
    return add_scaled_branch(t, w, feed_forward_apply(t, w, consume(op_norm(t, x, &w->mlp_norm)), NULL), x);
}

static norm_layer declare_norm_if(bool is_placed, const scope *in, const char *name, const decoder_options *options) {
    return is_placed ? norm_declare(in, name, in->model->architecture->width, options->norm) : (norm_layer){0};
}

void decoder_declare(model *self, const char *stack, int64_t index, const decoder_options *options) {
    static block_forward *const forwards[] = {
        [NORM_BEFORE_BRANCH] = forward_norm_before_branch,
        [NORM_BEFORE_RESIDUAL] = forward_norm_before_residual,
        [NORM_AFTER_BRANCH] = forward_norm_after_branch,
        [NORM_AROUND_BRANCH] = forward_norm_around_branch,
        [NORM_BEFORE_SCALED_BRANCH] = forward_norm_before_scaled_branch,
    };
    const bool before = options->placement != NORM_AFTER_BRANCH;
    const bool after = options->placement == NORM_AFTER_BRANCH || options->placement == NORM_AROUND_BRANCH;
    const scope in = scope_new(self, "%s.%" PRId64 ".", stack, index);
    decoder_layer *w = NEW(decoder_layer);
    w->branch_scale = options->branch_scale;
    w->attention_norm = declare_norm_if(before, &in, options->attention_norm, options);
    mixer_declare(&in, w, options);
    w->attention_post_norm = declare_norm_if(after, &in, options->attention_post_norm, options);
    w->mlp_norm = declare_norm_if(before, &in, options->mlp_norm, options);
    feed_forward_declare(&in, w, options);
    w->mlp_post_norm = declare_norm_if(after, &in, options->mlp_post_norm, options);
    if (index == 0)
        self->first_layer = self->blocks.count;
    PUSH(&self->blocks, (block){forwards[options->placement], w, .groups = {in.group}});
}
