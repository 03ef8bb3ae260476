/* Another of gradpipe's programs, from the same folder, as a child that does a part of this one's work. */
#pragma once

#include <sys/types.h>

#include "base/error.h"

typedef enum {
    SUBPROCESS_WRITES,  /* by a pipe on its standard output. It shares our standard input */
    SUBPROCESS_ANSWERS, /* by a socket on its standard input. It shares our standard output */
    SUBPROCESS_SERVES,  /* the same, but what it prints goes to standard error, and it may write far ahead */
} subprocess_kind;

typedef struct {
    pid_t pid;
    int channel; /* the caller closes it */
} subprocess;

/* `words` are the program's name and its arguments, and end with NULL. */
bool subprocess_start(subprocess *out, subprocess_kind kind, const char *const *words, error *err);
/* Returns its wait status. */
int subprocess_wait(const subprocess *self);
/* For a subprocess that read `input`, and has printed its own errors. Fails only if a signal ended it. */
bool subprocess_check_reader(int status, const char *input, int *exit_code, error *err);
