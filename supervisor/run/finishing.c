/* Finishing early, for `gradpipe ctl finish` or a stage. The supervisor keeps the step, and gives the order again after
 * a rollback. So the run trains up to that step again, and ends with the same weights. */
#include "supervisor/hosts/hosts.h"

static bool is_understood(const supervisor *self) {
    EACH (owner, &self->line->stages)
        if (stage_declares(owner, "orders", "finish_run"))
            return true;
    return false;
}

bool finishing_request(supervisor *self, int64_t step, const char *cause) {
    if (!is_understood(self))
        return false;
    /* Steps that a rollback has taken back are trained again, unless the user holds the run where it is. */
    const int64_t reached = self->paused && self->going ? self->outcome->step : self->budget.highest_step;
    step = MAX(step, reached);
    if (self->finish.cause && self->finish.step <= step)
        return true;
    free(self->finish.cause);
    self->finish = (finish_request){text_copy(cause), .step = step};
    return true;
}

void finishing_attend(supervisor *self) {
    finish_request *wanted = &self->finish;
    if (!wanted->cause || wanted->ticket || !self->going || self->deadline != 0 || self->swap.phase != SWAP_NONE)
        return;
    wanted->ticket = control_send_order(
        self, message_new("finish_run", wanted->step, json_build("{so}", "cause", json_text(wanted->cause))));
    self->paused &= wanted->step > self->outcome->step; /* or a rollback would pause it short of that step */
}

bool finishing_on_did(supervisor *self, const json_t *message) {
    if (!self->finish.ticket || json_get_integer(message, "ticket", 0) != self->finish.ticket)
        return false;
    if (!hosts_follows(self)) {
        self->finish.step = message_step(message);
        self->paused = false;
    }
    return true;
}
