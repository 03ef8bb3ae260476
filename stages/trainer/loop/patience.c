#include "patience.h"

#include <math.h>

bool patience_check(const trainer *t, error *err) {
    if (t->settings.patience == OPTION_UNSET || stage_command_is(t->stage, "eval"))
        return true;
    if (t->swarm)
        return fail_key(err, "patience",
                        "cannot end a swarm, whose peers each validate by themselves; `gradpipe ctl RUN finish` "
                        "finishes a peer");
    if (!t->held_out_batches[SPLIT_VALID])
        return fail_key(err, "patience", "needs rows to validate on; set loader.split or loader.valid");
    if (json_get_flag(stage_fact(t->stage, "data"), "valid_is_training_data"))
        return fail_key(err, "patience", "needs rows that are held out, but loader.valid is the training data");
    if (t->settings.eval_every.unit == EVERY_NEVER)
        return fail_key(err, "patience", "counts validations, but trainer.eval_every is never");
    return t->settings.eval_every.unit != EVERY_SECONDS ||
           fail_key(err, "patience",
                    "needs a trainer.eval_every in steps or epochs; with a time, the run's last step would depend on "
                    "the machine's speed");
}

void patience_count_validation(run_state *run) {
    patience_count *count = &run->patience;
    if (!count->owed || run->valid_step != run->step)
        return;
    if (isfinite(run->valid_loss) && !(run->valid_loss >= count->best_loss))
        *count = (patience_count){.best_loss = run->valid_loss, .best_step = run->step};
    else
        count->misses++;
    count->owed = 0;
}

bool patience_has_run_out(const trainer *t) {
    return t->settings.patience != OPTION_UNSET && t->state.run.patience.misses >= t->settings.patience;
}

file_path patience_describe(const run_state *run) {
    const patience_count *count = &run->patience;
    const char *plural = count->misses == 1 ? "" : "s";
    if (isnan(count->best_loss))
        return path_format("%" PRId64 " validation%s had no finite loss (trainer.patience)", count->misses, plural);
    return path_format("no new best in %" PRId64 " validation%s since step %" PRId64 " (trainer.patience)",
                       count->misses, plural, count->best_step);
}
