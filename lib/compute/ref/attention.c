#include <string.h>

#include "compute/ref/ref.h"

/* One query of one head, and the keys [first, last] that it sees. */
typedef struct {
    const attention_args *args;
    int64_t record_start, token, first, last, stride, width, out_at, log_sum_at;
    head_columns at;
    double slope, sink;
    uint32_t mask_key;
} query;

static query query_at(const attention_args *args, int64_t record, int64_t token, int64_t head) {
    const int64_t record_start = args->offsets[record];
    const attention_shape *shape = &args->shape;
    const attention_layout *layout = &shape->layout;
    return (query){
        .args = args,
        .record_start = record_start,
        .token = token,
        .first = record_start + attention_first_key(layout, token - record_start),
        .last = MIN(token + attention_keys_ahead(layout), args->offsets[record + 1] - 1),
        .stride = attention_qkv_width(layout),
        .width = layout->head_width,
        .out_at = (token * layout->heads + head) * layout->head_width,
        .log_sum_at = head * shape->tokens + token,
        .at = attention_columns(layout, head),
        .slope = attention_slope(layout, head),
        .sink = args->sinks ? args->sinks[head] : -INFINITY,
        .mask_key = dropout_row_key(&args->mask, token, head),
    };
}

static double dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static double capped_product(const query *q, int64_t key) {
    const attention_layout *layout = &q->args->shape.layout;
    const float *qkv = q->args->qkv;
    double product = dot(qkv + q->token * q->stride + q->at.query, qkv + key * q->stride + q->at.key, q->width);
    product *= layout->scale;
    return layout->score_cap > 0 ? layout->score_cap * tanh(product / layout->score_cap) : product;
}

static double cap_derivative(const query *q, int64_t key) {
    const double cap = q->args->shape.layout.score_cap;
    return cap > 0 ? 1 - pow(capped_product(q, key) / cap, 2) : 1;
}

static double score(const query *q, int64_t key) {
    return capped_product(q, key) + q->slope * (double)(key - q->token);
}

static double kept(const query *q, int64_t key) {
    return dropout_factor(&q->args->mask, q->mask_key, key - q->record_start);
}

static void attend(const attention_args *args, query q) {
    double highest = q.sink, *mix = (double *)args->workspace;
    for (int64_t key = q.first; key <= q.last; key++)
        highest = fmax(highest, score(&q, key));
    double sum = exp(q.sink - highest);
    memset(mix, 0, (size_t)q.width * sizeof *mix);
    for (int64_t key = q.first; key <= q.last; key++) {
        double weight = exp(score(&q, key) - highest), passed = weight * kept(&q, key);
        sum += weight;
        for (int64_t i = 0; i < q.width; i++)
            mix[i] += passed * args->qkv[key * q.stride + q.at.value + i];
    }
    for (int64_t i = 0; i < q.width; i++)
        args->out[q.out_at + i] = (float)(mix[i] / sum);
    args->log_sum[q.log_sum_at] = (float)(highest + log(sum));
}

KERNEL(attention) {
    for (int64_t record = 0; record < args->shape.records; record++)
        for (int64_t token = args->offsets[record]; token < args->offsets[record + 1]; token++)
            for (int64_t head = 0; head < args->shape.layout.heads; head++)
                attend(args, query_at(args, record, token, head));
}

static void attend_grad(const attention_args *args, query q, const float *out_grad, double *grad) {
    const float *qkv = args->qkv;
    out_grad += q.out_at;
    double expected = dot(out_grad, args->out + q.out_at, q.width);
    for (int64_t key = q.first; key <= q.last; key++) {
        int64_t query_at = q.token * q.stride + q.at.query, key_at = key * q.stride + q.at.key;
        int64_t value_at = key * q.stride + q.at.value;
        double weight = exp(score(&q, key) - args->log_sum[q.log_sum_at]), factor = kept(&q, key);
        double score_grad =
            weight * (dot(out_grad, qkv + value_at, q.width) * factor - expected) * args->shape.layout.scale;
        score_grad *= cap_derivative(&q, key);
        for (int64_t i = 0; i < q.width; i++) {
            grad[query_at + i] += score_grad * qkv[key_at + i];
            grad[key_at + i] += score_grad * qkv[query_at + i];
            grad[value_at + i] += weight * factor * out_grad[i];
        }
    }
}

static double sink_grad(const attention_grad_args *args, int64_t head) {
    const attention_args *forward = &args->forward;
    double sum = 0;
    for (int64_t token = 0; token < forward->shape.tokens; token++) {
        const query q = query_at(forward, 0, token, head);
        sum -= exp(q.sink - forward->log_sum[q.log_sum_at]) *
               dot(args->out_grad + q.out_at, forward->out + q.out_at, q.width);
    }
    return sum;
}

KERNEL(attention_grad) {
    const attention_args *forward = &args->forward;
    int64_t count = forward->shape.tokens * attention_qkv_width(&forward->shape.layout);
    double *grad = memset(forward->workspace, 0, (size_t)count * sizeof(double));
    for (int64_t record = 0; record < forward->shape.records; record++)
        for (int64_t token = forward->offsets[record]; token < forward->offsets[record + 1]; token++)
            for (int64_t head = 0; head < forward->shape.layout.heads; head++)
                attend_grad(forward, query_at(forward, record, token, head), args->out_grad, grad);
    for (int64_t i = 0; i < count; i++)
        args->qkv_grad[i] = (float)grad[i];
    for (int64_t head = 0; args->sinks_grad && head < forward->shape.layout.heads; head++)
        args->sinks_grad[head] += args->factor * (float)sink_grad(args, head);
}

int64_t ref_attention_workspace_floats(const device *on, const attention_shape *shape, bool gradient) {
    (void)on;
    return 2 * (gradient ? shape->tokens * attention_qkv_width(&shape->layout) : shape->layout.head_width);
}
