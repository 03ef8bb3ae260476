#include "checks.h"

#include <math.h>
#include <unistd.h>

#include "formats/run/run_folder.h"
#include "supervisor/commands/commands.h"
#include "supervisor/manifest/description.h"

enum { SIGNAL_MICROSECONDS = 100000 };
static const double ROUNDING = 1e-4;

typedef struct {
    const char *type, *direction;
    bool serves, segment;
} needed_port;

static const struct {
    const char *name, *fact;
    needed_port ports[3];
} roles[] = {
    {"loader", "data", {{"batches", "out", true, true}}},
    {"filter", NULL, {{"batches", "in", false, false}, {"batches", "out", true, true}}},
    {"averager", NULL, {{"gradients", "both", true, true}}},
    {"checkpointer", "start", {{"snapshots", "in", true, false}, {"events", "out", false, false}}},
    {"logger", NULL, {{"events", "in", true, false}}},
    {"trainer",
     "model",
     {{"batches", "in", false, false}, {"gradients", "both", false, true}, {"snapshots", "out", false, true}}},
};

static size_t role_of(const char *name) {
    size_t index = 0;
    while (index < COUNT(roles) && !text_equal(roles[index].name, name))
        index++;
    return index;
}

bool conform_knows_stage(const char *name) {
    return role_of(name) < COUNT(roles);
}

static bool is_a(const check_context *self, const char *name) {
    return text_equal(self->stage.name, name);
}

static bool skip(check_context *self, const char *reason) {
    self->skipped = reason;
    return true;
}

/* ---- Before a run ---- */

static bool ask(const candidate *stage, const char *mode, const text_list *flags, json_t **answer, error *err) {
    const char **arguments = NEW_ARRAY(const char *, flags->count + 2);
    arguments[0] = mode;
    for (size_t i = 0; i < flags->count; i++)
        arguments[1 + i] = flags->items[i];
    child asked = child_start(&stage->bench, mode + strlen("--"), stage->command, arguments);
    free(arguments);
    if (!child_wait(&stage->bench, &asked, err))
        return false;
    *answer = child_answer(&asked);
    const char *key = json_get_text(*answer, "key"), *cause = json_get_text(*answer, "cause");
    if (child_exited_with(&asked, ERR_INPUT) && cause)
        return fail(err, ERR_SYSTEM, "it refused %s: %s; options go after the command, as %s.KEY=VALUE",
                    key && *key ? key : "its options", cause, stage->name);
    return (*answer && child_exited_with(&asked, 0)) ||
           fail(err, ERR_SYSTEM, "it %s one JSON object, and %s", *answer ? "printed" : "did not print",
                child_describe_end(&asked).text);
}

static bool has_port(const json_t *description, const needed_port *needed, error *err) {
    const json_t *port = description_port(description, needed->type, needed->direction);
    if (port && json_get_flag(port, "serves") == needed->serves && (json_get_flag(port, "segment") || !needed->segment))
        return true;
    return fail(err, ERR_SYSTEM, "`ports` needs one of type %s and direction %s, %s `serves`%s", needed->type,
                needed->direction, needed->serves ? "with" : "without", needed->segment ? ", with `segment`" : "");
}

static bool check_describe(check_context *self, error *err) {
    candidate *stage = &self->stage;
    if (!ask(stage, "--describe", &(text_list){0}, &stage->description, err) ||
        !description_check(stage->description, err))
        return false;
    if (!description_lists(stage->description, "commands", "run"))
        return fail(err, ERR_SYSTEM, "`commands` lacks run");
    const char *fact = roles[role_of(stage->name)].fact;
    if (fact && !description_lists(stage->description, "facts", fact))
        return fail(err, ERR_SYSTEM, "`facts` lacks %s, which the other stages need of a %s", fact, stage->name);
    const needed_port *ports = roles[role_of(stage->name)].ports;
    for (size_t i = 0; i < COUNT(roles[0].ports) && ports[i].type; i++)
        if (!has_port(stage->description, &ports[i], err))
            return false;
    return true;
}

/* Adds a flag for each value that is set. */
static bool gives_values(const json_t *description, const json_t *values, text_list *flags, error *err) {
    size_t index;
    const json_t *option;
    json_array_foreach (json_object_get(description, "options"), index, option) {
        const char *name = json_get_text(option, "name");
        const json_t *value = json_object_get(values, name);
        if (!json_is_string(value) && !json_is_null(value))
            return fail(err, ERR_SYSTEM, "`values` must give %s as text, or as null if it is unset", name);
        if (json_string_length(value))
            PUSH(flags, text_format("--%s=%s", name, json_string_value(value)));
    }
    return true;
}

/* run.pipe holds the values, and is a manifest itself. */
static bool check_options(check_context *self, error *err) {
    text_list flags = candidate_flags(&self->stage), spelled = {0};
    json_t *first = NULL, *second = NULL, *value;
    const char *name;
    bool ok = ask(&self->stage, "--check", &flags, &first, err) &&
              gives_values(self->stage.description, json_object_get(first, "values"), &spelled, err) &&
              (ask(&self->stage, "--check", &spelled, &second, err) || wrap(err, "given its own `values`"));
    json_object_foreach (json_object_get(first, "values"), name, value)
        if (ok && !json_equal(value, json_object_get(json_object_get(second, "values"), name)))
            ok = fail(err, ERR_SYSTEM, "given its own `values`, it spells %s in another way", name);
    json_decref(first);
    json_decref(second);
    text_list_free(&flags);
    text_list_free(&spelled);
    return ok;
}

/* ---- Whole runs ---- */

/* A logger need not keep metrics.jsonl; one that does must have each step once. */
static bool keeps_each_step_once(const trial *ended, error *err) {
    const file_path path = path_join(ended->folder.text, RUN_METRICS);
    json_t *records = read_records(path.text), *record;
    size_t index;
    int64_t next = 1;
    bool ok = true;
    json_array_foreach (records, index, record)
        if (text_equal(json_get_text(record, "event"), "step"))
            ok = ok && json_get_integer(record, "step", 0) == next++;
    json_decref(records);
    return !path_exists(path.text) || (ok && next == CONFORM_STEPS + 1) ||
           fail(err, ERR_SYSTEM, RUN_METRICS " does not have each step once, in order, from step %" PRId64 " on",
                next - !ok);
}

static bool finishes(check_context *self, trial *started, trial_result *result, error *err) {
    if (!trial_end(&self->stage, started, 0, err))
        return false;
    *result = trial_read(started);
    for (int step = 1; step <= CONFORM_STEPS; step++)
        if (!isfinite(result->losses[step]))
            return fail(err, ERR_SYSTEM, "step %d of %d has no finite loss", step, CONFORM_STEPS);
    return (*result->weights_hash || fail(err, ERR_SYSTEM, "there is no `done` record with a weights_hash")) &&
           keeps_each_step_once(started, err);
}

static bool run_through(check_context *self, trial planned, trial_result *result, error *err) {
    trial_start(&self->stage, &planned);
    return finishes(self, &planned, result, err);
}

/* A tolerance of 0 also compares the weights. */
static bool agrees(const trial_result *found, const trial_result *expected, double tolerance, const char *other,
                   error *err) {
    for (int step = 1; step <= CONFORM_STEPS; step++)
        if (!(fabs(found->losses[step] - expected->losses[step]) <= tolerance * expected->losses[step]))
            return fail(err, ERR_SYSTEM, "the loss of step %d is %.9g, and %.9g %s", step, found->losses[step],
                        expected->losses[step], other);
    return tolerance > 0 || text_equal(found->weights_hash, expected->weights_hash) ||
           fail(err, ERR_SYSTEM, "weights_hash is %s, and %s %s", found->weights_hash, expected->weights_hash, other);
}

static bool ends_alike(check_context *self, trial *started, error *err) {
    trial_result result;
    return finishes(self, started, &result, err) && agrees(&result, &self->undisturbed, 0, "in the first run", err);
}

static bool check_runs(check_context *self, error *err) {
    return run_through(self, (trial){.name = "runs"}, &self->undisturbed, err);
}

static bool final_loss(const candidate *stage, const char *run, double *loss, error *err) {
    const file_path final = path_format("%s/%s/" RUN_FINAL, stage->bench.folder.text, run);
    child asked = child_start(&stage->bench, "eval", GRADPIPE_COMMAND,
                              (const char *[]){"eval", final.text, "loader.valid=synthetic", "loader.rows=4",
                                               "loader.seq_len=16", "run.device=cpu", "--json", NULL});
    if (!child_wait(&stage->bench, &asked, err))
        return false;
    json_t *report = child_answer(&asked);
    *loss = json_get_figure(report, "loss");
    json_decref(report);
    return child_exited_with(&asked, 0) ||
           fail(err, ERR_SYSTEM, "`gradpipe eval` of final/ %s", child_describe_end(&asked).text);
}

static bool check_results(check_context *self, error *err) {
    if (is_a(self, "loader") || is_a(self, "filter") || is_a(self, "trainer"))
        return skip(self, "the protocol leaves them to the stage");
    if (is_a(self, "averager") && self->undisturbed.changes_gradients)
        return skip(self, "it says that it changes gradients");
    trial_result shipped;
    double own, expected;
    if (!run_through(self, (trial){"shipped", .command = ""}, &shipped, err) ||
        !agrees(&self->undisturbed, &shipped, is_a(self, "averager") ? ROUNDING : 0, "with the shipped stage", err))
        return false;
    return !is_a(self, "checkpointer") ||
           (final_loss(&self->stage, "runs", &own, err) && final_loss(&self->stage, "shipped", &expected, err) &&
            (own == expected ||
             fail(err, ERR_SYSTEM, "final/ has a loss of %.9g, and %.9g with the shipped stage", own, expected)));
}

static bool check_repeats(check_context *self, error *err) {
    trial again = {.name = "repeats"};
    trial_start(&self->stage, &again);
    return ends_alike(self, &again, err);
}

static bool check_replicas(check_context *self, error *err) {
    if (is_a(self, "trainer") && !description_option(self->stage.description, "replicas"))
        return skip(self, "it has no option `replicas`");
    trial_result more;
    return run_through(self, (trial){"replicas", .replicas = self->stage.replicas + 1}, &more, err) &&
           (more.changes_gradients || agrees(&more, &self->undisturbed, ROUNDING, "with one replica fewer", err));
}

static bool check_unknown(check_context *self, error *err) {
    trial noisy = {"unknown", .command = "gradpipe conform --relay noise"};
    trial_start(&self->stage, &noisy);
    return ends_alike(self, &noisy, err);
}

/* ---- Runs that are struck in their middle ---- */

static bool start_held(check_context *self, trial *planned, pid_t *stage_pid, error *err) {
    planned->is_held = true;
    trial_start(&self->stage, planned);
    return trial_reach_middle(&self->stage, planned, stage_pid, err);
}

static bool check_resumes(check_context *self, error *err) {
    trial stopped = {.name = "resumes"};
    pid_t pid;
    if (!start_held(self, &stopped, &pid, err))
        return false;
    kill(stopped.supervisor.process.pid, SIGTERM);
    if (!trial_end(&self->stage, &stopped, EXIT_STOPPED, err))
        return wrap(err, "told to stop");
    trial_release(&stopped);
    trial_start(&self->stage, &stopped);
    if (!ends_alike(self, &stopped, err))
        return wrap(err, "resumed");
    /* That would end with the same weights too. */
    return trial_read(&stopped).beginnings == 1 ||
           fail(err, ERR_SYSTEM, "the run started again from the beginning, and not from a checkpoint");
}

/* A stage need not report them, so the supervisor is told too, as under a scheduler. */
static bool check_signals(check_context *self, error *err) {
    trial signalled = {.name = "signals"};
    pid_t pid;
    if (!start_held(self, &signalled, &pid, err))
        return false;
    kill(-pid, SIGUSR1);
    kill(-pid, SIGTERM);
    kill(-pid, SIGINT);
    usleep(SIGNAL_MICROSECONDS);
    kill(signalled.supervisor.process.pid, SIGTERM);
    return trial_end(&self->stage, &signalled, EXIT_STOPPED, err);
}

static bool check_kill(check_context *self, error *err) {
    trial killed = {"kill", .may_restart = true};
    pid_t pid;
    if (!start_held(self, &killed, &pid, err))
        return false;
    kill(-pid, SIGKILL);
    trial_release(&killed);
    return ends_alike(self, &killed, err);
}

static bool check_swap(check_context *self, error *err) {
    const candidate *stage = &self->stage;
    if (!json_get_flag(stage->description, "restarts_in_place"))
        return skip(self, "it does not declare restarts_in_place");
    trial swapped = {.name = "swap"};
    pid_t pid;
    if (!start_held(self, &swapped, &pid, err))
        return false;
    child order = child_start(&stage->bench, "ctl", GRADPIPE_COMMAND,
                              (const char *[]){"ctl", swapped.folder.text, "swap", stage->name, stage->command, NULL});
    bool ok =
        child_wait(&stage->bench, &order, err) &&
        (child_exited_with(&order, 0) || fail(err, ERR_SYSTEM, "`gradpipe ctl` %s", child_describe_end(&order).text));
    trial_release(&swapped);
    ok = ok && ends_alike(self, &swapped, err);
    child_kill(&swapped.supervisor);
    return ok;
}

/* ---- What only the relay can see ---- */

static bool probe(check_context *self, error *err) {
    if (self->probe)
        return true;
    trial probed = {"probe", "gradpipe conform --relay probe", .is_held = true};
    trial_start(&self->stage, &probed);
    return trial_end(&self->stage, &probed, ERR_SYSTEM, err) &&
           (json_read_file(path_format("%s.probe", probed.folder.text).text, &self->probe, err) ||
            fail(err, ERR_SYSTEM, "the run %s", child_describe_end(&probed.supervisor).text));
}

static bool check_folder(check_context *self, error *err) {
    return probe(self, err) &&
           (!json_get_text(self->probe, "wrote") ||
            fail(err, ERR_SYSTEM, "it made %s in the run folder before `go`", json_get_text(self->probe, "wrote")));
}

static bool check_heartbeat(check_context *self, error *err) {
    if (!json_get_flag(self->stage.description, "heartbeat"))
        return skip(self, "it does not declare heartbeat");
    return probe(self, err) &&
           (json_get_flag(self->probe, "beats") ||
            fail(err, ERR_SYSTEM, "it was silent for many heartbeat_seconds while it waited for `go`"));
}

static bool check_lifeline(check_context *self, error *err) {
    return probe(self, err) && (json_get_flag(self->probe, "exits") ||
                                fail(err, ERR_SYSTEM, "it was still running after %d seconds", CONFORM_EXIT_SECONDS));
}

const conform_check conform_checks[] = {
    {"describe", "--describe has the ports and facts of its role", check_describe, .is_basis = true},
    {"options", "--check gives each option in one spelling", check_options, .is_basis = true},
    {"runs", "a run finishes, with a finite loss at every step", check_runs, .is_basis = true},
    {"results", "the results are those of the shipped stage", .run = check_results},
    {"repeats", "a second run ends with the same weights", .run = check_repeats},
    {"replicas", "one more replica gives the same losses, to rounding", .run = check_replicas},
    {"unknown", "it ignores unknown messages, fields and facts", .run = check_unknown},
    {"resumes", "a run that is stopped and resumed ends with the same weights", .run = check_resumes},
    {"signals", "it survives SIGUSR1, SIGTERM and SIGINT", .run = check_signals},
    {"kill", "after SIGKILL the run ends with the same weights", .run = check_kill},
    {"swap", "swapped for itself, the run ends with the same weights", .run = check_swap},
    {"folder", "it leaves the run folder alone before go", .run = check_folder},
    {"heartbeat", "it speaks while it waits", .run = check_heartbeat},
    {"lifeline", "it exits at end-of-file on the lifeline", .run = check_lifeline},
    {0},
};
