#include "ingest.h"

#include "base/hash.h"
#include "base/system/stamp.h"
#include "sources.h"
#include "stages/loader/files/file_choice.h"
#include "stages/loader/files/file_names.h"
#include "wire/events.h"

/* Past the named ones, at most one in so many is skipped. More is a fault of the whole set. */
enum { IMAGES_FOR_A_BAD_ONE = 10 };
/* Loose files are surveyed about a folder at a time, so that mending one does not cost a survey of all. */
enum { FEWEST_SURVEYED = 256, MOST_SURVEYED = 4096 };

typedef struct {
    const image_ingest_settings *settings;
    image_sources sources;
    VECTOR(corpus_record) records;
    json_t *label_numbers; /* from a label's text to a record's `label` */
    image_set *images;
    ingested *out;
} gathering;

static json_t *note_of(const gathering *self, corpus_record record, const char *key, const char *text) {
    return json_build("{so sI so}", "file", json_text(self->out->paths.items[record.file]), "line", record.line, key,
                      json_text(text));
}

static bool note_bad_image(gathering *self, corpus_record record, const char *cause, error *err) {
    if (!self->settings->skips_bad_records)
        return fail(err, ERR_INPUT, "%s: %s; loader.on_bad_record=skip would pass over it",
                    ingested_record_place(self->out, record).text, cause);
    if (self->out->bad_record_count++ < NOTED_BAD_RECORDS)
        json_array_append_new(self->out->bad_records, note_of(self, record, "cause", cause));
    return true;
}

static void ignore(const gathering *self, const char *place, const char *cause) {
    json_object_set_new_nocheck(self->settings->ignored, place, json_text(cause));
}

static bool add_image(gathering *self, corpus_record record, image_place place, const char *label, error *err) {
    json_t *labels = self->out->labels;
    record.label = (int32_t)json_get_integer(self->label_numbers, label, 0);
    if (!record.label) {
        if (json_array_size(labels) == MOST_CLASSES)
            return fail(err, ERR_INPUT, "%s: there are more than %d classes", self->out->paths.items[record.file],
                        MOST_CLASSES);
        json_array_append_new(labels, note_of(self, record, "label", label));
        record.label = (int32_t)json_array_size(labels);
        json_object_set_new_nocheck(self->label_numbers, label, json_integer(record.label));
    }
    PUSH(&self->records, record);
    PUSH(&self->images->places, place);
    return true;
}

/* How many files from `first` on are surveyed together. */
static size_t count_loose_files(const image_sources *sources, size_t first) {
    const image_source *files = sources->files.items + first;
    size_t count = 1;
    while (count < MIN(sources->files.count - first, MOST_SURVEYED) && files[count].kind == HOLDS_ONE_IMAGE &&
           (count < FEWEST_SURVEYED || text_equal(files[count].label, files[count - 1].label)))
        count++;
    return count;
}

static bool add_loose_files(gathering *self, size_t first, size_t count, error *err) {
    image_survey survey = {0};
    bool ok = survey_files(&self->settings->survey, self->out->paths.items + first, count, &survey, err);
    for (size_t i = 0; ok && i < MIN(count, survey.images.count); i++) {
        const surveyed_image *image = &survey.images.items[i];
        const corpus_record record = {.file = (int32_t)(first + i)};
        ok = image->fault ? note_bad_image(self, record, survey_text(&survey, image->fault), err)
                          : add_image(self, record, image->place, self->sources.files.items[first + i].label, err);
    }
    self->out->labels_are_names = true;
    survey_free(&survey);
    return ok;
}

/* A tar may hold the folders of several splits. The split that `key` then reads of it, or else NAMES_NO_SPLIT. */
static int choose_members(const image_survey *survey, data_split key) {
    bool has[SPLIT_COUNT + 1] = {0};
    EACH (image, &survey->images)
        has[name_split_of_image(survey_text(survey, image->name))] = true;
    const int named = held_out_choice(key == SPLIT_TRAIN ? SPLIT_VALID : key, has);
    if (named == NAMES_NO_SPLIT || (key == SPLIT_TRAIN && !has[SPLIT_TRAIN] && !has[NAMES_NO_SPLIT]))
        return NAMES_NO_SPLIT;
    return key == SPLIT_TRAIN ? SPLIT_TRAIN : named;
}

static bool is_chosen(const image_survey *survey, const surveyed_image *image, int chosen) {
    const int split = name_split_of_image(survey_text(survey, image->name));
    return chosen == NAMES_NO_SPLIT || split == chosen || (chosen == SPLIT_TRAIN && split == NAMES_NO_SPLIT);
}

static bool is_read_by(const part_list *parts, const char *path) {
    const uint64_t identity = stamp_identity(path);
    EACH (part, parts)
        EACH (source, &part->sources)
            EACH (other, &source->paths)
                if (stamp_identity(*other) == identity)
                    return true;
    return false;
}

static bool has_split(const image_survey *survey, int split) {
    EACH (image, &survey->images) {
        const char *name = survey_text(survey, image->name);
        if (name_split_of_image(name) == split && !name_is_of_train_and_valid(path_folder(name).text))
            return true;
    }
    return false;
}

static bool add_tar(gathering *self, size_t file, error *err) {
    image_survey survey = {0};
    bool ok = survey_tar(&self->settings->survey, self->out->paths.items[file], &survey, err);
    const int chosen = choose_members(&survey, self->settings->key);
    if (ok && chosen != NAMES_NO_SPLIT && chosen != (int)self->settings->key &&
        is_read_by(&self->settings->parts[chosen], self->out->paths.items[file]))
        ok = refuse_shared_split(self->settings->key, self->out->paths.items[file], err);
    /* As among files, trainval is trained on only for want of train, and if its validation images can be left out. */
    const bool takes_both = chosen == SPLIT_TRAIN && !has_split(&survey, SPLIT_TRAIN) &&
                            (!has_split(&survey, SPLIT_VALID) ||
                             is_read_by(&self->settings->parts[SPLIT_VALID], self->out->paths.items[file]));
    for (size_t i = 0; ok && i < survey.images.count; i++) {
        const surveyed_image *image = &survey.images.items[i];
        const file_path folder = path_folder(survey_text(&survey, image->name));
        const bool holds_both = chosen != NAMES_NO_SPLIT && name_is_of_train_and_valid(folder.text);
        if (holds_both ? !takes_both : !is_chosen(&survey, image, chosen)) {
            if (chosen == SPLIT_TRAIN)
                ignore(self, path_format("%s:%s", self->out->paths.items[file], folder.text).text,
                       "its name says that it is held out, so it is not trained on");
            continue;
        }
        const corpus_record record = {.line = (int64_t)i + 1, .file = (int32_t)file};
        const char *name = survey_text(&survey, image->name), *fault = survey_text(&survey, image->fault);
        ok = fault ? note_bad_image(self, record, path_format("%s: %s", name, fault).text, err)
                   : add_image(self, record, image->place, survey_text(&survey, image->label), err);
        self->out->labels_are_names |= image->label_is_folder != 0;
    }
    survey_free(&survey);
    return ok;
}

static bool add_idx(gathering *self, size_t file, error *err) {
    idx_set *set = NEW(idx_set);
    self->images->idx.items[file] = set;
    bool ok = idx_read(self->out->paths.items[file], set, err);
    for (int64_t i = 0; ok && i < set->count; i++) {
        const image_raster image = idx_image(set, i);
        const size_t bytes = (size_t)image.width * (size_t)image.height * (size_t)image.channels;
        ok = add_image(self, (corpus_record){.line = i + 1, .file = (int32_t)file},
                       (image_place){.hash = hash_bytes((uint64_t)image.width, image.pixels, bytes)},
                       figure_count(set->labels[i]).text, err);
    }
    return ok;
}

static bool add_files(gathering *self, error *err) {
    EACH (source, &self->sources.files) {
        PUSH(&self->out->paths, source->path);
        PUSH(&self->images->idx, NULL);
    }
    bool ok = true;
    for (size_t file = 0, count; ok && file < self->sources.files.count; file += count) {
        const image_source *source = &self->sources.files.items[file];
        count = source->kind == HOLDS_ONE_IMAGE ? count_loose_files(&self->sources, file) : 1;
        stage_progress(self->settings->stage, 0, "checking images: file %s of %s, %s",
                       figure_count((int64_t)file + 1).text, figure_count((int64_t)self->sources.files.count).text,
                       source->path);
        ok = source->kind == HOLDS_TAR   ? add_tar(self, file, err)
             : source->kind == HOLDS_IDX ? add_idx(self, file, err)
                                         : add_loose_files(self, file, count, err);
    }
    return ok;
}

static const char *label_at(const json_t *labels, size_t index) {
    return json_get_text(json_array_get(labels, index), "label");
}

static bool note_unknown_class(gathering *self, corpus_record record, error *err) {
    json_t *text = json_object_get(json_array_get(self->out->labels, (size_t)record.label - 1), "label");
    char *label = NULL;
    error cause;
    CHECK(!label_read((field){.name = "label", .value = text}, self->settings->classes, &label, &cause));
    free(label);
    return note_bad_image(self, record, cause.text, err);
}

static bool drop_unknown_classes(gathering *self, error *err) {
    json_t *labels = self->out->labels, *known = json_array();
    int32_t *numbers = NEW_ARRAY(int32_t, json_array_size(labels) + 1); /* a record's new `label` by its old, or 0 */
    for (size_t i = 0; i < json_array_size(labels); i++) {
        if (classes_find_name(self->settings->classes, label_at(labels, i)) < 0)
            continue;
        json_array_append(known, json_array_get(labels, i));
        numbers[i + 1] = (int32_t)json_array_size(known);
    }
    size_t kept = 0;
    bool ok = true;
    for (size_t i = 0; ok && i < self->records.count; i++) {
        const corpus_record record = self->records.items[i];
        self->records.items[kept] = record;
        self->records.items[kept].label = numbers[record.label];
        self->images->places.items[kept] = self->images->places.items[i];
        kept += numbers[record.label] != 0;
        ok = numbers[record.label] || note_unknown_class(self, record, err);
    }
    self->records.count = self->images->places.count = kept;
    self->out->labels = known;
    json_decref(labels);
    free(numbers);
    return ok;
}

static bool check_share_of_bad(const gathering *self, error *err) {
    const int64_t bad = self->out->bad_record_count, all = bad + (int64_t)self->records.count;
    const json_t *first = json_array_get(self->out->bad_records, 0);
    return bad <= MAX(NOTED_BAD_RECORDS, all / IMAGES_FOR_A_BAD_ONE) ||
           fail(err, ERR_INPUT, "%s of %s images are bad, which is too many to skip; the first is in %s: %s",
                figure_count(bad).text, figure_count(all).text, json_get_text(first, "file"),
                json_get_text(first, "cause"));
}

static void finish(gathering *self) {
    uint64_t fingerprint = hash_text(0, "images");
    for (size_t i = 0; i < self->records.count; i++) {
        corpus_record *record = &self->records.items[i];
        record->start = (int64_t)i;
        fingerprint =
            hash_number(hash_number(fingerprint, self->images->places.items[i].hash), (uint64_t)record->label);
    }
    self->out->corpus = corpus_listed(self->records.items, (int64_t)self->records.count, fingerprint);
    EACH (path, &self->sources.strays)
        ignore(self, *path, "it is no image of a class");
}

bool image_ingest(const image_ingest_settings *settings, const source_list *sources, ingested *out, error *err) {
    gathering self = {settings, .label_numbers = json_object(), .images = NEW(image_set), .out = out};
    *out = (ingested){.bad_records = json_array(), .labels = json_array(), .images = self.images};
    bool ok = image_sources_find(sources, &self.sources, err) && add_files(&self, err) &&
              (!settings->classes->names.count || drop_unknown_classes(&self, err)) && check_share_of_bad(&self, err);
    if (ok)
        finish(&self);
    else
        free(self.records.items);
    image_sources_free(&self.sources);
    json_decref(self.label_numbers);
    return ok;
}
