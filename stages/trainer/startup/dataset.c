/* Reading the dataset's sizes and classes from the loader's fact `data`. A loader may be anyone's program, so nothing
 * in it is trusted. */
#include <strings.h>

#include "startup.h"
#include "wire/events.h"

static bool is_list_of_texts(const json_t *list) {
    bool texts = json_array_size(list) > 0;
    for (size_t i = 0; i < json_array_size(list); i++)
        texts &= json_is_string(json_array_get(list, i));
    return !list || texts;
}

static size_t count_known_classes(const model_tuning *tuning) {
    json_t *saved = json_object();
    size_t count = 0;
    for (size_t id = 0; id < json_array_size(tuning->saved_classes); id++)
        json_object_set_new(saved, json_string_value(json_array_get(tuning->saved_classes, id)), json_true());
    for (size_t id = 0; id < json_array_size(tuning->classes); id++)
        count += json_object_get(saved, json_string_value(json_array_get(tuning->classes, id))) != NULL;
    json_decref(saved);
    return count;
}

/* transformers gives an adapter's outputs the names in its base's config, if there are as many. */
static bool check_order_of_base(const trainer *self, error *err) {
    const json_t *classes = self->tuning.classes, *of_base = json_object_get(self->architecture.json, "id2label");
    const size_t count = json_array_size(classes);
    if (self->adapter.kind == ADAPTER_NONE || json_object_size(of_base) != count)
        return true;
    for (size_t id = 0; id < count; id++) {
        const char *name = json_string_value(json_array_get(classes, id)), *key;
        const char *given = json_get_text(of_base, path_format("%zu", id).text);
        const json_t *other;
        if (!given || strcasecmp(name, given) == 0)
            continue;
        json_object_foreach ((json_t *)of_base, key, other)
            if (json_is_string(other) && strcasecmp(name, json_string_value(other)) == 0)
                return fail(
                    err, ERR_INPUT,
                    "the class \"%.100s\" would be output %zu, and is output %.20s of the base. transformers names "
                    "an adapter's outputs as its base does, so it would answer \"%.100s\" for it. List "
                    "loader.classes in the base's order, or set `trainer.tune=full`",
                    name, id, key, given);
    }
    return true;
}

/* A model gets a new head for other classes, which only a new training run can do. */
static bool check_head(trainer *self, error *err) {
    const model_tuning *tuning = &self->tuning;
    const bool replaces = tuning_replaces_head(&self->architecture, tuning);
    if (!replaces && (tuning->saved_classes || self->architecture.input != INPUT_PIXELS))
        return true;
    if (self->settings.from)
        return fail_key(
            err, "run.from",
            "was trained on other classes; to give it a new head, name it as run.model, and unset run.from");
    if (stage_command_is(self->stage, "eval"))
        return !self->source.base.has_weights ||
               fail(err, ERR_INPUT, "the model has no head for the data's %zu classes",
                    json_array_size(tuning->classes));
    if (json_get_text(stage_fact(self->stage, "start"), "checkpoint"))
        return true;
    if (!check_order_of_base(self, err))
        return false;
    if (replaces && (self->source.base.has_weights || self->source.adapter.classes) && self->layout.is_lead)
        event_warn(self->stage,
                   "the data's %zu classes are not the model's %zu, by exact name and order, so it gets a new head; a "
                   "class of the same name "
                   "keeps its weights (%zu of them), and the others start at random%s",
                   json_array_size(tuning->classes), json_array_size(tuning->saved_classes),
                   count_known_classes(tuning),
                   self->adapter.kind == ADAPTER_NONE
                       ? ""
                       : ". transformers names an adapter's classes as its base does, so give it a merged export");
    return true;
}

static bool read_image_size(const trainer *self, batch_schema *schema, error *err) {
    const int64_t size = json_get_integer(schema->data, "image_size", 0);
    if (self->architecture.input != INPUT_PIXELS)
        return !size ||
               fail(err, ERR_INPUT, "the loader deals images, and a %s reads text", self->architecture.family->type);
    if (size < 1 || size > LARGEST_IMAGE_SIZE || !self->tuning.classes || schema->longest_row != 1)
        return fail(err, ERR_INPUT,
                    "a %s reads images, so the loader's fact `data` needs classes, a longest_row of 1 and an "
                    "image_size of up to %d",
                    self->architecture.family->type, LARGEST_IMAGE_SIZE);
    if (self->architecture.image_size && size != self->architecture.image_size)
        return fail(err, ERR_INPUT,
                    "the loader deals images of %" PRId64 " pixels a side, and this %s takes only %" PRId64, size,
                    self->architecture.family->type, self->architecture.image_size);
    if (self->micro_rows > INT32_MAX / architecture_image_tokens(&self->architecture))
        return fail(err, ERR_INPUT, "a micro-batch of %" PRId64 " images is impossible", self->micro_rows);
    schema->image_size = size;
    return true;
}

static bool read_counts(trainer *self, batch_schema *schema, error *err) {
    int64_t longest, *held_out = self->held_out_batches;
    if (!json_take(schema->data, err, "the loader's fact `data`", "{sI sI sI s?I s?I}", "steps", &self->steps,
                   "micro_batch", &self->micro_rows, "longest_row", &longest, "valid_batches", &held_out[SPLIT_VALID],
                   "test_batches", &held_out[SPLIT_TEST]))
        return false;
    if (MIN(self->steps, MIN(held_out[SPLIT_VALID], held_out[SPLIT_TEST])) < 0 || self->steps > MOST_STEPS)
        return fail(err, ERR_INPUT, "the loader's fact `data`: steps, valid_batches and test_batches must be counts");
    const int64_t prompt_rows = adapter_prompt_rows(&self->adapter);
    if (self->micro_rows < 1 || longest < 1 || longest > INT32_MAX ||
        self->micro_rows > INT32_MAX / (longest + prompt_rows))
        return fail(err, ERR_INPUT, "a micro-batch of %" PRId64 " rows of %" PRId64 " tokens is impossible",
                    self->micro_rows, longest);
    if (self->architecture.learns_positions && longest + prompt_rows > self->architecture.max_positions)
        return fail(err, ERR_INPUT,
                    "rows of %" PRId64 " tokens%s pass the model's %" PRId64 " positions; lower loader.seq_len",
                    longest, prompt_rows ? " and the prompt" : "", self->architecture.max_positions);
    schema->longest_row = longest;
    return true;
}

static bool read_lists(trainer *self, const json_t *data, error *err) {
    const json_t *classes = json_object_get(data, "classes");
    self->tasks = (task_list){json_object_get(data, "tasks"), json_object_get(data, "files")};
    if (!is_list_of_texts(classes) || !is_list_of_texts(self->tasks.names) || !is_list_of_texts(self->tasks.files))
        return fail(err, ERR_INPUT, "the loader's fact `data`: classes, tasks and files must be lists of texts");
    return true;
}

static bool read_problem(trainer *self, const json_t *data, error *err) {
    const head_problem problem =
        json_object_get(data, "problem") ? head_problem_of_name(json_get_text(data, "problem")) : HEAD_SINGLE_LABEL;
    if (!problem)
        return fail(err, ERR_INPUT,
                    "the loader's fact `data`: problem must be single_label, multi_label or regression");
    if (problem != HEAD_SINGLE_LABEL && (!self->tuning.classes || self->architecture.input == INPUT_PIXELS))
        return fail(err, ERR_INPUT, "the loader's fact `data`: the problem %s needs classes, and records of text",
                    head_problem_name(problem));
    if (problem == HEAD_SINGLE_LABEL && json_array_size(self->tuning.classes) == 1 && self->source.problem)
        return fail(err, ERR_INPUT,
                    "the model's head has one output, so it cannot choose among classes; its problem is %s",
                    head_problem_name(self->source.problem));
    self->tuning.problem = self->tuning.classes ? problem : HEAD_UNSETTLED;
    return true;
}

static bool read_texts(trainer *self, const json_t *data, error *err) {
    const head_texts texts = head_texts_of_name(json_get_text(data, HEAD_TEXTS_KEY));
    self->tuning.texts = self->tuning.classes ? texts : TEXTS_UNKNOWN;
    return texts || !json_object_get(data, HEAD_TEXTS_KEY) ||
           fail(err, ERR_INPUT, "the loader's fact `data`: " HEAD_TEXTS_KEY " must be single, pair or mixed");
}

/* Refuses the options that this loader or its data cannot support. */
static bool check_options(const trainer *self, const json_t *data, error *err) {
    if (self->settings.eval_every.unit != EVERY_NEVER && !self->held_out_batches[SPLIT_VALID] &&
        !self->settings.samples.prompts)
        return fail_key(err, "eval_every", "there is nothing to evaluate on; set loader.split or loader.valid");
    if (self->layout.shape.tensor.size > 1 && !json_get_flag(data, "reads_replica"))
        return fail_key(err, "tensor_parallel",
                        "needs a loader that gives all processes of a replica the same rows, and this one's fact "
                        "`data` lacks reads_replica");
    if (self->stage->hosts > 1 && !json_get_flag(data, "reads_replica"))
        return fail_key(err, "run.hosts",
                        "needs a loader that gives each host rows of its own, and this one's fact `data` lacks "
                        "reads_replica");
    return self->settings.speed_warmup < self->steps || stage_command_is(self->stage, "eval") ||
           fail_key(err, "speed_warmup", "leaves none of the run's %" PRId64 " steps to measure", self->steps);
}

bool trainer_read_dataset(trainer *self, error *err) {
    const json_t *data = stage_fact(self->stage, "data");
    if (!trainer_add_tokens(self, data, err))
        return false;
    batch_schema schema = {data, .vocabulary = self->architecture.vocabulary,
                           .token_types = self->architecture.token_types};
    if (!read_counts(self, &schema, err) || !read_lists(self, data, err) || !check_options(self, data, err))
        return false;
    self->tuning = trainer_tuning(self, json_object_get(data, "classes"));
    if (!read_problem(self, data, err) || !read_texts(self, data, err) || !read_image_size(self, &schema, err) ||
        !check_head(self, err) || !tune_check(self->stage, &self->architecture, &self->tuning, &self->source, err))
        return false;
    if (self->architecture.is_encoder && !self->tuning.classes)
        return fail(err, ERR_INPUT,
                    "a %s is an encoder, which only classifies, and the loader's fact `data` has no classes",
                    self->architecture.family->type);
    const objective *goal =
        plan_objective(&(plan_inputs){&self->architecture, self->tuning, .image_size = schema.image_size});
    if (!objective_check_options(goal, err))
        return false;
    schema.needed = goal->arrays;
    self->feed = (feed){self->stage, stage_port(self->stage, "batches"), .schema = schema,
                        .replica = layout_replica_in_run(&self->layout).rank};
    return true;
}
