#include "formats/adapter.h"

#include <math.h>
#include <stdio.h>

#include "formats/adapter_targets.h"
#include "formats/published/expert_files.h"
#include "formats/run/checkpoint.h"
#include "formats/run/run_folder.h"
#include "formats/tensor_store.h"
#include "hub/hub.h"
#include "hub/name.h"

static const char low_rank_prefix[] = ADAPTER_PREFIX, low_rank_suffix[] = ".lora_A.weight",
                  embedding_suffix[] = ".lora_embedding_A";
/* peft would pass over a prompt's token rows and give other logits, so such an adapter has a type that it refuses. */
static const char prompt_and_tokens[] = "PROMPT_AND_TOKENS";
static const struct {
    const char *name, *peft_type;
} kinds[] = {{"full", NULL}, {"lora", "LORA"}, {"prompt", "PROMPT_TUNING"}, {"deep_prompt", "DEEP_PROMPT"}};

const char *adapter_kind_name(adapter_kind kind) {
    return kinds[kind].name;
}

const char *adapter_peft_type(const adapter_settings *self) {
    return self->kind == ADAPTER_PROMPT && self->token_indices ? prompt_and_tokens : kinds[self->kind].peft_type;
}

double adapter_scale(const adapter_settings *self) {
    return self->alpha / (self->stabilised ? sqrt((double)self->rank) : (double)self->rank);
}

json_t *adapter_alpha_json(double alpha) {
    return alpha == floor(alpha) ? json_integer((json_int_t)alpha) : json_real(alpha);
}

int64_t adapter_prompt_rows(const adapter_settings *self) {
    return self->kind == ADAPTER_PROMPT || self->kind == ADAPTER_DEEP_PROMPT ? self->prompt_rows : 0;
}

file_path adapter_low_rank_name(const char *module, char side) {
    return path_format("%s%s.lora_%c.weight", low_rank_prefix, module, side);
}

file_path adapter_embedding_factor_name(const char *module, char side) {
    return path_format("%s%s.lora_embedding_%c", low_rank_prefix, module, side);
}

file_path adapter_magnitude_name(const char *module) {
    return path_format("%s%s.lora_magnitude_vector", low_rank_prefix, module);
}

file_path adapter_head_name(adapter_kind kind, const char *tensor) {
    return path_format("%s%s", kind == ADAPTER_LORA ? ADAPTER_PREFIX : "base_model.", tensor);
}

static bool lies_within(const char *module, const char *outer) {
    return outer && strstr(path_format(".%s.", module).text, path_format(".%s.", outer).text);
}

bool adapter_trains_module(const adapter_settings *self, const char *module) {
    EACH (listed, &self->trained_modules)
        if (lies_within(module, *listed))
            return true;
    return false;
}

bool adapter_saves_module(const adapter_settings *self, const char *module) {
    /* peft adds these to the list of any classifier. */
    bool saves = !self->config || lies_within(module, "classifier") || lies_within(module, "pre_classifier");
    size_t index;
    const json_t *listed;
    json_array_foreach (json_object_get(self->config, "modules_to_save"), index, listed)
        saves |= lies_within(module, json_string_value(listed));
    return saves;
}

bool adapter_target_names(const char *target, const char *module, bool any_case) {
    const size_t size = strlen(target), whole = strlen(module);
    return text_ends(module, target) && (any_case || text_equal(module + whole - size, target)) &&
           (size == whole || module[whole - size - 1] == '.');
}

bool adapter_folder_has(const char *folder) {
    return path_exists(path_join(folder, ADAPTER_CONFIG).text);
}

bool adapter_folder_is(const char *folder) {
    const bool has_model = path_exists(path_join(folder, "config.json").text) &&
                           (path_exists(path_join(folder, "model.safetensors").text) ||
                            path_exists(path_join(folder, "model.safetensors.index.json").text));
    return adapter_folder_has(folder) && (!has_model || hub_is_snapshot(folder));
}

/* To peft, a name that is no path is the hub's, though it have no owner or its owner be a folder here. */
static const char *scheme_for(const char *base) {
    hub_name name;
    const bool is_hidden = !path_exists(base) && !hub_is_meant(base) && !text_ends(base, ".json") &&
                           hub_name_of_model(path_format(HUB_SCHEME "%s", base).text, &name, &(error){0});
    return is_hidden ? HUB_SCHEME : "";
}

bool adapter_base(const adapter_settings *self, file_path *out, error *err) {
    const char *base = json_get_text(self->config, "base_model_name_or_path"),
               *revision = json_get_text(self->config, "revision");
    if (!base || !*base)
        return fail(err, ERR_INPUT,
                    "its " ADAPTER_CONFIG " names no base model; give that as run.model, and this as trainer.adapter");
    *out = revision && !path_exists(base) ? path_format("%s%s@%s", scheme_for(base), base, revision)
                                          : path_format("%s%s", scheme_for(base), base);
    return true;
}

static bool is_unused(const json_t *value) {
    return !value || json_is_null(value) || json_is_false(value) ||
           (json_is_object(value) && !json_object_size(value)) || (json_is_array(value) && !json_array_size(value)) ||
           text_equal(json_string_value(value), "none");
}

static bool is_among(const char *key, const char *const *keys, size_t count) {
    for (size_t i = 0; i < count; i++)
        if (text_equal(key, keys[i]))
            return true;
    return false;
}

/* PEFT keeps gaining variants, each switched on by a key use_NAME or NAME_config, so one of those is refused unless it
 * is known to be harmless: built here, or a detail of init_lora_weights. */
static bool changes_maths(const char *key) {
    static const char *const unbuilt[] = {"bias", "lora_bias", "layer_replication", "alora_invocation_tokens"};
    static const char *const harmless[] = {"use_rslora",      "use_dora",     "runtime_config",
                                           "megatron_config", "eva_config",   "loftq_config",
                                           "corda_config",    "astra_config", "lora_ga_config"};
    return is_among(key, unbuilt, COUNT(unbuilt)) ||
           ((text_starts(key, "use_") || text_ends(key, "_config")) && !is_among(key, harmless, COUNT(harmless)));
}

static bool check_features(json_t *config, error *err) {
    const char *key;
    json_t *value;
    json_object_foreach (config, key, value)
        if (changes_maths(key) && !is_unused(value))
            return fail(err, ERR_INPUT, "%s is not supported", key);
    /* These ways to start change the base's own weights, which the folder does not hold. */
    const char *start = json_get_text(config, "init_lora_weights"), *task = json_get_text(config, "task_type");
    if (start && !text_equal(start, "gaussian") && !text_equal(start, "eva") && !text_equal(start, "orthogonal"))
        return fail(err, ERR_INPUT, "init_lora_weights \"%s\" is not supported; PEFT can save it as a plain LoRA",
                    start);
    return !task || text_equal(task, "CAUSAL_LM") || text_equal(task, "SEQ_CLS") ||
           fail(err, ERR_INPUT, "task_type \"%s\" is not supported; CAUSAL_LM and SEQ_CLS are", task);
}

static double figure_or(const json_t *config, const char *key, double fallback) {
    return json_object_get(config, key) ? json_get_figure(config, key) : fallback;
}

bool adapter_check_token_ids(const json_t *ids, error *err) {
    json_t *seen = json_object();
    const json_t *id;
    size_t index;
    json_array_foreach (ids, index, id)
        if (json_is_integer(id) && json_integer_value(id) >= 0 && json_integer_value(id) < MOST_TUNED_VOCABULARY)
            json_object_set_new(seen, figure_count(json_integer_value(id)).text, json_true());
    const bool ok = json_array_size(ids) && json_object_size(seen) == json_array_size(ids);
    json_decref(seen);
    return ok || fail(err, ERR_INPUT, "trainable_token_indices must list token ids, each once");
}

/* What trains of the base itself. */
static bool read_trained_parts(adapter_settings *out, error *err) {
    json_t *indices = json_object_get(out->config, "trainable_token_indices"), *each;
    const char *key;
    size_t index;
    json_array_foreach (json_object_get(out->config, "modules_to_save"), index, each)
        if (json_is_string(each))
            PUSH(&out->trained_modules, text_copy(json_string_value(each)));
    out->keeps_tied = json_get_flag(out->config, "ensure_weight_tying");
    if (is_unused(indices))
        return true;
    out->token_indices = json_incref(indices);
    json_object_foreach (indices, key, each)
        if (!adapter_check_token_ids(each, err))
            return false;
    return json_is_object(indices) || adapter_check_token_ids(indices, err);
}

static bool read_settings(adapter_settings *out, error *err) {
    const json_t *config = out->config;
    const char *type = json_get_text(config, "peft_type");
    for (adapter_kind kind = ADAPTER_LORA; kind < COUNT(kinds); kind++)
        out->kind = text_equal(type, kinds[kind].peft_type) ? kind : out->kind;
    out->kind = text_equal(type, prompt_and_tokens) ? ADAPTER_PROMPT : out->kind;
    if (out->kind == ADAPTER_NONE)
        return fail(err, ERR_INPUT, "peft_type \"%s\" is not supported; LORA, PROMPT_TUNING and DEEP_PROMPT are",
                    type ? type : "");
    out->rank = json_object_get(config, "r") ? json_get_integer(config, "r", 0) : 8;
    out->alpha = figure_or(config, "lora_alpha", 8);
    out->dropout = figure_or(config, "lora_dropout", 0);
    out->stabilised = json_get_flag(config, "use_rslora");
    out->dora = out->kind == ADAPTER_LORA && json_get_flag(config, "use_dora");
    out->patterns = json_incref(out->config);
    out->prompt_rows = json_get_integer(config, "num_virtual_tokens", 0);
    if (out->kind != ADAPTER_LORA && (out->prompt_rows < 1 || out->prompt_rows > 1 << 20))
        return fail(err, ERR_INPUT, "num_virtual_tokens must be a whole number from 1 to %d", 1 << 20);
    if (out->rank < 1 || out->rank > 1 << 16)
        return fail(err, ERR_INPUT, "r must be a whole number from 1 to %d", 1 << 16);
    if (!(out->alpha > 0 && out->alpha < 1e9 && out->dropout >= 0 && out->dropout < 0.9999))
        return fail(err, ERR_INPUT, "lora_alpha must be above 0, and lora_dropout from 0 to below 1");
    return check_features(out->config, err) && adapter_check_patterns(config, err) && read_trained_parts(out, err);
}

static json_t *numbered_classes(int64_t count) {
    json_t *classes = json_array();
    for (int64_t i = 0; i < count; i++)
        json_array_append_new(classes, json_sprintf("LABEL_%" PRId64, i));
    return classes;
}

/* Whether the config reaches the experts' gate_up_proj or down_proj by a name that transformers 4 had for it. */
static bool selects_former(const json_t *config, const char *experts, bool is_down) {
    for (const expert_projections *of = expert_spellings; of->gate; of++)
        if (adapter_selects_module(config, path_format("%s.%s", experts, is_down ? of->down : of->gate).text))
            return true;
    return false;
}

/* A tensor's name has the experts, but not which of their parameters it is for. Of two, the first is in the inner
 * wrapper. Of one, only the config tells. Returns NULL if it does not. */
static const char *parameter_of_experts(const json_t *config, const tensor_store *files, const char *experts) {
    if (tensor_store_find(files, adapter_low_rank_name(path_format("%s" ADAPTER_INNER, experts).text, 'A').text))
        return EXPERTS_DOWN;
    bool gate_up = adapter_selects_parameter(config, path_format("%s." EXPERTS_GATE_UP, experts).text),
         down = adapter_selects_parameter(config, path_format("%s." EXPERTS_DOWN, experts).text);
    if (!gate_up && !down)
        gate_up = selects_former(config, experts, false), down = selects_former(config, experts, true);
    return gate_up == down ? NULL : gate_up ? EXPERTS_GATE_UP : EXPERTS_DOWN;
}

/* `module` is what a tensor's name has. */
static bool add_target(const tensor_store *files, const char *module, adapter_settings *out, error *err) {
    const bool is_inner = text_ends(module, ".experts" ADAPTER_INNER);
    if (!is_inner && !text_ends(module, ".experts")) {
        PUSH(&out->targets, text_copy(module));
        return true;
    }
    const file_path experts =
        path_format("%.*s", (int)(strlen(module) - (is_inner ? strlen(ADAPTER_INNER) : 0)), module);
    const char *parameter = is_inner ? EXPERTS_GATE_UP : parameter_of_experts(out->config, files, module);
    if (!parameter)
        return fail(err, ERR_INPUT,
                    "the adapter has one LoRA for %s, so its target_parameters must name either " EXPERTS_GATE_UP
                    " or " EXPERTS_DOWN,
                    module);
    PUSH(&out->targets, text_format("%s.%s", experts.text, parameter));
    return true;
}

/* The matrix that has a row for each class; or NULL. */
static const stored_tensor *find_head(const tensor_store *files, adapter_kind kind) {
    static const char *const names[] = {"score.weight", "classifier.weight", "classifier.out_proj.weight"};
    const stored_tensor *found = NULL;
    for (size_t i = 0; !found && i < COUNT(names); i++)
        found = tensor_store_find(files, adapter_head_name(kind, names[i]).text);
    return found;
}

static bool read_tensor_names(const char *folder, adapter_settings *out, error *err) {
    tensor_store *files;
    if (!tensor_store_open_adapter(folder, &files, err))
        return false;
    bool ok = true;
    for (size_t i = 0; ok && i < tensor_store_count_with_joined(files); i++) {
        const char *name = tensor_store_at(files, i)->is_part ? "" : tensor_store_at(files, i)->name;
        const char *suffix = text_ends(name, embedding_suffix) ? embedding_suffix : low_rank_suffix;
        size_t frame = strlen(low_rank_prefix) + strlen(suffix);
        if (text_starts(name, low_rank_prefix) && text_ends(name, suffix) && strlen(name) > frame)
            ok = add_target(
                files, path_format("%.*s", (int)(strlen(name) - frame), name + strlen(low_rank_prefix)).text, out, err);
    }
    const stored_tensor *head = find_head(files, out->kind);
    int64_t classes = head ? json_integer_value(json_array_get(head->shape, 0)) : 0;
    if ((int64_t)json_array_size(out->classes) != classes) {
        json_decref(out->classes);
        out->lacks_labels = true;
        out->classes = classes ? numbered_classes(MIN(classes, 1 << 20)) : NULL;
    }
    tensor_store_free(files);
    return ok && (out->kind != ADAPTER_LORA || out->targets.count > 0 ||
                  fail(err, ERR_INPUT, "the adapter in %s holds no LoRA tensor", folder));
}

static bool read_extras(const char *folder, adapter_settings *out, error *err) {
    file_path path = path_join(folder, ADAPTER_EXTRAS);
    json_t *extras = NULL, *each;
    size_t index;
    if (path_exists(path.text) && !json_read_file(path.text, &extras, err))
        return false;
    out->base_seed = json_get_integer(extras, "base_seed", -1);
    out->vocabulary = MAX(json_get_integer(extras, "vocabulary", 0), 0);
    if (json_get_text(extras, "base_hash"))
        snprintf(out->base_hash.text, sizeof out->base_hash.text, "%s", json_get_text(extras, "base_hash"));
    out->base_is_nf4 = text_equal(json_get_text(extras, "base_quantize"), "nf4");
    out->base_source = json_get_text(extras, "base_source") ? text_copy(json_get_text(extras, "base_source")) : NULL;
    out->classes =
        json_array_size(json_object_get(extras, "classes")) ? json_incref(json_object_get(extras, "classes")) : NULL;
    const bool states_problem = json_object_get(extras, "problem");
    out->problem = states_problem                      ? head_problem_of_name(json_get_text(extras, "problem"))
                   : json_array_size(out->classes) > 1 ? HEAD_SINGLE_LABEL /* all that earlier releases trained */
                                                       : HEAD_UNSETTLED;
    const bool states_texts = json_object_get(extras, HEAD_TEXTS_KEY);
    out->texts = head_texts_of_name(json_get_text(extras, HEAD_TEXTS_KEY));
    json_decref(extras);
    if (states_texts && !out->texts)
        return fail(err, ERR_INPUT, "%s: " HEAD_TEXTS_KEY " must be single, pair or mixed", path.text);
    if (states_problem && !out->problem)
        return fail(err, ERR_INPUT, "%s: problem must be single_label, multi_label or regression", path.text);
    json_array_foreach (out->classes, index, each)
        if (!json_is_string(each))
            return fail(err, ERR_INPUT, "%s: classes must be a list of texts", path.text);
    return true;
}

static bool is_of_experts(const char *target) {
    return text_ends(target, ".experts." EXPERTS_GATE_UP) || text_ends(target, ".experts." EXPERTS_DOWN);
}

/* A run's own folders hold what it trained, in whatever case its targets were written. */
static bool check_targets(const char *folder, const adapter_settings *self, error *err) {
    const bool is_of_run = checkpoint_is(folder) || path_exists(path_join(folder, FINAL_STAMP).text);
    /* Whether peft loads the experts' depends on the family. A tied head's follow from the embedding's. */
    EACH (module, &self->targets)
        if (!is_of_experts(*module) && !(self->keeps_tied && text_equal(*module, "lm_head")) &&
            !adapter_check_target(self->config, *module, is_of_run, err))
            return wrap(err, "%s", path_join(folder, ADAPTER_CONFIG).text);
    return true;
}

bool adapter_read(const char *folder, adapter_settings *out, error *err) {
    file_path path = path_join(folder, ADAPTER_CONFIG);
    *out = (adapter_settings){0};
    if (!path_exists(path.text))
        return fail(err, ERR_INPUT, "%s is not an adapter's folder: it has no " ADAPTER_CONFIG, folder);
    bool ok = json_read_file(path.text, &out->config, err) && (read_settings(out, err) || wrap(err, "%s", path.text)) &&
              read_extras(folder, out, err) && read_tensor_names(folder, out, err) && check_targets(folder, out, err);
    if (!ok)
        adapter_free(out);
    return ok;
}

void adapter_free(adapter_settings *self) {
    text_list_free(&self->targets);
    text_list_free(&self->trained_modules);
    json_decref(self->patterns);
    json_decref(self->token_indices);
    json_decref(self->config);
    json_decref(self->classes);
    free(self->base_source);
    *self = (adapter_settings){0};
}
