/* The arguments of the gated delta rule's kernels; part of kernels.h, whose rules hold here.
 *
 * Each value head has a state S[key_width, value_width] of floats, which is zero at the start of a record. For each
 * token, in order:
 *
 *     k = key / sqrt(|key|^2 + DELTA_EPSILON), and q likewise, further divided by sqrt(key_width)
 *     beta = sigmoid(b), alpha = exp(-exp(a_log) softplus(a + dt_bias))
 *     S = alpha S;  u = beta (v - S^T k);  S += k u^T;  out = S^T q
 *
 * The fast kernels take a chunk of tokens at a time. Let S be the state before the chunk, D[i, j] the product of the
 * alphas after token j up to token i, and gamma[i] that of all up to i. With L = D * K K^T below the diagonal, and
 * P = D * Q K^T on and below it:
 *
 *     U = beta (V - gamma K S - L U),  which is a triangular system
 *     out = gamma Q S + P U
 *     the next S = gamma[last] S + K^T (D[last] U)
 *
 * Nothing is divided by a decay, so no decay is too strong. */
#pragma once

#define DELTA_EPSILON 1e-6F

/* A GPU's block holds a state's columns whole. A family must refuse wider keys. */
enum { DELTA_MOST_KEY_WIDTH = 128 };

/* The value heads are a multiple of the key heads, and neighbours share a query and a key. */
typedef struct {
    int64_t key_heads, value_heads, key_width, value_width;
} delta_layout;

typedef struct {
    delta_layout layout;
    int64_t tokens, records;
    int64_t longest_record; /* may be rounded up */
} delta_shape;

/* A row holds all queries, then all keys, then all values. */
PORTABLE int64_t delta_qkv_width(const delta_layout *layout) {
    return 2 * layout->key_heads * layout->key_width + layout->value_heads * layout->value_width;
}

/* Where a value head's query, key and value start in that row. */
PORTABLE head_columns delta_columns(const delta_layout *layout, int64_t head) {
    const int64_t queries = layout->key_heads * layout->key_width;
    head_columns at;
    at.query = head / (layout->value_heads / layout->key_heads) * layout->key_width;
    at.key = queries + at.query;
    at.value = 2 * queries + head * layout->value_width;
    return at;
}

PORTABLE int64_t delta_state_floats(const delta_layout *layout) {
    return layout->value_heads * layout->key_width * layout->value_width;
}

typedef struct {
    float beta, log_alpha;
    float slope; /* of log_alpha, in a and in dt_bias. Its slope in a_log is itself */
} delta_gates;

PORTABLE delta_gates delta_gates_of(float a, float b, float a_log, float dt_bias) {
    const float x = a + dt_bias, rate = -expf(a_log);
    delta_gates gates;
    gates.beta = 1 / (1 + expf(-b));
    gates.log_alpha = rate * ((x < 0 ? 0 : x) + log1pf(expf(-fabsf(x))));
    gates.slope = rate / (1 + expf(-x));
    return gates;
}

typedef struct {
    delta_shape shape;
    const int32_t *offsets; /* [records + 1] */
    const activation *qkv;
    const activation *ab;         /* [tokens, 2 * value_heads]: every head's a, then every head's b */
    const float *a_log, *dt_bias; /* [value_heads] */
    activation *out;              /* [tokens, value_heads * value_width] */
    float *workspace;
    int64_t workspace_floats;
} delta_rule_args;

/* It makes the states again, so the forward pass keeps nothing but its inputs. */
typedef struct {
    delta_rule_args forward; /* with a workspace for the gradient, and without `out` */
    const activation *out_grad;
    activation *qkv_grad, *ab_grad; /* overwritten */
    float factor;
    float *a_log_grad, *dt_bias_grad; /* each added to; or NULL */
} delta_rule_grad_args;

#define DELTA_KERNELS(K) K(delta_rule) K(delta_rule_grad)
