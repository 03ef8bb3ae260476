#include "group.h"

bool group_is_running(const supervisor *self) {
    return !self->rolling_back && !self->failed;
}

bool group_is_idle(const supervisor *self) {
    EACH (each, &self->processes)
        if ((*each)->alive)
            return false;
    return self->rolling_back && !self->failed && !self->stopping && self->now >= self->start_time;
}

json_t *group_state(const supervisor *self, const char *type) {
    json_t *state = message_new(type, 0,
                                json_build("{ss sO sI sb ss*}", "instance", self->group->instance.text, "name",
                                           self->group->name, "generation", self->generation, "running",
                                           group_is_running(self), "stopped_by", self->outcome->stopped_by));
    if (self->failed)
        json_object_set_new(state, "failure",
                            json_build("{si so}", "code", (int)self->err->kind, "cause", json_text(self->err->text)));
    return state;
}

void group_send(supervisor *self, const link_caller *to, outbox *box, json_t *state) {
    if (!self->group->link.socket || (json_equal(state, box->state) && self->now < box->time + BEAT_SECONDS)) {
        json_decref(state);
        return;
    }
    json_t *message = json_copy(state);
    json_object_update_new(message, json_build("{sb sI}", "worked", box->worked, "sequence", ++self->group->sent));
    link_send(&self->group->link, to, message, NULL, 0);
    json_decref(box->state);
    *box = (outbox){state, .time = self->now};
}

json_t *group_terms(const supervisor *self) {
    json_t *terms = json_build("{s{ss}}", "run.shard_across_hosts", "value",
                               self->line->settings.shard_across_hosts ? "true" : "false");
    const json_t *declared;
    EACH (owner, &self->line->stages) {
        EACH_DECLARED (declared, owner) {
            const char *name = json_get_text(declared, "name");
            const bool is_content = option_resumes_as(declared, "content");
            const char *value =
                is_content ? stage_resolved_fingerprint(owner, name) : json_get_text(owner->values, name);
            if (!stage_writes_the_run(owner) && !json_get_flag(declared, "per_host") && value)
                json_object_set_new(terms, option_full_name(owner, name).text,
                                    json_build("{ss sb}", "value", value, "content", is_content));
        }
    }
    EACH (owner, &self->line->stages)
        if (!stage_writes_the_run(owner))
            json_object_set_new(terms, path_format("the processes of %s", owner->name).text,
                                json_build("{ss}", "value", figure_count(owner->processes).text));
    return terms;
}

static const char *first_difference(const json_t *terms, const json_t *others) {
    const char *key;
    const json_t *term;
    json_object_foreach ((json_t *)terms, key, term)
        if (!json_equal(term, json_object_get(others, key)))
            return key;
    return NULL;
}

bool group_check_terms(const supervisor *self, const json_t *theirs, const char *who, error *err) {
    json_t *ours = group_terms(self);
    const char *key = first_difference(ours, theirs) ? first_difference(ours, theirs) : first_difference(theirs, ours);
    const json_t *here = json_object_get(ours, key), *there = json_object_get(theirs, key);
    if (key && json_get_flag(here ? here : there, "content"))
        error_set(err, ERR_INPUT, "%s disagrees with host 0 on %s: what it finds there is not the same", who, key);
    else if (key)
        error_set(err, ERR_INPUT, "%s disagrees with host 0 on %s: it has %s, not %s", who, key,
                  json_get_text(there, "value") ? json_get_text(there, "value") : "none",
                  here ? json_get_text(here, "value") : "none");
    json_decref(ours);
    return !key;
}

int64_t group_listening_port(const supervisor *self) {
    return json_get_integer(group_fact(self, "listening"), "port", 0);
}

json_t *group_fact(const supervisor *self, const char *name) {
    return json_object_get(json_object_get(self->facts, name), "value");
}

void group_renew_fact(supervisor *self, const char *name, const json_t *value) {
    if (!value || json_equal(value, group_fact(self, name)))
        return;
    json_object_del(self->facts, name);
    group_give_fact(self, name, json_deep_copy(value));
}

void group_give_fact(supervisor *self, const char *name, json_t *value) {
    json_t *message = message_new("fact", 0, json_build("{ss so}", "name", name, "value", value));
    if (!json_object_get(self->facts, name)) {
        json_object_set(self->facts, name, message);
        processes_tell_all(&self->processes, json_incref(message));
    }
    json_decref(message);
}

void group_give_endpoints(supervisor *self, const json_t *listeners, const char *leader_host) {
    json_t *endpoints = json_array();
    size_t index;
    const json_t *each;
    json_array_foreach (listeners, index, each) {
        const char *host = json_get_text(each, "address") ? json_get_text(each, "address") : leader_host;
        json_array_append_new(
            endpoints, json_text(path_format("tcp://%s:%" PRId64, host, json_get_integer(each, "port", 0)).text));
    }
    group_give_fact(self, "endpoints", endpoints);
}

void group_roll_back(supervisor *self) {
    if (!group_is_running(self) || self->concluded)
        return;
    recovery_roll_back(self, 0);
    self->status_stale = true;
}

bool group_take_work(supervisor *self) {
    const bool worked = self->work_time != self->group->known_work_time;
    self->group->known_work_time = self->work_time;
    return worked;
}

/* Another host's work must not count as this host's, or two hosts that wait for each other would each keep the other
 * from timing out. */
void group_see_work(supervisor *self) {
    self->work_time = self->group->known_work_time = self->now;
}

void group_take_failure(supervisor *self, const json_t *state, const char *who) {
    const json_t *failure = json_object_get(state, "failure");
    const char *cause = json_get_text(failure, "cause");
    if (!cause || self->failed || self->concluded)
        return;
    error err;
    error_set(&err, json_get_integer(failure, "code", 0) == ERR_INPUT ? ERR_INPUT : ERR_SYSTEM, "%s", cause);
    if (!text_starts(cause, "host "))
        error_prefix(&err, "%s", who);
    supervisor_record(self, "warning", json_build("{ss so}", "stage", "supervisor", "message", json_text(err.text)));
    supervisor_fail(self, &err);
}

void group_take_stop(supervisor *self, const json_t *state) {
    static figure by;
    if (!json_get_text(state, "stopped_by") || self->stopping)
        return;
    snprintf(by.text, sizeof by.text, "%s", json_get_text(state, "stopped_by"));
    supervisor_stop(self, by.text);
}
