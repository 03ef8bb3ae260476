#include "conform_trial.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"

enum { NAP_MICROSECONDS = 2000 };

volatile sig_atomic_t conform_interrupted;

child child_start(const candidate *of, const char *name, const char *const *words) {
    child self = {.code = -1,
                  .output = path_format("%s/%s.out", of->folder.text, name),
                  .errors = path_format("%s/%s.err", of->folder.text, name)};
    self.pid = fork();
    if (self.pid < 0)
        die("gradpipe conform: cannot start a process");
    if (self.pid > 0)
        return self;
    setpgid(0, 0);
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    dup2(open(self.output.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), STDOUT_FILENO);
    dup2(open(self.errors.text, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666), STDERR_FILENO);
    execvp(words[0], (char *const *)words);
    die("cannot run %s", words[0]);
}

static bool has_exited(child *self, int flags) {
    int status;
    if (self->code < 0 && TEMP_FAILURE_RETRY(waitpid(self->pid, &status, flags)) == self->pid)
        self->code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    return self->code >= 0;
}

void child_kill(child *self) {
    if (!self->pid || self->code >= 0)
        return;
    kill(-self->pid, SIGKILL);
    kill(self->pid, SIGKILL);
    has_exited(self, 0);
}

static bool nap(const candidate *of, error *err) {
    usleep(NAP_MICROSECONDS);
    if (conform_interrupted)
        return fail(err, ERR_SYSTEM, "interrupted");
    return clock_seconds() < of->deadline ||
           fail(err, ERR_SYSTEM, "no end after %g seconds (--timeout)", of->timeout_seconds);
}

bool child_wait(const candidate *of, child *self, error *err) {
    while (!has_exited(self, WNOHANG)) {
        if (!nap(of, err)) {
            child_kill(self);
            return false;
        }
    }
    return true;
}

file_path child_describe_end(const child *self) {
    buffer text = {0};
    if (!file_read(self->errors.text, &text, &(error){0}))
        text.count = 0;
    while (text.count && text.items[text.count - 1] == '\n')
        text.items[--text.count] = '\0';
    const char *last = !text.count ? "" : strrchr(text.items, '\n') ? strrchr(text.items, '\n') + 1 : text.items;
    file_path end = path_format("exited with code %d%s%s", self->code, *last ? ": " : "",
                                text_starts(last, "gradpipe: ") ? last + strlen("gradpipe: ") : last);
    free(text.items);
    return end;
}

json_t *child_answer(const child *self) {
    json_t *answer;
    return json_read_file(self->output.text, &answer, &(error){0}) ? answer : NULL;
}

/* ---- Manifests ---- */

const json_t *description_option(const json_t *description, const char *name) {
    size_t index;
    const json_t *option;
    json_array_foreach (json_object_get(description, "options"), index, option)
        if (text_equal(json_get_text(option, "name"), name))
            return option;
    return NULL;
}

/* The option of `stage` that SECTION.KEY=VALUE sets, or NULL. */
static const json_t *option_set_by(const char *setting, const char *stage, const json_t *description) {
    const file_path key = path_format("%.*s", (int)strcspn(setting, "="), setting);
    if (text_starts(key.text, "run."))
        return description_option(description, key.text);
    return text_starts(key.text, path_format("%s.", stage).text)
               ? description_option(description, key.text + strlen(stage) + 1)
               : NULL;
}

static bool is_taken(const candidate *of, bool is_shipped, const char *setting) {
    const char *stage;
    json_t *description;
    json_object_foreach (of->shipped, stage, description)
        if ((is_shipped || !text_equal(stage, of->name)) && option_set_by(setting, stage, description))
            return true;
    return !is_shipped && option_set_by(setting, of->name, of->description);
}

/* Each counts only where some stage declares it. */
static text_list usual_settings(const candidate *of, int64_t replicas) {
    static const char *const fixed[] = {"run.device=cpu",    "loader.data=share:text/stories.txt",
                                        "loader.split=99/1", "loader.batch=6",
                                        "loader.seq_len=32", "trainer.lr=0.003",
                                        "trainer.threads=1", "trainer.eval_every=10"};
    text_list settings = {0};
    for (size_t i = 0; i < COUNT(fixed); i++)
        PUSH(&settings, text_copy(fixed[i]));
    PUSH(&settings, text_format("run.model=%s/model/final", of->folder.text));
    PUSH(&settings, text_format("run.steps=%d", CONFORM_STEPS));
    PUSH(&settings, text_format("loader.cache=%s/cache", of->folder.text));
    PUSH(&settings, text_format("trainer.replicas=%" PRId64, replicas));
    PUSH(&settings, text_format("checkpointer.every=%d", CONFORM_SAVE_EVERY));
    return settings;
}

static bool is_displaced(const candidate *of, const char *setting) {
    size_t key_size = strcspn(setting, "=") + 1;
    EACH (override, &of->overrides)
        if (strncmp(*override, setting, key_size) == 0 ||
            (text_starts(*override, "loader.source=") && text_starts(setting, "loader.data=")) ||
            ((text_starts(*override, "loader.source=") || text_starts(*override, "loader.valid=")) &&
             text_starts(setting, "loader.split=")))
            return true;
    return false;
}

static text_list settings_of(const candidate *of, bool is_shipped, int64_t replicas) {
    text_list usual = usual_settings(of, replicas), settings = {0};
    bool holds_out = is_taken(of, is_shipped, "loader.split=") && !is_displaced(of, "loader.split=");
    EACH (setting, &usual)
        if (is_taken(of, is_shipped, *setting) && !is_displaced(of, *setting) &&
            (holds_out || !text_starts(*setting, "trainer.eval_every=")))
            PUSH(&settings, text_copy(*setting));
    EACH (override, &of->overrides)
        if (!is_shipped || is_taken(of, true, *override))
            PUSH(&settings, text_copy(*override));
    text_list_free(&usual);
    return settings;
}

text_list candidate_flags(const candidate *self) {
    text_list settings = settings_of(self, false, self->replicas), flags = {0};
    EACH (setting, &settings) {
        const json_t *option = option_set_by(*setting, self->name, self->description);
        const char *value = strchr(*setting, '=');
        if (option && value[1])
            PUSH(&flags, text_format("--%s%s", json_get_text(option, "name"), value));
    }
    text_list_free(&settings);
    return flags;
}

static file_path write_file(const candidate *of, const char *name, const char *text) {
    file_path path = path_join(of->folder.text, name);
    error err;
    if (!file_replace(path.text, text, strlen(text), false, &err))
        die("gradpipe conform: %s", err.text);
    return path;
}

static bool describe_shipped(candidate *self, error *err) {
    static const char *const stages[] = {"loader", "trainer", "averager", "checkpointer", "logger"};
    self->shipped = json_object();
    for (size_t i = 0; i < COUNT(stages); i++) {
        const file_path program = path_format("gradpipe-%s", stages[i]);
        child asked = child_start(self, stages[i], (const char *[]){program.text, "--describe", NULL});
        if (!child_wait(self, &asked, err) || json_object_set_new(self->shipped, stages[i], child_answer(&asked)) != 0)
            return fail(err, ERR_SYSTEM, "%s --describe %s", program.text, child_describe_end(&asked).text);
    }
    return true;
}

/* One step from random weights gives a folder with a tokenizer, which is what a loader of any kind can work with. */
bool candidate_prepare(candidate *self, error *err) {
    const file_path config =
        write_file(self, "config.json",
                   "{\"model_type\": \"llama\", \"vocab_size\": 257, \"hidden_size\": 16, \"intermediate_size\": 32, "
                   "\"num_hidden_layers\": 1, \"num_attention_heads\": 2, \"max_position_embeddings\": 512}");
    const file_path manifest = write_file(self, "model.pipe",
                                          "[run]\nsteps = 1\ndevice = cpu\n[loader]\ndata = "
                                          "synthetic\nseq_len = 8\n[checkpointer]\nevery = never\n");
    const file_path model = path_format("run.model=%s", config.text),
                    folder = path_format("run.dir=%s/model", self->folder.text);
    child maker = child_start(
        self, "model",
        (const char *[]){"gradpipe", "run", manifest.text, model.text, "run.tokenizer=bytes", folder.text, NULL});
    return child_wait(self, &maker, err) &&
           (maker.code == 0 || fail(err, ERR_SYSTEM, "making a model: the run %s", child_describe_end(&maker).text)) &&
           describe_shipped(self, err);
}

/* ---- Trials ---- */

void trial_start(const candidate *of, trial *self) {
    bool is_shipped = text_equal(self->command, "");
    self->folder = path_join(of->folder.text, self->name);
    const file_path text =
        path_format("[witness]\ncommand = gradpipe conform --witness\n[wiring]\nloader -> %strainer\n"
                    "trainer <-> averager\ntrainer -> checkpointer\n* -> logger\n* -> witness\n",
                    text_equal(of->name, "filter") ? "filter -> " : "");
    const file_path manifest = write_file(of, "trial.pipe", text.text);
    text_list words = {0}, settings = settings_of(of, is_shipped, self->replicas ? self->replicas : of->replicas);
    PUSH(&words, text_copy("gradpipe"));
    PUSH(&words, text_copy("run"));
    PUSH(&words, text_copy(manifest.text));
    PUSH(&words, text_format("run.dir=%s", self->folder.text));
    PUSH(&words, text_format("run.max_restarts=%d", self->may_restart));
    PUSH(&words, text_format("%s.command=%s", of->name, self->command ? self->command : of->command));
    EACH (setting, &settings)
        PUSH(&words, *setting);
    free(settings.items);
    PUSH(&words, NULL);
    if (!self->is_held)
        trial_release(self);
    self->supervisor = child_start(of, self->name, (const char *const *)words.items);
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
    child asked = child_start(of, "status", (const char *[]){"gradpipe", "status", self->folder.text, "--json", NULL});
    json_t *status = child_wait(of, &asked, &(error){0}) ? child_answer(&asked) : NULL, *each;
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
    while (trial_read(self).step < CONFORM_HELD_STEP || (*stage_pid = find_stage(of, self)) <= 1) {
        if (has_exited(&self->supervisor, WNOHANG))
            return fail(err, ERR_SYSTEM, "the run %s", child_describe_end(&self->supervisor).text);
        if (!nap(of, err))
            return give_up(self, err);
    }
    return !has_exited(&self->supervisor, WNOHANG) ||
           fail(err, ERR_SYSTEM, "the run went on to its end while a logger had not answered `secure`");
}

bool trial_end(const candidate *of, trial *self, int code, error *err) {
    if (!child_wait(of, &self->supervisor, err))
        return give_up(self, err);
    return self->supervisor.code == code ||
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
        result.starts += text_equal(event, "facts");
        result.changes_gradients |=
            json_get_flag(json_object_get(json_object_get(record, "facts"), "averaging"), "changes_gradients");
    }
    json_decref(records);
    return result;
}
