/* gradpipe-logger: the record of the run, and every view of it. */
#include "display.h"
#include "journal.h"
#include "report.h"
#include "tail.h"
#include "tensorboard.h"
#include "top.h"
#include "wire/stage.h"

typedef struct {
    bool tensorboard;
} logger_settings;

static logger_settings settings;

#define AT(field) OPTION_AT(logger_settings, field)
static const option options[] = {
    {"tensorboard", AT(tensorboard), .fallback = "true", .resume = RESUME_FREE,
     .help = "Write event files for TensorBoard to tensorboard/ in the run folder."},
    {0},
};

/* How far one sender's records are written. */
typedef struct {
    int64_t incarnation, sequence;
} progress;

/* A stage that waits until another's records are on disk. */
typedef struct {
    int asker, source;
    progress until;
} waiter;

typedef struct {
    port *senders;
    progress *written; /* by sender */
    VECTOR(waiter) waiters;
    journal journal;
    tensorboard charts;
    display display;
} logger;

static bool has_reached(progress written, progress wanted) {
    return written.incarnation > wanted.incarnation ||
           (written.incarnation == wanted.incarnation && written.sequence >= wanted.sequence);
}

static bool take_event(logger *self, int sender, const json_t *message, error *err) {
    progress this;
    json_t *record;
    const char *event;
    message_take(message, "{sI sI so}", "incarnation", &this.incarnation, "sequence", &this.sequence, "record",
                 &record);
    message_take(message, "{s{ss sF}}", "record", "event", &event, "time", &(double){0});
    if (!has_reached(self->written[sender], this)) {
        if (!journal_append(&self->journal, record, err) ||
            (settings.tensorboard && !tensorboard_append(&self->charts, record, err)))
            return false;
        self->written[sender] = this;
        display_show(&self->display, record);
    }
    port_send(
        self->senders, sender,
        message_new("written", message_step(message), json_build("{sI}", "sequence", self->written[sender].sequence)));
    return true;
}

static void take_waiter(logger *self, int asker, const json_t *message) {
    waiter added = {.asker = asker};
    const char *source;
    message_take(message, "{ss sI sI}", "source", &source, "incarnation", &added.until.incarnation, "sequence",
                 &added.until.sequence);
    while (!text_equal(self->senders->peers[added.source].name, source))
        if (++added.source == self->senders->peer_count) { /* it is not wired to this logger, so nothing is owed */
            added = (waiter){.asker = asker};
            break;
        }
    PUSH(&self->waiters, added);
}

static bool answer_waiters(logger *self, error *err) {
    for (size_t i = self->waiters.count; i-- > 0;) {
        waiter *each = &self->waiters.items[i];
        if (!has_reached(self->written[each->source], each->until))
            continue;
        if (!journal_sync(&self->journal, err))
            return false;
        port_send(self->senders, each->asker, message_new("secured", 0, NULL));
        *each = self->waiters.items[--self->waiters.count];
    }
    return true;
}

static bool run(stage *owner, error *err) {
    static logger self;
    self.senders = stage_port(owner, "events");
    self.written = NEW_ARRAY(progress, self.senders->peer_count);
    self.display = display_new();
    const json_t *start = stage_fact(owner, "start");
    bool resumes = json_get_text(start, "checkpoint") && !json_get_flag(start, "branch");
    stage_ready(owner, NULL);
    bool ok = journal_open(&self.journal, owner->folder, resumes ? json_get_integer(start, "step", 0) : -1, err) &&
              (!settings.tensorboard || tensorboard_open(&self.charts, owner->folder, err));
    int sender;
    for (json_t *message; ok && (message = stage_receive(owner, self.senders, &sender)); json_decref(message)) {
        if (message_is(message, "secure"))
            take_waiter(&self, sender, message);
        ok = (!message_is(message, "event") || take_event(&self, sender, message, err)) && answer_waiters(&self, err);
    }
    display_close(&self.display);
    return ok && journal_sync(&self.journal, err);
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "logger",
        .summary = "Writes every stage's records to metrics.jsonl and for TensorBoard, and shows the run's progress.",
        .options = (const option_group[]){{options, &settings}, {0}},
        .ports = (const port_spec[]){{"events", PORT_IN, .serves = true, .many = true}, {0}},
        .commands = "run",
        .tools = (const stage_tool[]){{"tail", tail_main}, {"top", top_main}, {"report", report_main}, {0}},
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
