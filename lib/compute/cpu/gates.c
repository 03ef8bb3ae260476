#include "compute/cpu/cpu.h"

/* The sigmoid in a kind's function of x. */
INLINE vec opening(gate_kind kind, vec x) {
    if (gate_is_tanh_gelu(kind))
        x *= vec_fma(x * x, vec_of((float)GELU_CUBIC), vec_of((float)GELU_LINEAR));
    return 1 / (1 + vec_exp(-x));
}

/* The derivative of that function, divided by `open`. */
INLINE vec relative_slope(gate_kind kind, vec x, vec open) {
    if (kind == GATE_SIGMOID)
        return 1 - open;
    if (!gate_is_tanh_gelu(kind))
        return vec_fma(x, 1 - open, vec_of(1));
    const vec slope = vec_fma(x * x, vec_of((float)(3 * GELU_CUBIC)), vec_of((float)GELU_LINEAR));
    return vec_fma(x * (1 - open), slope, vec_of(1));
}

/* The standard normal distribution below x. Its tail is e^(-x^2 / 2) times a minimax polynomial in 1 / (1 + 0.3 |x|),
 * whose relative error is 1.1e-7 as far as vec_exp reaches. */
INLINE vec normal_below(vec x, vec bell) {
    const vec t = 1 / vec_fma(vec_max(x, -x), vec_of(0.3F), vec_of(1));
    vec series = vec_fma(vec_of(0.0363575542F), t, vec_of(-0.160061764F));
    series = vec_fma(series, t, vec_of(0.211307754F));
    series = vec_fma(series, t, vec_of(-0.0582753828F));
    series = vec_fma(series, t, vec_of(0.131011384F));
    series = vec_fma(series, t, vec_of(0.0991635628F));
    series = vec_fma(series, t, vec_of(0.120875589F));
    series = vec_fma(series, t, vec_of(0.119621251F));
    const vec tail = series * t * bell;
    return vec_select(x < 0, tail, 1 - tail);
}

/* Whether a kind's function is made of `opening`. */
INLINE bool has_sigmoid(gate_kind kind) {
    return !gate_is_exact_gelu(kind) && kind != GATE_TANH && kind != GATE_RELU;
}

typedef struct {
    vec value, slope;
} curve_point;

/* For the other kinds. */
INLINE curve_point curve_at(gate_kind kind, vec x) {
    if (kind == GATE_RELU)
        return (curve_point){vec_max(vec_of(0), x), vec_select(x <= 0, vec_of(0), vec_of(1))};
    if (kind == GATE_TANH) {
        const vec bent = vec_tanh(x);
        return (curve_point){bent, 1 - bent * bent};
    }
    const vec bell = vec_exp(x * x * -0.5F), below = normal_below(x, bell);
    return (curve_point){x * below, vec_fma(x * (float)NORMAL_PEAK, bell, below)};
}

INLINE vec function(gate_kind kind, vec x) {
    if (!has_sigmoid(kind))
        return curve_at(kind, x).value;
    return kind == GATE_SIGMOID ? opening(kind, x) : x * opening(kind, x);
}

INLINE void gate_row(gate_kind kind, const gate_args *args, int64_t r) {
    const int64_t width = args->width, at = r * gate_stride(kind, width, args->up);
    const float *in = args->x + at, *up = args->up ? args->up + at : in + width;
    float *out = args->out + r * width;
    LANEWISE(width, {
        const vec result = function(kind, vec_load(in + i, n));
        vec_store(out + i, gate_inputs(kind) == 2 ? result * vec_load(up + i, n) : result, n);
    });
}

INLINE void gate_grad_row(gate_kind kind, const gate_grad_args *args, int64_t r) {
    const int64_t width = args->width, at = r * gate_stride(kind, width, args->up);
    const float *in = args->x + at, *ups = args->up ? args->up + at : in + width;
    const float *out_grad = args->out_grad + r * width;
    float *x_grad = args->x_grad + at, *up_grad = args->up ? args->up_grad + at : x_grad + width;
    if (!has_sigmoid(kind)) {
        LANEWISE(width, {
            const curve_point point = curve_at(kind, vec_load(in + i, n));
            vec passed = vec_load(out_grad + i, n);
            if (gate_inputs(kind) == 2) {
                const vec up = vec_load(ups + i, n);
                vec_store(up_grad + i, passed * point.value, n);
                passed *= up;
            }
            vec_store(x_grad + i, passed * point.slope, n);
        });
        return;
    }
    LANEWISE(width, {
        const vec x = vec_load(in + i, n), open = opening(kind, x);
        vec passed = vec_load(out_grad + i, n) * open;
        if (gate_inputs(kind) == 2) {
            const vec up = vec_load(ups + i, n);
            vec_store(up_grad + i, kind == GATE_SIGMOID ? passed : passed * x, n);
            passed *= up;
        }
        vec_store(x_grad + i, passed * relative_slope(kind, x, open), n);
    });
}

/* Every second float, n times. */
INLINE vec load_alternate(const float *from, int64_t n) {
    vec values = {0};
#pragma GCC unroll 16
    for (int64_t lane = 0; lane < LANES; lane++)
        values[lane] = lane < n ? from[2 * lane] : 0;
    return values;
}

INLINE vec within(vec x, float limit) {
    return vec_max(vec_of(-limit), vec_min(vec_of(limit), x));
}

static void clamped_gate_row(const gate_args *args, int64_t r) {
    const float *in = args->x + 2 * r * args->width, limit = args->clamp.limit;
    LANEWISE(args->width, {
        const vec x = vec_min(vec_of(limit), load_alternate(in + 2 * i, n));
        const vec up = within(load_alternate(in + 2 * i + 1, n), limit);
        vec_store(args->out + r * args->width + i, x * opening(GATE_CLAMPED, x * args->clamp.sharpness) * (up + 1), n);
    });
}

static void clamped_gate_grad_row(const gate_grad_args *args, int64_t r) {
    const float *in = args->x + 2 * r * args->width, limit = args->clamp.limit;
    float *grad = args->x_grad + 2 * r * args->width;
    LANEWISE(args->width, {
        const vec raw_x = load_alternate(in + 2 * i, n), raw_up = load_alternate(in + 2 * i + 1, n);
        const vec x = vec_min(vec_of(limit), raw_x), sharp = x * args->clamp.sharpness;
        const vec open = opening(GATE_CLAMPED, sharp);
        const vec passed = vec_load(args->out_grad + r * args->width + i, n) * open;
        const vec x_grad = vec_select(raw_x > limit, vec_of(0),
                                      passed * (within(raw_up, limit) + 1) * relative_slope(GATE_CLAMPED, sharp, open));
        const vec up_grad = vec_select((raw_up > limit) | (raw_up < -limit), vec_of(0), passed * x);
        for (int64_t lane = 0; lane < n; lane++)
            grad[2 * (i + lane)] = x_grad[lane], grad[2 * (i + lane) + 1] = up_grad[lane];
    });
}

/* Calls `row` with the kind as a constant, so that each kind gets an inner loop of its own. */
#define WITH_KIND(row, args, r)                                    \
    do {                                                           \
        _Static_assert(GATE_KINDS == 9, "call the new kind here"); \
        if ((args)->kind == GATE_SWIGLU)                           \
            row(GATE_SWIGLU, args, r);                             \
        else if ((args)->kind == GATE_GELU)                        \
            row(GATE_GELU, args, r);                               \
        else if ((args)->kind == GATE_CLAMPED)                     \
            clamped_##row(args, r);                                \
        else if ((args)->kind == GATE_GEGLU)                       \
            row(GATE_GEGLU, args, r);                              \
        else if ((args)->kind == GATE_GELU_EXACT)                  \
            row(GATE_GELU_EXACT, args, r);                         \
        else if ((args)->kind == GATE_GEGLU_EXACT)                 \
            row(GATE_GEGLU_EXACT, args, r);                        \
        else if ((args)->kind == GATE_TANH)                        \
            row(GATE_TANH, args, r);                               \
        else if ((args)->kind == GATE_RELU)                        \
            row(GATE_RELU, args, r);                               \
        else                                                       \
            row(GATE_SIGMOID, args, r);                            \
    } while (0)

KERNEL(gate) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++)
        WITH_KIND(gate_row, args, r);
}

KERNEL(gate_grad) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++)
        WITH_KIND(gate_grad_row, args, r);
}

KERNEL(gate_rows) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float open = opening(GATE_SIGMOID, vec_of(args->gates[r]))[0];
        const int64_t at = r * args->width;
        LANEWISE(args->width, vec_store(args->out + at + i,
                                        open * vec_load(args->x + at + i, n) + vec_load(args->addend + at + i, n), n););
    }
}

KERNEL(gate_rows_grad) {
#pragma omp parallel for num_threads(threads_for(on, args->rows * args->width))
    for (int64_t r = 0; r < args->rows; r++) {
        const float open = opening(GATE_SIGMOID, vec_of(args->gates[r]))[0];
        const int64_t at = r * args->width;
        args->gates_grad[r] = row_dot(args->out_grad + at, args->x + at, args->width) * open * (1 - open);
        row_scale(args->x_grad + at, args->out_grad + at, open, args->width);
    }
}
