#include "parquet.h"

#include <fcntl.h>
#include <float.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "duckdb.h"

/* One vector of a chunk, with those nested in it. */
typedef struct column {
    char *name;
    int type;
    const void *data;
    const uint64_t *validity; /* NULL if no value is null */
    VECTOR(struct column) children;
} column;

struct parquet_reader {
    const char *path;
    int descriptor;
    duckdb_handle database, connection, statement, chunk;
    duckdb_result result;
    column columns; /* the chunk, as a struct */
    uint64_t next_row, rows;
};

static column column_of(duckdb_handle vector, const char *name) {
    duckdb_handle type = duckdb.vector_get_column_type(vector);
    column made = {text_printable(name, strlen(name), false), duckdb.get_type_id(type), duckdb.vector_get_data(vector),
                   .validity = duckdb.vector_get_validity(vector)};
    if (made.type == DUCKDB_LIST || made.type == DUCKDB_MAP)
        PUSH(&made.children, column_of(duckdb.list_vector_get_child(vector), ""));
    for (uint64_t i = 0; made.type == DUCKDB_STRUCT && i < duckdb.struct_type_child_count(type); i++) {
        char *member = duckdb.struct_type_child_name(type, i);
        PUSH(&made.children, column_of(duckdb.struct_vector_get_child(vector, i), member));
        duckdb.free(member);
    }
    duckdb.destroy_logical_type(&type);
    return made;
}

static void column_free(column *self) {
    EACH (child, &self->children)
        column_free(child);
    free(self->children.items);
    free(self->name);
    *self = (column){0};
}

static json_t *value_at(const column *self, uint64_t row, size_t *bytes);

static json_t *string_at(const column *self, uint64_t row, size_t *bytes) {
    const duckdb_string *string = (const duckdb_string *)self->data + row;
    size_t size = string->inlined.length;
    json_t *value = json_stringn(size <= DUCKDB_INLINE_BYTES ? string->inlined.text : string->pointer.text, size);
    *bytes += size;
    /* Neither text nor missing: a record that has a picture must not pass for a whole one without it. */
    return value ? value
                 : json_build(
                       "{ss}", "bytes",
                       "binary data such as a picture or a sound, which is not valid UTF-8 and cannot be read as text");
}

/* The double with the float's shortest digits: 0.1, and not 0.10000000149. */
static json_t *float_value(float value) {
    char text[32];
    for (int digits = FLT_DIG; digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtof(text, NULL) == value)
            break;
    }
    return json_figure(strtod(text, NULL));
}

static json_t *struct_at(const column *self, uint64_t row, bool keeps_nulls, size_t *bytes) {
    json_t *object = json_object();
    EACH (member, &self->children) {
        json_t *value = value_at(member, row, bytes);
        if (keeps_nulls || !json_is_null(value))
            json_object_set_new(object, member->name, value);
    }
    return object;
}

static json_t *list_at(const column *self, uint64_t row, size_t *bytes) {
    duckdb_list_entry entry = ((const duckdb_list_entry *)self->data)[row];
    json_t *array = json_array();
    for (uint64_t i = 0; i < entry.length; i++)
        json_array_append_new(array, value_at(self->children.items, entry.offset + i, bytes));
    return array;
}

static json_t *map_at(const column *self, uint64_t row, size_t *bytes) {
    json_t *entries = list_at(self, row, bytes), *object = json_object(), *entry;
    size_t index;
    json_array_foreach (entries, index, entry)
        json_object_set(object, json_get_text(entry, "key"), json_object_get(entry, "value"));
    json_decref(entries);
    return object;
}

static json_t *value_at(const column *self, uint64_t row, size_t *bytes) {
#define AS(type) (((const type *)self->data)[row])
    *bytes += sizeof(int64_t);
    if (self->validity && !(self->validity[row / 64] >> row % 64 & 1))
        return json_null();
    switch (self->type) {
    case DUCKDB_BOOLEAN:
        return json_boolean(AS(uint8_t));
    case DUCKDB_INT8:
        return json_integer(AS(int8_t));
    case DUCKDB_INT16:
        return json_integer(AS(int16_t));
    case DUCKDB_INT32:
        return json_integer(AS(int32_t));
    case DUCKDB_INT64:
        return json_integer(AS(int64_t));
    case DUCKDB_UINT8:
        return json_integer(AS(uint8_t));
    case DUCKDB_UINT16:
        return json_integer(AS(uint16_t));
    case DUCKDB_UINT32:
        return json_integer(AS(uint32_t));
    case DUCKDB_UINT64:
        return AS(uint64_t) <= INT64_MAX ? json_integer(AS(int64_t)) : json_sprintf("%" PRIu64, AS(uint64_t));
    case DUCKDB_FLOAT:
        return float_value(AS(float));
    case DUCKDB_DOUBLE:
        return json_figure(AS(double));
    case DUCKDB_VARCHAR:
    case DUCKDB_BLOB:
        return string_at(self, row, bytes);
    case DUCKDB_LIST:
        return list_at(self, row, bytes);
    case DUCKDB_STRUCT:
        return struct_at(self, row, false, bytes);
    case DUCKDB_MAP:
        return map_at(self, row, bytes);
    default: /* the query has cast every other type to text */
        return json_null();
    }
#undef AS
}

static bool duckdb_failed(const parquet_reader *reader, const char *cause, error *err) {
    cause = cause ? cause : "DuckDB gives no cause";
    return fail(err, ERR_INPUT, "%s is damaged, or cannot be read: %.*s", reader->path, (int)strcspn(cause, "\n"),
                cause);
}

/* Before DuckDB is asked for, since installing it would not help. */
static bool check_marks(const parquet_reader *reader, error *err) {
    char first[4], last[4];
    struct stat info;
    if (!descriptor_read_at(reader->descriptor, first, sizeof first, 0) || memcmp(first, "PAR1", sizeof first) != 0)
        return fail(err, ERR_INPUT, "%s is not a Parquet file: it does not start with PAR1", reader->path);
    if (fstat(reader->descriptor, &info) != 0 ||
        !descriptor_read_at(reader->descriptor, last, sizeof last, info.st_size - (off_t)sizeof last) ||
        memcmp(last, first, sizeof last) != 0)
        return fail(err, ERR_INPUT, "%s is truncated: it lacks Parquet's footer", reader->path);
    return true;
}

static bool open_database(parquet_reader *reader, error *err) {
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
    ok = ok && duckdb.open_ext(NULL, &reader->database, config, &cause) == 0 &&
         duckdb.connect(reader->database, &reader->connection) == 0;
    /* It would keep what it has read in memory, and write times in this machine's zone. A build that has no such cache,
     * or no zones, refuses these. */
    static const char *const optional[] = {"SET enable_external_file_cache = false", "SET TimeZone = 'UTC'"};
    for (size_t i = 0; ok && i < COUNT(optional); i++)
        duckdb.query(reader->connection, optional[i], NULL);
    if (!ok)
        error_set(err, ERR_SYSTEM, "%s: DuckDB does not start: %s", reader->path, cause ? cause : "no cause is given");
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

/* Appends the type with text in place of all that value_at does not read, and destroys it. True if that changes it. */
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
static bool run_query(parquet_reader *reader, const char *columns, const char *limit, error *err) {
    char *query = text_format("SELECT %s FROM read_parquet('/proc/self/fd/%d') %s", columns, reader->descriptor, limit);
    duckdb.destroy_result(&reader->result);
    duckdb.destroy_prepare(&reader->statement);
    const bool is_prepared = duckdb.prepare(reader->connection, query, &reader->statement) == 0;
    free(query);
    if (!is_prepared)
        return duckdb_failed(reader, duckdb.prepare_error(reader->statement), err);
    return duckdb.execute_prepared_streaming(reader->statement, &reader->result) == 0 ||
           duckdb_failed(reader, duckdb.result_error(&reader->result), err);
}

/* DuckDB writes dates, decimals and the like as text itself, however deep they lie. */
static bool start_query(parquet_reader *reader, error *err) {
    if (!run_query(reader, "*", "LIMIT 0", err))
        return false;
    buffer columns = {0}, type = {0};
    for (uint64_t i = 0; i < duckdb.column_count(&reader->result); i++, type.count = 0) {
        const bool is_cast = append_readable_type(&type, duckdb.column_logical_type(&reader->result, i));
        buffer_print(&columns, "%s#%" PRIu64 "%s%s AS ", i ? ", " : "", i + 1, is_cast ? "::" : "",
                     is_cast ? type.items : "");
        append_name(&columns, duckdb.column_name(&reader->result, i));
    }
    const bool ok = run_query(reader, columns.count ? columns.items : "*", "", err);
    free(columns.items);
    free(type.items);
    return ok;
}

bool parquet_open(const char *path, parquet_reader **out, error *err) {
    parquet_reader *reader = *out = NEW(parquet_reader);
    reader->path = path;
    reader->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (reader->descriptor < 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    return check_marks(reader, err) && (duckdb_load(err) || wrap(err, "%s", path)) && open_database(reader, err) &&
           start_query(reader, err);
}

static bool fetch_chunk(parquet_reader *reader, error *err) {
    column_free(&reader->columns);
    duckdb.destroy_data_chunk(&reader->chunk);
    reader->chunk = duckdb.stream_fetch_chunk(reader->result);
    reader->next_row = 0;
    reader->rows = reader->chunk ? duckdb.data_chunk_get_size(reader->chunk) : 0;
    for (uint64_t i = 0; reader->rows && i < duckdb.column_count(&reader->result); i++)
        PUSH(&reader->columns.children,
             column_of(duckdb.data_chunk_get_vector(reader->chunk, i), duckdb.column_name(&reader->result, i)));
    const char *cause = duckdb.result_error(&reader->result);
    return !cause || duckdb_failed(reader, cause, err);
}

bool parquet_next(parquet_reader *reader, json_t **row, size_t *bytes, error *err) {
    if (reader->next_row == reader->rows && !fetch_chunk(reader, err))
        return false;
    *row = reader->rows ? struct_at(&reader->columns, reader->next_row++, true, bytes) : NULL;
    return true;
}

void parquet_close(parquet_reader *reader) {
    if (!reader)
        return;
    column_free(&reader->columns);
    if (reader->database) {
        duckdb.destroy_data_chunk(&reader->chunk);
        duckdb.destroy_result(&reader->result);
        duckdb.destroy_prepare(&reader->statement);
        duckdb.disconnect(&reader->connection);
        duckdb.close(&reader->database);
    }
    if (reader->descriptor >= 0)
        close(reader->descriptor);
    free(reader);
}
