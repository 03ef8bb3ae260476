#include "rows.h"

#include <float.h>

#include "base/text.h"

/* One vector of a chunk, with those nested in it. */
typedef struct column {
    char *name;
    int type;
    const void *data;
    const uint64_t *validity; /* NULL if no value is null */
    VECTOR(struct column) children;
} column;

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

static void pack_value(const column *self, uint64_t row, msgpack_packer *out);

void pack_text(msgpack_packer *out, const char *text, size_t size) {
    msgpack_pack_str(out, size);
    msgpack_pack_str_body(out, text, size);
}

static void pack_string(const duckdb_string *string, msgpack_packer *out) {
    const size_t size = string->inlined.length;
    pack_text(out, size <= DUCKDB_INLINE_BYTES ? string->inlined.text : string->pointer.text, size);
}

static void pack_unsigned(uint64_t value, msgpack_packer *out) {
    char text[32];
    if (value <= INT64_MAX)
        msgpack_pack_uint64(out, value);
    else
        pack_text(out, text, (size_t)snprintf(text, sizeof text, "%" PRIu64, value));
}

/* The double with the float's shortest digits: 0.1, and not 0.10000000149. */
static double shortest(float value) {
    char text[32];
    for (int digits = FLT_DIG; digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, value);
        if (strtof(text, NULL) == value)
            break;
    }
    return strtod(text, NULL);
}

static void pack_struct(const column *self, uint64_t row, msgpack_packer *out) {
    msgpack_pack_map(out, self->children.count);
    EACH (member, &self->children) {
        pack_text(out, member->name, strlen(member->name));
        pack_value(member, row, out);
    }
}

static void pack_list(const column *items, duckdb_list_entry entry, msgpack_packer *out) {
    msgpack_pack_array(out, entry.length);
    for (uint64_t i = 0; i < entry.length; i++)
        pack_value(items, entry.offset + i, out);
}

/* DuckDB keeps a map as a list of structs of a key and a value. */
static void pack_map(const column *pairs, duckdb_list_entry entry, msgpack_packer *out) {
    msgpack_pack_map(out, entry.length);
    for (uint64_t i = 0; i < entry.length; i++)
        EACH (half, &pairs->children)
            pack_value(half, entry.offset + i, out);
}

static void pack_value(const column *self, uint64_t row, msgpack_packer *out) {
#define AS(type) (((const type *)self->data)[row])
    const bool is_null = self->validity && !(self->validity[row / 64] >> row % 64 & 1);
    switch (is_null ? 0 : self->type) {
    case DUCKDB_BOOLEAN:
        (AS(uint8_t) ? msgpack_pack_true : msgpack_pack_false)(out);
        break;
    case DUCKDB_INT8:
        msgpack_pack_int64(out, AS(int8_t));
        break;
    case DUCKDB_INT16:
        msgpack_pack_int64(out, AS(int16_t));
        break;
    case DUCKDB_INT32:
        msgpack_pack_int64(out, AS(int32_t));
        break;
    case DUCKDB_INT64:
        msgpack_pack_int64(out, AS(int64_t));
        break;
    case DUCKDB_UINT8:
        msgpack_pack_int64(out, AS(uint8_t));
        break;
    case DUCKDB_UINT16:
        msgpack_pack_int64(out, AS(uint16_t));
        break;
    case DUCKDB_UINT32:
        msgpack_pack_int64(out, AS(uint32_t));
        break;
    case DUCKDB_UINT64:
        pack_unsigned(AS(uint64_t), out);
        break;
    case DUCKDB_FLOAT:
        msgpack_pack_double(out, shortest(AS(float)));
        break;
    case DUCKDB_DOUBLE:
        msgpack_pack_double(out, AS(double));
        break;
    case DUCKDB_VARCHAR:
    case DUCKDB_BLOB:
        pack_string(&AS(duckdb_string), out);
        break;
    case DUCKDB_LIST:
        pack_list(self->children.items, AS(duckdb_list_entry), out);
        break;
    case DUCKDB_STRUCT:
        pack_struct(self, row, out);
        break;
    case DUCKDB_MAP:
        pack_map(self->children.items, AS(duckdb_list_entry), out);
        break;
    default: /* the query has cast every other type to text */
        msgpack_pack_nil(out);
    }
#undef AS
}

void rows_pack(parquet_query *query, msgpack_packer *out) {
    column all = {0};
    const uint64_t rows = duckdb.data_chunk_get_size(query->chunk);
    for (uint64_t i = 0; rows && i < duckdb.column_count(&query->result); i++)
        PUSH(&all.children,
             column_of(duckdb.data_chunk_get_vector(query->chunk, i), duckdb.column_name(&query->result, i)));
    for (uint64_t row = 0; row < rows; row++)
        pack_struct(&all, row, out);
    column_free(&all);
}
