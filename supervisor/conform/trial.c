#include "trial.h"

#include <math.h>

static const char *command_of(const candidate *of, const trial *self) {
    if (self->command)
        return self->command;
    return self->is_held && text_equal(of->name, "trainer") ? "gradpipe conform --relay gate" : of->command;
}

void trial_start(const candidate *of, trial *self) {
    bool is_shipped = text_equal(self->command, "");
    self->folder = path_join(of->bench.folder.text, self->name);
    const file_path text =
        path_format("[observer]\ncommand = gradpipe conform --observer\n[wiring]\nloader -> %strainer\n"
                    "trainer <-> averager\ntrainer -> checkpointer\n* -> logger\n* -> observer\n",
                    text_equal(of->name, "filter") ? "filter -> " : "");
    const file_path manifest = candidate_write_file(of, "trial.pipe", text.text);
    text_list words = {0},
              settings = candidate_settings(of, is_shipped, self->replicas ? self->replicas : of->replicas);
    PUSH(&words, text_copy("run"));
    PUSH(&words, text_copy(manifest.text));
    PUSH(&words, text_format("run.dir=%s", self->folder.text));
    PUSH(&words, text_format("run.max_restarts=%d", self->may_restart));
    PUSH(&words, text_format("%s.command=%s", of->name, command_of(of, self)));
    if (!text_equal(of->name, "trainer")) /* a resume would keep the gate */
        PUSH(&words, text_format("trainer.command=%s", self->is_held ? "gradpipe conform --relay gate-shipped" : ""));
    EACH (setting, &settings)
        PUSH(&words, *setting);
    free(settings.items);
    PUSH(&words, NULL);
    self->supervisor = child_start(&of->bench, self->name, GRADPIPE_COMMAND, (const char *const *)words.items);
    text_list_free(&words);
}

void trial_release(const trial *self) {
    error err;
    if (!file_replace(path_format("%s.open", self->folder.text).text, "", 0, false, &err))
        die("gradpipe conform: %s", err.text);
}

static bool give_up(trial *self, error *err) {
    child_kill(&self->supervisor);
    return wrap(err, "at step %" PRId64 " of %d", trial_read(self).step, CONFORM_STEPS);
}

static pid_t find_stage(const candidate *of, const trial *self) {
    child asked = child_start(&of->bench, "status", GRADPIPE_COMMAND,
                              (const char *[]){"status", self->folder.text, "--json", NULL});
    json_t *status = child_wait(&of->bench, &asked, &(error){0}) ? child_answer(&asked) : NULL, *each;
    size_t index;
    pid_t pid = 0;
    json_array_foreach (json_object_get(status, "stages"), index, each)
        if (text_equal(json_get_text(each, "name"), of->name) ||
            text_equal(json_get_text(each, "name"), path_format("%s.0", of->name).text))
            pid = (pid_t)json_get_integer(each, "pid", 0);
    json_decref(status);
    return pid;
}

bool trial_reach_middle(const candidate *of, trial *self, pid_t *stage_pid, error *err) {
    while (trial_read(self).step < CONFORM_HELD_STEP - 2 || (*stage_pid = find_stage(of, self)) <= 1) {
        if (child_has_ended(&self->supervisor))
            return fail(err, ERR_SYSTEM, "the run %s", child_describe_end(&self->supervisor).text);
        if (!work_folder_sleep(&of->bench, err))
            return give_up(self, err);
    }
    return true;
}

bool trial_end(const candidate *of, trial *self, int code, error *err) {
    if (!child_wait(&of->bench, &self->supervisor, err))
        return give_up(self, err);
    return child_exited_with(&self->supervisor, code) ||
           fail(err, ERR_SYSTEM, "the run %s", child_describe_end(&self->supervisor).text);
}

json_t *read_records(const char *path) {
    json_t *records = json_array();
    buffer text = {0};
    if (file_read(path, &text, &(error){0}) && text.count)
        for (const char *line = text.items, *end; (end = strchr(line, '\n')); line = end + 1)
            json_array_append_new(records, json_loadb(line, (size_t)(end - line), 0, NULL));
    free(text.items);
    return records;
}

trial_result trial_read(const trial *self) {
    trial_result result = {0};
    for (size_t i = 0; i < COUNT(result.losses); i++)
        result.losses[i] = NAN;
    json_t *records = read_records(path_format("%s.seen", self->folder.text).text), *record;
    size_t index;
    json_array_foreach (records, index, record) {
        const char *event = json_get_text(record, "event"), *hash = json_get_text(record, "weights_hash");
        int64_t step = json_get_integer(record, "step", 0);
        if (text_equal(event, "step") && step >= 1 && step <= CONFORM_STEPS)
            result.losses[result.step = step] = json_get_figure(record, "loss");
        if (text_equal(event, "done") && hash)
            snprintf(result.weights_hash, sizeof result.weights_hash, "%s", hash);
        result.beginnings += text_equal(event, "step") && step == 1;
        result.changes_gradients |=
            json_get_flag(json_object_get(json_object_get(record, "facts"), "averaging"), "changes_gradients");
    }
    json_decref(records);
    return result;
}
