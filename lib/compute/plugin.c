#include "compute/plugin.h"

#include <dlfcn.h>

#include "base/file.h"
#include "base/text.h"
#include "compute/nvidia/library_choice.h"

bool plugin_load(const char *name, const void **table, error *err) {
    const char *folder = getenv(PLUGIN_FOLDER_VARIABLE);
    file_path path = folder ? path_format("%s/%s.so", folder, name)
                            : path_format("%s/lib/gradpipe/%s.so", path_folder(path_programs().text).text, name);
    if (!path_exists(path.text))
        return fail(err, ERR_INPUT, "this build has no %s plug-in, %s; `make` builds it where it finds nvcc and %s.h",
                    name, path.text, name);
    if (!library_choice_load(path.text, err))
        return false;
    void *library = dlopen(path.text, RTLD_NOW);
    *table = library ? dlsym(library, "gradpipe_plugin") : NULL;
    return *table || fail(err, ERR_INPUT, "the %s plug-in does not load: %s", name, dlerror());
}

#define FEATURES_VARIABLE "GRADPIPE_CUDA_OFF"

bool plugin_check_features(error *err) {
    text_list named = text_split(getenv(FEATURES_VARIABLE) ? getenv(FEATURES_VARIABLE) : "", ',');
    bool ok = true;
    EACH (name, &named)
        ok = ok &&
             (!**name || text_equal(*name, "graphs") || text_equal(*name, "cudnn") || text_equal(*name, "pinning") ||
              fail(err, ERR_INPUT, FEATURES_VARIABLE " names `%s`, and takes graphs, cudnn and pinning", *name));
    text_list_free(&named);
    return ok;
}

bool plugin_feature_is_off(const char *feature) {
    const char *list = getenv(FEATURES_VARIABLE);
    return list && strstr(list, feature);
}
