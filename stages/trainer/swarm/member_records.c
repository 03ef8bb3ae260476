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

/* The loss, the counts and the named sums are the whole swarm's. The tasks, the work and the memory are this peer's. */
static json_t *record_swarm_step(trainer *t, const step_verdict *verdict, step_facts *facts) {
    swarm_member *self = t->member;
    step_verdict shown = *verdict;
    shown.total.tasks = self->own.tasks;
    shown.total.flops = self->own.flops;
    shown.total.host_bytes = self->own.host_bytes ? self->own.host_bytes : memory_resident_bytes();
    shown.total.forward_bytes = self->own.forward_bytes;
    shown.total.backward_bytes = self->own.backward_bytes;
    engine_tally_add_costs(&facts->own, &self->facts.own);
    t->averager_client.waited_seconds += self->facts.averager_wait;
    return report_step_fields(t, facts, &shown, self->turn_time - self->seconds);
}

static json_t *record_round(trainer *t, const step_verdict *verdict) {
    swarm_member *self = t->member;
    const step_summary *total = &verdict->total;
    if (json_get_integer(self->held_record, "step", 0) == self->step)
        mark_record(self, self->held_record, self->peers);
    member_send_held_record(t);
    const double waited = t->averager_client.waited_seconds + self->facts.averager_wait;
    return json_build("{sI so sI sI so sf}", "step", self->step, "loss", json_figure(summary_mean_loss(total)), "rows",
                      total->rows, "targets", (int64_t)total->targets, "change_norm", json_figure(verdict->grad_norm),
                      "waited_seconds", waited);
}

void member_record_update(trainer *t, const swarm_order *order, step_facts *facts) {
    const swarm_member *self = t->member;
    const step_verdict *verdict = &order->verdict;
    json_t *record = self->is_diloco ? record_round(t, verdict) : record_swarm_step(t, verdict, facts);
    mark_record(self, record, order->round_peers);
    json_object_update_new(record, json_build("{sI sI}", "own_rows", order->own_rows, "sent_bytes", order->sent_bytes));
    if (self->is_diloco)
        report(t, "round", record);
    else
        send_step_record(t, record);
}
