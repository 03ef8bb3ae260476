/* gradpipe-logger: writes the run's records, and every view of them. */
#include "base/clock.h"
#include "base/pulse.h"
#include "stages/logger/console/display.h"
#include "stages/logger/console/tail.h"
#include "stages/logger/journal/journal.h"
#include "stages/logger/report/report.h"
#include "stages/logger/tensorboard/tensorboard.h"
#include "stages/logger/top/top.h"
#include "wire/events.h"

typedef struct {
    bool tensorboard, terminal;
} logger_settings;

static logger_settings settings;

#define AT(field) OPTION_AT(logger_settings, field)
static const option options[] = {
    {"tensorboard", AT(tensorboard), .fallback = "true", .resume = RESUME_FREE,
     .help = "Write event files for TensorBoard to tensorboard/ in the run folder."},
    {"terminal", AT(terminal), .fallback = "true", .resume = RESUME_FREE,
     .help = "Show the run's progress on standard output."},
    {0},
};

static const double RETRY_SECONDS = 0.5;
/* Charting a long run's past leaves the cores to the stages that are starting. */
static const double CHARTING_DELAY_SECONDS = 1;
/* Reading this much again costs less than a bookmark does. */
enum { BOOKMARK_SPACING_BYTES = 64 << 10 };

typedef struct {
    stage *stage;
    port *senders;
    journal journal;
    bool journal_is_open;
    rollback start;
    int64_t marked_bytes; /* of the journal, at this process's last bookmark */
    json_t *backlog;      /* `event` messages that are not yet written; one without `from` is the supervisor's */
    json_t *waiters;      /* `secure` messages that have no answer yet */
    size_t shown;         /* of the backlog, which is shown while the disk is failing */
    double retry_time;    /* 0 unless it is */
    error write_error;
    bool charts_on;
    tensorboard charts;
    display display;
} logger;

static int sender_named(const logger *self, const char *name) {
    for (int i = 0; i < self->senders->peer_count; i++)
        if (text_equal(self->senders->peers[i].name, name))
            return i;
    return -1;
}

static void answer(logger *self, const json_t *message, const char *type, json_t *fields) {
    const int sender = sender_named(self, json_get_text(message, "from"));
    json_object_set(fields, "sequence", json_object_get(message, "sequence"));
    json_object_set(fields, "incarnation", json_object_get(message, "incarnation"));
    if (sender >= 0)
        port_send(self->senders, sender, message_new(type, message_step(message), fields));
    else
        json_decref(fields);
}

static void show(logger *self, const json_t *record) {
    if (settings.terminal)
        display_show(&self->display, record);
}

/* Only on the terminal and in the log, since it is the disk that fails. */
static void complain(logger *self, const error *cause, const char *consequence) {
    json_t *record =
        json_build("{ss sf ss so}", "event", "warning", "time", clock_unix_seconds(), "stage", self->stage->name,
                   "message", json_text(path_format("%s; %s", cause->text, consequence).text));
    display_show(&self->display, record);
    text_print_line(stderr, "%s", json_get_text(record, "message"));
    json_decref(record);
}

static void stop_charts(logger *self, const error *err) {
    self->charts_on = false;
    complain(self, err, "TensorBoard's files stand still until the next start");
}

static void chart(logger *self, const json_t *record) {
    error err;
    if (self->charts_on && !tensorboard_append(&self->charts, record, &err))
        stop_charts(self, &err);
}

static bool charts_are_behind(const logger *self) {
    return self->charts_on && self->charts.behind;
}

static void chart_the_past(logger *self) {
    error err;
    pulse();
    if (!tensorboard_catch_up(&self->charts, &err))
        stop_charts(self, &err);
}

/* Nothing may follow the run's last record. */
static bool comes_too_late(const logger *self, const json_t *message) {
    const char *key;
    const json_t *last;
    json_object_foreach (self->journal.written, key, last)
        if (!json_object_get(message, "from") && text_equal(json_get_text(last, "once"), EVENT_LAST))
            return true;
    return false;
}

/* A rollback needs room for a copy of the file, so on a full disk even this has to wait. */
static bool open_journal(logger *self, error *err) {
    if (self->journal_is_open)
        return true;
    if (!journal_open(&self->journal, self->stage, self->start, err))
        return false;
    self->journal_is_open = true;
    error cause;
    if (self->charts_on && !tensorboard_open(&self->charts, self->stage->folder, &cause))
        stop_charts(self, &cause);
    return true;
}

/* Call it when the journal has just been synced. */
static void leave_bookmark(logger *self) {
    bookmark mark = {prefix_of(self->journal.path.text, self->journal.bytes),
                     .highest_step = self->journal.highest_step};
    error err;
    if (self->charts_on && !tensorboard_sync(&self->charts, &mark.charts, &err))
        stop_charts(self, &err);
    bookmarks_add(self->stage->folder, &mark);
    self->marked_bytes = self->journal.bytes;
}

static bool write_backlog(logger *self, error *err) {
    if (!open_journal(self, err))
        return false;
    for (const json_t *message; (message = json_array_get(self->backlog, 0)); json_array_remove(self->backlog, 0)) {
        const char *from = json_get_text(message, "from");
        bool fresh = false;
        if (!comes_too_late(self, message) &&
            !journal_append(&self->journal, from ? from : SUPERVISOR_SOURCE, message, &fresh, err))
            return false;
        if (fresh)
            chart(self, json_object_get(message, "record"));
        if (self->shown)
            self->shown--;
        else if (fresh)
            show(self, json_object_get(message, "record"));
        answer(self, message, "written", json_object());
    }
    return true;
}

static bool answer_waiters(logger *self, error *err) {
    for (size_t i = json_array_size(self->waiters); i-- > 0;) {
        const json_t *waiter = json_array_get(self->waiters, i);
        const char *source = json_get_text(waiter, "source");
        /* A source that is not wired to this logger owes it nothing. */
        if (sender_named(self, source) >= 0 && !journal_has(&self->journal, source, waiter))
            continue;
        if (!journal_sync(&self->journal, err))
            return false;
        answer(self, waiter, "secured", json_object());
        json_array_remove(self->waiters, i);
        if (self->journal.bytes - self->marked_bytes >= BOOKMARK_SPACING_BYTES)
            leave_bookmark(self);
    }
    return true;
}

/* While the disk fails, records are held and shown, and whoever asks is told why. */
static void work(logger *self) {
    if (clock_seconds() >= self->retry_time) {
        const bool ok = write_backlog(self, &self->write_error) && answer_waiters(self, &self->write_error);
        if (!ok && self->retry_time == 0)
            complain(self, &self->write_error, "the records are held until they can be written");
        self->retry_time = ok ? 0 : clock_seconds() + RETRY_SECONDS;
    }
    if (self->retry_time == 0)
        return;
    stage_progress(self->stage, 0, "%s", self->write_error.text);
    for (const json_t *held; (held = json_array_get(self->backlog, self->shown)); self->shown++) {
        show(self, json_object_get(held, "record"));
        answer(self, held, "blocked", json_build("{so}", "cause", json_text(self->write_error.text)));
    }
    for (const json_t *waiter; (waiter = json_array_get(self->waiters, 0)); json_array_remove(self->waiters, 0))
        answer(self, waiter, "blocked", json_build("{so}", "cause", json_text(self->write_error.text)));
}

/* Takes over the message. */
static void take(logger *self, json_t *message) {
    const char *text;
    int64_t number;
    if (message_is(message, "event"))
        message_take(message, "{sI sI s{ss sF}}", "incarnation", &number, "sequence", &number, "record", "event", &text,
                     "time", &(double){0});
    if (message_is(message, "secure"))
        message_take(message, "{ss sI sI}", "source", &text, "incarnation", &number, "sequence", &number);
    if (message_is(message, "event") || message_is(message, "secure") || !json_object_get(message, "from"))
        json_array_append(message_is(message, "secure") ? self->waiters : self->backlog, message);
    json_decref(message);
}

static bool run(stage *owner, error *err) {
    static logger self;
    self = (logger){owner,
                    stage_port(owner, "events"),
                    .backlog = json_array(),
                    .waiters = json_array(),
                    .charts_on = settings.tensorboard,
                    .display = display_new()};
    const json_t *start = stage_fact(owner, "start");
    const bool resumes = json_get_text(start, "checkpoint") && !json_get_flag(start, "branch");
    stage_ready(owner, NULL);
    self.display.view.steps = json_get_integer(stage_fact(owner, "data"), "steps", 0);
    self.start = (rollback){resumes ? json_get_integer(start, "step", 0) : -1, self.display.view.steps};
    const double charting_time = clock_seconds() + CHARTING_DELAY_SECONDS;
    work(&self);
    for (;;) {
        json_t *message = stage_take_order(owner);
        if (message || (message = port_receive(self.senders, NULL)))
            take(&self, message);
        else if (charts_are_behind(&self) && (owner->finishing || clock_seconds() > charting_time))
            chart_the_past(&self), stage_attend(owner);
        else if (owner->finishing)
            break;
        else
            stage_wait(owner, self.senders, -1, self.retry_time != 0 || charts_are_behind(&self) ? RETRY_SECONDS : -1);
        work(&self);
    }
    display_close(&self.display);
    if (!write_backlog(&self, err) || !journal_sync(&self.journal, err))
        return false;
    leave_bookmark(&self);
    return true;
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "logger",
        .summary = "Writes every stage's records to metrics.jsonl and for TensorBoard, and shows the run's progress.",
        .options = (const option_group[]){{options, &settings}, {0}},
        .ports = (const port_spec[]){{"events", PORT_IN, .serves = true, .many = true}, {0}},
        .commands = "run",
        .orders = "record",
        .restarts_in_place = true,
        .keeps_record = true,
        .tools = (const stage_tool[]){{"tail", tail_main}, {"top", top_main}, {"report", report_main}, {0}},
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
