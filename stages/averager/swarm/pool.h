/* The arithmetic of a swarm's round, on one peer: its own sum, the part of everyone's sum that it owns, and what
 * compression has held back so far, which goes out with the next round (error feedback).
 *
 * Peers exchange one *vector*, counted in blocks. A trainer's flat array holds it in `ranges`, between which there is
 * padding that depends on its layout. */
#pragma once

#include "base/memory.h"
#include "codec.h"

typedef struct {
    int64_t first, count;
} block_range;

typedef VECTOR(block_range) range_list;

typedef struct {
    range_list ranges; /* borrowed */
    int64_t blocks;
    float *sum, *held_back; /* the second is NULL until something has been compressed */
    bool has_sum;
    block_range owned;
    float *part;
} pool;

pool pool_new(range_list ranges);
void pool_free(pool *self);

bool pool_is_finite(const pool *self, const float *flat);
void pool_add(pool *self, const float *flat, float weight);
/* Forgets the sum. */
void pool_empty(pool *self);

/* This peer's sum, for the owner of these blocks. */
void pool_encode(const pool *self, codec format, block_range range, char *out);

/* Starts the part as this peer's own sum. */
void pool_own(pool *self, block_range owned);
/* Adds another peer's. False if that is not finite, which spoils the part. */
bool pool_add_to_part(pool *self, codec format, block_range range, const char *bytes);
void pool_encode_part(const pool *self, codec format, block_range range, char *out);

/* Once the round is committed with this whole `result`: holds back what it lacks, and empties the pool. */
void pool_settle(pool *self, codec format, const char *result);

/* Writes a result into a flat array. Returns the sum of its squares, which is the same on every machine. */
double pool_unpack(const pool *self, codec format, const char *result, float *flat);
