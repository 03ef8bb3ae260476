/* Quantising a matrix to NF4, as bitsandbytes does with double quantisation.
 *
 * Each group of 64 weights, counted along the rows, is divided by its largest magnitude and rounded to the nearest
 * level. Those magnitudes, less their mean over the matrix, are rounded to the dynamic map in sets of 256. So the codes
 * can be made piece by piece, and the scales only once all pieces have been seen. */
#pragma once

#include "formats/quantized/four_bit.h"

enum { NF4_SET_GROUPS = 256 };

/* Fills the codes of the blocks that `count` weights take, and gives each group's largest magnitude. */
void nf4_encode(const float *weights, int64_t count, nf4_block *blocks, float *magnitudes);
/* Fills in the scales of a whole matrix. */
void nf4_encode_scales(const float *magnitudes, int64_t groups, nf4_block *blocks);

/* Copies whole groups, from weight `first` on, into NF4_PLAIN. No value changes. */
void nf4_to_plain(const nf4_block *blocks, int64_t first, int64_t count, plain_block *out);

/* Puts the 32 codes of a run, one in each byte, into its FOUR_BIT_RUN_BYTES. */
void four_bit_pack(const uint8_t *codes, uint8_t *out);
