#include "classes.h"

#include <float.h>
#include <math.h>
#include <utf8proc.h>

enum { LONGEST_LABEL_BYTES = 1000 };

double label_value(const char *text) {
    char *end;
    const double value = strtod(text, &end);
    return *text && !*end && !text[strspn(text, "+-.0123456789eE")] && fabs(value) <= FLT_MAX ? value : NAN;
}

/* As a class, 1e3 is a name. */
static double decimal_value(const char *text) {
    return strpbrk(text, "eE") ? NAN : label_value(text);
}

/* Takes over the text. */
static char *respelled(char *text) {
    double value = decimal_value(text);
    if (!(fabs(value) < 1e15 && value == floor(value)))
        return text;
    free(text);
    return text_format("%" PRId64, (int64_t)value);
}

int64_t label_number(const char *label) {
    size_t digits = strspn(label, "0123456789");
    return digits && digits <= 15 && !label[digits] ? strtoll(label, NULL, 10) : -1;
}

char *label_normal_form(const char *label) {
    char *folded = (char *)utf8proc_NFKC_Casefold((const utf8proc_uint8_t *)label);
    char *normal_form =
        folded ? text_trimmed(folded, strlen(folded)) : text_copy(label); /* a folder's may be no UTF-8 */
    free(folded);
    size_t kept = 0;
    for (const char *at = normal_form; *at; at++)
        if (*at != ' ' || at[1] != ' ')
            normal_form[kept++] = *at;
    normal_form[kept] = '\0';
    return respelled(normal_form);
}

bool classes_add(class_list *self, const char *name) {
    char *label = label_spelled(name, strlen(name));
    if (!self->ids) {
        self->ids = json_object();
        self->by_normal_form = json_object();
    }
    char *normal_form = label_normal_form(label);
    const json_int_t only = json_object_get(self->by_normal_form, normal_form) ? -1 : (json_int_t)self->names.count;
    json_object_set_new_nocheck(self->by_normal_form, normal_form, json_integer(only));
    free(normal_form);
    bool is_new = !json_object_get(self->ids, label);
    if (is_new)
        json_object_set_new_nocheck(self->ids, label, json_integer((json_int_t)self->names.count));
    PUSH(&self->names, text_copy(name));
    self->has_numbers |= label_number(label) >= 0;
    free(label);
    return is_new;
}

bool classes_have_name(const class_list *self, const char *name) {
    char *label = label_spelled(name, strlen(name));
    const bool has = json_object_get(self->ids, label);
    free(label);
    return has;
}

void classes_add_alias(class_list *self, const char *name, int32_t id) {
    char *label = label_spelled(name, strlen(name));
    json_object_set_new_nocheck(self->ids, label, json_integer(id));
    self->has_numbers |= label_number(label) >= 0;
    free(label);
}

void classes_add_numbers(class_list *self, int64_t count) {
    for (int64_t id = 0; id < count; id++)
        classes_add(self, path_format("%" PRId64, id).text);
}

int32_t classes_find(const class_list *self, const char *label) {
    if (json_object_get(self->ids, label))
        return (int32_t)json_get_integer(self->ids, label, -1);
    char *normal_form = label_normal_form(label);
    const int64_t number = self->has_numbers ? -1 : label_number(label);
    const int64_t id =
        json_get_integer(self->by_normal_form, normal_form, number < (int64_t)self->names.count ? number : -1);
    free(normal_form);
    return (int32_t)id;
}

int32_t classes_find_name(const class_list *self, const char *name) {
    char *label = label_spelled(name, strlen(name));
    int32_t id = classes_find(self, label);
    free(label);
    return id;
}

static bool refuse_unknown(const class_list *known, const char *label, error *err) {
    buffer names = {0};
    EACH (name, &known->names)
        if (names.count < 200)
            buffer_print(&names, "%s%s", names.count ? ", " : "", *name);
    error_set(err, ERR_INPUT, "the label \"%.100s\" is none of the %zu classes: %s%s%s", label, known->names.count,
              names.items, names.count < 200 ? "" : ", ...",
              known->are_of_replaceable_head
                  ? "; to give the model a new head for other classes, list them all in loader.classes"
                  : "");
    free(names.items);
    return false;
}

bool label_spells_list(const char *label) {
    const size_t size = strlen(label);
    if (!((*label == '[' && label[size - 1] == ']') || (*label == '(' && label[size - 1] == ')') ||
          (*label == '{' && label[size - 1] == '}')))
        return false;
    const char *first = label + 1 + strspn(label + 1, " ");
    return *first == '\'' || *first == '"' || (*label == '[' && (strchr("]0123456789", *first) || strchr(label, ',')));
}

/* `none` and `unknown` are left out, since they are often classes. */
bool label_means_none(const char *label) {
    return !*label || field_is_among(label, "n/a|na|n.a.|#n/a|<na>|nan|null|nil|\\n|?|-|--|unlabeled|unlabelled") ||
           field_is_among(label, "#value!|#ref!|#div/0!|#name?|#num!|#null!");
}

#define SKIP_ADVICE "loader.on_bad_record=skip leaves such records out"

bool label_refuse_none(const char *name, const char *label, bool may_be_class, error *err) {
    if (!*label)
        return fail(err, ERR_INPUT, "`%s` is empty, so the record has no label; " SKIP_ADVICE "%s", name,
                    may_be_class ? ". If a record may have any number of labels, set loader.problem=multi_label" : "");
    return fail(err, ERR_INPUT, "`%s` is \"%s\", which marks a record that has no label; " SKIP_ADVICE "%s", name,
                label, may_be_class ? ". If it names a class, list them all in loader.classes" : "");
}

bool label_check(const char *name, const char *label, const class_list *known, bool takes_any_name, error *err) {
    const double value = decimal_value(label);
    if (*label && classes_find(known, label) >= 0)
        return true;
    if (!*label || (!takes_any_name && label_means_none(label)) || (known->names.count && value == -1))
        return label_refuse_none(name, label, !known->names.count, err);
    if (known->names.count)
        return refuse_unknown(known, label, err);
    if (strlen(label) > LONGEST_LABEL_BYTES)
        return fail(err, ERR_INPUT, "`%s` is too long for a class's name; loader.label_field names another field",
                    name);
    if (value < 0 || fabs(value - floor(value)) > 0)
        return fail(err, ERR_INPUT, "the label %s %s; if it names a class, list them all in loader.classes", label,
                    value == floor(value) ? "is negative, which often marks a record that has none; " SKIP_ADVICE
                                          : "is no whole number; loader.problem=regression predicts a number");
    return true;
}

char *label_spelled(const char *text, size_t size) {
    char *label = text_trimmed(text, size);
    return label_number(label) >= 0 ? label : respelled(label); /* leading zeros may tell two codes apart */
}

bool label_spell(field label, char **out, error *err) {
    buffer text = {0};
    if (json_is_string(label.value))
        buffer_print(&text, "%s", json_string_value(label.value));
    else if (json_is_number(label.value) || json_is_boolean(label.value))
        json_append(&text, label.value, 0);
    else if (json_is_null(label.value))
        return fail(err, ERR_INPUT, "`%s` is null or NaN, so the record has no label; " SKIP_ADVICE, label.name);
    else
        return fail(err, ERR_INPUT,
                    "`%s` is not a string, a number or a list of them; loader.label_field names another field, or a "
                    "path into this one",
                    label.name);
    *out = label_spelled(text.items, text.count);
    free(text.items);
    return true;
}

bool label_read(field label, const class_list *known, char **out, error *err) {
    return label_spell(label, out, err) && label_check(label.name, *out, known, true, err);
}
