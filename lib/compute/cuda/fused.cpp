/* Chooses between cuDNN's attention and our own. The choice follows from the shape alone, so a resumed run repeats it.
 * A plan's first result is compared with our kernel's, and a plan that differs is never used. A plan for ragged records
 * is compared again now and then, since each batch brings other lengths. */
#include <unistd.h>

#include <array>
#include <cstring>
#include <map>

#include "compute/cuda/fused_call.h"
#include "compute/cuda/state.h"

namespace cuda_plugin {

/* From this version on, a ragged call may be padded with empty records, and Hopper can add in a fixed order without
 * keeping every score. */
constexpr size_t CUDNN_9_25 = 92500;

struct known_plan {
    fused_plan *plan;
    obstacle why_not; /* if it has a cure, the plan is not used */
    int64_t workspace_bytes;
    plan_trust trust;
    int64_t checked_round;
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

obstacle cudnn_is_missing(const char *cause) {
    return {SLOW_DECLINED, std::string("cuDNN cannot be used: ") + cause,
            "install cuDNN 9.18.1 or later, by pip or conda; `gradpipe doctor` shows which libraries are found"};
}

obstacle cudnn_plan_failed(slow_kind kind, const std::string &name, const char *cause) {
    return {kind,
            (kind == SLOW_WRONG ? "cuDNN's plan for " + name + " is wrong: " : "cuDNN declines " + name + ": ") + cause,
            "try a newer cuDNN, and report it with the file that gpu-check writes"};
}

const fused_library *cudnn_plug_in(obstacle *absence) {
    error err;
    const void *table = nullptr;
    if (plugin_feature_is_off("cudnn"))
        *absence = {SLOW_BY_SETTING, "GRADPIPE_CUDA_OFF names cudnn", "unset GRADPIPE_CUDA_OFF"};
    else if (!plugin_load("cudnn", &table, &err))
        *absence = cudnn_is_missing(err.text);
    return static_cast<const fused_library *>(table);
}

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
    if (call.on->activation_type == DTYPE_F32 || shape.layout.alibi || shape.layout.interleaved || shape.past > 0 ||
        shape.longest_record == 1 || shape.layout.head_width % 8 || shape.layout.head_width > (major == 9 ? 256 : 128))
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
                "to train without it, set attention_dropout (attn_pdrop for GPT-2) to 0 in the model's config.json"};
    if (r.deterministic && !gpu_has_hopper_backward(capability))
        return {SLOW_BY_SETTING, "on sm_" + std::to_string(capability) + " cuDNN cannot add in a fixed order",
                "trainer.deterministic = false allows it, but a run then no longer repeats bit for bit"};
    const fused_plans &self = plans_of(call.on);
    if (!self.handle)
        return self.absence;
    const bool is_recent = self.library->version() >= CUDNN_9_25;
    if (r.records > call.a.shape.records && !is_recent)
        return {SLOW_BY_SETTING, "the call would be padded with empty records, which this cuDNN is not known to take",
                "install cuDNN 9.25 or later"};
    if (r.deterministic && fused_score_bytes(r) > r.score_room_bytes && !(is_recent && capability / 10 == 9))
        return {SLOW_BY_SETTING,
                "to add in a fixed order, cuDNN would keep " +
                    std::to_string(divide_up(fused_score_bytes(r), 1 << 20)) + " MiB of scores for " + name_of(r),
                capability / 10 == 9
                    ? "install cuDNN 9.25 or later, which needs none"
                    : "trainer.deterministic = false needs none, but a run then no longer repeats bit for bit"};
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

static obstacle lack_of_room(const fused_call &call, const known_plan &entry) {
    const std::string cause = "it wants a workspace of " + std::to_string(entry.workspace_bytes >> 20) +
                              " MiB, and has " + std::to_string(call.room_bytes >> 20);
    return cudnn_plan_failed(SLOW_DECLINED, name_of(call.request), cause.c_str());
}

/* Steps that used the plan unchecked may be wrong. The exit code is one that the supervisor does not restart on. */
[[noreturn]] static void stop_for_late_fault(const obstacle &found) {
    error err;
    error_set(&err, ERR_INPUT,
              "%s. It was right at first, so earlier steps may be wrong too: train afresh with "
              "GRADPIPE_CUDA_OFF=cudnn, or %s",
              found.cause.c_str(), found.cure);
    _exit(error_print("attention", &err));
}

/* Returns whether cuDNN's result stands. */
static bool run_checked(const fused_call &call, known_plan &entry) {
    const fused_plans &self = plans_of(call.on);
    fused_cause why;
    call.on->paths.last_prepared = true;
    entry.checked_round = state_of(call.on).check_round;
    const finding found = fused_check(call, *self.library, self.handle, entry.plan, why);
    if (found != finding::DIFFERENT) {
        entry.trust.note(call.on, found);
        return true;
    }
    entry.why_not = cudnn_plan_failed(SLOW_WRONG, name_of(call.request), why);
    if (entry.trust.trusted)
        stop_for_late_fault(entry.why_not);
    return false;
}

/* Returns why it did not run; or one without a cure. */
static obstacle try_cudnn(const fused_call &call) {
    obstacle found = find_obstacle(call);
    if (found.cure)
        return found;
    known_plan &entry = plan_for(call);
    if (entry.why_not.cure)
        return entry.why_not;
    if (entry.workspace_bytes > call.room_bytes)
        return lack_of_room(call, entry);
    const state &gpu = state_of(call.on);
    if (!entry.trust.trusted || (call.request.ragged && entry.checked_round < gpu.check_round && !gpu.recording))
        return run_checked(call, entry) ? obstacle() : entry.why_not;
    fused_cause why;
    if (!fused_run(call, *plans_of(call.on).library, plans_of(call.on).handle, entry.plan, why))
        die("cuDNN: %s", why);
    return {};
}

static void attend(device *on, const attention_args &a, const attention_grad_args *g) {
    const fused_call call = fused_call_for(on, a, g);
    const bool has_kernel = cudnn_has_kernel(call);
    const obstacle found = has_kernel ? try_cudnn(call) : obstacle();
    if (has_kernel && !found.cure) {
        note_path(on, g ? PATH_ATTENTION_GRAD_CUDNN : PATH_ATTENTION_CUDNN);
        return;
    }
    fused_run_ours(call);
    note_path(on, g ? PATH_ATTENTION_GRAD_OWN : PATH_ATTENTION_OWN, found);
}

KERNEL(attention) {
    attend(on, *args, nullptr);
}

KERNEL(attention_grad) {
    attend(on, args->forward, args);
}

} // namespace cuda_plugin
