/* The classes of a classifier, and which of them a record's label means.
 *
 * A label is text: a whole number is spelled in one way, whether it was written 1, "1" or 1.0. It means the class of
 * that name; or the only class that looks like it; or, where no class has a number for a name, the class of that id. */
#pragma once

#include "fields.h"

enum { MOST_CLASSES = 1 << 16 };

/* Empty when zeroed. Many threads may read one. */
typedef struct {
    text_list names;        /* by id */
    json_t *ids;            /* by name */
    json_t *by_normal_form; /* the id of the only class that looks so, or -1 */
    bool has_numbers;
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
/* New text that is equal for labels that look alike: in any letter case and Unicode form, and with any spaces. */
char *label_normal_form(const char *label);
/* The whole number from 0 that a label spells, or -1. */
int64_t label_number(const char *label);
