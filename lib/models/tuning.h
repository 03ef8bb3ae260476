/* A model's tuning: what a run does with an architecture. It says which head the model has and which weights train.
 * It is a plain value that owns nothing. Zeroed, it trains every weight of a language model. */
#pragma once

#include "compute/device.h"
#include "formats/adapter.h"
#include "models/architecture.h"

typedef struct {
    const json_t *classes;       /* the labels of its classification head; NULL for a language head */
    const json_t *saved_classes; /* the labels of the head in the files that it starts from, or NULL */
    adapter_settings adapter;
    bool frozen;           /* the base never trains, even without an adapter */
    double router_balance; /* the weight of a mixture's balancing loss */
    pixel_rule pixels;     /* how a vision model's input is normalised; see preprocessor.h */
    head_problem problem;  /* of its classification head */
    head_texts texts;      /* that it learns from */
} model_tuning;

/* How many logits the head gives. */
int64_t tuning_outputs(const model_architecture *architecture, const model_tuning *tuning);
/* Whether the files have a head for other classes than the tuning's. A head whose classes have no names, such as
 * LABEL_0, serves any of as many. */
bool tuning_replaces_head(const model_architecture *architecture, const model_tuning *tuning);
/* The config.json of the tuned model, as a new object. */
json_t *tuning_export_config(const model_architecture *architecture, const model_tuning *tuning);
