/* The keys of [server]. */
#pragma once

#include "base/options.h"
#include "models/model.h"

typedef struct {
    const char *model, *key, *listen, *announce, *blocks;
    text_list peers;
    int64_t seed, threads, max_tokens, max_prompt_len, queue, speed;
    int device, precision, quantize;
    bool recompute;
    /* From server_check: `blocks` as a span, or as 0:count. */
    layer_range span;
    bool chooses;
} server_settings;

extern const option server_options[];
/* Also gives `announce` its default. */
bool server_check(server_settings *settings, error *err);
