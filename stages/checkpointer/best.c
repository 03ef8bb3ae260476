#include "best.h"

#include <math.h>
#include <stdio.h>

#include "export.h"
#include "formats/run/own_folder.h"
#include "formats/run/run_folder.h"
#include "retention.h"
#include "wire/message.h"

/* It is moved out first, so that best/ is never half a model. */
static bool remove_best(const char *run_folder, error *err) {
    const file_path best = path_join(run_folder, RUN_BEST), doomed = path_join(run_folder, "." RUN_BEST ".draft");
    return own_folder_discard(doomed.text, best.text, err) &&
           (rename(best.text, doomed.text) == 0 || fail_errno(err, ERR_SYSTEM, "removing %s", best.text)) &&
           own_folder_discard(doomed.text, best.text, err);
}

bool best_write(const char *run_folder, const json_t *header, const json_t *final_stamp, dtype type, error *err) {
    json_t *stamp = run_best_stamp(run_folder);
    const bool had_one = stamp;
    const double earlier_loss = json_get_figure(stamp, "valid_loss"), last_loss = json_get_figure(header, "valid_loss");
    json_decref(stamp);
    const standing best = retention_best(run_folder);
    /* The checkpoint that it was made from may have been deleted since. */
    if (earlier_loss < best.valid_loss && !(last_loss <= earlier_loss))
        return true;
    if (best.step < 0 || best.step >= message_step(header) || last_loss <= best.valid_loss)
        return !had_one || remove_best(run_folder, err);
    const file_path path = path_join(run_folder, RUN_BEST);
    /* A user's copy of a checkpoint or of final/ lists its files too, and would pass for ours. */
    if (!had_one && path_is_taken(path.text) && !own_folder_keep(path.text, err))
        return false;
    stamp = json_build("{sI ss sf sO sO*}", "step", best.step, "dtype", dtype_name(type), "valid_loss", best.valid_loss,
                       "identity", json_object_get(final_stamp, "identity"), "trained_sample",
                       json_object_get(final_stamp, "trained_sample"));
    const bool ok = export_stamped(run_checkpoint_path(run_folder, best.step).text, path.text, type, stamp, err);
    json_decref(stamp);
    return ok;
}
