#include "query.h"

#include <fcntl.h>
#include <unistd.h>

#include "base/text.h"

static bool duckdb_failed(const parquet_query *self, const char *cause, error *err) {
    cause = cause ? cause : "DuckDB gives no cause";
    return fail(err, ERR_INPUT, "%s is damaged, or cannot be read: %.*s", self->path, (int)strcspn(cause, "\n"), cause);
}

static bool open_database(parquet_query *self, error *err) {
    static const char *const settings[][2] = {{"autoinstall_known_extensions", "false"},
                                              {"autoload_known_extensions", "false"},
                                              {"preserve_insertion_order", "true"},
                                              {"temp_directory", ""},
                                              {"threads", "1"}};
    duckdb_handle config = NULL;
    char *cause = NULL;
    bool ok = duckdb.create_config(&config) == 0;
    for (size_t i = 0; i < COUNT(settings); i++)
        ok = ok && duckdb.set_config(config, settings[i][0], settings[i][1]) == 0;
    ok = ok && duckdb.open_ext(NULL, &self->database, config, &cause) == 0 &&
         duckdb.connect(self->database, &self->connection) == 0;
    /* It would keep what it has read in memory, and write times in this machine's zone. A build that has no such cache,
     * or no zones, refuses these. */
    static const char *const optional[] = {"SET enable_external_file_cache = false", "SET TimeZone = 'UTC'"};
    for (size_t i = 0; ok && i < COUNT(optional); i++)
        duckdb.query(self->connection, optional[i], NULL);
    if (!ok)
        error_set(err, ERR_SYSTEM, "%s: DuckDB does not start: %s", self->path, cause ? cause : "no cause is given");
    duckdb.free(cause);
    duckdb.destroy_config(&config);
    return ok;
}

static void append_name(buffer *sql, const char *name) {
    buffer_print(sql, "\"");
    for (; *name; name++)
        buffer_print(sql, *name == '"' ? "\"%c" : "%c", *name);
    buffer_print(sql, "\"");
}

/* Appends the type with text in place of all that rows.c does not read, and destroys it. True if that changes it. */
static bool append_readable_type(buffer *sql, duckdb_handle type) {
    static const char *const plain[] = {
        [DUCKDB_BOOLEAN] = "BOOLEAN",  [DUCKDB_INT8] = "TINYINT",    [DUCKDB_INT16] = "SMALLINT",
        [DUCKDB_INT32] = "INTEGER",    [DUCKDB_INT64] = "BIGINT",    [DUCKDB_UINT8] = "UTINYINT",
        [DUCKDB_UINT16] = "USMALLINT", [DUCKDB_UINT32] = "UINTEGER", [DUCKDB_UINT64] = "UBIGINT",
        [DUCKDB_FLOAT] = "FLOAT",      [DUCKDB_DOUBLE] = "DOUBLE",   [DUCKDB_VARCHAR] = "VARCHAR",
        [DUCKDB_BLOB] = "BLOB"};
    const int id = duckdb.get_type_id(type);
    bool changes = false;
    if (id == DUCKDB_LIST) {
        changes = append_readable_type(sql, duckdb.list_type_child_type(type));
        buffer_print(sql, "[]");
    } else if (id == DUCKDB_MAP) {
        buffer_print(sql, "MAP(VARCHAR, ");
        append_readable_type(sql, duckdb.map_type_value_type(type));
        buffer_print(sql, ")");
        changes = true;
    } else if (id == DUCKDB_STRUCT) {
        for (uint64_t i = 0; i < duckdb.struct_type_child_count(type); i++) {
            char *member = duckdb.struct_type_child_name(type, i);
            buffer_print(sql, i ? ", " : "STRUCT(");
            append_name(sql, member);
            duckdb.free(member);
            buffer_print(sql, " ");
            changes |= append_readable_type(sql, duckdb.struct_type_child_type(type, i));
        }
        buffer_print(sql, ")");
    } else {
        changes = id < 0 || (size_t)id >= COUNT(plain) || !plain[id];
        buffer_print(sql, "%s", changes ? "VARCHAR" : plain[id]);
    }
    duckdb.destroy_logical_type(&type);
    return changes;
}

/* By descriptor, because DuckDB takes a path for a glob, and its folders for columns. */
static bool run_query(parquet_query *self, const char *columns, const char *limit, error *err) {
    char *query = text_format("SELECT %s FROM read_parquet('/proc/self/fd/%d') %s", columns, self->descriptor, limit);
    duckdb.destroy_result(&self->result);
    duckdb.destroy_prepare(&self->statement);
    const bool is_prepared = duckdb.prepare(self->connection, query, &self->statement) == 0;
    free(query);
    if (!is_prepared)
        return duckdb_failed(self, duckdb.prepare_error(self->statement), err);
    return duckdb.execute_prepared_streaming(self->statement, &self->result) == 0 ||
           duckdb_failed(self, duckdb.result_error(&self->result), err);
}

/* DuckDB writes dates, decimals and the like as text itself, however deep they lie. */
static bool start_query(parquet_query *self, error *err) {
    if (!run_query(self, "*", "LIMIT 0", err))
        return false;
    buffer columns = {0}, type = {0};
    for (uint64_t i = 0; i < duckdb.column_count(&self->result); i++, type.count = 0) {
        const bool is_cast = append_readable_type(&type, duckdb.column_logical_type(&self->result, i));
        buffer_print(&columns, "%s#%" PRIu64 "%s%s AS ", i ? ", " : "", i + 1, is_cast ? "::" : "",
                     is_cast ? type.items : "");
        append_name(&columns, duckdb.column_name(&self->result, i));
    }
    const bool ok = run_query(self, columns.count ? columns.items : "*", "", err);
    free(columns.items);
    free(type.items);
    return ok;
}

bool query_open(parquet_query *self, error *err) {
    self->descriptor = open(self->path, O_RDONLY | O_CLOEXEC);
    if (self->descriptor < 0)
        return fail_errno(err, ERR_INPUT, "%s", self->path);
    return (duckdb_load(err) || wrap(err, "%s", self->path)) && open_database(self, err) && start_query(self, err);
}

bool query_fetch_chunk(parquet_query *self, error *err) {
    duckdb.destroy_data_chunk(&self->chunk);
    self->chunk = duckdb.stream_fetch_chunk(self->result);
    const char *cause = duckdb.result_error(&self->result);
    return !cause || duckdb_failed(self, cause, err);
}

void query_close(parquet_query *self) {
    duckdb.destroy_data_chunk(&self->chunk);
    duckdb.destroy_result(&self->result);
    duckdb.destroy_prepare(&self->statement);
    duckdb.disconnect(&self->connection);
    duckdb.close(&self->database);
    close(self->descriptor);
}
