/* Host 0's side: a *slot* for each other host, which one supervisor at a time holds. */
#include <sys/socket.h>

#include "formats/run/run_folder.h"
#include "group.h"
#include "wire/link_endpoint.h"

/* A slot's holder that has been silent for this long gives way to a newcomer. */
static const double VACANT_SECONDS = 1;
static const double FIRST_NOTICE_SECONDS = 3;

typedef struct {
    int64_t ticket;
    lifeline line;  /* on which run/control.c answers, as it would to `gradpipe ctl` */
    json_t *answer; /* NULL until it has */
} forwarded_order;

typedef struct {
    json_t *state; /* the holder's last; NULL if there has been none */
    bool present;
    link_caller caller;
    figure address;
    double heard_time;
    int64_t records, tickets; /* how many of the holder's have been taken */
    VECTOR(forwarded_order) orders;
    outbox box;
} host_slot;

struct leader {
    host_slot *slots; /* by rank; the first is not used */
    json_t *notice, *refused;
    bool has_said_whom, closing;
};

#define EACH_SLOT(each, self)                                 \
    for (host_slot *each = (self)->group->leading->slots + 1; \
         each < (self)->group->leading->slots + (self)->place.count; each++)

static int rank_of(const supervisor *self, const host_slot *which) {
    return (int)(which - self->group->leading->slots);
}

static file_path name_of(const supervisor *self, const host_slot *which) {
    const char *name = json_get_text(which->state, "name");
    return name ? path_format("host %d (%s)", rank_of(self, which), name)
                : path_format("host %d", rank_of(self, which));
}

static bool post_notice(const supervisor *self, error *err) {
    return json_write_file(path_join(self->line->folder.text, RUN_LEADER).text, self->group->leading->notice, true,
                           err);
}

bool leader_open(supervisor *self, error *err) {
    host_group *group = self->group;
    int port_number = self->place.leader_port;
    static figure address = {"*"};
    group->address = address.text;
    group->leader_instance = group->instance.text;
    const char *host = self->place.leader_host;
    if ((host && !link_listen_address(host, &address, err)) ||
        !link_listen(&group->link, group->hub, &group->key, group->address, &port_number, MOST_QUEUED, err)) {
        pipeline_locate_error(self->line, NULL, "run.leader", err);
        return false;
    }
    if (host && text_starts(address.text, "127.") && !text_starts(host, "127.") && !text_equal(host, "localhost"))
        supervisor_notice(self, "%s is %s here, which no other machine reaches; give run.leader an address", host,
                          address.text);
    group->leading = NEW(leader);
    *group->leading = (leader){
        NEW_ARRAY(host_slot, self->place.count),
        json_build("{ss si so}", "instance", group->instance.text, "port", port_number, "addresses",
                   self->place.leader_host ? json_build("[s]", self->place.leader_host) : placing_own_addresses()),
        .refused = json_object()};
    EACH_SLOT (each, self)
        each->heard_time = self->now;
    return post_notice(self, err);
}

/* ---- Who is there ---- */

/* Reports a lost host, and rolls all hosts back to the last checkpoint. */
static void lose(supervisor *self, host_slot *lost, const char *how) {
    lost->present = false;
    self->status_stale = true;
    if (self->failed || self->concluded)
        return;
    const file_path cause = path_format("%s %s", name_of(self, lost).text, how);
    error err;
    if (group_is_running(self) && !self->stopping && !budget_spend(&self->budget, false, &(double){0})) {
        error_set(&err, ERR_SYSTEM, "%s, and run.max_restarts allows no more restarts without passing step %" PRId64,
                  cause.text, self->budget.highest_step);
        supervisor_fail(self, &err);
        return;
    }
    if (group_is_running(self))
        supervisor_record(self, "restart",
                          json_build("{ss si so sI sb sI}", "stage", "supervisor", "host", rank_of(self, lost), "cause",
                                     json_text(cause.text), "step", self->budget.highest_step, "rollback", true,
                                     "count", self->budget.total));
    group_roll_back(self);
}

static void watch_slots(supervisor *self) {
    const run_settings *keys = &self->line->settings;
    const figure wait = figure_seconds(keys->rejoin_timeout.length);
    const bool tells_whom = !self->group->leading->has_said_whom && self->now > 1 + FIRST_NOTICE_SECONDS;
    self->group->leading->has_said_whom |= tells_whom;
    EACH_SLOT (each, self) {
        const double silence = self->now - each->heard_time;
        if (each->present && silence > keys->host_timeout.length) {
            const file_path how = path_format("has been silent for %s (run.host_timeout)",
                                              figure_seconds(keys->host_timeout.length).text);
            lose(self, each, how.text);
            each->heard_time = self->now;
            if (!self->failed && !self->concluded && !self->stopping)
                supervisor_notice(self, "%s %s; waiting %s for it to come back", name_of(self, each).text, how.text,
                                  wait.text);
        } else if (!each->present && silence > keys->rejoin_timeout.length && !self->concluded) {
            error err;
            error_set(&err, ERR_SYSTEM, "%s did not %s within %s (run.rejoin_timeout)", name_of(self, each).text,
                      each->state ? "come back" : "join", wait.text);
            supervisor_fail(self, &err);
        } else if (!each->state && tells_whom) {
            supervisor_notice(self, "waiting %s for %s to join", wait.text, name_of(self, each).text);
        }
    }
}

/* Takes over the fields. */
static void answer_stranger(supervisor *self, const parcel *from, json_t *fields) {
    json_object_set_new(fields, "instance", json_string(self->group->instance.text));
    link_send(&self->group->link, &from->caller, message_new("unseated", 0, fields), NULL, 0);
}

static bool check_stranger(const supervisor *self, const parcel *from, error *err) {
    const json_t *state = from->message;
    const char *version = json_get_text(state, "version"), *name = json_get_text(state, "name");
    const int64_t rank = json_get_integer(state, "rank", -1), count = json_get_integer(state, "hosts", -1);
    if (!message_is(state, "follow") || !version || !name || !json_get_text(state, "instance"))
        return fail(err, ERR_INPUT, "the host at %s does not speak protocol version %d", from->address.text,
                    PROTOCOL_VERSION);
    if (!text_equal(version, GRADPIPE_VERSION))
        return fail(err, ERR_INPUT, "host %" PRId64 " (%s) runs gradpipe %s, and host 0 runs " GRADPIPE_VERSION, rank,
                    name, version);
    if (count != self->place.count)
        return fail(err, ERR_INPUT,
                    "host %" PRId64 " (%s) disagrees with host 0 on run.hosts: it has %" PRId64 ", not %d", rank, name,
                    count, self->place.count);
    return (rank > 0 && rank < count) ||
           fail(err, ERR_INPUT, "host %" PRId64 " (%s) is outside the ranks 1 to %" PRId64, rank, name, count - 1);
}

static void refuse(supervisor *self, const parcel *from, const error *cause) {
    json_t *refused = self->group->leading->refused;
    if (!json_object_get(refused, cause->text))
        supervisor_notice(self, "refused: %s", cause->text);
    json_object_set_new_nocheck(refused, cause->text, json_true());
    answer_stranger(self, from, json_build("{so}", "refusal", json_text(cause->text)));
}

static void forget_order(host_slot *of, forwarded_order *order) {
    lifeline_close(&order->line);
    json_decref(order->answer);
    *order = of->orders.items[--of->orders.count];
}

/* The slot of the supervisor that sent this, or NULL once it has been told why it has none. */
static host_slot *find_slot(supervisor *self, const parcel *from) {
    error err;
    if (!check_stranger(self, from, &err)) {
        refuse(self, from, &err);
        return NULL;
    }
    host_slot *wanted = &self->group->leading->slots[json_get_integer(from->message, "rank", 0)];
    if (text_equal(json_get_text(wanted->state, "instance"), json_get_text(from->message, "instance")))
        return wanted;
    const bool taken = wanted->present && self->now < wanted->heard_time + VACANT_SECONDS;
    if (taken || !text_equal(json_get_text(from->message, "leader"), self->group->instance.text)) {
        answer_stranger(self, from,
                        json_build("{sO*}", "holder", taken ? json_object_get(wanted->state, "name") : NULL));
        return NULL;
    }
    if (wanted->present)
        lose(self, wanted, "was restarted");
    while (wanted->orders.count)
        forget_order(wanted, wanted->orders.items);
    wanted->records = wanted->tickets = 0;
    return wanted;
}

/* ---- What a follower says ---- */

static void name_host_in(const supervisor *self, const host_slot *from, json_t *record, const char *field) {
    if (json_get_text(record, field))
        json_object_set_new(
            record, field,
            json_text(path_format("%s: %s", name_of(self, from).text, json_get_text(record, field)).text));
}

static void take_records(supervisor *self, host_slot *from) {
    size_t index;
    const json_t *each;
    json_array_foreach (json_object_get(from->state, "records"), index, each) {
        const char *event = json_get_text(json_object_get(each, "record"), "event");
        if (!event || json_get_integer(each, "sequence", 0) <= from->records)
            continue;
        from->records = json_get_integer(each, "sequence", 0);
        json_t *record = json_deep_copy(json_object_get(each, "record"));
        json_object_set_new(record, "host", json_integer(rank_of(self, from)));
        name_host_in(self, from, record, "cause");
        name_host_in(self, from, record, "message");
        supervisor_record(self, event, record);
    }
}

static void take_orders(supervisor *self, host_slot *from) {
    size_t index;
    const json_t *each;
    json_array_foreach (json_object_get(from->state, "orders"), index, each) {
        int ends[2];
        if (json_get_integer(each, "ticket", 0) <= from->tickets || !json_get_text(each, "order") ||
            socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
            continue;
        from->tickets = json_get_integer(each, "ticket", 0);
        PUSH(&from->orders, (forwarded_order){from->tickets, .line = {.descriptor = ends[0]}});
        client *asker = NEW(client);
        *asker = (client){{.descriptor = ends[1]},
                          .request = message_new(json_get_text(each, "order"), json_get_integer(each, "step", 0),
                                                 json_build("{ss*}", "cause", json_get_text(each, "cause")))};
        PUSH(&self->clients, asker);
    }
}

static bool still_asks(const host_slot *from, int64_t ticket) {
    size_t index;
    const json_t *each;
    json_array_foreach (json_object_get(from->state, "orders"), index, each)
        if (json_get_integer(each, "ticket", 0) == ticket)
            return true;
    return false;
}

static json_t *gather_answers(host_slot *to) {
    json_t *answers = json_array();
    for (size_t i = to->orders.count; i-- > 0;) {
        forwarded_order *order = &to->orders.items[i];
        if (!order->answer)
            lifeline_receive(&order->line, &order->answer, &(error){0});
        if (!still_asks(to, order->ticket))
            forget_order(to, order);
        else if (order->answer)
            json_array_append_new(answers, json_build("{sI sO}", "ticket", order->ticket, "report", order->answer));
    }
    return answers;
}

/* Returns whether that host has done any work. */
static bool on_state(supervisor *self, const parcel *from) {
    host_slot *sender = find_slot(self, from);
    if (!sender || (text_equal(json_get_text(sender->state, "instance"), json_get_text(from->message, "instance")) &&
                    json_get_integer(from->message, "sequence", 0) < json_get_integer(sender->state, "sequence", 0)))
        return false; /* an older state came late, on a connection that has been given up */
    const bool returns = !sender->present && sender->state;
    self->status_stale |= !sender->present;
    json_decref(sender->state);
    sender->state = json_incref(from->message);
    sender->present = true;
    sender->caller = from->caller;
    sender->address = from->address;
    sender->heard_time = self->now;
    if (returns && !self->failed && !self->concluded)
        supervisor_notice(self, "%s is back", name_of(self, sender).text);
    take_records(self, sender);
    take_orders(self, sender);
    group_take_failure(self, sender->state, name_of(self, sender).text);
    group_take_stop(self, sender->state);
    if (!json_get_flag(sender->state, "running") && json_get_integer(sender->state, "next", 0) > self->generation)
        group_roll_back(self);
    return json_get_flag(sender->state, "worked");
}

/* ---- A generation's start ---- */

bool leader_agrees_to_start(supervisor *self) {
    EACH_SLOT (each, self)
        if (!each->present || !json_get_flag(each->state, "idle"))
            return false;
    EACH_SLOT (each, self)
        self->group->next_generation = MAX(self->group->next_generation, json_get_integer(each->state, "next", 0));
    return true;
}

/* A field of a follower's state, if that is about this generation. */
static const json_t *current(const supervisor *self, const host_slot *of, const char *field) {
    const bool is_current =
        json_get_flag(of->state, "running") && json_get_integer(of->state, "generation", -1) == self->generation;
    return is_current ? json_object_get(of->state, field) : NULL;
}

/* NULL for a host that shares this one's machine, and so is reached as this one is. */
static const char *address_of(const host_slot *which) {
    return *which->address.text && !text_starts(which->address.text, "127.") ? which->address.text : NULL;
}

/* Where each host's averager listens; NULL until all do. */
static json_t *gather_listeners(const supervisor *self) {
    json_t *listeners = json_build("[{sI}]", "port", group_listening_port(self));
    bool complete = group_listening_port(self) > 0;
    EACH_SLOT (each, self) {
        const int64_t port_number = json_integer_value(current(self, each, "port"));
        complete &= port_number > 0;
        json_array_append_new(listeners, json_build("{sI ss*}", "port", port_number, "address", address_of(each)));
    }
    if (!complete)
        json_decref(listeners);
    return complete ? listeners : NULL;
}

static void consider_going(supervisor *self) {
    if (!self->group->holds_go)
        return;
    EACH_SLOT (each, self)
        if (!current(self, each, "terms"))
            return;
    EACH_SLOT (each, self) {
        error err;
        if (!group_check_terms(self, current(self, each, "terms"), name_of(self, each).text, &err)) {
            supervisor_fail(self, &err);
            return;
        }
    }
    self->group->may_go = true;
    generation_on_all_ready(self);
}

/* ---- What the leader says ---- */

static json_t *gather_facts(const supervisor *self) {
    json_t *facts = json_object();
    size_t index;
    const json_t *name;
    json_array_foreach (self->group->leaders_facts, index, name)
        json_object_set(facts, json_string_value(name), group_fact(self, json_string_value(name)));
    return facts;
}

static json_t *own_state(const supervisor *self) {
    json_t *state = group_state(self, "lead"), *lost = json_object();
    EACH_SLOT (each, self)
        if (!each->present && each->state && !self->concluded)
            json_object_set_new(lost, name_of(self, each).text, json_true());
    json_object_update_new(state, json_build("{sb sb so sO*}", "going", self->going, "paused", self->paused, "lost",
                                             lost, "draft", group_fact(self, "draft")));
    if (!self->going)
        json_object_update_new(state, json_build("{so so so*}", "folder", json_text(self->line->folder.text), "facts",
                                                 gather_facts(self), "listeners", gather_listeners(self)));
    const outcome *end = self->outcome;
    if (self->group->leading->closing && !self->failed)
        json_object_set_new(
            state, "outcome",
            json_build("{si sI sb}", "kind", (int)end->kind, "step", end->step, "unsaved", end->unsaved));
    return state;
}

static void tell_all(supervisor *self, bool worked) {
    json_t *common = own_state(self);
    EACH_SLOT (each, self) {
        each->box.worked |= worked;
        if (!each->present)
            continue;
        json_t *state = json_copy(common);
        json_object_update_new(state, json_build("{ss sI so}", "address",
                                                 address_of(each) ? address_of(each) : self->group->address, "records",
                                                 each->records, "answers", gather_answers(each)));
        group_send(self, &each->caller, &each->box, state);
    }
    json_decref(common);
}

void leader_attend(supervisor *self) {
    bool worked = group_take_work(self);
    for (parcel *got; (got = link_receive(&self->group->link)); parcel_free(got)) {
        if (on_state(self, got)) {
            group_see_work(self);
            worked = true;
        }
    }
    watch_slots(self);
    json_t *listeners = group_is_running(self) && !self->going ? gather_listeners(self) : NULL;
    if (listeners)
        group_give_endpoints(self, listeners,
                             text_equal(self->group->address, "*") ? "127.0.0.1" : self->group->address);
    json_decref(listeners);
    if (group_is_running(self))
        consider_going(self);
    EACH_SLOT (each, self)
        if (group_is_running(self))
            group_renew_fact(self, path_format("shards.%d", rank_of(self, each)).text, current(self, each, "shards"));
    tell_all(self, worked);
}

json_t *leader_describe(const supervisor *self) {
    json_t *hosts = json_build("[{si sO sb}]", "rank", 0, "name", self->group->name, "present", true);
    EACH_SLOT (each, self)
        json_array_append_new(hosts, json_build("{si sO? sb}", "rank", rank_of(self, each), "name",
                                                json_object_get(each->state, "name"), "present", each->present));
    return hosts;
}

/* A host that is cut off just now finds the last state in the run folder. */
void leader_close(supervisor *self) {
    self->group->leading->closing = true;
    json_t *last = own_state(self);
    json_object_del(last, "facts");
    json_object_set_new(self->group->leading->notice, "last", last);
    post_notice(self, &(error){0});
    tell_all(self, false);
}
