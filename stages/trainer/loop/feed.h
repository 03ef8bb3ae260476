/* The trainer's end of the batch ring. It asks ahead, naming a free slot with each request, so the loader can never be
 * more than the ring ahead and the next batch is there before it is needed. */
#pragma once

#include "wire/batch.h"
#include "wire/stage.h"

typedef struct {
    data_batch data;
    int64_t first_row; /* its place in the whole step */
    int64_t epoch;
    bool ends_epoch;
    json_t *cursor; /* borrowed, like the arrays */
    int slot;
} fed_batch;

typedef struct {
    stage *stage;
    port *loader;
    batch_schema schema;
    int64_t replica; /* whose rows it asks for */
    int64_t done;    /* the last step released, */
    json_t *cursor;  /* and the cursor after it; NULL until training starts */
    struct {
        int64_t next, end; /* the numbers still to ask for */
    } wanted[SPLIT_COUNT];
    struct {
        bool busy;
        data_split split;
        int64_t number;
        json_t *message;
    } slots[BATCH_SLOTS];
    double waited_seconds;
    bool awaits_held_out; /* in the wait that is under way, or was last */
    int64_t data_rank;    /* in a swarm; `seat` in the protocol */
} feed;

/* Training batches are numbered by their step, or in a swarm just counted on; `cursor` is that after `done`. */
void feed_start_training(feed *self, int64_t done, const json_t *cursor, int64_t steps);
/* Between batches: from the next on, the rows are those of this data rank. */
void feed_set_data_rank(feed *self, int64_t data_rank);
/* The batches of a held-out split are numbered from 0. One such split at a time. */
void feed_start_held_out(feed *self, data_split split, int64_t batches);

/* Waits for the batch. It stays valid until released, which must come before the next is taken. */
fed_batch feed_take(feed *self, data_split split, int64_t number);
void feed_release(feed *self, const fed_batch *batch);
