/* The methods of strings, and the filters that read their subject as one. Indexes count characters. */
#include <string.h>
#include <utf8proc.h>

#include "text/jinja/evaluate.h"

static const size_t NOWHERE = SIZE_MAX;

static size_t find_from(text_slice text, size_t from, text_slice part) {
    const char *found = memmem(text.text + from, text.size - from, part.text, part.size);
    return found ? (size_t)(found - text.text) : NOWHERE;
}

static size_t find_last(jinja_run *run, text_slice text, text_slice part) {
    for (size_t end = text.size + 1; end-- > part.size && jinja_spend(run, part.size / JINJA_STEP_BYTES);)
        if (slice_has_at(text, end - part.size, part))
            return end - part.size;
    return NOWHERE;
}

/* `characters` is a string, or unset for white space. */
static bool is_among(jinja_run *run, text_slice character, jinja_value characters) {
    if (!jinja_is_set(characters))
        return is_python_space(unicode_at(character.text, 0));
    text_slice set = jinja_need_string(run, characters);
    return jinja_spend(run, 1 + set.size / JINJA_STEP_BYTES) && find_from(set, 0, character) != NOWHERE;
}

BUILTIN(strip_left) {
    text_slice *text = &subject.text;
    for (size_t end = 0; text->size; end = 0) {
        unicode_next(text->text, &end);
        if (!is_among(run, slice_cut(*text, 0, end), given[0]))
            break;
        *text = slice_cut(*text, end, text->size);
    }
    return subject;
}

BUILTIN(strip_right) {
    text_slice *text = &subject.text;
    for (size_t start = text->size; start; text->size = start) {
        unicode_previous(text->text, &start);
        if (!is_among(run, slice_cut(*text, start, text->size), given[0]))
            break;
    }
    return subject;
}

BUILTIN(strip) {
    return strip_right(run, strip_left(run, subject, given), given);
}

/* `affixes` is a string or a tuple of them. */
static bool has_affix(jinja_run *run, text_slice text, jinja_value affixes, bool at_end) {
    jinja_list list = affixes.kind == VALUE_TUPLE ? *affixes.list : (jinja_list){.items = &affixes, .count = 1};
    for (size_t i = 0; i < list.count; i++) {
        text_slice affix = jinja_need_string(run, list.items[i]);
        if (jinja_spend(run, 1 + affix.size / JINJA_STEP_BYTES) && affix.size <= text.size &&
            slice_has_at(text, at_end ? text.size - affix.size : 0, affix))
            return true;
    }
    return false;
}

BUILTIN(starts_with) {
    return jinja_boolean(has_affix(run, subject.text, given[0], false));
}

BUILTIN(ends_with) {
    return jinja_boolean(has_affix(run, subject.text, given[0], true));
}

BUILTIN(remove_prefix) {
    text_slice prefix = jinja_need_string(run, given[0]), text = subject.text;
    return jinja_string(slice_cut(text, slice_has_at(text, 0, prefix) ? prefix.size : 0, text.size));
}

BUILTIN(remove_suffix) {
    text_slice suffix = jinja_need_string(run, given[0]);
    subject.text.size -= has_affix(run, subject.text, jinja_string(suffix), true) ? suffix.size : 0;
    return subject;
}

static jinja_value index_of(text_slice text, size_t offset) {
    return jinja_integer(offset == NOWHERE ? -1 : (int64_t)jinja_characters(slice_cut(text, 0, offset)));
}

BUILTIN(find_left) {
    return index_of(subject.text, find_from(subject.text, 0, jinja_need_string(run, given[0])));
}

BUILTIN(find_right) {
    return index_of(subject.text, find_last(run, subject.text, jinja_need_string(run, given[0])));
}

BUILTIN(count_parts) {
    text_slice part = jinja_need_string(run, given[0]);
    if (!part.size)
        return jinja_integer((int64_t)jinja_characters(subject.text) + 1);
    int64_t count = 0;
    for (size_t at = 0; (at = find_from(subject.text, at, part)) != NOWHERE && jinja_spend(run, 1); at += part.size)
        count++;
    return jinja_integer(count);
}

/* How often to split or replace. */
static int64_t limit_of(jinja_run *run, jinja_value limit) {
    int64_t count = jinja_is_set(limit) ? jinja_need_integer(run, limit) : -1;
    return count < 0 ? INT64_MAX : count;
}

static void split_words(jinja_run *run, text_slice text, int64_t limit, jinja_list *out) {
    for (size_t at = slice_skip_spaces(text, 0); at < text.size && !run->failed; limit--) {
        size_t end = limit ? at : text.size;
        for (size_t next = end; next < text.size && !is_python_space(unicode_next(text.text, &next));)
            end = next;
        jinja_push(run, out, jinja_string(slice_cut(text, at, end)));
        at = slice_skip_spaces(text, end);
    }
}

static text_slice need_separator(jinja_run *run, jinja_value value) {
    text_slice separator = jinja_need_string(run, value);
    if (!separator.size)
        jinja_fail(run, "a string cannot be split at an empty separator");
    return separator;
}

BUILTIN(split_left) {
    jinja_value parts = jinja_collection(run, VALUE_LIST);
    text_slice text = subject.text;
    int64_t limit = limit_of(run, given[1]);
    if (!jinja_is_set(given[0])) {
        split_words(run, text, limit, parts.list);
        return parts;
    }
    text_slice separator = need_separator(run, given[0]);
    for (size_t at; limit-- && !run->failed && (at = find_from(text, 0, separator)) != NOWHERE;) {
        jinja_push(run, parts.list, jinja_string(slice_cut(text, 0, at)));
        text = slice_cut(text, at + separator.size, text.size);
    }
    jinja_push(run, parts.list, jinja_string(text));
    return parts;
}

BUILTIN(split_right) {
    jinja_value parts = jinja_collection(run, VALUE_LIST);
    text_slice text = subject.text, separator = need_separator(run, given[0]);
    int64_t limit = limit_of(run, given[1]);
    for (size_t at; limit-- && !run->failed && (at = find_last(run, text, separator)) != NOWHERE; text.size = at)
        jinja_push(run, parts.list, jinja_string(slice_cut(text, at + separator.size, text.size)));
    jinja_push(run, parts.list, jinja_string(text));
    return jinja_slice(run, parts, (jinja_value[]){jinja_none(), jinja_none(), jinja_integer(-1)});
}

static bool ends_line(int32_t code) {
    return (code >= '\n' && code <= '\r') || (code >= 0x1c && code <= 0x1e) || code == 0x85 || code == 0x2028 ||
           code == 0x2029;
}

BUILTIN(split_lines) {
    jinja_value lines = jinja_collection(run, VALUE_LIST);
    text_slice text = subject.text;
    size_t start = 0;
    for (size_t at = 0, end = 0; at < text.size && !run->failed; at = end) {
        if (!ends_line(unicode_next(text.text, &end)))
            continue;
        end += slice_has_at(text, at, SLICE("\r\n"));
        jinja_push(run, lines.list, jinja_string(slice_cut(text, start, jinja_truth(given[0]) ? end : at)));
        start = end;
    }
    if (start < text.size)
        jinja_push(run, lines.list, jinja_string(slice_cut(text, start, text.size)));
    return lines;
}

static jinja_value replace(jinja_run *run, text_slice text, text_slice old, text_slice new, int64_t limit) {
    buffer out = {0};
    size_t written = 0;
    for (size_t at = 0; limit-- && !run->failed && (at = find_from(text, at, old)) != NOWHERE;) {
        jinja_write(run, &out, slice_cut(text, written, at));
        jinja_write(run, &out, new);
        written = at += old.size;
        if (at == text.size)
            break;
        if (!old.size)
            unicode_next(text.text, &at);
    }
    jinja_write(run, &out, slice_cut(text, written, text.size));
    return jinja_finish(run, &out);
}

BUILTIN(replace_method) {
    return replace(run, subject.text, jinja_need_string(run, given[0]), jinja_need_string(run, given[1]),
                   limit_of(run, given[2]));
}

BUILTIN(replace_filter) {
    return replace(run, subject.text, jinja_text(run, given[0]), jinja_text(run, given[1]), limit_of(run, given[2]));
}

BUILTIN(join_method) {
    jinja_list items = jinja_items(run, given[0]);
    buffer out = {0};
    for (size_t i = 0; i < items.count && !run->failed; i++) {
        jinja_write(run, &out, i ? subject.text : SLICE(""));
        jinja_write(run, &out, jinja_need_string(run, items.items[i]));
    }
    return jinja_finish(run, &out);
}

static bool has_case(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

/* Python maps a few letters to several, or by their neighbours, from tables that utf8proc lacks. */
static bool has_special_case(int32_t code, bool raises) {
    utf8proc_int32_t folded[4];
    if (!raises)
        return code == 0x130 || code == 0x3a3;
    return code != 0x130 && utf8proc_decompose_char(code, folded, COUNT(folded), UTF8PROC_CASEFOLD, NULL) > 1;
}

typedef enum { RAISE_NONE, RAISE_ALL, RAISE_FIRST, RAISE_AFTER_UNCASED, RAISE_AFTER_GAP } case_rule;

/* `before` is -1 at the start. */
static bool is_raised(case_rule rule, int32_t before) {
    if (rule <= RAISE_ALL || before < 0)
        return rule != RAISE_NONE;
    if (rule == RAISE_AFTER_GAP)
        return is_python_space(before) || (before > 0 && before < 0x80 && strchr("-({[<", before));
    return rule == RAISE_AFTER_UNCASED && !has_case(before);
}

static jinja_value change_case(jinja_run *run, text_slice text, case_rule rule) {
    buffer out = {0};
    int32_t before = -1;
    for (size_t at = 0; at < text.size && jinja_spend(run, 1);) {
        int32_t code = unicode_next(text.text, &at);
        bool raises = is_raised(rule, before), as_title = rule == RAISE_FIRST || rule == RAISE_AFTER_UNCASED;
        if (raises && code == 0xdf)
            jinja_write(run, &out, as_title ? SLICE("Ss") : SLICE("SS"));
        else if (has_special_case(code, raises))
            jinja_fail(run, "changing the case of U+%04" PRIX32 " is not supported", (uint32_t)code);
        else
            unicode_append(&out, !raises    ? utf8proc_tolower(code)
                                 : as_title ? utf8proc_totitle(code)
                                            : utf8proc_toupper(code));
        before = code;
    }
    return jinja_finish(run, &out);
}

BUILTIN(lower) {
    return change_case(run, subject.text, RAISE_NONE);
}

BUILTIN(upper) {
    return change_case(run, subject.text, RAISE_ALL);
}

BUILTIN(capitalize) {
    return change_case(run, subject.text, RAISE_FIRST);
}

BUILTIN(title_method) {
    return change_case(run, subject.text, RAISE_AFTER_UNCASED);
}

BUILTIN(title_filter) {
    return change_case(run, subject.text, RAISE_AFTER_GAP);
}

BUILTIN(indent) {
    jinja_value width = jinja_is_given(given[0]) ? given[0] : jinja_integer(4);
    if (width.kind != VALUE_STRING)
        width = jinja_calculate(run, SLICE("*"), jinja_string(SLICE(" ")), width);
    text_slice margin = jinja_need_string(run, width);
    jinja_value ended = jinja_calculate(run, SLICE("~"), subject, jinja_string(SLICE("\n")));
    jinja_list lines = *split_lines(run, ended, (jinja_value[]){jinja_boolean(false)}).list;
    buffer out = {0};
    for (size_t i = 0; i < lines.count && !run->failed; i++) {
        bool is_indented = i ? lines.items[i].text.size || jinja_truth(given[2]) : jinja_truth(given[1]);
        jinja_write(run, &out, i ? SLICE("\n") : SLICE(""));
        jinja_write(run, &out, is_indented ? margin : SLICE(""));
        jinja_write(run, &out, lines.items[i].text);
    }
    return jinja_finish(run, &out);
}

static jinja_value format_field(jinja_run *run, text_slice field, const jinja_arguments *arguments, size_t *next) {
    bool is_digit = field.size == 1 && field.text[0] >= '0' && field.text[0] <= '9';
    size_t index = is_digit ? (size_t)(field.text[0] - '0') : field.size ? NOWHERE : (*next)++;
    if (index < arguments->positional.count)
        return arguments->positional.items[index];
    const jinja_value *named = jinja_find(run, &arguments->named, jinja_string(field));
    return named
               ? *named
               : jinja_refuse(run, "the field `{%.*s}` of `format` is not supported or has no argument", SHOWN(field));
}

static jinja_value format(jinja_run *run, jinja_value subject, const jinja_arguments *arguments) {
    text_slice text = subject.text;
    buffer out = {0};
    for (size_t at = 0, next = 0; at < text.size && !run->failed; at++) {
        bool is_doubled = slice_has_at(text, at, SLICE("{{")) || slice_has_at(text, at, SLICE("}}"));
        if (is_doubled || (text.text[at] != '{' && text.text[at] != '}')) {
            jinja_write(run, &out, slice_cut(text, at, at + 1));
            at += is_doubled;
            continue;
        }
        size_t close = find_from(text, at, SLICE("}"));
        if (close == at || close == NOWHERE) {
            jinja_fail(run, "a brace in the string of `format` has no partner");
            break;
        }
        jinja_print(run, format_field(run, slice_cut(text, at + 1, close), arguments, &next), &out);
        at = close;
    }
    return jinja_finish(run, &out);
}

const jinja_builtin jinja_string_methods[] = {
    {"strip", strip, .parameters = {"chars"}},
    {"lstrip", strip_left, .parameters = {"chars"}},
    {"rstrip", strip_right, .parameters = {"chars"}},
    {"startswith", starts_with, {"prefix"}, .required = 1},
    {"endswith", ends_with, {"suffix"}, .required = 1},
    {"removeprefix", remove_prefix, {"prefix"}, .required = 1},
    {"removesuffix", remove_suffix, {"suffix"}, .required = 1},
    {"find", find_left, {"sub"}, .required = 1},
    {"rfind", find_right, {"sub"}, .required = 1},
    {"count", count_parts, {"sub"}, .required = 1},
    {"split", split_left, .parameters = {"sep", "maxsplit"}},
    {"rsplit", split_right, {"sep", "maxsplit"}, .required = 1},
    {"splitlines", split_lines, .parameters = {"keepends"}},
    {"replace", replace_method, {"old", "new", "count"}, .required = 2},
    {"join", join_method, {"iterable"}, .required = 1},
    {"lower", .apply = lower},
    {"upper", .apply = upper},
    {"capitalize", .apply = capitalize},
    {"title", .apply = title_method},
    {"format", .apply_any = format},
    {0},
};

const jinja_builtin jinja_string_filters[] = {
    {"trim", strip, .parameters = {"chars"}},
    {"replace", replace_filter, {"old", "new", "count"}, .required = 2},
    {"indent", indent, .parameters = {"width", "first", "blank"}},
    {"lower", .apply = lower},
    {"upper", .apply = upper},
    {"capitalize", .apply = capitalize},
    {"title", .apply = title_filter},
    {0},
};
