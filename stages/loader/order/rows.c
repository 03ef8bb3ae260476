#include "rows.h"

#include <math.h>

#include "base/pulse.h"
#include "base/random.h"
#include "text/tokenizer/token_marks.h"

row_selection selection_of_all(const corpus *data) {
    return (row_selection){.end_place = data->records, .end_token = data->tokens};
}

void split_sizes(const corpus *data, const number_list *percentages, int64_t records[SPLIT_COUNT]) {
    records[SPLIT_TRAIN] = data->records;
    for (int each = SPLIT_VALID; each < SPLIT_COUNT; each++) {
        const double share = each < percentages->count ? (double)data->records * percentages->items[each] / 100 : 0;
        records[SPLIT_TRAIN] -= records[each] = share > 0 ? MAX(llround(share), 1) : 0;
    }
}

row_selection selection_of_split(const corpus *data, const number_list *percentages, data_split split, int64_t seed,
                                 bool pack) {
    bool by_records = !corpus_is_synthetic(data);
    int64_t records[SPLIT_COUNT] = {0};
    CHECK(split < SPLIT_COUNT);
    split_sizes(data, percentages, records);
    double before = 0; /* percent */
    for (int each = 0; each < percentages->count; each++) {
        double share = (double)data->records * percentages->items[each] / 100;
        by_records &= !pack || share == 0 || share >= 1;
        before += each < (int)split ? percentages->items[each] : 0;
    }
    row_selection selection = selection_of_all(data);
    if (by_records && records[SPLIT_TRAIN] > 0) {
        selection.key = random_key(seed, "split");
        for (data_split each = 0; each < split; each++)
            selection.first_place += records[each];
        selection.end_place = selection.first_place + records[split];
        return selection;
    }
    int64_t unit = data->cache ? 1 : data->synthetic.row_tokens, units = data->tokens / unit;
    double through = before + percentages->items[split];
    selection.first_token = (int64_t)((double)units * before / 100) * unit;
    if (through < 100 - 1e-9)
        selection.end_token = (int64_t)((double)units * through / 100) * unit;
    return selection;
}

static void add_stretch(row_set *set, int64_t start, int64_t length) {
    const stretch *last = set->stretches.count ? &set->stretches.items[set->stretches.count - 1] : NULL;
    if (!last || last->corpus_start + set->tokens - last->stream_start != start)
        PUSH(&set->stretches, (stretch){set->tokens, start});
    set->tokens += length;
}

static void count_record(record_tally *tally, int64_t record) {
    if (tally->count++ == 0)
        tally->first_record = record;
}

record_fate row_rules_judge(const row_rules *rules, int64_t length, int64_t target) {
    const bool keeps_prompt = target > 1 && (rules->keeps_prompts || rules->too_long == TOO_LONG_AUTO);
    if (length <= rules->seq_len || (rules->pack && !keeps_prompt))
        return RECORD_FITS;
    if (rules->too_long == TOO_LONG_SKIP)
        return RECORD_SKIPPED;
    if (rules->too_long == TOO_LONG_STOP || (rules->too_long == TOO_LONG_AUTO && target > 1) ||
        (rules->keeps_most && length > 2 * rules->seq_len))
        return RECORD_REFUSED;
    return target >= rules->seq_len && target < length ? RECORD_LEFT_BARE : RECORD_TRUNCATED;
}

/* Returns the length that is left. */
static int64_t fit_record(row_set *set, const row_rules *rules, int64_t record, int64_t length, int64_t target) {
    const record_fate fate = row_rules_judge(rules, length, target);
    if (fate == RECORD_FITS)
        return length;
    count_record(fate == RECORD_LEFT_BARE ? &set->left_bare
                 : fate == RECORD_REFUSED ? &set->refused
                                          : &set->over_long,
                 record);
    set->longest_record = MAX(set->longest_record, length);
    return fate == RECORD_TRUNCATED ? rules->seq_len : 0;
}

/* Notes a packed record that starts in `row`, or ends there. A row may also start with the rest of an earlier one. */
static void count_in_row(row_set *set, int64_t row) {
    set->open_records = row == set->open_row ? set->open_records + 1 : 2;
    set->open_row = row;
    set->shape.most_records = MAX(set->shape.most_records, set->open_records);
}

/* Starts new rows so that the next `length` tokens are cut as little as possible. */
static void make_room(row_set *set, int64_t length) {
    if (set->starts.count && set->tokens + length - set->starts.items[set->starts.count - 1] <= set->seq_len)
        return;
    for (int64_t at = 0; at < length; at += set->seq_len)
        PUSH(&set->starts, set->tokens + at);
}

static void add_record(row_set *set, const row_selection *selection, const row_rules *rules, int64_t index) {
    const corpus *data = set->data;
    corpus_record record = corpus_record_at(data, index);
    if (selection->drawn_splits && selection->drawn_splits[index] != selection->split)
        return;
    if (!selection->drawn_splits && selection->end_place - selection->first_place < data->records) {
        int64_t place = random_permute(selection->key, index - record.earlier_rows, data->records);
        if (place < selection->first_place || place >= selection->end_place)
            return;
    }
    int64_t start = MAX(record.start, selection->first_token);
    int64_t length = MIN(corpus_record_at(data, index + 1).start, selection->end_token) - start;
    int64_t target = rules->classifies ? 0 : MAX(record.start + record.first_target - start, 1);
    const bool is_held_out = record_is_marked(selection->held_out_marks, index);
    if (length > 0 && !record.earlier_rows && is_held_out)
        count_record(&set->held_out, index);
    if (is_held_out)
        return;
    set->other_records += length > 0 && !record.earlier_rows;
    length = fit_record(set, rules, index, length, target);
    if (length <= 0)
        return;
    set->has_targets |= target < length;
    if (!rules->pack)
        PUSH(&set->starts, set->tokens);
    else if (data->has_whole_records)
        make_room(set, length);
    if (rules->pack)
        count_in_row(set, set->starts.count ? (int64_t)set->starts.count - 1 : set->tokens / set->seq_len);
    add_stretch(set, start, length);
}

static int64_t row_start(const row_set *set, int64_t row) {
    if (!set->starts.count)
        return MIN(row * set->seq_len, set->tokens);
    return (size_t)row < set->starts.count ? set->starts.items[row] : set->tokens;
}

row_set row_set_new(const corpus *data, const row_selection *selection, const row_rules *rules) {
    row_set set = {data, .seq_len = rules->seq_len, .shape.most_records = 1};
    if (!corpus_is_synthetic(data)) {
        for (int64_t index = 0; index < data->records; index++) {
            add_record(&set, selection, rules, index);
            if (index % (1 << 16) == 0)
                pulse();
        }
    } else {
        add_stretch(&set, selection->first_token, selection->end_token - selection->first_token);
        set.has_targets = set.tokens > 0;
    }
    if (set.starts.count) {
        set.count = (int64_t)set.starts.count;
        for (int64_t row = 0; row < set.count; row++)
            set.shape.longest_row = MAX(set.shape.longest_row, row_start(&set, row + 1) - row_start(&set, row));
    } else {
        set.tokens -= set.tokens % set.seq_len == 1; /* a last row of one token has nothing to predict */
        set.count = divide_up(set.tokens, set.seq_len);
        set.shape.longest_row = MIN(set.tokens, set.seq_len);
    }
    return set;
}

void row_set_free(row_set *set) {
    free(set->stretches.items);
    free(set->starts.items);
}

static const stretch *stretch_holding(const row_set *set, int64_t position) {
    size_t low = 0, high = set->stretches.count;
    while (high - low > 1) {
        size_t middle = (low + high) / 2;
        if (set->stretches.items[middle].stream_start <= position)
            low = middle;
        else
            high = middle;
    }
    return &set->stretches.items[low];
}

int64_t row_set_first_record(const row_set *set, int64_t row) {
    const stretch *holder = stretch_holding(set, row_start(set, row));
    return corpus_record_holding(set->data, holder->corpus_start + row_start(set, row) - holder->stream_start);
}

/* Replaces the `length` tokens that were read of a classifier's longer record by those that its cut leaves. */
static bool cut_classified(const corpus *data, int64_t start, int64_t end, int64_t length, batch_builder *batch,
                           error *err) {
    int32_t *ids = batch->input_ids + batch->token_count, *labels = batch->labels + batch->token_count;
    const int64_t whole = end - start;
    int32_t *all = NEW_ARRAY(int32_t, 2 * whole), *all_labels = all + whole;
    const bool ok = corpus_read(data, start, whole, all, all_labels, err);
    if (ok) {
        token_marks_cut(all, all_labels, whole, length, batch->ending.cut);
        memcpy(ids, all, (size_t)length * sizeof *ids);
        memcpy(labels, all_labels, (size_t)length * sizeof *ids);
    }
    free(all);
    return ok;
}

bool row_set_append(const row_set *set, int64_t row, batch_builder *batch, error *err) {
    CHECK(row >= 0 && row < set->count);
    int64_t end = row_start(set, row + 1);
    /* A stretch ends only with a record or a row, so each round here is one record, or the row's part of one. */
    for (int64_t position = row_start(set, row), length; position < end; position += length) {
        const stretch *holder = stretch_holding(set, position);
        int64_t start = holder->corpus_start + position - holder->stream_start;
        int64_t index = corpus_record_holding(set->data, start);
        length = MIN(end - position, corpus_record_at(set->data, index + 1).start - start);
        if (!corpus_read(set->data, start, length, batch->input_ids + batch->token_count,
                         batch->labels + batch->token_count, err))
            return false;
        const corpus_record record = corpus_record_at(set->data, index);
        const int64_t whole_end = corpus_record_at(set->data, index + 1).start;
        if (record.label && start + length < whole_end &&
            !cut_classified(set->data, start, whole_end, length, batch, err))
            return false;
        batch_builder_end_record(batch, length, (record_origin){record.label - 1, .file = record.file, record.line});
    }
    batch_builder_end_row(batch);
    return true;
}
