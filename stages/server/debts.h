/* Answers that have lost their place in the queue without a receipt. ZeroMQ may still hold them, so they count until
 * the receipt comes or the connection closes. No I/O and no clock. */
#pragma once

#include "queue.h"

enum { DEBTS_HARD_FACTOR = 2 };

typedef struct {
    link_caller caller;
    int connection;
    int64_t number, bytes;
} debt;

typedef struct {
    int64_t bound_bytes; /* at which debtors may not call; at DEBTS_HARD_FACTOR times as much, nobody may */
    VECTOR(debt) owed;
} debts;

void debts_add(debts *self, const call_slot *sent);
/* Returns whether that answer was owed for. */
bool debts_settle(debts *self, const link_caller *caller, int64_t number);
void debts_drop_connection(debts *self, int connection);
bool debts_allow_call(const debts *self, const link_caller *caller);
