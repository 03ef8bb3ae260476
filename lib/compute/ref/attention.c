#include <string.h>

#include "compute/ref/ref.h"

/* One query of one head, and the keys [first, token] that it sees. Columns are those of a qkv row. */
typedef struct {
    int64_t token, first, stride, width, query_column, key_column, value_column, out_at, log_sum_at;
} query;

static query query_at(const attention_shape *shape, int64_t record_start, int64_t token, int64_t head) {
    int64_t width = shape->head_width, kv_head = head / (shape->heads / shape->kv_heads);
    return (query){
        .token = token,
        .first = record_start + attention_first_key(shape, token - record_start),
        .stride = attention_qkv_width(shape),
        .width = width,
        .query_column = head * width,
        .key_column = (shape->heads + kv_head) * width,
        .value_column = (shape->heads + shape->kv_heads + kv_head) * width,
        .out_at = (token * shape->heads + head) * width,
        .log_sum_at = head * shape->tokens + token,
    };
}

static double dot(const float *a, const float *b, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += (double)a[i] * b[i];
    return sum;
}

static double score(const query *q, const float *qkv, int64_t key) {
    return dot(qkv + q->token * q->stride + q->query_column, qkv + key * q->stride + q->key_column, q->width) /
           sqrt((double)q->width);
}

static void attend(const attention_args *args, query q) {
    double highest = -INFINITY, sum = 0, *mix = (double *)args->workspace;
    for (int64_t key = q.first; key <= q.token; key++)
        highest = fmax(highest, score(&q, args->qkv, key));
    memset(mix, 0, (size_t)q.width * sizeof *mix);
    for (int64_t key = q.first; key <= q.token; key++) {
        double weight = exp(score(&q, args->qkv, key) - highest);
        sum += weight;
        for (int64_t i = 0; i < q.width; i++)
            mix[i] += weight * args->qkv[key * q.stride + q.value_column + i];
    }
    for (int64_t i = 0; i < q.width; i++)
        args->out[q.out_at + i] = (float)(mix[i] / sum);
    args->log_sum[q.log_sum_at] = (float)(highest + log(sum));
}

KERNEL(attention) {
    for (int64_t record = 0; record < args->shape.records; record++)
        for (int64_t token = args->offsets[record]; token < args->offsets[record + 1]; token++)
            for (int64_t head = 0; head < args->shape.heads; head++)
                attend(args, query_at(&args->shape, args->offsets[record], token, head));
}

static void attend_grad(const attention_grad_args *args, query q, double *grad) {
    const float *qkv = args->qkv, *out_grad = args->out_grad + q.out_at;
    double expected = dot(out_grad, args->out + q.out_at, q.width);
    for (int64_t key = q.first; key <= q.token; key++) {
        int64_t query_at = q.token * q.stride + q.query_column, key_at = key * q.stride + q.key_column;
        int64_t value_at = key * q.stride + q.value_column;
        double weight = exp(score(&q, qkv, key) - args->log_sum[q.log_sum_at]);
        double score_grad = weight * (dot(out_grad, qkv + value_at, q.width) - expected) / sqrt((double)q.width);
        for (int64_t i = 0; i < q.width; i++) {
            grad[query_at + i] += score_grad * qkv[key_at + i];
            grad[key_at + i] += score_grad * qkv[query_at + i];
            grad[value_at + i] += weight * out_grad[i];
        }
    }
}

KERNEL(attention_grad) {
    int64_t count = args->shape.tokens * attention_qkv_width(&args->shape);
    double *grad = memset(args->workspace, 0, (size_t)count * sizeof(double));
    for (int64_t record = 0; record < args->shape.records; record++)
        for (int64_t token = args->offsets[record]; token < args->offsets[record + 1]; token++)
            for (int64_t head = 0; head < args->shape.heads; head++)
                attend_grad(args, query_at(&args->shape, args->offsets[record], token, head), grad);
    for (int64_t i = 0; i < count; i++)
        args->qkv_grad[i] = (float)grad[i];
}

int64_t ref_attention_workspace_floats(const device *on, const attention_shape *shape, bool gradient) {
    (void)on;
    return 2 * (gradient ? shape->tokens * attention_qkv_width(shape) : shape->head_width);
}
