#include "unused_fields.h"

#include <strings.h>

#include "metadata.h"
#include "text/spans.h"

enum {
    MOST_REFUSED = 8,
    /* What a prompt format such as Alpaca's adds to a chat: an opening, and headings or marks for each turn. */
    FORMAT_BYTES = 300,
    FORMAT_BYTES_A_TURN = 80,
};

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
    const record_fields *found;
    text_span said;
    const json_t *messages;
    bool accepts_repeats;
    text_list refused;
} audit;

static text_span trimmed(const json_t *text) {
    text_span span = {json_string_value(text), json_string_length(text)};
    span.size = span_trimmed_size(span);
    return span_slice(span, span_skip_spaces(span, 0), span.size);
}

static bool holds(text_span text, text_span part) {
    return !part.size || (text.size && memmem(text.text, text.size, part.text, part.size));
}

/* As the `text` of many instruction data sets is. */
static bool is_formatted_chat(text_span text, const json_t *messages) {
    size_t covered = FORMAT_BYTES, index;
    const json_t *message;
    json_array_foreach (messages, index, message) {
        const json_t *content = json_object_get(message, "content");
        text_span rest = json_is_string(content) ? trimmed(content) : SPAN("");
        covered += rest.size + FORMAT_BYTES_A_TURN;
        while (rest.size) { /* by line, since a format puts a heading between the instruction and its input */
            const char *end = memchr(rest.text, '\n', rest.size);
            const size_t size = end ? (size_t)(end - rest.text) : rest.size;
            if (!holds(text, span_slice(rest, 0, size)))
                return false;
            rest = span_slice(rest, MIN(size + 1, rest.size), rest.size);
        }
    }
    return messages && text.size <= covered;
}

static void refuse_path(audit *self, const char *path) {
    if (self->refused.count < MOST_REFUSED && !field_is_listed(&self->refused, path))
        PUSH(&self->refused, text_copy(path));
}

static void judge(audit *self, const char *path, field item, bool is_content);

static void judge_text(audit *self, const char *path, field item, bool is_content) {
    const text_span text = trimmed(item.value);
    if (!text.size)
        return;
    json_t *inner = *text.text == '[' || *text.text == '{' ? field_decoded(item.value) : NULL;
    if (inner && inner != item.value)
        judge(self, path, (field){item.name, inner}, is_content);
    else if ((!is_content && metadata_is_text(item.name, text)) ||
             (self->accepts_repeats && (holds(self->said, text) || is_formatted_chat(text, self->messages))))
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
    json_array_foreach (item.value, index, inner)
        judge(self, path, (field){item.name, inner}, is_content);
    json_object_foreach (item.value, key, inner) {
        char *inner_path = text_format("%s.%s", path, key);
        judge(self, inner_path, (field){key, inner}, is_content && !field_is_among(key, "role|from"));
        free(inner_path);
    }
    if (json_is_string(item.value))
        judge_text(self, path, item, is_content);
    else if ((json_is_number(item.value) || json_is_boolean(item.value)) && is_content)
        refuse_path(self, path);
    else if (json_is_number(item.value) || json_is_boolean(item.value))
        account_ignore(self->account, path);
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
    const bool is_content =
        metadata_is_never(item.name, self->messages) && !is_entered_by_path(self->account, item.name);
    if (field_is_empty(item.value) || account_has_used(self->account, item))
        return;
    if (found->form == FORM_IDS && may_mark_tokens(item, found->body.items[0].value) && !is_content) {
        refuse_path(self, item.name);
    } else if (found->form == FORM_IDS && is_content && !json_is_number(json_array_get(item.value, 0))) {
        account_ignore(self->account, item.name); /* what the ids were made of */
    } else {
        /* A summary or an answer that is taken from a text is no mere copy of it. */
        self->accepts_repeats = !is_content || self->messages || (found->named & NAMED_TEXT);
        judge(self, item.name, item, is_content);
    }
}

static void print_names(buffer *out, const char *quote, const char *separator, const text_list *names) {
    EACH (name, names)
        buffer_print(out, "%s%s%.100s%s", name > names->items ? separator : "", quote, *name, quote);
}

static void advise(const audit *self, buffer *out) {
    const record_fields *found = self->found;
    const char *first = self->refused.items[0];
    buffer body = {0};
    for (size_t i = 0; i < found->body.count; i++)
        buffer_print(&body, "%s%.100s", i ? "," : "", found->body.items[i].name);
    if (found->form == FORM_PAIR)
        buffer_print(out,
                     "put it in the prompt with loader.prompt_field=%s,%.100s, learn it as reasoning with "
                     "loader.reasoning_field=%.100s, or ",
                     body.items, first, first);
    if (found->form == FORM_TURNS)
        buffer_print(
            out, "learn it as reasoning with loader.reasoning_field=%.100s, move it into a turn's content, or ", first);
    if (found->form == FORM_TEXT && !self->account->rules->classifies)
        buffer_print(out, "learn it as the answer with loader.prompt_field=%s loader.response_field=%.100s, ",
                     body.items, first);
    if (found->form == FORM_TEXT)
        buffer_print(out, "join it to the text with loader.text_field=%s,%.100s, or ", body.items, first);
    if (found->form == FORM_IDS)
        buffer_print(out, "say which tokens are targets with `labels` or `loss_mask`, or ");
    free(body.items);
}

static bool refuse(const audit *self, error *err) {
    const text_list *ignored = &self->account->rules->ignored;
    buffer text = {0};
    print_names(&text, "`", " and ", &self->refused);
    buffer_print(&text, " would not be used, and %s more than an id, a number, a URL, a date or a short tag; ",
                 self->refused.count > 1 ? "may be" : "seems");
    advise(self, &text);
    buffer_print(&text, "leave it out with loader.ignore_fields=");
    print_names(&text, "", ",", ignored);
    buffer_print(&text, "%s", ignored->count ? "," : "");
    print_names(&text, "", ",", &self->refused);
    error_set(err, ERR_INPUT, "%s", text.items);
    free(text.items);
    return false;
}

bool account_settle(field_account *self, const json_t *record, const record_fields *found, text_span said,
                    const json_t *messages, error *err) {
    audit check = {self, found, .said = said, .messages = messages};
    const char *key;
    json_t *value;
    unicode_prepare();
    json_object_foreach ((json_t *)record, key, value)
        judge_field(&check, (field){key, value});
    check.accepts_repeats = true;
    EACH (left, &self->of_turns) {
        const field item = {strrchr(left->path, '.') + 1, left->value};
        const bool is_content = metadata_is_never(item.name, true) || field_is_among(item.name, "mask");
        judge(&check, left->path, item, is_content);
    }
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
