#include "fields.h"

#include <strings.h>

#include "base/file.h"
#include "base/hash.h"
#include "base/words.h"
#include "key_spelling.h"
#include "stages/loader/readers/json_records.h"

#define ID_NAMES "input_ids|labels|attention_mask|token_type_ids|" TARGET_MASK_NAMES
#define SENTENCE_NAMES "text|sentence"
#define LABEL_NAMES "label|labels|category|class|target|sentiment|intent"
#define SCORE_NAMES "score|similarity|similarity_score|relatedness_score"
#define SQUAD_ANSWER "answers.text.0"

/* Part of a cache file's key. Raise it with any change to what a record becomes. */
enum { READING_VERSION = 7 };

static const struct {
    const char *prompt, *responses;
} pairs[] = {{"prompt", "completion|response"},       {"question", "answer|response"},
             {"instruction", "output|response"},      {"query", "response|answer"},
             {"problem", "solution|answer|response"}, {"input", "output"}};

/* A classifier's two texts. */
static const struct {
    const char *first, *seconds;
} text_pairs[] = {{"text", "text_pair"},        {"sentence1", "sentence2"},   {"sentence_1", "sentence_2"},
                  {"sentence_a", "sentence_b"}, {"premise", "hypothesis"},    {"question", "sentence|passage"},
                  {"question1", "question2"},   {"text1", "text2"},           {"text_1", "text_2"},
                  {"text_a", "text_b"},         {"query", "passage|document"}};

typedef struct {
    const field_rules *rules;
    const json_t *record;
    bool takes_null;
} search;

static bool is_entered_by_path(const field_rules *rules, const char *name) {
    const text_list *lists[] = {&rules->text, &rules->prompt, &rules->response, &rules->pair};
    const size_t size = strlen(name);
    for (size_t i = 0; i < COUNT(lists); i++)
        EACH (path, lists[i])
            if (strncasecmp(*path, name, size) == 0 && (*path)[size] == '.')
                return true;
    return false;
}

json_t *fields_prepare(const field_rules *rules, const json_t *record) {
    json_t *prepared = rules->ignored.count && json_is_object(record) ? json_object() : json_incref((json_t *)record);
    const char *key;
    json_t *value;
    json_object_foreach (prepared == record ? NULL : (json_t *)record, key, value)
        if (!field_is_listed(&rules->ignored, key) || is_entered_by_path(rules, key))
            json_object_set(prepared, key, value);
    const text_list *lists[] = {&rules->text,      &rules->prompt, &rules->response,
                                &rules->reasoning, &rules->pair,   &rules->label_columns};
    for (size_t i = 0; i < COUNT(lists); i++)
        EACH (path, lists[i])
            field_open_cell(&prepared, *path);
    if (rules->label)
        field_open_cell(&prepared, rules->label);
    return prepared;
}

static bool is_there(const search *in, field found) {
    return found.value && (in->takes_null || !json_is_null(found.value));
}

static field find_any(const search *in, const char *names) {
    EACH_WORD (name, size, names) {
        field found = field_named(in->record, name, size);
        if (is_there(in, found) && !field_is_listed(&in->rules->ignored, found.name))
            return found;
    }
    return (field){0};
}

static field_group group_of(field only) {
    return (field_group){{only}, .count = only.value != NULL};
}

/* `lacking` gets the first name that the record does not have, if there is one. */
static field_group find_listed(const json_t *record, const text_list *list, const char **lacking) {
    field_group group = {.is_named = true};
    for (size_t index = 0; index < list->count && group.count < MOST_JOINED_FIELDS;) {
        const char *name = list->items[index];
        const field found = field_listed(record, list, &index);
        if (found.value)
            group.items[group.count++] = found;
        else if (!*lacking)
            *lacking = name;
    }
    return group;
}

field_group fields_listed(const json_t *record, const text_list *list) {
    return find_listed(record, list, &(const char *){NULL});
}

/* The fields that the user named; or, where that is allowed, one of the usual ones. */
static field_group find_named(const search *in, const text_list *named, named_field which, const char *usual,
                              record_fields *out) {
    const char *lacking = NULL;
    const field_group group = find_listed(in->record, named, &lacking);
    bool any = false;
    for (size_t i = 0; i < group.count; i++)
        any |= is_there(in, group.items[i]);
    if (any && !lacking) {
        out->named |= (int)which;
        return group;
    }
    return group_of(named->count && !in->rules->names_are_optional ? (field){0} : find_any(in, usual));
}

static bool take(record_fields *out, record_form form, field_group body) {
    out->form = form;
    out->body = body;
    return body.count;
}

static bool is_turn(const json_t *value) {
    const char *role = json_string_value(field_find(value, "role|from").value);
    return role && field_is_among(role, "system|developer|user|human|assistant|gpt|chatgpt|bot|model|tool") &&
           field_find(value, "content|value|tool_calls|function_call").value;
}

bool fields_hold_turns(const json_t *value) {
    const char *text = json_string_value(value);
    if (!text)
        return json_is_array(value) ? !fields_is_text(json_array_get(value, 0)) : is_turn(value);
    text += strspn(text, " \t\r\n");
    if (json_is_python_literal(text, strlen(text))) /* in Python's quoting, which is refused when it is read */
        return strstr(text, "'role': ") || strstr(text, "'from': ");
    json_t *inner = *text == '[' || *text == '{' ? field_decoded((json_t *)value) : NULL;
    const bool holds = is_turn(json_is_array(inner) ? json_array_get(inner, 0) : inner);
    json_decref(inner);
    return holds;
}

static bool take_text(field_group text, record_fields *out) {
    const json_t *first = text.items[0].value;
    const bool holds_turns =
        text.count == 1 && ((out->named & NAMED_TEXT) || json_is_string(first)) && fields_hold_turns(first);
    return take(out, holds_turns ? FORM_TURNS : FORM_TEXT, text);
}

static bool group_has(const field_group *group, const char *name) {
    for (size_t i = 0; i < group->count; i++)
        if (strcasecmp(group->items[i].name, name) == 0)
            return true;
    return false;
}

static bool names_an_id(const char *name) {
    return field_is_among(name, "id|idx|index|uid|uuid|guid|Unnamed: 0") || text_ends(name, "_id");
}

/* The fields that are left to be a classifier's text. A null one counts, lest another stand in for it. */
static field_group possible_texts(const search *in, const record_fields *found) {
    field_group texts = {0};
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)in->record, key, value)
        if (texts.count < MOST_JOINED_FIELDS && (json_is_string(value) || json_is_null(value)) &&
            key != found->label.name &&
            !(names_an_id(key) && (json_object_size(in->record) > 2 || !strcasecmp(key, "id"))) &&
            !field_is_among(key, "label_text|label_name") && !group_has(&found->pair, key) &&
            !field_is_listed(&in->rules->ignored, key) && !field_is_listed(&in->rules->label_columns, key))
            texts.items[texts.count++] = (field){key, value};
    return texts;
}

static bool guess_text(const search *in, record_fields *out) {
    const field_group texts = possible_texts(in, out);
    out->is_guessed =
        texts.count == 1 && (!in->rules->text.count || in->rules->names_are_optional) && take(out, FORM_TEXT, texts);
    return out->is_guessed;
}

/* The name in loader.label_field that the record lacks, or NULL. */
static const char *lacking_label(const field_rules *rules, const json_t *record) {
    if (!rules->label || field_named(record, rules->label, strlen(rules->label)).value)
        return NULL;
    EACH (column, &rules->label_columns)
        if (!field_at(record, *column).value)
            return *column;
    return rules->label_columns.count || field_at(record, rules->label).value ? NULL : rules->label;
}

/* A null label must not make way for another column. */
static field find_label(const field_rules *rules, const json_t *record, record_fields *out) {
    field named = rules->label ? field_at(record, rules->label) : (field){0};
    if (rules->label && rules->label_columns.count && !field_named(record, rules->label, strlen(rules->label)).value) {
        named = lacking_label(rules, record) ? (field){0} : field_at(record, rules->label_columns.items[0]);
        out->traits |= named.value ? TRAIT_LABEL_COLUMNS : 0;
    }
    out->named |= named.value ? NAMED_LABEL : 0;
    return named.value || (rules->label && !rules->names_are_optional)
               ? named
               : find_any(&(search){rules, record, true}, LABEL_NAMES);
}

/* A null must not leave the other text to stand alone. */
static bool find_usual_pair(const search *in, field *first, field *second) {
    const search with_nulls = {in->rules, in->record, true};
    for (size_t i = 0; !in->rules->finds_no_pair && !in->rules->is_of_earlier_run && i < COUNT(text_pairs); i++) {
        const field one = find_any(&with_nulls, text_pairs[i].first),
                    other = one.value ? find_any(&with_nulls, text_pairs[i].seconds) : one;
        if (other.value && !text_equal(other.name, in->rules->label) && !text_equal(one.name, in->rules->label)) {
            *first = one;
            *second = other;
            return true;
        }
    }
    return false;
}

/* A `score` is metadata beside any other label, and beside one text unless a number is to be predicted. */
static field find_score(const search *in, const record_fields *found) {
    const field_rules *rules = in->rules;
    const bool counts = !rules->label && (found->pair.count || rules->problem == HEAD_REGRESSION);
    return counts ? find_any(&(search){rules, in->record, true}, SCORE_NAMES) : (field){0};
}

/* Named texts come first, then ids, a usual pair, the usual text, and the only field that may be one. */
static bool detect_classified(const search *in, record_fields *out) {
    const field_rules *rules = in->rules;
    out->label = find_label(rules, in->record, out);
    if (rules->pair.count) {
        out->pair = find_named(&(search){rules, in->record, true}, &rules->pair, NAMED_PAIR, "", out);
        if (!out->pair.count && !rules->names_are_optional)
            return false;
    }
    field_group text = find_named(in, &rules->text, NAMED_TEXT, SENTENCE_NAMES, out);
    const field ids = out->named & (NAMED_TEXT | NAMED_PAIR) ? (field){0} : find_any(in, "input_ids");
    field first, second;
    if (!(out->named & NAMED_TEXT) && (ids.value || !rules->text.count || rules->names_are_optional) &&
        find_usual_pair(in, &first, &second) && (!out->pair.count || out->pair.items[0].name == second.name)) {
        text = group_of(first);
        out->pair = ids.value         ? (field_group){{first, second}, .count = 2}
                    : out->pair.count ? out->pair
                                      : group_of(second);
    }
    if (!(out->named & NAMED_TEXT) && text.count && group_has(&out->pair, text.items[0].name) && !ids.value)
        text = (field_group){0};
    if (!out->label.value)
        out->label = find_score(in, out);
    out->traits |= out->pair.count && !ids.value ? TRAIT_PAIR : 0;
    return (out->label.value || rules->needs_no_label) &&
           (take(out, FORM_IDS, group_of(ids)) || take(out, FORM_TEXT, text) || guess_text(in, out));
}

static bool detect_named_pair(const search *in, record_fields *out) {
    const field_group prompt = find_named(in, &in->rules->prompt, NAMED_PROMPT, PROMPT_NAMES, out);
    out->response = find_named(in, &in->rules->response, NAMED_RESPONSE, RESPONSE_NAMES, out);
    const bool is_whole = out->response.count || (in->rules->needs_no_response && (out->named & NAMED_PROMPT));
    if (out->named && is_whole && out->response.items[0].name != prompt.items[0].name && take(out, FORM_PAIR, prompt))
        return true;
    *out = (record_fields){0};
    return false;
}

static bool ends_with_user(json_t *turns) {
    json_t *list = field_decoded(turns);
    const char *role =
        json_string_value(field_find(json_array_get(list, json_array_size(list) - 1), "role|from").value);
    const bool ends = role && field_is_among(role, "user|human");
    json_decref(list);
    return ends;
}

static bool detect_chat(const search *in, record_fields *out) {
    const field turns = find_any(in, TURN_NAMES);
    const field reply = turns.value ? find_any(in, RESPONSE_NAMES) : (field){0};
    if (!field_is_empty(reply.value) && ends_with_user(turns.value))
        out->response = group_of(reply);
    if (take(out, out->response.count ? FORM_PAIR : FORM_TURNS, group_of(turns)))
        return true;
    for (size_t i = 0; i < COUNT(pairs); i++) {
        out->response = group_of(find_any(in, pairs[i].responses));
        if (out->response.count && take(out, FORM_PAIR, group_of(find_any(in, pairs[i].prompt))))
            return true;
    }
    const field answer =
        json_is_object(find_any(in, "answers").value) ? field_at(in->record, SQUAD_ANSWER) : (field){0};
    out->response = group_of(is_there(in, answer) ? answer : (field){0});
    return out->response.count && take(out, FORM_PAIR, group_of(find_any(in, "question")));
}

/* A prompt under any of its names, with whatever response there is. Beside an `instruction`, `input` is no prompt. */
static bool detect_prompt(const search *in, record_fields *out) {
    const field_rules *rules = in->rules;
    *out = (record_fields){0};
    if (!rules->needs_no_response || (rules->text.count && !rules->names_are_optional))
        return false;
    const field_group prompt = find_named(in, &rules->prompt, NAMED_PROMPT, PROMPT_NAMES, out);
    out->response = find_named(in, &rules->response, NAMED_RESPONSE, RESPONSE_NAMES, out);
    return take(out, FORM_PAIR, prompt);
}

/* A named text comes first, then ids, a chat, a prompt alone where that will do, and the usual text. */
static bool detect(const search *in, record_fields *out) {
    const field_rules *rules = in->rules;
    const bool names_pair = rules->prompt.count || rules->response.count;
    *out = (record_fields){0};
    if (rules->classifies)
        return detect_classified(in, out);
    if (names_pair && detect_named_pair(in, out))
        return true;
    if (names_pair && !rules->text.count && !rules->names_are_optional)
        return detect_prompt(in, out);
    const field_group text = find_named(in, &rules->text, NAMED_TEXT, "text", out);
    if (out->named & NAMED_TEXT)
        return take_text(text, out);
    if (take(out, FORM_IDS, group_of(find_any(in, "input_ids"))))
        return true;
    if ((!rules->text.count || rules->names_are_optional) && detect_chat(in, out) &&
        (!text.count || !field_is_empty(out->body.items[0].value) || !field_is_empty(out->response.items[0].value)))
        return true;
    if (detect_prompt(in, out))
        return true;
    *out = (record_fields){0};
    return take_text(text, out);
}

static void explain_lack(const field_rules *rules, const json_t *record, buffer *lack, buffer *advice) {
    const text_list *named[] = {&rules->prompt, &rules->response, &rules->text, &rules->pair};
    const char *keys[] = {"prompt_field", "response_field", "text_field", "pair_field"};
    const char *lacking = rules->needs_no_label ? NULL : lacking_label(rules, record);
    const char *key = "label_field";
    for (size_t i = 0; !lacking && i < COUNT(named); i++) {
        if (named[i] != &rules->response || !rules->needs_no_response)
            find_listed(record, named[i], &lacking);
        key = keys[i];
    }
    if (lacking && !rules->names_are_optional) {
        if (rules->names_are_the_runs)
            buffer_print(lack, "`%s`, which the run was trained to read", lacking);
        else
            buffer_print(lack, "`%s`, which %s names", lacking, key_spelling(rules, key).text);
        return;
    }
    if (rules->needs_no_response) {
        buffer_print(lack, "prompt");
        buffer_print(advice, "; %s names the field that holds it", key_spelling(rules, "prompt_field").text);
        return;
    }
    bool has_label = rules->needs_no_label || find_label(rules, record, &(record_fields){0}).value;
    buffer_print(lack, !rules->classifies ? "known form" : has_label ? "`text`" : "`label`");
    if (rules->classifies && has_label)
        buffer_print(advice, "; %s names another field", key_spelling(rules, "text_field").text);
    else if (rules->classifies)
        buffer_print(advice,
                     "; loader.label_field names another field, or several with commas if each class has a column");
    else if (has_label)
        buffer_print(advice,
                     "; to learn its label set run.task=classify, or else name its text with loader.text_field");
    else
        buffer_print(advice,
                     "; name its fields with loader.text_field, or loader.prompt_field and loader.response_field");
}

/* False, unless a classifier's record lacks nothing but a choice among its texts. */
static bool explain_several_texts(const field_rules *rules, const json_t *record, error *err) {
    const search in = {rules, record, false};
    record_fields found = {0};
    if (!rules->classifies || (rules->text.count && !rules->names_are_optional) || detect_classified(&in, &found) ||
        (!found.label.value && !rules->needs_no_label) ||
        (rules->pair.count && !found.pair.count && !rules->names_are_optional))
        return false;
    const field_group texts = possible_texts(&in, &found);
    buffer names = {0};
    for (size_t i = 0; i < texts.count; i++)
        buffer_print(&names, "%s`%.50s`", !i ? "" : i + 1 < texts.count ? ", " : " or ", texts.items[i].name);
    const file_path of_pair =
        path_format(", and %s names the second text of a pair", key_spelling(rules, "pair_field").text);
    if (texts.count > 1)
        error_set(err, ERR_INPUT, "the text could be %.300s; %s names it, or several to join%s", names.items,
                  key_spelling(rules, "text_field").text, rules->finds_no_pair ? "" : of_pair.text);
    free(names.items);
    return texts.count > 1;
}

static bool refuse(const field_rules *rules, const json_t *record, error *err) {
    if (explain_several_texts(rules, record, err))
        return false;
    buffer names = {0}, lack = {0}, advice = {0};
    const char *name;
    json_t *value;
    explain_lack(rules, record, &lack, &advice);
    json_object_foreach ((json_t *)record, name, value) {
        buffer_print(&names, "%s%s", names.count ? ", " : "", name);
        if (json_is_object(json_array_get(value, 0))) {
            advice.count = 0;
            buffer_print(&advice,
                         "; if a field lists the records, flatten the file, as `jq -c '.FIELD[]'` does for one level; "
                         "%s names one that lists a chat's turns",
                         key_spelling(rules, "text_field").text);
        }
    }
    if (names.count)
        error_set(err, ERR_INPUT, "the record has no %s, only: %.300s%s", lack.items, names.items,
                  advice.count ? advice.items : "");
    else
        error_set(err, ERR_INPUT, "the record has no fields");
    free(names.items);
    free(lack.items);
    free(advice.items);
    return false;
}

/* `rejected` is never to be learned by mistake, and `chosen` never to be passed over. */
static bool check_no_preference(const field_rules *rules, const json_t *record, error *err) {
    const search in = {rules, record, false};
    const field chosen = find_any(&in, "chosen|chosen_response|response_chosen|chosen_ids");
    const field rejected = find_any(&in, "rejected|rejected_response|response_rejected|rejected_ids");
    if (rules->classifies || rules->text.count || rules->response.count || !chosen.value || !rejected.value ||
        json_is_boolean(chosen.value) || json_is_number(chosen.value))
        return true;
    const field turns = field_find(record, TURN_NAMES);
    const bool has_prompt = field_find(record, PROMPT_NAMES).value;
    const bool is_whole = !has_prompt && (!turns.value || json_array_size(chosen.value) > 1);
    return fail(
        err, ERR_INPUT,
        "this is preference data, with `%s` and `%s`, and run.task has no objective for it; to learn the chosen "
        "answers alone, set loader.%s=%s%s%s loader.ignore_fields=%s",
        chosen.name, rejected.name, is_whole ? "text_field" : "response_field", chosen.name,
        is_whole || has_prompt ? "" : " loader.prompt_field=", is_whole || has_prompt ? "" : turns.name, rejected.name);
}

bool fields_detect(const field_rules *rules, const json_t *record, record_fields *out, error *err) {
    if (!json_is_object(record))
        return fail(err, ERR_INPUT, "expected a JSON object");
    return (rules->needs_no_response || check_no_preference(rules, record, err)) &&
           (detect(&(search){rules, record, false}, out) || detect(&(search){rules, record, true}, out) ||
            refuse(rules, record, err));
}

bool fields_check_label(const field_rules *rules, const json_t *record, const record_fields *found, error *err) {
    if (!rules->classifies) {
        const field label = field_find(record, found->form == FORM_TEXT ? "label|labels" : "label");
        bool is_lost = (found->form == FORM_TEXT || found->form == FORM_IDS) && fields_is_text(label.value) &&
                       !field_is_empty(label.value);
        for (size_t i = 0; is_lost && i < found->body.count; i++)
            is_lost = found->body.items[i].name != label.name;
        return !is_lost || fail(err, ERR_INPUT,
                                "`%s` would not be used; learn it with run.task=classify, or learn `%.100s` as running "
                                "text with loader.ignore_fields=%s",
                                label.name, found->body.items[0].name, label.name);
    }
    if ((found->named & NAMED_LABEL) || !found->label.value || field_is_among(found->label.name, "label|labels"))
        return true;
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)record, key, value)
        if (key != found->label.name && key != found->body.items[0].name && !group_has(&found->pair, key) &&
            !field_is_empty(value) && field_is_among(key, LABEL_NAMES "|stance|emotion|polarity"))
            return fail(err, ERR_INPUT,
                        "either `%s` or `%s` may be the label; set loader.label_field=%s or loader.label_field=%s",
                        found->label.name, key, found->label.name, key);
    return true;
}

/* A number is text too: a spreadsheet or a data frame makes one of the answer 42. */
bool fields_is_text(const json_t *value) {
    return json_is_string(value) || json_is_number(value) || json_is_boolean(value);
}

bool fields_append_text(buffer *text, field source, error *err) {
    buffer_append(text, "\n\n", text->count ? 2 : 0);
    if (json_is_string(source.value))
        buffer_append(text, json_string_value(source.value), json_string_length(source.value));
    else if (json_is_number(source.value) || json_is_boolean(source.value))
        json_append(text, source.value, 0);
    else if (fields_is_text(json_array_get(source.value, 0)))
        return fail(
            err, ERR_INPUT,
            "`%s` is not a string; a field key that names it joins its items, and the path %s.0 takes the first",
            source.name, source.name);
    else if (json_array_size(source.value))
        return fail(err, ERR_INPUT, "`%s` is not a string or a list of strings; flatten the file so that it is one",
                    source.name);
    else if (json_is_array(source.value))
        return fail(err, ERR_INPUT, "`%s` is an empty list", source.name);
    else if (json_is_object(source.value))
        return fail(err, ERR_INPUT, "`%s` is not a string; a path such as %s.%s reaches into it", source.name,
                    source.name,
                    json_object_size(source.value) ? json_object_iter_key(json_object_iter(source.value)) : "0");
    else
        return fail(err, ERR_INPUT, "`%s` is null%s", source.name,
                    source.value && !strchr(source.name, '.') ? "" : " or missing");
    return true;
}

bool fields_append_texts(buffer *text, field source, error *err) {
    if (!fields_is_text(json_array_get(source.value, 0)))
        return fields_append_text(text, source, err);
    size_t index;
    json_t *item;
    json_array_foreach (source.value, index, item)
        if (!fields_append_text(text, (field){source.name, item}, err))
            return false;
    return true;
}

bool fields_join(buffer *text, const field_group *group, error *err) {
    buffer_append(text, "", 0);
    for (size_t i = 0; i < group->count; i++)
        if ((group->count == 1 || !field_is_empty(group->items[i].value)) &&
            !(group->is_named ? fields_append_texts : fields_append_text)(text, group->items[i], err))
            return false;
    return true;
}

bool fields_know(const field_rules *rules, const char *name) {
    const text_list *named[] = {&rules->text,      &rules->prompt, &rules->response,
                                &rules->reasoning, &rules->pair,   &rules->label_columns};
    for (size_t i = 0; i < COUNT(named); i++)
        if (field_is_listed(named[i], name))
            return true;
    for (size_t i = 0; rules->classifies && !rules->is_of_earlier_run && i < COUNT(text_pairs); i++)
        if (field_is_among(name, text_pairs[i].first) || field_is_among(name, text_pairs[i].seconds))
            return true;
    return (rules->label && strcasecmp(name, rules->label) == 0) ||
           field_is_among(name, rules->classifies ? ID_NAMES "|" SENTENCE_NAMES "|" LABEL_NAMES
                                                  : ID_NAMES "|text|context|" TURN_NAMES "|" PROMPT_NAMES
                                                             "|" RESPONSE_NAMES);
}

bool fields_hold_ids(const char *name) {
    return field_is_among(name, ID_NAMES);
}

bool fields_is_prompt_name(const char *name) {
    return field_is_among(name, PROMPT_NAMES);
}

uint64_t field_rules_hash(uint64_t seed, const field_rules *rules) {
    const text_list *lists[] = {&rules->text,      &rules->prompt,  &rules->response,
                                &rules->reasoning, &rules->ignored, &rules->pair};
    seed = hash_number(seed, READING_VERSION);
    for (size_t i = 0; i < COUNT(lists); i++) {
        seed = hash_number(seed, lists[i]->count);
        EACH (name, lists[i])
            seed = hash_text(seed, *name);
    }
    seed = hash_text(seed, rules->label ? rules->label : "");
    const uint64_t choices[] = {rules->classifies,     rules->names_are_optional, rules->problem,
                                rules->needs_no_label, rules->is_of_earlier_run,  rules->finds_no_pair};
    return hash_bytes(seed, choices, sizeof choices);
}
