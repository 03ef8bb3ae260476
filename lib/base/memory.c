#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void *allocate(size_t count, size_t item_bytes) {
    void *memory = calloc(MAX(count, 1), item_bytes);
    if (!memory)
        die("out of memory: wanted %zu items of %zu bytes", count, item_bytes);
    return memory;
}

void *vector_grow(void *items, size_t *capacity, size_t wanted, size_t item_bytes) {
    *capacity = MAX(MAX(wanted, *capacity * 2), 8);
    items = reallocarray(items, *capacity, item_bytes);
    if (!items)
        die("out of memory: wanted %zu items of %zu bytes", *capacity, item_bytes);
    return items;
}

void buffer_append(buffer *out, const void *bytes, size_t size) {
    RESERVE(out, size + 1);
    if (size)
        memcpy(out->items + out->count, bytes, size);
    out->count += size;
    out->items[out->count] = '\0';
}

void buffer_print(buffer *out, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    char *text;
    int size = vasprintf(&text, format, arguments);
    va_end(arguments);
    if (size < 0)
        die("out of memory while formatting text");
    buffer_append(out, text, (size_t)size);
    free(text);
}

void buffer_drop_front(buffer *out, size_t size) {
    CHECK(size <= out->count);
    if (!size)
        return;
    out->count -= size;
    memmove(out->items, out->items + size, out->count);
    out->items[out->count] = '\0';
}
