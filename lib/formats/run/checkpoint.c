#include "formats/run/checkpoint.h"

#include <sys/stat.h>

#include "base/hash.h"
#include "formats/model_file.h"
#include "formats/safetensors.h"

static const char format_name[] = "gradpipe-checkpoint";

/* The index ends with its own hash, taken over all the bytes before this label. */
static const char seal_label[] = ",\n \"index_xxh3\": \"";

static file_path index_path(const char *folder) {
    return path_join(folder, "index.json");
}

bool checkpoint_is(const char *folder) {
    /* One that has lost its index must not pass for a plain model. */
    return path_exists(index_path(folder).text) || (text_starts(path_name(folder), "step-") &&
                                                    (path_exists(path_join(folder, "optimizer.safetensors").text) ||
                                                     path_exists(path_format("%s/" CHECKPOINT_SHARD, folder, 0).text)));
}

json_t *checkpoint_file_entry(int64_t bytes, uint64_t hash) {
    return json_build("{sI ss}", "bytes", bytes, "xxh3", hash_hex(hash).text);
}

json_t *checkpoint_piece_json(const rank_piece *piece) {
    if (piece_has_sections(piece))
        return json_build("[IIIIIII]", piece->period, piece->start, piece->length, piece->later[0].start,
                          piece->later[0].length, piece->later[1].start, piece->later[1].length);
    return piece->period ? json_build("[III]", piece->period, piece->start, piece->length) : NULL;
}

bool checkpoint_piece_read(const json_t *figures, rank_piece *piece) {
    return !figures || json_unpack((json_t *)figures, json_array_size(figures) > 3 ? "[IIIIIII!]" : "[III!]",
                                   &piece->period, &piece->start, &piece->length, &piece->later[0].start,
                                   &piece->later[0].length, &piece->later[1].start, &piece->later[1].length) == 0;
}

static int compare_numbers(int64_t a, int64_t b) {
    return (a > b) - (a < b);
}

static int compare_parts(const void *a, const void *b) {
    const checkpoint_part *x = a, *y = b;
    return x->piece.start != y->piece.start ? compare_numbers(x->piece.start, y->piece.start)
                                            : compare_numbers(x->first, y->first);
}

/* In order, the pieces' runs must fill their period, one section after another. Then no two pieces overlap. */
static bool pieces_fill_period(const checkpoint_part *parts, size_t count) {
    int64_t end = 0;
    for (int section = 0; section < UNEQUAL_SECTIONS; section++) {
        for (const checkpoint_part *each = parts; each < parts + count; each++) {
            const piece_span run = piece_section(&each->piece, section);
            if (each->first > 0 || !run.length)
                continue;
            if (run.start != end)
                return false;
            end += run.length;
        }
    }
    return end == parts->piece.period;
}

/* In order, they must fill each piece, and the pieces their period. */
bool checkpoint_parts_tile(checkpoint_part *parts, size_t count, int64_t elements) {
    const int64_t period = count ? parts->piece.period : 0;
    if (period < 1 || elements < 1 || elements % period != 0)
        return false;
    qsort(parts, count, sizeof *parts, compare_parts);
    int64_t first = 0;
    for (const checkpoint_part *each = parts; each < parts + count; each++) {
        const rank_piece *piece = &each->piece;
        if (piece->period != period || !piece_is_within(piece, elements) ||
            (first > 0 && memcmp(piece, &each[-1].piece, sizeof *piece) != 0))
            return false;
        const int64_t in_piece = piece_before(piece, elements);
        if (each->first != first || each->count < 1 || each->count > in_piece - first)
            return false;
        first = (first + each->count) % in_piece;
    }
    return first == 0 && pieces_fill_period(parts, count);
}

bool checkpoint_place_parts(json_t *index, json_t *entry, const json_t *parts) {
    const int64_t elements = shape_elements(json_object_get(entry, "shape"));
    const size_t count = json_array_size(parts);
    checkpoint_part *sorted = NEW_ARRAY(checkpoint_part, count);
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++) {
        checkpoint_part *each = &sorted[i];
        each->piece = (rank_piece){elements, .length = elements};
        ok = json_unpack(json_array_get(parts, i), "{ss sI sI}", "file", &each->file, "first", &each->first, "count",
                         &each->count) == 0 &&
             checkpoint_piece_read(json_object_get(json_array_get(parts, i), "piece"), &each->piece);
    }
    ok = ok && checkpoint_parts_tile(sorted, count, elements);
    json_t *files = json_array(), *pieces = json_array();
    for (const checkpoint_part *each = sorted; ok && each < sorted + count; each++) {
        json_array_append_new(files, json_string(each->file));
        json_t *placing = checkpoint_piece_json(&each->piece);
        json_array_append_new(placing, json_integer(each->first));
        json_array_append_new(pieces, placing);
    }
    json_object_set_new(entry, "files", files);
    if (ok && (sorted->piece.period != elements || piece_has_sections(&sorted->piece))) { /* else they lie end to end */
        json_object_set(entry, "pieces", pieces);
        json_object_set_new(index, "version", json_integer(2));
    }
    json_decref(pieces);
    free(sorted);
    return ok;
}

bool checkpoint_write_index(const char *folder, json_t *index, error *err) {
    json_t *whole = json_build("{ss sI}", "format", format_name, "version", json_get_integer(index, "version", 1));
    json_object_update_missing(whole, index);
    json_object_del(whole, "index_xxh3");
    buffer text = {0};
    json_append(&text, whole, 1);
    json_decref(whole);
    text.count -= strlen("\n}");
    buffer_print(&text, "%s%s\"\n}\n", seal_label, hash_hex(hash_bytes(0, text.items, text.count)).text);
    bool ok = file_replace(index_path(folder).text, text.items, text.count, true, err);
    free(text.items);
    return ok;
}

/* The index, if it is whole; NULL otherwise. */
static json_t *read_sealed(const char *path, error *err) {
    buffer text = {0};
    json_t *index = NULL;
    if (file_check_regular(path, err) && file_read(path, &text, err)) {
        index = json_loadb(text.items, text.count, 0, NULL);
        const char *seal = strstr(text.items, seal_label);
        if (!seal || !text_equal(json_get_text(index, "format"), format_name) ||
            !text_equal(json_get_text(index, "index_xxh3"),
                        hash_hex(hash_bytes(0, text.items, (size_t)(seal - text.items))).text)) {
            error_set(err, ERR_INPUT, "%s is damaged: it does not match its own hash", path);
            json_decref(index);
            index = NULL;
        }
    }
    free(text.items);
    return index;
}

bool checkpoint_is_newer(const char *folder) {
    error ignored;
    json_t *index = read_sealed(index_path(folder).text, &ignored);
    bool newer = json_get_integer(index, "version", 0) > CHECKPOINT_VERSION;
    json_decref(index);
    return newer;
}

bool checkpoint_read_index(const char *folder, json_t **index, error *err) {
    file_path path = index_path(folder);
    *index = read_sealed(path.text, err);
    if (!*index)
        return false;
    int64_t version = json_get_integer(*index, "version", 0), step;
    if (version < 1 || version > CHECKPOINT_VERSION)
        error_set(err, ERR_INPUT, "%s has format version %" PRId64 ", and this gradpipe reads up to %d", path.text,
                  version, CHECKPOINT_VERSION);
    else if (json_take(*index, err, path.text, "{sI s{} s{} s{}}", "step", &step, "state", "files", "tensors"))
        return true;
    json_decref(*index);
    *index = NULL;
    return false;
}

bool checkpoint_verify(const char *folder, const json_t *index, error *err) {
    const char *name;
    json_t *entry;
    json_object_foreach (json_object_get(index, "files"), name, entry) {
        file_path path = path_join(folder, name);
        int64_t bytes = json_get_integer(entry, "bytes", -1);
        struct stat info;
        uint64_t hash;
        if (strchr(name, '/') && !hub_is_template_file(name))
            return fail(err, ERR_INPUT, "%s: its index names a file outside the folder", folder);
        if (stat(path.text, &info) != 0)
            return fail_errno(err, ERR_INPUT, "%s", path.text);
        if (info.st_size != bytes)
            return fail(err, ERR_INPUT, "%s is %s: it has %s bytes, not %s", path.text,
                        info.st_size < bytes ? "truncated" : "damaged", figure_count(info.st_size).text,
                        figure_count(bytes).text);
        if (!hash_file(path.text, &hash, err))
            return false;
        if (!text_equal(hash_hex(hash).text, json_get_text(entry, "xxh3")))
            return fail(err, ERR_INPUT, "%s is damaged: it does not match its hash", path.text);
    }
    return true;
}
