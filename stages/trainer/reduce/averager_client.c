#include "averager_client.h"

#include <math.h>

#include "base/clock.h"
#include "parallel/summary_json.h"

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

step_verdict averager_client_verdict(averager_client *self, int64_t step, step_summary own, step_votes votes,
                                     const double *square_sum, double clip) {
    json_t *fields = summary_to_json(&own);
    json_object_update_new(json_object_get(fields, "sums"), votes_to_json(votes));
    json_object_set_new(fields, "clip", json_real(clip));
    if (square_sum)
        json_object_set_new(fields, "square_sum", json_figure(*square_sum));
    json_t *answer = averager_client_ask_sums(self, "summary", "verdict", step, fields);
    message_take(answer, "{sb sF}", "apply", &(int){0}, "scale", &(double){0});
    const step_verdict verdict = verdict_from_json(answer, own.task_count);
    json_decref(answer);
    summary_free(&own);
    return verdict;
}

/* Takes over the fields. */
static json_t *ask_total(averager_client *self, int64_t step, const char *topic, json_t *fields) {
    json_object_set_new(fields, "split", json_string(topic));
    return self->is_alone ? fields : averager_client_ask_sums(self, "tally", "total", step, fields);
}

step_summary averager_client_total(averager_client *self, int64_t step, const char *topic, step_summary own) {
    json_t *answer = ask_total(self, step, topic, summary_to_json(&own));
    const step_summary total = summary_from_json(answer, own.task_count);
    json_decref(answer);
    summary_free(&own);
    return total;
}

step_votes averager_client_vote(averager_client *self, int64_t step, step_votes own) {
    json_t *answer = ask_total(self, step, "pause", json_build("{so}", "sums", votes_to_json(own)));
    const step_votes result = votes_from_json(json_object_get(answer, "sums"));
    json_decref(answer);
    return result;
}

int64_t averager_client_sum(averager_client *self, int64_t step, const char *topic, const char *name, int64_t own) {
    json_t *answer = ask_total(self, step, topic, json_build("{s{sI}}", "sums", name, own));
    const double sum = json_get_figure(json_object_get(answer, "sums"), name);
    json_decref(answer);
    return fabs(sum) < 0x1p62 ? (int64_t)sum : 0;
}

json_t *averager_client_sums(averager_client *self, int64_t step, const char *topic, json_t *own) {
    json_t *answer = ask_total(self, step, topic, json_build("{so}", "sums", own));
    json_t *sums = json_incref(json_object_get(answer, "sums"));
    json_decref(answer);
    return sums;
}

json_t *averager_client_peaks(averager_client *self, int64_t step, const char *topic, json_t *own) {
    json_t *answer = ask_total(self, step, topic, json_build("{s{} so}", "sums", "peaks", own));
    json_t *peaks = json_incref(json_object_get(answer, "peaks"));
    json_decref(answer);
    return peaks;
}

void averager_client_barrier(averager_client *self, int64_t step, const char *topic) {
    json_decref(ask_total(self, step, topic, json_build("{s{}}", "sums")));
}

json_t *averager_client_share(averager_client *self, int64_t step, const char *value, int giver) {
    return averager_client_ask(self, "share", "shared", step, json_build("{ss* si}", "value", value, "giver", giver));
}
