#include "tar.h"

#include <archive.h>
#include <archive_entry.h>
#include <sys/stat.h>

#include "base/pulse.h"
#include "stages/loader/files/file_names.h"
#include "stages/loader/records/classes.h"

enum { READ_BYTES = 4096 /* little, since most is skipped */, LABEL_BYTES = 1024 };

typedef struct {
    const char *path;
    int64_t bytes;
    struct archive *archive;
    json_t *labels; /* from KEY to what KEY.cls holds; to null once an image has taken that */
    image_survey *out;
} tar_listing;

static bool refuse_tar(const tar_listing *self, error *err) {
    const char *cause = archive_error_string(self->archive);
    return fail(err, ERR_INPUT, "%s is truncated, or is not a plain tar file: %s", self->path,
                cause ? cause : "a member passes its end");
}

static bool take_label(tar_listing *self, const char *name, error *err) {
    char text[LABEL_BYTES + 1] = {0};
    la_ssize_t got = 1;
    for (size_t size = 0; got > 0 && size < LABEL_BYTES; size += (size_t)got)
        got = archive_read_data(self->archive, text + size, LABEL_BYTES - size);
    const size_t key_bytes = strlen(name) - strlen(".cls");
    if (json_object_getn(self->labels, name, key_bytes))
        return fail(err, ERR_INPUT, "%s has two members %s; if it was joined from shards, keep them apart", self->path,
                    name);
    json_object_setn_new_nocheck(self->labels, name, key_bytes, json_text(text));
    return got >= 0 || refuse_tar(self, err);
}

static bool take_member(tar_listing *self, struct archive_entry *entry, error *err) {
    const char *name = archive_entry_pathname(entry);
    const image_place place = {archive_filter_bytes(self->archive, 0), archive_entry_size(entry), 0};
    const bool is_sparse = archive_entry_sparse_count(entry) > 0;
    if (!is_sparse && place.bytes > self->bytes - place.offset)
        return refuse_tar(self, err);
    if (!name || *path_name(name) == '.' || archive_entry_filetype(entry) == AE_IFDIR)
        return true;
    if (text_ends(name, ".cls"))
        return take_label(self, name, err);
    if (text_ends(name, ".tgz") || text_equal(name_ending(name).text, ".tar") || text_ends(name, ".zip"))
        return fail(err, ERR_INPUT, "%s holds the archive %s; unpack the archives inside it into class folders",
                    self->path, name);
    if (!name_is_of_image(name))
        return true;
    surveyed_image image = {place, .name = survey_add_text(self->out, name)};
    if (is_sparse || archive_entry_filetype(entry) != AE_IFREG || archive_entry_hardlink(entry))
        image.fault = survey_add_text(self->out, "it is a link or a sparse file; make the tar with --dereference "
                                                 "--hard-dereference and without --sparse");
    PUSH(&self->out->images, image);
    return true;
}

/* A key ends at the name's last dot or, as WebDataset has it, at its first. */
static bool read_key_label(json_t *labels, const char *name, char **label, error *err) {
    size_t size = (size_t)(strrchr(name, '.') - name);
    if (!json_object_getn(labels, name, size))
        size = (size_t)(strchr(path_name(name), '.') - name);
    json_t *text = json_object_getn(labels, name, size);
    if (!json_is_string(text))
        return fail(err, ERR_INPUT, text ? "an earlier image has the same key" : "it has no .cls member of its key");
    bool ok = label_read((field){.name = ".cls", .value = text}, &(class_list){0}, label, err);
    json_object_setn_new_nocheck(labels, name, size, json_null());
    return ok;
}

static bool read_folder_label(const char *name, char **label, error *err) {
    *label = text_copy(path_name(path_folder(name).text));
    return (*label)[strspn(*label, ".")] || fail(err, ERR_INPUT, "it has neither a .cls member nor a class folder");
}

static void label_images(const tar_listing *self) {
    image_survey *out = self->out;
    const bool by_folder = !json_object_size(self->labels);
    EACH (image, &out->images) {
        const char *name = survey_text(out, image->name);
        char *label = NULL;
        error err;
        image->label_is_folder = by_folder;
        if (by_folder ? read_folder_label(name, &label, &err) : read_key_label(self->labels, name, &label, &err))
            image->label = survey_add_text(out, label);
        else if (!image->fault)
            image->fault = survey_add_text(out, err.text);
        free(label);
    }
}

/* Its image has a name or a format that is not known, and would be lost unnoticed. */
static void add_unused_labels(const tar_listing *self) {
    const char *key;
    json_t *label;
    json_object_foreach (self->labels, key, label)
        if (json_is_string(label))
            PUSH(&self->out->images,
                 (surveyed_image){.name = survey_add_text(self->out, path_format("%s.cls", key).text),
                                  .fault = survey_add_text(self->out, "no member of its key has an image's name")});
}

/* A tar ends with blocks of zeros. libarchive takes a file that stops between two members for a whole one. */
static bool check_end(const tar_listing *self, error *err) {
    enum { BLOCK_BYTES = 512 };
    return self->bytes - archive_read_header_position(self->archive) >= BLOCK_BYTES ||
           fail(err, ERR_INPUT, "%s is truncated: it stops after a member, without the zeros that end a tar",
                self->path);
}

static bool list_members(tar_listing *self, error *err) {
    archive_read_support_format_tar(self->archive);
    archive_read_set_format_option(self->archive, "tar", "read_concatenated_archives", "1");
    if (archive_read_open_filename(self->archive, self->path, READ_BYTES) != ARCHIVE_OK)
        return refuse_tar(self, err);
    struct archive_entry *entry;
    for (int status; (status = archive_read_next_header(self->archive, &entry)) != ARCHIVE_EOF; pulse()) {
        if (status != ARCHIVE_OK && status != ARCHIVE_WARN) /* it warns of a name that is not ASCII */
            return refuse_tar(self, err);
        archive_clear_error(self->archive);
        if (!take_member(self, entry, err))
            return false;
    }
    return check_end(self, err) &&
           (self->out->images.count || fail(err, ERR_INPUT, "%s holds no member with an image's name", self->path));
}

bool tar_list_images(const char *path, image_survey *out, error *err) {
    struct stat info;
    if (stat(path, &info) != 0)
        return fail_errno(err, ERR_INPUT, "%s", path);
    tar_listing self = {path, info.st_size, archive_read_new(), json_object(), .out = out};
    bool ok = list_members(&self, err);
    if (ok) {
        label_images(&self);
        add_unused_labels(&self);
    }
    archive_read_free(self.archive);
    json_decref(self.labels);
    return ok;
}
