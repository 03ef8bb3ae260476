#include "parallel/slots.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

/* A rank writes one round ahead of the round that it reads. So when it writes round n, every rank has posted round
 * n - 2, and has therefore read round n - 4. That round's slot is free, and no rank has to report what it has read. */
enum { SLOTS = 4 };

/* Spinning for this long costs less than sleeping and waking up. */
static const double SPIN_SECONDS = 20e-6;

typedef struct {
    _Alignas(64) _Atomic uint32_t posted; /* rounds */
    _Atomic uint32_t sleeping;
    _Alignas(64) char slots[SLOTS][SLOT_BYTES];
} rank_state;

int64_t slots_shared_bytes(int size) {
    return size * (int64_t)sizeof(rank_state);
}

static rank_state *state_of(const slots *self, int rank) {
    return (rank_state *)self->settings.shared + rank;
}

static void post(slots *self, uint32_t round) {
    rank_state *own = state_of(self, self->settings.rank);
    own->posted = round + 1;
    bool wakes = false;
    for (int rank = 0; rank < self->settings.size; rank++)
        wakes |= state_of(self, rank)->sleeping;
    if (wakes)
        syscall(SYS_futex, &own->posted, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static bool has_posted(uint32_t posted, uint32_t round) {
    return (int32_t)(posted - round) > 0; /* the count wraps */
}

static void await(slots *self, int rank, uint32_t round) {
    rank_state *other = state_of(self, rank);
    if (has_posted(other->posted, round))
        return;
    const process_group_settings *settings = &self->settings;
    const struct timespec nap = {.tv_nsec = 100000000};
    const double start = clock_seconds();
    while (!has_posted(other->posted, round) && clock_seconds() - start < SPIN_SECONDS)
        __builtin_ia32_pause();
    bool attended = false;
    state_of(self, settings->rank)->sleeping = true;
    for (uint32_t seen; !has_posted(seen = other->posted, round);) {
        if (syscall(SYS_futex, &other->posted, FUTEX_WAIT, seen, &nap, NULL, 0) == 0 || !settings->attend ||
            has_posted(other->posted, round))
            continue;
        settings->attend(settings->context, rank);
        attended = true;
    }
    state_of(self, settings->rank)->sleeping = false;
    if (attended)
        settings->attend(settings->context, -1);
    self->waited_seconds += clock_seconds() - start;
}

static void write_piece(slots *self, const slot_exchange *job, int64_t first, uint32_t round) {
    job->write(job->context, first, MIN(job->piece, job->count - first),
               state_of(self, self->settings.rank)->slots[round % SLOTS]);
    post(self, round);
}

void slots_exchange(slots *self, const slot_exchange *job) {
    const char *slot_of_rank[self->settings.size];
    for (int64_t first = 0; first < job->count; first += job->piece, self->round++) {
        if (first == 0)
            write_piece(self, job, first, self->round);
        if (first + job->piece < job->count)
            write_piece(self, job, first + job->piece, self->round + 1);
        for (int rank = 0; rank < self->settings.size; rank++) {
            await(self, rank, self->round);
            slot_of_rank[rank] = state_of(self, rank)->slots[self->round % SLOTS];
        }
        job->read(job->context, first, MIN(job->piece, job->count - first), slot_of_rank);
    }
}
