/* Settles a classifier's problem: the model's, that of loader.problem, or what the labels plainly are. */
#include <math.h>

#include "base/hash.h"
#include "loader.h"
#include "stages/loader/cache/ingest.h"

/* Up to so many different numbers may well be a scale of classes, such as half stars. */
enum { MOST_STEPS_OF_A_SCALE = 10, MOST_NUMBERS_AS_NAMES = 20 };
/* Fractions in no more than one of so many records may be mistakes among the ids of classes. */
enum { RECORDS_FOR_A_STRAY_FRACTION = 10 };

static void settle(loader *self, head_problem problem) {
    self->settings.problem = problem;
    if (self->settings.objective == OBJECTIVE_CLASSIFY && !self->is_of_earlier_run)
        stage_resolve(self->stage, "problem", "%s", head_problem_name(problem));
}

static bool reads_synthetic_rows(const loader_settings *settings) {
    bool reads = false;
    for (data_split key = 0; key < SPLIT_COUNT; key++)
        reads |= sources_are_synthetic(&settings->sources[key]);
    return reads;
}

static bool names_other_classes(const loader_settings *settings, const json_t *of_head) {
    const text_list *typed = &settings->classes;
    const int64_t counted = settings_class_count(settings);
    if (counted)
        return counted != (int64_t)json_array_size(of_head);
    bool differ = typed->count && typed->count != json_array_size(of_head);
    for (size_t id = 0; id < typed->count; id++)
        differ |= !text_equal(typed->items[id], json_string_value(json_array_get(of_head, id)));
    return differ;
}

/* Only the settings can ask for a new head, and never the labels, of which one may be misspelt. A head of several
 * outputs that states no problem is one for classes. */
static bool asks_for_new_head(const loader *self, const json_t *model) {
    const json_t *classes = json_object_get(model, "classes");
    const head_problem typed = self->settings.problem, stated = head_problem_of_name(json_get_text(model, "problem"));
    const bool is_other_problem =
        stated ? typed && typed != stated : typed == HEAD_REGRESSION && json_array_size(classes) > 1;
    return classes && !stage_command_is(self->stage, "eval") &&
           (is_other_problem || names_other_classes(&self->settings, classes));
}

bool loader_take_known_problem(loader *self, error *err) {
    const loader_settings *settings = &self->settings;
    stage *owner = self->stage;
    const json_t *model = stage_fact(owner, "model");
    if (settings->objective != OBJECTIVE_CLASSIFY) {
        if (settings->objective == OBJECTIVE_IMAGE)
            settle(self, HEAD_SINGLE_LABEL);
        return true;
    }
    self->is_of_earlier_run = (stage_trained_with(owner, "data") || stage_trained_with(owner, "source")) &&
                              !stage_trained_with(owner, "problem");
    self->leaves_head = asks_for_new_head(self, model);
    const bool names_one_number = settings->classes.count == 1 && settings_class_count(settings) <= 1;
    if (self->leaves_head && (settings->problem || !names_one_number)) /* else it stays a regression */
        model = NULL;
    head_problem known = head_problem_of_name(json_get_text(model, "problem"));
    if (!known)
        known =
            self->is_of_earlier_run ? HEAD_SINGLE_LABEL : head_problem_of_name(stage_trained_with(owner, "problem"));
    const head_problem typed = settings->problem;
    if (typed && known && typed != known)
        return fail_key(err, "problem", "is %s, and the model's head was trained for %s", head_problem_name(typed),
                        head_problem_name(known));
    head_problem problem = typed ? typed : known;
    if (!problem && json_array_size(json_object_get(model, "classes")) == 1) /* as in transformers */
        problem = HEAD_REGRESSION;
    if (!problem && (settings->source || reads_synthetic_rows(settings))) /* there are no labels to survey */
        problem = HEAD_SINGLE_LABEL;
    if (head_problem_has_values(problem) && reads_synthetic_rows(settings))
        return fail_key(err, "problem", "is %s, and synthetic rows have only single labels",
                        head_problem_name(problem));
    if (problem)
        settle(self, problem);
    return true;
}

/* Of the different labels. A json_t is the note of the first such label, or NULL. */
typedef struct {
    json_t *notes; /* by label */
    const json_t *first, *list, *single, *word, *fraction;
    int64_t records, fraction_records;
    size_t width; /* of the lists, if they all have the same */
    bool widths_differ, has_no_flags, has_no_one_hot, lacks_point, has_other_negatives;
    double least, greatest;
} label_statistics;

static const char *label_of(const json_t *note) {
    return json_get_text(note, "label");
}

static void keep_first(const json_t **first, bool is_such, const json_t *note) {
    *first = !*first && is_such ? note : *first;
}

static void add_label(label_statistics *seen, const json_t *note, int64_t records) {
    const char *label = label_of(note);
    text_list items = label_items(label);
    json_object_set(seen->notes, label, (json_t *)note);
    seen->width = seen->first ? seen->width : items.count;
    seen->widths_differ |= items.count != seen->width;
    seen->has_no_flags |= label_count_ones(&items) < 0;
    seen->has_no_one_hot |= label_count_ones(&items) != 1;
    keep_first(&seen->first, true, note);
    keep_first(label_is_list(label) ? &seen->list : &seen->single, true, note);
    bool has_fraction = false;
    EACH (item, &items) {
        const double value = label_value(*item);
        keep_first(&seen->word, isnan(value), note);
        has_fraction |= fabs(value - floor(value)) > 0;
        seen->has_other_negatives |= value < 0 && value != -1;
        seen->least = fmin(seen->least, value);
        seen->greatest = fmax(seen->greatest, value);
    }
    keep_first(&seen->fraction, has_fraction, note);
    seen->records += records;
    seen->fraction_records += has_fraction ? records : 0;
    text_list_free(&items);
}

static void add_input(label_statistics *seen, const ingested *input) {
    int64_t *records = ingested_count_labels(input);
    seen->lacks_point |= (input->traits & TRAIT_LABEL_WITHOUT_POINT) != 0;
    for (size_t index = 0; index < json_array_size(input->labels); index++)
        add_label(seen, json_array_get(input->labels, index), records[index]);
    free(records);
}

static bool ask(const json_t *note, const char *doubt, const char *choices, error *err) {
    const char *label = label_of(note), *quote = label_is_list(label) || !isnan(label_value(label)) ? "" : "\"";
    return fail_key(err, "problem", "%s: the label %s%s%s %s; set %s", ingested_note_place(note).text, quote,
                    label_shown(label).text, quote, doubt, choices);
}

#define ONE_OR_SEVERAL                                                                                              \
    "loader.problem=single_label if a record has just one class, or loader.problem=multi_label if it may have any " \
    "number"
#define NUMBERS_OR_CLASSES \
    "loader.problem=regression to predict a number, or loader.problem=single_label if each is a class"

static bool judge_lists(const label_statistics *seen, head_problem *out, error *err) {
    *out = HEAD_MULTI_LABEL;
    if (seen->single)
        return ask(seen->list,
                   path_format("is a list, and that of %s is not", ingested_note_place(seen->single).text).text,
                   ONE_OR_SEVERAL, err);
    if (seen->fraction && !seen->word)
        return ask(seen->fraction, "has a fraction, so it lists no classes",
                   "loader.problem=regression to predict each of its numbers", err);
    if (seen->widths_differ || !seen->width)
        return true;
    if (seen->width == 1 || !seen->has_no_one_hot)
        return ask(seen->list, "names one class, as does every list", ONE_OR_SEVERAL, err);
    return seen->word || !seen->has_no_flags ||
           ask(seen->list, "has as many numbers as every list",
               "loader.problem=multi_label if they are ids of classes, or loader.problem=regression to predict each",
               err);
}

static bool judge_numbers(const label_statistics *seen, head_problem *out, error *err) {
    const int64_t count = (int64_t)json_object_size(seen->notes);
    if (seen->fraction && (seen->word || count < 3 || (count <= MOST_STEPS_OF_A_SCALE && 2 * count <= seen->records)))
        return ask(seen->fraction, "is no whole number",
                   "loader.problem=regression to predict a number; or, if it names a class, list them all in "
                   "loader.classes",
                   err);
    if (seen->fraction && seen->fraction_records <= MAX(seen->records / RECORDS_FOR_A_STRAY_FRACTION, 1))
        return ask(
            seen->fraction,
            path_format("has a fraction, and %s of the %s labels have none",
                        figure_count(seen->records - seen->fraction_records).text, figure_count(seen->records).text)
                .text,
            "loader.problem=regression to predict a number; or, if the labels are classes, correct the fractions, "
            "or leave them out with loader.problem=single_label loader.on_bad_record=skip",
            err);
    if (seen->fraction && seen->least == -1 && !seen->has_other_negatives)
        return ask(json_object_get(seen->notes, "-1") ? json_object_get(seen->notes, "-1") : seen->first,
                   "is the only negative one, and often marks a record that has none",
                   "loader.problem=regression if it is a number to predict, or else take those records out", err);
    *out = seen->fraction ? HEAD_REGRESSION : HEAD_SINGLE_LABEL;
    if (seen->fraction || seen->word)
        return true;
    if (!seen->lacks_point && count > 2)
        return ask(seen->first, "is whole and has a decimal point, as all have", NUMBERS_OR_CLASSES, err);
    const bool are_ids = seen->least <= 1 && seen->greatest < 2 * (double)count;
    if (count > MOST_NUMBERS_AS_NAMES && !are_ids)
        return ask(seen->first,
                   path_format("is one of %s whole numbers from %.0f to %.0f", figure_count(count).text, seen->least,
                               seen->greatest)
                       .text,
                   NUMBERS_OR_CLASSES, err);
    return !seen->has_other_negatives ||
           ask(seen->first, "is among negative numbers",
               "loader.problem=regression to predict a number; or, if they name classes, list them all in "
               "loader.classes",
               err);
}

/* Such as "delay, dirt", where a piece is a class, a label, or a piece of another label. */
static const json_t *find_joined(const label_statistics *seen, const class_list *known) {
    json_t *owners = json_object(), *note;
    const json_t *found = NULL;
    const char *label;
    json_object_foreach (seen->notes, label, note) {
        text_list pieces = found || classes_find(known, label) >= 0 ? (text_list){0} : label_pieces(label);
        EACH (piece, &pieces) {
            const json_t *owner = json_object_get(owners, *piece);
            keep_first(&found,
                       **piece &&
                           (known->names.count ? classes_find_name(known, *piece) >= 0
                                               : json_object_get(seen->notes, *piece) || (owner && owner != note)),
                       note);
            json_object_set(owners, *piece, note);
        }
        text_list_free(&pieces);
    }
    json_decref(owners);
    return found;
}

static bool judge(const loader *self, const label_statistics *seen, head_problem *out, error *err) {
    if (seen->list)
        return judge_lists(seen, out, err);
    const json_t *joined = find_joined(seen, &self->classes);
    if (joined)
        return ask(joined, "may be a list of labels",
                   "loader.problem=multi_label if it is, or loader.problem=single_label if it is a class of its own",
                   err);
    *out = HEAD_SINGLE_LABEL;
    return !seen->first || self->classes.names.count || self->settings.classes.count || judge_numbers(seen, out, err);
}

typedef VECTOR(ingested) input_list;

static void inputs_free(input_list *inputs) {
    EACH (input, inputs)
        ingest_release(input);
    free(inputs->items);
    *inputs = (input_list){0};
}

static bool read_as(const loader *self, data_split key, head_problem problem, input_list *out, error *err) {
    ingest_settings how = {loader_parse_rules(self), loader_cache_folder(self), (int)self->settings.workers,
                           self->stage};
    how.rules.fields.problem = problem;
    EACH (part, &self->parts[key]) {
        PUSH(out, (ingested){0});
        if (!ingest_notes(&how, &part->sources, &out->items[out->count - 1], err))
            return false;
    }
    return true;
}

/* Single labels are tried first, so that the usual data is tokenized only once. Labels that were refused or skipped, or
 * that were lists, may be those of another problem. */
static bool read_labels(const loader *self, data_split key, input_list *out, error *err) {
    const bool is_read = read_as(self, key, HEAD_SINGLE_LABEL, out, err);
    bool may_be_other = !is_read && err->kind == ERR_INPUT;
    EACH (input, out)
        may_be_other |= input->bad_record_count > 0 || (input->traits & TRAIT_LABEL_LIST);
    if (!may_be_other)
        return is_read;
    inputs_free(out);
    return read_as(self, key, HEAD_UNSETTLED, out, err);
}

bool loader_find_problem(loader *self, data_split key, error *err) {
    if (self->settings.objective != OBJECTIVE_CLASSIFY || self->settings.problem)
        return true;
    input_list inputs = {0};
    label_statistics seen = {json_object(), .least = INFINITY, .greatest = -INFINITY};
    head_problem problem = HEAD_UNSETTLED;
    bool ok = read_labels(self, key, &inputs, err) || blame(err, split_keys[key]);
    for (size_t i = 0; ok && i < inputs.count; i++)
        add_input(&seen, &inputs.items[i]);
    ok = ok && judge(self, &seen, &problem, err);
    json_decref(seen.notes);
    inputs_free(&inputs);
    if (ok)
        settle(self, problem);
    return ok;
}

/* The earlier rules must give the fingerprint of the parent's data. A source has none that tells. */
static bool has_parents_data(const loader *self) {
    if (self->settings.source)
        return stage_trained_with(self->stage, "source");
    if (sources_are_synthetic(&self->settings.sources[SPLIT_TRAIN]))
        return false;
    input_list inputs = {0};
    part_list parts = {0};
    const bool is_read = read_as(self, SPLIT_TRAIN, HEAD_SINGLE_LABEL, &inputs, &(error){0});
    EACH (input, &inputs)
        PUSH(&parts, (data_part){.input = *input});
    const bool has =
        is_read && text_equal(stage_trained_with(self->stage, "data"), hash_hex(parts_fingerprint(&parts)).text);
    free(parts.items);
    inputs_free(&inputs);
    return has;
}

void loader_settle_reading(loader *self) {
    if (!self->is_of_earlier_run || !json_get_flag(stage_fact(self->stage, "start"), "branch") ||
        has_parents_data(self))
        return;
    self->is_of_earlier_run = false;
    settle(self, self->settings.problem);
}
