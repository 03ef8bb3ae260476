/* A micro-batch on the device: the tokens of its records end to end, with no padding, and the positions that have a
 * target. Records cannot see each other, and each counts its positions from 0. Where a prompt is tuned, each record
 * starts with its rows, which have no id and are no target. An image is a record of the capacity's `record_tokens`,
 * whose target is the first. Where there are more, that is a class token: it has the prompt place 0 and no id, and each
 * other token's id is its own row.
 *
 * For a GPU the sizes are rounded up, so that a few graphs and library plans serve all batches. *Filler* records repeat
 * the start of the longest record, so their activations are as finite as its own. They have no target, and filler
 * targets have no token and no weight, so both add exact zeros to every gradient. The rounding follows from the rows
 * alone. */
#pragma once

#include "compute/device.h"
#include "nn/tape/targets.h"
#include "wire/batch.h"

typedef struct {
    int64_t tokens;        /* in one forward pass */
    int64_t record_tokens; /* in one record */
    int64_t prompt_rows;   /* of each record; the other two count them */
    int64_t image_size;    /* or 0 */
    int64_t filler_tokens; /* of `tokens`, those that no real record may take; with 0, nothing is rounded */
    bool weighs_targets;   /* without it, every target's weight must be 1 */
    /* Tokens have types, and a record's one target lies at its first row, wherever the objective put it. */
    bool for_encoder;
    /* If not 0, RoBERTa's positions: they count from here, and pass over the tokens whose id is one less. Those get
     * that id as their position. */
    int32_t first_position;
    bool predicts_classes; /* there is room for `predictions` */
    /* If a record's one target has label_values: how many, and the most records of a pass. Otherwise 0. */
    int64_t value_width, value_records;
} ragged_capacity;

ragged_capacity ragged_with_fillers(ragged_capacity real);

/* For each token a row of some table, or -1; and the tokens in the order that scatter_rows wants. */
typedef struct {
    int32_t *index, *order;
} row_index;

/* All of a pass that decides which kernels are launched, and how. */
typedef struct {
    int64_t tokens, records, targets, longest_record;
} ragged_shape;

typedef struct kv_cache kv_cache;

typedef struct {
    ragged_capacity capacity;
    ragged_shape shape;
    ragged_shape fillers;                    /* how many of the last tokens, records and targets are fillers */
    row_index ids, positions, prompt_places; /* [tokens] */
    row_index token_types;                   /* [tokens], for an encoder */
    uint32_t *target_keys;                   /* [targets]: their tokens' keys */
    uint32_t *token_keys;                    /* [tokens], for dropout */
    int32_t *offsets;                        /* [records + 1] */
    int32_t *target_rows;                    /* [targets]: the token whose output predicts the label */
    int32_t *target_labels;                  /* [targets] */
    int32_t *target_places;                  /* [tokens]: the inverse of target_rows, or -1 */
    float *target_weights;                   /* [targets], if the capacity weighs them; else NULL */
    softmax_statistics *statistics;          /* [targets]: the head's result */
    int32_t *predictions;                    /* [targets]: the likeliest class, which an evaluation leaves; or NULL */
    float *label_values, *outputs; /* [real targets, value_width]: what the head should give, and what it gave */
    uint8_t *pixels;               /* [records, image_size, image_size, 3] */
    kv_cache *cache;               /* in generation, what stands for each record's earlier tokens; else NULL */
    int32_t *staging;
} ragged_batch;

void ragged_init(ragged_batch *rows, device *on, ragged_capacity capacity);
void ragged_free(ragged_batch *rows);
/* The same for rows of plain text whose device lives on: it gets their memory back. */
void ragged_release(ragged_batch *rows, device *on);

/* What keys a batch's dropout: the step, and where the batch's first row stands in it. */
typedef struct {
    uint64_t step_key;
    int64_t first_row;
} batch_place;

/* Takes records from `first` on, with their targets, up to `end` or as many as fit. Returns where it stopped. */
int64_t ragged_load(ragged_batch *rows, device *on, const data_batch *batch, const batch_targets *targets,
                    batch_place place, int64_t first, int64_t end);
/* One image, which is the only target. */
void ragged_load_image(ragged_batch *rows, device *on, const uint8_t *pixels);
/* One record of `count` ids, whose only target is whatever follows it. */
void ragged_load_text(ragged_batch *rows, device *on, const int32_t *ids, int64_t count);

/* Positions [from, to) of a record. The prompt's rows count among them, and `ids` starts after those. */
typedef struct {
    const int32_t *ids;
    int64_t from, to, whole_length;
    bool is_target; /* its last token */
} text_piece;

/* For kv_cache_load. Nothing can be trained on these rows. */
void ragged_load_pieces(ragged_batch *rows, device *on, const text_piece *pieces, int64_t count);

/* Records without ids or targets, for a process that runs only layers. `offsets` has records + 1 rising entries from 0,
 * and each record starts with `prompt_rows`, if the capacity has any. `token_keys` may be NULL. */
void ragged_load_outline(ragged_batch *rows, device *on, const int32_t *offsets, int64_t records,
                         const uint32_t *token_keys, int64_t prompt_rows);
/* On the host: these arrays of what is loaded. */
const int32_t *ragged_ids(const ragged_batch *rows);
const int32_t *ragged_offsets(const ragged_batch *rows);
const uint32_t *ragged_token_keys(const ragged_batch *rows);

/* How many (query, key) pairs attention has to score in real records. */
int64_t ragged_visible_pairs(const ragged_batch *rows, const attention_layout *layout);
