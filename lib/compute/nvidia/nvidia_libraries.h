/* What is particular to each of NVIDIA's libraries: its name, its parts, its version, and whether it suits a build. */
#pragma once

#include "base/text.h"

/* One copy of a library. */
typedef struct {
    const char *folder, *soname;
    int cuda_major; /* of the plug-ins; 0 if they do not tell */
} nvidia_copy;

typedef struct {
    int major, minor, patch;
} nvidia_version;

/* Of a number such as 22105 for 2.21.5, which is how cuBLAS, cuDNN and NCCL give theirs. */
nvidia_version nvidia_version_of(size_t number);

typedef struct {
    const char *name;    /* cuDNN */
    const char *stem;    /* the soname without its number */
    const char *package; /* pip's, without -cu12 */
    bool soname_has_cuda_major;
    /* Loads the copy with all its parts, for good. The error is a clause, such as "it is for CUDA 12". */
    bool (*load)(const nvidia_copy *, nvidia_version *, error *err);
} nvidia_library;

/* In the order in which they are loaded, to a row without a name. */
extern const nvidia_library nvidia_libraries[];

/* Appends a space and the argument of `pip install` that brings the library. */
void nvidia_library_requirement(const nvidia_library *library, int cuda_major, buffer *out);
