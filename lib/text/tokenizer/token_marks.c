#include "text/tokenizer/token_marks.h"

#include <string.h>

#include "base/text.h"

static token_role role_of(int32_t id, int32_t label) {
    return (token_role)((id ^ label) & 3);
}

bool token_marks_find_pair(const tokenizer *words, const int32_t *ids, int32_t *labels, size_t length) {
    const token_list *closing = words ? tokenizer_closing_ids(words) : &(token_list){0};
    if (memcmp(ids, labels, length * sizeof *ids) == 0)
        return false;
    for (size_t i = 0; i < length; i++) {
        const int32_t type = token_marked_type(ids[i], labels[i]);
        const bool ends = i + 1 == length || token_marked_type(ids[i + 1], labels[i + 1]) != type;
        const bool is_special = (!i && words && ids[i] == tokenizer_begin_id(words)) ||
                                (ends && closing->count && ids[i] == closing->items[closing->count - 1]);
        labels[i] = token_marked(ids[i], type, is_special ? TOKEN_SPECIAL : type ? TOKEN_OF_SECOND : TOKEN_OF_FIRST);
    }
    return true;
}

token_cut token_cut_of(const tokenizer *words) {
    if (!words)
        return (token_cut){.begin_id = -1};
    return (token_cut){(int64_t)tokenizer_closing_ids(words)->count, tokenizer_begin_id(words),
                       text_equal(json_string_value(tokenizer_setting(words, "truncation_side")), "left")};
}

static bool cut_longest_first(int32_t *ids, int32_t *labels, int64_t length, int64_t most, bool keeps_end) {
    size_t left[TOKEN_OF_SECOND + 1] = {0}, to_come[TOKEN_OF_SECOND + 1];
    for (int64_t i = 0; i < length; i++)
        left[role_of(ids[i], labels[i])]++;
    if (left[TOKEN_SPECIAL] > (size_t)most)
        return false;
    memcpy(to_come, left, sizeof left);
    token_share_longest_first((size_t)most - left[TOKEN_SPECIAL], &left[TOKEN_OF_FIRST]);
    for (int64_t i = 0, kept = 0; i < length; i++) {
        const token_role role = role_of(ids[i], labels[i]);
        if (!left[role] || (keeps_end && to_come[role]-- > left[role]))
            continue;
        left[role]--;
        ids[kept] = ids[i];
        labels[kept++] = labels[i];
    }
    return true;
}

void token_marks_cut(int32_t *ids, int32_t *labels, int64_t length, int64_t most, token_cut how) {
    if (cut_longest_first(ids, labels, length, most, how.keeps_end) || how.closing_count >= most)
        return;
    const int64_t closing = how.keeps_end ? most - (ids[0] == how.begin_id) : how.closing_count;
    memmove(ids + most - closing, ids + length - closing, (size_t)closing * sizeof *ids);
    memmove(labels + most - closing, labels + length - closing, (size_t)closing * sizeof *labels);
}
