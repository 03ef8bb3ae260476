/* Files that are named as copies of the file beside them, such as a_old.csv and a.csv.gz beside a.csv. */
#pragma once

#include "file_choice.h"

/* Takes each out of the source's paths if it has the content of that file. One that differs may be more data or an
 * older version, and is an error unless it is named outright or held out. The files must have been downloaded.
 * `is_held_out` is as for choose_split_files. */
bool drop_named_copies(const file_choice *choice, path_matches *source, const bool *is_held_out,
                       const char *cache_folder, error *err);
