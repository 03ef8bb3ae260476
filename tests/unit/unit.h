/* cmocka, and what the C tests share. Include this first. */
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>
#undef fail /* base/error.h has its own */

#include "base/file.h"

#define TEST(name) static void name(void **state __attribute__((unused)))

#define assert_ok(call, err)                  \
    do {                                      \
        if (!(call)) {                        \
            print_error("%s\n", (err)->text); \
            _fail(__FILE__, __LINE__);        \
            abort();                          \
        }                                     \
    } while (0)

/* The call must fail as bad input, with `words` in its message. */
#define assert_refused(call, err, words)                              \
    do {                                                              \
        assert_false(call);                                           \
        assert_int_equal((err)->kind, ERR_INPUT);                     \
        if (!strstr((err)->text, words)) {                            \
            print_error("\"%s\" lacks \"%s\"\n", (err)->text, words); \
            _fail(__FILE__, __LINE__);                                \
        }                                                             \
    } while (0)

/* A new empty folder, for the test to remove. */
static inline file_path scratch_folder(void) {
    file_path path = path_format("/tmp/gradpipe-unit-XXXXXX");
    assert_non_null(mkdtemp(path.text));
    return path;
}
