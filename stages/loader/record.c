#include "record.h"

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

static bool fail_setup(parser *p, error *err, const char *cause) {
    p->hopeless = true;
    return fail(err, ERR_INPUT, "%s", cause);
}

static bool need_tokenizer(parser *p, error *err) {
    return p->rules->tokenizer ||
           fail_setup(
               p, err,
               "text needs a tokenizer, and the model has no tokenizer.json; set run.tokenizer, for example to bytes");
}

static bool check_vocabulary(parser *p, size_t from, error *err) {
    int32_t foreign = record_foreign_id(p, &p->out->ids, from);
    p->hopeless = foreign >= 0;
    return foreign < 0 ||
           fail(err, ERR_INPUT, "the tokenizer gives the token id %d, outside the model's vocabulary of %" PRId64,
                foreign, p->rules->vocabulary);
}

static bool encode_text(parser *p, const char *text, size_t size, bool first, bool last, error *err) {
    const tokenizer *words = p->rules->tokenizer;
    token_list *ids = &p->out->ids;
    size_t from = ids->count;
    if (!need_tokenizer(p, err))
        return false;
    if (!p->rules->fields.classifies && tokenizer_end_id(words) < 0)
        return fail_setup(p, err,
                          "the tokenizer names no end-of-text token; set eos_token in its tokenizer_config.json");
    if (first && tokenizer_begin_id(words) >= 0)
        PUSH(ids, tokenizer_begin_id(words));
    if (!token_encode(p->encoder, text, size, !first, ids))
        return token_encoder_refuse(p->encoder, err);
    if (last)
        PUSH(ids, tokenizer_end_id(words));
    if (p->rules->fields.classifies)
        EACH (id, tokenizer_closing_ids(words))
            PUSH(ids, *id);
    record_label_as_is(p->out);
    return check_vocabulary(p, from, err);
}

bool record_add_text(parser *p, const char *text, size_t size, bool first, bool last, error *err) {
    if (first)
        record_begin(p, 0);
    return encode_text(p, text, size, first, last, err);
}

/* A classifier's text gets no end-of-text, only what the tokenizer itself appends when transformers predicts. */
static bool add_text_field(parser *p, field text, error *err) {
    bool classifies = p->rules->fields.classifies;
    const char *value = json_string_value(text.value);
    size_t size = json_string_length(text.value);
    if (!value)
        return fail(err, ERR_INPUT, "`%s` is %s", text.name, json_is_null(text.value) ? "null" : "not a string");
    if (!encode_text(p, value, size, true, !classifies, err))
        return false;
    return !classifies || (size && (int64_t)p->out->ids.count > open_record(p)->start) ||
           fail(err, ERR_INPUT, "`%s` is empty", text.name);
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

/* A record that was saved with its padding: the masked positions go. */
static bool drop_padding(parsed_piece *out, const json_t *mask, size_t start, error *err) {
    if (!mask)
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

static void find_first_target(const parser *p) {
    const token_list *labels = &p->out->labels;
    corpus_record *record = open_record(p);
    size_t target = (size_t)record->start + 1;
    while (target < labels->count && labels->items[target] == LABEL_IGNORED)
        target++;
    record->first_target = (int64_t)target - record->start;
}

static bool add_id_fields(parser *p, const json_t *record, field ids, error *err) {
    parsed_piece *out = p->out;
    size_t start = out->ids.count;
    field labels = field_find(record, "labels");
    if (!add_ids(p, ids, false, &out->ids, err))
        return false;
    if (!labels.value || p->rules->fields.classifies)
        record_label_as_is(out);
    else if (!add_ids(p, labels, true, &out->labels, err))
        return false;
    if (out->labels.count != out->ids.count)
        return fail(err, ERR_INPUT, "labels has %zu entries and input_ids %zu; they must be as long, and unshifted",
                    out->labels.count - start, out->ids.count - start);
    if (!drop_padding(out, field_find(record, "attention_mask").value, start, err))
        return false;
    find_first_target(p);
    out->has_whole_records = true;
    return true;
}

/* Takes over the text, which may be NULL. A piece keeps its first remark. */
static void remark(parser *p, char *text) {
    if (text && !p->out->remark)
        p->out->remark = json_build("{sI so}", "line", p->line, "cause", json_text(text));
    free(text);
}

/* Each of the assistant's turns is one run of targets. */
static bool mask_context(const conversation *chat, target_list *targets, error *err) {
    size_t runs = 0;
    bool inside = false, masks = false;
    EACH (learned, &chat->learned)
        masks |= !*learned;
    for (size_t i = 0; masks && i < targets->count; i++) {
        runs += targets->items[i] && !inside;
        inside = targets->items[i];
        targets->items[i] = inside && runs <= chat->learned.count && chat->learned.items[runs - 1];
    }
    return !masks || runs == chat->learned.count ||
           fail(err, ERR_INPUT,
                "the chat template joins or drops turns, so those that are only context cannot be told apart");
}

static bool encode_chat(parser *p, const conversation *chat, error *err) {
    parsed_piece *out = p->out;
    size_t start = out->ids.count;
    target_list targets = {0};
    bool ok = chat_encode(p->rules->chat, p->encoder, chat->messages, chat->tools, &out->ids, &targets, err) &&
              check_vocabulary(p, start, err) && mask_context(chat, &targets, err);
    for (size_t i = 0; ok && i < targets.count; i++)
        PUSH(&out->labels, targets.items[i] ? out->ids.items[start + i] : LABEL_IGNORED);
    free(targets.items);
    if (!ok)
        return false;
    find_first_target(p);
    return (size_t)open_record(p)->first_target < out->ids.count - start ||
           fail(err, ERR_INPUT, "the chat has no turn of the assistant's to learn from");
}

static bool add_chat(parser *p, const json_t *record, const record_fields *fields, error *err) {
    const parse_rules *rules = p->rules;
    conversation chat;
    bool ok = conversation_read(record, fields, rules->renders.calls, &chat, err) && need_tokenizer(p, err) &&
              (rules->chat || fail_setup(p, err, rules->no_chat_cause)) && encode_chat(p, &chat, err);
    if (ok && ((chat.tools && !rules->renders.tools) || (chat.has_calls && !rules->renders.calls)))
        remark(p, text_format("the chat template has no place for %s, so they are left out",
                              chat.has_calls && !rules->renders.calls ? "tool calls" : "tools"));
    if (ok && fields->form == FORM_PAIR && text_equal(json_string_value(fields->response.value), ""))
        remark(p, text_format("`%s` is empty, which teaches the model to answer nothing", fields->response.name));
    p->out->has_chats |= ok;
    p->out->has_whole_records |= ok;
    conversation_free(&chat);
    return ok;
}

/* The label comes last, so that a record that is taken back has left none. */
static bool add_label(parser *p, field label, error *err) {
    char *text = NULL;
    if (!label_read(label, p->rules->classes, &text, err)) {
        free(text);
        return false;
    }
    PUSH(&p->out->label_texts, text);
    return true;
}

bool record_add(parser *p, const json_t *record, error *err) {
    const field_rules *rules = &p->rules->fields;
    record_fields found;
    if (!fields_detect(rules, record, &found, err))
        return false;
    record_begin(p, p->line);
    bool ok = found.form == FORM_IDS    ? add_id_fields(p, record, found.body, err)
              : found.form == FORM_TEXT ? add_text_field(p, found.body, err)
                                        : add_chat(p, record, &found, err);
    if (!ok || (rules->classifies && !add_label(p, found.label, err)))
        return false;
    p->out->named_fields |= found.named;
    if (!p->out->remark && json_object_size(record) > 1)
        remark(p, fields_other_reading(rules, record, &found));
    return true;
}
