/* The cuDNN plug-in's table: fused attention in 16 bits. It knows nothing of the rest of gradpipe, and is a
 * plug-in of its own so that a machine without cuDNN still trains. A failure leaves its cause in `why`. */
#pragma once

#include <cstddef>
#include <cstdint>

/* Rows of queries, keys and values lie as attention_layout has them. All fields are of one type, to compare as bytes.
 */
struct fused_request {
    int64_t gradient, deterministic, is_bf16;
    int64_t ragged;                  /* else every record has `length` tokens */
    int64_t records, length, tokens; /* for ragged rows, upper bounds; the last only backward */
    int64_t heads, kv_heads, head_width, window, bidirectional;
    int64_t keeps_no_scores; /* Hopper's slower way to a fixed order, from cuDNN 9.25 on */
    double scale;
};

/* To add in a fixed order, cuDNN usually keeps every score's gradient, in 16 bits. */
inline int64_t fused_score_bytes(const fused_request &r) {
    const int64_t side = (r.length + 127) / 128 * 128;
    return r.records * r.heads * side * side * 2;
}

/* cuDNN sizes its float gradients for every query head by the stride of the keys' gradient. With ours that is
 * gigabytes, so it gets arrays of their own, [tokens, kv_heads * head_width]. */
inline bool fused_keeps_keys_apart(const fused_request &r) {
    return r.gradient && r.ragged && r.heads > r.kv_heads;
}

/* Device memory. */
struct fused_buffers {
    void *qkv, *out, *out_grad, *qkv_grad;
    uint16_t *key_grad, *value_grad; /* if kept apart */
    float *log_sum;                  /* [records, heads, length]; for ragged rows, [tokens, heads] */
    int32_t *lengths;                /* [records], with zeros after the last real one */
    int64_t *qkv_starts, *out_starts, *key_starts, *log_sum_starts; /* [records + 1], in elements */
    void *workspace;
};

struct fused_handle;
struct fused_plan;
struct convolution_library;
using fused_cause = char[400];

struct fused_library {
    fused_handle *(*open)(void *stream, fused_cause &why);
    void (*close)(fused_handle *); /* with its plans */
    size_t (*version)();
    fused_plan *(*plan)(fused_handle *, const fused_request &, int64_t &workspace_bytes, fused_cause &why);
    bool (*run)(fused_handle *, fused_plan *, const fused_buffers &, fused_cause &why);
    const convolution_library *convolutions;
};
