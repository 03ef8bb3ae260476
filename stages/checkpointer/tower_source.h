/* Where the checkpoints of a wrapped model get their towers (formats/published/wrapper.h) from. No trainer holds those.
 * Each checkpoint has a copy, so it can be branched and exported without the model that the run started from. */
#pragma once

#include "companions.h"
#include "formats/published/towers.h"

/* The files stay open, so they may be deleted meanwhile. Zeroed, the model has no towers. */
typedef struct {
    file_path run_folder, start_folder;
    tensor_store *store;
    tower_list towers;
    bool of_adapter;
    figure hash; /* of TOWERS_FILE, which is the same in every checkpoint; empty until one has it */
} tower_source;

/* Opens the run's newest checkpoint, or else the folder that the fact `export` names, which may be NULL. Adds the
 * processor's files to the companions. */
bool tower_source_open(tower_source *self, const char *run_folder, const json_t *export, companion_list *companions,
                       error *err);
/* Lets go of the earlier files, if the checkpoint that was just written can stand in for them. */
void tower_source_move(tower_source *self, const char *checkpoint);
/* Writes the towers into a checkpoint's draft, and enters them in its index. If the open files have been damaged, it
 * goes on to another checkpoint, or to the folder that the run started from. */
bool tower_source_write(tower_source *self, const char *draft, json_t *index, error *err);
