#include "rows.h"

#include "base/random.h"
#include "ingest.h"

image_row image_row_at(const split_rows *set, const row_order *order, order_place place, int64_t index, int augment) {
    const int64_t row = order_row(order, place, index);
    const part_rows *holder = split_rows_holder(set, row);
    const uint64_t of_epoch = random_bits(random_key(order->seed, "augment"), (uint64_t)place.epoch);
    return (image_row){holder->part, row_set_first_record(&holder->set, row - holder->first_row), augment,
                       random_bits(of_epoch, (uint64_t)(place.row + index))};
}

static image_raster make_noise(const image_row *row, const image_framing *framing, buffer *room) {
    const uint64_t key = random_bits(row->part->input.corpus.synthetic.key, (uint64_t)row->record);
    const size_t words = (size_t)divide_up(image_bytes(framing), sizeof key);
    RESERVE(room, words * sizeof key);
    char *noise = room->items;
    for (size_t i = 0; i < words; i++)
        memcpy(noise + i * sizeof key, &(uint64_t){random_bits(key, i)}, sizeof key);
    return (image_raster){(const uint8_t *)noise, (int)framing->size, (int)framing->size, 3};
}

static void render_raster(const image_row *row, image_raster raster, const image_framing *framing, uint8_t *out) {
    const augmentation drawn = augment_draw(row->augment, row->key, framing, raster.width, raster.height);
    image_render_raster(raster, &drawn.view, out);
    augment_shift(&drawn, out);
}

static bool render_file(const image_row *row, image_file file, const image_framing *framing, uint8_t *out, error *err) {
    int width, height;
    if (!image_measure(file, &width, &height, err))
        return false;
    const augmentation drawn = augment_draw(row->augment, row->key, framing, width, height);
    if (!image_render(file, &drawn.view, out, err))
        return false;
    augment_shift(&drawn, out);
    return true;
}

bool image_row_render(const image_row *row, const image_framing *framing, buffer *room, uint8_t *out, error *err) {
    const ingested *input = &row->part->input;
    const corpus_record record = corpus_record_at(&input->corpus, row->record);
    const idx_set *idx = input->images ? input->images->idx.items[record.file] : NULL;
    if (idx || !input->images) {
        render_raster(row, idx ? idx_image(idx, record.line - 1) : make_noise(row, framing, room), framing, out);
        return true;
    }
    const char *path = input->paths.items[record.file];
    image_file file;
    return image_place_read(path, input->images->places.items[row->record], room, &file, err) &&
           (render_file(row, file, framing, out, err) || wrap(err, "%s", path));
}
