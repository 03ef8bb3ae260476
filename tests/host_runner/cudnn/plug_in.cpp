/* Stands in for the whole cuDNN plug-in, with plain loops. So it tests what is asked of that plug-in and the tables and
 * copies around a call, and nothing of cuDNN or of lib/compute/cudnn. It ends the process on a request that NVIDIA's
 * sources rule out for the GPU or the version.
 *
 * HOST_RUNNER_CUDNN_VERSION sets the version. HOST_RUNNER_CUDNN makes it misbehave: it `declines` all, is `wrong` in
 * the first record or image, is so only `later`, adds in a `varying` order, or is `greedy` for scores. */
#include <cstdio>
#include <cstdlib>
#include <list>
#include <string>
#include <vector>

#include "compute/cudnn/convolution_library.h"
#include "cuda_runtime.h"

extern "C" {
#include "formats/dtype.h"
}

struct fused_plan {
    fused_request request;
    int64_t workspace_bytes, runs;
};

struct fused_handle {
    cudaStream_t stream;
    std::list<fused_plan> plans;
};

struct convolution_plan {
    convolution_request request;
};

struct convolution_handle {
    cudaStream_t stream;
    std::list<convolution_plan> plans;
};

namespace {

using host_runner::misuse;

bool is_told(const char *how) {
    return getenv("HOST_RUNNER_CUDNN") && std::string(getenv("HOST_RUNNER_CUDNN")) == how;
}

bool declines(fused_cause &why) {
    snprintf(why, sizeof why, "the stand-in was told to");
    return is_told("declines");
}

size_t version() {
    return getenv("HOST_RUNNER_CUDNN_VERSION") ? strtoul(getenv("HOST_RUNNER_CUDNN_VERSION"), nullptr, 10) : 91900;
}

/* An array in device memory, read and written as floats. */
struct array {
    dtype type;
    void *start;

    char *checked(int64_t first, int64_t count) const {
        char *at = static_cast<char *>(dtype_at(type, start, first));
        if (!host_runner::is_device_memory(at, static_cast<size_t>(dtype_bytes(type, count))))
            misuse("cuDNN was given what is no device memory");
        return at;
    }

    /* `rows` runs of `width`, end to end. */
    std::vector<float> read(int64_t first, int64_t width, int64_t rows = 1, int64_t stride = 0) const {
        std::vector<float> values(static_cast<size_t>(rows * width));
        for (int64_t row = 0; row < rows; row++)
            dtype_widen(type, checked(first + row * stride, width), values.data() + row * width, width);
        return values;
    }

    void write(const std::vector<float> &values, int64_t first, int64_t width, int64_t stride = 0) const {
        for (int64_t row = 0; row * width < static_cast<int64_t>(values.size()); row++)
            dtype_narrow(type, values.data() + row * width, checked(first + row * stride, width), width);
    }
};

#define UNCHECKED __attribute__((no_sanitize("address", "undefined"), optimize("O3")))

UNCHECKED float dot(const float *a, const float *b, int64_t count) {
    float sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

UNCHECKED void add_scaled(float *sums, const float *line, float factor, int64_t count) {
    for (int64_t i = 0; i < count; i++)
        sums[i] += line[i] * factor;
}

/* ---- Attention ---- */

/* One record, and where it starts in each array, in elements. */
struct record {
    const fused_request &r;
    const fused_buffers &in;
    int64_t length, qkv, out, keys, log_sum;
    float gain; /* of the results; 1 unless they are to be wrong */

    array rows(void *start) const { return {r.is_bf16 ? DTYPE_BF16 : DTYPE_F16, start}; }
    int64_t stride() const { return (r.heads + 2 * r.kv_heads) * r.head_width; }
    int64_t first_key(int64_t query) const { return r.window && query >= r.window ? query - r.window + 1 : 0; }
    int64_t last_key(int64_t query) const {
        return !r.bidirectional ? query : r.window && query + r.window < length ? query + r.window - 1 : length - 1;
    }
    int64_t log_sum_at(int64_t head) const { return log_sum + (r.ragged ? head : head * r.length); }
    int64_t log_sum_stride() const { return r.ragged ? r.heads : 1; }

    /* Heads count through the queries, the keys and the values. */
    std::vector<float> head_of_qkv(int64_t head) const {
        return rows(in.qkv).read(qkv + head * r.head_width, r.head_width, length, stride());
    }

    std::vector<float> head_of(void *outputs, int64_t head) const {
        return rows(outputs).read(out + head * r.head_width, r.head_width, length, r.heads * r.head_width);
    }

    void forward(int64_t head, const std::vector<float> &k, const std::vector<float> &v) const {
        const int64_t w = r.head_width;
        const std::vector<float> q = head_of_qkv(head);
        std::vector<float> mixed(q.size()), log_sums(static_cast<size_t>(length)), scores(log_sums);
        for (int64_t i = 0; i < length; i++) {
            float highest = -INFINITY, sum = 0;
            for (int64_t j = first_key(i); j <= last_key(i); j++)
                highest = fmaxf(highest, scores[j] = dot(&q[i * w], &k[j * w], w) * static_cast<float>(r.scale));
            for (int64_t j = first_key(i); j <= last_key(i); j++)
                sum += expf(scores[j] - highest);
            log_sums[i] = highest + logf(sum);
            for (int64_t j = first_key(i); j <= last_key(i); j++)
                add_scaled(&mixed[i * w], &v[j * w], gain * expf(scores[j] - log_sums[i]), w);
        }
        rows(in.out).write(mixed, out + head * w, w, r.heads * w);
        array{DTYPE_F32, in.log_sum}.write(log_sums, log_sum_at(head), 1, log_sum_stride());
    }

    void backward(int64_t head, const std::vector<float> &k, const std::vector<float> &v, std::vector<float> &k_grad,
                  std::vector<float> &v_grad) const {
        const int64_t w = r.head_width;
        const std::vector<float> q = head_of_qkv(head), mixed = head_of(in.out, head),
                                 grad = head_of(in.out_grad, head);
        const std::vector<float> log_sums =
            array{DTYPE_F32, in.log_sum}.read(log_sum_at(head), 1, length, log_sum_stride());
        const auto scale = static_cast<float>(r.scale);
        std::vector<float> q_grad(q.size());
        for (int64_t i = 0; i < length; i++) {
            const float expected = dot(&mixed[i * w], &grad[i * w], w);
            for (int64_t j = first_key(i); j <= last_key(i); j++) {
                const float weight = gain * expf(dot(&q[i * w], &k[j * w], w) * scale - log_sums[i]);
                const float score_grad = weight * (dot(&grad[i * w], &v[j * w], w) - expected) * scale;
                add_scaled(&q_grad[i * w], &k[j * w], score_grad, w);
                add_scaled(&k_grad[j * w], &q[i * w], score_grad, w);
                add_scaled(&v_grad[j * w], &grad[i * w], weight, w);
            }
        }
        rows(in.qkv_grad).write(q_grad, qkv + head * w, w, stride());
    }

    void run(int64_t kv_head) const {
        const int64_t w = r.head_width, sharing = r.heads / r.kv_heads, key_head = r.heads + kv_head;
        const std::vector<float> k = head_of_qkv(key_head), v = head_of_qkv(key_head + r.kv_heads);
        std::vector<float> k_grad(k.size()), v_grad(k.size());
        for (int64_t head = kv_head * sharing; head < (kv_head + 1) * sharing; head++)
            r.gradient ? backward(head, k, v, k_grad, v_grad) : forward(head, k, v);
        if (fused_keeps_keys_apart(r)) {
            rows(in.key_grad).write(k_grad, keys + kv_head * w, w, r.kv_heads * w);
            rows(in.value_grad).write(v_grad, keys + kv_head * w, w, r.kv_heads * w);
        } else if (r.gradient) {
            rows(in.qkv_grad).write(k_grad, qkv + key_head * w, w, stride());
            rows(in.qkv_grad).write(v_grad, qkv + (key_head + r.kv_heads) * w, w, stride());
        }
    }
};

record record_at(const fused_request &r, const fused_buffers &in, int64_t i) {
    const int64_t first = i * r.length, width = r.heads * r.head_width;
    if (!r.ragged)
        return {r, in, r.length, first * (width + 2 * r.kv_heads * r.head_width), first * width, 0, first * r.heads, 1};
    if (in.lengths[i] == 0 && version() < 92500)
        misuse("before 9.25, cuDNN is not known to take an empty record");
    if (in.lengths[i] > r.length || in.out_starts[i + 1] - in.out_starts[i] != in.lengths[i] * width ||
        (r.gradient && in.out_starts[i + 1] > r.tokens * width))
        misuse("a ragged record does not fit cuDNN's plan");
    return {r, in, in.lengths[i], in.qkv_starts[i], in.out_starts[i], in.key_starts[i], in.log_sum_starts[i], 1};
}

void attend(fused_plan &plan, const fused_buffers &in) {
    const fused_request &r = plan.request;
    memset(array{DTYPE_F16, in.workspace}.checked(0, plan.workspace_bytes / 2), -1, 256);
    const bool is_wrong = is_told("wrong") || (is_told("later") && plan.runs >= 4);
    const float wobble = is_told("varying") && r.gradient && plan.runs % 2 ? 1.01F : 1;
    plan.runs++;
    for (int64_t i = 0; i < r.records; i++) {
        record each = record_at(r, in, i);
        each.gain = is_wrong && i == 0 ? -1 : wobble;
        for (int64_t kv_head = 0; kv_head < r.kv_heads; kv_head++)
            each.run(kv_head);
    }
}

fused_plan *plan_attention(fused_handle *self, const fused_request &r, int64_t &workspace_bytes, fused_cause &why) {
    cudaDeviceProp gpu;
    cudaGetDeviceProperties(&gpu, 0);
    const bool is_older = gpu.major == 8 || gpu.major == 12;
    if (gpu.major < 8 || (is_older && r.gradient && (r.ragged || r.deterministic)) || (gpu.major == 12 && r.ragged))
        misuse("cuDNN is not safe for this attention on this GPU");
    if (r.keeps_no_scores && (gpu.major != 9 || version() < 92500))
        misuse("only Hopper's cuDNN, from 9.25 on, keeps an order without the scores");
    const int64_t scores = fused_score_bytes(r) * (is_told("greedy") ? 1000 : 1);
    const int64_t sums = (r.ragged ? r.tokens : r.records * r.length) * r.heads * r.head_width * 4;
    workspace_bytes = 256 + (!r.gradient ? 0 : r.deterministic && !r.keeps_no_scores ? scores : sums);
    return declines(why) ? nullptr : &self->plans.emplace_back(fused_plan{r, workspace_bytes, 0});
}

bool run_attention(fused_handle *self, fused_plan *plan, const fused_buffers &in, fused_cause &) {
    host_runner::enqueue(self->stream, [=] { attend(*plan, in); });
    return true;
}

/* ---- Convolutions ---- */

void convolve(const convolution_request &r, const convolution_buffers &at) {
    const auto type = static_cast<dtype>(r.type);
    const int64_t side = (r.side - 1) / r.stride + 1, taps = r.kernel * r.kernel;
    const array arrays[] = {{type, at.out}, {type, at.x}, {type, at.filters}}; /* by the direction that writes them */
    const int64_t counts[] = {r.images * side * side * r.outputs, r.images * r.side * r.side * r.inputs,
                              r.outputs * taps * r.inputs};
    std::vector<float> values[3];
    for (int i = 0; i < 3; i++)
        values[i] = i == r.direction && !at.accumulate ? std::vector<float>(counts[i]) : arrays[i].read(0, counts[i]);
    for (int64_t pixel = 0; pixel < r.images * side * side; pixel++) {
        const float gain = is_told("wrong") && pixel < side * side ? -1 : 1;
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t down = pixel / side % side * r.stride + tap / r.kernel - r.kernel / 2;
            const int64_t across = pixel % side * r.stride + tap % r.kernel - r.kernel / 2;
            if (down < 0 || across < 0 || down >= r.side || across >= r.side)
                continue;
            float *x = &values[1][((pixel / side / side * r.side + down) * r.side + across) * r.inputs];
            for (int64_t output = 0; output < r.outputs; output++) {
                float &out = values[0][pixel * r.outputs + output],
                      *filter = &values[2][(output * taps + tap) * r.inputs];
                if (r.direction == CONVOLUTION_FORWARD)
                    out += gain * dot(x, filter, r.inputs);
                else if (r.direction == CONVOLUTION_INPUT_GRAD)
                    add_scaled(x, filter, gain * out, r.inputs);
                else
                    add_scaled(filter, x, gain * out, r.inputs);
            }
        }
    }
    arrays[r.direction].write(values[r.direction], 0, counts[r.direction]);
}

convolution_plan *plan_convolution(convolution_handle *self, const convolution_request &r, fused_cause &why) {
    return declines(why) ? nullptr : &self->plans.emplace_back(convolution_plan{r});
}

bool run_convolution(convolution_handle *self, const convolution_plan *plan, const convolution_buffers &at,
                     fused_cause &) {
    host_runner::enqueue(self->stream, [=] { convolve(plan->request, at); });
    return true;
}

template <class Handle> Handle *open(void *stream, fused_cause &) {
    return new Handle{static_cast<cudaStream_t>(stream), {}};
}

template <class Handle> void close(Handle *self) {
    delete self;
}

const convolution_library convolutions = {open, close, plan_convolution, run_convolution};

} // namespace

extern "C" RUNNER_EXPORT const fused_library gradpipe_plugin = {open,           close,         version,
                                                                plan_attention, run_attention, &convolutions};
