#include "formats/tensor_store.h"

#include "formats/adapter.h"
#include "formats/published/expert_joins.h"
#include "formats/quantized/files.h"
#include "formats/run/checkpoint.h"

struct tensor_store {
    const char *folder; /* while opening */
    VECTOR(safetensors_file) files;
    VECTOR(stored_tensor) tensors;
    size_t own_count; /* the rest are joined */
    json_t *joined;   /* owns their names and shapes, and those of quantised tensors */
    json_t *places;   /* a tensor's name to its index */
    json_t *index;    /* owns names and shapes */
};

static bool open_file(tensor_store *store, const char *name, size_t *at, error *err) {
    if (!name || strchr(name, '/'))
        return fail(err, ERR_INPUT, "%s: its index names a file outside the folder", store->folder);
    for (*at = 0; *at < store->files.count; ++*at)
        if (text_equal(path_name(store->files.items[*at].path), name))
            return true;
    safetensors_file file;
    if (!safetensors_open(path_join(store->folder, name).text, &file, err))
        return false;
    PUSH(&store->files, file);
    return true;
}

static stored_tensor *add_tensor(tensor_store *store, const char *name, const json_t *shape, bool is_weight) {
    json_object_set_new(store->places, name, json_integer((json_int_t)store->tensors.count));
    PUSH(&store->tensors, (stored_tensor){name, shape, shape_elements(shape), is_weight, .pieces = {0}});
    return &store->tensors.items[store->tensors.count - 1];
}

static int64_t elements_in_pieces(const stored_tensor *tensor) {
    const tensor_piece *last = tensor->pieces.count ? &tensor->pieces.items[tensor->pieces.count - 1] : NULL;
    return last ? last->first + last->count : 0;
}

/* Adds the next piece: the entry of the tensor's name in that file. A tensor without a shape takes the piece's. */
static bool add_piece(tensor_store *store, stored_tensor *tensor, const char *file_name, error *err) {
    tensor_piece piece = {0};
    if (!open_file(store, file_name, &piece.file, err))
        return false;
    const safetensors_file *file = &store->files.items[piece.file];
    const json_t *entry = json_object_get(file->tensors, tensor->name), *shape = json_object_get(entry, "shape");
    if (!entry)
        return fail(err, ERR_INPUT, "%s lacks %s, which the index puts there", file->path, tensor->name);
    if (!tensor->shape) {
        tensor->shape = shape;
        tensor->elements = shape_elements(shape);
    }
    piece.first = elements_in_pieces(tensor);
    piece.count = shape_elements(shape);
    const json_t *offsets = json_object_get(entry, "data_offsets");
    piece.offset = file->data_start + json_integer_value(json_array_get(offsets, 0));
    piece.bytes = file->data_start + json_integer_value(json_array_get(offsets, 1)) - piece.offset;
    piece.type_name = json_get_text(entry, "dtype");
    PUSH(&tensor->pieces, piece);
    return true;
}

/* A piece's figures, and then its `first`. */
static bool read_placing(json_t *placing, tensor_piece *piece) {
    const size_t last = json_array_size(placing) - 1;
    const json_t *first = json_array_get(placing, last);
    json_t *figures = json_copy(placing);
    const bool ok = json_is_integer(first) && json_array_remove(figures, last) == 0 &&
                    checkpoint_piece_read(figures, &piece->within);
    piece->first = json_integer_value(first);
    json_decref(figures);
    return ok;
}

/* `placings` is an entry's `pieces`; without it they lie end to end. False unless they hold each element once. */
static bool place_pieces(stored_tensor *tensor, const json_t *placings) {
    const size_t count = tensor->pieces.count;
    if (!placings)
        return count > 0 && elements_in_pieces(tensor) == tensor->elements;
    checkpoint_part *parts = NEW_ARRAY(checkpoint_part, count);
    bool ok = json_array_size(placings) == count;
    for (size_t i = 0; ok && i < count; i++) {
        tensor_piece *piece = &tensor->pieces.items[i];
        ok = read_placing(json_array_get(placings, i), piece);
        parts[i] = (checkpoint_part){piece->within, piece->first, .count = piece->count};
    }
    ok = ok && checkpoint_parts_tile(parts, count, tensor->elements);
    free(parts);
    return ok;
}

static bool open_checkpoint(tensor_store *store, error *err) {
    if (!checkpoint_read_index(store->folder, &store->index, err))
        return false;
    const char *name;
    json_t *entry, *shape, *files, *file;
    json_object_foreach (json_object_get(store->index, "tensors"), name, entry) {
        const char *role;
        if (!json_take(entry, err, name, "{ss so so}", "role", &role, "shape", &shape, "files", &files))
            return wrap(err, "%s", store->folder);
        stored_tensor *tensor = add_tensor(store, name, shape, text_equal(role, "weight"));
        size_t at;
        json_array_foreach (files, at, file)
            if (elements_in_pieces(tensor) <= tensor->elements /* so that the sum cannot overflow */ &&
                !add_piece(store, tensor, json_string_value(file), err))
                return false;
        if (!place_pieces(tensor, json_object_get(entry, "pieces")))
            return fail(err, ERR_INPUT, "%s: the pieces of %s overlap or leave a gap", store->folder, name);
    }
    return true;
}

static bool open_shards(tensor_store *store, const char *index_path, error *err) {
    json_t *map, *file;
    if (!json_read_file(index_path, &store->index, err) ||
        !json_take(store->index, err, index_path, "{so}", "weight_map", &map))
        return false;
    const char *name;
    json_object_foreach (map, name, file)
        if (!add_piece(store, add_tensor(store, name, NULL, true), json_string_value(file), err))
            return false;
    return true;
}

static bool open_single(tensor_store *store, const char *file, error *err) {
    size_t at;
    if (!open_file(store, file, &at, err))
        return false;
    const char *name;
    json_t *entry, *entries = store->files.items[at].tensors;
    json_object_foreach (entries, name, entry)
        if (!add_piece(store, add_tensor(store, name, NULL, true), file, err))
            return false;
    return true;
}

static bool refuse_pickles(const char *folder, error *err) {
    return fail(err, ERR_INPUT, "%s holds pickled weights, which are not supported; save the model as safetensors",
                folder);
}

static bool open_folder(tensor_store *store, error *err) {
    const char *folder = store->folder;
    file_path shards = path_join(folder, "model.safetensors.index.json");
    if (checkpoint_is(folder))
        return open_checkpoint(store, err);
    if (path_exists(path_join(folder, "model.safetensors").text))
        return open_single(store, "model.safetensors", err);
    if (path_exists(shards.text))
        return open_shards(store, shards.text, err);
    if (path_exists(path_join(folder, ADAPTER_WEIGHTS).text))
        return open_single(store, ADAPTER_WEIGHTS, err);
    if (path_exists(path_join(folder, "pytorch_model.bin").text) ||
        path_exists(path_join(folder, "pytorch_model.bin.index.json").text) ||
        path_exists(path_join(folder, "adapter_model.bin").text))
        return refuse_pickles(folder, err);
    return fail(err, ERR_INPUT, "%s has no model.safetensors; for random weights, name its config.json", folder);
}

static bool open_adapter(tensor_store *store, error *err) {
    const char *folder = store->folder;
    if (checkpoint_is(folder))
        return open_checkpoint(store, err);
    if (path_exists(path_join(folder, ADAPTER_WEIGHTS).text))
        return open_single(store, ADAPTER_WEIGHTS, err);
    if (path_exists(path_join(folder, "adapter_model.bin").text))
        return refuse_pickles(folder, err);
    return fail(err, ERR_INPUT,
                "%s has an " ADAPTER_CONFIG " but no " ADAPTER_WEIGHTS
                "; if the adapter has been merged, remove its config",
                folder);
}

static bool open_with(bool (*open_files)(tensor_store *, error *), const char *folder, tensor_store **out, error *err) {
    *out = NEW(tensor_store);
    **out = (tensor_store){.folder = folder, .joined = json_array(), .places = json_object()};
    const bool opened = open_files(*out, err);
    (*out)->own_count = (*out)->tensors.count;
    if (opened && quantized_files_add(*out, err) && expert_joins_add(*out, err))
        return true;
    tensor_store_free(*out);
    *out = NULL;
    return false;
}

bool tensor_store_open(const char *folder, tensor_store **out, error *err) {
    return open_with(open_folder, folder, out, err);
}

bool tensor_store_open_adapter(const char *folder, tensor_store **out, error *err) {
    return open_with(open_adapter, folder, out, err);
}

void tensor_store_free(tensor_store *store) {
    if (!store)
        return;
    EACH (tensor, &store->tensors) {
        free(tensor->pieces.items);
        free(tensor->parts.items);
        free(tensor->companions.items);
        free(tensor->quantized);
    }
    EACH (file, &store->files)
        safetensors_close(file);
    free(store->tensors.items);
    free(store->files.items);
    json_decref(store->joined);
    json_decref(store->places);
    json_decref(store->index);
    free(store);
}

void tensor_store_join(tensor_store *store, const char *name, json_t *shape, index_list parts,
                       int64_t diagonal_blocks) {
    json_t *kept = json_build("[so]", name, shape);
    json_array_append_new(store->joined, kept);
    CHECK(!tensor_store_find(store, name));
    EACH (part, &parts)
        store->tensors.items[*part].is_part = true;
    stored_tensor *added = add_tensor(store, json_string_value(json_array_get(kept, 0)), shape,
                                      store->tensors.items[parts.items[0]].is_weight);
    added->parts = parts;
    added->diagonal_blocks = diagonal_blocks;
}

void tensor_store_restate(tensor_store *store, const stored_tensor *tensor, const char *name, json_t *shape,
                          quantized_form *form, index_list companions) {
    const json_int_t index = tensor - store->tensors.items;
    stored_tensor *own = &store->tensors.items[index];
    json_t *kept = json_build("[so]", name, shape);
    json_array_append_new(store->joined, kept);
    json_object_del(store->places, own->name);
    json_object_set_new(store->places, name, json_integer(index));
    own->name = json_string_value(json_array_get(kept, 0));
    own->shape = shape;
    own->elements = shape_elements(shape);
    own->quantized = form;
    own->companions = companions;
    EACH (companion, &companions)
        store->tensors.items[*companion].is_companion = true;
}

void tensor_store_mark_used(const tensor_store *store, const stored_tensor *tensor, bool *used) {
    EACH (companion, &tensor->companions)
        used[*companion] = true;
    EACH (part, &tensor->parts)
        tensor_store_mark_used(store, tensor_store_at(store, *part), used);
    if (!tensor->parts.count)
        used[tensor - store->tensors.items] = true;
}

size_t tensor_store_count(const tensor_store *store) {
    return store->own_count;
}

size_t tensor_store_count_with_joined(const tensor_store *store) {
    return store->tensors.count;
}

const stored_tensor *tensor_store_at(const tensor_store *store, size_t index) {
    return &store->tensors.items[index];
}

const stored_tensor *tensor_store_find(const tensor_store *store, const char *name) {
    int64_t index = json_get_integer(store->places, name, -1);
    return index < 0 ? NULL : &store->tensors.items[index];
}

const char *tensor_store_file(const tensor_store *store, const stored_tensor *tensor) {
    const stored_tensor *own = tensor->parts.count ? tensor_store_at(store, tensor->parts.items[0]) : tensor;
    return store->files.items[own->pieces.items[0].file].path;
}

static bool read_piece(const safetensors_file *file, const tensor_piece *piece, dtype type, int64_t first,
                       int64_t count, float *out) {
    char raw[1 << 16];
    const int64_t most = dtype_elements(type, sizeof raw), block = dtype_block_elements(type);
    for (int64_t done = 0, now; done < count; done += now) {
        const int64_t index = first - piece->first + done, skipped = index % block;
        now = MIN(most - skipped, count - done);
        if (!descriptor_read_at(file->descriptor, raw, (size_t)dtype_bytes(type, round_up(skipped + now, block)),
                                piece->offset + dtype_bytes(type, index - skipped)))
            return false;
        dtype_widen_range(type, raw, skipped, now, out + done);
    }
    return true;
}

bool tensor_is_counter(const stored_tensor *tensor) {
    return tensor->elements == 1 && text_ends(tensor->name, PASS_COUNTER_NAME);
}

static bool read_counter(const safetensors_file *file, const stored_tensor *tensor, float *out, error *err) {
    int64_t count;
    if (!descriptor_read_at(file->descriptor, &count, sizeof count, tensor->pieces.items[0].offset))
        return fail_errno(err, ERR_INPUT, "%s: reading %s", file->path, tensor->name);
    *out = (float)count;
    return true;
}

/* The piece's first element at or after element `index` of the whole tensor; or the piece's end. */
static int64_t clamp_to_piece(const tensor_piece *piece, int64_t index) {
    return MIN(MAX(piece_before(&piece->within, index), piece->first), piece->first + piece->count);
}

static bool read_own(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count, float *out,
                     error *err) {
    EACH (piece, &tensor->pieces) {
        const safetensors_file *file = &store->files.items[piece->file];
        const int64_t from = clamp_to_piece(piece, first), to = clamp_to_piece(piece, first + count);
        dtype type;
        if (tensor_is_counter(tensor) && text_equal(piece->type_name, "I64"))
            return !count || read_counter(file, tensor, out, err);
        if (!dtype_from_file_name(piece->type_name, &type))
            return fail(err, ERR_INPUT, "%s: %s is stored as %s; only F32, F16 and BF16 are supported", file->path,
                        tensor->name, piece->type_name);
        EACH_RUN (own, run, &piece->within, from, to)
            if (!read_piece(file, piece, type, own, run, out + (piece_index(&piece->within, own) - first)))
                return fail_errno(err, ERR_INPUT, "%s: reading %s", file->path, tensor->name);
    }
    return true;
}

bool tensor_store_read(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count, float *out,
                       error *err) {
    CHECK(first >= 0 && first + count <= tensor->elements);
    return (tensor->parts.count ? expert_joins_read
            : tensor->quantized ? quantized_files_read
                                : read_own)(store, tensor, first, count, out, err);
}

bool tensor_is_stored_as(const stored_tensor *tensor, dtype type) {
    EACH (piece, &tensor->pieces) {
        if (!text_equal(piece->type_name, dtype_file_name(type)) ||
            !dtype_is_whole_blocks(type, piece->first | piece_alignment(&piece->within)))
            return false;
    }
    return !tensor->parts.count;
}

bool tensor_store_read_stored(const tensor_store *store, const stored_tensor *tensor, dtype type, int64_t first,
                              int64_t count, void *out, error *err) {
    CHECK(first >= 0 && first + count <= tensor->elements && tensor_is_stored_as(tensor, type));
    EACH (piece, &tensor->pieces) {
        const safetensors_file *file = &store->files.items[piece->file];
        EACH_RUN (own, run, &piece->within, clamp_to_piece(piece, first), clamp_to_piece(piece, first + count))
            if (!descriptor_read_at(file->descriptor, dtype_at(type, out, piece_index(&piece->within, own) - first),
                                    (size_t)dtype_bytes(type, run),
                                    piece->offset + dtype_bytes(type, own - piece->first)))
                return fail_errno(err, ERR_INPUT, "%s: reading %s", file->path, tensor->name);
    }
    return true;
}

int64_t tensor_stored_bytes(const stored_tensor *tensor) {
    int64_t bytes = 0;
    EACH (piece, &tensor->pieces)
        bytes += piece->bytes;
    return bytes;
}

bool tensor_store_read_bytes(const tensor_store *store, const stored_tensor *tensor, int64_t first, int64_t count,
                             void *out, error *err) {
    CHECK(first >= 0 && first + count <= tensor_stored_bytes(tensor));
    if (tensor->pieces.count != 1)
        return fail(err, ERR_INPUT, "%s: %s must lie in one piece", tensor_store_file(store, tensor), tensor->name);
    const tensor_piece *piece = tensor->pieces.items;
    const safetensors_file *file = &store->files.items[piece->file];
    return descriptor_read_at(file->descriptor, out, (size_t)count, piece->offset + first) ||
           fail_errno(err, ERR_INPUT, "%s: reading %s", file->path, tensor->name);
}

file_stamp tensor_store_stamp(const tensor_store *store) {
    file_stamp stamp = {.identity = store->index ? json_hash(0, store->index) : 0, .is_sound = true};
    EACH (file, &store->files) {
        struct stat info = {0};
        stamp.is_sound &= fstat(file->descriptor, &info) == 0;
        stamp_add(&stamp, &info);
    }
    return stamp;
}
