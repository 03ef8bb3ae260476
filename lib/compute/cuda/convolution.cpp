/* Chooses between cuDNN's convolutions and our own, which unfold some images' windows and multiply them by cuBLASLt. As
 * with attention, the choice follows from the shape, and a plan whose first result differs from ours is never used. */
#include "compute/cuda/convolution.h"

#include <array>
#include <cstring>
#include <map>

#include "compute/cuda/cudnn_use.h"
#include "compute/cudnn/convolution_library.h"

extern "C" {
#include "compute/pointwise.h"
}

namespace cuda_plugin {

static_assert(int(CONVOLUTION_BF16) == DTYPE_BF16 && int(CONVOLUTION_FP16) == DTYPE_F16);

namespace {

/* With the filters' channels last. Their gradient is floats from our path, and of the activations' type from cuDNN. */
struct call {
    device *on;
    const convolution &of;
    int64_t direction;
    convolution_buffers at;

    int64_t room_bytes() const { return (of.workspace_floats - gpu_filter_floats(&of.shape)) * int64_t(sizeof(float)); }
};

struct known_convolution {
    const convolution_plan *plan;
    obstacle why_not; /* if it has a cure, the plan is not used */
    plan_trust trust;
};

} // namespace

struct convolution_plans {
    const convolution_library *library;
    convolution_handle *handle; /* NULL without cuDNN */
    obstacle absence;
    std::map<std::array<int64_t, sizeof(convolution_request) / sizeof(int64_t)>, known_convolution> known;
};

static convolution_plans &plans_of(device *on) {
    convolution_plans *&self = state_of(on).convolutions;
    if (self)
        return *self;
    self = new convolution_plans();
    const fused_library *plug_in = cudnn_plug_in(&self->absence);
    fused_cause why;
    self->library = plug_in ? plug_in->convolutions : nullptr;
    self->handle = plug_in ? self->library->open(main_stream(on), why) : nullptr;
    if (plug_in && !self->handle)
        self->absence = cudnn_is_missing(why);
    return *self;
}

void convolution_plans_free(convolution_plans *plans) {
    if (plans && plans->handle)
        plans->library->close(plans->handle);
    delete plans;
}

/* For the images of `part`, whose x and out these are. */
static void multiply_windows(const call &c, const convolution &part, activation *x, activation *out, bool is_first) {
    const bool direct = is_pointwise(&part.shape), backward = c.direction == CONVOLUTION_INPUT_GRAD;
    activation *windows = direct ? x : static_cast<activation *>(c.at.workspace);
    const convolve_args forward = {part, windows, c.at.filters, out};
    const convolve_input_grad_args of_input = {part, out, c.at.filters, windows, direct && c.at.accumulate};
    const convolve_weight_grad_args of_weights = {part, windows, out, 1, static_cast<float *>(c.at.filters)};
    matmul_args product = c.direction == CONVOLUTION_FORWARD ? pointwise_forward(c.on, &forward)
                          : backward                         ? pointwise_input_grad(c.on, &of_input)
                                                             : pointwise_weight_grad(c.on, &of_weights);
    if (c.direction == CONVOLUTION_WEIGHT_GRAD && is_first)
        product.addend = nullptr;
    if (!direct && !backward)
        windows_unfold(c.on, part.shape, x, windows);
    cuda_matmul(c.on, &product);
    if (!direct && backward)
        windows_fold(c.on, part.shape, windows, c.at.accumulate, x);
}

static void run_ours(const call &c) {
    const window_shape &s = c.of.shape;
    const int64_t pixels = window_out_side(&s) * window_out_side(&s);
    const int64_t most =
        is_pointwise(&s) ? s.images : c.room_bytes() / activation_bytes(c.on, pixels * window_depth(&s));
    CHECK(most > 0);
    convolution part = c.of;
    for (int64_t first = 0; first < s.images; first += most) {
        part.shape.images = std::min(most, s.images - first);
        multiply_windows(
            c, part, activation_at(c.on, static_cast<activation *>(c.at.x), first * s.side * s.side * s.inputs),
            activation_at(c.on, static_cast<activation *>(c.at.out), first * pixels * s.outputs), first == 0);
    }
}

/* What a call writes. */
struct target {
    void *array;
    int64_t count;
};

static target target_of(const call &c) {
    const window_shape *s = &c.of.shape;
    if (c.direction == CONVOLUTION_FORWARD)
        return {c.at.out, window_out_pixels(s) * s->outputs};
    return c.direction == CONVOLUTION_INPUT_GRAD ? target{c.at.x, window_in_pixels(s) * s->inputs}
                                                 : target{c.at.filters, s->outputs * window_depth(s)};
}

static std::vector<char> fetch_target(const call &c, dtype type) {
    return fetch_bytes(c.on, target_of(c).array, dtype_bytes(type, target_of(c).count));
}

/* With no `content`, it is spoilt. */
static void reset_target(const call &c, const std::vector<char> &content) {
    const target to = target_of(c);
    if (content.empty())
        spoil_bytes(c.on, to.array, activation_bytes(c.on, to.count));
    else
        c.on->gpu->write(c.on, to.array, content.data(), static_cast<int64_t>(content.size()));
}

static dtype our_type(const call &c) {
    return c.direction == CONVOLUTION_WEIGHT_GRAD ? DTYPE_F32 : c.on->activation_type;
}

static std::string name_of(const call &c) {
    static const char *const directions[] = {"", "input gradient of the ", "weight gradient of the "};
    const window_shape &s = c.of.shape;
    return std::string("the ") + directions[c.direction] + std::to_string(s.kernel) + " x " + std::to_string(s.kernel) +
           " convolution from " + std::to_string(s.inputs) + " to " + std::to_string(s.outputs) + " channels";
}

/* Leaves cuDNN's result, or ours if the two differ. */
static void run_checked(const call &c, known_convolution &entry) {
    const convolution_plans &self = plans_of(c.on);
    const dtype type = c.on->activation_type;
    fused_cause why = "its result differs from that of our own kernels";
    const std::vector<char> before = c.at.accumulate ? fetch_target(c, type) : std::vector<char>();
    c.on->paths.last_prepared = true;
    run_ours(c);
    const std::vector<char> ours = fetch_target(c, our_type(c));
    reset_target(c, before);
    finding found = finding::DIFFERENT;
    if (self.library->run(self.handle, entry.plan, c.at, why))
        found = judge_parts(type, {measure_discrepancy(our_type(c), ours.data(), type, fetch_target(c, type).data(),
                                                       target_of(c).count)});
    if (found != finding::DIFFERENT) {
        entry.trust.note_agreement(c.on, found);
        return;
    }
    reset_target(c, ours);
    entry.why_not = entry.trust.note_difference(name_of(c), why);
}

static known_convolution &plan_for(const call &c) {
    convolution_plans &self = plans_of(c.on);
    const window_shape &s = c.of.shape;
    const convolution_request request = {
        c.direction, c.on->activation_type, !c.on->settings.may_vary, s.images, s.side, s.inputs, s.outputs, s.kernel,
        s.stride,    c.room_bytes()};
    decltype(self.known)::key_type key;
    memcpy(key.data(), &request, sizeof request);
    auto [place, is_new] = self.known.try_emplace(key);
    known_convolution &entry = place->second;
    if (!is_new)
        return entry;
    fused_cause why;
    c.on->paths.last_prepared = true;
    entry.plan = self.handle ? self.library->plan(self.handle, request, why) : nullptr;
    if (!entry.plan)
        entry.why_not = self.handle ? cudnn_plan_failed(SLOW_DECLINED, name_of(c), why) : self.absence;
    return entry;
}

/* Returns whether cuDNN did it. */
static bool run(const call &c) {
    known_convolution &entry = plan_for(c);
    const convolution_plans &self = plans_of(c.on);
    fused_cause why;
    if (entry.why_not.cure)
        run_ours(c);
    else if (entry.trust.needs_check(c.on, false))
        run_checked(c, entry);
    else if (!self.library->run(self.handle, entry.plan, c.at, why))
        die("cuDNN: %s", why);
    if (entry.why_not.cure)
        note_own_call(c.on, PATH_CONVOLUTION_OWN, PATH_CONVOLUTION_FALLBACK, entry.why_not);
    else
        device_note_call(c.on, PATH_CONVOLUTION_CUDNN);
    return !entry.why_not.cure;
}

/* Without `weights`, the filters are the result. */
static call call_for(device *on, const convolution &of, int64_t direction, const activation *x, const void *weights,
                     const activation *out) {
    const bool in_order = weights && of.shape.kernel == 1;
    if (weights && !in_order)
        filters_put_channels_last(on, of.shape, weights, of.workspace);
    return {on,
            of,
            direction,
            {const_cast<activation *>(x), in_order ? const_cast<void *>(weights) : of.workspace,
             const_cast<activation *>(out), of.workspace + gpu_filter_floats(&of.shape), false}};
}

KERNEL(convolve) {
    run(call_for(on, args->of, CONVOLUTION_FORWARD, args->x, args->weights, args->out));
}

KERNEL(convolve_input_grad) {
    call c = call_for(on, args->of, CONVOLUTION_INPUT_GRAD, args->x_grad, args->weights, args->out_grad);
    c.at.accumulate = args->accumulate;
    run(c);
}

KERNEL(convolve_weight_grad) {
    const call c = call_for(on, args->of, CONVOLUTION_WEIGHT_GRAD, args->x, nullptr, args->out_grad);
    const dtype type = run(c) ? on->activation_type : DTYPE_F32;
    filters_add_gradient(on, args->of.shape, c.at.filters, type, args->factor, args->weight_grad);
}

} // namespace cuda_plugin
