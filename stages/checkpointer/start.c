#include "start.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "formats/model_folder.h"
#include "formats/run/checkpoint.h"
#include "formats/run/final_files.h"
#include "formats/run/origin.h"
#include "formats/run/own_folder.h"
#include "wire/events.h"

enum { READ_ATTEMPTS = 3, READ_PAUSE_US = 200000 };

static void announce_resume(stage *self, const json_t *saved, bool finished) {
    stage_tell(self, message_new(
                         "resume", json_get_integer(saved, "step", 0),
                         json_build("{sO? sb}", "identity", json_object_get(saved, "identity"), "finished", finished)));
}

static void publish_checkpoint(stage *self, const char *folder, const json_t *index, bool branch) {
    stage_publish(self, "start",
                  json_build("{sI so sO? sb sO*}", "step", json_get_integer(index, "step", 0), "checkpoint",
                             json_text(folder), "cursor", json_object_get(json_object_get(index, "state"), "cursor"),
                             "branch", branch, branch ? "parent_identity" : "identity",
                             json_object_get(index, "identity")));
}

static bool verify(stage *self, const char *folder, const json_t *index, error *err) {
    stage_progress(self, 0, "verifying %s", folder);
    return checkpoint_verify(folder, index, err);
}

/* Whether a failure to read lies in the checkpoint or the disk under it, and not in this process or the way there. */
static bool is_damage(const error *err) {
    static const int causes[] = {0, ENOENT, ENOTDIR, EISDIR, ELOOP, ENAMETOOLONG, EFBIG, EIO, EBADMSG, EUCLEAN};
    for (size_t i = 0; i < COUNT(causes); i++)
        if (err->system_cause == causes[i])
            return true;
    return false;
}

static bool try_checkpoint(stage *self, const char *folder, error *err) {
    json_t *index;
    if (!checkpoint_read_index(folder, &index, err))
        return false;
    announce_resume(self, index, false); /* a damaged checkpoint still says whose run this is */
    const bool is_whole = verify(self, folder, index, err);
    if (is_whole)
        publish_checkpoint(self, folder, index, false);
    json_decref(index);
    return is_whole;
}

/* A network's file system may fail a read and then serve it, and to give up too soon costs the steps since the last. */
static bool resume_from(stage *self, const char *folder, error *err) {
    for (int attempt = 1; !try_checkpoint(self, folder, err); attempt++) {
        if (attempt == READ_ATTEMPTS || err->system_cause == 0 || err->system_cause == ENOENT)
            return false;
        usleep(READ_PAUSE_US);
    }
    return true;
}

/* *found is the step of the newest whole checkpoint, or stays -1. */
static bool resume(stage *self, json_t *damaged, int64_t *found, error *err) {
    step_list steps;
    bool ok = run_list_checkpoints(self->folder, &steps, err);
    for (size_t i = steps.count; ok && *found < 0 && i-- > 0;) {
        const file_path folder = run_checkpoint_path(self->folder, steps.items[i]);
        if (resume_from(self, folder.text, err))
            *found = steps.items[i];
        else if (is_damage(err) && !checkpoint_is_newer(folder.text))
            json_array_append_new(damaged,
                                  json_build("{sI so}", "step", steps.items[i], "cause", json_text(err->text)));
        else
            ok = false;
    }
    free(steps.items);
    return ok;
}

static bool branch(stage *self, const char *from, error *err) {
    model_location location;
    json_t *index;
    file_path kept;
    origin_join(self);
    if (!origin_resolve(from, &kept, err) || !model_locate_on_disk(kept.text, &location, err))
        return false;
    if (!checkpoint_is(location.folder.text))
        return fail(err, ERR_INPUT,
                    "%s is not a checkpoint; to start from weights alone, name it as run.model, and unset run.from",
                    origin_source(location.folder.text, &kept) ? kept.text : location.folder.text);
    bool ok =
        checkpoint_read_index(location.folder.text, &index, err) && verify(self, location.folder.text, index, err);
    if (ok)
        publish_checkpoint(self, location.folder.text, index, true);
    json_decref(index);
    return ok;
}

/* final/ may be the only copy of its step, so it gives way only to that step again, or to a later one. With no
 * checkpoint at all, that is for a run that was killed as it finished. */
static bool protect_final(stage *self, int64_t final_step, int64_t found, error *err) {
    if (final_step <= found)
        return true;
    const int64_t steps = json_get_integer(stage_fact(self, "data"), "steps", 0);
    if (found < 0 ? self->was_finished || steps != final_step : steps < final_step)
        return fail(err, ERR_INPUT,
                    "%s finished at step %" PRId64
                    " and has no whole checkpoint of that step; start a new run in another run.dir, with run.model=%s",
                    self->folder, final_step, path_join(self->folder, RUN_FINAL).text);
    event_warn(self, "step %" PRId64 " has no whole checkpoint, so the steps after %" PRId64 " are trained again",
               final_step, MAX(found, 0));
    return true;
}

bool start_find(stage *self, const char *from, json_t *damaged, error *err) {
    json_t *stamp = run_final_stamp(self->folder);
    int64_t final_step = json_get_integer(stamp, "step", -1), found = -1;
    file_path final = path_join(self->folder, RUN_FINAL);
    if (!stamp && path_exists(final.text))
        return fail_key(err, "run.dir",
                        "%s has no " FINAL_STAMP ", so it may be yours, and the run would replace it; move it away",
                        final.text);
    bool finished = self->was_finished && path_exists(path_join(final.text, model_folder_weights(final.text)).text) &&
                    text_equal(json_get_text(stamp, "dtype"), json_get_text(self->values, "dtype"));
    if (stamp)
        announce_resume(self, stamp, finished);
    if (finished)
        stage_publish(self, "start",
                      json_build("{sI sb sO*}", "step", final_step, "finished", true, "identity",
                                 json_object_get(stamp, "identity")));
    json_decref(stamp);
    if (finished)
        return true;
    if (!resume(self, damaged, &found, err))
        return false;
    if (found < 0 && from && !branch(self, from, err))
        return blame(err, "run.from");
    if (found < 0 && !from)
        stage_publish(self, "start", json_build("{si}", "step", 0));
    return protect_final(self, final_step, found, err);
}

bool start_tidy(stage *self, const json_t *damaged, error *err) {
    if (!run_sweep_drafts(self->folder, err) || !run_sweep_drafts(path_join(self->folder, RUN_REPLACED).text, err))
        event_warn(self, "%s", err->text);
    if (!final_files_complete_stamp(self->folder, err))
        event_warn(self, "%s", err->text);
    size_t index;
    const json_t *each;
    json_array_foreach (damaged, index, each) {
        file_path folder = run_checkpoint_path(self->folder, json_get_integer(each, "step", 0));
        if (!path_exists(folder.text)) /* this process's predecessor got this far */
            continue;
        /* Beside the drafts, which is on the checkpoints' file system. */
        file_path aside = path_join(path_folder(run_draft_path(self->folder, 0).text).text, "rejected"), moved;
        if (!own_folder_set_aside(folder.text, aside.text, &moved, err))
            return false;
        event_warn(self, "passed over a checkpoint, which is now in %s: %s", moved.text, json_get_text(each, "cause"));
    }
    return true;
}
