/* The trials of head_kernels.h. Arrays are made in statements of their own, since their order picks their data. */
#include "compute/checks/trials.h"

void try_value_loss(trial *t) {
    const int64_t width = t->seed % 5 == 3 ? 1 : t->b, real = t->a - t->a / 4;
    value_loss_args args = {t->a,
                            width,
                            round_up(width, trial_pick(t, 0, 2) ? 8 : 1),
                            t->seed % 2 ? LOSS_SQUARED : LOSS_BINARY,
                            .with_gradient = t->seed % 3 != 2,
                            .scale = 0.7F};
    int32_t *tokens = NEW_ARRAY(int32_t, t->a);
    for (int32_t r = 0; r < t->a; r++)
        tokens[r] = r < real ? r : -1;
    args.tokens = trial_copy(t, AS_BITS, t->a, tokens);
    args.wanted = trial_random(t, AS_FLOAT, real * width, 1);
    args.logits = trial_random(t, AS_ACTIVATION, t->a * args.stride, trial_pick(t, 1, 2) ? 2 : 200);
    args.outputs = trial_random(t, AS_FLOAT, real * width, NAN);
    t->on->kernels.value_loss(t->on, &args);
    free(tokens);
}

/* With few different logits, so that columns tie. */
void try_argmax(trial *t) {
    argmax_args args = {t->a, t->b, round_up(t->b, trial_pick(t, 0, 2) ? 8 : 1), NULL, NULL};
    float *logits = NEW_ARRAY(float, t->a *args.stride);
    for (int64_t i = 0; i < t->a * args.stride; i++)
        logits[i] = i % args.stride < t->b ? (float)(trial_pick(t, 1 + (uint64_t)i, 40) - 50) : 0;
    args.logits = trial_copy(t, AS_ACTIVATION, t->a * args.stride, logits);
    args.out = trial_copy(t, AS_BITS, t->a, logits);
    t->on->kernels.argmax(t->on, &args);
    free(logits);
}

void try_record_mean(trial *t) {
    const int32_t first = (int32_t)t->a, offsets[] = {0, first, first + 1, first + 3 + (int32_t)trial_pick(t, 0, 9)};
    record_mean_args args = {offsets[3], 3, .width = t->seed % 4 ? t->b : 8 * t->b};
    args.offsets = trial_copy(t, AS_BITS, 4, offsets);
    activation *x = trial_random(t, AS_ACTIVATION, args.tokens * args.width, 1);
    args.x = x;
    args.out = trial_pick(t, 1, 2) ? x : trial_random(t, AS_ACTIVATION, args.tokens * args.width, NAN);
    t->on->kernels.record_mean(t->on, &args);
}
