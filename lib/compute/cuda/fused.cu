/* Chooses between cuDNN's attention and our own. The choice follows from the shape alone, so a resumed run repeats it.
 * A plan's first result is compared with our kernel's, and a plan that differs is never used again. */
#include <cmath>
#include <cstring>
#include <map>

#include "compute/cuda/launch.h"
#include "compute/cuda/state.h"
#include "compute/cudnn/fused_library.h"

namespace cuda_plugin {

struct known_plan {
    fused_plan *plan; /* NULL if declined or wrong */
    int64_t workspace_bytes;
    bool trusted;
};

struct request_order {
    bool operator()(const fused_request &a, const fused_request &b) const { return memcmp(&a, &b, sizeof a) < 0; }
};

struct fused_plans {
    const fused_library *library;
    fused_handle *handle; /* NULL without cuDNN */
    std::string absence;
    std::map<fused_request, known_plan, request_order> known;
    int trusted, declined, wrong;
};

static fused_plans &plans_of(device *on) {
    fused_plans *&self = state_of(on).fused;
    if (self)
        return *self;
    self = new fused_plans();
    error err;
    fused_cause why;
    const void *table;
    if (plugin_feature_is_off("cudnn")) {
        self->absence = "GRADPIPE_CUDA_OFF names it";
    } else if (!plugin_load("cudnn", &table, &err)) {
        self->absence = err.text;
    } else {
        self->library = static_cast<const fused_library *>(table);
        self->handle = self->library->open(main_stream(on), why);
        self->absence = self->handle ? "" : why;
    }
    return *self;
}

void fused_plans_free(fused_plans *plans) {
    if (plans && plans->handle)
        plans->library->close(plans->handle);
    delete plans;
}

void fused_describe(device *on, gpu_facts *facts, std::string *library) {
    const fused_plans &self = plans_of(on);
    const size_t version = self.handle ? self.library->version() : 0;
    *library = !self.handle ? "no cuDNN (" + self.absence + ")"
                            : "cuDNN " + std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) +
                                  "." + std::to_string(version % 100);
    facts->fused_trusted = self.trusted;
    facts->fused_declined = self.declined;
    facts->fused_wrong = self.wrong;
}

static int64_t power_of_two_from(int64_t least, int64_t size) {
    while (least < size)
        least *= 2;
    return least;
}

static fused_request request_for(const device *on, const attention_shape &shape, bool gradient) {
    const attention_layout &layout = shape.layout;
    /* A lone record may have any length, and each dense length costs a plan. */
    const bool dense =
        shape.tokens == shape.records * shape.longest_record && (shape.records > 1 || shape.tokens % 128 == 0);
    fused_request request = {gradient,
                             gradient && !on->settings.may_vary,
                             on->activation_type == DTYPE_BF16,
                             !dense,
                             shape.records,
                             shape.longest_record,
                             shape.tokens,
                             layout.heads,
                             layout.kv_heads,
                             layout.head_width,
                             layout.window < shape.longest_record ? layout.window : 0,
                             layout.scale};
    if (!dense) {
        request.records = power_of_two_from(1, shape.records);
        request.length = power_of_two_from(128, shape.longest_record);
        request.tokens = gpu_size_bucket(shape.tokens);
    }
    return request;
}

/* One call, in either direction. */
struct fused_call {
    device *on;
    const attention_args &a;
    const attention_grad_args *g; /* NULL forward */
    fused_request request;
    fused_buffers buffers;
    int64_t room_bytes; /* left for the library */
};

static void carve_workspace(fused_call &call) {
    const attention_args &a = call.a;
    char *next = reinterpret_cast<char *>(a.workspace);
    auto take = [&](auto *&pointer, int64_t count) {
        pointer = reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(next);
        next += round_up(count * static_cast<int64_t>(sizeof *pointer), 256);
    };
    fused_buffers &b = call.buffers;
    b.qkv = const_cast<activation *>(a.qkv);
    b.out = a.out;
    b.out_grad = call.g ? const_cast<activation *>(call.g->out_grad) : nullptr;
    b.qkv_grad = call.g ? call.g->qkv_grad : nullptr;
    take(b.log_sum, call.request.tokens * call.request.heads);
    take(b.lengths, call.request.records);
    for (int64_t **starts : {&b.qkv_starts, &b.out_starts, &b.log_sum_starts})
        take(*starts, call.request.records + 1);
    b.workspace = next;
    call.room_bytes = reinterpret_cast<char *>(a.workspace + a.workspace_floats) - next;
}

static __global__ void ragged_tables_kernel(const attention_args a, int64_t padded_records, const fused_buffers b) {
    const attention_layout &layout = a.shape.layout;
    const int64_t record = thread_in_grid();
    if (record > padded_records)
        return;
    const int64_t start = record < a.shape.records ? a.offsets[record] : a.shape.tokens;
    b.qkv_starts[record] = start * attention_qkv_width(&layout);
    b.out_starts[record] = start * layout.heads * layout.head_width;
    b.log_sum_starts[record] = start * layout.heads;
    if (record < padded_records)
        b.lengths[record] = record < a.shape.records ? a.offsets[record + 1] - a.offsets[record] : 0;
}

/* log_sum keeps our layout, so that either side can take either direction. */
static __global__ void move_log_sums_kernel(const attention_args a, const fused_request r, float *theirs) {
    const int64_t token = thread_in_grid(), head = blockIdx.y;
    if (token >= a.shape.tokens)
        return;
    float &ours = a.log_sum[head * a.shape.tokens + token];
    float &other =
        theirs[r.ragged ? token * r.heads + head : (token / r.length * r.heads + head) * r.length + token % r.length];
    if (r.gradient)
        other = ours;
    else
        ours = other;
}

static bool run_library(const fused_call &call, fused_plan *plan, fused_cause &why) {
    const fused_plans &self = plans_of(call.on);
    const fused_request &r = call.request;
    const extents each_log_sum = {dim3(blocks_for(call.a.shape.tokens, 256), blocks_for(r.heads, 1)), 256};
    if (r.ragged)
        launch(call.on, ragged_tables_kernel, {blocks_for(r.records + 1, 256), 256}, call.a, r.records, call.buffers);
    if (r.gradient)
        launch(call.on, move_log_sums_kernel, each_log_sum, call.a, r, call.buffers.log_sum);
    if (!self.library->run(self.handle, plan, call.buffers, why))
        return false;
    if (!r.gradient)
        launch(call.on, move_log_sums_kernel, each_log_sum, call.a, r, call.buffers.log_sum);
    return true;
}

static void run_ours(const fused_call &call) {
    if (call.g)
        tiled_attention_grad(call.on, call.g);
    else
        tiled_attention(call.on, &call.a);
}

/* What a call writes, on the host. */
struct results {
    std::vector<uint16_t> rows;
    std::vector<float> log_sum;
};

template <class T> static std::vector<T> take_array(const device *on, void *array, int64_t count, bool spoil) {
    std::vector<T> copy(static_cast<size_t>(count));
    CUDA(cudaMemcpyAsync(copy.data(), array, copy.size() * sizeof(T), cudaMemcpyDeviceToHost, main_stream(on)));
    if (spoil) /* with NaN, so that what the library leaves unwritten does not pass for right */
        CUDA(cudaMemsetAsync(array, 0xff, copy.size() * sizeof(T), main_stream(on)));
    CUDA(cudaStreamSynchronize(main_stream(on)));
    return copy;
}

static results take_results(const fused_call &call, bool spoil) {
    const attention_shape &shape = call.a.shape;
    if (call.g)
        return {
            take_array<uint16_t>(call.on, call.g->qkv_grad, shape.tokens * attention_qkv_width(&shape.layout), spoil),
            {}};
    return {
        take_array<uint16_t>(call.on, call.a.out, shape.tokens * shape.layout.heads * shape.layout.head_width, spoil),
        take_array<float>(call.on, call.a.log_sum, shape.tokens * shape.layout.heads, spoil)};
}

enum class finding { SAME, DIFFERENT, NO_EVIDENCE };

/* Head by head, so that one wrong head, or a small but wrong gradient of the keys, is not lost in the rest. */
static finding compare(const fused_call &call, const results &ours, const results &theirs) {
    const double tolerance = 0.1, noise_share = 0.05; /* rounding gives about 0.01, a wrong layout about 1 */
    const size_t width = static_cast<size_t>(call.request.head_width);
    const size_t heads = ours.rows.size() / static_cast<size_t>(call.a.shape.tokens) / width;
    std::vector<double> sizes(heads), errors(heads);
    std::vector<float> want(width), have(width);
    double total = 0;
    for (size_t run = 0; run < ours.rows.size() / width; run++) {
        dtype_widen(call.on->activation_type, &ours.rows[run * width], want.data(), call.request.head_width);
        dtype_widen(call.on->activation_type, &theirs.rows[run * width], have.data(), call.request.head_width);
        for (size_t i = 0; i < width; i++) {
            const double value = want[i], difference = have[i] - value;
            sizes[run % heads] += value * value;
            errors[run % heads] += difference * difference;
            total += value * value;
        }
    }
    /* fp16 keeps too few bits of a tiny gradient to compare. */
    const double least = call.request.is_bf16 ? 0 : 1e-12 * static_cast<double>(ours.rows.size());
    if (!(total > least && std::isfinite(total)))
        return finding::NO_EVIDENCE;
    for (size_t head = 0; head < heads; head++)
        if (!(sqrt(errors[head]) <= tolerance * sqrt(sizes[head] + noise_share * total / static_cast<double>(heads))))
            return finding::DIFFERENT;
    for (size_t i = 0; i < ours.log_sum.size(); i++)
        if (!(fabsf(theirs.log_sum[i] - ours.log_sum[i]) <= 1e-2F * (1 + fabsf(ours.log_sum[i]))))
            return finding::DIFFERENT;
    return finding::SAME;
}

static std::string name_of(const fused_request &r) {
    return std::string(r.gradient ? "backward" : "forward") + " attention over " + std::to_string(r.records) +
           (r.ragged ? " ragged" : " equal") + " records of " + std::to_string(r.length) + " tokens";
}

/* Leaves a right result whatever it finds. */
static void run_on_trial(const fused_call &call, known_plan &entry) {
    fused_plans &self = plans_of(call.on);
    fused_cause why = "its result differs from ours";
    run_ours(call);
    const results ours = take_results(call, true);
    const finding found =
        run_library(call, entry.plan, why) ? compare(call, ours, take_results(call, false)) : finding::DIFFERENT;
    entry.trusted = found == finding::SAME;
    self.trusted += entry.trusted;
    state_of(call.on).unsettled |= found == finding::NO_EVIDENCE;
    if (!entry.trusted)
        run_ours(call);
    if (found != finding::DIFFERENT)
        return;
    entry.plan = nullptr;
    self.wrong++;
    add_notice(call.on, "cuDNN's plan for " + name_of(call.request) + " is not used: " + why);
}

static known_plan &plan_for(const fused_call &call) {
    fused_plans &self = plans_of(call.on);
    auto [place, is_new] = self.known.try_emplace(call.request);
    known_plan &entry = place->second;
    if (!is_new)
        return entry;
    fused_cause why;
    if (self.handle)
        entry.plan = self.library->plan(self.handle, call.request, entry.workspace_bytes, why);
    else
        snprintf(why, sizeof why, "%s", self.absence.c_str());
    if (entry.plan && entry.workspace_bytes > call.room_bytes)
        snprintf(why, sizeof why, "it needs a workspace of %" PRId64 " MiB", entry.workspace_bytes >> 20);
    else if (entry.plan)
        return entry;
    if (self.declined++ == 0)
        add_notice(
            call.on,
            name_of(call.request) + " runs on our own kernel, not cuDNN's: " + why +
                (self.handle && call.request.deterministic ? "; trainer.deterministic = false may allow it" : ""));
    return entry;
}

static void attend(device *on, const attention_args &a, const attention_grad_args *g) {
    const attention_layout &layout = a.shape.layout;
    fused_call call = {on, a, g, request_for(on, a.shape, g != nullptr), {}, 0};
    /* cuDNN draws dropout from a generator of its own, which would differ with the layout. */
    const bool suits = on->activation_type != DTYPE_F32 && layout.head_width % 8 == 0 && !layout.alibi &&
                       !layout.interleaved && a.mask.rate == 0 && a.shape.past == 0 && a.shape.longest_record > 1;
    if (suits)
        carve_workspace(call);
    known_plan *entry = suits ? &plan_for(call) : nullptr;
    fused_cause why;
    if (!entry || !entry->plan || entry->workspace_bytes > call.room_bytes)
        run_ours(call);
    else if (!entry->trusted)
        run_on_trial(call, *entry);
    else if (!run_library(call, entry->plan, why))
        die("cuDNN: %s", why);
}

KERNEL(attention) {
    attend(on, *args, nullptr);
}

KERNEL(attention_grad) {
    attend(on, args->forward, args);
}

} // namespace cuda_plugin
