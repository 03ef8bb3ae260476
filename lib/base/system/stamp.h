/* Whether files have changed, for the cost of a stat: a hash of their devices, inodes, sizes and times. */
#pragma once

#include <sys/stat.h>

#include "base/text.h"

/* A stamp cannot be trusted if a file is absent, or is so new that another write could leave its times unchanged. */
typedef struct {
    uint64_t identity;
    int64_t bytes;
    bool is_sound;
} file_stamp;

/* How long a file stays that new, where the file system keeps fractions of a second. */
static const double STAMP_TICK_SECONDS = 0.02;

/* Start from {.is_sound = true}. */
void stamp_add(file_stamp *self, const struct stat *info);
file_stamp stamp_of_files(char *const *paths, size_t count);
/* That of one file; 0 if it is absent. */
uint64_t stamp_identity(const char *path);
