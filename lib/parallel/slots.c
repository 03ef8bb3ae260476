#include "parallel/slots.h"

#include <limits.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/clock.h"

/* A member writes one round ahead of the one that it reads. So when it writes round n, all have posted n - 2 and have
 * therefore read n - 4: that slot is free, with no word about reading. */
enum { SLOTS = 4 };

/* Less than a sleep and a wake-up cost. */
static const double SPIN_SECONDS = 20e-6;

typedef struct {
    _Alignas(64) _Atomic uint32_t posted; /* rounds */
    _Atomic uint32_t sleeping;
    _Alignas(64) char slots[SLOTS][SLOT_BYTES];
} member;

int64_t slots_shared_bytes(int size) {
    return size * (int64_t)sizeof(member);
}

static member *member_at(const slots *self, int rank) {
    return (member *)self->settings.shared + rank;
}

static void post(slots *self, uint32_t round) {
    member *own = member_at(self, self->settings.rank);
    own->posted = round + 1;
    bool wakes = false;
    for (int rank = 0; rank < self->settings.size; rank++)
        wakes |= member_at(self, rank)->sleeping;
    if (wakes)
        syscall(SYS_futex, &own->posted, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

static bool has_posted(uint32_t posted, uint32_t round) {
    return (int32_t)(posted - round) > 0; /* the count wraps */
}

static void await(slots *self, int rank, uint32_t round) {
    member *peer = member_at(self, rank);
    if (has_posted(peer->posted, round))
        return;
    const process_group_settings *settings = &self->settings;
    const struct timespec nap = {.tv_nsec = 100000000};
    const double start = clock_seconds();
    while (!has_posted(peer->posted, round) && clock_seconds() - start < SPIN_SECONDS)
        __builtin_ia32_pause();
    bool attended = false;
    member_at(self, settings->rank)->sleeping = true;
    for (uint32_t seen; !has_posted(seen = peer->posted, round);) {
        if (syscall(SYS_futex, &peer->posted, FUTEX_WAIT, seen, &nap, NULL, 0) == 0 || !settings->attend ||
            has_posted(peer->posted, round))
            continue;
        settings->attend(settings->context, rank);
        attended = true;
    }
    member_at(self, settings->rank)->sleeping = false;
    if (attended)
        settings->attend(settings->context, -1);
    self->waited_seconds += clock_seconds() - start;
}

static void write_piece(slots *self, const slot_exchange *job, int64_t first, uint32_t round) {
    job->write(job->context, first, MIN(job->piece, job->count - first),
               member_at(self, self->settings.rank)->slots[round % SLOTS]);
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
            slot_of_rank[rank] = member_at(self, rank)->slots[self->round % SLOTS];
        }
        job->read(job->context, first, MIN(job->piece, job->count - first), slot_of_rank);
    }
}
