#include "requests.h"

static bool is_empty(const field_group *group) {
    bool empty = true;
    for (size_t i = 0; i < group->count; i++)
        empty &= field_is_empty(group->items[i].value);
    return empty;
}

static bool add_text(json_t *request, const char *key, const field_group *group, error *err) {
    buffer text = {0};
    buffer_append(&text, "", 0);
    const bool ok = is_empty(group) || fields_join(&text, group, err);
    json_object_set_new(request, key, json_stringn_nocheck(text.items, text.count));
    free(text.items);
    return ok;
}

/* Without the padding that the record may have been saved with. */
static bool add_ids(json_t *request, const char *key, field list, const json_t *record, error *err) {
    const json_t *mask = field_find(record, "attention_mask").value;
    const size_t count = json_array_size(field_find(record, "input_ids").value);
    if (!count || json_array_size(list.value) != count || (mask && json_array_size(mask) != count))
        return fail(err, ERR_INPUT, "input_ids must be a list, and as long as any attention_mask and token_type_ids");
    json_t *kept = json_array();
    for (size_t i = 0; i < count; i++)
        if (!mask || json_is_true(json_array_get(mask, i)) || json_number_value(json_array_get(mask, i)) != 0)
            json_array_append(kept, json_array_get(list.value, i));
    json_object_set_new(request, key, kept);
    return true;
}

static bool fill(json_t *request, const json_t *record, const record_fields *found, error *err) {
    if (found->form != FORM_IDS)
        return add_text(request, "text", &found->body, err) &&
               (!found->pair.count || add_text(request, "pair", &found->pair, err));
    const field named = field_find(record, "token_type_ids"), types = {named.name, field_decoded(named.value)};
    const bool ok = add_ids(request, "ids", found->body.items[0], record, err) &&
                    (!types.value || add_ids(request, "types", types, record, err));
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

static void add_names(text_list *names, const field_group *group) {
    for (size_t i = 0; i < group->count; i++)
        PUSH(names, text_copy(group->items[i].name));
}

static bool detect_first(request_maker *self, const json_t *record, record_fields *found, error *err) {
    if (!fields_detect(self->rules, record, found, err))
        return false;
    self->fields = name_fields(found);
    if (found->form == FORM_IDS)
        return true;
    add_names(&self->text, &found->body);
    add_names(&self->pair, &found->pair);
    return self->texts != TEXTS_PAIR || found->pair.count ||
           fail(err, ERR_INPUT,
                "the model was trained on pairs of texts, and the record gives only %.300s; --pair-field names the "
                "second text",
                self->fields);
}

/* Whether the record, read by itself, would have a second text that the first record did not. */
static bool brings_a_pair(const request_maker *self, const json_t *record) {
    record_fields alone;
    return self->text.count && !self->pair.count && !self->rules->finds_no_pair &&
           fields_detect(self->rules, record, &alone, &(error){0}) && (alone.traits & TRAIT_PAIR);
}

static bool detect_later(const request_maker *self, const json_t *record, record_fields *found, error *err) {
    field_rules settled = *self->rules;
    settled.text = self->text;
    settled.pair = self->pair;
    settled.names_are_optional = false;
    if (!json_is_object(record))
        return fail(err, ERR_INPUT, "expected a JSON object");
    if (!fields_detect(&settled, record, found, err) || (found->form == FORM_IDS) != !self->text.count)
        return fail(err, ERR_INPUT, "the first record is read from %.300s, which this one lacks", self->fields);
    return !brings_a_pair(self, record) ||
           fail(err, ERR_INPUT,
                "the record has a pair of texts, and the first has only %.300s; keep pairs in a file of their own, or "
                "name the one text with --text-field",
                self->fields);
}

bool request_make(request_maker *self, const json_t *record, json_t **out, error *err) {
    json_t *prepared = fields_prepare(self->rules, record), *request = json_object();
    record_fields found;
    const bool ok =
        self->fields ? detect_later(self, prepared, &found, err) : detect_first(self, prepared, &found, err);
    const bool is_blank = ok && (is_empty(&found.body) || (found.pair.count && is_empty(&found.pair)));
    *out = is_blank ? json_null() : ok && fill(request, prepared, &found, err) ? json_incref(request) : NULL;
    json_decref(request);
    json_decref(prepared);
    return *out;
}

void request_maker_free(request_maker *self) {
    free(self->fields);
    text_list_free(&self->text);
    text_list_free(&self->pair);
}
