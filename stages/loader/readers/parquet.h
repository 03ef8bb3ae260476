/* Reads a Parquet file row by row, through DuckDB. That runs in a helper process, which is kept from the network and
 * from writing files, and dies with the calling thread. Call all of this from one thread.
 *
 * A row is a JSON object of its columns. Lists are arrays; structs and maps are objects, without their null members,
 * since a struct has every member that any row needs. Bytes are a string if they are UTF-8. Times, decimals and the
 * like are their ordinary text, and so is an integer of 2^63 or more. NaN is null. */
#pragma once

#include "base/json.h"

typedef struct parquet_reader parquet_reader;

/* Errors name the path, which is borrowed. Close the reader even if this fails. */
bool parquet_open(const char *path, parquet_reader **out, error *err);
/* A new object, or NULL after the last row. Adds a rough measure of its size to `bytes`. */
bool parquet_next(parquet_reader *reader, json_t **row, size_t *bytes, error *err);
/* `reader` may be NULL. */
void parquet_close(parquet_reader *reader);
/* After the last file: ends the helper, which would otherwise wait for another. */
void parquet_end_helper(void);
