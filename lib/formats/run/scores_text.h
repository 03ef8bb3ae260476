/* The lists in a classifier's `eval` record as tables for a terminal, which `gradpipe eval` and the logger both print.
 * The record is outside data. */
#pragma once

#include "base/json.h"

/* How much is shown. */
typedef struct {
    size_t classes; /* if there are more, those with the lowest F1 */
    size_t pairs, mistakes;
    size_t name_bytes, path_bytes;
} scores_extent;

/* The brief one keeps a record's text within the 4 KiB that the logger writes at once. */
extern const scores_extent scores_brief, scores_full;

/* Each line starts with a newline and is indented, and all of it is printable. Adds nothing for a language model. */
void scores_text_add(buffer *out, const json_t *record, const scores_extent *extent);
/* What one entry of `mistakes` got wrong, in words. */
void scores_text_add_mistake(buffer *out, const json_t *mistake, size_t name_bytes);

typedef struct {
    double f1, support;
    size_t index; /* in the caller's list */
} scored_class;

/* Among equals, the class with more records comes first, and then the one with the lower index. */
void scores_sort_lowest_f1_first(scored_class *classes, size_t count);

/* The entries of `per_class` to show, as a new list: all in order if there are at most `most_in_order`, and otherwise
 * those that have records, with the lowest F1 first. */
json_t *scores_sorted_classes(const json_t *record, size_t most_in_order);
/* The size of `confusion` if that is one square matrix over the entries of `per_class`; else 0. */
size_t scores_matrix_size(const json_t *record);
