#include "scorer.h"

#include "base/file.h"
#include "base/text.h"
#include "formats/run/scores_text.h"

enum { NAME_BYTES = 200, FIGURES_A_ROUND = 1 << 14 };

json_t *scorer_class_name(const json_t *classes, int64_t id) {
    const char *name = json_string_value(json_array_get(classes, (size_t)id));
    if (strlen(name) <= NAME_BYTES)
        return json_string(name);
    return json_sprintf("%.*s...", (int)text_valid_utf8(name, NAME_BYTES), name);
}

/* A figure travels under its index, unless it is 0. */
void scorer_pool(averager_client *averager, int64_t step, double *figures, int64_t count) {
    for (int64_t first = 0; first < count && !averager->is_alone; first += FIGURES_A_ROUND) {
        const int64_t end = MIN(first + FIGURES_A_ROUND, count);
        json_t *sums = json_object();
        for (int64_t i = first; i < end; i++)
            if (figures[i] != 0)
                json_object_set_new(sums, path_format("%" PRId64, i).text, json_figure(figures[i]));
        sums = averager_client_sums(averager, step, "scores", sums);
        for (int64_t i = first; i < end; i++) {
            const file_path name = path_format("%" PRId64, i);
            figures[i] = json_object_get(sums, name.text) ? json_get_figure(sums, name.text) : 0;
        }
        json_decref(sums);
    }
}

/* As scikit-learn's zero_division = 0. */
static double share(double part, double whole) {
    return whole > 0 ? part / whole : 0;
}

double class_f1(const class_counts *of) {
    return share(2 * of->hits, of->support + of->predicted);
}

json_t *class_table(const json_t *classes, const class_counts *counts) {
    const int64_t count = (int64_t)json_array_size(classes);
    VECTOR(scored_class) listed = {0};
    for (int64_t id = 0; id < count; id++)
        if (count <= MOST_LISTED_CLASSES || counts[id].support + counts[id].predicted > 0)
            PUSH(&listed, (scored_class){class_f1(&counts[id]), counts[id].support, (size_t)id});
    if (count > MOST_LISTED_CLASSES)
        scores_sort_lowest_f1_first(listed.items, listed.count);
    listed.count = MIN(listed.count, MOST_LISTED_CLASSES);
    json_t *table = json_array();
    EACH (each, &listed) {
        const int64_t id = (int64_t)each->index;
        const class_counts *of = &counts[id];
        json_array_append_new(table,
                              json_build("{sI so so so so sI}", "id", id, "class", scorer_class_name(classes, id),
                                         "precision", json_figure(share(of->hits, of->predicted)), "recall",
                                         json_figure(share(of->hits, of->support)), "f1", json_figure(class_f1(of)),
                                         "support", (int64_t)of->support));
    }
    free(listed.items);
    return table;
}
