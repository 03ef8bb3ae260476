/* A stage: a logger that rings when the loss is low. */
#include "wire/events.h"

typedef struct {
    double below;
} bell_settings;

static bell_settings settings;

static const option options[] = {
    {"below", OPTION_AT(bell_settings, below), .fallback = "1", .resume = RESUME_FREE, .help = "The loss to ring at."},
    {0},
};

static bool run(stage *self, error *err) {
    (void)err;
    port *senders = stage_port(self, "events");
    stage_ready(self, NULL);
    int peer;
    for (json_t *message; (message = stage_receive(self, senders, &peer)); json_decref(message)) {
        if (json_get_figure(json_object_get(message, "record"), "loss") < settings.below)
            fputs("\a", stdout), fflush(stdout);
        if (message_is(message, "event") || message_is(message, "secure"))
            port_send(senders, peer, events_answer(message));
    }
    return true;
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "bell",
        .summary = "Rings when the loss is low.",
        .options = (const option_group[]){{options, &settings}, {0}},
        .ports = (const port_spec[]){{"events", PORT_IN, .serves = true, .many = true}, {0}},
        .commands = "run",
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
