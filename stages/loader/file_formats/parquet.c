/* Parquet, which readers/parquet.c reads by its path. A row's number stands for its line. */
#include "stages/loader/readers/parquet.h"

#include "file_format.h"

static bool claims_parquet(const char *raw, size_t size) {
    return size > 4 && memcmp(raw, "PAR1", 4) == 0 && memchr(raw, 0, size);
}

static bool open_parquet(file_reader *reader, error *err) {
    if (reader->stream.is_compressed)
        return fail(err, ERR_INPUT, "%s is %s", reader->path,
                    claims_parquet(reader->next.bytes.items, reader->next.bytes.count)
                        ? "a Parquet file that was compressed again; decompress it"
                        : "not a Parquet file");
    parquet_reader *rows = NULL;
    const bool ok = parquet_open(reader->path, &rows, err);
    reader->state = rows;
    return ok;
}

static bool read_parquet(file_reader *reader, file_piece *out, error *err) {
    *out = (file_piece){.format = &parquet_file_format};
    while (!out->last && out->weight_bytes < PIECE_BYTES) {
        json_t *row;
        if (!parquet_next(reader->state, &row, &out->weight_bytes, err)) {
            file_piece_free(out);
            return false;
        }
        if (row)
            PUSH(&out->records, (file_record){reader->next.first_line++, .value = row});
        out->last = !row;
    }
    return true;
}

static void close_parquet(void *state) {
    parquet_close(state);
}

const file_format parquet_file_format = {"Parquet",
                                         ".parquet|.pq",
                                         .is_binary = true,
                                         .has_fields = true,
                                         .claims_bytes = claims_parquet,
                                         .open = open_parquet,
                                         .read = read_parquet,
                                         .close = close_parquet,
                                         .parse = parse_records};
