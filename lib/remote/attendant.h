/* A thread that attends to a stage's links while its main thread computes. The two share data under one lock. The stage
 * itself is the main thread's, so the attendant leaves its records for that one to send. */
#pragma once

#include "wire/stage.h"

typedef struct {
    stage *owner;
    /* Runs under the lock, at least every ATTENDANT_TICK_SECONDS, and lists what it wants to be woken by. */
    void (*attend)(void *context, poll_list *wakers);
    /* Runs under the lock, on the main thread: the stage's table for `status`. */
    json_t *(*table)(void *context);
    void *context;

    pthread_mutex_t lock;
    int bell, news; /* eventfds, that wake the attendant and the main thread */
    json_t *records;
    double table_time;
} attendant;

#define ATTENDANT_TICK_SECONDS 0.1

/* The first four fields are set. The thread lasts as long as the process. */
void attendant_start(attendant *self);

/* On the main thread, around each use of what is shared. The second wakes the attendant if something has `changed`. */
void attendant_enter(attendant *self);
void attendant_leave(attendant *self, bool changed);
/* On the main thread, outside those two: sleeps until the attendant has news, as stage_wait does, and passes on its
 * records and the table. */
void attendant_wait(attendant *self, double seconds);

/* Under the lock. */
void attendant_tell(attendant *self);
void attendant_record(attendant *self, const char *event, json_t *fields); /* takes over the fields */
void attendant_warn(attendant *self, const char *format, ...) PRINTF_LIKE(2);
