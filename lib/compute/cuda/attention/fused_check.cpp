/* Runs a call of attention both ways, and compares. */
#include <cmath>
#include <cstdio>

#include "compute/cuda/attention/fused_call.h"

namespace cuda_plugin {

namespace {

struct results {
    std::vector<char> rows, log_sum;
};

/* Leaves them spoilt, if asked to. */
results take_results(const fused_call &call, bool spoil) {
    const attention_shape &shape = call.a.shape;
    const int64_t width = call.g ? attention_qkv_width(&shape.layout) : shape.layout.heads * shape.layout.head_width;
    auto take = [&](void *array, int64_t bytes) {
        std::vector<char> copy = fetch_bytes(call.on, array, bytes);
        if (spoil)
            spoil_bytes(call.on, array, bytes);
        return copy;
    };
    results taken = {take(call.g ? call.g->qkv_grad : call.a.out, activation_bytes(call.on, shape.tokens * width)), {}};
    if (!call.g)
        taken.log_sum = take(call.a.log_sum, shape.tokens * shape.layout.heads * static_cast<int64_t>(sizeof(float)));
    return taken;
}

bool log_sums_agree(const results &ours, const results &theirs) {
    const auto *want = reinterpret_cast<const float *>(ours.log_sum.data());
    const auto *have = reinterpret_cast<const float *>(theirs.log_sum.data());
    for (size_t i = 0; i < ours.log_sum.size() / sizeof(float); i++)
        if (std::isfinite(want[i]) && !(fabsf(have[i] - want[i]) <= 1e-2F * (1 + fabsf(want[i]))))
            return false;
    return true;
}

/* By heads, which shows a small but wrong gradient of the keys; and by bands of tokens, which shows one wrong record.
 */
finding compare(const fused_call &call, const results &ours, const results &theirs) {
    constexpr size_t BAND = 64;
    const dtype type = call.on->activation_type;
    const int64_t width = call.request.head_width;
    const auto tokens = static_cast<size_t>(call.a.shape.tokens),
               run_bytes = static_cast<size_t>(activation_bytes(call.on, width));
    std::vector<discrepancy> heads(ours.rows.size() / tokens / run_bytes), bands(tokens / BAND + 1);
    for (size_t run = 0; run < tokens * heads.size(); run++) {
        const discrepancy found =
            measure_discrepancy(type, &ours.rows[run * run_bytes], type, &theirs.rows[run * run_bytes], width);
        heads[run % heads.size()] += found;
        bands[run / heads.size() / BAND] += found;
    }
    const finding found = std::max(judge_parts(type, heads), judge_parts(type, bands));
    return found == finding::SAME && !log_sums_agree(ours, theirs) ? finding::DIFFERENT : found;
}

} // namespace

finding fused_check(const fused_call &call, const fused_library &library, fused_handle *handle, fused_plan *plan,
                    fused_cause &why) {
    fused_run_ours(call);
    const results ours = take_results(call, true);
    if (!fused_run(call, library, handle, plan, why))
        return finding::DIFFERENT;
    const results theirs = take_results(call, call.request.deterministic != 0);
    const finding found = compare(call, ours, theirs);
    snprintf(why, sizeof why, "its result differs from that of our own kernel");
    if (found == finding::DIFFERENT || !call.request.deterministic)
        return found;
    snprintf(why, sizeof why, "it was asked for a fixed order, and gave other bits the second time");
    const bool repeats = fused_run(call, library, handle, plan, why) && take_results(call, false).rows == theirs.rows;
    return repeats ? found : finding::DIFFERENT;
}

} // namespace cuda_plugin
