/* A few of the records that a run trains on, as short hashes of their tokens. Its checkpoints and exports keep them, so
 * that a run which starts from those weights knows the parent's records in a file that has grown or is sorted anew. */
#pragma once

#include "parts.h"

/* New text, of 8 hex digits for each record; or NULL if the rows are of no file. */
bool trained_sample_take(const split_rows *training, char **sample, error *err);
/* Whether a tenth or more of the sample are among the parts' records. Fewer may be phrases that any data has. */
bool trained_sample_is_among(const char *sample, const part_list *parts, bool *is_among, error *err);
