#include "base/memory.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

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

/* The number after `label` on the first line of `path` that starts with it, or -1. */
static int64_t read_figure(const char *path, const char *label) {
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    int64_t figure = -1;
    for (char line[256]; fgets(line, sizeof line, file);) {
        if (strncmp(line, label, strlen(label)) != 0)
            continue;
        char *end;
        int64_t value = strtoll(line + strlen(label), &end, 10);
        figure = end > line + strlen(label) ? value : -1;
        break;
    }
    fclose(file);
    return figure;
}

int64_t memory_total_bytes(void) {
    int64_t machine = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
    int64_t limit = read_figure("/sys/fs/cgroup/memory.max", "");
    return limit > 0 ? MIN(machine, limit) : machine;
}

int64_t memory_available_bytes(void) {
    int64_t machine = read_figure("/proc/meminfo", "MemAvailable:") * 1024;
    int64_t pinned = MAX(read_figure("/sys/fs/cgroup/memory.stat", "anon "), 0) +
                     MAX(read_figure("/sys/fs/cgroup/memory.stat", "shmem "), 0);
    int64_t group = memory_total_bytes() - pinned;
    return MAX(MIN(machine, group), 0);
}

int64_t memory_resident_bytes(void) {
    int64_t kibibytes = read_figure("/proc/self/status", "VmRSS:");
    return MAX(kibibytes, 0) * 1024;
}
