#include "sources.h"

#include <zlib.h>

#include "base/pulse.h"
#include "idx.h"
#include "stages/loader/files/file_names.h"

typedef enum { SORT_IMAGE, SORT_TAR, SORT_IDX, SORT_IDX_LABELS, SORT_PACKED, SORT_STRAY, SORT_COUNT } file_sort;

enum { TAR_MARK_OFFSET = 257, SNIFFED_BYTES = 512 };

/* What one pattern gave. */
typedef struct {
    const path_matches *source;
    text_list sorted[SORT_COUNT];
    bool has_split_folders;
} finding;

static bool ends_in_any(const char *name, const char *const *endings) {
    while (*endings && !text_ends(name, *endings))
        endings++;
    return *endings != NULL;
}

static bool sort_by_bytes(const char *path, file_sort *sort, error *err) {
    uint8_t start[SNIFFED_BYTES] = {0};
    gzFile file = gzopen(path, "rbe");
    if (!file)
        return fail_errno(err, ERR_INPUT, "%s", path);
    gzread(file, start, sizeof start);
    const bool is_plain = gzdirect(file);
    gzclose(file);
    pulse();
    if (memcmp(start + TAR_MARK_OFFSET, "ustar", 5) == 0)
        *sort = is_plain ? SORT_TAR : SORT_PACKED;
    else if (idx_dimensions(start))
        *sort = idx_dimensions(start) == 1 ? SORT_IDX_LABELS : SORT_IDX;
    else
        *sort = is_plain && image_is_known((image_file){start, sizeof start}) ? SORT_IMAGE : SORT_STRAY;
    return true;
}

static bool sort_file(const char *path, file_sort *sort, error *err) {
    static const char *const packed[] = {".tgz", ".tar.gz", ".tar.zst", ".tar.xz",   ".tar.bz2", ".tar.lz4",
                                         ".zip", ".7z",     ".parquet", ".tfrecord", ".arrow",   NULL};
    static const char *const notes[] = {".txt", ".json", ".xml", ".csv", ".md", NULL}; /* may be one for each image */
    if (name_is_of_image(path))
        *sort = SORT_IMAGE;
    else if (text_ends(path, ".tar"))
        *sort = SORT_TAR;
    else if (ends_in_any(path, packed))
        *sort = SORT_PACKED;
    else if (ends_in_any(path, notes))
        *sort = SORT_STRAY;
    else if (strstr(path_name(path), "images") && strstr(path_name(path), "-ubyte"))
        *sort = SORT_IDX; /* so that a damaged one is not passed over */
    else
        return sort_by_bytes(path, sort, err);
    return true;
}

static bool sort_files(finding *found, error *err) {
    EACH (path, &found->source->paths) {
        file_sort sort = SORT_STRAY;
        if (!sort_file(*path, &sort, err))
            return false;
        PUSH(&found->sorted[sort], *path);
    }
    return true;
}

/* The path from the class's folder on, if that lies below the named one; else NULL. */
static const char *below_folder(const finding *found, const char *path) {
    const char *rest = path + found->source->root_bytes;
    if (found->source->form != PATTERN_FOLDER || !strchr(rest, '/'))
        return NULL;
    return found->has_split_folders ? name_below_split(rest) : rest;
}

/* A class may be called `train` and have folders of its own, but then other classes lie beside it. */
static bool has_split_folders(const finding *found) {
    EACH (path, &found->sorted[SORT_IMAGE]) {
        const char *rest = *path + found->source->root_bytes;
        if (strchr(rest, '/') && name_below_split(rest) == rest)
            return false;
    }
    return true;
}

static char *name_of_own_folder(const char *path) {
    file_path folder = path_folder(path), real;
    const char *name = path_name(folder.text);
    const bool says_nothing = !name[strspn(name, ".")];
    return text_copy(says_nothing && realpath(folder.text, real.text) ? path_name(real.text) : name);
}

static bool has_class_folders(const finding *found) {
    EACH (path, &found->sorted[SORT_IMAGE])
        if (below_folder(found, *path))
            return true;
    return false;
}

static void add_images(const finding *found, image_sources *out) {
    const bool has_classes = has_class_folders(found);
    EACH (path, &found->sorted[SORT_IMAGE]) {
        const char *below = below_folder(found, *path);
        if (has_classes && !below)
            PUSH(&out->strays, *path);
        else
            PUSH(&out->files, (image_source){*path, HOLDS_ONE_IMAGE,
                                             below ? text_format("%.*s", (int)strcspn(below, "/"), below)
                                                   : name_of_own_folder(*path)});
    }
}

/* An archive beside class folders is what they were unpacked from. */
static bool add_finding(const finding *found, image_sources *out, error *err) {
    const size_t before = out->files.count;
    const text_list *sorted = found->sorted;
    const bool is_unpacked = has_class_folders(found);
    const bool has_holders = !is_unpacked && sorted[SORT_TAR].count + sorted[SORT_IDX].count;
    if (!is_unpacked && sorted[SORT_PACKED].count)
        return fail(err, ERR_INPUT, "%s cannot be read out of order; unpack it into class folders, or to a plain .tar",
                    sorted[SORT_PACKED].items[0]);
    if (!has_holders)
        add_images(found, out);
    for (size_t i = 0; has_holders && i < sorted[SORT_TAR].count; i++)
        PUSH(&out->files, (image_source){sorted[SORT_TAR].items[i], HOLDS_TAR, NULL});
    for (size_t i = 0; has_holders && i < sorted[SORT_IDX].count; i++)
        PUSH(&out->files, (image_source){sorted[SORT_IDX].items[i], HOLDS_IDX, NULL});
    for (file_sort sort = 0; sort < SORT_COUNT; sort++)
        if (sort == SORT_STRAY || (sort != SORT_IDX_LABELS && (sort == SORT_IMAGE) == has_holders))
            EACH (path, &sorted[sort])
                PUSH(&out->strays, *path);
    return out->files.count > before ||
           fail(err, ERR_INPUT,
                "%s holds no image; the model needs class folders of JPEG or PNG, tar shards or IDX images",
                found->source->typed);
}

bool image_sources_find(const source_list *sources, image_sources *out, error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < sources->count; i++) {
        finding found = {.source = &sources->items[i]};
        ok = sort_files(&found, err);
        found.has_split_folders = has_split_folders(&found);
        ok = ok && (!found.source->paths.count || add_finding(&found, out, err));
        for (file_sort sort = 0; sort < SORT_COUNT; sort++)
            free(found.sorted[sort].items);
    }
    return ok;
}

void image_sources_free(image_sources *self) {
    EACH (source, &self->files)
        free(source->label);
    free(self->files.items);
    free(self->strays.items);
}
