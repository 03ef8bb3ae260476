#include "averager_client.h"

#include "base/clock.h"

averager_client averager_client_new(stage *owner) {
    return (averager_client){owner, .unanswered = json_array()};
}

port *averager_client_port(const averager_client *self) {
    return stage_port(self->stage, "gradients");
}

void averager_client_send(averager_client *self, const char *type, int64_t step, json_t *fields) {
    json_t *message = message_new(type, step, fields);
    json_object_set_new(message, "round", json_integer(self->round));
    json_array_append(self->unanswered, message);
    averager_client_port(self)->peers[0].queued = (int)json_array_size(self->unanswered);
    port_send(averager_client_port(self), 0, message);
}

json_t *averager_client_ask(averager_client *self, const char *question, const char *answer, int64_t step,
                            json_t *fields) {
    port *averager = averager_client_port(self);
    const char *topic = json_get_text(fields, "split");
    averager_client_send(self, question, step, json_incref(fields));
    json_t *message = NULL;
    do {
        json_decref(message);
        message = stage_receive(self->stage, averager, NULL);
        CHECK(message);
        for (size_t i = 0; message_is(message, PORT_REDIALLED) && i < json_array_size(self->unanswered); i++)
            port_send(averager, 0, json_incref(json_array_get(self->unanswered, i)));
    } while (!message_is(message, answer) || message_step(message) != step ||
             (topic && !text_equal(topic, json_get_text(message, "split"))));
    json_decref(fields);
    json_array_clear(self->unanswered);
    averager->peers[0].queued = 0;
    self->round++;
    return message;
}

json_t *averager_client_ask_sums(averager_client *self, const char *question, const char *answer, int64_t step,
                                 json_t *fields) {
    const double start = clock_seconds();
    json_t *message = averager_client_ask(self, question, answer, step, fields);
    message_take(message, "{s{}}", "sums");
    self->waited_seconds += clock_seconds() - start;
    return message;
}

json_t *averager_client_total(averager_client *self, int64_t step, const char *topic, json_t *summary) {
    json_object_set_new(summary, "split", json_string(topic));
    return self->is_alone ? summary : averager_client_ask_sums(self, "tally", "total", step, summary);
}

json_t *averager_client_share(averager_client *self, int64_t step, const char *value, int giver) {
    return averager_client_ask(self, "share", "shared", step, json_build("{ss* si}", "value", value, "giver", giver));
}
