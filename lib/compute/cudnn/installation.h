/* Whether the cuDNN that is installed can be used. Ask before cudnnCreate. */
#pragma once

#include <cudnn.h>
#include <dlfcn.h>

#include <cstdio>
#include <initializer_list>

#include "compute/cudnn/fused_library.h"

/* cuDNN loads its parts as it needs them, and aborts the process if one is missing. */
inline bool cudnn_has_parts(std::initializer_list<const char *> parts, fused_cause &why) {
    for (const char *part : parts) {
        char name[64];
        snprintf(name, sizeof name, "libcudnn_%s.so.%d", part, CUDNN_MAJOR);
        if (!dlopen(name, RTLD_LAZY)) {
            snprintf(why, sizeof why, "%s", dlerror());
            return false;
        }
    }
    return true;
}

inline bool cudnn_is_usable(fused_cause &why) {
    if (!cudnn_has_parts({"graph", "heuristic", "engines_precompiled", "engines_runtime_compiled"}, why))
        return false;
    /* Earlier ones read a stale workspace in the ragged backward, or copy from the host inside a CUDA graph. Neither
     * shows in a plan's first result. */
    if (cudnnGetVersion() >= 91801)
        return true;
    snprintf(why, sizeof why, "cuDNN %zu is older than 9.18.1", cudnnGetVersion());
    return false;
}
