/* What tells one model's weights from another's. The hashes are of names and values, so the files' type and sharding
 * do not count, and a checkpoint has the hash of its float32 export. */
#pragma once

#include "base/error.h"
#include "base/text.h"

typedef struct {
    uint64_t whole;   /* of every value */
    uint64_t sampled; /* of 1,024 values of each tensor, which is what the checkpoints of release 0.1 know a model by */
} weights_hash;

/* `folder` is what tensor_store_open takes. Large files are read once: their hash is then remembered in the user's
 * cache, for as long as their stamps (base/system/stamp.h) stay the same. */
bool weights_hash_of(const char *folder, weights_hash *out, error *err);
/* The same for what tensor_store_open_adapter takes. */
bool weights_hash_of_adapter(const char *folder, weights_hash *out, error *err);
