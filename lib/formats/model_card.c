#include "formats/model_card.h"

#include "formats/adapter.h"
#include "formats/model_file.h"
#include "formats/run/provenance.h"

#define TAGS "tags:\n- gradpipe\n"
#define DATA_HEADING "\n## Data\n"
#define DATA_SETS "hf://datasets/"

/* Takes over the text. */
static void add_code_line(buffer *out, char *text) {
    char *shown = text_printable(text, strlen(text), false);
    buffer_print(out, "    %s\n", shown);
    free(shown);
    free(text);
}

static bool is_source(const char *key) {
    return text_equal(key, "loader.data") || text_equal(key, "loader.valid") || text_equal(key, "loader.test") ||
           text_equal(key, "loader.source");
}

static void add_data_sets(buffer *out, const json_t *settings) {
    json_t *ids = json_object(), *unused;
    const char *at = json_get_text(settings, "loader.data"), *id;
    while (at && (at = strstr(at, DATA_SETS))) {
        at += strlen(DATA_SETS);
        const size_t owner = strcspn(at, "/"), length = at[owner] ? owner + 1 + strcspn(at + owner + 1, "/@,") : 0;
        const file_path found = path_format("%.*s", (int)length, at);
        if (provenance_is_hub_id(found.text))
            json_object_set_new(ids, found.text, json_null());
    }
    buffer_print(out, "%s", json_object_size(ids) ? "datasets:\n" : "");
    json_object_foreach (ids, id, unused)
        buffer_print(out, "- \"%s\"\n", id);
    json_decref(ids);
}

/* The hub refuses an upload whose base_model is not one of its ids. */
static void add_front_matter(buffer *out, const json_t *provenance, const char *draft) {
    const json_t *settings = json_object_get(provenance, "settings");
    const char *task = json_get_text(settings, "run.task"), *base = json_get_text(provenance, "base_id");
    buffer_print(out, "---\nlibrary_name: %s\n", adapter_folder_is(draft) ? "peft" : "transformers");
    if (task)
        buffer_print(out, "pipeline_tag: %s\n",
                     text_equal(task, "classify") ? "text-classification"
                     : text_equal(task, "image")  ? "image-classification"
                                                  : "text-generation");
    if (provenance_is_hub_id(base))
        buffer_print(out, "base_model: \"%s\"\n", base);
    add_data_sets(out, settings);
    buffer_print(out, TAGS "---\n");
}

static void add_summary(buffer *out, const json_t *provenance, const char *draft, bool is_merged) {
    const char *base = json_get_text(provenance, "base");
    const int64_t step = json_get_integer(provenance, "step", -1);
    buffer_print(out, "\n# Model card\n\n%s",
                 adapter_folder_is(draft) ? "An adapter"
                 : is_merged              ? "A model with its adapter merged in"
                                          : "A model");
    if (step < 0)
        buffer_print(out, ", exported with gradpipe.");
    else
        buffer_print(out, ", trained with gradpipe for %s step%s.", figure_count(step).text, step == 1 ? "" : "s");
    buffer_print(out, "%s\n",
                 !base                      ? ""
                 : text_ends(base, ".json") ? " It started from random weights, in the shape of:\n"
                                            : " Its base is:\n");
    if (base)
        add_code_line(out, text_copy(base));
}

static void add_settings(buffer *out, const json_t *provenance, bool of_data) {
    const char *key;
    json_t *value;
    json_object_foreach (json_object_get(provenance, "settings"), key, value)
        if (json_is_string(value) && is_source(key) == of_data)
            add_code_line(out, text_format("%s = %s", key, json_string_value(value)));
}

static void add_data(buffer *out, const json_t *provenance) {
    static const char *const splits[][2] = {{"train", "training"}, {"valid", "validation"}, {"test", "test"}};
    buffer_print(out, DATA_HEADING "\n");
    add_settings(out, provenance, true);
    const int64_t count = json_get_integer(provenance, "file_count", 0);
    const json_t *files = json_object_get(provenance, "files");
    if (count > 0)
        buffer_print(out, "\nThat is %s in %s file%s%s\n", figure_bytes(json_get_integer(provenance, "bytes", 0)).text,
                     figure_count(count).text, count == 1 ? "" : "s", json_array_size(files) ? ":\n" : ".");
    for (size_t i = 0; i < json_array_size(files); i++) {
        const json_t *file = json_array_get(files, i);
        if (json_get_text(file, "name"))
            add_code_line(out, text_format("%s  (%s)", json_get_text(file, "name"),
                                           figure_bytes(json_get_integer(file, "bytes", 0)).text));
    }
    int listed = 0;
    for (size_t i = 0; i < COUNT(splits); i++) {
        const int64_t rows = json_get_integer(json_object_get(provenance, "rows"), splits[i][0], 0);
        if (rows > 0)
            buffer_print(out, "%s %s for %s", listed++ ? "," : "\nIts rows are", figure_count(rows).text, splits[i][1]);
    }
    buffer_print(out, "%s", listed ? ".\n" : "");
}

static void add_result_row(buffer *out, const char *label, const json_t *figures, json_t *columns) {
    const char *key;
    json_t *unused;
    buffer_print(out, "| %s |", label);
    json_object_foreach (columns, key, unused) {
        const json_t *value = json_object_get(figures, key);
        if (json_is_integer(value))
            buffer_print(out, " %s |", figure_count(json_integer_value(value)).text);
        else if (json_is_real(value))
            buffer_print(out, " %.5g |", json_real_value(value));
        else
            buffer_print(out, " |");
    }
    buffer_print(out, "\n");
}

static void add_results(buffer *out, const json_t *results) {
    static const char *const rows[][2] = {
        {"before", "validation, before training"}, {"valid", "validation"}, {"test", "test"}};
    json_t *columns = json_object(), *value;
    const char *key;
    for (size_t i = 0; i < COUNT(rows); i++)
        json_object_foreach (json_object_get(results, rows[i][0]), key, value)
            if (!key[strspn(key, "abcdefghijklmnopqrstuvwxyz0123456789_")])
                json_object_set_new(columns, key, json_null());
    buffer_print(out, "\n## Results\n\n%s",
                 json_object_size(columns) ? "| |" : "No evaluation of these weights is on record.\n");
    json_object_foreach (columns, key, value)
        buffer_print(out, " `%s` |", key);
    for (size_t i = 0; i <= json_object_size(columns) && json_object_size(columns); i++)
        buffer_print(out, "%s---|%s", i ? "" : "\n|", i == json_object_size(columns) ? "\n" : "");
    for (size_t i = 0; i < COUNT(rows) && json_object_size(columns); i++)
        if (json_object_get(results, rows[i][0]))
            add_result_row(out, rows[i][1], json_object_get(results, rows[i][0]), columns);
    json_decref(columns);
}

/* `training` is the sections of an earlier card, or NULL. */
static bool write_card(const json_t *provenance, const char *draft, bool is_merged, const char *training, error *err) {
    buffer card = {0};
    add_front_matter(&card, provenance, draft);
    add_summary(&card, provenance, draft, is_merged);
    if (json_object_size(json_object_get(provenance, "settings"))) {
        add_data(&card, provenance);
        add_results(&card, json_object_get(provenance, "results"));
        buffer_print(&card, "\n## Settings\n\n");
        add_settings(&card, provenance, false);
    } else if (training) {
        buffer_print(&card, "%s", training);
    }
    const bool ok = model_file_write(draft, MODEL_CARD, &card, err);
    free(card.items);
    return ok;
}

bool model_card_write(const json_t *provenance, const char *draft, error *err) {
    return write_card(provenance, draft, false, NULL, err);
}

bool model_card_write_merged(const char *adapter, const char *draft, error *err) {
    json_t *provenance = provenance_of(adapter);
    buffer earlier = {0};
    const bool is_ours = model_file_check(adapter, MODEL_CARD, &(error){0}) &&
                         file_read(path_join(adapter, MODEL_CARD).text, &earlier, &(error){0}) && earlier.count &&
                         strstr(earlier.items, TAGS);
    const bool ok = write_card(provenance, draft, true, is_ours ? strstr(earlier.items, DATA_HEADING) : NULL, err);
    free(earlier.items);
    json_decref(provenance);
    return ok;
}
