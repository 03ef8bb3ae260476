#include "formats/adapter_targets.h"

#include <oniguruma.h>

#include "formats/adapter.h"

/* As Python's re.fullmatch. */
static bool matches_pattern(const char *pattern, const char *module) {
    OnigEncoding encodings[] = {ONIG_ENCODING_UTF8};
    onig_initialize(encodings, 1);
    char *whole = text_format("(?:%s)$", pattern);
    const OnigUChar *text = (const OnigUChar *)module;
    OnigRegex regex;
    bool matches = false;
    if (onig_new(&regex, (OnigUChar *)whole, (OnigUChar *)whole + strlen(whole), ONIG_OPTION_NONE, ONIG_ENCODING_UTF8,
                 ONIG_SYNTAX_PERL_NG, NULL) == ONIG_NORMAL) {
        matches = onig_match(regex, text, text + strlen(module), text, NULL, ONIG_OPTION_NONE) >= 0;
        onig_free(regex);
    }
    free(whole);
    return matches;
}

/* `names` is a regular expression, or a list of the ends of names. */
static bool selects(const json_t *names, const char *module, bool any_case) {
    size_t index;
    const json_t *name;
    json_array_foreach (names, index, name)
        if (json_is_string(name) && adapter_target_names(json_string_value(name), module, any_case))
            return true;
    return json_is_string(names) && matches_pattern(json_string_value(names), module);
}

/* The layers apply to the ends of names in a list; not to a pattern, nor to a name that is listed whole. */
static bool is_in_layers(const json_t *config, const char *module) {
    const json_t *layers = json_object_get(config, "layers_to_transform"), *each;
    const char *number = module;
    while ((number = strchr(number, '.')) && !strspn(++number, "0123456789"))
        continue;
    const int64_t layer = number ? strtoll(number, NULL, 10) : -1;
    bool found = json_is_integer(layers) ? json_integer_value(layers) == layer : !json_array_size(layers);
    size_t index;
    json_array_foreach (layers, index, each)
        found |= json_integer_value(each) == layer;
    json_array_foreach (json_object_get(config, "target_modules"), index, each)
        found |= text_equal(json_string_value(each), module);
    return found || json_get_text(config, "target_modules");
}

bool adapter_selects_module(const json_t *config, const char *module) {
    const json_t *targets = json_object_get(config, "target_modules");
    return text_equal(json_string_value(targets), ADAPTER_ALL_LINEAR) || selects(targets, module, false);
}

bool adapter_selects_parameter(const json_t *config, const char *parameter) {
    const json_t *targets = json_object_get(config, "target_parameters");
    return json_is_array(targets) && selects(targets, parameter, false);
}

const json_t *adapter_pattern_entry(const json_t *config, const char *key, const char *name) {
    const char *pattern;
    json_t *value;
    json_object_foreach (json_object_get(config, key), pattern, value)
        if (matches_pattern(path_format("(.*\\.)?(%s)", pattern).text, name))
            return value;
    return NULL;
}

double adapter_pattern_value(const json_t *config, const char *key, const char *name, double fallback) {
    const json_t *entry = adapter_pattern_entry(config, key, name);
    return entry ? json_number_value(entry) : fallback;
}

bool adapter_check_target(const json_t *config, const char *module, bool any_case, error *err) {
    if (adapter_selects_parameter(config, path_format("%s.weight", module).text))
        return true;
    const json_t *targets = json_object_get(config, "target_modules");
    const bool takes_any =
        !targets || json_is_null(targets) || text_equal(json_string_value(targets), ADAPTER_ALL_LINEAR);
    const char *key = !takes_any && !selects(targets, module, any_case)                    ? "target_modules"
                      : selects(json_object_get(config, "exclude_modules"), module, false) ? "exclude_modules"
                      : !is_in_layers(config, module)                                      ? "layers_to_transform"
                                                                                           : NULL;
    return !key || fail(err, ERR_INPUT, "%s leaves out %s, for which the adapter has matrices that peft would not load",
                        key, module);
}
