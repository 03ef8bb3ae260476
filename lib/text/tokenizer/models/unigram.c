#include "text/tokenizer/models/unigram.h"

#include <math.h>
#include <string.h>

#include "text/tokenizer/parts/part.h"

/* An unknown character scores this much below the worst token. */
enum { UNKNOWN_PENALTY = 10 };
/* Each repeat of a text makes adding the next one slower. */
enum { MOST_REPEATS = 1000 };

/* From the last entry to the first, because a repeated text leads to its last id. */
static bool read_entries(unigram_model *self, const json_t *entries, vocabulary *tokens, error *err) {
    double worst = INFINITY;
    size_t repeats = 0;
    self->scores = NEW_ARRAY(double, json_array_size(entries));
    for (size_t id = json_array_size(entries); id-- > 0;) {
        const json_t *entry = json_array_get(entries, id), *score = json_array_get(entry, 1);
        const text_slice text = part_slice(json_array_get(entry, 0));
        if (json_array_size(entry) != 2 || !text.text || !json_is_number(score))
            return fail(err, ERR_INPUT, "entry %zu of vocab is not a token and its score", id + 1);
        if (vocabulary_id(tokens, text) >= 0 && ++repeats > MOST_REPEATS)
            return fail(err, ERR_INPUT, "vocab repeats more than %d tokens", MOST_REPEATS);
        vocabulary_add(tokens, text, (int32_t)id);
        self->scores[id] = json_number_value(score);
        worst = MIN(worst, self->scores[id]);
    }
    self->unknown_score = worst - UNKNOWN_PENALTY;
    return true;
}

bool unigram_read(unigram_model *self, const json_t *model, vocabulary *tokens, error *err) {
    const json_t *entries = json_object_get(model, "vocab");
    const int64_t count = (int64_t)json_array_size(entries), unknown_id = json_get_integer(model, "unk_id", -1);
    bool byte_fallback = false;
    if (!count || count > VOCABULARY_ID_LIMIT)
        return fail(err, ERR_INPUT, "vocab must be a list of 1 to %d tokens with their scores", VOCABULARY_ID_LIMIT);
    if (unknown_id < 0 || unknown_id >= count)
        return fail(err, ERR_INPUT, "unk_id must be the id of a token in vocab");
    self->vocabulary = tokens;
    self->unknown_id = (int32_t)unknown_id;
    if (!part_flag(model, "byte_fallback", &byte_fallback, err) || !read_entries(self, entries, tokens, err))
        return false;
    for (int byte = 0; byte < 256; byte++)
        self->byte_ids[byte] = byte_fallback ? vocabulary_byte_id(tokens, byte) : -1;
    return trie_build(&self->trie, tokens, err);
}

void unigram_free(unigram_model *self) {
    trie_free(&self->trie);
    free(self->scores);
}

/* Of two equal divisions the earlier offer stays, which is the one with the longer last token. */
static void offer(unigram_path *paths, size_t start, size_t end, int32_t id, double score) {
    const double sum = score + paths[start].score;
    if (!paths[end].size || sum > paths[end].score)
        paths[end] = (unigram_path){sum, id, (uint32_t)(end - start)};
}

static void find_paths(const unigram_model *self, text_slice word, unigram_path *paths) {
    for (size_t start = 0, next = 0; start < word.size; start = next) {
        unicode_next(word.text, &next);
        bool is_known = false;
        int32_t node = TRIE_ROOT;
        for (size_t end = start; end < word.size && (node = trie_step(&self->trie, node, word, &end)) >= 0;) {
            const int32_t id = self->trie.ids.items[node];
            if (id >= 0)
                offer(paths, start, end, id, self->scores[id]);
            is_known |= id >= 0 && end == next;
        }
        if (!is_known)
            offer(paths, start, next, self->unknown_id, self->unknown_score);
    }
}

/* Appends its ids last to first. As in the reference, the run is first looked up as a whole. */
static void add_unknown_run(const unigram_model *self, text_slice run, token_list *out) {
    const int32_t whole = vocabulary_id(self->vocabulary, run);
    bool is_spelt = whole < 0;
    for (size_t at = 0; is_spelt && at < run.size; at++)
        is_spelt = self->byte_ids[(unsigned char)run.text[at]] >= 0;
    for (size_t at = run.size; is_spelt && at-- > 0;)
        PUSH(out, self->byte_ids[(unsigned char)run.text[at]]);
    if (!is_spelt)
        PUSH(out, whole >= 0 ? whole : self->unknown_id);
}

static void reverse_from(token_list *ids, size_t first) {
    for (size_t low = first, high = ids->count - 1; low < high; low++, high--) {
        const int32_t kept = ids->items[low];
        ids->items[low] = ids->items[high];
        ids->items[high] = kept;
    }
}

void unigram_encode(const unigram_model *self, text_slice word, unigram_lattice *lattice, token_list *out) {
    const size_t first = out->count;
    RESERVE(lattice, word.size + 1);
    unigram_path *paths = memset(lattice->items, 0, (word.size + 1) * sizeof *paths);
    find_paths(self, word, paths);
    for (size_t end = word.size, start; end > 0; end = start) {
        start = end - paths[end].size;
        if (paths[end].id != self->unknown_id) {
            PUSH(out, paths[end].id);
            continue;
        }
        while (start > 0 && paths[start].id == self->unknown_id)
            start -= paths[start].size;
        add_unknown_run(self, slice_cut(word, start, end), out);
    }
    reverse_from(out, first);
}
