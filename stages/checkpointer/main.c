/* gradpipe-checkpointer: snapshots to durable folders, retention, and final/. */
#include "base/clock.h"
#include "best.h"
#include "export.h"
#include "formats/run/own_folder.h"
#include "retention.h"
#include "spread.h"
#include "start.h"
#include "wire/events.h"
#include "writer.h"

typedef struct {
    const char *from;
    interval every;
    int64_t keep;
    int dtype;
    bool at_end;
} checkpointer_settings;

static checkpointer_settings settings;
static tower_source towers;

#define AT(field) OPTION_AT(checkpointer_settings, field)
static const option options[] = {
    {"run.from", AT(from),
     .help = "A checkpoint to branch from, or a run folder for its newest. Weights, optimizer state and step carry on, "
             "and the place in the data if that is the same."},
    {"every", AT(every), .fallback = "10m", .resume = RESUME_FREE,
     .help = "How often to save, besides at the end and at each best validation loss. With never, a finished run "
             "leaves final/ alone; a stopped one still saves."},
    {"at_end", AT(at_end), .fallback = "true", .resume = RESUME_FREE,
     .help = "Save when the run finishes or is stopped. With false there is no final/, and the same command starts "
             "again from the last scheduled checkpoint, or from the beginning."},
    {"keep", AT(keep), .fallback = "3", .min = 1, .word = "all", .resume = RESUME_FREE,
     .help = "How many of the newest checkpoints stay, beside the best."},
    {"dtype", AT(dtype), .fallback = "fp32", .choices = DTYPE_CHOICES, .resume = RESUME_FREE,
     .help = "The type of the weights in final/ and best/."},
    {0},
};

static json_t *stamped_identity(const stage *self) {
    json_t *identity = json_copy(self->identity), *value;
    const char *key;
    json_object_foreach (self->identity, key, value)
        if (json_is_string(value) && *json_string_value(value) == '/')
            json_object_set_new(identity, key, json_text(run_stamped_value(json_string_value(value)).text));
    return identity;
}

static bool write_final(stage *self, const json_t *header, const char *source, error *err) {
    json_t *stamp =
        json_build("{sI ss sO? so ss*}", "step", message_step(header), "dtype", json_get_text(self->values, "dtype"),
                   "weights_hash", json_object_get(header, "weights_hash"), "identity", stamped_identity(self),
                   "trained_sample", json_get_text(stage_fact(self, "data"), "trained_sample"));
    stage_progress(self, message_step(header), "writing " RUN_FINAL);
    const bool has_best = !json_get_flag(stage_fact(self, "data"), "valid_is_training_data");
    bool ok = (!has_best || best_write(self->folder, header, stamp, settings.dtype, err)) &&
              export_stamped(source, path_join(self->folder, RUN_FINAL).text, settings.dtype, stamp, err);
    json_decref(stamp);
    return ok;
}

static void tell_of_kept_files(stage *self) {
    text_list paths = own_folder_take_kept();
    EACH (path, &paths)
        event_warn(self, "a file that may be yours was in the way, and is now %s", *path);
    text_list_free(&paths);
}

static bool save(stage *self, intake *source, const json_t *header, const companion_list *companions, error *err) {
    static standings earlier;
    /* What a swarm's state replaces lies apart, where nothing prunes or overwrites it. */
    const bool is_replaced = text_equal(json_get_text(header, "reason"), "replaced");
    const file_path home = is_replaced ? path_join(self->folder, RUN_REPLACED) : path_format("%s", self->folder);
    double start = clock_seconds();
    int64_t step = message_step(header), bytes;
    file_path folder = run_checkpoint_path(home.text, step);
    if (is_replaced)
        folder = own_folder_free_path(folder.text);
    file_path draft = run_draft_path(home.text, step);
    bool kept = !json_get_flag(header, "weights_only");
    bool ok = own_folder_discard(draft.text, folder.text, err) && writer_check_room(header, &towers, draft.text, err) &&
              writer_take_snapshot(self, source, header, companions, &towers, draft.text, &bytes, err);
    if (ok && kept)
        ok = folder_make(path_folder(folder.text).text, err) && own_folder_publish(draft.text, folder.text, err);
    if (ok && kept) {
        tower_source_move(&towers, folder.text);
        event_send_once(self, "checkpoint",
                        json_build("{sI so sO sI sf}", "step", step, "path", json_text(folder.text), "reason",
                                   json_object_get(header, "reason"), "bytes", bytes, "seconds",
                                   clock_seconds() - start),
                        path_format("%s checkpoint %s", json_get_text(header, "reason"), path_name(folder.text)).text);
        if (!is_replaced)
            retention_prune(&earlier, home.text, step, settings.keep);
    }
    if (ok && text_equal(json_get_text(header, "reason"), "final"))
        ok = write_final(self, header, kept ? folder.text : draft.text, err);
    own_folder_discard(draft.text, folder.text, &(error){0});
    tell_of_kept_files(self);
    return ok || wrap(err, "saving step %" PRId64, step);
}

static void warn_of_failure(stage *self, const error *cause) {
    step_list steps = run_checkpoint_steps(self->folder);
    const file_path last = steps.count
                               ? path_format("the checkpoint of step %" PRId64 " stands", steps.items[steps.count - 1])
                               : path_format("there is no checkpoint yet");
    free(steps.items);
    event_warn(self, "%s; %s, and saving will be tried again", cause->text, last.text);
}

static bool serve(stage *self, const companion_list *companions, error *err) {
    intake *source = intake_new(self);
    for (const json_t *header; (header = intake_next(source));) {
        const int64_t step = message_step(header);
        const bool saved = save(self, source, header, companions, err);
        if (!saved && (self->finishing || !json_get_flag(header, "may_fail")))
            return self->finishing;
        if (!saved)
            warn_of_failure(self, err);
        events_flush(self, -1); /* the trainer's last record must follow ours */
        if (self->shards_across)
            spread_settle(self, header, saved ? NULL : err->text);
        intake_answer(source, saved ? NULL : err->text);
        stage_progress(self, step, "waiting for a snapshot");
    }
    return true;
}

static bool run(stage *self, error *err) {
    static companion_list companions;
    if (self->host_rank > 0) {
        stage_ready(self, NULL);
        spread_follow(self);
        return true;
    }
    json_t *damaged = json_array();
    stage_publish(self, "saving",
                  json_build("{ss sb sb}", "every", json_get_text(self->values, "every"), "not_at_end",
                             !settings.at_end, "merges", true));
    if (!(self->restarted || start_find(self, settings.from, damaged, err)) ||
        !companions_gather(stage_fact(self, "model"), stage_fact(self, "export"), stage_fact(self, "tokenizer"),
                           &companions, err))
        return false;
    if (!self->restarted) /* in case this process dies before it has tidied */
        stage_keep(self, "damaged", json_incref(damaged));
    stage_ready(self, NULL);
    if (self->restarted) /* another program in this place will have left none */
        json_array_extend(damaged, json_object_get(self->kept, "damaged"));
    if (!start_tidy(self, damaged, err) ||
        !tower_source_open(&towers, self->folder, stage_fact(self, "export"), &companions, err))
        return false;
    tell_of_kept_files(self);
    json_array_clear(damaged);
    stage_keep(self, "damaged", damaged);
    return serve(self, &companions, err);
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "checkpointer",
        .summary = "Writes checkpoints in the background, prunes them, finds where a run resumes, and writes final/ "
                   "and best/.",
        .options = (const option_group[]){{options, &settings}, {0}},
        .ports = (const port_spec[]){{"snapshots", PORT_IN, .serves = true}, EVENTS_PORT, {0}},
        .commands = "run|check",
        .facts = "start|saving",
        .restarts_in_place = true,
        .spans_hosts = true,
        .tools = (const stage_tool[]){{"export", export_main}, {0}},
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
