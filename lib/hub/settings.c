#include "hub/settings.h"

#include <ctype.h>
#include <pwd.h>
#include <unistd.h>

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static const char *either(const char *name, const char *older_name) {
    return variable(name) ? variable(name) : variable(older_name);
}

static bool is_true(const char *name) {
    static const char *const words[] = {"1", "on", "yes", "true"};
    const char *value = variable(name);
    for (size_t i = 0; value && i < COUNT(words); i++)
        if (strcasecmp(value, words[i]) == 0)
            return true;
    return false;
}

static file_path hub_home(void) {
    const char *chosen = variable("HF_HOME"), *shared = variable("XDG_CACHE_HOME"), *home = variable("HOME");
    if (chosen)
        return path_expand(chosen);
    if (shared)
        return path_join(path_expand(shared).text, "huggingface");
    const struct passwd *user = home ? NULL : getpwuid(getuid());
    return path_join(home ? home : user ? user->pw_dir : ".", ".cache/huggingface");
}

file_path hub_cache_root(void) {
    const char *chosen = either("HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE");
    return chosen ? path_expand(chosen) : path_join(hub_home().text, "hub");
}

file_path hub_endpoint(void) {
    const char *chosen = variable("HF_ENDPOINT"), *endpoint = chosen ? chosen : "https://huggingface.co";
    size_t size = strlen(endpoint);
    while (size && endpoint[size - 1] == '/')
        size--;
    return path_format("%.*s", (int)size, endpoint);
}

const char *hub_offline_variable(void) {
    const char *name = variable("HF_HUB_OFFLINE") ? "HF_HUB_OFFLINE" : "TRANSFORMERS_OFFLINE";
    return is_true(name) ? name : NULL;
}

/* A line break in a token would start another header. */
static bool take_token(const char *text, size_t size, const char *source, char **out, error *err) {
    char *token = text_trimmed(text, size);
    bool plain = true;
    for (const char *at = token; *at; at++)
        plain &= isgraph((unsigned char)*at) != 0;
    if (plain && *token)
        *out = token;
    else
        free(token);
    return plain || fail(err, ERR_INPUT, "%s holds something other than one token", source);
}

bool hub_token(char **out, error *err) {
    *out = NULL;
    if (is_true("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return true;
    const char *name = variable("HF_TOKEN") ? "HF_TOKEN" : "HUGGING_FACE_HUB_TOKEN", *given = variable(name);
    if (given)
        return take_token(given, strlen(given), name, out, err);
    const char *chosen = variable("HF_TOKEN_PATH");
    file_path path = chosen ? path_expand(chosen) : path_join(hub_home().text, "token");
    if (access(path.text, R_OK) != 0) /* in a shared HF_HOME it may be somebody else's */
        return true;
    buffer text = {0};
    bool ok = file_read_text(path.text, &text, err) &&
              (!text.count || take_token(text.items, text.count, path.text, out, err));
    free(text.items);
    return ok;
}

const char *hub_certificates(void) {
    return variable("SSL_CERT_FILE") ? variable("SSL_CERT_FILE") : either("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE");
}

long hub_timeout_seconds(bool for_file) {
    const char *given = variable(for_file ? "HF_HUB_DOWNLOAD_TIMEOUT" : "HF_HUB_ETAG_TIMEOUT");
    long seconds = given ? strtol(given, NULL, 10) : 0;
    return seconds > 0 ? MIN(seconds, 3600) : 10; /* libcurl refuses a very long one */
}
