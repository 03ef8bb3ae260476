#include "formats/safetensors.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

enum { HEADER_LIMIT_BYTES = 100000000 };

int64_t shape_elements(const json_t *shape) {
    int64_t elements = 1;
    size_t index;
    const json_t *size;
    json_array_foreach (shape, index, size)
        if (!json_is_integer(size) || json_integer_value(size) < 0 ||
            __builtin_mul_overflow(elements, json_integer_value(size), &elements))
            return -1;
    return json_is_array(shape) && elements < INT64_C(1) << 56 ? elements : -1;
}

static bool read_header(safetensors_file *file, int64_t file_bytes, error *err) {
    char start[8] = {0};
    uint64_t size;
    bool has_length = descriptor_read_at(file->descriptor, start, sizeof start, 0);
    memcpy(&size, start, sizeof size);
    if (memcmp(start, "version ", sizeof start) == 0)
        return fail(err, ERR_INPUT, "this is a Git LFS pointer, not the weights; run `git lfs pull`");
    if (size > HEADER_LIMIT_BYTES)
        return fail(err, ERR_INPUT, "not a safetensors file");
    file->data_start = (int64_t)(sizeof size + size);
    if (!has_length || file->data_start > file_bytes)
        return fail(err, ERR_INPUT, "the file is truncated inside its header");
    char *text = NEW_ARRAY(char, size);
    json_error_t problem = {.text = "it cannot be read"};
    if (descriptor_read_at(file->descriptor, text, size, sizeof size))
        file->tensors = json_loadb(text, size, JSON_REJECT_DUPLICATES, &problem);
    free(text);
    if (!json_is_object(file->tensors))
        return fail(err, ERR_INPUT, "the header is not a JSON object: %s", problem.text);
    json_object_del(file->tensors, "__metadata__");
    return true;
}

typedef struct {
    int64_t begin, end;
} byte_range;

static int compare_ranges(const void *a, const void *b) {
    const byte_range *x = a, *y = b;
    return x->begin != y->begin ? (x->begin > y->begin) - (x->begin < y->begin) : (x->end > y->end) - (x->end < y->end);
}

static bool read_entry(const char *name, const json_t *entry, byte_range *range, error *err) {
    const char *type_name;
    json_t *shape;
    if (!json_take(entry, err, name, "{ss so s[II!]}", "dtype", &type_name, "shape", &shape, "data_offsets",
                   &range->begin, &range->end))
        return false;
    dtype type;
    int64_t elements = shape_elements(shape);
    if (elements < 0 || range->begin < 0 || range->end < range->begin ||
        divide_up(elements, CHAR_BIT) > range->end - range->begin || /* of any type, an element takes a bit */
        (dtype_from_file_name(type_name, &type) &&
         (!dtype_is_whole_blocks(type, elements) || range->end - range->begin != dtype_bytes(type, elements))))
        return fail(err, ERR_INPUT, "%s: its shape and its offsets disagree", name);
    return true;
}

static bool check_layout(const safetensors_file *file, int64_t data_bytes, error *err) {
    size_t count = 0;
    byte_range *ranges = NEW_ARRAY(byte_range, json_object_size(file->tensors));
    bool ok = true;
    const char *name;
    json_t *entry;
    json_object_foreach (file->tensors, name, entry)
        ok = ok && read_entry(name, entry, &ranges[count++], err);
    qsort(ranges, count, sizeof *ranges, compare_ranges);
    int64_t end = 0;
    for (size_t i = 0; ok && i < count; end = ranges[i++].end)
        ok = ranges[i].begin == end || fail(err, ERR_INPUT, "its tensors overlap or leave a gap");
    free(ranges);
    if (ok && end != data_bytes)
        return fail(err, ERR_INPUT, "the file is %s: its header describes %s bytes of tensors, and it holds %s",
                    end > data_bytes ? "truncated" : "too long", figure_count(end).text, figure_count(data_bytes).text);
    return ok;
}

bool safetensors_open(const char *path, safetensors_file *out, error *err) {
    *out = (safetensors_file){.descriptor = -1};
    if (!file_check_regular(path, err))
        return false;
    *out = (safetensors_file){text_copy(path), .descriptor = open(path, O_RDONLY | O_CLOEXEC)};
    struct stat info;
    if (out->descriptor < 0 || fstat(out->descriptor, &info) != 0)
        error_set(err, ERR_INPUT, "%s", strerror(errno));
    else if (read_header(out, info.st_size, err) && check_layout(out, info.st_size - out->data_start, err))
        return true;
    safetensors_close(out);
    return wrap(err, "%s", path);
}

void safetensors_close(safetensors_file *file) {
    if (file->descriptor >= 0)
        close(file->descriptor);
    json_decref(file->tensors);
    free(file->path);
    *file = (safetensors_file){.descriptor = -1};
}

void safetensors_discard(safetensors_writer *writer) {
    if (writer->hash && writer->descriptor >= 0)
        close(writer->descriptor);
    XXH3_freeState(writer->hash);
    writer->hash = NULL;
}

static bool abandon(safetensors_writer *writer, error *err) {
    int cause = errno;
    struct statvfs space;
    if (cause == ENOSPC && statvfs(path_folder(writer->path.text).text, &space) == 0)
        error_set(err, ERR_SYSTEM, "writing %s: the disk is full; the file needs %s and %s are free", writer->path.text,
                  figure_bytes(writer->total_bytes).text,
                  figure_bytes((int64_t)(space.f_bavail * space.f_frsize) + writer->written_bytes).text);
    else
        error_set(err, ERR_SYSTEM, "writing %s: %s", writer->path.text, strerror(cause));
    safetensors_discard(writer);
    return false;
}

/* The length, then the JSON, padded so that the data is aligned. */
static buffer encode_header(const json_t *tensors, dtype usual_type, int64_t *data_bytes) {
    json_t *header = json_build("{s{ss}}", "__metadata__", "format", "pt"), *tensor;
    size_t index;
    *data_bytes = 0;
    json_array_foreach (tensors, index, tensor) {
        json_t *shape = json_object_get(tensor, "shape");
        int64_t begin = *data_bytes;
        const char *type_name = json_get_text(tensor, "dtype");
        dtype type = usual_type;
        CHECK(!type_name || dtype_from_name(type_name, &type));
        const bool is_counter = json_get_flag(tensor, "is_counter");
        const char *usual_name = is_counter ? "I64" : dtype_file_name(type),
                   *copied = json_get_text(tensor, "stored_as");
        *data_bytes += copied       ? json_get_integer(tensor, "bytes", 0)
                       : is_counter ? shape_elements(shape) * (int64_t)sizeof(int64_t)
                                    : dtype_bytes(type, shape_elements(shape));
        json_object_set_new(header, json_get_text(tensor, "name"),
                            json_build("{ss sO s[II]}", "dtype", copied ? copied : usual_name, "shape", shape,
                                       "data_offsets", begin, *data_bytes));
    }
    buffer out = {0};
    uint64_t size = 0;
    buffer_append(&out, &size, sizeof size);
    json_append(&out, header, 0);
    json_decref(header);
    while (out.count % 8)
        buffer_append(&out, " ", 1);
    size = out.count - sizeof size;
    memcpy(out.items, &size, sizeof size);
    return out;
}

bool safetensors_create(safetensors_writer *writer, const char *path, const json_t *tensors, dtype type, error *err) {
    int64_t data_bytes;
    buffer header = encode_header(tensors, type, &data_bytes);
    *writer = (safetensors_writer){path_format("%s", path), .total_bytes = (int64_t)header.count + data_bytes,
                                   .hash = XXH3_createState()};
    CHECK(writer->hash);
    XXH3_64bits_reset(writer->hash);
    writer->descriptor = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    bool ok = writer->descriptor >= 0 ? safetensors_append(writer, header.items, (int64_t)header.count, err)
                                      : abandon(writer, err);
    free(header.items);
    return ok;
}

bool safetensors_append(safetensors_writer *writer, const void *bytes, int64_t size, error *err) {
    CHECK(writer->written_bytes + size <= writer->total_bytes);
    if (!descriptor_write(writer->descriptor, bytes, (size_t)size))
        return abandon(writer, err);
    /* Starting the disk now leaves little for the final sync. */
    sync_file_range(writer->descriptor, writer->written_bytes, size, SYNC_FILE_RANGE_WRITE);
    /* What has reached it gives its pages to what follows, so a large file does not push all else out of the cache. */
    const int64_t cached_bytes = 64 << 20;
    if (writer->written_bytes > cached_bytes)
        posix_fadvise(writer->descriptor, 0, writer->written_bytes - cached_bytes, POSIX_FADV_DONTNEED);
    XXH3_64bits_update(writer->hash, bytes, (size_t)size);
    writer->written_bytes += size;
    return true;
}

bool safetensors_finish(safetensors_writer *writer, uint64_t *hash, error *err) {
    CHECK(writer->written_bytes == writer->total_bytes);
    if (fsync(writer->descriptor) != 0)
        return abandon(writer, err);
    int status = close(writer->descriptor);
    writer->descriptor = -1;
    if (status != 0)
        return abandon(writer, err);
    *hash = XXH3_64bits_digest(writer->hash);
    safetensors_discard(writer);
    return true;
}
