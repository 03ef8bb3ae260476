#include "wire/floats.h"

#include <nettle/base64.h>

json_t *floats_as_text(const float *values, int64_t count) {
    const size_t bytes = (size_t)count * sizeof(float), length = BASE64_ENCODE_RAW_LENGTH(bytes);
    char *text = allocate(1, length + 1);
    base64_encode_raw(text, bytes, (const uint8_t *)values);
    json_t *made = json_stringn_nocheck(text, length);
    free(text);
    return made;
}

float *floats_take(const json_t *message, const char *key, int64_t *count) {
    const char *text;
    size_t length, bytes;
    message_take(message, "{ss%}", key, &text, &length);
    float *values = allocate(1, BASE64_DECODE_LENGTH(length) + 1);
    struct base64_decode_ctx decoder;
    base64_decode_init(&decoder);
    if (!base64_decode_update(&decoder, &bytes, (uint8_t *)values, length, text) || !base64_decode_final(&decoder) ||
        bytes % sizeof(float))
        message_reject(message, "its %s is not the base64 of float32 values", key);
    *count = (int64_t)(bytes / sizeof(float));
    return values;
}
