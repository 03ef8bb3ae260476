#include "text/tokenizer/parts/folding.h"

#include <utf8proc.h>

static const code_range ideographs[] = {
    {0x3400, 0x4DBF},   {0x4E00, 0x9FFF},   {0xF900, 0xFAFF},   {0x20000, 0x2A6DF},
    {0x2A700, 0x2B81F}, {0x2B920, 0x2CEAF}, {0x2F800, 0x2FA1F},
};

/* These three lists hold no older character of their kind. */
static const code_range formats_after_8[] = {{0x890, 0x8E2}, {0x110CD, 0x1343F}};

static const code_range marks_after_9[] = {
    {0x7FD, 0x7FD},     {0x897, 0x8D3},     {0x9FE, 0x9FE},     {0xAFA, 0xAFF},     {0xB55, 0xB55},
    {0xC04, 0xC3C},     {0xCF3, 0xD00},     {0xD3B, 0xD3C},     {0xD81, 0xD81},     {0xEBA, 0xEBA},
    {0xECE, 0xECE},     {0x1715, 0x1715},   {0x180F, 0x180F},   {0x1ABF, 0x1ACE},   {0x1CF7, 0x1CF7},
    {0x1DF6, 0x1DFA},   {0xA82C, 0xA82C},   {0xA8FF, 0xA8FF},   {0x10D24, 0x10F85}, {0x11070, 0x11074},
    {0x110C2, 0x110C2}, {0x11145, 0x11146}, {0x111C9, 0x111C9}, {0x111CE, 0x111CF}, {0x11241, 0x11241},
    {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x1182C, 0x11A99}, {0x11D31, 0x13455}, {0x16F4F, 0x16F4F},
    {0x16F7F, 0x16F87}, {0x16FE4, 0x16FF1}, {0x1CF00, 0x1CF46}, {0x1E08F, 0x1E4EF},
};

static const code_range accents_after_8[] = {
    {0x8D4, 0x8E1},     {0x1885, 0x1886},   {0x1DFB, 0x1DFB},   {0xA8C5, 0xA8C5},   {0xA9BD, 0xA9BD},
    {0x1123E, 0x1123E}, {0x11438, 0x11446}, {0x11C30, 0x11CB6}, {0x1E000, 0x1E02A}, {0x1E944, 0x1E94A},
};

static const struct {
    int32_t first, last, first_lower;
} capitals_after_15[] = {
    {0x1C89, 0x1C89, 0x1C8A},    {0xA7CB, 0xA7CB, 0x264},     {0xA7CC, 0xA7CC, 0xA7CD}, {0xA7CE, 0xA7CE, 0xA7CF},
    {0xA7D2, 0xA7D2, 0xA7D3},    {0xA7D4, 0xA7D4, 0xA7D5},    {0xA7DA, 0xA7DA, 0xA7DB}, {0xA7DC, 0xA7DC, 0x19B},
    {0x10D50, 0x10D65, 0x10D70}, {0x16EA0, 0x16EB8, 0x16EBB},
};

/* Copies the text, and hands `fold` each character that is not plain: plain ones lie from `first_plain` to '~'. */
static inline void fold_each(text_slice text, char first_plain, void (*fold)(int32_t, buffer *), buffer *out) {
    for (size_t at = 0; at < text.size;) {
        const size_t start = at;
        while (at < text.size && text.text[at] >= first_plain && (unsigned char)text.text[at] <= '~')
            at++;
        buffer_append(out, text.text + start, at - start);
        if (at < text.size)
            fold(unicode_next(text.text, &at), out);
    }
}

static void append_lower(int32_t code, buffer *out) {
    enum { DOTTED_CAPITAL_I = 0x130, DOT_ABOVE = 0x307 };
    int32_t lower = utf8proc_tolower(code);
    for (size_t i = 0; i < COUNT(capitals_after_15) && code >= capitals_after_15[i].first; i++)
        if (code <= capitals_after_15[i].last)
            lower = code - capitals_after_15[i].first + capitals_after_15[i].first_lower;
    unicode_append(out, lower);
    if (code == DOTTED_CAPITAL_I)
        unicode_append(out, DOT_ABOVE);
}

void fold_lower_case(text_slice text, buffer *out) {
    const size_t start = out->count;
    fold_each(text, 0, append_lower, out);
    char *bytes = out->items;
    for (size_t at = start, end = out->count; at < end; at++)
        bytes[at] = (char)(bytes[at] >= 'A' && bytes[at] <= 'Z' ? bytes[at] - 'A' + 'a' : bytes[at]);
}

static bool is_mark(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    if (category < UTF8PROC_CATEGORY_MN || category > UTF8PROC_CATEGORY_ME)
        return code == 0x1CF2 || code == 0x1CF3; /* which later became letters */
    return !unicode_is_within(code, marks_after_9, COUNT(marks_after_9));
}

static void append_unless_mark(int32_t code, buffer *out) {
    if (!is_mark(code))
        unicode_append(out, code);
}

void fold_marks(text_slice text, buffer *out) {
    fold_each(text, 0, append_unless_mark, out);
}

static void append_unless_accent(int32_t code, buffer *out) {
    const bool takes_no_room = utf8proc_category(code) == UTF8PROC_CATEGORY_MN || code == 0x1734; /* until Unicode 14 */
    if (!takes_no_room || !is_mark(code) || unicode_is_within(code, accents_after_8, COUNT(accents_after_8)))
        unicode_append(out, code);
}

void fold_accents(text_slice text, buffer *out) {
    fold_each(text, 0, append_unless_accent, out);
}

static bool is_control(int32_t code) {
    const utf8proc_category_t category = utf8proc_category(code);
    if (category == UTF8PROC_CATEGORY_CF)
        return !unicode_is_within(code, formats_after_8, COUNT(formats_after_8));
    if (category == UTF8PROC_CATEGORY_CC)
        return code != '\t' && code != '\n' && code != '\r';
    return category == UTF8PROC_CATEGORY_CO || code == 0xFFFD;
}

static void append_unless_control(int32_t code, buffer *out) {
    if (!is_control(code))
        unicode_append(out, unicode_classes[code] & UNICODE_SPACE ? ' ' : code);
}

void fold_clean_text(text_slice text, buffer *out) {
    fold_each(text, ' ', append_unless_control, out);
}

static void append_spaced(int32_t code, buffer *out) {
    const bool is_ideograph = unicode_is_within(code, ideographs, COUNT(ideographs));
    buffer_append(out, " ", is_ideograph);
    unicode_append(out, code);
    buffer_append(out, " ", is_ideograph);
}

void fold_handle_chinese_chars(text_slice text, buffer *out) {
    fold_each(text, 0, append_spaced, out);
}
