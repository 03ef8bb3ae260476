#include "compute/paths.h"

#include "base/json.h"

#define NAMES(constant, kernel, name) {kernel, name},
static const struct { const char *kernel, *name; } names[] = {KERNEL_PATHS(NAMES)};

const char *kernel_path_kernel(kernel_path path) {
    return names[path].kernel;
}

const char *kernel_path_name(kernel_path path) {
    return names[path].name;
}

void path_counts_add(path_counts *total, const path_counts *more, int64_t times) {
    for (kernel_path path = 0; path < PATH_COUNT; path++)
        total->of[path] += times * more->of[path];
}

json_t *path_counts_json(const path_counts *counts) {
    json_t *kernels = json_object();
    for (kernel_path path = 0; path < PATH_COUNT; path++) {
        if (!counts->of[path])
            continue;
        if (!json_object_get(kernels, kernel_path_kernel(path)))
            json_object_set_new(kernels, kernel_path_kernel(path), json_object());
        json_object_set_new(json_object_get(kernels, kernel_path_kernel(path)), kernel_path_name(path),
                            json_integer(counts->of[path]));
    }
    return kernels;
}
