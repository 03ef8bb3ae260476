#include "formats/run/scores_text.h"

#include "base/text.h"

enum { MOST_IN_ORDER = 10, NAMES_OF_MISTAKE = 3 };

const scores_extent scores_brief = {10, 5, 5, 48, 100}, scores_full = {128, 20, 20, 200, 1000};

static size_t size_of(const json_t *record, const char *key) {
    return json_array_size(json_object_get(record, key));
}

/* Of a long text it keeps the end, where names and paths differ. */
static void add_text(buffer *out, const json_t *value, size_t most_bytes) {
    const char *text = json_is_string(value) ? json_string_value(value) : "?";
    char *safe = text_printable(text, strlen(text), false);
    const char *shown = safe;
    if (strlen(safe) > most_bytes) {
        shown += strlen(safe) - (most_bytes - strlen("..."));
        while (*shown && !text_valid_utf8(shown, strlen(shown)))
            shown++;
    }
    buffer_print(out, "%s%s", shown == safe ? "" : "...", shown);
    free(safe);
}

static void add_share(buffer *out, int width, const json_t *entry, const char *key) {
    buffer_print(out, "%*.1f%%", width - 1, 100 * json_get_figure(entry, key));
}

static int lowest_f1_first(const void *a, const void *b) {
    const scored_class *x = a, *y = b;
    if (x->f1 != y->f1)
        return x->f1 < y->f1 ? -1 : 1;
    if (x->support != y->support)
        return x->support > y->support ? -1 : 1;
    return (x->index > y->index) - (x->index < y->index);
}

void scores_sort_lowest_f1_first(scored_class *classes, size_t count) {
    if (count)
        qsort(classes, count, sizeof *classes, lowest_f1_first);
}

static bool is_sorted(const json_t *record, size_t most_in_order) {
    return json_object_get(record, "macro_f1") && size_of(record, "per_class") > most_in_order;
}

json_t *scores_sorted_classes(const json_t *record, size_t most_in_order) {
    const bool sorts = is_sorted(record, most_in_order);
    const json_t *entries = json_object_get(record, "per_class");
    VECTOR(scored_class) shown = {0};
    size_t index;
    json_t *entry, *list = json_array();
    json_array_foreach (entries, index, entry) {
        const scored_class scored = {json_number_value(json_object_get(entry, "f1")),
                                     (double)json_get_integer(entry, "support", 0), index};
        if (!sorts || scored.support > 0)
            PUSH(&shown, scored);
    }
    if (sorts)
        scores_sort_lowest_f1_first(shown.items, shown.count);
    EACH (each, &shown)
        json_array_append(list, json_array_get(entries, each->index));
    free(shown.items);
    return list;
}

size_t scores_matrix_size(const json_t *record) {
    const size_t size = size_of(record, "confusion");
    bool is_square = size == size_of(record, "per_class") && !json_object_get(record, "micro_f1");
    for (size_t row = 0; row < size; row++)
        is_square &= json_array_size(json_array_get(json_object_get(record, "confusion"), row)) == size;
    return is_square ? size : 0;
}

/* Names come last in a line, so that no width of theirs can break the columns. */
static void add_classes(buffer *out, const json_t *record, const scores_extent *extent) {
    json_t *entries = scores_sorted_classes(record, MOST_IN_ORDER);
    const size_t shown = MIN(json_array_size(entries), extent->classes);
    const bool is_regression = json_object_get(record, "rmse");
    const int64_t classes = json_get_integer(record, "classes", 0);
    if (shown)
        buffer_print(out, "\n  %s  class",
                     is_regression ? "      rmse   pearson" : "precision  recall      F1    support");
    if (shown && (int64_t)shown < classes)
        buffer_print(out, " (%zu of %s%s)", shown, figure_count(classes).text,
                     is_sorted(record, MOST_IN_ORDER) ? ", the lowest F1 first" : "");
    for (size_t i = 0; i < shown; i++) {
        const json_t *entry = json_array_get(entries, i);
        buffer_print(out, "\n  ");
        if (is_regression) {
            buffer_print(out, "%10.4g%10.4f  ", json_get_figure(entry, "rmse"), json_get_figure(entry, "pearson"));
        } else {
            add_share(out, 9, entry, "precision");
            add_share(out, 8, entry, "recall");
            add_share(out, 8, entry, "f1");
            buffer_print(out, " %10s  ", figure_count(json_get_integer(entry, "support", 0)).text);
        }
        add_text(out, json_object_get(entry, "class"), extent->name_bytes);
    }
    json_decref(entries);
}

static void add_matrix(buffer *out, const json_t *record, size_t size, const scores_extent *extent) {
    const int width = MAX(snprintf(NULL, 0, "%" PRId64, json_get_integer(record, "rows", 0)), 3) + 1;
    buffer_print(out, "\n  confusion: a row for each label, a column for each prediction\n  ");
    for (size_t column = 0; column < size; column++)
        buffer_print(out, "%*s[%zu]", width - 3, "", column);
    for (size_t row = 0; row < size; row++) {
        const json_t *counts = json_array_get(json_object_get(record, "confusion"), row);
        buffer_print(out, "\n  ");
        for (size_t column = 0; column < size; column++)
            buffer_print(out, "%*.0f", width, json_number_value(json_array_get(counts, column)));
        buffer_print(out, "  [%zu] ", row);
        add_text(out, json_object_get(json_array_get(json_object_get(record, "per_class"), row), "class"),
                 extent->name_bytes);
    }
}

static void add_taken_for(buffer *out, const json_t *entry, size_t name_bytes) {
    add_text(out, json_object_get(entry, "label"), name_bytes);
    buffer_print(out, " taken for ");
    add_text(out, json_object_get(entry, "predicted"), name_bytes);
}

static void add_pairs(buffer *out, const json_t *record, const scores_extent *extent) {
    for (size_t i = 0; i < MIN(size_of(record, "most_confused"), extent->pairs); i++) {
        const json_t *pair = json_array_get(json_object_get(record, "most_confused"), i);
        buffer_print(out, "%s\n  %9s  ",
                     i ? "" : "\n  most confused:", figure_count(json_get_integer(pair, "count", 0)).text);
        add_taken_for(out, pair, extent->name_bytes);
    }
}

/* Returns how many it has named. */
static int64_t add_names(buffer *out, const json_t *mistake, const char *key, const char *before, size_t name_bytes) {
    const size_t count = MIN(size_of(mistake, key), NAMES_OF_MISTAKE);
    for (size_t i = 0; i < count; i++) {
        if (i)
            buffer_print(out, ", ");
        else
            buffer_print(out, "%s%s ", before, key);
        add_text(out, json_array_get(json_object_get(mistake, key), i), name_bytes);
    }
    return (int64_t)count;
}

void scores_text_add_mistake(buffer *out, const json_t *mistake, size_t name_bytes) {
    buffer_append(out, "", 0);
    if (json_object_get(mistake, "missed")) {
        int64_t named = add_names(out, mistake, "missed", "", name_bytes);
        named += add_names(out, mistake, "extra", named ? "; " : "", name_bytes);
        if (json_get_integer(mistake, "wrong", 0) > named)
            buffer_print(out, "; %s more", figure_count(json_get_integer(mistake, "wrong", 0) - named).text);
    } else if (json_get_text(mistake, "label")) {
        add_taken_for(out, mistake, name_bytes);
        buffer_print(out, " (%.1f%%)", 100 * json_get_figure(mistake, "probability"));
    } else {
        if (json_object_get(mistake, "class")) {
            add_text(out, json_object_get(mistake, "class"), name_bytes);
            buffer_print(out, ": ");
        }
        buffer_print(out, "%.6g taken for %.6g", json_get_figure(mistake, "label"),
                     json_get_figure(mistake, "predicted"));
    }
}

static void add_mistakes(buffer *out, const json_t *record, const scores_extent *extent) {
    for (size_t i = 0; i < MIN(size_of(record, "mistakes"), extent->mistakes); i++) {
        const json_t *mistake = json_array_get(json_object_get(record, "mistakes"), i);
        buffer_print(out, "%s\n    ", i ? "" : "\n  worst mistakes:");
        add_text(out, json_object_get(mistake, "file"), extent->path_bytes);
        if (json_get_integer(mistake, "line", 0))
            buffer_print(out, ":%" PRId64, json_get_integer(mistake, "line", 0));
        buffer_print(out, "  ");
        scores_text_add_mistake(out, mistake, extent->name_bytes);
    }
}

void scores_text_add(buffer *out, const json_t *record, const scores_extent *extent) {
    const size_t size = scores_matrix_size(record);
    add_classes(out, record, extent);
    if (size && size <= MOST_IN_ORDER)
        add_matrix(out, record, size, extent);
    else
        add_pairs(out, record, extent);
    add_mistakes(out, record, extent);
}
