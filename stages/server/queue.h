/* The calls that a server holds, from their first byte until their callers have the answers. There is room for a fixed
 * number, whoever calls, and that bounds the server's memory. Callers share the room equally and are served in turn.
 * No I/O and no clock. */
#pragma once

#include "remote/call.h"

enum { QUEUE_GRACE_SECONDS = 10, QUEUE_LEAST_BYTES_A_SECOND = 32 << 10 };

typedef enum { SLOT_FREE, SLOT_RECEIVING, SLOT_WAITING, SLOT_WORKING, SLOT_ANSWERED, SLOT_SENT } slot_state;

typedef struct {
    slot_state state;
    link_caller caller;
    figure address;
    int connection;
    int64_t number; /* the caller's */
    call_shape shape;
    int64_t turn;
    double start_time, time; /* of its admission, and of its last movement */
    call_body body;          /* the call's; from SLOT_ANSWERED on, the answer's */
    double flops;
} call_slot;

typedef struct {
    VECTOR(call_slot) slots;
    int64_t turn; /* of the call that was last started */
} call_queue;

void queue_init(call_queue *self, int64_t slots);

/* The slot for one more call. If none is free, it is a slot of the caller that holds most, provided that this caller
 * holds at least two fewer. Otherwise NULL. */
call_slot *queue_find_slot(call_queue *self, const link_caller *caller);
/* For a caller that holds no slot: the call that is furthest behind in sending its body, at QUEUE_LEAST_BYTES_A_SECOND
 * after QUEUE_GRACE_SECONDS. NULL if none is behind. */
call_slot *queue_find_stalled(call_queue *self, const link_caller *caller, double now);
/* Makes a free slot that caller's, SLOT_RECEIVING. */
void queue_admit(call_queue *self, call_slot *slot, const link_caller *caller, int64_t number, const call_shape *shape);
void queue_release(call_slot *slot);
call_slot *queue_find(call_queue *self, const link_caller *caller, int64_t number, slot_state state);
/* The waiting call whose turn has come, now SLOT_WORKING; or NULL. */
call_slot *queue_start_next(call_queue *self);
/* Makes it SLOT_ANSWERED, and takes over the answer in place of its body. */
void queue_answer(call_slot *slot, call_body answer, double flops);

typedef struct {
    int64_t unanswered; /* of one caller's calls */
    int64_t window;     /* its share of the room */
    double work;        /* that the others' calls still need, in tokens times layers */
} queue_view;

queue_view queue_seen_by(const call_queue *self, const link_caller *caller);

static inline bool callers_equal(const link_caller *one, const link_caller *other) {
    return one->size == other->size && memcmp(one->bytes, other->bytes, one->size) == 0;
}

/* Whether no earlier slot is the same caller's. */
bool queue_is_callers_first(const call_queue *self, const call_slot *slot);
