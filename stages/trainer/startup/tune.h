/* What trains: every weight, or an adapter. */
#pragma once

#include "models/load.h"
#include "wire/stage.h"

typedef struct {
    int kind;
    const char *adapter;
    int64_t rank, prompt_rows;
    double alpha, dropout;
    text_list targets, rank_pattern, alpha_pattern, trained_modules;
    bool stabilised, dora, keeps_tied, other_base;
} tune_settings;

extern const option tune_options[];

bool tune_asks_for_adapter(const stage *owner, const tune_settings *settings);
/* Makes the adapter that the options describe, or checks them against the `saved` one, which `out` then points into.
 * Resolves the options. */
bool tune_resolve(stage *owner, const tune_settings *settings, const model_architecture *architecture,
                  const adapter_settings *saved, adapter_settings *out, error *err);
/* What can be checked only once the tuning has its head. */
bool tune_check(const stage *owner, const model_architecture *architecture, const model_tuning *tuning,
                const model_source *source, error *err);
/* Whether the adapter can change the logit of any token through the language head. */
bool tune_trains_head(const model_architecture *architecture, const adapter_settings *adapter);
