/* `gradpipe status`: status.json, set right by who holds the folder now. */
#include "base/options.h"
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

static void print_tables(const json_t *stages) {
    for (size_t i = 0; i < json_array_size(stages); i++) {
        text_list lines = status_table_lines(json_object_get(json_array_get(stages, i), "table"));
        EACH (line, &lines)
            printf("%s  %s\n", line == lines.items ? "\n" : "", *line);
        text_list_free(&lines);
    }
}

static void print_for_people(const json_t *status) {
    const char *cause = json_get_text(status, "cause");
    text_print_line(stdout, "%s, step %" PRId64 "%s%s", or_empty(json_get_text(status, "state")),
                    json_get_integer(status, "step", 0), cause ? ": " : "", or_empty(cause));
    size_t index;
    const json_t *stage;
    json_array_foreach (json_object_get(status, "stages"), index, stage) {
        buffer line = {0};
        buffer_print(&line, "  %-14s %8" PRId64 "  %-10s ", or_empty(json_get_text(stage, "name")),
                     json_get_integer(stage, "pid", 0), or_empty(json_get_text(stage, "state")));
        if (text_equal(json_get_text(stage, "state"), "waiting"))
            buffer_print(&line, "for %s, since %s", or_empty(json_get_text(stage, "waits_for")),
                         figure_seconds(json_get_figure(stage, "waited")).text);
        else
            buffer_print(&line, "%s", or_empty(json_get_text(stage, "doing")));
        if (json_get_integer(stage, "restarts", 0))
            buffer_print(&line, " (restarts: %" PRId64 ")", json_get_integer(stage, "restarts", 0));
        text_print_line(stdout, "%s", line.items);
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

typedef struct {
    bool json;
} status_settings;

int status_main(int argc, char **argv) {
    static const option options[] = {
        {"json", OPTION_AT(status_settings, json), .fallback = "false", .help = "Print one JSON object."}, {0}};
    status_settings settings = {0};
    text_list words =
        options_command(argc, argv, "RUN", "Prints a run's state, its step and its processes.", options, &settings);
    file_path folder = path_expand(words.items[0]);
    text_list_free(&words);
    /* Asked first: a run that ends in between has written its last state. */
    const bool held = run_folder_is_held(folder.text);
    json_t *status;
    error err;
    if (!run_folder_require(folder.text, &err) ||
        !json_read_file(path_join(folder.text, RUN_STATUS).text, &status, &err))
        return error_print("gradpipe status", &err);
    if (!held && !run_folder_is_held(folder.text))
        mark_abandoned(status);
    json_object_del(status, "finished_length");
    json_object_del(status, "control");
    add_other_hosts(folder.text, status);
    if (settings.json) {
        json_print(status);
    } else {
        print_for_people(status);
        print_hosts(status);
    }
    json_decref(status);
    return 0;
}
