/* From data files to a corpus, through the token cache. A set of files is tokenized once, streaming and on several
 * threads, and is then found again by its content. */
#pragma once

#include "ingested.h"
#include "stages/loader/files/paths.h"
#include "stages/loader/readers/parse.h"
#include "wire/stage.h"

typedef struct {
    parse_rules rules;
    file_path cache_folder;
    int workers;
    stage *stage; /* is told of progress */
} ingest_settings;

/* What the settings point to must last, since a cache file that is damaged later is built again from them. */
bool ingest(const ingest_settings *settings, const source_list *sources, ingested *out, error *err);
/* The same for a look at the notes and the records, without the tokens. Release the result, even on failure. */
bool ingest_notes(const ingest_settings *settings, const source_list *sources, ingested *out, error *err);
void ingest_release(ingested *input);
