#include "label_text.h"

#include <math.h>

#include "base/hash.h"

/* A list's text is the first of these, and then each item with the second after it. */
#define LIST_START "\x1e"
#define ITEM_END "\x1f"

bool label_is_list(const char *label) {
    return *label == *LIST_START;
}

text_list label_items(const char *label) {
    text_list items = {0};
    if (!label_is_list(label)) {
        PUSH(&items, text_copy(label));
        return items;
    }
    for (const char *at = label + 1, *end; (end = strchr(at, *ITEM_END)); at = end + 1)
        PUSH(&items, text_format("%.*s", (int)(end - at), at));
    return items;
}

text_list label_pieces(const char *label) {
    const char *separator = strpbrk(label, ",;|");
    return separator ? text_split(label, *separator) : (text_list){0};
}

static char *list_text(const text_list *items) {
    buffer text = {0};
    buffer_print(&text, LIST_START);
    EACH (item, items)
        buffer_print(&text, "%s" ITEM_END, *item);
    return text.items;
}

uint64_t label_hash(uint64_t seed, const char *label) {
    text_list items = label_items(label);
    EACH (item, &items) {
        const size_t zeros = label_number(*item) >= 0 ? MIN(strspn(*item, "0"), strlen(*item) - 1) : 0;
        memmove(*item, *item + zeros, strlen(*item + zeros) + 1);
    }
    char *text = label_is_list(label) ? list_text(&items) : text_copy(items.items[0]);
    const uint64_t hash = hash_text(seed, text);
    free(text);
    text_list_free(&items);
    return hash;
}

file_path label_shown(const char *label) {
    if (!label_is_list(label))
        return path_format("%.100s", label);
    text_list items = label_items(label);
    buffer text = {0};
    buffer_append(&text, "", 0);
    EACH (item, &items)
        if (text.count < 100)
            buffer_print(&text, "%s%.100s", text.count ? ", " : "", *item);
    const file_path shown = path_format("[%s%s]", text.items, text.count < 100 ? "" : ", ...");
    free(text.items);
    text_list_free(&items);
    return shown;
}

int64_t label_count_ones(const text_list *items) {
    int64_t ones = 0;
    EACH (item, items) {
        if (!text_equal(*item, "0") && !text_equal(*item, "1"))
            return -1;
        ones += **item == '1';
    }
    return ones;
}

static bool lacks_point(const json_t *value) {
    return json_is_string(value) ? !strchr(json_string_value(value), '.') : !json_is_real(value);
}

/* ---- From a text to numbers ---- */

/* Ids are not repeated, so only a list that is as short as [0, 1] may be either. */
static bool are_flags(const text_list *items, size_t classes, bool lists_ids) {
    const int64_t ones = label_count_ones(items);
    if (ones < 0 || items->count < 2)
        return ones >= 0 && items->count == 1 && classes == 1;
    return items->count > 2 || ones != 1 || (classes == 2 && !lists_ids);
}

bool label_has_flags(const label_meaning *meaning, const char *label) {
    text_list items = label_items(label);
    const bool has = are_flags(&items, meaning->classes->names.count, meaning->lists_ids);
    text_list_free(&items);
    return has;
}

bool label_shows_ids(const char *label, const class_list *classes) {
    text_list items = label_items(label);
    const bool shows = classes->names.count == 2 && items.count < 2 && label_count_ones(&items) >= 0;
    text_list_free(&items);
    return shows;
}

static bool take_numbers(const label_meaning *meaning, const char *label, const text_list *items, float *values,
                         error *err) {
    const size_t count = meaning->classes->names.count;
    if (items->count != count)
        return fail(err, ERR_INPUT,
                    meaning->problem == HEAD_REGRESSION
                        ? "the label %s has %zu numbers, and the regression predicts %zu"
                        : "the label %s has %zu flags, and there are %zu classes",
                    label_shown(label).text, items->count, count);
    for (size_t i = 0; values && i < count; i++)
        values[i] = (float)label_value(items->items[i]);
    return true;
}

static bool take_classes(const class_list *classes, const text_list *items, float *values, error *err) {
    if (values)
        memset(values, 0, classes->names.count * sizeof *values);
    EACH (item, items) {
        const int32_t id = classes_find(classes, *item);
        if (id < 0)
            return label_check("label", *item, classes, false, err);
        if (values)
            values[id] = 1;
    }
    return true;
}

bool label_values(const label_meaning *meaning, const char *label, float *values, error *err) {
    text_list items = label_items(label);
    const bool ok =
        meaning->problem == HEAD_REGRESSION || are_flags(&items, meaning->classes->names.count, meaning->lists_ids)
            ? take_numbers(meaning, label, &items, values, err)
            : take_classes(meaning->classes, &items, values, err);
    text_list_free(&items);
    return ok;
}

/* -1 unless the items are several flags of which one is set. */
static int32_t one_hot_index(const text_list *items) {
    if (items->count < 2 || label_count_ones(items) != 1)
        return -1;
    int32_t index = 0;
    while (*items->items[index] != '1')
        index++;
    return index;
}

bool label_class(const class_list *classes, const char *label, int32_t *out, error *err) {
    *out = classes_find_name(classes, label);
    if (*out >= 0)
        return true;
    text_list items = label_items(label);
    *out = one_hot_index(&items);
    const bool ok =
        *out >= 0 ? take_numbers(&(label_meaning){HEAD_SINGLE_LABEL, .classes = classes}, label, &items, NULL, err)
                  : fail(err, ERR_INPUT, "the label \"%.100s\" is none of the classes", label);
    text_list_free(&items);
    return ok;
}

/* ---- From a record to a text ---- */

typedef struct {
    const field_rules *rules;
    const class_list *known;
    const char *name; /* of the field */
    text_list items;
    bool is_list;
} reading;

/* Takes over the text. */
static bool add_item(reading *self, char *text, error *err) {
    PUSH(&self->items, text);
    if (strpbrk(text, LIST_START ITEM_END) && self->rules->problem != HEAD_SINGLE_LABEL)
        return fail(err, ERR_INPUT, "`%s` has a control character", self->name);
    return true;
}

static bool add_value(reading *self, const json_t *value, error *err) {
    char *text = NULL;
    return label_spell((field){self->name, (json_t *)value}, &text, err) && add_item(self, text, err);
}

static bool add_piece(reading *self, const char *text, size_t size, error *err) {
    return add_item(self, label_spelled(text, size), err);
}

static bool add_values(reading *self, const json_t *list, error *err) {
    size_t index;
    const json_t *item;
    json_array_foreach (list, index, item)
        if (!add_value(self, item, err))
            return false;
    return true;
}

/* What stands between the brackets of Python's ['a', 'b'], of NumPy's ['a' 'b'] and [0. 1.], or of [a, b]. */
static bool add_written_items(reading *self, const char *at, const char *end, error *err) {
    const char *separators = memchr(at, ',', (size_t)(end - at)) ? "," : " \n";
    buffer item = {0};
    bool ok = true;
    for (; ok && (at += strspn(at, ", \n")) < end; item.count = 0) {
        const char quote = (char)(*at == '\'' || *at == '"' ? *at++ : '\0');
        buffer_append(&item, "", 0);
        for (; at < end && (quote ? *at != quote : !strchr(separators, *at)); at++) {
            at += quote && *at == '\\' && at + 1 < end && (at[1] == quote || at[1] == '\\');
            buffer_append(&item, at, 1);
        }
        if ((quote && at++ == end) || (at < end && !strchr(", \n", *at)) || (!quote && text_equal(item.items, "...")))
            ok = fail(err, ERR_INPUT, "`%s` looks like a list, and is not a whole one; write it as JSON", self->name);
        ok = ok && add_piece(self, item.items, item.count, err);
    }
    free(item.items);
    return ok;
}

static bool add_written_list(reading *self, const json_t *cell, const char *text, error *err) {
    json_t *decoded = field_decoded((json_t *)cell);
    const bool ok = json_is_array(decoded) ? add_values(self, decoded, err)
                                           : add_written_items(self, text + 1, text + strlen(text) - 1, err);
    json_decref(decoded);
    return ok;
}

/* Spaces part only numbers, since a name may hold one. */
static bool add_separated(reading *self, const char *text, error *err) {
    text_list pieces = label_pieces(text);
    if (!pieces.count)
        pieces = text_split(text, (char)(text[strspn(text, " .0123456789")] ? *ITEM_END : ' '));
    bool ok = true;
    EACH (piece, &pieces)
        ok = ok && (!**piece || add_piece(self, *piece, strlen(*piece), err));
    text_list_free(&pieces);
    return ok;
}

static bool read_field(reading *self, const json_t *value, error *err) {
    self->is_list = json_is_array(value);
    if (self->is_list)
        return add_values(self, value, err);
    char *text = NULL;
    if (!label_spell((field){self->name, (json_t *)value}, &text, err))
        return false;
    const bool is_name = json_object_get(self->known->ids, text);
    if (!is_name && self->rules->problem != HEAD_SINGLE_LABEL && field_is_among(text, "set()|()"))
        memcpy(text, "[]", sizeof "[]"); /* as Python prints an empty set or tuple */
    const bool is_written = !is_name && label_spells_list(text);
    self->is_list = is_written || self->rules->problem == HEAD_MULTI_LABEL;
    if (!self->is_list || is_name) /* a lone name is a list of one, known or not, so that the fingerprint stays */
        return add_item(self, text, err);
    const bool ok = is_written ? add_written_list(self, value, text, err) : add_separated(self, text, err);
    free(text);
    return ok;
}

/* A list of nothing but true and false is one of flags. */
static void respell_flags(text_list *items) {
    EACH (item, items)
        if (!field_is_among(*item, "true|false"))
            return;
    EACH (item, items)
        memcpy(*item, field_is_among(*item, "true") ? "1" : "0", sizeof "1");
}

static bool read_columns(reading *self, const json_t *record, error *err) {
    const size_t count = self->rules->label_columns.count, classes = self->known->names.count;
    const bool wants_flags = self->rules->problem == HEAD_SINGLE_LABEL || self->rules->problem == HEAD_MULTI_LABEL;
    if (classes && classes != count)
        return fail(err, ERR_INPUT, "loader.label_field names %zu columns, and there are %zu classes", count, classes);
    self->is_list = true;
    for (size_t id = 0; id < count; id++) {
        self->name = self->rules->label_columns.items[id];
        if (!add_value(self, field_at(record, self->name).value, err))
            return false;
        text_list own = {&self->items.items[id], .count = 1};
        respell_flags(&own);
        if (label_means_none(own.items[0]) || (wants_flags && text_equal(own.items[0], "-1")))
            return label_refuse_none(self->name, own.items[0], false, err);
        if (wants_flags ? label_count_ones(&own) < 0 : isnan(label_value(own.items[0])))
            return fail(err, ERR_INPUT, "`%s` is \"%.100s\", and a column of loader.label_field holds %s", self->name,
                        own.items[0], wants_flags ? "0 or 1" : "a number");
    }
    self->name = self->rules->label;
    return true;
}

/* A list of one item, or of flags of which one is set, is a single label too. Flags in a field stay a list, since their
 * number is that of the classes. */
static bool finish_single(const reading *self, bool of_columns, char **out, error *err) {
    const text_list *items = &self->items, *names = &self->known->names;
    const int32_t id = one_hot_index(items);
    if (id >= 0 && of_columns) {
        const char *name = (names->count ? names : &self->rules->label_columns)->items[id];
        *out = label_spelled(name, strlen(name));
        return true;
    }
    if (id >= 0) {
        *out = list_text(items);
        return !names->count || label_class(self->known, *out, &(int32_t){0}, err);
    }
    if (items->count == 1) {
        *out = text_copy(items->items[0]);
        return label_check(self->name, *out, self->known, self->rules->is_of_earlier_run, err);
    }
    *out = list_text(items);
    return fail(err, ERR_INPUT,
                "`%.200s` is a list of labels, %s, and under single_label a record has one label; set "
                "loader.problem=multi_label, or loader.label_field names another field",
                self->name, label_shown(*out).text);
}

static bool check_item(const reading *self, const char *item, error *err) {
    const head_problem problem = self->rules->problem;
    if (label_means_none(item) && classes_find(self->known, item) < 0)
        return label_refuse_none(self->name, item, problem != HEAD_REGRESSION && !self->known->names.count, err);
    if (problem == HEAD_REGRESSION)
        return !isnan(label_value(item)) ||
               fail(err, ERR_INPUT, "the label \"%.100s\" is no number, which a regression needs", item);
    return problem == HEAD_UNSETTLED || self->known->names.count ||
           label_check(self->name, item, self->known, false, err);
}

static bool finish_other(const reading *self, char **out, error *err) {
    const head_problem problem = self->rules->problem;
    EACH (item, &self->items)
        if (!check_item(self, *item, err))
            return false;
    if (problem == HEAD_REGRESSION && !self->items.count)
        return label_refuse_none(self->name, "[]", false, err);
    *out = self->is_list ? list_text(&self->items) : text_copy(self->items.items[0]);
    return problem == HEAD_UNSETTLED || !self->known->names.count ||
           label_values(&(label_meaning){problem, .classes = self->known}, *out, NULL, err);
}

bool label_read_record(const field_rules *rules, const json_t *record, record_fields *found, const class_list *known,
                       char **out, error *err) {
    reading self = {rules, known, .name = found->label.name};
    const bool of_columns = found->traits & TRAIT_LABEL_COLUMNS;
    bool ok = of_columns ? read_columns(&self, record, err) : read_field(&self, found->label.value, err);
    found->traits |=
        (self.is_list ? TRAIT_LABEL_LIST : 0) | (lacks_point(found->label.value) ? TRAIT_LABEL_WITHOUT_POINT : 0);
    if (ok && self.items.count > MAX((size_t)MOST_CLASSES, known->names.count))
        ok = fail(err, ERR_INPUT, "`%.200s` has %s items, and a head has at most %s outputs", self.name,
                  figure_count((int64_t)self.items.count).text, figure_count(MOST_CLASSES).text);
    if (self.items.count > 1)
        respell_flags(&self.items);
    if (ok && rules->problem == HEAD_SINGLE_LABEL)
        ok = finish_single(&self, of_columns, out, err);
    else if (ok)
        ok = finish_other(&self, out, err);
    text_list_free(&self.items);
    return ok;
}
