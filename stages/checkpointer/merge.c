#include "merge.h"

#include "formats/model_card.h"
#include "formats/model_export.h"
#include "formats/model_file.h"
#include "formats/new_folder.h"
#include "formats/published/expert_files.h"
#include "formats/published/towers.h"
#include "formats/run/run_keys.h"
#include "merged.h"
#include "models/preprocessor.h"
#include "text/tokenizer/tokenizer.h"

enum { PIECE_FLOATS = 1 << 16 };

typedef struct {
    merged_model from;
    safetensors_writer writer;
    dtype type;
    const char *folder; /* that is exported */
} merger;

static bool write_tensor(merger *self, const tensor_view *view, error *err) {
    merged_tensor merged;
    bool ok = merged_tensor_open(&self->from, view, &merged, err);
    const int64_t most_rows = MIN(divide_up(PIECE_FLOATS, merged.columns), merged.rows);
    float *piece = NEW_ARRAY(float, most_rows *merged.columns);
    for (int64_t row = 0; ok && row < merged.rows; row += most_rows) {
        const int64_t rows = MIN(most_rows, merged.rows - row), count = rows * merged.columns;
        ok = merged_tensor_read(&merged, row, rows, piece, err);
        dtype_narrow(self->type, piece, piece, count);
        ok = ok && safetensors_append(&self->writer, piece, dtype_bytes(self->type, count), err);
    }
    free(piece);
    merged_tensor_close(&merged);
    return ok;
}

static bool write_weights(merger *self, const char *draft, error *err) {
    const parameter_store *store = &self->from.adapted.model->parameters;
    const model_wrapper *wrapper = self->from.adapted.architecture.wrapper;
    tower_list towers = wrapper ? towers_find(self->from.base, false, self->type) : (tower_list){0};
    json_t *list = json_array();
    EACH (view, &store->views)
        if (view->base_name)
            json_array_append_new(list,
                                  json_build("{ss so}", "name", wrapper_name_on_disk(wrapper, view->base_name).text,
                                             "shape", view_shape(view)));
    expert_list_as_published(self->from.adapted.architecture.family->type, list);
    towers_enter(&towers, list);
    bool ok = safetensors_create(&self->writer, path_join(draft, "model.safetensors").text, list, self->type, err) &&
              towers_write_leading(&towers, &self->writer, err);
    json_decref(list);
    EACH (view, &store->views)
        ok = ok && (!view->base_name || write_tensor(self, view, err));
    uint64_t hash;
    ok = ok && towers_write_trailing(&towers, &self->writer, err) && safetensors_finish(&self->writer, &hash, err);
    towers_free(&towers);
    return ok;
}

/* As after full tuning, the config names an end-of-text id that the model has learned to stop with. */
static void adopt_token_ids(json_t *config, const json_t *generation) {
    json_t *ends = config_get(generation, "eos_token_id"), *own = json_object_get(config, "eos_token_id"), *each;
    bool listed = !ends || json_equal(ends, own);
    size_t index;
    json_array_foreach (ends, index, each)
        listed |= json_equal(each, json_is_array(own) ? json_array_get(own, 0) : own);
    if (listed)
        return;
    json_object_set(config, "eos_token_id", json_is_array(ends) ? json_array_get(ends, 0) : ends);
    json_object_set(config, "bos_token_id", json_object_get(generation, "bos_token_id"));
}

/* The adapter's if it has the file, else that of `fallback`, else none. */
static bool carry(const merger *self, const char *name, const char *fallback, const char *draft, error *err) {
    const char *own = self->from.adapted.source.adapter_folder.text;
    const char *from = path_exists(path_join(own, name).text) ? own : fallback;
    return !path_exists(path_join(from, name).text) || model_export_copy(from, name, draft, err);
}

/* A tokenizer that gradpipe cannot read is copied as it is. A classifier's config gets the padding that it names. */
static bool write_tokenizer(const merger *self, json_t *config, const char *draft, error *err) {
    static const char *const names[] = {"tokenizer.json", TOKENIZER_COMPANIONS};
    const model_source *source = &self->from.adapted.source;
    const model_architecture *architecture = &self->from.adapted.architecture;
    tokenizer *words;
    bool ok = true;
    if (!tokenizer_open_adapted(source->companions.text, source->adapter_folder.text, &words, &(error){0})) {
        for (size_t i = 0; ok && i < COUNT(names); i++)
            ok = carry(self, names[i], source->companions.text, draft, err);
        return ok;
    }
    json_t *text_config = wrapper_text_config(config);
    const int32_t pad_id = tokenizer_named_id(words, "pad_token");
    const token_list *closing = tokenizer_closing_ids(words);
    if (self->from.adapted.tuning.classes && !config_get(text_config, "pad_token_id") && pad_id >= 0 &&
        pad_id < architecture->vocabulary && !(closing->count && closing->items[closing->count - 1] == pad_id))
        json_object_set_new(text_config, "pad_token_id", json_integer(pad_id));
    ok = tokenizer_write(words, json_get_text(config, "model_type"), architecture->token_types > 1, draft, err);
    tokenizer_free(words);
    return ok;
}

static bool write_preprocessor(const merger *self, const char *draft, error *err) {
    image_preprocessor found;
    if (!preprocessor_read(preprocessor_folder(&self->from.adapted.source), &self->from.adapted.architecture, &found,
                           err))
        return false;
    json_t *files = preprocessor_export(&found, 0, NULL);
    const bool ok =
        json_write_file(path_join(draft, PREPROCESSOR_FILE).text, json_object_get(files, PREPROCESSOR_FILE), true, err);
    json_decref(files);
    preprocessor_free(&found);
    return ok;
}

static bool write_processor(const merger *self, const char *draft, error *err) {
    if (self->from.adapted.architecture.input == INPUT_PIXELS)
        return write_preprocessor(self, draft, err);
    static const char *const names[] = {PROCESSOR_FILES};
    const char *base = self->from.adapted.source.base.folder.text;
    for (size_t i = 0; i < COUNT(names) && self->from.adapted.architecture.wrapper; i++)
        if (path_exists(path_join(base, names[i]).text) && !model_export_copy(base, names[i], draft, err))
            return false;
    return true;
}

static bool write_companions(const merger *self, const char *draft, error *err) {
    const model_source *source = &self->from.adapted.source;
    json_t *config = tuning_export_config(&self->from.adapted.architecture, &self->from.adapted.tuning);
    bool ok = carry(self, "generation_config.json", source->base.folder.text, draft, err) &&
              write_tokenizer(self, config, draft, err) && write_processor(self, draft, err);
    const file_path own = path_join(source->adapter_folder.text, "generation_config.json");
    json_t *generation = NULL;
    ok = ok && (!path_exists(own.text) || json_read_file(own.text, &generation, err));
    adopt_token_ids(wrapper_text_config(config), generation);
    if (self->from.adapted.architecture.wrapper && json_object_get(config, "eos_token_id"))
        adopt_token_ids(config, generation);
    json_decref(generation);
    ok = ok && model_export_config(config, draft, self->type, err);
    json_decref(config);
    return ok;
}

/* A model without an adapter is only being widened, and keeps its own. */
static bool write_card(const merger *self, const char *draft, error *err) {
    const model_source *source = &self->from.adapted.source;
    if (*source->adapter_folder.text)
        return model_card_write_merged(source->adapter_folder.text, draft, err);
    return path_exists(path_join(source->base.folder.text, MODEL_CARD).text)
               ? model_export_copy(source->base.folder.text, MODEL_CARD, draft, err)
               : model_card_write(NULL, draft, err);
}

static bool fill_draft(void *context, const char *draft, error *err) {
    merger *self = context;
    return write_companions(self, draft, err) && write_weights(self, draft, err) && write_card(self, draft, err) &&
           run_keys_export(self->folder, draft, err);
}

bool merge_write(const char *folder, const char *out, dtype type, quantize_choice quantize, file_path *base,
                 error *err) {
    merger self = {.folder = folder, .type = type};
    const bool ok = merged_open(&self.from, folder, quantize, err) && new_folder_write(out, fill_draft, &self, err);
    if (ok)
        *base = merged_describe_base(&self.from);
    merged_close(&self.from);
    return ok;
}
