/* A swarm's `step` and `round` records. */
#include "stages/trainer/records/reporting.h"
#include "swarm_client.h"

/* A peer may be rolled back to before steps that it has recorded, and those are not recorded again. */
static void send_step_record(trainer *t, json_t *record) {
    swarm_client *self = t->swarm;
    const int64_t step = json_get_integer(record, "step", 0);
    if (step > self->recorded_step)
        report(&t->reporter, "step", record);
    else
        json_decref(record);
    self->recorded_step = MAX(self->recorded_step, step);
}

static void mark_record(const swarm_client *self, json_t *record, int64_t peers) {
    json_object_update_new(record,
                           json_build("{sI ss}", "peers", peers, "weights_hash", self->shared.weights_hash.text));
}

void swarm_client_hold_record(trainer *t, json_t *record) {
    mark_record(t->swarm, record, t->swarm->peer_count);
    t->swarm->held_record = record;
}

void swarm_client_send_held_record(trainer *t) {
    if (t->swarm->held_record)
        send_step_record(t, t->swarm->held_record);
    t->swarm->held_record = NULL;
}

/* The loss, the counts and the named sums are the whole swarm's. The tasks, the experts' load, the work and the memory
 * are this peer's. */
static json_t *record_swarm_step(trainer *t, const step_verdict *verdict, step_facts *facts) {
    swarm_client *self = t->swarm;
    step_verdict shown = *verdict;
    shown.total.tasks = self->own.tasks;
    shown.total.counts = self->own.counts;
    shown.total.flops = self->own.flops;
    shown.total.host_bytes = self->own.host_bytes ? self->own.host_bytes : memory_resident_bytes();
    shown.total.forward_bytes = self->own.forward_bytes;
    shown.total.backward_bytes = self->own.backward_bytes;
    engine_tally_add_costs(&facts->own, &self->facts.own);
    t->averager_client.waited_seconds += self->facts.averager_wait;
    return report_step_fields(t, facts, &shown, self->order_time - self->seconds);
}

static json_t *record_round(trainer *t, const step_verdict *verdict) {
    swarm_client *self = t->swarm;
    const step_summary *total = &verdict->total;
    if (json_get_integer(self->held_record, "step", 0) == self->shared.step)
        mark_record(self, self->held_record, self->peer_count);
    swarm_client_send_held_record(t);
    const double waited = t->averager_client.waited_seconds + self->facts.averager_wait;
    return json_build("{sI so sI sI so sf}", "step", self->shared.step, "loss", json_figure(summary_mean_loss(total)),
                      "rows", total->rows, "targets", (int64_t)total->targets, "change_norm",
                      json_figure(verdict->grad_norm), "waited_seconds", waited);
}

void swarm_client_record_update(trainer *t, const swarm_order *order, step_facts *facts) {
    const swarm_client *self = t->swarm;
    const step_verdict *verdict = &order->verdict;
    json_t *record = self->is_diloco ? record_round(t, verdict) : record_swarm_step(t, verdict, facts);
    mark_record(self, record, order->round_peers);
    json_object_update_new(record, json_build("{sI sI}", "own_rows", order->own_rows, "sent_bytes", order->sent_bytes));
    if (self->is_diloco)
        report(&t->reporter, "round", record);
    else
        send_step_record(t, record);
}
