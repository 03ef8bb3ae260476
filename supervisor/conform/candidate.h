/* The stage that `gradpipe conform` tests, and the settings of the tiny runs that it is tested in. */
#pragma once

#include "child.h"
#include "conform.h"

typedef struct {
    const char *name, *command;
    text_list overrides; /* the user's */
    json_t *description;
    json_t *shipped;  /* the descriptions of our stages, by name */
    int64_t replicas; /* of most trials */
    work_folder bench;
} candidate;

/* Makes the model that trials start from, and asks our stages for their options. */
bool candidate_prepare(candidate *self, error *err);

/* A trial's overrides, as section.key=value. With `is_shipped`, for a trial that has our stage in its place. */
text_list candidate_settings(const candidate *self, bool is_shipped, int64_t replicas);
/* What a trial would pass to the candidate, as --NAME=VALUE. */
text_list candidate_flags(const candidate *self);

/* Writes a file into the work folder, and returns its path. */
file_path candidate_write_file(const candidate *self, const char *name, const char *text);
