/* gradpipe-loader: files to rows. It never touches the model's weights. */
#include <unistd.h>

#include "formats/run/origin.h"
#include "hub/hub.h"
#include "loader.h"
#include "stages/loader/annotate/annotate.h"
#include "stages/loader/cache/cache_command.h"
#include "stages/loader/cache/cache_folder.h"
#include "stages/loader/order/trained_sample.h"
#include "stages/loader/prompts/prompts_tool.h"
#include "stages/loader/source/earlier_reading.h"
#include "text/tokenizer/unknown_tokens.h"
#include "tokenize.h"
#include "wire/events.h"
#include "wire/prompts.h"

static loader self;

#define AT(field) OPTION_AT(loader_settings, field)
static const option options[] = {
    {"run.tokenizer", AT(tokenizer), .defines_weights = true, .resume = RESUME_CONTENT,
     .help = "A folder, a hub id, a tokenizer.json, a vocab.txt, or bytes (ids 0-255 and end-of-text 256). "
             "Unset, it is the model's. Token ids need none."},
    {"run.add_tokens", AT(add_tokens), .defines_weights = true,
     .help =
         "Special tokens to add to the tokenizer. Their rows start at the mean of the old ones, and train under any "
         "trainer.tune. A token that the vocabulary already has keeps its row, which then trains too. Unset, a branch "
         "has its parent's."},
    {"run.task", AT(objective), .defines_weights = true, .choices = "causal_lm|classify|image",
     .help =
         "What is learned: each next token, a record's label, or an image's. The default is causal_lm; classify for "
         "an encoder, or a model that has a classification head; and image for a vision model."},
    {"run.steps", AT(steps), .min = 1, .max = 1e12, .clears = "run.epochs", .resume = RESUME_LENGTH,
     .help = "The run's length, over as many epochs as that takes."},
    {"run.epochs", AT(epochs), .min = 1, .max = 1e6, .clears = "run.steps", .resume = RESUME_LENGTH,
     .help = "The run's length in passes over the data. With steps unset too, it is 1, or more for data that would "
             "give too few steps."},
    {"run.seed", AT(seed), .fallback = "0", .help = "Decides the random weights, the split and the order of the rows."},
    {"data", AT(sources[SPLIT_TRAIN]), .clears = "source", .resume = RESUME_CONTENT,
     .help = "Files, folders, globs or hf://datasets/OWNER/NAME/GLOB to train on, each optionally NAME=path to name "
             "its task; or synthetic, for random rows of full length."},
    {"source", AT(source), .clears = "data", .resume = RESUME_CONTENT, .training_only = true, .local = true,
     .help = "Instead of data: a command that prints JSON lines. It needs run.steps, is not shuffled or split, and is "
             "run again for each epoch and on resume, so it must repeat itself."},
    {"valid", AT(sources[SPLIT_VALID]), .clears = "split", .resume = RESUME_CONTENT,
     .help = "The same, for validation."},
    {"test", AT(sources[SPLIT_TEST]), .resume = RESUME_CONTENT, .training_only = true,
     .help = "The same, evaluated once, at the end."},
    {"split", AT(split), .max = 100, .form = "TRAIN/VALID[/TEST]", .clears = "valid",
     .help = "Percentages cut from data: whole records by seed, or the tail if there are too few records for that."},
    {"split_seed", AT(split_seed),
     .help = "Decides which records the split holds out. Unset, it is run.seed. On the data of a run that this one "
             "starts from it is that run's, and "
             "another value draws a new split."},
    {"stratify", AT(stratify), .fallback = "auto", .choices = "auto|true|false",
     .help =
         "Whether the split keeps each class's share; auto does for a classifier, but follows the run whose weights "
         "it starts from if the data is the same."},
    {"mix", AT(mix), .training_only = true,
     .help = "How often rows are drawn from each task or source of data: weights in their order, or NAME=WEIGHT. "
             "Unset, an epoch is each row once."},
    {"classes", AT(classes), .defines_weights = true,
     .help = "A classifier's classes: how many, or their names in order. Unset, they are the model's, or else the "
             "labels in data. Others than the model's give it a new head."},
    {"problem", AT(typed_problem), .choices = "single_label|multi_label|regression", .defines_weights = true,
     .help = "Whether a classifier's record has one class, any number of them, or numbers to predict. Unset, it is the "
             "model's, or else what the labels plainly are."},
    {"rows", AT(synthetic_rows), .min = 1, .max = 1e11,
     .help = "How many synthetic rows there are. Unset, they are endless."},
    {"batch", AT(batch), .min = 1, .max = MOST_BATCH_ROWS,
     .help = "Rows in a step, over all replicas. Unset, it is 4 to 16, 8 to 32 for an encoder, or 16 to 64 images, by "
             "the size of the data."},
    {"micro_batch", AT(micro_batch), .fallback = "auto", .min = 1, .word = "auto", .resume = RESUME_FREE,
     .per_host = true, .local = true,
     .help = "Rows in a forward pass; auto makes up to 2,048 tokens on a CPU, and up to 32,768 on a GPU, as many as "
             "fit. A GPU takes more rows if they are short enough to fit the same memory."},
    {"seq_len", AT(seq_len), .fallback = "auto", .min = 2, .max = MOST_SEQ_LEN, .word = "auto",
     .help = "The most tokens in a row; auto is 2,048 or the longest record that is not packed, and at most the "
             "model's limit, less a learned prompt."},
    {"pack", AT(pack), .fallback = "auto", .choices = "auto|true|false",
     .help = "Fill rows with several records, which do not see each other; auto packs plain text and text records."},
    {"too_long", AT(too_long), .fallback = "auto", .choices = "auto|truncate|skip|stop",
     .help = "What happens to a chat, or any unpacked record, of more than seq_len tokens; auto stops, but truncates a "
             "record without a prompt if seq_len is a number, and a classifier's text if at least half of it is left."},
    {"shuffle", AT(shuffle), .fallback = "true", .help = "A new order of the rows each epoch; false is file order."},
    {"drop_last", AT(drop_last), .fallback = "false", .training_only = true,
     .help = "Leave out an epoch's last step if it would be short."},
    {"encoding", AT(encoding), .resume = RESUME_FREE, /* as for the next two, the data's fingerprint guards the rows */
     .help = "The encoding of text files, by any name that iconv knows, such as windows-1252. Unset, it is UTF-8. A "
             "byte-order mark overrules it."},
    {"separator", AT(separator), .resume = RESUME_FREE,
     .help = "What parts a table's cells: one character, or tab, comma, semicolon, space or pipe. Unset, it follows "
             "the file."},
    {"quoting", AT(quoting), .fallback = "auto", .choices = "auto|true|false", .resume = RESUME_FREE,
     .help = "Whether quotes in a table enclose cells, or are text like any other; auto follows the file."},
    {"text_field", AT(text_field),
     .help = "The field or column that holds a record's text, or a chat's turns, where detection is not enough. "
             "Several are joined by a blank line, and a.b.0 reaches into a value."},
    {"prompt_field", AT(prompt_field), .help = "The same, for what the user says."},
    {"response_field", AT(response_field), .help = "The same, for the assistant's answer."},
    {"reasoning_field", AT(reasoning_field), .help = "The same, for the assistant's reasoning before its answer."},
    {"pair_field", AT(pair_field), .help = "The same, for the second text of a classifier's pair."},
    {"label_field", AT(label_field),
     .help = "The field that holds a classifier's label; or several with commas, one for each class."},
    {"ignore_fields", AT(ignore_fields), .resume = RESUME_FREE,
     .help = "Fields that mean nothing to this run; messages.note is a field of each turn. Any other that is neither "
             "used nor plainly metadata stops the run."},
    {"image_size", AT(image_size), .min = 1, .max = LARGEST_IMAGE_SIZE,
     .help =
         "The side of the square that each image becomes. Unset, it is that of the model's preprocessor file, or 224."},
    {"augment", AT(augment), .choices = "none|crop_flip|imagenet", .training_only = true,
     .help =
         "What is done to training images: none resizes the short side and crops the centre, as held-out images "
         "are; crop_flip then pads, crops and flips; imagenet is a random resized crop and a flip. Unset, it is none."},
    {"max_unknown", AT(max_unknown), .fallback = USUAL_MAX_UNKNOWN, .max = 1, .resume = RESUME_FREE,
     .help = "A classifier's data is refused if its tokenizer does not know more than this share of the tokens."},
    {"on_bad_record", AT(on_bad_record), .fallback = "stop", .choices = "stop|skip",
     .help = "Either way the record is named by file and line."},
    {"cache", AT(cache), .resume = RESUME_FREE, .per_host = true, .local = true,
     .help =
         "The token cache's folder, shared between runs. Unset, it is gradpipe/tokens in $XDG_CACHE_HOME or ~/.cache."},
    {"cache_limit", AT(cache_limit), .fallback = CACHE_USUAL_LIMIT, .resume = RESUME_FREE, .per_host = true,
     .local = true,
     .help = "Past this size the cache loses the entries that were used longest ago, but none that a live run uses."},
    {"workers", AT(workers), .fallback = "auto", .min = 1, .max = 1024, .word = "auto", .resume = RESUME_FREE,
     .per_host = true, .local = true,
     .help = "Threads that tokenize, or decode images; auto is OMP_NUM_THREADS, or one a core."},
    {0},
};

static bool check(int64_t *processes, error *err) {
    *processes = 1;
    return settings_check(&self.settings, err) &&
           (size_parse(self.settings.cache_limit, &self.settings.cache_limit_bytes) ||
            fail_key(err, "cache_limit", "must be a size above 0, such as 200G"));
}

/* The fact `start` with the loader's own cursor. A filter that has a state keeps that cursor inside its own. */
static const json_t *own_start(stage *owner) {
    json_t *start = json_deep_copy(stage_fact(owner, "start"));
    for (json_t *inner; (inner = json_object_get(json_object_get(start, "cursor"), "inner"));)
        json_object_set(start, "cursor", inner);
    return start;
}

/* The number of the run's last step. */
static bool count_steps(const json_t *start, int64_t *steps, error *err) {
    loader_settings *settings = &self.settings;
    int64_t done = json_get_integer(start, "step", 0);
    bool branch = json_get_flag(start, "branch"), by_steps = settings->steps != OPTION_UNSET;
    order_place place = {0};
    if (!self.source && !order_read_cursor(&self.order, json_object_get(start, "cursor"), &place) &&
        !json_get_flag(start, "finished"))
        event_warn(self.stage, "the rows differ from those of the checkpoint, so they start from their beginning");
    loader_settle_epochs(&self);
    *steps = by_steps ? settings->steps : done + order_steps_through(&self.order, place, settings->epochs);
    if (json_get_flag(start, "finished"))
        *steps = done;
    if (*steps >= done + branch)
        return true;
    return fail_key(err, by_steps ? "run.steps" : "run.epochs",
                    "the checkpoint is already at step %" PRId64 "; the length counts from step 1, and must be greater",
                    done);
}

static int64_t settle_micro_batch(void) {
    int64_t share = loader_share(&self);
    if (self.settings.micro_batch != OPTION_UNSET)
        return MIN(self.settings.micro_batch, share);
    int64_t passes = divide_up(share, MAX(self.pass_tokens / (self.shape.longest_row + self.reserved_positions), 1)),
            rows = divide_up(share, passes);
    stage_resolve(self.stage, "micro_batch", "%" PRId64, rows);
    return rows;
}

static void add_names(json_t *fact, const char *key, const text_list *names) {
    json_t *list = json_array();
    EACH (name, names)
        json_array_append_new(list, json_text(*name));
    if (names->count)
        json_object_set(fact, key, list);
    json_decref(list);
}

static bool publish_data(int64_t steps, int64_t micro_batch, error *err) {
    const split_rows *splits = self.splits;
    char *sample;
    if (!trained_sample_take(&splits[SPLIT_TRAIN], &sample, err))
        return false;
    int64_t batch = self.settings.batch;
    json_t *fact = json_build("{sI sI sI sI sI}", "steps", steps, "micro_batch", micro_batch, "longest_row",
                              self.shape.longest_row, "valid_batches", divide_up(splits[SPLIT_VALID].count, batch),
                              "test_batches", divide_up(splits[SPLIT_TEST].count, batch));
    json_object_set_new(fact, "reads_replica", json_true());
    json_object_set_new(fact, "reads_lane", json_true());
    json_object_set_new(fact, "batch", json_integer(batch));
    if (self.settings.epochs != OPTION_UNSET)
        json_object_set_new(fact, "epochs", json_integer(self.settings.epochs));
    if (self.is_training_data[SPLIT_VALID])
        json_object_set_new(fact, "valid_is_training_data", json_true());
    if (self.framing.size)
        json_object_set_new(fact, "image_size", json_integer(self.framing.size));
    if (self.settings.problem)
        json_object_set_new(fact, "problem", json_text(head_problem_name(self.settings.problem)));
    const head_texts texts = loader_texts(&self, SPLIT_TRAIN);
    if (texts)
        json_object_set_new(fact, HEAD_TEXTS_KEY, json_string(head_texts_name(texts)));
    if (!loader_is_endless(&self))
        json_object_set_new(fact, "rows",
                            json_build("{sI sI sI}", "train", splits[SPLIT_TRAIN].count, "valid",
                                       splits[SPLIT_VALID].count, "test", splits[SPLIT_TEST].count));
    json_object_set(fact, "added_tokens", self.added_tokens);
    add_names(fact, "classes", &self.classes.names);
    add_names(fact, "tasks", &self.tasks);
    add_names(fact, "files", &self.files);
    if (sample)
        json_object_set_new(fact, "trained_sample", json_string(sample));
    free(sample);
    stage_publish(self.stage, "data", fact);
    return true;
}

static bool read_model(const json_t *model, error *err) {
    if (!json_take(model, err, "the trainer's fact `model`", "{sI sI sI sI}", "vocabulary", &self.vocabulary,
                   "max_positions", &self.max_positions, "pass_tokens", &self.pass_tokens, "replicas", &self.replicas))
        return false;
    const int64_t least_vocabulary = json_get_flag(model, "images") ? 0 : 1;
    if (self.replicas < 1 || self.replicas > INT32_MAX || self.vocabulary < least_vocabulary ||
        self.vocabulary > INT32_MAX)
        return fail(err, ERR_INPUT, "the trainer's fact `model`: replicas and vocabulary must be from 1 to 2^31 - 1");
    self.reserved_positions = json_get_integer(model, "reserved_positions", 0);
    self.max_positions -= self.reserved_positions;
    if (!json_get_text(self.stage->values, "run.task")) {
        static const char *const names[] = {"causal_lm", "classify", "image"};
        self.settings.objective = json_get_flag(model, "images") ? OBJECTIVE_IMAGE
                                  : json_object_get(model, "classes") || json_get_flag(model, "encoder")
                                      ? OBJECTIVE_CLASSIFY
                                      : OBJECTIVE_CAUSAL_LM;
        stage_resolve(self.stage, "run.task", "%s", names[self.settings.objective]);
    }
    if (self.settings.objective == OBJECTIVE_CAUSAL_LM && json_get_flag(model, "encoder"))
        return fail_key(err, "run.task",
                        "is causal_lm, but the model is an encoder: each token sees those after it, so it cannot learn "
                        "to predict them; its task is classify");
    self.settings.problem = json_get_text(self.stage->values, "problem")
                                ? (head_problem)(HEAD_SINGLE_LABEL + self.settings.typed_problem)
                                : HEAD_UNSETTLED;
    if (self.settings.objective == OBJECTIVE_CLASSIFY)
        self.token_types = json_get_integer(model, "token_types", 1);
    if (!loader_settle_images(&self, model, err))
        return false;
    if (stage_command_is(self.stage, "eval") && self.settings.objective != OBJECTIVE_CAUSAL_LM &&
        !json_object_get(model, "classes"))
        return fail_key(err, "run.task", "is %s, and the model has no classification head to measure",
                        self.framing.size ? "image" : "classify");
    return loader_take_known_problem(&self, err) && settings_check_objective(&self.settings, err);
}

static bool check_positions(const json_t *model, error *err) {
    return self.shape.longest_row <= self.max_positions || !json_get_flag(model, "learns_positions") ||
           fail_key(err, "seq_len",
                    "rows of %" PRId64 " tokens%s pass the model's %" PRId64 " positions; the most is %" PRId64,
                    self.shape.longest_row, self.reserved_positions ? " and the prompt" : "",
                    self.max_positions + self.reserved_positions, self.max_positions);
}

/* After a restart the fact `start` is out of date, and the trainers will say where they are. A branch still reads it,
 * to learn whether its parent's cursor belongs to other data. */
static bool position_source(const json_t *start, error *err) {
    const source_step *first;
    if (!self.source || stage_command_is(self.stage, "data") || json_get_flag(start, "finished"))
        return true;
    if (!self.stage->restarted && loader_resumes_earlier_reading(&self) &&
        !source_check_earlier_reading(self.source, start, &self.ending, err))
        return false;
    if (stage_command_is(self.stage, "check"))
        return source_await_step(self.source, &first, err);
    return (self.stage->restarted && !json_get_flag(start, "branch")) || source_resume(self.source, start, err);
}

static bool serve_prompts(error *err) {
    if (!loader_publish_prompts(&self, err))
        return false;
    stage_ready(self.stage, NULL);
    while (!self.stage->finishing)
        stage_wait(self.stage, NULL, -1, -1);
    return true;
}

static bool load_and_serve(stage *owner, error *err) {
    self.stage = owner;
    hub_join(owner);
    origin_join(owner);
    const json_t *model = stage_fact(owner, "model");
    if (!read_model(model, err) || !loader_read_data(&self, err) || !check_positions(model, err))
        return false;
    if (prompts_are_wanted(owner))
        return serve_prompts(err);
    const json_t *start = own_start(owner);
    int64_t steps = 0;
    if (!stage_command_is(owner, "eval") && !count_steps(start, &steps, err))
        return false;
    const bool is_first_start = !json_get_integer(start, "step", 0);
    if ((is_first_start || json_get_flag(start, "branch")) &&
        !(loader_check_turn_end(&self, is_first_start, err) && loader_check_unknown_tokens(&self, err)))
        return false;
    if (!json_get_integer(start, "step", 0) || json_get_flag(start, "branch")) /* a resumed run has said it */
        loader_warn(&self);
    int64_t micro_batch = settle_micro_batch();
    if (!publish_data(steps, micro_batch, err) || !position_source(start, err) ||
        !(stage_command_is(owner, "data") ? loader_show(&self, err)
                                          : stage_command_is(owner, "check") || loader_prepare_ring(&self, err)))
        return false;
    stage_ready(owner, loader_report(&self, steps, micro_batch));
    events_flush(owner, -1); /* so that these come before the first step's event */
    return loader_serve(&self, err);
}

static bool run(stage *owner, error *err) {
    if (load_and_serve(owner, err))
        return true;
    if (self.source && self.source->last_step && text_equal(err->key, "too_long") && stage_command_is(owner, "run")) {
        const error cause = *err; /* those keys decide the rows, so the run cannot resume with others */
        error_set(err, cause.kind,
                  "%s; to go on from a checkpoint of this run, also set `run.from=%s` and another run.dir", cause.text,
                  owner->folder);
        error_set_key(err, cause.key);
    }
    if (self.source && command_has_failed(&self.source->rows.command)) { /* its traceback is in our log */
        events_flush(owner, 1);
        stage_tell(owner, message_new("fail", 0,
                                      json_build("{si so ss sb}", "code", (int)err->kind, "cause", json_text(err->text),
                                                 "key", err->key, "shows_log", true)));
        _exit((int)err->kind);
    }
    return false;
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "loader",
        .summary = "Reads, tokenizes, splits, packs and orders the data, and deals each step's rows to the trainers.",
        .options = (const option_group[]){{options, &self.settings}, {0}},
        .ports = (const port_spec[]){{"batches", PORT_OUT, .serves = true, .segment = true}, EVENTS_PORT, {0}},
        .commands = "run|check|data|eval",
        .facts = "tokenizer|data",
        .restarts_in_place = true,
        .tools = (const stage_tool[]){{"tokenize", tokenize_main},
                                      {"cache", cache_main},
                                      {"annotate", annotate_main},
                                      {PROMPTS_TOOL, prompts_main},
                                      {0}},
        .check = check,
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
