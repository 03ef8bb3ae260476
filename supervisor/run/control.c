/* The supervisor's end of `gradpipe ctl`: a socket in the run's private folder, one request a connection. */
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "supervisor/hosts/hosts.h"

bool control_open(supervisor *self, error *err) {
    struct sockaddr_un address = {AF_UNIX, ""};
    const file_path path = path_join(self->sockets.text, "control");
    CHECK(strlen(path.text) < sizeof address.sun_path);
    memcpy(address.sun_path, path.text, strlen(path.text));
    self->listener = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
    return (self->listener >= 0 && bind(self->listener, (struct sockaddr *)&address, sizeof address) == 0 &&
            listen(self->listener, SOMAXCONN) == 0) ||
           fail_errno(err, ERR_SYSTEM, "listening at %s", path.text);
}

void control_add_descriptors(const supervisor *self, descriptor_list *list) {
    if (self->listener >= 0)
        PUSH(list, self->listener);
    EACH (each, &self->clients)
        if (!(*each)->request && !(*each)->line.closed)
            PUSH(list, (*each)->line.descriptor);
}

void control_answer(client *asker, json_t *fields) {
    json_t *message = message_new("did", json_get_integer(fields, "step", 0), fields);
    if (!asker->answered)
        lifeline_send(&asker->line, message);
    json_decref(message);
    asker->answered = true;
}

int64_t control_send_order(supervisor *self, json_t *order) {
    if (hosts_follows(self))
        return hosts_forward_order(self, order);
    EACH (each, &self->processes) {
        if ((*each)->rank > 0 || (*each)->role != ROLE_REGULAR ||
            !stage_declares((*each)->owner, "orders", json_get_text(order, "type")))
            continue;
        json_object_set_new(order, "ticket", json_integer(++self->tickets));
        process_tell(*each, order);
        return self->tickets;
    }
    json_decref(order);
    return 0;
}

int64_t control_order(supervisor *self, const char *type) {
    return control_send_order(self, message_new(type, 0, NULL));
}

void control_on_did(supervisor *self, const json_t *message) {
    if (json_is_boolean(json_object_get(message, "paused"))) {
        self->paused = json_get_flag(message, "paused");
        supervisor_publish_status(self); /* whoever asked may look at once */
    }
    if (swap_on_did(self, message) || finishing_on_did(self, message))
        return;
    EACH (each, &self->clients) {
        if ((*each)->ticket != json_get_integer(message, "ticket", -1))
            continue;
        json_t *fields =
            json_build("{sI sO*}", "step", message_step(message), "cause", json_object_get(message, "cause"));
        json_object_update(fields, json_object_get(message, "report"));
        control_answer(*each, fields);
    }
}

void control_repeat_orders(supervisor *self) {
    if (hosts_follows(self)) /* the leader holds its orders, and repeats them */
        return;
    self->finish.ticket = 0;
    finishing_attend(self);
    if (self->paused)
        control_order(self, "pause");
    EACH (each, &self->clients)
        (*each)->ticket = 0;
}

static void refuse_order(client *asker, const char *type) {
    control_answer(asker, json_build("{so}", "cause",
                                     json_text(path_format("no stage of this run takes the order `%s`", type).text)));
}

static void change_stages(supervisor *self, client *asker) {
    if (!self->group)
        swap_begin(self, asker);
    else
        control_answer(asker, json_build("{si ss}", "code", ERR_INPUT, "cause",
                                         message_is(asker->request, "add")
                                             ? "add cannot change a run on several hosts; stop the run, put the logger "
                                               "in the manifest, and resume it"
                                             : "swap cannot change a run on several hosts; stop the run, and resume it "
                                               "with STAGE.command=COMMAND on each"));
}

/* Requests wait while the stages are starting, and while one is being swapped. Those that end the run are answered when
 * it has ended. */
static void serve(supervisor *self, client *asker) {
    const char *type = json_get_text(asker->request, "type"), *cause = json_get_text(asker->request, "cause");
    if (text_equal(type, "stop")) {
        supervisor_stop(self, STOPPED_BY_CTL);
        return;
    }
    if (text_equal(type, "finish_run")) {
        if (!finishing_request(self, message_step(asker->request), cause ? cause : "gradpipe ctl asked for it"))
            refuse_order(asker, type);
        return;
    }
    if (asker->ticket || !self->going || self->deadline != 0 || self->stopping || self->swap.phase != SWAP_NONE)
        return;
    if (text_equal(type, "swap") || text_equal(type, "add"))
        change_stages(self, asker);
    else if (!(asker->ticket = control_order(self, type)))
        refuse_order(asker, type);
}

void control_attend(supervisor *self) {
    for (int accepted; self->listener >= 0 && (accepted = accept4(self->listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;) {
        PUSH(&self->clients, NEW(client));
        self->clients.items[self->clients.count - 1]->line.descriptor = accepted;
    }
    size_t kept = 0;
    EACH (at, &self->clients) {
        client *each = *at;
        json_t *said;
        each->line.closed |= !lifeline_receive(&each->line, &said, &(error){0});
        if (each->request)
            json_decref(said);
        else
            each->request = said;
        each->answered |= each->line.closed && each != self->swap.asker; /* it has lost interest */
        if (each->request && !each->answered)
            serve(self, each);
        if (!each->answered) {
            self->clients.items[kept++] = each;
            continue;
        }
        lifeline_close(&each->line);
        json_decref(each->request);
        free(each);
    }
    self->clients.count = kept;
}

void control_close(supervisor *self) {
    const outcome *end = self->outcome;
    EACH (each, &self->clients) {
        const json_t *request = (*each)->request;
        const bool finishes = message_is(request, "finish_run");
        const bool served = finishes ? end->kind != OUTCOME_STOPPED
                                     : (message_is(request, "stop") || message_is(request, "save")) && !end->unsaved;
        const char *missed = finishes ? "the run was stopped before it had finished" : "the run ended first";
        const char *cause = self->failed ? self->err->text : served ? NULL : missed;
        control_answer(*each, json_build("{sI sb so*}", "step", end->step, "finished", end->kind != OUTCOME_STOPPED,
                                         "cause", cause ? json_text(cause) : NULL));
    }
}
