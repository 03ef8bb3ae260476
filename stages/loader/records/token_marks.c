#include "token_marks.h"

#include "text/tokenizer/tokenizer.h"

static token_role role_of(int32_t id, int32_t label) {
    return (token_role)((id ^ label) & 3);
}

bool token_marks_cut(int32_t *ids, int32_t *labels, int64_t length, int64_t most) {
    size_t left[TOKEN_OF_SECOND + 1] = {0};
    for (int64_t i = 0; i < length; i++)
        left[role_of(ids[i], labels[i])]++;
    if (left[TOKEN_SPECIAL] > (size_t)most)
        return false;
    token_share_longest_first((size_t)most - left[TOKEN_SPECIAL], &left[TOKEN_OF_FIRST]);
    for (int64_t i = 0, kept = 0; i < length; i++) {
        size_t *own = &left[role_of(ids[i], labels[i])];
        if (!*own)
            continue;
        --*own;
        ids[kept] = ids[i];
        labels[kept++] = labels[i];
    }
    return true;
}
