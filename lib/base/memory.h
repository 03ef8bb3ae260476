/* Host memory that never fails (running out is `die`), and growable arrays. Everything is released with free(). */
#pragma once

#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>

#include "base/error.h"

#define COUNT(array) (sizeof(array) / sizeof(array)[0])
#undef MIN
#undef MAX
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

static inline int64_t divide_up(int64_t value, int64_t unit) {
    return (value + unit - 1) / unit;
}

static inline int64_t round_up(int64_t value, int64_t unit) {
    return divide_up(value, unit) * unit;
}

/* Zeroed. */
void *allocate(size_t count, size_t item_bytes) __attribute__((returns_nonnull));
#define NEW(type) ((type *)allocate(1, sizeof(type)))
#define NEW_ARRAY(type, count) ((type *)allocate((size_t)(count), sizeof(type)))

/* A growable array, empty when zeroed. Growing moves the items. */
#define VECTOR(type)            \
    struct {                    \
        type *items;            \
        size_t count, capacity; \
    }

void *vector_grow(void *items, size_t *capacity, size_t wanted, size_t item_bytes) __attribute__((returns_nonnull));

/* Makes room for `more` items after the present ones. */
#define RESERVE(vector, more)                                                                                   \
    ((vector)->items && (vector)->count + (more) <= (vector)->capacity                                          \
         ? (void)0                                                                                              \
         : (void)((vector)->items = vector_grow((vector)->items, &(vector)->capacity, (vector)->count + (more), \
                                                sizeof *(vector)->items)))
#define PUSH(vector, ...) \
    (RESERVE(vector, 1), (void)((vector)->items[(vector)->count] = (__VA_ARGS__)), (void)(vector)->count++)
#define EACH(item, vector)                                                                                         \
    for (__typeof__((vector)->items + 0) item = (vector)->items; item && item < (vector)->items + (vector)->count; \
         item++)

/* Bytes. The functions below keep a NUL after the last one, so `items` is also a C string. */
typedef VECTOR(char) buffer;

void buffer_append(buffer *out, const void *bytes, size_t size);
void buffer_print(buffer *out, const char *format, ...) PRINTF_LIKE(2);
void buffer_drop_front(buffer *out, size_t size);

/* What the machine has in all and has left, or the tightest of this process's control groups if that is less. */
int64_t memory_total_bytes(void);
int64_t memory_available_bytes(void);
int64_t memory_resident_bytes(void);
