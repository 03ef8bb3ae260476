/* Values as text, to the byte as Python writes them. */
#include <math.h>
#include <utf8proc.h>

#include "base/text.h"
#include "text/jinja/value.h"

static void write_word(jinja_run *run, buffer *out, const char *word) {
    jinja_write(run, out, slice_from(word));
}

static void write_number(jinja_run *run, buffer *out, const char *format, uint32_t number) {
    char text[16];
    snprintf(text, sizeof text, format, number);
    write_word(run, out, text);
}

/* The fewest digits that read back, with an exponent below 1e-4 and from 1e16 on. */
static void print_real(jinja_run *run, double number, buffer *out) {
    char text[48];
    int decimals = 0;
    for (; snprintf(text, sizeof text, "%.*e", decimals, number), decimals < 16 && strtod(text, NULL) != number;)
        decimals++;
    const char *mark = strchr(text, 'e');
    int exponent = mark ? (int)strtol(mark + 1, NULL, 10) : 0;
    if (exponent >= -4 && exponent < 16)
        snprintf(text, sizeof text, "%.*f", MAX(decimals - exponent, 1), number);
    jinja_spend(run, 4 * (size_t)decimals);
    write_word(run, out, isnan(number) ? "nan" : text);
}

static void print_number(jinja_run *run, jinja_value number, buffer *out) {
    if (number.kind == VALUE_REAL) {
        print_real(run, number.real, out);
        return;
    }
    char text[24];
    snprintf(text, sizeof text, "%" PRId64, number.integer);
    write_word(run, out, text);
}

static bool is_printable(int32_t code) {
    utf8proc_category_t category = utf8proc_category(code);
    return code == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

static void escape_for_python(jinja_run *run, int32_t code, buffer *out) {
    if (code == '\n' || code == '\r' || code == '\t')
        write_word(run, out, code == '\n' ? "\\n" : code == '\r' ? "\\r" : "\\t");
    else if (is_printable(code))
        write_number(run, out, "\\%c", (uint32_t)code);
    else
        write_number(run, out, code < 0x100 ? "\\x%02x" : code < 0x10000 ? "\\u%04x" : "\\U%08x", (uint32_t)code);
}

static void quote_for_python(jinja_run *run, text_slice text, buffer *out) {
    const char *quote = memchr(text.text, '\'', text.size) && !memchr(text.text, '"', text.size) ? "\"" : "'";
    size_t written = 0;
    write_word(run, out, quote);
    for (size_t at = 0, end = 0; at < text.size && !run->failed; at = end) {
        int32_t code = unicode_next(text.text, &end);
        if (code != quote[0] && code != '\\' && is_printable(code))
            continue;
        jinja_write(run, out, slice_cut(text, written, at));
        escape_for_python(run, code, out);
        written = end;
    }
    jinja_write(run, out, slice_cut(text, written, text.size));
    write_word(run, out, quote);
}

static void print_inner(jinja_run *run, jinja_value value, buffer *out) {
    if (value.kind == VALUE_UNDEFINED) {
        write_word(run, out, "Undefined");
    } else if (value.kind == VALUE_STRING) {
        write_word(run, out, value.safe ? "Markup(" : "");
        quote_for_python(run, value.text, out);
        write_word(run, out, value.safe ? ")" : "");
    } else {
        jinja_print(run, value, out);
    }
}

static void print_collection(jinja_run *run, jinja_value value, buffer *out) {
    const char *brackets = value.kind == VALUE_LIST ? "[]" : value.kind == VALUE_TUPLE ? "()" : "{}";
    if (!jinja_enter(run))
        return;
    jinja_write(run, out, (text_slice){brackets, 1});
    for (size_t i = 0; i < value.list->count && !run->failed; i++) {
        write_word(run, out, i == 0 ? "" : value.kind == VALUE_MAP && i % 2 ? ": " : ", ");
        print_inner(run, value.list->items[i], out);
    }
    write_word(run, out, value.kind == VALUE_TUPLE && value.list->count == 1 ? ",)" : brackets + 1);
    jinja_leave(run);
}

void jinja_print(jinja_run *run, jinja_value value, buffer *out) {
    if (value.kind == VALUE_STRING)
        jinja_write(run, out, value.text);
    else if (value.kind == VALUE_NONE)
        write_word(run, out, "None");
    else if (value.kind == VALUE_BOOLEAN)
        write_word(run, out, value.integer ? "True" : "False");
    else if (jinja_is_number(value))
        print_number(run, value, out);
    else if (value.kind == VALUE_LIST || value.kind == VALUE_TUPLE || value.kind == VALUE_MAP)
        print_collection(run, value, out);
    else if (value.kind != VALUE_UNDEFINED)
        jinja_fail(run, "printing %s is not supported", jinja_kind_name(value));
}

text_slice jinja_text(jinja_run *run, jinja_value value) {
    if (value.kind == VALUE_STRING)
        return value.text;
    buffer text = {0};
    jinja_print(run, value, &text);
    return jinja_finish(run, &text).text;
}

jinja_value jinja_escape(jinja_run *run, jinja_value value) {
    static const char special[] = "&<>'\"", *const entities[] = {"&amp;", "&lt;", "&gt;", "&#39;", "&#34;"};
    if (value.safe)
        return value;
    text_slice text = jinja_text(run, value);
    buffer out = {0};
    for (size_t at = 0; at < text.size && !run->failed; at++) {
        const char *found = memchr(special, text.text[at], COUNT(entities));
        jinja_write(run, &out, found ? slice_from(entities[found - special]) : slice_cut(text, at, at + 1));
    }
    value = jinja_finish(run, &out);
    value.safe = true;
    return value;
}

static void escape_for_json(jinja_run *run, uint32_t code, buffer *out) {
    static const char special[] = "\"\\\b\f\n\r\t", letters[] = "\"\\bfnrt";
    const char *found = code && code < 0x80 ? strchr(special, (int)code) : NULL;
    if (found) {
        write_number(run, out, "\\%c", (uint32_t)letters[found - special]);
    } else if (code < 0x10000) {
        write_number(run, out, "\\u%04x", code);
    } else {
        write_number(run, out, "\\u%04x", 0xd800 + ((code - 0x10000) >> 10));
        write_number(run, out, "\\u%04x", 0xdc00 + (code & 0x3ff));
    }
}

static void quote_for_json(jinja_run *run, text_slice text, bool ascii_only, buffer *out) {
    size_t written = 0;
    write_word(run, out, "\"");
    for (size_t at = 0, end = 0; at < text.size && !run->failed; at = end) {
        int32_t code = unicode_next(text.text, &end);
        if (code >= ' ' && code != '"' && code != '\\' && !(ascii_only && code > '~'))
            continue;
        jinja_write(run, out, slice_cut(text, written, at));
        escape_for_json(run, (uint32_t)code, out);
        written = end;
    }
    jinja_write(run, out, slice_cut(text, written, text.size));
    write_word(run, out, "\"");
}

static void dump_scalar(jinja_run *run, jinja_value value, buffer *out) {
    if (value.kind == VALUE_NONE)
        write_word(run, out, "null");
    else if (value.kind == VALUE_BOOLEAN)
        write_word(run, out, value.integer ? "true" : "false");
    else if (value.kind == VALUE_REAL && !isfinite(value.real))
        write_word(run, out, isnan(value.real) ? "NaN" : value.real > 0 ? "Infinity" : "-Infinity");
    else if (jinja_is_number(value))
        print_number(run, value, out);
    else
        jinja_misuse(run, value, "written as JSON");
}

static void dump_key(jinja_run *run, jinja_value key, const json_style *style, buffer *out) {
    if (key.kind == VALUE_STRING) {
        quote_for_json(run, key.text, style->ascii_only, out);
    } else {
        write_word(run, out, "\"");
        dump_scalar(run, key, out);
        write_word(run, out, "\"");
    }
    jinja_write(run, out, style->after_key);
}

static void start_line(jinja_run *run, const json_style *style, int level, buffer *out) {
    for (int i = 0; style->indents && i <= level; i++)
        jinja_write(run, out, i ? style->indent : SLICE("\n"));
}

static void dump(jinja_run *run, jinja_value value, const json_style *style, int level, buffer *out);

static void dump_collection(jinja_run *run, jinja_value value, const json_style *style, int level, buffer *out) {
    bool is_map = value.kind == VALUE_MAP;
    jinja_list items = jinja_items(run, value), values = {0};
    for (size_t i = 1; is_map && i < value.list->count; i += 2)
        jinja_push(run, &values, value.list->items[i]);
    if (is_map && style->sort_keys)
        jinja_sort(run, values, items, false);
    write_word(run, out, is_map ? "{" : "[");
    for (size_t i = 0; i < (is_map ? values : items).count && !run->failed; i++) {
        jinja_write(run, out, i ? style->after_item : SLICE(""));
        start_line(run, style, level + 1, out);
        if (is_map)
            dump_key(run, items.items[i], style, out);
        dump(run, (is_map ? values : items).items[i], style, level + 1, out);
    }
    if (items.count)
        start_line(run, style, level, out);
    write_word(run, out, is_map ? "}" : "]");
}

static void dump(jinja_run *run, jinja_value value, const json_style *style, int level, buffer *out) {
    if (!jinja_enter(run))
        return;
    if (value.kind == VALUE_STRING)
        quote_for_json(run, value.text, style->ascii_only, out);
    else if (value.kind == VALUE_LIST || value.kind == VALUE_TUPLE || value.kind == VALUE_MAP)
        dump_collection(run, value, style, level, out);
    else
        dump_scalar(run, value, out);
    jinja_leave(run);
}

void jinja_print_json(jinja_run *run, jinja_value value, const json_style *style, buffer *out) {
    dump(run, value, style, 0, out);
}
