#include "cache_command.h"

#include "base/options.h"
#include "cache_folder.h"

typedef struct {
    const char *folder;
    bool clear, json;
} cache_settings;

#define AT(field) OPTION_AT(cache_settings, field)
static const option options[] = {
    {"clear", AT(clear), .fallback = "false", .help = "Remove every entry that no live run uses."},
    {"folder", AT(folder), .help = "The cache's folder, where loader.cache names another than the usual one."},
    {"json", AT(json), .fallback = "false", .help = "Print one JSON object."},
    {0},
};

static int64_t total_bytes(const cache_listing *entries) {
    int64_t bytes = 0;
    EACH (entry, entries)
        bytes += entry->bytes;
    return bytes;
}

static void print_json(const char *folder, const cache_listing *entries, int64_t freed_bytes) {
    json_t *list = json_array();
    EACH (entry, entries)
        json_array_append_new(list, json_build("{ss sI sI sb}", "name", entry->name, "bytes", entry->bytes, "last_used",
                                               (int64_t)entry->used.tv_sec, "in_use", entry->is_held));
    json_t *all = json_build("{so so sI sI}", "folder", json_text(folder), "entries", list, "bytes",
                             total_bytes(entries), "freed_bytes", freed_bytes);
    json_print(all);
    json_decref(all);
}

static void print_table(const char *folder, const cache_listing *entries) {
    EACH (entry, entries) {
        char used[32] = "";
        struct tm local;
        if (localtime_r(&entry->used.tv_sec, &local))
            strftime(used, sizeof used, "%F %R", &local);
        text_print_line(stdout, "%-24s %10s  %s", entry->name, figure_bytes(entry->bytes).text,
                        entry->is_held ? "in use" : used);
    }
    text_print_line(stdout, "%zu %s, %s, in %s", entries->count, entries->count == 1 ? "entry" : "entries",
                    figure_bytes(total_bytes(entries)).text, folder);
}

int cache_main(int argc, char **argv) {
    cache_settings settings = {0};
    text_list words = options_command(argc, argv, "", "Lists the token cache's entries, with their sizes and last use.",
                                      options, &settings);
    text_list_free(&words);
    const file_path folder = cache_folder_path(settings.folder);
    error err;
    if (path_exists(folder.text) ? !cache_folder_prepare(settings.folder, &err)
                                 : settings.folder && !fail_errno(&err, ERR_INPUT, "%s", folder.text))
        return error_print("gradpipe cache", &err);
    const int64_t freed_bytes = settings.clear ? cache_folder_trim(folder.text, 0) : 0;
    cache_listing entries = cache_folder_list(folder.text);
    if (settings.clear && !settings.json)
        text_print_line(stdout, "removed %s", figure_bytes(freed_bytes).text);
    if (settings.json)
        print_json(folder.text, &entries, freed_bytes);
    else
        print_table(folder.text, &entries);
    free(entries.items);
    return 0;
}
