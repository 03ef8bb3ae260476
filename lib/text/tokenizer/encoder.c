/* Takes text through the pipeline depth first, so that no list of pieces is ever built.
 *
 * Most of the speed comes from a cache of words. In a byte-level pipeline a word is what reaches STEP_SPELL, so a hit
 * also saves the steps after that. In others it is what reaches the model, or under BPE a stretch of that which no
 * merge can leave. */
#include "base/hash.h"
#include "text/tokenizer/pipeline.h"

enum { FEWEST_CACHED_WORDS = 1 << 4, MOST_CACHED_WORDS = 1 << 16, CACHED_BYTES = 30, CACHED_IDS = 8 };

/* 64 bytes. */
typedef struct {
    uint8_t size, id_count;
    char text[CACHED_BYTES];
    int32_t ids[CACHED_IDS];
} cached_word;

struct token_encoder {
    const tokenizer *tokenizer;
    token_list *out; /* of the present call */
    bool gave_up;    /* likewise: a regular expression has */
    cached_word *cache;
    size_t cache_words, seen_bytes; /* the first is a power of two */
    buffer normalized[2], rewritten[PRETOKENIZER_STEP_LIMIT];
    token_model_scratch scratch;
};

token_encoder *token_encoder_new(const tokenizer *self) {
    token_encoder *encoder = NEW(token_encoder);
    encoder->tokenizer = self;
    return encoder;
}

void token_encoder_free(token_encoder *encoder) {
    if (!encoder)
        return;
    for (size_t i = 0; i < COUNT(encoder->normalized); i++)
        free(encoder->normalized[i].items);
    for (size_t i = 0; i < COUNT(encoder->rewritten); i++)
        free(encoder->rewritten[i].items);
    token_model_scratch_free(&encoder->scratch);
    free(encoder->cache);
    free(encoder);
}

const tokenizer *token_encoder_tokenizer(const token_encoder *encoder) {
    return encoder->tokenizer;
}

static void run_step(token_encoder *encoder, size_t index, text_slice piece, piece_origin origin);

/* `index` is that of STEP_SPELL, or past the last step. */
static void encode_new_word(token_encoder *encoder, size_t index, text_slice word) {
    if (index == encoder->tokenizer->pretokenizer.count) {
        token_model_encode(&encoder->tokenizer->model, word, &encoder->scratch, encoder->out);
        return;
    }
    buffer *spelt = &encoder->rewritten[index];
    spelt->count = 0;
    alphabet_spell(word, spelt);
    run_step(encoder, index + 1, slice_of(spelt), PIECE_INSIDE);
}

static void remember(cached_word *entry, text_slice word, const token_list *out, size_t first) {
    size_t count = out->count - first;
    if (count == 0 || count > CACHED_IDS)
        return;
    entry->size = (uint8_t)word.size;
    entry->id_count = (uint8_t)count;
    memcpy(entry->text, word.text, word.size);
    memcpy(entry->ids, out->items + first, count * sizeof *entry->ids);
}

static void encode_word(token_encoder *encoder, size_t index, text_slice word) {
    if (word.size > CACHED_BYTES) {
        encode_new_word(encoder, index, word);
        return;
    }
    token_list *out = encoder->out;
    size_t first = out->count;
    cached_word *entry = &encoder->cache[hash_bytes(0, word.text, word.size) & (encoder->cache_words - 1)];
    if (entry->size == word.size && memcmp(entry->text, word.text, word.size) == 0) {
        RESERVE(out, CACHED_IDS);
        memcpy(out->items + first, entry->ids, sizeof entry->ids); /* a fixed size makes this two instructions */
        out->count += entry->id_count;
    } else {
        encode_new_word(encoder, index, word);
        if (!encoder->gave_up)
            remember(entry, word, out, first);
    }
}

/* Looks for a place to split only before a space, a control or a character beyond ASCII, such as the mark for a space.
 * Looking inside words would cost more than it saves. */
static void encode_stretches(token_encoder *encoder, size_t index, text_slice piece) {
    size_t start = 0, end = 0;
    int32_t before = unicode_next(piece.text, &end);
    for (size_t at = end; at < piece.size; at = end) {
        int32_t after = unicode_next(piece.text, &end);
        if ((after <= ' ' || after >= 0x80) && bpe_separates(&encoder->tokenizer->model.bpe, before, after)) {
            encode_word(encoder, index, slice_cut(piece, start, at));
            start = at;
        }
        before = after;
    }
    encode_word(encoder, index, slice_cut(piece, start, piece.size));
}

typedef struct {
    token_encoder *encoder;
    size_t index;
} next_step;

static void take_piece(void *context, text_slice piece) {
    const next_step *next = context;
    run_step(next->encoder, next->index, piece, PIECE_INSIDE);
}

static void run_step(token_encoder *encoder, size_t index, text_slice piece, piece_origin origin) {
    const pretokenizer *rules = &encoder->tokenizer->pretokenizer;
    const pretokenizer_step *step = &rules->steps[index];
    if (index == rules->count) {
        if (rules->byte_level)
            encode_new_word(encoder, index, piece);
        else
            (encoder->tokenizer->model.kind == TOKEN_MODEL_BPE ? encode_stretches : encode_word)(encoder, index, piece);
    } else if (step->kind == STEP_SPELL) {
        encode_word(encoder, index, piece);
    } else if (step->kind == STEP_SPLIT) {
        if (!encoder->gave_up && !splitter_run(&step->split, piece, take_piece, &(next_step){encoder, index + 1}))
            encoder->gave_up = true;
    } else {
        buffer *marked = &encoder->rewritten[index];
        marked->count = 0;
        pretokenizer_mark(step, piece, origin, marked);
        run_step(encoder, index + 1, slice_of(marked), PIECE_INSIDE);
    }
}

/* Gives the added tokens of `matcher` their ids, and hands the text between them to `encode`. */
static void encode_around(token_encoder *encoder, const added_matcher *matcher, text_slice text, piece_origin origin,
                          void (*encode)(token_encoder *, text_slice, piece_origin)) {
    added_scan scan = {.added = &encoder->tokenizer->added, .matcher = matcher, .text = text};
    text_slice ordinary;
    for (int32_t id; added_next(&scan, &ordinary, &id); origin = PIECE_INSIDE) {
        if (ordinary.size)
            encode(encoder, ordinary, origin);
        if (id >= 0)
            PUSH(encoder->out, id);
    }
}

static void encode_normalized(token_encoder *encoder, text_slice piece, piece_origin origin) {
    run_step(encoder, 0, piece, origin);
}

static void encode_raw(token_encoder *encoder, text_slice piece, piece_origin origin) {
    const tokenizer *self = encoder->tokenizer;
    text_slice normalized = normalizer_apply(&self->normalizer, piece, origin, encoder->normalized);
    if (normalized.size)
        encode_around(encoder, &self->added.normalized, normalized, origin, encode_normalized);
}

static void encode_bytes(const char *text, size_t size, token_list *out) {
    RESERVE(out, size);
    for (size_t at = 0; at < size; at++)
        out->items[out->count + at] = (unsigned char)text[at];
    out->count += size;
}

/* The cache grows with the text, so that an encoder for a few words costs next to nothing. */
static void fit_cache(token_encoder *encoder, size_t more_bytes) {
    size_t words = MAX(encoder->cache_words, FEWEST_CACHED_WORDS);
    encoder->seen_bytes += more_bytes;
    while (words < MIN(encoder->seen_bytes, MOST_CACHED_WORDS))
        words *= 4;
    if (words == encoder->cache_words)
        return;
    free(encoder->cache);
    encoder->cache = NEW_ARRAY(cached_word, words);
    encoder->cache_words = words;
}

bool token_encode(token_encoder *encoder, const char *text, size_t size, bool continues, token_list *out) {
    const tokenizer *self = encoder->tokenizer;
    encoder->out = out;
    encoder->gave_up = false;
    if (self->is_bytes) {
        encode_bytes(text, size, out);
    } else if (size) {
        fit_cache(encoder, size);
        encode_around(encoder, &self->added.raw, (text_slice){text, size},
                      continues ? PIECE_FOLLOWS_CUT : PIECE_OPENS_TEXT, encode_raw);
    }
    return !encoder->gave_up;
}

bool token_encoder_refuse(const token_encoder *encoder, error *err) {
    return fail(err, ERR_INPUT, "a regular expression in %s takes too long on this text", encoder->tokenizer->path);
}
