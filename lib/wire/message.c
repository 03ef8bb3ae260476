#include "wire/message.h"

#include <msgpack.h>
#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/text.h"

json_t *message_new(const char *type, int64_t step, json_t *fields) {
    json_t *message = fields ? fields : json_object();
    json_object_set_new(message, "v", json_integer(PROTOCOL_VERSION));
    json_object_set_new(message, "type", json_string(type));
    json_object_set_new(message, "step", json_integer(step));
    return message;
}

static int append_packed(void *out, const char *bytes, size_t size) {
    buffer_append(out, bytes, size);
    return 0;
}

static void pack_text(msgpack_packer *packer, const char *text, size_t size) {
    msgpack_pack_str(packer, size);
    msgpack_pack_str_body(packer, text, size);
}

static void pack(msgpack_packer *packer, json_t *value) {
    const char *key;
    json_t *item;
    size_t index;
    if (json_is_object(value)) {
        msgpack_pack_map(packer, json_object_size(value));
        json_object_foreach (value, key, item) {
            pack_text(packer, key, strlen(key));
            pack(packer, item);
        }
    } else if (json_is_array(value)) {
        msgpack_pack_array(packer, json_array_size(value));
        json_array_foreach (value, index, item)
            pack(packer, item);
    } else if (json_is_string(value)) {
        pack_text(packer, json_string_value(value), json_string_length(value));
    } else if (json_is_integer(value)) {
        msgpack_pack_int64(packer, json_integer_value(value));
    } else if (json_is_real(value)) {
        msgpack_pack_double(packer, json_real_value(value));
    } else if (json_is_boolean(value)) {
        (json_is_true(value) ? msgpack_pack_true : msgpack_pack_false)(packer);
    } else {
        msgpack_pack_nil(packer);
    }
}

void message_encode(const json_t *message, buffer *out) {
    msgpack_packer packer;
    msgpack_packer_init(&packer, out, append_packed);
    pack(&packer, (json_t *)message);
}

static json_t *unpack(const msgpack_object *object);

/* Keys are read as C strings, so with a NUL in it one would pass for another. */
static bool is_key(const msgpack_object *key) {
    return key->type == MSGPACK_OBJECT_STR && !(key->via.str.size && memchr(key->via.str.ptr, 0, key->via.str.size));
}

static json_t *unpack_map(const msgpack_object_map *map) {
    json_t *value = json_object();
    for (uint32_t i = 0; i < map->size; i++) {
        const msgpack_object *key = &map->ptr[i].key;
        if (!is_key(key) ||
            json_object_setn_new(value, key->via.str.ptr, key->via.str.size, unpack(&map->ptr[i].val)) != 0) {
            json_decref(value);
            return NULL;
        }
    }
    return value;
}

static json_t *unpack_array(const msgpack_object_array *array) {
    json_t *value = json_array();
    for (uint32_t i = 0; i < array->size; i++) {
        if (json_array_append_new(value, unpack(&array->ptr[i])) != 0) {
            json_decref(value);
            return NULL;
        }
    }
    return value;
}

/* NULL for what JSON cannot hold. */
static json_t *unpack(const msgpack_object *object) {
    switch (object->type) {
    case MSGPACK_OBJECT_NIL:
        return json_null();
    case MSGPACK_OBJECT_BOOLEAN:
        return json_boolean(object->via.boolean);
    case MSGPACK_OBJECT_POSITIVE_INTEGER:
        return object->via.u64 <= INT64_MAX ? json_integer(object->via.i64) : NULL;
    case MSGPACK_OBJECT_NEGATIVE_INTEGER:
        return json_integer(object->via.i64);
    case MSGPACK_OBJECT_FLOAT32:
    case MSGPACK_OBJECT_FLOAT64:
        return json_figure(object->via.f64);
    case MSGPACK_OBJECT_STR:
        return json_stringn(object->via.str.size ? object->via.str.ptr : "", object->via.str.size);
    case MSGPACK_OBJECT_ARRAY:
        return unpack_array(&object->via.array);
    case MSGPACK_OBJECT_MAP:
        return unpack_map(&object->via.map);
    default:
        return NULL;
    }
}

static bool check_envelope(const json_t *message, error *err) {
    int64_t version, step;
    const char *type;
    if (!message)
        return fail(err, ERR_INPUT,
                    "a message holds binary data, invalid UTF-8, a key that is not plain text or an integer over 2^63");
    if (!json_take(message, err, "a message's envelope", "{sI ss sI}", "v", &version, "type", &type, "step", &step))
        return false;
    return version == PROTOCOL_VERSION ||
           fail(err, ERR_INPUT, "a message has protocol version %" PRId64 ", not %d", version, PROTOCOL_VERSION);
}

typedef struct {
    uint64_t bytes;   /* of the value itself, without its members */
    uint64_t members; /* the keys count too */
} value_extent;

static value_extent measure_value(const uint8_t *at, size_t left) {
    /* Of the types from 0xc0 to 0xdf: the bytes of the length that follows, and those that follow whatever it is. */
    static const uint8_t length_bytes[32] = {[4] = 1, 2, 4, 1, 2, 4, [0x19] = 1, 2, 4, 2, 4, 2, 4};
    static const uint8_t fixed_bytes[32] = {[7] = 1, 1, 1, 4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17};
    const uint64_t type = *at;
    if (type < 0x80 || type >= 0xe0)
        return (value_extent){1, 0};
    if (type < 0xa0)
        return (value_extent){1, (type & 15) * (type < 0x90 ? 2 : 1)};
    if (type < 0xc0)
        return (value_extent){1 + (type & 31), 0};
    uint64_t length = 0;
    for (size_t i = 1; i <= length_bytes[type & 31] && i < left; i++)
        length = length << 8 | at[i];
    const uint64_t head = 1 + length_bytes[type & 31] + fixed_bytes[type & 31];
    return type < 0xdc ? (value_extent){head + length, 0} : (value_extent){head, length * (type < 0xde ? 1 : 2)};
}

/* How many values the headers announce. msgpack-c allocates for those before it has seen any of them. */
static uint64_t count_announced(const uint8_t *bytes, size_t size) {
    uint64_t announced = 1;
    for (uint64_t at = 0, seen = 0; at < size && seen < announced && announced <= MESSAGE_MOST_VALUES; seen++) {
        const value_extent extent = measure_value(bytes + at, size - at);
        at += extent.bytes;
        announced += extent.members;
    }
    return announced;
}

bool message_decode(const void *bytes, size_t size, json_t **out, error *err) {
    *out = NULL;
    const uint64_t values = count_announced(bytes, size);
    if (values > size)
        return fail(err, ERR_INPUT, "a message is not one msgpack value");
    if (values > MESSAGE_MOST_VALUES)
        return fail(err, ERR_INPUT, "a message has more than %s values", figure_count(MESSAGE_MOST_VALUES).text);
    msgpack_unpacked unpacked;
    msgpack_unpacked_init(&unpacked);
    size_t used = 0;
    bool whole = msgpack_unpack_next(&unpacked, bytes, size, &used) == MSGPACK_UNPACK_SUCCESS && used == size;
    *out = whole ? unpack(&unpacked.data) : NULL;
    msgpack_unpacked_destroy(&unpacked);
    if (whole ? check_envelope(*out, err) : fail(err, ERR_INPUT, "a message is not one msgpack value"))
        return true;
    json_decref(*out);
    *out = NULL;
    return false;
}

bool message_is(const json_t *message, const char *type) {
    return text_equal(json_get_text(message, "type"), type);
}

int64_t message_step(const json_t *message) {
    return json_get_integer(message, "step", 0);
}

void message_take(const json_t *message, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    json_error_t problem;
    int status = json_vunpack_ex((json_t *)message, &problem, 0, format, arguments);
    va_end(arguments);
    if (status != 0)
        message_reject(message, "%s", problem.text);
}

void message_reject(const json_t *message, const char *format, ...) {
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    const char *sender = json_get_text(message, "from");
    protocol_broken("%s sent a bad `%s` message: %s", sender ? sender : "the supervisor",
                    json_get_text(message, "type"), cause);
}

void protocol_broken(const char *format, ...) {
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    text_print_line(stderr, "%s", cause);
    _exit(EXIT_PROTOCOL_BROKEN);
}
