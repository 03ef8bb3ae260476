/* How the user names fields: in any letter case, several in a list, and as a path such as answers.text.0. */
#pragma once

#include "base/json.h"
#include "base/text.h"

typedef struct {
    const char *name;
    json_t *value; /* NULL if there is no such field */
} field;

/* The field whose name is these `size` bytes, even if it is null. One in the same letter case comes first. */
field field_named(const json_t *object, const char *name, size_t size);
/* The first of the names in "a|b" that the record has and that is not null. */
field field_find(const json_t *record, const char *names);
/* Whether the name is one of those in "a|b". */
bool field_is_among(const char *name, const char *names);

/* A field of that very name, or else what the path reaches. Where it ends early the value is null. */
field field_at(const json_t *record, const char *path);
/* The field that the list names at `*index`, which moves past it. A name with commas takes up several items. */
field field_listed(const json_t *record, const text_list *list, size_t *index);
/* Whether the list has this path, which has no indices, or one that it lies within. */
bool field_is_listed(const text_list *list, const char *path);
/* Whether `indexed` has an index, and without its indices is `path`: as a.0.b is a.b. */
bool field_path_picks_from(const char *indexed, const char *path);

/* Tables, and many data sets, hold lists and objects as JSON text. A new reference to the decoded value, or to the
 * value itself if it is no such text. */
json_t *field_decoded(json_t *value);
/* If the path goes into a field that is such text, replaces `*record`, a reference, by a copy with that decoded. */
void field_open_cell(json_t **record, const char *path);

/* Absent, null, "" or []. */
bool field_is_empty(const json_t *value);
