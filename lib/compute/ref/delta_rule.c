#include <string.h>

#include "compute/ref/ref.h"

/* What one token gives one value head. */
typedef struct {
    int64_t query_at, key_at, value_at, a_at, b_at, out_at;
    double q[DELTA_MOST_KEY_WIDTH], k[DELTA_MOST_KEY_WIDTH];
    double beta, log_alpha;
} step;

static double sigmoid(double x) {
    return 1 / (1 + exp(-x));
}

static double softplus(double x) {
    return fmax(x, 0) + log1p(exp(-fabs(x)));
}

static double norm_of(const float *x, int64_t width) {
    double squares = DELTA_EPSILON;
    for (int64_t i = 0; i < width; i++)
        squares += (double)x[i] * x[i];
    return sqrt(squares);
}

static step step_at(const delta_rule_args *args, int64_t token, int64_t head) {
    const delta_layout *layout = &args->shape.layout;
    const head_columns at = delta_columns(layout, head);
    const int64_t row = token * delta_qkv_width(layout), heads = layout->value_heads, width = layout->key_width;
    step s = {.query_at = row + at.query,
              .key_at = row + at.key,
              .value_at = row + at.value,
              .a_at = 2 * token * heads + head,
              .b_at = (2 * token + 1) * heads + head,
              .out_at = (token * heads + head) * layout->value_width};
    const float *query = args->qkv + s.query_at, *key = args->qkv + s.key_at;
    const double query_norm = norm_of(query, width), key_norm = norm_of(key, width);
    for (int64_t i = 0; i < width; i++) {
        s.q[i] = query[i] / query_norm / sqrt((double)width);
        s.k[i] = key[i] / key_norm;
    }
    s.beta = sigmoid(args->ab[s.b_at]);
    s.log_alpha = -exp((double)args->a_log[head]) * softplus((double)args->ab[s.a_at] + args->dt_bias[head]);
    return s;
}

static double dot(const double *a, const double *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

/* A state's columns never mix, so here each lies in one piece: [value_width, key_width]. `after` may be `before`. */
static void advance(const delta_rule_args *args, const step *s, const double *before, double *after) {
    const int64_t width = args->shape.layout.key_width;
    const double alpha = exp(s->log_alpha);
    for (int64_t j = 0; j < args->shape.layout.value_width; j++, before += width, after += width) {
        const double u = s->beta * (args->qkv[s->value_at + j] - alpha * dot(before, s->k, width));
        for (int64_t i = 0; i < width; i++)
            after[i] = alpha * before[i] + s->k[i] * u;
    }
}

static void run_head(const delta_rule_args *args, int64_t first, int64_t end, int64_t head) {
    const int64_t keys = args->shape.layout.key_width, values = args->shape.layout.value_width;
    double *state = (double *)args->workspace;
    memset(state, 0, (size_t)(keys * values) * sizeof *state);
    for (int64_t token = first; token < end; token++) {
        const step s = step_at(args, token, head);
        advance(args, &s, state, state);
        for (int64_t j = 0; j < values; j++)
            args->out[s.out_at + j] = (float)dot(state + j * keys, s.q, keys);
    }
}

KERNEL(delta_rule) {
    for (int64_t record = 0; record < args->shape.records; record++)
        for (int64_t head = 0; head < args->shape.layout.value_heads; head++)
            run_head(args, args->offsets[record], args->offsets[record + 1], head);
}

/* Adds the gradient of x, given that of scale * x / norm_of(x). */
static void add_norm_grad(const float *x, const double *unit_grad, double scale, int64_t width, float *x_grad) {
    const double norm = norm_of(x, width);
    double along = 0;
    for (int64_t i = 0; i < width; i++)
        along += unit_grad[i] * x[i] / norm;
    for (int64_t i = 0; i < width; i++)
        x_grad[i] += (float)(scale * (unit_grad[i] - along * x[i] / norm) / norm);
}

/* Turns the gradient of the state after a token into that of the state before it. Returns that of log(alpha). */
static double retreat(const delta_rule_grad_args *args, const step *s, const double *before, double *state_grad) {
    const float *qkv = args->forward.qkv;
    const int64_t width = args->forward.shape.layout.key_width;
    const double alpha = exp(s->log_alpha);
    double q_grad[DELTA_MOST_KEY_WIDTH] = {0}, k_grad[DELTA_MOST_KEY_WIDTH] = {0}, beta_grad = 0, alpha_grad = 0;
    for (int64_t j = 0; j < args->forward.shape.layout.value_width; j++, before += width, state_grad += width) {
        const double missing = qkv[s->value_at + j] - alpha * dot(before, s->k, width), u = s->beta * missing;
        const double out_grad = args->out_grad[s->out_at + j];
        for (int64_t i = 0; i < width; i++) {
            q_grad[i] += out_grad * (alpha * before[i] + s->k[i] * u);
            state_grad[i] += out_grad * s->q[i];
        }
        const double u_grad = dot(state_grad, s->k, width), v_grad = s->beta * u_grad;
        args->qkv_grad[s->value_at + j] = (float)v_grad;
        beta_grad += u_grad * missing;
        for (int64_t i = 0; i < width; i++) {
            k_grad[i] += state_grad[i] * u - v_grad * alpha * before[i];
            const double decayed_grad = state_grad[i] - v_grad * s->k[i];
            alpha_grad += decayed_grad * before[i];
            state_grad[i] = alpha * decayed_grad;
        }
    }
    add_norm_grad(qkv + s->query_at, q_grad, 1 / sqrt((double)width), width, args->qkv_grad + s->query_at);
    add_norm_grad(qkv + s->key_at, k_grad, 1, width, args->qkv_grad + s->key_at);
    args->ab_grad[s->b_at] = (float)(beta_grad * s->beta * (1 - s->beta));
    return alpha_grad * alpha;
}

static void run_head_grad(const delta_rule_grad_args *args, int64_t head) {
    const delta_rule_args *forward = &args->forward;
    const int64_t size = forward->shape.layout.key_width * forward->shape.layout.value_width;
    double *state_grad = (double *)forward->workspace, *states = state_grad + size, a_log_grad = 0, dt_bias_grad = 0;
    for (int64_t record = 0; record < forward->shape.records; record++) {
        const int64_t first = forward->offsets[record], length = forward->offsets[record + 1] - first;
        memset(state_grad, 0, 2 * (size_t)size * sizeof(double)); /* and the first state */
        for (int64_t i = 0; i + 1 < length; i++) {
            const step s = step_at(forward, first + i, head);
            advance(forward, &s, states + i * size, states + (i + 1) * size);
        }
        for (int64_t i = length - 1; i >= 0; i--) {
            const step s = step_at(forward, first + i, head);
            const double log_alpha_grad = retreat(args, &s, states + i * size, state_grad);
            const double a_grad = log_alpha_grad * -exp((double)forward->a_log[head]) *
                                  sigmoid((double)forward->ab[s.a_at] + forward->dt_bias[head]);
            args->ab_grad[s.a_at] = (float)a_grad;
            dt_bias_grad += a_grad;
            a_log_grad += log_alpha_grad * s.log_alpha;
        }
    }
    if (args->a_log_grad)
        args->a_log_grad[head] += (float)(args->factor * a_log_grad);
    if (args->dt_bias_grad)
        args->dt_bias_grad[head] += (float)(args->factor * dt_bias_grad);
}

KERNEL(delta_rule_grad) {
    const delta_shape *shape = &args->forward.shape;
    memset(args->qkv_grad, 0, (size_t)(shape->tokens * delta_qkv_width(&shape->layout)) * sizeof(float));
    for (int64_t head = 0; head < shape->layout.value_heads; head++)
        run_head_grad(args, head);
}

int64_t ref_delta_workspace_floats(const device *on, const delta_shape *shape, bool gradient) {
    (void)on;
    return 2 * (gradient ? 1 + shape->longest_record : 1) * shape->layout.key_width * shape->layout.value_width;
}
