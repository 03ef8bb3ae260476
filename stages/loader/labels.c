/* Settles a classifier's classes: the model's, those of loader.classes, or those that the training data holds. */
#include "loader.h"

static bool agrees_with_model(const loader *self, error *err) {
    const text_list *typed = &self->settings.classes, *names = &self->classes.names;
    int64_t count = typed->count == 1 ? settings_class_count(&self->settings) : (int64_t)typed->count;
    if (count && count != (int64_t)names->count)
        return fail_key(err, "classes", "has %" PRId64 " classes, and the model's head %zu", count, names->count);
    for (size_t i = 0; typed->count > 1 && i < typed->count; i++)
        if (!text_equal(typed->items[i], names->items[i]))
            return fail_key(err, "classes", "has %s where the model's head has %s", typed->items[i], names->items[i]);
    return true;
}

static bool read_model_classes(const loader *self, class_list *out, error *err) {
    const json_t *of_model = json_object_get(stage_fact(self->stage, "model"), "classes"), *name;
    size_t index;
    json_array_foreach (of_model, index, name) {
        if (!json_is_string(name))
            return fail(err, ERR_INPUT, "the trainer's fact `model`: classes must be a list of names");
        classes_add(out, json_string_value(name)); /* of two with one name, the first is meant */
    }
    return true;
}

/* A vision model gets a new head if the classes differ, so its own bind only an evaluation. */
bool loader_take_known_classes(loader *self, error *err) {
    if ((self->settings.task != TASK_IMAGE || stage_command_is(self->stage, "eval")) &&
        !read_model_classes(self, &self->classes, err))
        return false;
    if (self->classes.names.count)
        return agrees_with_model(self, err);
    EACH (typed, &self->settings.classes)
        if (self->settings.classes.count > 1 && !classes_add(&self->classes, *typed))
            return fail_key(err, "classes", "lists %s twice", *typed);
    return true;
}

bool loader_require_classes(loader *self, error *err) {
    if (!self->classes.names.count)
        classes_add_numbers(&self->classes, settings_class_count(&self->settings));
    return self->classes.names.count ||
           fail_key(err, "classes", "is needed with loader.source, since the model has no classification head");
}

typedef struct {
    VECTOR(const char *) labels; /* in byte order; one that several parts have is repeated */
    const json_t *greatest;      /* the entry of the greatest number */
    const json_t *first_word;    /* that of the first label that is no number */
    bool are_names;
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
        seen.are_names |= part->input.labels_are_names;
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
    int64_t counted = settings_class_count(&self->settings), greatest = entry_number(seen->greatest);
    bool are_ids = !seen->are_names && !seen->first_word && greatest < MOST_CLASSES;
    if (!seen->are_names && seen->first_word && seen->greatest) /* one n/a among 0 and 1 would become a class */
        return fail_key(err, split_keys[key],
                        "%s: the label \"%s\" is no number, and that of %s is; list the classes in loader.classes, "
                        "and any other label is a bad record",
                        ingested_note_place(seen->first_word).text, json_get_text(seen->first_word, "label"),
                        ingested_note_place(seen->greatest).text);
    if (are_ids && counted && greatest >= counted)
        return fail_key(err, "classes", "%s: the label %" PRId64 " is outside 0 to %" PRId64,
                        ingested_note_place(seen->greatest).text, greatest, counted - 1);
    if (are_ids)
        classes_add_numbers(&self->classes, MAX(counted, greatest + 1));
    for (size_t i = 0; !are_ids && i < seen->labels.count; i++)
        if ((i == 0 || !text_equal(seen->labels.items[i], seen->labels.items[i - 1])) &&
            !classes_add(&self->classes, seen->labels.items[i]))
            return fail_key(err, split_keys[key], "the class \"%s\" is another's name in a second spelling",
                            seen->labels.items[i]);
    int64_t count = (int64_t)self->classes.names.count;
    if (counted && counted != count)
        return fail_key(err, "classes", "is %" PRId64 ", and the data has %" PRId64 " labels; list the names instead",
                        counted, count);
    return count != 1 || fail_key(err, split_keys[key],
                                  "every record has the label %s, and a classifier needs two; "
                                  "loader.classes lists those that the data lacks",
                                  self->classes.names.items[0]);
}

/* It does if it names every label, or if the labels are the ids of as many classes. */
static bool head_fits(const class_list *head, const label_survey *seen, int64_t counted) {
    const int64_t count = (int64_t)head->names.count;
    const bool ids_fit = !seen->first_word && (counted || entry_number(seen->greatest) + 1 == count);
    bool fits = count && (!counted || counted == count);
    EACH (label, &seen->labels)
        fits =
            fits && classes_find_name(head, *label) >= 0 && (ids_fit || head->has_numbers || label_number(*label) < 0);
    return fits;
}

static bool settle_classes(loader *self, const label_survey *seen, data_split key, error *err) {
    class_list head = {0};
    if (!read_model_classes(self, &head, err))
        return false;
    if (head_fits(&head, seen, settings_class_count(&self->settings))) {
        self->classes = head;
        return true;
    }
    text_list_free(&head.names);
    json_decref(head.ids);
    if (sources_are_synthetic(&self->settings.sources[key]) && !settings_class_count(&self->settings))
        return fail_key(err, "classes", "is needed for synthetic rows, since the model has no classification head");
    return adopt_labels(self, seen, key, err);
}

bool loader_find_classes(loader *self, data_split key, error *err) {
    if (self->classes.names.count)
        return true;
    label_survey seen = survey_labels(&self->parts[key]);
    bool ok = settle_classes(self, &seen, key, err);
    free(seen.labels.items);
    return ok;
}

void loader_number_labels(const loader *self, data_part *part) {
    size_t index;
    const json_t *entry;
    if (corpus_is_synthetic(&part->input.corpus)) {
        part->input.corpus.synthetic.classes = (int64_t)self->classes.names.count;
        return;
    }
    part->class_ids = NEW_ARRAY(int32_t, json_array_size(part->input.labels));
    json_array_foreach (part->input.labels, index, entry) {
        part->class_ids[index] =
            (int32_t)json_get_integer(entry, "class", classes_find_name(&self->classes, json_get_text(entry, "label")));
        CHECK(part->class_ids[index] >= 0);
    }
}
