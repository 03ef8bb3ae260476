#include "prompt.h"

#include "stages/loader/records/conversation.h"
#include "text/chat/rows.h"
#include "text/slices.h"
#include "wire/batch.h"

/* These hold what the model is to say, so no prompt lacks them. */
#define ANSWER_NAMES \
    RESPONSE_NAMES "|chosen|rejected|target|ground_truth|answer_key|answerkey|correct_answer|final_answer"

typedef struct {
    token_list ids;
    bool is_chat;
    json_t *answer; /* or NULL */
} prompt;

typedef struct {
    const prompt_rules *rules;
    const visited_record *visited;
    json_t *record; /* as prepared */
    record_fields found;
    field_account account;
} reading;

static text_slice slice_of_json(const json_t *text) {
    return (text_slice){json_string_value(text), json_string_length(text)};
}

static bool settle(reading *self, text_slice said, const json_t *messages, error *err) {
    *self->visited->hopeless = !self->rules->was_trained_on &&
                               !account_settle(&self->account, self->record, &self->found, said, messages, err);
    return !*self->visited->hopeless;
}

static bool check_not_blank(text_slice text, error *err) {
    return !parse_is_blank(text.text, text.size) || fail(err, ERR_INPUT, "the prompt is empty");
}

static bool encode_text(const prompt_rules *rules, text_slice text, prompt *out, error *err) {
    const int32_t begin = tokenizer_begin_id(rules->parsing.tokenizer);
    if (!check_not_blank(text, err))
        return false;
    token_list ids = {0};
    const bool ok =
        token_encode(rules->encoder, text.text, text.size, false, &ids) || token_encoder_refuse(rules->encoder, err);
    if (begin >= 0 && (!ids.count || ids.items[0] != begin))
        PUSH(&out->ids, begin);
    EACH (id, &ids)
        PUSH(&out->ids, *id);
    free(ids.items);
    return ok;
}

/* ---- Token ids ---- */

static bool is_off(const json_t *mask, size_t index) {
    const json_t *flag = json_array_get(mask, index);
    return flag && !json_is_true(flag) && json_number_value(flag) == 0;
}

/* The prompt ends where the last stretch of targets begins, and that is the answer. Without a prompt before it, all the
 * ids are the prompt. */
static bool read_ids(const prompt_rules *rules, const json_t *record, field list, prompt *out, error *err) {
    const json_t *padding = field_find(record, "attention_mask").value, *labels = field_find(record, "labels").value,
                 *targets = field_find(record, TARGET_MASK_NAMES).value, *item;
    size_t index, start = 0, end = 0;
    json_array_foreach (list.value, index, item) {
        const double id = json_number_value(item);
        if (!json_is_number(item) || !(id >= 0 && id <= INT32_MAX) || id != (double)(int32_t)id)
            return fail(err, ERR_INPUT, "%s[%zu] is no token id", list.name, index);
        if (is_off(padding, index))
            continue;
        if (!is_off(targets, index) && json_number_value(json_array_get(labels, index)) != LABEL_IGNORED) {
            start = end == out->ids.count ? start : out->ids.count;
            end = out->ids.count + 1;
        }
        PUSH(&out->ids, (int32_t)id);
    }
    if (!start)
        return out->ids.count || fail(err, ERR_INPUT, "%s must be a list of at least one token id", list.name);
    const chat_template *chat = rules->parsing.chat;
    const int32_t last = out->ids.items[end - 1];
    end -= last == tokenizer_end_id(rules->parsing.tokenizer) || (chat && last == chat_end_id(chat));
    buffer text = {0};
    buffer_append(&text, "", 0);
    tokenizer_decode(rules->parsing.tokenizer, out->ids.items + start, end - start, &text);
    out->answer = json_text(text.items);
    out->ids.count = start;
    out->is_chat = true;
    free(text.items);
    return true;
}

/* ---- Chats ---- */

static bool has_role(const json_t *messages, size_t index, const char *role) {
    return text_equal(json_get_text(json_array_get(messages, index), "role"), role);
}

/* It has been through the template already, and gets the ids that training would give it. */
static bool encode_rendered(const prompt_rules *rules, const json_t *text, prompt *out, error *err) {
    chat_rows made = {0};
    json_t *nothing = json_string("");
    const bool ok = chat_rows_of_rendered(rules->parsing.chat, rules->encoder, text, nothing, &made, err);
    const chat_row *row = made.rows.items;
    for (size_t i = 0; ok && i < row->ids.count && !row->targets.items[i]; i++)
        PUSH(&out->ids, row->ids.items[i]);
    json_decref(nothing);
    chat_rows_free(&made);
    return ok;
}

static bool encode_turns(const prompt_rules *rules, const conversation *chat, prompt *out, error *err) {
    json_t *variables = json_object();
    json_object_update(variables, (json_t *)rules->variables);
    json_object_update(variables, chat->variables);
    if (rules->system && !has_role(chat->messages, 0, "system"))
        json_array_insert_new(chat->messages, 0, json_build("{ss ss}", "role", "system", "content", rules->system));
    const bool ok =
        chat_encode_prompt(rules->parsing.chat, rules->encoder,
                           (chat_input){chat->messages, chat->tools, rules->unix_seconds, variables}, &out->ids, err);
    json_decref(variables);
    return ok;
}

/* A last turn of the assistant's is the answer, and no part of the prompt. */
static bool encode_chat(const prompt_rules *rules, const conversation *chat, bool has_turns, prompt *out, error *err) {
    size_t count = json_array_size(chat->messages);
    if (has_role(chat->messages, count - 1, "assistant")) {
        out->answer = json_incref(json_object_get(json_array_get(chat->messages, --count), "content"));
        json_array_remove(chat->messages, count);
    }
    if (!count || has_role(chat->messages, count - 1, "system"))
        return fail(err, ERR_INPUT, "the chat has no turn of the user's to answer");
    const json_t *text = json_object_get(json_array_get(chat->messages, 0), "content");
    const bool is_lone = !has_turns && count == 1 && !chat->tools && json_is_string(text);
    const json_t *asked = json_object_get(json_array_get(chat->messages, count - 1), "content");
    if (!has_turns && !check_not_blank(slice_of_json(asked), err))
        return false;
    if (rules->is_raw && !is_lone)
        return fail(err, ERR_INPUT, "the record is a chat, which --raw cannot give to the model without its template");
    if (is_lone && (rules->is_raw || (chat_is_default(rules->parsing.chat) && !rules->system)))
        return encode_text(rules, slice_of_json(text), out, err);
    out->is_chat = true;
    return is_lone && chat_prompt_is_rendered(rules->parsing.chat, text) ? encode_rendered(rules, text, out, err)
                                                                         : encode_turns(rules, chat, out, err);
}

static bool settle_chat(reading *self, const json_t *messages, error *err) {
    buffer said = {0};
    size_t index;
    const json_t *message;
    buffer_append(&said, "", 0);
    json_array_foreach (messages, index, message) {
        const char *key;
        json_t *value;
        json_object_foreach ((json_t *)message, key, value)
            if (json_is_string(value) && !text_equal(key, "role"))
                buffer_print(&said, "%s\n", json_string_value(value));
    }
    const bool ok = settle(self, slice_of(&said), messages, err);
    free(said.items);
    return ok;
}

/* A list under `answer` or `answers`, as SQuAD's answers.text, has answers that are each right. The first of them then
 * stands for the response. NULL for any other response. */
static json_t *find_alternatives(reading *self) {
    field *response = &self->found.response.items[0];
    if (self->found.response.count != 1)
        return NULL;
    const char *name = response->name;
    const file_path top = path_format("%.*s", (int)strcspn(name, "."), name),
                    path = path_format("%.*s", (int)(strlen(name) - (text_ends(name, ".0") ? 2 : 0)), name);
    json_t *list = field_at(self->record, path.text).value;
    if (!field_is_among(top.text, "answer|answers") || !fields_is_text(json_array_get(list, 0)))
        return NULL;
    account_use(&self->account, field_find(self->record, top.text));
    response->value = json_array_get(list, 0);
    return list;
}

/* Replaces the answer by a list of texts. */
static bool take_alternatives(const char *name, const json_t *list, prompt *out, error *err) {
    json_decref(out->answer);
    out->answer = json_array();
    bool ok = true;
    for (size_t i = 0; ok && i < json_array_size(list); i++) {
        buffer text = {0};
        if ((ok = fields_append_text(&text, (field){name, json_array_get(list, i)}, err)))
            json_array_append_new(out->answer, json_stringn_nocheck(text.items, text.count));
        free(text.items);
    }
    return ok;
}

static bool read_chat(reading *self, prompt *out, error *err) {
    const prompt_rules *rules = self->rules;
    const record_fields *found = &self->found;
    if (!rules->parsing.chat)
        return fail(err, ERR_INPUT, "%s", rules->parsing.no_chat_cause);
    const json_t *alternatives = find_alternatives(self);
    conversation chat;
    const bool has_turns = found->form == FORM_TURNS || fields_hold_turns(found->body.items[0].value);
    const bool ok = conversation_read(self->record, found, rules->parsing.chat, &self->account, &chat, err) &&
                    settle_chat(self, chat.messages, err) && encode_chat(rules, &chat, has_turns, out, err) &&
                    (!alternatives || take_alternatives(found->response.items[0].name, alternatives, out, err));
    conversation_free(&chat);
    return ok;
}

/* ---- Any record ---- */

static bool read_text(reading *self, prompt *out, error *err) {
    buffer text = {0};
    const bool ok = fields_join(&text, &self->found.body, err) && settle(self, slice_of(&text), NULL, err) &&
                    encode_text(self->rules, slice_of(&text), out, err);
    free(text.items);
    return ok;
}

static bool read_record(reading *self, prompt *out, error *err) {
    const record_fields *found = &self->found;
    if (!fields_detect(self->account.rules, self->record, &self->found, err))
        return false;
    account_use_group(&self->account, &found->body);
    account_use_group(&self->account, &found->response);
    const char *key;
    json_t *value;
    json_object_foreach (self->record, key, value)
        if (field_is_among(key, ANSWER_NAMES) || (field_is_among(key, "answers") && json_is_object(value)) ||
            (found->form == FORM_IDS && fields_hold_ids(key)))
            account_use(&self->account, (field){key, value});
    if (found->form == FORM_IDS)
        return read_ids(self->rules, self->record, found->body.items[0], out, err) &&
               settle(self, (text_slice){0}, NULL, err);
    return (found->form == FORM_TEXT ? read_text : read_chat)(self, out, err);
}

/* Takes over the prompt. */
static json_t *describe(prompt made, bool ok) {
    json_t *ids = ok ? json_array() : NULL;
    for (size_t i = 0; ok && i < made.ids.count; i++)
        json_array_append_new(ids, json_integer(made.ids.items[i]));
    json_t *out = ok ? json_build("{so sb sO*}", "ids", ids, "is_chat", made.is_chat, "answer",
                                  !field_is_empty(made.answer) ? made.answer : NULL)
                     : NULL;
    free(made.ids.items);
    json_decref(made.answer);
    return out;
}

json_t *prompt_of_record(const prompt_rules *rules, const visited_record *visited, error *err) {
    const field_rules *fields = &rules->parsing.fields;
    reading self = {rules, visited, fields_prepare(fields, visited->record),
                    .account = {fields, json_object(), visited->short_values, .line = visited->line}};
    prompt made = {0};
    const bool ok = read_record(&self, &made, err);
    json_decref(self.account.ignored);
    account_free(&self.account);
    json_decref(self.record);
    return describe(made, ok);
}

json_t *prompt_of_line(const prompt_rules *rules, text_slice line, error *err) {
    prompt made = {0};
    if (text_valid_utf8(line.text, line.size) < line.size)
        return describe(made, fail(err, ERR_INPUT, "the line is not valid UTF-8"));
    if (!line.size || rules->is_raw) {
        const bool ok = encode_text(rules, line, &made, err);
        return describe(made, ok);
    }
    conversation chat = {.messages = json_build("[{ss ss%}]", "role", "user", "content", line.text, line.size)};
    const bool ok = (rules->parsing.chat || fail(err, ERR_INPUT, "%s", rules->parsing.no_chat_cause)) &&
                    encode_chat(rules, &chat, false, &made, err);
    conversation_free(&chat);
    return describe(made, ok);
}
