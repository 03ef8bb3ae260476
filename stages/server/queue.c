#include "queue.h"

void queue_init(call_queue *self, int64_t slots) {
    *self = (call_queue){0};
    for (int64_t i = 0; i < slots; i++)
        PUSH(&self->slots, (call_slot){0});
}

static bool slot_is_of(const call_slot *slot, const link_caller *caller) {
    return slot->state != SLOT_FREE && callers_equal(&slot->caller, caller);
}

static int64_t held_by(const call_queue *self, const link_caller *caller) {
    int64_t held = 0;
    EACH (each, &self->slots)
        held += slot_is_of(each, caller);
    return held;
}

call_slot *queue_find_slot(call_queue *self, const link_caller *caller) {
    EACH (each, &self->slots)
        if (each->state == SLOT_FREE)
            return each;
    call_slot *found = NULL;
    int64_t most = held_by(self, caller) + 2;
    EACH (each, &self->slots) {
        const int64_t held = held_by(self, &each->caller);
        if (each->state == SLOT_WORKING || each->state == SLOT_ANSWERED || held < most)
            continue;
        if (!found || held > most || each->turn > found->turn)
            found = each;
        most = held;
    }
    return found;
}

call_slot *queue_find_stalled(call_queue *self, const link_caller *caller, double now) {
    call_slot *found = NULL;
    double earliest = now;
    EACH (each, &self->slots) {
        const double due =
            each->start_time + QUEUE_GRACE_SECONDS + (double)each->body.filled / QUEUE_LEAST_BYTES_A_SECOND;
        if (each->state == SLOT_RECEIVING && due < earliest) {
            found = each;
            earliest = due;
        }
    }
    return held_by(self, caller) ? NULL : found;
}

void queue_admit(call_queue *self, call_slot *slot, const link_caller *caller, int64_t number,
                 const call_shape *shape) {
    CHECK(slot->state == SLOT_FREE);
    int64_t turn = self->turn;
    EACH (each, &self->slots)
        turn = slot_is_of(each, caller) ? MAX(turn, each->turn) : turn;
    *slot = (call_slot){SLOT_RECEIVING, *caller,          .number = number,
                        *shape,         .turn = turn + 1, .body = call_body_new(call_body_bytes(shape))};
}

void queue_release(call_slot *slot) {
    free(slot->body.bytes);
    *slot = (call_slot){0};
}

call_slot *queue_find(call_queue *self, const link_caller *caller, int64_t number, slot_state state) {
    EACH (each, &self->slots)
        if (each->state == state && each->number == number && slot_is_of(each, caller))
            return each;
    return NULL;
}

call_slot *queue_start_next(call_queue *self) {
    call_slot *next = NULL;
    EACH (each, &self->slots)
        if (each->state == SLOT_WAITING && (!next || each->turn < next->turn))
            next = each;
    if (next) {
        next->state = SLOT_WORKING;
        self->turn = MAX(self->turn, next->turn);
    }
    return next;
}

void queue_answer(call_slot *slot, call_body answer, double flops) {
    CHECK(slot->state == SLOT_WORKING);
    free(slot->body.bytes);
    slot->body = answer;
    slot->flops = flops;
    slot->state = SLOT_ANSWERED;
}

bool queue_is_callers_first(const call_queue *self, const call_slot *slot) {
    for (const call_slot *earlier = self->slots.items; earlier < slot; earlier++)
        if (slot_is_of(earlier, &slot->caller))
            return false;
    return slot->state != SLOT_FREE;
}

queue_view queue_seen_by(const call_queue *self, const link_caller *caller) {
    queue_view view = {0};
    int64_t callers = 1;
    EACH (each, &self->slots) {
        if (slot_is_of(each, caller)) {
            view.unanswered += each->state != SLOT_SENT;
            continue;
        }
        callers += queue_is_callers_first(self, each);
        view.work += each->state != SLOT_FREE && each->state < SLOT_ANSWERED ? call_work(&each->shape) : 0;
    }
    view.window = MAX((int64_t)self->slots.count / callers, 1);
    return view;
}
