#include "text/tokenizer/parts/patterns.h"

#include <string.h>

/* Each character is of one kind. */
enum { OTHER = 0, LETTER = UNICODE_LETTER, NUMBER = UNICODE_NUMBER, SPACE = UNICODE_SPACE };
enum { KINDS = LETTER | NUMBER | SPACE };

static int kind_of(int32_t code) {
    return unicode_classes[code] & KINDS;
}

/* The end of the text counts as white space, with which no run of another kind can go on. */
static int kind_at(text_slice text, size_t at) {
    return at < text.size ? kind_of(unicode_at(text.text, at)) : SPACE;
}

static bool is_line_end(int32_t code) {
    return code == '\r' || code == '\n';
}

static int32_t next_letter(text_slice text, size_t *at, bool any_case) {
    enum { LONG_S = 0x17F };
    int32_t code = *at < text.size ? unicode_next(text.text, at) : 0;
    if (any_case && code >= 'A' && code <= 'Z')
        return code - 'A' + 'a';
    return any_case && code == LONG_S ? 's' : code;
}

/* s|t|re|ve|m|ll|d, or 0. */
static size_t contraction_end(text_slice text, size_t at, bool any_case) {
    int32_t first = next_letter(text, &at, any_case);
    if (first == 's' || first == 't' || first == 'm' || first == 'd')
        return at;
    int32_t second = next_letter(text, &at, any_case);
    return ((first == 'r' || first == 'v') && second == 'e') || (first == 'l' && second == 'l') ? at : 0;
}

/* \s+(?!\S)|\s+ in the run of white space [start, end): the last of several is left for the next word. */
static size_t spaces_end(text_slice text, size_t start, size_t end) {
    size_t last = end;
    unicode_previous(text.text, &last);
    return end < text.size && last > start ? last : end;
}

static size_t match_gpt2(text_slice text, size_t start) {
    size_t at = start, end;
    int32_t first = unicode_next(text.text, &at);
    if (first == '\'' && (end = contraction_end(text, at, false)))
        return end;
    int kind = first == ' ' ? kind_at(text, at) : kind_of(first);
    end = unicode_run_end(text, at, KINDS, kind);
    return kind == SPACE ? spaces_end(text, start, end) : end;
}

static size_t digits_end(text_slice text, size_t at, int limit) {
    for (; limit > 0 && kind_at(text, at) == NUMBER; limit--)
        unicode_next(text.text, &at);
    return at;
}

/* [^\s\p{L}\p{N}]+[\r\n]*, where the first part also ends at the classes `more`, and the second may take slashes. */
static size_t symbols_end(text_slice text, size_t at, int more, bool slashes) {
    at = unicode_run_end(text, at, KINDS | more, OTHER);
    while (at < text.size && (is_line_end(text.text[at]) || (slashes && text.text[at] == '/')))
        at++;
    return at;
}

/* \s*[\r\n]+|\s+(?!\S)|\s+ */
static size_t lines_end(text_slice text, size_t start) {
    size_t end = unicode_run_end(text, start, KINDS, SPACE);
    for (size_t at = end; at > start; at--)
        if (is_line_end(text.text[at - 1]))
            return at;
    return spaces_end(text, start, end);
}

/* Characters of the classes `more` count as letters. */
static int widened_kind(int32_t code, int more) {
    return unicode_classes[code] & more ? LETTER : kind_of(code);
}

static size_t letters_end(text_slice text, size_t at, int more) {
    for (size_t next = at; next < text.size && (unicode_classes[unicode_next(text.text, &next)] & (LETTER | more));)
        at = next;
    return at;
}

static inline size_t match_grouping_digits(text_slice text, size_t start, int digits, int more) {
    size_t at = start, end;
    int32_t first = unicode_next(text.text, &at);
    if (first == '\'' && (end = contraction_end(text, at, true)))
        return end;
    int kind = widened_kind(first, more),
        following = at < text.size ? widened_kind(unicode_at(text.text, at), more) : SPACE;
    if (kind == NUMBER)
        return digits_end(text, start, digits);
    if (kind == LETTER || (following == LETTER && !is_line_end(first)))
        return letters_end(text, at, more);
    if (kind == OTHER || (first == ' ' && following == OTHER))
        return symbols_end(text, at, more, false);
    return lines_end(text, start);
}

static size_t match_llama3(text_slice text, size_t start) {
    return match_grouping_digits(text, start, 3, 0);
}

static size_t match_qwen(text_slice text, size_t start) {
    return match_grouping_digits(text, start, 1, 0);
}

static size_t match_qwen3_5(text_slice text, size_t start) {
    return match_grouping_digits(text, start, 1, UNICODE_MARK);
}

/* No alternative of the patterns above goes on from a letter or a number to another kind, or from a symbol to
 * white space other than a line end. None looks behind, and only white space looks ahead. */
static bool separates_widened_kinds(const seam *place, int more) {
    int before = widened_kind(place->before, more), after = widened_kind(place->after, more);
    if (before == OTHER)
        return after == SPACE && !is_line_end(place->after);
    return before != SPACE && after != before;
}

static bool separates_kinds(const seam *place) {
    return separates_widened_kinds(place, 0);
}

static bool separates_qwen3_5(const seam *place) {
    return separates_widened_kinds(place, UNICODE_MARK);
}

/* UPPER*LOWER+|UPPER+LOWER*, where marks and the letters without a case are both. It is `at` if neither matches. When
 * no lower case follows, the first alternative still matches up to the last character that is both. */
static size_t cased_word_end(text_slice text, size_t at) {
    size_t lower_end = 0;
    bool is_lower = false;
    for (size_t next = at; next < text.size; at = next) {
        const int classes = unicode_classes[unicode_next(text.text, &next)];
        if (!(classes & (LETTER | UNICODE_MARK)) || (is_lower && (classes & UNICODE_UPPER)))
            break;
        is_lower |= (classes & UNICODE_LOWER) != 0;
        lower_end = classes & UNICODE_UPPER ? lower_end : next;
    }
    return lower_end ? lower_end : at;
}

static inline size_t match_by_case(text_slice text, size_t start, int digits, bool contractions) {
    size_t at = start, end;
    const int32_t first = unicode_next(text.text, &at);
    const int kind = widened_kind(first, UNICODE_MARK);
    if (kind == NUMBER)
        return digits_end(text, start, digits);
    const size_t word = kind == LETTER ? start : at;
    if (!is_line_end(first) && (end = cased_word_end(text, word)) > word) {
        const bool may_contract = contractions && end < text.size && text.text[end] == '\'';
        return may_contract && (at = contraction_end(text, end + 1, true)) ? at : end;
    }
    if (kind == OTHER || (first == ' ' && kind_at(text, at) == OTHER))
        return symbols_end(text, at, 0, true);
    return lines_end(text, start);
}

static size_t match_o200k(text_slice text, size_t start) {
    return match_by_case(text, start, 3, true);
}

static size_t match_tekken(text_slice text, size_t start) {
    return match_by_case(text, start, 1, false);
}

/* As above, but a word may go on with a mark or a contraction. */
static bool separates_by_case(const seam *place) {
    return separates_kinds(place) && place->after != '\'' && !(unicode_classes[place->after] & UNICODE_MARK);
}

static bool ends_bloom_word(int32_t code) {
    static const int32_t marks[] = {U'(', U')',  U'|',  U'.',  U',',  U'!',  U'?',
                                    U'…', U'。', U'，', U'、', 0x964, 0x6D4, 0x60C};
    if (kind_of(code) != OTHER)
        return kind_of(code) == SPACE;
    for (size_t i = 0; i < COUNT(marks); i++)
        if (code == marks[i])
            return true;
    return false;
}

static size_t match_bloom(text_slice text, size_t start) {
    size_t end = start;
    for (size_t at = start + (text.text[start] == ' ');
         at < text.size && !ends_bloom_word(unicode_next(text.text, &at));)
        end = at;
    return end;
}

static bool separates_bloom(const seam *place) {
    return !ends_bloom_word(place->before) && ends_bloom_word(place->after);
}

#define CONTRACTION "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define SPACES "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define GROUPING_DIGITS(digits) \
    CONTRACTION "|[^\\r\\n\\p{L}\\p{N}]?\\p{L}+|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n]*|" SPACES
#define CASED_WORD(uppers, lowers) \
    "[^\\r\\n\\p{L}\\p{N}]?[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]" uppers "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]" lowers
#define BY_CASE(ending, digits) \
    CASED_WORD("*", "+") ending "|" CASED_WORD("+", "*") ending "|" digits "| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|" SPACES

const known_pattern pattern_gpt2 = {
    "gpt2", "'s|'t|'re|'ve|'m|'ll|'d| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+", true, match_gpt2,
    separates_kinds};
static const known_pattern llama3 = {"llama3", GROUPING_DIGITS("\\p{N}{1,3}"), true, match_llama3, separates_kinds};
const known_pattern pattern_qwen = {"qwen", GROUPING_DIGITS("\\p{N}"), true, match_qwen, separates_kinds};
const known_pattern pattern_qwen3_5 = {
    "qwen3_5", CONTRACTION "|[^\\r\\n\\p{L}\\p{N}]?[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*|" SPACES,
    true, match_qwen3_5, separates_qwen3_5};
static const known_pattern o200k = {"o200k", BY_CASE(CONTRACTION "?", "\\p{N}{1,3}"), true, match_o200k,
                                    separates_by_case};
static const known_pattern tekken = {"tekken", BY_CASE("", "\\p{N}"), true, match_tekken, separates_by_case};
static const known_pattern bloom = {"bloom", " ?[^(\\s|[.,!?…。，、\u0964\u06D4\u060C])]+", false, match_bloom,
                                    separates_bloom};

const known_pattern *pattern_find(text_slice regex) {
    static const known_pattern *const patterns[] = {&pattern_gpt2, &llama3, &pattern_qwen, &pattern_qwen3_5,
                                                    &o200k,        &tekken, &bloom};
    for (size_t i = 0; i < COUNT(patterns); i++)
        if (strlen(patterns[i]->regex) == regex.size && memcmp(patterns[i]->regex, regex.text, regex.size) == 0)
            return patterns[i];
    return NULL;
}
