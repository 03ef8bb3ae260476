#include "typed_rules.h"

#include "base/decoder.h"
#include "stages/loader/settings.h"

static text_list listed(const json_t *options, const char *key) {
    const char *names = json_get_text(options, key);
    return names && *names ? text_split(names, ',') : (text_list){0};
}

static bool read_fields(const json_t *options, field_rules *out, error *err) {
    *out = (field_rules){.text = listed(options, "text_field"),
                         .prompt = listed(options, "prompt_field"),
                         .response = listed(options, "response_field"),
                         .reasoning = listed(options, "reasoning_field"),
                         .pair = listed(options, "pair_field"),
                         .ignored = listed(options, "ignore_fields"),
                         .label = json_get_text(options, "label_field"),
                         .keys_are_flags = true,
                         .names_are_the_runs = json_get_flag(options, "fields_are_the_runs"),
                         .names_are_optional = json_get_flag(options, "fields_are_optional")};
    if (out->label && strchr(out->label, ','))
        out->label_columns = listed(options, "label_field");
    return MAX(MAX(out->text.count, out->pair.count), out->prompt.count) <= MOST_JOINED_FIELDS ||
           fail(err, ERR_INPUT, "a text may join up to %d fields", MOST_JOINED_FIELDS);
}

bool typed_rules_read(const json_t *options, field_rules *fields, file_rules *files, error *err) {
    const loader_settings typed = {.separator = json_get_text(options, "separator")};
    const char *encoding = json_get_text(options, "encoding"), *quoting = json_get_text(options, "quoting");
    *files = (file_rules){encoding, settings_separator(&typed),
                          .quoting = text_equal(quoting, "true")    ? QUOTING_TRUE
                                     : text_equal(quoting, "false") ? QUOTING_FALSE
                                                                    : QUOTING_AUTO};
    if (!read_fields(options, fields, err))
        return false;
    if (encoding && !text_encoding_is_known(encoding))
        return fail(err, ERR_INPUT, "--encoding: %s is not among the encodings that `iconv -l` lists", encoding);
    return !typed.separator || files->separator ||
           fail(err, ERR_INPUT,
                "--separator must be one ASCII character other than a quote, or tab, comma, semicolon, space or pipe");
}
