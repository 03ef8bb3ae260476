/* Lets a tensor store find a mixture's tensors under their names in memory, however its files keep them. */
#pragma once

#include "formats/tensor_store.h"

/* Joins the tensors of single experts, and renames what expert_files.h knows under another name. It also joins LoRA's
 * matrices for single experts, as peft does when it loads an adapter that was made with transformers 4. It refuses an
 * expert that lacks a tensor or has one of another shape, and a tensor that is stored in two ways. */
bool expert_joins_add(tensor_store *store, error *err);
/* What tensor_store_read does for a joined tensor. */
bool expert_joins_read(const tensor_store *store, const stored_tensor *joined, int64_t first, int64_t count, float *out,
                       error *err);
