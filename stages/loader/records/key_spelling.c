#include "key_spelling.h"

figure key_spelling(const field_rules *rules, const char *key) {
    figure spelled;
    snprintf(spelled.text, sizeof spelled.text, "%s%s", rules->keys_are_flags ? "--" : "loader.", key);
    for (char *at = spelled.text; rules->keys_are_flags && (at = strchr(at, '_'));)
        *at = '-';
    return spelled;
}
