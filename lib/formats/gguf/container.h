/* The GGUF container, version 3: typed keys, a table of tensors, and then their data. */
#pragma once

#include "base/json.h"
#include "formats/gguf/blocks.h"

/* The data start at a multiple of this, and each tensor's are padded to one. */
enum { GGUF_ALIGNMENT = 32 };

/* The types of keys, as the file numbers them. */
typedef enum { GGUF_UINT32 = 4, GGUF_INT32 = 5, GGUF_FLOAT = 6, GGUF_FLAG = 7, GGUF_TEXT = 8 } gguf_key_type;

/* All that comes before the data. Ready when zeroed. */
typedef struct {
    const char *architecture; /* which is put before a key that starts with a dot */
    buffer keys, tensors;
    int64_t key_count, tensor_count, data_bytes;
} gguf_header;

void gguf_header_free(gguf_header *self);

/* Takes over `value`, which is of that type, or is an array of it. */
void gguf_put(gguf_header *self, const char *key, gguf_key_type type, json_t *value);
void gguf_put_size(gguf_header *self, const char *key, int64_t value);
void gguf_put_real(gguf_header *self, const char *key, double value);
void gguf_put_flag(gguf_header *self, const char *key, bool value);
void gguf_put_text(gguf_header *self, const char *key, const char *value);

/* `sizes` has the fastest axis first, and ends with 0 unless it has three. */
void gguf_add_tensor(gguf_header *self, const char *name, const int64_t sizes[3], gguf_type type);

/* The header's bytes, padded. The caller frees them. */
buffer gguf_header_bytes(const gguf_header *self);
