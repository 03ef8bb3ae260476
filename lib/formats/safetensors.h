/* The safetensors container: a JSON header, then the tensors' bytes end to end. */
#pragma once

#include "base/file.h"
#include "base/hash.h"
#include "base/json.h"
#include "formats/dtype.h"

/* Ends the name of batch norm's count of passes, the one tensor that models keep as an integer, in I64. */
#define PASS_COUNTER_NAME "num_batches_tracked"

/* The product of a JSON list of sizes; -1 if it is no such list or is absurdly large. */
int64_t shape_elements(const json_t *shape);

typedef struct {
    char *path;
    int descriptor;
    int64_t data_start;
    json_t *tensors; /* name to {dtype, shape, data_offsets}, checked against the file's size */
} safetensors_file;

/* On failure there is nothing to close. */
bool safetensors_open(const char *path, safetensors_file *out, error *err);
void safetensors_close(safetensors_file *file);

/* Writes a file as a stream, hashing it on the way. */
typedef struct {
    file_path path;
    int descriptor;
    int64_t written_bytes, total_bytes;
    XXH3_state_t *hash; /* NULL once it is closed */
} safetensors_writer;

/* `tensors` lists objects with a `name` and a `shape`, in the order in which their data will come. A tensor is stored
 * as `type`, unless it names another in `dtype`, or has a true `is_counter` and so is I64. One that is copied has
 * the file's name for its type in `stored_as`, and its size in `bytes`. After any failure the writer is closed. */
bool safetensors_create(safetensors_writer *writer, const char *path, const json_t *tensors, dtype type, error *err);
bool safetensors_append(safetensors_writer *writer, const void *bytes, int64_t size, error *err);
/* Syncs and closes. `hash` is that of the whole file. */
bool safetensors_finish(safetensors_writer *writer, uint64_t *hash, error *err);
/* Closes it unless it is closed: for a caller whose data has failed to come. The file stays. */
void safetensors_discard(safetensors_writer *writer);
