#include "ingested.h"

static file_path place_of(const char *path, int64_t line) {
    return line ? path_format("%s:%" PRId64, path, line) : path_format("%s", path);
}

file_path ingested_record_place(const ingested *self, corpus_record record) {
    return place_of(self->paths.items[record.file], record.line);
}

file_path ingested_note_place(const json_t *note) {
    return place_of(json_get_text(note, "file"), json_get_integer(note, "line", 0));
}
