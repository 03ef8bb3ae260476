/* DuckDB's column vectors as msgpack rows. */
#pragma once

#include <msgpack.h>

#include "query.h"

/* Packs a map for each row of the query's chunk. Lists are arrays, and structs and maps are maps. Text and bytes are
 * both strings, so a string may not be UTF-8. */
void rows_pack(parquet_query *query, msgpack_packer *out);

void pack_text(msgpack_packer *out, const char *text, size_t size);
