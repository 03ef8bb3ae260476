#include "processes.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "detach.h"

static bool open_errors(process *self, const char *log_folder, error *err) {
    if (!log_folder) {
        self->errors = spawn_scratch_file();
        return true;
    }
    file_path path = path_format("%s/%s.log", log_folder, self->name);
    self->errors = open(path.text, O_RDWR | O_APPEND | O_CREAT | O_CLOEXEC, 0666);
    if (self->errors < 0)
        return fail_errno(err, ERR_SYSTEM, "opening %s", path.text);
    self->errors_offset = lseek(self->errors, 0, SEEK_END);
    return true;
}

bool processes_add(process_list *self, const wiring *wires, process wanted, json_t *hello, const char *log_folder,
                   error *err) {
    pipeline_stage *owner = wanted.owner;
    const int rank = wanted.rank;
    process *added = NEW(process);
    *added = (process){text_copy(process_name(owner, rank).text),
                       owner,
                       owner->command,
                       json_get_flag(owner->description, "heartbeat"),
                       rank,
                       wanted.role,
                       .line = {.descriptor = -1},
                       .errors = -1};
    PUSH(self, added);
    int ends[2];
    if (!open_errors(added, log_folder, err))
        return false;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return fail_errno(err, ERR_SYSTEM, "creating the lifeline of %s", added->name);
    spawn_request request = {
        owner->name,   owner->command,     NULL, &owner->flags, log_folder ? detach_output(log_folder) : -1,
        added->errors, .lifeline = ends[1]};
    json_object_update_new(hello,
                           json_build("{ss si si}", "name", added->name, "rank", rank, "processes", owner->processes));
    wiring_describe(wires, owner, rank, hello, &request.inherited);
    if (wanted.role == ROLE_STANDBY)
        wiring_withhold_loggers(wires, hello);
    added->alive = spawn(&request, &added->child, err);
    close(ends[1]);
    added->line = (lifeline){.descriptor = ends[0]};
    process_tell(added, message_new("hello", 0, json_incref(hello)));
    free(request.inherited.items);
    return added->alive;
}

void processes_remove(process_list *self, process *ended) {
    CHECK(!ended->alive);
    size_t at = 0;
    while (self->items[at] != ended)
        at++;
    memmove(self->items + at, self->items + at + 1, (--self->count - at) * sizeof(process *));
    lifeline_close(&ended->line);
    close(ended->errors);
    json_decref(ended->report);
    json_decref(ended->queues);
    json_decref(ended->table);
    free(ended->name);
    free(ended->doing);
    free(ended->waits_for);
    free(ended->frozen_note);
    free(ended);
}

process *processes_find(const process_list *self, const char *name) {
    EACH (each, self)
        if ((*each)->alive && (*each)->role != ROLE_STANDBY && text_equal((*each)->name, name))
            return *each;
    return NULL;
}

void process_tell(process *self, json_t *message) {
    if (self->alive)
        lifeline_send(&self->line, message);
    json_decref(message);
}

void processes_tell_all(process_list *self, json_t *message) {
    EACH (each, self)
        process_tell(*each, json_incref(message));
    json_decref(message);
}

void process_finish(process *self) {
    if (!self->may_exit)
        process_tell(self, message_new("finish", 0, NULL));
    self->may_exit = true;
}

void process_kill(const process *self) {
    if (self->alive)
        kill(-self->child.pid, SIGKILL);
}

void processes_wait(process_list *self, const descriptor_list *others, double seconds) {
    VECTOR(struct pollfd) watched = {0};
    EACH (descriptor, others)
        PUSH(&watched, (struct pollfd){.fd = *descriptor, .events = POLLIN});
    EACH (each, self)
        if ((*each)->alive && !(*each)->line.closed)
            PUSH(&watched, (struct pollfd){.fd = (*each)->line.descriptor,
                                           .events = (*each)->line.unsent.count ? POLLIN | POLLOUT : POLLIN});
    poll(watched.items, watched.count, (int)(seconds * 1000) + 1);
    free(watched.items);
    EACH (each, self)
        if ((*each)->alive)
            lifeline_flush(&(*each)->line);
}

process *processes_reap(process_list *self) {
    EACH (at, self) {
        process *each = *at;
        if (!each->alive || !spawn_has_ended(each->child.pid))
            continue;
        each->exit_status = spawn_reap(&each->child);
        each->alive = false;
        return each;
    }
    return NULL;
}

bool process_is_logger(const process *self) {
    return stage_declared_port(self->owner, "events", "in") != NULL;
}
