#include "formats/run/run_step.h"

#include <math.h>

#include "formats/model_folder.h"
#include "formats/run/run_folder.h"

static bool refuse_step(const char *run, const char *wanted, error *err) {
    buffer known = {0};
    step_list steps = run_checkpoint_steps(run);
    EACH (step, &steps)
        buffer_print(&known, "%s%" PRId64, known.count ? ", " : "", *step);
    if (!steps.count)
        error_set(
            err, ERR_INPUT,
            "%s has no checkpoint for --step %s, since the run has saved none; checkpointer.every says when it does",
            run, wanted);
    else
        error_set(err, ERR_INPUT, "%s has no checkpoint for --step %s%s; it has %s", run, wanted,
                  text_equal(wanted, "best") ? ", which needs a validation loss" : "", known.items);
    free(steps.items);
    free(known.items);
    return false;
}

/* The earliest of equals, or -1. best/ counts too, since the checkpoint that it was made from may have been deleted. */
static int64_t best_step(const char *run) {
    step_list steps = run_checkpoint_steps(run);
    int64_t best = -1;
    double least = INFINITY;
    EACH (step, &steps) {
        json_t *index = model_folder_record(run_checkpoint_path(run, *step).text);
        if (json_get_figure(index, "valid_loss") < least)
            best = *step, least = json_get_figure(index, "valid_loss");
        json_decref(index);
    }
    free(steps.items);
    json_t *stamp = run_best_stamp(run);
    if (json_get_figure(stamp, "valid_loss") <= least)
        best = json_get_integer(stamp, "step", -1);
    json_decref(stamp);
    return best;
}

/* Takes over the stamp. */
static bool is_of_step(json_t *stamp, int64_t step) {
    const bool is = stamp && json_get_integer(stamp, "step", 0) == step;
    json_decref(stamp);
    return is;
}

bool run_step_locate(const char *run, const char *wanted, file_path *out, error *err) {
    if (!run_folder_require(run, err))
        return false;
    char *end = "";
    const int64_t step = text_equal(wanted, "best") ? best_step(run) : strtoll(wanted, &end, 10);
    *out = run_checkpoint_path(run, step); /* it comes first, since the others may have been rounded */
    if (!path_exists(out->text) && is_of_step(run_final_stamp(run), step))
        *out = path_join(run, RUN_FINAL);
    if (!path_exists(out->text) && is_of_step(run_best_stamp(run), step))
        *out = path_join(run, RUN_BEST);
    return (*wanted && !*end && path_exists(out->text)) || refuse_step(run, wanted, err);
}
