/* From a record that is a chat to its rows. */
#include "conversation.h"
#include "record.h"
#include "text/chat/rows.h"
#include "wire/batch.h"

/* With false, each says that the answer is a bad one, as in KTO's data. */
#define VERDICT_NAMES "label|kto_tag|desirable|is_desirable|preferred|is_preferred|correct|is_correct|accepted"

static bool says_no(const json_t *value) {
    return json_is_false(value) || (json_is_number(value) && json_number_value(value) == 0) ||
           (json_is_string(value) && field_is_among(json_string_value(value), "false|0|bad|undesirable|rejected"));
}

static bool check_verdict(const json_t *record, const field_account *account, error *err) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)record, key, value)
        if (field_is_among(key, VERDICT_NAMES) && says_no(value) && !account_has_used(account, (field){key, value}))
            return fail(err, ERR_INPUT,
                        "`%s` marks this answer as bad, so this is preference data, and the answer is not to be "
                        "learned; loader.on_bad_record=skip learns the good ones alone, and loader.ignore_fields=%s "
                        "learns them all",
                        key, key);
    return true;
}

static const json_t *content_at(const conversation *chat, size_t index) {
    return json_object_get(json_array_get(chat->messages, index), "content");
}

/* An empty answer would teach the model to answer nothing, and is most often a missing cell. */
static bool check_no_empty_answer(const conversation *chat, const record_fields *fields, error *err) {
    for (size_t i = 0; i < chat->learned.count; i++) {
        if (!chat->learned.items[i] || json_string_length(content_at(chat, i)) ||
            json_object_get(json_array_get(chat->messages, i), "tool_calls"))
            continue;
        if (fields->form == FORM_PAIR && i + 1 == chat->learned.count)
            return fail(err, ERR_INPUT, "`%s` is empty", fields->response.items[0].name);
        return fail(err, ERR_INPUT, "message %zu, the assistant's, is empty", i + 1);
    }
    return true;
}

static bool make_rows(const parser *p, const conversation *chat, const record_fields *fields, chat_rows *out,
                      error *err) {
    const chat_template *template = p->rules->chat;
    const json_t *answer = json_array_get(chat->messages, 1);
    if (fields->form == FORM_PAIR && chat->learned.count == 2 && !chat->tools && json_object_size(answer) == 2 &&
        chat_prompt_is_rendered(template, content_at(chat, 0)))
        return chat_rows_of_rendered(template, p->encoder, content_at(chat, 0), content_at(chat, 1), out, err);
    const chat_input input = conversation_input(chat);
    return chat_rows_make(template, p->encoder, &input, chat->learned.items, out, err);
}

static bool add_row(parser *p, const chat_row *row, int32_t earlier_rows, error *err) {
    parsed_piece *out = p->out;
    const size_t start = out->ids.count;
    record_begin(p, p->line);
    out->records.items[out->records.count - 1].earlier_rows = earlier_rows;
    for (size_t i = 0; i < row->ids.count; i++) {
        PUSH(&out->ids, row->ids.items[i]);
        PUSH(&out->labels, row->targets.items[i] ? row->ids.items[i] : LABEL_IGNORED);
    }
    return record_check_vocabulary(p, start, err) &&
           (record_find_first_target(p) ||
            fail(err, ERR_INPUT, "the chat has no turn of the assistant's to learn from"));
}

bool record_add_chat(parser *p, const json_t *record, const record_fields *fields, field_account *account, error *err) {
    if (!record_need_tokenizer(p, err) || !(p->rules->chat || record_fail_setup(p, err, p->rules->no_chat_cause)))
        return false;
    conversation chat;
    chat_rows made = {0};
    bool ok = conversation_read(record, fields, p->rules->chat, account, &chat, err) &&
              check_verdict(record, account, err) && check_no_empty_answer(&chat, fields, err) &&
              (conversation_has_target(&chat) ||
               fail(err, ERR_INPUT, "the chat has no turn of the assistant's to learn from")) &&
              make_rows(p, &chat, fields, &made, err) &&
              record_settle(p, account, record, fields, slice_of(&made.text), chat.messages, err);
    for (size_t i = 0; ok && i < made.rows.count; i++)
        ok = add_row(p, &made.rows.items[i], (int32_t)i, err);
    if (ok && made.lacks_last_turns)
        account_ignore(account, "the turns after the last answer");
    p->out->named_fields |= ok && chat.has_named_reasoning ? NAMED_REASONING : 0;
    p->out->has_chats |= ok;
    p->out->has_whole_records |= ok;
    chat_rows_free(&made);
    conversation_free(&chat);
    return ok;
}
