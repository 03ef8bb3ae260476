/* From data files to a corpus, through the token cache. A set of files is tokenized once, streaming and on several
 * threads, and is then found again by its content. */
#pragma once

#include "parse.h"
#include "wire/stage.h"

typedef struct {
    parse_rules rules;
    file_path cache_folder;
    int workers;
    stage *stage; /* is told of progress */
} ingest_settings;

typedef struct image_set image_set;

typedef struct {
    corpus corpus;
    text_list paths;     /* by a record's `file` */
    json_t *bad_records; /* the first few that were skipped: [{file, line, cause}] */
    int64_t bad_record_count;
    json_t *remark;   /* {file, line, cause} of the first record that may not be read as was meant, or NULL */
    json_t *labels;   /* by a record's `label` less 1: [{label, file, line}], with where it first appears */
    int named_fields; /* those that a record had */
    bool has_chats;
    bool labels_are_names;   /* those of folders, which are no ids even if they are numbers */
    const image_set *images; /* NULL for text, and for synthetic rows */
} ingested;

bool ingest(const ingest_settings *settings, const text_list *patterns, ingested *out, error *err);
