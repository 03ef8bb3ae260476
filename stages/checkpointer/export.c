#include "export.h"

#include <stdio.h>

#include "base/options.h"
#include "formats/model_export.h"
#include "formats/new_folder.h"
#include "formats/quantized/files.h"
#include "formats/run/checkpoint.h"
#include "formats/run/final_files.h"
#include "formats/run/origin.h"
#include "formats/run/run_folder.h"
#include "formats/run/run_keys.h"
#include "formats/run/run_step.h"
#include "formats/weights_hash.h"
#include "hub/hub.h"
#include "merge.h"
#include "models/architecture.h"
#include "models/preprocessor.h"
#include "probe.h"
#include "stages/checkpointer/gguf/gguf_export.h"
#include "text/tokenizer/tokenizer.h"

typedef struct {
    const char *step;
    int dtype, quant, base_quantize;
    bool merge;
} export_settings;

#define AT(field) OPTION_AT(export_settings, field)
static const option options[] = {
    {"step", AT(step), .fallback = "last", .help = "A step that has a checkpoint, best (by validation loss) or last."},
    {"dtype", AT(dtype), .choices = DTYPE_CHOICES, .help = "The type of a folder's weights; fp32 unless given."},
    {"quant", AT(quant), .choices = QUANT_CHOICES, .help = "The type of a GGUF file's weights; q8_0 unless given."},
    {"merge", AT(merge), .fallback = "false",
     .help = "Add a LoRA adapter to its base, and write a whole model. Prints how far that moves the logits. A GGUF "
             "file is always merged."},
    {"base-quantize", AT(base_quantize), .fallback = "auto", .choices = QUANTIZE_CHOICES,
     .help = "The base to merge into: as the adapter was tuned on it, as its files have it, or through NF4."},
    {0},
};

static bool names_weights(const char *typed) {
    return hub_is_meant(typed) || checkpoint_is(typed) || adapter_folder_is(typed) ||
           path_exists(path_join(typed, "config.json").text);
}

static bool find_source(const char *run, const char *wanted, file_path *out, error *err) {
    model_location latest;
    if (text_equal(wanted, "last")) {
        if (!(names_weights(run) || run_folder_require(run, err)) || !model_locate(run, &latest, err))
            return false;
        *out = latest.folder;
        return true;
    }
    return run_step_locate(run, wanted, out, err);
}

static bool report_merge(const char *source, const char *out, error *err) {
    probe_result probe;
    if (!probe_compare(source, out, &probe, err))
        return wrap(err, "comparing %s with the adapter", out);
    if (probe.ran)
        text_print_line(stdout, "largest logit change on a short probe: %.3g, among logits of up to %.3g",
                        probe.largest_change, probe.largest_logit);
    else
        text_print_line(stdout, "the logits were not compared: that needs %s of memory, and %s is free",
                        figure_bytes(probe.needed_bytes).text, figure_bytes(probe.available_bytes).text);
    return true;
}

typedef struct {
    const char *source;
    dtype type;
} plain_export;

/* An adapter's base need not be at hand, so its folder keeps the inputs that its run stated. */
static bool takes_types(const char *source, const tokenizer *words) {
    model_architecture architecture;
    if (adapter_folder_is(source) ||
        !architecture_read(path_join(source, "config.json").text, &architecture, &(error){0}))
        return tokenizer_states_types(words);
    const bool has_several = architecture.token_types > 1;
    architecture_free(&architecture);
    return has_several;
}

/* A run's folder may name a class under which AutoTokenizer gives other ids than were trained on. */
static bool settle_tokenizer(const char *source, const char *draft, error *err) {
    tokenizer *words;
    json_t *config = NULL;
    if (!(checkpoint_is(source) || path_exists(path_join(source, FINAL_STAMP).text)) ||
        !tokenizer_open(source, &words, &(error){0}))
        return true;
    const bool ok =
        (adapter_folder_is(source) || json_read_file(path_join(source, "config.json").text, &config, err)) &&
        tokenizer_write(words, json_get_text(config, "model_type"), takes_types(source, words), draft, err);
    json_decref(config);
    tokenizer_free(words);
    return ok;
}

/* peft checks no hash, so it must not be sent to other weights. */
static bool is_tuned_on(const char *base, const json_t *extras) {
    weights_hash found;
    return weights_hash_of(base, &found, &(error){0}) &&
           text_equal(hash_hex(found.whole).text, json_get_text(extras, "base_hash"));
}

/* A base in a run's origin/ moves with that run, so the export names it where it is now. */
static bool settle_base(const char *source, const char *draft, error *err) {
    const file_path path = path_join(draft, ADAPTER_CONFIG);
    json_t *config, *extras = NULL;
    if (!adapter_folder_is(source))
        return true;
    if (!json_read_file(path.text, &config, err))
        return false;
    json_read_file(path_join(draft, ADAPTER_EXTRAS).text, &extras, &(error){0});
    const char *named = json_get_text(config, "base_model_name_or_path"), *from = json_get_text(extras, "base_source");
    file_path found, real;
    bool ok = true;
    if (named && from && origin_resolve_base(source, named, from, &found, &(error){0}) &&
        realpath(found.text, real.text) && !text_equal(real.text, named) &&
        (!text_equal(found.text, from) || is_tuned_on(from, extras))) {
        json_object_set_new(config, "base_model_name_or_path", json_text(real.text));
        ok = json_write_file(path.text, config, true, err);
    }
    json_decref(extras);
    json_decref(config);
    return ok;
}

static bool fill_draft(void *context, const char *draft, error *err) {
    const plain_export *order = context;
    json_t *restated;
    const bool ok = preprocessor_restate(order->source, &restated, err) &&
                    model_export_fill(order->source, draft, order->type, restated, err) &&
                    settle_tokenizer(order->source, draft, err) && settle_base(order->source, draft, err) &&
                    run_keys_export(order->source, draft, err);
    json_decref(restated);
    return ok;
}

bool export_stamped(const char *checkpoint, const char *out, dtype type, const json_t *stamp, error *err) {
    json_t *restated;
    const bool ok =
        preprocessor_restate(checkpoint, &restated, err) && model_export(checkpoint, out, type, stamp, restated, err);
    json_decref(restated);
    return ok;
}

static bool has_quantized_files(const char *source) {
    tensor_store *files;
    const bool is = tensor_store_open(source, &files, &(error){0}) && quantized_files_any(files);
    tensor_store_free(files);
    return is;
}

static bool write_export(const export_settings *settings, const char *source, const char *out, error *err) {
    file_path base = {0};
    if (settings->merge && !adapter_folder_has(source))
        return fail(err, ERR_INPUT, "%s holds a whole model and no adapter, so there is nothing to merge", source);
    if (!settings->merge && settings->base_quantize != QUANTIZE_AUTO)
        return fail(err, ERR_INPUT, "--base-quantize needs --merge");
    if (settings->merge || has_quantized_files(source)
            ? !merge_write(source, out, settings->dtype, (quantize_choice)settings->base_quantize, &base, err)
            : !model_folder_verify(source, err) ||
                  !new_folder_write(out, fill_draft, &(plain_export){source, settings->dtype}, err))
        return false;
    text_print_line(stdout, "%s %s to %s", settings->merge ? "merged" : "exported", source, out);
    if (*base.text)
        text_print_line(stdout, "%s", base.text);
    fflush(stdout);
    return !settings->merge || report_merge(source, out, err);
}

static bool write_gguf(const export_settings *settings, const char *source, const char *out, error *err) {
    text_list notes = {0};
    const bool ok = gguf_export(source, out, settings->quant, (quantize_choice)settings->base_quantize, &notes, err);
    if (ok) {
        text_print_line(stdout, "exported %s to %s, with %s for Ollama", source, out, gguf_modelfile_path(out).text);
        fflush(stdout);
        EACH (note, &notes)
            text_print_line(stderr, "gradpipe export: %s", *note);
    }
    text_list_free(&notes);
    return ok;
}

static bool check_target(const char *out, bool is_gguf, const json_t *given, error *err) {
    if (is_gguf && json_get_text(given, "dtype"))
        return fail(err, ERR_INPUT, "--dtype is for a folder; a GGUF file takes --quant " QUANT_CHOICES);
    if (!is_gguf && json_get_text(given, "quant"))
        return fail(err, ERR_INPUT, "--quant is for a GGUF file, and %s does not end in .gguf", out);
    return (is_gguf ? new_file_check_vacant : new_folder_check_vacant)(out, err);
}

int export_main(int argc, char **argv) {
    export_settings settings = {0};
    json_t *given;
    text_list words = options_command_values(
        argc, argv, "MODEL_OR_RUN OUT",
        "Writes the weights of a run, a model or an adapter to the new folder OUT, as transformers or peft loads them. "
        "If OUT ends in .gguf, it is one file for llama.cpp and Ollama.",
        options, &settings, &given);
    file_path run = path_expand(words.items[0]), out = path_expand(words.items[1]), source;
    text_list_free(&words);
    const bool is_gguf = text_ends(out.text, ".gguf");
    error err;
    const bool ok = check_target(out.text, is_gguf, given, &err) &&
                    find_source(run.text, settings.step, &source, &err) &&
                    (is_gguf ? write_gguf : write_export)(&settings, source.text, out.text, &err);
    json_decref(given);
    if (!ok)
        return error_print("gradpipe export", &err);
    final_files_mention_edits("gradpipe export", run.text, source.text);
    return 0;
}
