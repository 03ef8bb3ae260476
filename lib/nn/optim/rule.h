/* An update rule: what a new optimizer implements. It is one file in this folder, and one line in OPTIMIZER_RULES.
 *
 * A rule brings its option rows, the state that it keeps for each weight, and its update. nn/optim/optimizer.c does the
 * rest: it parses and refuses options, allocates the state, and finds the ranges to update. The state is then sharded,
 * offloaded, saved and sent to a swarm's peers without any code in the rule. */
#pragma once

#include "base/options.h"
#include "nn/store/parameters.h"

/* Some weights of one role, with their gradient and their state, all on one device. */
typedef struct {
    device *on;
    parameter_role role;
    int64_t rows, columns;    /* if the range is one matrix, as the model's files have it; else 0 */
    update_operands operands; /* the update must also zero `cleared` and fill `narrowed`, as the kernels do */
    void *state[RULE_SLOTS];  /* NULL where the rule keeps none */
    dtype state_types[RULE_SLOTS];
    double lr;
    double weight_decay; /* 0 for a role that is spared */
    int64_t number;      /* of this update, from 1 */
} update_range;

/* In each function, `settings` is the struct that the rule's options fill. */
typedef struct optimizer_rule {
    const char *name; /* the value of the key `optimizer` */
    /* Two rules may name the same table, and then share its keys. Otherwise a key's name must be new. */
    const option *options;
    size_t settings_bytes;
    /* Under another rule, a changed option of this one gets a warning. Without this flag it is refused. */
    bool options_may_idle;

    /* Gives `update` each ROLE_MATRIX tensor whole and alone. Layouts that cut matrices are then refused. */
    bool needs_whole_matrices;
    /* If set, this rule updates ROLE_MATRIX only. The other rule updates the rest, and its options apply too. */
    const struct optimizer_rule *for_other_roles;

    /* A flat buffer keeps floats in place of a quantised type unless one of its tensors has this many elements. */
    int64_t least_quantized_elements;

    /* Names the slots that the rule keeps for weights of a role. They start as zeros. */
    void (*declare_state)(const void *settings, parameter_role role, slot_format state[RULE_SLOTS]);
    void (*update)(const void *settings, const update_range *range);

    /* The rest is optional. */
    bool (*check)(const void *settings, error *err);
    /* The default learning rate, given the one that AdamW would get. */
    double (*usual_rate)(double adamw_rate);
    /* The rule's part of nn/optim/square_root_rule.h. The learning rate is scaled there. */
    bool (*scale_to_batch)(void *settings, int64_t batch, int64_t base_batch, error *err);
} optimizer_rule;

/* The first is the default. */
#define OPTIMIZER_RULES(R) \
    R(adamw_rule)          \
    R(adamw8bit_rule)      \
    R(sgd_rule)

#define RULE_DECLARATION(rule) extern const optimizer_rule rule;
OPTIMIZER_RULES(RULE_DECLARATION)
/* Ended by NULL. */
extern const optimizer_rule *const optimizer_rules[];
