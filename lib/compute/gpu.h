/* What the CUDA plug-in gives the programs, beside its kernels. It is loaded on demand, so one build runs with or
 * without a driver. A call that the driver refuses ends the process with the call's name and the cause. */
#pragma once

#include "base/memory.h"
#include "compute/kernels.h"

typedef enum { STREAM_MAIN, STREAM_REDUCE, STREAM_SNAPSHOT, STREAM_COUNT } device_stream;

typedef struct gpu_mark gpu_mark;   /* a point in a stream */
typedef struct gpu_graph gpu_graph; /* recorded launches */

typedef struct {
    char name[256];
    char libraries[512]; /* with their versions, or why one is not used */
    int capability;      /* 90 for sm_90 */
    int64_t total_bytes, free_bytes;
    int fused_trusted, fused_declined, fused_wrong; /* cuDNN's plans so far */
} gpu_facts;

typedef struct {
    bool (*count)(int *gpus, error *err); /* at least one, or the reason why not */
    bool (*open)(device *, error *err);
    void (*close)(device *);
    void (*describe)(device *, gpu_facts *out);
    /* The oldest unread remark about a slower path that had to be taken, for the caller to free; or NULL. */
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

    /* Pins whole pages until close, if the driver lets it. Copies work either way. */
    void (*pin)(device *, const void *host, int64_t bytes, bool read_only);
    void *(*native_stream)(device *, device_stream); /* a cudaStream_t */

    gpu_mark *(*mark)(device *, device_stream);
    bool (*mark_passed)(device *, gpu_mark *, bool wait);
    double (*mark_seconds)(device *, gpu_mark *from, gpu_mark *to); /* both have passed */
    void (*mark_release)(device *, gpu_mark *);

    /* False while a library's plan is still on trial. */
    bool (*may_record)(device *);
    /* Between these two, kernels and zero are recorded and not run. */
    void (*record_begin)(device *);
    gpu_graph *(*record_end)(device *); /* until close */
    void (*replay)(device *, gpu_graph *);
} gpu_backend;

/* Loads the plug-in and counts the GPUs. The error says what is missing. */
bool gpu_find(const gpu_backend **backend, int *gpus, error *err);

/* The sizes below are the plug-in's, and stand here so that a plan can be made where there is no GPU. */

/* What fits the tiles of our own attention into shared memory, in every precision. */
enum { GPU_WIDEST_HEAD = 256 };

/* For cuBLASLt, then as much for partial sums and converted operands. */
enum { GPU_LIBRARY_BYTES = 32 << 20, GPU_WORKSPACE_BYTES = 2 * GPU_LIBRARY_BYTES };

/* What the driver takes for a block. */
static inline int64_t gpu_block_bytes(int64_t bytes) {
    return round_up(bytes, bytes > 1 << 20 ? 2 << 20 : 512);
}

/* Rounds a size up by less than a half, so that a few library plans serve all batches. */
static inline int64_t gpu_size_bucket(int64_t size) {
    int64_t unit = 128;
    while (4 * unit < size)
        unit *= 2;
    return round_up(size, unit);
}

/* The same for a record's length, more coarsely: each plan takes seconds to build. */
static inline int64_t gpu_length_bucket(int64_t length) {
    int64_t bucket = 128;
    while (bucket < length)
        bucket *= 2;
    return bucket;
}

/* Room for cuDNN's usual needs. A plan that wants more is not used. */
int64_t gpu_attention_workspace_floats(const device *on, const attention_shape *shape, bool gradient);

/* A convolution's workspace starts with its weights, or their gradient, with the channels last. */
static inline int64_t gpu_filter_floats(const window_shape *shape) {
    return round_up(shape->outputs * window_depth(shape), 64);
}

/* The rest is cuDNN's, or holds the unfolded windows of one image or more. */
int64_t gpu_convolution_workspace_floats(const device *on, const window_shape *shape);
