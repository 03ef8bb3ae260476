/* llm.c's token shards: after a header, ids of two or four bytes. */
#include "file_format.h"

enum { HEADER_BYTES = 1024 };

typedef struct {
    int32_t magic, version;
    int64_t token_bytes;
    int32_t delimiter;    /* between documents */
    bool delimiter_opens; /* it is a document's first token rather than its last */
} shard_layout;

static const shard_layout layouts[] = {{20240520, 1, 2, 50256, false} /* GPT-2 */,
                                       {20240801, 7, 4, 128000, true} /* Llama 3 */};

typedef struct {
    int32_t magic, version;
    uint32_t tokens;
} shard_header;

/* NULL if the bytes start no shard. */
static const shard_layout *read_header(const char *raw, size_t size, shard_header *header) {
    *header = (shard_header){0};
    memcpy(header, raw, MIN(size, sizeof *header));
    for (size_t i = 0; i < COUNT(layouts); i++)
        if (header->magic == layouts[i].magic && header->version == layouts[i].version)
            return &layouts[i];
    return NULL;
}

static bool claims_shard(const char *raw, size_t size) {
    return read_header(raw, size, &(shard_header){0});
}

static bool open_shard(file_reader *reader, error *err) {
    buffer *bytes = &reader->next.bytes;
    reader->state = NEW(shard_header);
    const shard_layout *layout = read_header(bytes->items, bytes->count, reader->state);
    if (!layout)
        return fail(err, ERR_INPUT, "%s is a binary file, but not an llm.c token shard: it lacks their header",
                    reader->path);
    if (bytes->count < HEADER_BYTES)
        return fail(err, ERR_INPUT, "%s is truncated inside its header", reader->path);
    bytes->count -= HEADER_BYTES;
    memmove(bytes->items, bytes->items + HEADER_BYTES, bytes->count);
    reader->next.layout = layout;
    reader->next.token_bytes = layout->token_bytes;
    return true;
}

static size_t cut_shard(file_reader *reader) {
    const size_t count = reader->next.bytes.count;
    return count - count % (size_t)reader->next.token_bytes;
}

static bool check_length(file_reader *reader, error *err) {
    const file_piece *last = &reader->next;
    const shard_header *header = reader->state;
    const int64_t bytes = (int64_t)last->bytes.count, tokens = last->first_line - 1 + bytes / last->token_bytes;
    if (tokens == header->tokens && bytes % last->token_bytes == 0)
        return true;
    return fail(err, ERR_INPUT, "%s is %s: its header counts %s tokens, and it holds %s", reader->path,
                tokens < header->tokens ? "truncated" : "too long", figure_count(header->tokens).text,
                figure_count(tokens).text);
}

static bool parse_shard(parser *p, const file_piece *piece, error *err) {
    const shard_layout *layout = piece->layout;
    if (piece->first)
        record_begin(p, 0);
    for (size_t at = 0; at < piece->bytes.count; at += (size_t)layout->token_bytes, p->line++) {
        uint32_t id = 0;
        memcpy(&id, piece->bytes.items + at, (size_t)layout->token_bytes);
        if (id >= p->rules->vocabulary)
            return fail(err, ERR_INPUT, "the token id %" PRIu32 " is outside the model's vocabulary of %" PRId64, id,
                        p->rules->vocabulary);
        bool delimits = (int32_t)id == layout->delimiter;
        if (delimits && layout->delimiter_opens)
            record_begin(p, 0);
        PUSH(&p->out->ids, (int32_t)id);
        if (delimits && !layout->delimiter_opens)
            record_begin(p, 0);
    }
    record_label_as_is(p->out);
    return true;
}

const file_format shard_file_format = {
    "token shard",      ".bin",           .is_binary = true,      .claims_bytes = claims_shard,
    .open = open_shard, .cut = cut_shard, .finish = check_length, .parse = parse_shard};
