#include "unacked_replies.h"

/* No answer counts for less than this part of the bound, which keeps the list short. */
enum { SMALLEST_PART = 1024 };

void unacked_replies_add(unacked_replies *self, const call_slot *sent) {
    const int64_t bytes = MAX(call_answer_bytes(&sent->shape), self->bound_bytes / SMALLEST_PART);
    PUSH(&self->pending, (unacked_reply){sent->caller, sent->connection, sent->number, bytes});
}

bool unacked_replies_acknowledge(unacked_replies *self, const link_caller *caller, int64_t number) {
    EACH (each, &self->pending) {
        if (each->number == number && callers_equal(&each->caller, caller)) {
            *each = self->pending.items[--self->pending.count];
            return true;
        }
    }
    return false;
}

void unacked_replies_drop_connection(unacked_replies *self, int connection) {
    size_t kept = 0;
    EACH (each, &self->pending)
        if (each->connection != connection)
            self->pending.items[kept++] = *each;
    self->pending.count = kept;
}

bool unacked_replies_allow_call(const unacked_replies *self, const link_caller *caller) {
    int64_t bytes = 0;
    bool has_pending = false;
    EACH (each, &self->pending) {
        bytes += each->bytes;
        has_pending |= callers_equal(&each->caller, caller);
    }
    return bytes < self->bound_bytes * (has_pending ? 1 : UNACKED_REPLIES_HARD_FACTOR);
}
