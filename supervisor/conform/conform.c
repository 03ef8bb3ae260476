#include "conform.h"

#include <unistd.h>

#include "base/clock.h"
#include "base/options.h"
#include "checks.h"

typedef struct {
    bool json;
    double timeout;
    text_list only;
} conform_settings;

#define AT(field) OPTION_AT(conform_settings, field)
static const option options[] = {
    {"json", AT(json), .fallback = "false", .help = "Print one JSON object."},
    {"timeout", AT(timeout), .fallback = "60", .min = 0.1, .max = 1e6, .help = "The seconds that each check may take."},
    {"only", AT(only), .help = "The checks to run, beside describe, options and runs, which the others build on."},
    {0},
};

static bool is_listed(const text_list *names, const char *name) {
    EACH (each, names)
        if (text_equal(*each, name))
            return true;
    return false;
}

static bool check_override(const char *override, const char *stage, error *err) {
    static const char *const ours[] = {
        "run.dir=",         "run.steps=",        "run.epochs=",        "run.max_restarts=",
        "trainer.command=", "trainer.replicas=", "checkpointer.every="};
    size_t key_size = strcspn(override, "=");
    if (!override[key_size] || !memchr(override, '.', key_size))
        return fail(err, ERR_INPUT, "%s is not section.key=value; put the stage's whole command in quotes", override);
    bool is_ours = text_starts(override, path_format("%s.command=", stage).text);
    for (size_t i = 0; i < COUNT(ours); i++)
        is_ours |= text_starts(override, ours[i]);
    return !is_ours || fail(err, ERR_INPUT, "%.*s is set by the checks themselves", (int)key_size, override);
}

static bool check_usage(const candidate *stage, const text_list *only, error *err) {
    if (!conform_knows_stage(stage->name))
        return fail(err, ERR_INPUT, "STAGE is " CONFORM_STAGES ", not %s", stage->name);
    if (!*stage->command)
        return fail(err, ERR_INPUT, "COMMAND is empty");
    EACH (override, &stage->overrides)
        if (!check_override(*override, stage->name, err))
            return false;
    EACH (name, only) {
        const conform_check *check = conform_checks;
        while (check->name && !text_equal(check->name, *name))
            check++;
        if (!check->name)
            return fail(err, ERR_INPUT, "--only: there is no check %s", *name);
    }
    return true;
}

static void interrupt(int number) {
    conform_interrupted = number;
}

/* The runs keep their sockets in the folder too, so one that had to be killed leaves nothing elsewhere. */
static bool set_up(candidate *stage, error *err) {
    const char *temporary = getenv("TMPDIR");
    stage->bench.folder = path_join(temporary && *temporary == '/' ? temporary : "/tmp", "conform-XXXXXX");
    if (!mkdtemp(stage->bench.folder.text))
        return fail_errno(err, ERR_SYSTEM, "creating %s", stage->bench.folder.text);
    setenv("TMPDIR", stage->bench.folder.text, 1);
    setenv(CONFORM_COMMAND, stage->command, 1);
    signal(SIGINT, interrupt);
    signal(SIGTERM, interrupt);
    stage->bench.deadline = clock_seconds() + MAX(stage->bench.timeout_seconds, 60);
    if (candidate_prepare(stage, err))
        return true;
    folder_remove(stage->bench.folder.text);
    return false;
}

/* Returns the checks' reports, and prints them as they come unless JSON is wanted. */
static json_t *examine(check_context *self, const conform_settings *settings, int *failures) {
    json_t *reports = json_array();
    bool has_basis = true;
    for (const conform_check *check = conform_checks; check->name && !conform_interrupted; check++) {
        if (settings->only.count && !check->is_basis && !is_listed(&settings->only, check->name))
            continue;
        error err;
        self->skipped = has_basis ? NULL : "an earlier check must pass first";
        self->stage.bench.deadline = clock_seconds() + settings->timeout;
        bool ok = !has_basis || check->run(self, &err);
        has_basis &= ok || !check->is_basis;
        *failures += !ok;
        const char *result = !ok             ? "failed"
                             : self->skipped ? "skipped"
                                             : "passed",
                   *reason = ok ? self->skipped : err.text;
        json_array_append_new(
            reports, json_build("{ss ss so}", "name", check->name, "result", result, "reason", json_text(reason)));
        if (!settings->json)
            text_print_line(stdout, "%-8s %-10s %s", ok ? result : "FAILED", check->name,
                            reason ? reason : check->claim);
        fflush(stdout);
    }
    return reports;
}

static int conclude(const candidate *stage, json_t *reports, int failures, bool as_json) {
    bool passed = !failures && !conform_interrupted, keeps = failures && !conform_interrupted;
    if (!keeps)
        folder_remove(stage->bench.folder.text);
    json_t *report = json_build("{ss sb so so}", "stage", stage->name, "passed", passed, "checks", reports, "folder",
                                json_text(keeps ? stage->bench.folder.text : NULL));
    if (as_json)
        json_print(report);
    json_decref(report);
    if (keeps)
        text_print_line(stderr, "gradpipe conform: the %s failed %d check%s; the runs and their logs are in %s",
                        stage->name, failures, failures > 1 ? "s" : "", stage->bench.folder.text);
    else if (!passed)
        text_print_line(stderr, "gradpipe conform: interrupted");
    return passed ? 0 : ERR_SYSTEM;
}

int conform_main(int argc, char **argv) {
    if (argc > 1 && text_equal(argv[1], "--observer"))
        return conform_observer_main(argc - 1, argv + 1);
    if (argc > 1 && text_equal(argv[1], "--relay"))
        return conform_relay_main(argc - 1, argv + 1);
    static conform_settings settings;
    static check_context self;
    static text_list words;
    words = options_command(argc, argv, "STAGE COMMAND [section.key=value]...",
                            "Tests a stage of your own in tiny runs. STAGE is " CONFORM_STAGES ".", options, &settings);
    self.stage =
        (candidate){words.items[0],
                    words.items[1],
                    {words.items + 2, .count = words.count - 2},
                    .bench.timeout_seconds = settings.timeout,
                    .replicas = text_equal(words.items[0], "averager") ? 2 : 1}; /* a lone trainer goes round it */
    error err;
    if (!check_usage(&self.stage, &settings.only, &err) || !set_up(&self.stage, &err))
        return error_print("gradpipe conform", &err);
    int failures = 0;
    json_t *reports = examine(&self, &settings, &failures);
    return conclude(&self.stage, reports, failures, settings.json);
}
