#include "ingested.h"

int64_t *ingested_count_labels(const ingested *self) {
    int64_t *records = NEW_ARRAY(int64_t, json_array_size(self->labels) + 1);
    for (int64_t index = 0; index < self->corpus.records; index++)
        records[corpus_record_at(&self->corpus, index).label - 1]++;
    return records;
}

static file_path place_of(const char *path, int64_t line) {
    return line ? path_format("%s:%" PRId64, path, line) : path_format("%s", path);
}

file_path ingested_record_place(const ingested *self, corpus_record record) {
    return place_of(self->paths.items[record.file], record.line);
}

file_path ingested_note_place(const json_t *note) {
    return place_of(json_get_text(note, "file"), json_get_integer(note, "line", 0));
}
