#include "parse.h"

#include "wire/batch.h"

typedef struct {
    const parse_rules *rules;
    token_encoder *encoder;
    parsed_piece *out;
    int64_t line;
    bool hopeless; /* the fault is the setup's, so skipping the record would not help */
} parser;

static void begin_record(parser *p) {
    PUSH(&p->out->records, (corpus_record){.start = (int64_t)p->out->ids.count, .line = p->line, .first_target = 1});
}

/* Gives the ids that have no label yet their own. */
static void label_as_is(parsed_piece *out) {
    size_t done = out->labels.count, fresh = out->ids.count - done;
    RESERVE(&out->labels, fresh);
    if (fresh)
        memcpy(out->labels.items + done, out->ids.items + done, fresh * sizeof *out->ids.items);
    out->labels.count = out->ids.count;
}

static int32_t first_foreign_id(const parser *p, const token_list *ids, size_t from) {
    for (size_t i = from; i < ids->count; i++)
        if (ids->items[i] >= p->rules->vocabulary)
            return ids->items[i];
    return -1;
}

static bool add_text(parser *p, const char *text, size_t size, bool first, bool last, error *err) {
    const tokenizer *words = p->rules->tokenizer;
    token_list *ids = &p->out->ids;
    size_t from = ids->count;
    p->hopeless = true;
    if (!words)
        return fail(
            err, ERR_INPUT,
            "text needs a tokenizer, and the model has no tokenizer.json; set run.tokenizer, for example to bytes");
    if (tokenizer_end_id(words) < 0)
        return fail(err, ERR_INPUT,
                    "the tokenizer names no end-of-text token; set eos_token in its tokenizer_config.json");
    if (first)
        begin_record(p);
    if (first && tokenizer_begin_id(words) >= 0)
        PUSH(ids, tokenizer_begin_id(words));
    token_encode(p->encoder, text, size, !first, ids);
    if (last)
        PUSH(ids, tokenizer_end_id(words));
    int32_t foreign = first_foreign_id(p, ids, from);
    if (foreign >= 0)
        return fail(err, ERR_INPUT, "the tokenizer gives the token id %d, outside the model's vocabulary of %" PRId64,
                    foreign, p->rules->vocabulary);
    label_as_is(p->out);
    p->hopeless = false;
    return true;
}

/* After add_text failed on many lines at once: moves to the first that has an id outside the vocabulary by itself. */
static void find_foreign_line(parser *p, const char *text, size_t size) {
    token_list ids = {0};
    for (int64_t line = p->line; p->encoder && size; line++, ids.count = 0) {
        const char *newline = memchr(text, '\n', size);
        size_t length = newline ? (size_t)(newline + 1 - text) : size;
        token_encode(p->encoder, text, length, true, &ids);
        if (first_foreign_id(p, &ids, 0) >= 0) {
            p->line = line;
            break;
        }
        text += length, size -= length;
    }
    free(ids.items);
}

static bool parse_text(parser *p, const file_piece *piece, error *err) {
    const char *text = piece->bytes.items;
    size_t size = piece->bytes.count, valid = text_valid_utf8(text, size);
    if (valid < size && p->rules->tokenizer) { /* without one, a piece may end inside a character */
        for (size_t i = 0; i < valid; i++)
            p->line += text[i] == '\n';
        p->hopeless = !(piece->first && piece->last); /* a file that came in pieces cannot be taken back */
        return fail(err, ERR_INPUT, "the byte 0x%02x is not valid UTF-8; save the file as UTF-8",
                    (unsigned char)text[valid]);
    }
    if ((piece->first && piece->last && !size) || add_text(p, text, size, piece->first, piece->last, err))
        return true;
    find_foreign_line(p, text, size);
    return false;
}

static bool add_ids(const parser *p, const json_t *record, const char *field, bool may_ignore, token_list *to,
                    error *err) {
    const json_t *list = json_object_get(record, field), *item;
    size_t index;
    if (!json_array_size(list))
        return fail(err, ERR_INPUT, "%s must be a list of at least one token id", field);
    json_array_foreach (list, index, item) {
        double id = json_number_value(item);
        if (!json_is_number(item) || (id > -0x1p62 && id < 0x1p62 && id != (double)(int64_t)id))
            return fail(err, ERR_INPUT, "%s[%zu] is not a whole number", field, index);
        if (!(id >= 0 && id < (double)p->rules->vocabulary) && !(may_ignore && id == LABEL_IGNORED))
            return fail(err, ERR_INPUT, "%s has the token id %.0f, outside the model's vocabulary of %" PRId64, field,
                        id, p->rules->vocabulary);
        PUSH(to, (int32_t)id);
    }
    return true;
}

/* A record that was saved with its padding: the masked positions go. */
static bool drop_padding(parsed_piece *out, const json_t *mask, size_t start, error *err) {
    if (!mask || json_is_null(mask))
        return true;
    if (!json_is_array(mask))
        return fail(err, ERR_INPUT, "attention_mask must be a list of 0 and 1");
    if (json_array_size(mask) != out->ids.count - start)
        return fail(err, ERR_INPUT, "attention_mask has %zu entries and input_ids %zu", json_array_size(mask),
                    out->ids.count - start);
    size_t kept = start, index;
    const json_t *flag;
    json_array_foreach (mask, index, flag) {
        double value = json_is_boolean(flag) ? json_is_true(flag) : json_is_number(flag) ? json_number_value(flag) : -1;
        if (value != 0 && value != 1)
            return fail(err, ERR_INPUT, "attention_mask[%zu] is neither 0 nor 1", index);
        out->ids.items[kept] = out->ids.items[start + index];
        out->labels.items[kept] = out->labels.items[start + index];
        kept += value == 1;
    }
    out->ids.count = out->labels.count = kept;
    return kept > start || fail(err, ERR_INPUT, "attention_mask leaves no token");
}

static bool add_id_record(parser *p, const json_t *record, error *err) {
    parsed_piece *out = p->out;
    size_t start = out->ids.count;
    const json_t *labels = json_object_get(record, "labels");
    begin_record(p);
    if (!add_ids(p, record, "input_ids", false, &out->ids, err))
        return false;
    if (!labels || json_is_null(labels))
        label_as_is(out);
    else if (!add_ids(p, record, "labels", true, &out->labels, err))
        return false;
    if (out->labels.count != out->ids.count)
        return fail(err, ERR_INPUT, "labels has %zu entries and input_ids %zu; they must be as long, and unshifted",
                    out->labels.count - start, out->ids.count - start);
    if (!drop_padding(out, json_object_get(record, "attention_mask"), start, err))
        return false;
    size_t target = start + 1;
    while (target < out->labels.count && out->labels.items[target] == LABEL_IGNORED)
        target++;
    out->records.items[out->records.count - 1].first_target = (int64_t)(target - start);
    out->has_id_records = true;
    return true;
}

static bool refuse_fields(const json_t *record, const char *text_field, error *err) {
    buffer names = {0};
    const char *name;
    json_t *value;
    buffer_append(&names, "", 0);
    json_object_foreach ((json_t *)record, name, value)
        buffer_print(&names, "%s%s", names.count ? ", " : "", name);
    error_set(err, ERR_INPUT,
              "the record has neither `%s` nor `input_ids`, only: %.300s; loader.text_field names another field",
              text_field, names.items);
    free(names.items);
    return false;
}

static bool add_record(parser *p, const json_t *record, error *err) {
    const char *field = p->rules->text_field ? p->rules->text_field : "text";
    const json_t *text = json_object_get(record, field);
    if (!json_is_object(record))
        return fail(err, ERR_INPUT, "expected a JSON object");
    if (json_object_get(record, "input_ids") && !(p->rules->text_field && text))
        return add_id_record(p, record, err);
    if (!text)
        return refuse_fields(record, field, err);
    if (!json_is_string(text))
        return fail(err, ERR_INPUT, "`%s` is %s", field, json_is_null(text) ? "null" : "not a string");
    return add_text(p, json_string_value(text), json_string_length(text), true, true, err);
}

static bool parse_line(parser *p, const char *line, size_t size, error *err) {
    if (size >= 3 && memcmp(line, "\xef\xbb\xbf", 3) == 0) /* where files with a byte-order mark were joined */
        line += 3, size -= 3;
    if (strspn(line, " \t\r") >= size)
        return true;
    json_error_t problem;
    json_t *record = json_loadb(line, size, JSON_DECODE_ANY | JSON_ALLOW_NUL, &problem);
    if (!record && json_error_code(&problem) == json_error_numeric_overflow) /* a 64-bit hash in some other field */
        record = json_loadb(line, size, JSON_DECODE_ANY | JSON_ALLOW_NUL | JSON_DECODE_INT_AS_REAL, &problem);
    if (!record)
        return fail(err, ERR_INPUT, "%s: %s",
                    json_error_code(&problem) == json_error_premature_end_of_input ? "the record is cut short"
                                                                                   : "invalid JSON",
                    problem.text);
    bool ok = add_record(p, record, err);
    json_decref(record);
    return ok;
}

/* Takes back what a bad record added after `before`, if the rules allow it. */
static bool skip_record(parser *p, const parsed_piece *before, const error *err) {
    parsed_piece *out = p->out;
    if (p->hopeless || !p->rules->skips_bad_records)
        return false;
    out->ids.count = out->labels.count = before->ids.count;
    out->records.count = before->records.count;
    if (!out->bad_records)
        out->bad_records = json_array();
    json_array_append_new(out->bad_records, json_build("{sI so}", "line", p->line, "cause", json_text(err->text)));
    return true;
}

static bool parse_lines(parser *p, const file_piece *piece, error *err) {
    const char *end = piece->bytes.items + piece->bytes.count;
    for (const char *line = piece->bytes.items, *newline; line < end; line = newline + 1, p->line++) {
        newline = memchr(line, '\n', (size_t)(end - line));
        newline = newline ? newline : end;
        parsed_piece before = *p->out;
        if (!parse_line(p, line, (size_t)(newline - line), err) && !skip_record(p, &before, err))
            return false;
    }
    return true;
}

static bool parse_shard(parser *p, const file_piece *piece, error *err) {
    const shard_format *format = &piece->shard;
    if (piece->first)
        begin_record(p);
    for (size_t at = 0; at < piece->bytes.count; at += (size_t)format->token_bytes, p->line++) {
        uint32_t id = 0;
        memcpy(&id, piece->bytes.items + at, (size_t)format->token_bytes);
        if (id >= p->rules->vocabulary)
            return fail(err, ERR_INPUT, "the token id %" PRIu32 " is outside the model's vocabulary of %" PRId64, id,
                        p->rules->vocabulary);
        bool delimits = (int32_t)id == format->delimiter;
        if (delimits && format->delimiter_opens)
            begin_record(p);
        PUSH(&p->out->ids, (int32_t)id);
        if (delimits && !format->delimiter_opens)
            begin_record(p);
    }
    label_as_is(p->out);
    return true;
}

bool parse_piece(const parse_rules *rules, token_encoder *encoder, const char *path, const file_piece *piece,
                 parsed_piece *out, error *err) {
    *out = (parsed_piece){0};
    parser p = {rules, encoder, out, .line = piece->first_line};
    if (piece->kind == FILE_SHARD)
        return parse_shard(&p, piece, err) || wrap(err, "%s: token %" PRId64, path, p.line);
    bool ok = piece->kind == FILE_TEXT ? parse_text(&p, piece, err) || skip_record(&p, &(parsed_piece){0}, err)
                                       : parse_lines(&p, piece, err);
    return ok || wrap(err, "%s:%" PRId64, path, p.line);
}

void parsed_piece_free(parsed_piece *parsed) {
    free(parsed->ids.items);
    free(parsed->labels.items);
    free(parsed->records.items);
    json_decref(parsed->bad_records);
}
