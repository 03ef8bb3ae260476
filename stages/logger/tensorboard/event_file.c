#include "event_file.h"

#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "numbers are written as they lie in memory");

enum { WIRE_VARINT = 0, WIRE_DOUBLE = 1, WIRE_BYTES = 2, WIRE_FLOAT = 5 };

/* The numbers of the fields, and two values, in TensorBoard's event.proto, summary.proto and tensor.proto. */
enum { EVENT_TIME = 1, EVENT_STEP = 2, EVENT_VERSION = 3, EVENT_SUMMARY = 5, EVENT_LOG = 7 };
enum { LOG_STATUS = 1, STATUS_START = 1 };
enum { SUMMARY_VALUE = 1, VALUE_TAG = 1, VALUE_SCALAR = 2, VALUE_HISTOGRAM = 5, VALUE_TENSOR = 8, VALUE_METADATA = 9 };
enum { HISTOGRAM_MIN = 1, HISTOGRAM_LIMITS = 6, HISTOGRAM_COUNTS = 7 };
enum { TENSOR_TYPE = 1, TENSOR_CONTENT = 4, TENSOR_STRINGS = 8, TYPE_STRING = 7, METADATA_PLUGIN = 1, PLUGIN_NAME = 1 };

/* And in the hparams plugin's plugin_data.proto, and protobuf's struct.proto. */
enum { PLUGIN_CONTENT = 2, HPARAMS_SESSION_START = 3, SESSION_HPARAMS = 1, SESSION_START_TIME = 5 };
enum { ENTRY_KEY = 1, ENTRY_VALUE = 2, STRUCT_NUMBER = 2, STRUCT_STRING = 3, STRUCT_BOOL = 4, TYPE_FLOAT = 1 };

static void put_varint(buffer *out, uint64_t value) {
    do {
        uint8_t byte = (uint8_t)((value & 0x7f) | (value > 0x7f ? 0x80 : 0));
        buffer_append(out, &byte, 1);
    } while (value >>= 7);
}

static void put_number(buffer *out, unsigned field, uint64_t value) {
    put_varint(out, field << 3 | WIRE_VARINT);
    put_varint(out, value);
}

static void put_field(buffer *out, unsigned field, unsigned wire, const void *bytes, size_t size) {
    put_varint(out, field << 3 | wire);
    if (wire == WIRE_BYTES)
        put_varint(out, size);
    buffer_append(out, bytes, size);
}

static void put_text(buffer *out, unsigned field, const char *text) {
    put_field(out, field, WIRE_BYTES, text, strlen(text));
}

/* Takes over `inner`. */
static void put_message(buffer *out, unsigned field, buffer inner) {
    put_field(out, field, WIRE_BYTES, inner.items, inner.count);
    free(inner.items);
}

/* CRC-32C, which is not zlib's. */
static uint32_t checksum(const void *bytes, size_t size) {
    static uint32_t table[256];
    for (uint32_t i = table[255] ? 256 : 0; i < 256; i++) {
        table[i] = i;
        for (int bit = 0; bit < 8; bit++)
            table[i] = table[i] >> 1 ^ (table[i] & 1 ? 0x82f63b78U : 0);
    }
    uint32_t sum = UINT32_MAX;
    for (size_t i = 0; i < size; i++)
        sum = sum >> 8 ^ table[(sum ^ ((const uint8_t *)bytes)[i]) & 0xff];
    return ~sum;
}

static void put_checked(buffer *file, const void *bytes, size_t size) {
    uint32_t sum = checksum(bytes, size), masked = (sum >> 15 | sum << 17) + 0xa282ead8U;
    buffer_append(file, bytes, size);
    buffer_append(file, &masked, sizeof masked);
}

static buffer event_new(double time, int64_t step) {
    buffer event = {0};
    put_field(&event, EVENT_TIME, WIRE_DOUBLE, &time, sizeof time);
    put_number(&event, EVENT_STEP, (uint64_t)step);
    return event;
}

/* Takes over `event`. */
static void put_frame(buffer *file, buffer event) {
    uint64_t size = event.count;
    put_checked(file, &size, sizeof size);
    put_checked(file, event.items, event.count);
    free(event.items);
}

void event_file_add_header(buffer *file, double time) {
    size_t before = file->count;
    buffer event = event_new(time, 0);
    put_text(&event, EVENT_VERSION, "brain.Event:2");
    put_frame(file, event);
    CHECK(file->count - before == EVENT_FILE_HEADER_BYTES);
}

void event_file_add_restart(buffer *file, double time) {
    buffer event = event_new(time, 0), log = {0};
    put_number(&log, LOG_STATUS, STATUS_START);
    put_message(&event, EVENT_LOG, log);
    put_frame(file, event);
}

void event_file_add_summary(buffer *file, double time, int64_t step, const buffer *summary) {
    buffer event = event_new(time, step);
    put_field(&event, EVENT_SUMMARY, WIRE_BYTES, summary->items, summary->count);
    put_frame(file, event);
}

void summary_add_scalar(buffer *summary, const char *tag, double value) {
    buffer entry = {0};
    float narrow = (float)value;
    put_text(&entry, VALUE_TAG, tag);
    put_field(&entry, VALUE_SCALAR, WIRE_FLOAT, &narrow, sizeof narrow);
    put_message(summary, SUMMARY_VALUE, entry);
}

void summary_add_counts(buffer *summary, const char *tag, const double *counts, size_t size) {
    buffer entry = {0}, histogram = {0}, limits = {0};
    double total = 0, sum = 0, square_sum = 0;
    for (size_t i = 0; i < size; i++) {
        const double value = (double)i, limit = value + 0.5;
        total += counts[i];
        sum += counts[i] * value;
        square_sum += counts[i] * value * value;
        buffer_append(&limits, &limit, sizeof limit);
    }
    const double figures[] = {-0.5, (double)size - 0.5, total, sum, square_sum}; /* the fields from HISTOGRAM_MIN on */
    for (unsigned i = 0; i < COUNT(figures); i++)
        put_field(&histogram, HISTOGRAM_MIN + i, WIRE_DOUBLE, &figures[i], sizeof *figures);
    put_message(&histogram, HISTOGRAM_LIMITS, limits);
    put_field(&histogram, HISTOGRAM_COUNTS, WIRE_BYTES, counts, size * sizeof *counts);
    put_text(&entry, VALUE_TAG, tag);
    put_message(&entry, VALUE_HISTOGRAM, histogram);
    put_message(summary, SUMMARY_VALUE, entry);
}

void summary_add_text(buffer *summary, const char *tag, const char *text) {
    buffer entry = {0}, tensor = {0}, metadata = {0}, plugin = {0};
    put_number(&tensor, TENSOR_TYPE, TYPE_STRING);
    put_text(&tensor, TENSOR_STRINGS, text);
    put_text(&plugin, PLUGIN_NAME, "text");
    put_message(&metadata, METADATA_PLUGIN, plugin);
    put_text(&entry, VALUE_TAG, tag);
    put_message(&entry, VALUE_TENSOR, tensor);
    put_message(&entry, VALUE_METADATA, metadata);
    put_message(summary, SUMMARY_VALUE, entry);
}

void hparams_add(buffer *session, const char *name, const char *text) {
    buffer entry = {0}, value = {0};
    char *end;
    const double number = strtod(text, &end);
    if (!*end && *text && text[strspn(text, "0123456789.eE+-")] == '\0' && isfinite(number))
        put_field(&value, STRUCT_NUMBER, WIRE_DOUBLE, &number, sizeof number);
    else if (strcmp(text, "true") == 0 || strcmp(text, "false") == 0)
        put_number(&value, STRUCT_BOOL, *text == 't');
    else
        put_text(&value, STRUCT_STRING, text);
    put_text(&entry, ENTRY_KEY, name);
    put_message(&entry, ENTRY_VALUE, value);
    put_message(session, SESSION_HPARAMS, entry);
}

void summary_add_hparams(buffer *summary, buffer session, double time) {
    buffer entry = {0}, tensor = {0}, metadata = {0}, plugin = {0}, content = {0};
    put_field(&session, SESSION_START_TIME, WIRE_DOUBLE, &time, sizeof time);
    put_message(&content, HPARAMS_SESSION_START, session);
    put_text(&plugin, PLUGIN_NAME, "hparams");
    put_message(&plugin, PLUGIN_CONTENT, content);
    put_message(&metadata, METADATA_PLUGIN, plugin);
    put_number(&tensor, TENSOR_TYPE, TYPE_FLOAT); /* the plugin wants some tensor, and reads none */
    put_field(&tensor, TENSOR_CONTENT, WIRE_BYTES, &(float){0}, sizeof(float));
    put_text(&entry, VALUE_TAG, "_hparams_/session_start_info");
    put_message(&entry, VALUE_TENSOR, tensor);
    put_message(&entry, VALUE_METADATA, metadata);
    put_message(summary, SUMMARY_VALUE, entry);
}
