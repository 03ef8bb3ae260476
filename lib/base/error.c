#include "base/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

static void append(error *err, const char *detail) {
    size_t used = strlen(err->text);
    if (snprintf(err->text + used, sizeof err->text - used, ": %s", detail) < 0)
        err->text[used] = '\0';
}

void error_set(error *err, error_kind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->text, sizeof err->text, format, arguments);
    va_end(arguments);
    err->kind = kind;
    err->system_cause = 0;
    err->key[0] = '\0';
}

void error_set_errno(error *err, error_kind kind, const char *format, ...) {
    const int cause = errno;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->text, sizeof err->text, format, arguments);
    va_end(arguments);
    append(err, strerror(cause));
    err->kind = kind;
    err->system_cause = cause;
    err->key[0] = '\0';
}

void error_prefix(error *err, const char *format, ...) {
    error inner = *err;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(err->text, sizeof err->text, format, arguments);
    va_end(arguments);
    append(err, inner.text);
}

void error_set_key(error *err, const char *key) {
    snprintf(err->key, sizeof err->key, "%s", key);
}

int error_print(const char *program, const error *err) {
    fflush(stdout);
    text_print_line(stderr, "%s: %s", program, err->text);
    return (int)err->kind;
}

void die(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    _exit(ERR_SYSTEM);
}

void check_failed(const char *file, int line, const char *condition) {
    fprintf(stderr, "internal error at %s:%d: expected %s\n", file, line, condition);
    abort();
}
