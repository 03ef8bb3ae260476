/* Settles the files of every part, all splits together, so that no file is both held out and trained on, however it is
 * reached: by a folder, a second glob, a link or a copy. */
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

/* Whether loader.data is one file, and `key` names just that file in the same words. Nothing is held out then: it is
 * how one asks for the loss on the training data. */
bool data_files_repeat_training(const loader_settings *settings, data_split key);
