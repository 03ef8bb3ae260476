#include "record.h"

#include "label_text.h"
#include "split_marks.h"
#include "text/tokenizer/token_marks.h"
#include "wire/batch.h"

void record_begin(parser *p, int64_t line) {
    PUSH(&p->out->records, (corpus_record){.start = (int64_t)p->out->ids.count, .line = line, .first_target = 1});
}

static corpus_record *open_record(const parser *p) {
    return &p->out->records.items[p->out->records.count - 1];
}

void record_label_as_is(parsed_piece *out) {
    size_t done = out->labels.count, fresh = out->ids.count - done;
    RESERVE(&out->labels, fresh);
    if (fresh)
        memcpy(out->labels.items + done, out->ids.items + done, fresh * sizeof *out->ids.items);
    out->labels.count = out->ids.count;
}

int32_t record_foreign_id(const parser *p, const token_list *ids, size_t from) {
    for (size_t i = from; i < ids->count; i++)
        if (ids->items[i] >= p->rules->vocabulary)
            return ids->items[i];
    return -1;
}

bool record_fail_setup(parser *p, error *err, const char *cause) {
    p->hopeless = true;
    return fail(err, ERR_INPUT, "%s", cause);
}

bool record_need_tokenizer(parser *p, error *err) {
    return p->rules->tokenizer ||
           record_fail_setup(
               p, err,
               "text needs a tokenizer, and the model has no tokenizer.json; set run.tokenizer, for example to bytes");
}

bool record_check_vocabulary(parser *p, size_t from, error *err) {
    int32_t foreign = record_foreign_id(p, &p->out->ids, from);
    p->hopeless = foreign >= 0;
    return foreign < 0 ||
           fail(err, ERR_INPUT, "the tokenizer gives the token id %d, outside the model's vocabulary of %" PRId64,
                foreign, p->rules->vocabulary);
}

/* Whether nothing but white space follows an end-of-text among the last few ids. */
static bool ends_text(const tokenizer *words, const token_list *ids, size_t from) {
    enum { MOST_BLANK_TOKENS = 4 };
    size_t end = ids->count;
    while (end > from && ids->count - end <= MOST_BLANK_TOKENS && ids->items[end - 1] != tokenizer_end_id(words))
        end--;
    if (end == from || ids->items[end - 1] != tokenizer_end_id(words))
        return false;
    buffer rest = {0};
    tokenizer_decode(words, ids->items + end, ids->count - end, &rest);
    const bool is_blank = parse_is_blank(rest.items, rest.count);
    free(rest.items);
    return is_blank;
}

/* A text that carries the BOS or the end-of-text already gets no second one. */
static bool encode_text(parser *p, const char *text, size_t size, bool first, bool last, error *err) {
    const tokenizer *words = p->rules->tokenizer;
    token_list *ids = &p->out->ids;
    size_t from = ids->count;
    if (!record_need_tokenizer(p, err))
        return false;
    if (!p->rules->fields.classifies && tokenizer_end_id(words) < 0)
        return record_fail_setup(
            p, err, "the tokenizer names no end-of-text token; set eos_token in its tokenizer_config.json");
    const bool begins = first && tokenizer_begin_id(words) >= 0;
    if (begins)
        PUSH(ids, tokenizer_begin_id(words));
    if (!token_encode(p->encoder, text, size, !first, ids))
        return token_encoder_refuse(p->encoder, err);
    /* A classifier will be asked through a tokenizer that adds its own in any case. */
    if (begins && !p->rules->fields.classifies && ids->count > from + 1 && ids->items[from + 1] == ids->items[from])
        memmove(ids->items + from, ids->items + from + 1, (--ids->count - from) * sizeof *ids->items);
    if (last && !ends_text(words, ids, from + begins))
        PUSH(ids, tokenizer_end_id(words));
    if (p->rules->fields.classifies)
        EACH (id, tokenizer_closing_ids(words))
            PUSH(ids, *id);
    record_label_as_is(p->out);
    return record_check_vocabulary(p, from, err);
}

bool record_add_text(parser *p, const char *text, size_t size, bool first, bool last, error *err) {
    if (first)
        record_begin(p, 0);
    return encode_text(p, text, size, first, last, err);
}

/* A classifier's text gets no end-of-text, only what the tokenizer itself appends when transformers predicts. */
static bool add_text_fields(parser *p, const json_t *record, const record_fields *fields, field_account *account,
                            error *err) {
    const bool classifies = p->rules->fields.classifies;
    const field first = fields->body.items[0];
    if (fields->body.count == 1 && (json_is_number(first.value) || json_is_boolean(first.value)))
        return fail(err, ERR_INPUT, "`%s` is not a string", first.name);
    buffer joined = {0};
    const bool is_as_written = fields->body.count == 1 && json_is_string(first.value); /* and may be very long */
    bool ok = is_as_written || fields_join(&joined, &fields->body, err);
    const text_slice text = is_as_written
                                ? (text_slice){json_string_value(first.value), json_string_length(first.value)}
                                : slice_of(&joined);
    record_begin(p, p->line);
    ok = ok && record_settle(p, account, record, fields, text, NULL, err) &&
         encode_text(p, text.text, text.size, true, !classifies, err) &&
         (!classifies || (text.size && (int64_t)p->out->ids.count > open_record(p)->start) ||
          fail(err, ERR_INPUT, "`%s` is empty", first.name));
    free(joined.items);
    return ok;
}

static bool join_text(const field_group *group, buffer *out, error *err) {
    const field first = group->items[0];
    if (group->count == 1 && (json_is_number(first.value) || json_is_boolean(first.value)))
        return fail(err, ERR_INPUT, "`%s` is not a string", first.name);
    return fields_join(out, group, err) && (out->count || fail(err, ERR_INPUT, "`%s` is empty", first.name));
}

static bool check_type(const parser *p, double type, const char *whose, error *err) {
    return (type >= 0 && type < (double)p->rules->token_types && type == (double)(int64_t)type) ||
           fail(err, ERR_INPUT, "%s gives the token type %g, and the model has the types 0 to %" PRId64, whose, type,
                p->rules->token_types - 1);
}

/* A pair is kept whole, with the marks by which it is cut once the length of a row is known. */
static bool encode_pair(parser *p, text_slice first, text_slice second, error *err) {
    const size_t from = p->out->ids.count;
    token_row row = {0};
    bool ok = record_need_tokenizer(p, err) && token_encode_row(p->encoder, first, second, (token_limit){0}, &row, err);
    for (size_t i = 0; ok && i < row.ids.count; i++) {
        const int32_t id = row.ids.items[i], type = p->rules->token_types > 1 ? row.types.items[i] : 0;
        const token_role role = i - row.starts[0] < row.lengths[0]   ? TOKEN_OF_FIRST
                                : i - row.starts[1] < row.lengths[1] ? TOKEN_OF_SECOND
                                                                     : TOKEN_SPECIAL;
        ok = !type || check_type(p, type, "the tokenizer", err);
        PUSH(&p->out->ids, id);
        PUSH(&p->out->labels, token_marked(id, ok ? type : 0, role));
    }
    token_row_free(&row);
    return ok && record_check_vocabulary(p, from, err) &&
           (p->out->ids.count > from || fail(err, ERR_INPUT, "neither text has a token"));
}

static bool add_pair_fields(parser *p, const json_t *record, const record_fields *fields, field_account *account,
                            error *err) {
    buffer texts[2] = {0}, said = {0};
    bool ok = join_text(&fields->body, &texts[0], err) && join_text(&fields->pair, &texts[1], err) &&
              fields_join(&said, &fields->body, err) && fields_join(&said, &fields->pair, err);
    record_begin(p, p->line);
    ok = ok && record_settle(p, account, record, fields, slice_of(&said), NULL, err) &&
         encode_pair(p, slice_of(&texts[0]), slice_of(&texts[1]), err);
    free(texts[0].items);
    free(texts[1].items);
    free(said.items);
    return ok;
}

static bool add_ids(const parser *p, field list, bool may_ignore, token_list *to, error *err) {
    const json_t *item;
    size_t index;
    if (!json_array_size(list.value))
        return fail(err, ERR_INPUT, "%s must be a list of at least one token id", list.name);
    json_array_foreach (list.value, index, item) {
        double id = json_number_value(item);
        if (!json_is_number(item) || (id > -0x1p62 && id < 0x1p62 && id != (double)(int64_t)id))
            return fail(err, ERR_INPUT, "%s[%zu] is not a whole number", list.name, index);
        if (!(id >= 0 && id < (double)p->rules->vocabulary) && !(may_ignore && id == LABEL_IGNORED))
            return fail(err, ERR_INPUT, "%s has the token id %.0f, outside the model's vocabulary of %" PRId64,
                        list.name, id, p->rules->vocabulary);
        PUSH(to, (int32_t)id);
    }
    return true;
}

static bool check_mask(field mask, size_t count, error *err) {
    if (!json_is_array(mask.value))
        return fail(err, ERR_INPUT, "%s must be a list of 0 and 1", mask.name);
    if (json_array_size(mask.value) != count)
        return fail(err, ERR_INPUT, "%s has %zu entries and input_ids %zu", mask.name, json_array_size(mask.value),
                    count);
    size_t index;
    const json_t *flag;
    json_array_foreach (mask.value, index, flag)
        if (!json_is_boolean(flag) &&
            !(json_is_number(flag) && (json_number_value(flag) == 0 || json_number_value(flag) == 1)))
            return fail(err, ERR_INPUT, "%s[%zu] is neither 0 nor 1", mask.name, index);
    return true;
}

static bool is_set(field mask, size_t index) {
    const json_t *flag = json_array_get(mask.value, index);
    return json_is_true(flag) || json_number_value(flag) == 1;
}

static bool mask_targets(parsed_piece *out, const json_t *record, size_t start, field_account *account, error *err) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)record, key, value) {
        const field mask = {key, value};
        if (!field_is_among(key, TARGET_MASK_NAMES) || json_is_null(value))
            continue;
        if (!check_mask(mask, out->ids.count - start, err))
            return false;
        account_use(account, mask);
        bool any = false;
        for (size_t i = start; i < out->ids.count; i++) {
            any |= is_set(mask, i - start);
            out->labels.items[i] = is_set(mask, i - start) ? out->labels.items[i] : LABEL_IGNORED;
        }
        if (!any)
            return fail(err, ERR_INPUT,
                        "%s leaves no target, as when the template that made it has no generation blocks", key);
    }
    return true;
}

/* A record that was saved with its padding: the masked positions go. */
static bool drop_padding(parsed_piece *out, field mask, size_t start, error *err) {
    if (!mask.value)
        return true;
    if (!check_mask(mask, out->ids.count - start, err))
        return false;
    size_t kept = start;
    for (size_t i = start; i < out->ids.count; i++) {
        out->ids.items[kept] = out->ids.items[i];
        out->labels.items[kept] = out->labels.items[i];
        kept += is_set(mask, i - start);
    }
    out->ids.count = out->labels.count = kept;
    return kept > start || fail(err, ERR_INPUT, "attention_mask leaves no token");
}

static bool add_types(const parser *p, field types, size_t start, error *err) {
    const parsed_piece *out = p->out;
    if (json_array_size(types.value) != out->ids.count - start)
        return fail(err, ERR_INPUT, "%s must be a list with an entry for each of the %zu input_ids", types.name,
                    out->ids.count - start);
    for (size_t i = start; i < out->ids.count; i++) {
        const json_t *type = json_array_get(types.value, i - start);
        if (!json_is_number(type))
            return fail(err, ERR_INPUT, "%s[%zu] is not a number", types.name, i - start);
        if (!check_type(p, json_number_value(type), types.name, err))
            return false;
        out->labels.items[i] = token_marked(out->ids.items[i], (int32_t)json_number_value(type), TOKEN_SPECIAL);
    }
    return true;
}

bool record_find_first_target(const parser *p) {
    const token_list *labels = &p->out->labels;
    corpus_record *record = open_record(p);
    size_t target = (size_t)record->start + 1;
    while (target < labels->count && labels->items[target] == LABEL_IGNORED)
        target++;
    record->first_target = (int32_t)((int64_t)target - record->start);
    return target < labels->count;
}

static bool add_id_fields(parser *p, const json_t *record, const record_fields *fields, field_account *account,
                          error *err) {
    parsed_piece *out = p->out;
    const size_t start = out->ids.count;
    const bool classifies = p->rules->fields.classifies;
    const field labels = classifies ? (field){0} : field_find(record, "labels");
    const field padding = field_find(record, "attention_mask");
    const field types = p->rules->token_types > 1 ? field_find(record, "token_type_ids") : (field){0};
    record_begin(p, p->line);
    if (!add_ids(p, fields->body.items[0], false, &out->ids, err))
        return false;
    if (!labels.value)
        record_label_as_is(out);
    else if (!add_ids(p, labels, true, &out->labels, err))
        return false;
    if (out->labels.count != out->ids.count)
        return fail(err, ERR_INPUT, "labels has %zu entries and input_ids %zu; they must be as long, and unshifted",
                    out->labels.count - start, out->ids.count - start);
    account_use(account, labels);
    account_use(account, padding);
    account_use(account, types);
    for (size_t i = 0; i < fields->pair.count; i++)
        account_ignore(account, fields->pair.items[i].name);
    if ((types.value && !add_types(p, types, start, err)) ||
        (!classifies && !mask_targets(out, record, start, account, err)) || !drop_padding(out, padding, start, err) ||
        !record_settle(p, account, record, fields, (text_slice){0}, NULL, err))
        return false;
    if (types.value && token_marks_find_pair(p->rules->tokenizer, out->ids.items + start, out->labels.items + start,
                                             out->ids.count - start))
        out->traits |= TRAIT_PAIR;
    record_find_first_target(p);
    out->has_whole_records = true;
    return true;
}

bool record_settle(parser *p, field_account *account, const json_t *record, const record_fields *fields,
                   text_slice said, const json_t *messages, error *err) {
    p->hopeless = !account_settle(account, record, fields, said, messages, err);
    return !p->hopeless;
}

/* The label comes last, so that a record that is taken back has left none. */
static bool add_label(parser *p, const json_t *record, record_fields *found, error *err) {
    char *text = NULL;
    if (!label_read_record(&p->rules->fields, record, found, p->rules->classes, &text, err)) {
        free(text);
        return false;
    }
    PUSH(&p->out->label_texts, text);
    return true;
}

static bool add_prepared(parser *p, const json_t *record, field_account *account, error *err) {
    record_fields found;
    if (!fields_detect(account->rules, record, &found, err))
        return false;
    if (!fields_check_label(account->rules, record, &found, err)) {
        p->hopeless = true;
        return false;
    }
    account_use_group(account, &found.body);
    account_use_group(account, &found.response);
    account_use_group(account, &found.pair);
    account_use(account, found.label);
    for (size_t i = 0; (found.traits & TRAIT_LABEL_COLUMNS) && i < account->rules->label_columns.count; i++)
        account_use(account, field_at(record, account->rules->label_columns.items[i]));
    bool ok = found.form == FORM_IDS    ? add_id_fields(p, record, &found, account, err)
              : found.pair.count        ? add_pair_fields(p, record, &found, account, err)
              : found.form == FORM_TEXT ? add_text_fields(p, record, &found, account, err)
                                        : record_add_chat(p, record, &found, account, err);
    if (!ok || (account->rules->classifies && !add_label(p, record, &found, err)))
        return false;
    p->out->named_fields |= found.named;
    if (account->rules->classifies && found.form == FORM_TEXT && !found.pair.count)
        p->out->traits |= TRAIT_SINGLE_TEXT;
    p->out->traits |= found.traits;
    split_marks_add(&p->out->split_marks, record, account, p->line);
    return true;
}

bool record_add(parser *p, const json_t *record, error *err) {
    if (!p->out->ignored_fields)
        p->out->ignored_fields = json_object();
    field_account account = {&p->rules->fields, p->out->ignored_fields, &p->out->short_values, .line = p->line};
    json_t *prepared = fields_prepare(account.rules, record), *value;
    const char *key;
    json_object_foreach (prepared == record ? NULL : (json_t *)record, key, value)
        if (!json_object_get(prepared, key))
            account_ignore(&account, key);
    bool ok = add_prepared(p, prepared, &account, err);
    account_free(&account);
    json_decref(prepared);
    return ok;
}
