/* The loader's options, whose table is in main.c, and the rules for which of them go together. */
#pragma once

#include "base/options.h"
#include "wire/batch.h"
#include "wire/problem.h"

/* What run.task chooses. In the loader a task is only a named part of the data. */
enum { OBJECTIVE_CAUSAL_LM, OBJECTIVE_CLASSIFY, OBJECTIVE_IMAGE };
enum { MOST_SEQ_LEN = 1 << 24 };
enum { PACK_AUTO, PACK_TRUE, PACK_FALSE };
enum { STRATIFY_AUTO, STRATIFY_TRUE, STRATIFY_FALSE };
enum { BAD_RECORD_STOP, BAD_RECORD_SKIP };
enum { MOST_BATCH_ROWS = 1 << 24 };

typedef struct {
    text_list sources[SPLIT_COUNT], mix, classes, add_tokens;
    text_list text_field, pair_field, prompt_field, response_field, reasoning_field, ignore_fields;
    const char *tokenizer, *label_field, *cache, *source;
    int64_t seed, split_seed, steps, epochs, synthetic_rows, batch, micro_batch, seq_len, workers, image_size;
    const char *encoding, *separator, *cache_limit;
    int64_t cache_limit_bytes;
    number_list split;
    double max_unknown;
    bool shuffle, drop_last;
    int quoting, objective, pack, too_long, on_bad_record, augment, stratify;
    int typed_problem;    /* counts from HEAD_SINGLE_LABEL, and is 0 too if it is unset */
    head_problem problem; /* that one, or as it has been settled since */
} loader_settings;

/* The option that names each split's files. */
extern const char *const split_keys[SPLIT_COUNT];
bool sources_are_synthetic(const text_list *sources);
/* Whether any split is read from files. */
bool settings_name_files(const loader_settings *settings);

static inline int64_t settings_split_seed(const loader_settings *settings) {
    return settings->split_seed == OPTION_UNSET ? settings->seed : settings->split_seed;
}

/* The character that loader.separator names; 0 if it is unset, or names none. */
char settings_separator(const loader_settings *settings);

/* What loader.classes counts; 0 if it lists names, or is unset. */
int64_t settings_class_count(const loader_settings *settings);

/* All that can be judged without the model; and the rest, once that has settled `objective`. */
bool settings_check(const loader_settings *settings, error *err);
bool settings_check_objective(const loader_settings *settings, error *err);
