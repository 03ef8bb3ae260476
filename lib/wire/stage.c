#include "wire/stage.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/hash.h"
#include "base/pulse.h"
#include "base/words.h"
#include "wire/events.h"

void stage_tell(stage *self, json_t *message) {
    pthread_mutex_lock(&self->telling);
    lifeline_send(&self->line, message);
    json_decref(message);
    while (self->line.unsent.count) {
        poll(&(struct pollfd){.fd = self->line.descriptor, .events = POLLOUT}, 1, -1);
        lifeline_flush(&self->line);
    }
    pthread_mutex_unlock(&self->telling);
}

void stage_keep(stage *self, const char *name, json_t *value) {
    stage_tell(self, message_new("keep", 0, json_build("{s{so}}", "value", name, value)));
}

void stage_show_table(stage *self, json_t *table) {
    stage_tell(self, message_new("table", 0, table));
}

json_t *stage_take_order(stage *self) {
    json_t *order = json_incref(json_array_get(self->orders, 0));
    json_array_remove(self->orders, 0);
    return order;
}

void stage_waits_for(stage *self, const char *name) {
    if (name && name != self->waits_for)
        self->wait_start = clock_seconds();
    self->waits_for = name;
}

void stage_fail(stage *self, const error *err) {
    if (self->identity)
        events_flush(self, 30); /* the last records often explain the failure, and a busy disk can hold the logger up */
    error_print(self->name, err);
    stage_tell(self, message_new("fail", 0,
                                 json_build("{si so ss}", "code", (int)err->kind, "cause", json_text(err->text), "key",
                                            err->key)));
    _exit((int)err->kind);
}

port *stage_port(stage *self, const char *type) {
    for (int i = 0; self->spec->ports[i].type; i++)
        if (text_equal(self->spec->ports[i].type, type))
            return &self->ports[i];
    check_failed(__FILE__, __LINE__, "a declared port");
}

bool stage_command_is(const stage *self, const char *command) {
    return text_equal(self->command, command);
}

static void redial(stage *self, const json_t *message) {
    const char *name, *type, *endpoint;
    message_take(message, "{ss ss ss}", "name", &name, "port", &type, "connect", &endpoint);
    for (int i = 0; self->spec->ports[i].type; i++)
        if (text_equal(self->spec->ports[i].type, type))
            port_redial(&self->ports[i], name, endpoint);
}

static void add_logger(stage *self, const json_t *message) {
    const char *name, *endpoint;
    message_take(message, "{ss ss}", "name", &name, "connect", &endpoint);
    if (self->events)
        events_add_logger(self->events, name, endpoint);
}

static bool is_order(const stage *self, const json_t *message) {
    const char *type = json_get_text(message, "type");
    return self->spec->orders && text_is_among(type, strlen(type), self->spec->orders);
}

/* Keeps the message. */
static void start_going(stage *self, const json_t *go) {
    self->identity = json_object_get(go, "identity");
    self->kept = json_object_get(go, "kept");
    self->going = true;
}

static void obey(stage *self, json_t *message) {
    if (message_is(message, "hello"))
        self->hello = json_incref(message);
    else if (message_is(message, "fact"))
        json_object_set(self->facts, json_get_text(message, "name"), json_object_get(message, "value"));
    else if (message_is(message, "go"))
        start_going(self, json_incref(message));
    else if (message_is(message, "redial"))
        redial(self, message);
    else if (message_is(message, "add_logger"))
        add_logger(self, message);
    else if (message_is(message, "rescue"))
        json_decref(self->rescue), self->rescue = json_incref(message);
    else if (is_order(self, message))
        json_array_append(self->orders, message);
    self->stop_requested |= message_is(message, "stop") || self->rescue;
    self->finishing |= message_is(message, "finish");
}

bool stage_has_lost(const stage *self, const char *name) {
    size_t index;
    const json_t *each;
    json_array_foreach (json_object_get(self->rescue, "left"), index, each)
        if (text_equal(json_string_value(each), name))
            return false;
    return self->rescue != NULL;
}

void stage_attend(stage *self) {
    for (struct signalfd_siginfo caught; read(self->signals, &caught, sizeof caught) > 0;)
        stage_tell(self, message_new("signal", 0, json_build("{si}", "number", (int)caught.ssi_signo)));
    for (;;) {
        json_t *message;
        error err;
        if (!lifeline_receive(&self->line, &message, &err))
            die("the supervisor broke the protocol: %s", err.text);
        if (!message)
            break;
        obey(self, message);
        json_decref(message);
        if (!self->ports) /* what follows the hello may be about them */
            return;
    }
    if (self->line.closed)
        die("the supervisor is gone");
    if (self->finishing && !self->identity) {
        fflush(stdout);
        _exit(0);
    }
}

void stage_wait(stage *self, const port *watched, int descriptor, double seconds) {
    poll_list list = {0};
    const int descriptors[] = {self->line.descriptor, self->signals, descriptor};
    for (size_t i = 0; i < COUNT(descriptors); i++)
        if (descriptors[i] >= 0)
            PUSH(&list, (zmq_pollitem_t){.fd = descriptors[i], .events = ZMQ_POLLIN});
    if (watched)
        port_add_to_poll(watched, &list);
    if (self->events)
        events_add_to_poll(self->events, &list);
    self->asleep = true;
    poll_list_wait(&list, seconds);
    self->asleep = false;
    stage_attend(self);
    if (self->events)
        events_attend(self->events);
}

json_t *stage_receive(stage *self, port *from, int *peer) {
    json_t *message;
    while (!(message = port_receive(from, peer)) && !self->finishing) {
        if (!from->socket)
            stage_waits_for(self, from->peers[0].name);
        if (self->on_wait)
            self->on_wait(self->wait_context);
        stage_wait(self, from, -1, self->on_wait ? 0.25 : -1);
    }
    stage_waits_for(self, NULL);
    return message;
}

void stage_publish(stage *self, const char *name, json_t *value) {
    stage_tell(self, message_new("fact", 0, json_build("{ss so}", "name", name, "value", value)));
}

const json_t *stage_fact(stage *self, const char *name) {
    size_t index;
    const json_t *coming;
    json_array_foreach (json_object_get(self->hello, "facts"), index, coming)
        while (text_equal(json_string_value(coming), name) && !json_object_get(self->facts, name))
            stage_wait(self, NULL, -1, -1);
    return json_object_get(self->facts, name);
}

static bool hello_lists(const stage *self, const char *list, const char *key) {
    const json_t *names = json_object_get(self->hello, list);
    for (size_t i = 0; i < json_array_size(names); i++)
        if (text_equal(json_string_value(json_array_get(names, i)), key))
            return true;
    return false;
}

const char *stage_earlier_value(const stage *self, const char *full_key) {
    return json_get_text(json_object_get(self->hello, "earlier"), full_key);
}

bool stage_inherited(const stage *self, const char *key) {
    return hello_lists(self, "inherited", key);
}

bool stage_derived(const stage *self, const char *key) {
    return hello_lists(self, "derived", key);
}

const json_t *stage_settled_values(const stage *self) {
    return json_object_get(self->hello, "settled");
}

bool stage_is_written(const stage *self, const char *key) {
    return hello_lists(self, "written", key);
}

bool stage_is_reset(const stage *self, const char *key) {
    return hello_lists(self, "reset", key);
}

const char *stage_trained_with(stage *self, const char *key) {
    const json_t *start = stage_fact(self, "start");
    char name[256];
    snprintf(name, sizeof name, "%.*s.%s", (int)strcspn(self->name, "."), self->name, key);
    return json_get_text(json_object_get(start, json_get_flag(start, "branch") ? "parent_identity" : "identity"),
                         text_starts(key, "run.") ? key : name);
}

static json_t *format_text(const char *format, va_list arguments) {
    char text[4096];
    vsnprintf(text, sizeof text, format, arguments);
    return json_text(text);
}

void stage_resolve(stage *self, const char *key, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    stage_tell(self,
               message_new("resolve", 0, json_build("{ss so}", "key", key, "value", format_text(format, arguments))));
    va_end(arguments);
}

void stage_fingerprint(stage *self, const char *key, uint64_t fingerprint) {
    stage_tell(self,
               message_new("resolve", 0, json_build("{ss ss}", "key", key, "fingerprint", hash_hex(fingerprint).text)));
}

void stage_fingerprint_or_former(stage *self, const char *key, uint64_t fingerprint, uint64_t former) {
    stage_tell(self, message_new("resolve", 0,
                                 json_build("{ss ss ss}", "key", key, "fingerprint", hash_hex(fingerprint).text,
                                            "former", hash_hex(former).text)));
}

void stage_ready(stage *self, json_t *report) {
    stage_tell(self, message_new("ready", 0, json_build("{so*}", "report", report)));
    while (!self->identity)
        stage_wait(self, NULL, -1, -1);
}

void stage_progress(stage *self, int64_t step, const char *format, ...) {
    double now = clock_seconds();
    pulse();
    self->progress_step = step;
    if (format == self->progress_format && now - self->progress_time < 0.2)
        return;
    self->progress_format = format;
    self->progress_time = now;
    va_list arguments;
    va_start(arguments, format);
    stage_tell(self, message_new("progress", step, json_build("{so}", "doing", format_text(format, arguments))));
    va_end(arguments);
    stage_attend(self);
}
