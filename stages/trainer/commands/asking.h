/* What `generate` and `predict` share: a model and its tokenizer, from what the user named. */
#pragma once

#include "generate/inference.h"
#include "stages/trainer/startup/placement.h"
#include "text/tokenizer/tokenizer.h"

typedef struct {
    const char *tokenizer;
    int device, precision;
} asking_settings;

/* Rows for a table whose struct has an asking_settings named `asking`. */
#define ASKING_OPTIONS(type)                                                                              \
    {"tokenizer", OPTION_AT(type, asking.tokenizer),                                                      \
     .help = "A folder, a hub id, a tokenizer.json or bytes, if not the model's own."},                   \
        {"device", OPTION_AT(type, asking.device), .fallback = "auto", .choices = DEVICE_CHOICES,         \
         .help = "Where to compute."},                                                                    \
    {                                                                                                     \
        "precision", OPTION_AT(type, asking.precision), .fallback = "auto", .choices = PRECISION_CHOICES, \
                                                        .help = "auto is bf16 on a GPU, else fp32."       \
    }

typedef struct {
    inference model;
    tokenizer *tokenizer;
    token_encoder *encoder;
} asking;

bool asking_open(asking *self, const char *typed, const asking_settings *settings, error *err);
bool asking_load(asking *self, const asking_settings *settings, int64_t most_ids, bool caching, error *err);

/* Appends the id that opens a text, if the tokenizer has one, and the text's. */
bool asking_encode(asking *self, const char *text, size_t size, token_list *ids, error *err);
bool asking_check_ids(const asking *self, const token_list *ids, error *err);

/* Hands each line of standard input to `answer`, without its ending, and counts them. */
bool asking_each_line(bool (*answer)(const char *text, size_t size, error *err), int64_t *count, error *err);
/* For when `instead` takes the place of standard input: refuses a file there that nobody has begun to read. A pipe, or
 * a file that is partly read, may belong to a script's loop, and is left alone. */
bool asking_refuse_input(const char *instead, error *err);
