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

/* ImageNet's folders have WordNet's ids for names, and the models trained on it the words. So to evaluate, a user may
 * list the folders in the order of the model's classes. */
static bool take_folder_names(loader *self) {
    const text_list *typed = &self->settings.classes;
    bool are_others =
        self->settings.objective == OBJECTIVE_IMAGE && typed->count > 1 && typed->count == self->classes.names.count;
    EACH (name, typed)
        are_others = are_others && !classes_have_name(&self->classes, *name);
    for (size_t id = 0; are_others && id < typed->count; id++)
        classes_add_alias(&self->classes, typed->items[id], (int32_t)id);
    return are_others;
}

static bool read_model_classes(const loader *self, class_list *out, error *err) {
    const json_t *of_model = json_object_get(stage_fact(self->stage, "model"), "classes"), *name;
    size_t index;
    json_array_foreach (of_model, index, name) {
        if (!json_is_string(name))
            return fail(err, ERR_INPUT, "the trainer's fact `model`: classes must be a list of names");
        classes_add(out, json_string_value(name)); /* a name that is repeated means its first class */
    }
    return true;
}

static bool take_typed_classes(loader *self, error *err) {
    EACH (typed, &self->settings.classes)
        if (self->settings.classes.count > 1 && !classes_add(&self->classes, *typed))
            return fail_key(err, "classes", "lists %s twice", *typed);
    return true;
}

/* Columns that are named as the classes go to them by name. */
static void order_columns(loader *self) {
    const size_t count = self->label_columns.count;
    if (!count || count != self->classes.names.count)
        return;
    char **by_class = NEW_ARRAY(char *, count);
    size_t matched = 0;
    EACH (column, &self->label_columns) {
        const int32_t id = classes_find_name(&self->classes, *column);
        if (id < 0 || by_class[id])
            break;
        by_class[id] = *column;
        matched++;
    }
    if (matched == count)
        memcpy(self->label_columns.items, by_class, count * sizeof *by_class);
    free(by_class);
}

/* Any others go by position, which is safe only if none of them has a class's name. */
static bool check_columns(const loader *self, error *err) {
    const text_list *columns = &self->label_columns, *names = &self->classes.names;
    if (!columns->count || columns->count != names->count) /* another count is refused with the first record */
        return true;
    bool *has_column = NEW_ARRAY(bool, names->count);
    const char *named = NULL, *lacking = NULL;
    EACH (column, columns) {
        const int32_t id = classes_find_name(&self->classes, *column);
        named = !named && id >= 0 ? *column : named;
        if (id >= 0)
            has_column[id] = true;
    }
    for (size_t id = 0; !lacking && id < names->count; id++)
        lacking = has_column[id] ? NULL : names->items[id];
    free(has_column);
    return !named || !lacking ||
           fail_key(err, "label_field",
                    "the column `%.100s` is named as a class, and none as the class `%.100s`; name every column as its "
                    "class, or else none, and then they are taken in the order of the classes",
                    named, lacking);
}

/* A vision model gets a new head if the classes differ, so its own bind only an evaluation. */
bool loader_take_known_classes(loader *self, error *err) {
    const bool evaluates = stage_command_is(self->stage, "eval");
    if ((evaluates || (self->settings.objective != OBJECTIVE_IMAGE && !self->leaves_head)) &&
        !read_model_classes(self, &self->classes, err))
        return false;
    self->classes.are_of_replaceable_head = self->classes.names.count && !evaluates;
    if (self->classes.names.count ? !take_folder_names(self) && !agrees_with_model(self, err)
                                  : !take_typed_classes(self, err))
        return false;
    order_columns(self);
    return true;
}

static bool adopt_columns(loader *self, error *err) {
    const int64_t counted = settings_class_count(&self->settings);
    if (counted && counted != (int64_t)self->label_columns.count)
        return fail_key(err, "classes", "is %" PRId64 ", and loader.label_field names %zu columns", counted,
                        self->label_columns.count);
    EACH (column, &self->label_columns)
        if (!classes_add(&self->classes, *column))
            return fail_key(err, "label_field", "lists %s twice", *column);
    return true;
}

static void adopt_numbers_to_predict(loader *self, int64_t count) {
    const loader_settings *settings = &self->settings;
    if (settings->classes.count == 1 && !settings_class_count(settings))
        classes_add(&self->classes, settings->classes.items[0]);
    else if (count <= 1)
        classes_add(&self->classes, settings->label_field ? settings->label_field : "score");
    else
        classes_add_numbers(&self->classes, count);
}

bool loader_require_classes(loader *self, error *err) {
    if (self->label_columns.count && !self->is_of_earlier_run)
        return self->classes.names.count ? check_columns(self, err) : adopt_columns(self, err);
    if (!self->classes.names.count && self->settings.problem == HEAD_REGRESSION)
        adopt_numbers_to_predict(self, settings_class_count(&self->settings));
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
    json_t *entries; /* of the items of lists, by item */
} label_survey;

static int64_t entry_number(const json_t *entry) {
    return entry ? label_number(json_get_text(entry, "label")) : -1;
}

static int compare_labels(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void survey_entry(label_survey *seen, const json_t *entry) {
    PUSH(&seen->labels, json_get_text(entry, "label"));
    seen->first_word = !seen->first_word && entry_number(entry) < 0 ? entry : seen->first_word;
    seen->greatest = entry_number(entry) > entry_number(seen->greatest) ? entry : seen->greatest;
}

static void survey_items(label_survey *seen, const json_t *entry) {
    text_list items = label_items(json_get_text(entry, "label"));
    EACH (item, &items) {
        if (json_object_get(seen->entries, *item))
            continue;
        json_t *own = json_copy((json_t *)entry);
        json_object_set_new(own, "label", json_string_nocheck(*item));
        json_object_set_new_nocheck(seen->entries, *item, own);
        survey_entry(seen, own);
    }
    text_list_free(&items);
}

static label_survey survey_labels(const part_list *parts, bool are_lists) {
    label_survey seen = {.entries = json_object()};
    size_t index;
    const json_t *entry;
    EACH (part, parts) {
        seen.are_names |= part->input.labels_are_names;
        json_array_foreach (part->input.labels, index, entry)
            (are_lists ? survey_items : survey_entry)(&seen, entry);
    }
    if (seen.labels.count)
        qsort(seen.labels.items, seen.labels.count, sizeof *seen.labels.items, compare_labels);
    return seen;
}

/* Every character beyond ASCII as its bytes, so that two that look alike can be told apart. */
static file_path spelled_out(const char *label) {
    buffer text = {0};
    for (const char *at = label; *at && text.count < 200; at++)
        buffer_print(&text, (unsigned char)*at < 0x80 ? "%c" : "\\x%02x", (unsigned char)*at);
    const file_path spelled = path_format("%s", text.items ? text.items : "");
    free(text.items);
    return spelled;
}

static bool check_distinct(const label_survey *seen, data_split key, error *err) {
    json_t *by_normal_form = json_object();
    bool ok = true;
    for (size_t i = 0; ok && i < seen->labels.count; i++) {
        const char *label = seen->labels.items[i];
        char *normal_form = label_normal_form(label);
        const char *twin = json_get_text(by_normal_form, normal_form);
        if (twin && !text_equal(twin, label))
            ok = fail_key(err, split_keys[key],
                          "the labels \"%s\" and \"%s\" differ only in %s; list the "
                          "classes in loader.classes, with one of these to make them one class, or with both",
                          spelled_out(twin).text, spelled_out(label).text,
                          label_number(label) >= 0 ? "leading zeros" : "letter case, spaces or Unicode form");
        json_object_set_new_nocheck(by_normal_form, normal_form, json_stringn_nocheck(label, strlen(label)));
        free(normal_form);
    }
    json_decref(by_normal_form);
    return ok;
}

static int compare_numbers(const void *a, const void *b) {
    const int64_t left = label_number(*(const char *const *)a), right = label_number(*(const char *const *)b);
    return (left > right) - (left < right);
}

/* Numbers with gaps, such as 1 to 5, are names and not ids. They are settled as loader.classes, so that a run without
 * that key is known to have been trained with a class for every id. */
static bool adopt_sparse_numbers(loader *self, const label_survey *seen, int64_t counted) {
    const char **labels = NEW_ARRAY(const char *, seen->labels.count);
    size_t count = 0;
    EACH (label, &seen->labels)
        if (!count || !text_equal(*label, labels[count - 1]))
            labels[count++] = *label;
    qsort(labels, count, sizeof *labels, compare_numbers);
    const int64_t greatest = entry_number(seen->greatest);
    const bool adopts = count > 1 && greatest >= (int64_t)count && (!counted || counted == (int64_t)count);
    buffer names = {0};
    for (size_t i = 0; adopts && i < count; i++) {
        classes_add(&self->classes, labels[i]);
        buffer_print(&names, "%s%s", i ? ", " : "", labels[i]);
    }
    if (adopts && !counted)
        stage_resolve(self->stage, "classes", "%s", names.items);
    free(names.items);
    free(labels);
    return adopts;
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
    /* A run that is under way keeps the classes that its head was made for. */
    const json_t *identity = json_object_get(stage_fact(self->stage, "start"), "identity");
    const bool is_free =
        self->settings.objective == OBJECTIVE_CLASSIFY && !json_is_null(json_object_get(identity, "loader.classes"));
    if (is_free && !check_distinct(seen, key, err))
        return false;
    if (is_free && are_ids && self->settings.problem == HEAD_SINGLE_LABEL && adopt_sparse_numbers(self, seen, counted))
        return true;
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
    if (is_free && count > MOST_CLASSES)
        return fail_key(err, split_keys[key], "the labels name %s classes, and a head has at most %s outputs",
                        figure_count(count).text, figure_count(MOST_CLASSES).text);
    if (counted && counted != count)
        return fail_key(err, "classes", "is %" PRId64 ", and the data has %" PRId64 " labels; list the names instead",
                        counted, count);
    return count != 1 || fail_key(err, split_keys[key],
                                  "every record has the label %s, and a classifier needs two; "
                                  "loader.classes lists those that the data lacks",
                                  self->classes.names.items[0]);
}

/* The head fits if it names every label, or if the labels are the ids of as many classes. */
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
    json_decref(head.by_normal_form);
    if (sources_are_synthetic(&self->settings.sources[key]) && !settings_class_count(&self->settings))
        return fail_key(err, "classes", "is needed for synthetic rows, since the model has no classification head");
    return adopt_labels(self, seen, key, err);
}

/* How many flags the labels have, or 0 if they list classes. Only one that repeats a flag, or all together, can tell.
 */
static size_t count_flags(const part_list *parts) {
    size_t index, count = 0;
    bool are_all_two = true;
    const json_t *entry;
    EACH (part, parts)
        json_array_foreach (part->input.labels, index, entry) {
            text_list items = label_items(json_get_text(entry, "label"));
            const int64_t ones = label_count_ones(&items);
            are_all_two = are_all_two && ones >= 0 && items.count == 2;
            if (!count && ones >= 0 && (items.count > 2 || (items.count == 2 && ones != 1)))
                count = items.count;
            text_list_free(&items);
        }
    return count ? count : are_all_two ? 2 : 0;
}

static bool reads_label_columns(const part_list *parts) {
    bool reads = false;
    EACH (part, parts)
        reads |= (part->input.traits & TRAIT_LABEL_COLUMNS) != 0;
    return reads;
}

/* The first label that is a list, or the first that is none; or NULL. */
static const json_t *find_label(const data_part *part, bool is_list) {
    size_t index;
    const json_t *entry;
    json_array_foreach (part->input.labels, index, entry)
        if (label_is_list(json_get_text(entry, "label")) == is_list)
            return entry;
    return NULL;
}

static size_t label_width(const json_t *entry) {
    const char *label = json_get_text(entry, "label");
    text_list items = label ? label_items(label) : (text_list){0};
    const size_t width = items.count;
    text_list_free(&items);
    return width;
}

/* How many flags the single labels have, or 0 if they name their classes. */
static size_t count_one_hot_flags(const part_list *parts) {
    size_t count = 0;
    EACH (part, parts)
        count = count ? count : label_width(find_label(part, true));
    return count;
}

bool loader_find_classes(loader *self, data_split key, error *err) {
    const part_list *parts = &self->parts[key];
    const head_problem problem = self->settings.problem;
    const int64_t counted = settings_class_count(&self->settings);
    if (self->classes.names.count)
        return !reads_label_columns(parts) || check_columns(self, err);
    if (reads_label_columns(parts))
        return adopt_columns(self, err);
    if (problem == HEAD_REGRESSION) {
        adopt_numbers_to_predict(self, counted ? counted
                                               : (int64_t)label_width(json_array_get(parts->items[0].input.labels, 0)));
        return true;
    }
    label_survey seen = survey_labels(parts, problem == HEAD_MULTI_LABEL);
    const size_t flags = !seen.labels.count            ? 0
                         : problem == HEAD_MULTI_LABEL ? count_flags(parts)
                                                       : count_one_hot_flags(parts);
    bool ok = true;
    if (flags)
        classes_add_numbers(&self->classes, counted ? counted : (int64_t)flags);
    else
        ok = settle_classes(self, &seen, key, err);
    if (ok && problem == HEAD_MULTI_LABEL && !self->classes.names.count && parts->items[0].input.corpus.records)
        ok = fail_key(err, split_keys[key], "no record has a label; loader.label_field names another field");
    free(seen.labels.items);
    json_decref(seen.entries);
    return ok;
}

/* Among flags, a list such as [0, 2, 1] would otherwise pass for three ids. */
static bool check_one_form(const data_part *part, error *err) {
    const json_t *flags = NULL, *other = NULL, *entry;
    size_t index;
    json_array_foreach (part->input.labels, index, entry) {
        const char *label = json_get_text(entry, "label");
        const json_t **first = label_has_flags(&part->meaning, label) ? &flags : &other;
        *first = *first || text_equal(label_shown(label).text, "[]") ? *first : entry;
    }
    return !flags || !other ||
           fail(err, ERR_INPUT, "%s: the label %s lists classes, and that of %s has a flag for each class",
                ingested_note_place(other).text, label_shown(json_get_text(other, "label")).text,
                ingested_note_place(flags).text);
}

static bool lists_ids(const loader *self, const data_part *part) {
    const json_t *entry;
    size_t index;
    json_array_foreach (part->input.labels, index, entry)
        if (label_shows_ids(json_get_text(entry, "label"), &self->classes))
            return true;
    return false;
}

/* Each label is checked here, since those of the training data were read before the classes were known. */
static bool check_values(const loader *self, data_part *part, error *err) {
    const json_t *labels = part->input.labels, *entry;
    size_t index;
    part->meaning =
        (label_meaning){self->settings.problem, .classes = &self->classes, .lists_ids = lists_ids(self, part)};
    EACH (trained, &self->parts[SPLIT_TRAIN])
        part->meaning.lists_ids |= lists_ids(self, trained);
    json_array_foreach (labels, index, entry)
        if (!label_values(&part->meaning, json_get_text(entry, "label"), NULL, err))
            return wrap(err, "%s", ingested_note_place(entry).text);
    if (self->settings.problem == HEAD_MULTI_LABEL)
        return check_one_form(part, err);
    const json_t *first = json_array_get(labels, 0);
    return json_array_size(labels) != 1 || part->input.corpus.records == 1 ||
           !text_equal(json_get_text(first, "label"), "-1") ||
           fail(err, ERR_INPUT, "every label of %s is -1, which marks records that have none",
                json_get_text(first, "file"));
}

/* Among single ids, [0, 1] would otherwise pass for two flags. */
static bool check_one_hot_form(const data_part *part, error *err) {
    const json_t *flags = find_label(part, true), *other = find_label(part, false);
    return !flags || !other ||
           fail(err, ERR_INPUT,
                "%s: the label %s has a flag for each class or lists several, and that of %s is one "
                "class; write every label in one way, or set loader.problem=multi_label",
                ingested_note_place(flags).text, label_shown(json_get_text(flags, "label")).text,
                ingested_note_place(other).text);
}

bool loader_number_labels(const loader *self, data_part *part, error *err) {
    size_t index;
    const json_t *entry;
    if (corpus_is_synthetic(&part->input.corpus)) {
        part->input.corpus.synthetic.classes = (int64_t)self->classes.names.count;
        return true;
    }
    if (head_problem_has_values(self->settings.problem))
        return check_values(self, part, err);
    if (!check_one_hot_form(part, err))
        return false;
    part->class_ids = NEW_ARRAY(int32_t, json_array_size(part->input.labels));
    json_array_foreach (part->input.labels, index, entry)
        if (!label_class(&self->classes, json_get_text(entry, "label"), &part->class_ids[index], err))
            return wrap(err, "%s", ingested_note_place(entry).text);
    return true;
}
