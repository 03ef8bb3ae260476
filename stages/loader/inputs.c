/* From the loader's settings to its tokenizer, and to a corpus for each part of the data. */
#include "base/hash.h"
#include "base/random.h"
#include "formats/model_folder.h"
#include "formats/vocab_file.h"
#include "loader.h"
#include "stages/loader/cache/cache_folder.h"
#include "stages/loader/cache/ingest.h"
#include "stages/loader/files/data_files.h"
#include "stages/loader/images/ingest.h"
#include "stages/loader/records/split_marks.h"
#include "wire/events.h"

static bool open_tokenizer(loader *self, error *err) {
    const char *typed = self->settings.tokenizer, *folder = json_get_text(stage_fact(self->stage, "model"), "folder");
    file_path *source = &self->tokenizer_source;
    *source = path_format("%s", folder ? folder : "");
    if (typed && !(model_locate_tokenizer(typed, source, err) && tokenizer_open(source->text, &self->tokenizer, err)))
        return blame(err, "run.tokenizer");
    if (!typed && !self->framing.size && folder && path_exists(vocab_file_or_tokenizer(folder).text) &&
        !tokenizer_open_adapted(folder, json_get_text(stage_fact(self->stage, "model"), "adapter_folder"),
                                &self->tokenizer, err))
        return false;
    if (!loader_add_tokens(self, err))
        return false;
    const tokenizer *words = self->tokenizer;
    /* The fingerprint of data files is that of their ids, so it tells whether a setting matters to this run. */
    stage_fingerprint(self->stage, "run.tokenizer",
                      !words                  ? 0
                      : self->settings.source ? tokenizer_fingerprint(words)
                                              : tokenizer_file_fingerprint(words));
    loader_settle_padding(self);
    if (words)
        chat_open(words, &self->chat, &self->no_chat); /* a failure matters only to chats */
    return true;
}

static json_t *stop_ids(const chat_template *chat) {
    token_list ids = {0};
    chat_add_stop_ids(chat, &ids);
    json_t *list = json_array();
    EACH (id, &ids)
        json_array_append_new(list, json_integer(*id));
    free(ids.items);
    return list;
}

void loader_publish_tokenizer(const loader *self) {
    const tokenizer *words = self->tokenizer;
    const json_t *model = stage_fact(self->stage, "model");
    const char *wrapper = json_get_text(model, "wrapper");
    const int64_t most_tokens = json_get_flag(model, "learns_positions")
                                    ? MIN(self->settings.seq_len, self->max_positions)
                                    : self->settings.seq_len;
    const tokenizer_use use = {wrapper ? wrapper : json_get_text(json_object_get(model, "config"), "model_type"),
                               self->settings.objective == OBJECTIVE_CLASSIFY ? most_tokens : 0, self->ending.pad_id,
                               self->drops_closing, json_get_integer(model, "token_types", 1) > 1};
    json_t *fact = words ? json_build("{so si si}", "files", tokenizer_files(words, &use), "begin_id",
                                      tokenizer_begin_id(words), "end_id", tokenizer_end_id(words))
                         : json_object();
    if (words)
        json_object_set_new(fact, "source", json_text(self->tokenizer_source.text));
    if (self->has_chats)
        json_object_set_new(fact, "has_chats", json_true());
    EACH (token, &self->settings.add_tokens) {
        json_object_update_missing_new(fact, json_build("{s[]}", "add_tokens"));
        json_array_append_new(json_object_get(fact, "add_tokens"), json_string(*token));
    }
    if (words && use.pad_id >= 0)
        json_object_set_new(fact, "pad_id", json_integer(use.pad_id));
    if (words && !self->settings.tokenizer)
        json_object_set_new(fact, "is_own", json_true());
    /* Any later line of a source may be a chat. */
    const bool chats =
        self->has_chats || (self->source && self->chat && self->settings.objective == OBJECTIVE_CAUSAL_LM);
    if (chats && chat_is_default(self->chat))
        json_object_set_new(json_object_get(fact, "files"), "chat_template.jinja",
                            json_build("{so}", "text", json_text(chat_text(self->chat))));
    if (chats && chat_end_id(self->chat) >= 0)
        json_object_set_new(fact, "stop_ids", stop_ids(self->chat));
    stage_publish(self->stage, "tokenizer", fact);
}

file_path loader_cache_folder(const loader *self) {
    return cache_folder_path(self->settings.cache);
}

static int32_t task_index(text_list *tasks, const char *name) {
    EACH (task, tasks)
        if (text_equal(*task, name))
            return (int32_t)(task - tasks->items);
    PUSH(tasks, text_copy(name));
    return (int32_t)tasks->count - 1;
}

/* Once any task is named, sources without a name form a task called after their key: data, valid or test. */
static bool find_parts(loader *self, error *err) {
    bool are_named = false;
    for (data_split key = 0; key < SPLIT_COUNT; key++) {
        if (!parts_find(&self->settings.sources[key], key == SPLIT_TRAIN && self->settings.mix.count, &self->parts[key],
                        err))
            return blame(err, split_keys[key]);
        EACH (part, &self->parts[key])
            are_named |= part->name != NULL;
    }
    if (are_named && self->settings.source)
        self->source_task = task_index(&self->tasks, SOURCE_NAME);
    for (data_split key = 0; are_named && key < SPLIT_COUNT; key++)
        EACH (part, &self->parts[key])
            part->task = task_index(&self->tasks, part->name ? part->name : split_keys[key]);
    return true;
}

/* A fault in loader.mix is reported when the order is made, which only training needs. */
static void mark_never_drawn(loader *self) {
    const part_list *parts = &self->parts[SPLIT_TRAIN];
    int64_t *weights = NEW_ARRAY(int64_t, parts->count + 1);
    if (self->settings.mix.count && parts_weigh(parts, &self->settings.mix, weights, &(error){0}))
        for (size_t i = 0; i < parts->count; i++)
            parts->items[i].is_never_drawn = !weights[i];
    free(weights);
}

static bool find_files(loader *self, error *err) {
    const loader_settings *settings = &self->settings;
    const file_path cache_folder = loader_cache_folder(self);
    const data_files_settings how = {settings, stage_command_is(self->stage, "eval"), cache_folder.text, self->stage};
    if (settings_name_files(settings) && !cache_folder_prepare(settings->cache, err))
        return settings->cache ? blame(err, "cache") : false;
    return data_files_find(&how, self->parts, &self->ignored, err);
}

bool loader_find_inputs(loader *self, error *err) {
    if (!open_tokenizer(self, err) || !find_parts(self, err))
        return false;
    mark_never_drawn(self);
    if (self->settings.label_field && strchr(self->settings.label_field, ','))
        self->label_columns = text_split(self->settings.label_field, ',');
    return find_files(self, err);
}

static bool has_several_parts(const loader *self) {
    return self->tasks.count > 1 || self->parts[SPLIT_TRAIN].count > 1;
}

parse_rules loader_parse_rules(const loader *self) {
    const loader_settings *settings = &self->settings;
    return (parse_rules){
        .tokenizer = self->tokenizer,
        .chat = self->chat,
        .no_chat_cause = self->no_chat.text,
        .fields = {settings->text_field, settings->prompt_field, settings->response_field, settings->reasoning_field,
                   settings->ignore_fields, settings->label_field, settings->objective == OBJECTIVE_CLASSIFY,
                   has_several_parts(self), settings->pair_field, self->label_columns, settings->problem,
                   .is_of_earlier_run = self->is_of_earlier_run},
        .files = {settings->encoding, settings_separator(settings), .quoting = (table_quoting)settings->quoting},
        .classes = &self->classes,
        .vocabulary = self->vocabulary,
        .skips_bad_records = settings->on_bad_record == BAD_RECORD_SKIP,
        .token_types = self->token_types,
    };
}

static bool read_images(loader *self, data_split key, data_part *part, error *err) {
    const file_path cache_folder = loader_cache_folder(self);
    const image_ingest_settings how = {self->stage,
                                       {cache_folder.text, (int)self->settings.workers},
                                       &self->classes,
                                       .key = key,
                                       .parts = self->parts,
                                       .ignored = self->ignored.notable,
                                       .skips_bad_records = self->settings.on_bad_record == BAD_RECORD_SKIP};
    return image_ingest(&how, &part->sources, &part->input, err) || blame(err, split_keys[key]);
}

static bool read_part(loader *self, data_split key, data_part *part, error *err) {
    const loader_settings *settings = &self->settings;
    if (sources_are_synthetic(&settings->sources[key])) {
        int64_t rows = settings->synthetic_rows == OPTION_UNSET ? (INT64_C(1) << 52) / settings->seq_len
                                                                : settings->synthetic_rows;
        part->input.corpus = corpus_synthetic(random_bits(random_key(settings->seed, "synthetic"), key), rows,
                                              settings->seq_len, self->vocabulary);
        PUSH(&part->input.paths, text_copy("synthetic"));
    } else if (settings->objective == OBJECTIVE_IMAGE) {
        if (!read_images(self, key, part, err))
            return false;
    } else {
        const ingest_settings how = {loader_parse_rules(self), loader_cache_folder(self), (int)settings->workers,
                                     self->stage};
        if (!ingest(&how, &part->sources, &part->input, err) || !split_marks_check(part->input.split_marks, err))
            return blame(err, split_keys[key]);
    }
    part->first_file = (int32_t)self->files.count;
    EACH (path, &part->input.paths)
        PUSH(&self->files, *path);
    self->has_chats |= part->input.has_chats;
    return true;
}

/* The first release had no loader.reasoning_field, so the identity of a run that it started lacks that key. */
static bool was_read_by_earlier_rules(const json_t *identity) {
    return json_object_get(identity, "loader.data") && !json_object_get(identity, "loader.reasoning_field");
}

bool loader_resumes_earlier_reading(const loader *self) {
    const json_t *start = stage_fact(self->stage, "start");
    return !json_get_flag(start, "finished") && !json_get_flag(start, "branch") &&
           was_read_by_earlier_rules(json_object_get(start, "identity"));
}

/* Reads the parts again without the fields among `names`. If that gives the fingerprint `wanted`, `advice` gets the key
 * that does so. */
static bool advise_ignoring(loader *self, data_split key, const char *names, const char *wanted, buffer *advice) {
    ingest_settings how = {loader_parse_rules(self), loader_cache_folder(self), (int)self->settings.workers,
                           self->stage};
    text_list ignored = text_split(names, '|');
    EACH (name, &self->settings.ignore_fields)
        PUSH(&ignored, text_copy(*name));
    how.rules.fields.ignored = ignored;
    part_list again = {0};
    json_t *found = json_object(), *value;
    EACH (name, &self->settings.ignore_fields)
        json_object_set_new(found, *name, json_true());
    bool ok = true;
    const char *name, *lead = "; to resume, set `loader.ignore_fields=";
    EACH (part, &self->parts[key]) {
        data_part read = {0};
        ok = ok && ingest_notes(&how, &part->sources, &read.input, &(error){0});
        json_object_foreach (read.input.ignored_fields, name, value)
            if (field_is_among(name, names))
                json_object_set(found, name, value);
        PUSH(&again, read);
    }
    ok = ok && json_object_size(found) && text_equal(wanted, hash_hex(parts_fingerprint(&again)).text);
    json_object_foreach (ok ? found : NULL, name, value) {
        buffer_print(advice, "%s%s", lead, name);
        lead = ",";
    }
    buffer_print(advice, "%s", ok ? "`" : "");
    json_decref(found);
    EACH (part, &again)
        ingest_release(&part->input);
    free(again.items);
    text_list_free(&ignored);
    return ok;
}

/* Refuses to resume a run of the first release whose rows have changed. The supervisor would say only that the data
 * differs, though the files may be the same: that release passed over a context and masks, and took a record's `text`
 * before its chat. If `is_read` is false, `err` already says why today's rules refuse the files. */
static bool check_same_reading(loader *self, data_split key, bool is_read, error *err) {
    const json_t *identity = json_object_get(stage_fact(self->stage, "start"), "identity");
    const char *before = json_get_text(identity, path_format("loader.%s", split_keys[key]).text);
    if (!before || !was_read_by_earlier_rules(identity) ||
        (is_read ? text_equal(before, hash_hex(parts_fingerprint(&self->parts[key])).text) : err->kind != ERR_INPUT))
        return is_read;
    buffer advice = {0};
    buffer_append(&advice, "", 0);
    const bool can_resume =
        self->settings.objective != OBJECTIVE_IMAGE && !sources_are_synthetic(&self->settings.sources[key]) &&
        (advise_ignoring(self, key, "context|" TARGET_MASK_NAMES, before, &advice) ||
         advise_ignoring(self, key, "context|" TURN_NAMES "|" PROMPT_NAMES "|" RESPONSE_NAMES, before, &advice));
    if (!is_read && can_resume)
        buffer_print(&advice, "; any other run must first settle that at %s", err->text);
    if (is_read || can_resume)
        error_set(err, ERR_INPUT,
                  "cannot resume %s: the rows are not those that it was trained with. An earlier version of gradpipe "
                  "started it, and this one reads some records and files differently%s%s",
                  self->stage->folder, can_resume ? "" : ", or else the files have changed", advice.items);
    free(advice.items);
    return is_read || can_resume ? blame(err, split_keys[key]) : false;
}

bool loader_read_parts(loader *self, data_split key, error *err) {
    part_list *parts = &self->parts[key];
    if (parts->items[0].input.paths.count)
        return true;
    if (!loader_find_problem(self, key, err))
        return false;
    bool is_read = true;
    EACH (part, parts)
        is_read = is_read && read_part(self, key, part, err);
    if (!check_same_reading(self, key, is_read, err))
        return false;
    stage_fingerprint(self->stage, split_keys[key], parts_fingerprint(parts));
    if (self->settings.objective == OBJECTIVE_CAUSAL_LM)
        return true;
    if (!loader_find_classes(self, key, err))
        return false;
    EACH (part, parts)
        if (!loader_number_labels(self, part, err))
            return blame(err, split_keys[key]);
    return true;
}

static const char *first_name(const text_list *names) {
    return names->count ? names->items[0] : NULL;
}

bool loader_check_named_fields(const loader *self, error *err) {
    const loader_settings *settings = &self->settings;
    const struct {
        const char *key, *name;
        named_field which;
    } named[] = {{"text_field", first_name(&settings->text_field), NAMED_TEXT},
                 {"pair_field", first_name(&settings->pair_field), NAMED_PAIR},
                 {"label_field", settings->label_field, NAMED_LABEL},
                 {"prompt_field", first_name(&settings->prompt_field), NAMED_PROMPT},
                 {"response_field", first_name(&settings->response_field), NAMED_RESPONSE},
                 {"reasoning_field", first_name(&settings->reasoning_field), NAMED_REASONING}};
    int found = has_several_parts(self)
                    ? 0
                    : NAMED_TEXT; /* in a single part, a record that lacks the text field is refused as it is read */
    for (data_split key = 0; key < SPLIT_COUNT; key++)
        EACH (part, &self->parts[key])
            found |= part->input.named_fields;
    for (size_t i = 0; i < COUNT(named); i++)
        if (named[i].name && !(found & (int)named[i].which))
            return fail_key(err, named[i].key, "no record is read by a field `%s`", named[i].name);
    return true;
}
