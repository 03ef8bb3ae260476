#include "compute/nvidia/library_choice.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include "base/file.h"
#include "compute/nvidia/child.h"
#include "compute/nvidia/library_folders.h"
#include "compute/nvidia/shared_object.h"

static loaded_library_list loaded;
static text_list usual_folders; /* listed once, and only if LD_LIBRARY_PATH is not enough */
static int cuda_major;          /* nccl.so does not tell it, but cuda.so is loaded first */

/* Shared with the child that fills it. */
typedef struct {
    const nvidia_library *library;
    nvidia_copy copy;
    bool usable;
    nvidia_version version;
    error cause;
} copy_trial;

typedef struct {
    const nvidia_library *library;
    const char *soname;
    const char *folder; /* of the best copy so far, or NULL */
    int64_t rank;
    buffer passed_over;
    file_path preloaded;
} library_search;

static void load_in_child(void *context) {
    copy_trial *trial = context;
    trial->usable = trial->library->load(&trial->copy, &trial->version, &trial->cause);
}

static void try_folder(library_search *search, const char *folder) {
    const file_path path = path_join(folder, search->soname);
    if (!path_exists(path.text))
        return;
    copy_trial *trial = mmap(NULL, sizeof *trial, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (trial == MAP_FAILED)
        die("out of memory while trying %s", path.text);
    *trial = (copy_trial){search->library, {folder, search->soname, cuda_major}, .cause.text = "loading it crashes"};
    child_ask(path.text, load_in_child, trial, NULL);
    const int64_t rank = ((int64_t)trial->version.major * 1000 + trial->version.minor) * 1000 + trial->version.patch;
    if (!trial->usable)
        buffer_print(&search->passed_over, "; not the %s in %s: %s", search->library->name, folder, trial->cause.text);
    else if (!search->folder || rank > search->rank)
        search->folder = folder, search->rank = rank;
    munmap(trial, sizeof *trial);
}

/* A copy that LD_PRELOAD brought is the only one that the plug-in can get. */
static bool find_preloaded(const char *soname, file_path *folder) {
    void *handle = dlopen(soname, RTLD_LAZY | RTLD_NOLOAD);
    return handle && dlinfo(handle, RTLD_DI_ORIGIN, folder->text) == 0;
}

static void search_folders(library_search *search, const text_list *named, const char *built_with) {
    if (find_preloaded(search->soname, &search->preloaded)) {
        try_folder(search, search->preloaded.text);
        return;
    }
    EACH (folder, named)
        if (!search->folder)
            try_folder(search, *folder);
    if (search->folder)
        return;
    if (!usual_folders.count)
        usual_folders = library_folders_usual(built_with);
    EACH (folder, &usual_folders) {
        bool tried = false;
        EACH (other, named)
            tried = tried || text_equal(*other, *folder);
        if (!tried)
            try_folder(search, *folder);
    }
}

static bool load_chosen(const library_search *search, error *err) {
    nvidia_version version = {0};
    if (!search->library->load(&(nvidia_copy){search->folder, search->soname, cuda_major}, &version, err))
        return wrap(err, "the %s in %s", search->library->name, search->folder);
    loaded_library entry = {search->library->name, .folder = text_copy(search->folder)};
    if (version.patch || !search->library->soname_has_cuda_major)
        snprintf(entry.version.text, sizeof entry.version.text, "%d.%d.%d", version.major, version.minor,
                 version.patch);
    else
        snprintf(entry.version.text, sizeof entry.version.text, "%d.%d", version.major, version.minor);
    PUSH(&loaded, entry);
    return true;
}

/* The name under which the plug-in needs the library; NULL if it does not, or if the library is loaded already. */
static const char *soname_to_load(const nvidia_library *library, const text_list *needed) {
    EACH (entry, &loaded)
        if (entry->name == library->name)
            return NULL;
    EACH (soname, needed)
        if (text_starts(*soname, library->stem))
            return *soname;
    return NULL;
}

bool library_choice_load(const char *path, error *err) {
    shared_object_needs needs = shared_object_read_needs(path);
    text_list named = library_folders_named();
    buffer missing = {0}, requirements = {0}, passed_over = {0};
    bool ok = true;
    for (const nvidia_library *library = nvidia_libraries; ok && library->name; library++) {
        library_search search = {library, .soname = soname_to_load(library, &needs.libraries)};
        if (!search.soname)
            continue;
        if (library->soname_has_cuda_major)
            cuda_major = (int)strtol(search.soname + strlen(library->stem), NULL, 10);
        search_folders(&search, &named, needs.run_path);
        if (search.folder) {
            ok = load_chosen(&search, err);
        } else {
            buffer_print(&missing, "%s%s", missing.count ? " or " : "", search.soname);
            nvidia_library_requirement(library, cuda_major, &requirements);
            buffer_print(&passed_over, "%s", search.passed_over.count ? search.passed_over.items : "");
        }
        free(search.passed_over.items);
    }
    if (ok && missing.count)
        ok = fail(err, ERR_INPUT, "no usable %s was found; run pip install%s, or name the folder in LD_LIBRARY_PATH%s",
                  missing.items, requirements.items, passed_over.items);
    free(missing.items);
    free(requirements.items);
    free(passed_over.items);
    text_list_free(&named);
    shared_object_needs_free(&needs);
    return ok;
}

const loaded_library_list *library_choice_loaded(void) {
    return &loaded;
}
