/* Where the images of some files lie, and which of them are bad.
 *
 * Every image is decoded once before a run, on several threads. So a bad one is known before step 1, and whether it is
 * skipped cannot depend on a crop, a layout or a restart. What is found is kept in the cache under the files'
 * identities, sizes and times; a cache file that is damaged, or cannot be written, costs time and nothing else. */
#pragma once

#include "base/file.h"
#include "image/image.h"

typedef struct {
    int64_t offset, bytes; /* in its file */
    uint64_t hash;
} image_place;

typedef struct {
    image_place place;
    /* Offsets in `texts`, or 0 for none. Only a tar's images have a name and a label. */
    int64_t name, label, fault;
    int64_t label_is_folder; /* a flag, as wide as the rest so that nothing unset is written */
} surveyed_image;

typedef struct {
    VECTOR(surveyed_image) images;
    buffer texts;
} image_survey;

typedef struct {
    const char *cache_folder;
    int workers;
} survey_settings;

/* These fail only if a file cannot be read, or a tar is damaged as a whole. Free the survey either way. */
bool survey_files(const survey_settings *settings, char *const *paths, size_t count, image_survey *out, error *err);
bool survey_tar(const survey_settings *settings, char *path, image_survey *out, error *err);
void survey_free(image_survey *self);

/* Returns its offset. */
int64_t survey_add_text(image_survey *self, const char *text);
/* NULL for 0. */
const char *survey_text(const image_survey *self, int64_t offset);

/* Reads an image's bytes into `room`, and fails if they are not those that were surveyed. */
bool image_place_read(const char *path, image_place place, buffer *room, image_file *out, error *err);
