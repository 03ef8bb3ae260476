#include "parallel/process_group.h"

#include "parallel/bridge.h"
#include "parallel/nccl.h"
#include "parallel/slots.h"

/* This deadline applies only in calls that every rank is known to have reached. */
static const double NCCL_PATIENCE_SECONDS = 300;

struct process_group {
    device *on;
    slots slots;
    nccl_group *nccl;          /* or NULL */
    process_group *near, *far; /* of a nest */
};

int64_t process_group_shared_bytes(int size) {
    return size > 1 ? slots_shared_bytes(size) : 0;
}

process_group *process_group_new(device *on, process_group_settings settings) {
    if (settings.size == 1)
        return NULL;
    CHECK(on->counting || settings.shared || settings.bridge);
    process_group *self = NEW(process_group);
    *self = (process_group){on, .slots = {.settings = settings}};
    return self;
}

process_group *process_group_nest(process_group *near, process_group *far) {
    process_group *self = NEW(process_group);
    *self = (process_group){far->on, .slots = {.settings = far->slots.settings}, .near = near, .far = far};
    self->slots.settings.rank = process_group_rank(near) * process_group_size(far) + process_group_rank(far);
    self->slots.settings.size = process_group_size(near) * process_group_size(far);
    return self;
}

static void attend_to_nccl(void *context) {
    const process_group_settings *settings = context;
    if (settings->attend)
        settings->attend(settings->context, -1);
}

bool process_group_use_nccl(process_group *self, bool shares_gpu, error *err) {
    if (!self)
        return true;
    self->nccl = nccl_new(self->on, (nccl_settings){process_group_rank(self), process_group_size(self), shares_gpu,
                                                    NCCL_PATIENCE_SECONDS, attend_to_nccl, &self->slots.settings});
    nccl_id own = {""}, *all = NEW_ARRAY(nccl_id, process_group_size(self));
    bool ok = process_group_rank(self) > 0 || nccl_make_id(self->nccl, &own, err);
    if (ok)
        all_gather_host(self, &own, all, sizeof own);
    ok = ok && nccl_join(self->nccl, all[0].text, err);
    free(all);
    return ok;
}

void process_group_free(process_group *self) {
    error ignored; /* nothing is under way */
    if (self && self->nccl)
        nccl_free(self->nccl, &ignored);
    free(self);
}

int process_group_rank(const process_group *self) {
    return self ? self->slots.settings.rank : 0;
}

int process_group_size(const process_group *self) {
    return self ? self->slots.settings.size : 1;
}

double process_group_waited_seconds(const process_group *self) {
    return self ? self->slots.waited_seconds + process_group_waited_seconds(self->near) +
                      process_group_waited_seconds(self->far)
                : 0;
}

/* One call's operands. */
typedef struct {
    process_group *process_group;
    device *apart; /* the device that holds `from` and `to`; NULL if they are host memory */
    const char *from;
    char *to;
    int64_t count;
    dtype type, rounding; /* of a sum: as stored, and what it is rounded to */
} transfer;

static void copy_out(const transfer *t, void *slot, const void *from, int64_t bytes) {
    if (t->apart)
        device_read(t->apart, slot, from, bytes);
    else
        memcpy(slot, from, (size_t)bytes);
}

static void copy_in(const transfer *t, void *to, const void *host, int64_t bytes) {
    if (t->apart)
        device_write(t->apart, to, host, bytes);
    else
        memcpy(to, host, (size_t)bytes);
}

/* `out` may be the first or the second part. */
static void add_parts(const float *const *parts, int part_count, int64_t count, float *out) {
    for (int part = 1; part < part_count; part++) {
        const float *so_far = part == 1 ? parts[0] : out, *next = parts[part];
#pragma omp simd
        for (int64_t i = 0; i < count; i++)
            out[i] = so_far[i] + next[i];
    }
}

/* Stores the sum of some elements at `to`. It works in the cache, and reads a run of every part before it writes. */
static void store_sum(const transfer *t, const char *const *parts, int64_t count, char *to) {
    enum { RUN = 2048 };
    const int size = process_group_size(t->process_group);
    float sum[RUN], wide[RUN];
    for (int64_t at = 0; at < count; at += RUN) {
        const int64_t run = MIN(RUN, count - at);
        const float *floats[size];
        for (int rank = 0; rank < size; rank++) {
            floats[rank] = dtype_at(t->type, parts[rank], at);
            if (t->type == DTYPE_F32)
                continue;
            dtype_widen(t->type, floats[rank], rank ? wide : sum, run);
            add_parts((const float *[]){sum, wide}, rank ? 2 : 1, run, sum);
        }
        if (t->type == DTYPE_F32)
            add_parts(floats, size, run, sum);
        if (t->rounding != DTYPE_F32)
            dtype_narrow(t->rounding, sum, wide, run);
        if (t->rounding != t->type)
            dtype_widen(t->rounding, wide, sum, run);
        copy_in(t, dtype_at(t->type, to, at), t->type == DTYPE_F32 ? sum : wide, dtype_bytes(t->type, run));
    }
}

static void write_own(const void *context, int64_t first, int64_t count, char *slot) {
    const transfer *t = context;
    copy_out(t, slot, t->from + first, count);
}

static void read_sum(const void *context, int64_t first, int64_t count, const char *const *slot_of_rank) {
    const transfer *t = context;
    store_sum(t, slot_of_rank, dtype_elements(t->type, count), t->to + first);
}

static void read_gathered(const void *context, int64_t first, int64_t count, const char *const *slot_of_rank) {
    const transfer *t = context;
    for (int rank = 0; rank < process_group_size(t->process_group); rank++)
        if (t->to + rank * t->count != t->from)
            copy_in(t, t->to + rank * t->count + first, slot_of_rank[rank], count);
}

/* A slot has a row for each rank. In host memory, a rank's own row is not copied. */
static void write_rows(const void *context, int64_t first, int64_t count, char *slot) {
    const transfer *t = context;
    for (int rank = 0; rank < process_group_size(t->process_group); rank++)
        if (t->apart || rank != process_group_rank(t->process_group))
            copy_out(t, slot + rank * count, t->from + rank * t->count + first, count);
}

static void read_row_sum(const void *context, int64_t first, int64_t count, const char *const *slot_of_rank) {
    const transfer *t = context;
    const int own = process_group_rank(t->process_group);
    const char *parts[process_group_size(t->process_group)];
    for (int rank = 0; rank < process_group_size(t->process_group); rank++)
        parts[rank] = !t->apart && rank == own ? t->from + own * t->count + first : slot_of_rank[rank] + own * count;
    store_sum(t, parts, count / (int64_t)sizeof(float), t->to + first);
}

static void exchange(process_group *self, const slot_exchange *job, bool by_rows) {
    if (self->slots.settings.bridge)
        self->slots.waited_seconds += bridge_exchange(self->slots.settings.bridge, job, by_rows);
    else
        slots_exchange(&self->slots, job);
}

static void run(process_group *self, device_stream stream, nccl_call call, dtype rounding);

/* The rows of this rank and of the same local rank on the other hosts lie side by side. */
static void run_nested(process_group *self, device_stream stream, nccl_call call, dtype rounding) {
    const int64_t wide = call.count * process_group_size(self->far);
    const bool gathers = call.kind == NCCL_GATHER;
    char *rows = dtype_at(call.type, gathers ? call.to : call.from, process_group_rank(self->near) * wide);
    CHECK(call.kind != NCCL_SUM);
    if (self->near && !gathers)
        run(self->near, stream, (nccl_call){call.kind, call.type, call.from, rows, wide}, rounding);
    run(self->far, stream,
        (nccl_call){call.kind, call.type, gathers ? call.from : rows, gathers ? rows : call.to, call.count}, rounding);
    if (self->near && gathers)
        run(self->near, stream, (nccl_call){call.kind, call.type, rows, call.to, wide}, rounding);
}

static void run(process_group *self, device_stream stream, nccl_call call, dtype rounding) {
    device *on = self->on;
    error err;
    if (on->counting || call.count == 0)
        return;
    if (self->nccl) {
        if (!nccl_queue(self->nccl, stream, &call, &err))
            die("%s", err.text);
        return;
    }
    if (self->far) {
        run_nested(self, stream, call, rounding);
        return;
    }
    const transfer t = {self,    on->traits.has_own_memory ? on : NULL, call.from,
                        call.to, dtype_bytes(call.type, call.count),    call.type,
                        rounding};
    slot_exchange job = {t.count, SLOT_BYTES, write_own, call.kind == NCCL_SUM ? read_sum : read_gathered, &t};
    if (call.kind == NCCL_SCATTER_SUMS)
        job = (slot_exchange){t.count, SLOT_BYTES / process_group_size(self) / 64 * INT64_C(64), write_rows,
                              read_row_sum, &t};
    if (stream != STREAM_MAIN) /* where the copies go */
        device_order(on, stream, STREAM_MAIN);
    exchange(self, &job, call.kind == NCCL_SCATTER_SUMS);
    if (stream != STREAM_MAIN)
        device_order(on, STREAM_MAIN, stream);
}

void all_reduce_activations(process_group *self, activation *x, int64_t count) {
    if (self)
        run(self, STREAM_MAIN, (nccl_call){NCCL_SUM, self->on->activation_type, x, x, count},
            self->on->settings.precision.activations);
}

void all_reduce_floats(process_group *self, float *x, int64_t count) {
    if (self)
        run(self, STREAM_MAIN, (nccl_call){NCCL_SUM, DTYPE_F32, x, x, count}, DTYPE_F32);
}

void all_gather(process_group *self, device_stream stream, const void *own, void *all, int64_t bytes) {
    CHECK(self && bytes % 2 == 0);
    run(self, stream, (nccl_call){NCCL_GATHER, DTYPE_F16, own, all, bytes / 2}, DTYPE_F16);
}

void reduce_scatter(process_group *self, device_stream stream, const float *all, float *own, int64_t count) {
    CHECK(self);
    run(self, stream, (nccl_call){NCCL_SCATTER_SUMS, DTYPE_F32, all, own, count}, DTYPE_F32);
}

void process_group_wait(process_group *self) {
    error err;
    if (!self || !self->nccl)
        return;
    device_order(self->on, STREAM_MAIN, STREAM_REDUCE);
    if (!nccl_wait(self->nccl, &err))
        die("%s", err.text);
}

void all_gather_host(process_group *self, const void *own, void *all, int64_t bytes) {
    const transfer t = {self, NULL, own, all, .count = bytes};
    if (self && self->far) {
        char *rows = t.to + (int64_t)process_group_rank(self->near) * process_group_size(self->far) * bytes;
        all_gather_host(self->far, own, rows, bytes);
        all_gather_host(self->near, rows, all, process_group_size(self->far) * bytes);
    } else if (self && !self->on->counting) {
        exchange(self, &(slot_exchange){bytes, SLOT_BYTES, write_own, read_gathered, &t}, false);
    } else {
        for (int rank = 0; rank < process_group_size(self); rank++)
            memmove(t.to + rank * bytes, own, (size_t)bytes);
    }
}
