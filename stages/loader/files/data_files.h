/* Settles the files of every part, all splits together, so that no file is both held out and trained on, however it is
 * reached: by a folder, a second glob, a link or a copy. The exception is a held-out key that has just the training
 * files, which is how one asks for the loss on the training data. */
#pragma once

#include "file_choice.h"
#include "stages/loader/order/parts.h"
#include "stages/loader/settings.h"
#include "wire/stage.h"

typedef struct {
    const loader_settings *settings;
    bool evaluates; /* the command is eval, which needs the training data only to cut a split from it */
    const char *cache_folder;
    stage *stage; /* is told of progress */
} data_files_settings;

/* Fills in each part's `sources`, and downloads those of the hub. */
bool data_files_find(const data_files_settings *how, part_list parts[SPLIT_COUNT], ignored_files *ignored, error *err);
