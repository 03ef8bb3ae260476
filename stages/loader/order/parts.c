#include "parts.h"

#include <glob.h>
#include <math.h>

#include "base/hash.h"

file_path part_record_place(const data_part *part, int64_t index) {
    return ingested_record_place(&part->input, corpus_record_at(&part->input.corpus, index));
}

void part_label_values(const data_part *part, size_t label, float *values) {
    error err;
    CHECK(
        label_values(&part->meaning, json_get_text(json_array_get(part->input.labels, label), "label"), values, &err));
}

static bool starts_on_disk(const char *source) {
    glob_t found;
    file_path first = path_format("%.*s", (int)strcspn(source, "/"), source);
    if (glob(first.text, 0, NULL, &found) != 0)
        return path_exists(first.text);
    globfree(&found);
    return true;
}

/* NULL if the source has no name. */
static char *task_name(const char *source) {
    size_t size = strcspn(source, "=/*?[:");
    return size && source[size] == '=' && !starts_on_disk(source) ? text_trimmed(source, size) : NULL;
}

static data_part *part_named(const part_list *parts, const char *name) {
    EACH (part, parts)
        if (name ? text_equal(part->name, name) : !part->name)
            return part;
    return NULL;
}

bool parts_find(const text_list *sources, bool each_apart, part_list *out, error *err) {
    EACH (source, sources) {
        char *name = task_name(*source);
        const char *path = name ? strchr(*source, '=') + 1 : *source;
        data_part *part = name || !each_apart ? part_named(out, name) : NULL;
        if (part) {
            free(name);
        } else {
            PUSH(out, (data_part){.name = name});
            part = &out->items[out->count - 1];
        }
        if (!*path)
            return fail(err, ERR_INPUT, "the task %s has no path after its =", part->name);
        PUSH(&part->patterns, text_trimmed(path, strlen(path)));
    }
    return true;
}

/* One part without labels has the fingerprint of its corpus, which is what released checkpoints hold. */
uint64_t parts_fingerprint(const part_list *parts) {
    uint64_t all = 0;
    EACH (part, parts) {
        uint64_t one = part->input.corpus.fingerprint;
        for (size_t i = 0; i < json_array_size(part->input.labels); i++)
            one = (part->input.images ? hash_text
                                      : label_hash)(one, json_get_text(json_array_get(part->input.labels, i), "label"));
        all = part == parts->items ? one : hash_number(all, one);
    }
    return all;
}

/* In millionths, so that the order needs no floating point. */
static bool read_weight(const char *text, int64_t *weight, error *err) {
    char *end;
    double value = strtod(text, &end);
    if (end == text || *end || !(value == 0 || (value >= 1e-6 && value <= 1e9)))
        return fail(err, ERR_INPUT, "\"%s\" is not a weight: 0, or a number from 1e-6 to 1e9", text);
    *weight = llround(value * 1e6);
    return true;
}

static bool weigh_by_name(const part_list *parts, const char *entry, int64_t *weights, error *err) {
    const char *equals = strchr(entry, '=');
    if (!equals)
        return fail(err, ERR_INPUT, "%s has no name, and another weight has; write NAME=WEIGHT for all or for none",
                    entry);
    char *name = text_trimmed(entry, (size_t)(equals - entry));
    const data_part *part = part_named(parts, name);
    bool ok = (part || fail(err, ERR_INPUT, "loader.data names no task %s", name)) &&
              (weights[part - parts->items] < 0 || fail(err, ERR_INPUT, "%s has two weights", name)) &&
              read_weight(equals + 1, &weights[part - parts->items], err);
    free(name);
    return ok;
}

static bool weigh_all(const part_list *parts, const text_list *entries, int64_t *weights, error *err) {
    bool by_name = false;
    EACH (entry, entries)
        by_name |= strchr(*entry, '=') != NULL;
    if (!by_name && entries->count != parts->count)
        return fail(err, ERR_INPUT, "has %zu weights, and loader.data %zu tasks or sources", entries->count,
                    parts->count);
    for (size_t i = 0; i < entries->count; i++)
        if (by_name ? !weigh_by_name(parts, entries->items[i], weights, err)
                    : !read_weight(entries->items[i], &weights[i], err))
            return false;
    return true;
}

bool parts_weigh(const part_list *parts, const text_list *mix, int64_t *weights, error *err) {
    if (parts->count < 2)
        return fail(err, ERR_INPUT, "needs at least two tasks or sources in loader.data");
    for (size_t i = 0; i < parts->count; i++)
        weights[i] = -1;
    text_list slashed = text_split(mix->items[0], '/');
    bool ok = weigh_all(parts, mix->count == 1 ? &slashed : mix, weights, err), any = false;
    text_list_free(&slashed);
    for (size_t i = 0; ok && i < parts->count; i++) {
        const data_part *part = &parts->items[i];
        any |= weights[i] > 0;
        ok = weights[i] >= 0 ||
             fail(err, ERR_INPUT, "%s has no weight", part->name ? part->name : part->patterns.items[0]);
    }
    return ok && (any || fail(err, ERR_INPUT, "every weight is 0"));
}

void split_rows_add(split_rows *self, const data_part *part, row_set set) {
    PUSH(&self->parts, (part_rows){part, set, self->count});
    self->count += set.count;
    self->tokens += set.tokens;
}

const part_rows *split_rows_holder(const split_rows *self, int64_t row) {
    const part_rows *holder = &self->parts.items[self->parts.count - 1];
    while (holder->first_row > row)
        holder--;
    return holder;
}

bool split_rows_append(const split_rows *self, int64_t row, batch_builder *batch, error *err) {
    const part_rows *holder = split_rows_holder(self, row);
    const data_part *part = holder->part;
    int64_t first = batch->record_count;
    if (!row_set_append(&holder->set, row - holder->first_row, batch, err))
        return false;
    for (int64_t record = first; record < batch->record_count; record++) {
        batch->tasks[record] = part->task;
        batch->files[record] += part->first_file;
        if (batch->label_values)
            part_label_values(part, (size_t)batch->classes[record], batch->label_values + record * batch->class_count);
        else if (part->class_ids)
            batch->classes[record] = part->class_ids[batch->classes[record]];
    }
    return true;
}
