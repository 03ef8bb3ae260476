#include "retention.h"

#include <stdio.h>

#include "formats/checkpoint.h"
#include "formats/run_folder.h"

static bool was_saved_as_best(const char *folder) {
    json_t *index;
    error ignored;
    bool best = checkpoint_read_index(folder, &index, &ignored) && text_equal(json_get_text(index, "reason"), "best");
    json_decref(index);
    return best;
}

void retention_prune(const char *run_folder, int64_t keep) {
    step_list steps = run_checkpoint_steps(run_folder);
    int64_t best = run_best_step(run_folder), counted = 0;
    for (size_t i = steps.count; i-- > 0;) {
        file_path folder = run_checkpoint_path(run_folder, steps.items[i]);
        bool within = !was_saved_as_best(folder.text) && (keep < 0 || counted++ < keep);
        if (within || steps.items[i] == best || i + 1 == steps.count)
            continue;
        /* Moved out first, so that checkpoints/ never holds half of one. */
        file_path doomed = run_draft_path(run_folder, steps.items[i]);
        if (rename(folder.text, doomed.text) == 0)
            folder_remove(doomed.text);
    }
    free(steps.items);
}
