/* The kernels of a mixture of experts. Part of kernels.h.
 *
 * Each token makes `top_k` *choices*, and choice j of token t has the number t * top_k + j. Sorted by expert, and
 * within an expert by that number, the choices are the *rows* that the experts work on. An expert's rows are its
 * *group*. Only the device knows the groups' sizes, so what is launched never depends on them. */
#pragma once

typedef struct {
    int64_t tokens, experts, top_k;
    int32_t *choices;     /* [tokens, top_k]: the experts, the highest logit first */
    int32_t *offsets;     /* [experts + 1]: the row at which each group starts */
    int32_t *choice_rows; /* [tokens, top_k]: the row of each choice */
    int32_t *row_choices; /* [rows]: its inverse */
    int32_t *row_tokens;  /* [rows]: row_choices / top_k */
} expert_groups;

PORTABLE int64_t expert_rows(const expert_groups *groups) {
    return groups->tokens * groups->top_k;
}

PORTABLE int64_t expert_size(const expert_groups *groups, int64_t expert) {
    return groups->offsets[expert + 1] - groups->offsets[expert];
}

/* Experts are chosen in falling order of this. As in torch.topk, NaN is the highest. Of equals, the first wins. */
PORTABLE uint64_t route_rank(float logit, int32_t expert) {
    uint32_t bits;
    __builtin_memcpy(&bits, &logit, sizeof bits);
    const uint32_t size = bits & 0x7fffffffU, zero = 0x80000000U;
    const uint32_t order = size > 0x7f800000U ? 0xffffffffU : bits == size ? zero + size : zero - size;
    return (uint64_t)order << 32 | (uint32_t)~expert;
}

PORTABLE int32_t route_ranked_expert(uint64_t rank) {
    return (int32_t) ~(uint32_t)rank;
}

/* Fills all of `groups`. A choice's weight is its share of a softmax, times its expert's scale. */
typedef struct {
    expert_groups groups;
    bool rescales;            /* the softmax is over the token's choices, rather than over all experts */
    const activation *logits; /* [tokens, experts] */
    const float *scales;      /* [experts], or NULL for ones */
    activation *weights;      /* [tokens, top_k] */
} route_args;

typedef struct {
    route_args forward; /* its weights are not read */
    const activation *weights_grad;
    activation *logits_grad; /* or NULL */
    bool accumulate;         /* add to logits_grad rather than overwrite it */
    float factor;
    float *scales_grad; /* added to; or NULL */
    float *workspace;   /* [tokens, top_k] */
} route_grad_args;

/* A dense matrix with a row for each of the groups' rows. */
typedef struct {
    const activation *data;
    bool by_token; /* it has a row for each token instead, which serves all of that token's choices */
} grouped_operand;

PORTABLE int64_t grouped_row(const expert_groups *groups, const grouped_operand *of, int64_t row) {
    return of->by_token ? groups->row_tokens[row] : row;
}

/* For each row of expert e: out[row] = factor a[row] b[e] + bias[e]. A row's bits do not depend on the other rows. */
typedef struct {
    expert_groups groups;
    int64_t n, k;
    grouped_operand a; /* k wide */
    const void *b;     /* [experts, k, n] */
    bool b_transposed; /* it is [experts, n, k] */
    dtype b_type;      /* as matmul's */
    float factor;
    const float *bias; /* [experts, n] or NULL */
    activation *out;   /* [rows, n] */
    bool accumulate;   /* add to `out` rather than overwrite it */
} grouped_matmul_args;

/* out[e] += factor * the sum, over the rows of expert e, of a[row]^T b[row]. */
typedef struct {
    expert_groups groups;
    int64_t m, n;
    grouped_operand a, b; /* m wide, and n wide */
    float factor;
    float *out;      /* [experts, m, n]; an expert without rows leaves its part as it is */
    bool overwrites; /* rather than adds */
} grouped_weight_grad_args;

/* out[e] += factor * the sum, over the rows of expert e, of x[row] times the weight of the row's choice. */
typedef struct {
    expert_groups groups;
    int64_t width;
    grouped_operand x;
    const activation *weights; /* [tokens, top_k], or NULL for ones */
    float factor;
    float *out; /* [experts, width] */
} grouped_bias_grad_args;

/* out[token] = addend[token] + the sum, over its choices in their order, of weight * (x[row] + bias[expert]). */
typedef struct {
    expert_groups groups;
    int64_t width;
    const activation *x;       /* [rows, width] */
    const activation *weights; /* [tokens, top_k], or NULL for ones */
    const float *bias;         /* [experts, width] or NULL */
    const activation *addend;  /* may be `out` itself, or NULL */
    activation *out;           /* [tokens, width] */
} combine_args;

/* The weights' part in the gradient of combine, whose x was `hidden` times the expert's matrix. That x is not needed,
 * since x . out_grad = hidden . hidden_grad, where hidden_grad is the token's out_grad taken back through the matrix.
 *
 * So weights_grad[choice] = hidden[row] . hidden_grad[row] + bias[expert] . out_grad[token]. Then both rows are
 * multiplied by the weight, in place. That makes hidden_grad the true gradient, and readies `hidden` for the matrix's.
 */
typedef struct {
    expert_groups groups;
    int64_t hidden_width, width;
    activation *hidden, *hidden_grad; /* [rows, hidden_width] */
    const activation *weights;
    const float *bias;          /* [experts, width] or NULL */
    const activation *out_grad; /* [tokens, width] */
    activation *weights_grad;   /* overwritten */
} combine_grad_args;

/* to[e, i] = from[i, e], for the experts that have rows. peft stores one factor of LoRA with the experts innermost. */
typedef struct {
    expert_groups groups;
    int64_t count; /* of each expert */
    dtype type;    /* any float type */
    const void *from;
    void *to;
} separate_experts_args;

/* The way back, for that factor's gradient: to[i, e] += from[e, i], for the experts that have rows. */
typedef struct {
    expert_groups groups;
    int64_t count;
    const float *from;
    float *to;
} interleave_experts_args;

/* clang-format off */
#define EXPERT_KERNELS(K) \
    K(route) K(route_grad) K(grouped_matmul) K(grouped_weight_grad) K(grouped_bias_grad) K(combine) K(combine_grad) \
    K(separate_experts) K(interleave_experts)
/* clang-format on */
