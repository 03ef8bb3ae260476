#include "status.h"

#include <stdio.h>
#include <unistd.h>

#include "base/options.h"
#include "formats/run_folder.h"

json_t *status_read(const char *folder) {
    json_t *status;
    error ignored;
    return json_read_file(path_join(folder, RUN_STATUS).text, &status, &ignored) ? status : NULL;
}

json_t *status_build(const char *state, int64_t step, const crew *processes, const json_t *finished_length,
                     const char *cause) {
    json_t *stages = json_array();
    EACH (each, processes) {
        const char *own = !each->alive                    ? "exited"
                          : text_equal(state, "starting") ? (each->ready ? "ready" : "starting")
                                                          : "running";
        json_array_append_new(stages, json_build("{ss si ss so}", "name", each->name, "pid", (int)each->pid, "state",
                                                 own, "doing", json_text(each->alive ? each->doing : NULL)));
    }
    return json_build("{ss sI si so sO* so*}", "state", state, "step", step, "pid", (int)getpid(), "stages", stages,
                      "finished_length", finished_length, "cause", cause ? json_text(cause) : NULL);
}

void status_write(const char *folder, const json_t *status) {
    const char *state = json_get_text(status, "state");
    bool lasting = !text_equal(state, "starting") && !text_equal(state, "running");
    error ignored;
    json_write_file(path_join(folder, RUN_STATUS).text, status, lasting, &ignored);
}

/* A supervisor that was killed could not say so. */
static void mark_abandoned(json_t *status) {
    const char *state = json_get_text(status, "state");
    if (!text_equal(state, "starting") && !text_equal(state, "running"))
        return;
    json_object_update_new(
        status, json_build("{ss ss}", "state", "failed", "cause", "its supervisor was killed; run it again to resume"));
    size_t index;
    json_t *stage;
    json_array_foreach (json_object_get(status, "stages"), index, stage)
        json_object_update_new(stage, json_build("{ss sn}", "state", "exited", "doing"));
}

static const char *or_empty(const char *text) {
    return text ? text : "";
}

static void print_for_people(const json_t *status) {
    const char *cause = json_get_text(status, "cause");
    text_print_line(stdout, "%s, step %" PRId64 "%s%s", or_empty(json_get_text(status, "state")),
                    json_get_integer(status, "step", 0), cause ? ": " : "", or_empty(cause));
    size_t index;
    const json_t *stage;
    json_array_foreach (json_object_get(status, "stages"), index, stage)
        text_print_line(stdout, "  %-14s %8" PRId64 "  %-9s %s", or_empty(json_get_text(stage, "name")),
                        json_get_integer(stage, "pid", 0), or_empty(json_get_text(stage, "state")),
                        or_empty(json_get_text(stage, "doing")));
}

typedef struct {
    bool json;
} status_settings;

int status_main(int argc, char **argv) {
    static const option options[] = {
        {"json", OPTION_AT(status_settings, json), .fallback = "false", .help = "Print one JSON object."}, {0}};
    status_settings settings;
    text_list words =
        options_command(argc, argv, "RUN", "Prints a run's state, its step and its processes.", options, &settings);
    file_path folder = path_expand(words.items[0]);
    text_list_free(&words);
    bool held =
        run_folder_is_held(folder.text); /* asked first: a run that ends in between has written its last state */
    json_t *status;
    error err;
    if (!run_folder_require(folder.text, &err) ||
        !json_read_file(path_join(folder.text, RUN_STATUS).text, &status, &err))
        return error_print("gradpipe status", &err);
    if (!held && !run_folder_is_held(folder.text))
        mark_abandoned(status);
    json_object_del(status, "finished_length");
    if (settings.json)
        json_print(status);
    else
        print_for_people(status);
    json_decref(status);
    return 0;
}
