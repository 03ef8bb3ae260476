#include "formats/run/comparison.h"

#include <math.h>

#include "formats/run/run_folder.h"
#include "formats/run/status_table.h"

/* ---- Reading and ranking ---- */

const char *compared_value(const compared_run *self, const char *full_key) {
    const int dot = (int)strcspn(full_key, ".");
    return run_manifest_value(&self->plan, path_format("%.*s", dot, full_key).text,
                              full_key + dot + (full_key[dot] != 0));
}

static bool are_equal(const char *a, const char *b) {
    return a == b || text_equal(a, b);
}

static const char *last_names(const char *path, int count) {
    const char *start = path + strlen(path);
    while (start > path && (start[-1] != '/' || !*start || --count > 0))
        start--;
    return start;
}

/* The fewest names from the end of each path that keep different paths different. A path may be NULL. */
static int names_that_tell_apart(const char *const *paths, size_t count) {
    int names = 1;
    for (size_t i = 0; i < count; i++)
        for (size_t j = 0; j < i; j++)
            while (paths[i] && paths[j] && !text_equal(paths[i], paths[j]) && names < PATH_MAX &&
                   text_equal(last_names(paths[i], names), last_names(paths[j], names)))
                names++;
    return names;
}

static char *read_state(const char *folder) {
    const bool was_held = run_folder_is_held(folder); /* asked first: a run that ends in between has said so */
    json_t *status = NULL;
    json_read_file(path_join(folder, RUN_STATUS).text, &status, &(error){0});
    const char *state = json_get_text(status, "state");
    const bool is_abandoned = status_is_live(state) && !was_held && !run_folder_is_held(folder);
    char *own = text_copy(is_abandoned ? "failed" : state ? state : "unknown");
    json_decref(status);
    return own;
}

/* Its name is its whole path for now. */
static bool add_run(comparison *self, const char *typed, error *err) {
    file_path folder = path_expand(typed), full;
    for (size_t size = strlen(folder.text); size > 1 && folder.text[size - 1] == '/';)
        folder.text[--size] = '\0';
    if (!run_folder_require(folder.text, err))
        return false;
    const char *path = realpath(folder.text, full.text) ? full.text : folder.text;
    EACH (other, &self->runs)
        if (text_equal(other->name, path))
            return true;
    PUSH(&self->runs, (compared_run){text_copy(folder.text), text_copy(path), read_state(folder.text),
                                     .plan = run_manifest_read(folder.text)});
    return run_results_read(folder.text, &self->runs.items[self->runs.count - 1].results, err);
}

static void shorten_names(comparison *self) {
    const char **paths = NEW_ARRAY(const char *, self->runs.count);
    for (size_t i = 0; i < self->runs.count; i++)
        paths[i] = self->runs.items[i].name;
    const int names = names_that_tell_apart(paths, self->runs.count);
    EACH (run, &self->runs) {
        const char *end = last_names(run->name, names);
        memmove(run->name, end, strlen(end) + 1);
    }
    free((void *)paths);
}

static bool key_differs(const comparison *self, const char *key) {
    EACH (run, &self->runs)
        if (!are_equal(compared_value(run, key), compared_value(self->runs.items, key)))
            return true;
    return false;
}

static void find_keys(comparison *self) {
    json_t *seen = json_build("{sn}", "run.dir"), *keys, *value;
    const char *section, *key;
    EACH (run, &self->runs) {
        json_object_foreach (run->plan.sections, section, keys) {
            json_object_foreach (keys, key, value) {
                const file_path full = path_format("%s.%s", section, key);
                if (!json_object_get(seen, full.text) && key_differs(self, full.text))
                    PUSH(&self->keys, text_copy(full.text));
                json_object_set_new(seen, full.text, json_null());
            }
        }
    }
    json_decref(seen);
}

/* Infinite if it has none. */
static double ranked_loss(const comparison *self, const compared_run *run) {
    const double loss = self->by_validation ? json_get_figure(run->results.best_valid, "loss") : run->results.loss;
    return isfinite(loss) ? loss : INFINITY;
}

/* By insertion, so that equals keep the order in which they were given. */
static void rank(comparison *self) {
    compared_run *all = self->runs.items;
    EACH (run, &self->runs)
        self->by_validation |= run->results.best_valid != NULL;
    for (size_t i = 1; i < self->runs.count; i++) {
        const compared_run moved = all[i];
        size_t at = i;
        for (; at && ranked_loss(self, &moved) < ranked_loss(self, &all[at - 1]); at--)
            all[at] = all[at - 1];
        all[at] = moved;
    }
    self->has_best = isfinite(ranked_loss(self, all));
}

static bool agree(const compared_run *a, const compared_run *b, const char *key) {
    return are_equal(compared_value(a, key), compared_value(b, key));
}

static const char *split_seed(const compared_run *run) {
    const char *own = compared_value(run, "loader.split_seed");
    return own ? own : compared_value(run, "run.seed");
}

static bool measure_alike(const comparison *self, const compared_run *a, const compared_run *b) {
    const json_t *first = a->results.best_valid, *second = b->results.best_valid;
    if (!self->by_validation)
        return agree(a, b, "loader.data") && agree(a, b, "run.tokenizer") && agree(a, b, "run.task") &&
               agree(a, b, "trainer.label_smoothing");
    const bool has_same_rows = compared_value(a, "loader.valid")
                                   ? agree(a, b, "loader.valid")
                                   : agree(a, b, "loader.valid") && agree(a, b, "loader.data") &&
                                         agree(a, b, "loader.split") && are_equal(split_seed(a), split_seed(b));
    return has_same_rows && json_get_integer(first, "targets", 0) == json_get_integer(second, "targets", 0);
}

bool comparison_read(comparison *self, const text_list *folders, error *err) {
    *self = (comparison){.is_like_for_like = true};
    EACH (folder, folders)
        if (!add_run(self, *folder, err))
            return false;
    CHECK(self->runs.count > 0);
    shorten_names(self);
    find_keys(self);
    rank(self);
    EACH (run, &self->runs)
        self->is_like_for_like &= !isfinite(ranked_loss(self, run)) || measure_alike(self, self->runs.items, run);
    return true;
}

void comparison_free(comparison *self) {
    EACH (run, &self->runs) {
        free(run->folder), free(run->name), free(run->state);
        run_manifest_free(&run->plan);
        run_results_free(&run->results);
    }
    free(self->runs.items);
    text_list_free(&self->keys);
}

file_path compared_model(const compared_run *self) {
    const int64_t step = json_get_integer(self->results.best_valid, "step", self->results.step);
    json_t *best = run_best_stamp(self->folder);
    const bool is_in_best = json_get_integer(best, "step", -1) == step;
    json_decref(best);
    if (is_in_best || run_final_step(self->folder, -1) == step)
        return path_join(self->folder, is_in_best ? RUN_BEST : RUN_FINAL);
    const file_path checkpoint = run_checkpoint_path(self->folder, step);
    return path_exists(checkpoint.text) ? checkpoint : (file_path){""};
}

/* ---- In words ---- */

/* More would push the results out of view, so then the keys follow them. */
enum { MOST_LEADING_KEYS = 3 };

/* Takes over the column and the cells, of which those without a value are null. */
static void add_column(json_t *table, json_t *column, json_t *cells) {
    json_t *columns = json_object_get(table, "columns"), *cell;
    const file_path name = path_format("%zu", json_array_size(columns));
    bool is_used = false;
    size_t index;
    json_array_foreach (cells, index, cell) {
        is_used |= !json_is_null(cell);
        json_object_set(json_array_get(json_object_get(table, "rows"), index), name.text, cell);
    }
    json_object_set_new(column, "name", json_string(name.text));
    if (is_used)
        json_array_append(columns, column);
    json_decref(column), json_decref(cells);
}

/* The main sections go without saying, unless another key has the same name. */
static const char *title_of_key(const comparison *self, const char *key) {
    if (text_ends(key, ".command") ||
        !(text_starts(key, "run.") || text_starts(key, "loader.") || text_starts(key, "trainer.")))
        return key;
    EACH (other, &self->keys)
        if (*other != key && text_equal(strchr(*other, '.'), strchr(key, '.')))
            return key;
    return strchr(key, '.') + 1;
}

/* Of an absolute path only the end shows. */
static void add_key_column(json_t *table, const comparison *self, const char *key) {
    const char **values = NEW_ARRAY(const char *, self->runs.count);
    for (size_t i = 0; i < self->runs.count; i++)
        values[i] = compared_value(&self->runs.items[i], key);
    const int names = names_that_tell_apart(values, self->runs.count);
    json_t *cells = json_array();
    for (size_t i = 0; i < self->runs.count; i++) {
        const bool is_one_path = values[i] && *values[i] == '/' && !strpbrk(values[i], ", ");
        const char *end = is_one_path ? last_names(values[i], names) : values[i];
        json_array_append_new(cells, json_text(end == values[i] ? end : path_format(".../%.1000s", end).text));
    }
    add_column(table, json_build("{so so}", "title", json_text(title_of_key(self, key)), "key", json_text(key)), cells);
    free((void *)values);
}

typedef enum { OF_BEST, OF_LAST, OF_TEST, OF_TRAINING, OF_PROGRESS, OF_TIME } result_source;
typedef enum { AS_LOSS, AS_SHARE, AS_COUNT } result_form;

static const struct result_column {
    const char *title, *field;
    result_source of;
    result_form as;
} result_columns[] = {{"best valid", "loss", OF_BEST, AS_LOSS},
                      {"at step", "step", OF_BEST, AS_COUNT},
                      {"accuracy", "accuracy", OF_BEST, AS_SHARE},
                      {"macro F1", "macro_f1", OF_BEST, AS_SHARE},
                      {"rmse", "rmse", OF_BEST, AS_LOSS},
                      {"last valid", "loss", OF_LAST, AS_LOSS},
                      {"test loss", "loss", OF_TEST, AS_LOSS},
                      {"test accuracy", "accuracy", OF_TEST, AS_SHARE},
                      {"train loss", .of = OF_TRAINING},
                      {"step", .of = OF_PROGRESS},
                      {"time", .of = OF_TIME}};

static json_t *figure_cell(double value, result_form as) {
    if (!isfinite(value))
        return json_null();
    if (fabs(value) >= 1e9)
        return json_sprintf("%.3g", value);
    return as == AS_COUNT   ? json_string(figure_count(llround(value)).text)
           : as == AS_SHARE ? json_sprintf("%.1f%%", 100 * value)
                            : json_sprintf("%.4f", value);
}

static json_t *result_cell(const struct result_column *column, const run_results *results) {
    const json_t *records[] = {
        [OF_BEST] = results->best_valid, [OF_LAST] = results->last_valid, [OF_TEST] = results->test};
    if (column->of <= OF_TEST)
        return figure_cell(json_get_figure(records[column->of], column->field), column->as);
    if (column->of == OF_TRAINING)
        return figure_cell(results->loss, AS_LOSS);
    if (column->of == OF_TIME)
        return json_string(figure_seconds(results->seconds).text);
    return results->step < results->steps
               ? json_sprintf("%s/%s", figure_count(results->step).text, figure_count(results->steps).text)
               : json_string(figure_count(results->step).text);
}

static bool all_end_on_their_best(const comparison *self) {
    EACH (run, &self->runs)
        if (run->results.best_valid != run->results.last_valid)
            return false;
    return true;
}

json_t *comparison_table(const comparison *self) {
    json_t *table = json_build("{s[] s[]}", "columns", "rows"), *names = json_array(), *states = json_array();
    bool all_have_finished = true;
    EACH (run, &self->runs) {
        all_have_finished &= text_equal(run->state, "finished");
        json_array_append_new(json_object_get(table, "rows"), json_object());
        json_array_append_new(names, json_text(run->name));
        json_array_append_new(states, json_text(run->state));
    }
    add_column(table, json_build("{ss}", "title", "run"), names);
    const bool keys_lead = self->keys.count <= MOST_LEADING_KEYS;
    for (size_t i = 0; keys_lead && i < self->keys.count; i++)
        add_key_column(table, self, self->keys.items[i]);
    for (const struct result_column *column = result_columns; column < result_columns + COUNT(result_columns);
         column++) {
        if (column->of == OF_LAST && all_end_on_their_best(self))
            continue;
        json_t *cells = json_array();
        EACH (run, &self->runs)
            json_array_append_new(cells, result_cell(column, &run->results));
        add_column(table, json_build("{ss ss}", "title", column->title, "unit", "count"), cells);
    }
    if (all_have_finished)
        json_array_clear(states);
    add_column(table, json_build("{ss}", "title", "state"), states);
    for (size_t i = 0; !keys_lead && i < self->keys.count; i++)
        add_key_column(table, self, self->keys.items[i]);
    return table;
}

file_path comparison_verdict(const comparison *self) {
    const compared_run *best = self->runs.items;
    if (!self->has_best)
        return path_format("no run has a loss yet");
    if (!self->by_validation)
        return path_format("%.300s has the lowest training loss, %.4f", best->name, best->results.loss);
    return path_format("%.300s has the lowest validation loss, %.4f at step %s", best->name, ranked_loss(self, best),
                       figure_count(json_get_integer(best->results.best_valid, "step", 0)).text);
}

const char *comparison_caveat(const comparison *self) {
    if (!self->is_like_for_like)
        return "these losses are not all of the same rows and tokens, so the lowest need not be the best model";
    return self->has_best && !self->by_validation
               ? "no run has validated, and a low training loss may only be overfitting; loader.split holds rows out"
               : NULL;
}
