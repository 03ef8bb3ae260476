#include "token_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <lz4.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/hash.h"
#include "cache_folder.h"

enum { BLOCK_TOKENS = 4096, PLANES = 8, BLOCK_BYTES = BLOCK_TOKENS * PLANES };

/* A token is eight bytes: its id, and its id XOR its label. A block holds the first byte of every token, then the
 * second, and so on, so the bytes that are nearly always zero lie together and vanish under LZ4. */
typedef uint8_t block_planes[PLANES][BLOCK_TOKENS];

typedef struct {
    int64_t offset, bytes;
    uint64_t hash;
} block_entry;

/* Ends the file. From `tables_offset` on come the records, the blocks' entries and the notes. */
typedef struct {
    int64_t tokens, records, tables_offset, has_whole_records;
    uint64_t fingerprint;
    uint64_t hash; /* of everything from the tables up to here */
} trailer;

struct token_cache {
    char *path;
    int descriptor;
    char *mapped;
    size_t mapped_bytes;
    const corpus_record *records;
    const block_entry *blocks;
    token_cache_mender *rebuild;
    void *rebuild_context;
    int64_t loaded_block;
    block_planes planes;
};

static bool read_tables(token_cache *cache, bool is_trusted, corpus *out, json_t **notes) {
    trailer end;
    int64_t end_offset = (int64_t)(cache->mapped_bytes - sizeof end);
    memcpy(&end, cache->mapped + end_offset, sizeof end);
    if (end.tables_offset < 0 || end.tables_offset > end_offset ||
        (!is_trusted && end.hash != hash_bytes(0, cache->mapped + end.tables_offset,
                                               cache->mapped_bytes - sizeof end.hash - (size_t)end.tables_offset)))
        return false;
    cache->records = (const corpus_record *)(cache->mapped + end.tables_offset);
    cache->blocks = (const block_entry *)(cache->records + end.records);
    const char *text = (const char *)(cache->blocks + divide_up(end.tokens, BLOCK_TOKENS));
    *notes = json_loadb(text, (size_t)(cache->mapped + end_offset - text), 0, NULL);
    *out = (corpus){end.tokens, end.records, end.fingerprint, end.has_whole_records, .cache = cache};
    return true;
}

bool token_cache_open(const char *path, bool is_trusted, corpus *out, json_t **notes) {
    token_cache *cache = NEW(token_cache);
    cache->path = text_copy(path);
    cache->descriptor = open(path, O_RDONLY | O_CLOEXEC);
    cache->mapped = MAP_FAILED;
    cache->loaded_block = -1;
    struct stat info;
    if (cache->descriptor >= 0 && fstat(cache->descriptor, &info) == 0 && info.st_size >= (off_t)sizeof(trailer)) {
        cache->mapped_bytes = (size_t)info.st_size;
        cache->mapped = mmap(NULL, cache->mapped_bytes, PROT_READ, MAP_SHARED, cache->descriptor, 0);
    }
    if (cache->mapped != MAP_FAILED && read_tables(cache, is_trusted, out, notes))
        return true;
    token_cache_close(cache);
    return false;
}

void token_cache_close(token_cache *cache) {
    if (cache->mapped != MAP_FAILED)
        munmap(cache->mapped, cache->mapped_bytes);
    if (cache->descriptor >= 0)
        close(cache->descriptor);
    free(cache->path);
    free(cache);
}

const corpus_record *token_cache_records(const token_cache *cache) {
    return cache->records;
}

void token_cache_mend_by(token_cache *cache, token_cache_mender *rebuild, void *context) {
    cache->rebuild = rebuild;
    cache->rebuild_context = context;
}

/* Blocks are read, not mapped, so that the loader's memory does not grow with the corpus. */
static bool read_block(token_cache *cache, const block_entry *entry) {
    char packed[LZ4_COMPRESSBOUND(BLOCK_BYTES)];
    return descriptor_read_at(cache->descriptor, packed, (size_t)entry->bytes, entry->offset) &&
           hash_bytes(0, packed, (size_t)entry->bytes) == entry->hash &&
           LZ4_decompress_safe(packed, (char *)cache->planes, (int)entry->bytes, BLOCK_BYTES) == BLOCK_BYTES;
}

/* The same data gives the same blocks, so the tables stay, and their hashes vouch for the new file. */
static bool replace_file(token_cache *cache, error *err) {
    struct stat held, named;
    if (fstat(cache->descriptor, &held) == 0 && stat(cache->path, &named) == 0 && held.st_ino == named.st_ino)
        unlink(cache->path); /* otherwise another run has replaced it already */
    if (!cache->rebuild)
        return true;
    if (!cache->rebuild(cache->rebuild_context, err))
        return wrap(err, "rebuilding the damaged token cache %s", cache->path);
    close(cache->descriptor);
    cache->descriptor = open(cache->path, O_RDONLY | O_CLOEXEC);
    return true;
}

static bool load_block(token_cache *cache, int64_t index, error *err) {
    const block_entry *entry = &cache->blocks[index];
    if (cache->loaded_block == index)
        return true;
    cache->loaded_block = -1;
    if (!read_block(cache, entry)) {
        if (!replace_file(cache, err))
            return false;
        if (!read_block(cache, entry))
            return fail(err, ERR_SYSTEM,
                        "the token cache %s is damaged as soon as it is written; loader.cache moves it", cache->path);
    }
    cache->loaded_block = index;
    return true;
}

bool token_cache_read(token_cache *cache, int64_t first, int64_t count, int32_t *ids, int32_t *labels, error *err) {
    for (int64_t i = 0; i < count; i++) {
        int64_t at = (first + i) % BLOCK_TOKENS;
        if ((i == 0 || at == 0) && !load_block(cache, (first + i) / BLOCK_TOKENS, err))
            return false;
        uint64_t token = 0;
#pragma GCC unroll 8
        for (int plane = 0; plane < PLANES; plane++)
            token |= (uint64_t)cache->planes[plane][at] << (8 * plane);
        ids[i] = (int32_t)(uint32_t)token;
        labels[i] = (int32_t)(uint32_t)(token ^ token >> 32);
    }
    return true;
}

struct token_cache_writer {
    file_path path, draft;
    FILE *file;
    FILE *spool; /* the records, which may not fit in memory */
    VECTOR(block_entry) blocks;
    trailer end;
    uint64_t token_hash, border_hash;
    corpus_record open_record; /* waits to be seen to have a token */
    bool has_open_record, committed;
    block_planes planes;
};

static bool write_failed(const token_cache_writer *writer, error *err) {
    return fail_errno(err, ERR_SYSTEM, "writing the token cache %s (loader.cache moves it)", writer->path.text);
}

/* The draft's lock makes one builder of a file at a time, and lets the next reuse what a killed one left. */
static int lock_draft(const char *draft) {
    int descriptor = open(draft, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, CACHE_ENTRY_MODE);
    struct stat held, named;
    if (descriptor < 0)
        return -1;
    if (flock(descriptor, LOCK_EX | LOCK_NB) == 0) {
        if (fstat(descriptor, &held) == 0 && stat(draft, &named) == 0 && held.st_ino == named.st_ino)
            return descriptor;
        errno = EWOULDBLOCK; /* the last holder has just moved it into place */
    }
    int cause = errno;
    close(descriptor);
    errno = cause;
    return -1;
}

bool token_cache_create(const char *path, token_cache_writer **out, error *err) {
    token_cache_writer *writer = NEW(token_cache_writer);
    writer->path = path_format("%s", path);
    writer->draft = path_format("%s.draft", path);
    *out = NULL;
    int descriptor = lock_draft(writer->draft.text);
    if (descriptor < 0) {
        bool busy = errno == EWOULDBLOCK || write_failed(writer, err);
        free(writer);
        return busy;
    }
    file_path spool = path_format("%s.records", path);
    writer->file = fdopen(descriptor, "w+");
    const int spooled = open(spool.text, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC | O_NOFOLLOW, CACHE_ENTRY_MODE);
    writer->spool = spooled < 0 ? NULL : fdopen(spooled, "w+");
    unlink(spool.text);
    *out = writer;
    return (writer->file && writer->spool && ftruncate(descriptor, 0) == 0) || write_failed(writer, err);
}

int64_t token_cache_written(const token_cache_writer *writer) {
    return writer->end.tokens;
}

void token_cache_add_record(token_cache_writer *writer, corpus_record record) {
    if (writer->has_open_record && writer->open_record.start < record.start) {
        fwrite(&writer->open_record, sizeof record, 1, writer->spool);
        writer->border_hash = hash_number(writer->border_hash, (uint64_t)record.start);
        if (writer->open_record.label)
            writer->border_hash = hash_number(writer->border_hash, (uint64_t)writer->open_record.label);
        writer->end.records++;
    }
    writer->open_record = record;
    writer->has_open_record = true;
}

static void write_block(token_cache_writer *writer) {
    char packed[LZ4_COMPRESSBOUND(BLOCK_BYTES)];
    int bytes = LZ4_compress_default((const char *)writer->planes, packed, BLOCK_BYTES, sizeof packed);
    CHECK(bytes > 0);
    fwrite(packed, (size_t)bytes, 1, writer->file);
    PUSH(&writer->blocks, (block_entry){writer->end.tables_offset, bytes, hash_bytes(0, packed, (size_t)bytes)});
    writer->end.tables_offset += bytes;
    writer->token_hash = hash_bytes(writer->token_hash, writer->planes, BLOCK_BYTES);
    memset(writer->planes, 0, BLOCK_BYTES);
}

bool token_cache_add_tokens(token_cache_writer *writer, const int32_t *ids, const int32_t *labels, size_t count,
                            error *err) {
    for (size_t i = 0; i < count; i++) {
        uint64_t token = (uint32_t)ids[i] | (uint64_t)(uint32_t)(ids[i] ^ labels[i]) << 32;
        size_t at = (size_t)writer->end.tokens++ % BLOCK_TOKENS;
        for (int plane = 0; token; plane++, token >>= 8)
            writer->planes[plane][at] = (uint8_t)token;
        if (at == BLOCK_TOKENS - 1)
            write_block(writer);
    }
    return !(ferror(writer->file) || ferror(writer->spool)) || write_failed(writer, err);
}

static void write_hashed(token_cache_writer *writer, XXH3_state_t *hash, const void *bytes, size_t size) {
    if (!size)
        return;
    fwrite(bytes, size, 1, writer->file);
    XXH3_64bits_update(hash, bytes, size);
}

static void write_tables(token_cache_writer *writer, const json_t *notes) {
    XXH3_state_t *hash = XXH3_createState();
    CHECK(hash);
    XXH3_64bits_reset(hash);
    for (; writer->end.tables_offset % 8; writer->end.tables_offset++)
        fputc(0, writer->file);
    char piece[1 << 16];
    for (size_t size = sizeof piece; size == sizeof piece;) {
        size = fread(piece, 1, sizeof piece, writer->spool);
        write_hashed(writer, hash, piece, size);
    }
    write_hashed(writer, hash, writer->blocks.items, writer->blocks.count * sizeof(block_entry));
    buffer text = {0};
    json_append(&text, notes, 0);
    write_hashed(writer, hash, text.items, text.count);
    free(text.items);
    write_hashed(writer, hash, &writer->end, offsetof(trailer, hash));
    fwrite(&(uint64_t){XXH3_64bits_digest(hash)}, sizeof(uint64_t), 1, writer->file);
    XXH3_freeState(hash);
}

bool token_cache_commit(token_cache_writer *writer, bool has_whole_records, const json_t *notes, error *err) {
    token_cache_add_record(writer, (corpus_record){.start = writer->end.tokens});
    if (writer->end.tokens % BLOCK_TOKENS)
        write_block(writer);
    writer->end.has_whole_records = has_whole_records;
    writer->end.fingerprint = hash_number(writer->token_hash, writer->border_hash);
    if (fseek(writer->spool, 0, SEEK_SET) != 0)
        return write_failed(writer, err);
    write_tables(writer, notes);
    writer->committed = !ferror(writer->spool) && fflush(writer->file) == 0 && !ferror(writer->file) &&
                        fsync(fileno(writer->file)) == 0 && rename(writer->draft.text, writer->path.text) == 0;
    return writer->committed || write_failed(writer, err);
}

void token_cache_writer_free(token_cache_writer *writer) {
    if (!writer)
        return;
    if (!writer->committed)
        unlink(writer->draft.text);
    if (writer->spool)
        fclose(writer->spool);
    if (writer->file)
        fclose(writer->file);
    free(writer->blocks.items);
    free(writer);
}
