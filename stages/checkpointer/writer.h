/* Turns a snapshot into a complete checkpoint folder, still under a draft's name. */
#pragma once

#include "companions.h"
#include "intake.h"
#include "tower_source.h"

/* Receives the chunks that `header` announces and writes them to `draft`, with the companions, the towers and the
 * index. It returns once the records of the snapshot's steps are on disk too, so that a checkpoint is never ahead of
 * the record. */
bool writer_take_snapshot(stage *self, intake *source, const json_t *header, const companion_list *companions,
                          tower_source *towers, const char *draft, int64_t *bytes, error *err);

/* A save that cannot fit is not begun, since it would fill the disk that the run's records need too. */
bool writer_check_room(const json_t *header, const tower_source *towers, const char *draft, error *err);
