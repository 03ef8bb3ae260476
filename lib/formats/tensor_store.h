/* Named tensors on disk, read as floats by any range: those of a Hugging Face folder (one file or shards) or those of a
 * checkpoint, where a tensor may lie in pieces in several files. Reading is safe from several threads.
 *
 * A store may also have *joined* tensors, which are made of the files' own: see formats/published/expert_joins.h.
 * One of the files' own may be *quantised*, with others as its companions: see formats/quantized/files.h. */
#pragma once

#include "base/system/stamp.h"
#include "formats/rank_piece.h"
#include "formats/safetensors.h"

typedef struct tensor_store tensor_store;
typedef struct quantized_form quantized_form;

typedef struct {
    size_t file;
    rank_piece within;     /* the part of the tensor that `first` and `count` are about */
    int64_t first, count;  /* the elements that it holds */
    int64_t offset, bytes; /* in the file */
    const char *type_name;
} tensor_piece;

typedef VECTOR(size_t) index_list;

typedef struct {
    const char *name;
    const json_t *shape;
    int64_t elements;
    bool is_weight; /* else optimizer state */
    VECTOR(tensor_piece) pieces;
    bool is_part; /* of a joined tensor */
    /* A joined tensor has parts in place of pieces: matrices of one shape, or one tensor of any. Without
     * `diagonal_blocks` they lie end to end. With it, each run of that many parts is a block-diagonal matrix, and these
     * matrices take turns column by column. */
    index_list parts;
    int64_t diagonal_blocks;
    quantized_form *quantized; /* or NULL. With it, only `pieces` is as the files have it */
    index_list companions;
    bool is_companion;
} stored_tensor;

bool tensor_store_open(const char *folder, tensor_store **out, error *err);
/* The adapter's, also where a model lies beside it. */
bool tensor_store_open_adapter(const char *folder, tensor_store **out, error *err);
void tensor_store_free(tensor_store *store);

/* The files' own tensors come first, and the joined ones follow them. */
size_t tensor_store_count(const tensor_store *store);
size_t tensor_store_count_with_joined(const tensor_store *store);
const stored_tensor *tensor_store_at(const tensor_store *store, size_t index);
const stored_tensor *tensor_store_find(const tensor_store *store, const char *name); /* or NULL */
const char *tensor_store_file(const tensor_store *store, const stored_tensor *tensor);

/* Sets the entries in used[tensor_store_count] of the files' own tensors that it stands for. */
void tensor_store_mark_used(const tensor_store *store, const stored_tensor *tensor, bool *used);

/* For expert_joins_add: adds a joined tensor under a name that is free. It takes over `shape` and `parts`. */
void tensor_store_join(tensor_store *store, const char *name, json_t *shape, index_list parts, int64_t diagonal_blocks);

/* For quantized_files_add: gives a tensor of the files' own another name and shape. It takes over all but the name. */
void tensor_store_restate(tensor_store *store, const stored_tensor *tensor, const char *name, json_t *shape,
                          quantized_form *form, index_list companions);

/* Whether it is a batch norm's count of passes, which may be stored as I64 or as a float. */
bool tensor_is_counter(const stored_tensor *tensor);

bool tensor_store_read(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count, float *out,
                       error *err);
/* Whether all of its pieces have that type, and begin at whole blocks of it. */
bool tensor_is_stored_as(const stored_tensor *tensor, dtype type);
/* Reads whole blocks, bit for bit, of a tensor that is stored as `type`. */
bool tensor_store_read_stored(const tensor_store *store, const stored_tensor *tensor, dtype type, int64_t first,
                              int64_t count, void *out, error *err);

/* These two take a tensor of any type as its file has it. One that lies in several pieces cannot be read so. */
int64_t tensor_stored_bytes(const stored_tensor *tensor);
bool tensor_store_read_bytes(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count,
                             void *out, error *err);

/* Of the files that it has open, and of the index over them. */
file_stamp tensor_store_stamp(const tensor_store *store);
