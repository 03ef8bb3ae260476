#include "file_choice.h"

#include <strings.h>

#include "file_names.h"
#include "stages/loader/readers/reader.h"
#include "stages/loader/settings.h"

bool source_is_outright(const path_matches *source) {
    return source->form == PATTERN_FILE ||
           (source->form == PATTERN_GLOB && name_split(source->pattern + source->root_bytes) != NAMES_NO_SPLIT &&
            name_split(source->pattern + source->root_bytes) != SPLIT_TRAIN);
}

void source_ignore(path_matches *source, size_t index, json_t *ignored, const char *cause) {
    json_object_set_new_nocheck(ignored, source->paths.items[index], json_text(cause));
    free(source->paths.items[index]);
    source->paths.items[index] = NULL;
}

void source_compact(path_matches *source) {
    size_t kept = 0;
    EACH (path, &source->paths)
        if (*path)
            source->paths.items[kept++] = *path;
    source->paths.count = kept;
}

static const char *below_root(const path_matches *source, size_t index) {
    return source->paths.items[index] + source->root_bytes;
}

/* ---- What is no data ---- */

static const char notes_cause[] = "it describes the data";

/* NULL for data. What lies among images is sorted by its content later. */
static const char *why_no_data(const file_choice *choice, bool has_records, const char *path) {
    if (choice->takes_images && name_is_of_image(path))
        return NULL;
    if (name_is_of_notes(path))
        return notes_cause;
    if (name_is_of_backup(path))
        return "its name is that of a backup";
    return has_records && name_is_of_tooling(path) ? "it is a script, a log or the like, among records" : NULL;
}

static bool holds_records(const path_matches *source) {
    for (size_t i = 0; i < source->paths.count; i++)
        if (!reader_is_named_as_text(below_root(source, i)) && !name_is_of_notes(below_root(source, i)))
            return true;
    return false;
}

bool choose_data_files(const file_choice *choice, path_matches *source, error *err) {
    EACH (path, &source->hidden)
        json_object_set_new_nocheck(choice->ignored->plain, *path, json_text("it is hidden"));
    if (source->form == PATTERN_FILE)
        return true;
    EACH (path, &source->paths)
        if (name_is_of_unfinished_download(*path))
            return fail(err, ERR_INPUT, "%s is a download that has not finished; complete it, or remove it", *path);
    const bool has_records = holds_records(source);
    const char **causes = NEW_ARRAY(const char *, source->paths.count);
    bool has_data = false;
    for (size_t i = 0; i < source->paths.count; i++)
        has_data |= !(causes[i] = why_no_data(choice, has_records, below_root(source, i)));
    /* A glob that matches nothing else, such as one for every README, asks for just these. */
    const bool asks_for_them = source->form == PATTERN_GLOB && !text_ends(source->pattern, "*");
    const bool ok = has_data || asks_for_them ||
                    fail(err, ERR_INPUT, "%s holds no data file; %s is passed over, since %s", source->typed,
                         source->paths.items[0], causes[0]);
    for (size_t i = 0; has_data && i < source->paths.count; i++)
        if (causes[i])
            source_ignore(source, i,
                          causes[i] == notes_cause || choice->takes_images ? choice->ignored->plain
                                                                           : choice->ignored->notable,
                          causes[i]);
    source_compact(source);
    free(causes);
    return ok;
}

/* ---- Splits ---- */

int held_out_choice(data_split key, const bool has[SPLIT_COUNT]) {
    const data_split other = key == SPLIT_VALID ? SPLIT_TEST : SPLIT_VALID;
    return has[key] ? (int)key : has[other] ? (int)other : NAMES_NO_SPLIT;
}

/* Beside the data_splits and NAMES_NO_SPLIT. */
enum { NAMES_TRAIN_AND_VALID = NAMES_NO_SPLIT + 1 };

/* An image without an ending is known by its bytes, and counts here as a file of any other kind. */
static int split_of_file(const file_choice *choice, const char *path) {
    const bool is_image = choice->takes_images && name_is_of_image(path);
    const int split = is_image ? name_split_of_image(path) : name_split(path);
    return split != SPLIT_TEST && name_is_of_train_and_valid(is_image ? path_folder(path).text : path)
               ? NAMES_TRAIN_AND_VALID
               : split;
}

/* Whether a file without a split may be more of the data that `named` holds, as opposed to something about it. */
static bool may_be_more_of(const char *path, const char *named) {
    if (name_is_of_image(path))
        return strchr(path, '/') && name_is_of_image(named);
    return !name_is_of_shard(path) && strcasecmp(name_ending(path).text, name_ending(named).text) == 0;
}

typedef struct {
    int *splits; /* by file */
    bool has[SPLIT_COUNT];
    json_t *training_kinds; /* from an ending to the path of a training file that has it */
} split_survey;

/* Beside train.jsonl and test.jsonl, a third such file may be more training data, or all of it with the test split. */
static bool refuse_unplaced(const path_matches *source, const split_survey *seen, const bool *is_held_out, error *err) {
    for (size_t i = 0; i < source->paths.count; i++) {
        const char *path = below_root(source, i), *ending;
        if (seen->splits[i] != NAMES_NO_SPLIT || is_held_out[i])
            continue;
        bool is_doubtful = !seen->has[SPLIT_TRAIN] && !reader_is_named_as_text(path) && name_is_of_whole_set(path);
        json_t *named;
        json_object_foreach (seen->training_kinds, ending, named)
            is_doubtful |= may_be_more_of(path, json_string_value(named));
        if (is_doubtful)
            return fail(
                err, ERR_INPUT,
                "%s holds files of splits, and the name of %s tells neither that it is for training nor that it "
                "is held out; name the files to train on, one by one or by a glob",
                source->typed, source->paths.items[i]);
    }
    return true;
}

static void keep_split(const file_choice *choice, path_matches *source, const split_survey *seen, int wanted,
                       bool keeps_unnamed) {
    static const char *const causes[] = {
        "its name says that it is for training",
        "its name says that it is held out; loader.valid can name it",
        "its name says that it is held out; loader.test can name it",
        "its name is of none of the splits beside it",
        "its name says that it holds both training and validation records",
    };
    for (size_t i = 0; i < source->paths.count; i++)
        if (seen->splits[i] >= 0 && seen->splits[i] != wanted && !(keeps_unnamed && seen->splits[i] == NAMES_NO_SPLIT))
            source_ignore(source, i, choice->ignored->notable, causes[seen->splits[i]]);
    source_compact(source);
}

/* Where no other file is for training, trainval is. The validation records beside it can be left out of it only if a
 * held-out key reads them. */
static bool train_on_both(const path_matches *source, split_survey *seen, const bool *is_held_out, error *err) {
    const char *unread = NULL;
    for (size_t i = 0; i < source->paths.count; i++)
        if (seen->splits[i] == SPLIT_VALID && !is_held_out[i])
            unread = source->paths.items[i];
    for (size_t i = 0; i < source->paths.count; i++) {
        if (seen->splits[i] != NAMES_TRAIN_AND_VALID)
            continue;
        if (unread)
            return fail(err, ERR_INPUT,
                        "the name of %s says that it also holds the validation records, such as those of %s; set "
                        "loader.valid=%s to leave them out of training, or name it to train on them too",
                        source->paths.items[i], unread, source->typed);
        seen->splits[i] = SPLIT_TRAIN;
    }
    return true;
}

static bool choose_training_files(const file_choice *choice, path_matches *source, split_survey *seen,
                                  const bool *is_held_out, error *err) {
    if (!seen->has[SPLIT_VALID] && !seen->has[SPLIT_TEST])
        return true;
    if (!seen->has[SPLIT_TRAIN] && !train_on_both(source, seen, is_held_out, err))
        return false;
    if (!refuse_unplaced(source, seen, is_held_out, err))
        return false;
    const file_path first = path_format("%s", source->paths.items[0]);
    for (size_t i = 0; i < source->paths.count; i++)
        if (seen->splits[i] == SPLIT_VALID || seen->splits[i] == SPLIT_TEST)
            PUSH(choice->named_held_out, text_copy(source->paths.items[i]));
    keep_split(choice, source, seen, SPLIT_TRAIN, !seen->has[SPLIT_TRAIN]);
    return source->paths.count ||
           fail(err, ERR_INPUT,
                "%s holds only files whose names say that they are held out, such as %s; to train on one all the "
                "same, name it",
                source->typed, first.text);
}

static split_survey survey_splits(const file_choice *choice, const path_matches *source) {
    split_survey seen = {NEW_ARRAY(int, source->paths.count), .training_kinds = json_object()};
    for (size_t i = 0; i < source->paths.count; i++) {
        const char *path = below_root(source, i);
        const int split = seen.splits[i] =
            json_object_get(choice->outright, source->paths.items[i]) ? -1 : split_of_file(choice, path);
        if (split >= 0 && split < SPLIT_COUNT)
            seen.has[split] = true;
        const file_path ending = name_ending(path);
        enum { MOST_KINDS = 16 };
        if (split == SPLIT_TRAIN && json_object_size(seen.training_kinds) < MOST_KINDS)
            json_object_set_new_nocheck(seen.training_kinds, ending.text, json_string_nocheck(path));
    }
    return seen;
}

bool refuse_shared_split(data_split key, const char *path, error *err) {
    const data_split other = key == SPLIT_VALID ? SPLIT_TEST : SPLIT_VALID;
    return fail_key(err, split_keys[key],
                    "finds no %s split, and would read the %s split in %s, which loader.%s reads too; best/ would then "
                    "be chosen on the test set. Leave one of the two keys out, or give each its own files",
                    split_names[key], split_names[other], path, split_keys[other]);
}

bool choose_split_files(const file_choice *choice, path_matches *source, const bool *is_held_out,
                        bool *takes_other_split, error *err) {
    *takes_other_split = false;
    if (source_is_outright(source))
        return true;
    split_survey seen = survey_splits(choice, source);
    bool ok = true;
    const int wanted = held_out_choice(choice->key, seen.has);
    if (choice->key == SPLIT_TRAIN) {
        ok = choose_training_files(choice, source, &seen, is_held_out, err);
    } else if (wanted != NAMES_NO_SPLIT) {
        keep_split(choice, source, &seen, wanted, !seen.has[SPLIT_TRAIN] && !choice->is_also_training);
        *takes_other_split = wanted != (int)choice->key;
    }
    free(seen.splits);
    json_decref(seen.training_kinds);
    return ok;
}
