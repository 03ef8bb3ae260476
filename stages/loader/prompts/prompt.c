#include "prompt.h"

#include "stages/loader/records/conversation.h"
#include "text/chat/rows.h"
#include "wire/batch.h"

typedef struct {
    token_list ids;
    bool is_chat;
    json_t *answer; /* or NULL */
} prompt;

static bool encode_text(const prompt_rules *rules, text_slice text, prompt *out, error *err) {
    const int32_t begin = tokenizer_begin_id(rules->parsing.tokenizer);
    if (!text.size)
        return fail(err, ERR_INPUT, "the prompt is empty");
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
    if (rules->is_raw && !is_lone)
        return fail(err, ERR_INPUT, "the record is a chat, which --raw cannot give to the model without its template");
    if (is_lone && (rules->is_raw || (chat_is_default(rules->parsing.chat) && !rules->system)))
        return encode_text(rules, (text_slice){json_string_value(text), json_string_length(text)}, out, err);
    out->is_chat = true;
    return is_lone && chat_prompt_is_rendered(rules->parsing.chat, text) ? encode_rendered(rules, text, out, err)
                                                                         : encode_turns(rules, chat, out, err);
}

/* No field is judged for being unused, since nothing is learned. */
static bool read_chat(const prompt_rules *rules, const json_t *record, const record_fields *found, prompt *out,
                      error *err) {
    if (!rules->parsing.chat)
        return fail(err, ERR_INPUT, "%s", rules->parsing.no_chat_cause);
    field_account account = {&rules->parsing.fields, .ignored = json_object()};
    account_use_group(&account, &found->body);
    account_use_group(&account, &found->response);
    conversation chat;
    const bool has_turns = found->form == FORM_TURNS || fields_hold_turns(found->body.items[0].value);
    const bool ok = conversation_read(record, found, rules->parsing.chat, &account, &chat, err) &&
                    encode_chat(rules, &chat, has_turns, out, err);
    conversation_free(&chat);
    json_decref(account.ignored);
    account_free(&account);
    return ok;
}

/* ---- Any record ---- */

static bool read_text(const prompt_rules *rules, const record_fields *found, prompt *out, error *err) {
    buffer text = {0};
    const bool ok = fields_join(&text, &found->body, err) && encode_text(rules, slice_of(&text), out, err);
    free(text.items);
    return ok;
}

/* Takes over the prompt. */
static json_t *describe(prompt made, bool ok) {
    json_t *ids = ok ? json_array() : NULL;
    for (size_t i = 0; ok && i < made.ids.count; i++)
        json_array_append_new(ids, json_integer(made.ids.items[i]));
    json_t *out = ok ? json_build("{so sb sO*}", "ids", ids, "is_chat", made.is_chat, "answer",
                                  json_string_length(made.answer) ? made.answer : NULL)
                     : NULL;
    free(made.ids.items);
    json_decref(made.answer);
    return out;
}

json_t *prompt_of_record(const prompt_rules *rules, const json_t *record, error *err) {
    json_t *prepared = fields_prepare(&rules->parsing.fields, record);
    record_fields found;
    prompt made = {0};
    const bool ok = fields_detect(&rules->parsing.fields, prepared, &found, err) &&
                    (found.form == FORM_IDS    ? read_ids(rules, prepared, found.body.items[0], &made, err)
                     : found.form == FORM_TEXT ? read_text(rules, &found, &made, err)
                                               : read_chat(rules, prepared, &found, &made, err));
    json_decref(prepared);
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
