/* The query that reads one Parquet file through DuckDB. */
#pragma once

#include "duckdb.h"

/* Set `path`, and zero the rest. */
typedef struct {
    const char *path;
    int descriptor;
    duckdb_handle database, connection, statement, chunk;
    duckdb_result result;
} parquet_query;

/* Every type that rows.c does not read is cast to text. Errors name the path. */
bool query_open(parquet_query *self, error *err);
/* Replaces `chunk`, which is NULL after the last one. */
bool query_fetch_chunk(parquet_query *self, error *err);
/* Only after query_open has succeeded. */
void query_close(parquet_query *self);
