/* Answers what hosts.h asks, by passing it to the leader's or the follower's side. */
#include <sys/random.h>

#include "formats/run/run_folder.h"
#include "group.h"

/* Only the leader runs the stages that write the run folder. The exception is a checkpointer of sharded state, which
 * every host runs for its own shards. */
static bool saves_everywhere(const pipeline *line, const pipeline_stage *owner) {
    return line->settings.shard_across_hosts && stage_takes_snapshots(owner);
}

static bool check_stages(const pipeline *line, error *err) {
    bool averages = false;
    EACH (owner, &line->stages) {
        const json_t *gradients = stage_declared_port(owner, "gradients", "both");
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
    EACH (owner, &self->line->stages) {
        if (!stage_writes_the_run(owner))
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

bool hosts_depend_on(const supervisor *self, const pipeline_stage *owner) {
    return self->group && json_get_flag(owner->description, "spans_hosts") &&
           (!stage_writes_the_run(owner) || saves_everywhere(self->line, owner));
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

int64_t hosts_forward_order(supervisor *self, json_t *order) {
    const int64_t ticket = self->group->following ? follower_forward_order(self, order) : 0;
    json_decref(order);
    return ticket;
}

void hosts_forward_warning(supervisor *self, const char *stage, const char *text) {
    if (hosts_follows(self))
        supervisor_record(self, "warning", json_build("{ss so}", "stage", stage, "message", json_text(text)));
}

json_t *hosts_describe(const supervisor *self) {
    const host_group *group = self->group;
    return group && group->leading ? leader_describe(self) : group && group->following ? follower_describe(self) : NULL;
}
