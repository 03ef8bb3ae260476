#include "supervise.h"

#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/meter.h"
#include "formats/run_folder.h"
#include "identity.h"
#include "status.h"

static const double STATUS_SECONDS = 0.2, NOTICE_SECONDS = 5, FINISH_SECONDS = 60, FAILED_FINISH_SECONDS = 2;

typedef struct {
    pipeline *line;
    const char *command;
    bool is_run;
    wiring wires;
    crew processes;
    int signals;

    json_t *saved_identity;  /* of the checkpoint that the run resumes */
    json_t *length;          /* as it was written, before any stage resolved it */
    json_t *previous_status; /* stands again if this start is refused */
    json_t *pins;            /* that the stages have reported */
    bool going, stopping, failed;
    int interrupts;
    const member *ender; /* the stage that has said `end` */
    double deadline;     /* for those still alive, once the end has begun; else 0 */
    double status_time, notice_time;
    bool status_stale;
    meter bar;
    outcome *outcome;
    error *err;
} supervisor;

static void begin_end(supervisor *self, double seconds) {
    if (self->deadline == 0 || clock_seconds() + seconds < self->deadline)
        self->deadline = clock_seconds() + seconds;
}

/* Only the first cause counts. Loggers get a moment to write what they have. */
static void give_up(supervisor *self, const error *cause) {
    if (self->failed)
        return;
    self->failed = true;
    *self->err = *cause;
    EACH (each, &self->processes)
        if (!process_keeps_records(each))
            process_kill(each);
    begin_end(self, FAILED_FINISH_SECONDS);
}

static void check_identity(supervisor *self, bool complete) {
    error err;
    if (self->saved_identity && !identity_check(self->line, self->saved_identity, complete, &err))
        give_up(self, &err);
}

static void on_signal(supervisor *self, int number) {
    error err;
    if (number == SIGUSR1) {
        crew_tell_all(&self->processes, message_new("save", 0, NULL));
    } else if (!self->is_run || self->interrupts > 1) {
        error_set(&err, ERR_SYSTEM, "interrupted%s", self->is_run ? " again, so it stopped without saving" : "");
        give_up(self, &err);
    } else if (!self->stopping && self->deadline == 0) {
        self->stopping = true;
        if (self->going) {
            crew_tell_all(&self->processes, message_new("stop", 0, NULL));
            if (isatty(STDERR_FILENO))
                fputs("\r\033[Kgradpipe: stopping after this step; a second Ctrl-C stops without saving\n", stderr);
        } else { /* nothing has been trained, so nothing needs saving */
            self->outcome->kind = OUTCOME_STOPPED;
            begin_end(self, 0);
        }
    }
}

static bool write_pins(const supervisor *self, error *err) {
    return !json_object_size(self->pins) ||
           json_write_file(path_join(self->line->folder.text, RUN_PINS).text, self->pins, true, err);
}

static void on_all_ready(supervisor *self) {
    meter_clear(&self->bar);
    check_identity(self, true);
    if (self->failed || self->stopping)
        return;
    error err;
    if (self->is_run ? self->outcome->kind == OUTCOME_WAS_FINISHED : !text_equal(self->command, "eval")) {
        EACH (each, &self->processes)
            json_object_update(self->outcome->report, each->report);
        begin_end(self, FINISH_SECONDS);
    } else if (self->is_run && !(identity_write_manifest(self->line, &err) && write_pins(self, &err))) {
        give_up(self, &err);
    } else {
        self->going = true;
        self->status_time = 0;
        crew_tell_all(&self->processes, message_new("go", 0, json_build("{so}", "identity", identity_of(self->line))));
    }
}

/* ---- What stages say. A handler returns false if the message lacks a field. ---- */

static bool on_fact(supervisor *self, process *from, json_t *message) {
    if (!json_get_text(message, "name") || !json_object_get(message, "value"))
        return false;
    if (from->rank == 0)
        crew_tell_all(&self->processes, json_incref(message));
    return true;
}

static bool on_resolve(supervisor *self, process *from, json_t *message) {
    const char *key = json_get_text(message, "key");
    if (key && from->rank == 0 && json_get_text(message, "value"))
        json_object_set(from->owner->values, key, json_object_get(message, "value"));
    if (key && from->rank == 0 && json_get_text(message, "fingerprint"))
        json_object_set(from->owner->fingerprints, key, json_object_get(message, "fingerprint"));
    check_identity(self, false);
    return key != NULL;
}

static bool on_pin(supervisor *self, process *from, json_t *message) {
    (void)from;
    const char *name = json_get_text(message, "name"), *value = json_get_text(message, "value");
    if (!name || !value)
        return false;
    const char *known = json_get_text(self->pins, name);
    if (known && !text_equal(known, value)) {
        error err;
        error_set(&err, ERR_SYSTEM, "%s moved from %s to %s while the stages were starting; try again", name, known,
                  value);
        give_up(self, &err);
    }
    json_object_set_new(self->pins, name, json_string(value));
    return true;
}

static bool on_resume(supervisor *self, process *from, json_t *message) {
    (void)from;
    json_decref(self->saved_identity);
    self->saved_identity = json_incref(json_object_get(message, "identity"));
    self->outcome->step = message_step(message);
    if (json_get_flag(message, "finished") && !self->stopping)
        self->outcome->kind = OUTCOME_WAS_FINISHED;
    check_identity(self, false);
    return true;
}

static bool on_ready(supervisor *self, process *from, json_t *message) {
    bool all = !from->ready;
    from->ready = true;
    free(from->doing);
    from->doing = NULL;
    from->report = json_incref(json_object_get(message, "report"));
    EACH (each, &self->processes)
        all &= each->ready;
    if (all)
        on_all_ready(self);
    return true;
}

static bool on_progress(supervisor *self, process *from, json_t *message) {
    const char *doing = json_get_text(message, "doing");
    if (!doing)
        return false;
    free(from->doing);
    from->doing = text_copy(doing);
    self->outcome->step = MAX(self->outcome->step, message_step(message));
    if ((self->is_run && self->going) || from->rank > 0) /* from go on, the terminal is the logger's */
        return true;
    int64_t total_bytes = json_get_integer(message, "total_bytes", 0);
    if (total_bytes > 0)
        meter_draw(&self->bar, doing, json_get_integer(message, "done_bytes", 0), total_bytes);
    if (self->bar.shown) {
        self->notice_time = clock_seconds() + 1;
    } else if (clock_seconds() >= self->notice_time && isatty(STDERR_FILENO)) {
        text_print_line(stderr, "gradpipe: %s: %s", from->name, doing);
        self->notice_time = clock_seconds() + NOTICE_SECONDS;
    }
    return true;
}

static bool on_warning(supervisor *self, process *from, json_t *message) {
    meter_clear(&self->bar);
    const char *text = json_get_text(message, "message");
    if (text)
        text_print_line(stderr, "gradpipe: warning from %s: %s", from->name, text);
    return text != NULL;
}

static bool on_reported_signal(supervisor *self, process *from, json_t *message) {
    (void)from;
    on_signal(self, (int)json_get_integer(message, "number", SIGTERM));
    return true;
}

static bool on_end(supervisor *self, process *from, json_t *message) {
    from->may_exit = true;
    self->ender = from->owner;
    if (from->rank == 0) {
        self->outcome->kind =
            text_equal(json_get_text(message, "outcome"), "finished") ? OUTCOME_FINISHED : OUTCOME_STOPPED;
        self->outcome->step = message_step(message);
        json_object_update(self->outcome->report, json_object_get(message, "report"));
    }
    return true;
}

static bool on_fail(supervisor *self, process *from, json_t *message) {
    const char *cause = json_get_text(message, "cause"), *key = json_get_text(message, "key");
    if (!cause)
        return false;
    error err;
    error_set(&err, json_get_integer(message, "code", 0) == ERR_INPUT ? ERR_INPUT : ERR_SYSTEM, "%s", cause);
    if (key && *key)
        pipeline_locate_error(self->line, from->owner, key, &err);
    if (!key || !*key || text_starts(key, "run.")) /* any other key names its stage */
        error_prefix(&err, "%s", from->name);
    give_up(self, &err);
    return true;
}

static const struct {
    const char *type;
    bool (*handle)(supervisor *, process *, json_t *);
} handlers[] = {{"fact", on_fact},         {"resolve", on_resolve}, {"resume", on_resume},          {"ready", on_ready},
                {"progress", on_progress}, {"warning", on_warning}, {"signal", on_reported_signal}, {"end", on_end},
                {"fail", on_fail},         {"pin", on_pin}};

static void listen_to(supervisor *self, process *from) {
    for (bool ok = true; ok;) {
        json_t *message;
        error err;
        ok = lifeline_receive(&from->line, &message, &err);
        if (ok && !message)
            return;
        for (size_t i = 0; ok && !self->failed && i < COUNT(handlers); i++)
            if (message_is(message, handlers[i].type) && !handlers[i].handle(self, from, message))
                ok = fail(&err, ERR_SYSTEM, "its `%s` message lacks a field", handlers[i].type);
        json_decref(message);
        self->status_stale = true;
        if (!ok) {
            from->line.closed = true;
            err.kind = ERR_SYSTEM;
            error_prefix(&err, "%s broke the protocol", from->name);
            give_up(self, &err);
        }
    }
}

/* ---- The loop ---- */

static void on_exit_of(supervisor *self, process *ended) {
    listen_to(self, ended); /* its last words may name the cause */
    lifeline_close(&ended->line);
    self->status_stale = true;
    if ((ended->may_exit && ended->exit_status == 0) || (self->stopping && !self->going))
        return;
    char *end = spawn_describe_end(ended->exit_status, ended->errors, ended->errors_offset);
    error err;
    error_set(&err, ERR_SYSTEM, "%s %s", ended->name, end);
    free(end);
    give_up(self, &err);
}

/* Returns whether any process is still alive. */
static bool wind_down(supervisor *self) {
    bool ender_alive = false, senders_alive = false, any_alive = false;
    EACH (each, &self->processes) {
        ender_alive |= each->alive && each->owner == self->ender;
        senders_alive |= each->alive && !process_keeps_records(each);
        any_alive |= each->alive;
    }
    if (self->ender && !ender_alive)
        begin_end(self, FINISH_SECONDS);
    EACH (each, &self->processes) {
        if (self->deadline != 0 && !(senders_alive && process_keeps_records(each)))
            process_finish(each);
        if (self->deadline != 0 && clock_seconds() >= self->deadline)
            process_kill(each);
    }
    return any_alive;
}

static void publish_status(supervisor *self, const char *state) {
    json_t *length = NULL;
    if (!self->going)
        length = json_incref(json_object_get(self->previous_status, "finished_length"));
    else if (text_equal(state, "finished"))
        length = json_build("{sO so}", "written", self->length, "resolved", identity_length(self->line));
    json_t *status =
        status_build(state, self->outcome->step, &self->processes, length, self->failed ? self->err->text : NULL);
    status_write(self->line->folder.text, status);
    json_decref(status);
    json_decref(length);
    self->status_time = clock_seconds();
    self->status_stale = false;
}

static void watch(supervisor *self) {
    while (wind_down(self)) {
        if (self->is_run && self->status_stale && clock_seconds() - self->status_time >= STATUS_SECONDS)
            publish_status(self, self->going ? "running" : "starting");
        crew_wait(&self->processes, self->signals,
                  self->status_stale || self->deadline != 0 ? STATUS_SECONDS : NOTICE_SECONDS);
        for (struct signalfd_siginfo caught; read(self->signals, &caught, sizeof caught) > 0;) {
            self->interrupts += caught.ssi_signo == SIGINT;
            if (caught.ssi_signo != SIGCHLD)
                on_signal(self, (int)caught.ssi_signo);
        }
        EACH (each, &self->processes)
            if (each->alive && !each->line.closed)
                listen_to(self, each);
        for (process *ended; (ended = crew_reap(&self->processes));)
            on_exit_of(self, ended);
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
    return signalfd(-1, &caught, SFD_NONBLOCK | SFD_CLOEXEC);
}

/* `eval` has no folder of its own, and follows the run that it measures. */
static json_t *earlier_pins(const supervisor *self) {
    const char *model = manifest_value(&self->line->manifest, "run", "model");
    return run_pins(model && text_equal(self->command, "eval") ? path_expand(model).text : self->line->folder.text);
}

static json_t *shared_hello(const supervisor *self, const json_t *arguments, bool has_folder) {
    const json_t *finished = json_object_get(self->previous_status, "finished_length");
    bool was_finished = json_equal(json_object_get(finished, "written"), self->length) ||
                        json_equal(json_object_get(finished, "resolved"), self->length);
    json_t *facts = json_array();
    EACH (owner, &self->line->members)
        if (member_lists(owner, "commands", self->command))
            json_array_extend(facts, json_object_get(owner->description, "facts"));
    return json_build("{ss sO so so sb so}", "command", self->command, "arguments", arguments, "facts", facts, "folder",
                      json_text(has_folder ? self->line->folder.text : NULL), "was_finished", was_finished, "pins",
                      earlier_pins(self));
}

static bool claim_folder(const char *folder, const char *logs, error *err) {
    if (folder_make(folder, err) && run_folder_lock(folder, err) && folder_make(logs, err))
        return true;
    err->kind = ERR_INPUT;
    return false;
}

bool supervise(pipeline *line, const char *command, const json_t *arguments, outcome *out, error *err) {
    static supervisor self;
    *out = (outcome){.report = json_object()};
    self = (supervisor){line,
                        command,
                        text_equal(command, "run"),
                        .length = identity_length(line),
                        .pins = json_object(),
                        .notice_time = clock_seconds() + 1,
                        .outcome = out,
                        .err = err};
    const char *folder = line->folder.text;
    file_path logs = path_join(folder, "logs");
    if (!wiring_match(&self.wires, line, err) || (self.is_run && !claim_folder(folder, logs.text, err)))
        return false;
    bool has_folder = self.is_run || text_equal(command, "check");
    self.previous_status = has_folder ? status_read(folder) : NULL;
    self.signals = catch_signals();
    json_t *hello = shared_hello(&self, arguments, has_folder);
    error cause;
    if (!wiring_open(&self.wires, command, self.is_run ? folder : NULL, &cause) ||
        !crew_start(&self.processes, line, &self.wires, hello, self.is_run ? logs.text : NULL, &cause))
        give_up(&self, &cause);
    json_decref(hello);
    self.status_stale = true;
    watch(&self);
    meter_clear(&self.bar);
    wiring_close(&self.wires);
    if (self.is_run && !self.going && self.previous_status)
        status_write(folder, self.previous_status);
    else if (self.is_run)
        publish_status(&self, self.failed ? "failed" : out->kind == OUTCOME_STOPPED ? "stopped" : "finished");
    return !self.failed;
}
