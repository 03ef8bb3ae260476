/* Threads that render batches of images, oldest first. They go on to the next batch while the last rows of one are
 * still being decoded, and sleep when there is none: OpenMP's would spin on the trainer's cores. One thread calls all
 * these. */
#pragma once

#include "rows.h"

typedef struct image_pool image_pool;

typedef struct {
    image_row *rows; /* taken over */
    int64_t count;
    uint8_t *pixels; /* where the rows go */
    int peer;        /* who gets `message` once they are there */
    json_t *message;
} image_job;

/* It lasts as long as the process. */
image_pool *image_pool_new(const image_framing *framing, int workers);

void image_pool_add(image_pool *self, image_job job);
bool image_pool_is_idle(const image_pool *self);
/* Waits for the oldest job, and hands it back without its rows. */
bool image_pool_take(image_pool *self, image_job *done, error *err);
