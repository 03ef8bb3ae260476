#include "unused_fields.h"

#include <ctype.h>
#include <strings.h>

#include "base/hash.h"
#include "chat_repeat.h"
#include "key_spelling.h"
#include "metadata.h"
#include "text/slices.h"

enum { MOST_REFUSED = 12 };

void account_use(field_account *self, field used) {
    if (used.value)
        PUSH(&self->used, used);
}

void account_use_group(field_account *self, const field_group *group) {
    for (size_t i = 0; i < group->count; i++)
        account_use(self, group->items[i]);
}

/* Every true is the same json_t, as is every false. */
bool account_has_used(const field_account *self, field which) {
    EACH (used, &self->used)
        if (used->value == which.value && (!json_is_boolean(which.value) || strcasecmp(used->name, which.name) == 0))
            return true;
    return false;
}

void account_ignore(field_account *self, const char *path) {
    if (json_object_size(self->ignored) < MOST_IGNORED_FIELDS && !json_object_get(self->ignored, path))
        json_object_set_new(self->ignored, path, json_true());
}

bool account_drops(field_account *self, const char *turns_path, const char *name) {
    const text_list *ignored = &self->rules->ignored;
    if (!ignored->count)
        return false;
    char *path = text_format("%s.%s", turns_path, name);
    const bool drops = field_is_listed(ignored, path) || field_is_listed(ignored, name);
    if (drops)
        account_ignore(self, path);
    free(path);
    return drops;
}

void account_add_turn_field(field_account *self, const char *turns_path, field left) {
    PUSH(&self->of_turns, (turn_field){text_format("%s.%s", turns_path, left.name), json_incref(left.value)});
}

typedef struct {
    field_account *account;
    const json_t *record;
    const record_fields *found;
    text_slice said;
    const json_t *messages;
    bool accepts_repeats;
    size_t first_chat_value; /* this record's, among the piece's */
    text_list refused;
    const char *partial_path; /* one that takes an item of a list, whose other items are refused */
} audit;

static bool has_answer(const audit *self) {
    const json_t *last = json_array_get(self->messages, json_array_size(self->messages) - 1);
    return !self->account->rules->needs_no_response || text_equal(json_get_text(last, "role"), "assistant");
}

static bool joins_words(text_slice text, size_t at) {
    return at && at < text.size && isalnum((unsigned char)text.text[at - 1]) && isalnum((unsigned char)text.text[at]);
}

/* In a chat only whole words count, since a short option is part of many a longer word. */
static bool is_repeat(const audit *self, text_slice part) {
    const text_slice said = self->said;
    const char *found;
    for (size_t at = 0; at < said.size && (found = memmem(said.text + at, said.size - at, part.text, part.size));
         at++) {
        at = (size_t)(found - said.text);
        if (!self->messages || (!joins_words(said, at) && !joins_words(said, at + part.size)))
            return true;
    }
    /* A text that holds no more of a chat than its question is likely the passage that it asks about. */
    return has_answer(self) && chat_is_repeated_by(self->messages, part);
}

/* The path that was read, such as qas.0.question, if `path` names the same place in the list's other items. */
static const char *read_sibling(const audit *self, const char *path) {
    EACH (used, &self->account->used)
        if (field_path_picks_from(used->name, path))
            return used->name;
    return NULL;
}

static void refuse_path(audit *self, const char *path) {
    if (!self->partial_path)
        self->partial_path = read_sibling(self, path);
    if (self->refused.count < MOST_REFUSED && !field_is_listed(&self->refused, path))
        PUSH(&self->refused, text_copy(path));
}

static void judge(audit *self, const char *path, field item, bool is_content);

static void advise(const audit *self, bool ignores_first, buffer *out);

/* The path as a key of the advice, which is written once for each piece of a file. */
static const char *advised_path(const audit *self, const char *path) {
    short_values *found = self->account->short_values;
    if (!found->advice)
        found->advice = json_object();
    if (!json_object_get(found->advice, path)) {
        audit alone = *self;
        alone.refused = (text_list){&(char *){(char *)path}, .count = 1};
        alone.partial_path = NULL;
        buffer use_first = {0}, ignore_first = {0};
        advise(&alone, false, &use_first);
        advise(&alone, true, &ignore_first);
        json_object_set_new_nocheck(found->advice, path,
                                    json_build("{so so}", "use_first", json_text(use_first.items), "ignore_first",
                                               json_text(ignore_first.items)));
        free(use_first.items);
        free(ignore_first.items);
    }
    return json_object_iter_key(json_object_iter_at(found->advice, path));
}

/* The last message is the answer, and all before it are the prompt. */
static prompt_sample sample_chat(const json_t *messages) {
    prompt_sample sample = {0};
    size_t index;
    const json_t *message;
    json_array_foreach (messages, index, message) {
        sample.prompt = hash_number(sample.prompt, sample.answer);
        sample.answer = json_hash(0, message);
    }
    return sample;
}

/* The items of a list add up to one value. */
static void note_possible_input(audit *self, const char *path, field item) {
    if (!self->messages || !metadata_may_be_input(path, item.name))
        return;
    short_values *found = self->account->short_values;
    const char *key = advised_path(self, path);
    size_t index = self->first_chat_value;
    while (index < found->of_chats.count && found->of_chats.items[index].path != key)
        index++;
    if (index == self->first_chat_value + MOST_IGNORED_FIELDS)
        return;
    if (index == found->of_chats.count)
        PUSH(&found->of_chats, (chat_value){key, .line = self->account->line});
    const json_t *answer = json_array_get(self->messages, json_array_size(self->messages) - 1);
    uint64_t *value = &found->of_chats.items[index].sample.value;
    if (!metadata_is_no_input(item.value) && !json_equal(item.value, json_object_get(answer, "content")))
        *value = json_hash(*value, item.value);
}

static void finish_chat_values(const audit *self) {
    short_values *found = self->account->short_values;
    found->chats += self->messages != NULL;
    if (found->of_chats.count == self->first_chat_value)
        return;
    const prompt_sample chat = sample_chat(self->messages);
    for (size_t i = self->first_chat_value; i < found->of_chats.count; i++) {
        prompt_sample *sample = &found->of_chats.items[i].sample;
        /* An answer that is still to be made may depend on any value. */
        sample->prompt = has_answer(self) ? chat.prompt : hash_number(chat.prompt, chat.answer);
        sample->answer = has_answer(self) ? chat.answer : sample->value;
    }
}

static void accept_as_metadata(audit *self, const char *path, field item, text_slice text) {
    account_ignore(self->account, path);
    note_possible_input(self, path, item);
    const bool is_long = metadata_is_long(item.name, text);
    const uint64_t words = is_long                        ? hash_bytes(0, text.text, text.size)
                           : metadata_may_vary(item.name) ? 0
                                                          : metadata_hash_words(text);
    const short_value value = {advised_path(self, path), words && !is_repeat(self, text) ? words : 0,
                               self->account->line, is_long};
    PUSH(&self->account->short_values->values, value);
}

static void judge_text(audit *self, const char *path, field item, bool is_content) {
    const text_slice text = slice_trimmed((text_slice){json_string_value(item.value), json_string_length(item.value)});
    if (!text.size)
        return;
    json_t *inner = *text.text == '[' || *text.text == '{' ? field_decoded(item.value) : NULL;
    if (inner && inner != item.value)
        judge(self, path, (field){item.name, inner}, is_content);
    else if (!is_content && metadata_is_text(item.name, text))
        accept_as_metadata(self, path, item, text);
    else if (self->accepts_repeats && is_repeat(self, text))
        account_ignore(self->account, path);
    else
        refuse_path(self, path);
    json_decref(inner);
}

static void judge(audit *self, const char *path, field item, bool is_content) {
    if (field_is_empty(item.value) || account_has_used(self->account, item))
        return;
    if (field_is_listed(&self->account->rules->ignored, path)) {
        account_ignore(self->account, path);
        return;
    }
    size_t index;
    const char *key;
    json_t *inner;
    is_content |= !json_is_object(item.value) && !json_is_array(item.value) && read_sibling(self, path);
    json_array_foreach (item.value, index, inner)
        judge(self, path, (field){item.name, inner}, is_content);
    json_object_foreach (item.value, key, inner) {
        char *inner_path = text_format("%s.%s", path, key);
        judge(self, inner_path, (field){key, inner}, is_content && !field_is_among(key, "role|from"));
        free(inner_path);
    }
    if (json_is_string(item.value)) {
        judge_text(self, path, item, is_content);
    } else if (fields_is_text(item.value) && is_content) {
        refuse_path(self, path);
    } else if (fields_is_text(item.value)) {
        account_ignore(self->account, path);
        note_possible_input(self, path, item);
    }
}

static bool is_entered_by_path(const field_account *account, const char *name) {
    const size_t size = strlen(name);
    EACH (used, &account->used)
        if (strncasecmp(used->name, name, size) == 0 && used->name[size] == '.')
            return true;
    return false;
}

static bool only_rises(const json_t *list) {
    for (size_t i = 1; i < json_array_size(list); i++)
        if (json_number_value(json_array_get(list, i)) <= json_number_value(json_array_get(list, i - 1)))
            return false;
    return true;
}

/* A list with an entry for each token may be a mask of some other name. Positions that restart mark packed records. */
static bool may_mark_tokens(field item, const json_t *ids) {
    return json_array_size(item.value) == json_array_size(ids) && !json_is_string(json_array_get(item.value, 0)) &&
           !field_is_among(item.name, "token_type_ids|special_tokens_mask|offset_mapping|word_ids") &&
           !(field_is_among(item.name, "position_ids") && only_rises(item.value));
}

static void judge_field(audit *self, field item) {
    const record_fields *found = self->found;
    if (field_is_empty(item.value) || account_has_used(self->account, item))
        return;
    const bool classifies = self->account->rules->classifies;
    const bool is_heading = classifies && metadata_is_heading(item.name);
    const bool is_aspect = classifies && metadata_is_aspect(item.name);
    const bool instructs = self->messages && metadata_is_instruction(item, found->body.items[0].name);
    const bool is_content = (is_heading || is_aspect || instructs || metadata_is_never(item, self->messages)) &&
                            !is_entered_by_path(self->account, item.name);
    if (found->form == FORM_IDS && may_mark_tokens(item, found->body.items[0].value) && !is_content) {
        refuse_path(self, item.name);
    } else if (found->form == FORM_IDS && is_content && !json_is_number(json_array_get(item.value, 0))) {
        account_ignore(self->account, item.name); /* what the ids were made of */
    } else {
        /* A summary, an answer or an aspect that is taken from a text is no mere copy of it. */
        self->accepts_repeats =
            !is_aspect && (!is_content || is_heading || self->messages || (found->named & NAMED_TEXT));
        judge(self, item.name, item, is_content);
    }
}

static void print_names(buffer *out, const char *quote, const char *separator, const text_list *names) {
    EACH (name, names)
        buffer_print(out, "%s%s%.100s%s", name > names->items ? separator : "", quote, *name, quote);
}

/* Whether a field key can name it, which it cannot within a list of objects. */
static bool can_be_named(const audit *self, const char *path) {
    json_t *record = json_incref((json_t *)self->record);
    field_open_cell(&record, path);
    const json_t *value = field_at(record, path).value;
    const bool can = fields_is_text(json_is_array(value) ? json_array_get(value, 0) : value);
    json_decref(record);
    return can;
}

static void advise_keys(const audit *self, const char *body, const char *rest, buffer *out) {
    const char *first = self->refused.items[0];
    const bool is_one = self->refused.count == 1, asks = fields_is_prompt_name(first);
    const field_rules *rules = self->account->rules;
    if (rules->needs_no_response) {
        buffer_print(out, "put it in the prompt with %s=%s,%s, ",
                     key_spelling(rules, self->found->form == FORM_PAIR ? "prompt_field" : "text_field").text, body,
                     rest);
    } else if (self->found->form == FORM_PAIR && is_one && text_ends(first, "_answer") && !self->found->named &&
               !self->account->rules->ignored.count) { /* in the prompt it would give the answer away */
        buffer_print(out, "learn it as the answer with loader.response_field=%s loader.ignore_fields=%s, ", rest,
                     self->found->response.items[0].name);
    } else if (self->found->form == FORM_PAIR) {
        buffer_print(out, "put it in the prompt with loader.prompt_field=%s,%s, ", body, rest);
        if (is_one)
            buffer_print(out, "learn it as reasoning with loader.reasoning_field=%s, ", rest);
    } else if (self->account->rules->classifies) {
        buffer_print(out, "join it to the text with loader.text_field=%s,%s, ", body, rest);
        if (is_one && !self->found->pair.count)
            buffer_print(out, "read it as the second text of a pair with loader.pair_field=%s, ", rest);
    } else {
        buffer_print(out, "learn %s as the answer with loader.prompt_field=%s loader.response_field=%s, ",
                     asks ? "the text" : "it", asks ? rest : body, asks ? body : rest);
        buffer_print(out, "join it to the text with loader.text_field=%s,%s, ", asks ? rest : body, asks ? body : rest);
    }
}

/* Each way ends with a comma and a space. */
static void advise_using(const audit *self, buffer *out) {
    const record_fields *found = self->found;
    buffer body = {0}, rest = {0};
    for (size_t i = 0; i < found->body.count; i++)
        buffer_print(&body, "%s%.100s", i ? "," : "", found->body.items[i].name);
    print_names(&rest, "", ",", &self->refused);
    bool are_nameable = true;
    EACH (path, &self->refused)
        are_nameable &= can_be_named(self, *path);
    if (self->partial_path)
        buffer_print(out, "flatten the file so that each item is a record of its own, %s",
                     are_nameable ? "name a list without an index to join its items, " : "");
    else if (found->form == FORM_IDS)
        buffer_print(out, "say which tokens are targets with `labels` or `loss_mask`, ");
    else if (found->form == FORM_TURNS && self->account->rules->needs_no_response)
        buffer_print(out, "move it into a turn's content, ");
    else if (found->form == FORM_TURNS)
        buffer_print(out, "learn it as reasoning with loader.reasoning_field=%.100s, move it into a turn's content, ",
                     self->refused.items[0]);
    else if (are_nameable)
        advise_keys(self, body.items, rest.items, out);
    else
        buffer_print(out, "flatten the file so that it is a text in a field of its own, ");
    free(body.items);
    free(rest.items);
}

static void advise(const audit *self, bool ignores_first, buffer *out) {
    const text_list *ignored = &self->account->rules->ignored;
    buffer using = {0}, ignoring = {0};
    advise_using(self, &using);
    buffer_print(&ignoring, "leave it out with %s=", key_spelling(self->account->rules, "ignore_fields").text);
    print_names(&ignoring, "", ",", ignored);
    buffer_print(&ignoring, "%s", ignored->count ? "," : "");
    print_names(&ignoring, "", ",", &self->refused);
    if (ignores_first)
        buffer_print(out, "%s, or %.*s", ignoring.items, (int)(using.count - strlen(", ")), using.items);
    else
        buffer_print(out, "%sor %s", using.items, ignoring.items);
    free(using.items);
    free(ignoring.items);
}

static bool refuse(const audit *self, error *err) {
    buffer text = {0};
    print_names(&text, "`", " and ", &self->refused);
    if (self->partial_path)
        buffer_print(&text, " would not be used in full, since %.100s takes one item of a list; ", self->partial_path);
    else
        buffer_print(&text, " would not be used, and %s more than an id, a number, a URL, a date or a short tag; ",
                     self->refused.count > 1 ? "may be" : "seems");
    advise(self, false, &text);
    error_set(err, ERR_INPUT, "%s", text.items);
    free(text.items);
    return false;
}

bool account_settle(field_account *self, const json_t *record, const record_fields *found, text_slice said,
                    const json_t *messages, error *err) {
    audit check = {self,
                   record,
                   found,
                   .said = said,
                   .messages = messages,
                   .first_chat_value = self->short_values->of_chats.count};
    const char *key;
    json_t *value;
    unicode_prepare();
    json_object_foreach ((json_t *)record, key, value)
        judge_field(&check, (field){key, value});
    check.accepts_repeats = true;
    EACH (left, &self->of_turns) {
        const field item = {strrchr(left->path, '.') + 1, left->value};
        const bool is_content = metadata_is_never(item, true) || field_is_among(item.name, "mask");
        judge(&check, left->path, item, is_content);
    }
    finish_chat_values(&check);
    const bool ok = !check.refused.count || refuse(&check, err);
    text_list_free(&check.refused);
    return ok;
}

void account_free(field_account *self) {
    EACH (left, &self->of_turns) {
        free(left->path);
        json_decref(left->value);
    }
    free(self->of_turns.items);
    free(self->used.items);
}
