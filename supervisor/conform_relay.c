#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/file.h"
#include "conform.h"
#include "wire/lifeline.h"
#include "wire/port.h"

static const double NAP_SECONDS = 0.01, HEARTBEAT_SECONDS = 0.1, SHORTEST_HOLD_SECONDS = 0.2, LONGEST_HOLD_SECONDS = 3;

/* A port that the stage serves: the peers reach `outer`, and each has a dialler here that speaks in its name. */
typedef struct {
    port outer;
    port *inner;
} proxy;

typedef struct {
    bool probes;
    lifeline supervisor, stage;
    pid_t pid;
    bool exited;
    int status;
    VECTOR(proxy) proxies;
    file_path run_folder, decoy; /* a probed stage is told that the second is the first */
} relay;

static _Noreturn void become_stage(int argc, char **argv) {
    const char *command = getenv(CONFORM_COMMAND);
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

static void add_proxy(relay *self, void *context, const json_t *hello, json_t *wiring) {
    const char *name = json_get_text(hello, "name");
    int64_t generation = json_get_integer(hello, "generation", 0);
    proxy added;
    port_open(&added.outer, context, wiring, name, generation);
    json_object_set_new(wiring, "bind", json_text(path_format("%s-inner", json_get_text(wiring, "bind")).text));
    json_t *inward = json_build("{s[{ss sO}]}", "peers", "name", name, "connect", json_object_get(wiring, "bind"));
    added.inner = NEW_ARRAY(port, added.outer.peer_count);
    for (int i = 0; i < added.outer.peer_count; i++)
        port_open(&added.inner[i], context, inward, added.outer.peers[i].name, generation);
    json_decref(inward);
    PUSH(&self->proxies, added);
}

static void alter_hello(relay *self, json_t *hello) {
    self->run_folder = path_format("%s", json_get_text(hello, "folder"));
    if (self->probes) {
        self->decoy = path_format("%s.decoy", self->run_folder.text);
        folder_make(self->decoy.text, &(error){0});
        json_object_update_new(hello, json_build("{so sf}", "folder", json_text(self->decoy.text), "heartbeat_seconds",
                                                 HEARTBEAT_SECONDS));
        return;
    }
    void *context = zmq_ctx_new();
    size_t index;
    json_t *wiring;
    json_array_foreach (json_object_get(hello, "ports"), index, wiring)
        if (json_get_text(wiring, "bind"))
            add_proxy(self, context, hello, wiring);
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
    for (json_t *message; (message = receive(&self->supervisor));) {
        goes |= message_is(message, "go");
        if (message_is(message, "hello"))
            alter_hello(self, message);
        pass_on(&self->stage, self->probes ? message : with_noise(message));
        if (self->probes)
            continue;
        pass_on(&self->stage, noise());
        pass_on(&self->stage, message_new("fact", 0, json_build("{ss s{}}", "name", "from_a_later_release", "value")));
    }
    return goes;
}

static void pass_ports(const relay *self) {
    int peer;
    json_t *message;
    EACH (each, &self->proxies) {
        while ((message = port_receive(&each->outer, &peer))) {
            port_send(&each->inner[peer], 0, noise());
            port_send(&each->inner[peer], 0, with_noise(message));
        }
        for (peer = 0; peer < each->outer.peer_count; peer++)
            while ((message = port_receive(&each->inner[peer], NULL)))
                port_send(&each->outer, peer, message);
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
        port_add_to_poll(&each->outer, &list);
        for (int peer = 0; peer < each->outer.peer_count; peer++)
            port_add_to_poll(&each->inner[peer], &list);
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
    json_t *seen =
        json_build("{sb so}", "beats", messages >= 2, "wrote", json_text(names.count ? names.items[0] : NULL));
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
            if (self->probes && message_is(message, "ready"))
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
    self.probes = text_equal(argv[1], "probe");
    self.supervisor.descriptor = LIFELINE_DESCRIPTOR;
    self.stage.descriptor = ends[0];
    _exit(serve(&self));
}
