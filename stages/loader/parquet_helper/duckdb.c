#include "duckdb.h"

#include <dlfcn.h>

#include "base/file.h"

duckdb_functions duckdb;

static void *open_library(const char *path) {
    return dlopen(path, RTLD_LAZY | RTLD_LOCAL);
}

static void *find_library(void) {
    const char *named = getenv("GRADPIPE_DUCKDB"), *conda = getenv("CONDA_PREFIX");
    if (named && *named)
        return open_library(named);
    void *library = open_library(path_join(path_programs().text, "../libduckdb.so").text);
    if (!library && conda && *conda)
        library = open_library(path_join(conda, "lib/libduckdb.so").text);
    return library ? library : open_library("libduckdb.so");
}

bool duckdb_load(error *err) {
    static const struct {
        const char *name;
        void *place;
    } symbols[] = {
#define ENTRY(result, name, ...) {"duckdb_" #name, &duckdb.name},
        DUCKDB_FUNCTIONS(ENTRY)
#undef ENTRY
    };
    static bool loaded;
    if (loaded)
        return true;
    void *library = find_library();
    if (!library)
        return fail(err, ERR_INPUT,
                    "Parquet needs DuckDB's C library (%s); get it with `micromamba create -p DIR -c conda-forge "
                    "libduckdb` or from duckdb.org, and set GRADPIPE_DUCKDB=DIR/lib/libduckdb.so",
                    dlerror());
    for (size_t i = 0; i < COUNT(symbols); i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address)
            return fail(err, ERR_INPUT, "Parquet needs DuckDB's C library, 0.10 or later: %s", dlerror());
        memcpy(symbols[i].place, &address, sizeof address);
    }
    return loaded = true;
}
