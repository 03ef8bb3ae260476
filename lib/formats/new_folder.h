/* Writing a folder that the user names, such as an export's. It must be absent or empty, and nothing is replaced. */
#pragma once

#include "base/file.h"

bool new_folder_check_vacant(const char *path, error *err);

/* Has `fill` write into a draft. A folder that is absent then appears whole. One that exists stays itself, with its
 * owner and permissions, and may be a mount point; its files move in one by one, the config last. */
bool new_folder_write(const char *path, bool (*fill)(void *context, const char *draft, error *err), void *context,
                      error *err);
