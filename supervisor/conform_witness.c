#include "base/file.h"
#include "conform.h"
#include "wire/stage.h"

typedef struct {
    int peer;
    json_t *answer;
} held_answer;

static bool write_line(FILE *to, const json_t *record, error *err) {
    return (json_dumpf(record, to, JSON_COMPACT) == 0 && fputc('\n', to) != EOF && fflush(to) == 0) ||
           fail_errno(err, ERR_SYSTEM, "writing what the run said");
}

static json_t *answer_to(const json_t *message, const char *type) {
    return message_new(type, 0,
                       json_build("{sO* sO*}", "sequence", json_object_get(message, "sequence"), "incarnation",
                                  json_object_get(message, "incarnation")));
}

/* No checkpoint is committed until `secure` is answered, and the trainers cannot go far past an unfinished one. */
static bool serve(stage *self, FILE *seen, error *err) {
    port *senders = stage_port(self, "events");
    const file_path gate = path_format("%s.open", self->folder);
    VECTOR(held_answer) held = {0};
    int64_t step = 0, answered = 0;
    bool ok = true;
    while (ok && !self->finishing) {
        int peer;
        for (json_t *message; ok && (message = port_receive(senders, &peer)); json_decref(message)) {
            const json_t *record = json_object_get(message, "record");
            step = MAX(step, json_get_integer(record, "step", 0));
            if (message_is(message, "secure"))
                PUSH(&held, (held_answer){peer, answer_to(message, "secured")});
            if (message_is(message, "event") && (ok = write_line(seen, record, err)))
                port_send(senders, peer, answer_to(message, "written"));
        }
        if (step < CONFORM_HELD_STEP || !answered || self->stop_requested || path_exists(gate.text)) {
            EACH (each, &held)
                port_send(senders, each->peer, each->answer);
            answered += (int64_t)held.count;
            held.count = 0;
        }
        stage_wait(self, senders, -1, held.count ? 0.01 : -1);
    }
    free(held.items);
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

int conform_witness_main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "witness",
        .summary = "Watches a run for `gradpipe conform`.",
        .options = (const option_group[]){{0}},
        .ports = (const port_spec[]){{"events", PORT_IN, .serves = true, .many = true}, {0}},
        .commands = "run",
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
