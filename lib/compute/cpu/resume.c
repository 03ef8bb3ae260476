/* The convolution and the delta rule, from a cached state. */
#include "compute/cpu/cpu.h"

enum { BAND = 256 }; /* of channels */

/* `weights` are by how many rows back the input lies. The sum has the order of causal_convolution.c's. */
static void convolve_band(const resume_convolution_args *args, int64_t record, int64_t first,
                          float weights[MOST_TAPS][BAND]) {
    const causal_convolution *of = &args->of;
    const int64_t width = MIN(BAND, of->channels - first), kept = of->taps - 1;
    const int32_t *rows = args->records.offsets + record;
    float *state = record_state(&args->states, record) + first;
    for (int64_t back = 0; of->positions[rows[0]] == 0 && back < kept; back++)
        memset(state + back * of->channels, 0, (size_t)width * sizeof *state);
    for (int64_t row = rows[0]; row < rows[1]; row++) {
        const int64_t at = row * of->stride + first;
        LANEWISE(width, {
            vec input = vec_load(of->x + at + i, n);
            if (of->in_gate)
                input *= vec_load(of->in_gate + at + i, n);
            vec sum =
                vec_fma(vec_load(weights[0] + i, n), input, of->bias ? vec_load(of->bias + first + i, n) : vec_of(0));
            for (int64_t back = 0; back < kept; back++) {
                const vec earlier = vec_load(state + back * of->channels + i, n);
                vec_store(state + back * of->channels + i, input, n);
                input = earlier;
                sum = vec_fma(vec_load(weights[back + 1] + i, n), input, sum);
            }
            if (of->silu)
                sum /= 1 + vec_exp(-sum);
            if (of->out_gate)
                sum *= vec_load(of->out_gate + at + i, n);
            vec_store(args->out + row * of->channels + first + i, sum, n);
        });
    }
}

KERNEL(resume_convolution) {
    const causal_convolution *of = &args->of;
#pragma omp parallel for num_threads(threads_for(on, of->rows * of->channels * of->taps))
    for (int64_t first = 0; first < of->channels; first += BAND) {
        const int64_t width = MIN(BAND, of->channels - first);
        float stored[BAND * MOST_TAPS], weights[MOST_TAPS][BAND];
        dtype_widen_range(of->weight_type, of->weight, first * of->taps, width * of->taps, stored);
        for (int64_t back = 0; back < of->taps; back++)
            for (int64_t c = 0; c < width; c++)
                weights[back][c] = stored[(c + 1) * of->taps - 1 - back];
        for (int64_t record = 0; record < args->records.records; record++)
            convolve_band(args, record, first, weights);
    }
}

/* What one token gives one value head. */
typedef struct {
    float query[DELTA_MOST_KEY_WIDTH], key[DELTA_MOST_KEY_WIDTH];
    float alpha, beta;
    const float *value;
    float *out;
} delta_step;

enum { MOST_VECTORS = LANES == 16 ? 8 : 4 }; /* of a state's columns at once */

#define EACH_VECTOR _Pragma("GCC unroll 8") for (int64_t v = 0; v < vectors; v++)

/* For `vectors` of n columns, from `column` on. */
INLINE void advance_columns(const delta_step *step, const delta_layout *layout, float *state, int64_t column,
                            int64_t vectors, int64_t n) {
    const vec alpha = vec_of(step->alpha);
    vec u[MOST_VECTORS], out[MOST_VECTORS];
    EACH_VECTOR u[v] = out[v] = vec_of(0);
    float *row = state + column;
    for (int64_t i = 0; i < layout->key_width; i++, row += layout->value_width)
        EACH_VECTOR u[v] = vec_fma(vec_of(step->key[i]), vec_load(row + v * LANES, n), u[v]);
    EACH_VECTOR u[v] = step->beta * (vec_load(step->value + column + v * LANES, n) - alpha * u[v]);
    row = state + column;
    for (int64_t i = 0; i < layout->key_width; i++, row += layout->value_width) {
        const vec key = vec_of(step->key[i]), query = vec_of(step->query[i]);
        EACH_VECTOR {
            const vec next = vec_fma(key, u[v], alpha * vec_load(row + v * LANES, n));
            vec_store(row + v * LANES, next, n);
            out[v] = vec_fma(query, next, out[v]);
        }
    }
    EACH_VECTOR vec_store(step->out + column + v * LANES, out[v], n);
}

static void advance_head(const resume_delta_rule_args *args, int64_t record, int64_t head) {
    const delta_layout *layout = &args->layout;
    const int64_t keys = layout->key_width, values = layout->value_width, heads = layout->value_heads;
    const head_columns at = delta_columns(layout, head);
    float *state = record_state(&args->states, record) + head * keys * values;
    if (args->of.positions[args->of.offsets[record]] == 0)
        memset(state, 0, (size_t)(keys * values) * sizeof *state);
    for (int64_t token = args->of.offsets[record]; token < args->of.offsets[record + 1]; token++) {
        const float *row = args->qkv + token * delta_qkv_width(layout), *ab = args->ab + 2 * token * heads + head;
        const float *query = row + at.query, *key = row + at.key;
        const delta_gates gates = delta_gates_of(ab[0], ab[heads], args->a_log[head], args->dt_bias[head]);
        delta_step step;
        step.alpha = vec_exp(vec_of(gates.log_alpha))[0], step.beta = gates.beta;
        step.value = row + at.value, step.out = args->out + (token * heads + head) * values;
        row_scale(step.query, query, 1 / sqrtf((row_dot(query, query, keys) + DELTA_EPSILON) * (float)keys), keys);
        row_scale(step.key, key, 1 / sqrtf(row_dot(key, key, keys) + DELTA_EPSILON), keys);
        int64_t column = 0;
        for (; column + MOST_VECTORS * LANES <= values; column += MOST_VECTORS * LANES)
            advance_columns(&step, layout, state, column, MOST_VECTORS, LANES);
        for (; column < values; column += LANES)
            advance_columns(&step, layout, state, column, 1, MIN(LANES, values - column));
    }
}

KERNEL(resume_delta_rule) {
#pragma omp parallel for collapse(2) schedule(dynamic) \
    num_threads(threads_for(on, args->of.tokens *delta_state_floats(&args->layout)))
    for (int64_t record = 0; record < args->of.records; record++)
        for (int64_t head = 0; head < args->layout.value_heads; head++)
            advance_head(args, record, head);
}
