#include "parallel/team.h"

#include "parallel/bridge.h"
#include "parallel/nccl.h"
#include "parallel/slots.h"

/* It runs only in calls that every member is known to have reached. */
static const double NCCL_PATIENCE_SECONDS = 300;

struct team {
    device *on;
    slots slots;
    nccl_group *nccl; /* or NULL */
    team *near, *far; /* of a nest */
};

int64_t team_shared_bytes(int size) {
    return size > 1 ? slots_shared_bytes(size) : 0;
}

team *team_new(device *on, team_settings settings) {
    if (settings.size == 1)
        return NULL;
    CHECK(on->counting || settings.shared || settings.bridge);
    team *self = NEW(team);
    *self = (team){on, .slots = {.settings = settings}};
    return self;
}

team *team_nest(team *near, team *far) {
    team *self = NEW(team);
    *self = (team){far->on, .slots = {.settings = far->slots.settings}, .near = near, .far = far};
    self->slots.settings.rank = team_rank(near) * team_size(far) + team_rank(far);
    self->slots.settings.size = team_size(near) * team_size(far);
    return self;
}

static void attend_to_nccl(void *context) {
    const team_settings *settings = context;
    if (settings->attend)
        settings->attend(settings->context, -1);
}

bool team_use_nccl(team *self, bool shares_gpu, error *err) {
    if (!self)
        return true;
    self->nccl = nccl_new(self->on, (nccl_settings){team_rank(self), team_size(self), shares_gpu, NCCL_PATIENCE_SECONDS,
                                                    attend_to_nccl, &self->slots.settings});
    nccl_id own = {""}, *all = NEW_ARRAY(nccl_id, team_size(self));
    bool ok = team_rank(self) > 0 || nccl_make_id(self->nccl, &own, err);
    if (ok)
        team_gather_host(self, &own, all, sizeof own);
    ok = ok && nccl_join(self->nccl, all[0].text, err);
    free(all);
    return ok;
}

void team_free(team *self) {
    error ignored; /* nothing is under way */
    if (self && self->nccl)
        nccl_free(self->nccl, &ignored);
    free(self);
}

int team_rank(const team *self) {
    return self ? self->slots.settings.rank : 0;
}

int team_size(const team *self) {
    return self ? self->slots.settings.size : 1;
}

double team_waited_seconds(const team *self) {
    return self ? self->slots.waited_seconds + team_waited_seconds(self->near) + team_waited_seconds(self->far) : 0;
}

/* One call's operands. */
typedef struct {
    team *team;
    device *gpu; /* NULL if they lie in host memory */
    const char *from;
    char *to;
    int64_t count;
    dtype type, precision; /* of a sum: as stored, and what it is rounded to */
} transfer;

static void copy_out(const transfer *t, void *slot, const void *from, int64_t bytes) {
    if (t->gpu)
        device_read(t->gpu, slot, from, bytes);
    else
        memcpy(slot, from, (size_t)bytes);
}

static void copy_in(const transfer *t, void *to, const void *host, int64_t bytes) {
    if (t->gpu)
        device_write(t->gpu, to, host, bytes);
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
    const int size = team_size(t->team);
    const int64_t unit = dtype_bytes(t->type);
    float sum[RUN], wide[RUN];
    for (int64_t at = 0; at < count; at += RUN) {
        const int64_t run = MIN(RUN, count - at);
        const float *floats[size];
        for (int rank = 0; rank < size; rank++) {
            floats[rank] = (const float *)(parts[rank] + at * unit);
            if (t->type == DTYPE_F32)
                continue;
            dtype_widen(t->type, floats[rank], rank ? wide : sum, run);
            add_parts((const float *[]){sum, wide}, rank ? 2 : 1, run, sum);
        }
        if (t->type == DTYPE_F32)
            add_parts(floats, size, run, sum);
        if (t->precision != DTYPE_F32)
            dtype_narrow(t->precision, sum, wide, run);
        if (t->precision != t->type)
            dtype_widen(t->precision, wide, sum, run);
        copy_in(t, to + at * unit, t->type == DTYPE_F32 ? sum : wide, run * unit);
    }
}

static void write_own(const void *context, int64_t first, int64_t count, char *slot) {
    const transfer *t = context;
    copy_out(t, slot, t->from + first, count);
}

static void read_sum(const void *context, int64_t first, int64_t count, const char *const *slot_of_rank) {
    const transfer *t = context;
    store_sum(t, slot_of_rank, count / dtype_bytes(t->type), t->to + first);
}

static void read_gathered(const void *context, int64_t first, int64_t count, const char *const *slot_of_rank) {
    const transfer *t = context;
    for (int rank = 0; rank < team_size(t->team); rank++)
        if (t->to + rank * t->count != t->from)
            copy_in(t, t->to + rank * t->count + first, slot_of_rank[rank], count);
}

/* A slot has a row for each rank. On the host a member's own stays where it is. */
static void write_rows(const void *context, int64_t first, int64_t count, char *slot) {
    const transfer *t = context;
    for (int rank = 0; rank < team_size(t->team); rank++)
        if (t->gpu || rank != team_rank(t->team))
            copy_out(t, slot + rank * count, t->from + rank * t->count + first, count);
}

static void read_row_sum(const void *context, int64_t first, int64_t count, const char *const *slot_of_rank) {
    const transfer *t = context;
    const int own = team_rank(t->team);
    const char *parts[team_size(t->team)];
    for (int rank = 0; rank < team_size(t->team); rank++)
        parts[rank] = !t->gpu && rank == own ? t->from + own * t->count + first : slot_of_rank[rank] + own * count;
    store_sum(t, parts, count / (int64_t)sizeof(float), t->to + first);
}

static void exchange(team *self, const slot_exchange *job, bool by_rows) {
    if (self->slots.settings.bridge)
        self->slots.waited_seconds += bridge_exchange(self->slots.settings.bridge, job, by_rows);
    else
        slots_exchange(&self->slots, job);
}

static void run(team *self, device_stream stream, nccl_call call, dtype precision);

/* The rows of this member and its like on the other hosts lie side by side. */
static void run_nested(team *self, device_stream stream, nccl_call call, dtype precision) {
    const int64_t wide = call.count * team_size(self->far);
    const bool gathers = call.kind == NCCL_GATHER;
    char *rows = (char *)(gathers ? call.to : call.from) + team_rank(self->near) * wide * dtype_bytes(call.type);
    CHECK(call.kind != NCCL_SUM);
    if (self->near && !gathers)
        run(self->near, stream, (nccl_call){call.kind, call.type, call.from, rows, wide}, precision);
    run(self->far, stream,
        (nccl_call){call.kind, call.type, gathers ? call.from : rows, gathers ? rows : call.to, call.count}, precision);
    if (self->near && gathers)
        run(self->near, stream, (nccl_call){call.kind, call.type, rows, call.to, wide}, precision);
}

static void run(team *self, device_stream stream, nccl_call call, dtype precision) {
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
        run_nested(self, stream, call, precision);
        return;
    }
    const transfer t = {
        self, on->gpu ? on : NULL, call.from, call.to, call.count * dtype_bytes(call.type), call.type, precision};
    slot_exchange job = {t.count, SLOT_BYTES, write_own, call.kind == NCCL_SUM ? read_sum : read_gathered, &t};
    if (call.kind == NCCL_SCATTER_SUMS)
        job = (slot_exchange){t.count, SLOT_BYTES / team_size(self) / 64 * INT64_C(64), write_rows, read_row_sum, &t};
    if (stream != STREAM_MAIN) /* where the copies go */
        device_order(on, stream, STREAM_MAIN);
    exchange(self, &job, call.kind == NCCL_SCATTER_SUMS);
    if (stream != STREAM_MAIN)
        device_order(on, STREAM_MAIN, stream);
}

void team_sum_activations(team *self, activation *x, int64_t count) {
    if (self)
        run(self, STREAM_MAIN, (nccl_call){NCCL_SUM, self->on->activation_type, x, x, count},
            self->on->settings.precision);
}

void team_sum_floats(team *self, float *x, int64_t count) {
    if (self)
        run(self, STREAM_MAIN, (nccl_call){NCCL_SUM, DTYPE_F32, x, x, count}, DTYPE_F32);
}

void team_gather(team *self, device_stream stream, const void *own, void *all, int64_t bytes) {
    CHECK(self && bytes % 2 == 0);
    run(self, stream, (nccl_call){NCCL_GATHER, DTYPE_F16, own, all, bytes / 2}, DTYPE_F16);
}

void team_scatter_sums(team *self, device_stream stream, const float *all, float *own, int64_t count) {
    CHECK(self);
    run(self, stream, (nccl_call){NCCL_SCATTER_SUMS, DTYPE_F32, all, own, count}, DTYPE_F32);
}

void team_wait(team *self) {
    error err;
    if (!self || !self->nccl)
        return;
    device_order(self->on, STREAM_MAIN, STREAM_REDUCE);
    if (!nccl_wait(self->nccl, &err))
        die("%s", err.text);
}

void team_gather_host(team *self, const void *own, void *all, int64_t bytes) {
    const transfer t = {self, NULL, own, all, .count = bytes};
    if (self && self->far) {
        char *rows = t.to + (int64_t)team_rank(self->near) * team_size(self->far) * bytes;
        team_gather_host(self->far, own, rows, bytes);
        team_gather_host(self->near, rows, all, team_size(self->far) * bytes);
    } else if (self && !self->on->counting) {
        exchange(self, &(slot_exchange){bytes, SLOT_BYTES, write_own, read_gathered, &t}, false);
    } else {
        for (int rank = 0; rank < team_size(self); rank++)
            memmove(t.to + rank * bytes, own, (size_t)bytes);
    }
}
