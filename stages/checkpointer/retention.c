#include "retention.h"

#include <math.h>
#include <stdio.h>

#include "formats/checkpoint.h"
#include "formats/run_folder.h"

/* One whose index cannot be read just now may be the best, so it stays. */
static json_t *read_indices(const char *run_folder, const step_list *steps, size_t *best) {
    json_t *indices = json_array();
    double least = INFINITY;
    *best = steps->count;
    for (size_t i = 0; i < steps->count; i++) {
        json_t *index;
        checkpoint_read_index(run_checkpoint_path(run_folder, steps->items[i]).text, &index, &(error){0});
        if (json_get_figure(index, "valid_loss") < least) {
            least = json_get_figure(index, "valid_loss");
            *best = i;
        }
        json_array_append_new(indices,
                              index ? json_build("{sO?}", "reason", json_object_get(index, "reason")) : json_null());
        json_decref(index);
    }
    return indices;
}

void retention_prune(const char *run_folder, int64_t keep) {
    step_list steps = run_checkpoint_steps(run_folder);
    size_t best;
    json_t *indices = read_indices(run_folder, &steps, &best);
    int64_t counted = 0;
    for (size_t i = steps.count; i-- > 0;) {
        const json_t *index = json_array_get(indices, i);
        const bool within = json_is_null(index) ||
                            (!text_equal(json_get_text(index, "reason"), "best") && (keep < 0 || counted++ < keep));
        if (within || i == best || i + 1 == steps.count)
            continue;
        const file_path folder = run_checkpoint_path(run_folder, steps.items[i]);
        /* Moved out first, so that checkpoints/ never holds half of one. */
        file_path doomed = run_draft_path(run_folder, steps.items[i]);
        if (rename(folder.text, doomed.text) == 0)
            folder_remove(doomed.text);
    }
    json_decref(indices);
    free(steps.items);
}
