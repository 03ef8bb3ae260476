/* What `generate` and `chat` share: the flags that choose the model and say how it answers, and opening it by them. */
#pragma once

#include "completer.h"

typedef struct {
    const char *system, *variables, *step;
    int64_t tokens, top_k, seed;
    double temperature, top_p, min_p, repetition_penalty;
    bool ignores_config, is_base;
    session_settings session;
} asking_settings;

/* A new table: a command's own rows, and then the shared ones. Its settings must start with an asking_settings. */
option *asking_add_options(const option *own);

typedef struct {
    const asking_settings *settings;
    inference_session session;
    file_path weights; /* the folder of the model that was named, even under --base */
    json_t *variables; /* for the template; or NULL */
    completer completer;
} asking;

/* Reads no weights. `given` has the flags by name, as options_command_values spells them. The caller then gives the
 * completer its taker. */
bool asking_open(asking *self, const char *typed, const asking_settings *settings, const json_t *given, error *err);
/* Appends the ids that the assistant's next turn follows. */
bool asking_encode_chat(asking *self, const json_t *messages, token_list *ids, error *err);
/* Refuses a text that is not UTF-8. */
bool asking_add_message(json_t *messages, const char *role, const char *text, error *err);
