/* Quantised tensors as others save them: bitsandbytes' 4-bit weights, and gpt-oss's MXFP4 experts.
 *
 * Such a weight is several tensors in the files. A tensor store shows it as one, under the name that it would have as
 * floats, and with the shape [outputs, inputs], or [experts, outputs, inputs]. It reads as floats, or as blocks. */
#pragma once

#include "formats/tensor_store.h"

/* For tensor_store_open. */
bool quantized_files_add(tensor_store *store, error *err);
/* For tensor_store_read, of a tensor that has a `quantized` form. */
bool quantized_files_read(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count,
                          float *out, error *err);

bool quantized_files_any(const tensor_store *store);
/* Whether it is quantised, or any of the tensors that it joins. */
bool tensor_is_quantized(const tensor_store *store, const stored_tensor *tensor);
/* The 4-bit type that holds it exactly; fp32 if there is none. */
dtype tensor_block_type(const tensor_store *store, const stored_tensor *tensor);
/* Reads blocks of that type. `first` starts a block, and the last block is padded. */
bool tensor_read_blocks(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count, void *out,
                        error *err);
