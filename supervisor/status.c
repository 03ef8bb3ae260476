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

static const char *state_of(const process *self, bool run_is_over) {
    if (!self->alive)
        return self->replaced && !run_is_over ? "restarting" : "exited";
    if (!self->going)
        return self->role == ROLE_RELIEF ? "restarting" : self->ready ? "ready" : "starting";
    return "running";
}

static int64_t queued_at(const process *self, const crew *processes) {
    int64_t queued = -1;
    EACH (other, processes)
        queued = MAX(queued, (*other)->alive ? json_get_integer((*other)->queues, self->name, -1) : -1);
    return queued;
}

static bool is_live(const char *state) {
    return text_equal(state, "starting") || text_equal(state, "running") || text_equal(state, "paused");
}

/* As in the manifest, whoever has been restarted. */
static int compare_places(const void *a, const void *b) {
    const process *first = *(process *const *)a, *second = *(process *const *)b;
    return first->owner != second->owner ? (first->owner > second->owner ? 1 : -1) : first->rank - second->rank;
}

json_t *status_build(const char *state, int64_t step, const crew *processes, const json_t *restarts) {
    json_t *stages = json_array();
    crew ordered = {0};
    EACH (each, processes)
        PUSH(&ordered, *each);
    if (ordered.count)
        qsort(ordered.items, ordered.count, sizeof(process *), compare_places);
    EACH (at, &ordered) {
        const process *each = *at;
        if (each->role == ROLE_UNDERSTUDY)
            continue;
        const int64_t queued = queued_at(each, processes);
        const char *waits_for = each->alive && !text_equal(state, "paused") ? each->waits_for : NULL;
        const char *own = state_of(each, !is_live(state));
        json_t *stage = json_build("{ss si ss so}", "name", each->name, "pid", (int)each->pid, "state",
                                   waits_for && each->waited >= 1 ? "waiting" : own, "doing",
                                   json_text(each->alive ? each->doing : NULL));
        json_object_update_new(stage, json_build("{so sf so sI so}", "waits_for", json_text(waits_for), "waited",
                                                 waits_for ? each->waited : 0.0, "queue",
                                                 queued < 0 ? json_null() : json_integer(queued), "restarts",
                                                 json_get_integer(restarts, each->name, 0), "command",
                                                 json_text(each->command)));
        json_array_append_new(stages, stage);
    }
    free(ordered.items);
    return json_build("{ss sI si so}", "state", state, "step", step, "pid", (int)getpid(), "stages", stages);
}

void status_write(const char *folder, const json_t *status) {
    error ignored;
    json_write_file(path_join(folder, RUN_STATUS).text, status, !is_live(json_get_text(status, "state")), &ignored);
}

/* A supervisor that was killed could not say so. */
static void mark_abandoned(json_t *status) {
    if (!is_live(json_get_text(status, "state")))
        return;
    json_object_update_new(
        status, json_build("{ss ss}", "state", "failed", "cause", "its supervisor was killed; run it again to resume"));
    size_t index;
    json_t *stage;
    json_array_foreach (json_object_get(status, "stages"), index, stage)
        json_object_update_new(stage, json_build("{ss sn sn sn}", "state", "exited", "doing", "waits_for", "queue"));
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
    json_object_del(status, "control");
    if (settings.json)
        json_print(status);
    else
        print_for_people(status);
    json_decref(status);
    return 0;
}
