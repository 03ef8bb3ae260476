#include "status.h"

#include <fcntl.h>
#include <unistd.h>

#include "formats/run/run_folder.h"
#include "formats/run/status_table.h"
#include "supervisor/manifest/secrets.h"

json_t *status_read(const char *folder) {
    json_t *status;
    error ignored;
    return json_read_file(path_join(folder, RUN_STATUS).text, &status, &ignored) ? status : NULL;
}

static const char *state_of(const process *self, bool run_is_over) {
    if (!self->alive)
        return self->replaced && !run_is_over ? "restarting" : "exited";
    if (!self->going)
        return self->role == ROLE_REPLACEMENT ? "restarting" : self->ready ? "ready" : "starting";
    return "running";
}

static int64_t queued_at(const process *self, const process_list *processes) {
    int64_t queued = -1;
    EACH (other, processes)
        queued = MAX(queued, (*other)->alive ? json_get_integer((*other)->queues, self->name, -1) : -1);
    return queued;
}

/* The manifest's order, also after processes have been restarted. */
static int compare_places(const void *a, const void *b) {
    const process *first = *(process *const *)a, *second = *(process *const *)b;
    return first->owner != second->owner ? (first->owner > second->owner ? 1 : -1) : first->rank - second->rank;
}

json_t *status_build(const char *state, int64_t step, const process_list *processes, const json_t *restarts) {
    json_t *stages = json_array();
    process_list ordered = {0};
    EACH (each, processes)
        PUSH(&ordered, *each);
    if (ordered.count)
        qsort(ordered.items, ordered.count, sizeof(process *), compare_places);
    EACH (at, &ordered) {
        const process *each = *at;
        if (each->role == ROLE_STANDBY)
            continue;
        const int64_t queued = queued_at(each, processes);
        const char *waits_for = each->alive && !text_equal(state, "paused") ? each->waits_for : NULL;
        const char *own = state_of(each, !status_is_live(state));
        json_t *stage = json_build("{ss si ss so}", "name", each->name, "pid", (int)each->child.pid, "state",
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
    if (!json_write_file(path.text, status, !status_is_live(json_get_text(status, "state")), &(error){0}))
        overwrite(path.text, status);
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
