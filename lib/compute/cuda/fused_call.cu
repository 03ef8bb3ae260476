#include "compute/cuda/fused_call.h"

#include "compute/cuda/launch.h"

namespace cuda_plugin {

static bool is_dense(const attention_shape &shape) {
    /* Each dense length costs a plan, and a lone record may have any. The frontend puts one float for each token and
     * head before the library's workspace, which must stay aligned. */
    return shape.tokens == shape.records * shape.longest_record &&
           (shape.longest_record % 128 == 0 || (shape.records > 1 && shape.tokens * shape.layout.heads % 64 == 0));
}

static fused_request request_for(const device *on, const attention_shape &shape, bool gradient) {
    const attention_layout &layout = shape.layout;
    fused_request r = {};
    r.gradient = gradient;
    r.deterministic = gradient && !on->settings.may_vary;
    r.is_bf16 = on->activation_type == DTYPE_BF16;
    r.ragged = !is_dense(shape);
    r.heads = layout.heads;
    r.kv_heads = layout.kv_heads;
    r.head_width = layout.head_width;
    r.window = layout.window < shape.longest_record ? layout.window : 0;
    r.scale = layout.scale;
    r.length = r.ragged ? gpu_length_bucket(shape.longest_record) : shape.longest_record;
    r.tokens = r.ragged && gradient ? gpu_size_bucket(shape.tokens) : 0;
    r.records = r.ragged ? 16 : shape.records;
    while (r.records < shape.records)
        r.records *= 4;
    /* A fixed order keeps length x length scores for each record, however short, so those go a few at a time. */
    if (r.ragged && r.deterministic)
        r.records = std::max<int64_t>(r.tokens / r.length, 1);
    return r;
}

/* Between the tables of two groups. */
PORTABLE int64_t table_pitch(const fused_request &r) {
    return (r.records + 64) / 64 * 64;
}

fused_call fused_call_for(device *on, const attention_args &a, const attention_grad_args *g) {
    const fused_request r = request_for(on, a.shape, g != nullptr);
    fused_call call = {on, a, g, r, divide_up(a.shape.records, r.records), {}, 0};
    auto next = reinterpret_cast<uintptr_t>(a.workspace);
    auto take = [&](auto *&pointer, int64_t count) {
        pointer =
            reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(next); // NOLINT(performance-no-int-to-ptr)
        next += static_cast<uintptr_t>(round_up(count * static_cast<int64_t>(sizeof *pointer), 256));
    };
    const int64_t tokens = gpu_size_bucket(a.shape.tokens), entries = call.groups * table_pitch(r);
    fused_buffers &b = call.buffers;
    b.qkv = const_cast<activation *>(a.qkv);
    b.out = a.out;
    b.out_grad = g ? const_cast<activation *>(g->out_grad) : nullptr;
    b.qkv_grad = g ? g->qkv_grad : nullptr;
    take(b.log_sum, tokens * r.heads);
    take(b.lengths, entries);
    for (int64_t **starts : {&b.qkv_starts, &b.out_starts, &b.key_starts, &b.log_sum_starts})
        take(*starts, entries);
    for (uint16_t **grad : {&b.key_grad, &b.value_grad})
        take(*grad, fused_keeps_keys_apart(r) ? tokens * r.kv_heads * r.head_width : 0);
    char *rest;
    take(rest, 0);
    b.workspace = rest;
    call.room_bytes = a.workspace_floats * static_cast<int64_t>(sizeof(float)) -
                      static_cast<int64_t>(next - reinterpret_cast<uintptr_t>(a.workspace));
    return call;
}

static __global__ void ragged_tables_kernel(const attention_args a, const fused_request r, const fused_buffers b) {
    const int64_t place = thread_in_grid(), record = blockIdx.y * r.records + place,
                  at = blockIdx.y * table_pitch(r) + place;
    if (place > r.records)
        return;
    const int64_t start = record < a.shape.records ? a.offsets[record] : a.shape.tokens;
    b.qkv_starts[at] = start * attention_qkv_width(&a.shape.layout);
    b.out_starts[at] = start * r.heads * r.head_width;
    b.key_starts[at] = start * r.kv_heads * r.head_width;
    b.log_sum_starts[at] = start * r.heads;
    b.lengths[at] = record < a.shape.records ? a.offsets[record + 1] - a.offsets[record] : 0;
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

struct return_keys_op : fused_buffers {
    int64_t width, stride;

    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t from = row * width + column, to = (row + 1) * stride - 2 * width + column;
        store<T, N>(qkv_grad, to, load<T, N>(key_grad, from));
        store<T, N>(qkv_grad, to + width, load<T, N>(value_grad, from));
    }
};

bool fused_run(const fused_call &call, const fused_library &library, fused_handle *handle, fused_plan *plan,
               fused_cause &why) {
    const fused_request &r = call.request;
    const attention_shape &shape = call.a.shape;
    const extents each_log_sum = {dim3(blocks_for(shape.tokens, 256), blocks_for(r.heads, 1)), 256};
    fused_buffers b = call.buffers;
    if (r.ragged)
        launch(call.on, ragged_tables_kernel, {dim3(blocks_for(r.records + 1, 256), blocks_for(call.groups, 1)), 256},
               call.a, r, b);
    if (r.gradient)
        launch(call.on, move_log_sums_kernel, each_log_sum, call.a, r, b.log_sum);
    for (int64_t group = 0; group < call.groups; group++) {
        if (!library.run(handle, plan, b, why))
            return false;
        b.lengths += table_pitch(r);
        for (int64_t **starts : {&b.qkv_starts, &b.out_starts, &b.key_starts, &b.log_sum_starts})
            *starts += table_pitch(r);
    }
    if (!r.gradient)
        launch(call.on, move_log_sums_kernel, each_log_sum, call.a, r, b.log_sum);
    const int64_t width = r.kv_heads * r.head_width;
    if (fused_keeps_keys_apart(r))
        each_pack(call.on, call.on->activation_type, return_keys_op{b, width, attention_qkv_width(&shape.layout)},
                  shape.tokens, width, {{r.head_width}, {b.qkv_grad}});
    return true;
}

} // namespace cuda_plugin
