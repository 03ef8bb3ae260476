#include "wiring.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "wire/lifeline.h"
#include "wire/segment.h"

static const char *type_of(const wired_port *end) {
    return json_get_text(end->port, "type");
}

static bool faces(const wired_port *end, const char *direction) {
    return text_equal(json_get_text(end->port, "direction"), direction);
}

static bool fits(const wired_port *from, const wired_port *to, bool both_ways) {
    return from->owner != to->owner && text_equal(type_of(from), type_of(to)) &&
           (both_ways ? faces(from, "both") && faces(to, "both") : faces(from, "out") && faces(to, "in"));
}

static size_t connections_of(const wiring *self, size_t end) {
    size_t count = 0;
    EACH (each, &self->connections)
        count += each->server == end || each->dialler == end;
    return count;
}

static bool connect_ports(wiring *self, size_t from, size_t to, error *err) {
    const wired_port *ports = self->ports.items;
    bool from_serves = json_get_flag(ports[from].port, "serves");
    connection added = {from_serves ? from : to, from_serves ? to : from};
    if (from_serves == json_get_flag(ports[to].port, "serves") || ports[added.server].owner->processes > 1)
        return fail(err, ERR_INPUT, "of %s and %s, exactly one must serve the %s, and as one process",
                    ports[from].owner->name, ports[to].owner->name, type_of(&ports[to]));
    EACH (each, &self->connections)
        if (each->server == added.server && each->dialler == added.dialler)
            return true;
    const size_t ends[] = {from, to};
    for (size_t i = 0; i < COUNT(ends); i++)
        if (!json_get_flag(ports[ends[i]].port, "many") && connections_of(self, ends[i]))
            return fail(err, ERR_INPUT, "the %s of %s are already wired to another stage", type_of(&ports[ends[i]]),
                        ports[ends[i]].owner->name);
    PUSH(&self->connections, added);
    return true;
}

static bool match_edge(wiring *self, const manifest_edge *edge, error *err) {
    bool matched = false, other_arrow = false, reversed = false;
    EACH (from, &self->ports) {
        EACH (to, &self->ports) {
            if (!text_equal(to->owner->is_added_logger ? "logger" : to->owner->name, edge->to) ||
                !(text_equal(edge->from, "*") || text_equal(from->owner->name, edge->from)))
                continue;
            other_arrow |= fits(from, to, !edge->both_ways);
            reversed |= fits(to, from, false);
            if (!fits(from, to, edge->both_ways))
                continue;
            matched = true;
            if (!connect_ports(self, (size_t)(from - self->ports.items), (size_t)(to - self->ports.items), err))
                return false;
        }
    }
    const char *hint = other_arrow ? (edge->both_ways ? "; write ->" : "; write <->")
                       : reversed  ? "; it goes the other way"
                                   : "";
    return matched || fail(err, ERR_INPUT, "impossible wiring: no port of %s fits %s %s%s", edge->from,
                           edge->both_ways ? "<->" : "->", edge->to, hint);
}

static bool check_plug(const wiring *self, const pipeline *line, const wired_port *end, error *err) {
    if (connections_of(self, (size_t)(end - self->ports.items)) ||
        (json_get_flag(end->port, "lone_skips") && end->owner->processes == 1))
        return true;
    const char *name = end->owner->name;
    return fail(err, ERR_INPUT, "%s: impossible wiring: the %s of %s are not wired; [wiring] needs `%s %s %s`",
                line->manifest.path, type_of(end), name, faces(end, "in") ? "STAGE" : name,
                faces(end, "both") ? "<->" : "->", faces(end, "in") ? name : "STAGE");
}

bool wiring_match(wiring *self, const pipeline *line, error *err) {
    size_t index;
    const json_t *port;
    self->line = line;
    EACH (owner, &line->stages)
        json_array_foreach (json_object_get(owner->description, "ports"), index, port)
            PUSH(&self->ports, (wired_port){owner, .port = port});
    EACH (edge, &line->manifest.edges)
        if (!match_edge(self, edge, err))
            return wrap(err, "%s", edge->origin);
    EACH (end, &self->ports)
        if (!check_plug(self, line, end, err))
            return false;
    return true;
}

/* A socket's path may have 107 bytes, so the folder cannot lie in the run's. */
bool socket_folder_make(const char *run_folder, file_path *out, error *err) {
    const char *temporary = getenv("TMPDIR");
    if (!temporary || *temporary != '/' || strlen(temporary) > 60 || !path_is_folder(temporary))
        temporary = "/tmp";
    struct stat info;
    const uint64_t identity[] = {getuid(), run_folder && stat(run_folder, &info) == 0
                                               ? hash_number(info.st_dev, info.st_ino)
                                               : (uint64_t)getpid()};
    file_path folder =
        path_format("%s/gradpipe-%s", temporary, hash_hex(hash_bytes(0, identity, sizeof identity)).text);
    folder_remove(folder.text);
    if (mkdir(folder.text, 0700) != 0) /* also when somebody else's is in the way */
        return fail_errno(err, ERR_SYSTEM, "creating %s for the run's sockets", folder.text);
    *out = folder;
    return true;
}

static bool add_segment(descriptor_list *segments, error *err) {
    int made;
    if (!segment_create(&made, err))
        return false;
    const int kept = fcntl(made, F_DUPFD_CLOEXEC, LIFELINE_DESCRIPTOR + 1); /* a stage gets it under this number */
    const bool ok = kept >= 0 || fail_errno(err, ERR_SYSTEM, "creating shared memory");
    close(made);
    if (ok)
        PUSH(segments, kept);
    return ok;
}

static bool open_segments(wired_port *end, error *err) {
    for (int rank = 0; json_get_flag(end->port, "segment") && rank < end->owner->processes; rank++)
        if (!add_segment(&end->segments, err))
            return false;
    return true;
}

bool wiring_open(wiring *self, const char *command, const char *socket_folder, error *err) {
    self->socket_folder = path_format("%s", socket_folder);
    size_t kept = 0;
    EACH (each, &self->connections)
        if (stage_declares(self->ports.items[each->server].owner, "commands", command) &&
            stage_declares(self->ports.items[each->dialler].owner, "commands", command))
            self->connections.items[kept++] = *each;
    self->connections.count = kept;
    EACH (end, &self->ports) {
        end->endpoint = end->next_endpoint = self->endpoints++;
        if (!open_segments(end, err))
            return false;
    }
    self->common_segments = NEW_ARRAY(descriptor_list, self->line->stages.count);
    EACH (owner, &self->line->stages)
        if (json_get_flag(owner->description, "common_segment") &&
            !add_segment(&self->common_segments[owner - self->line->stages.items], err))
            return false;
    return true;
}

static void close_segments(descriptor_list *segments) {
    EACH (descriptor, segments)
        close(*descriptor);
    free(segments->items);
}

static file_path socket_path(const wiring *self, int number) {
    return path_format("%s/%d", self->socket_folder.text, number);
}

void wiring_close(wiring *self) {
    EACH (end, &self->ports)
        close_segments(&end->segments);
    for (size_t i = 0; self->common_segments && i < self->line->stages.count; i++)
        close_segments(&self->common_segments[i]);
    for (int number = 0; number < self->endpoints; number++)
        unlink(socket_path(self, number).text);
    free(self->common_segments);
    free(self->ports.items);
    free(self->connections.items);
    *self = (wiring){0};
}

file_path process_name(const pipeline_stage *owner, int rank) {
    bool ranked = owner->processes > 1 || json_get_flag(owner->description, "ranked");
    return ranked ? path_format("%s.%d", owner->name, rank) : path_format("%s", owner->name);
}

static json_t *endpoint(const wiring *self, int number) {
    return json_text(path_format("ipc://%s", socket_path(self, number).text).text);
}

/* The endpoint as a process of `owner` that starts now would be told it. */
static json_t *endpoint_for(const wiring *self, const wired_port *server, const pipeline_stage *owner) {
    return endpoint(self, wiring_are_joined(self, owner, server->owner) ? server->next_endpoint : server->endpoint);
}

static void hand_down_segment(json_t *to, const wired_port *end, int rank, descriptor_list *inherited) {
    if (!end->segments.count)
        return;
    json_object_set_new(to, "segment", json_integer(end->segments.items[rank]));
    PUSH(inherited, end->segments.items[rank]);
}

static json_t *describe_peers(const wiring *self, size_t own, descriptor_list *inherited) {
    json_t *peers = json_array();
    EACH (each, &self->connections) {
        if (each->server != own && each->dialler != own)
            continue;
        const wired_port *other = &self->ports.items[each->server == own ? each->dialler : each->server];
        for (int rank = 0; rank < other->owner->processes; rank++) {
            json_t *peer =
                json_build("{ss so*}", "name", process_name(other->owner, rank).text, "connect",
                           each->dialler == own ? endpoint_for(self, other, self->ports.items[own].owner) : NULL);
            hand_down_segment(peer, other, rank, inherited);
            json_array_append_new(peers, peer);
        }
    }
    return peers;
}

static const wired_port *port_for(const wiring *self, const pipeline_stage *owner, const json_t *port) {
    EACH (end, &self->ports)
        if (end->owner == owner && text_equal(type_of(end), json_get_text(port, "type")) &&
            faces(end, json_get_text(port, "direction")))
            return end;
    return NULL;
}

void wiring_describe(const wiring *self, const pipeline_stage *owner, int rank, json_t *hello,
                     descriptor_list *inherited) {
    json_t *ports = json_array();
    size_t index;
    const json_t *declared;
    json_array_foreach (json_object_get(owner->description, "ports"), index, declared) {
        const wired_port *end = port_for(self, owner, declared);
        json_t *port =
            json_build("{ss ss so* so}", "type", type_of(end), "direction", json_get_text(end->port, "direction"),
                       "bind", json_get_flag(end->port, "serves") ? endpoint_for(self, end, owner) : NULL, "peers",
                       describe_peers(self, (size_t)(end - self->ports.items), inherited));
        hand_down_segment(port, end, rank, inherited);
        json_array_append_new(ports, port);
    }
    json_object_set_new(hello, "ports", ports);
    EACH (common, &self->common_segments[owner - self->line->stages.items]) {
        json_object_set_new(hello, "common_segment", json_integer(*common));
        PUSH(inherited, *common);
    }
}

bool wiring_is_dialled(const wiring *self, const pipeline_stage *owner) {
    EACH (each, &self->connections)
        if (self->ports.items[each->server].owner == owner)
            return true;
    return false;
}

static bool serves_anything(const wiring *self, const pipeline_stage *owner) {
    EACH (end, &self->ports)
        if (end->owner == owner && json_get_flag(end->port, "serves"))
            return true;
    return false;
}

/* Whether `owner` dials `other`, directly or through others, for anything but its records. `depth` ends a circle. */
static bool depends_on(const wiring *self, const pipeline_stage *owner, const pipeline_stage *other, size_t depth) {
    if (owner == other || depth == 0 || !serves_anything(self, owner))
        return owner == other;
    EACH (each, &self->connections) {
        const wired_port *dialler = &self->ports.items[each->dialler];
        if (dialler->owner == owner && !text_equal(type_of(dialler), "events") &&
            depends_on(self, self->ports.items[each->server].owner, other, depth - 1))
            return true;
    }
    return false;
}

bool wiring_are_joined(const wiring *self, const pipeline_stage *a, const pipeline_stage *b) {
    return depends_on(self, a, b, self->line->stages.count) || depends_on(self, b, a, self->line->stages.count);
}

bool wiring_restarts_in_place(const wiring *self, const pipeline_stage *owner) {
    bool possible = serves_anything(self, owner);
    EACH (other, &self->line->stages)
        possible &= !wiring_are_joined(self, owner, other) || json_get_flag(other->description, "restarts_in_place");
    EACH (each, &self->connections) {
        const wired_port *end = &self->ports.items[each->dialler];
        /* A stage that was swapped in may do without a port. */
        if (wiring_are_joined(self, owner, self->ports.items[each->server].owner) &&
            !wiring_are_joined(self, owner, end->owner) &&
            stage_declared_port(end->owner, type_of(end), json_get_text(end->port, "direction")))
            possible &= json_get_flag(end->owner->description, "redials");
    }
    return possible;
}

bool wiring_still_fits(const wiring *self, const pipeline_stage *owner) {
    EACH (other, &self->line->stages)
        if (wiring_are_joined(self, owner, other) && stage_declared_port(other, "events", "out") &&
            !json_get_flag(other->description, "redials"))
            return false;
    size_t index;
    const json_t *port;
    json_array_foreach (json_object_get(owner->description, "ports"), index, port) {
        const wired_port *end = port_for(self, owner, port);
        if (!end || json_get_flag(port, "serves") != json_get_flag(end->port, "serves") ||
            json_get_flag(port, "segment") != json_get_flag(end->port, "segment"))
            return false;
    }
    EACH (end, &self->ports)
        if (end->owner == owner && !(text_equal(type_of(end), "events") && faces(end, "out")) &&
            !stage_declared_port(owner, type_of(end), json_get_text(end->port, "direction")))
            return false;
    return !json_get_flag(owner->description, "common_segment") ||
           self->common_segments[owner - self->line->stages.items].count;
}

void wiring_prepare_endpoints(wiring *self, const pipeline_stage *owner) {
    EACH (end, &self->ports)
        if (wiring_are_joined(self, owner, end->owner) && json_get_flag(end->port, "serves"))
            end->next_endpoint = self->endpoints++;
}

static json_t *redial_message(const wiring *self, const wired_port *server) {
    return message_new("redial", 0,
                       json_build("{ss ss so}", "name", process_name(server->owner, 0).text, "port", type_of(server),
                                  "connect", endpoint(self, server->endpoint)));
}

json_t *wiring_publish_endpoints(wiring *self, const pipeline_stage *owner) {
    json_t *messages = json_array();
    EACH (end, &self->ports) {
        if (!wiring_are_joined(self, owner, end->owner) || end->endpoint == end->next_endpoint)
            continue;
        unlink(socket_path(self, end->endpoint).text);
        end->endpoint = end->next_endpoint;
        json_array_append_new(messages, redial_message(self, end));
    }
    return messages;
}

void wiring_withhold_loggers(const wiring *self, json_t *hello) {
    size_t index, at;
    json_t *port, *peer;
    json_array_foreach (json_object_get(hello, "ports"), index, port)
        json_array_foreach (json_object_get(port, "peers"), at, peer)
            if (text_equal(json_get_text(port, "type"), "events") && json_object_get(peer, "connect"))
                json_object_set_new(peer, "connect", endpoint(self, -1));
}

json_t *wiring_redial_loggers(const wiring *self) {
    json_t *messages = json_array();
    EACH (end, &self->ports)
        if (text_equal(type_of(end), "events") && json_get_flag(end->port, "serves"))
            json_array_append_new(messages, redial_message(self, end));
    return messages;
}

/* The logger that is added beside the user's stays the pipeline's last stage. */
static void follow_last_stage(wiring *self, const pipeline_stage *was) {
    EACH (end, &self->ports)
        if (end->owner == was && pipeline_has_added_logger(self->line))
            end->owner = &self->line->stages.items[self->line->stages.count - 1];
}

void wiring_add_logger(wiring *self, const pipeline_stage *logger) {
    const size_t stages = self->line->stages.count, added = self->ports.count;
    follow_last_stage(self, logger);
    descriptor_list *common = NEW_ARRAY(descriptor_list, stages);
    memcpy(common, self->common_segments, (stages - 1) * sizeof *common);
    free(self->common_segments);
    self->common_segments = common;
    const int number = self->endpoints++;
    PUSH(&self->ports, (wired_port){logger, stage_declared_port(logger, "events", "in"), .endpoint = number,
                                    .next_endpoint = number});
    for (size_t i = 0; i < added; i++)
        if (fits(&self->ports.items[i], &self->ports.items[added], false))
            PUSH(&self->connections, (connection){added, i});
}

void wiring_remove_logger(wiring *self) {
    const size_t added = --self->ports.count;
    while (self->connections.count && self->connections.items[self->connections.count - 1].server == added)
        self->connections.count--;
    follow_last_stage(self, self->line->stages.items + self->line->stages.count);
}

json_t *wiring_announce_logger(const wiring *self, const pipeline_stage *logger) {
    const wired_port *end = port_for(self, logger, stage_declared_port(logger, "events", "in"));
    return message_new(
        "add_logger", 0,
        json_build("{ss so}", "name", process_name(logger, 0).text, "connect", endpoint(self, end->endpoint)));
}
