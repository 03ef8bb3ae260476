#include "ingest.h"

#include <math.h>
#include <omp.h>
#include <sys/stat.h>

#include "base/hash.h"
#include "cache_folder.h"
#include "stages/loader/readers/parquet.h"
#include "stages/loader/records/label_text.h"
#include "stamps.h"
#include "token_cache.h"
#include "trust.h"

enum { WAVE_BYTES_A_WORKER = 2 << 20, WAVE_PIECES = 4096 };

typedef struct {
    int32_t file;
    file_piece piece;
    parsed_piece parsed;
    error *failure; /* NULL if it went well */
} job;

/* Pieces are read in waves: one thread reads, all parse, one appends in order. Memory is that of one wave. */
typedef struct {
    const ingest_settings *settings;
    const text_list *paths;
    uint64_t *identities, *contents; /* by file: its stamp, and the hash that was taken after that */
    token_cache_writer *writer;
    token_encoder **encoders; /* by thread */
    VECTOR(job) wave;
    size_t wave_bytes;
    int64_t read_bytes, total_bytes;
    json_t *bad_records;
    int64_t bad_record_count;
    json_t *split_marks, *ignored_fields, *labels;
    json_t *label_numbers; /* from a label's text to a record's `label` */
    int64_t label_bytes;   /* of those texts */
    field_survey survey;
    int named_fields, traits;
    bool has_whole_records, has_chats;
} builder;

static void parse_wave(builder *self) {
    const ingest_settings *settings = self->settings;
#pragma omp parallel for schedule(dynamic) num_threads(settings->workers) if (self->wave.count > 1)
    for (size_t i = 0; i < self->wave.count; i++) {
        job *each = &self->wave.items[i];
        token_encoder **encoder = &self->encoders[omp_get_thread_num()];
        if (!*encoder && settings->rules.tokenizer)
            *encoder = token_encoder_new(settings->rules.tokenizer);
        error err;
        if (!parse_piece(&settings->rules, *encoder, self->paths->items[each->file], &each->piece, &each->parsed, &err))
            each->failure = memcpy(NEW(error), &err, sizeof err);
    }
}

static bool check_room_for_label(const builder *self, const char *text, error *err) {
    const size_t count = json_array_size(self->labels);
    const bool is_list = label_is_list(text);
    const bool is_class =
        self->settings->rules.fields.problem == HEAD_SINGLE_LABEL || (!is_list && isnan(label_value(text)));
    if (is_class && count >= MOST_CLASSES)
        return fail(err, ERR_INPUT, "there are over %s different labels; loader.label_field names another field",
                    figure_count(MOST_CLASSES).text);
    if (count < MOST_LABEL_TEXTS && self->label_bytes <= MOST_LABEL_BYTES)
        return true;
    return fail(err, ERR_INPUT,
                "the loader keeps each different label in memory, and has room for %s of them, or %s; %s, or read the "
                "records through loader.source, which keeps none",
                figure_count(MOST_LABEL_TEXTS).text, figure_bytes(MOST_LABEL_BYTES).text,
                is_list ? "write classes as names or ids in place of flags, round any numbers to fewer digits"
                        : "round the numbers to fewer digits");
}

static bool number_label(builder *self, const char *text, corpus_record *record, error *err) {
    record->label = (int32_t)json_get_integer(self->label_numbers, text, 0);
    if (!record->label) {
        self->label_bytes += (int64_t)strlen(text);
        if (!check_room_for_label(self, text, err))
            return wrap(err, "%s:%" PRId64, self->paths->items[record->file], record->line);
        json_array_append_new(self->labels,
                              json_build("{ss si sI}", "label", text, "file", record->file, "line", record->line));
        record->label = (int32_t)json_array_size(self->labels);
        json_object_set_new(self->label_numbers, text, json_integer(record->label));
    }
    return true;
}

static void note_findings(builder *self, const parsed_piece *parsed, int32_t file) {
    size_t index;
    json_t *bad;
    json_array_foreach (parsed->bad_records, index, bad) {
        json_object_set_new(bad, "file", json_integer(file));
        if (self->bad_record_count++ < NOTED_BAD_RECORDS)
            json_array_append(self->bad_records, bad);
    }
    const char *mark;
    json_t *line;
    json_object_foreach (parsed->split_marks, mark, line)
        if (!json_object_get(self->split_marks, mark))
            json_object_set_new(self->split_marks, mark, json_build("{si sO}", "file", file, "line", line));
    if (parsed->ignored_fields && json_object_size(self->ignored_fields) < MOST_IGNORED_FIELDS)
        json_object_update(self->ignored_fields, parsed->ignored_fields);
    self->named_fields |= parsed->named_fields;
    self->traits |= parsed->traits;
    self->has_whole_records |= parsed->has_whole_records;
    self->has_chats |= parsed->has_chats;
}

static bool append_job(builder *self, const job *done, error *err) {
    if (done->failure) {
        *err = *done->failure;
        return false;
    }
    const parsed_piece *parsed = &done->parsed;
    EACH (record, &parsed->records) {
        record->start += token_cache_written(self->writer);
        record->file = done->file;
        if (parsed->label_texts.count &&
            !number_label(self, parsed->label_texts.items[record - parsed->records.items], record, err))
            return false;
        token_cache_add_record(self->writer, *record);
    }
    note_findings(self, parsed, done->file);
    return field_survey_add(&self->survey, &parsed->short_values, self->paths->items[done->file], err) &&
           token_cache_add_tokens(self->writer, parsed->ids.items, parsed->labels.items, parsed->ids.count, err);
}

static bool finish_wave(builder *self, error *err) {
    parse_wave(self);
    bool ok = true;
    EACH (each, &self->wave) {
        ok = ok && append_job(self, each, err);
        parsed_piece_free(&each->parsed);
        file_piece_free(&each->piece);
        free(each->failure);
    }
    self->wave.count = self->wave_bytes = 0;
    return ok;
}

static int64_t file_bytes(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? info.st_size : 0;
}

/* If the file changed while it was read, its tokens would be kept under the hash of other content. */
static bool check_unchanged(const builder *self, int32_t file, error *err) {
    const char *path = self->paths->items[file];
    uint64_t content;
    if (stamp_identity(path) == self->identities[file])
        return true;
    return hash_file(path, &content, err) &&
           (content == self->contents[file] ||
            fail(err, ERR_INPUT, "%s changed while it was being read; start again once it is complete", path));
}

static bool read_file(builder *self, int32_t file, error *err) {
    file_reader reader;
    const parse_rules *rules = &self->settings->rules;
    bool ok = reader_open(&reader, self->paths->items[file], rules->tokenizer, &rules->fields, &rules->files, err);
    for (file_piece piece = {0}; ok && !piece.last;) {
        ok = reader_next(&reader, &piece, err);
        if (!ok)
            break;
        PUSH(&self->wave, (job){file, .piece = piece});
        self->wave_bytes += piece.weight_bytes;
        if (self->wave_bytes < (size_t)self->settings->workers * WAVE_BYTES_A_WORKER && self->wave.count < WAVE_PIECES)
            continue;
        ok = finish_wave(self, err);
        stage_progress(self->settings->stage, 0, "tokenizing, %" PRId64 "%% of %s",
                       100 * (self->read_bytes + reader_position(&reader)) / MAX(self->total_bytes, 1),
                       figure_bytes(self->total_bytes).text);
    }
    self->read_bytes += file_bytes(self->paths->items[file]);
    reader_close(&reader);
    return ok && check_unchanged(self, file, err);
}

static bool build(builder *self, error *err) {
    self->encoders = NEW_ARRAY(token_encoder *, self->settings->workers);
    self->bad_records = json_array();
    self->split_marks = json_object();
    self->ignored_fields = json_object();
    self->labels = json_array();
    self->label_numbers = json_object();
    EACH (path, self->paths)
        self->total_bytes += file_bytes(*path);
    bool read = true;
    for (size_t file = 0; read && file < self->paths->count; file++)
        read = read_file(self, (int32_t)file, err);
    parquet_end_helper();
    /* Also after a failed read, so that the fault that comes first in the data is the one reported. */
    bool ok = finish_wave(self, err) && read && field_survey_finish(&self->survey, err);
    field_survey_free(&self->survey);
    json_t *notes = json_build("{so sI so so so si si sb}", "bad_records", self->bad_records, "bad_record_count",
                               self->bad_record_count, "split_marks", self->split_marks, "ignored_fields",
                               self->ignored_fields, "labels", self->labels, "named_fields", self->named_fields,
                               "traits", self->traits, "has_chats", self->has_chats);
    ok = ok && token_cache_commit(self->writer, self->has_whole_records, notes, err);
    json_decref(notes);
    json_decref(self->label_numbers);
    for (int i = 0; i < self->settings->workers; i++)
        token_encoder_free(self->encoders[i]);
    free(self->encoders);
    free(self->wave.items);
    return ok;
}

/* The cache file is named after everything that decides its content. */
static bool find_cache_path(builder *self, file_path *out, error *err) {
    const ingest_settings *settings = self->settings;
    const parse_rules *rules = &settings->rules;
    const uint64_t choices[] = {TOKEN_CACHE_VERSION,
                                rules->tokenizer ? tokenizer_fingerprint(rules->tokenizer) : 0,
                                rules->chat ? chat_fingerprint(rules->chat) : 0,
                                (uint64_t)rules->vocabulary,
                                (uint64_t)rules->token_types,
                                rules->skips_bad_records,
                                (uint64_t)rules->files.separator,
                                rules->files.quoting,
                                hash_text(0, rules->files.encoding ? rules->files.encoding : "")};
    uint64_t key = field_rules_hash(hash_bytes(0, choices, sizeof choices), &rules->fields);
    EACH (name, &rules->classes->names)
        key = hash_text(key, *name);
    const text_list *paths = self->paths;
    for (size_t i = 0; i < paths->count; i++)
        self->identities[i] = stamp_identity(paths->items[i]);
    bool ok = stamp_hash_contents(paths->items, paths->count, settings->cache_folder.text, settings->stage,
                                  self->contents, err);
    for (size_t i = 0; i < paths->count; i++)
        key = hash_text(hash_number(key, self->contents[i]), reader_format_name(paths->items[i]));
    *out = cache_entry_path(settings->cache_folder.text, key, ".tokens");
    return ok;
}

/* The cache has a file's index, since its path may differ from run to run. */
static void name_file(const ingested *input, json_t *note) {
    if (note)
        json_object_set_new(note, "file", json_text(input->paths.items[json_get_integer(note, "file", 0)]));
}

static void take_notes(ingested *out, json_t *notes) {
    out->bad_records = json_incref(json_object_get(notes, "bad_records"));
    out->bad_record_count = json_get_integer(notes, "bad_record_count", 0);
    out->split_marks = json_incref(json_object_get(notes, "split_marks"));
    out->ignored_fields = json_incref(json_object_get(notes, "ignored_fields"));
    out->labels = json_incref(json_object_get(notes, "labels"));
    out->named_fields = (int)json_get_integer(notes, "named_fields", 0);
    out->traits = (int)json_get_integer(notes, "traits", 0);
    out->has_chats = json_get_flag(notes, "has_chats");
    json_decref(notes);
    size_t index;
    json_t *note;
    json_array_foreach (out->bad_records, index, note)
        name_file(out, note);
    json_array_foreach (out->labels, index, note)
        name_file(out, note);
    const char *mark;
    json_object_foreach (out->split_marks, mark, note)
        name_file(out, note);
}

/* All that it takes to build one cache file, kept for as long as that is read. */
typedef struct {
    ingest_settings settings;
    class_list classes; /* as they were known at the time */
    text_list paths;
    uint64_t *identities, *contents;
    file_path cache_path;
} recipe;

static builder builder_of(const recipe *how) {
    return (builder){&how->settings, &how->paths, how->identities, .contents = how->contents};
}

static bool open_held(const recipe *how, corpus *out, json_t **notes) {
    stage *owner = how->settings.stage;
    const char *path = how->cache_path.text;
    const bool is_trusted = trust_is_inherited(owner, path);
    if (!cache_entry_hold(path) || !token_cache_open(path, is_trusted, out, notes))
        return false;
    if (!is_trusted)
        cache_entry_touch(path);
    trust_bequeath(owner, path);
    return true;
}

static bool open_or_build(const recipe *how, corpus *out, json_t **notes, error *err) {
    enum { MOST_BUILDS = 2 }; /* another process may trim the cache between a build and the hold on it */
    stage *owner = how->settings.stage;
    for (int builds = 0; !open_held(how, out, notes);) {
        if (builds == MOST_BUILDS)
            return fail(err, ERR_SYSTEM, "the token cache %s cannot be read back", how->cache_path.text);
        builder self = builder_of(how);
        const bool ok =
            token_cache_create(how->cache_path.text, &self.writer, err) && (!self.writer || build(&self, err));
        const bool built = self.writer != NULL;
        token_cache_writer_free(self.writer);
        if (!ok)
            return false;
        builds += built;
        if (!built) {
            stage_progress(owner, 0, "waiting for another run that is tokenizing the same data");
            stage_wait(owner, NULL, -1, 0.1);
        }
    }
    return true;
}

static bool rebuild(void *context, error *err) {
    const recipe *how = context;
    corpus fresh;
    json_t *notes;
    if (!folder_make(how->settings.cache_folder.text, err) || !open_or_build(how, &fresh, &notes, err))
        return false;
    token_cache_close(fresh.cache);
    json_decref(notes);
    stage_progress(how->settings.stage, 0, "dealing rows");
    return true;
}

static void recipe_free(recipe *how) {
    free(how->identities);
    free(how->contents);
    free(how);
}

/* NULL on failure. */
static recipe *open_sources(const ingest_settings *settings, const source_list *sources, ingested *out, error *err) {
    EACH (source, sources)
        EACH (path, &source->paths)
            PUSH(&out->paths, *path);
    recipe *how = NEW(recipe);
    *how = (recipe){*settings, *settings->rules.classes, out->paths, NEW_ARRAY(uint64_t, out->paths.count),
                    .contents = NEW_ARRAY(uint64_t, out->paths.count)};
    how->settings.rules.classes = &how->classes;
    builder finder = builder_of(how);
    json_t *notes;
    if (!find_cache_path(&finder, &how->cache_path, err) || !open_or_build(how, &out->corpus, &notes, err)) {
        recipe_free(how);
        return NULL;
    }
    take_notes(out, notes);
    return how;
}

bool ingest(const ingest_settings *settings, const source_list *sources, ingested *out, error *err) {
    recipe *how = open_sources(settings, sources, out, err);
    if (how)
        token_cache_mend_by(out->corpus.cache, rebuild, how);
    return how != NULL;
}

bool ingest_notes(const ingest_settings *settings, const source_list *sources, ingested *out, error *err) {
    recipe *how = open_sources(settings, sources, out, err);
    if (!how)
        return false;
    recipe_free(how);
    return true;
}

void ingest_release(ingested *input) {
    if (input->corpus.cache)
        token_cache_close(input->corpus.cache);
    free(input->paths.items);
    json_decref(input->bad_records);
    json_decref(input->split_marks);
    json_decref(input->ignored_fields);
    json_decref(input->labels);
}
