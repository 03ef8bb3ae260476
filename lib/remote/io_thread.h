/* A thread that attends to a stage's links while its main thread computes. The two share data under one lock. The stage
 * itself is the main thread's, so the I/O thread leaves its records for that one to send. */
#pragma once

#include "wire/stage.h"

typedef struct {
    stage *owner;
    /* Runs under the lock, at least every IO_THREAD_TICK_SECONDS, and lists what it wants to be woken by. */
    void (*attend)(void *context, poll_list *wakers);
    /* Runs under the lock, on the main thread: the stage's table for `status`. */
    json_t *(*table)(void *context);
    void *context;

    pthread_mutex_t lock;
    int bell, news; /* eventfds, that wake the I/O thread and the main thread */
    json_t *records;
    double table_time;
} io_thread;

#define IO_THREAD_TICK_SECONDS 0.1

/* The first four fields are set. The thread lasts as long as the process. */
void io_thread_start(io_thread *self);

/* On the main thread, around each use of what is shared. The second wakes the I/O thread if something has `changed`. */
void io_thread_lock(io_thread *self);
void io_thread_unlock(io_thread *self, bool changed);
/* On the main thread, outside those two: sleeps until the I/O thread has news, as stage_wait does, and passes on its
 * records and the table. */
void io_thread_wait(io_thread *self, double seconds);

/* Under the lock. */
void io_thread_tell(io_thread *self);
void io_thread_record(io_thread *self, const char *event, json_t *fields); /* takes over the fields */
void io_thread_warn(io_thread *self, const char *format, ...) PRINTF_LIKE(2);
