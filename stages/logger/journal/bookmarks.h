/* Offsets in metrics.jsonl, each with a summary of all records before it, so that a start reads only what follows.
 * Bookmarks only save time: one that is missing, damaged or outdated by a rollback is ignored. */
#pragma once

#include "base/file.h"

/* The start of an append-only file, recognized by a hash of the last few kilobytes of that start. They hold the times
 * of records, so no other file has the same bytes there. */
typedef struct {
    int64_t bytes; /* 0 for none */
    figure hash;
} file_prefix;

/* None if the file is shorter, or cannot be read. */
file_prefix prefix_of(const char *path, int64_t bytes);
bool prefix_is_of(const file_prefix *self, const char *path);
/* Writes the first `bytes` of the file to a descriptor. On failure it sets errno. */
bool prefix_copy(const char *path, int64_t bytes, int to);

/* Both prefixes were synced before the bookmark was written. */
typedef struct {
    file_prefix records;  /* of metrics.jsonl: whole lines */
    int64_t highest_step; /* of those that a rollback could drop; -1 without any */
    file_prefix charts;   /* of TensorBoard's file, which shows just those records; or none */
} bookmark;

/* Training goes on during a save, so the bookmark that suits a checkpoint is seldom the newest. */
enum { MOST_BOOKMARKS = 8 };

typedef struct {
    size_t count;
    bookmark items[MOST_BOOKMARKS]; /* the newest first */
} bookmark_list;

/* Those whose `records` are still the start of metrics.jsonl. */
bookmark_list bookmarks_read(const char *run_folder);
/* A failure is ignored. */
void bookmarks_add(const char *run_folder, const bookmark *newest);
