#include "compute/cuda/comparison.h"

#include <cmath>

namespace cuda_plugin {

void discrepancy::operator+=(const discrepancy &more) {
    size += more.size;
    error += more.error;
    count += more.count;
    ours_overflowed |= more.ours_overflowed;
    theirs_overflowed |= more.theirs_overflowed;
    unwritten |= more.unwritten;
}

static void add_element(discrepancy &sum, dtype type, double ours, double theirs) {
    const bool ours_fits = fabs(ours) < (type == DTYPE_F16 ? 6e4 : 3e38), theirs_fits = std::isfinite(theirs);
    sum.ours_overflowed |= !ours_fits;
    sum.theirs_overflowed |= !theirs_fits;
    sum.unwritten |= ours_fits && std::isnan(theirs) && std::signbit(theirs);
    if (!ours_fits || !theirs_fits)
        return;
    sum.size += ours * ours;
    sum.error += (theirs - ours) * (theirs - ours);
    sum.count++;
}

discrepancy measure_discrepancy(dtype our_type, const void *ours, dtype type, const void *theirs, int64_t count) {
    constexpr int64_t PIECE = 256;
    discrepancy sum;
    for (int64_t first = 0; first < count; first += PIECE) {
        float want[PIECE], have[PIECE];
        const int64_t live = std::min(PIECE, count - first);
        dtype_widen(our_type, dtype_at(our_type, ours, first), want, live);
        dtype_widen(type, dtype_at(type, theirs, first), have, live);
        for (int64_t i = 0; i < live; i++)
            add_element(sum, type, want[i], have[i]);
    }
    return sum;
}

finding judge_parts(dtype type, const std::vector<discrepancy> &parts) {
    const double tolerance = 0.1, noise_share = 0.05;   /* rounding gives about 0.01, a wrong layout about 1 */
    const double floor = type == DTYPE_F16 ? 4e-10 : 0; /* the square below which fp16 keeps too few bits to compare */
    discrepancy all;
    for (const discrepancy &part : parts)
        all += part;
    const double mean = all.size / static_cast<double>(std::max<int64_t>(all.count, 1));
    for (const discrepancy &part : parts)
        if (part.error >
            tolerance * tolerance * (part.size + (noise_share * mean + floor) * static_cast<double>(part.count)))
            return finding::DIFFERENT;
    /* In fp16 one side alone may overflow on the way. That is safe, since the step is then skipped. */
    if (type != DTYPE_F16 && all.ours_overflowed != all.theirs_overflowed)
        return finding::DIFFERENT;
    if (all.unwritten && !all.ours_overflowed)
        return finding::DIFFERENT;
    return mean > floor && !all.ours_overflowed && !all.theirs_overflowed ? finding::SAME : finding::INCONCLUSIVE;
}

std::vector<char> fetch_bytes(const device *on, const void *array, int64_t bytes) {
    std::vector<char> copy(static_cast<size_t>(bytes));
    CUDA(cudaMemcpyAsync(copy.data(), array, copy.size(), cudaMemcpyDeviceToHost, main_stream(on)));
    CUDA(cudaStreamSynchronize(main_stream(on)));
    return copy;
}

void spoil_bytes(const device *on, void *array, int64_t bytes) {
    CUDA(cudaMemsetAsync(array, 0xff, static_cast<size_t>(bytes), main_stream(on)));
}

} // namespace cuda_plugin
