/* The trials of balance_kernels.h. Arrays are made in statements of their own, since their order picks their data. */
#include "compute/checks/trials.h"

static int32_t *integers(trial *t, int64_t count, int64_t below, uint64_t site) {
    int32_t *list = NEW_ARRAY(int32_t, count);
    for (int64_t i = 0; i < count; i++)
        list[i] = (int32_t)trial_pick(t, site << 32 | (uint64_t)i, below);
    int32_t *copy = trial_copy(t, AS_BITS, count, list);
    free(list);
    return copy;
}

/* Records of unlike lengths, of which every third is left out. */
static balance_state make_state(trial *t) {
    balance_state s = {t->a, .experts = t->b};
    int32_t *offsets = NEW_ARRAY(int32_t, 2 * s.tokens + 1), *token_records = offsets + s.tokens + 1;
    for (int32_t token = 0; token < s.tokens; token++) {
        token_records[token] = s.records % 3 == 1 ? -1 : (int32_t)s.records;
        if (token + 1 == s.tokens || trial_pick(t, 100 + (uint64_t)token, t->c) == 0)
            offsets[++s.records] = token + 1;
    }
    s.offsets = trial_copy(t, AS_BITS, s.records + 1, offsets);
    s.token_records = trial_copy(t, AS_BITS, s.tokens, token_records);
    s.factors = trial_random(t, AS_FLOAT, s.records, 0.02F);
    s.chosen = integers(t, s.records * s.experts, 9, 1);
    s.probabilities = trial_random(t, AS_FLOAT, s.tokens * s.experts, 0.1F);
    free(offsets);
    return s;
}

void try_balance_begin(trial *t) {
    balance_begin_args args = {make_state(t), .layers = 3};
    int32_t *places = NEW_ARRAY(int32_t, t->a), targets = 0;
    for (int64_t token = 0; token < t->a; token++)
        places[token] = trial_pick(t, 1000 + (uint64_t)token, 3) ? -1 : targets++;
    args.target_places = trial_copy(t, AS_BITS, t->a, places);
    args.target_weights = trial_pick(t, 0, 2) ? trial_random(t, AS_FLOAT, t->a, 0.3F) : NULL;
    t->on->kernels.balance_begin(t->on, &args);
    free(places);
}

void try_balance_add(trial *t) {
    balance_add_args args = {make_state(t), trial_pick(t, 0, 2), .top_k = MIN(t->b, t->c)};
    args.choices = integers(t, t->a * args.top_k, t->b, 2);
    args.logits = trial_random(t, AS_ACTIVATION, t->a * t->b, 3);
    args.load = integers(t, t->b, 100, 3);
    t->on->kernels.balance_add(t->on, &args);
}

void try_balance_sum(trial *t) {
    balance_sum_args args = {.state = make_state(t)};
    args.workspace = trial_random(t, AS_SCRATCH, args.state.records, NAN);
    args.loss = trial_random(t, AS_FLOAT, 1, 1);
    t->on->kernels.balance_sum(t->on, &args);
}

void try_balance_grad(trial *t) {
    balance_grad_args args = {make_state(t), 20, .accumulate = trial_pick(t, 0, 2)};
    args.logits = trial_random(t, AS_ACTIVATION, t->a * t->b, 3);
    args.logits_grad = trial_random(t, AS_ACTIVATION, t->a * t->b, args.accumulate ? 1 : NAN);
    t->on->kernels.balance_grad(t->on, &args);
}
