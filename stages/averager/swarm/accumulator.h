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
    float *sum, *held_back; /* `held_back` is NULL until something has been compressed */
    bool has_sum;
    block_range owned;
    float *part;
} accumulator;

accumulator accumulator_new(range_list ranges);
void accumulator_free(accumulator *self);

bool accumulator_is_finite(const accumulator *self, const float *flat);
void accumulator_add(accumulator *self, const float *flat, float weight);
/* Forgets the sum. */
void accumulator_empty(accumulator *self);

/* This peer's sum, for the owner of these blocks. */
void accumulator_encode(const accumulator *self, codec format, block_range range, char *out);

/* Starts the part as this peer's own sum. */
void accumulator_own(accumulator *self, block_range owned);
/* Adds another peer's. False if that is not finite, which spoils the part. */
bool accumulator_add_to_part(accumulator *self, codec format, block_range range, const char *bytes);
void accumulator_encode_part(const accumulator *self, codec format, block_range range, char *out);

/* Once the round is committed with this whole `result`: holds back what it lacks, and empties the accumulator. */
void accumulator_settle(accumulator *self, codec format, const char *result);

/* Writes a result into a flat array. Returns the sum of its squares, which is the same on every machine. */
double accumulator_unpack(const accumulator *self, codec format, const char *result, float *flat);
