#include "image_sources.h"

#include <zlib.h>

#include "base/pulse.h"
#include "idx.h"
#include "paths.h"

typedef enum { SORT_IMAGE, SORT_TAR, SORT_IDX, SORT_IDX_LABELS, SORT_PACKED, SORT_STRAY, SORT_COUNT } file_sort;

enum { TAR_MARK_OFFSET = 257, SNIFFED_BYTES = 512 };

/* What one pattern gave. */
typedef struct {
    const char *typed;
    file_path folder; /* with its slash; empty unless the pattern names a folder */
    text_list sorted[SORT_COUNT];
} finding;

static bool ends_in_any(const char *name, const char *const *endings) {
    while (*endings && !text_ends(name, *endings))
        endings++;
    return *endings != NULL;
}

bool name_is_of_image(const char *name) {
    static const char *const endings[] = {".jpg", ".jpeg", ".png",  ".jpe",  ".jfif", ".webp", ".bmp", ".gif",
                                          ".tif", ".tiff", ".heic", ".avif", ".ppm",  ".pgm",  NULL};
    return ends_in_any(name, endings);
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

/* FOLDER/train stands for FOLDER/train-images-idx3-ubyte.gz. */
static bool expand(const char *typed, text_list *paths, error *err) {
    file_path of_idx = path_format("%s-images*", typed);
    char *patterns[] = {(char *)typed, of_idx.text};
    error ignored;
    const bool is_absent = !path_exists(path_expand(typed).text) && !strpbrk(typed, "*?[:");
    return (is_absent && paths_expand(&(text_list){patterns + 1, 1, 1}, paths, &ignored)) ||
           paths_expand(&(text_list){patterns, 1, 1}, paths, err);
}

static bool sort_files(finding *found, error *err) {
    text_list paths = {0};
    bool ok = expand(found->typed, &paths, err);
    EACH (path, &paths) {
        file_sort sort = SORT_STRAY;
        ok = ok && sort_file(*path, &sort, err);
        PUSH(&found->sorted[sort], *path);
    }
    free(paths.items);
    if (path_is_folder(path_expand(found->typed).text))
        found->folder = path_join(path_expand(found->typed).text, "");
    return ok;
}

/* The path from the class's folder on, if that lies below the named one; else NULL. */
static const char *below_folder(const finding *found, const char *path) {
    if (!found->folder.text[0] || !text_starts(path, found->folder.text))
        return NULL;
    const char *rest = path + strlen(found->folder.text);
    return strchr(rest, '/') ? rest : NULL;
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

static bool add_images(const finding *found, image_sources *out, error *err) {
    const bool has_classes = has_class_folders(found);
    EACH (path, &found->sorted[SORT_IMAGE]) {
        const char *below = below_folder(found, *path);
        if (below && text_starts(below, "train/") && strchr(below + strlen("train/"), '/') &&
            (path_is_folder(path_join(found->folder.text, "val").text) ||
             path_is_folder(path_join(found->folder.text, "valid").text) ||
             path_is_folder(path_join(found->folder.text, "validation").text) ||
             path_is_folder(path_join(found->folder.text, "test").text)))
            return fail(err, ERR_INPUT, "%s holds splits, which would become the classes; name %s", found->typed,
                        path_join(found->typed, "train").text);
        if (has_classes && !below)
            PUSH(&out->strays, *path);
        else
            PUSH(&out->files, (image_source){*path, HOLDS_ONE_IMAGE,
                                             below ? text_format("%.*s", (int)strcspn(below, "/"), below)
                                                   : name_of_own_folder(*path)});
    }
    return true;
}

static bool is_test_set(const char *path) {
    return strstr(path_name(path), "t10k") || strstr(path_name(path), "test");
}

static void add_idx_files(const finding *found, bool is_held_out, image_sources *out) {
    const text_list *paths = &found->sorted[SORT_IDX];
    size_t test_sets = 0;
    EACH (path, paths)
        test_sets += is_test_set(*path);
    const bool chooses = found->folder.text[0] && test_sets && test_sets < paths->count;
    for (size_t i = 0; i < paths->count; i++) {
        const bool repeats = i && text_equal(paths->items[i], path_format("%s.gz", paths->items[i - 1]).text);
        if (!repeats && (!chooses || is_test_set(paths->items[i]) == is_held_out))
            PUSH(&out->files, (image_source){paths->items[i], HOLDS_IDX, NULL});
    }
}

/* An archive beside class folders is what they were unpacked from. */
static bool add_finding(const finding *found, bool is_held_out, image_sources *out, error *err) {
    const size_t before = out->files.count;
    const text_list *sorted = found->sorted;
    const bool is_unpacked = has_class_folders(found);
    const bool has_holders = !is_unpacked && sorted[SORT_TAR].count + sorted[SORT_IDX].count;
    if (!is_unpacked && sorted[SORT_PACKED].count)
        return fail(err, ERR_INPUT, "%s cannot be read out of order; unpack it into class folders, or to a plain .tar",
                    sorted[SORT_PACKED].items[0]);
    if (!has_holders && !add_images(found, out, err))
        return false;
    for (size_t i = 0; has_holders && i < sorted[SORT_TAR].count; i++)
        PUSH(&out->files, (image_source){sorted[SORT_TAR].items[i], HOLDS_TAR, NULL});
    if (has_holders)
        add_idx_files(found, is_held_out, out);
    for (file_sort sort = 0; sort < SORT_COUNT; sort++)
        if (sort == SORT_STRAY || (sort != SORT_IDX_LABELS && (sort == SORT_IMAGE) == has_holders))
            EACH (path, &sorted[sort])
                PUSH(&out->strays, *path);
    return out->files.count > before ||
           fail(err, ERR_INPUT,
                "%s holds no image; the model needs class folders of JPEG or PNG, tar shards or IDX images",
                found->typed);
}

bool image_sources_find(const text_list *patterns, bool is_held_out, image_sources *out, error *err) {
    bool ok = true;
    for (size_t i = 0; ok && i < patterns->count; i++) {
        finding found = {.typed = patterns->items[i]};
        ok = sort_files(&found, err) && add_finding(&found, is_held_out, out, err);
        for (file_sort sort = 0; sort < SORT_COUNT; sort++)
            free(found.sorted[sort].items);
    }
    return ok;
}
