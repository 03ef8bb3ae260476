/* What the loader's files share: dataset.c makes the rows, serve.c deals them to trainers and show.c prints them. */
#pragma once

#include "ingest.h"
#include "order.h"
#include "rows.h"

enum { PACK_AUTO, PACK_TRUE, PACK_FALSE };
enum { BAD_RECORD_STOP, BAD_RECORD_SKIP };

typedef struct {
    text_list sources[SPLIT_COUNT];
    const char *tokenizer, *text_field, *cache;
    int64_t seed, steps, epochs, synthetic_rows, batch, micro_batch, seq_len, workers;
    number_list split;
    bool shuffle, drop_last;
    int pack, too_long, on_bad_record;
} loader_settings;

/* The option that names each split's files. */
extern const char *const source_keys[SPLIT_COUNT];
bool sources_are_synthetic(const text_list *sources);

typedef struct {
    stage *stage;
    loader_settings settings;
    int64_t vocabulary, max_positions, pass_tokens, replicas; /* the model's */
    tokenizer *tokenizer;                                     /* NULL if there is none */
    ingested inputs[SPLIT_COUNT];
    row_set splits[SPLIT_COUNT];
    bool packs; /* the training rows */
    row_order order;
    int64_t longest_row;
} loader;

bool loader_is_endless(const loader *self);

/* Fills in everything from the tokenizer on. */
bool loader_read_data(loader *self, error *err);
/* Records of what was skipped or cut. */
void loader_report_losses(loader *self);

/* The most rows that one trainer gets in a step. */
int64_t loader_share(const loader *self);
bool loader_prepare_ring(loader *self, error *err);
bool loader_serve(loader *self, error *err);

bool loader_show(const loader *self, error *err);
