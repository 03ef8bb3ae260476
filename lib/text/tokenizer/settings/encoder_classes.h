/* What the classes of BERT, RoBERTa and XLM-RoBERTa build. They take only the vocabulary from tokenizer.json, and make
 * the other parts from the settings. */
#pragma once

#include "text/tokenizer/models/model.h"

typedef struct class_pipeline {
    token_model_kind model;
    const char *opening_key, *closing_key; /* the settings that name the tokens around a text */
    /* A new object of the parts that the settings decide; NULL after a failure. Its `model` has only the fields that
     * must be so. */
    json_t *(*parts)(const json_t *settings, const json_t *root, error *err);
    /* A new post_processor. Each token is a list of its text and its id. */
    json_t *(*frame)(const json_t *settings, json_t *opening, json_t *closing);
} class_pipeline;

extern const class_pipeline bert_pipeline, roberta_pipeline, xlm_roberta_pipeline;
