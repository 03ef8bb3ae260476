/* Copying a wrapped model's towers (formats/published/wrapper.h) from one folder to another: byte for byte, in their
 * own types, and a piece at a time. */
#pragma once

#include "formats/tensor_store.h"

/* A checkpoint has them in a file of their own. */
#define TOWERS_FILE "towers.safetensors"
/* The files with which transformers prepares the towers' input. */
#define PROCESSOR_FILES "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"

/* Zeroed, there are none. */
typedef struct {
    const tensor_store *store;
    VECTOR(const stored_tensor *) tensors; /* those with the widest elements first, which keeps all of them aligned */
    size_t leading;                        /* how many come before the other tensors of the file that is written */
    int64_t bytes;
} tower_list;

/* The towers of a wrapped model's `store`, or what an adapter has for them, to be written among tensors of `type`. */
tower_list towers_find(const tensor_store *store, bool of_adapter, dtype type);
void towers_free(tower_list *towers);

/* Adds them at both ends of a list for safetensors_create. */
void towers_enter(const tower_list *towers, json_t *list);
/* Call these before and after writing the file's other tensors. */
bool towers_write_leading(const tower_list *towers, safetensors_writer *writer, error *err);
bool towers_write_trailing(const tower_list *towers, safetensors_writer *writer, error *err);
