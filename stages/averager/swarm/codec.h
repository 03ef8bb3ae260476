/* How a swarm's floats travel: as they are, or in blocks that share a scale. Decoding is one exact conversion and one
 * float product, so every machine gets the same bits. Bytes need no alignment. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

typedef enum { CODEC_NONE, CODEC_FP16, CODEC_INT8, CODEC_COUNT } codec;

#define CODEC_CHOICES "none|fp16|int8"

enum { BLOCK_FLOATS = 128 };

int64_t codec_block_bytes(codec format);

/* A block with a value that is not finite decodes to none that is. */
void codec_encode(codec format, const float *block, char *out);
void codec_decode(codec format, const char *bytes, float *block);

bool block_is_finite(const float *block);
