#include "questions.h"

static bool is_empty(const field_group *group) {
    bool empty = true;
    for (size_t i = 0; i < group->count; i++)
        empty &= field_is_empty(group->items[i].value);
    return empty;
}

static bool add_text(json_t *question, const char *key, const field_group *group, error *err) {
    buffer text = {0};
    buffer_append(&text, "", 0);
    const bool ok = is_empty(group) || fields_join(&text, group, err);
    json_object_set_new(question, key, json_stringn_nocheck(text.items, text.count));
    free(text.items);
    return ok;
}

/* Without the padding that the record may have been saved with. */
static bool add_ids(json_t *question, const char *key, field list, const json_t *record, error *err) {
    const json_t *mask = field_find(record, "attention_mask").value;
    const size_t count = json_array_size(field_find(record, "input_ids").value);
    if (!count || json_array_size(list.value) != count || (mask && json_array_size(mask) != count))
        return fail(err, ERR_INPUT, "input_ids must be a list, and as long as any attention_mask and token_type_ids");
    json_t *kept = json_array();
    for (size_t i = 0; i < count; i++)
        if (!mask || json_is_true(json_array_get(mask, i)) || json_number_value(json_array_get(mask, i)) != 0)
            json_array_append(kept, json_array_get(list.value, i));
    json_object_set_new(question, key, kept);
    return true;
}

static bool fill(json_t *question, const json_t *record, const record_fields *found, error *err) {
    if (found->form != FORM_IDS)
        return add_text(question, "text", &found->body, err) &&
               (!found->pair.count || add_text(question, "pair", &found->pair, err));
    const field named = field_find(record, "token_type_ids"), types = {named.name, field_decoded(named.value)};
    const bool ok = add_ids(question, "ids", found->body.items[0], record, err) &&
                    (!types.value || add_ids(question, "types", types, record, err));
    json_decref(types.value);
    return ok;
}

static char *name_fields(const record_fields *found) {
    buffer names = {0};
    for (size_t i = 0; i < found->body.count; i++)
        buffer_print(&names, "%s`%s`", i ? " and " : "", found->body.items[i].name);
    for (size_t i = 0; i < found->pair.count; i++)
        buffer_print(&names, "%s`%s`", i ? " and " : " paired with ", found->pair.items[i].name);
    return names.items;
}

bool question_of(const field_rules *rules, const json_t *record, json_t **out, char **fields, error *err) {
    json_t *prepared = fields_prepare(rules, record), *question = json_object();
    record_fields found;
    const bool ok = fields_detect(rules, prepared, &found, err);
    const bool is_blank = ok && is_empty(&found.body) && is_empty(&found.pair);
    *out = is_blank ? json_null() : ok && fill(question, prepared, &found, err) ? json_incref(question) : NULL;
    if (*out && fields)
        *fields = name_fields(&found);
    json_decref(question);
    json_decref(prepared);
    return *out;
}
