#include "overlap.h"

#include "base/pulse.h"
#include "stages/loader/cache/cache_folder.h"
#include "stages/loader/images/ingest.h"

enum { RECORDS_A_PASS = 1 << 22, LENGTH_SLOTS = 1 << 16, TOKENS_A_READ = 4096, BOOK_TOKENS = 1 << 16 };
/* The version is part of a cache entry's key. Raise it when the layout, or what counts as the same, changes. */
enum { OVERLAP_VERSION = 1, KEPT_FROM_TOKENS = 1 << 20 };

/* A record's entries in its corpus: one, or several for a chat that takes several rows. */
typedef struct {
    int64_t first, end;
    int64_t start, tokens;
    bool is_compared;
} record_span;

static record_span span_at(const data_part *part, int64_t index) {
    const corpus *data = &part->input.corpus;
    const corpus_record first = corpus_record_at(data, index);
    int64_t end = index + 1;
    while (corpus_record_at(data, end).earlier_rows)
        end++;
    const int64_t tokens = corpus_record_at(data, end).start - first.start;
    if (index % (1 << 16) == 0)
        pulse();
    return (record_span){index, end, first.start, tokens, .is_compared = tokens > 1 || first.label};
}

static int64_t entries_of(const data_part *part) {
    return corpus_is_synthetic(&part->input.corpus) ? 0 : part->input.corpus.records;
}

/* Goes on from `hash`. All but a record's last ids must come in multiples of TOKENS_A_READ. */
static XXH128_hash_t hash_ids(XXH128_hash_t hash, const int32_t *ids, size_t count) {
    for (size_t at = 0; at < count; at += TOKENS_A_READ) {
        const XXH128_hash_t chain[] = {hash, XXH3_128bits(ids + at, MIN(count - at, TOKENS_A_READ) * sizeof *ids)};
        hash = XXH3_128bits(chain, sizeof chain);
    }
    return hash;
}

static bool hash_record(const data_part *part, record_span span, XXH128_hash_t *hash, error *err) {
    int32_t ids[TOKENS_A_READ], labels[TOKENS_A_READ];
    const image_set *images = part->input.images;
    *hash = (XXH128_hash_t){.low64 = images ? images->places.items[span.first].hash : 0};
    for (int64_t at = 0; !images && at < span.tokens; at += TOKENS_A_READ) {
        const int64_t count = MIN(span.tokens - at, TOKENS_A_READ);
        if (!corpus_read(&part->input.corpus, span.start + at, count, ids, labels, err))
            return false;
        *hash = hash_ids(*hash, ids, (size_t)count);
        pulse();
    }
    return true;
}

static void sort_distinct(record_set *self) {
    if (self->count)
        qsort(self->items, self->count, sizeof *self->items, XXH128_cmp);
    size_t kept = 0;
    EACH (record, self)
        if (!kept || !XXH128_isEqual(self->items[kept - 1].hash, record->hash))
            self->items[kept++] = *record;
    self->count = kept;
}

static distinct_record *find(const record_set *self, XXH128_hash_t hash) {
    return self->count ? bsearch(&hash, self->items, self->count, sizeof *self->items, XXH128_cmp) : NULL;
}

/* A walk over the held-out records, as many at a time as one pass compares. */
typedef struct {
    const part_list *parts;
    size_t part;
    int64_t index;
    bool has_length[LENGTH_SLOTS]; /* of the records that were taken last */
} held_out_walk;

static bool take_records(held_out_walk *walk, size_t most, record_set *into, error *err) {
    memset(walk->has_length, 0, sizeof walk->has_length);
    while (walk->part < walk->parts->count && into->count < most) {
        const data_part *part = &walk->parts->items[walk->part];
        if (walk->index == entries_of(part)) {
            walk->part++;
            walk->index = 0;
            continue;
        }
        const record_span span = span_at(part, walk->index);
        distinct_record record = {0};
        walk->index = span.end;
        if (!span.is_compared)
            continue;
        if (!hash_record(part, span, &record.hash, err))
            return false;
        walk->has_length[span.tokens % LENGTH_SLOTS] = true;
        PUSH(into, record);
    }
    sort_distinct(into);
    return true;
}

bool record_set_add(record_set *self, const part_list *parts, error *err) {
    return take_records(&(held_out_walk){.parts = parts}, SIZE_MAX, self, err);
}

bool record_set_has(const record_set *self, const int32_t *ids, size_t count) {
    return self->count && find(self, hash_ids((XXH128_hash_t){0}, ids, count));
}

bool overlap_is_first_record(const data_part *part, const int32_t *ids, size_t count, bool *is_first, error *err) {
    XXH128_hash_t hash = {0};
    if (entries_of(part) && !hash_record(part, span_at(part, 0), &hash, err))
        return false;
    *is_first = count && XXH128_isEqual(hash, hash_ids((XXH128_hash_t){0}, ids, count));
    return true;
}

bool overlap_hash_record(const data_part *part, int64_t index, uint64_t *hash, int64_t *next, error *err) {
    const record_span span = span_at(part, index - corpus_record_at(&part->input.corpus, index).earlier_rows);
    XXH128_hash_t whole = {0};
    const bool ok = !span.is_compared || span.tokens > BOOK_TOKENS || hash_record(part, span, &whole, err);
    *hash = whole.low64;
    if (next)
        *next = span.end;
    return ok;
}

/* A training record is read only if a held-out one may have its length. */
static bool mark_part(const data_part *part, const held_out_walk *walk, record_set *held_out, uint8_t *marks,
                      overlap_counts *counts, error *err) {
    record_span span;
    for (int64_t index = 0; index < entries_of(part); index = span.end) {
        span = span_at(part, index);
        counts->training_records += span.is_compared;
        XXH128_hash_t hash;
        if (!span.is_compared || !walk->has_length[span.tokens % LENGTH_SLOTS])
            continue;
        if (!hash_record(part, span, &hash, err))
            return false;
        distinct_record *found = find(held_out, hash);
        if (!found)
            continue;
        found->is_trained = true;
        counts->shared_records += !record_is_marked(marks, index);
        for (int64_t entry = span.first; entry < span.end; entry++)
            marks[entry / 8] |= (uint8_t)(1 << entry % 8);
    }
    return true;
}

static bool compare(const part_list *training, const part_list *held_out, overlap *out, error *err) {
    size_t bytes = 0;
    EACH (part, training)
        bytes += overlap_mark_bytes(part);
    uint8_t *marks = NEW_ARRAY(uint8_t, bytes + 1);
    held_out_walk walk = {.parts = held_out};
    record_set records = {0};
    bool ok = true;
    for (; ok && walk.part < held_out->count; records.count = 0) {
        ok = take_records(&walk, RECORDS_A_PASS, &records, err);
        out->counts.training_records = 0;
        size_t offset = 0;
        EACH (part, training) {
            ok = ok && mark_part(part, &walk, &records, marks + offset, &out->counts, err);
            offset += overlap_mark_bytes(part);
        }
        EACH (record, &records)
            out->counts.only_held_out += !record->is_trained;
    }
    if (out->counts.shared_records)
        buffer_append(&out->marks, marks, bytes);
    free(marks);
    free(records.items);
    return ok;
}

/* A cache entry is the marks, and then the counts. */
static bool recall(const char *path, overlap *out) {
    if (!cache_entry_read(path, &out->marks) || out->marks.count < sizeof out->counts) {
        out->marks.count = 0;
        return false;
    }
    out->marks.count -= sizeof out->counts;
    memcpy(&out->counts, out->marks.items + out->marks.count, sizeof out->counts);
    return true;
}

static void keep(const char *path, overlap *found) {
    buffer_append(&found->marks, &found->counts, sizeof found->counts);
    cache_entry_keep(path, found->marks.items, found->marks.count);
    found->marks.count -= sizeof found->counts;
}

static int64_t cached_tokens(const part_list *parts) {
    int64_t tokens = 0;
    EACH (part, parts)
        tokens += part->input.corpus.cache ? part->input.corpus.tokens : 0;
    return tokens;
}

bool overlap_find(stage *owner, const char *cache_folder, const part_list *training, const part_list *held_out,
                  overlap *out, error *err) {
    *out = (overlap){0};
    const uint64_t deciding[] = {OVERLAP_VERSION, parts_fingerprint(training), parts_fingerprint(held_out)};
    const file_path path = cache_entry_path(cache_folder, hash_bytes(0, deciding, sizeof deciding), ".overlap");
    const bool is_kept = cached_tokens(training) + cached_tokens(held_out) >= KEPT_FROM_TOKENS;
    if (is_kept && recall(path.text, out))
        return true;
    stage_progress(owner, 0, "looking for held-out records among the training records");
    if (!compare(training, held_out, out, err))
        return false;
    if (is_kept)
        keep(path.text, out);
    return true;
}
