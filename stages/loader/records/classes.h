/* The classes of a classifier, and which of them a record's label means.
 *
 * A label is text: a whole number is spelled in one way, whether it was written 1, "1" or 1.0, but "01" only looks
 * like it. A label means the class of that name; or the only class that looks like it; or, where no class has a number
 * for a name, the class of that id. */
#pragma once

#include "base/file.h"
#include "fields.h"

enum { MOST_CLASSES = 1 << 16 };

/* Empty when zeroed. Many threads may read one. */
typedef struct {
    text_list names;        /* by id */
    json_t *ids;            /* by name */
    json_t *by_normal_form; /* the id of the only class that looks so, or -1 */
    bool has_numbers;
    bool are_of_replaceable_head; /* so the refusal of another label says how to get a new one */
} class_list;

/* False if there is one of that name already. */
bool classes_add(class_list *self, const char *name);
bool classes_have_name(const class_list *self, const char *name);
/* Lets one more label stand for a class. */
void classes_add_alias(class_list *self, const char *name, int32_t id);
/* Classes named 0 to count - 1. */
void classes_add_numbers(class_list *self, int64_t count);
/* The class's id, or -1. */
int32_t classes_find(const class_list *self, const char *label);
/* The same, for a label in any spelling. */
int32_t classes_find_name(const class_list *self, const char *name);

/* A record's label, for the caller to free. It must mean one of `known`, or be fit to name a class if that is empty. */
bool label_read(field label, const class_list *known, char **out, error *err);
/* The two halves of that. `name` is the field's. With `takes_any_name`, N/A and the like may name a class. */
bool label_spell(field label, char **out, error *err);
bool label_check(const char *name, const char *label, const class_list *known, bool takes_any_name, error *err);
/* New text, in the one spelling that a label has. */
char *label_spelled(const char *text, size_t size);
/* Whether it is how a missing value is written: nothing, N/A, NaN and the like. */
bool label_means_none(const char *label);
/* Says so, and is false. `may_be_class` adds how to make it one. */
bool label_refuse_none(const char *name, const char *label, bool may_be_class, error *err);
/* As JSON, Python or NumPy write one into a cell. A name such as [other] is none. */
bool label_spells_list(const char *label);
/* New text that is equal for labels that look alike: in any letter case and Unicode form, with any spaces or leading
 * zeros. */
char *label_normal_form(const char *label);
/* NaN unless the text is a number that a float holds. */
double label_value(const char *text);
/* The whole number from 0 that a label spells, or -1. */
int64_t label_number(const char *label);
