/* `gradpipe data` for images: where each row comes from and its class, and with --json its pixels. */
#include <nettle/base64.h>

#include "stages/loader/loader.h"

static json_t *pixels_as_base64(const uint8_t *pixels, size_t bytes) {
    char *text = allocate(BASE64_ENCODE_RAW_LENGTH(bytes), 1);
    base64_encode_raw(text, bytes, pixels);
    json_t *value = json_stringn_nocheck(text, BASE64_ENCODE_RAW_LENGTH(bytes));
    free(text);
    return value;
}

static bool print_json(const loader *self, const image_row *row, int32_t label, error *err) {
    const corpus_record record = corpus_record_at(&row->part->input.corpus, row->record);
    const size_t bytes = (size_t)image_bytes(&self->framing);
    uint8_t *pixels = allocate(bytes, 1);
    buffer room = {0};
    bool ok = image_row_render(row, &self->framing, &room, pixels, err);
    json_t *line =
        json_build("{si so so sI s[IIi]}", "label", label, "class", json_text(self->classes.names.items[label]), "file",
                   json_text(row->part->input.paths.items[record.file]), "line", record.line, "shape",
                   self->framing.size, self->framing.size, 3);
    if (self->tasks.count)
        json_object_set_new(line, "task", json_text(self->tasks.items[row->part->task]));
    json_object_set_new(line, "pixels", pixels_as_base64(pixels, bytes));
    if (ok)
        json_print(line);
    json_decref(line);
    free(room.items);
    free(pixels);
    return ok;
}

bool loader_show_image(const loader *self, int64_t index, int32_t label, error *err) {
    const image_row row =
        image_row_at(&self->splits[SPLIT_TRAIN], &self->order, (order_place){1, 0}, index, self->settings.augment);
    if (json_get_flag(self->stage->arguments, "json"))
        return print_json(self, &row, label, err);
    text_print_line(stdout, "row %" PRId64 ": label %s (class %d)%s%s, from %s", index + 1,
                    self->classes.names.items[label], label, self->tasks.count ? ", task " : "",
                    self->tasks.count ? self->tasks.items[row.part->task] : "",
                    part_record_place(row.part, row.record).text);
    return true;
}
