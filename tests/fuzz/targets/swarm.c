/* A swarm's messages. Ids and hashes cannot be guessed, so the input is not a message but a list of changes to those
 * that one *liar* sends in a simulated swarm of three, which a fourth peer joins late:
 *
 *     {"seed": 1, "liar": 0, "format": 2, "local_steps": 0, "apart": false, "waits": false, "changes": [CHANGE, ...]}
 *
 * A latecomer that is `apart` needs a whole state. With `waits`, the run outlasts the swarm's patience.
 * A change applies to the messages of its `type` that have the field `with`, if it names one; it passes over `skip` of
 * them, and takes the next `times`. It has any of:
 *
 *     set     values to put into the message, at any depth; null leaves a list's item as it is
 *     number  [index, value]: one integer of a beacon's payload
 *     byte    [index, value] of the payload
 *     cut     bytes off the payload's end
 *     key     draws one change anywhere in the message or, if it is odd, in the payload
 *
 * No peer may crash, leak or spin, nor be led to say something that another honest one cannot read. */
#include "tests/fuzz/fuzz.h"
#include "tests/unit/simulator.h"
#include "wire/message.h"

enum { FOUNDERS = 3, MOST_CHANGES = 16 };

static struct {
    const json_t *changes;
    const node *liar;
    int64_t seen[MOST_CHANGES];
} script;

static void merge(json_t *into, json_t *patch);

/* The value that stands in place of `old`. */
static json_t *patched(json_t *old, json_t *patch) {
    if (!old || json_typeof(old) != json_typeof(patch) || !(json_object_size(patch) || json_array_size(patch)))
        return json_deep_copy(patch);
    merge(old, patch);
    return json_incref(old);
}

static void merge(json_t *into, json_t *patch) {
    const char *name;
    size_t index;
    json_t *value;
    json_object_foreach (patch, name, value)
        json_object_set_new(into, name, patched(json_object_get(into, name), value));
    json_array_foreach (patch, index, value) {
        if (index >= json_array_size(into))
            json_array_append_new(into, json_deep_copy(value));
        else if (!json_is_null(value))
            json_array_set_new(into, index, patched(json_array_get(into, index), value));
    }
}

static void replace(buffer *payload, buffer changed) {
    free(payload->items);
    *payload = changed;
}

/* Integers have seven bits a byte, and the top bit says that more follow. */
static void set_number(buffer *payload, int64_t index, uint64_t value) {
    buffer changed = {0};
    int64_t at = 0;
    EACH (byte, payload) {
        const bool is_last = !(*byte & 128);
        if (at != index)
            buffer_append(&changed, byte, 1);
        for (bool more = at == index && is_last; more; value >>= 7) {
            more = value > 127;
            buffer_append(&changed, &(unsigned char){(value & 127) | (more ? 128 : 0)}, 1);
        }
        at += is_last;
    }
    replace(payload, changed);
}

static void change_at_random(json_t *message, buffer *payload, uint64_t key) {
    buffer text = {0}, changed = {0};
    if (key % 2 && payload->count) {
        mutate_bytes(payload->items, payload->count, key, &changed);
        replace(payload, changed);
        return;
    }
    json_append(&text, message, 0);
    json_t *mutant = mutate_json(text.items, text.count, key, &changed)
                         ? json_loadb(changed.items, changed.count, JSON_ALLOW_NUL, NULL)
                         : NULL;
    json_object_clear(message);
    json_object_update_new(message, mutant);
    free(text.items);
    free(changed.items);
}

static void apply_change(json_t *change, json_t *message, buffer *payload) {
    int64_t index, value;
    if (json_is_object(json_object_get(change, "set")))
        merge(message, json_object_get(change, "set"));
    if (json_unpack(change, "{s[II]}", "number", &index, &value) == 0)
        set_number(payload, index, (uint64_t)value);
    if (json_unpack(change, "{s[II]}", "byte", &index, &value) == 0 && payload->count)
        payload->items[(uint64_t)index % payload->count] = (char)value;
    payload->count -= (size_t)fuzz_count(change, "cut", (int64_t)payload->count);
    if (json_unpack(change, "{sI}", "key", &value) == 0)
        change_at_random(message, payload, (uint64_t)value);
}

static bool applies(const json_t *change, const json_t *message, int64_t *seen) {
    const char *with = json_get_text(change, "with");
    if (!message_is(message, json_get_text(change, "type")) || (with && !json_object_get(message, with)))
        return false;
    const int64_t taken = (*seen)++ - fuzz_count(change, "skip", INT32_MAX);
    return taken >= 0 && taken < json_get_integer(change, "times", 1);
}

static void tamper(node *from, const node *to, json_t *message, buffer *payload) {
    if (from != script.liar) {
        const char *cause = json_get_text(message, "cause");
        CHECK(to == script.liar || !cause || !(strstr(cause, "a beacon of") || strstr(cause, "a plan of")));
        return;
    }
    for (size_t i = 0; i < MIN(json_array_size(script.changes), (size_t)MOST_CHANGES); i++)
        if (applies(json_array_get(script.changes, i), message, &script.seen[i]))
            apply_change(json_array_get(script.changes, i), message, payload);
    for (const node *other = from->world->nodes; other < from->world->nodes + from->world->count; other++)
        if (json_get_integer(message, "id", 0) == other->own.id) /* it may take any name but an honest peer's */
            json_object_set_new(message, "id", json_integer(from->own.id));
}

static void show_all(const world *all) {
    for (const node *it = all->nodes; it < all->nodes + all->count; it++) {
        if (!it->swarm)
            continue;
        json_decref(swarm_table(it->swarm));
        json_decref(swarm_endpoints(it->swarm));
        free(swarm_doing(it->swarm));
    }
}

void fuzz_swarm(const char *data, size_t size) {
    json_t *input = json_loadb(data, size, JSON_ALLOW_NUL, NULL);
    if (!input)
        return;
    world *all = world_new((world_settings){.seed = (uint64_t)json_get_integer(input, "seed", 0),
                                            .steps = 4,
                                            .target_rows = 12,
                                            .local_steps = fuzz_count(input, "local_steps", 2),
                                            .min_peers = FOUNDERS,
                                            .format = (codec)fuzz_count(input, "format", CODEC_COUNT - 1),
                                            .blocks = 4,
                                            .latency = 0.01,
                                            .has_liar = true});
    memset(&script, 0, sizeof script);
    script.changes = json_object_get(input, "changes");
    script.liar = &all->nodes[fuzz_count(input, "liar", FOUNDERS)];
    all->tamper = tamper;
    for (int i = 0; i < FOUNDERS; i++)
        world_add(all, (node_settings){.is_outbound = i == 2, .batch_seconds = 0.1});
    world_run(all, 0.45);
    world_add(all, (node_settings){.batch_seconds = 0.1, .has_other_weights = json_get_flag(input, "apart")});
    show_all(all);
    world_run(all, json_get_flag(input, "waits") ? 35 : 1);
    show_all(all);
    world_free(all);
    json_decref(input);
}
