/* One parsing or rendering of a template: its memory, its bounds and its first failure.
 *
 * A failure sticks. The function that meets it returns something harmless, and all others soon stop because they can
 * spend no more, so only loops and the top need to look. */
#pragma once

#include "text/jinja/jinja.h"
#include "text/slices.h"

/* A step is an expression, a statement, an item, or JINJA_STEP_BYTES of text. The fuzzer's build allows fewer. */
#ifndef JINJA_STEP_LIMIT
#define JINJA_STEP_LIMIT 20000000
#endif

enum {
    JINJA_DEPTH_LIMIT = 600, /* of expressions, blocks, macro calls and values, all together */
    JINJA_STEP_BYTES = 32,
    JINJA_RANGE_LIMIT = 100000, /* as in Jinja's sandbox */
    JINJA_SOURCE_BYTES = 1 << 20,
    JINJA_TEXT_BYTES = 64 << 20, /* of the output and of any string */
    JINJA_MEMORY_BYTES = 512 << 20,
};

/* Memory that is released all at once. Ready when zeroed. */
typedef struct {
    VECTOR(char *) chunks;
    char *next;
    size_t left, total_bytes;
} jinja_arena;

void jinja_arena_free(jinja_arena *arena);

typedef struct {
    const char *name;
    error *err;
    bool failed;
    int line, depth;
    size_t steps;
    jinja_arena arena;

    /* Of a rendering only. */
    const jinja_request *request;
    jinja_output *output;
    int64_t item; /* the traced object that the innermost loop is at, or -1 */
    bool hid_generation;
} jinja_run;

/* Records the failure at the present line, unless there is one already. */
void jinja_fail(jinja_run *run, const char *format, ...) PRINTF_LIKE(2);

/* Each is false once the run has failed. A jinja_enter that is true is paired with a jinja_leave. */
bool jinja_spend(jinja_run *run, size_t steps);
bool jinja_enter(jinja_run *run);

static inline void jinja_leave(jinja_run *run) {
    run->depth--;
}

/* Not zeroed. Passing the bound fails the run but still gives the memory, so the size must itself be bounded. */
void *jinja_allocate(jinja_run *run, size_t bytes) __attribute__((returns_nonnull));
text_slice jinja_keep(jinja_run *run, text_slice text); /* a copy */

/* Appends within the bounds, or nothing. */
void jinja_write(jinja_run *run, buffer *out, text_slice text);
