#include "split_marks.h"

#include "stages/loader/cache/ingested.h"
#include "stages/loader/files/file_names.h"

#define SPLIT_COLUMN_NAMES "split|set|subset|partition|fold|usage|data_split|dataset_split|split_name"

void split_marks_add(json_t **marks, const json_t *record, const field_account *account, int64_t line) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)record, key, value) {
        if (!json_is_string(value) || !field_is_among(key, SPLIT_COLUMN_NAMES) ||
            account_has_used(account, (field){key, value}))
            continue;
        const int split = name_split(json_string_value(value));
        if (split == NAMES_NO_SPLIT)
            continue;
        char *mark = text_format("%s=%s", key, split == SPLIT_TRAIN ? "train" : "held out");
        if (!*marks)
            *marks = json_object();
        if (!json_object_get(*marks, mark))
            json_object_set_new(*marks, mark, json_integer(line));
        free(mark);
    }
}

bool split_marks_check(const json_t *marks, error *err) {
    const char *mark;
    json_t *place;
    json_object_foreach ((json_t *)marks, mark, place) {
        const int size = (int)strcspn(mark, "=");
        const json_t *trained = json_object_get(marks, path_format("%.*s=train", size, mark).text);
        if (trained && trained != place)
            return fail(err, ERR_INPUT,
                        "%s: `%.*s` marks this record as held out, and %s as one to train on; write each split to a "
                        "file of its own, or use all records alike with loader.ignore_fields=%.*s",
                        ingested_note_place(place).text, size, mark, ingested_note_place(trained).text, size, mark);
    }
    return true;
}
