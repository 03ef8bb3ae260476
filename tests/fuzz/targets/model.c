/* A config.json, with keys of the target's own: `preprocessor`, its preprocessor_config.json; `adapter`, an
 * adapter_config.json, with `module`, the layer that has its one tensor; and `ranks`, to split it over. What is
 * accepted is declared, and run forward and backward on a device that only counts. */
#include "models/adapters/apply.h"
#include "models/load.h"
#include "models/preprocessor.h"
#include "nn/store/tracking.h"
#include "tests/fuzz/fuzz.h"

/* More would only take longer. */
enum { MOST_RUN_LAYERS = 64 };

static file_path write_adapter(const json_t *config, const char *module) {
    json_t *header = json_build("{s{ss s[i] s[ii]}}", adapter_low_rank_name(module ? module : "q_proj", 'A').text,
                                "dtype", "F32", "shape", 0, "data_offsets", 0, 0);
    buffer file = {0};
    buffer_append(&file, &(uint64_t){0}, sizeof(uint64_t));
    json_append(&file, header, 0);
    memcpy(file.items, &(uint64_t){file.count - sizeof(uint64_t)}, sizeof(uint64_t));
    fuzz_write("adapter", ADAPTER_WEIGHTS, file.items, file.count);
    free(file.items);
    json_decref(header);
    return path_folder(fuzz_write_json("adapter", ADAPTER_CONFIG, config).text);
}

static void run_pass(model *outline) {
    const bool reads_pixels = outline->architecture->input == INPUT_PIXELS;
    device *on = outline->parameters.device;
    const int64_t prompt_rows = adapter_prompt_rows(&outline->tuning.adapter);
    ragged_batch rows;
    const int64_t tokens = reads_pixels ? architecture_image_tokens(outline->architecture) : prompt_rows + 1;
    ragged_init(&rows, on,
                model_capacity(outline->architecture,
                               (ragged_capacity){tokens, tokens, prompt_rows, .image_size = reads_pixels ? 7 : 0}));
    if (reads_pixels)
        ragged_load_image(&rows, on, NULL);
    else
        ragged_load_text(&rows, on, &(int32_t){0}, 1);
    tape t = {on, &rows, .recording = true, .gradient_scale = 1};
    parameters_allocate_gradient(&outline->parameters, NULL);
    tracking_begin(&outline->parameters);
    op_head(&t, blocks_forward(&outline->blocks, &t), &outline->output, (head_options){0});
    blocks_backward(&outline->blocks, &t, NULL);
    CHECK(on->peak_bytes > 0);
    tape_free(&t);
    ragged_free(&rows);
}

static void use_model(const model_source *source, const model_architecture *architecture,
                      const image_preprocessor *preprocessor, int64_t ranks) {
    const pixel_rule *pixels = &preprocessor->pixels;
    model_spec spec = {architecture, .tuning = {source->classes, source->classes, source->adapter, .pixels = *pixels}};
    error err = {0};
    for (int64_t i = 0; i < pixels->channels; i++)
        CHECK(isfinite(pixels->scale[i]) && isfinite(pixels->shift[i]));
    CHECK(isfinite(architecture->init_deviation));
    json_t *config = tuning_export_config(architecture, &spec.tuning);
    if (architecture->input == INPUT_PIXELS)
        json_decref(preprocessor_export(preprocessor, 32, config));
    json_decref(config);
    if (source->adapter.kind != ADAPTER_NONE)
        json_decref(adapter_peft_config(architecture, &spec.tuning, "base"));
    if (ranks > 1 && ranks <= 128 && fuzz_accepted(architecture_check_split(architecture, ranks, &err), &err))
        spec.layout.tensor = (parallel_rank){(int)ranks - 1, (int)ranks};
    model *outline = model_outline(&spec);
    CHECK(parameters_count(&outline->parameters, true) > 0);
    if (!spec.layout.tensor.size && architecture->layers <= MOST_RUN_LAYERS)
        run_pass(outline);
    model_free(outline);
}

void fuzz_model(const char *data, size_t size) {
    json_t *root = json_loadb(data, size, 0, NULL), *empty = json_object();
    const json_t *preprocessor = json_object_get(root, "preprocessor"), *adapter = json_object_get(root, "adapter");
    const file_path folder = adapter ? write_adapter(adapter, json_get_text(root, "module")) : (file_path){""};
    fuzz_write_json("model", PREPROCESSOR_FILE, preprocessor ? preprocessor : empty);
    const file_path path = fuzz_write("model", "config.json", data, size);
    model_source source;
    model_architecture architecture;
    error err = {0};
    if (fuzz_accepted(model_source_open(path.text, adapter ? folder.text : NULL, false, &source, &architecture, &err),
                      &err)) {
        image_preprocessor read = {0};
        if (architecture.input != INPUT_PIXELS ||
            fuzz_accepted(preprocessor_read(source.base.folder.text, &architecture, &read, &err), &err))
            use_model(&source, &architecture, &read, json_get_integer(root, "ranks", 1));
        preprocessor_free(&read);
        architecture_free(&architecture);
        model_source_free(&source);
    }
    json_decref(empty);
    json_decref(root);
}
