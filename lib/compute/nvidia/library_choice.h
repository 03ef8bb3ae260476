/* Chooses among the copies of NVIDIA's libraries on this machine, and loads them before the plug-in that needs them.
 *
 * The first usable copy in LD_LIBRARY_PATH is taken. Failing that, the newest usable one in the usual folders is, and
 * of equals the first. Each is tried in a child process, since a library that was loaded once cannot be replaced. */
#pragma once

#include "compute/nvidia/nvidia_libraries.h"

typedef struct {
    const char *name; /* cuDNN */
    figure version;
    char *folder;
} loaded_library;

typedef VECTOR(loaded_library) loaded_library_list;

/* Loads those that the plug-in at `path` links; for one that links none it looks nowhere. The error names what is
 * missing, the pip command that brings it, and each copy that was passed over. */
bool library_choice_load(const char *path, error *err);

/* Those that this process has loaded so far. */
const loaded_library_list *library_choice_loaded(void);
