#include "formats/adapter_targets.h"

#include <oniguruma.h>

#include "formats/adapter.h"

/* NULL if it is no regular expression. */
static OnigRegex compile(const char *pattern) {
    OnigEncoding encodings[] = {ONIG_ENCODING_UTF8};
    onig_initialize(encodings, 1);
    char *whole = text_format("(?:%s)$", pattern);
    OnigRegex regex;
    const int status = onig_new(&regex, (OnigUChar *)whole, (OnigUChar *)whole + strlen(whole), ONIG_OPTION_NONE,
                                ONIG_ENCODING_UTF8, ONIG_SYNTAX_PERL_NG, NULL);
    free(whole);
    return status == ONIG_NORMAL ? regex : NULL;
}

/* As Python's re.fullmatch. */
static bool matches_pattern(const char *pattern, const char *module) {
    const OnigUChar *text = (const OnigUChar *)module;
    OnigRegex regex = compile(pattern);
    const bool matches = regex && onig_match(regex, text, text + strlen(module), text, NULL, ONIG_OPTION_NONE) >= 0;
    if (regex)
        onig_free(regex);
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

/* An adapter may have an entry for each of hundreds of modules, so a plain name is matched without compiling it. */
bool adapter_pattern_names(const char *pattern, const char *name) {
    const size_t size = strlen(pattern), whole = strlen(name);
    if (strpbrk(pattern, "\\^$|?*+()[]{}"))
        return matches_pattern(path_format("(.*\\.)?(%s)", pattern).text, name);
    bool same = size == whole || (size < whole && name[whole - size - 1] == '.');
    for (size_t i = 0; same && i < size; i++)
        same = pattern[i] == '.' || pattern[i] == name[whole - size + i];
    return same;
}

double adapter_pattern_value(const json_t *patterns, const char *key, const char *name, double fallback) {
    const char *pattern;
    json_t *value;
    json_object_foreach (json_object_get(patterns, key), pattern, value)
        if (adapter_pattern_names(pattern, name))
            return json_number_value(value);
    return fallback;
}

static bool check_expression(const char *key, const char *pattern, error *err) {
    OnigRegex regex = compile(pattern);
    if (!regex)
        return fail(err, ERR_INPUT, "%s has `%s`, which is no regular expression", key, pattern);
    onig_free(regex);
    return true;
}

bool adapter_check_patterns(const json_t *patterns, error *err) {
    const char *pattern;
    json_t *value;
    json_object_foreach (json_object_get(patterns, "rank_pattern"), pattern, value) {
        if (json_integer_value(value) < 1 || json_integer_value(value) > 1 << 16)
            return fail(err, ERR_INPUT, "rank_pattern must give whole numbers from 1 to %d", 1 << 16);
        if (!check_expression("rank_pattern", pattern, err))
            return false;
    }
    json_object_foreach (json_object_get(patterns, "alpha_pattern"), pattern, value) {
        if (!(json_number_value(value) > 0 && json_number_value(value) < 1e9))
            return fail(err, ERR_INPUT, "alpha_pattern must give numbers above 0");
        if (!check_expression("alpha_pattern", pattern, err))
            return false;
    }
    return true;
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
