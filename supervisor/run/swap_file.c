#include "swap_file.h"

#include "formats/run/run_folder.h"
#include "supervisor/manifest/secrets.h"

static bool read_swaps(const char *folder, json_t **file, error *err) {
    const file_path path = path_join(folder, RUN_SWAPS);
    *file = NULL;
    return !path_exists(path.text) ||
           (json_read_file(path.text, file, err) && json_take(*file, err, path.text, "{s[]}", "swaps"));
}

static json_t *manifests_command(const pipeline *line, const pipeline_stage *owner) {
    return secrets_starred(manifest_value(&line->manifest, owner->name, "command"));
}

/* Takes over the entry. */
static bool append(const pipeline *line, const char *list, json_t *entry, error *err) {
    const char *folder = line->folder.text;
    json_t *file;
    bool ok = read_swaps(folder, &file, err);
    file = file ? file : json_build("{s[]}", "swaps");
    if (!json_is_array(json_object_get(file, list)))
        json_object_set_new(file, list, json_array());
    json_object_set_new(entry, "folder", json_string(run_folder_mark(folder).text));
    json_array_append_new(json_object_get(file, list), entry);
    ok = ok && json_write_file(path_join(folder, RUN_SWAPS).text, file, true, err);
    json_decref(file);
    return ok;
}

bool swap_file_add(const pipeline *line, const pipeline_stage *swapped, const char *replaced, int64_t step,
                   error *err) {
    return append(line, "swaps",
                  json_build("{ss so so so sI}", "stage", swapped->name, "command", json_text(swapped->command),
                             "replaces", secrets_starred(replaced), "manifest", manifests_command(line, swapped),
                             "step", step),
                  err);
}

bool swap_file_add_logger(const pipeline *line, const pipeline_stage *logger, int64_t step, error *err) {
    return append(line, "added",
                  json_build("{ss so sI}", "stage", logger->name, "command", json_text(logger->command), "step", step),
                  err);
}

/* The last swap of a chain that starts from the manifest's command, and was made while the manifest had that command;
 * or NULL. */
static const json_t *last_swap(const pipeline *line, const json_t *swaps, const pipeline_stage *owner) {
    json_t *written = manifests_command(line, owner);
    const json_t *each, *last = NULL;
    size_t index;
    json_array_foreach (swaps, index, each) {
        json_t *now = secrets_starred(last ? json_get_text(last, "command") : owner->command);
        if (text_equal(json_get_text(each, "stage"), owner->name) && json_get_text(each, "command") &&
            json_equal(json_object_get(each, "replaces"), now) &&
            json_equal(json_object_get(each, "manifest"), written))
            last = each;
        json_decref(now);
    }
    json_decref(written);
    return last;
}

static bool swap_again(pipeline *line, pipeline_stage *owner, const json_t *swap, error *err) {
    const char *command = json_get_text(swap, "command");
    json_t *dropped = json_array();
    bool ok =
        text_equal(json_get_text(swap, "folder"), run_folder_mark(line->folder.text).text)
            ? pipeline_replace(line, owner, command, dropped, err)
            : fail(err, ERR_INPUT,
                   "the folder is a copy, so that is not run unasked; set %s.command, or remove the file", owner->name);
    json_decref(dropped);
    return ok ||
           wrap(err, "%s: at step %" PRId64 " the %s was swapped for `%s`",
                path_join(line->folder.text, RUN_SWAPS).text, json_get_integer(swap, "step", 0), owner->name, command);
}

/* A stage of that name in the manifest takes its place. */
static bool add_again(pipeline *line, const json_t *entry, error *err) {
    const char *name = json_get_text(entry, "stage"), *command = json_get_text(entry, "command");
    if (!name || !command || pipeline_find(line, name))
        return true;
    pipeline_stage logger = {.name = text_copy(name)};
    json_t *dropped = json_array();
    const bool ok = (text_equal(json_get_text(entry, "folder"), run_folder_mark(line->folder.text).text) ||
                     fail(err, ERR_INPUT, "the folder is a copy, so that is not run unasked")) &&
                    pipeline_check_joiner_name(line, name, err) &&
                    pipeline_replace(line, &logger, command, dropped, err) && pipeline_check_joiner(line, &logger, err);
    json_decref(dropped);
    if (ok)
        pipeline_join(line, logger);
    return ok ||
           wrap(err, "%s: at step %" PRId64 " the logger %s was added as `%s` (delete its entry to go on without it)",
                path_join(line->folder.text, RUN_SWAPS).text, json_get_integer(entry, "step", 0), name, command);
}

bool swap_file_apply(pipeline *line, error *err) {
    json_t *file;
    bool ok = read_swaps(line->folder.text, &file, err);
    const json_t *added = json_object_get(file, "added");
    for (size_t i = 0; ok && i < json_array_size(added); i++)
        ok = add_again(line, json_array_get(added, i), err);
    EACH (owner, &line->stages) {
        const json_t *swap = last_swap(line, json_object_get(file, "swaps"), owner);
        ok = ok && (!swap || text_equal(json_get_text(swap, "command"), owner->command) ||
                    swap_again(line, owner, swap, err));
    }
    json_decref(file);
    return ok;
}
