/* Answers that have lost their place in the queue without a receipt. ZeroMQ may still hold them, so they count until
 * the receipt comes or the connection closes. No I/O and no clock. */
#pragma once

#include "queue.h"

enum { UNACKED_REPLIES_HARD_FACTOR = 2 };

typedef struct {
    link_caller caller;
    int connection;
    int64_t number, bytes;
} debt;

typedef struct {
    int64_t bound_bytes; /* at which debtors may not call; at UNACKED_REPLIES_HARD_FACTOR times as much, nobody may */
    VECTOR(debt) owed;
} unacked_replies;

void unacked_replies_add(unacked_replies *self, const call_slot *sent);
/* Returns whether that answer was owed for. */
bool unacked_replies_settle(unacked_replies *self, const link_caller *caller, int64_t number);
void unacked_replies_drop_connection(unacked_replies *self, int connection);
bool unacked_replies_allow_call(const unacked_replies *self, const link_caller *caller);
