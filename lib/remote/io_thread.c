#include "remote/io_thread.h"

#include <stdarg.h>
#include <sys/eventfd.h>

#include "base/clock.h"
#include "wire/events.h"

enum { MOST_RECORDS = 256 };
static const double TABLE_SECONDS = 0.5;

static void *poll_for_ever(void *context) {
    io_thread *self = context;
    for (;;) {
        poll_list polled = {0};
        eventfd_read(self->wake_io, &(eventfd_t){0});
        PUSH(&polled, (zmq_pollitem_t){.fd = self->wake_io, .events = ZMQ_POLLIN});
        pthread_mutex_lock(&self->lock);
        self->poll(self->context, &polled);
        pthread_mutex_unlock(&self->lock);
        poll_list_wait(&polled, IO_THREAD_TICK_SECONDS);
    }
    return NULL;
}

void io_thread_start(io_thread *self) {
    self->wake_io = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    self->wake_main = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC);
    self->records = json_array();
    pthread_t thread;
    if (self->wake_io < 0 || self->wake_main < 0 || pthread_mutex_init(&self->lock, NULL) != 0 ||
        pthread_create(&thread, NULL, poll_for_ever, self) != 0)
        die("cannot start the thread for the network");
}

void io_thread_lock(io_thread *self) {
    pthread_mutex_lock(&self->lock);
}

void io_thread_unlock(io_thread *self, bool changed) {
    pthread_mutex_unlock(&self->lock);
    if (changed)
        eventfd_write(self->wake_io, 1);
}

/* Of a stage's processes, only the first sends records. */
static void send_record(stage *owner, const char *event, json_t *fields) {
    const char *warning = text_equal(event, "warning") ? json_get_text(fields, "message") : NULL;
    if (warning)
        text_print_line(stderr, "%s", warning);
    if (owner->rank > 0 || owner->host_rank > 0)
        return;
    if (warning)
        event_warn(owner, "%s", warning);
    else
        event_send(owner, event, json_incref(fields));
}

void io_thread_wait(io_thread *self, double seconds) {
    stage_wait(self->owner, NULL, self->wake_main, seconds);
    eventfd_read(self->wake_main, &(eventfd_t){0});
    io_thread_lock(self);
    json_t *records = self->records, *record;
    self->records = json_array();
    const bool is_due = json_array_size(records) || clock_seconds() >= self->table_time + TABLE_SECONDS;
    json_t *table = is_due && self->owner->rank == 0 ? self->table(self->context) : NULL;
    io_thread_unlock(self, false);
    if (table) {
        stage_show_table(self->owner, table);
        self->table_time = clock_seconds();
    }
    size_t index;
    json_array_foreach (records, index, record)
        send_record(self->owner, json_get_text(record, "event"), json_object_get(record, "fields"));
    json_decref(records);
}

void io_thread_wake_main(io_thread *self) {
    eventfd_write(self->wake_main, 1);
}

void io_thread_record(io_thread *self, const char *event, json_t *fields) {
    if (json_array_size(self->records) == MOST_RECORDS) /* the run is paused, or its logger is stuck */
        json_array_remove(self->records, 0);
    json_array_append_new(self->records, json_build("{ss so}", "event", event, "fields", fields));
    io_thread_wake_main(self);
}

void io_thread_warn(io_thread *self, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    io_thread_record(self, "warning", json_build("{so}", "message", json_text(text)));
}
