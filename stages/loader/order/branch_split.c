/* A run on its parent's data holds out the records that its parent did, unless it asks for others. Otherwise it
 * would train on its parent's held-out records, or validate on records that its weights were trained on. The parent is
 * the run whose checkpoint a branch goes on from, or whose weights a new run or `eval` was given as run.model. */
#include "base/hash.h"
#include "formats/model_folder.h"
#include "stages/loader/loader.h"
#include "trained_sample.h"

/* The parent's values, each NULL where it had none. After a resume or a rollback they are the run's own. */
typedef struct {
    const char *data, *split, *split_seed, *seed, *stratify;
} parent_keys;

static bool has_same_data(const loader *self, const parent_keys *parent) {
    return text_equal(parent->data, hash_hex(parts_fingerprint(&self->parts[SPLIT_TRAIN])).text);
}

static number_list read_split(const char *text) {
    number_list split = {0};
    text_list shares = text ? text_split(text, '/') : (text_list){0};
    for (size_t i = 0; i < MIN(shares.count, COUNT(split.items)); i++)
        split.items[split.count++] = strtod(shares.items[i], NULL);
    text_list_free(&shares);
    return split;
}

static bool are_same_split(const number_list *one, const number_list *other) {
    for (data_split each = 0; each < SPLIT_COUNT; each++)
        if (one->items[each] != other->items[each])
            return false;
    return true;
}

static bool leaves_split_open(const loader *self) {
    const loader_settings *settings = &self->settings;
    return !settings->split.count && !stage_is_reset(self->stage, "split") && !settings->sources[SPLIT_VALID].count;
}

static bool take_split(loader *self, const char *text, error *err) {
    loader_settings *settings = &self->settings;
    settings->split = read_split(text);
    if (settings->sources[SPLIT_TEST].count && settings->split.items[SPLIT_TEST] > 0)
        return fail_key(err, "test",
                        "the parent's split, %s, has a test part already; set `loader.test=` to keep that split, or "
                        "`loader.split=` to train on all of the data",
                        text);
    stage_resolve(self->stage, "split", "%s", text);
    return settings_check(settings, err);
}

static int64_t split_seed_of(const loader *self, const parent_keys *parent) {
    const char *text = parent->split_seed ? parent->split_seed : parent->seed;
    return text ? strtoll(text, NULL, 10) : self->settings.seed;
}

/* A checkpoint does not list all its records, so only the user can know that other data repeats none of them. */
static bool refuse_other_split(const char *cause, int64_t parents_seed, error *err) {
    return fail_key(err, "split",
                    "%s. Set `loader.split=` and give loader.valid records that the parent has not seen; or, to draw "
                    "a new split all the same, set `loader.split_seed=%" PRId64 "`",
                    cause, parents_seed == INT32_MAX ? 0 : parents_seed + 1);
}

static bool follow_parent(loader *self, const parent_keys *parent, bool resumes, error *err) {
    loader_settings *settings = &self->settings;
    stage *owner = self->stage;
    const bool is_same_data = has_same_data(self, parent);
    const char *earlier_text = is_same_data ? parent->split : NULL;
    const int64_t seed = split_seed_of(self, parent);
    const bool asks_for_new_split = settings->split_seed != OPTION_UNSET && settings->split_seed != seed;
    if (earlier_text && settings->split_seed == OPTION_UNSET && !stage_is_reset(owner, "split_seed") &&
        seed != settings->seed) {
        settings->split_seed = seed;
        stage_resolve(owner, "split_seed", "%" PRId64, seed);
    }
    const number_list earlier = read_split(earlier_text);
    /* A version without the key split at random. */
    const int stratify = text_equal(parent->stratify, "true") ? STRATIFY_TRUE : STRATIFY_FALSE;
    if (earlier_text && settings->stratify == STRATIFY_AUTO && (resumes || !asks_for_new_split))
        settings->stratify = stratify;
    if (earlier_text && resumes && settings->stratify == STRATIFY_TRUE && stratify == STRATIFY_FALSE)
        return fail_key(err, "stratify",
                        "cannot resume %s: it was split without regard to the classes; to resume, set "
                        "`loader.stratify=false`",
                        owner->folder);
    const bool is_parents = are_same_split(&settings->split, &earlier) && settings_split_seed(settings) == seed &&
                            settings->stratify == stratify;
    return is_parents || asks_for_new_split || resumes ||
           refuse_other_split(is_same_data
                                  ? "is not the parent's, the run that these weights come from, so it would hold out "
                                    "records that were trained on"
                                  : "would be drawn afresh from other data, so the branch may validate on records that "
                                    "its parent trained on",
                              seed, err);
}

static bool follow_checkpoint(loader *self, error *err) {
    stage *owner = self->stage;
    const parent_keys parent = {stage_trained_with(owner, "data"), stage_trained_with(owner, "split"),
                                stage_trained_with(owner, "split_seed"), stage_trained_with(owner, "run.seed"),
                                stage_trained_with(owner, "stratify")};
    if (!loader_read_parts(self, SPLIT_TRAIN, err) || (parent.split && has_same_data(self, &parent) &&
                                                       leaves_split_open(self) && !take_split(self, parent.split, err)))
        return false;
    return !self->settings.split.count ||
           follow_parent(self, &parent, !json_get_flag(stage_fact(owner, "start"), "branch"), err);
}

static bool check_other_data(const loader *self, const parent_keys *parent, const char *sample, error *err) {
    const int64_t seed = split_seed_of(self, parent);
    bool repeats;
    if (self->settings.split_seed != OPTION_UNSET && self->settings.split_seed != seed)
        return true;
    const file_path cause = path_format("could hold rows that were trained on: %s has the records that these weights "
                                        "come from, but in another order or among others",
                                        json_get_text(self->stage->values, "data"));
    return trained_sample_is_among(sample, &self->parts[SPLIT_TRAIN], &repeats, err) &&
           (!repeats || refuse_other_split(cause.text, seed, err));
}

/* Trained weights are usually given new data, so only data with the parent's records binds them. */
static bool follow_weights(loader *self, error *err) {
    const json_t *model = stage_fact(self->stage, "model");
    const char *folder = json_get_text(model, json_get_text(model, "adapter_folder") ? "adapter_folder" : "folder");
    json_t *record = folder ? model_folder_record(folder) : NULL;
    const json_t *saved = json_object_get(record, "identity");
    const parent_keys parent = {json_get_text(saved, "loader.data"), json_get_text(saved, "loader.split"),
                                json_get_text(saved, "loader.split_seed"), json_get_text(saved, "run.seed"),
                                json_get_text(saved, "loader.stratify")};
    const bool ok =
        !parent.data || (loader_read_parts(self, SPLIT_TRAIN, err) &&
                         (has_same_data(self, &parent)
                              ? follow_parent(self, &parent, false, err)
                              : check_other_data(self, &parent, json_get_text(record, "trained_sample"), err)));
    json_decref(record);
    return ok;
}

bool loader_settle_split(loader *self, error *err) {
    if (stage_trained_with(self->stage, "data"))
        return follow_checkpoint(self, err);
    return !self->settings.split.count || !self->parts[SPLIT_TRAIN].count || follow_weights(self, err);
}
