/* What the names of files and folders say: which split they belong to, and that they hold no data. A `path` here starts
 * below the folder that the user named, since what lies above that says nothing about the data. */
#pragma once

#include "base/file.h"
#include "wire/batch.h"

/* A data_split, or this. */
enum { NAMES_NO_SPLIT = SPLIT_COUNT };

/* By the words that `datasets` knows, such as train, dev and test, in any part of the path. A held-out word wins. */
int name_split(const char *path);
/* The same for one image. Its own name does not count, and its class may be called `train` or `test tube`. */
int name_split_of_image(const char *path);
/* Whether the path is called trainval, train_val or the like, and so holds training and validation records together. A
 * split's name further down the path overrules that. */
bool name_is_of_train_and_valid(const char *path);
/* The path from its class's folder on: without a first folder that names a split and holds other folders. */
const char *name_below_split(const char *path);

/* Whether the name promises an image, of any format. One that then cannot be decoded is bad, and not a stray file. */
bool name_is_of_image(const char *name);
/* Whether the file is called `all`, `full` or the like, as one is that holds every split. */
bool name_is_of_whole_set(const char *path);
/* NAME-00000-of-00004, which is how the hub names the shards of a split. */
bool name_is_of_shard(const char *path);
/* A README, a licence, or what a tool writes beside the data that it saves. */
bool name_is_of_notes(const char *path);
/* A script, a log, a checksum or the like, which is data only among its own kind. */
bool name_is_of_tooling(const char *path);
bool name_is_of_unfinished_download(const char *path);
bool name_is_of_backup(const char *path);
/* The path of which this may be a copy, as `a copy.csv`, `a_old.csv` and `a.csv.gz` are of `a.csv`; or empty. */
file_path name_of_original(const char *path);

/* The last ending with its dot, before any for compression; or empty. */
file_path name_ending(const char *path);
