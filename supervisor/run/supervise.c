/* The supervisor's loop, from taking the run folder to the last status, and the ways in which a run is ended. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/system/frame.h"
#include "formats/run/run_folder.h"
#include "status.h"
#include "supervisor.h"
#include "supervisor/hosts/hosts.h"
#include "supervisor/manifest/identity.h"

static const double STATUS_SECONDS = 0.2, TICK_SECONDS = 0.2, HURRIED_TICK_SECONDS = 0.01;

void supervisor_begin_end(supervisor *self, double seconds) {
    if (self->deadline == 0 || self->now + seconds < self->deadline)
        self->deadline = self->now + seconds;
}

/* Loggers get a moment to write what they have. */
void supervisor_fail(supervisor *self, const error *cause) {
    if (self->failed)
        return;
    if (self->swap.phase == SWAP_RESTARTING && self->swap.installed && swap_abandon(self, cause)) {
        recovery_roll_back(self, 0);
        return;
    }
    self->failed = true;
    *self->err = *cause;
    rescue_begin(self);
    EACH (each, &self->processes)
        if (!process_is_logger(*each) && !(*each)->spared)
            process_kill(*each);
    supervisor_begin_end(self, FAILED_FINISH_SECONDS);
}

void supervisor_notice(supervisor *self, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    meter_clear(&self->bar);
    if (self->going && isatty(STDERR_FILENO))
        fputs("\r\033[K", stderr);
    frame_print_line(stderr, INK_PLAIN, path_format("gradpipe: %s", text).text, "  ");
}

/* No step is lost before the run's first go, nor in a swap, which has just saved. */
void supervisor_forgo_save(supervisor *self) {
    self->outcome->kind = OUTCOME_STOPPED;
    self->outcome->unsaved = self->identity && self->swap.phase != SWAP_RESTARTING && !self->rescue.has_saved;
}

void supervisor_stop(supervisor *self, const char *by) {
    if (self->stopping || self->concluded || self->failed)
        return;
    self->stopping = true;
    self->outcome->stopped_by = by;
    if (self->going && !self->rolling_back) {
        processes_tell_all(&self->processes, message_new("stop", 0, NULL));
        if (isatty(STDERR_FILENO))
            supervisor_notice(self, "stopping after this step; a second Ctrl-C stops without saving");
    } else { /* there is nothing that could be saved */
        supervisor_forgo_save(self);
        supervisor_begin_end(self, self->rolling_back ? FINISH_SECONDS : 0);
    }
}

void supervisor_on_signal(supervisor *self, int number) {
    if (number == SIGUSR1 && hosts_follows(self)) {
        control_order(self, "save");
    } else if (number == SIGUSR1) {
        processes_tell_all(&self->processes, message_new("save", 0, NULL));
    } else if (!self->is_run || self->interrupts > 1) {
        error err;
        error_set(&err, ERR_SYSTEM, "interrupted%s", self->is_run ? " again, so it stopped without saving" : "");
        swap_abandon(self, &err);
        supervisor_fail(self, &err);
        rescue_end(self);
    } else {
        supervisor_stop(self, "a signal");
    }
}

void supervisor_record(supervisor *self, const char *event, json_t *fields) {
    json_t *record = json_build("{ss sf}", "event", event, "time", clock_unix_seconds());
    json_object_update_new(record, fields);
    json_t *message =
        message_new("record", json_get_integer(record, "step", 0),
                    json_build("{sI so}", "sequence", (int64_t)json_array_size(self->records) + 1, "record", record));
    json_array_append_new(self->records, message);
    EACH (each, &self->processes)
        if ((*each)->going && !(*each)->may_exit && process_is_logger(*each))
            process_tell(*each, json_incref(message));
}

/* ---- The loop ---- */

/* Returns whether any process is still alive. */
static bool wind_down(supervisor *self) {
    bool ender_alive = false, senders_alive = false, any_alive = false;
    EACH (each, &self->processes) {
        ender_alive |= (*each)->alive && (*each)->owner == self->ender;
        senders_alive |= (*each)->alive && !process_is_logger(*each);
        any_alive |= (*each)->alive;
    }
    if (self->ender && !ender_alive)
        supervisor_begin_end(self, FINISH_SECONDS);
    EACH (at, &self->processes) {
        process *each = *at;
        if (each->spared)
            continue;
        if (self->deadline != 0 && !(senders_alive && process_is_logger(each)))
            process_finish(each);
        if ((self->deadline != 0 && self->now >= self->deadline) || (each->dismissed && self->now >= each->leave_time))
            process_kill(each);
    }
    return any_alive;
}

/* As under checkpointer.at_end = false. The next start must not take that final/ for the result of this length. */
static bool has_earlier_final(const supervisor *self) {
    return run_final_step(self->line->folder.text, self->outcome->step) < self->outcome->step;
}

static void write_status(supervisor *self, const char *state) {
    json_t *status = status_build(state, self->outcome->step, &self->processes, self->restarts), *length = NULL;
    if (!self->identity)
        length = json_incref(json_object_get(self->previous_status, "finished_length"));
    else if (text_equal(state, "finished") && !has_earlier_final(self))
        length = json_build("{sO so}", "written", self->length, "resolved", identity_length(self->line));
    json_object_update_new(
        status, json_build("{sI sI so so* so*}", "generation", self->generation, "restarts", self->budget.total,
                           "control", json_text(path_join(self->sockets.text, "control").text), "finished_length",
                           length, "cause", self->failed ? json_text(self->err->text) : NULL));
    json_object_update_new(status, json_build("{so*}", "hosts", hosts_describe(self)));
    status_write(self->home.text, status);
    json_decref(status);
    self->status_time = self->now;
    self->status_stale = false;
}

void supervisor_publish_status(supervisor *self) {
    if (self->is_run)
        write_status(self, !self->identity ? "starting" : self->paused && self->going ? "paused" : "running");
}

/* A wait that lasts much longer than was asked for means that this process was stopped, or the machine was. */
static void wait_for_news(supervisor *self) {
    bool hurried = self->rolling_back;
    EACH (each, &self->processes)
        hurried |= (*each)->replaced;
    descriptor_list others = {0};
    PUSH(&others, self->signals);
    control_add_descriptors(self, &others);
    const double seconds = hosts_prepare_wait(self, &others, hurried ? HURRIED_TICK_SECONDS : TICK_SECONDS);
    const double before = clock_seconds();
    processes_wait(&self->processes, &others, seconds);
    self->now += MIN(clock_seconds() - before, 1.5 * TICK_SECONDS);
    free(others.items);
}

static bool goes_on(supervisor *self) {
    if (wind_down(self))
        return true;
    if (self->failed || !self->rolling_back)
        return self->deadline == 0;
    if (self->stopping)
        return false;
    if (self->now >= self->start_time && hosts_agree_to_start(self))
        generation_start(self);
    return true;
}

static void watch(supervisor *self) {
    while (goes_on(self)) {
        if (self->status_stale && self->now - self->status_time >= STATUS_SECONDS)
            supervisor_publish_status(self);
        wait_for_news(self);
        bool any_ended = false;
        for (struct signalfd_siginfo caught; read(self->signals, &caught, sizeof caught) > 0;) {
            self->interrupts += caught.ssi_signo == SIGINT;
            any_ended |= caught.ssi_signo == SIGCHLD;
            if (caught.ssi_signo != SIGCHLD)
                supervisor_on_signal(self, (int)caught.ssi_signo);
        }
        /* Deaths first, since what the others say may only be their consequence. */
        for (process *ended; any_ended && (ended = processes_reap(&self->processes));)
            recovery_on_exit(self, ended);
        for (size_t i = 0; i < self->processes.count; i++)
            if (self->processes.items[i]->alive && !self->processes.items[i]->line.closed)
                handle_lifeline(self, self->processes.items[i]);
        liveness_attend(self);
        rescue_attend(self);
        recovery_attend(self);
        control_attend(self);
        swap_attend(self);
        finishing_attend(self);
        hosts_attend(self);
    }
}

static int catch_signals(void) {
    static const int numbers[] = {SIGCHLD, SIGTERM, SIGINT, SIGUSR1};
    sigset_t caught;
    sigemptyset(&caught);
    for (size_t i = 0; i < COUNT(numbers); i++)
        sigaddset(&caught, numbers[i]);
    struct sigaction hangup;
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN) /* as it is under nohup */
        sigaddset(&caught, SIGHUP);
    sigprocmask(SIG_BLOCK, &caught, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    return signalfd(-1, &caught, SFD_NONBLOCK | SFD_CLOEXEC);
}

static bool check_not_suspect(const char *run_folder, error *err) {
    const file_path path = path_join(run_folder, RUN_SUSPECT);
    return !path_exists(path.text) || fail(err, ERR_INPUT,
                                           "this run's steps may be wrong, as %s says. To start afresh, set another "
                                           "run.dir; to go on from them all the same, delete that file",
                                           path.text);
}

static bool claim_folder(const char *folder, const char *logs, error *err) {
    if (folder_make(folder, err) && run_folder_lock(folder, err) && run_keep_users_files(folder, err) &&
        folder_make(logs, err))
        return true;
    err->kind = ERR_INPUT;
    return false;
}

bool supervise(pipeline *line, const char *command, const json_t *arguments, outcome *out, error *err) {
    static supervisor self;
    const char *folder = self.home.text;
    *out = (outcome){.report = json_object()};
    self = (supervisor){line,
                        command,
                        arguments,
                        text_equal(command, "run"),
                        .has_folder = text_equal(command, "run") || text_equal(command, "check"),
                        .now = 1,
                        .length = identity_length(line),
                        .kept = json_object(),
                        .restarts = json_object(),
                        .records = json_array(),
                        .budget = {.most = line->settings.max_restarts},
                        .outcome = out,
                        .err = err,
                        .facts = json_object(),
                        .pins = json_object(),
                        .listener = -1,
                        .notice_time = 2};
    if (!wiring_match(&self.wires, line, err) || !hosts_prepare(&self, err) ||
        (self.is_run && !(check_not_suspect(line->folder.text, err) && claim_folder(folder, self.logs.text, err))))
        return false;
    self.previous_status = self.has_folder ? status_read(folder) : NULL;
    if (self.is_run)
        run_sweep_own_files(folder);
    if (self.is_run && self.place.rank == 0)
        run_sweep_origins(folder);
    self.signals = catch_signals();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    error cause;
    if (!socket_folder_make(self.is_run ? folder : NULL, &self.sockets, &cause) ||
        (self.is_run && !control_open(&self, &cause)) || !hosts_open(&self, &cause))
        supervisor_fail(&self, &cause);
    else if (!self.group)
        generation_start(&self);
    watch(&self);
    meter_clear(&self.bar);
    wiring_close(&self.wires);
    if (*self.sockets.text)
        folder_remove(self.sockets.text);
    if (self.is_run && self.place.rank == 0 && !self.identity)
        run_sweep_origins(folder);
    if (self.is_run && !self.identity && self.previous_status)
        status_write(folder, self.previous_status);
    else if (self.is_run)
        write_status(&self, self.failed ? "failed" : out->kind == OUTCOME_STOPPED ? "stopped" : "finished");
    control_close(&self);
    hosts_close(&self);
    return !self.failed;
}
