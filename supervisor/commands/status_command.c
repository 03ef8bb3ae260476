/* `gradpipe status`: status.json, set right by who holds the folder now; or several runs side by side. */
#include <unistd.h>

#include "base/options.h"
#include "formats/run/comparison.h"
#include "formats/run/run_folder.h"
#include "formats/run/status_table.h"
#include "supervisor/run/status.h"

/* A supervisor that was killed could not say so. */
static void mark_abandoned(json_t *status) {
    if (!status_is_live(json_get_text(status, "state")))
        return;
    json_object_update_new(
        status, json_build("{ss ss}", "state", "failed", "cause", "its supervisor was killed; run it again to resume"));
    size_t index;
    json_t *stage;
    json_array_foreach (json_object_get(status, "stages"), index, stage) {
        json_object_update_new(stage, json_build("{ss sn sn sn}", "state", "exited", "doing", "waits_for", "queue"));
        json_object_del(stage, "table");
    }
}

static const char *or_empty(const char *text) {
    return text ? text : "";
}

/* Host 0's list of the others gets what each says of itself. */
static void add_other_hosts(const char *folder, json_t *status) {
    size_t index;
    json_t *host;
    json_array_foreach (json_object_get(status, "hosts"), index, host) {
        const file_path home = run_host_folder(folder, json_get_integer(host, "rank", 0));
        const bool held = run_folder_is_held(home.text);
        json_t *own = index > 0 ? status_read(home.text) : NULL;
        if (own && !held)
            mark_abandoned(own);
        static const char *const fields[] = {"state", "step", "pid", "cause", "stages"};
        for (size_t i = 0; own && i < COUNT(fields); i++)
            json_object_set(host, fields[i], json_object_get(own, fields[i]));
        json_decref(own);
    }
}

/* Anything but a terminal gets each row whole. */
static frame_style table_style(void) {
    frame_style style = frame_style_of_output();
    style.columns = isatty(STDOUT_FILENO) ? style.columns : INT16_MAX;
    return style;
}

static void print_table(const json_t *table, bool marks_first) {
    frame out = {.style = table_style()};
    text_list lines = status_table_fitted(table, out.style.columns - 2);
    size_t row = 0;
    EACH (line, &lines) {
        const bool is_marked = marks_first && row == 1;
        frame_put(&out, is_marked ? INK_GOOD : row ? INK_PLAIN : INK_BOLD, "%c %s", is_marked ? '*' : ' ', *line);
        frame_end_row(&out);
        row = **line ? row + 1 : 0;
    }
    frame_print(&out, stdout);
    text_list_free(&lines);
}

static void print_tables(const json_t *stages) {
    for (size_t i = 0; i < json_array_size(stages); i++) {
        const json_t *table = json_object_get(json_array_get(stages, i), "table");
        if (!json_array_size(json_object_get(table, "rows")))
            continue;
        puts("");
        print_table(table, false);
    }
}

static void print_for_people(const json_t *status) {
    const char *cause = json_get_text(status, "cause"), *state = or_empty(json_get_text(status, "state"));
    char *heading = text_format("%s, step %" PRId64 "%s%s", state, json_get_integer(status, "step", 0),
                                cause ? ": " : "", or_empty(cause));
    frame_print_line(stdout, status_ink(state), heading, "  ");
    free(heading);
    size_t index;
    const json_t *stage;
    json_array_foreach (json_object_get(status, "stages"), index, stage) {
        buffer line = {0};
        buffer_print(&line, "  %-14s %8" PRId64 "  %-10s ", or_empty(json_get_text(stage, "name")),
                     json_get_integer(stage, "pid", 0), or_empty(json_get_text(stage, "state")));
        const file_path margin = path_format("%*s", (int)MIN(line.count, 40), "");
        if (text_equal(json_get_text(stage, "state"), "waiting"))
            buffer_print(&line, "for %s, since %s", or_empty(json_get_text(stage, "waits_for")),
                         figure_seconds(json_get_figure(stage, "waited")).text);
        else
            buffer_print(&line, "%s", or_empty(json_get_text(stage, "doing")));
        if (json_get_integer(stage, "restarts", 0))
            buffer_print(&line, " (restarts: %" PRId64 ")", json_get_integer(stage, "restarts", 0));
        frame_print_line(stdout, INK_PLAIN, line.items, margin.text);
        free(line.items);
    }
    print_tables(json_object_get(status, "stages"));
}

static void print_hosts(const json_t *status) {
    size_t index;
    const json_t *host;
    json_array_foreach (json_object_get(status, "hosts"), index, host) {
        const char *name = json_get_text(host, "name");
        const bool has_own = json_object_get(host, "stages"), present = json_get_flag(host, "present");
        if (has_own || !present)
            text_print_line(stdout, "host %" PRId64 "%s%s%s", json_get_integer(host, "rank", 0), name ? ", " : "",
                            or_empty(name), present ? "" : ", is missing");
        if (has_own)
            print_for_people(host);
    }
}

static bool read_status(const char *folder, json_t **out, error *err) {
    /* Asked first: a run that ends in between has written its last state. */
    const bool held = run_folder_is_held(folder);
    if (!run_folder_require(folder, err) || !json_read_file(path_join(folder, RUN_STATUS).text, out, err))
        return false;
    if (!held && !run_folder_is_held(folder))
        mark_abandoned(*out);
    json_object_del(*out, "finished_length");
    json_object_del(*out, "control");
    add_other_hosts(folder, *out);
    return true;
}

static bool show_one(const char *folder, bool as_json, error *err) {
    json_t *status;
    if (!read_status(folder, &status, err))
        return false;
    if (as_json) {
        json_print(status);
    } else {
        print_for_people(status);
        print_hosts(status);
    }
    json_decref(status);
    return true;
}

/* ---- Several runs ---- */

/* Without a classifier's long lists. */
static json_t *figures_of(json_t *evaluation) {
    json_t *figures = evaluation ? json_object() : json_null(), *value;
    const char *key;
    json_object_foreach (evaluation, key, value)
        if (!json_is_array(value) && !text_equal(key, "event"))
            json_object_set(figures, key, value);
    return figures;
}

static json_t *describe_run(const comparison *all, const compared_run *run) {
    const run_results *results = &run->results;
    const file_path model = compared_model(run);
    json_t *keys = json_object();
    EACH (key, &all->keys)
        json_object_set_new(keys, *key, json_text(compared_value(run, *key)));
    return json_build("{so so so sI sI so so so so so so so}", "name", json_text(run->name), "folder",
                      json_text(run->folder), "state", json_text(run->state), "step", results->step, "steps",
                      results->steps, "seconds", json_figure(results->seconds), "keys", keys, "train_loss",
                      json_figure(results->loss), "best_valid", figures_of(results->best_valid), "last_valid",
                      figures_of(results->last_valid), "test", figures_of(results->test), "model",
                      json_text(*model.text ? model.text : NULL));
}

static void print_comparison_as_json(const comparison *all) {
    json_t *runs = json_array();
    EACH (run, &all->runs)
        json_array_append_new(runs, describe_run(all, run));
    json_t *whole = json_build("{so ss sb so}", "best", json_text(all->has_best ? all->runs.items->folder : NULL),
                               "ranked_by", all->by_validation ? "best_valid" : "train_loss", "like_for_like",
                               all->is_like_for_like, "runs", runs);
    json_print(whole);
    json_decref(whole);
}

static void print_comparison(const comparison *all) {
    json_t *table = comparison_table(all);
    print_table(table, all->has_best);
    json_decref(table);
    const file_path model = all->has_best ? compared_model(all->runs.items) : (file_path){""};
    char *verdict = text_format("%s%s%s%s", all->has_best ? "* " : "", comparison_verdict(all).text,
                                *model.text ? "; that model is in " : "", model.text);
    puts("");
    frame_print_line(stdout, INK_PLAIN, verdict, "  ");
    free(verdict);
    if (comparison_caveat(all))
        frame_print_line(stdout, INK_WARNING, path_format("note: %s", comparison_caveat(all)).text, "  ");
}

static bool show_several(const text_list *folders, bool as_json, error *err) {
    comparison all;
    const bool ok = comparison_read(&all, folders, err);
    if (ok)
        (as_json ? print_comparison_as_json : print_comparison)(&all);
    comparison_free(&all);
    return ok;
}

typedef struct {
    bool json;
} status_settings;

int status_main(int argc, char **argv) {
    static const option options[] = {
        {"json", OPTION_AT(status_settings, json), .fallback = "false", .help = "Print one JSON object."}, {0}};
    status_settings settings = {0};
    text_list words = options_command(argc, argv, "RUN...",
                                      "Prints a run's state, its step and its processes. Of several runs it prints the "
                                      "results, the best first,\nwith the keys in which they differ.",
                                      options, &settings);
    error err;
    const bool ok = words.count == 1 ? show_one(path_expand(words.items[0]).text, settings.json, &err)
                                     : show_several(&words, settings.json, &err);
    text_list_free(&words);
    return ok ? 0 : error_print("gradpipe status", &err);
}
