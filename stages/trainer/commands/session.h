/* An inference session, as `generate`, `chat` and `predict` use it: the model that the user named, and its tokenizer.
 */
#pragma once

#include "generate/inference.h"
#include "generate/sampling.h"
#include "stages/trainer/startup/placement.h"
#include "text/chat/chat.h"

typedef struct {
    const char *tokenizer;
    int device, precision, quantize;
} session_settings;

/* Rows for a table whose struct has a session_settings named `session`. */
#define SESSION_OPTIONS(type)                                                                                     \
    {"tokenizer", OPTION_AT(type, session.tokenizer),                                                             \
     .help = "A folder, a hub id, a tokenizer.json, a vocab.txt or bytes, if not the model's own."},              \
        {"device", OPTION_AT(type, session.device), .fallback = "auto", .choices = DEVICE_CHOICES,                \
         .help = "Where to compute."},                                                                            \
        {"quantize", OPTION_AT(type, session.quantize), .fallback = "auto", .choices = QUANTIZE_CHOICES,          \
         .help = "nf4 holds the layers in 4 bits; auto is as the files have them, or as the adapter was tuned."}, \
    {                                                                                                             \
        "precision", OPTION_AT(type, session.precision),                                                          \
            .fallback = "auto", .choices = PRECISION_CHOICES,                                                     \
            .help = "auto is bf16 on a GPU that has it, else fp16; on a CPU, fp32."                               \
    }

typedef struct {
    inference model;
    tokenizer *tokenizer;
    token_encoder *encoder;
    file_path tokenizer_source, tokenizer_adapter; /* as tokenizer_open_adapted took them */
    chat_template *chat;                           /* from session_chat on */
    int64_t tuned_vocabulary;                      /* if `model` is the base of the one that was named; else 0 */
} inference_session;

/* Reads the architecture and the tokenizer, and no weights. */
bool session_open(inference_session *self, const char *typed, const session_settings *settings, error *err);
/* The adapter's if there is one, else the model's. */
const char *session_weights_folder(const inference_session *self);
/* Opens the device and reads the weights; see inference_load. */
bool session_load(inference_session *self, const session_settings *settings, int64_t most_ids, error *err);

/* Refuses a model that has no language head. */
bool session_check_generates(const inference *asked, const char *typed, error *err);
/* The model's generation settings, as sampling_read gives them. The end-of-text token stops a text too. */
bool session_read_sampling(const inference_session *self, bool stops_only, sampling *out, error *err);
/* Opens the chat template, unless it is open. */
bool session_chat(inference_session *self, error *err);

/* Appends the id that opens a text, if the tokenizer has one, and then the text's ids. */
bool session_encode(inference_session *self, const char *text, size_t size, token_list *ids, error *err);
/* Refuses an id outside the model's vocabulary. */
bool session_check_ids(const inference_session *self, const token_list *ids, error *err);
