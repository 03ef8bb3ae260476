/* `gradpipe eval --score`: the validation records as prompts. A corpus has only tokens, so a split's records are found
 * by their lines, and read from their files once more. */
#include "prompt.h"
#include "stages/loader/file_formats/file_format.h"
#include "stages/loader/loader.h"
#include "stages/loader/readers/parquet.h"
#include "wire/events.h"
#include "wire/prompts.h"

static struct {
    loader *of;
    prompt_rules rules;
    parse_rules training; /* by which the corpus was made */
    const char *path;
    const part_rows *split; /* NULL if every record is wanted */
    int32_t file;
    int64_t next; /* in the corpus: the first entry that no record has been matched with */
    buffer lines;
    int64_t skipped;
    field_survey survey;
} self;

static bool split_has(const row_set *set, int64_t token) {
    size_t low = 0, high = set->stretches.count; /* the last stretch that starts at or before it */
    while (high - low > 1) {
        const size_t middle = (low + high) / 2;
        *(set->stretches.items[middle].corpus_start <= token ? &low : &high) = middle;
    }
    const stretch *found = &set->stretches.items[low];
    const int64_t stream_end = low + 1 < set->stretches.count ? found[1].stream_start : set->tokens;
    return token >= found->corpus_start && token - found->corpus_start < stream_end - found->stream_start;
}

/* Several records may share a line, and a skipped one among them has no entry. */
static bool was_skipped(const visited_record *found) {
    if (!self.split->part->input.bad_record_count)
        return false;
    parsed_piece scratch = {0};
    parser p = {&self.training, self.rules.encoder, &scratch, .line = found->line};
    const bool is_bad = !record_add(&p, found->record, &(error){0});
    parsed_piece_free(&scratch);
    return is_bad;
}

/* Call it for each record in order. */
static bool is_in_split(const visited_record *found) {
    const corpus *data = self.split->set.data;
    while (self.next < data->records && corpus_record_at(data, self.next).file < self.file)
        self.next++;
    const corpus_record entry = corpus_record_at(data, self.next);
    if (self.next == data->records || entry.file != self.file || entry.line != found->line || was_skipped(found))
        return false;
    bool has_it = false;
    do
        has_it |= split_has(&self.split->set, corpus_record_at(data, self.next).start);
    while (++self.next < data->records && corpus_record_at(data, self.next).earlier_rows);
    return has_it;
}

static bool check_length(const json_t *prompt, error *err) {
    const size_t count = json_array_size(json_object_get(prompt, "ids"));
    return (int64_t)count <= self.of->max_positions ||
           fail(err, ERR_INPUT, "the prompt has %zu tokens, and the model reads at most %" PRId64, count,
                self.of->max_positions);
}

static bool add_record(const visited_record *found, error *err) {
    stage_progress(self.of->stage, 0, "reading the prompts");
    if (self.split && !is_in_split(found))
        return true;
    json_t *prompt = prompt_of_record(&self.rules, found, err);
    if (*found->hopeless && json_get_text(self.of->stage->arguments, "program")) {
        const error plain = *err;
        error_set(err, plain.kind, "%s; the program gets it either way", plain.text);
    }
    const bool ok = prompt && check_length(prompt, err);
    if (ok) {
        const file_path place = path_format("%s:%" PRId64, self.path, found->line);
        json_object_update_new(prompt, json_build("{so sO}", "place", json_text(place.text), "record", found->record));
        json_append(&self.lines, prompt, 0);
        buffer_append(&self.lines, "\n", 1);
    }
    json_decref(prompt);
    return ok;
}

static bool read_file(const char *path, error *err) {
    const parse_rules *rules = &self.rules.parsing;
    const field_rules *fields = self.split ? &self.training.fields : &rules->fields;
    file_reader reader;
    self.path = path;
    bool ok = reader_open(&reader, path, NULL, fields, &rules->files, err) &&
              (reader.next.format->has_fields ||
               fail(err, ERR_INPUT, "%s is running text, and a score needs records that have prompts", path));
    for (file_piece piece = {0}; ok && !piece.last;) {
        if (!(ok = reader_next(&reader, &piece, err)))
            break;
        parsed_piece parsed;
        ok = parse_piece(rules, NULL, path, &piece, &parsed, err) &&
             field_survey_add(&self.survey, &parsed.short_values, path, err);
        self.skipped += (int64_t)json_array_size(parsed.bad_records);
        parsed_piece_free(&parsed);
        file_piece_free(&piece);
    }
    reader_close(&reader);
    return ok;
}

static bool read_split(error *err) {
    self.rules.was_trained_on = true;
    EACH (rows, &self.of->splits[SPLIT_VALID].parts) {
        const text_list *paths = &rows->part->input.paths;
        self.split = rows;
        self.next = 0;
        for (self.file = 0; self.file < (int32_t)paths->count; self.file++)
            if (!read_file(paths->items[self.file], err))
                return blame(err, "data");
    }
    return true;
}

static bool read_named_files(error *err) {
    EACH (part, &self.of->parts[SPLIT_VALID])
        EACH (source, &part->sources)
            EACH (path, &source->paths)
                if (!read_file(*path, err))
                    return blame(err, "valid");
    return field_survey_finish(&self.survey, err) || blame(err, "valid");
}

static bool publish(error *err) {
    segment *own = &stage_port(self.of->stage, "batches")->memory;
    const int64_t bytes = (int64_t)self.lines.count;
    if (!bytes)
        return fail_key(err, "valid", "has no record to score");
    if (!segment_size(own, bytes, err) || !segment_reserve(own, 0, bytes, err))
        return false;
    memcpy(own->base, self.lines.items, self.lines.count);
    free(self.lines.items);
    if (self.skipped)
        event_warn(self.of->stage, "bad records that were skipped, and are not scored: %s",
                   figure_count(self.skipped).text);
    stage_publish(self.of->stage, "data", json_build("{sI}", PROMPTS_BYTES_KEY, bytes));
    return true;
}

bool loader_publish_prompts(loader *of, error *err) {
    if (!of->tokenizer)
        return fail_key(err, "run.tokenizer", "is needed to score answers, and the model has no tokenizer.json");
    self.of = of;
    self.training = loader_parse_rules(of);
    self.rules =
        (prompt_rules){self.training, token_encoder_new(of->tokenizer), .unix_seconds = CHAT_TRAINING_UNIX_SECONDS};
    self.rules.parsing.fields.needs_no_response = true;
    self.rules.parsing.visit = add_record;
    const bool ok = of->settings.sources[SPLIT_VALID].count ? read_named_files(err) : read_split(err);
    parquet_end_helper();
    field_survey_free(&self.survey);
    return ok && publish(err);
}
