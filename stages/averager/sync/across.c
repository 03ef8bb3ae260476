#include "across.h"

#include "base/clock.h"

static const double TICK_SECONDS = 0.25;

/* The host that has been silent for longest, if that is more than `seconds`; else -1. */
static int find_silent(const across *self, double seconds) {
    int silent = -1;
    double earliest = clock_seconds() - seconds;
    for (int host = 0; host < self->stage->hosts; host++) {
        const double heard = MAX(mesh_heard_time(self->mesh, host), self->listening_time);
        if (host != self->stage->host_rank && heard < earliest) {
            earliest = heard;
            silent = host;
        }
    }
    return silent;
}

void across_attend(across *self) {
    error err;
    const double now = clock_seconds();
    if (now - self->attended_time > 4 * TICK_SECONDS) /* it was this process that was stopped, or busy */
        self->listening_time = now;
    self->attended_time = now;
    if (!mesh_attend(self->mesh, &err)) {
        if (err.kind == ERR_INPUT)
            protocol_broken("%s", err.text);
        die("%s", err.text);
    }
    const int silent = find_silent(self, self->patience);
    if (silent >= 0)
        die("nothing came from the averager of host %d for %s", silent, figure_seconds(self->patience).text);
}

const char *across_awaited(const across *self) {
    const int host = self->mesh ? mesh_awaited(self->mesh) : -1;
    return host < 0 ? NULL : self->names[host].text;
}

void across_wait(across *self, const port *watched) {
    stage_wait(self->stage, watched, self->mesh ? mesh_descriptor(self->mesh) : -1, self->mesh ? TICK_SECONDS : -1);
}

/* A host that is lost meanwhile is the supervisor's to find, well within `seconds`. */
static bool await_greetings(across *self, const json_t *endpoints, double seconds, error *err) {
    const double deadline = clock_seconds() + seconds;
    for (int host = 0; host < self->stage->hosts; host++) {
        for (across_attend(self); host != self->stage->host_rank && mesh_heard_time(self->mesh, host) == 0;
             across_attend(self)) {
            if (clock_seconds() > deadline)
                return fail(err, ERR_SYSTEM,
                            "the averager of host %d has not reached this one at %s; a firewall must let the hosts "
                            "connect to any port of each other",
                            host, json_string_value(json_array_get(endpoints, (size_t)self->stage->host_rank)));
            stage_waits_for(self->stage, self->names[host].text);
            across_wait(self, NULL);
        }
    }
    stage_waits_for(self->stage, NULL);
    return true;
}

bool across_open(across *self, stage *owner, device *host, error *err) {
    *self = (across){.stage = owner};
    if (owner->hosts == 1 || !stage_command_is(owner, "run"))
        return true;
    const char *session, *key_path, *address;
    double host_timeout, stall_timeout;
    int port_number;
    message_take(owner->hello, "{s{ss ss ss sF sF}}", "hosts", "session", &session, "key", &key_path, "address",
                 &address, "host_timeout", &host_timeout, "stall_timeout", &stall_timeout);
    self->patience = stall_timeout + 3 * host_timeout; /* a frozen averager's own supervisor comes first */
    if (!link_key_read(key_path, &self->key, err) ||
        !mesh_open((mesh_settings){owner->host_rank, owner->hosts, session, &self->key, host}, address, &port_number,
                   &self->mesh, err))
        return false;
    stage_publish(owner, "listening", json_build("{si}", "port", port_number));
    const json_t *endpoints = stage_fact(owner, "endpoints");
    self->names = NEW_ARRAY(figure, owner->hosts);
    for (int other = 0; other < owner->hosts; other++) {
        snprintf(self->names[other].text, sizeof self->names[other].text, "host %d", other);
        if (other != owner->host_rank &&
            !mesh_dial(self->mesh, other, json_string_value(json_array_get(endpoints, (size_t)other)), err))
            return false;
    }
    return await_greetings(self, endpoints, 3 * host_timeout, err);
}
