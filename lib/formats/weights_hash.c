#include "formats/weights_hash.h"

#include <sys/stat.h>
#include <unistd.h>

#include "formats/tensor_store.h"

enum { PIECE_FLOATS = 1 << 14, SAMPLE_FLOATS = 1024, REMEMBERED_FROM_BYTES = 4 << 20 };

/* Of a tensor that has no values as floats, such as a tower's table of indices. */
static bool add_bytes(const tensor_store *store, const stored_tensor *tensor, weights_hash *sum, error *err) {
    char piece[PIECE_FLOATS];
    uint64_t hash = json_hash(hash_text(0, tensor->name), tensor->shape);
    for (int64_t first = 0, bytes = tensor_stored_bytes(tensor); first < bytes; first += PIECE_FLOATS) {
        const int64_t count = MIN(bytes - first, (int64_t)PIECE_FLOATS);
        if (!tensor_store_read_bytes(store, tensor, first, count, piece, err))
            return false;
        hash = hash_bytes(hash, piece, (size_t)count);
    }
    sum->whole += hash;
    return true;
}

/* Tensors add up, so their order does not count. */
static bool add_tensor(const tensor_store *store, const stored_tensor *tensor, weights_hash *sum, error *err) {
    float piece[PIECE_FLOATS];
    if (tensor->pieces.count == 1 && !tensor_store_read(store, tensor, 0, 0, NULL, &(error){0})) /* by its type */
        return add_bytes(store, tensor, sum, err);
    const uint64_t of_name = hash_text(0, tensor->name);
    uint64_t hash = json_hash(of_name, tensor->shape);
    for (int64_t first = 0; first < tensor->elements; first += PIECE_FLOATS) {
        const int64_t count = MIN(tensor->elements - first, (int64_t)PIECE_FLOATS);
        if (!tensor_store_read(store, tensor, first, count, piece, err))
            return false;
        hash = hash_bytes(hash, piece, (size_t)count * sizeof *piece);
    }
    const int64_t count = MIN(tensor->elements, (int64_t)SAMPLE_FLOATS);
    if (!tensor_store_read(store, tensor, (tensor->elements - count) / 2, count, piece, err))
        return false;
    sum->whole += hash;
    sum->sampled += hash_bytes(of_name, piece, (size_t)count * sizeof *piece);
    return true;
}

/* Experts count as they are in memory, so a checkpoint and its export have one hash. */
static bool read_all(const tensor_store *store, weights_hash *out, error *err) {
    *out = (weights_hash){0};
    for (size_t i = 0; i < tensor_store_count_with_joined(store); i++) {
        const stored_tensor *tensor = tensor_store_at(store, i);
        if (tensor->is_weight && !tensor->is_part && !tensor->is_companion && !add_tensor(store, tensor, out, err))
            return false;
    }
    return true;
}

typedef struct {
    weights_hash hash;
    uint64_t checksum;
} memo_content;

static memo_content memo_of(weights_hash hash) {
    return (memo_content){hash, hash_bytes(0, &hash, sizeof hash)};
}

static bool recall(const char *memo, weights_hash *out) {
    buffer remembered = {0};
    memo_content content = {0};
    const bool is_read = file_read(memo, &remembered, &(error){0}) && remembered.count == sizeof content;
    if (is_read)
        memcpy(&content, remembered.items, sizeof content);
    free(remembered.items);
    *out = content.hash;
    return is_read && content.checksum == memo_of(content.hash).checksum;
}

/* Without it the next start is only slower. */
static void remember(const char *memo, weights_hash hash) {
    const memo_content content = memo_of(hash);
    const file_path folder = path_folder(memo);
    if (folder_make(path_folder(folder.text).text, &(error){0}))
        mkdir(folder.text, 0700);
    if (file_replace(memo, &content, sizeof content, false, &(error){0}))
        chmod(memo, 0600);
}

static bool recall_or_read(const tensor_store *store, weights_hash *out, error *err) {
    file_stamp stamp = tensor_store_stamp(store);
    if (stamp.bytes < REMEMBERED_FROM_BYTES)
        return read_all(store, out, err);
    if (!stamp.is_sound) { /* as when a run has just linked the files */
        usleep((useconds_t)(STAMP_TICK_SECONDS * 1e6));
        stamp = tensor_store_stamp(store);
    }
    /* As an entry of the token cache, it is listed, trimmed and cleared with the others. */
    const file_path memo = path_in_cache(path_format("tokens/%s.hash", hash_hex(stamp.identity).text).text);
    if (recall(memo.text, out))
        return true;
    if (!read_all(store, out, err))
        return false;
    if (stamp.is_sound && *memo.text)
        remember(memo.text, *out);
    return true;
}

bool weights_hash_of(const char *folder, weights_hash *out, error *err) {
    tensor_store *store;
    const bool ok = tensor_store_open(folder, &store, err) && recall_or_read(store, out, err);
    tensor_store_free(store);
    return ok;
}

bool weights_hash_of_adapter(const char *folder, weights_hash *out, error *err) {
    tensor_store *store;
    const bool ok = tensor_store_open_adapter(folder, &store, err) && recall_or_read(store, out, err);
    tensor_store_free(store);
    return ok;
}
