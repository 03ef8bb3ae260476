#include "secrets.h"

#include "base/file.h"
#include "base/secret.h"

bool secrets_check_value(const char *what, const char *value, error *err) {
    return !secret_is_in(value) ||
           fail(err, ERR_INPUT,
                "%s holds a token or password, which would be written into the run folder; export it as a variable, "
                "and let the command read that, or name it as $NAME in single quotes",
                what);
}

/* A key is 40 characters of Z85, and all but one in 25,000 have a sign that file names seldom do. */
static bool is_key_text(const char *value) {
    return strlen(value) == 40 && strpbrk(value, ":+=^!*?&<>()[]{}@%$#") && !path_exists(path_expand(value).text);
}

json_t *secrets_starred(const char *text) {
    char *hidden = secret_hidden(text);
    json_t *starred = json_text(hidden);
    free(hidden);
    return starred;
}

bool secrets_check_manifest(const manifest *written, error *err) {
    EACH (entry, &written->entries) {
        const file_path name = path_format("%s.%s", entry->section, entry->key);
        if (text_equal(name.text, "run.key") && is_key_text(entry->value))
            return fail(err, ERR_INPUT, "%s: run.key must name the key's file, and this looks like the key itself",
                        entry->origin);
        if (text_equal(name.text, "loader.source") && !secrets_check_value(name.text, entry->value, err))
            return entry->overridden ? false : wrap(err, "%s", entry->origin);
    }
    return true;
}
