#include "text/jinja/run.h"

#include <stdarg.h>

#include "base/text.h"

enum { CHUNK_BYTES = 32 << 10 };

void jinja_arena_free(jinja_arena *arena) {
    EACH (chunk, &arena->chunks)
        free(*chunk);
    free(arena->chunks.items);
}

void jinja_fail(jinja_run *run, const char *format, ...) {
    if (run->failed)
        return;
    char cause[sizeof run->err->text];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set(run->err, ERR_INPUT, "%s, line %d: %s", run->name, run->line, cause);
    run->failed = true;
}

bool jinja_spend(jinja_run *run, size_t steps) {
    run->steps += MIN(steps, (size_t)JINJA_STEP_LIMIT + 1);
    if (run->steps > JINJA_STEP_LIMIT && !run->failed)
        jinja_fail(run, "the template takes more than %s steps", figure_count(JINJA_STEP_LIMIT).text);
    return !run->failed;
}

bool jinja_enter(jinja_run *run) {
    if (run->depth >= JINJA_DEPTH_LIMIT)
        jinja_fail(run, "nesting or recursion is deeper than %d levels", JINJA_DEPTH_LIMIT);
    if (!jinja_spend(run, 1))
        return false;
    run->depth++;
    return true;
}

static void add_chunk(jinja_run *run, size_t bytes) {
    jinja_arena *arena = &run->arena;
    arena->next = malloc(bytes);
    if (!arena->next)
        die("out of memory: wanted %zu bytes for a template", bytes);
    PUSH(&arena->chunks, arena->next);
    arena->left = bytes;
    arena->total_bytes += bytes;
    if (arena->total_bytes > JINJA_MEMORY_BYTES)
        jinja_fail(run, "the template needs more than %s of memory", figure_bytes(JINJA_MEMORY_BYTES).text);
}

void *jinja_allocate(jinja_run *run, size_t bytes) {
    jinja_arena *arena = &run->arena;
    bytes = (bytes + 7) / 8 * 8;
    if (!arena->next || bytes > arena->left)
        add_chunk(run, MAX(bytes, CHUNK_BYTES));
    char *memory = arena->next;
    arena->next += bytes;
    arena->left -= bytes;
    return memory;
}

text_slice jinja_keep(jinja_run *run, text_slice text) {
    if (!text.size || run->failed)
        return SLICE("");
    return (text_slice){memcpy(jinja_allocate(run, text.size), text.text, text.size), text.size};
}

void jinja_write(jinja_run *run, buffer *out, text_slice text) {
    if (out->count + text.size > JINJA_TEXT_BYTES)
        jinja_fail(run, "the text grows beyond %s", figure_bytes(JINJA_TEXT_BYTES).text);
    if (jinja_spend(run, 1 + text.size / JINJA_STEP_BYTES))
        buffer_append(out, text.text, text.size);
}
