#include "reward/last_number.h"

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

char *last_number_of(text_slice text) {
    buffer number = {0};
    for (size_t at = 0; at < text.size;)
        at = number_starts_at(text, at) ? read_number(text, at, &number) : at + 1;
    return number.items;
}
