/* Chooses between cuDNN's attention and our own. The choice follows from the shape alone, so a resumed run repeats it.
 * A plan's first result is compared with our kernel's, and a plan that differs is never used again. */
#include <array>
#include <cmath>
#include <cstring>
#include <map>

#include "compute/cuda/fused_call.h"
#include "compute/cuda/state.h"

namespace cuda_plugin {

struct known_plan {
    fused_plan *plan; /* NULL if declined or wrong */
    int64_t workspace_bytes;
    bool trusted;
};

/* A plan that is run on several groups of records earns its trust apart. */
using plan_key = std::array<int64_t, sizeof(fused_request) / sizeof(int64_t) + 1>;

static plan_key key_of(const fused_call &call) {
    plan_key key = {call.groups > 1};
    memcpy(&key[1], &call.request, sizeof call.request);
    return key;
}

struct fused_plans {
    const fused_library *library;
    fused_handle *handle; /* NULL without cuDNN */
    std::string absence;
    std::map<plan_key, known_plan> known;
    int trusted, declined, wrong;
};

const fused_library *cudnn_plug_in(std::string *absence) {
    error err;
    const void *table = nullptr;
    if (plugin_feature_is_off("cudnn"))
        *absence = "GRADPIPE_CUDA_OFF names it";
    else if (!plugin_load("cudnn", &table, &err))
        *absence = err.text;
    return static_cast<const fused_library *>(table);
}

static fused_plans &plans_of(device *on) {
    fused_plans *&self = state_of(on).fused;
    if (self)
        return *self;
    self = new fused_plans();
    self->library = cudnn_plug_in(&self->absence);
    if (self->library) {
        fused_cause why;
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
    const finding found = fused_run(call, *self.library, self.handle, entry.plan, why)
                              ? compare(call, ours, take_results(call, false))
                              : finding::DIFFERENT;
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
    auto [place, is_new] = self.known.try_emplace(key_of(call));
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

/* On the others cuDNN has no fixed order, and misreads the packed log_sum without saying so. */
static bool has_ragged_backward(const device *on) {
    const int major = state_of(on).properties.major;
    return major != 8 && major != 12;
}

static void attend(device *on, const attention_args &a, const attention_grad_args *g) {
    const attention_layout &layout = a.shape.layout;
    const fused_call call = fused_call_for(on, a, g);
    /* cuDNN draws dropout from a generator of its own, which would differ with the layout. */
    const bool suits = on->activation_type != DTYPE_F32 && layout.head_width % 8 == 0 && !layout.alibi &&
                       !layout.interleaved && a.mask.rate == 0 && a.shape.past == 0 && a.shape.longest_record > 1 &&
                       call.groups <= MOST_GROUPS && !(g && call.request.ragged && !has_ragged_backward(on));
    known_plan *entry = suits ? &plan_for(call) : nullptr;
    fused_cause why;
    if (!entry || !entry->plan || entry->workspace_bytes > call.room_bytes)
        run_ours(call);
    else if (!entry->trusted)
        run_on_trial(call, *entry);
    else if (!fused_run(call, *plans_of(on).library, plans_of(on).handle, entry->plan, why))
        die("cuDNN: %s", why);
}

KERNEL(attention) {
    attend(on, *args, nullptr);
}

KERNEL(attention_grad) {
    attend(on, args->forward, args);
}

} // namespace cuda_plugin
