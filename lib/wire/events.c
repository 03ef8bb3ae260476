#include "wire/events.h"

#include <stdarg.h>
#include <stdio.h>

#include "base/clock.h"

/* Once the run is over, a logger that does not answer may be dead. */
static const double FINISHING_SECONDS = 1;

typedef struct {
    json_t *unwritten; /* `event` messages, oldest first */
    bool owes_secured;
    char *blockage; /* why it cannot write; or NULL */
} logger_link;

struct event_sender {
    port *loggers;
    int64_t incarnation, sent, last_incarnation;
    logger_link *links;
    json_t *secure; /* the question that is open, or NULL */
};

event_sender *event_sender_new(port *loggers, int64_t incarnation) {
    event_sender *sender = NEW(event_sender);
    *sender = (event_sender){loggers, incarnation, .links = NEW_ARRAY(logger_link, loggers->most_peers)};
    for (int i = 0; i < loggers->peer_count; i++)
        sender->links[i].unwritten = json_array();
    return sender;
}

void events_add_logger(event_sender *sender, const char *name, const char *endpoint) {
    port_add_peer(sender->loggers, name, endpoint);
    sender->links[sender->loggers->peer_count - 1].unwritten = json_array();
}

/* An answer to this process's predecessor can still come. */
static bool acknowledges(const json_t *written, const json_t *event) {
    int64_t sequence;
    message_take(written, "{sI}", "sequence", &sequence);
    return event && json_get_integer(event, "sequence", 0) <= sequence &&
           json_get_integer(event, "incarnation", 0) <= json_get_integer(written, "incarnation", INT64_MAX);
}

static void take_answer(event_sender *sender, int logger, const json_t *message) {
    logger_link *link = &sender->links[logger];
    if (message_is(message, "written") || message_is(message, "blocked") || message_is(message, PORT_REDIALLED)) {
        free(link->blockage);
        link->blockage = json_get_text(message, "cause") ? text_copy(json_get_text(message, "cause")) : NULL;
    }
    while (message_is(message, "written") && acknowledges(message, json_array_get(link->unwritten, 0)))
        json_array_remove(link->unwritten, 0);
    if (message_is(message, "secured") &&
        json_get_integer(message, "sequence", INT64_MAX) >= json_get_integer(sender->secure, "sequence", 0))
        link->owes_secured = false;
    if (!message_is(message, PORT_REDIALLED))
        return;
    for (size_t i = 0; i < json_array_size(link->unwritten); i++)
        port_send(sender->loggers, logger, json_incref(json_array_get(link->unwritten, i)));
    if (sender->secure && link->owes_secured)
        port_send(sender->loggers, logger, json_incref(sender->secure));
}

void events_attend(event_sender *sender) {
    int logger;
    for (json_t *message; (message = port_receive(sender->loggers, &logger)); json_decref(message))
        take_answer(sender, logger, message);
    for (int i = 0; i < sender->loggers->peer_count; i++)
        sender->loggers->peers[i].queued = (int)json_array_size(sender->links[i].unwritten);
}

void events_add_to_poll(const event_sender *sender, poll_list *list) {
    port_add_to_poll(sender->loggers, list);
}

/* A logger that owes at least this many records, or an answer to `secure`; else -1. */
static int find_debtor(const stage *self, size_t records) {
    const event_sender *sender = self->events;
    for (int i = 0; i < sender->loggers->peer_count; i++)
        if ((json_array_size(sender->links[i].unwritten) >= records ||
             (sender->secure && sender->links[i].owes_secured)) &&
            !stage_has_lost(self, sender->loggers->peers[i].name))
            return i;
    return -1;
}

/* Waits until no logger is a debtor. Unless `patient`, a logger that cannot write ends the wait. */
static bool await_loggers(stage *self, size_t records, double seconds, bool patient, error *err) {
    event_sender *sender = self->events;
    double deadline = seconds < 0 ? 1e300 : clock_seconds() + seconds;
    events_attend(sender);
    bool ok = true;
    for (int debtor; ok && (debtor = find_debtor(self, records)) >= 0;) {
        const char *name = sender->loggers->peers[debtor].name, *blockage = sender->links[debtor].blockage;
        if (self->finishing)
            deadline = MIN(deadline, clock_seconds() + FINISHING_SECONDS);
        if (blockage && !patient) {
            ok = fail(err, ERR_SYSTEM, "%s: %s", name, blockage);
        } else if (clock_seconds() >= deadline) {
            ok = fail(err, ERR_SYSTEM, "%s did not write the run's records", name);
        } else {
            stage_waits_for(self, name);
            stage_wait(self, NULL, -1, 0.2);
        }
    }
    stage_waits_for(self, NULL);
    return ok;
}

double event_send_once(stage *self, const char *event, json_t *fields, const char *once) {
    event_sender *sender = self->events;
    json_t *record = json_build("{ss sf}", "event", event, "time", clock_unix_seconds());
    json_object_update_new(record, fields);
    sender->last_incarnation = self->identity ? sender->incarnation : 0;
    json_t *message = message_new("event", json_get_integer(record, "step", 0),
                                  json_build("{sI sI so ss*}", "incarnation", sender->last_incarnation, "sequence",
                                             ++sender->sent, "record", record, "once", once));
    for (int i = 0; i < sender->loggers->peer_count; i++) {
        json_array_append(sender->links[i].unwritten, message);
        port_send(sender->loggers, i, json_incref(message));
    }
    json_decref(message);
    events_attend(sender);
    if (find_debtor(self, EVENTS_IN_FLIGHT) < 0)
        return 0;
    const double start = clock_seconds();
    await_loggers(self, EVENTS_IN_FLIGHT, -1, true, &(error){0});
    return clock_seconds() - start;
}

double event_send(stage *self, const char *event, json_t *fields) {
    return event_send_once(self, event, fields, NULL);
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
    if (self->events)
        await_loggers(self, 1, seconds, false, &(error){0});
}

bool events_confirm(stage *self, error *err) {
    return await_loggers(self, 1, -1, false, err);
}

json_t *events_answer(const json_t *message) {
    return message_new(message_is(message, "secure") ? "secured" : "written", message_step(message),
                       json_build("{sO* sO*}", "sequence", json_object_get(message, "sequence"), "incarnation",
                                  json_object_get(message, "incarnation")));
}

json_t *events_mark(const stage *self) {
    return json_build("{ss sI sI}", "source", self->name, "incarnation", self->events->last_incarnation, "sequence",
                      self->events->sent);
}

bool events_secure(stage *self, const json_t *mark, error *err) {
    event_sender *sender = self->events;
    events_attend(sender);
    sender->secure = message_new("secure", 0, json_deep_copy(mark));
    for (int i = 0; i < sender->loggers->peer_count; i++) {
        free(sender->links[i].blockage); /* if it still stands, the answer will say so */
        sender->links[i] = (logger_link){sender->links[i].unwritten, .owes_secured = true};
        port_send(sender->loggers, i, json_incref(sender->secure));
    }
    const bool ok = await_loggers(self, SIZE_MAX, -1, false, err);
    json_decref(sender->secure);
    sender->secure = NULL;
    return ok;
}
