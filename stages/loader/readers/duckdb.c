#include "duckdb.h"

#include <dlfcn.h>
#include <pthread.h>

#include "base/file.h"

duckdb_functions duckdb;

/* A namespace has a C library of its own, which numbers its thread-specific keys from 0 again and stores them in the
 * same slots as the first. So the numbers that the first may use are taken out of its reach. */
static Lmid_t make_namespace(void) {
    Lmid_t made;
    void *threads = dlmopen(LM_ID_NEWLM, "libpthread.so.0", RTLD_LAZY | RTLD_LOCAL);
    void *address = threads ? dlsym(threads, "pthread_key_create") : NULL;
    if (!address || dlinfo(threads, RTLD_DI_LMID, &made) != 0)
        return LM_ID_BASE;
    int (*create_key)(pthread_key_t *, void (*)(void *));
    memcpy(&create_key, &address, sizeof address);
    for (int i = 0; i < PTHREAD_KEYS_MAX / 2; i++)
        create_key(&(pthread_key_t){0}, NULL);
    return made;
}

/* conda-forge's build needs its own C++ library, which is newer than the system's that ZeroMQ has already brought into
 * this process. In a namespace of its own it gets that one. */
static void *open_library(const char *path) {
    static Lmid_t apart = LM_ID_BASE;
    void *library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
    if (library)
        return library;
    if (apart == LM_ID_BASE)
        apart = make_namespace();
    return dlmopen(apart, path, RTLD_LAZY | RTLD_LOCAL);
}

static void *find_library(void) {
    const char *named = getenv("GRADPIPE_DUCKDB"), *conda = getenv("CONDA_PREFIX");
    if (named && *named)
        return open_library(named);
    void *library = open_library(path_join(path_programs().text, "../lib/libduckdb.so").text);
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
