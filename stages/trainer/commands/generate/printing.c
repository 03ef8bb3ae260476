#include "printing.h"

static bool flush_output(error *err) {
    return (fflush(stdout) == 0 && !ferror(stdout)) || fail_errno(err, ERR_SYSTEM, "writing standard output");
}

static buffer decoded(const tokenizer *words, const token_list *ids) {
    buffer text = {0};
    buffer_append(&text, "", 0);
    tokenizer_decode(words, ids->items, ids->count, &text);
    return text;
}

/* Without the last few bytes, if they may be the start of a character. */
static size_t whole_characters(const char *text, size_t size) {
    size_t start = size;
    while (start && size - start < 2 && unicode_is_trail(text[start - 1]))
        start--;
    const bool has_lead = start && (unsigned char)text[start - 1] >= 0xc0;
    return has_lead && !text_valid_utf8(text + start - 1, size - start + 1) ? start - 1 : size;
}

bool text_stream_print(text_stream *self, const completion *made, error *err) {
    const size_t lead_count = self->lead.count;
    EACH (id, &made->ids)
        PUSH(&self->lead, *id);
    const buffer text = decoded(self->tokenizer, &self->lead);
    const char *fresh = text.items + self->printed_bytes;
    const size_t all = text.count - self->printed_bytes, size = made->stopped ? all : whole_characters(fresh, all);
    char *shown = text_printable(fresh, size, true);
    printf("%s%s", shown, made->stopped ? "\n" : "");
    self->printed_bytes = made->stopped ? 0 : self->printed_bytes + size;
    self->lead.count = made->stopped ? 0 : lead_count;
    free(shown);
    free(text.items);
    return flush_output(err);
}

bool text_stream_print_growth(const completion *made, void *stream, error *err) {
    return made->stopped || text_stream_print(stream, made, err);
}

void completion_mention_cut(const completion *made) {
    text_print_line(stderr, "[cut off after %s tokens; --tokens allows more]",
                    figure_count((int64_t)made->ids.count).text);
}

json_t *completion_text(const tokenizer *words, const token_list *ids) {
    buffer text = decoded(words, ids), valid = {0};
    buffer_append(&valid, "", 0);
    for (size_t at = 0; at < text.count;) {
        const size_t size = text_valid_utf8(text.items + at, text.count - at);
        buffer_append(&valid, text.items + at, size);
        if ((at += size) < text.count)
            buffer_print(&valid, "\\x%02x", (unsigned char)text.items[at++]);
    }
    json_t *whole = json_stringn_nocheck(valid.items, valid.count);
    free(text.items), free(valid.items);
    return whole;
}

static char *placed_fault(const completion *made) {
    const char *place = json_get_text(made->note, "place");
    return text_format("%s%s%s", place ? place : "", place ? ": " : "", made->fault);
}

/* JSON escapes only the first 32 control characters by itself. A line that has another is written in ASCII. */
static void print_harmless_json(const json_t *value) {
    char *line = json_dumps(value, JSON_COMPACT), *shown = text_printable(line, strlen(line), false);
    if (!text_equal(line, shown)) {
        free(line);
        line = json_dumps(value, JSON_COMPACT | JSON_ENSURE_ASCII);
    }
    for (const char *at = line; *at; at++)
        *at == '\x7f' ? fputs("\\u007f", stdout) : putchar(*at);
    putchar('\n');
    free(line), free(shown);
}

bool completion_print_json(const tokenizer *words, const completion *made, error *err) {
    json_t *answer, *ids = made->fault ? NULL : json_array();
    EACH (id, &made->ids)
        json_array_append_new(ids, json_integer(*id));
    if (made->fault) {
        char *fault = placed_fault(made);
        answer = json_build("{so}", "error", json_text(fault));
        free(fault);
    } else {
        answer = json_build("{so so sb}", "text", completion_text(words, &made->ids), "ids", ids, "stopped",
                            made->stopped == STOP_TOKEN);
    }
    if (json_object_get(made->note, "line"))
        json_object_set(answer, "line", json_object_get(made->note, "line"));
    print_harmless_json(answer);
    json_decref(answer);
    return flush_output(err);
}

bool completion_print_line(const tokenizer *words, const completion *made, error *err) {
    if (made->fault) {
        char *fault = placed_fault(made);
        text_print_line(stdout, "error: %s", fault);
        free(fault);
        return flush_output(err);
    }
    const buffer text = decoded(words, &made->ids);
    for (const char *line = text.items, *end = line + text.count, *newline; line <= end; line = newline + 1) {
        newline = memchr(line, '\n', (size_t)(end - line));
        newline = newline ? newline : end;
        char *shown = text_printable(line, (size_t)(newline - line), false);
        printf("%s%s", shown, newline < end ? "\\n" : "\n");
        free(shown);
    }
    free(text.items);
    return flush_output(err);
}
