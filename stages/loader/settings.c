#include "settings.h"

#include <math.h>

#include "base/decoder.h"
#include "stages/loader/records/classes.h"

const char *const split_keys[SPLIT_COUNT] = {"data", "valid", "test"};

bool sources_are_synthetic(const text_list *sources) {
    return sources->count == 1 && text_equal(sources->items[0], "synthetic");
}

bool settings_name_files(const loader_settings *settings) {
    bool names_files = false;
    for (data_split each = 0; each < SPLIT_COUNT; each++)
        names_files |= settings->sources[each].count && !sources_are_synthetic(&settings->sources[each]);
    return names_files;
}

int64_t settings_class_count(const loader_settings *settings) {
    return settings->classes.count == 1 ? MAX(label_number(settings->classes.items[0]), 0) : 0;
}

char settings_separator(const loader_settings *settings) {
    static const char *const names[][2] = {{"tab", "\t"},      {"\\t", "\t"},  {"comma", ","},
                                           {"semicolon", ";"}, {"space", " "}, {"pipe", "|"}};
    const char *typed = settings->separator ? settings->separator : "";
    for (size_t i = 0; i < COUNT(names); i++)
        if (text_equal(typed, names[i][0]))
            typed = names[i][1];
    return (char)(strlen(typed) == 1 && !strchr("\"\r\n", *typed) ? *typed : '\0');
}

static bool check_file_keys(const loader_settings *settings, error *err) {
    const char *set = settings->encoding    ? "encoding"
                      : settings->separator ? "separator"
                      : settings->quoting   ? "quoting"
                                            : NULL;
    if (set && !settings_name_files(settings))
        return fail_key(err, set, "says how files are written, and the run reads none");
    if (settings->encoding && !text_encoding_is_known(settings->encoding))
        return fail_key(err, "encoding", "%s is not among the encodings that `iconv -l` lists", settings->encoding);
    return !settings->separator || settings_separator(settings) ||
           fail_key(err, "separator",
                    "must be one ASCII character other than a quote, or tab, comma, semicolon, space or pipe");
}

static bool check_classes(const loader_settings *settings, error *err) {
    int64_t count = settings_class_count(settings);
    if (settings->problem == HEAD_REGRESSION && count <= 1) /* one number, perhaps by name */
        return true;
    return settings->classes.count != 1 || (count >= 2 && count <= MOST_CLASSES) ||
           fail_key(err, "classes", "must be a number from 2 to %d, or a list of names", MOST_CLASSES);
}

static bool check_split(const loader_settings *settings, error *err) {
    const number_list *split = &settings->split;
    if (!split->count)
        return settings->split_seed == OPTION_UNSET || fail_key(err, "split_seed", "needs a loader.split");
    if (fabs(split->items[0] + split->items[1] + split->items[2] - 100) > 1e-6 || split->items[0] == 0)
        return fail_key(err, "split", "the percentages must add up to 100, and leave some for training");
    for (int each = SPLIT_VALID; each < SPLIT_COUNT; each++) /* a share that is left out is 0 */
        if (settings->sources[each].count && split->items[each] > 0)
            return fail_key(err, split_keys[each], "is also cut from the data by loader.split; keep one of them");
    return true;
}

static bool check_synthetic(const loader_settings *settings, error *err) {
    bool any = false, endless = settings->synthetic_rows == OPTION_UNSET;
    for (data_split each = 0; each < SPLIT_COUNT; each++) {
        if (!sources_are_synthetic(&settings->sources[each]))
            continue;
        any = true;
        if (endless && (each != SPLIT_TRAIN || settings->split.count))
            return fail_key(err, each == SPLIT_TRAIN ? "split" : split_keys[each],
                            "endless synthetic rows cannot be held out; set loader.rows");
        if (endless && settings->steps == OPTION_UNSET)
            return fail_key(err, "data", "synthetic rows are endless; set run.steps or loader.rows");
    }
    return any || endless || fail_key(err, "rows", "counts synthetic rows, and the data is not synthetic");
}

static bool check_source(const loader_settings *settings, error *err) {
    if (!settings->source)
        return true;
    if (settings->sources[SPLIT_TRAIN].count)
        return fail_key(err, "source", "loader.data is set too; keep one of them");
    if (settings->split.count)
        return fail_key(err, "split",
                        "cannot cut loader.source; clear it with loader.split=, and hold files out with loader.valid");
    if (settings->mix.count)
        return fail_key(err, "mix", "cannot weigh loader.source, which is one stream");
    return settings->steps != OPTION_UNSET ||
           fail_key(err, "source", "needs run.steps, since its length cannot be known beforehand");
}

bool settings_check_objective(const loader_settings *settings, error *err) {
    const char *of_classifier = settings->label_field        ? "label_field"
                                : settings->classes.count    ? "classes"
                                : settings->pair_field.count ? "pair_field"
                                : settings->problem          ? "problem"
                                                             : NULL;
    if (settings->objective == OBJECTIVE_CAUSAL_LM)
        return !of_classifier || fail_key(err, of_classifier, "needs run.task=classify");
    if (settings->prompt_field.count || settings->response_field.count || settings->reasoning_field.count)
        return fail_key(err,
                        settings->prompt_field.count     ? "prompt_field"
                        : settings->response_field.count ? "response_field"
                                                         : "reasoning_field",
                        "is for chats; a classifier has loader.text_field and loader.label_field");
    if (settings->pack == PACK_TRUE)
        return fail_key(err, "pack", "a classifier's record is a row, and cannot be packed");
    return check_classes(settings, err);
}

static bool check_fields(const loader_settings *settings, error *err) {
    const text_list *lists[] = {&settings->text_field, &settings->prompt_field, &settings->response_field,
                                &settings->reasoning_field, &settings->pair_field};
    const char *const keys[] = {"text_field", "prompt_field", "response_field", "reasoning_field", "pair_field"};
    for (size_t i = 0; i < COUNT(lists); i++) {
        if (lists[i]->count > MOST_JOINED_FIELDS)
            return fail_key(err, keys[i], "lists more than %d fields", MOST_JOINED_FIELDS);
        EACH (name, lists[i]) /* beside a.0, to ignore `a` is to ignore the rest of it */
            if (field_is_listed(&settings->ignore_fields, *name) &&
                (lists[i] == &settings->reasoning_field || !strchr(*name, '.')))
                return fail_key(err, "ignore_fields", "leaves out `%s`, which loader.%s names", *name, keys[i]);
    }
    return true;
}

bool settings_check(const loader_settings *settings, error *err) {
    if (settings->steps != OPTION_UNSET && settings->epochs != OPTION_UNSET)
        return fail_key(err, "run.epochs", "run.steps is set too; keep one of them");
    return check_file_keys(settings, err) && check_fields(settings, err) && check_source(settings, err) &&
           check_split(settings, err) && check_synthetic(settings, err);
}
