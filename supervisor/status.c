#include "status.h"

#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/options.h"
#include "formats/run_folder.h"
#include "formats/status_table.h"
#include "secrets.h"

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
                                                 secrets_starred(each->command)));
        if (each->alive && each->table)
            json_object_set(stage, "table", each->table);
        json_array_append_new(stages, stage);
    }
    free(ordered.items);
    return json_build("{ss sI si so}", "state", state, "step", step, "pid", (int)getpid(), "stages", stages);
}

/* On a full disk, the file's own blocks are the only room there is. */
static void overwrite(const char *path, const json_t *status) {
    const int descriptor = open(path, O_WRONLY | O_CLOEXEC);
    if (descriptor < 0)
        return;
    buffer text = {0};
    json_append(&text, status, 0);
    for (const off_t size = lseek(descriptor, 0, SEEK_END); (off_t)text.count < size;)
        buffer_append(&text, " ", 1);
    if (lseek(descriptor, 0, SEEK_SET) == 0)
        descriptor_write(descriptor, text.items, text.count);
    close(descriptor);
    free(text.items);
}

void status_write(const char *folder, const json_t *status) {
    const file_path path = path_join(folder, RUN_STATUS);
    if (!json_write_file(path.text, status, !is_live(json_get_text(status, "state")), &(error){0}))
        overwrite(path.text, status);
}

/* A supervisor that was killed could not say so. */
static void mark_abandoned(json_t *status) {
    if (!is_live(json_get_text(status, "state")))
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

file_path status_nearest_home(const char *folder) {
    text_list ranks = {0};
    file_path nearest = run_host_folder(folder, 0);
    folder_list(path_join(folder, RUN_HOSTS).text, &ranks, &(error){0});
    for (size_t i = 0; ranks.count && i <= ranks.count; i++) {
        const file_path home = run_host_folder(folder, i ? strtol(ranks.items[i - 1], NULL, 10) : 0);
        json_t *status = status_read(home.text);
        const char *control = json_get_text(status, "control");
        const bool is_here = control && path_exists(control) && run_folder_is_held(home.text);
        json_decref(status);
        if (is_here) {
            nearest = home;
            break;
        }
    }
    text_list_free(&ranks);
    return nearest;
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
