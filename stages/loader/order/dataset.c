/* From the corpora to the rows of each split, and the order of the training rows. */
#include "base/hash.h"
#include "base/pulse.h"
#include "base/system/cores.h"
#include "stages/loader/cache/cache_folder.h"
#include "stages/loader/cache/row_cache.h"
#include "stages/loader/loader.h"
#include "wire/prompts.h"

bool loader_is_endless(const loader *self) {
    return self->source || (sources_are_synthetic(&self->settings.sources[SPLIT_TRAIN]) &&
                            self->settings.synthetic_rows == OPTION_UNSET);
}

static void settle_sizes(loader *self) {
    loader_settings *settings = &self->settings;
    const int64_t usual = MAX(MIN(2048, self->max_positions), 2);
    /* A resumed run has auto as a number, and must still stop at the line of a source that stopped it before. */
    self->seq_len_may_grow = settings->seq_len == OPTION_UNSET || (settings->source && settings->seq_len == usual);
    if (settings->seq_len == OPTION_UNSET)
        settings->seq_len = usual;
    if (settings->workers == OPTION_UNSET)
        settings->workers = cores_for_each(1);
    stage_resolve(self->stage, "workers", "%" PRId64, settings->workers);
}

/* A split has its own files, or is cut from the training data. */
static data_split input_of(const loader *self, data_split split) {
    return self->settings.sources[split].count ? split : SPLIT_TRAIN;
}

static bool refuse_length(const loader *self, const data_part *part, const row_set *set, error *err) {
    if (self->settings.objective == OBJECTIVE_CLASSIFY && self->settings.too_long == TOO_LONG_AUTO)
        return fail_key(err, "too_long",
                        "%s: most of the text lies beyond the model's limit, %" PRId64 " tokens; that holds for %s of "
                        "%s records, and the longest has %" PRId64 ". Set loader.too_long=truncate to classify them by "
                        "their beginnings, or loader.too_long=skip to leave out every text that is too long",
                        part_record_place(part, set->refused.first_record).text, set->seq_len,
                        figure_count(set->refused.count).text, figure_count(set->data->records).text,
                        set->longest_record);
    const bool model_has_room = set->longest_record <= self->max_positions;
    return fail_key(err, "too_long",
                    "%s: the record is longer than %s, %" PRId64 " tokens; %s of %s are, and the longest has %" PRId64
                    ". Set %s%s%sloader.too_long=skip to leave them out, or loader.too_long=truncate to learn them "
                    "without their ends",
                    part_record_place(part, set->refused.first_record).text,
                    set->seq_len == self->max_positions ? "the model's limit" : "loader.seq_len", set->seq_len,
                    figure_count(set->refused.count).text, figure_count(set->data->records).text, set->longest_record,
                    model_has_room ? "loader.seq_len=" : "",
                    model_has_room ? path_format("%" PRId64, set->longest_record).text : "",
                    model_has_room ? " to hold them, " : "");
}

static bool refuse_rows(const loader *self, data_split split, const data_part *part, const row_set *set, error *err) {
    const char *key = split_keys[input_of(self, split)], *source = part->patterns.items[0];
    if (set->refused.count)
        return refuse_length(self, part, set, err);
    if (set->has_targets)
        return true;
    if (set->left_bare.count || set->over_long.count)
        return fail_key(
            err, key, "%s: no record keeps a target within loader.seq_len, %" PRId64 " tokens",
            part_record_place(part, set->left_bare.count ? set->left_bare.first_record : set->over_long.first_record)
                .text,
            set->seq_len);
    const json_t *bad = json_array_get(part->input.bad_records, 0);
    if (!set->data->tokens && bad)
        return fail_key(err, key, "every record is bad; the first is %s: %s", ingested_note_place(bad).text,
                        json_get_text(bad, "cause"));
    if (!set->data->tokens)
        return fail_key(err, key, "%s holds no usable record", source);
    if (input_of(self, split) != split)
        return fail_key(err, "split", "%s is too small for it: no row of the %s split has a target", source,
                        split_names[split]);
    return fail_key(err, key, "%s: no row of the %s split has a target", source, split_names[split]);
}

static row_rules rules_of(const loader *self, bool has_whole_records, bool has_chats) {
    const loader_settings *settings = &self->settings;
    const bool classifies = settings->objective != OBJECTIVE_CAUSAL_LM;
    const bool packs = settings->pack == PACK_AUTO ? !has_whole_records && !classifies : settings->pack == PACK_TRUE;
    /* Where nobody chose a length, nobody asked to lose a text's tail. A classifier loses no target with it, and is
     * usually given the beginning of a long text. */
    const bool is_unasked = settings->too_long == TOO_LONG_AUTO && self->seq_len_may_grow;
    const bool stops = is_unasked && !classifies && !packs;
    return (row_rules){settings->seq_len, packs,     stops ? TOO_LONG_STOP : settings->too_long,
                       classifies,        has_chats, .keeps_most = is_unasked && classifies};
}

static bool add_rows(loader *self, data_split split, bool is_cut, data_part *part, error *err) {
    const loader_settings *settings = &self->settings;
    const corpus *data = &part->input.corpus;
    const row_rules rules = rules_of(self, data->has_whole_records, part->input.has_chats);
    const bool classifies = rules.classifies, packs = rules.pack;
    row_selection selection = is_cut ? selection_of_split(data, &settings->split, split, settings_split_seed(settings),
                                                          packs && !rules.keeps_prompts)
                                     : selection_of_all(data);
    if (is_cut)
        loader_stratify(self, part, split, &selection);
    if (split == SPLIT_TRAIN) {
        selection.held_out_marks = part->held_out_marks;
        selection.held_out_hash = part->held_out_hash;
    }
    bool cuts_tokens = selection.end_token - selection.first_token < data->tokens;
    if (cuts_tokens && !corpus_is_synthetic(data) && (classifies || rules.keeps_prompts)) /* half an example is none */
        return fail_key(err, "split", "%s is too small for it: it has %" PRId64 " records", part->patterns.items[0],
                        data->records);
    row_set set = row_cache_get(self->stage, loader_cache_folder(self).text, data, &selection, &rules);
    split_rows_add(&self->splits[split], part, set);
    self->shape.longest_row = MAX(self->shape.longest_row, set.shape.longest_row);
    self->shape.most_records = MAX(self->shape.most_records, set.shape.most_records);
    self->packs |= split == SPLIT_TRAIN && packs;
    return loader_check_records_left(self, part, &set, err) && refuse_rows(self, split, part, &set, err);
}

/* seq_len = auto holds the longest record that cannot be cut into rows, as far as the model does. */
static bool grow_seq_len(loader *self, data_split key, error *err) {
    if (!self->seq_len_may_grow || self->framing.size || self->settings.source || !self->parts[key].count ||
        sources_are_synthetic(&self->settings.sources[key]) || self->settings.seq_len >= self->max_positions)
        return true;
    if (!loader_read_parts(self, key, err))
        return false;
    EACH (part, &self->parts[key]) {
        const corpus *data = &part->input.corpus;
        const row_rules rules = rules_of(self, data->has_whole_records, part->input.has_chats);
        if (rules.pack && !data->has_whole_records)
            continue;
        for (int64_t index = 0; index < data->records; index++) {
            const corpus_record record = corpus_record_at(data, index);
            const int64_t length = corpus_record_at(data, index + 1).start - record.start;
            if (row_rules_judge(&rules, length, record.first_target) != RECORD_FITS)
                self->settings.seq_len =
                    MAX(self->settings.seq_len, MIN(length, MIN(self->max_positions, MOST_SEQ_LEN)));
            if (index % (1 << 16) == 0)
                pulse();
        }
    }
    return true;
}

static bool make_split(loader *self, data_split split, error *err) {
    const loader_settings *settings = &self->settings;
    bool is_cut = input_of(self, split) == SPLIT_TRAIN && settings->split.count;
    if (is_cut ? (int)split >= settings->split.count || settings->split.items[split] == 0
               : !settings->sources[split].count)
        return true;
    if (!self->parts[input_of(self, split)].count)
        return fail_key(err, "split", "has no loader.data to cut from");
    if (!loader_read_parts(self, input_of(self, split), err))
        return false;
    EACH (part, &self->parts[input_of(self, split)])
        if (!add_rows(self, split, is_cut, part, err))
            return false;
    return true;
}

static void mix_order(row_order *order, const split_rows *train, const int64_t *weights) {
    order_share *shares = NEW_ARRAY(order_share, train->parts.count);
    order->shares = shares;
    order->rows = 0;
    order->name = hash_bytes(order->name, weights, train->parts.count * sizeof *weights);
    for (size_t i = 0; i < train->parts.count; i++) {
        const part_rows *rows = &train->parts.items[i];
        if (weights[i])
            shares[order->share_count++] = (order_share){rows->first_row, rows->set.count, weights[i]};
        order->rows += weights[i] ? rows->set.count : 0;
    }
}

static bool make_order(loader *self, const int64_t *weights, error *err) {
    const loader_settings *settings = &self->settings;
    const split_rows *train = &self->splits[SPLIT_TRAIN];
    loader_settle_batch(self, train->count);
    const int64_t deciding[] = {train->count, train->tokens,  settings->seq_len,
                                self->packs,  settings->seed, settings->shuffle};
    self->order =
        (row_order){train->count,
                    settings->batch,
                    settings->seed,
                    settings->shuffle,
                    settings->drop_last,
                    .name = hash_bytes(parts_fingerprint(&self->parts[SPLIT_TRAIN]), deciding, sizeof deciding)};
    if (settings_split_seed(settings) != settings->seed)
        self->order.name = hash_number(self->order.name, (uint64_t)settings->split_seed);
    if (settings->stratify == STRATIFY_TRUE)
        self->order.name = hash_text(self->order.name, "stratified");
    EACH (rows, &train->parts)
        if (rows->set.held_out.count)
            self->order.name = hash_number(self->order.name, rows->part->held_out_hash);
    if (settings->mix.count)
        mix_order(&self->order, train, weights);
    if (settings->drop_last && self->order.rows < settings->batch)
        return fail_key(err, "drop_last", "leaves nothing: the data has %" PRId64 " rows and a batch %" PRId64,
                        self->order.rows, settings->batch);
    return true;
}

/* A stream cannot be surveyed, so its first usable record decides whether rows are packed. */
static bool open_source(loader *self, error *err) {
    const loader_settings *settings = &self->settings;
    if (settings->objective == OBJECTIVE_CLASSIFY && !loader_require_classes(self, err))
        return false;
    loader_settle_batch(self, INT64_MAX);
    self->source = NEW(source_steps);
    *self->source =
        (source_steps){self->stage,
                       {{settings->source, .patience_seconds = json_get_figure(self->stage->hello, "stall_seconds")},
                        loader_parse_rules(self),
                        .rules = rules_of(self, false, false)},
                       settings->batch,
                       .drop_last = settings->drop_last};
    self->source->rows.parsing.files = (file_rules){.encoding = "UTF-8"}; /* the keys are about files */
    PUSH(&self->files, text_copy(SOURCE_NAME));
    stage_fingerprint(self->stage, "source", 1); /* the cursor has the hash of what it prints */
    bool is_needed = !json_get_flag(stage_fact(self->stage, "start"), "finished");
    if (is_needed && !source_open(self->source, err))
        return false;
    source_rows *rows = &self->source->rows;
    const parsed_piece *first = &rows->record;
    rows->rules = rules_of(self, first->has_whole_records, first->has_chats);
    self->packs = rows->rules.pack;
    self->has_chats = first->has_chats;
    self->shape = (row_shape){settings->seq_len, self->packs ? settings->seq_len : 1};
    rows->cut = self->ending.cut;
    rows->cuts_text = self->packs && !first->has_whole_records;
    return true;
}

static bool make_training_rows(loader *self, error *err) {
    if (self->settings.source)
        return loader_settle_strata(self, err) && open_source(self, err) && make_split(self, SPLIT_VALID, err) &&
               make_split(self, SPLIT_TEST, err) && loader_hold_out_of_source(self, err);
    const part_list *parts = &self->parts[SPLIT_TRAIN];
    if (!parts->count)
        return fail_key(err, "data", "is needed: files, folders or globs to train on, or synthetic; or loader.source");
    int64_t *weights = NEW_ARRAY(int64_t, parts->count);
    bool ok = !self->settings.mix.count || parts_weigh(parts, &self->settings.mix, weights, err) || blame(err, "mix");
    for (data_split key = 0; key < SPLIT_COUNT; key++)
        ok = ok && grow_seq_len(self, key, err);
    ok = ok && loader_settle_split(self, err) && loader_settle_strata(self, err);
    ok = ok && loader_mark_held_out(self, err);
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        ok = ok && make_split(self, split, err);
    ok = ok && loader_check_named_fields(self, err) && make_order(self, weights, err);
    free(weights);
    return ok;
}

static bool make_evaluation_rows(loader *self, error *err) {
    loader_settle_batch(self, INT64_MAX);
    if (prompts_are_wanted(self->stage) && self->settings.sources[SPLIT_VALID].count) /* they may have no answers */
        return true;
    return grow_seq_len(self, input_of(self, SPLIT_VALID), err) && loader_settle_split(self, err) &&
           loader_settle_strata(self, err) && make_split(self, SPLIT_VALID, err) &&
           (self->splits[SPLIT_VALID].count || fail_key(err, "valid", "is needed: add loader.valid=FILE"));
}

/* The paths must fit in one message. They only name a batch's records, so too many are left out. */
static void bound_files(text_list *files) {
    size_t bytes = 0;
    EACH (path, files)
        bytes += strlen(*path);
    if (bytes > MESSAGE_LIMIT_BYTES / 8)
        files->count = 0;
}

bool loader_read_data(loader *self, error *err) {
    settle_sizes(self);
    if (!loader_find_inputs(self, err) ||
        (self->settings.objective != OBJECTIVE_CAUSAL_LM && !loader_take_known_classes(self, err)))
        return false;
    loader_settle_reading(self);
    if (!(stage_command_is(self->stage, "eval") ? make_evaluation_rows(self, err) : make_training_rows(self, err)))
        return false;
    if (!self->framing.size)
        stage_resolve(self->stage, "seq_len", "%" PRId64, self->settings.seq_len);
    if (settings_name_files(&self->settings))
        cache_folder_trim(loader_cache_folder(self).text, self->settings.cache_limit_bytes);
    bound_files(&self->files);
    loader_publish_tokenizer(self);
    return true;
}
