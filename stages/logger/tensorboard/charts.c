#include "charts.h"

#include "base/file.h"
#include "base/text.h"
#include "event_file.h"
#include "formats/run/run_manifest.h"
#include "stages/logger/console/view.h"

enum { MOST_CHARTED_CLASSES = 128 };

static const struct {
    const char *group, *field;
} step_fields[] = {
    {"train", "loss"},
    {"train", "accuracy"},
    {"train", "top5_accuracy"},
    {"train", "grad_norm"},
    {"train", "lr"},
    {"train", "epoch"},
    {"train", "loss_scale"},
    {"experts", "balance_loss"},
    {"experts", "peak_expert_load"},
    {"experts", "idle_expert_share"},
    {"data", "rows"},
    {"data", "tokens"},
    {"data", "targets"},
    {"data", "real_share"},
    {"data", "target_share"},
    {"speed", "tokens_per_second"},
    {"speed", "images_per_second"},
    {"speed", "tflops"},
    {"speed", "mfu"},
    {"time", "step_seconds"},
    {"time", "forward_seconds"},
    {"time", "backward_seconds"},
    {"time", "optimizer_seconds"},
    {"memory", "device_bytes"},
    {"memory", "host_bytes"},
};
static const char *const step_objects[] = {"task_loss", "wait_seconds", "phase_bytes"}; /* charted as FIELD/KEY */
static const char *const eval_fields[] = {"loss",     "perplexity", "accuracy", "top5_accuracy", "balance_loss",
                                          "macro_f1", "micro_f1",   "rmse",     "pearson"};
static const char *const class_fields[] = {"precision", "recall", "f1", "rmse", "pearson"};
static const char *const tensor_fields[] = {"max", "min", "std", "mean", "grad_std", "grad_mean"};

/* A null is charted, as NaN: that a run diverged must show. */
static void add_figure(buffer *summary, const char *group, const char *name, const json_t *object, const char *key) {
    const json_t *value = json_object_get(object, key);
    if (!group || !name || !(json_is_number(value) || json_is_null(value)))
        return;
    char *tag = text_format("%s/%s", group, name);
    summary_add_scalar(summary, tag, json_get_figure(object, key));
    free(tag);
}

static void add_fields(buffer *summary, const char *group, json_t *object) {
    const char *key;
    json_t *value;
    json_object_foreach (object, key, value)
        if (json_is_number(value)) /* a task with no target in this step has no loss */
            add_figure(summary, group, key, object, key);
}

static void add_step(buffer *summary, const json_t *record) {
    for (size_t i = 0; i < COUNT(step_fields); i++)
        add_figure(summary, step_fields[i].group, step_fields[i].field, record, step_fields[i].field);
    for (size_t i = 0; i < COUNT(step_objects); i++)
        add_fields(summary, step_objects[i], json_object_get(record, step_objects[i]));
}

/* The terminal's lines, as a block of code, so that a file's name is not read as Markdown. Takes over the tag. */
static void add_lines(buffer *summary, const json_t *record, char *tag) {
    char *lines = view_text(&(view){0}, record);
    buffer indented = {0};
    buffer_print(&indented, "    ");
    for (const char *at = lines; *at; at++)
        buffer_print(&indented, "%c%s", *at, *at == '\n' ? "    " : "");
    summary_add_text(summary, tag, indented.items);
    free(indented.items);
    free(lines);
    free(tag);
}

/* Of two values with one tag and step TensorBoard keeps the later, so each task and split has a tag of its own. */
static void add_note(buffer *summary, const json_t *record) {
    const char *part = json_get_text(record, json_object_get(record, "split") ? "split" : "task");
    add_lines(summary, record,
              text_format("notes/%s%s%s", json_get_text(record, "event"), part ? "/" : "", part ? part : ""));
}

/* And so has each prompt. */
static void add_sample(buffer *summary, const json_t *record) {
    const json_t *prompt = json_object_get(record, "prompt");
    if (prompt)
        add_lines(summary, record, text_format("samples/%08" PRIx32, (uint32_t)json_hash(0, prompt)));
}

static void add_classes(buffer *summary, const json_t *record, const char *split) {
    for (size_t i = 0; i < COUNT(class_fields); i++) {
        char *group = text_format("%s_%s", split, class_fields[i]);
        size_t index;
        const json_t *entry;
        json_array_foreach (json_object_get(record, "per_class"), index, entry)
            add_figure(summary, group, json_get_text(entry, "class"), entry, class_fields[i]);
        free(group);
    }
}

static void add_evaluation(buffer *summary, const json_t *record) {
    const char *split = json_get_text(record, "split");
    if (!split)
        return;
    for (size_t i = 0; i < COUNT(eval_fields); i++)
        add_figure(summary, split, eval_fields[i], record, eval_fields[i]);
    char *group = text_format("%s_task_loss", split);
    add_fields(summary, group, json_object_get(record, "task_loss"));
    free(group);
    if (json_array_size(json_object_get(record, "per_class")) <= MOST_CHARTED_CLASSES)
        add_classes(summary, record, split);
    if (json_object_get(record, "classes"))
        add_note(summary, record);
}

static void add_inspection(buffer *summary, const json_t *record) {
    for (size_t i = 0; i < COUNT(tensor_fields); i++) {
        char *group = text_format("inspect_%s", tensor_fields[i]);
        size_t index;
        const json_t *tensor;
        json_array_foreach (json_object_get(record, "tensors"), index, tensor)
            add_figure(summary, group, json_get_text(tensor, "name"), tensor, tensor_fields[i]);
        free(group);
    }
}

/* For each layer, a histogram whose bins are the experts. */
static void add_experts(buffer *summary, const json_t *record) {
    size_t index, expert;
    const json_t *row, *count;
    json_array_foreach (json_object_get(record, "choices"), index, row) {
        double *counts = NEW_ARRAY(double, json_array_size(row) + 1);
        json_array_foreach (row, expert, count)
            counts[expert] = json_number_value(count);
        char *tag = text_format("expert_load/layer_%lld",
                                json_integer_value(json_array_get(json_object_get(record, "layers"), index)));
        summary_add_counts(summary, tag, counts, json_array_size(row));
        free(tag);
        free(counts);
    }
}

static const struct {
    const char *event;
    void (*add)(buffer *summary, const json_t *record);
} kinds[] = {{"step", add_step},       {"eval", add_evaluation}, {"inspect", add_inspection},
             {"start", add_note},      {"spike", add_note},      {"skip", add_note},
             {"experts", add_experts}, {"sample", add_sample},   {"finish", add_note}};

void charts_add(buffer *summary, const json_t *record) {
    for (size_t i = 0; i < COUNT(kinds); i++)
        if (text_equal(json_get_text(record, "event"), kinds[i].event))
            kinds[i].add(summary, record);
}

void charts_add_settings(buffer *summary, const char *run_folder, double time) {
    run_manifest plan = run_manifest_read(run_folder);
    buffer session = {0};
    const char *section, *key;
    json_t *keys, *value;
    json_object_foreach (plan.sections, section, keys)
        json_object_foreach (keys, key, value)
            if (!text_equal(section, "run") || !text_equal(key, "dir"))
                hparams_add(&session, path_format("%s.%s", section, key).text, json_string_value(value));
    summary_add_hparams(summary, session, time);
    run_manifest_free(&plan);
}
