/* A swarm's `step` and `round` records. */
#include "member.h"
#include "stages/trainer/records/reporting.h"

/* A peer may be taken back over steps that it has recorded. */
static void send_step_record(trainer *t, json_t *record) {
    swarm_member *self = t->member;
    const int64_t step = json_get_integer(record, "step", 0);
    if (step > self->recorded_step)
        report(t, "step", record);
    else
        json_decref(record);
    self->recorded_step = MAX(self->recorded_step, step);
}

static void mark_record(const swarm_member *self, json_t *record, int64_t peers) {
    json_object_update_new(record, json_build("{sI ss}", "peers", peers, "weights_hash", self->weights_hash.text));
}

void member_hold_record(trainer *t, json_t *record) {
    mark_record(t->member, record, t->member->peers);
    t->member->held_record = record;
}

void member_send_held_record(trainer *t) {
    if (t->member->held_record)
        send_step_record(t, t->member->held_record);
    t->member->held_record = NULL;
}

/* What the swarm did stands beside what this peer's hardware did. */
static json_t *record_swarm_step(trainer *t, const json_t *verdict, step_facts *facts) {
    swarm_member *self = t->member;
    json_t *figures = json_deep_copy(verdict), *sums = json_object_get(figures, "sums");
    json_object_update_missing(sums, json_object_get(self->own, "sums"));
    json_object_update_missing_new(sums, json_build("{si sI}", "flops", 0, "host_bytes", memory_resident_bytes()));
    json_object_update(json_object_get(figures, "peaks"), json_object_get(self->own, "peaks"));
    engine_tally_add_costs(&facts->own, &self->facts.own);
    t->averager_client.waited_seconds += self->facts.averager_wait;
    json_t *record = report_step_fields(t, facts, figures, self->turn_time - self->seconds);
    json_decref(figures);
    return record;
}

static json_t *record_round(trainer *t, const json_t *verdict) {
    swarm_member *self = t->member;
    const json_t *sums = json_object_get(verdict, "sums");
    const double targets = json_get_figure(sums, "targets");
    if (json_get_integer(self->held_record, "step", 0) == self->step)
        mark_record(self, self->held_record, self->peers);
    member_send_held_record(t);
    const double waited = t->averager_client.waited_seconds + self->facts.averager_wait;
    return json_build("{sI so sO sO so sf}", "step", self->step, "loss",
                      json_figure(json_get_figure(sums, "loss") / targets), "rows", json_object_get(sums, "rows"),
                      "targets", json_object_get(sums, "targets"), "change_norm",
                      json_figure(json_get_figure(verdict, "grad_norm")), "waited_seconds", waited);
}

void member_record_update(trainer *t, const json_t *order, step_facts *facts) {
    const swarm_member *self = t->member;
    const json_t *verdict = json_object_get(order, "verdict");
    json_t *record = self->is_diloco ? record_round(t, verdict) : record_swarm_step(t, verdict, facts);
    mark_record(self, record, json_get_integer(order, "members", 1));
    json_object_update_new(record, json_build("{sI sI}", "own_rows", json_get_integer(order, "own_rows", 0),
                                              "sent_bytes", json_get_integer(order, "sent_bytes", 0)));
    if (self->is_diloco)
        report(t, "round", record);
    else
        send_step_record(t, record);
}
