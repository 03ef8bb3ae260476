/* Chooses between cuDNN's attention and our own. The choice follows from the shape alone, so a resumed run repeats it.
 * A plan's first result is compared with our kernel's, and a plan that differs is never used. A plan for ragged records
 * is compared again now and then, since each batch brings other lengths. */
#include <array>
#include <cstring>
#include <map>

#include "compute/cuda/attention/fused_call.h"
#include "compute/cuda/cudnn_use.h"

namespace cuda_plugin {

/* From this version on, a ragged call may be padded with empty records, and Hopper can add in a fixed order without
 * keeping every score. */
constexpr size_t CUDNN_9_25 = 92500;

struct known_plan {
    fused_plan *plan;
    obstacle why_not; /* if it has a cure, the plan is not used */
    int64_t workspace_bytes;
    plan_trust trust;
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
    obstacle absence;
    std::map<plan_key, known_plan> known;
};

static fused_plans &plans_of(device *on) {
    fused_plans *&self = state_of(on).fused;
    if (self)
        return *self;
    self = new fused_plans();
    self->library = cudnn_plug_in(&self->absence);
    fused_cause why;
    self->handle = self->library ? self->library->open(main_stream(on), why) : nullptr;
    if (self->library && !self->handle)
        self->absence = cudnn_is_missing(why);
    return *self;
}

void fused_plans_free(fused_plans *plans) {
    if (plans && plans->handle)
        plans->library->close(plans->handle);
    delete plans;
}

std::string fused_describe(device *on) {
    const fused_plans &self = plans_of(on);
    return self.handle ? "cuDNN " + library_version(self.library->version()) : self.absence.cause;
}

static std::string name_of(const fused_request &r) {
    return std::string(r.gradient ? "backward" : "forward") + " attention over " + std::to_string(r.records) +
           (r.ragged ? " ragged" : " equal") + " records of " + std::to_string(r.length) + " tokens";
}

/* Where it has none, ours is the usual path, and no setting brings a faster one. */
static bool cudnn_has_kernel(const fused_call &call) {
    const attention_shape &shape = call.a.shape;
    const int major = call.on->settings.capability / 10;
    if (!gpu_cudnn_takes_heads(call.on, &shape.layout) || shape.longest_record == 1)
        return false;
    /* sm_120 takes no ragged rows of packed queries, keys and values. The older kernels misread a ragged log_sum. */
    return !call.request.ragged || (major != 12 && (!call.g || gpu_has_hopper_backward(call.on->settings.capability)));
}

/* What is known without building a plan, which takes seconds. */
static obstacle find_obstacle(const fused_call &call) {
    const fused_request &r = call.request;
    const int capability = call.on->settings.capability;
    if (call.a.mask.rate > 0)
        return {SLOW_BY_SETTING, "the model has attention dropout, and cuDNN's masks would differ with the layout",
                "to train without it, set attention_dropout (attn_pdrop for GPT-2, attention_probs_dropout_prob for "
                "BERT) to 0 in the model's config.json"};
    if (r.deterministic && !gpu_has_hopper_backward(capability))
        return {SLOW_BY_SETTING, "on sm_" + std::to_string(capability) + " cuDNN cannot add in a fixed order",
                "trainer.deterministic = false allows it, but a run then no longer repeats bit for bit"};
    const fused_plans &self = plans_of(call.on);
    if (!self.handle)
        return self.absence;
    if (r.records > call.a.shape.records && self.library->version() < CUDNN_9_25)
        return {SLOW_BY_SETTING, "the call would be padded with empty records, which this cuDNN is not known to take",
                "install cuDNN 9.25 or later"};
    return {};
}

static known_plan &plan_for(const fused_call &call) {
    fused_plans &self = plans_of(call.on);
    auto [place, is_new] = self.known.try_emplace(key_of(call));
    known_plan &entry = place->second;
    if (!is_new)
        return entry;
    call.on->paths.last_prepared = true;
    fused_cause why;
    entry.plan = self.library->plan(self.handle, call.request, entry.workspace_bytes, why);
    if (!entry.plan)
        entry.why_not = cudnn_plan_failed(SLOW_DECLINED, name_of(call.request), why);
    return entry;
}

static std::string mebibytes(int64_t bytes) {
    return std::to_string(divide_up(bytes, 1 << 20)) + " MiB";
}

/* Returns why it did not run; or one without a cure. */
static obstacle run_plan(const fused_call &call, known_plan &entry) {
    const fused_plans &self = plans_of(call.on);
    fused_cause why;
    if (entry.why_not.cure)
        return entry.why_not;
    if (entry.workspace_bytes > call.room_bytes) {
        const std::string cause =
            "it wants a workspace of " + mebibytes(entry.workspace_bytes) + ", and has " + mebibytes(call.room_bytes);
        return cudnn_plan_failed(SLOW_DECLINED, name_of(call.request), cause.c_str());
    }
    if (!entry.trust.needs_check(call.on, call.request.ragged)) {
        if (!fused_run(call, *self.library, self.handle, entry.plan, why))
            die("cuDNN: %s", why);
        return {};
    }
    call.on->paths.last_prepared = true;
    const finding found = fused_check(call, *self.library, self.handle, entry.plan, why);
    if (found == finding::DIFFERENT)
        entry.why_not = entry.trust.note_difference(name_of(call.request), why);
    else
        entry.trust.note_agreement(call.on, found);
    return entry.why_not;
}

/* cuDNN's faster way to a fixed order keeps every score. For ragged records it may want more room than their number. */
static obstacle run_in_fixed_order(const fused_call &call) {
    int64_t wanted = fused_score_bytes(call.request);
    if (wanted <= call.score_room_bytes) {
        known_plan &entry = plan_for(call);
        if (!entry.plan || entry.workspace_bytes <= call.room_bytes)
            return run_plan(call, entry);
        wanted = entry.workspace_bytes;
    }
    const bool is_hopper = call.on->settings.capability / 10 == 9,
               is_recent = plans_of(call.on).library->version() >= CUDNN_9_25;
    if (is_hopper && is_recent) {
        fused_call scoreless = call;
        scoreless.request.keeps_no_scores = true;
        if (known_plan &entry = plan_for(scoreless); entry.plan)
            return run_plan(scoreless, entry);
    }
    return {SLOW_BY_SETTING,
            "to add in a fixed order, cuDNN would keep " + mebibytes(wanted) + " of scores for " +
                name_of(call.request),
            is_hopper && !is_recent
                ? "install cuDNN 9.25 or later, which needs none"
                : "trainer.deterministic = false needs none, but a run then no longer repeats bit for bit"};
}

static obstacle try_cudnn(const fused_call &call) {
    obstacle found = find_obstacle(call);
    return found.cure ? found : call.request.deterministic ? run_in_fixed_order(call) : run_plan(call, plan_for(call));
}

static void attend(device *on, const attention_args &a, const attention_grad_args *g) {
    const fused_call call = fused_call_for(on, a, g);
    const bool has_kernel = cudnn_has_kernel(call);
    const obstacle found = has_kernel ? try_cudnn(call) : obstacle();
    if (has_kernel && !found.cure) {
        device_note_call(on, g ? PATH_ATTENTION_GRAD_CUDNN : PATH_ATTENTION_CUDNN);
        return;
    }
    fused_run_ours(call);
    note_own_call(on, g ? PATH_ATTENTION_GRAD_OWN : PATH_ATTENTION_OWN,
                  g ? PATH_ATTENTION_GRAD_FALLBACK : PATH_ATTENTION_FALLBACK, found);
}

KERNEL(attention) {
    attend(on, *args, nullptr);
    if (args->sinks)
        add_sinks(on, args);
}

KERNEL(attention_grad) {
    attend(on, args->forward, args);
    if (args->sinks_grad)
        add_sinks_grad(on, args);
}

} // namespace cuda_plugin
