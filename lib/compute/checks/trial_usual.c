/* Calls like those of a real model, which NVIDIA's libraries have no reason to decline. */
#include "compute/checks/trials.h"

/* The three products of a linear layer with a bias and a residual. */
static void try_linear(trial *t) {
    enum { ROWS = 48, INPUTS = 64, OUTPUTS = 128 };
    const dtype matrix_type = t->on->settings.precision.matrices;
    const void *x = trial_random(t, AS_ACTIVATION, ROWS * INPUTS, 1);
    const void *weight = trial_random(t, (trial_storage)matrix_type, OUTPUTS * INPUTS, 0.1F);
    const float *bias = trial_random(t, AS_FLOAT, OUTPUTS, 1);
    const void *other = trial_random(t, AS_ACTIVATION, ROWS * OUTPUTS, 0.1F);
    LAUNCH(t->on, matmul, .m = ROWS, .n = OUTPUTS, .k = INPUTS, .a = {x, INPUTS, false}, .b = {weight, INPUTS, true},
           .b_type = matrix_type, .factor = 1, .out = trial_random(t, AS_ACTIVATION, ROWS * OUTPUTS, NAN),
           .out_stride = OUTPUTS, .float_out = false, .addend = other, .bias = bias);
    LAUNCH(t->on, matmul, .m = ROWS, .n = INPUTS, .k = OUTPUTS, .a = {other, OUTPUTS, false},
           .b = {weight, INPUTS, false}, .b_type = matrix_type, .factor = 1,
           .out = trial_random(t, AS_ACTIVATION, ROWS * INPUTS, NAN), .out_stride = INPUTS);
    float *grad = trial_random(t, AS_FLOAT, OUTPUTS * INPUTS, 1);
    LAUNCH(t->on, matmul, .m = OUTPUTS, .n = INPUTS, .k = ROWS, .a = {other, OUTPUTS, true}, .b = {x, INPUTS, false},
           .b_type = t->on->activation_type, .factor = 1, .out = grad, .out_stride = INPUTS, .float_out = true,
           .addend = grad);
}

void trial_attend(trial *t, attention_layout layout, const int32_t *offsets, int64_t records, float grad_deviation) {
    attention_shape shape = {layout, offsets[records], .records = records};
    for (int64_t record = 0; record < records; record++)
        shape.longest_record = MAX(shape.longest_record, offsets[record + 1] - offsets[record]);
    const int64_t inputs = shape.tokens * attention_qkv_width(&layout),
                  outputs = shape.tokens * layout.heads * layout.head_width;
    attention_args args = {.shape = shape, .offsets = trial_copy(t, AS_BITS, records + 1, offsets)};
    args.qkv = trial_random(t, AS_ACTIVATION, inputs, 1);
    args.out = trial_random(t, AS_ACTIVATION, outputs, NAN);
    args.log_sum = trial_random(t, AS_FLOAT, shape.tokens * layout.heads, NAN);
    args.workspace_floats = MAX(t->on->kernels.attention_workspace_floats(t->on, &shape, true),
                                t->on->kernels.attention_workspace_floats(t->on, &shape, false));
    args.workspace = trial_random(t, AS_SCRATCH, args.workspace_floats, NAN);
    t->on->kernels.attention(t->on, &args);
    /* The devices' own outputs differ in their last bits, which the gradient would magnify. Its formula takes any. */
    args.out = trial_random(t, AS_ACTIVATION, outputs, 0.3F);
    const activation *out_grad = trial_random(t, AS_ACTIVATION, outputs, grad_deviation);
    LAUNCH(t->on, attention_grad, .forward = args, .out_grad = out_grad,
           .qkv_grad = trial_random(t, AS_ACTIVATION, inputs, NAN));
}

static const attention_layout grouped_heads = {2, 1, 64, .scale = 0.125F};

static void try_equal_records(trial *t) {
    trial_attend(t, grouped_heads, (const int32_t[]){0, 32, 64}, 2, 1);
}

static void try_ragged_records(trial *t) {
    trial_attend(t, grouped_heads, (const int32_t[]){0, 47, 48, 64}, 3, 1);
}

/* One record is longer than the window reaches, one is shorter, and one is a single token. */
static void attend_both_ways(trial *t, int64_t window) {
    const attention_layout layout = {2, 2, 64, window, .scale = 0.125F, .bidirectional = true};
    trial_attend(t, layout, (const int32_t[]){0, 79, 80, 96}, 3, 1);
}

static void try_encoder_records(trial *t) {
    attend_both_ways(t, 0);
}

static void try_encoder_window(trial *t) {
    attend_both_ways(t, 65); /* ModernBERT's */
}

const kernel_trial usual_trials[] = {{"a linear layer", try_linear},
                                     {"attention over equal records", try_equal_records},
                                     {"attention over ragged records", try_ragged_records},
                                     {"attention in both directions", try_encoder_records},
                                     {"attention in both directions within a window", try_encoder_window},
                                     {"convolve", try_convolve},
                                     {"convolve_input_grad", try_convolve_input_grad},
                                     {"convolve_weight_grad", try_convolve_weight_grad},
                                     {0}};
