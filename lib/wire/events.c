#include "wire/events.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/clock.h"

struct event_sender {
    port *loggers;
    int64_t incarnation, sent;
    int64_t *written; /* by logger */
    int unsecured;    /* loggers that have not yet answered `secure` */
};

event_sender *event_sender_new(port *loggers, int64_t incarnation) {
    event_sender *sender = NEW(event_sender);
    *sender = (event_sender){loggers, incarnation, .written = NEW_ARRAY(int64_t, loggers->peer_count)};
    return sender;
}

/* Takes in the loggers' answers, and returns how many records the slowest still owes. */
static int64_t in_flight(event_sender *sender) {
    int logger;
    for (json_t *message; (message = port_receive(sender->loggers, &logger)); json_decref(message)) {
        if (message_is(message, "written"))
            message_take(message, "{sI}", "sequence", &sender->written[logger]);
        sender->unsecured -= message_is(message, "secured");
    }
    int64_t most = 0;
    for (int i = 0; i < sender->loggers->peer_count; i++)
        most = MAX(most, sender->sent - sender->written[i]);
    return most;
}

static void broadcast(event_sender *sender, json_t *message) {
    for (int i = 0; i < sender->loggers->peer_count; i++)
        port_send(sender->loggers, i, json_incref(message));
    json_decref(message);
}

double event_send(stage *self, const char *event, json_t *fields) {
    event_sender *sender = self->events;
    json_t *record = json_build("{ss sf}", "event", event, "time", clock_unix_seconds());
    json_object_update_new(record, fields);
    int64_t step = json_get_integer(record, "step", 0);
    broadcast(sender, message_new("event", step,
                                  json_build("{sI sI so}", "incarnation", sender->incarnation, "sequence",
                                             ++sender->sent, "record", record)));
    double start = clock_seconds(), waited = 0;
    while (in_flight(sender) >= EVENTS_IN_FLIGHT) {
        stage_progress(self, step, "waiting for the logger");
        stage_wait(self, sender->loggers, -1, 1);
        waited = clock_seconds() - start;
    }
    return waited;
}

void event_warn(stage *self, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    json_t *fields = json_build("{ss so}", "stage", self->name, "message", json_text(text));
    if (self->events->loggers->peer_count)
        event_send(self, "warning", fields);
    else
        stage_tell(self, message_new("warning", 0, fields));
}

void events_flush(stage *self, double seconds) {
    double deadline = clock_seconds() + seconds;
    while (self->events && in_flight(self->events) > 0 && (seconds < 0 || clock_seconds() < deadline))
        stage_wait(self, self->events->loggers, -1, seconds);
}

json_t *events_mark(const stage *self) {
    return json_build("{ss sI sI}", "source", self->name, "incarnation", self->events->incarnation, "sequence",
                      self->events->sent);
}

void events_secure(stage *self, const json_t *mark) {
    event_sender *sender = self->events;
    sender->unsecured = sender->loggers->peer_count;
    broadcast(sender, message_new("secure", 0, json_deep_copy(mark)));
    for (in_flight(sender); sender->unsecured > 0; in_flight(sender))
        stage_wait(self, sender->loggers, -1, -1);
}
