/* From image files to a corpus whose records are the usable images. Each counts as one token, so that splits, mixes and
 * the order of rows are those of text. A record's `line` is its number in a tar or IDX file, from 1. */
#pragma once

#include "classes.h"
#include "idx.h"
#include "image_survey.h"
#include "ingested.h"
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
    bool matches_by_place;     /* as many folders as classes, with none of their names, are those in sorted order */
    bool is_held_out, skips_bad_records;
} image_ingest_settings;

bool image_ingest(const image_ingest_settings *settings, const text_list *patterns, ingested *out, error *err);
