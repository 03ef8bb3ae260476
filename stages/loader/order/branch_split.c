/* A branch on its parent's data holds out the records that its parent did, unless it asks for others. Otherwise it
 * would train on its parent's held-out records, or validate on records that its weights were trained on. */
#include "base/hash.h"
#include "stages/loader/loader.h"

/* Whether the run starts from a checkpoint of the same training data: its parent's, or after a rollback its own. */
static bool has_same_data(const loader *self) {
    return text_equal(stage_trained_with(self->stage, "data"),
                      hash_hex(parts_fingerprint(&self->parts[SPLIT_TRAIN])).text);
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

static int64_t earlier_split_seed(const loader *self) {
    const char *own = stage_trained_with(self->stage, "split_seed"),
               *seed = own ? own : stage_trained_with(self->stage, "run.seed");
    return seed ? strtoll(seed, NULL, 10) : self->settings.seed;
}

/* A checkpoint does not list its records, so only the user can know that other data repeats none of them. */
static bool refuse_other_split(bool is_same_data, int64_t parents_seed, error *err) {
    return fail_key(err, "split",
                    "%s. Set `loader.split=` and give loader.valid records that the parent has not seen; or, to draw "
                    "a new split all the same, set `loader.split_seed=%" PRId64 "`",
                    is_same_data ? "is not the parent's, so the branch would validate on records that were trained on"
                                 : "would be drawn afresh from other data, so the branch may validate on records that "
                                   "its parent trained on",
                    parents_seed == INT32_MAX ? 0 : parents_seed + 1);
}

bool loader_settle_split(loader *self, error *err) {
    loader_settings *settings = &self->settings;
    stage *owner = self->stage;
    if (!stage_trained_with(owner, "data"))
        return true;
    if (!loader_read_parts(self, SPLIT_TRAIN, err))
        return false;
    const bool is_same_data = has_same_data(self);
    const char *earlier_text = is_same_data ? stage_trained_with(owner, "split") : NULL;
    if (earlier_text && leaves_split_open(self) && !take_split(self, earlier_text, err))
        return false;
    if (!settings->split.count)
        return true;
    const int64_t seed = earlier_split_seed(self);
    const bool asks_for_new_split = settings->split_seed != OPTION_UNSET && settings->split_seed != seed;
    if (earlier_text && settings->split_seed == OPTION_UNSET && !stage_is_reset(owner, "split_seed") &&
        seed != settings->seed) {
        settings->split_seed = seed;
        stage_resolve(owner, "split_seed", "%" PRId64, seed);
    }
    const number_list earlier = read_split(earlier_text);
    const bool is_branch = json_get_flag(stage_fact(owner, "start"), "branch");
    const int stratify = loader_saved_stratify(stage_trained_with(owner, "stratify"));
    if (earlier_text && settings->stratify == STRATIFY_AUTO && !(is_branch && asks_for_new_split))
        settings->stratify = stratify;
    if (earlier_text && !is_branch && settings->stratify == STRATIFY_TRUE && stratify == STRATIFY_FALSE)
        return fail_key(err, "stratify",
                        "cannot resume %s: it was split without regard to the classes; to resume, set "
                        "`loader.stratify=false`",
                        owner->folder);
    const bool is_parents = are_same_split(&settings->split, &earlier) && settings_split_seed(settings) == seed &&
                            settings->stratify == stratify;
    return is_parents || asks_for_new_split || !is_branch || refuse_other_split(is_same_data, seed, err);
}
