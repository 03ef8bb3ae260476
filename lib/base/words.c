#include "base/words.h"

#include <strings.h>

bool text_is_among(const char *text, size_t size, const char *words) {
    EACH_WORD (word, word_size, words)
        if (word_size == size && strncasecmp(text, word, size) == 0)
            return true;
    return false;
}

bool text_ends_in_word(const char *text, const char *words) {
    const size_t size = strlen(text);
    EACH_WORD (word, word_size, words)
        if (word_size <= size && strncasecmp(text + size - word_size, word, word_size) == 0)
            return true;
    return false;
}
