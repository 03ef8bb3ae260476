/* What the CUDA plug-in gives the programs, beside its kernels. It is loaded on demand, so one build runs with or
 * without a driver. A call that the driver refuses ends the process with the call's name and the cause. */
#pragma once

#include "base/memory.h"
#include "compute/kernels.h"

typedef enum { STREAM_MAIN, STREAM_REDUCE, STREAM_SNAPSHOT, STREAM_COUNT } device_stream;

typedef struct stream_mark stream_mark; /* a point in a stream */
typedef struct gpu_graph gpu_graph;     /* recorded launches */

typedef struct {
    char name[256];
    char libraries[512]; /* with their versions, or why one is not used */
    int64_t total_bytes, free_bytes;
} gpu_facts;

typedef struct {
    bool (*count)(int *gpus, error *err); /* at least one, or the reason why not */
    int (*capability)(int ordinal);       /* 75 for sm_75; 0 if the driver does not say */
    bool (*open)(device *, error *err);
    void (*close)(device *);
    void (*describe)(device *, gpu_facts *out);
    /* The oldest unread warning, such as that a library's result was wrong, for the caller to free; or NULL. */
    char *(*take_notice)(device *);
    const kernel_table *kernels;

    /* Behind the functions of device.h. */
    void *(*allocate)(device *, int64_t bytes); /* until close */
    void (*zero)(device *, device_stream, void *to, int64_t bytes);
    void (*copy)(device *, device_stream, void *to, const void *from, int64_t bytes);
    void (*send)(device *, device_stream, void *to, const void *host, int64_t bytes);
    void (*write)(device *, void *to, const void *host, int64_t bytes);
    void (*fetch)(device *, device_stream, void *host, const void *from, int64_t bytes);
    void (*wait)(device *, device_stream);
    void (*order)(device *, device_stream earlier, device_stream later);
    void *(*host_take)(device *, int64_t bytes);
    void (*host_release)(device *, void *host);
    void (*add_upload_room)(device *, void *landing, int64_t bytes); /* whole slots */

    /* Pins whole pages until close, if the driver lets it. Copies work either way. */
    void (*pin)(device *, const void *host, int64_t bytes, bool read_only);
    void *(*native_stream)(device *, device_stream); /* a cudaStream_t */

    stream_mark *(*mark)(device *, device_stream);
    bool (*mark_passed)(device *, stream_mark *, bool wait);
    double (*mark_seconds)(device *, stream_mark *from, stream_mark *to); /* both have passed */
    void (*mark_release)(device *, stream_mark *);

    /* False if, since it was last asked, a library's plan was used that will be compared with our kernel again. */
    bool (*take_settled)(device *);
    /* Has each plan for ragged records compared again, at its next call outside a graph. */
    void (*recheck_plans)(device *);
    bool (*may_record)(device *);
    /* Between these two, kernels and zero are recorded and not run. */
    void (*record_begin)(device *);
    gpu_graph *(*record_end)(device *); /* until release, or close */
    void (*replay)(device *, gpu_graph *);
    void (*graph_release)(device *, gpu_graph *);
} gpu_backend;

/* Loads the plug-in and counts the GPUs. The error says what is missing. */
bool gpu_find(const gpu_backend **backend, int *gpus, error *err);

/* The sizes below are the plug-in's, and stand here so that a plan can be made where there is no GPU. */

/* What fits the tiles of our own attention into shared memory, in every precision; on Turing, in fp32. */
enum { GPU_WIDEST_HEAD = 512, GPU_TURING_WIDEST_FLOAT_HEAD = 256 };

/* Turing, as in the T4, has no bf16, little shared memory, and none of cuDNN's fused attention. */
static inline bool gpu_is_turing(int capability) {
    return capability == 75;
}

/* For cuBLASLt, then as much for partial sums and converted operands. */
enum { GPU_LIBRARY_BYTES = 32 << 20, GPU_WORKSPACE_BYTES = 2 * GPU_LIBRARY_BYTES };

/* Beside the plan, a GPU holds the libraries' kernels, which are loaded as they are first used, NCCL's buffers, and
 * graphs. */
enum { GPU_MARGIN_BYTES = 1 << 30 };

/* Writes pass through a ring of slots, which starts with this many bytes. */
enum { GPU_UPLOAD_SLOT_BYTES = 1 << 20, GPU_UPLOAD_BYTES = 16 * GPU_UPLOAD_SLOT_BYTES };

/* What the driver takes for a block. */
static inline int64_t gpu_block_bytes(int64_t bytes) {
    return round_up(bytes, bytes > 1 << 20 ? 2 << 20 : 512);
}

/* ---- Rounding a ragged pass's sizes up, so that a few graphs and library plans serve all batches ---- */

/* The least of 2^k and 3 x 2^(k - 1) times `unit` that is enough: less than a half more. */
static inline int64_t gpu_size_bucket(int64_t size, int64_t unit) {
    while (4 * unit < size)
        unit *= 2;
    return round_up(size, unit);
}

static inline int64_t gpu_record_bucket(int64_t records) {
    return gpu_size_bucket(records, 1);
}

/* More coarsely, since each of cuDNN's plans takes seconds to build. */
static inline int64_t gpu_length_bucket(int64_t length) {
    int64_t bucket = 128;
    while (bucket < length)
        bucket *= 2;
    return bucket;
}

/* For cuDNN's workspace. The sixteenth more holds the fillers of a pass whose real tokens are a power of two. */
static inline int64_t gpu_token_bucket(int64_t tokens) {
    return gpu_size_bucket(divide_up(tokens * 16, 17), 128) / 16 * 17;
}

/* Tokens and targets cost work, so these go up by little: to a multiple of 16 in a short pass, and of 256 from 2,048
 * on. */
static inline int64_t gpu_row_bucket(int64_t rows) {
    int64_t unit = 16;
    while (16 * unit <= rows && unit < 256)
        unit *= 2;
    return round_up(rows, unit);
}

/* Whether records go to cuDNN as a plain array. Each such length costs a plan, and a lone record may have any. The
 * frontend puts one float for each token and head before the library's workspace, which must stay aligned. */
static inline bool gpu_records_are_dense(int64_t tokens, int64_t records, int64_t longest) {
    return tokens == records * longest && (longest % 128 == 0 || (records > 1 && tokens % 64 == 0));
}

/* ---- Attention's workspace, which is linear in the tokens ---- */

/* Whether cuDNN has the backward kernels of Hopper and sm_100, which take ragged records and can add in a fixed order.
 * Ampere, Ada and sm_120 get its older ones. A capability of 0 is unknown, and may be any. */
static inline bool gpu_has_hopper_backward(int capability) {
    return capability / 10 != 8 && capability / 10 != 12;
}

/* Whether cuDNN has any kernel for such heads, in the device's precision. */
bool gpu_cudnn_takes_heads(const device *on, const attention_layout *layout);
/* What cuDNN needs beside the queries' gradient in floats, or the scores that it keeps in place of that. */
int64_t gpu_cudnn_usual_floats(const attention_shape *shape, bool gradient);
/* Room for our kernels, and for cuDNN's where they can run. A plan that wants more is not used. */
int64_t gpu_attention_workspace_floats(const device *on, const attention_shape *shape, bool gradient);

/* A convolution's workspace starts with its weights, or their gradient, with the channels last. */
static inline int64_t gpu_filter_floats(const window_shape *shape) {
    return round_up(shape->outputs * window_depth(shape), 64);
}

/* The rest is cuDNN's, or holds the unfolded windows of one image or more. */
int64_t gpu_convolution_workspace_floats(const device *on, const window_shape *shape);
