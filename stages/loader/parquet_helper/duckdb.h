/* The part of DuckDB's C interface that reading Parquet needs, loaded at run time, so that neither building nor any
 * other kind of data depends on it. The declarations hold from DuckDB 0.10 on. */
#pragma once

#include <stdint.h>

#include "base/error.h"

/* Each of DuckDB's handles is a pointer. */
typedef void *duckdb_handle;

typedef struct {
    uint64_t opaque[6];
} duckdb_result;

enum { DUCKDB_INLINE_BYTES = 12 };

typedef union {
    struct {
        uint32_t length;
        char text[DUCKDB_INLINE_BYTES];
    } inlined;
    struct {
        uint32_t length;
        char prefix[4];
        const char *text;
    } pointer;
} duckdb_string;

typedef struct {
    uint64_t offset, length;
} duckdb_list_entry;

enum {
    DUCKDB_BOOLEAN = 1,
    DUCKDB_INT8,
    DUCKDB_INT16,
    DUCKDB_INT32,
    DUCKDB_INT64,
    DUCKDB_UINT8,
    DUCKDB_UINT16,
    DUCKDB_UINT32,
    DUCKDB_UINT64,
    DUCKDB_FLOAT,
    DUCKDB_DOUBLE,
    DUCKDB_VARCHAR = 17,
    DUCKDB_BLOB,
    DUCKDB_LIST = 24,
    DUCKDB_STRUCT,
    DUCKDB_MAP,
};

/* Those that return an int return 0 on success, except get_type_id. */
#define DUCKDB_FUNCTIONS(F)                                                          \
    F(int, create_config, duckdb_handle *config)                                     \
    F(int, set_config, duckdb_handle config, const char *name, const char *value)    \
    F(void, destroy_config, duckdb_handle *config)                                   \
    F(int, open_ext, const char *path, duckdb_handle *, duckdb_handle, char **cause) \
    F(void, close, duckdb_handle *database)                                          \
    F(int, connect, duckdb_handle database, duckdb_handle *connection)               \
    F(void, disconnect, duckdb_handle *connection)                                   \
    F(int, query, duckdb_handle connection, const char *sql, duckdb_result *)        \
    F(int, prepare, duckdb_handle connection, const char *sql, duckdb_handle *)      \
    F(const char *, prepare_error, duckdb_handle statement)                          \
    F(void, destroy_prepare, duckdb_handle *statement)                               \
    F(int, execute_prepared_streaming, duckdb_handle statement, duckdb_result *)     \
    F(const char *, result_error, duckdb_result *)                                   \
    F(void, destroy_result, duckdb_result *)                                         \
    F(uint64_t, column_count, duckdb_result *)                                       \
    F(const char *, column_name, duckdb_result *, uint64_t column)                   \
    F(duckdb_handle, stream_fetch_chunk, duckdb_result)                              \
    F(uint64_t, data_chunk_get_size, duckdb_handle chunk)                            \
    F(duckdb_handle, data_chunk_get_vector, duckdb_handle chunk, uint64_t column)    \
    F(void, destroy_data_chunk, duckdb_handle *chunk)                                \
    F(duckdb_handle, vector_get_column_type, duckdb_handle vector)                   \
    F(void *, vector_get_data, duckdb_handle vector)                                 \
    F(uint64_t *, vector_get_validity, duckdb_handle vector)                         \
    F(duckdb_handle, list_vector_get_child, duckdb_handle vector)                    \
    F(duckdb_handle, struct_vector_get_child, duckdb_handle vector, uint64_t index)  \
    F(duckdb_handle, column_logical_type, duckdb_result *, uint64_t column)          \
    F(duckdb_handle, list_type_child_type, duckdb_handle type)                       \
    F(duckdb_handle, map_type_value_type, duckdb_handle type)                        \
    F(duckdb_handle, struct_type_child_type, duckdb_handle type, uint64_t index)     \
    F(int, get_type_id, duckdb_handle type)                                          \
    F(uint64_t, struct_type_child_count, duckdb_handle type)                         \
    F(char *, struct_type_child_name, duckdb_handle type, uint64_t index)            \
    F(void, destroy_logical_type, duckdb_handle *type)                               \
    F(void, free, void *)

typedef struct {
#define FIELD(result, name, ...) result (*name)(__VA_ARGS__);
    DUCKDB_FUNCTIONS(FIELD)
#undef FIELD
} duckdb_functions;

/* Filled by duckdb_load. */
extern duckdb_functions duckdb;

/* Loads the file that $GRADPIPE_DUCKDB names; or else libduckdb.so from the lib folder beside gradpipe's bin,
 * $CONDA_PREFIX/lib or the system's places. The error says how to get it. A second call does nothing. */
bool duckdb_load(error *err);
