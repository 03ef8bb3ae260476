/* The image formats that are read without a library. */
#include "base/hash.h"
#include "image/codec.h"
#include "stages/loader/images/idx.h"
#include "tests/fuzz/fuzz.h"

/* The input is a byte that gives the size of the file of labels, that file, and the file of images. */
void fuzz_idx(const char *data, size_t size) {
    if (!size)
        return;
    const size_t label_bytes = MIN((uint8_t)data[0], size - 1);
    fuzz_write("idx", "labels", data + 1, label_bytes);
    const file_path path = fuzz_write("idx", "images", data + 1 + label_bytes, size - 1 - label_bytes);
    idx_set set;
    error err = {0};
    if (!fuzz_accepted(idx_read(path.text, &set, &err), &err))
        return;
    uint64_t hash = hash_bytes(0, set.labels, (size_t)set.count);
    for (int64_t i = 0; i < set.count; i++) {
        const image_raster image = idx_image(&set, i);
        hash = hash_bytes(hash, image.pixels, (size_t)image.width * (size_t)image.height * (size_t)image.channels);
    }
    free(set.files[0]);
    free(set.files[1]);
}

void fuzz_exif(const char *data, size_t size) {
    const int orientation = exif_orientation((const uint8_t *)data, size);
    CHECK(orientation >= 1 && orientation <= 8);
}
