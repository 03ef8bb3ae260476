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
/* The type of one of a header's tensors, which is fp32 unless it names one. Rejects a tensor that is not sound. */
dtype intake_tensor_type(const json_t *header, const json_t *tensor);
/* Appends the data of the header's file `index`; files come in order. */
bool intake_fill(intake *self, size_t index, safetensors_writer *file, error *err);
/* The next two replace intake_fill where the shards are kept apart. This returns a new list of what one trainer sends,
 * in all files: its entries that are not empty, each with its `count` as its `shape`. */
json_t *intake_list_shard(intake *self, int rank);
/* Appends the data of those entries. */
bool intake_fill_shard(intake *self, int rank, safetensors_writer *file, error *err);
/* Tells every sender `saved`; or `failed`, if there is a cause. */
void intake_answer(intake *self, const char *cause);
