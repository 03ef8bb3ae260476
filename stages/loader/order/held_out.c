/* Keeps the records of loader.valid and loader.test out of the training rows. */
#include "overlap.h"
#include "stages/loader/loader.h"

/* The run stops unless more than one training record in so many is left. */
enum { RECORDS_FOR_ONE_LEFT = 10 };

static bool names_held_out_files(const loader *self, data_split key) {
    return self->settings.sources[key].count && !sources_are_synthetic(&self->settings.sources[key]);
}

static void add_marks(part_list *training, const buffer *marks) {
    const uint8_t *next = (const uint8_t *)marks->items;
    for (size_t i = 0; marks->count && i < training->count; i++) {
        data_part *part = &training->items[i];
        if (part->is_never_drawn)
            continue;
        const size_t bytes = overlap_mark_bytes(part);
        if (!part->held_out_marks)
            part->held_out_marks = NEW_ARRAY(uint8_t, bytes + 1);
        for (size_t at = 0; at < bytes; at++)
            part->held_out_marks[at] |= *next++;
        part->held_out_hash = hash_bytes(0, part->held_out_marks, bytes);
    }
}

/* A part that is never drawn cannot leak a record, so it is not compared. */
static bool find_overlap(loader *self, data_split key, overlap *out, error *err) {
    part_list drawn = {0};
    EACH (part, &self->parts[SPLIT_TRAIN])
        if (!part->is_never_drawn)
            PUSH(&drawn, *part);
    const bool ok = overlap_find(self->stage, loader_cache_folder(self).text, &drawn, &self->parts[key], out, err);
    free(drawn.items);
    return ok;
}

bool loader_mark_held_out(loader *self, error *err) {
    part_list *training = &self->parts[SPLIT_TRAIN];
    for (data_split key = SPLIT_VALID; key < SPLIT_COUNT; key++) {
        if (!names_held_out_files(self, key) || sources_are_synthetic(&self->settings.sources[SPLIT_TRAIN]))
            continue;
        overlap found = {0};
        const bool ok = loader_read_parts(self, SPLIT_TRAIN, err) && loader_read_parts(self, key, err) &&
                        find_overlap(self, key, &found, err);
        const overlap_counts counts = found.counts;
        self->is_training_data[key] =
            counts.shared_records && counts.shared_records == counts.training_records && !counts.only_held_out;
        if (ok && !self->is_training_data[key])
            add_marks(training, &found.marks);
        free(found.marks.items);
        if (!ok)
            return false;
    }
    return true;
}

bool loader_check_records_left(const loader *self, const data_part *part, const row_set *set, error *err) {
    const int64_t all = set->held_out.count + set->other_records;
    if (!set->held_out.count)
        return true;
    if (set->other_records * RECORDS_FOR_ONE_LEFT <= all)
        return fail_key(err, "data",
                        "%s of the %s records of %s are also in loader.valid or loader.test, such as %s, which leaves "
                        "too few to train on; hold out other files, or cut a part from the data with loader.split",
                        figure_count(set->held_out.count).text, figure_count(all).text, part->patterns.items[0],
                        part_record_place(part, set->held_out.first_record).text);
    return !loader_resumes_earlier_reading(self) ||
           fail_key(
               err, "data",
               "cannot resume %s: the rows are not those that it was trained with. An earlier version of gradpipe "
               "started it, and trained on %s records that are also held out, such as %s; this one leaves them out",
               self->stage->folder, figure_count(set->held_out.count).text,
               part_record_place(part, set->held_out.first_record).text);
}

/* A stream cannot be compared beforehand. One that starts as a held-out file does is taken to print that file. */
bool loader_hold_out_of_source(loader *self, error *err) {
    source_rows *rows = &self->source->rows;
    const token_list *first = &rows->record.ids;
    for (data_split key = SPLIT_VALID; key < SPLIT_COUNT; key++)
        if (names_held_out_files(self, key) &&
            !(overlap_is_first_record(self->parts[key].items, first->items, first->count, &self->is_training_data[key],
                                      err) &&
              (self->is_training_data[key] || record_set_add(&rows->held_out, &self->parts[key], err))))
            return false;
    return true;
}
