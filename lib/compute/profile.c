#include "compute/profile.h"

#include "base/clock.h"

#define NUMBER(name) NUMBER_##name,
enum { KERNELS(NUMBER) KERNEL_COUNT };

typedef struct {
    int kernel;
    kernel_path path;
    slow_path *slow;
    bool prepared;
    stream_mark *start, *end; /* on a GPU */
    double seconds;           /* on a CPU */
} timed_call;

struct profile {
    kernel_table untimed;
    VECTOR(timed_call) calls;
};

static timed_call begin_call(device *on, int kernel) {
    on->paths.last = PATH_COUNT;
    on->paths.last_slow = NULL;
    on->paths.last_prepared = false;
    return (timed_call){kernel, .start = device_is_asynchronous(on) ? device_mark(on, STREAM_MAIN) : NULL,
                        .seconds = clock_seconds()};
}

static void end_call(device *on, timed_call call) {
    call.seconds = clock_seconds() - call.seconds;
    call.end = device_is_asynchronous(on) ? device_mark(on, STREAM_MAIN) : NULL;
    call.path = on->paths.last;
    call.slow = on->paths.last_slow;
    call.prepared = on->paths.last_prepared;
    PUSH(&on->profile->calls, call);
}

#define TIMED_KERNEL(name)                                          \
    static void timed_##name(device *on, const name##_args *args) { \
        const timed_call call = begin_call(on, NUMBER_##name);      \
        on->profile->untimed.name(on, args);                        \
        end_call(on, call);                                         \
    }
KERNELS(TIMED_KERNEL)

void profile_begin(device *on) {
    CHECK(!on->profile);
    on->profile = NEW(struct profile);
    on->profile->untimed = on->kernels;
#define REPLACE(name) on->kernels.name = timed_##name;
    KERNELS(REPLACE)
}

static void read_marks(device *on, timed_call *call) {
    call->seconds = device_mark_seconds(on, call->start, call->end);
    device_mark_release(on, call->start);
    device_mark_release(on, call->end);
}

static int longest_first(const void *a, const void *b) {
    const double x = ((const profile_row *)a)->seconds, y = ((const profile_row *)b)->seconds;
    return (x < y) - (x > y);
}

static profile_table tabulate(const struct profile *self, path_log *paths) {
#define NAME(name) #name,
    static const char *const names[] = {KERNELS(NAME)};
    profile_row usual[KERNEL_COUNT][PATH_COUNT + 1] = {0}, all[KERNEL_COUNT][PATH_COUNT + 1] = {0};
    EACH (call, &self->calls) {
        usual[call->kernel][call->path].calls += !call->prepared;
        usual[call->kernel][call->path].seconds += call->prepared ? 0 : call->seconds;
    }
    for (int i = 0; i < paths->slow_count; i++)
        paths->slow[i].seconds = 0;
    profile_table table = {0};
    EACH (call, &self->calls) {
        const profile_row *like = &usual[call->kernel][call->path];
        const double seconds = call->prepared ? like->seconds / (double)MAX(like->calls, 1) : call->seconds;
        profile_row *row = &all[call->kernel][call->path];
        *row = (profile_row){names[call->kernel], call->path, row->calls + 1, row->seconds + seconds};
        table.seconds += seconds;
        if (call->slow)
            call->slow->seconds += seconds;
    }
    for (int kernel = 0; kernel < KERNEL_COUNT; kernel++)
        for (int path = 0; path <= PATH_COUNT; path++)
            if (all[kernel][path].calls)
                PUSH(&table.rows, all[kernel][path]);
    if (table.rows.count)
        qsort(table.rows.items, table.rows.count, sizeof *table.rows.items, longest_first);
    return table;
}

profile_table profile_end(device *on) {
    struct profile *self = on->profile;
    device_wait(on, STREAM_MAIN);
    EACH (call, &self->calls)
        if (device_is_asynchronous(on))
            read_marks(on, call);
    const profile_table table = tabulate(self, &on->paths);
    on->kernels = self->untimed;
    on->profile = NULL;
    free(self->calls.items);
    free(self);
    return table;
}
