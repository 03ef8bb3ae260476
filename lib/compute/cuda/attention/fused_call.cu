#include "compute/cuda/attention/fused_call.h"

#include "compute/cuda/launch.h"

namespace cuda_plugin {

static fused_request request_for(const device *on, const attention_shape &shape, bool gradient) {
    const attention_layout &layout = shape.layout;
    fused_request r = {};
    r.gradient = gradient;
    r.deterministic = gradient && !on->settings.may_vary;
    r.is_bf16 = on->activation_type == DTYPE_BF16;
    r.ragged = !gpu_records_are_dense(shape.tokens, shape.records, shape.longest_record);
    r.heads = layout.heads;
    r.kv_heads = layout.kv_heads;
    r.head_width = layout.head_width;
    r.window = layout.window < shape.longest_record ? layout.window : 0;
    r.bidirectional = layout.bidirectional;
    r.scale = layout.scale;
    r.length = r.ragged ? gpu_length_bucket(shape.longest_record) : shape.longest_record;
    r.tokens = r.ragged && gradient ? gpu_token_bucket(shape.tokens) : 0;
    r.records = r.ragged ? gpu_record_bucket(shape.records) : shape.records;
    return r;
}

/* A fixed order keeps length x length scores for each record, so equal records go as many at a time as those fit. */
static void form_groups(fused_request &r, int64_t room_bytes) {
    fused_request part = r;
    while (part.records > 0 && (r.records % part.records || fused_score_bytes(part) > room_bytes ||
                                !gpu_records_are_dense(part.records * r.length, part.records, r.length)))
        part.records--;
    r.records = part.records ? part.records : r.records;
}

fused_call fused_call_for(device *on, const attention_args &a, const attention_grad_args *g) {
    fused_request r = request_for(on, a.shape, g != nullptr);
    const int64_t score_room_bytes =
        (a.workspace_floats - gpu_cudnn_usual_floats(&a.shape, true)) * static_cast<int64_t>(sizeof(float));
    if (r.deterministic && !r.ragged)
        form_groups(r, score_room_bytes);
    fused_call call = {on, a, g, r, divide_up(a.shape.records, r.records), {}, 0, score_room_bytes};
    auto next = reinterpret_cast<uintptr_t>(a.workspace);
    auto take = [&](auto *&pointer, int64_t count) {
        pointer =
            reinterpret_cast<std::remove_reference_t<decltype(pointer)>>(next); // NOLINT(performance-no-int-to-ptr)
        next += static_cast<uintptr_t>(round_up(count * static_cast<int64_t>(sizeof *pointer), 256));
    };
    const int64_t tokens = gpu_token_bucket(a.shape.tokens), entries = r.ragged ? r.records + 1 : 0;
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
    const int64_t record = thread_in_grid();
    if (record > r.records)
        return;
    const int64_t start = record < a.shape.records ? a.offsets[record] : a.shape.tokens;
    b.qkv_starts[record] = start * attention_qkv_width(&a.shape.layout);
    b.out_starts[record] = start * r.heads * r.head_width;
    b.key_starts[record] = start * r.kv_heads * r.head_width;
    b.log_sum_starts[record] = start * r.heads;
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

struct return_keys_op : fused_buffers {
    int64_t width, stride;

    template <class T, int N> DEVICE void apply(int64_t row, int64_t column) const {
        const int64_t from = row * width + column, to = (row + 1) * stride - 2 * width + column;
        store<T, N>(qkv_grad, to, load<T, N>(key_grad, from));
        store<T, N>(qkv_grad, to + width, load<T, N>(value_grad, from));
    }
};

static fused_buffers buffers_of_group(const fused_call &call, int64_t group) {
    const fused_request &r = call.request;
    const int64_t first = group * r.records * r.length;
    auto row = [&](void *array, int64_t width) {
        return array ? static_cast<uint16_t *>(array) + first * width : nullptr;
    };
    fused_buffers b = call.buffers;
    b.qkv = row(b.qkv, attention_qkv_width(&call.a.shape.layout));
    b.qkv_grad = row(b.qkv_grad, attention_qkv_width(&call.a.shape.layout));
    b.out = row(b.out, r.heads * r.head_width);
    b.out_grad = row(b.out_grad, r.heads * r.head_width);
    b.log_sum += first * r.heads;
    return b;
}

void fused_run_ours(const fused_call &call) {
    if (call.g)
        tiled_attention_grad(call.on, call.g);
    else
        tiled_attention(call.on, &call.a);
}

bool fused_run(const fused_call &call, const fused_library &library, fused_handle *handle, fused_plan *plan,
               fused_cause &why) {
    const fused_request &r = call.request;
    const attention_shape &shape = call.a.shape;
    const extents each_log_sum = {dim3(blocks_for(shape.tokens, 256), blocks_for(r.heads, 1)), 256};
    const fused_buffers &b = call.buffers;
    if (r.ragged)
        launch(call.on, ragged_tables_kernel, {blocks_for(r.records + 1, 256), 256}, call.a, r, b);
    if (r.gradient)
        launch(call.on, move_log_sums_kernel, each_log_sum, call.a, r, b.log_sum);
    for (int64_t group = 0; group < call.groups; group++)
        if (!library.run(handle, plan, buffers_of_group(call, group), why))
            return false;
    if (!r.gradient)
        launch(call.on, move_log_sums_kernel, each_log_sum, call.a, r, b.log_sum);
    const int64_t width = r.kv_heads * r.head_width;
    if (fused_keeps_keys_apart(r))
        each_pack(call.on, call.on->activation_type, return_keys_op{b, width, attention_qkv_width(&shape.layout)},
                  shape.tokens, width, {{r.head_width}, {b.qkv_grad}});
    return true;
}

} // namespace cuda_plugin
