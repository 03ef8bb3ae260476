#include "idx.h"

#include "base/pulse.h"
#include "stages/loader/readers/stream.h"

enum { TYPE_BYTES = 8, MOST_DIMENSIONS = 4 };

typedef struct {
    int dimensions;
    int64_t sizes[MOST_DIMENSIONS];
    buffer content;
    const uint8_t *values;
} idx_file;

int idx_dimensions(const uint8_t start[4]) {
    const bool is_idx = !start[0] && !start[1] && start[2] == TYPE_BYTES;
    return is_idx && (start[3] == 1 || start[3] == 3 || start[3] == 4) ? start[3] : 0;
}

static int64_t header_bytes(const idx_file *file) {
    return 4 + 4 * (int64_t)file->dimensions;
}

static bool read_header(const char *path, idx_file *file, int64_t *total_bytes, error *err) {
    const uint8_t *start = (const uint8_t *)file->content.items;
    file->dimensions = file->content.count >= 4 ? idx_dimensions(start) : 0;
    if (!file->dimensions || (int64_t)file->content.count < header_bytes(file))
        return fail(err, ERR_INPUT, "%s is not an IDX file of bytes", path);
    double bytes = 1;
    for (ptrdiff_t i = 0; i < MOST_DIMENSIONS; i++) {
        const uint8_t *at = start + 4 + 4 * i;
        file->sizes[i] = i < file->dimensions ? (int64_t)at[0] << 24 | at[1] << 16 | at[2] << 8 | at[3] : 1;
        bytes *= (double)file->sizes[i];
    }
    if (bytes > (double)memory_total_bytes() / 4)
        return fail(err, ERR_INPUT, "%s is too large: its header gives %.3g bytes, and an IDX file is held in memory",
                    path, bytes);
    *total_bytes = header_bytes(file) + (int64_t)bytes;
    return true;
}

static bool read_more(byte_stream *stream, buffer *content, error *err) {
    size_t size = 0;
    RESERVE(content, STREAM_READ_BYTES);
    bool ok = stream_read(stream, content->items + content->count, &size, err);
    content->count += size;
    pulse();
    return ok;
}

static bool read_file(const char *path, idx_file *file, error *err) {
    byte_stream stream;
    int64_t total_bytes = 0;
    bool ok = stream_open(&stream, path, err) && read_more(&stream, &file->content, err) &&
              read_header(path, file, &total_bytes, err);
    while (ok && !stream.exhausted && (int64_t)file->content.count <= total_bytes)
        ok = read_more(&stream, &file->content, err);
    stream_close(&stream);
    if (!ok)
        return false;
    file->values = (const uint8_t *)file->content.items + header_bytes(file);
    return (int64_t)file->content.count == total_bytes ||
           fail(err, ERR_INPUT, "%s is %s than the %s bytes that its header gives", path,
                (int64_t)file->content.count < total_bytes ? "shorter" : "longer", figure_count(total_bytes).text);
}

static bool find_labels(const char *path, file_path *out, error *err) {
    const char *word = strstr(path_name(path), "images");
    if (!word)
        return fail(err, ERR_INPUT, "%s: its labels cannot be found, since its name lacks the word `images`", path);
    const char *rest = word + strlen("images");
    const int kept = (int)(strlen(rest) - (text_ends(rest, ".gz") ? strlen(".gz") : 0));
    *out = path_format("%.*slabels%.*s", (int)(word - path), path, kept, rest);
    char *kind = strstr(out->text + (word - path), "idx");
    if (kind && (kind[3] == '3' || kind[3] == '4'))
        kind[3] = '1';
    if (!path_exists(out->text) && path_exists(path_format("%s.gz", out->text).text))
        *out = path_format("%s.gz", out->text);
    return path_exists(out->text) || fail(err, ERR_INPUT, "%s needs its labels beside it, in %s", path, out->text);
}

static bool check_shapes(const char *path, const idx_file *images, const char *labels_path, const idx_file *labels,
                         error *err) {
    const int64_t *sizes = images->sizes;
    if (images->dimensions < 3 || MIN(sizes[1], sizes[2]) < 1 || MAX(sizes[1], sizes[2]) > IMAGE_LONGEST_SIDE ||
        (sizes[3] != 1 && sizes[3] != 3))
        return fail(err, ERR_INPUT, "%s does not have the shape [images, height, width], or that with 3 channels",
                    path);
    return (labels->dimensions == 1 && labels->sizes[0] == sizes[0]) ||
           fail(err, ERR_INPUT, "%s does not have one label for each of the %s images of %s", labels_path,
                figure_count(sizes[0]).text, path);
}

bool idx_read(const char *path, idx_set *out, error *err) {
    idx_file images = {0}, labels = {0};
    file_path labels_path;
    if (!find_labels(path, &labels_path, err) || !read_file(labels_path.text, &labels, err) ||
        !read_file(path, &images, err) || !check_shapes(path, &images, labels_path.text, &labels, err)) {
        free(images.content.items);
        free(labels.content.items);
        return false;
    }
    const int64_t *sizes = images.sizes;
    *out = (idx_set){sizes[0],
                     {images.values, (int)sizes[2], (int)sizes[1], (int)sizes[3]},
                     labels.values,
                     {images.content.items, labels.content.items}};
    return true;
}

image_raster idx_image(const idx_set *set, int64_t index) {
    image_raster image = set->first;
    image.pixels += index * image.height * image.width * image.channels;
    return image;
}
