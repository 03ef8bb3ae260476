#include "survey.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/hash.h"
#include "stages/loader/cache/cache_folder.h"
#include "stages/loader/cache/stamps.h"
#include "tar.h"

/* Raise it when the layout changes, or what counts as a bad image. */
enum { SURVEY_VERSION = 2 };

/* A cache file is the images, the texts, and this. */
typedef struct {
    uint64_t images, text_bytes;
} survey_trailer;

int64_t survey_add_text(image_survey *self, const char *text) {
    if (!self->texts.count)
        buffer_append(&self->texts, "", 1);
    const size_t offset = self->texts.count;
    buffer_append(&self->texts, text, strlen(text) + 1);
    return (int64_t)offset;
}

const char *survey_text(const image_survey *self, int64_t offset) {
    return offset > 0 && (size_t)offset < self->texts.count ? self->texts.items + offset : NULL;
}

void survey_free(image_survey *self) {
    free(self->images.items);
    free(self->texts.items);
}

static bool read_bytes(const char *path, image_place place, buffer *room, image_file *out, error *err) {
    const int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    RESERVE(room, (size_t)place.bytes + 1);
    *out = (image_file){(const uint8_t *)room->items, (size_t)place.bytes};
    bool ok =
        descriptor_read_at(descriptor, room->items, out->size, place.offset) || fail_errno(err, ERR_INPUT, "%s", path);
    close(descriptor);
    return ok;
}

bool image_place_read(const char *path, image_place place, buffer *room, image_file *out, error *err) {
    if (!read_bytes(path, place, room, out, err))
        return wrap(err, "an image has gone or changed since the run began");
    return hash_bytes(0, out->bytes, out->size) == place.hash ||
           fail(err, ERR_INPUT, "%s has changed since the run began", path);
}

/* Sets the image's hash, or `fault`, for the caller to free. */
static bool examine(const char *path, image_place *place, buffer *room, char **fault, error *err) {
    image_file file;
    if (place->bytes > IMAGE_MOST_BYTES) {
        *fault = text_format("the image is too large: %s, and the most is %s", figure_bytes(place->bytes).text,
                             figure_bytes(IMAGE_MOST_BYTES).text);
        return true;
    }
    if (!read_bytes(path, *place, room, &file, err))
        return false;
    place->hash = hash_bytes(0, file.bytes, file.size);
    if (image_verify(file, err))
        return true;
    if (err->kind != ERR_INPUT)
        return wrap(err, "%s", path);
    *fault = text_copy(err->text);
    return true;
}

/* Each image has a path of its own, or all have the same. */
static bool examine_all(int workers, char *const *paths, size_t path_count, image_survey *self, error *err) {
    char **faults = NEW_ARRAY(char *, self->images.count + 1);
    size_t first_failed = SIZE_MAX;
#pragma omp parallel num_threads(workers) if (self->images.count > 1)
    {
        buffer room = {0};
#pragma omp for schedule(dynamic)
        for (size_t i = 0; i < self->images.count; i++) {
            surveyed_image *image = &self->images.items[i];
            error own;
            if (image->fault || examine(paths[path_count > 1 ? i : 0], &image->place, &room, &faults[i], &own))
                continue;
#pragma omp critical
            if (i < first_failed)
                first_failed = i, *err = own;
        }
        free(room.items);
    }
    for (size_t i = 0; i < self->images.count; i++) {
        if (faults[i])
            self->images.items[i].fault = survey_add_text(self, faults[i]);
        free(faults[i]);
    }
    free(faults);
    return first_failed == SIZE_MAX;
}

static bool recall(const char *path, image_survey *out) {
    buffer kept = {0};
    survey_trailer end = {0};
    bool ok = cache_entry_read(path, &kept) && kept.count >= sizeof end;
    if (ok)
        memcpy(&end, kept.items + kept.count - sizeof end, sizeof end);
    const size_t image_bytes = end.images * sizeof(surveyed_image);
    ok = ok && end.images < kept.count && end.text_bytes < kept.count &&
         image_bytes + end.text_bytes + sizeof end == kept.count;
    if (ok) {
        RESERVE(&out->images, end.images + 1);
        memcpy(out->images.items, kept.items, image_bytes);
        out->images.count = end.images;
        buffer_append(&out->texts, kept.items + image_bytes, end.text_bytes);
    }
    free(kept.items);
    return ok;
}

static void keep(const char *path, const image_survey *survey) {
    buffer all = {0};
    const uint64_t counts[] = {survey->images.count, survey->texts.count};
    if (survey->images.count)
        buffer_append(&all, survey->images.items, survey->images.count * sizeof(surveyed_image));
    if (survey->texts.count)
        buffer_append(&all, survey->texts.items, survey->texts.count);
    buffer_append(&all, counts, sizeof counts);
    cache_entry_keep(path, all.items, all.count);
    free(all.items);
}

static bool list_files(char *const *paths, size_t count, image_survey *out, error *err) {
    for (size_t i = 0; i < count; i++) {
        struct stat info;
        if (stat(paths[i], &info) != 0)
            return fail_errno(err, ERR_INPUT, "%s", paths[i]);
        PUSH(&out->images, (surveyed_image){.place.bytes = info.st_size});
    }
    return true;
}

static bool survey(const survey_settings *settings, char *const *paths, size_t count, bool is_tar, image_survey *out,
                   error *err) {
    const file_stamp stamp = stamp_of_files(paths, count);
    const uint64_t name = hash_number(hash_number(stamp.identity, SURVEY_VERSION), is_tar);
    const file_path kept = cache_entry_path(settings->cache_folder, name, ".images");
    if (recall(kept.text, out))
        return true;
    if (!(is_tar ? tar_list_images(paths[0], out, err) : list_files(paths, count, out, err)) ||
        !examine_all(settings->workers, paths, count, out, err))
        return false;
    if (stamp.is_sound)
        keep(kept.text, out);
    return true;
}

bool survey_files(const survey_settings *settings, char *const *paths, size_t count, image_survey *out, error *err) {
    return survey(settings, paths, count, false, out, err);
}

bool survey_tar(const survey_settings *settings, char *path, image_survey *out, error *err) {
    return survey(settings, &path, 1, true, out, err);
}
