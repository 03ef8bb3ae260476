/* The types of a GGUF file's tensors, and the quantisers that make them. gradpipe only writes these, so they are not
 * among those of formats/dtype.h. docs/formats.md has the layouts. */
#pragma once

#include <stdint.h>

/* The values are those in the file. */
typedef enum {
    GGUF_F32 = 0,
    GGUF_F16 = 1,
    GGUF_Q5_0 = 6,
    GGUF_Q8_0 = 8,
    GGUF_Q4_K = 12,
    GGUF_Q5_K = 13,
    GGUF_Q6_K = 14,
    GGUF_BF16 = 30,
} gguf_type;

/* A tensor's rows must be whole blocks. */
int64_t gguf_block_elements(gguf_type type);
int64_t gguf_bytes(gguf_type type, int64_t count);
/* The greatest magnitude that gguf_encode takes. */
float gguf_largest(gguf_type type);

/* Encodes whole blocks, on all cores. The bytes do not depend on how many there are. */
void gguf_encode(gguf_type type, const float *from, void *to, int64_t count);
