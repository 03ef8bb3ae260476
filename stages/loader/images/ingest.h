/* From image files to a corpus whose records are the usable images. Each counts as one token, so that splits, mixes and
 * the order of rows are those of text. A record's `line` is its number in a tar or IDX file, from 1. */
#pragma once

#include "idx.h"
#include "stages/loader/cache/ingested.h"
#include "stages/loader/files/paths.h"
#include "stages/loader/order/parts.h"
#include "stages/loader/records/classes.h"
#include "survey.h"
#include "wire/batch.h"
#include "wire/stage.h"

/* Where the pixels of a corpus's records are. */
struct image_set {
    VECTOR(image_place) places;  /* by record */
    VECTOR(const idx_set *) idx; /* by file; NULL for other kinds */
};

typedef struct {
    stage *stage; /* is told of progress, and warned */
    survey_settings survey;
    const class_list *classes; /* unless it is empty, an image of another class is bad */
    data_split key;
    const part_list *parts; /* by split */
    json_t *ignored;        /* takes {place: cause} of what is passed over */
    bool skips_bad_records;
} image_ingest_settings;

bool image_ingest(const image_ingest_settings *settings, const source_list *sources, ingested *out, error *err);
