/* Lists of words that are written as one text, such as "jpg|jpeg|png". */
#pragma once

#include "base/text.h"

/* `word` is not terminated, and `size` is its length. */
#define EACH_WORD(word, size, words)                                             \
    for (size_t size = 0, once = 1; once; once = 0)                              \
        for (const char *word = (words); ((size) = strcspn(word, "|")), *(word); \
             (word) += (size) + ((word)[size] == '|'))

/* Both ignore letter case. */
bool text_is_among(const char *text, size_t size, const char *words);
bool text_ends_in_word(const char *text, const char *words);
