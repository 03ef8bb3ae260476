/* Stands in for any of NVIDIA's libraries, and for a plug-in, in test_nvidia_libraries.py. The file `release` beside a
 * copy holds its version and its CUDA major. */
#include <dlfcn.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char gradpipe_plugin[] = "table";

static size_t release(int field) {
    Dl_info self;
    char path[PATH_MAX], text[64] = "", *rest = text;
    dladdr((void *)release, &self);
    snprintf(path, sizeof path, "%.*s/release", (int)(strrchr(self.dli_fname, '/') - self.dli_fname), self.dli_fname);
    FILE *file = fopen(path, "r");
    if (!file || !fgets(text, sizeof text, file))
        abort();
    fclose(file);
    const size_t version = strtoul(text, &rest, 10);
    return field ? strtoul(rest, NULL, 10) : version;
}

#define EXPORTED(signature) \
    signature;              \
    signature

EXPORTED(size_t cudnnGetVersion(void)) {
    return release(0);
}

EXPORTED(size_t cudnnGetCudartVersion(void)) {
    return 1000 * release(1);
}

EXPORTED(size_t cublasLtGetVersion(void)) {
    return release(0);
}

EXPORTED(int cudaRuntimeGetVersion(int *version)) {
    *version = (int)release(0);
    return 0;
}

EXPORTED(int ncclGetVersion(int *version)) {
    *version = (int)release(0);
    return 0;
}

EXPORTED(int nvrtcVersion(int *major, int *minor)) {
    *major = 99, *minor = 0;
    return 0;
}

/* In cudnn.so, opens the parts by their bare names as NVRTC and cuDNN do, and prints where each came from. */
EXPORTED(int use(void)) {
    const char *parts[] = {"libnvrtc-builtins.so.99.0",
                           "libcudnn_graph.so.9",
                           "libcudnn_ops.so.9",
                           "libcudnn_cnn.so.9",
                           "libcudnn_heuristic.so.9",
                           "libcudnn_engines_precompiled.so.9",
                           "libcudnn_engines_runtime_compiled.so.9",
                           "libcudnn_later.so.9"};
    Dl_info self;
    dladdr((void *)release, &self);
    for (size_t i = 0; strstr(self.dli_fname, "/cudnn.so") && i < sizeof parts / sizeof *parts; i++) {
        char folder[PATH_MAX];
        void *part = dlopen(parts[i], RTLD_LAZY);
        if (!part || dlinfo(part, RTLD_DI_ORIGIN, folder) != 0)
            return 1;
        printf("%s - %s\n", parts[i], folder);
    }
    return 0;
}
