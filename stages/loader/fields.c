#include "fields.h"

#include <strings.h>

#include "base/hash.h"

#define ID_NAMES "input_ids|labels|attention_mask"
#define TURN_NAMES "messages|conversations|conversation"
#define PROMPT_NAMES "prompt|question|instruction|input"
#define RESPONSE_NAMES "completion|answer|output|response"
#define SENTENCE_NAMES "text|sentence"
#define LABEL_NAMES "label|labels|category|class|target|sentiment|intent"

static const struct {
    const char *prompt, *responses;
} pairs[] = {{"prompt", "completion|response"},
             {"question", "answer|response"},
             {"instruction", "output|response"},
             {"input", "output"}};

typedef struct {
    const field_rules *rules;
    const json_t *record;
    bool takes_null;
} search;

static field find_name(const search *in, const char *name, size_t size) {
    field found = {0};
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)in->record, key, value)
        if (strncasecmp(key, name, size) == 0 && !key[size] && (!found.value || strncmp(key, name, size) == 0))
            found = (field){key, value};
    return json_is_null(found.value) && !in->takes_null ? (field){0} : found;
}

static field find_any(const search *in, const char *names) {
    for (size_t size;; names += size + 1) {
        size = strcspn(names, "|");
        field found = find_name(in, names, size);
        if (found.value || !names[size])
            return found;
    }
}

field field_find(const json_t *record, const char *names) {
    return find_any(&(search){.record = record}, names);
}

/* The field that the user named; or, where that is allowed, one of the usual ones. */
static field find_named(const search *in, const char *named, named_field which, const char *usual, record_fields *out) {
    field found = named ? find_name(in, named, strlen(named)) : (field){0};
    out->named |= found.value ? (int)which : 0;
    return found.value || (named && !in->rules->names_are_optional) ? found : find_any(in, usual);
}

static bool take(record_fields *out, record_form form, field body) {
    out->form = form;
    out->body = body;
    return body.value != NULL;
}

/* A named text comes before ids, and the usual one after them. */
static bool detect_ids_or_text(const search *in, const char *usual, record_fields *out) {
    field text = find_named(in, in->rules->text, NAMED_TEXT, usual, out);
    if (!(out->named & NAMED_TEXT) && take(out, FORM_IDS, find_any(in, "input_ids")))
        return true;
    bool holds_turns = (out->named & NAMED_TEXT) && !in->rules->classifies && json_is_array(text.value);
    return take(out, holds_turns ? FORM_TURNS : FORM_TEXT, text);
}

static bool guess_text(const search *in, record_fields *out) {
    const char *key;
    json_t *value;
    if (json_object_size(in->record) != 2 || (in->rules->text && !in->rules->names_are_optional))
        return false;
    json_object_foreach ((json_t *)in->record, key, value)
        if (key != out->label.name && json_is_string(value) && strcasecmp(key, "id") != 0)
            out->is_guessed = take(out, FORM_TEXT, (field){key, value});
    return out->is_guessed;
}

static bool detect_labelled(const search *in, record_fields *out) {
    /* A null label must not make way for another column. */
    out->label = find_named(&(search){in->rules, in->record, true}, in->rules->label, NAMED_LABEL, LABEL_NAMES, out);
    return out->label.value && (detect_ids_or_text(in, SENTENCE_NAMES, out) || guess_text(in, out));
}

static bool detect_named_pair(const search *in, record_fields *out) {
    field prompt = find_named(in, in->rules->prompt, NAMED_PROMPT, PROMPT_NAMES, out);
    out->response = find_named(in, in->rules->response, NAMED_RESPONSE, RESPONSE_NAMES, out);
    if (out->named && out->response.value && out->response.name != prompt.name && take(out, FORM_PAIR, prompt))
        return true;
    *out = (record_fields){0};
    return false;
}

static bool detect_chat(const search *in, record_fields *out) {
    if (take(out, FORM_TURNS, find_any(in, TURN_NAMES)))
        return true;
    for (size_t i = 0; i < COUNT(pairs); i++) {
        out->response = find_any(in, pairs[i].responses);
        if (out->response.value && take(out, FORM_PAIR, find_any(in, pairs[i].prompt)))
            return true;
    }
    return false;
}

static bool detect(const search *in, record_fields *out) {
    const field_rules *rules = in->rules;
    bool names_pair = rules->prompt || rules->response;
    *out = (record_fields){0};
    if (rules->classifies)
        return detect_labelled(in, out);
    if (names_pair && detect_named_pair(in, out))
        return true;
    if (names_pair && !rules->text && !rules->names_are_optional)
        return false;
    return detect_ids_or_text(in, "text", out) || ((!rules->text || rules->names_are_optional) && detect_chat(in, out));
}

static void explain_lack(const field_rules *rules, const json_t *record, buffer *lack, const char **advice) {
    const search in = {rules, record, true};
    record_fields unused = {0};
    const char *named[] = {rules->label, rules->prompt, rules->response, rules->text};
    const char *keys[] = {"label_field", "prompt_field", "response_field", "text_field"};
    for (size_t i = 0; i < COUNT(named) && !rules->names_are_optional; i++) {
        if (named[i] && !find_name(&in, named[i], strlen(named[i])).value) {
            buffer_print(lack, "`%s`, which loader.%s names", named[i], keys[i]);
            return;
        }
    }
    bool has_label = find_named(&in, rules->label, NAMED_LABEL, LABEL_NAMES, &unused).value;
    buffer_print(lack, !rules->classifies ? "known form" : has_label ? "`text`" : "`label`");
    if (rules->classifies)
        *advice = has_label ? "; loader.text_field names another field" : "; loader.label_field names another field";
    else if (has_label)
        *advice = "; to learn its label set run.task=classify, or else name its text with loader.text_field";
    else
        *advice = "; name its fields with loader.text_field, or loader.prompt_field and loader.response_field";
}

static bool refuse(const field_rules *rules, const json_t *record, error *err) {
    buffer names = {0}, lack = {0};
    const char *name, *advice = "";
    json_t *value;
    explain_lack(rules, record, &lack, &advice);
    json_object_foreach ((json_t *)record, name, value) {
        buffer_print(&names, "%s%s", names.count ? ", " : "", name);
        if (json_is_object(json_array_get(value, 0)) && json_array_size(value) > 1)
            advice = "; if a field lists the records, take them out of it, as `jq -c '.FIELD[]'` does; "
                     "loader.text_field names one that lists a chat's turns";
    }
    if (names.count)
        error_set(err, ERR_INPUT, "the record has no %s, only: %.300s%s", lack.items, names.items, advice);
    else
        error_set(err, ERR_INPUT, "the record has no fields");
    free(names.items);
    free(lack.items);
    return false;
}

bool fields_detect(const field_rules *rules, const json_t *record, record_fields *out, error *err) {
    if (!json_is_object(record))
        return fail(err, ERR_INPUT, "expected a JSON object");
    return detect(&(search){rules, record, false}, out) || detect(&(search){rules, record, true}, out) ||
           refuse(rules, record, err);
}

char *fields_other_reading(const field_rules *rules, const json_t *record, const record_fields *found) {
    record_fields other = {0};
    if (rules->classifies || found->named || (found->form != FORM_TEXT && found->form != FORM_IDS))
        return NULL;
    if (field_find(record, "label").value)
        return text_format("`%s` is learned as running text and `label` is not used; to learn the label, set "
                           "run.task=classify",
                           found->body.name);
    if (found->form == FORM_IDS || !detect_chat(&(search){rules, record, false}, &other))
        return NULL;
    if (other.form == FORM_TURNS)
        return text_format("`%s` is learned as running text and `%s` is not used; to learn the chat, set "
                           "loader.text_field=%s",
                           found->body.name, other.body.name, other.body.name);
    return text_format("`%s` is learned as running text and `%s` is not used; to learn that alone, set "
                       "loader.response_field=%s",
                       found->body.name, other.response.name, other.response.name);
}

static bool is_among(const char *name, const char *names) {
    for (size_t size; *names; names += size + (names[size] == '|')) {
        size = strcspn(names, "|");
        if (strncasecmp(name, names, size) == 0 && !name[size])
            return true;
    }
    return false;
}

bool fields_know(const field_rules *rules, const char *name) {
    const char *named[] = {rules->text, rules->label, rules->prompt, rules->response};
    for (size_t i = 0; i < COUNT(named); i++)
        if (named[i] && strcasecmp(name, named[i]) == 0)
            return true;
    return is_among(name, rules->classifies ? ID_NAMES "|" SENTENCE_NAMES "|" LABEL_NAMES
                                            : ID_NAMES "|text|" TURN_NAMES "|" PROMPT_NAMES "|" RESPONSE_NAMES);
}

bool fields_hold_ids(const char *name) {
    return is_among(name, ID_NAMES);
}

uint64_t field_rules_hash(uint64_t seed, const field_rules *rules) {
    const char *named[] = {rules->text, rules->label, rules->prompt, rules->response};
    for (size_t i = 0; i < COUNT(named); i++)
        seed = hash_text(seed, named[i] ? named[i] : "");
    return hash_number(hash_number(seed, rules->classifies), rules->names_are_optional);
}
