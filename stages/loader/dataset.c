/* From the loader's settings to the rows of each split. */
#include <omp.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/random.h"
#include "formats/model_folder.h"
#include "loader.h"
#include "wire/events.h"

const char *const source_keys[SPLIT_COUNT] = {"data", "valid", "test"};

bool sources_are_synthetic(const text_list *sources) {
    return sources->count == 1 && text_equal(sources->items[0], "synthetic");
}

bool loader_is_endless(const loader *self) {
    return sources_are_synthetic(&self->settings.sources[SPLIT_TRAIN]) && self->settings.synthetic_rows == OPTION_UNSET;
}

static bool open_tokenizer(loader *self, error *err) {
    const char *typed = self->settings.tokenizer, *folder = json_get_text(stage_fact(self->stage, "model"), "folder");
    file_path source;
    if (typed && !(model_locate_tokenizer(typed, &source, err) && tokenizer_open(source.text, &self->tokenizer, err)))
        return blame(err, "run.tokenizer");
    if (!typed && folder && path_exists(path_join(folder, "tokenizer.json").text) &&
        !tokenizer_open(folder, &self->tokenizer, err))
        return false;
    const tokenizer *words = self->tokenizer;
    stage_fingerprint(self->stage, "run.tokenizer", words ? tokenizer_fingerprint(words) : 0);
    stage_publish(self->stage, "tokenizer",
                  words ? json_build("{so si si}", "files", tokenizer_files(words), "begin_id",
                                     tokenizer_begin_id(words), "end_id", tokenizer_end_id(words))
                        : json_object());
    return true;
}

static file_path cache_folder(const loader_settings *settings) {
    const char *shared = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (settings->cache)
        return path_expand(settings->cache);
    if (shared && *shared)
        return path_join(shared, "gradpipe/tokens");
    return home && *home ? path_join(home, ".cache/gradpipe/tokens")
                         : path_format("/tmp/gradpipe-%d-tokens", (int)getuid());
}

static void settle_sizes(loader *self) {
    loader_settings *settings = &self->settings;
    if (settings->seq_len == OPTION_UNSET)
        settings->seq_len = MAX(MIN(2048, self->max_positions), 2);
    if (settings->workers == OPTION_UNSET)
        settings->workers = omp_get_num_procs();
    stage_resolve(self->stage, "seq_len", "%" PRId64, settings->seq_len);
    stage_resolve(self->stage, "workers", "%" PRId64, settings->workers);
}

static bool read_input(loader *self, data_split split, error *err) {
    const loader_settings *settings = &self->settings;
    ingested *input = &self->inputs[split];
    if (sources_are_synthetic(&settings->sources[split])) {
        int64_t rows = settings->synthetic_rows == OPTION_UNSET ? (INT64_C(1) << 52) / settings->seq_len
                                                                : settings->synthetic_rows;
        input->corpus = corpus_synthetic(random_bits(random_key(settings->seed, "synthetic"), split), rows,
                                         settings->seq_len, self->vocabulary);
    } else {
        const ingest_settings how = {
            {self->tokenizer, settings->text_field, self->vocabulary, settings->on_bad_record == BAD_RECORD_SKIP},
            cache_folder(settings),
            (int)settings->workers,
            self->stage};
        if (!ingest(&how, &settings->sources[split], input, err))
            return blame(err, source_keys[split]);
    }
    stage_fingerprint(self->stage, source_keys[split], input->corpus.fingerprint);
    return true;
}

/* A split has its own files, or is cut from the training data. */
static data_split input_of(const loader *self, data_split split) {
    return self->settings.sources[split].count ? split : SPLIT_TRAIN;
}

static file_path record_place(const loader *self, data_split split, int64_t index) {
    const ingested *input = &self->inputs[input_of(self, split)];
    corpus_record record = corpus_record_at(&input->corpus, index);
    return path_format("%s:%" PRId64, input->paths.items[record.file], record.line);
}

static bool refuse_rows(const loader *self, data_split split, error *err) {
    const row_set *set = &self->splits[split];
    const char *key = source_keys[input_of(self, split)],
               *source = self->settings.sources[input_of(self, split)].items[0];
    if (set->over_long.count && self->settings.too_long == TOO_LONG_STOP)
        return fail_key(err, "too_long", "%s: the record is longer than loader.seq_len, %" PRId64 " tokens",
                        record_place(self, split, set->over_long.first_record).text, set->seq_len);
    if (set->has_targets)
        return true;
    if (set->left_bare.count || set->over_long.count)
        return fail_key(
            err, key, "%s: no record keeps a target within loader.seq_len, %" PRId64 " tokens",
            record_place(self, split, set->left_bare.count ? set->left_bare.first_record : set->over_long.first_record)
                .text,
            set->seq_len);
    const json_t *bad = json_array_get(self->inputs[input_of(self, split)].bad_records, 0);
    if (!set->data->tokens && bad)
        return fail_key(err, key, "every record is bad; the first is %s:%" PRId64 ": %s", json_get_text(bad, "file"),
                        json_get_integer(bad, "line", 0), json_get_text(bad, "cause"));
    if (!set->data->tokens)
        return fail_key(err, key, "%s holds no usable record", source);
    if (input_of(self, split) != split)
        return fail_key(err, "split", "%s is too small for it: no row of the %s split has a target", source,
                        split_names[split]);
    return fail_key(err, key, "%s: no row of the %s split has a target", source, split_names[split]);
}

static bool make_split(loader *self, data_split split, error *err) {
    const loader_settings *settings = &self->settings;
    bool is_cut = input_of(self, split) == SPLIT_TRAIN && settings->split.count;
    if (is_cut ? (int)split >= settings->split.count || settings->split.items[split] == 0
               : !settings->sources[split].count)
        return true;
    ingested *input = &self->inputs[input_of(self, split)];
    if (!input->corpus.fingerprint && !read_input(self, input_of(self, split), err))
        return false;
    const corpus *data = &input->corpus;
    const row_rules rules = {settings->seq_len,
                             settings->pack == PACK_AUTO ? !data->has_id_records : settings->pack == PACK_TRUE,
                             settings->too_long};
    row_selection selection =
        is_cut ? selection_of_split(data, &settings->split, split, settings->seed, rules.pack) : selection_of_all(data);
    self->splits[split] = row_set_new(data, &selection, &rules);
    self->longest_row = MAX(self->longest_row, self->splits[split].longest);
    self->packs |= split == SPLIT_TRAIN && rules.pack;
    return refuse_rows(self, split, err);
}

static bool make_order(loader *self, error *err) {
    const loader_settings *settings = &self->settings;
    const row_set *train = &self->splits[SPLIT_TRAIN];
    if (settings->drop_last && train->count < settings->batch)
        return fail_key(err, "drop_last", "leaves nothing: the data has %" PRId64 " rows and a batch %" PRId64,
                        train->count, settings->batch);
    const int64_t deciding[] = {train->count, train->tokens,  settings->seq_len,
                                self->packs,  settings->seed, settings->shuffle};
    self->order = (row_order){train->count,        settings->batch,
                              settings->seed,      settings->shuffle,
                              settings->drop_last, hash_bytes(train->data->fingerprint, deciding, sizeof deciding)};
    return true;
}

bool loader_read_data(loader *self, error *err) {
    settle_sizes(self);
    if (!open_tokenizer(self, err))
        return false;
    if (stage_command_is(self->stage, "eval"))
        return make_split(self, SPLIT_VALID, err) &&
               (self->splits[SPLIT_VALID].count || fail_key(err, "valid", "is needed: add loader.valid=FILE"));
    if (!self->settings.sources[SPLIT_TRAIN].count)
        return fail_key(err, "data", "is needed: files, folders or globs to train on, or synthetic");
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        if (!make_split(self, split, err))
            return false;
    return make_order(self, err);
}

static void report_bad_records(loader *self, const ingested *input) {
    size_t index;
    json_t *bad;
    json_array_foreach (input->bad_records, index, bad)
        event_send(self->stage, "bad_record", json_incref(bad));
    const json_t *first = json_array_get(input->bad_records, 0);
    if (first)
        event_warn(self->stage, "skipped %s bad records; the first is %s:%" PRId64 ": %s",
                   figure_count(input->bad_record_count).text, json_get_text(first, "file"),
                   json_get_integer(first, "line", 0), json_get_text(first, "cause"));
}

static void report_long_records(loader *self, data_split split, record_tally tally, const char *fate) {
    if (tally.count)
        event_warn(self->stage, "%s records of the %s split are longer than %" PRId64 " tokens and %s; the first is %s",
                   figure_count(tally.count).text, split_names[split], self->settings.seq_len, fate,
                   record_place(self, split, tally.first_record).text);
}

void loader_report_losses(loader *self) {
    for (data_split split = 0; split < SPLIT_COUNT; split++) {
        report_bad_records(self, &self->inputs[split]);
        report_long_records(self, split, self->splits[split].over_long,
                            self->settings.too_long == TOO_LONG_SKIP ? "were skipped" : "were truncated");
        report_long_records(self, split, self->splits[split].left_bare,
                            "were dropped, since truncation left them no target");
    }
    if (self->longest_row > self->max_positions)
        event_warn(self->stage,
                   "rows of %" PRId64 " tokens are longer than the %" PRId64 " positions that the model's config gives",
                   self->longest_row, self->max_positions);
}
