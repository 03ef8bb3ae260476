#include "retention.h"

#include <math.h>
#include <stdio.h>
#include <sys/stat.h>

#include "formats/run/checkpoint.h"
#include "formats/run/own_folder.h"
#include "formats/run/run_folder.h"

static standing read_standing(const char *run_folder, int64_t step) {
    json_t *index;
    const bool is_read = checkpoint_read_index(run_checkpoint_path(run_folder, step).text, &index, &(error){0});
    const standing found = {step, is_read, text_equal(json_get_text(index, "reason"), "best"),
                            json_get_figure(index, "valid_loss")};
    json_decref(index);
    return found;
}

/* Brings `known` up to date with the folder. `saved_step` may have replaced an earlier checkpoint of that step. */
static void survey(standings *known, const char *run_folder, int64_t saved_step) {
    step_list steps = run_checkpoint_steps(run_folder);
    standings now = {0};
    size_t at = 0;
    EACH (step, &steps) {
        while (at < known->count && known->items[at].step < *step)
            at++;
        const bool is_known = at < known->count && known->items[at].step == *step && known->items[at].is_read;
        PUSH(&now, is_known && *step != saved_step ? known->items[at] : read_standing(run_folder, *step));
    }
    free(steps.items);
    free(known->items);
    *known = now;
}

static standing best_of(const standings *known) {
    standing best = {-1, .valid_loss = INFINITY};
    EACH (each, known)
        if (each->valid_loss < best.valid_loss)
            best = *each;
    return best;
}

/* It is moved out first, so that checkpoints/ never holds half of one. A link is the user's. */
static void remove_checkpoint(const char *run_folder, int64_t step) {
    const file_path path = run_checkpoint_path(run_folder, step), doomed = run_draft_path(run_folder, step);
    struct stat info;
    if (lstat(path.text, &info) == 0 && S_ISDIR(info.st_mode) && rename(path.text, doomed.text) == 0)
        own_folder_discard(doomed.text, path.text, &(error){0});
}

void retention_prune(standings *known, const char *run_folder, int64_t saved_step, int64_t keep) {
    survey(known, run_folder, saved_step);
    const int64_t best = best_of(known).step;
    int64_t counted = 0;
    for (size_t i = known->count; i-- > 0;) {
        const standing *each = &known->items[i];
        if (!each->is_read) /* it may be the best */
            continue;
        const bool is_recent = !each->only_as_best && (keep < 0 || counted++ < keep);
        if (!is_recent && each->step != best && i + 1 < known->count)
            remove_checkpoint(run_folder, each->step);
    }
}

standing retention_best(const char *run_folder) {
    standings known = {0};
    survey(&known, run_folder, -1);
    const standing best = best_of(&known);
    free(known.items);
    return best;
}
