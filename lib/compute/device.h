/* A device: a kernel table, and the memory that it works on.
 *
 * Device memory is reached only through these functions and the kernels, and every byte is counted. Released blocks
 * are kept and handed out again, newest first, so a step that repeats its sizes takes nothing new from the system.
 * A counting device has no memory and runs no kernel: a step on it is the memory plan.
 *
 * A GPU works through queues while the host goes on; the CPU does each thing at once. Kernels, and whatever names no
 * stream, go to STREAM_MAIN. */
#pragma once

#include "base/memory.h"
#include "base/pulse.h"
#include "compute/gpu.h"
#include "compute/kernels.h"
#include "compute/paths.h"
#include "compute/precision.h"
#include "compute/traits.h"

typedef struct {
    /* "ref", "sse2", "avx2", "avx512", "auto" for this processor's fastest, or "cuda". */
    const char *table;
    int threads;
    precision_policy precision;
    int ordinal;    /* which GPU */
    bool may_vary;  /* lets a GPU's libraries add in any order */
    int capability; /* 90 for sm_90, from when a GPU is opened; else 0 */
} device_settings;

typedef struct device_memory device_memory;

struct device {
    device_settings settings; /* with `auto` resolved */
    kernel_table kernels;
    const kernel_table *unrounded; /* on a CPU, what `kernels` wraps in a 16-bit precision */
    dtype activation_type;         /* as stored */
    device_traits traits;
    bool counting;
    /* NULL on the CPU, and when counting. Outside lib/compute it is only for code that is about CUDA itself. */
    const gpu_backend *gpu;
    void *gpu_state;
    float *workspace; /* kernels.resting_workspace_floats for each CPU thread, or once for a GPU */
    int64_t used_bytes;
    int64_t peak_bytes;  /* of used_bytes; the owner may reset it */
    int64_t held_bytes;  /* taken from the system: released blocks serve only their own size */
    int64_t limit_bytes; /* if above 0, passing it ends the process: with held_bytes on a GPU, else used_bytes */
    device_memory *memory;
    path_log paths;
    struct profile *profile; /* while one is taken */
};

bool device_open(device_settings settings, device **out, error *err);
/* Needs neither the hardware nor the plug-in that the settings name. */
device *device_open_counting(device_settings settings);
void device_free(device *self); /* with all its memory */

/* Replaces the kernels by ones that do nothing, and returns the table to put back. */
kernel_table device_mute(device *self);

/* Counts a call in `paths`, once it has been queued. The cure is static. */
void device_note_call(device *self, kernel_path path);
void device_note_slow_call(device *self, kernel_path path, slow_kind kind, const char *cause, const char *cure);

/* Aligned for any kernel; the content is undefined. */
void *device_take(device *self, int64_t bytes);
void device_release(device *self, void *block, int64_t bytes);
/* On the CPU: uses shared memory as device memory, and counts it. The caller keeps owning it. */
void *device_adopt(device *self, void *shared, int64_t bytes);

void device_zero(device *self, void *to, int64_t bytes);
void device_zero_on(device *self, device_stream stream, void *to, int64_t bytes);
void device_copy(device *self, device_stream stream, void *to, const void *from, int64_t bytes);
/* `host` may be reused at once. Several threads may write at a time. */
void device_write(device *self, void *to, const void *host, int64_t bytes);
/* Lets writes of `bytes` in all be queued before one has to wait for the device. Once for a device. */
void device_reserve_writes(device *self, int64_t bytes);
/* Waits for all that is queued. */
void device_read(device *self, void *host, const void *from, int64_t bytes);

/* Queues a copy to the host, which is fast and asynchronous if `host` is pinned. One other thread may use
 * STREAM_SNAPSHOT while kernels that do not write `from` run. */
void device_fetch(device *self, device_stream stream, void *host, const void *from, int64_t bytes);
/* The other way. `host` must stay as it is until the copy is done. */
void device_send(device *self, device_stream stream, void *to, const void *host, int64_t bytes);
void device_wait(device *self, device_stream stream);
/* What `later` gets from now on waits for all that `earlier` has been given. */
void device_order(device *self, device_stream earlier, device_stream later);

/* Whether work may still be under way when a call returns. */
static inline bool device_is_asynchronous(const device *self) {
    return self->traits.has_streams && !self->counting;
}

/* On an asynchronous device only: a point in a stream, which is passed once all that was queued before it is done. */
stream_mark *device_mark(device *self, device_stream stream);
bool device_mark_passed(device *self, stream_mark *mark, bool wait);
/* The time between two marks that have both been passed. */
double device_mark_seconds(device *self, stream_mark *from, stream_mark *to);
void device_mark_release(device *self, stream_mark *mark);

/* The memory that it could take in all, counting what it holds already. */
typedef struct {
    int64_t bytes;
    char holder[256]; /* for a message: the card's name, or "this machine" */
} device_room;

device_room device_find_room(device *self);
/* The oldest unread warning, such as that a library's result was wrong, for the caller to free; or NULL. */
char *device_take_notice(device *self);

/* Makes copies to and from this host memory fast and asynchronous, where the device needs that. It lasts until
 * device_free. Copies also work without. */
void device_pin(device *self, const void *host, int64_t bytes, bool read_only);
/* Host memory for device_fetch to fill, already pinned. */
void *device_host_take(device *self, int64_t bytes);
void device_host_release(device *self, void *host);

static inline int64_t activation_bytes(const device *on, int64_t count) {
    return dtype_bytes(on->activation_type, count);
}

static inline activation *activation_at(const device *on, const activation *first, int64_t index) {
    return (activation *)((const char *)first + activation_bytes(on, index));
}

#define LAUNCH(on, kernel, ...) (pulse(), (on)->kernels.kernel(on, &(kernel##_args){__VA_ARGS__}))
