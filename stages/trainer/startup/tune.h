/* What trains: every weight, or an adapter. */
#pragma once

#include "models/model.h"
#include "wire/stage.h"

typedef struct {
    int kind;
    const char *adapter;
    int64_t rank, prompt_rows;
    double alpha, dropout;
    text_list targets;
    bool stabilised, other_base;
} tune_settings;

extern const option tune_options[];

bool tune_asks_for_adapter(const stage *owner, const tune_settings *settings);
/* Fills config->adapter from the options, or checks them against the adapter that it already holds; resolves them. */
bool tune_settle(stage *owner, const tune_settings *settings, model_config *config, error *err);
