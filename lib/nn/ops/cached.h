/* Attention in generation, where the rows have a KV cache. The other mixers' ops look for the cache themselves. */
#pragma once

#include "nn/cache/kv_cache.h"
#include "nn/ops/ops.h"

/* op_attention, which also adds the tokens' keys and values to the layer's `part` of the pages. If `qkv` has only
 * queries, an earlier layer has done that. */
tensor *op_cached_attention(tape *t, tensor *qkv, const attention_layout *layout, const parameter *sinks,
                            page_part part);
