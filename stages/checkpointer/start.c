#include "start.h"

#include <stdio.h>

#include "formats/checkpoint.h"
#include "formats/model_folder.h"
#include "wire/events.h"

static void announce_resume(stage *self, const json_t *saved, bool finished) {
    stage_tell(self, message_new(
                         "resume", json_get_integer(saved, "step", 0),
                         json_build("{sO? sb}", "identity", json_object_get(saved, "identity"), "finished", finished)));
}

static void publish_checkpoint(stage *self, const char *folder, const json_t *index, bool branch) {
    stage_publish(self, "start",
                  json_build("{sI so sO? sb}", "step", json_get_integer(index, "step", 0), "checkpoint",
                             json_text(folder), "cursor", json_object_get(json_object_get(index, "state"), "cursor"),
                             "branch", branch));
}

static bool open_verified(stage *self, const char *folder, json_t **index, error *err) {
    stage_progress(self, 0, "verifying %s", folder);
    if (checkpoint_read_index(folder, index, err) && checkpoint_verify(folder, *index, err))
        return true;
    json_decref(*index);
    *index = NULL;
    return false;
}

/* *found stays false if the run has no whole checkpoint. */
static bool resume(stage *self, damaged_checkpoints *damaged, bool *found, error *err) {
    step_list steps = run_checkpoint_steps(self->folder);
    bool ok = true;
    for (size_t i = steps.count; ok && !*found && i-- > 0;) {
        file_path folder = run_checkpoint_path(self->folder, steps.items[i]);
        json_t *index;
        *found = open_verified(self, folder.text, &index, err);
        if (*found) {
            announce_resume(self, index, false);
            publish_checkpoint(self, folder.text, index, false);
            json_decref(index);
        } else {
            ok = !checkpoint_is_newer(folder.text);
            PUSH(&damaged->rejected, steps.items[i]);
            PUSH(&damaged->causes, text_copy(err->text));
        }
    }
    free(steps.items);
    return ok;
}

static bool branch(stage *self, const char *from, error *err) {
    model_location location;
    json_t *index;
    if (!model_locate(from, &location, err))
        return false;
    if (!checkpoint_is(location.folder.text))
        return fail(err, ERR_INPUT, "%s is not a checkpoint; to start from weights alone, use run.model",
                    location.folder.text);
    if (!open_verified(self, location.folder.text, &index, err))
        return false;
    publish_checkpoint(self, location.folder.text, index, true);
    json_decref(index);
    return true;
}

bool start_find(stage *self, const char *from, damaged_checkpoints *damaged, error *err) {
    json_t *stamp = run_final_stamp(self->folder);
    int64_t final_step = json_get_integer(stamp, "step", -1);
    file_path final = path_join(self->folder, RUN_FINAL);
    if (!stamp && path_exists(final.text))
        return fail_key(err, "run.dir",
                        "%s has no " FINAL_STAMP ", so it may be yours, and the run would replace it; move it away",
                        final.text);
    bool finished = stamp && self->was_finished, found = false;
    if (finished) {
        announce_resume(self, stamp, true);
        stage_publish(self, "start", json_build("{sI sb}", "step", final_step, "finished", true));
    }
    bool ok = finished || resume(self, damaged, &found, err);
    if (ok && stamp && !finished && !found)
        announce_resume(self, stamp, false); /* so that another run's settings are named as such */
    json_decref(stamp);
    if (!ok || finished || found)
        return ok;
    if (final_step >= 0)
        return fail(err, ERR_INPUT,
                    "%s finished at step %" PRId64
                    " and has no whole checkpoint to go on from; start a new run with run.model=%s",
                    self->folder, final_step, final.text);
    if (from)
        return branch(self, from, err) || blame(err, "run.from");
    stage_publish(self, "start", json_build("{si}", "step", 0));
    return true;
}

static void sweep_drafts(const char *folder) {
    text_list names = {0};
    error ignored;
    folder_list(folder, &names, &ignored);
    EACH (name, &names)
        if (**name == '.' && strstr(*name, ".draft"))
            folder_remove(path_join(folder, *name).text);
    text_list_free(&names);
}

bool start_tidy(stage *self, const damaged_checkpoints *damaged, error *err) {
    sweep_drafts(self->folder);
    file_path aside = path_join(self->folder, "rejected");
    for (size_t i = 0; i < damaged->rejected.count; i++) {
        file_path folder = run_checkpoint_path(self->folder, damaged->rejected.items[i]);
        file_path moved = path_join(aside.text, path_name(folder.text));
        if (!folder_make(aside.text, err))
            return false;
        folder_remove(moved.text);
        if (rename(folder.text, moved.text) != 0)
            return fail_errno(err, ERR_SYSTEM, "moving %s aside", folder.text);
        event_warn(self, "passed over a checkpoint, which is now in %s: %s", moved.text, damaged->causes.items[i]);
    }
    return true;
}
