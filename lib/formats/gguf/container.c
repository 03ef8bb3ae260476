#include "formats/gguf/container.h"

#include <string.h>

enum { VERSION = 3, ARRAY = 9 };

static void append_32(buffer *out, uint32_t value) {
    buffer_append(out, &value, sizeof value);
}

static void append_64(buffer *out, int64_t value) {
    buffer_append(out, &value, sizeof value);
}

static void append_text(buffer *out, const char *text, size_t size) {
    append_64(out, (int64_t)size);
    buffer_append(out, text, size);
}

static void append_value(buffer *out, gguf_key_type type, const json_t *value) {
    if (type == GGUF_TEXT)
        append_text(out, json_string_value(value), json_string_length(value));
    else if (type == GGUF_FLOAT)
        buffer_append(out, &(float){(float)json_number_value(value)}, sizeof(float));
    else if (type == GGUF_FLAG)
        buffer_append(out, &(uint8_t){json_is_true(value)}, 1);
    else
        append_32(out, (uint32_t)json_integer_value(value));
}

void gguf_header_free(gguf_header *self) {
    free(self->keys.items);
    free(self->tensors.items);
}

void gguf_put(gguf_header *self, const char *key, gguf_key_type type, json_t *value) {
    CHECK(value);
    buffer *out = &self->keys, name = {0};
    buffer_print(&name, "%s%s", *key == '.' ? self->architecture : "", key);
    append_text(out, name.items, name.count);
    free(name.items);
    if (json_is_array(value)) {
        append_32(out, ARRAY);
        append_32(out, type);
        append_64(out, (int64_t)json_array_size(value));
        for (size_t i = 0; i < json_array_size(value); i++)
            append_value(out, type, json_array_get(value, i));
    } else {
        append_32(out, type);
        append_value(out, type, value);
    }
    json_decref(value);
    self->key_count++;
}

void gguf_put_size(gguf_header *self, const char *key, int64_t value) {
    gguf_put(self, key, GGUF_UINT32, json_integer(MIN(value, INT32_MAX)));
}

void gguf_put_real(gguf_header *self, const char *key, double value) {
    gguf_put(self, key, GGUF_FLOAT, json_real(value));
}

void gguf_put_flag(gguf_header *self, const char *key, bool value) {
    gguf_put(self, key, GGUF_FLAG, json_boolean(value));
}

void gguf_put_text(gguf_header *self, const char *key, const char *value) {
    gguf_put(self, key, GGUF_TEXT, json_text(value));
}

void gguf_add_tensor(gguf_header *self, const char *name, const int64_t sizes[3], gguf_type type) {
    const int axes = sizes[1] == 0 ? 1 : sizes[2] == 0 ? 2 : 3;
    int64_t elements = 1;
    append_text(&self->tensors, name, strlen(name));
    append_32(&self->tensors, (uint32_t)axes);
    for (int axis = 0; axis < axes; axis++) {
        append_64(&self->tensors, sizes[axis]);
        elements *= sizes[axis];
    }
    append_32(&self->tensors, type);
    append_64(&self->tensors, self->data_bytes);
    self->data_bytes += round_up(gguf_bytes(type, elements), GGUF_ALIGNMENT);
    self->tensor_count++;
}

buffer gguf_header_bytes(const gguf_header *self) {
    buffer out = {0};
    buffer_append(&out, "GGUF", 4);
    append_32(&out, VERSION);
    append_64(&out, self->tensor_count);
    append_64(&out, self->key_count);
    buffer_append(&out, self->keys.items, self->keys.count);
    buffer_append(&out, self->tensors.items, self->tensors.count);
    while (out.count % GGUF_ALIGNMENT)
        buffer_append(&out, "", 1);
    return out;
}
