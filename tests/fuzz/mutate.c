#include "base/random.h"
#include "fuzz.h"

static size_t draw(uint64_t *key, size_t count) {
    *key = random_bits(*key, 0);
    return count ? *key % count : 0;
}

void mutate_bytes(const char *data, size_t size, uint64_t key, buffer *out) {
    const size_t at = draw(&key, size + 1), from = draw(&key, size + 1);
    const size_t dropped = draw(&key, MIN(size - at, 4) + 1), copied = draw(&key, MIN(size - from, 8) + 1);
    buffer_append(out, data, at);
    if (draw(&key, 2))
        buffer_append(out, data + from, copied);
    else
        buffer_append(out, &(char){(char)draw(&key, 256)}, 1);
    buffer_append(out, data + at + dropped, size - at - dropped);
}

/* Where a value lies: under `name` in an object, or at `index` in an array. */
typedef struct {
    json_t *parent, *value;
    const char *name;
    size_t index;
} json_place;

typedef VECTOR(json_place) place_list;

static void list_places(json_t *parent, place_list *places) {
    const char *name;
    size_t index;
    json_t *value;
    json_object_foreach (parent, name, value) {
        PUSH(places, (json_place){parent, value, name, 0});
        list_places(value, places);
    }
    json_array_foreach (parent, index, value) {
        PUSH(places, (json_place){parent, value, NULL, index});
        list_places(value, places);
    }
}

static json_t *edge_value(uint64_t *key) {
    static const char *const edges[] = {
        "null",    "true",   "false",       "0",           "1",           "-1",
        "0.5",     "1e300",  "255",         "65536",       "2147483647",  "4294967296",
        "[]",      "{}",     "\"\"",        "\" \"",       "\"\\u0000\"", "9223372036854775807",
        "\"\\n\"", "\"..\"", "\"\\u00e9\"", "\"\\u2581\"", "[0]",         "72057594037927935",
    };
    return json_loads(edges[draw(key, COUNT(edges))], JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
}

static json_t *mutated_text(const char *text, uint64_t key) {
    buffer changed = {0};
    mutate_bytes(text, strlen(text), key, &changed);
    json_t *value = json_text(changed.items);
    free(changed.items);
    return value;
}

static json_t *nearby_value(const json_t *value, uint64_t *key) {
    if (json_is_string(value))
        return mutated_text(json_string_value(value), *key);
    if (json_is_integer(value))
        return json_integer(json_integer_value(value) ^ 1 << draw(key, 4));
    return json_is_boolean(value) ? json_boolean(json_is_false(value)) : edge_value(key);
}

static void put(const json_place *place, json_t *value) {
    if (place->name)
        json_object_set_new(place->parent, place->name, value);
    else
        json_array_set_new(place->parent, place->index, value);
}

static void add_beside(const json_place *place, const json_place *other, uint64_t key) {
    if (!place->name) {
        json_array_insert_new(place->parent, place->index, json_deep_copy(other->value));
        return;
    }
    json_t *name = other->name ? json_text(other->name) : mutated_text(place->name, key);
    json_object_set_new(place->parent, json_string_value(name), json_deep_copy(other->value));
    json_decref(name);
}

static void change(const place_list *places, uint64_t key) {
    const json_place *place = &places->items[draw(&key, places->count)];
    const json_place *other = &places->items[draw(&key, places->count)];
    const size_t way = draw(&key, 8);
    if (way == 0 && place->name)
        json_object_del(place->parent, place->name);
    else if (way == 0)
        json_array_remove(place->parent, place->index);
    else if (way <= 2)
        add_beside(place, way == 1 ? other : place, key);
    else if (way == 3)
        put(place, json_deep_copy(other->value));
    else
        put(place, way == 4 ? edge_value(&key) : nearby_value(place->value, &key));
}

bool mutate_json(const char *data, size_t size, uint64_t key, buffer *out) {
    json_t *root = json_loadb(data, size, JSON_ALLOW_NUL, NULL);
    place_list places = {0};
    list_places(json_is_object(root) ? root : NULL, &places);
    if (places.count) {
        change(&places, key);
        json_append(out, root, 0);
    }
    free(places.items);
    json_decref(root);
    return places.count > 0;
}
