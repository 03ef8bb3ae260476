#include "compute/device.h"

#include <omp.h>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include "base/text.h"
#include "compute/tables.h"

enum { ALIGNMENT = 64, GUARD_BYTES = 192, HUGE_PAGE_BYTES = 2 << 20, REGION_BYTES = 256 << 20 };

typedef struct {
    char *start;
    int64_t bytes;
} extent;

/* Blocks are cut from large regions so that they lie on huge pages; only pages that were touched are resident. */
struct device_memory {
    VECTOR(extent) regions, released;
    extent uncut;
};

#define COUNTING_KERNEL(name)                                         \
    static void count_##name(device *self, const name##_args *args) { \
        (void)self, (void)args;                                       \
    }
KERNELS(COUNTING_KERNEL)

static device *device_new(const char *table_name, const kernel_table *kernels, int threads, bool counting) {
    device *self = NEW(device);
    *self = (device){table_name, *kernels, threads, counting, .memory = NEW(device_memory)};
    self->thread_workspaces = device_take(self, threads * kernels->thread_workspace_floats * (int64_t)sizeof(float));
    return self;
}

bool device_open(const char *table, int threads, device **out, error *err) {
    bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    kernel_table with_onednn = avx2_kernels;
    with_onednn.matmul = onednn_matmul;
    if (text_equal(table, "auto"))
        table = __builtin_cpu_supports("avx512f") ? "onednn" : has_avx2 ? "avx2" : "sse2";
    if (text_equal(table, "ref"))
        *out = device_new("ref", &ref_kernels, 1, false);
    else if (text_equal(table, "sse2"))
        *out = device_new("sse2", &sse2_kernels, threads, false);
    else if (text_equal(table, "avx2") && has_avx2)
        *out = device_new("avx2", &avx2_kernels, threads, false);
    else if (text_equal(table, "onednn") && has_avx2)
        *out = device_new("onednn", &with_onednn, threads, false);
    else
        return fail(err, ERR_INPUT, "this processor cannot run the %s kernels", table);
    return true;
}

device *device_counting_twin(const device *real) {
    kernel_table idle = real->kernels;
#define REPLACE(name) idle.name = count_##name;
    KERNELS(REPLACE)
    return device_new(real->table_name, &idle, real->threads, true);
}

void device_free(device *self) {
    if (!self)
        return;
    EACH (region, &self->memory->regions) {
        ASAN_UNPOISON_MEMORY_REGION(region->start, (size_t)region->bytes);
        munmap(region->start, (size_t)region->bytes);
    }
    free(self->memory->regions.items);
    free(self->memory->released.items);
    free(self->memory);
    free(self);
}

int device_host_cores(void) {
    return omp_get_num_procs();
}

static void count_bytes(device *self, int64_t bytes) {
    self->used_bytes += bytes;
    self->peak_bytes = MAX(self->peak_bytes, self->used_bytes);
}

static char *cut_block(device_memory *memory, int64_t bytes) {
    /* The gap catches overruns under AddressSanitizer, and keeps arrays of equal size off the same cache sets. */
    int64_t needed = round_up(bytes, ALIGNMENT) + GUARD_BYTES;
    if (memory->uncut.bytes < needed) {
        extent region = {.bytes = round_up(MAX(needed, REGION_BYTES), HUGE_PAGE_BYTES)};
        region.start = mmap(NULL, (size_t)region.bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (region.start == MAP_FAILED)
            die("out of memory: wanted %s", figure_bytes(region.bytes).text);
        madvise(region.start, (size_t)region.bytes, MADV_HUGEPAGE);
        PUSH(&memory->regions, region);
        memory->uncut = region;
    }
    char *block = memory->uncut.start;
    ASAN_POISON_MEMORY_REGION(block, (size_t)needed);
    memory->uncut = (extent){block + needed, memory->uncut.bytes - needed};
    return block;
}

static char *reuse_block(device_memory *memory, int64_t bytes) {
    for (size_t i = memory->released.count; i-- > 0;) {
        extent *found = &memory->released.items[i];
        if (found->bytes != bytes)
            continue;
        char *block = found->start;
        memmove(found, found + 1, (--memory->released.count - i) * sizeof *found);
        return block;
    }
    return NULL;
}

void *device_take(device *self, int64_t bytes) {
    count_bytes(self, bytes);
    if (self->counting)
        return self->memory; /* an address that is never followed */
    char *block = reuse_block(self->memory, bytes);
    if (!block)
        block = cut_block(self->memory, bytes);
    ASAN_UNPOISON_MEMORY_REGION(block, (size_t)bytes);
    return block;
}

void device_release(device *self, void *block, int64_t bytes) {
    if (!block)
        return;
    count_bytes(self, -bytes);
    if (self->counting)
        return;
    ASAN_POISON_MEMORY_REGION(block, (size_t)bytes);
    PUSH(&self->memory->released, (extent){block, bytes});
}

void *device_adopt(device *self, void *shared, int64_t bytes) {
    count_bytes(self, bytes);
    return shared;
}

void device_zero(device *self, void *to, int64_t bytes) {
    const int64_t piece = HUGE_PAGE_BYTES;
    if (self->counting)
        return;
#pragma omp parallel for num_threads(self->threads) if (bytes > piece)
    for (int64_t at = 0; at < bytes; at += piece)
        memset((char *)to + at, 0, (size_t)MIN(piece, bytes - at));
}

void device_write(device *self, void *to, const void *host, int64_t bytes) {
    if (!self->counting && bytes)
        memcpy(to, host, (size_t)bytes);
}

void device_read(const device *self, void *host, const void *from, int64_t bytes) {
    if (self->counting)
        memset(host, 0, (size_t)bytes);
    else
        memcpy(host, from, (size_t)bytes);
}
