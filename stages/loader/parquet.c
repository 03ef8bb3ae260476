#include "parquet.h"

#include <fcntl.h>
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
    return value ? value : json_null();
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
        return AS(uint64_t) <= INT64_MAX ? json_integer(AS(int64_t)) : json_figure((double)AS(uint64_t));
    case DUCKDB_FLOAT:
        return json_figure(AS(float));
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
    default:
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
    if (ok) /* it would keep what it has read in memory; releases before 1.3 have no such cache, and refuse this */
        duckdb.query(reader->connection, "SET enable_external_file_cache = false", NULL);
    else
        error_set(err, ERR_SYSTEM, "%s: DuckDB does not start: %s", reader->path, cause ? cause : "no cause is given");
    duckdb.free(cause);
    duckdb.destroy_config(&config);
    return ok;
}

/* By descriptor, because DuckDB takes a path for a glob, and its folders for columns. */
static bool start_query(parquet_reader *reader, error *err) {
    file_path query = path_format("SELECT * FROM read_parquet('/proc/self/fd/%d')", reader->descriptor);
    if (duckdb.prepare(reader->connection, query.text, &reader->statement) != 0)
        return duckdb_failed(reader, duckdb.prepare_error(reader->statement), err);
    return duckdb.execute_prepared_streaming(reader->statement, &reader->result) == 0 ||
           duckdb_failed(reader, duckdb.result_error(&reader->result), err);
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
