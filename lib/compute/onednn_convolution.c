/* oneDNN's convolutions, versions 2.6 and 3, for processors with wider vectors than the kernels in cpu/ use.
 *
 * The images stay as they are. The weights go through the workspace in the layout that oneDNN likes, and its scratch
 * memory lies there too, so a plan counts it. Whatever it has no fast kernel for goes to ours. */
#include <dnnl.h>
#include <omp.h>
#include <string.h>

#include "compute/pointwise.h"
#include "compute/tables.h"

#if DNNL_VERSION_MAJOR >= 3
typedef dnnl_memory_desc_t layout;
#else
typedef dnnl_memory_desc_t *layout;
#define dnnl_memory_desc_create_with_tag(out, ...) \
    dnnl_memory_desc_init_by_tag(*(out) = NEW(dnnl_memory_desc_t), __VA_ARGS__)
#define dnnl_memory_desc_destroy free
#endif

#define DNNL(call) require(call, #call)
static void require(dnnl_status_t status, const char *call) {
    if (status != dnnl_success)
        die("oneDNN failed with status %d in %s", (int)status, call);
}

typedef enum { FORWARD, INPUT_GRAD, WEIGHT_GRAD, DIRECTIONS } direction;

/* A primitive and its arguments: for a convolution x, the weights, out and the scratch memory, or their gradients. */
typedef struct {
    dnnl_primitive_desc_t description;
    dnnl_primitive_t primitive;
    int count;
    dnnl_exec_arg_t arguments[4];
} call;

typedef struct {
    window_shape shape;
    int threads;
    direction way;
    call convolve, reorder; /* without a description if oneDNN is not to be used */
    int64_t weight_floats, scratch_floats;
} plan;

/* For the life of the process, and for the one thread that launches kernels. */
static dnnl_engine_t engine;
static dnnl_stream_t stream;
static VECTOR(plan) plans;

static layout layout_new(int64_t count, int64_t channels, int64_t side, dnnl_format_tag_t order) {
    layout made;
    DNNL(dnnl_memory_desc_create_with_tag(&made, 4, (dnnl_dims_t){count, channels, side, side}, dnnl_f32, order));
    return made;
}

static dnnl_status_t describe(plan *p, layout x, layout weights, layout out, const_dnnl_primitive_desc_t forward,
                              const_dnnl_primitive_attr_t attributes) {
    const dnnl_dims_t strides = {p->shape.stride, p->shape.stride}, pads = {p->shape.kernel / 2, p->shape.kernel / 2};
    const dnnl_alg_kind_t direct = dnnl_convolution_direct;
    dnnl_primitive_desc_t *made = &p->convolve.description;
#if DNNL_VERSION_MAJOR >= 3
    if (p->way == FORWARD)
        return dnnl_convolution_forward_primitive_desc_create(made, engine, dnnl_forward_training, direct, x, weights,
                                                              NULL, out, strides, NULL, pads, pads, attributes);
    if (p->way == INPUT_GRAD)
        return dnnl_convolution_backward_data_primitive_desc_create(made, engine, direct, x, weights, out, strides,
                                                                    NULL, pads, pads, forward, attributes);
    return dnnl_convolution_backward_weights_primitive_desc_create(made, engine, direct, x, weights, NULL, out, strides,
                                                                   NULL, pads, pads, forward, attributes);
#else
    dnnl_convolution_desc_t wish;
    if (p->way == FORWARD)
        DNNL(dnnl_convolution_forward_desc_init(&wish, dnnl_forward_training, direct, x, weights, NULL, out, strides,
                                                pads, pads));
    else if (p->way == INPUT_GRAD)
        DNNL(dnnl_convolution_backward_data_desc_init(&wish, direct, x, weights, out, strides, pads, pads));
    else
        DNNL(dnnl_convolution_backward_weights_desc_init(&wish, direct, x, weights, NULL, out, strides, pads, pads));
    return dnnl_primitive_desc_create(made, &wish, attributes, engine, forward);
#endif
}

/* Returns how many floats it has. */
static int64_t add_argument(call *to, int name, dnnl_query_t which) {
    dnnl_exec_arg_t *argument = &to->arguments[to->count++];
    argument->arg = name;
    DNNL(dnnl_memory_create(&argument->memory, dnnl_primitive_desc_query_md(to->description, which, 0), engine,
                            DNNL_MEMORY_NONE));
    const size_t bytes = dnnl_memory_desc_get_size(dnnl_primitive_desc_query_md(to->description, which, 0));
    return round_up((int64_t)bytes, 64) / (int64_t)sizeof(float);
}

static void add_arguments(plan *p) {
    const bool of_x = p->way == INPUT_GRAD, of_weights = p->way == WEIGHT_GRAD, of_out = p->way != FORWARD;
    call *to = &p->convolve;
    add_argument(to, of_x ? DNNL_ARG_DIFF_SRC : DNNL_ARG_SRC, of_x ? dnnl_query_diff_src_md : dnnl_query_src_md);
    p->weight_floats = add_argument(to, of_weights ? DNNL_ARG_DIFF_WEIGHTS : DNNL_ARG_WEIGHTS,
                                    of_weights ? dnnl_query_diff_weights_md : dnnl_query_weights_md);
    add_argument(to, of_out ? DNNL_ARG_DIFF_DST : DNNL_ARG_DST, of_out ? dnnl_query_diff_dst_md : dnnl_query_dst_md);
    p->scratch_floats = add_argument(to, DNNL_ARG_SCRATCHPAD, dnnl_query_scratchpad_md);
}

/* From the files' layout of the weights to oneDNN's, or their gradient the other way. */
static void describe_reorder(plan *p) {
    const bool back = p->way == WEIGHT_GRAD;
    layout plain = layout_new(p->shape.outputs, p->shape.inputs, p->shape.kernel, dnnl_oihw);
    __auto_type liked = dnnl_primitive_desc_query_md(p->convolve.description,
                                                     back ? dnnl_query_diff_weights_md : dnnl_query_weights_md, 0);
    DNNL(dnnl_reorder_primitive_desc_create(&p->reorder.description, back ? liked : plain, engine, back ? plain : liked,
                                            engine, NULL));
    add_argument(&p->reorder, DNNL_ARG_FROM, dnnl_query_src_md);
    add_argument(&p->reorder, DNNL_ARG_TO, dnnl_query_dst_md);
    dnnl_memory_desc_destroy(plain);
}

/* Its `ref` and `gemm` kernels are slower than ours. */
static bool is_fast(const_dnnl_primitive_desc_t description) {
    const char *name;
    DNNL(dnnl_primitive_desc_query(description, dnnl_query_impl_info_str, 0, (void *)&name));
    return !strstr(name, "ref") && !strstr(name, "gemm:");
}

static void make_plan(plan *p, const_dnnl_primitive_desc_t forward) {
    const window_shape *s = &p->shape;
    layout x = layout_new(s->images, s->inputs, s->side, dnnl_nhwc);
    layout weights = layout_new(s->outputs, s->inputs, s->kernel, dnnl_format_tag_any);
    layout out = layout_new(s->images, s->outputs, window_out_side(s), dnnl_nhwc);
    dnnl_primitive_attr_t attributes;
    DNNL(dnnl_primitive_attr_create(&attributes));
    DNNL(dnnl_primitive_attr_set_scratchpad_mode(attributes, dnnl_scratchpad_mode_user));
    DNNL(dnnl_primitive_attr_set_fpmath_mode(attributes, dnnl_fpmath_mode_strict));
    if (describe(p, x, weights, out, forward, attributes) == dnnl_success && is_fast(p->convolve.description)) {
        add_arguments(p);
        describe_reorder(p);
    }
    dnnl_primitive_attr_destroy(attributes);
    dnnl_memory_desc_destroy(x);
    dnnl_memory_desc_destroy(weights);
    dnnl_memory_desc_destroy(out);
}

/* Valid until the next call. */
static plan *plan_for(const device *on, const window_shape *shape, direction way) {
    omp_set_num_threads(on->settings.threads);
    EACH (known, &plans)
        if (memcmp(&known->shape, shape, sizeof *shape) == 0 && known->threads == on->settings.threads &&
            known->way == way)
            return known;
    if (!engine) {
        DNNL(dnnl_engine_create(&engine, dnnl_cpu, 0));
        DNNL(dnnl_stream_create(&stream, engine, dnnl_stream_in_order));
    }
    plan made = {*shape, on->settings.threads, .way = way};
    const_dnnl_primitive_desc_t forward = way == FORWARD ? NULL : plan_for(on, shape, FORWARD)->convolve.description;
    if (way == FORWARD || forward)
        make_plan(&made, forward);
    PUSH(&plans, made);
    return &plans.items[plans.count - 1];
}

/* oneDNN's gradients overwrite, so they pass through the start of the workspace on their way to a sum. */
static int64_t result_floats(const plan *p) {
    const window_shape *s = &p->shape;
    return round_up(p->way == FORWARD      ? 0
                    : p->way == INPUT_GRAD ? window_in_pixels(s) * s->inputs
                                           : s->outputs * window_depth(s),
                    16);
}

static int64_t needed_floats(const plan *p) {
    return p->reorder.description ? result_floats(p) + p->weight_floats + p->scratch_floats : 0;
}

static bool may_suit(const device *on, const window_shape *shape) {
    return on->settings.precision == DTYPE_F32 && !is_pointwise(shape);
}

int64_t onednn_convolution_workspace_floats(const device *on, const window_shape *shape) {
    int64_t floats = avx2_kernels.convolution_workspace_floats(on, shape);
    for (direction way = 0; way < DIRECTIONS && may_suit(on, shape); way++) {
        const int64_t needed = needed_floats(plan_for(on, shape, way));
        floats = MAX(floats, needed);
    }
    return floats;
}

/* Or NULL. Fewer images may want more scratch memory than the workspace was planned for. */
static plan *usable_plan(const device *on, const convolution *of, direction way) {
    plan *p = may_suit(on, &of->shape) ? plan_for(on, &of->shape, way) : NULL;
    return p && p->reorder.description && needed_floats(p) <= of->workspace_floats ? p : NULL;
}

static void run(call *self, const void *const *data) {
    if (!self->primitive)
        DNNL(dnnl_primitive_create(&self->primitive, self->description));
    for (int i = 0; i < self->count; i++)
        DNNL(dnnl_memory_set_data_handle(self->arguments[i].memory, (void *)data[i]));
    DNNL(dnnl_primitive_execute(self->primitive, stream, self->count, self->arguments));
    DNNL(dnnl_stream_wait(stream));
}

static void run_plan(plan *p, const convolution *of, const void *x, const void *weights, const void *out) {
    const float *liked = of->workspace + result_floats(p);
    if (p->way != WEIGHT_GRAD)
        run(&p->reorder, (const void *[4]){weights, liked});
    run(&p->convolve, (const void *[4]){x, liked, out, liked + p->weight_floats});
    if (p->way == WEIGHT_GRAD)
        run(&p->reorder, (const void *[4]){liked, weights});
}

static void add_scaled(const device *on, float *to, const float *x, float factor, int64_t count) {
#pragma omp parallel for simd num_threads(threads_for(on, count))
    for (int64_t i = 0; i < count; i++)
        to[i] += x[i] * factor;
}

void onednn_convolve(device *on, const convolve_args *args) {
    plan *p = usable_plan(on, &args->of, FORWARD);
    const matmul_args product = pointwise_forward(on, args);
    if (p)
        run_plan(p, &args->of, args->x, args->weights, args->out);
    else if (is_pointwise(&args->of.shape))
        onednn_matmul(on, &product);
    else
        avx2_kernels.convolve(on, args);
}

void onednn_convolve_input_grad(device *on, const convolve_input_grad_args *args) {
    const window_shape *s = &args->of.shape;
    plan *p = usable_plan(on, &args->of, INPUT_GRAD);
    const matmul_args product = pointwise_input_grad(on, args);
    if (p)
        run_plan(p, &args->of, args->accumulate ? (void *)args->of.workspace : args->x_grad, args->weights,
                 args->out_grad);
    else if (is_pointwise(s))
        onednn_matmul(on, &product);
    else
        avx2_kernels.convolve_input_grad(on, args);
    if (p && args->accumulate)
        add_scaled(on, (float *)args->x_grad, args->of.workspace, 1, window_in_pixels(s) * s->inputs);
}

void onednn_convolve_weight_grad(device *on, const convolve_weight_grad_args *args) {
    const window_shape *s = &args->of.shape;
    plan *p = usable_plan(on, &args->of, WEIGHT_GRAD);
    const matmul_args product = pointwise_weight_grad(on, args);
    if (p) {
        run_plan(p, &args->of, args->x, args->of.workspace, args->out_grad);
        add_scaled(on, args->weight_grad, args->of.workspace, args->factor, s->outputs * window_depth(s));
    } else if (is_pointwise(s)) {
        onednn_matmul(on, &product);
    } else {
        avx2_kernels.convolve_weight_grad(on, args);
    }
}
