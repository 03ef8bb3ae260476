/* Which of the files that one folder or glob matches are read for a split, by their names. */
#pragma once

#include "base/json.h"
#include "paths.h"
#include "wire/batch.h"

/* The files that were matched and are not read: {path: cause}. `gradpipe check` lists both kinds. */
typedef struct {
    json_t *notable; /* may hold data, so a run also says that it passes over them */
    json_t *plain;   /* hidden files, a README and the like */
} ignored_files;

typedef struct {
    data_split key;
    bool takes_images;
    bool is_also_training;  /* `key` is held out, and loader.data has the same source */
    const json_t *outright; /* {path: true} of the files that the key's other sources name outright */
    ignored_files *ignored;
    text_list *named_held_out; /* takes the paths that loader.data passes over for having a held-out name */
} file_choice;

/* Whether the source leaves no doubt that its files are meant, whatever their split: it is a file, or a glob that
 * spells a split's name. */
bool source_is_outright(const path_matches *source);

/* Each of these takes files out of the source's paths, and notes them in `ignored`. */
bool choose_data_files(const file_choice *choice, path_matches *source, error *err);
/* `is_held_out` says, for each path, that loader.valid or loader.test reads it, so that its name need not tell.
 * `takes_other_split` is set if a held-out key lacks its own split and reads the other. */
bool choose_split_files(const file_choice *choice, path_matches *source, const bool *is_held_out,
                        bool *takes_other_split, error *err);

/* Frees the `index`th path and sets it to NULL. source_compact then closes the gaps. */
void source_ignore(path_matches *source, size_t index, json_t *ignored, const char *cause);
void source_compact(path_matches *source);

/* The split that a held-out key reads where `has` says which splits are named: its own, or else the other held-out one.
 * NAMES_NO_SPLIT if neither is. */
int held_out_choice(data_split key, const bool has[SPLIT_COUNT]);
/* The error for a `key` that took the other held-out split, in `path`, which the other key reads too. */
bool refuse_shared_split(data_split key, const char *path, error *err);
