/* A record's label under any problem: from the ways in which people write one to a text, and from that to numbers.
 *
 * The text is what the token cache keeps. That of a class or a number is as classes.h describes it. Any other is a list
 * of such texts, which are names or ids of classes, a flag for each class, or the numbers to predict. */
#pragma once

#include "classes.h"

/* The most different lists or numbers in one task's files, and the most text in them, since each is kept in memory. */
enum { MOST_LABEL_TEXTS = 1 << 21, MOST_LABEL_BYTES = 1 << 28 };

/* A record's label, for the caller to free. It must fit the rules' problem, and `known` unless that is empty. While the
 * problem is unsettled, all that may fit some problem is read. `found->traits` learns how the label was written. */
bool label_read_record(const field_rules *rules, const json_t *record, record_fields *found, const class_list *known,
                       char **out, error *err);

bool label_is_list(const char *label);
/* A label that is no list is its only item. The caller frees them. */
text_list label_items(const char *label);
/* For the data's fingerprint, in which leading zeros do not count. */
uint64_t label_hash(uint64_t seed, const char *label);
/* The pieces of "a, b", "a;b" or "a|b", for the caller to free; none if the label has no such separator. */
text_list label_pieces(const char *label);
/* As a message quotes it. */
file_path label_shown(const char *label);
/* How many of the items are 1, or -1 unless all are 0 or 1. */
int64_t label_count_ones(const text_list *items);

/* The class of a single label, which is a name, an id, or a flag for each class. */
bool label_class(const class_list *classes, const char *label, int32_t *out, error *err);

typedef struct {
    head_problem problem; /* one that has values */
    const class_list *classes;
    bool lists_ids; /* of two classes, so that [0, 1] means both and is no flag for each */
} label_meaning;

/* Whether the label shows that the labels around it list ids. */
bool label_shows_ids(const char *label, const class_list *classes);
/* Whether a record with several labels has a flag for each class, rather than a list of its classes. */
bool label_has_flags(const label_meaning *meaning, const char *label);
/* Writes a number for each class, unless `values` is NULL. Fails if the label does not fit the classes. */
bool label_values(const label_meaning *meaning, const char *label, float *values, error *err);
