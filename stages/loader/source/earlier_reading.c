#include "earlier_reading.h"

#include "stages/loader/file_formats/file_format.h"

/* ---- The first release's reading. Each function returns false where it is not sure of it. ---- */

typedef struct {
    const parse_rules *rules;
    token_encoder *encoder;
    const json_t *record;
    token_list ids, labels;
} reading;

static field find(const reading *self, const text_list *named, const char *usual) {
    return field_find(self->record, named->count ? named->items[0] : usual);
}

static void add_token(reading *self, int32_t id, int32_t label) {
    PUSH(&self->ids, id);
    PUSH(&self->labels, label);
}

static bool read_ids(reading *self, const json_t *ids) {
    const json_t *labels = self->rules->fields.classifies ? NULL : field_find(self->record, "labels").value;
    const json_t *mask = field_find(self->record, "attention_mask").value, *id;
    size_t index;
    json_array_foreach (ids, index, id) {
        const json_t *flag = json_array_get(mask, index), *label = labels ? json_array_get(labels, index) : id;
        if (!json_is_integer(id) || !json_is_integer(label))
            return false;
        if (!mask || json_is_true(flag) || json_number_value(flag) == 1)
            add_token(self, (int32_t)json_integer_value(id), (int32_t)json_integer_value(label));
    }
    return true;
}

static bool read_text(reading *self, const json_t *text) {
    const tokenizer *words = self->rules->tokenizer;
    if (!words || !json_is_string(text))
        return false;
    token_list ids = {0};
    if (tokenizer_begin_id(words) >= 0)
        PUSH(&ids, tokenizer_begin_id(words));
    const bool ok = token_encode(self->encoder, json_string_value(text), json_string_length(text), false, &ids);
    if (!self->rules->fields.classifies)
        PUSH(&ids, tokenizer_end_id(words));
    EACH (id, &ids)
        add_token(self, *id, *id);
    free(ids.items);
    return ok;
}

/* `more` follows after a blank line. */
static bool add_message(json_t *messages, const char *role, field content, field more) {
    buffer text = {0};
    buffer_append(&text, "", 0);
    const bool ok =
        (json_is_string(content.value) || json_is_integer(content.value)) &&
        fields_append_text(&text, content, &(error){0}) &&
        (field_is_empty(more.value) || (json_is_string(more.value) && fields_append_text(&text, more, &(error){0})));
    if (ok)
        json_array_append_new(messages, json_build("{ss ss%}", "role", role, "content", text.items, text.count));
    free(text.items);
    return ok;
}

static bool add_turns(json_t *messages, const json_t *turns) {
    size_t index;
    const json_t *turn;
    json_array_foreach (turns, index, turn) {
        const char *role = json_string_value(field_find(turn, "role|from").value);
        role = text_equal(role, "human") ? "user" : text_equal(role, "gpt") ? "assistant" : role;
        if (!role || !field_is_among(role, "system|user|assistant") || json_object_size(turn) != 2 ||
            !add_message(messages, role, field_find(turn, "content|value"), (field){0}))
            return false;
    }
    return json_array_size(turns);
}

static bool add_pair(const reading *self, json_t *messages, field prompt, field response) {
    const bool is_alpaca = prompt.value && field_is_among(prompt.name, "instruction");
    const field more = is_alpaca ? field_find(self->record, "input|context") : (field){0};
    return field_is_empty(field_find(self->record, "history").value) &&
           add_message(messages, "user", prompt, more.name == response.name ? (field){0} : more) &&
           add_message(messages, "assistant", response, (field){0});
}

static bool find_messages(const reading *self, json_t *messages) {
    static const char *const pairs[][2] = {{"prompt", "completion|response"},
                                           {"question", "answer|response"},
                                           {"instruction", "output|response"},
                                           {"input", "output"}};
    const field_rules *named = &self->rules->fields;
    if (named->prompt.count || named->response.count)
        return add_pair(self, messages, find(self, &named->prompt, "prompt|question|instruction|input"),
                        find(self, &named->response, "completion|answer|output|response"));
    const field turns = find(self, &named->text, TURN_NAMES);
    if (turns.value)
        return add_turns(messages, turns.value);
    for (size_t i = 0; i < COUNT(pairs); i++) {
        const field prompt = field_find(self->record, pairs[i][0]), response = field_find(self->record, pairs[i][1]);
        if (prompt.value && response.value)
            return add_pair(self, messages, prompt, response);
    }
    return false;
}

static bool read_chat(reading *self) {
    json_t *messages = json_array(), *system = field_find(self->record, "system|system_prompt").value;
    bool ok = self->rules->chat && field_is_empty(field_find(self->record, "tools|functions").value) &&
              find_messages(self, messages);
    if (json_string_length(system) && !text_equal(json_get_text(json_array_get(messages, 0), "role"), "system"))
        json_array_insert_new(messages, 0, json_build("{ss sO}", "role", "system", "content", system));
    token_list ids = {0};
    target_list targets = {0};
    const chat_input chat = {messages, .unix_seconds = CHAT_TRAINING_UNIX_SECONDS};
    ok = ok && chat_encode(self->rules->chat, self->encoder, chat, &ids, &targets, &(error){0});
    for (size_t i = 0; ok && i < ids.count; i++)
        add_token(self, ids.items[i], targets.items[i] ? ids.items[i] : LABEL_IGNORED);
    free(ids.items);
    free(targets.items);
    json_decref(messages);
    return ok;
}

static bool read_record(reading *self) {
    const field_rules *named = &self->rules->fields;
    if (named->prompt.count || named->response.count)
        return read_chat(self);
    const json_t *text = find(self, &named->text, named->classifies ? "text|sentence" : "text").value;
    const json_t *ids = field_find(self->record, "input_ids").value;
    if (ids && !(text && named->text.count))
        return read_ids(self, ids);
    return named->classifies || (text && !json_is_array(text)) ? read_text(self, text) : read_chat(self);
}

/* ---- Comparing ---- */

static bool tokens_equal(const token_list *a, const token_list *b) {
    return a->count == b->count && (!a->count || memcmp(a->items, b->items, a->count * sizeof *a->items) == 0);
}

/* `record` is NULL for a line that is no JSON, which was a bad record. Fails where today's rules stop the run. */
static bool compare_line(source_rows *rows, const parse_rules *rules, const classified_ending *ending, buffer line,
                         const json_t *record, bool *is_same, error *err) {
    parsed_piece today;
    const file_piece piece = {&json_file_format, .bytes = line, .first_line = rows->line};
    reading earlier = {rules, rows->encoder, .record = record};
    const bool ok = parse_piece(rules, rows->encoder, SOURCE_NAME, &piece, &today, err);
    const bool loses_padding =
        ending->loses_padding && today.ids.count && today.ids.items[today.ids.count - 1] == ending->pad_id;
    *is_same = ok && (!record || read_record(&earlier)) && tokens_equal(&today.ids, &earlier.ids) &&
               tokens_equal(&today.labels, &earlier.labels) && today.records.count <= 1 && !loses_padding &&
               !source_rows_hold_out(rows, &today);
    free(earlier.ids.items);
    free(earlier.labels.items);
    parsed_piece_free(&today);
    return ok;
}

/* Gives the key that leaves out the fields which that release passed over, if the line is then the same. */
static void advise_ignoring(source_rows *rows, const classified_ending *ending, buffer line, const json_t *record,
                            buffer *advice) {
    parse_rules rules = rows->parsing;
    text_list *ignored = &rules.fields.ignored;
    *ignored = (text_list){0};
    EACH (name, &rows->parsing.fields.ignored)
        PUSH(ignored, text_copy(*name));
    const char *name;
    json_t *value;
    json_object_foreach ((json_t *)record, name, value)
        if (field_is_among(name, "context|" TARGET_MASK_NAMES) && !field_is_listed(ignored, name))
            PUSH(ignored, text_copy(name));
    bool is_same;
    compare_line(rows, &rules, ending, line, record, &is_same, &(error){0});
    for (size_t i = 0; is_same && i < ignored->count; i++)
        buffer_print(advice, "%s%s%s", i ? "," : "; to resume, set `loader.ignore_fields=", ignored->items[i],
                     i + 1 == ignored->count ? "`" : "");
    text_list_free(ignored);
}

static bool check_line(source_steps *self, const classified_ending *ending, buffer line, error *err) {
    json_error_t problem;
    json_t *record = json_loadb(line.items, line.count, JSON_ALLOW_NUL, &problem);
    bool is_same;
    const bool is_read = compare_line(&self->rows, &self->rows.parsing, ending, line, record, &is_same, err);
    if (is_read && !is_same) {
        buffer advice = {0};
        buffer_append(&advice, "", 0);
        advise_ignoring(&self->rows, ending, line, record, &advice);
        error_set(
            err, ERR_INPUT,
            "cannot resume %s: the rows may not be those that it was trained with. An earlier version of gradpipe "
            "started it, and this one reads some records differently, or leaves them out as held out; line %" PRId64
            " may be one%s",
            self->stage->folder, self->rows.line, advice.items);
        free(advice.items);
    }
    json_decref(record);
    return is_same;
}

bool source_check_earlier_reading(source_steps *self, const json_t *start, const classified_ending *ending,
                                  error *err) {
    const json_t *cursor = json_object_get(start, "cursor");
    int64_t left = json_get_integer(cursor, "epoch", 1) > 1 ? INT64_MAX : json_get_integer(cursor, "records", 0);
    source_rows *rows = &self->rows;
    source_rows_seek(rows, (source_place){0});
    for (source_state state = SOURCE_READY; left > 0 && state != SOURCE_ENDED;) {
        buffer line;
        state = command_next_line(&rows->command, &line, err);
        if (state == SOURCE_FAILED)
            return blame(err, "source");
        rows->line += state == SOURCE_READY;
        if (state == SOURCE_READY && !parse_is_blank(line.items, line.count)) {
            if (!check_line(self, ending, line, err))
                return blame(err, "source");
            left--;
        }
        source_wait(self, state, NULL);
    }
    source_rows_seek(rows, (source_place){0});
    return true;
}
