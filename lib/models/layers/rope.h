/* Rotary positions: default, linear, llama3 and yarn, in the spellings of transformers 4 and 5. */
#pragma once

#include "compute/device.h"
#include "models/config.h"

typedef struct {
    enum { ROPE_DEFAULT, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN } kind;
    double theta, factor, original_positions;
    double low_frequency_factor, high_frequency_factor; /* llama3 */
    double beta_fast, beta_slow, amplitude;             /* yarn */
    bool truncate;
} rope_settings;

/* Also rewrites `config` to hold both spellings, so that either version of transformers reads an export alike. */
rope_settings rope_read(config_reader *reader, json_t *config, int64_t max_positions, double default_theta);

/* The table that op_rope takes, for positions below `positions`, in new device memory. */
const float *rope_table(const rope_settings *rope, device *on, int64_t head_width, int64_t positions);
