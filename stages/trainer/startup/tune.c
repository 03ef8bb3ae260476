#include "tune.h"

#include <ctype.h>

#include "models/adapters/apply.h"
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
             "leaves out the head. For a mixture of experts, the default also has experts.gate_up_proj and "
             "experts.down_proj, and no router."},
    {"rslora", AT(stabilised), .defines_weights = true, .peers_agree = true, .training_only = true,
     .help = "Scale by the rank's square root instead; false unless set."},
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
           (adapter_check(adapter, architecture, err) ||
            blame(err, !adapter_kind_suits(adapter->kind, architecture) ? "tune"
                       : lora                                           ? "lora_targets"
                                                                        : "prompt_len")) &&
           check_room(adapter, architecture, err) && check_dropout(owner, adapter, architecture, err);
}
