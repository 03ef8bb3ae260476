#include "tune.h"

#include <ctype.h>

#include "formats/adapter_targets.h"
#include "models/adapters/apply.h"
#include "models/adapters/first_values.h"
#include "models/adapters/targets.h"
#include "models/adapters/trained.h"
#include "models/adapters/vocabulary.h"
#include "wire/events.h"

/* None has a fallback, since an adapter may bring its own value. */
#define AT(field) OPTION_AT(tune_settings, field)
const option tune_options[] = {
    {"tune", AT(kind), .defines_weights = true, .peers_agree = true, .choices = ADAPTER_CHOICES, .training_only = true,
     .help = "What trains: every weight (unless set), LoRA matrices, a prompt, or a prompt with rows for each layer."},
    {"adapter", AT(adapter), .defines_weights = true, .peers_agree = true, .resume = RESUME_CONTENT,
     .help = "A PEFT folder, a hub id or a run to start from, on top of run.model. It brings its own settings."},
    {"other_base", AT(other_base), .resume = RESUME_FREE,
     .help = "Put trainer.adapter on run.model even if it was tuned on other weights; false unless set."},
    {"lora_r", AT(rank), .defines_weights = true, .peers_agree = true, .min = 1, .max = 1 << 16, .training_only = true,
     .help = "LoRA's rank; 8 unless set."},
    {"lora_alpha", AT(alpha), .defines_weights = true, .peers_agree = true, .min = 1e-9, .max = 1e8,
     .training_only = true, .help = "LoRA's change is scaled by this over the rank; 16 unless set."},
    {"lora_dropout", AT(dropout), .max = 0.999, .training_only = true,
     .help = "Dropout on the input of each LoRA matrix; 0 unless set."},
    {"lora_targets", AT(targets), .defines_weights = true, .training_only = true,
     .help = "The linear layers that get LoRA, by the ends of their names as in PEFT; unless set, all-linear, which "
             "leaves out the embedding and the head. For a mixture of experts, the default also has "
             "experts.gate_up_proj and experts.down_proj, and no router."},
    {"rslora", AT(stabilised), .defines_weights = true, .peers_agree = true, .training_only = true,
     .help = "Scale by the rank's square root instead; false unless set."},
    {"rank_pattern", AT(rank_pattern), .defines_weights = true, .peers_agree = true, .training_only = true,
     .help = "Ranks in place of lora_r, as PATTERN:RANK. A pattern is a regular expression for the end of a module's "
             "name, and the first that matches counts."},
    {"alpha_pattern", AT(alpha_pattern), .defines_weights = true, .peers_agree = true, .training_only = true,
     .help = "The same for lora_alpha."},
    {"dora", AT(dora), .defines_weights = true, .peers_agree = true, .training_only = true,
     .help = "DoRA: each output of a LoRA target also learns its weights' norm; false unless set."},
    {"train_modules", AT(trained_modules), .defines_weights = true, .peers_agree = true, .training_only = true,
     .help = "Modules that train whole beside an adapter, by the ends of their names, as PEFT's modules_to_save."},
    {"ensure_weight_tying", AT(keeps_tied), .defines_weights = true, .peers_agree = true, .training_only = true,
     .help = "Keep a tied embedding and head one table when train_modules names either; false unless set, as in PEFT."},
    {"prompt_len", AT(prompt_rows), .defines_weights = true, .peers_agree = true, .min = 1, .max = 1 << 20,
     .training_only = true, .help = "The rows of a tuned prompt; 16 unless set."},
    {0},
};

static bool is_set(const stage *owner, const char *key) {
    return json_get_text(owner->values, key) != NULL;
}

bool tune_asks_for_adapter(const stage *owner, const tune_settings *settings) {
    return is_set(owner, "tune") && settings->kind != ADAPTER_NONE;
}

static adapter_settings from_options(stage *owner, const tune_settings *settings,
                                     const model_architecture *architecture) {
    adapter_settings made = {
        .kind = is_set(owner, "tune") ? (adapter_kind)settings->kind : ADAPTER_NONE,
        .rank = is_set(owner, "lora_r") ? settings->rank : 8,
        .alpha = is_set(owner, "lora_alpha") ? settings->alpha : 16,
        .dropout = is_set(owner, "lora_dropout") ? settings->dropout : 0,
        .stabilised = is_set(owner, "rslora") && settings->stabilised,
        .prompt_rows = is_set(owner, "prompt_len") ? settings->prompt_rows : 16,
    };
    made.dora = made.kind == ADAPTER_LORA && is_set(owner, "dora") && settings->dora;
    made.keeps_tied = made.kind != ADAPTER_NONE && is_set(owner, "ensure_weight_tying") && settings->keeps_tied;
    if (made.kind != ADAPTER_NONE)
        made.trained_modules = settings->trained_modules;
    EACH (target, &settings->targets)
        PUSH(&made.targets, text_copy(*target));
    /* A resumed run has a matrix for each target, even for one that was written in capitals. */
    const json_t *start = stage_fact(owner, "start");
    if (json_get_flag(start, "finished") || (json_get_text(start, "checkpoint") && !json_get_flag(start, "branch")))
        EACH (target, &made.targets)
            for (char *letter = *target; *letter; letter++)
                *letter = (char)tolower((unsigned char)*letter);
    if (!made.targets.count && made.kind == ADAPTER_LORA)
        made.targets = adapter_default_targets(architecture);
    return made;
}

/* `value` is NULL for a key that this kind of tuning does not use. */
static bool resolve_key(stage *owner, const adapter_settings *adapter, const char *key, const char *value, error *err) {
    const char *given = json_get_text(owner->values, key);
    if (value && given && adapter->config && !text_equal(given, value))
        return fail_key(err, key, "is %s, but the adapter has %s; `trainer.%s=` unsets it", given, value, key);
    if (value)
        stage_resolve(owner, key, "%s", value);
    else if (given && owner->rank == 0)
        event_warn(owner, "trainer.%s has no effect on tune = %s", key, adapter_kind_name(adapter->kind));
    return true;
}

static bool resolve_targets(stage *owner, const tune_settings *settings, const adapter_settings *adapter,
                            const model_architecture *architecture, error *err) {
    if (adapter->kind != ADAPTER_LORA)
        return resolve_key(owner, adapter, "lora_targets", NULL, err);
    if (!adapter->config && !settings->targets.count) {
        buffer list = {0};
        EACH (target, &adapter->targets)
            buffer_print(&list, "%s%s", list.count ? ", " : "", *target);
        stage_resolve(owner, "lora_targets", "%s", list.items);
        free(list.items);
    }
    return !adapter->config || !settings->targets.count ||
           adapter_targets_agree(adapter, architecture, &settings->targets) ||
           fail_key(err, "lora_targets", "are not the layers that the adapter has; `trainer.lora_targets=` unsets it");
}

/* These keys stay unset unless they are given, and then they must agree with a saved adapter. */
static bool check_given(stage *owner, const adapter_settings *adapter, const char *key, bool applies, bool agrees,
                        error *err) {
    if (!applies)
        return resolve_key(owner, adapter, key, NULL, err);
    return !is_set(owner, key) || !adapter->config || agrees ||
           fail_key(err, key, "is not what the adapter has; `trainer.%s=` unsets it", key);
}

/* Adds peft's object for the key to `patterns`, if it has entries. */
static bool parse_pattern(const char *key, const text_list *entries, json_t *patterns, error *err) {
    EACH (entry, entries) {
        const char *colon = strrchr(*entry, ':');
        char *end = NULL;
        const double value = colon ? strtod(colon + 1, &end) : 0;
        if (!colon || colon == *entry || *end || !(value > 0 && value < 1e9) ||
            text_valid_utf8(*entry, strlen(*entry)) < strlen(*entry))
            return fail_key(err, key, "has `%s`; write PATTERN:NUMBER, such as q_proj:16, with a number above 0%s",
                            *entry, colon ? "" : ". Each comma ends an entry, so write x{1,2} as xx?, or as (x|xx)");
        json_object_update_missing_new(patterns, json_build("{s{}}", key));
        char *pattern = text_trimmed(*entry, (size_t)(colon - *entry));
        json_object_update_missing_new(json_object_get(patterns, key),
                                       json_build("{so}", pattern, adapter_alpha_json(value)));
        free(pattern);
    }
    return adapter_check_patterns(patterns, err) || blame(err, key);
}

/* A saved pattern may also have entries for a mixture's experts, whose rank was doubled. */
static bool same_numbers(json_t *given, const json_t *saved) {
    const char *pattern;
    json_t *value;
    json_object_foreach (given, pattern, value)
        if (json_number_value(json_object_get(saved, pattern)) != json_number_value(value))
            return false;
    return true;
}

static bool resolve_patterns(stage *owner, const tune_settings *settings, adapter_settings *adapter, error *err) {
    static const char *const keys[] = {"rank_pattern", "alpha_pattern"};
    json_t *given = json_object();
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT(keys); i++)
        ok = parse_pattern(keys[i], i ? &settings->alpha_pattern : &settings->rank_pattern, given, err) &&
             check_given(owner, adapter, keys[i], adapter->kind == ADAPTER_LORA,
                         same_numbers(json_object_get(given, keys[i]), json_object_get(adapter->patterns, keys[i])),
                         err);
    if (!adapter->config && adapter->kind == ADAPTER_LORA)
        adapter->patterns = json_incref(given);
    json_decref(given);
    return ok;
}

static bool resolve_variants(stage *owner, const tune_settings *settings, adapter_settings *adapter,
                             const model_architecture *architecture, error *err) {
    const bool adapts = adapter->kind != ADAPTER_NONE;
    return resolve_patterns(owner, settings, adapter, err) &&
           check_given(owner, adapter, "dora", adapter->kind == ADAPTER_LORA, settings->dora == adapter->dora, err) &&
           check_given(owner, adapter, "ensure_weight_tying", adapts, settings->keeps_tied == adapter->keeps_tied,
                       err) &&
           check_given(owner, adapter, "train_modules", adapts,
                       !settings->trained_modules.count ||
                           adapter_modules_agree(adapter, architecture, &settings->trained_modules),
                       err);
}

/* Dropout is the one setting that an adapter's weights do not depend on, so the options may override it. */
static adapter_settings from_saved(const stage *owner, const tune_settings *settings, const adapter_settings *saved) {
    adapter_settings made = *saved;
    if (made.kind == ADAPTER_LORA && is_set(owner, "lora_dropout")) {
        made.dropout = settings->dropout;
        made.config = json_copy(saved->config);
        json_object_set_new(made.config, "lora_dropout", json_real(settings->dropout));
    }
    return made;
}

static bool check_room(const adapter_settings *adapter, const model_architecture *architecture, error *err) {
    const int64_t rows = adapter_prompt_rows(adapter);
    return !rows || architecture->max_positions - rows >= 2 ||
           fail_key(err, "prompt_len", "leaves one of the model's %" PRId64 " positions, and a row needs two",
                    architecture->max_positions);
}

static bool check_dropout(const stage *owner, const adapter_settings *adapter, const model_architecture *architecture,
                          error *err) {
    return adapter->kind != ADAPTER_LORA || adapter->dropout == 0 || stage_command_is(owner, "eval") ||
           adapter_takes_dropout(adapter, architecture) ||
           fail_key(err, "lora_dropout",
                    "cannot apply to a mixture's experts or router, as in peft; set it to 0, or leave those out of "
                    "trainer.lora_targets");
}

/* If a user sets an adapter's options and forgets `tune`, every weight would train instead of that adapter. */
static bool check_kind_is_set(const stage *owner, error *err) {
    for (const option *row = tune_options; row->name && !is_set(owner, "tune"); row++)
        if (is_set(owner, row->name))
            return fail_key(err, row->name, "describes an adapter; set trainer.tune to lora, prompt or deep_prompt");
    return true;
}

bool tune_resolve(stage *owner, const tune_settings *settings, const model_architecture *architecture,
                  const adapter_settings *saved, adapter_settings *out, error *err) {
    if (!saved->config && !check_kind_is_set(owner, err))
        return false;
    *out = saved->config ? from_saved(owner, settings, saved) : from_options(owner, settings, architecture);
    const adapter_settings *adapter = out;
    const bool lora = adapter->kind == ADAPTER_LORA, prompts = adapter_prompt_rows(adapter) > 0;
    const char *stabilised = adapter->stabilised ? "true" : "false";
    return resolve_key(owner, adapter, "tune", adapter_kind_name(adapter->kind), err) &&
           resolve_key(owner, adapter, "lora_r", lora ? path_format("%" PRId64, adapter->rank).text : NULL, err) &&
           resolve_key(owner, adapter, "lora_alpha", lora ? figure_exact(adapter->alpha).text : NULL, err) &&
           resolve_key(owner, adapter, "lora_dropout", lora ? figure_exact(adapter->dropout).text : NULL, err) &&
           resolve_key(owner, adapter, "rslora", lora ? stabilised : NULL, err) &&
           resolve_key(owner, adapter, "prompt_len",
                       prompts ? path_format("%" PRId64, adapter->prompt_rows).text : NULL, err) &&
           resolve_targets(owner, settings, adapter, architecture, err) &&
           resolve_variants(owner, settings, out, architecture, err) &&
           (adapter_check(adapter, architecture, err) ||
            blame(err, !adapter_kind_suits(adapter->kind, architecture) ? "tune"
                       : lora                                           ? "lora_targets"
                                                                        : "prompt_len")) &&
           check_room(adapter, architecture, err) && check_dropout(owner, adapter, architecture, err);
}

/* ---- Once the head is known ---- */

static bool check_pattern_names(const adapter_settings *adapter, const char *key, const text_list *reached,
                                error *err) {
    const char *pattern;
    json_t *value;
    json_object_foreach (json_object_get(adapter->patterns, key), pattern, value) {
        bool names = false;
        EACH (name, reached)
            names |= adapter_pattern_names(pattern, *name);
        if (!names)
            return fail_key(err, key, "has `%s`, which matches the end of no LoRA target's name, such as %s", pattern,
                            reached->items[reached->count - 1]);
    }
    return true;
}

static bool check_lora_options(const model *outline, const adapter_settings *adapter, error *err) {
    if (!targets_check(outline, adapter, err))
        return blame(err, "lora_targets");
    text_list reached = targets_reached(outline, adapter);
    const bool ok =
        (reached.count || fail_key(err, "train_modules", "has all of LoRA's targets, which leaves it none")) &&
        check_pattern_names(adapter, "rank_pattern", &reached, err) &&
        check_pattern_names(adapter, "alpha_pattern", &reached, err);
    text_list_free(&reached);
    return ok;
}

static bool check_options(const model *outline, const adapter_settings *adapter, error *err) {
    if (!trained_check_modules(outline, adapter, err))
        return blame(err, "train_modules");
    if (adapter->keeps_tied && !(vocabulary_is_tied(outline) && vocabulary_trains_whole(outline, adapter, TABLE_HEAD)))
        return fail_key(err, "ensure_weight_tying",
                        "is for a tied language head that trainer.train_modules names; added tokens stay tied by "
                        "themselves, and LoRA's matrices cannot be tied");
    return adapter->kind != ADAPTER_LORA || check_lora_options(outline, adapter, err);
}

/* Under ensure_weight_tying, peft gives the head and the embedding the same LoRA matrices, but a gradient and a state
 * for each. Such an adapter cannot train on here as it would there. */
static bool check_saved(const model_spec *spec, const model_source *source, error *err) {
    model *outline = model_outline(spec);
    const bool ties_lora = spec->tuning.adapter.keeps_tied && vocabulary_is_tied(outline) && outline->output.lora;
    const bool ok = ties_lora ? fail(err, ERR_INPUT,
                                     "the adapter ties the head's LoRA to the embedding's (ensure_weight_tying), which "
                                     "cannot be trained here; set that to false in its " ADAPTER_CONFIG
                                     ", and add lm_head to its target_modules")
                              : first_values_check_tables(outline, source, err);
    model_free(outline);
    return ok;
}

bool tune_check(const stage *owner, const model_architecture *architecture, const model_tuning *tuning,
                const model_source *source, error *err) {
    if (tuning->adapter.kind == ADAPTER_NONE || tuning->frozen)
        return true;
    if (tuning->adapter.config)
        return owner->rank > 0 || check_saved(&(model_spec){architecture, .tuning = *tuning}, source, err);
    model *outline = model_outline(&(model_spec){architecture, .tuning = {.classes = tuning->classes}});
    const bool ok = check_options(outline, &tuning->adapter, err);
    model_free(outline);
    return ok;
}

bool tune_trains_head(const model_architecture *architecture, const adapter_settings *adapter) {
    if (adapter->kind == ADAPTER_NONE)
        return false;
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    const bool trains = vocabulary_trains_whole(outline, adapter, TABLE_HEAD) ||
                        (adapter->kind == ADAPTER_LORA && targets_reach_table(outline, adapter, TABLE_HEAD));
    model_free(outline);
    return trains;
}
