/* What reading a set of files gives, whether they hold text or images, and how its records are named to the user. */
#pragma once

#include "base/file.h"
#include "corpus.h"

/* Bad records past so many are only counted. */
enum { NOTED_BAD_RECORDS = 100 };

typedef struct image_set image_set;

typedef struct {
    corpus corpus;
    text_list paths;     /* by a record's `file` */
    json_t *bad_records; /* the first few that were skipped: [{file, line, cause}] */
    int64_t bad_record_count;
    json_t *split_marks;      /* as records/split_marks.h has them, each with the {file, line} of its first record */
    json_t *ignored_fields;   /* an object whose keys are their paths, or NULL */
    json_t *labels;           /* by a record's `label` less 1: [{label, file, line}], with where it first appears */
    int named_fields, traits; /* those that a record had */
    bool has_chats;
    bool labels_are_names;   /* those of folders, which are no ids even if they are numbers */
    const image_set *images; /* NULL for text, and for synthetic rows */
} ingested;

/* How many records have each of `labels`, in a new array. */
int64_t *ingested_count_labels(const ingested *self);

/* FILE:LINE, or FILE alone where there is no line: of a record, and of a note that has `file` and `line`. */
file_path ingested_record_place(const ingested *self, corpus_record record);
file_path ingested_note_place(const json_t *note);
