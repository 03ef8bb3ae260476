/* What the loader tells of its data: the counts for `gradpipe check`, and warnings of whatever was lost or looks wrong.
 */
#include "loader.h"
#include "wire/events.h"

static int64_t count_held_out(const loader *self) {
    int64_t count = 0;
    EACH (rows, &self->splits[SPLIT_TRAIN].parts)
        count += rows->set.held_out.count;
    return count;
}

/* Over all splits. */
static json_t *count_records(const loader *self) {
    int64_t read = 0, bad = 0, truncated = 0, dropped = 0;
    bool truncates = self->settings.too_long != TOO_LONG_SKIP;
    for (data_split split = 0; split < SPLIT_COUNT; split++) {
        EACH (part, &self->parts[split]) {
            read += part->input.corpus.records;
            bad += part->input.bad_record_count;
        }
        EACH (rows, &self->splits[split].parts) {
            truncated += truncates ? rows->set.over_long.count : 0;
            dropped += rows->set.left_bare.count + (truncates ? 0 : rows->set.over_long.count);
        }
    }
    return json_build("{so sI sI}", "usable_records",
                      loader_is_endless(self) ? json_null()
                                              : json_integer(MAX(read - dropped - count_held_out(self), 0)),
                      "truncated_records", truncated, "dropped_records", dropped + bad);
}

/* For a source, of the lines that have been read. */
static void list_ignored_fields(const loader *self, json_t *report) {
    json_t *all = json_object(), *value;
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        EACH (part, &self->parts[split])
            json_object_update(all, part->input.ignored_fields);
    if (self->source)
        json_object_update(all, self->source->rows.ignored_fields);
    buffer names = {0};
    const char *name;
    json_object_foreach (all, name, value)
        buffer_print(&names, "%s%.100s", names.count ? ", " : "", name);
    if (names.count)
        json_object_set_new(report, "ignored_fields", json_text(names.items));
    free(names.items);
    json_decref(all);
}

static void put_in_terms_of_images(const loader *self, json_t *report) {
    json_object_del(report, "tokens");
    json_object_del(report, "longest_row");
    json_object_del(report, "truncated_records");
    json_object_set(report, "images", json_object_get(report, "usable_records"));
    json_object_del(report, "usable_records");
    json_object_set_new(report, "image_size", json_integer(self->framing.size));
}

/* The files that may hold data come first, since only so many are named. */
static void list_ignored_files(const loader *self, json_t *report) {
    enum { MOST_NAMED = 200 };
    json_t *const kinds[] = {self->ignored.notable, self->ignored.plain}, *named = json_object(), *cause;
    const size_t count = json_object_size(kinds[0]) + json_object_size(kinds[1]);
    const char *path;
    for (size_t i = 0; i < COUNT(kinds); i++)
        json_object_foreach (kinds[i], path, cause) {
            if (json_object_size(named) == MOST_NAMED)
                break;
            json_t *printable = json_text(path);
            json_object_set(named, json_string_value(printable), cause);
            json_decref(printable);
        }
    if (count)
        json_object_update_new(report,
                               json_build("{sI sO}", "ignored_file_count", (int64_t)count, "ignored_files", named));
    json_decref(named);
}

head_texts loader_texts(const loader *self, data_split split) {
    int found = self->source && split == SPLIT_TRAIN ? self->source->rows.record.traits : 0;
    EACH (part, &self->parts[split])
        found |= part->input.traits;
    if (found & TRAIT_PAIR)
        return found & TRAIT_SINGLE_TEXT ? TEXTS_MIXED : TEXTS_PAIR;
    return found & TRAIT_SINGLE_TEXT ? TEXTS_SINGLE : TEXTS_UNKNOWN;
}

static bool has_pairs(const loader *self) {
    bool has = false;
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        has |= loader_texts(self, split) == TEXTS_PAIR || loader_texts(self, split) == TEXTS_MIXED;
    return has;
}

json_t *loader_report(const loader *self, int64_t steps, int64_t micro_batch) {
    const split_rows *splits = self->splits;
    json_t *report = loader_is_endless(self)
                         ? json_build("{sn sn}", "rows", "tokens")
                         : json_build("{sI sI}", "rows", self->order.rows, "tokens", splits[SPLIT_TRAIN].tokens);
    json_object_update_new(report, json_build("{sI sI sI sI sI}", "steps", steps, "micro_batch", micro_batch,
                                              "longest_row", self->shape.longest_row, "valid_rows",
                                              splits[SPLIT_VALID].count, "test_rows", splits[SPLIT_TEST].count));
    json_object_update_new(report, count_records(self));
    if (count_held_out(self))
        json_object_set_new(report, "held_out_duplicates", json_integer(count_held_out(self)));
    for (data_split key = SPLIT_VALID; key < SPLIT_COUNT; key++)
        if (self->is_training_data[key])
            json_object_set_new(report, path_format("%s_is_training_data", split_keys[key]).text, json_true());
    list_ignored_files(self, report);
    list_ignored_fields(self, report);
    if (self->classes.names.count)
        json_object_set_new(report, "classes", json_integer((json_int_t)self->classes.names.count));
    if (self->settings.objective == OBJECTIVE_CLASSIFY)
        json_object_set_new(report, "problem", json_text(head_problem_name(self->settings.problem)));
    if (has_pairs(self))
        json_object_set_new(report, "pairs", json_true());
    if (self->settings.stratify == STRATIFY_TRUE && self->settings.split.count)
        json_object_set_new(report, "stratified", json_true());
    if (self->framing.size)
        put_in_terms_of_images(self, report);
    return report;
}

static void report_input(loader *self, const ingested *input) {
    size_t index;
    json_t *bad;
    json_array_foreach (input->bad_records, index, bad)
        event_send(self->stage, "bad_record", json_incref(bad));
    const json_t *first = json_array_get(input->bad_records, 0);
    if (first)
        event_warn(self->stage, "skipped %s bad records; the first is %s: %s",
                   figure_count(input->bad_record_count).text, ingested_note_place(first).text,
                   json_get_text(first, "cause"));
}

/* A plain line about what is usual, as opposed to a warning. `check` has the count among its figures, and the other
 * commands have only warnings to say it with. */
static void report_plainly(loader *self, const char *text) {
    if (stage_command_is(self->stage, "run"))
        event_send(self->stage, "note", json_build("{ss so}", "stage", self->stage->name, "message", json_text(text)));
    else if (!stage_command_is(self->stage, "check"))
        event_warn(self->stage, "%s", text);
}

static void report_long_records(loader *self, data_split split, const data_part *part, record_tally tally,
                                const char *fate) {
    if (!tally.count)
        return;
    const file_path text =
        path_format("%s records of the %s split are longer than %" PRId64 " tokens and %s; the first is %s",
                    figure_count(tally.count).text, split_names[split], self->settings.seq_len, fate,
                    part_record_place(part, tally.first_record).text);
    if (self->settings.objective == OBJECTIVE_CLASSIFY && self->settings.too_long != TOO_LONG_SKIP)
        report_plainly(self, text.text);
    else
        event_warn(self->stage, "%s", text.text);
}

static void report_held_out(loader *self) {
    for (data_split key = SPLIT_VALID; key < SPLIT_COUNT; key++)
        if (self->is_training_data[key])
            event_warn(self->stage, "loader.%s %s, so it is not held out: its loss is that of training data%s",
                       split_keys[key],
                       self->source ? "starts as loader.source does" : "has the records of loader.data",
                       key == SPLIT_VALID ? ", and no best/ is written" : "");
    const part_list *valid = &self->parts[SPLIT_VALID], *test = &self->parts[SPLIT_TEST];
    if (valid->count && test->count && !self->is_training_data[SPLIT_VALID] &&
        !corpus_is_synthetic(&valid->items[0].input.corpus) && parts_fingerprint(valid) == parts_fingerprint(test))
        event_warn(self->stage, "loader.test has the records of loader.valid, on which best/ is chosen, so it is no "
                                "second measure of that model");
    EACH (rows, &self->splits[SPLIT_TRAIN].parts) {
        if (!rows->set.held_out.count)
            continue;
        report_plainly(self,
                       path_format("%s training %s are also held out, and are not trained on; the first is %s",
                                   figure_count(count_held_out(self)).text, self->framing.size ? "images" : "records",
                                   part_record_place(rows->part, rows->set.held_out.first_record).text)
                           .text);
        break;
    }
}

static void report_absent_classes(loader *self) {
    const text_list *names = &self->classes.names;
    bool *seen = NEW_ARRAY(bool, names->count), any = false;
    float *values = NEW_ARRAY(float, names->count);
    EACH (part, &self->parts[SPLIT_TRAIN])
        for (size_t i = 0; i < json_array_size(part->input.labels); i++) {
            if (part->class_ids) {
                any = seen[part->class_ids[i]] = true;
            } else if (part->meaning.problem == HEAD_MULTI_LABEL) {
                part_label_values(part, i, values);
                for (size_t id = 0; id < names->count; id++)
                    any |= seen[id] |= values[id] > 0;
            }
        }
    free(values);
    size_t absent = 0, first = 0;
    for (size_t id = 0; id < names->count; id++)
        if (!seen[id] && absent++ == 0)
            first = id;
    if (any && absent)
        event_warn(
            self->stage,
            "%zu of the %zu classes have no record in loader.data, such as %s; loader.classes can list the classes",
            absent, names->count, names->items[first]);
    free(seen);
}

/* `ids` is one id or a list, as in a config. */
static bool lists_id(const json_t *ids, int32_t id) {
    size_t index;
    const json_t *each;
    json_array_foreach (ids, index, each)
        if (lists_id(each, id))
            return true;
    return json_is_integer(ids) && json_integer_value(ids) == id;
}

/* A model that was tuned for chat lists the end of its turn among the ids at which it stops, or, as Qwen3.5 does,
 * makes it the end-of-text token of its own tokenizer. */
static bool model_stops_at(const loader *self, const json_t *model, int32_t id) {
    const char *folder =
        json_get_text(model, json_get_text(model, "generation_folder") ? "generation_folder" : "folder");
    const json_t *of_config = json_object_get(json_object_get(model, "config"), "eos_token_id");
    json_t *generation = NULL;
    error ignored; /* the checkpointer judges this file */
    if (folder && !json_read_file(path_join(folder, "generation_config.json").text, &generation, &ignored))
        generation = NULL;
    const bool tokenizer_tells = !self->settings.tokenizer || !of_config || json_is_null(of_config);
    bool stops = lists_id(of_config, id) || lists_id(json_object_get(generation, "eos_token_id"), id) ||
                 (tokenizer_tells && id == tokenizer_end_id(self->tokenizer));
    json_decref(generation);
    return stops;
}

/* Whether a stop id comes after an answer all the same. One that is no target helps only a model that knows it. */
static bool stops_after_answer(const loader *self, const json_t *model) {
    json_t *messages =
        json_build("[{ss ss} {ss ss}]", "role", "user", "content", "Why", "role", "assistant", "content", "So");
    token_encoder *encoder = token_encoder_new(self->tokenizer);
    token_list ids = {0};
    target_list targets = {0};
    chat_encode(self->chat, encoder, (chat_input){messages, .unix_seconds = CHAT_TRAINING_UNIX_SECONDS}, &ids, &targets,
                &(error){0});
    bool has_begun = false, stops = false;
    for (size_t i = 0; i < targets.count && !stops; i++) {
        has_begun |= targets.items[i];
        stops = has_begun && (targets.items[i] || json_get_flag(model, "pretrained")) &&
                (ids.items[i] == tokenizer_end_id(self->tokenizer) || model_stops_at(self, model, ids.items[i]));
    }
    free(ids.items);
    free(targets.items);
    token_encoder_free(encoder);
    json_decref(messages);
    return stops;
}

/* Whether the chats bring their own end-of-text, as the first of each part shows. */
static bool chats_end_themselves(const loader *self) {
    bool all = !self->source;
    EACH (part, &self->parts[SPLIT_TRAIN]) {
        const corpus *records = &part->input.corpus;
        if (!all || !part->input.has_chats || !records->records)
            continue;
        const int64_t count = corpus_record_at(records, 1).start;
        int32_t *ids = NEW_ARRAY(int32_t, count), *labels = NEW_ARRAY(int32_t, count);
        const bool is_read = corpus_read(records, 0, count, ids, labels, &(error){0});
        all = false;
        for (int64_t i = 0; is_read && i < count; i++)
            all |= labels[i] >= 0 && labels[i] == tokenizer_end_id(self->tokenizer);
        free(ids);
        free(labels);
    }
    return all;
}

/* Generation stops only at a token, so no kind of tuning helps here. */
static bool check_plain_end(const loader *self, const json_t *model, error *err) {
    const char *text = chat_plain_end(self->chat);
    if (!*text || self->settings.objective != OBJECTIVE_CAUSAL_LM || stops_after_answer(self, model) ||
        chats_end_themselves(self))
        return true;
    char *tokens = loader_list_tokens(&self->settings.add_tokens, text);
    error_set(
        err, ERR_INPUT,
        "the chat template ends a turn with %.100s, which is plain text to this tokenizer, so the model would "
        "write it out and never stop. %s a chat_template.jinja that ends turns with the model's end-of-text token",
        text,
        loader_can_list_token(text) ? path_format("Set `run.add_tokens=%s` to make it a token, or use", tokens).text
                                    : "Use");
    free(tokens);
    return false;
}

bool loader_check_turn_end(const loader *self, bool is_first_start, error *err) {
    const json_t *model = stage_fact(self->stage, "model");
    if (!self->has_chats || stage_command_is(self->stage, "eval") || stage_command_is(self->stage, "data"))
        return true;
    const int32_t end = chat_end_id(self->chat);
    if (end < 0)
        return check_plain_end(self, model, err);
    if (!is_first_start) /* a branch's parent may have trained that token */
        return true;
    if (!json_is_false(json_object_get(model, "trains_vocabulary")) || json_get_flag(model, "trains_head") ||
        loader_adds_token(self, end) || model_stops_at(self, model, end))
        return true;
    buffer token = {0};
    buffer_append(&token, "", 0);
    tokenizer_decode(self->tokenizer, &end, 1, &token);
    char *tokens = loader_list_tokens(&self->settings.add_tokens, token.items);
    error_set(
        err, ERR_INPUT,
        "the chat template ends a turn with %s (id %d), which is not among the model's own stop ids; a base model "
        "has hardly learned that token, and with its embedding and head frozen it may never end its turn. Set "
        "`run.add_tokens=%s` to train its rows, start from the instruct model, set trainer.tune=full, or use a "
        "chat_template.jinja that ends turns with the "
        "model's end-of-text token. If the model does know it, list %d under eos_token_id in its "
        "generation_config.json",
        token.items, end, tokens, end);
    free(tokens);
    free(token.items);
    return false;
}

static void report_files(loader *self) {
    void *first = json_object_iter(self->ignored.notable);
    const size_t count = json_object_size(self->ignored.notable);
    if (first)
        event_warn(self->stage, "%s is passed over, since %s%s", json_object_iter_key(first),
                   json_string_value(json_object_iter_value(first)),
                   count > 1 ? path_format("; `gradpipe check` lists %zu more", count - 1).text : "");
}

/* `check` has them in its report. */
static void report_ignored_fields(loader *self) {
    json_t *report = json_object();
    list_ignored_fields(self, report);
    const char *names = json_get_text(report, "ignored_fields");
    if (names && stage_command_is(self->stage, "run"))
        event_warn(self->stage, "these fields of the data are not used: %s", names);
    json_decref(report);
}

void loader_warn(loader *self) {
    report_files(self);
    report_held_out(self);
    report_ignored_fields(self);
    for (data_split split = 0; split < SPLIT_COUNT; split++) {
        EACH (part, &self->parts[split])
            report_input(self, &part->input);
        EACH (rows, &self->splits[split].parts) {
            report_long_records(self, split, rows->part, rows->set.over_long,
                                self->settings.too_long == TOO_LONG_SKIP ? "were skipped" : "were truncated");
            report_long_records(self, split, rows->part, rows->set.left_bare,
                                "were dropped, since truncation left them no target");
        }
    }
    if (self->shape.longest_row > self->max_positions)
        event_warn(self->stage,
                   "rows of %" PRId64 " tokens are longer than the %" PRId64
                   " positions that the model's config gives%s",
                   self->shape.longest_row, self->max_positions, self->reserved_positions ? " after its prompt" : "");
    report_absent_classes(self);
}
