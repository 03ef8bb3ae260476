/* A branch on its parent's data holds out the records that its parent did, unless it asks for others. Otherwise it
 * would train on its parent's held-out records, or validate on records that its weights were trained on. */
#include "base/hash.h"
#include "stages/loader/loader.h"
#include "wire/events.h"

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

/* A checkpoint does not list its records, so whether other data repeats them cannot be told. */
static void warn_of_other_split(const loader *self, bool is_same_data) {
    if (json_get_flag(stage_fact(self->stage, "start"), "branch") && !self->stage->restarted)
        event_warn(
            self->stage, "this split is not the parent's, so %s; loader.valid can name records that it has not seen",
            is_same_data ? "it holds out records that the parent may have trained on"
                         : "if the data has any of the parent's records, it validates on some that were trained on");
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
    if (earlier_text && settings->split_seed == OPTION_UNSET && !stage_is_reset(owner, "split_seed") &&
        seed != settings->seed) {
        settings->split_seed = seed;
        stage_resolve(owner, "split_seed", "%" PRId64, seed);
    }
    const number_list earlier = read_split(earlier_text);
    if (!are_same_split(&settings->split, &earlier) || settings_split_seed(settings) != seed)
        warn_of_other_split(self, is_same_data);
    return true;
}
