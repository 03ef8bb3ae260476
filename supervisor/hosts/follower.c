/* The side of every host but the first. */
#include "formats/run/run_folder.h"
#include "group.h"

/* TCP's backoff grows with the length of an outage, so a silent link is opened anew. */
static const double REDIAL_SECONDS = 3;
/* Longer than the leader takes to find that a slot's holder is dead. */
static const double DUPLICATE_SECONDS = 3;
static const double FIRST_NOTICE_SECONDS = 3;

struct follower {
    json_t *notice; /* the leader's, from the run folder */
    json_t *state;  /* the leader's last state to this host as part of the group; or NULL */
    bool present, has_said_whom;
    double heard_time, notice_time, dial_time;
    /* Since when the leader has only rejected this host, or said that its slot is taken; or 0. */
    double rejected_time, taken_time;
    size_t dials;
    file_path host, endpoint; /* last dialled */
    int64_t records;          /* that the leader has taken */
    json_t *orders;
    outbox box;
};

void follower_open(supervisor *self) {
    follower *own = self->group->following = NEW(follower);
    *own = (follower){.heard_time = self->now, .orders = json_array()};
}

static file_path leader_name(const follower *own) {
    const char *name = json_get_text(own->state, "name");
    return name ? path_format("host 0 (%s)", name) : path_format("host 0");
}

static void give_up(supervisor *self, error_kind kind, const char *cause) {
    error err;
    error_set(&err, kind, "%s", cause);
    supervisor_fail(self, &err);
}

/* ---- Finding the leader ---- */

/* Returns whether the notice is from a new leader. Listing the folder makes NFS refresh its cache. */
static bool read_notice(supervisor *self) {
    follower *own = self->group->following;
    json_t *notice;
    text_list names = {0};
    own->notice_time = self->now;
    folder_list(self->line->folder.text, &names, &(error){0});
    text_list_free(&names);
    if (!json_read_file(path_join(self->line->folder.text, RUN_LEADER).text, &notice, &(error){0}))
        return false;
    const bool is_new = !json_equal(json_object_get(notice, "instance"), json_object_get(own->notice, "instance"));
    json_decref(own->notice);
    own->notice = notice;
    return is_new;
}

/* Without run.leader, it tries the addresses in the notice in turn. */
static void dial(supervisor *self) {
    host_group *group = self->group;
    follower *own = group->following;
    const json_t *addresses = json_object_get(own->notice, "addresses");
    const char *host = self->place.leader_host;
    if (!host && json_array_size(addresses) && !json_object_get(own->notice, "last"))
        host = json_string_value(json_array_get(addresses, own->dials++ % json_array_size(addresses)));
    error err;
    if (!host || (self->place.makes_key && !link_key_read(self->place.key.text, &group->key, &err)))
        return;
    own->host = path_format("%s", host);
    own->endpoint =
        path_format("tcp://%s:%" PRId64, host,
                    self->place.leader_host ? self->place.leader_port : json_get_integer(own->notice, "port", 0));
    own->dial_time = self->now;
    own->box.time = 0;
    if (!link_dial(&group->link, group->hub, &group->key, own->endpoint.text, MOST_QUEUED, &err))
        supervisor_fail(self, &err);
}

static void on_rejection(supervisor *self, const json_t *answer) {
    follower *own = self->group->following;
    const char *holder = json_get_text(answer, "holder");
    if (own->present) { /* a new leader, which knows nothing of this generation */
        supervisor_notice(self, "%s was restarted", leader_name(own).text);
        own->present = false;
        group_roll_back(self);
    }
    own->taken_time = !holder ? 0 : own->taken_time > 0 ? own->taken_time : self->now;
    own->rejected_time = holder ? 0 : own->rejected_time > 0 ? own->rejected_time : self->now;
    if (json_get_text(answer, "refusal"))
        give_up(self, ERR_INPUT, json_get_text(answer, "refusal"));
    else if (holder && self->now > own->taken_time + DUPLICATE_SECONDS)
        give_up(self, ERR_INPUT,
                path_format("run.host_rank: host %d is already in the group, on %s", self->place.rank, holder).text);
    else if (!holder && self->now > own->rejected_time + 3 * self->line->settings.host_timeout.length)
        give_up(self, ERR_INPUT,
                path_format("run.dir: host 0 answers, but its " RUN_LEADER " is not in %s; all hosts must share the "
                            "run folder",
                            self->line->folder.text)
                    .text);
}

static void watch_leader(supervisor *self) {
    follower *own = self->group->following;
    const run_settings *keys = &self->line->settings;
    const figure wait = figure_seconds(keys->rejoin_timeout.length);
    const double silence = self->now - own->heard_time;
    if (own->present && silence > keys->host_timeout.length) {
        own->present = false;
        own->heard_time = self->now;
        supervisor_notice(self, "%s has been silent for %s (run.host_timeout)%s", leader_name(own).text,
                          figure_seconds(keys->host_timeout.length).text,
                          self->stopping ? "" : path_format("; waiting %s for it to come back", wait.text).text);
        group_roll_back(self);
    } else if (!own->present && silence > keys->rejoin_timeout.length) {
        const file_path hint = *own->endpoint.text
                                   ? path_format("; is it at %s, and has it the same run.key?", own->endpoint.text)
                                   : path_format("; it has written no " RUN_LEADER " in %s", self->line->folder.text);
        give_up(self, ERR_SYSTEM,
                path_format("%s did not %s within %s (run.rejoin_timeout)%s", leader_name(own).text,
                            own->state ? "come back" : "answer", wait.text, own->state ? "" : hint.text)
                    .text);
    } else if (!own->state && !own->has_said_whom && silence > FIRST_NOTICE_SECONDS) {
        own->has_said_whom = true;
        supervisor_notice(self, "waiting %s for host 0 to answer", wait.text);
    }
}

/* ---- What the leader says ---- */

/* The run folder may have another path here. */
static json_t *localize(const supervisor *self, const json_t *fact, const char *leaders_folder) {
    json_t *copy = json_deep_copy(fact);
    const char *path = json_get_text(fact, "checkpoint");
    static const char *const homes[] = {RUN_CHECKPOINTS "/", RUN_ORIGIN "/"};
    for (size_t i = 0; path && leaders_folder && i < COUNT(homes); i++) {
        const file_path there = path_join(leaders_folder, homes[i]),
                        here = path_join(self->line->folder.text, homes[i]);
        if (text_starts(path, there.text))
            json_object_set_new(copy, "checkpoint", json_text(path_join(here.text, path + strlen(there.text)).text));
    }
    return copy;
}

static void follow_generation(supervisor *self, const json_t *state) {
    host_group *group = self->group;
    if (!json_get_flag(state, "running") || json_get_integer(state, "generation", -1) != self->generation)
        group_roll_back(self);
    if (group_is_running(self))
        group_renew_fact(self, "draft", json_object_get(state, "draft"));
    if (!group_is_running(self) || self->going)
        return;
    const char *name;
    const json_t *fact;
    json_object_foreach (json_object_get(state, "facts"), name, fact)
        group_give_fact(self, name, localize(self, fact, json_get_text(state, "folder")));
    if (json_object_get(state, "listeners"))
        group_give_endpoints(self, json_object_get(state, "listeners"), group->following->host.text);
    group->may_go = json_get_flag(state, "going");
    if (group->may_go && group->holds_go)
        generation_on_all_ready(self);
}

static void take_answers(supervisor *self, const json_t *state) {
    json_t *orders = self->group->following->orders, *answer;
    size_t index;
    json_array_foreach (json_object_get(state, "answers"), index, answer) {
        for (size_t i = json_array_size(orders); i-- > 0;) {
            if (!json_equal(json_object_get(json_array_get(orders, i), "ticket"), json_object_get(answer, "ticket")))
                continue;
            json_array_remove(orders, i);
            json_t *did = message_new("did", 0, json_copy(answer)); /* its report is the whole answer */
            control_on_did(self, did);
            json_decref(did);
        }
    }
}

static void take_outcome(supervisor *self, const json_t *end) {
    const int64_t kind = json_get_integer(end, "kind", OUTCOME_STOPPED);
    self->outcome->kind =
        kind == OUTCOME_FINISHED || kind == OUTCOME_WAS_FINISHED ? (outcome_kind)kind : OUTCOME_STOPPED;
    self->outcome->step = json_get_integer(end, "step", 0);
    self->outcome->unsaved = json_get_flag(end, "unsaved");
    self->concluded = true;
    self->rolling_back = false;
    EACH (each, &self->processes)
        (*each)->dismissed = true;
    supervisor_begin_end(self, 0);
}

static void say_who_is_lost(supervisor *self, const json_t *before, const json_t *state) {
    const char *name;
    const json_t *value;
    json_object_foreach (json_object_get(state, "lost"), name, value)
        if (!json_object_get(json_object_get(before, "lost"), name))
            supervisor_notice(self, "%s is lost; host 0 waits for it to come back", name);
}

static void on_state(supervisor *self, json_t *state) {
    follower *own = self->group->following;
    if (!json_equal(json_object_get(state, "instance"), json_object_get(own->state, "instance"))) {
        if (own->present) /* its notice was read before it could turn a call away */
            supervisor_notice(self, "%s was restarted", leader_name(own).text);
        group_roll_back(self);
    }
    if (!own->present && own->state && !json_object_get(state, "failure") && !json_object_get(state, "outcome"))
        supervisor_notice(self, "%s is back", leader_name(own).text);
    say_who_is_lost(self, own->state, state);
    self->status_stale |= !own->present || self->paused != json_get_flag(state, "paused");
    json_decref(own->state);
    own->state = json_incref(state);
    own->present = true;
    own->heard_time = self->now;
    own->rejected_time = own->taken_time = 0;
    own->records = MAX(own->records, json_get_integer(state, "records", 0));
    self->paused = json_get_flag(state, "paused");
    if (json_get_flag(state, "worked"))
        group_see_work(self);
    group_take_failure(self, state, leader_name(own).text);
    follow_generation(self, state);
    group_take_stop(self, state);
    take_answers(self, state);
    if (json_object_get(state, "outcome"))
        take_outcome(self, json_object_get(state, "outcome"));
}

bool follower_agrees_to_start(supervisor *self) {
    host_group *group = self->group;
    const json_t *state = group->following->state;
    static figure leader_instance, address;
    if (!group->following->present || !json_get_flag(state, "running") || !json_get_text(state, "address") ||
        json_get_integer(state, "generation", -1) < group->next_generation)
        return false;
    group->next_generation = json_get_integer(state, "generation", 0);
    snprintf(leader_instance.text, sizeof leader_instance.text, "%s", json_get_text(state, "instance"));
    snprintf(address.text, sizeof address.text, "%s", json_get_text(state, "address"));
    group->leader_instance = leader_instance.text;
    group->address = address.text;
    return true;
}

/* ---- What this host says ---- */

int64_t follower_forward_order(supervisor *self, const json_t *order) {
    json_array_append_new(self->group->following->orders,
                          json_build("{sI ss sI ss*}", "ticket", ++self->tickets, "order", json_get_text(order, "type"),
                                     "step", message_step(order), "cause", json_get_text(order, "cause")));
    return self->tickets;
}

static json_t *own_state(const supervisor *self) {
    const host_group *group = self->group;
    const follower *own = group->following;
    json_t *state = group_state(self, "follow"), *records = json_array();
    for (size_t i = (size_t)own->records; i < MIN(json_array_size(self->records), (size_t)own->records + 64); i++)
        json_array_append(records, json_array_get(self->records, i));
    json_object_update_new(state,
                           json_build("{ss si si sO* sI sb}", "version", GRADPIPE_VERSION, "rank", self->place.rank,
                                      "hosts", self->place.count, "leader", json_object_get(own->notice, "instance"),
                                      "next", group->next_generation, "idle", group_is_idle(self)));
    json_object_update_new(state,
                           json_build("{sI sO* so* so so}", "port", group_listening_port(self), "shards",
                                      group_fact(self, "shards"), "terms", group->holds_go ? group_terms(self) : NULL,
                                      "records", records, "orders", json_deep_copy(own->orders)));
    return state;
}

void follower_attend(supervisor *self) {
    host_group *group = self->group;
    follower *own = group->following;
    own->box.worked |= group_take_work(self);
    for (parcel *got; group->link.socket && (got = link_receive(&group->link)); parcel_free(got)) {
        own->dial_time = self->now;
        if (self->failed || self->concluded)
            continue;
        if (!got->message)
            give_up(self, ERR_INPUT, "host 0 speaks another version of the protocol");
        if (message_is(got->message, "unseated"))
            on_rejection(self, got->message);
        if (message_is(got->message, "lead") && json_get_text(got->message, "instance"))
            on_state(self, got->message);
    }
    if (!self->failed && !self->concluded) {
        const bool looks = (!own->present || self->now > own->heard_time + 4 * BEAT_SECONDS) &&
                           self->now >= own->notice_time + BEAT_SECONDS / 2;
        const bool moved = looks && read_notice(self) && !self->place.leader_host;
        json_t *last = json_object_get(own->notice, "last");
        own->dials *= !moved;
        if (json_equal(json_object_get(last, "instance"), json_object_get(own->state, "instance")))
            on_state(self, last);
        else if (moved || !group->link.socket || self->now > own->dial_time + REDIAL_SECONDS)
            dial(self);
        watch_leader(self);
    }
    group_send(self, NULL, &own->box, own_state(self));
}

json_t *follower_describe(const supervisor *self) {
    const follower *own = self->group->following;
    return json_build("[{si sO? sb} {si sO sb}]", "rank", 0, "name", json_object_get(own->state, "name"), "present",
                      own->present, "rank", self->place.rank, "name", self->group->name, "present", true);
}

/* A host that never had a slot has nothing to say. */
void follower_close(supervisor *self) {
    follower *own = self->group->following;
    if (own->present && !self->concluded && !json_object_get(own->state, "failure"))
        group_send(self, NULL, &own->box, own_state(self));
    else
        link_close(&self->group->link, 0);
}
