#include "formats/run/provenance.h"

#include <sys/stat.h>

#include "base/secret.h"
#include "formats/adapter.h"
#include "formats/model_folder.h"
#include "formats/run/run_folder.h"
#include "formats/run/run_manifest.h"
#include "formats/run/run_records.h"
#include "hub/hub.h"

#define DIGITS "0123456789"
#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" DIGITS "._-"

enum { MOST_NAMED_FILES = 20 };

bool provenance_is_hub_id(const char *text) {
    const size_t owner = text ? strspn(text, NAME_LETTERS) : 0;
    return owner && text[0] != '.' && text[owner] == '/' && text[owner + 1] &&
           !text[owner + 1 + strspn(text + owner + 1, NAME_LETTERS)];
}

/* ---- Names ---- */

static bool says_nothing(const char *name) {
    static const char *const usual[] = {RUN_FINAL, RUN_BEST, RUN_CHECKPOINTS, "config.json", "tokenizer.json"};
    bool is = text_starts(name, "step-") || (strpbrk(name, "*?[") && !strstr(name, "***")); /* a glob, but no secret */
    for (size_t i = 0; i < COUNT(usual); i++)
        is |= text_equal(name, usual[i]);
    return is;
}

/* The last part of a path or an address, and for a name such as final the one before it too. */
static file_path path_end(const char *path) {
    const bool is_address = strstr(path, "://") != NULL;
    char *cut = text_format("%.*s", (int)(is_address ? strcspn(path, "?#") : strlen(path)), path);
    text_list parts = text_split(cut, '/');
    size_t end = parts.count;
    while (end > 1 && !*parts.items[end - 1])
        end--;
    size_t first = end - 1;
    while (first > 0 && says_nothing(parts.items[first]))
        first--;
    const char *outer = first > 0 ? parts.items[first - 1] : "";
    const bool is_private = text_equal(outer, "home") || text_equal(outer, "Users") || (is_address && first <= 2);
    file_path made = path_format("%s", first > 0 ? "..." : parts.items[0]);
    for (size_t i = first + (is_private || first == 0); i < end; i++)
        made = path_join(made.text, parts.items[i]);
    text_list_free(&parts);
    free(cut);
    return made;
}

/* OWNER/NAME@COMMIT for a name that the run fetched, and for a snapshot in a hub's cache; else empty. */
static file_path hub_name(const char *typed, const json_t *pins) {
    const char *id = text_starts(typed, "hf://") ? typed + strlen("hf://") : typed,
               *cached = strstr(typed, "/models--");
    const char *commit = json_get_text(pins, path_format("%s%s", id, strchr(id, '@') ? "" : "@main").text);
    const file_path bare = path_format("%.*s", (int)strcspn(id, "@"), id);
    if (provenance_is_hub_id(bare.text) && commit && !commit[strspn(commit, DIGITS "abcdef")])
        return path_format("%s@%s", bare.text, commit);
    if (provenance_is_hub_id(bare.text) && strchr(id, '@') && hub_is_meant(typed))
        return path_format("%s", id);
    char owner[100], name[100], hash[41];
    const char *split = cached ? strstr(cached + strlen("/models--"), "--") : NULL;
    if (!split || sscanf(split, "--%99[^/]/snapshots/%40[0-9a-f]", name, hash) != 2)
        return (file_path){0};
    cached += strlen("/models--");
    snprintf(owner, sizeof owner, "%.*s", (int)MIN(split - cached, 99), cached);
    return path_format("%s/%s@%s", owner, name, hash);
}

static file_path public_item(const char *item, const json_t *pins) {
    const file_path of_hub = hub_name(item, pins);
    const char *equals = strchr(item, '='), *slash = strchr(item, '/');
    if (*of_hub.text)
        return of_hub;
    const bool is_closing_tag = slash == item + 1 && strchr("<[", *item) && !strchr(slash + 1, '/');
    if (!slash || is_closing_tag || !item[strspn(item, DIGITS "./% ")] || hub_is_address(item))
        return path_format("%s", item);
    if (equals && equals < slash) /* a task's name */
        return path_format("%.*s=%s", (int)(equals - item), item, public_item(equals + 1, pins).text);
    return path_end(item);
}

static json_t *public_value(const char *value, const json_t *pins) {
    char *hidden = secret_hidden(value);
    text_list items = text_split(hidden, ',');
    buffer shown = {0};
    buffer_append(&shown, "", 0);
    EACH (item, &items)
        buffer_print(&shown, "%s%s", item == items.items ? "" : ",", public_item(*item, pins).text);
    json_t *made = json_text(shown.items);
    free(shown.items);
    text_list_free(&items);
    free(hidden);
    return made;
}

static void put_base(json_t *out, const char *typed, const json_t *pins) {
    const file_path of_hub = hub_name(typed, pins);
    json_object_set_new(out, "base", public_value(typed, pins));
    if (*of_hub.text)
        json_object_set_new(out, "base_id",
                            json_text(path_format("%.*s", (int)strcspn(of_hub.text, "@"), of_hub.text).text));
}

/* ---- What a run knows ---- */

static json_t *gather_settings(const run_manifest *manifest, const json_t *identity, const json_t *pins) {
    json_t *settings = json_object(), *keys, *value;
    const char *section, *key;
    json_object_foreach (manifest->sections, section, keys)
        json_object_foreach (keys, key, value) {
            const file_path name = path_format("%s.%s", section, key);
            const bool is_command = text_equal(key, "source") || text_ends(key, "program") || text_ends(key, "command");
            if (json_object_get(identity, name.text) && !text_equal(name.text, "run.model"))
                json_object_set_new(settings, name.text,
                                    is_command ? json_string("(a program)")
                                               : public_value(json_string_value(value), pins));
        }
    return settings;
}

static void put_files(json_t *out, const json_t *paths) {
    json_t *named = json_array();
    int64_t total = 0;
    for (size_t i = 0; i < json_array_size(paths); i++) {
        const char *path = json_string_value(json_array_get(paths, i));
        struct stat info;
        if (!path || stat(path, &info) != 0 || !S_ISREG(info.st_mode))
            continue;
        total += info.st_size;
        json_array_append_new(named, json_array_size(paths) > MOST_NAMED_FILES
                                         ? json_null()
                                         : json_build("{so sI}", "name", public_value(path_name(path), NULL), "bytes",
                                                      (int64_t)info.st_size));
    }
    if (json_array_size(named))
        json_object_update_new(out,
                               json_build("{sI sI}", "file_count", (int64_t)json_array_size(named), "bytes", total));
    if (json_is_object(json_array_get(named, 0)))
        json_object_set(out, "files", named);
    json_decref(named);
}

json_t *provenance_gather(const char *run_folder, const json_t *identity, const json_t *data) {
    run_manifest manifest = run_manifest_read(run_folder);
    json_t *pins = run_pins(run_folder);
    json_t *made = json_build("{so}", "settings", gather_settings(&manifest, identity, pins));
    const char *base = run_manifest_value(&manifest, "run", "model");
    if (base)
        put_base(made, base, pins);
    put_files(made, json_object_get(data, "files"));
    if (json_is_object(json_object_get(data, "rows")))
        json_object_set_new(made, "rows", json_deep_copy(json_object_get(data, "rows")));
    json_decref(pins);
    run_manifest_free(&manifest);
    return made;
}

/* ---- Results ---- */

static void take_evaluation(json_t *results, json_t *record, int64_t step) {
    const char *split = json_get_text(record, "split"), *key;
    const bool is_of_best = text_equal(split, "best_test");
    const int64_t of_step = json_get_integer(record, is_of_best ? "best_step" : "step", -1);
    const bool is_valid = text_equal(split, "valid"), is_test = is_of_best || text_equal(split, "test");
    if (!(is_valid || is_test) || !(of_step == step || (is_valid && of_step == 0)))
        return;
    json_t *figures = json_object(), *value;
    json_object_foreach (record, key, value)
        if (json_is_number(value) && !text_ends(key, "step") && !text_equal(key, "time") && !strstr(key, "second"))
            json_object_set(figures, key, value);
    json_object_set_new(results, of_step != step ? "before" : is_valid ? "valid" : "test", figures);
}

typedef struct {
    json_t *results;
    int64_t step;
} results_reader;

static bool take_line(const char *line, size_t size, void *context) {
    const results_reader *self = context;
    json_t *record = strstr(line, "\"eval\"") ? json_loadb(line, size, JSON_ALLOW_NUL, NULL) : NULL;
    if (text_equal(json_get_text(record, "event"), "eval"))
        take_evaluation(self->results, record, self->step);
    json_decref(record);
    return true;
}

static json_t *read_results(const char *run_folder, int64_t step) {
    results_reader reader = {json_object(), step};
    run_records_each(run_folder, take_line, &reader, &(error){0});
    return reader.results;
}

static json_t *of_plain_folder(const char *folder) {
    json_t *made = json_object(), *config = NULL;
    if (adapter_folder_is(folder))
        json_read_file(path_join(folder, ADAPTER_CONFIG).text, &config, &(error){0});
    const char *base = json_get_text(config, "base_model_name_or_path");
    if (base && provenance_is_hub_id(base) && hub_is_meant(base))
        json_object_update_new(made, json_build("{ss ss}", "base", base, "base_id", base));
    else if (base)
        put_base(made, base, NULL);
    json_decref(config);
    return made;
}

json_t *provenance_of(const char *folder) {
    json_t *record = model_folder_record(folder), *kept = json_object_get(record, PROVENANCE_KEY);
    if (!record)
        return of_plain_folder(folder);
    const file_path run = model_folder_run(folder);
    json_t *made = json_is_object(kept) ? json_deep_copy(kept)
                                        : provenance_gather(run.text, json_object_get(record, "identity"), NULL);
    const int64_t step = json_get_integer(record, "step", 0);
    json_object_set_new(made, "step", json_integer(step));
    if (!json_object_get(made, "results"))
        json_object_set_new(made, "results", read_results(run.text, step));
    json_decref(record);
    return made;
}
