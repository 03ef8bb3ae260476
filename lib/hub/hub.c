/* Which files of a repository are wanted. */
#include "hub/hub.h"

#include "base/system/glob.h"
#include "hub/owner.h"
#include "hub/repository.h"

#define SHARD_INDEX "model.safetensors.index.json"

/* A file that the repository has is fetched from the extent `wanted` on. Below `needed` it is spare: other programs
 * leave it out of the cache, and a start without the hub goes on without it. */
enum { NEVER = HUB_WEIGHTS + 1 };
static const struct {
    const char *name;
    int wanted, needed;
} small_files[] = {
    {"config.json", HUB_TOKENIZER, HUB_CONFIG}, /* it may be the only one to name the end-of-text id */
    {"adapter_config.json", HUB_CONFIG, HUB_CONFIG},
    {"gradpipe_adapter.json", HUB_CONFIG, HUB_CONFIG},
    {"preprocessor_config.json", HUB_CONFIG, HUB_CONFIG},
    {"processor_config.json", HUB_WEIGHTS, NEVER},
    {"video_preprocessor_config.json", HUB_WEIGHTS, NEVER},
    {"generation_config.json", HUB_CONFIG, HUB_WEIGHTS},
    {"tokenizer.json", HUB_TOKENIZER, NEVER},
    {"tokenizer_config.json", HUB_TOKENIZER, NEVER},
    {"special_tokens_map.json", HUB_TOKENIZER, NEVER},
    {"added_tokens.json", HUB_TOKENIZER, NEVER},
    {"chat_template.jinja", HUB_TOKENIZER, NEVER},
    {"chat_template.json", HUB_TOKENIZER, NEVER},
    {"vocab.json", HUB_TOKENIZER, NEVER},
    {"vocab.txt", HUB_TOKENIZER, NEVER},
    {"merges.txt", HUB_TOKENIZER, NEVER},
    {"tokenizer.model", HUB_TOKENIZER, NEVER},
};

/* Without these, tokenizer.json would silently give other rows. */
static const char *const tokenizer_essentials[] = {"tokenizer.json",          "tokenizer_config.json",
                                                   "special_tokens_map.json", "added_tokens.json",
                                                   "chat_template.jinja",     "chat_template.json"};

typedef struct {
    text_list needed, spare;
} selection;

bool hub_is_address(const char *typed) {
    return text_starts(typed, HUB_SCHEME);
}

static bool ends_like_file(const char *id) {
    static const char *const endings[] = {".json", ".safetensors", ".bin", ".txt", ".model", ".pipe"};
    for (size_t i = 0; i < COUNT(endings); i++)
        if (text_ends(id, endings[i]))
            return true;
    return false;
}

bool hub_is_meant(const char *typed) {
    hub_name name;
    error ignored;
    return hub_is_address(typed) || (hub_name_of_model(typed, &name, &ignored) && !ends_like_file(name.id) &&
                                     !path_is_folder(path_folder(name.id).text));
}

static int compare_paths(const void *a, const void *b) {
    return strcmp(*(char *const *)a, *(char *const *)b);
}

static void sort_paths(text_list *paths) {
    if (paths->count)
        qsort(paths->items, paths->count, sizeof *paths->items, compare_paths);
}

/* ---- Models, adapters and tokenizers ---- */

static bool lacks(const hub_repository *from, const char *what, error *err) {
    const char *id = from->snapshot.name.id;
    if (from->lists_only_present)
        return fail(err, from->cause.kind, "the cached copy of %s has no %s, and %s", id, what, from->cause.text);
    return fail(err, ERR_INPUT, "%s has no %s", id, what);
}

/* Older BERT repositories have only a vocab.txt. */
static const char *tokenizer_file(const hub_repository *from) {
    return !hub_repository_lists(from, "tokenizer.json") && hub_repository_lists(from, "vocab.txt") ? "vocab.txt"
                                                                                                    : "tokenizer.json";
}

/* A cache that another program filled with the model alone still serves a run that brings its own tokenizer. An
 * adapter's tokenizer is never spare, since the base's would silently take its place. */
static bool uses_tokenizer(const hub_repository *from, hub_extent extent) {
    return extent == HUB_TOKENIZER || hub_repository_lists(from, "adapter_config.json") ||
           path_exists(path_join(hub_cache_folder(&from->snapshot).text, tokenizer_file(from)).text);
}

static bool reads_as_tokenizer(const hub_repository *from, hub_extent extent, const char *name) {
    bool is_essential = hub_is_template_file(name) || text_equal(name, tokenizer_file(from));
    for (size_t i = 0; i < COUNT(tokenizer_essentials); i++)
        is_essential |= text_equal(name, tokenizer_essentials[i]);
    return is_essential && uses_tokenizer(from, extent);
}

bool hub_is_snapshot(const char *folder) {
    const file_path above = path_folder(folder);
    return hub_is_hash(path_name(folder), HUB_COMMIT_DIGITS) && text_equal(path_name(above.text), "snapshots");
}

bool hub_check_complete(const char *folder, const char *name, error *err) {
    return !hub_is_snapshot(folder) || !hub_cache_may_lack(folder, name) ||
           fail(err, ERR_INPUT,
                "%s is a partly cached repository, which may have a %s too; use its hub id once while the hub can be "
                "reached",
                folder, name);
}

static bool select_small_files(const hub_repository *from, hub_extent extent, selection *out, error *err) {
    if (extent == HUB_TOKENIZER && !hub_repository_lists(from, tokenizer_file(from)))
        return lacks(from, "tokenizer.json", err);
    if (extent != HUB_TOKENIZER && !hub_repository_lists(from, "config.json") &&
        !hub_repository_lists(from, "adapter_config.json"))
        return lacks(from, "config.json or adapter_config.json", err);
    for (size_t i = 0; i < COUNT(small_files); i++) {
        const char *name = small_files[i].name;
        bool is_needed = (int)extent >= small_files[i].needed || reads_as_tokenizer(from, extent, name);
        text_list *list = is_needed ? &out->needed : &out->spare;
        if ((int)extent >= small_files[i].wanted && hub_repository_lists(from, name))
            PUSH(list, text_copy(name));
    }
    const char *path;
    json_t *entry;
    json_object_foreach (from->listing, path, entry)
        if (hub_is_template_file(path))
            PUSH(reads_as_tokenizer(from, extent, path) ? &out->needed : &out->spare, text_copy(path));
    const bool may_lack_settings = from->lists_only_present && uses_tokenizer(from, extent) &&
                                   hub_cache_may_lack(hub_cache_folder(&from->snapshot).text, "tokenizer_config.json");
    return !may_lack_settings || lacks(from, "tokenizer_config.json", err);
}

static bool add_shard(const hub_repository *from, const char *shard, text_list *needed, error *err) {
    if (!shard || !hub_repository_lists(from, shard))
        return lacks(from, path_format("%s, which its " SHARD_INDEX " names", shard ? shard : "file").text, err);
    EACH (known, needed)
        if (text_equal(*known, shard))
            return true;
    PUSH(needed, text_copy(shard));
    return true;
}

/* By the index, since a repository may hold the same weights again in other safetensors files. */
static bool select_shards(hub_repository *from, text_list *needed, error *err) {
    const text_list index_alone = {(char *[]){SHARD_INDEX}, .count = 1};
    json_t *index, *shard;
    if (!hub_repository_fetch(from, &index_alone, &(text_list){0}, err) ||
        !json_read_file(path_join(hub_cache_folder(&from->snapshot).text, SHARD_INDEX).text, &index, err))
        return false;
    bool ok = true;
    const char *tensor;
    json_object_foreach (json_object_get(index, "weight_map"), tensor, shard)
        ok = ok && add_shard(from, json_string_value(shard), needed, err);
    json_decref(index);
    return ok;
}

static bool select_weights(hub_repository *from, text_list *needed, error *err) {
    bool has_adapter = hub_repository_lists(from, "adapter_model.safetensors");
    if (has_adapter)
        PUSH(needed, text_copy("adapter_model.safetensors"));
    if (hub_repository_lists(from, "model.safetensors")) {
        PUSH(needed, text_copy("model.safetensors"));
        return true;
    }
    if (hub_repository_lists(from, SHARD_INDEX))
        return select_shards(from, needed, err);
    bool has_pickles = hub_repository_lists(from, "pytorch_model.bin") ||
                       hub_repository_lists(from, "pytorch_model.bin.index.json") ||
                       hub_repository_lists(from, "adapter_model.bin");
    return has_adapter ||
           lacks(from, has_pickles ? "safetensors, only pickled weights, which are not supported" : "model.safetensors",
                 err);
}

bool hub_fetch_folder(const char *typed, hub_extent extent, file_path *out, error *err) {
    hub_name name;
    hub_repository *from;
    if (!hub_name_of_model(typed, &name, err))
        return false;
    if (!hub_repository_open(&name, &from, err))
        return hub_is_address(typed) ? false
                                     : wrap(err, "%s is no file or folder here, so it is taken for a hub id", typed);
    selection files = {0};
    bool ok = select_small_files(from, extent, &files, err) &&
              (extent != HUB_WEIGHTS || select_weights(from, &files.needed, err)) &&
              hub_repository_fetch(from, &files.needed, &files.spare, err);
    if (ok)
        hub_repository_settle(from, extent != HUB_CONFIG);
    *out = hub_cache_folder(&from->snapshot);
    text_list_free(&files.needed);
    text_list_free(&files.spare);
    return ok;
}

/* ---- Data ---- */

static text_list matching_files(const hub_repository *from, const char *glob) {
    text_list matches = {0};
    const char *path;
    json_t *entry;
    json_object_foreach (from->listing, path, entry)
        if (glob_relate(glob, path) & (GLOB_AS_FILE | GLOB_INSIDE))
            PUSH(&matches, text_copy(path));
    sort_paths(&matches);
    return matches;
}

static bool fail_to_match(const hub_repository *from, const char *glob, error *err) {
    enum { SHOWN = 5 };
    text_list all = matching_files(from, "");
    buffer examples = {0};
    size_t count = 0;
    EACH (path, &all)
        if (!text_ends(*path, ".md") && count++ < SHOWN)
            buffer_print(&examples, "%s%s", count == 1 ? "" : ", ", *path);
    if (count > SHOWN)
        buffer_print(&examples, " and %zu more", count - SHOWN);
    const char *known = count ? examples.items : "none";
    if (*glob)
        lacks(from, path_format("file that matches %s (it has %s)", glob, known).text, err);
    else /* the whole repository would mix its test split into the training data */
        error_set(err, ERR_INPUT, "say which files of %s to read, by a path or glob after its name; it has %s",
                  from->snapshot.name.id, known);
    free(examples.items);
    text_list_free(&all);
    return false;
}

static bool open_data(const char *typed, hub_repository **out, const char **glob, error *err) {
    hub_name name;
    return hub_name_of_data(typed, &name, glob, err) && hub_repository_open(&name, out, err);
}

bool hub_list_data(const char *typed, file_path *folder, const char **glob, text_list *paths, error *err) {
    hub_repository *from;
    if (!open_data(typed, &from, glob, err))
        return false;
    *folder = hub_cache_folder(&from->snapshot);
    text_list files = **glob ? matching_files(from, *glob) : (text_list){0};
    bool ok = files.count || fail_to_match(from, *glob, err);
    if (ok && from->lists_only_present && !hub_repository_lists(from, *glob))
        ok = fail(err, from->cause.kind,
                  "%s matches %zu cached files, and the hub may have more, but %s; read it once with the hub in reach, "
                  "or name the cached files, which are in %s",
                  typed, files.count, from->cause.text, folder->text);
    EACH (file, &files)
        PUSH(paths, text_copy(path_join(folder->text, *file).text));
    text_list_free(&files);
    return ok;
}

bool hub_fetch_data(const char *typed, const text_list *paths, error *err) {
    hub_repository *from;
    const char *glob;
    if (!open_data(typed, &from, &glob, err))
        return false;
    const size_t folder_bytes = strlen(path_join(hub_cache_folder(&from->snapshot).text, "").text);
    text_list files = {0};
    EACH (path, paths)
        PUSH(&files, *path + folder_bytes);
    const bool ok = hub_repository_fetch(from, &files, &(text_list){0}, err);
    if (ok)
        hub_repository_settle(from, true);
    free(files.items);
    return ok;
}
