/* Answers that have left the queue without a receipt. ZeroMQ may still hold them in memory, so their bytes count until
 * the receipt comes or the connection closes. No I/O and no clock. */
#pragma once

#include "queue.h"

enum { UNACKED_REPLIES_HARD_FACTOR = 2 };

typedef struct {
    link_caller caller;
    int connection;
    int64_t number, bytes;
} unacked_reply;

typedef struct {
    /* From this total on, a caller with an unacknowledged reply is refused. From UNACKED_REPLIES_HARD_FACTOR times as
     * much, every caller is. */
    int64_t bound_bytes;
    VECTOR(unacked_reply) pending;
} unacked_replies;

void unacked_replies_add(unacked_replies *self, const call_slot *sent);
/* Returns whether that answer was in the list. */
bool unacked_replies_acknowledge(unacked_replies *self, const link_caller *caller, int64_t number);
void unacked_replies_drop_connection(unacked_replies *self, int connection);
bool unacked_replies_allow_call(const unacked_replies *self, const link_caller *caller);
