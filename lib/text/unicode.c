/* The class table is utf8proc's Unicode 15 with the reference's differences laid over it. */
#include "text/unicode.h"

#include <ctype.h>
#include <pthread.h>
#include <string.h>
#include <utf8proc.h>

static const code_range spaces[] = {
    {0x9, 0xD},       {0x20, 0x20},     {0x85, 0x85},     {0xA0, 0xA0},     {0x1680, 0x1680},
    {0x2000, 0x200A}, {0x2028, 0x2029}, {0x202F, 0x202F}, {0x205F, 0x205F}, {0x3000, 0x3000},
};

static const code_range letters_of_16[] = {
    {0x1C89, 0x1C8A},   {0xA7CB, 0xA7CD},   {0xA7DA, 0xA7DC},   {0x105C0, 0x105F3}, {0x10D4A, 0x10D65},
    {0x10D6F, 0x10D85}, {0x10EC2, 0x10EC4}, {0x11380, 0x11389}, {0x1138B, 0x1138B}, {0x1138E, 0x1138E},
    {0x11390, 0x113B5}, {0x113B7, 0x113B7}, {0x113D1, 0x113D1}, {0x113D3, 0x113D3}, {0x11BC0, 0x11BE0},
    {0x13460, 0x143FA}, {0x16100, 0x1611D}, {0x16D40, 0x16D6C}, {0x18CFF, 0x18CFF}, {0x1E5D0, 0x1E5ED},
    {0x1E5F0, 0x1E5F0}, {0x2EBF0, 0x2EE5D},
};

static const code_range upper_case_of_16[] = {
    {0x1C89, 0x1C89}, {0xA7CB, 0xA7CC}, {0xA7DA, 0xA7DA}, {0xA7DC, 0xA7DC}, {0x10D50, 0x10D65},
};

static const code_range lower_case_of_16[] = {{0x1C8A, 0x1C8A}, {0xA7CD, 0xA7CD}, {0xA7DB, 0xA7DB}, {0x10D70, 0x10D85}};

static const code_range marks_of_16[] = {
    {0x897, 0x897},     {0x10D69, 0x10D6D}, {0x10EFC, 0x10EFC}, {0x113B8, 0x113C0}, {0x113C2, 0x113C2},
    {0x113C5, 0x113C5}, {0x113C7, 0x113CA}, {0x113CC, 0x113D0}, {0x113D2, 0x113D2}, {0x113E1, 0x113E2},
    {0x11F5A, 0x11F5A}, {0x1611E, 0x1612F}, {0x1E5EE, 0x1E5EF},
};

static const code_range numbers_of_16[] = {
    {0x10D40, 0x10D49}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9}, {0x16130, 0x16139},
    {0x16D70, 0x16D79}, {0x1CCF0, 0x1CCF9}, {0x1E5F1, 0x1E5FA},
};

static const code_range digits_of_17[] = {{0x11DE0, 0x11DE9}, {0x16FF4, 0x16FF6}};

/* Joiners, enclosed letters, and the marks and digits of Unicode 16. */
static const code_range other_word_characters[] = {
    {0x897, 0x897},     {0x200C, 0x200D},   {0x24B6, 0x24E9},   {0x10D40, 0x10D49}, {0x10D69, 0x10D6D},
    {0x10EFC, 0x10EFC}, {0x113B8, 0x113C0}, {0x113C2, 0x113C2}, {0x113C5, 0x113C5}, {0x113C7, 0x113CA},
    {0x113CC, 0x113D0}, {0x113D2, 0x113D2}, {0x113E1, 0x113E2}, {0x116D0, 0x116E3}, {0x11BF0, 0x11BF9},
    {0x11F5A, 0x11F5A}, {0x1611E, 0x16139}, {0x16D70, 0x16D79}, {0x1CCF0, 0x1CCF9}, {0x1E5EE, 0x1E5EF},
    {0x1E5F1, 0x1E5FA}, {0x1F130, 0x1F149}, {0x1F150, 0x1F169}, {0x1F170, 0x1F189},
};

static const code_range punctuation_until_8[] = {{0x166D, 0x166D}, {0x111C9, 0x111C9}};

/* These ranges hold no older punctuation. */
static const code_range punctuation_after_8[] = {
    {0x61D, 0x61D},     {0x9FD, 0xA76},     {0xC77, 0xC84},     {0x1B7D, 0x1B7E},
    {0x2E43, 0x2E5D},   {0x10EAD, 0x10F89}, {0x1144B, 0x1145D}, {0x11660, 0x116B9},
    {0x1183B, 0x11FFF}, {0x12FF1, 0x12FF2}, {0x16E97, 0x16FE2}, {0x1E95E, 0x1E95F},
};

/* Characters with a combining class or a part in a composition. */
static const code_range combining_after_9[] = {
    {0x7FD, 0x7FD},     {0x898, 0x89F},     {0x8CA, 0x8D3},     {0x9FE, 0x9FE},     {0xC3C, 0xC3C},
    {0xD3B, 0xD3C},     {0xEBA, 0xEBA},     {0x1715, 0x1715},   {0x1ABF, 0x1ACE},   {0x1DF6, 0x1DFA},
    {0xA82C, 0xA82C},   {0x10D24, 0x10D27}, {0x10EAB, 0x10EAC}, {0x10EFD, 0x10EFF}, {0x10F46, 0x10F50},
    {0x10F82, 0x10F85}, {0x11070, 0x11070}, {0x1133B, 0x1133B}, {0x1145E, 0x1145E}, {0x11839, 0x1183A},
    {0x11930, 0x11930}, {0x11938, 0x11938}, {0x1193D, 0x1193E}, {0x11943, 0x11943}, {0x119E0, 0x119E0},
    {0x11A34, 0x11A34}, {0x11A47, 0x11A47}, {0x11A99, 0x11A99}, {0x11D42, 0x11D42}, {0x11D44, 0x11D45},
    {0x11D97, 0x11D97}, {0x11F41, 0x11F42}, {0x16FF0, 0x16FF1}, {0x1E08F, 0x1E08F}, {0x1E130, 0x1E136},
    {0x1E2AE, 0x1E2AE}, {0x1E2EC, 0x1E2EF}, {0x1E4EC, 0x1E4EF},
};

/* These ranges hold no older character with a compatibility decomposition. */
static const code_range compatible_after_9[] = {
    {0x32FF, 0x32FF},   {0xA7F2, 0xA7F4},   {0xAB69, 0xAB69},   {0x10781, 0x107BA},
    {0x1E030, 0x1E06D}, {0x1F16C, 0x1F16C}, {0x1FBF0, 0x1FBF9},
};

static const code_range joining_jamo[] = {{0x1161, 0x1175}, {0x11A8, 0x11C2}};

uint16_t unicode_classes[0x110000];

enum { DECOMPOSED_LIMIT = 4 };
static const utf8proc_option_t NFC_OPTIONS = UTF8PROC_COMPOSE | UTF8PROC_STABLE;

static utf8proc_ssize_t decompose(int32_t code, int32_t parts[DECOMPOSED_LIMIT]) {
    utf8proc_ssize_t count = utf8proc_decompose_char(code, parts, DECOMPOSED_LIMIT, NFC_OPTIONS, NULL);
    CHECK(count >= 1 && count <= DECOMPOSED_LIMIT);
    return count;
}

static bool survives_nfc(int32_t code) {
    int32_t parts[DECOMPOSED_LIMIT];
    utf8proc_ssize_t count = decompose(code, parts);
    return (count == 1 || utf8proc_normalize_utf32(parts, count, NFC_OPTIONS) == 1) && parts[0] == code;
}

static int case_class(utf8proc_category_t category) {
    if (category == UTF8PROC_CATEGORY_LU || category == UTF8PROC_CATEGORY_LT)
        return UNICODE_UPPER;
    return category == UTF8PROC_CATEGORY_LL ? UNICODE_LOWER : 0;
}

static int category_classes(utf8proc_category_t category) {
    if (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO)
        return UNICODE_LETTER | UNICODE_WORD | case_class(category);
    if (category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME)
        return UNICODE_MARK | UNICODE_WORD | UNICODE_UNSETTLED;
    if (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO)
        return UNICODE_NUMBER | UNICODE_DIGIT | (category == UTF8PROC_CATEGORY_NO ? 0 : UNICODE_WORD);
    if (category >= UTF8PROC_CATEGORY_PC && category <= UTF8PROC_CATEGORY_PO)
        return UNICODE_PUNCTUATION | (category == UTF8PROC_CATEGORY_PC ? UNICODE_WORD : 0);
    return 0;
}

static void correct(const code_range *ranges, size_t count, int added, int removed) {
    for (size_t i = 0; i < count; i++)
        for (int32_t code = ranges[i].first; code <= ranges[i].last; code++)
            unicode_classes[code] = (uint16_t)((unicode_classes[code] | added) & ~removed);
}

static void fill_classes(void) {
    enum { PRIVATE_PLANES = 0xF0000 };
    for (int32_t code = 0; code < PRIVATE_PLANES; code++) {
        utf8proc_category_t category = utf8proc_category(code);
        if (category != UTF8PROC_CATEGORY_CN)
            unicode_classes[code] =
                (uint16_t)(category_classes(category) | (survives_nfc(code) ? 0 : UNICODE_UNSETTLED));
    }
    for (int code = 0; code < 0x80; code++)
        if (ispunct(code))
            unicode_classes[code] |= UNICODE_PUNCTUATION;
    correct(spaces, COUNT(spaces), UNICODE_SPACE, 0);
    correct(letters_of_16, COUNT(letters_of_16), UNICODE_LETTER | UNICODE_WORD, 0);
    correct(upper_case_of_16, COUNT(upper_case_of_16), UNICODE_UPPER, 0);
    correct(lower_case_of_16, COUNT(lower_case_of_16), UNICODE_LOWER, 0);
    correct(marks_of_16, COUNT(marks_of_16), UNICODE_MARK, 0);
    correct(numbers_of_16, COUNT(numbers_of_16), UNICODE_NUMBER | UNICODE_DIGIT, 0);
    correct(digits_of_17, COUNT(digits_of_17), UNICODE_DIGIT, 0);
    correct(other_word_characters, COUNT(other_word_characters), UNICODE_WORD, 0);
    correct(punctuation_until_8, COUNT(punctuation_until_8), UNICODE_PUNCTUATION, 0);
    correct(punctuation_after_8, COUNT(punctuation_after_8), 0, UNICODE_PUNCTUATION);
    correct(combining_after_9, COUNT(combining_after_9), UNICODE_RECENT, UNICODE_UNSETTLED);
    correct(joining_jamo, COUNT(joining_jamo), UNICODE_UNSETTLED, 0);
}

void unicode_prepare(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, fill_classes);
}

bool unicode_is_within(int32_t code, const code_range *ranges, size_t count) {
    for (size_t i = 0; i < count && code >= ranges[i].first; i++)
        if (code <= ranges[i].last)
            return true;
    return false;
}

int32_t unicode_only(text_slice slice) {
    size_t end = 0;
    int32_t code = slice.size ? unicode_next(slice.text, &end) : -1;
    return end == slice.size ? code : -1;
}

void unicode_append(buffer *out, int32_t code) {
    RESERVE(out, 5);
    out->count += (size_t)utf8proc_encode_char(code, (utf8proc_uint8_t *)out->items + out->count);
    out->items[out->count] = '\0';
}

void unicode_replace(text_slice slice, int32_t from, int32_t to, buffer *out) {
    size_t copied = 0;
    for (size_t at = 0, next = 0; at < slice.size; at = next) {
        if (unicode_next(slice.text, &next) != from)
            continue;
        buffer_append(out, slice.text + copied, at - copied);
        unicode_append(out, to);
        copied = next;
    }
    buffer_append(out, slice.text + copied, slice.size - copied);
}

static int combining_class(int32_t code) {
    return unicode_classes[code] & UNICODE_RECENT ? 0 : utf8proc_get_property(code)->combining_class;
}

/* A stable counting sort: utf8proc's own ordering takes quadratic time on a long run of marks. */
static void order_marks(int32_t *marks, size_t count) {
    size_t places[257] = {0};
    int32_t *ordered = NEW_ARRAY(int32_t, count);
    for (size_t i = 0; i < count; i++)
        places[combining_class(marks[i]) + 1]++;
    for (size_t i = 1; i < COUNT(places); i++)
        places[i] += places[i - 1];
    for (size_t i = 0; i < count; i++)
        ordered[places[combining_class(marks[i])]++] = marks[i];
    memcpy(marks, ordered, count * sizeof *marks);
    free(ordered);
}

typedef VECTOR(int32_t) code_list;

/* Replaces `codes` by the characters of `text`, decomposed and in canonical order. */
static void decompose_text(text_slice text, bool by_compatibility, code_list *codes) {
    enum { MOST_PARTS = 18 };
    const utf8proc_option_t options = NFC_OPTIONS | (by_compatibility ? UTF8PROC_COMPAT : 0);
    codes->count = 0;
    for (size_t at = 0; at < text.size;) {
        const int32_t code = unicode_next(text.text, &at);
        RESERVE(codes, MOST_PARTS);
        if (unicode_classes[code] & UNICODE_RECENT ||
            (by_compatibility && unicode_is_within(code, compatible_after_9, COUNT(compatible_after_9)))) {
            PUSH(codes, code);
            continue;
        }
        const utf8proc_ssize_t count =
            utf8proc_decompose_char(code, codes->items + codes->count, MOST_PARTS, options, NULL);
        CHECK(count >= 1 && count <= MOST_PARTS);
        codes->count += (size_t)count;
    }
    for (size_t start = 0, end = 0; start < codes->count; start = ++end) {
        while (end < codes->count && combining_class(codes->items[end]))
            end++;
        if (end - start > 1)
            order_marks(codes->items + start, end - start);
    }
}

/* ASCII stays as it is, and no mark moves across it. */
static void append_decomposed(text_slice slice, bool by_compatibility, buffer *out) {
    code_list codes = {0};
    for (size_t copied = 0, start, end; copied < slice.size; copied = end) {
        for (start = copied; start < slice.size && !(slice.text[start] & 0x80);)
            start++;
        for (end = start; end < slice.size && slice.text[end] & 0x80;)
            end++;
        buffer_append(out, slice.text + copied, start - copied);
        decompose_text(slice_cut(slice, start, end), by_compatibility, &codes);
        EACH (code, &codes)
            unicode_append(out, *code);
    }
    free(codes.items);
}

void unicode_nfd(text_slice slice, buffer *out) {
    append_decomposed(slice, false, out);
}

void unicode_nfkd(text_slice slice, buffer *out) {
    append_decomposed(slice, true, out);
}

static void compose_cluster(text_slice cluster, buffer *out) {
    code_list codes = {0};
    decompose_text(cluster, false, &codes);
    codes.count = (size_t)utf8proc_normalize_utf32(codes.items, (utf8proc_ssize_t)codes.count, NFC_OPTIONS);
    EACH (code, &codes)
        unicode_append(out, *code);
    free(codes.items);
}

void unicode_nfc(text_slice slice, buffer *out) {
    size_t copied = 0;
    for (size_t start; (start = unicode_run_end(slice, copied, UNICODE_UNSETTLED, 0)) < slice.size;) {
        size_t end = unicode_run_end(slice, start, UNICODE_UNSETTLED, UNICODE_UNSETTLED);
        if (start > 0 && !(unicode_classes[unicode_before(slice.text, start)] & UNICODE_RECENT))
            unicode_previous(slice.text, &start);
        buffer_append(out, slice.text + copied, start - copied);
        compose_cluster(slice_cut(slice, start, end), out);
        copied = end;
    }
    buffer_append(out, slice.text + copied, slice.size - copied);
}

/* The bytes that do not stand for themselves (0-32, 127-160 and 173) follow each other from U+0100. */
enum { MOVED_CONTROLS = 0x100, MOVED_DELETE = MOVED_CONTROLS + 33, MOVED_HYPHEN = MOVED_DELETE + 34 };

int32_t alphabet_character(unsigned char byte) {
    if (byte <= 32)
        return MOVED_CONTROLS + byte;
    if (byte >= 127 && byte <= 160)
        return MOVED_DELETE + byte - 127;
    return byte == 173 ? MOVED_HYPHEN : byte;
}

int alphabet_byte(int32_t code) {
    if (code < MOVED_CONTROLS)
        return alphabet_character((unsigned char)code) == code ? code : -1;
    if (code < MOVED_HYPHEN)
        return code < MOVED_DELETE ? code - MOVED_CONTROLS : code - MOVED_DELETE + 127;
    return code == MOVED_HYPHEN ? 173 : -1;
}

void alphabet_spell(text_slice bytes, buffer *out) {
    for (size_t at = 0; at < bytes.size; at++)
        unicode_append(out, alphabet_character((unsigned char)bytes.text[at]));
}
