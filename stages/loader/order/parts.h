/* A list of sources, as the parts that are read, split, packed and weighed each by itself, and the rows of a split over
 * all of its parts. A part is a task: the sources written NAME=path with one name, or those that have none. */
#pragma once

#include "rows.h"
#include "stages/loader/cache/ingested.h"
#include "stages/loader/files/paths.h"
#include "stages/loader/records/label_text.h"

typedef struct {
    char *name; /* NULL if it has none */
    text_list patterns;
    source_list sources; /* by pattern: the files that are read for it */
    ingested input;
    int32_t task, first_file; /* among those of the `data` fact */
    int32_t *class_ids;       /* by a record's `label` less 1; NULL if that is the id, or if labels have values */
    label_meaning meaning;    /* of labels that have values */
    uint8_t *drawn_splits;    /* of a stratified split: each record's; else NULL */
    bool is_never_drawn;      /* a training part whose weight in loader.mix is 0 */
    uint8_t *held_out_marks;  /* of a training part: a bit for each entry of its corpus that is held out too, or NULL */
    uint64_t held_out_hash;   /* of those marks */
} data_part;

typedef VECTOR(data_part) part_list;

/* FILE:LINE of its `index`th record. */
file_path part_record_place(const data_part *part, int64_t index);

/* A number for each class, for the records whose `label` less 1 is this. */
void part_label_values(const data_part *part, size_t label, float *values);

/* In the order of first mention. Under `each_apart`, every source without a name is a part of its own. What starts
 * with the name of an existing file or folder, such as year=2024/a.jsonl, is a path and names no task. */
bool parts_find(const text_list *sources, bool each_apart, part_list *out, error *err);

/* Of their content, once they are read. */
uint64_t parts_fingerprint(const part_list *parts);

/* loader.mix, as a whole number for each part: weights in the parts' order ("3, 1" or "75/25") or by name ("a=3, b=1").
 */
bool parts_weigh(const part_list *parts, const text_list *mix, int64_t *weights, error *err);

typedef struct {
    const data_part *part;
    row_set set;
    int64_t first_row;
} part_rows;

/* The parts' rows, numbered through. */
typedef struct {
    VECTOR(part_rows) parts;
    int64_t count, tokens;
} split_rows;

void split_rows_add(split_rows *self, const data_part *part, row_set set);
const part_rows *split_rows_holder(const split_rows *self, int64_t row);
bool split_rows_append(const split_rows *self, int64_t row, batch_builder *batch, error *err);
