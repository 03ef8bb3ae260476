#include "base/secret.h"

#include <ctype.h>
#include <unistd.h>

enum { SHORTEST_SECRET = 16, HUB_TOKEN_LETTERS = 34 };

/* The length of the secret that the = at `equals` assigns; 0 if it assigns none. */
static size_t assigned_length(const char *start, const char *equals, const char *end, const char **value) {
    static const char *const endings[] = {"TOKEN", "SECRET", "PASSWORD", "API_KEY", "ACCESS_KEY"};
    bool is_named = false;
    for (size_t i = 0; i < COUNT(endings); i++) {
        const size_t size = strlen(endings[i]);
        is_named |= (size_t)(equals - start) >= size && memcmp(equals - size, endings[i], size) == 0;
    }
    const char *at = *value = equals + 1 + (equals + 1 < end && (equals[1] == '"' || equals[1] == '\''));
    while (is_named && at < end && *at && (isalnum((unsigned char)*at) || strchr("_-+/=.", *at)))
        at++;
    return at - *value >= SHORTEST_SECRET && !strchr("/.", **value) ? (size_t)(at - *value) : 0;
}

static size_t hub_token_length(const char *start, const char *end) {
    if (end - start < 3 || memcmp(start, "hf_", 3) != 0)
        return 0;
    const char *at = start + 3;
    while (at < end && isalnum((unsigned char)*at))
        at++;
    return at - start == 3 + HUB_TOKEN_LETTERS ? (size_t)(at - start) : 0;
}

static void hide_each(char *text, size_t size, const char *secret, size_t length) {
    for (char *at = text; length && (at = memmem(at, (size_t)(text + size - at), secret, length)); at += length)
        memset(at, '*', length);
}

void secret_hide(char *text, size_t size) {
    for (char **entry = environ; *entry; entry++) {
        const char *equals = strchr(*entry, '='), *value = NULL;
        const size_t length = equals ? assigned_length(*entry, equals, strchr(equals, '\0'), &value) : 0;
        hide_each(text, size, value, length);
    }
    for (char *at = text, *end = text + size; at < end; at++) {
        const char *value = at;
        const size_t length = *at == '=' ? assigned_length(text, at, end, &value) : hub_token_length(at, end);
        memset(at + (value - at), '*', length);
    }
}

void secret_hide_known(char *text, const char *secret) {
    hide_each(text, strlen(text), secret, secret ? strlen(secret) : 0);
}

char *secret_hidden(const char *text) {
    char *hidden = text ? text_copy(text) : NULL;
    if (hidden)
        secret_hide(hidden, strlen(hidden));
    return hidden;
}

bool secret_is_in(const char *text) {
    char *hidden = secret_hidden(text);
    const bool differs = !text_equal(hidden, text);
    free(hidden);
    return differs;
}
