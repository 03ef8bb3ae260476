/* A thread that serves a stage's sockets while its main thread computes. The two share data under one lock. Only the
 * main thread may use the stage, so the I/O thread queues its records, and the main thread sends them. */
#pragma once

#include "wire/stage.h"

typedef struct {
    stage *owner;
    /* Runs under the lock, at least every IO_THREAD_TICK_SECONDS, and lists the sockets to wait on next. */
    void (*poll)(void *context, poll_list *polled);
    /* Runs under the lock, on the main thread: the stage's table for `status`. */
    json_t *(*table)(void *context);
    void *context;

    pthread_mutex_t lock;
    int wake_io, wake_main; /* eventfds */
    json_t *records;
    double table_time;
} io_thread;

#define IO_THREAD_TICK_SECONDS 0.1

/* Set the first four fields before this. The thread lasts as long as the process. */
void io_thread_start(io_thread *self);

/* On the main thread, around each use of what is shared. Unlocking wakes the I/O thread if something has `changed`. */
void io_thread_lock(io_thread *self);
void io_thread_unlock(io_thread *self, bool changed);
/* On the main thread, without the lock: sleeps as stage_wait does until the I/O thread wakes it, and then sends the
 * queued records and the table. */
void io_thread_wait(io_thread *self, double seconds);

/* Under the lock. */
void io_thread_wake_main(io_thread *self);
void io_thread_record(io_thread *self, const char *event, json_t *fields); /* takes over the fields */
void io_thread_warn(io_thread *self, const char *format, ...) PRINTF_LIKE(2);
