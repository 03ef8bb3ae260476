/* Whether a classifier's split keeps each class's share, and which records it then holds out. */
#include "base/hash.h"
#include "stages/loader/loader.h"
#include "strata.h"

static bool has_classes_to_keep(const loader *self) {
    const loader_settings *settings = &self->settings;
    return settings->objective != OBJECTIVE_CAUSAL_LM && settings->problem != HEAD_REGRESSION &&
           !sources_are_synthetic(&settings->sources[SPLIT_TRAIN]);
}

bool loader_settle_strata(loader *self, error *err) {
    loader_settings *settings = &self->settings;
    if (!settings->split.count ||
        !self->parts[SPLIT_TRAIN].count) /* `eval` gets a run's key, with or without its split */
        return settings->stratify != STRATIFY_TRUE || stage_command_is(self->stage, "eval") ||
               fail_key(err, "stratify", "needs a loader.split");
    if (settings->objective != OBJECTIVE_CAUSAL_LM && !loader_read_parts(self, SPLIT_TRAIN, err))
        return false;
    if (!has_classes_to_keep(self))
        return settings->stratify != STRATIFY_TRUE ||
               fail_key(err, "stratify", "keeps each class's share, and the records have no classes to share out");
    if (settings->stratify == STRATIFY_AUTO)
        settings->stratify = STRATIFY_TRUE;
    stage_resolve(self->stage, "stratify", "%s", settings->stratify == STRATIFY_TRUE ? "true" : "false");
    return true;
}

/* By a record's `label` less 1. Among several classes the rarest counts, since it has the most to lose; records without
 * any are a stratum after the classes. */
static int32_t *rarest_classes(const data_part *part, size_t classes) {
    const size_t labels = json_array_size(part->input.labels);
    int64_t *uses = ingested_count_labels(&part->input), *records = NEW_ARRAY(int64_t, classes);
    int32_t *rarest = NEW_ARRAY(int32_t, labels);
    float *values = NEW_ARRAY(float, classes);
    for (size_t label = 0; label < labels; label++) {
        part_label_values(part, label, values);
        for (size_t id = 0; id < classes; id++)
            records[id] += values[id] > 0 ? uses[label] : 0;
    }
    for (size_t label = 0; label < labels; label++) {
        part_label_values(part, label, values);
        size_t best = classes;
        for (size_t id = 0; id < classes; id++)
            best = values[id] > 0 && (best == classes || records[id] < records[best]) ? id : best;
        rarest[label] = (int32_t)best;
    }
    free(values);
    free(records);
    free(uses);
    return rarest;
}

static uint8_t *draw(const loader *self, const data_part *part, uint64_t key) {
    const corpus *data = &part->input.corpus;
    const size_t classes = self->classes.names.count;
    int32_t *rarest = part->class_ids ? NULL : rarest_classes(part, classes);
    const int32_t *by_label = part->class_ids ? part->class_ids : rarest;
    int32_t *strata = NEW_ARRAY(int32_t, data->records);
    for (int64_t index = 0; index < data->records; index++)
        strata[index] = by_label[corpus_record_at(data, index).label - 1];
    int64_t sizes[SPLIT_COUNT];
    split_sizes(data, &self->settings.split, sizes);
    uint8_t *splits = strata_draw(strata, data->records, (int32_t)classes + 1, sizes, key);
    free(strata);
    free(rarest);
    return splits;
}

void loader_stratify(const loader *self, data_part *part, data_split split, row_selection *selection) {
    if (self->settings.stratify != STRATIFY_TRUE || !selection->key)
        return;
    if (!part->drawn_splits)
        part->drawn_splits = draw(self, part, selection->key);
    selection->key = hash_bytes(selection->key, part->drawn_splits, (size_t)part->input.corpus.records);
    selection->drawn_splits = part->drawn_splits;
    selection->split = split;
}
