#include "formats/model_file.h"

#include <unistd.h>

#include "formats/adapter.h"
#include "formats/vocab_file.h"

static bool is_named_by_hash(const char *name) {
    enum { FEWEST_DIGITS = 30 };
    for (; *name; name++)
        if (strspn(name, "0123456789abcdef") >= FEWEST_DIGITS)
            return true;
    return false;
}

static bool is_model_folder(const char *folder) {
    static const char *const marks[] = {"tokenizer.json", "model.safetensors", "model.safetensors.index.json",
                                        ADAPTER_WEIGHTS};
    for (size_t i = 0; i < COUNT(marks); i++)
        if (path_exists(path_join(folder, marks[i]).text))
            return true;
    return false;
}

bool model_file_check(const char *folder, const char *name, error *err) {
    const file_path path = path_join(folder, name);
    char home[PATH_MAX], target[PATH_MAX];
    if (!path_exists(path.text))
        return true;
    if (!file_check_regular(path.text, err))
        return false;
    if (readlink(path.text, target, sizeof target) < 0 && !strchr(name, '/'))
        return true;
    if (!realpath(folder, home) || !realpath(path.text, target))
        return fail_errno(err, ERR_INPUT, "%s", path.text);
    return text_starts(target, path_join(home, "").text) || is_named_by_hash(path_name(target)) ||
           is_model_folder(path_folder(target).text) ||
           fail(err, ERR_INPUT,
                "%s is a link to %s, outside the model's folder; if that file belongs to the model, copy it there",
                path.text, target);
}

void model_file_list_templates(const char *folder, text_list *names) {
    text_list found = {0};
    folder_list(path_join(folder, CHAT_TEMPLATES_FOLDER).text, &found, &(error){0});
    EACH (name, &found)
        if (hub_is_template_file(path_join(CHAT_TEMPLATES_FOLDER, *name).text))
            PUSH(names, text_format(CHAT_TEMPLATES_FOLDER "/%s", *name));
    text_list_free(&found);
}

bool model_file_content(const json_t *source, buffer *out, error *err) {
    const char *path = json_get_text(source, "path");
    json_t *text = json_object_get(source, "text"), *changes = json_object_get(source, "changes"), *whole;
    buffer_append(out, json_string_value(text), json_string_length(text));
    if (!path || !changes)
        return !path || file_read(path, out, err);
    if (!(vocab_file_is(path) ? vocab_file_read : json_read_file)(path, &whole, err))
        return false;
    json_object_update(whole, changes);
    json_append(out, whole, 0);
    json_decref(whole);
    return true;
}

bool model_file_write(const char *folder, const char *name, const buffer *content, error *err) {
    const file_path path = path_join(folder, name);
    return (!strchr(name, '/') || folder_make(path_folder(path.text).text, err)) &&
           file_replace(path.text, content->items, content->count, true, err);
}
