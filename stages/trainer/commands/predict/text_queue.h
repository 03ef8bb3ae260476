/* Gathers a classifier's texts into ragged batches, and hands out their logits in the order of the texts. */
#pragma once

#include "stages/trainer/commands/session.h"

/* `logits` is NULL for a blank. */
typedef void logits_taker(const float *logits, void *context);

/* Ready once the first six are set. The model is loaded when the first text comes, or sooner. */
typedef struct {
    inference_session *session;
    const session_settings *settings;
    int64_t most_tokens; /* of a text or a pair; a longer one is cut */
    double max_unknown;  /* the share of all tokens that may be the tokenizer's unknown one */
    logits_taker *take;
    void *context;
    token_row row;
    token_list ids, types, starts;               /* of the texts that wait */
    VECTOR(bool) is_blank;                       /* for each of them and each blank */
    int64_t cut;                                 /* how many texts were */
    int64_t tokens, text_tokens, unknown_tokens; /* so far: all, those without the special ones, and the unknown */
    bool has_failed;                             /* by no fault of a text's */
} text_queue;

/* Loads the model now. */
bool text_queue_load(text_queue *self, error *err);
/* Each of these may answer earlier ones. `second.text` is NULL unless it is a pair. */
bool text_queue_add(text_queue *self, text_slice first, text_slice second, error *err);
/* A JSON list of ids, which have their special tokens already. `types` is another, or NULL. */
bool text_queue_add_ids(text_queue *self, const json_t *ids, const json_t *types, error *err);
/* Holds a place among the answers. */
void text_queue_add_blank(text_queue *self);
/* Fails if too many of the tokens so far are unknown. It should come before a flush. */
bool text_queue_check(text_queue *self, error *err);
/* Answers all that wait. */
void text_queue_flush(text_queue *self);
void text_queue_free(text_queue *self);
