/* swaps.json in the run folder: the stages that were swapped or added, so that the same command resumes with the same
 * ones. */
#pragma once

#include "supervisor/manifest/pipeline.h"

/* `replaced` is the command that the stage had, or NULL for the shipped one. */
bool swap_file_add(const pipeline *line, const pipeline_stage *swapped, const char *replaced, int64_t step, error *err);
bool swap_file_add_logger(const pipeline *line, const pipeline_stage *logger, int64_t step, error *err);

/* Adds each logger again. Makes each swap again, unless the manifest has given that stage another command since. A
 * folder that was copied may be somebody else's, so its commands are refused until the user names them. */
bool swap_file_apply(pipeline *line, error *err);
