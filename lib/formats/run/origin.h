/* What a run starts from, where that belongs to another run, which may train on, prune it or be deleted.
 *
 * The first stage to resolve such a name copies the files into the run's own folder, where they are no more open to
 * others than they were. Only a checkpoint's large tensor files are hard links:
 *
 *     origin/NAME-HASH/step-000020/    the checkpoint, or final/
 *                      source.txt      where that was
 *
 * From then on the name means that folder, for every stage, rank and host, and after any restart. The run's pins say
 * so from go on; run_sweep_origins removes what a start that never came to go has kept. */
#pragma once

#include "base/file.h"

struct stage;

/* A stage calls this before anything below. Only under `run` is anything kept. */
void origin_join(struct stage *owner);
/* `path` is a run folder, or a folder of weights in one. Names that this run has yet to resolve then mean what they
 * mean to that run, the hub's included. */
void origin_follow(const char *path);

/* The kept folder that `typed` stands for, if there is one. */
bool origin_recall(const char *typed, file_path *out);
/* Whether there is one, or a run that is followed has one. */
bool origin_is_pinned(const char *typed);
/* That folder, which is made now if `typed` names a run's weights. Anything else gives its own path. */
bool origin_resolve(const char *typed, file_path *out, error *err);

/* The same for the base of the adapter in `adapter_folder`, which names it as `named`. A base that a run keeps is found
 * after that run has moved; if the run is gone, at `source`, unless that is NULL. */
bool origin_resolve_base(const char *adapter_folder, const char *named, const char *source, file_path *out, error *err);

/* Where a kept folder came from. False for any other folder. */
bool origin_source(const char *folder, file_path *out);
