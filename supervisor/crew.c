#include "crew.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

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

static bool start_process(process *self, const wiring *wires, const json_t *shared, const char *log_folder,
                          error *err) {
    int ends[2];
    if (!open_errors(self, log_folder, err))
        return false;
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0)
        return fail_errno(err, ERR_SYSTEM, "creating the lifeline of %s", self->name);
    const member *owner = self->owner;
    spawn_request request = {owner->name, owner->command, NULL, &owner->flags, -1, self->errors, .lifeline = ends[1]};
    json_t *hello = json_build("{ss si si si si so}", "name", self->name, "rank", self->rank, "processes",
                               owner->processes, "generation", 0, "incarnation", 0, "ports",
                               wiring_describe(wires, owner, self->rank, &request.inherited));
    json_object_update(hello, (json_t *)shared);
    EACH (common, &owner->common_segment) {
        json_object_set_new(hello, "common_segment", json_integer(*common));
        PUSH(&request.inherited, *common);
    }
    self->alive = spawn(&request, &self->pid, err);
    close(ends[1]);
    self->line = (lifeline){.descriptor = ends[0]};
    lifeline_send(&self->line, message_new("hello", 0, hello));
    json_decref(hello);
    free(request.inherited.items);
    return self->alive;
}

bool crew_start(crew *self, const pipeline *line, const wiring *wires, const json_t *hello, const char *log_folder,
                error *err) {
    EACH (owner, &line->members) {
        if (json_get_flag(owner->description, "common_segment") && !wiring_add_segment(&owner->common_segment, err))
            return false;
        for (int rank = 0; member_lists(owner, "commands", json_get_text(hello, "command")) && rank < owner->processes;
             rank++) {
            PUSH(self, (process){text_copy(process_name(owner, rank).text), owner, .rank = rank});
            if (!start_process(&self->items[self->count - 1], wires, hello, log_folder, err))
                return false;
        }
    }
    return true;
}

void crew_tell_all(crew *self, json_t *message) {
    EACH (each, self)
        if (each->alive)
            lifeline_send(&each->line, message);
    json_decref(message);
}

void process_finish(process *self) {
    if (!self->alive || self->may_exit)
        return;
    json_t *message = message_new("finish", 0, NULL);
    lifeline_send(&self->line, message);
    json_decref(message);
    self->may_exit = true;
}

void process_kill(const process *self) {
    if (self->alive)
        kill(-self->pid, SIGKILL);
}

void crew_wait(crew *self, int descriptor, double seconds) {
    VECTOR(struct pollfd) watched = {0};
    PUSH(&watched, (struct pollfd){.fd = descriptor, .events = POLLIN});
    EACH (each, self)
        if (each->alive && !each->line.closed)
            PUSH(&watched, (struct pollfd){.fd = each->line.descriptor,
                                           .events = each->line.unsent.count ? POLLIN | POLLOUT : POLLIN});
    poll(watched.items, watched.count, (int)(seconds * 1000));
    free(watched.items);
    EACH (each, self)
        if (each->alive)
            lifeline_flush(&each->line);
}

process *crew_reap(crew *self) {
    EACH (each, self) {
        siginfo_t ended = {0};
        /* Until it is reaped, its id cannot go to another process, so the group is still ours to kill. */
        if (!each->alive || waitid(P_PID, (id_t)each->pid, &ended, WEXITED | WNOHANG | WNOWAIT) != 0 || !ended.si_pid)
            continue;
        process_kill(each);
        waitpid(each->pid, &each->exit_status, 0);
        each->alive = false;
        return each;
    }
    return NULL;
}

bool process_keeps_records(const process *self) {
    size_t index;
    const json_t *port;
    json_array_foreach (json_object_get(self->owner->description, "ports"), index, port)
        if (text_equal(json_get_text(port, "type"), "events") && text_equal(json_get_text(port, "direction"), "in"))
            return true;
    return false;
}
