#include <string.h>

#include "compute/ref/ref.h"

static float *key_element(const paged_tokens *in, int64_t record, int64_t kv_head, int64_t position, int64_t column) {
    const int64_t at = page_keys_at(&in->pages, in->layout.head_width, record, position / PAGE_TOKENS, kv_head);
    return in->pages.first + at + column * PAGE_TOKENS + position % PAGE_TOKENS;
}

static float *value_element(const paged_tokens *in, int64_t record, int64_t kv_head, int64_t position, int64_t column) {
    const int64_t width = in->layout.head_width;
    const int64_t at = page_keys_at(&in->pages, width, record, position / PAGE_TOKENS, kv_head);
    return in->pages.first + at + (PAGE_TOKENS + position % PAGE_TOKENS) * width + column;
}

KERNEL(store_pages) {
    const attention_layout *layout = &args->layout;
    for (int64_t record = 0; record < args->of.records; record++) {
        for (int64_t token = args->of.offsets[record]; token < args->of.offsets[record + 1]; token++) {
            const float *row = args->qkv + token * args->qkv_stride;
            for (int64_t head = 0; head < layout->kv_heads; head++) {
                const head_columns at = attention_columns(layout, head * (layout->heads / layout->kv_heads));
                for (int64_t i = 0; i < layout->head_width; i++) {
                    *key_element(args, record, head, args->of.positions[token], i) = row[at.key + i];
                    *value_element(args, record, head, args->of.positions[token], i) = row[at.value + i];
                }
            }
        }
    }
}

static double score(const paged_tokens *in, int64_t record, int64_t token, int64_t head, int64_t key) {
    const attention_layout *layout = &in->layout;
    const float *query = in->qkv + token * in->qkv_stride + attention_query_column(layout, head);
    double product = 0;
    for (int64_t i = 0; i < layout->head_width; i++)
        product += (double)query[i] * *key_element(in, record, head / (layout->heads / layout->kv_heads), key, i);
    product *= layout->scale;
    if (layout->score_cap > 0)
        product = layout->score_cap * tanh(product / layout->score_cap);
    return product + attention_slope(layout, head) * (double)(key - in->of.positions[token]);
}

static void attend(const paged_attention_args *args, int64_t record, int64_t token, int64_t head) {
    const attention_layout *layout = &args->in.layout;
    const int64_t last = args->in.of.positions[token], first = attention_first_key(layout, last);
    const int64_t width = layout->head_width, kv_head = head / (layout->heads / layout->kv_heads);
    const double sink = args->sinks ? args->sinks[head] : -INFINITY;
    double highest = sink, *mix = memset(args->workspace, 0, (size_t)width * sizeof(double));
    for (int64_t key = first; key <= last; key++)
        highest = fmax(highest, score(&args->in, record, token, head, key));
    double sum = exp(sink - highest);
    for (int64_t key = first; key <= last; key++) {
        const double weight = exp(score(&args->in, record, token, head, key) - highest);
        sum += weight;
        for (int64_t i = 0; i < width; i++)
            mix[i] += weight * *value_element(&args->in, record, kv_head, key, i);
    }
    for (int64_t i = 0; i < width; i++)
        args->out[(token * layout->heads + head) * width + i] = (float)(mix[i] / sum);
}

KERNEL(paged_attention) {
    const resumed_records *of = &args->in.of;
    for (int64_t record = 0; record < of->records; record++)
        for (int64_t token = of->offsets[record]; token < of->offsets[record + 1]; token++)
            for (int64_t head = 0; head < args->in.layout.heads; head++)
                attend(args, record, token, head);
}

static void convolve_channel(const resume_convolution_args *args, int64_t record, int64_t channel) {
    const causal_convolution *of = &args->of;
    const int32_t *rows = args->records.offsets + record;
    float *state = record_state(&args->states, record) + channel, inputs[MOST_TAPS] = {0};
    for (int64_t back = 0; of->positions[rows[0]] > 0 && back < of->taps - 1; back++)
        inputs[back] = state[back * of->channels];
    for (int64_t row = rows[0]; row < rows[1]; row++) {
        const int64_t at = row * of->stride + channel;
        memmove(inputs + 1, inputs, (MOST_TAPS - 1) * sizeof *inputs);
        inputs[0] = of->in_gate ? of->x[at] * of->in_gate[at] : of->x[at];
        double sum = of->bias ? of->bias[channel] : 0;
        for (int64_t back = 0; back < of->taps; back++)
            sum += (double)ref_load(of->weight, of->weight_type, (channel + 1) * of->taps - 1 - back) * inputs[back];
        if (of->silu)
            sum /= 1 + exp(-sum);
        args->out[row * of->channels + channel] = (float)(of->out_gate ? sum * of->out_gate[at] : sum);
    }
    for (int64_t back = 0; back < of->taps - 1; back++)
        state[back * of->channels] = inputs[back];
}

KERNEL(resume_convolution) {
    for (int64_t record = 0; record < args->records.records; record++)
        for (int64_t channel = 0; channel < args->of.channels; channel++)
            convolve_channel(args, record, channel);
}

static double norm_of(const float *x, int64_t width) {
    double squares = DELTA_EPSILON;
    for (int64_t i = 0; i < width; i++)
        squares += (double)x[i] * x[i];
    return sqrt(squares);
}

static void advance_state(const resume_delta_rule_args *args, int64_t token, int64_t head, float *state) {
    const delta_layout *layout = &args->layout;
    const int64_t keys = layout->key_width, values = layout->value_width, heads = layout->value_heads;
    const head_columns at = delta_columns(layout, head);
    const float *row = args->qkv + token * delta_qkv_width(layout), *ab = args->ab + 2 * token * heads + head;
    const double query_norm = norm_of(row + at.query, keys) * sqrt((double)keys),
                 key_norm = norm_of(row + at.key, keys);
    const delta_gates gates = delta_gates_of(ab[0], ab[heads], args->a_log[head], args->dt_bias[head]);
    const double alpha = exp((double)gates.log_alpha);
    for (int64_t j = 0; j < values; j++) {
        double recalled = 0, out = 0;
        for (int64_t i = 0; i < keys; i++)
            recalled += alpha * state[i * values + j] * row[at.key + i] / key_norm;
        const double u = gates.beta * (row[at.value + j] - recalled);
        for (int64_t i = 0; i < keys; i++) {
            state[i * values + j] = (float)(alpha * state[i * values + j] + row[at.key + i] / key_norm * u);
            out += state[i * values + j] * (row[at.query + i] / query_norm);
        }
        args->out[(token * heads + head) * values + j] = (float)out;
    }
}

KERNEL(resume_delta_rule) {
    const int64_t head_floats = args->layout.key_width * args->layout.value_width;
    for (int64_t record = 0; record < args->of.records; record++) {
        for (int64_t head = 0; head < args->layout.value_heads; head++) {
            float *state = record_state(&args->states, record) + head * head_floats;
            if (args->of.positions[args->of.offsets[record]] == 0)
                memset(state, 0, (size_t)head_floats * sizeof *state);
            for (int64_t token = args->of.offsets[record]; token < args->of.offsets[record + 1]; token++)
                advance_state(args, token, head, state);
        }
    }
}
