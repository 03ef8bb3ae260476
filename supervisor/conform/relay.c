/* The relay of `gradpipe conform`, which conform.h describes: it starts the stage, and passes its messages on. */
#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "conform.h"
#include "formats/run/run_folder.h"
#include "wire/lifeline.h"
#include "wire/port.h"

static const double NAP_SECONDS = 0.01, HEARTBEAT_SECONDS = 0.1, SHORTEST_HOLD_SECONDS = 0.2, LONGEST_HOLD_SECONDS = 3;

/* In the middle of an edge: those who dial reach `front`, and each has a dialler here that speaks in its name. */
typedef struct {
    port front;
    port *backs;
    json_t *held; /* by the gate, in order */
} proxy;

typedef enum { RELAY_NOISE, RELAY_PROBE, RELAY_GATE } relay_mode;

typedef struct {
    relay_mode mode;
    json_t *hello;
    void *context;
    lifeline supervisor, stage;
    pid_t pid;
    bool exited;
    int status;
    VECTOR(proxy) proxies;
    file_path run_folder, decoy; /* a probed stage is told that the second is the first */
} relay;

static _Noreturn void become_stage(int argc, char **argv) {
    const char *command =
        argc > 1 && text_equal(argv[1], "gate-shipped") ? "gradpipe-trainer" : getenv(CONFORM_COMMAND);
    text_list words = {0};
    PUSH(&words, text_copy("sh"));
    PUSH(&words, text_copy("-c"));
    PUSH(&words, text_format("%s \"$@\"", command ? command : "false"));
    for (int i = 1; i < argc; i++)
        PUSH(&words, argv[i]);
    PUSH(&words, NULL);
    execv("/bin/sh", words.items);
    die("cannot run /bin/sh");
}

static json_t *noise(void) {
    return message_new("from_a_later_release", 0, NULL);
}

static json_t *with_noise(json_t *message) {
    json_object_set_new(message, "from_a_later_release", json_build("{s[is]}", "list", 1, "text"));
    return message;
}

static void pass_on(lifeline *to, json_t *message) {
    lifeline_send(to, message);
    json_decref(message);
}

static void add_proxy(relay *self, const char *front, json_t *peers, const char *back) {
    int64_t generation = json_get_integer(self->hello, "generation", 0);
    json_t *serving = json_build("{ss sO}", "bind", front, "peers", peers);
    json_t *dialling = json_build("{s[{ss ss}]}", "peers", "name", "the relay's peer", "connect", back);
    proxy added = {.backs = NEW_ARRAY(port, json_array_size(peers)), .held = json_array()};
    port_open(&added.front, self->context, serving, "", generation);
    for (int i = 0; i < added.front.peer_count; i++)
        port_open(&added.backs[i], self->context, dialling, added.front.peers[i].name, generation);
    json_decref(serving);
    json_decref(dialling);
    PUSH(&self->proxies, added);
}

static void proxy_server(relay *self, json_t *wiring) {
    const file_path inner = path_format("%s-inner", json_get_text(wiring, "bind"));
    add_proxy(self, json_get_text(wiring, "bind"), json_object_get(wiring, "peers"), inner.text);
    json_object_set_new(wiring, "bind", json_text(inner.text));
}

/* `dialled` is the loader's entry in the hello, or a `redial`, which leaves the last proxy behind. */
static void proxy_loader(relay *self, json_t *dialled) {
    const char *name = json_get_text(self->hello, "name"), *endpoint = json_get_text(dialled, "connect");
    const file_path inner = path_format("%s-gate%" PRId64, endpoint, json_get_integer(self->hello, "rank", 0));
    json_t *peers = json_build("[{ss}]", "name", name);
    self->proxies.count = 0;
    add_proxy(self, inner.text, peers, endpoint);
    json_decref(peers);
    json_object_set_new(dialled, "connect", json_text(inner.text));
}

static void alter_hello(relay *self, json_t *hello) {
    self->hello = json_incref(hello);
    self->run_folder = path_format("%s", json_get_text(hello, "folder"));
    if (self->mode == RELAY_PROBE) {
        self->decoy = path_format("%s.decoy", self->run_folder.text);
        folder_make(self->decoy.text, &(error){0});
        json_object_update_new(hello, json_build("{so sf}", "folder", json_text(self->decoy.text), "heartbeat_seconds",
                                                 HEARTBEAT_SECONDS));
    }
    size_t index;
    json_t *wiring;
    json_array_foreach (json_object_get(hello, "ports"), index, wiring) {
        if (self->mode == RELAY_NOISE && json_get_text(wiring, "bind"))
            proxy_server(self, wiring);
        if (self->mode == RELAY_GATE && text_equal(json_get_text(wiring, "type"), "batches"))
            proxy_loader(self, json_array_get(json_object_get(wiring, "peers"), 0));
    }
}

static file_path gate_path(const relay *self) {
    return path_format("%s.open", self->run_folder.text);
}

static json_t *receive(lifeline *from) {
    json_t *message;
    error err;
    if (!lifeline_receive(from, &message, &err))
        die("its lifeline carries nonsense: %s", err.text);
    return message;
}

/* Returns whether `go` was among the messages. */
static bool pass_down(relay *self) {
    bool goes = false;
    for (json_t *message; (message = receive(&self->supervisor)); json_decref(message)) {
        goes |= message_is(message, "go");
        if (message_is(message, "hello"))
            alter_hello(self, message);
        if (self->mode == RELAY_GATE && message_is(message, "redial") &&
            text_equal(json_get_text(message, "port"), "batches"))
            proxy_loader(self, message);
        lifeline_send(&self->stage, self->mode == RELAY_NOISE ? with_noise(message) : message);
        if (self->mode == RELAY_GATE && (message_is(message, "stop") || message_is(message, "pause")))
            file_replace(gate_path(self).text, "", 0, false, &(error){0});
        if (self->mode != RELAY_NOISE)
            continue;
        pass_on(&self->stage, noise());
        pass_on(&self->stage, message_new("fact", 0, json_build("{ss s{}}", "name", "from_a_later_release", "value")));
    }
    return goes;
}

/* Takes over the message. */
static void pass_request(const relay *self, proxy *through, int peer, json_t *message) {
    if (self->mode == RELAY_NOISE) {
        port_send(&through->backs[peer], 0, noise());
        with_noise(message);
    }
    if (self->mode == RELAY_GATE && text_equal(json_get_text(message, "split"), "train") &&
        message_step(message) > CONFORM_HELD_STEP)
        json_array_append_new(through->held, message);
    else
        port_send(&through->backs[peer], 0, message);
}

static void pass_ports(const relay *self) {
    int peer;
    json_t *message;
    EACH (each, &self->proxies) {
        while ((message = port_receive(&each->front, &peer)))
            pass_request(self, each, peer, message);
        for (; json_array_size(each->held) && path_exists(gate_path(self).text); json_array_remove(each->held, 0))
            port_send(&each->backs[0], 0, json_incref(json_array_get(each->held, 0)));
        for (peer = 0; peer < each->front.peer_count; peer++)
            while ((message = port_receive(&each->backs[peer], NULL)))
                port_send(&each->front, peer, message);
    }
}

static void nap(relay *self) {
    poll_list list = {0};
    lifeline *const lines[] = {&self->supervisor, &self->stage};
    for (size_t i = 0; i < COUNT(lines); i++) {
        if (lines[i]->closed)
            continue;
        lifeline_flush(lines[i]);
        PUSH(&list, (zmq_pollitem_t){.fd = lines[i]->descriptor, .events = ZMQ_POLLIN});
    }
    EACH (each, &self->proxies) {
        port_add_to_poll(&each->front, &list);
        for (int peer = 0; peer < each->front.peer_count; peer++)
            port_add_to_poll(&each->backs[peer], &list);
    }
    poll_list_wait(&list, NAP_SECONDS);
    self->exited = self->exited || waitpid(self->pid, &self->status, WNOHANG) == self->pid;
}

/* Keeps the stage's `ready` back for a moment, in which it has nothing to do. */
static json_t *watch_idle_stage(relay *self) {
    int messages = 0;
    for (double start = clock_seconds();
         clock_seconds() - start < (messages >= 2 ? SHORTEST_HOLD_SECONDS : LONGEST_HOLD_SECONDS); nap(self))
        for (json_t *message; (message = receive(&self->stage)); messages++)
            pass_on(&self->supervisor, message);
    text_list names = {0};
    folder_list(self->decoy.text, &names, &(error){0});
    const char *wrote = NULL;
    EACH (name, &names)
        if (!text_equal(*name, RUN_ORIGIN))
            wrote = *name;
    json_t *seen = json_build("{sb so}", "beats", messages >= 2, "wrote", json_text(wrote));
    text_list_free(&names);
    return seen;
}

static int hang_up(relay *self, json_t *seen) {
    shutdown(self->stage.descriptor, SHUT_WR); /* it reads end-of-file, and cannot leave through a failed write */
    for (double start = clock_seconds(); !self->exited && clock_seconds() - start < CONFORM_EXIT_SECONDS; nap(self)) {
        json_decref(receive(&self->stage));
        json_decref(receive(&self->supervisor));
    }
    json_object_set_new(seen, "exits", json_boolean(self->exited));
    error err;
    if (!json_write_file(path_format("%s.probe", self->run_folder.text).text, seen, false, &err))
        return error_print("the relay", &err);
    pass_on(&self->supervisor, message_new("fail", 0, json_build("{si ss}", "code", 1, "cause", "the probe is over")));
    return ERR_SYSTEM;
}

static int serve(relay *self) {
    json_t *seen = NULL;
    for (bool is_last = false; !is_last && !self->supervisor.closed; nap(self)) {
        is_last = self->exited;
        if (pass_down(self) && seen)
            return hang_up(self, seen);
        for (json_t *message; (message = receive(&self->stage)); pass_on(&self->supervisor, message))
            if (self->mode == RELAY_PROBE && message_is(message, "ready"))
                seen = watch_idle_stage(self);
        pass_ports(self);
    }
    return WIFEXITED(self->status) ? WEXITSTATUS(self->status) : 128 + WTERMSIG(self->status);
}

int conform_relay_main(int argc, char **argv) {
    static relay self;
    int ends[2];
    if (argc < 2 || !getenv("GRADPIPE_LIFELINE"))
        become_stage(argc, argv);
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) != 0 || (self.pid = fork()) < 0)
        die("cannot start the stage");
    if (self.pid == 0) {
        dup2(ends[1], LIFELINE_DESCRIPTOR);
        become_stage(argc, argv);
    }
    close(ends[1]);
    signal(SIGPIPE, SIG_IGN);
    self.mode = text_equal(argv[1], "noise") ? RELAY_NOISE : text_equal(argv[1], "probe") ? RELAY_PROBE : RELAY_GATE;
    self.context = zmq_ctx_new();
    self.supervisor.descriptor = LIFELINE_DESCRIPTOR;
    self.stage.descriptor = ends[0];
    _exit(serve(&self));
}
