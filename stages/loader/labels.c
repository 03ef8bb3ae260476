/* Settles a classifier's classes: the model's, those of loader.classes, or those that the training data holds. */
#include "loader.h"

/* What loader.classes counts; 0 if it lists names, or is unset. */
static int64_t counted_classes(const loader_settings *settings) {
    return settings->classes.count == 1 ? MAX(label_number(settings->classes.items[0]), 0) : 0;
}

bool loader_check_classes(const loader_settings *settings, error *err) {
    int64_t count = counted_classes(settings);
    return settings->classes.count != 1 || (count >= 2 && count <= MOST_CLASSES) ||
           fail_key(err, "classes", "must be a number from 2 to %d, or a list of names", MOST_CLASSES);
}

static bool agrees_with_model(const loader *self, error *err) {
    const text_list *typed = &self->settings.classes, *names = &self->classes.names;
    int64_t count = typed->count == 1 ? counted_classes(&self->settings) : (int64_t)typed->count;
    if (count && count != (int64_t)names->count)
        return fail_key(err, "classes", "has %" PRId64 " classes, and the model's head %zu", count, names->count);
    for (size_t i = 0; typed->count > 1 && i < typed->count; i++)
        if (!text_equal(typed->items[i], names->items[i]))
            return fail_key(err, "classes", "has %s where the model's head has %s", typed->items[i], names->items[i]);
    return true;
}

bool loader_take_known_classes(loader *self, error *err) {
    const json_t *of_model = json_object_get(stage_fact(self->stage, "model"), "classes"), *name;
    size_t index;
    json_array_foreach (of_model, index, name) {
        if (!json_is_string(name))
            return fail(err, ERR_INPUT, "the trainer's fact `model`: classes must be a list of names");
        classes_add(&self->classes, json_string_value(name)); /* of two with one name, the first is meant */
    }
    if (self->classes.names.count)
        return agrees_with_model(self, err);
    EACH (typed, &self->settings.classes)
        if (self->settings.classes.count > 1 && !classes_add(&self->classes, *typed))
            return fail_key(err, "classes", "lists %s twice", *typed);
    return true;
}

bool loader_require_classes(loader *self, error *err) {
    if (!self->classes.names.count)
        classes_add_numbers(&self->classes, counted_classes(&self->settings));
    return self->classes.names.count ||
           fail_key(err, "classes", "is needed with loader.source, since the model has no classification head");
}

typedef struct {
    VECTOR(const char *) labels; /* in byte order; one that several parts have is repeated */
    const json_t *greatest;      /* the entry of the greatest number */
    const json_t *first_word;    /* that of the first label that is no number */
} label_survey;

static int64_t entry_number(const json_t *entry) {
    return entry ? label_number(json_get_text(entry, "label")) : -1;
}

static int compare_labels(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static label_survey survey_labels(const part_list *parts) {
    label_survey seen = {0};
    size_t index;
    const json_t *entry;
    EACH (part, parts) {
        json_array_foreach (part->input.labels, index, entry) {
            PUSH(&seen.labels, json_get_text(entry, "label"));
            seen.first_word = !seen.first_word && entry_number(entry) < 0 ? entry : seen.first_word;
            seen.greatest = entry_number(entry) > entry_number(seen.greatest) ? entry : seen.greatest;
        }
    }
    if (seen.labels.count)
        qsort(seen.labels.items, seen.labels.count, sizeof *seen.labels.items, compare_labels);
    return seen;
}

static bool adopt_labels(loader *self, const label_survey *seen, data_split key, error *err) {
    int64_t counted = counted_classes(&self->settings), greatest = entry_number(seen->greatest);
    bool are_ids = !seen->first_word && greatest < MOST_CLASSES;
    if (seen->first_word && seen->greatest) /* one n/a among 0 and 1 would become a class */
        return fail_key(err, source_keys[key],
                        "%s: the label \"%s\" is no number, and that of %s is; list the classes in loader.classes, "
                        "and any other label is a bad record",
                        loader_note_place(seen->first_word).text, json_get_text(seen->first_word, "label"),
                        loader_note_place(seen->greatest).text);
    if (are_ids && counted && greatest >= counted)
        return fail_key(err, "classes", "%s: the label %" PRId64 " is outside 0 to %" PRId64,
                        loader_note_place(seen->greatest).text, greatest, counted - 1);
    if (are_ids)
        classes_add_numbers(&self->classes, MAX(counted, greatest + 1));
    for (size_t i = 0; !are_ids && i < seen->labels.count; i++)
        if (i == 0 || !text_equal(seen->labels.items[i], seen->labels.items[i - 1]))
            classes_add(&self->classes, seen->labels.items[i]);
    int64_t count = (int64_t)self->classes.names.count;
    if (counted && counted != count)
        return fail_key(err, "classes", "is %" PRId64 ", and the data has %" PRId64 " labels; list the names instead",
                        counted, count);
    return count != 1 || fail_key(err, source_keys[key],
                                  "every record has the label %s, and a classifier needs two; "
                                  "loader.classes lists those that the data lacks",
                                  self->classes.names.items[0]);
}

bool loader_find_classes(loader *self, data_split key, error *err) {
    if (self->classes.names.count)
        return true;
    if (sources_are_synthetic(&self->settings.sources[key]) && !counted_classes(&self->settings))
        return fail_key(err, "classes", "is needed for synthetic rows, since the model has no classification head");
    label_survey seen = survey_labels(&self->parts[key]);
    bool ok = adopt_labels(self, &seen, key, err);
    free(seen.labels.items);
    return ok;
}

void loader_number_labels(const loader *self, data_part *part) {
    size_t index;
    const json_t *entry;
    if (!part->input.corpus.cache) {
        part->input.corpus.synthetic.classes = (int64_t)self->classes.names.count;
        return;
    }
    part->class_ids = NEW_ARRAY(int32_t, json_array_size(part->input.labels));
    json_array_foreach (part->input.labels, index, entry) {
        part->class_ids[index] = classes_find(&self->classes, json_get_text(entry, "label"));
        CHECK(part->class_ids[index] >= 0);
    }
}
