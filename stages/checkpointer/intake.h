/* Snapshots as they come from the trainers: whole from one of them, or in shards from all. Shards are merged in the
 * files' order as they stream in, so the rest of the checkpointer cannot tell the two apart, and holds neither whole.
 */
#pragma once

#include "formats/safetensors.h"
#include "wire/stage.h"

typedef struct intake intake;

/* After go. */
intake *intake_new(stage *owner);

/* Waits for a snapshot, and for all its shards to be announced. The header, which is rank 0's if there are several,
 * lasts until the answer. NULL once the stage is finishing. */
const json_t *intake_next(intake *self);
/* Appends the data of the header's file `index`; files come in order. */
bool intake_fill(intake *self, size_t index, safetensors_writer *file, error *err);
/* Instead, to keep the shards apart. The first gives a new list of what one trainer sends, in all files: its entries
 * that are not empty, each with the `shape` of its `count`. The second appends their data. */
json_t *intake_list_shard(intake *self, int rank);
bool intake_fill_shard(intake *self, int rank, safetensors_writer *file, error *err);
/* Tells every sender `saved`; or `failed`, if there is a cause. */
void intake_answer(intake *self, const char *cause);
