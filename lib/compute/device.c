#include "compute/device.h"

#include <sanitizer/asan_interface.h>

#include "base/text.h"
#include "compute/host_memory.h"
#include "compute/tables.h"

struct device_memory {
    VECTOR(extent) released;
    host_memory host;
};

#define COUNTING_KERNEL(name)                                         \
    static void count_##name(device *self, const name##_args *args) { \
        (void)self, (void)args;                                       \
    }
KERNELS(COUNTING_KERNEL)

static bool is_cuda(const device *self) {
    return text_equal(self->traits.name, "cuda");
}

static device *device_new(device_settings settings) {
    const named_table table = table_named(settings.table);
    settings.table = table.name;
    settings.threads = table.kernels == &ref_kernels ? 1 : settings.threads;
    device *self = NEW(device);
    *self = (device){settings, *table.kernels, table.kernels, .traits = *device_traits_of(table.name)};
    self->activation_type = self->traits.stores_narrow_activations ? settings.precision.activations : DTYPE_F32;
    self->memory = NEW(device_memory);
    return self;
}

static void take_workspace(device *self) {
    int64_t floats = self->kernels.resting_workspace_floats * (is_cuda(self) ? 1 : self->settings.threads);
    self->workspace = device_take(self, floats * (int64_t)sizeof(float));
}

static bool limit_turing(device *self, error *err) {
    self->traits.lacks_bf16 = true;
    if (!precision_is_mixed(self->settings.precision)) {
        self->traits.widest_head = GPU_TURING_WIDEST_FLOAT_HEAD;
        self->traits.lacks_delta_rule = true;
    }
    return self->settings.precision.activations != DTYPE_BF16 ||
           fail_key(err, "precision",
                    "GPU %d has compute capability 7.5, which has no bf16; choose fp16, or the CPU for a run that "
                    "began in bf16",
                    self->settings.ordinal);
}

static bool connect_gpu(device *self, error *err) {
    const gpu_backend *backend;
    int gpus;
    if (!gpu_find(&backend, &gpus, err) || !backend->open(self, err))
        return false;
    self->gpu = backend;
    self->kernels = *backend->kernels;
    return !gpu_is_turing(self->settings.capability) || limit_turing(self, err);
}

static bool prepare_processor(device *self, error *err) {
    if (!table_named(self->settings.table).runs_here)
        return fail(err, ERR_INPUT, "this processor cannot run the %s kernels", self->settings.table);
    if (precision_is_mixed(self->settings.precision))
        rounding_wrap(&self->kernels);
    return true;
}

bool device_open(device_settings settings, device **out, error *err) {
    device *self = device_new(settings);
    if (!(is_cuda(self) ? connect_gpu(self, err) : prepare_processor(self, err))) {
        device_free(self);
        return false;
    }
    take_workspace(self);
    *out = self;
    return true;
}

kernel_table device_mute(device *self) {
    const kernel_table before = self->kernels;
#define REPLACE(name) self->kernels.name = count_##name;
    KERNELS(REPLACE)
    return before;
}

device *device_open_counting(device_settings settings) {
    device *self = device_new(settings);
    self->counting = true;
    device_mute(self);
    take_workspace(self);
    return self;
}

void device_free(device *self) {
    if (!self)
        return;
    if (self->gpu)
        self->gpu->close(self);
    host_memory_free(&self->memory->host);
    free(self->memory->released.items);
    free(self->memory);
    free(self);
}

void device_note_call(device *self, kernel_path path) {
    path_log *log = &self->paths;
    log->calls.of[path]++;
    log->last = path;
    log->last_slow = NULL;
}

void device_note_slow_call(device *self, kernel_path path, slow_kind kind, const char *cause, const char *cure) {
    device_note_call(self, path);
    path_log *log = &self->paths;
    slow_path *found = log->slow, *end = log->slow + log->slow_count;
    while (found < end && !(found->path == path && found->kind == kind && text_equal(found->cure, cure)))
        found++;
    if (found == end) {
        CHECK(log->slow_count++ < (int)COUNT(log->slow));
        *found = (slow_path){path, kind, .cure = cure};
        snprintf(found->cause, sizeof found->cause, "%s", cause);
    }
    log->last_slow = found;
}

static void enforce_limit(const device *self, int64_t bytes) {
    if (self->limit_bytes > 0 && bytes > self->limit_bytes)
        die("out of device memory: %" PRId64 " bytes pass the limit of %" PRId64, bytes, self->limit_bytes);
}

static void count_bytes(device *self, int64_t bytes) {
    self->used_bytes += bytes;
    enforce_limit(self, self->used_bytes);
    self->peak_bytes = MAX(self->peak_bytes, self->used_bytes);
}

static void *reuse_block(device_memory *memory, int64_t bytes) {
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

static void *new_block(device *self, int64_t bytes) {
    self->held_bytes += is_cuda(self) ? gpu_block_bytes(bytes) : bytes;
    enforce_limit(self, is_cuda(self) ? self->held_bytes : 0);
    if (self->counting)
        return self->memory; /* an address that is never followed */
    return self->gpu ? self->gpu->allocate(self, bytes) : host_memory_cut(&self->memory->host, bytes);
}

static bool is_host_memory(const device *self) {
    return !self->counting && !self->gpu;
}

void *device_take(device *self, int64_t bytes) {
    count_bytes(self, bytes);
    void *block = reuse_block(self->memory, bytes);
    if (!block)
        block = new_block(self, bytes);
    if (is_host_memory(self))
        ASAN_UNPOISON_MEMORY_REGION(block, (size_t)bytes);
    return block;
}

void device_release(device *self, void *block, int64_t bytes) {
    if (!block)
        return;
    count_bytes(self, -bytes);
    if (is_host_memory(self))
        ASAN_POISON_MEMORY_REGION(block, (size_t)bytes);
    PUSH(&self->memory->released, (extent){block, bytes});
}

void *device_adopt(device *self, void *shared, int64_t bytes) {
    CHECK(!self->traits.has_own_memory);
    count_bytes(self, bytes);
    return shared;
}

void device_zero(device *self, void *to, int64_t bytes) {
    device_zero_on(self, STREAM_MAIN, to, bytes);
}

/* With no `from`, it writes zeros. */
static void fill_host(const device *self, char *to, const char *from, int64_t bytes) {
    const int64_t piece = 2 << 20;
#pragma omp parallel for num_threads(self->settings.threads) if (bytes > piece)
    for (int64_t at = 0; at < bytes; at += piece)
        if (from)
            memcpy(to + at, from + at, (size_t)MIN(piece, bytes - at));
        else
            memset(to + at, 0, (size_t)MIN(piece, bytes - at));
}

void device_zero_on(device *self, device_stream stream, void *to, int64_t bytes) {
    if (self->gpu && bytes)
        self->gpu->zero(self, stream, to, bytes);
    else if (is_host_memory(self))
        fill_host(self, to, NULL, bytes);
}

void device_copy(device *self, device_stream stream, void *to, const void *from, int64_t bytes) {
    if (self->gpu)
        self->gpu->copy(self, stream, to, from, bytes);
    else if (is_host_memory(self))
        fill_host(self, to, from, bytes);
}

void device_send(device *self, device_stream stream, void *to, const void *host, int64_t bytes) {
    if (self->gpu)
        self->gpu->send(self, stream, to, host, bytes);
    else if (is_host_memory(self))
        fill_host(self, to, host, bytes);
}

void device_write(device *self, void *to, const void *host, int64_t bytes) {
    if (self->gpu)
        self->gpu->write(self, to, host, bytes);
    else if (!self->counting && bytes)
        memcpy(to, host, (size_t)bytes);
}

void device_reserve_writes(device *self, int64_t bytes) {
    const int64_t more = round_up(bytes, GPU_UPLOAD_SLOT_BYTES) - GPU_UPLOAD_BYTES;
    if (!is_cuda(self) || more <= 0)
        return;
    void *landing = device_take(self, more);
    if (self->gpu)
        self->gpu->add_upload_room(self, landing, more);
}

void device_read(device *self, void *host, const void *from, int64_t bytes) {
    if (self->counting)
        memset(host, 0, (size_t)bytes);
    device_fetch(self, STREAM_MAIN, host, from, bytes);
    device_wait(self, STREAM_MAIN);
}

void device_fetch(device *self, device_stream stream, void *host, const void *from, int64_t bytes) {
    if (self->gpu)
        self->gpu->fetch(self, stream, host, from, bytes);
    else if (!self->counting)
        memcpy(host, from, (size_t)bytes);
}

void device_wait(device *self, device_stream stream) {
    if (self->gpu)
        self->gpu->wait(self, stream);
}

void device_order(device *self, device_stream earlier, device_stream later) {
    if (self->gpu)
        self->gpu->order(self, earlier, later);
}

stream_mark *device_mark(device *self, device_stream stream) {
    CHECK(self->gpu);
    return self->gpu->mark(self, stream);
}

bool device_mark_passed(device *self, stream_mark *mark, bool wait) {
    return self->gpu->mark_passed(self, mark, wait);
}

double device_mark_seconds(device *self, stream_mark *from, stream_mark *to) {
    return self->gpu->mark_seconds(self, from, to);
}

void device_mark_release(device *self, stream_mark *mark) {
    self->gpu->mark_release(self, mark);
}

device_room device_find_room(device *self) {
    if (!self->gpu)
        return (device_room){memory_total_bytes(), "this machine"};
    gpu_facts facts;
    self->gpu->describe(self, &facts);
    device_room room = {.bytes = facts.free_bytes + self->held_bytes};
    snprintf(room.holder, sizeof room.holder, "%s", facts.name);
    return room;
}

char *device_take_notice(device *self) {
    return self->gpu ? self->gpu->take_notice(self) : NULL;
}

void device_pin(device *self, const void *host, int64_t bytes, bool read_only) {
    if (self->gpu)
        self->gpu->pin(self, host, bytes, read_only);
}

void *device_host_take(device *self, int64_t bytes) {
    return self->gpu ? self->gpu->host_take(self, bytes) : allocate(1, (size_t)bytes);
}

void device_host_release(device *self, void *host) {
    if (self->gpu)
        self->gpu->host_release(self, host);
    else
        free(host);
}
