/* A device: a kernel table, and the memory that it works on.
 *
 * Device memory is reached only through these functions and the kernels, and every byte is counted. Released blocks
 * are kept and handed out again, newest first, so a step that repeats its sizes takes nothing new from the system.
 * A counting device has no memory and runs no kernel: a step on it is the memory plan. */
#pragma once

#include "base/memory.h"
#include "compute/kernels.h"

typedef struct device_memory device_memory;

struct device {
    const char *table_name;
    kernel_table kernels;
    int threads;
    bool counting;
    float *thread_workspaces; /* [threads, kernels.thread_workspace_floats] */
    int64_t used_bytes;
    int64_t peak_bytes; /* of used_bytes; the owner may reset it */
    device_memory *memory;
};

/* `table` is "ref", "sse2", "avx2", "onednn" (avx2 with oneDNN's matmul), or "auto" for this processor's fastest. */
bool device_open(const char *table, int threads, device **out, error *err);
device *device_counting_twin(const device *real);
void device_free(device *self); /* with all its memory */

/* The cores that this process may use. */
int device_host_cores(void);

/* Aligned to 64 bytes; the content is undefined. */
void *device_take(device *self, int64_t bytes);
void device_release(device *self, void *block, int64_t bytes);
/* Makes the host's shared memory usable as device memory, and counts it. The caller keeps owning it. */
void *device_adopt(device *self, void *shared, int64_t bytes);

void device_zero(device *self, void *to, int64_t bytes);
void device_write(device *self, void *to, const void *host, int64_t bytes);
/* May be called from a second thread while kernels that do not write `from` run. */
void device_read(const device *self, void *host, const void *from, int64_t bytes);

#define LAUNCH(on, kernel, ...) (on)->kernels.kernel(on, &(kernel##_args){__VA_ARGS__})
