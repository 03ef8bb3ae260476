/* C strings. A returned `char *` belongs to the caller. */
#pragma once

#include <stdio.h>
#include <string.h>

#include "base/memory.h"

typedef VECTOR(char *) text_list;

static inline bool text_equal(const char *a, const char *b) {
    return a && b && strcmp(a, b) == 0;
}

static inline bool text_starts(const char *text, const char *prefix) {
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

bool text_ends(const char *text, const char *suffix); /* ignores case */

char *text_copy(const char *text) __attribute__((returns_nonnull));
char *text_format(const char *format, ...) PRINTF_LIKE(1) __attribute__((returns_nonnull));
char *text_trimmed(const char *text, size_t size) __attribute__((returns_nonnull));

/* The trimmed pieces between separators, empty ones too. */
text_list text_split(const char *text, char separator);
void text_list_free(text_list *list);

/* The length of the longest prefix that is valid UTF-8. */
size_t text_valid_utf8(const char *text, size_t size);

/* Valid UTF-8 that cannot steer a terminal: control characters and stray bytes become \xNN. */
char *text_printable(const char *text, size_t size, bool keep_lines);

/* Prints one line, made printable. */
void text_print_line(FILE *to, const char *format, ...) PRINTF_LIKE(2);

/* Finds the known name closest to a misspelt one: offer each candidate, then read `best`, which stays NULL when none
 * is close. Candidates are borrowed. */
typedef struct {
    const char *wanted, *best;
    size_t distance;
} nearest_name;

void nearest_offer(nearest_name *search, const char *candidate);

/* Figures for people, returned by value so that they can stand in a printf call. */
typedef struct {
    char text[32];
} figure;

figure figure_bytes(int64_t bytes);    /* 1.5 GiB */
figure figure_count(int64_t count);    /* 1,234,567 */
figure figure_seconds(double seconds); /* 1h02m */
figure figure_exact(double value);     /* the shortest text that reads back as `value` */
