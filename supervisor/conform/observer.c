/* The observer of `gradpipe conform`: a second logger, through which the checks see a run whatever its own logger does.
 */
#include "base/file.h"
#include "conform.h"
#include "wire/events.h"

static bool write_line(FILE *to, const json_t *record, error *err) {
    return (json_dumpf(record, to, JSON_COMPACT) == 0 && fputc('\n', to) != EOF && fflush(to) == 0) ||
           fail_errno(err, ERR_SYSTEM, "writing what the run said");
}

static bool serve(stage *self, FILE *seen, error *err) {
    port *senders = stage_port(self, "events");
    bool ok = true;
    int peer;
    for (json_t *message; ok && (message = stage_receive(self, senders, &peer)); json_decref(message)) {
        if (message_is(message, "event"))
            ok = write_line(seen, json_object_get(message, "record"), err);
        if (message_is(message, "event") || message_is(message, "secure"))
            port_send(senders, peer, events_answer(message));
    }
    return ok;
}

static bool run(stage *self, error *err) {
    stage_ready(self, NULL);
    FILE *seen = fopen(path_format("%s.seen", self->folder).text, "ae");
    if (!seen)
        return fail_errno(err, ERR_SYSTEM, "opening %s.seen", self->folder);
    json_t *facts = json_build("{ss sO}", "event", "facts", "facts", self->facts);
    bool ok = write_line(seen, facts, err) && serve(self, seen, err);
    json_decref(facts);
    fclose(seen);
    return ok;
}

int conform_observer_main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "observer",
        .summary = "Watches a run for `gradpipe conform`.",
        .options = (const option_group[]){{0}},
        .ports = (const port_spec[]){{"events", PORT_IN, .serves = true, .many = true}, {0}},
        .commands = "run",
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
