/* The three kinds of failure.
 *
 * A bug is CHECK, which is always on and never judges outside data. Having no way on (memory, a lost device) is die.
 * Outside input returns false and fills an `error`: the message is written where the cause is known, wrapped with
 * nouns that the user knows, and printed once, at the top of the program. */
#pragma once

#include <inttypes.h>
#include <stdbool.h>
#include <stddef.h>

#include "base/portable.h"

/* The values are the exit codes. */
typedef enum { ERR_SYSTEM = 1, ERR_INPUT = 2 } error_kind;

typedef struct {
    error_kind kind;
    int system_cause; /* the errno of a call that failed; or 0 */
    char key[64];     /* the option at fault, so that the supervisor can add its file and line; or empty */
    char text[1536];
} error;

#define PRINTF_LIKE(at) __attribute__((format(printf, at, (at) + 1)))

void error_set(error *err, error_kind kind, const char *format, ...) PRINTF_LIKE(3);
void error_set_errno(error *err, error_kind kind, const char *format, ...) PRINTF_LIKE(3);
void error_prefix(error *err, const char *format, ...) PRINTF_LIKE(2);
void error_set_key(error *err, const char *key);

/* Each of these is false, to be returned. */
#define fail(err, kind, ...) (error_set(err, kind, __VA_ARGS__), false)
#define fail_errno(err, kind, ...) (error_set_errno(err, kind, __VA_ARGS__), false) /* appends strerror(errno) */
#define wrap(err, ...) (error_prefix(err, __VA_ARGS__), false)
#define blame(err, key) (error_set_key(err, key), false)
#define fail_key(err, key, ...) (error_set(err, ERR_INPUT, __VA_ARGS__), blame(err, key))

/* Prints "PROGRAM: TEXT" on standard error as one harmless line, and returns the exit code. */
int error_print(const char *program, const error *err);

NO_RETURN void die(const char *format, ...) PRINTF_LIKE(1);
NO_RETURN void check_failed(const char *file, int line, const char *condition);

#define CHECK(condition) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, #condition))
