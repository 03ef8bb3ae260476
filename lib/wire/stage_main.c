/* How a stage's program starts: as a tool, to describe or check itself, or as part of a pipeline. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "base/system/output.h"
#include "wire/events.h"
#include "wire/heartbeat.h"
#include "wire/stage.h"

static json_t *word_list(const char *words) {
    json_t *list = json_array();
    text_list pieces = words ? text_split(words, '|') : (text_list){0};
    EACH (piece, &pieces)
        json_array_append_new(list, json_string(*piece));
    text_list_free(&pieces);
    return list;
}

static int answer(json_t *value, int status) {
    json_print(value);
    json_decref(value);
    return status;
}

static json_t *describe(const stage_spec *spec) {
    json_t *ports = json_array();
    for (const port_spec *each = spec->ports; each->type; each++)
        json_array_append_new(ports, port_describe(each));
    json_t *description =
        json_build("{si ss sb sb so so so so}", "protocol", PROTOCOL_VERSION, "summary", spec->summary, "ranked",
                   spec->ranked, "common_segment", spec->common_segment, "options", options_describe(spec->options),
                   "ports", ports, "commands", word_list(spec->commands), "facts", word_list(spec->facts));
    json_object_update_new(description, json_build("{so sb sb sb sb}", "orders", word_list(spec->orders), "heartbeat",
                                                   true, "redials", true, "restarts_in_place", spec->restarts_in_place,
                                                   "spans_hosts", spec->spans_hosts));
    json_object_set_new(description, "dials_added", json_true());
    json_object_set_new(description, "keeps_record", json_boolean(spec->keeps_record));
    return description;
}

static int print_help(const stage_spec *spec) {
    printf("usage: gradpipe-%s [--describe | --check] [options]\n\n%s\n"
           "`gradpipe run` starts it, and turns the keys of a manifest's [%s] and [run] into these options.\n\n",
           spec->name, spec->summary, spec->name);
    options_print_help(spec->options);
    return 0;
}

/* Schedulers signal every process of a job, so a stage only reports these; the supervisor decides. */
static int catch_signals(void) {
    sigset_t caught;
    sigemptyset(&caught);
    sigaddset(&caught, SIGTERM);
    sigaddset(&caught, SIGINT);
    sigaddset(&caught, SIGUSR1);
    sigprocmask(SIG_BLOCK, &caught, NULL);
    signal(SIGPIPE, SIG_IGN);
    signal(SIGXFSZ, SIG_IGN);
    signal(SIGTTOU, SIG_IGN);
    int descriptor = signalfd(-1, &caught, SFD_NONBLOCK | SFD_CLOEXEC);
    CHECK(descriptor >= 0);
    return descriptor;
}

static const json_t *port_wiring(const json_t *hello, const port_spec *spec) {
    size_t index;
    const json_t *wiring;
    json_array_foreach (json_object_get(hello, "ports"), index, wiring)
        if (text_equal(json_get_text(wiring, "type"), spec->type) &&
            text_equal(json_get_text(wiring, "direction"), port_direction_name(spec->direction)))
            return wiring;
    return NULL;
}

static void join_pipeline(stage *self) {
    while (!self->hello)
        stage_wait(self, NULL, -1, -1);
    message_take(self->hello, "{ss si si ss so sI}", "name", &self->name, "rank", &self->rank, "processes",
                 &self->processes, "command", &self->command, "arguments", &self->arguments, "generation",
                 &self->generation);
    self->host_rank = (int)json_get_integer(json_object_get(self->hello, "hosts"), "rank", 0);
    self->hosts = (int)json_get_integer(json_object_get(self->hello, "hosts"), "count", 1);
    self->shards_across = json_get_flag(json_object_get(self->hello, "hosts"), "shard_across");
    self->folder = json_get_text(self->hello, "folder");
    self->common = (segment){.descriptor = (int)json_get_integer(self->hello, "common_segment", -1)};
    self->was_finished = json_get_flag(self->hello, "was_finished");
    self->restarted = json_get_flag(self->hello, "restarted");
    self->kept = json_object_get(self->hello, "kept");
    size_t count = 0;
    while (self->spec->ports[count].type)
        count++;
    self->ports = NEW_ARRAY(port, count);
    void *context = zmq_ctx_new();
    for (size_t i = 0; i < count; i++) {
        const port_spec *spec = &self->spec->ports[i];
        port_open(&self->ports[i], context, port_wiring(self->hello, spec), self->name, self->generation);
        if (text_equal(spec->type, "events") && spec->direction == PORT_OUT)
            self->events = event_sender_new(&self->ports[i], json_get_integer(self->hello, "incarnation", 0));
    }
    heartbeat_start(self, json_get_figure(self->hello, "heartbeat_seconds"));
    stage_attend(self);
}

static _Noreturn void run(const stage_spec *spec, const json_t *values) {
    stage self = {.spec = spec,
                  .options = spec->options,
                  .values = values,
                  .line = {.descriptor = LIFELINE_DESCRIPTOR},
                  .signals = catch_signals(),
                  .telling = PTHREAD_MUTEX_INITIALIZER,
                  .facts = json_object(),
                  .orders = json_array()};
    fcntl(LIFELINE_DESCRIPTOR, F_SETFD, FD_CLOEXEC);
    join_pipeline(&self);
    error err;
    if (!spec->run(&self, &err))
        stage_fail(&self, &err);
    events_flush(&self, -1);
    fflush(stdout);
    _exit(0); /* whatever mattered has been acknowledged, so there is nothing to wind down */
}

int stage_main(int argc, char **argv, const stage_spec *spec) {
    const char *first = argc > 1 ? argv[1] : "";
    for (const stage_tool *tool = spec->tools; tool && tool->name; tool++)
        if (text_equal(first, tool->name))
            return output_exit_code("gradpipe", tool->main(argc - 1, argv + 1));
    if (text_equal(first, "--help"))
        return print_help(spec);
    if (text_equal(first, "--describe"))
        return answer(describe(spec), 0);

    int checking = text_equal(first, "--check");
    int64_t processes = 1;
    json_t *values = NULL;
    error err;
    bool ok = options_parse(spec->options, argc - 1 - checking, argv + 1 + checking, NULL, &values, &err) &&
              (!spec->check || spec->check(&processes, &err));
    if (checking && ok)
        return answer(json_build("{sI so}", "processes", processes, "values", values), 0);
    if (checking) {
        json_decref(values);
        return answer(json_build("{ss so}", "key", err.key, "cause", json_text(err.text)), ERR_INPUT);
    }
    if (ok && getenv("GRADPIPE_LIFELINE"))
        run(spec, values);
    json_decref(values);
    if (ok)
        error_set(&err, ERR_INPUT, "this program is one stage of a pipeline; start it with `gradpipe run`");
    else if (err.key[0])
        error_prefix(&err, "--%s", err.key);
    return error_print(spec->name, &err);
}
