/* Lets a tensor store find a mixture's tensors under their names in memory, however its files keep them. */
#pragma once

#include "formats/tensor_store.h"

/* Joins the tensors of single experts, and renames what formats/expert_files.h knows under another name. It also joins
 * LoRA's matrices for single experts, as peft does when it loads an adapter that was made with transformers 4.
 * An expert that lacks one of its tensors, or has one of another shape than the others, is an error. */
bool expert_joins_add(tensor_store *store, error *err);
