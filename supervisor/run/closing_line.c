#include "closing_line.h"

#include <stdio.h>

#include "base/system/frame.h"
#include "formats/run/checkpoint.h"
#include "formats/run/run_folder.h"
#include "formats/run/run_records.h"

/* `context` gets the record of the validation before the run's first step, if there is one. */
static bool find_first_validation(const char *line, size_t size, void *context) {
    json_t **found = context, *record = json_loadb(line, size, JSON_ALLOW_NUL, NULL);
    const char *event = json_get_text(record, "event");
    const bool has_trained = text_equal(event, "step");
    if (text_equal(event, "eval") && text_equal(json_get_text(record, "split"), "valid"))
        *found = json_incref(record);
    json_decref(record);
    return !*found && !has_trained;
}

static void add_better_steps(buffer *line, const char *folder, int64_t step) {
    json_t *best = run_best_stamp(folder), *first = NULL, *last = NULL;
    run_records_each(folder, find_first_validation, &first, &(error){0});
    if (best)
        buffer_print(line, "; step %" PRId64 " validated better, and is in %s", json_get_integer(best, "step", 0),
                     path_join(folder, RUN_BEST).text);
    else if (first)
        checkpoint_read_index(run_checkpoint_path(folder, step).text, &last, &(error){0});
    if (json_get_figure(first, "loss") < json_get_figure(best ? best : last, "valid_loss"))
        buffer_print(line, "; step %" PRId64 ", where the run started, validated best",
                     json_get_integer(first, "step", 0));
    json_decref(best);
    json_decref(first);
    json_decref(last);
}

void closing_line_print(const char *folder, int64_t step, bool was_finished) {
    const file_path final = path_join(folder, RUN_FINAL);
    const int64_t final_step = run_final_step(folder, step);
    buffer line = {0};
    buffer_print(&line, "%s at step %" PRId64 "; ", was_finished ? "already finished" : "finished", step);
    if (!path_exists(final.text)) {
        buffer_print(&line, "the records are in %s", folder);
    } else if (final_step != step) {
        buffer_print(&line, "the records are in %s; %s still holds step %" PRId64, folder, final.text, final_step);
    } else {
        buffer_print(&line, "the model is in %s", final.text);
        add_better_steps(&line, folder, step);
    }
    frame_print_line(stdout, INK_BOLD, line.items, "  ");
    free(line.items);
}
