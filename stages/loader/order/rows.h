/* The rows of one split, numbered, each of which can be read at once.
 *
 * The split's tokens are stretches of the corpus, laid end to end, and a row is a range of that stream. Packed text is
 * cut every seq_len tokens, wherever that falls. Token ids and chats are packed whole; ids that are longer than a
 * row are cut, and a chat is too long. Unpacked, a record is a row. */
#pragma once

#include "base/options.h"
#include "batch_builder.h"
#include "stages/loader/cache/corpus.h"

/* AUTO means TRUNCATE for a plain text, and STOP for a record with a prompt, whose answer would lose its end. */
enum { TOO_LONG_AUTO, TOO_LONG_TRUNCATE, TOO_LONG_SKIP, TOO_LONG_STOP };

typedef struct {
    int64_t seq_len;
    bool pack;
    int too_long;
    bool classifies;    /* a record's target is its label, which no truncation takes */
    bool keeps_prompts; /* a record that starts with a prompt is never cut into rows, which would lose that */
    bool keeps_most;    /* a record that truncation would cost more than half of its tokens is refused */
} row_rules;

typedef enum {
    RECORD_FITS, /* or is packed, and may be cut into rows */
    RECORD_TRUNCATED,
    RECORD_LEFT_BARE, /* dropped, since truncation would leave it no target */
    RECORD_SKIPPED,
    RECORD_REFUSED, /* and the run with it */
} record_fate;

/* What seq_len does to a record of `length` tokens whose first target is the one at `target`. */
record_fate row_rules_judge(const row_rules *rules, int64_t length, int64_t target);

/* Which records, and which of their tokens, belong to a split. */
typedef struct {
    uint64_t key;
    int64_t first_place, end_place; /* under the key's permutation of the records */
    int64_t first_token, end_token;
    uint64_t held_out_hash;        /* stands for the marks in a cache key, which ends here */
    const uint8_t *held_out_marks; /* the records that are left out since they are held out too, or NULL */
    const uint8_t *drawn_splits; /* each record's split, in place of the permutation; `key` stands for them. Or NULL */
    data_split split;
} row_selection;

static inline bool record_is_marked(const uint8_t *marks, int64_t index) {
    return marks && marks[index / 8] >> index % 8 & 1;
}

row_selection selection_of_all(const corpus *data);
/* How many records each split gets. What is left for training may be none, or less. */
void split_sizes(const corpus *data, const number_list *percentages, int64_t records[SPLIT_COUNT]);
/* Whole records, drawn by seed; or the corpus's tail, when it has too few records for that. */
row_selection selection_of_split(const corpus *data, const number_list *percentages, data_split split, int64_t seed,
                                 bool pack);

typedef struct {
    int64_t stream_start, corpus_start;
} stretch;

typedef struct {
    int64_t count, first_record;
} record_tally;

typedef struct {
    const corpus *data;
    int64_t seq_len;
    int64_t count, tokens;
    row_shape shape;
    bool has_targets;
    record_tally over_long; /* truncated, or skipped, as the rules say */
    record_tally refused;   /* too long, and in no row */
    int64_t longest_record; /* of all those that did not fit; 0 if there is none */
    record_tally left_bare; /* dropped, because truncation left them no target */
    record_tally held_out;  /* left out, because a held-out file has them too */
    int64_t other_records;  /* of the selection, which no held-out file has */
    VECTOR(stretch) stretches;
    VECTOR(int64_t) starts;         /* of the rows in the stream; empty if they are regular */
    int64_t open_row, open_records; /* while it is made: the last row, and a bound on its records */
} row_set;

/* The caller stops if any record was `refused`. */
row_set row_set_new(const corpus *data, const row_selection *selection, const row_rules *rules);
void row_set_free(row_set *set);

/* The index in the corpus of the record with which a row starts. */
int64_t row_set_first_record(const row_set *set, int64_t row);

/* Gives each record the corpus's own file and label, and no task. */
bool row_set_append(const row_set *set, int64_t row, batch_builder *batch, error *err);
