/* Rotary positions: reading their settings in the spellings of transformers 4 and 5 (rope_config.c), and making their
 * tables (rope.c). Keys that only place images, such as `mrope_section`, change nothing for text. */
#pragma once

#include "models/config.h"
#include "nn/ops/ops.h"

typedef enum { ROPE_DEFAULT, ROPE_LINEAR, ROPE_LLAMA3, ROPE_YARN, ROPE_PROPORTIONAL, ROPE_LONG } rope_kind;

typedef struct {
    rope_kind kind;
    double theta, factor, original_positions, amplitude;
    /* How much of a head turns. That is its start, with the pairs inside it; but proportional RoPE pairs columns across
     * the whole head, and turns the first pairs. */
    double share;
    double low_frequency_factor, high_frequency_factor; /* llama3 */
    double beta_fast, beta_slow;                        /* yarn */
    bool truncate;
    const json_t *short_factors, *long_factors; /* longrope: lists within the config */
    /* Queries are multiplied by 1 + this * ln(1 + floor(position / original_positions)). Its family sets it. */
    double query_scale_beta;
} rope_settings;

/* How a family's config class in transformers reads RoPE. Zeroed, it is Llama's way. */
typedef struct {
    const char *parameters; /* the default of `rope_parameters`, as JSON; or NULL */
    double partial_factor;  /* the default of `partial_rotary_factor`; 0 if the family's code does not heed it */
    bool is_phi;            /* it has only default and longrope, which it also calls su and yarn */
    /* If not 0, `rope_parameters` has an entry for each layer type, and this is the sliding layers' default theta. */
    double sliding_theta;
    /* Then transformers 4's key for the sliding layers' theta: `rope_local_base_freq`, or `rope_theta` itself. Its
     * `rope_scaling` is for full layers alone. NULL for a family that transformers 4 lacks. */
    const char *sliding_theta_key;
} rope_dialect;

/* The settings of all layers; or, if the dialect goes by layer type, those of the full layers, and the others' in
 * `sliding`. Also rewrites `config` to hold both spellings, so that either version of transformers reads an export
 * alike. `config` must outlive the settings. */
rope_settings rope_read(config_reader *reader, json_t *config, int64_t max_positions, double default_theta,
                        const rope_dialect *dialect, rope_settings *sliding);
/* Refuses settings that do not fit heads of this even width. */
void rope_check_width(config_reader *reader, const rope_settings *rope, int64_t head_width);

/* How many columns of a head the tables cover. */
int64_t rope_width(const rope_settings *rope, int64_t head_width);
/* By how much the scaling divides the frequency of a pair, among `width` columns; infinite if the pair does not turn.
 * Not for longrope. */
float rope_slowing(const rope_settings *rope, int64_t pair, int64_t width);
/* What op_rope takes, for positions below `positions`, in new device memory. */
rope_tables rope_table(const rope_settings *rope, device *on, int64_t head_width, int64_t positions);
