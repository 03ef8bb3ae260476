/* Which files of a run's final/ are as the run wrote them. */
#pragma once

#include "base/error.h"

/* The first release's stamp lists no files. This adds those that the checkpoint of the same step vouches for, and must
 * come before that checkpoint is pruned. It also sets `first_release`, since the folder still means what it did. */
bool final_files_complete_stamp(const char *run, error *err);

/* For a command that was given `typed` and reads the folder `used`. If that is the checkpoint of a run's last step, and
 * the user has edited the model in final/, says on standard error that the edits do not count. */
void final_files_mention_edits(const char *command, const char *typed, const char *used);
