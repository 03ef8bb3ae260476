#include <sys/random.h>

#include "formats/run_folder.h"
#include "hosts_group.h"

static bool is_leaders_alone(const member *owner) {
    return member_port(owner, "snapshots", "in") || member_port(owner, "events", "in");
}

/* It is the leader's, and yet the other hosts run it too, for their own shards. */
static bool saves_everywhere(const pipeline *line, const member *owner) {
    return line->settings.shard_across_hosts && member_port(owner, "snapshots", "in");
}

static bool check_stages(const pipeline *line, error *err) {
    bool averages = false;
    EACH (owner, &line->members) {
        const json_t *gradients = member_port(owner, "gradients", "both");
        averages |= json_get_flag(gradients, "serves");
        if ((gradients || saves_everywhere(line, owner)) && !json_get_flag(owner->description, "spans_hosts"))
            return fail(err, ERR_INPUT,
                        "%s: the stage `%s` cannot work across hosts: its description does not say spans_hosts",
                        owner->origin, owner->name);
    }
    return averages || fail(err, ERR_INPUT, "%s: several hosts need an averager; [wiring] needs `trainer <-> averager`",
                            line->manifest.path);
}

static bool read_key(supervisor *self, error *err) {
    if (link_key_read(self->place.key.text, &self->group->key, err))
        return true;
    pipeline_locate_error(self->line, NULL, "run.key", err);
    return false;
}

bool hosts_prepare(supervisor *self, error *err) {
    if (!placing_settle(self->line, self->command, &self->place, err) ||
        (self->place.count > 1 && !check_stages(self->line, err)))
        return false;
    self->home = run_host_folder(self->line->folder.text, self->place.rank);
    self->logs = path_join(self->home.text, "logs");
    json_object_del(self->line->own_values, "run.host_rank"); /* run.pipe is every host's */
    if (self->place.count == 1 || !self->is_run)
        return true;
    uint64_t random;
    CHECK(getrandom(&random, sizeof random, 0) == sizeof random);
    host_group *group = self->group = NEW(host_group);
    *group = (host_group){.instance = hash_hex(random), .name = placing_own_name(), .leaders_facts = json_array()};
    EACH (owner, &self->line->members) {
        if (!is_leaders_alone(owner))
            continue;
        json_array_extend(group->leaders_facts, json_object_get(owner->description, "facts"));
        if (self->place.rank > 0 && !saves_everywhere(self->line, owner))
            json_array_clear(json_object_get(owner->description, "commands"));
    }
    return self->place.makes_key || read_key(self, err);
}

bool hosts_open(supervisor *self, error *err) {
    if (!self->group)
        return true;
    self->group->hub = link_hub_new(1);
    self->rolling_back = self->status_stale = true;
    if (hosts_follows(self)) {
        follower_open(self);
        return true;
    }
    const char *key = self->place.key.text;
    return (!self->place.makes_key || ((path_exists(key) || link_key_make(key, err)) && read_key(self, err))) &&
           leader_open(self, err);
}

void hosts_close(supervisor *self) {
    host_group *group = self->group;
    if (!group || !group->hub)
        return;
    if (group->leading)
        leader_close(self);
    if (group->following)
        follower_close(self);
    link_close(&group->link, 1);
    link_hub_free(group->hub);
}

bool hosts_follows(const supervisor *self) {
    return self->place.rank > 0;
}

bool hosts_depend_on(const supervisor *self, const member *owner) {
    return self->group && json_get_flag(owner->description, "spans_hosts") &&
           (!is_leaders_alone(owner) || saves_everywhere(self->line, owner));
}

double hosts_prepare_wait(supervisor *self, descriptor_list *list, double seconds) {
    if (!self->group)
        return seconds;
    PUSH(list, link_descriptor(&self->group->link));
    return link_has_news(&self->group->link) ? 0 : group_is_idle(self) ? BEAT_SECONDS / 2 : seconds;
}

void hosts_attend(supervisor *self) {
    if (self->group && self->group->leading)
        leader_attend(self);
    if (self->group && self->group->following)
        follower_attend(self);
}

bool hosts_agree_to_start(supervisor *self) {
    host_group *group = self->group;
    if (!group)
        return true;
    if (!(group->leading ? leader_agrees_to_start(self) : follower_agrees_to_start(self)))
        return false;
    self->generation = group->next_generation++ - 1; /* a start after a rollback adds one */
    group->holds_go = group->may_go = false;
    return true;
}

void hosts_add_to_hello(const supervisor *self, json_t *hello) {
    const host_group *group = self->group;
    if (self->place.count == 1)
        return;
    json_t *hosts = json_build("{si si sb}", "rank", self->place.rank, "count", self->place.count, "shard_across",
                               self->line->settings.shard_across_hosts);
    json_object_set_new(hello, "hosts", hosts);
    if (!group)
        return;
    const run_settings *keys = &self->line->settings;
    const file_path session = path_format("%s.%" PRId64, group->leader_instance, self->generation);
    json_object_update_new(hosts, json_build("{ss so ss sf sf}", "session", session.text, "key",
                                             json_text(self->place.key.text), "address", group->address, "host_timeout",
                                             keys->host_timeout.length, "stall_timeout", keys->stall_timeout.length));
    json_t *facts = json_object_get(hello, "facts");
    json_array_append_new(facts, json_string("endpoints"));
    if (hosts_follows(self))
        json_array_extend(facts, group->leaders_facts);
}

bool hosts_agree_to_go(supervisor *self) {
    if (self->group)
        self->group->holds_go = !self->group->may_go;
    return !self->group || self->group->may_go;
}

int64_t hosts_forward_order(supervisor *self, const char *type) {
    return self->group->following ? follower_forward_order(self, type) : 0;
}

void hosts_forward_warning(supervisor *self, const char *stage, const char *text) {
    if (hosts_follows(self))
        supervisor_record(self, "warning", json_build("{ss so}", "stage", stage, "message", json_text(text)));
}

json_t *hosts_describe(const supervisor *self) {
    const host_group *group = self->group;
    return group && group->leading ? leader_describe(self) : group && group->following ? follower_describe(self) : NULL;
}

/* ---- For both sides ---- */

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

static bool is_content(const json_t *declared) {
    return text_equal(json_get_text(declared, "resume"), "content");
}

json_t *group_terms(const supervisor *self) {
    json_t *terms = json_build("{s{ss}}", "run.shard_across_hosts", "value",
                               self->line->settings.shard_across_hosts ? "true" : "false");
    const json_t *declared;
    EACH (owner, &self->line->members) {
        EACH_DECLARED (declared, owner) {
            const char *name = json_get_text(declared, "name");
            const char *value = json_get_text(is_content(declared) ? owner->fingerprints : owner->values, name);
            if (!is_leaders_alone(owner) && !json_get_flag(declared, "per_host") && value)
                json_object_set_new(terms, option_full_name(owner, name).text,
                                    json_build("{ss sb}", "value", value, "content", is_content(declared)));
        }
    }
    EACH (owner, &self->line->members)
        if (!is_leaders_alone(owner))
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
        crew_tell_all(&self->processes, json_incref(message));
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
    if (self->stopping) {
        self->outcome->kind = OUTCOME_STOPPED;
        self->outcome->unsaved = self->going;
    }
    recovery_roll_back(self, 0);
    self->status_stale = true;
}

bool group_take_work(supervisor *self) {
    const bool worked = self->work_time != self->group->known_work_time;
    self->group->known_work_time = self->work_time;
    return worked;
}

/* It must not count as work here, or two hosts that wait for each other would keep each other's hopes up. */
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
