#include "reward/last_number.h"

#include <ctype.h>
#include <inttypes.h>

#include "base/text.h"
#include "base/words.h"
#include "text/slices.h"

static char byte_at(text_slice text, size_t at) {
    return (char)(at < text.size ? text.text[at] : '\0');
}

static bool is_digit_at(text_slice text, size_t at) {
    return byte_at(text, at) >= '0' && byte_at(text, at) <= '9';
}

static size_t digits_end(text_slice text, size_t at) {
    while (is_digit_at(text, at))
        at++;
    return at;
}

static bool ends_in_operand(text_slice text) {
    const char last = (char)(text.size ? text.text[text.size - 1] : ' ');
    return last == ')' || (last >= '0' && last <= '9') || ((last | 0x20) >= 'a' && (last | 0x20) <= 'z');
}

static bool drop_ending(text_slice *text, text_slice ending) {
    const bool has_it = slice_ends_with(*text, ending);
    text->size -= has_it ? ending.size : 0;
    return has_it;
}

/* In 9-3 and B-52 the dash is no sign. */
static bool ends_in_minus(text_slice before) {
    drop_ending(&before, SLICE("$"));
    return (drop_ending(&before, SLICE("-")) || drop_ending(&before, SLICE("−"))) && !ends_in_operand(before);
}

static bool number_starts_at(text_slice text, size_t at) {
    return is_digit_at(text, at) || (text.text[at] == '.' && is_digit_at(text, at + 1) &&
                                     !ends_in_operand(slice_cut(text, 0, at)) && byte_at(text, at - 1) != '.');
}

/* Returns where the number ends. A comma is part of it only before a group of three digits. */
static size_t read_number(text_slice text, size_t start, buffer *out) {
    size_t end = digits_end(text, start);
    for (const bool may_group = end - start <= 3;
         may_group && byte_at(text, end) == ',' && digits_end(text, end + 1) == end + 4;)
        end += 4;
    const size_t point = end;
    if (byte_at(text, point) == '.' && is_digit_at(text, point + 1))
        end = digits_end(text, point + 1);
    size_t last = end;
    while (last > point && (text.text[last - 1] == '0' || text.text[last - 1] == '.'))
        last--;
    out->count = 0;
    buffer_append(out, "", 0);
    for (size_t at = start; at < last; at++)
        if (text.text[at] != ',' && (out->count || text.text[at] != '0'))
            buffer_append(out, text.text + at, 1);
    if (out->count && ends_in_minus(slice_cut(text, 0, start)))
        buffer_append(out, "-", 1);
    return end;
}

/* ---- What stands around a number ---- */

static bool drop_any(text_slice *text, const char *endings) {
    EACH_WORD (ending, size, endings)
        if (drop_ending(text, (text_slice){ending, size}))
            return true;
    return false;
}

static bool has_any_at(text_slice text, size_t at, const char *words) {
    EACH_WORD (word, size, words)
        if (slice_has_at(text, at, (text_slice){word, size}))
            return true;
    return false;
}

static bool drop_spaces(text_slice *text) {
    const size_t size = text->size;
    while (drop_ending(text, SLICE(" ")))
        continue;
    return text->size < size;
}

static bool ends_in_digit(text_slice text) {
    return text.size && is_digit_at(text, text.size - 1);
}

/* A number, a bracket or a variable, and not a word. */
static bool ends_in_term(text_slice text) {
    const char last = byte_at(text, text.size - 1);
    return ends_in_digit(text) || last == ')' || last == '}' ||
           (last >= 'a' && last <= 'z' && !ends_in_operand(slice_cut(text, 0, text.size - 1)));
}

/* The stars of **12** have a space on one side only, and an operator on both or on neither. */
static bool ends_in_operator(text_slice before) {
    const bool has_space = drop_spaces(&before);
    return drop_any(&before, "**|*|+|-|−|–|×|÷|·") && drop_spaces(&before) == has_space && ends_in_term(before);
}

static bool goes_on_from(text_slice before) {
    text_slice tight = before;
    if (ends_in_operator(before) || (drop_any(&tight, ":|,|.|{,}|e|E|e-|E-|e+|E+|x") && ends_in_digit(tight)))
        return true;
    drop_any(&before, "-|−");
    if (drop_any(&before, "}{|]{|_{") || ends_in_operator(before))
        return true;
    while (drop_any(&before, " |{|("))
        continue;
    return drop_any(&before, "/|^|√|±|sqrt|frac|\\times|\\cdot|\\div|\\pm|\\log|\\ln|\\sin|\\cos|\\tan");
}

static bool goes_on_at(text_slice text, size_t at) {
    if (has_any_at(text, at, "x|y|z|i|n") && !isalpha((unsigned char)byte_at(text, at + 1)))
        return true;
    while (has_any_at(text, at, " |)"))
        at++;
    return has_any_at(text, at, "^|}{|/\\|/(|\\pi|π|\\sqrt|√|²|³|½|¼|¾|⅓|⅔") &&
           !has_any_at(text, at, "^\\circ|^{\\circ");
}

/* ---- Fractions ---- */

typedef struct {
    size_t start, end;
    buffer spelled; /* without needless zeros, and with its sign last */
} number;

enum { MOST_FRACTION_DIGITS = 17 };

static bool read_whole(text_slice text, size_t *at, uint64_t *out) {
    const size_t start = *at, end = digits_end(text, start);
    if (end == start || end - start > MOST_FRACTION_DIGITS)
        return false;
    for (*out = 0; *at < end; ++*at)
        *out = *out * 10 + (uint64_t)(text.text[*at] - '0');
    return true;
}

static bool pass(text_slice text, size_t *at, const char *words) {
    EACH_WORD (word, size, words)
        if (slice_has_at(text, *at, (text_slice){word, size})) {
            *at += size;
            return true;
        }
    return false;
}

/* As a decimal if that ends, and otherwise in lowest terms. */
static void spell_fraction(uint64_t above, uint64_t below, buffer *out) {
    uint64_t common = above;
    for (uint64_t other = below, rest; other; common = other, other = rest)
        rest = common % other;
    above /= common, below /= common;
    uint64_t odd = below;
    while (odd % 2 == 0 || odd % 5 == 0)
        odd /= odd % 2 ? 5 : 2;
    if (odd > 1) {
        buffer_print(out, "%" PRIu64 "/%" PRIu64, above, below);
        return;
    }
    if (above >= below)
        buffer_print(out, "%" PRIu64, above / below);
    buffer_print(out, "%s", above % below ? "." : "");
    for (above %= below; above; above = above * 10 % below)
        buffer_print(out, "%" PRIu64, above * 10 / below);
}

static bool read_fraction(text_slice text, size_t start, number *out) {
    size_t at = start;
    uint64_t above, below;
    const bool is_latex = pass(text, &at, "\\frac{|\\dfrac{|\\tfrac{"), is_negative = is_latex && pass(text, &at, "-");
    if (!read_whole(text, &at, &above) || !pass(text, &at, is_latex ? "}{" : "/| / ") ||
        !read_whole(text, &at, &below) || !below || (is_latex && !pass(text, &at, "}")))
        return false;
    out->end = at;
    out->spelled.count = 0;
    buffer_append(&out->spelled, "", 0);
    spell_fraction(above, below, &out->spelled);
    if (above && is_negative != ends_in_minus(slice_cut(text, 0, start)))
        buffer_append(&out->spelled, "-", 1);
    return true;
}

/* ---- A text ---- */

/* `count` gets how many numbers the text has. */
static char *find_last(text_slice text, size_t *count) {
    number last = {0};
    bool is_fraction = false;
    *count = 0;
    for (size_t at = 0; at < text.size;) {
        const bool has_fraction = read_fraction(text, at, &last);
        if (!has_fraction && !number_starts_at(text, at)) {
            at++;
            continue;
        }
        is_fraction = has_fraction;
        last.start = at;
        at = last.end = has_fraction ? last.end : read_number(text, at, &last.spelled);
        ++*count;
    }
    text_slice before = slice_cut(text, 0, last.start);
    const bool is_part = *count && (goes_on_from(before) || goes_on_at(text, last.end));
    drop_spaces(&before);
    if (!is_part && !(is_fraction && ends_in_digit(before))) /* as in 1 1/2 */
        return last.spelled.items;
    free(last.spelled.items);
    return NULL;
}

char *last_number_of(text_slice text) {
    return find_last(text, &(size_t){0});
}

/* What follows the last mark of a result, up to the end of a box; or else the whole text. */
static text_slice result_of(text_slice text) {
    for (size_t at = text.size; at-- > 0;) {
        size_t start = at, end;
        if (pass(text, &start, "####|answer is|Answer:|answer:"))
            return slice_cut(text, start, text.size);
        if (!pass(text, &start, "\\boxed{"))
            continue;
        int depth = 1;
        for (end = start; end < text.size && (depth += (text.text[end] == '{') - (text.text[end] == '}'));)
            end++;
        return slice_cut(text, start, end);
    }
    return text;
}

char *only_number_of(text_slice text) {
    size_t count;
    char *found = find_last(result_of(text), &count);
    if (count == 1)
        return found;
    free(found);
    return NULL;
}
