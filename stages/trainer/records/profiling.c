#include "profiling.h"

#include "compute/profile.h"
#include "wire/events.h"

static bool has_unreported_path(const path_log *paths) {
    for (int i = 0; i < paths->slow_count; i++)
        if (!paths->slow[i].reported)
            return true;
    return false;
}

void profiling_begin(profiling *self, device *on, int64_t step, const fed_batch *batch) {
    if (on->profile)
        return;
    const bool suspects =
        on->paths.slow_count > self->slow_paths || (self->steps >= self->next_steps && has_unreported_path(&on->paths));
    self->is_asked = interval_timer_is_due(&self->asked, step - 1, step, batch);
    /* The first step also loads every kernel, and so says little about shares. */
    if (!self->is_asked && !(suspects && self->steps > 0))
        return;
    self->slow_paths = self->steps > 0 ? on->paths.slow_count : 0;
    self->next_steps = 4 * self->steps;
    profile_begin(on);
}

static json_t *record_of_profile(const profile_table *table, int64_t step) {
    json_t *kernels = json_array();
    EACH (row, &table->rows)
        json_array_append_new(kernels, json_build("{ss ss* sI so}", "name", row->kernel, "path",
                                                  row->path == PATH_COUNT ? NULL : kernel_path_name(row->path), "calls",
                                                  row->calls, "seconds", json_figure(round(row->seconds * 1e9) / 1e9)));
    return json_build("{sI so so}", "step", step, "seconds", json_figure(round(table->seconds * 1e9) / 1e9), "kernels",
                      kernels);
}

/* Our attention is within a small factor of cuDNN's, so what a setting causes must take more to be worth a word. */
static void report_if_costly(stage *owner, slow_path *slow, double share, int64_t step) {
    const bool fault = slow->kind != SLOW_BY_SETTING;
    if (slow->reported || !(share >= (fault ? 0.02 : 0.1)))
        return;
    slow->reported = true;
    event_send(owner, "slow_path",
               json_build("{sI ss so so ss sb}", "step", step, "kernel", kernel_path_kernel(slow->path), "share",
                          json_figure(round(share * 1e4) / 1e4), "cause", json_text(slow->cause), "cure", slow->cure,
                          "fault", fault));
    if (slow->kind != SLOW_WRONG) /* the device has warned of that */
        event_warn(owner, "%s runs on a slower kernel of our own. Cause: %s. Cure: %s.", kernel_path_kernel(slow->path),
                   slow->cause, slow->cure);
}

void profiling_end(profiling *self, device *on, stage *owner, int64_t step) {
    const bool is_first = self->steps++ == 0;
    if (!on->profile)
        return;
    const profile_table table = profile_end(on);
    if (self->is_asked) {
        event_send(owner, "profile", record_of_profile(&table, step));
        interval_timer_restart(&self->asked);
    }
    for (int i = 0; i < on->paths.slow_count && !is_first; i++)
        report_if_costly(owner, &on->paths.slow[i], on->paths.slow[i].seconds / MAX(table.seconds, 1e-12), step);
    free(table.rows.items);
}
