#include "commands.h"

#include <signal.h>
#include <stdio.h>

#include "base/options.h"
#include "base/words.h"
#include "formats/run/run_folder.h"
#include "formats/run/run_keys.h"
#include "formats/run/run_step.h"
#include "formats/run/scores_text.h"
#include "reward/reward.h"
#include "supervisor/hosts/placing.h"
#include "supervisor/manifest/translation.h"
#include "supervisor/run/closing_line.h"
#include "supervisor/run/detach.h"
#include "supervisor/run/supervise.h"
#include "supervisor/run/swap_file.h"

typedef struct {
    bool json, detach, skips_base;
    int64_t rows, ctl_stop_code, tokens;
    const char *step, *score, *program;
    double temperature, program_timeout;
} command_settings;

#define AT(field) OPTION_AT(command_settings, field)
static const option json_options[] = {{"json", AT(json), .fallback = "false", .help = "Print one JSON object."}, {0}};
static const option run_options[] = {
    {"detach", AT(detach), .fallback = "false",
     .help = "Return once training has begun, and leave the run going; its output goes to logs/supervisor.log."},
    {"ctl-stop-code", AT(ctl_stop_code), .fallback = "75", .max = 125,
     .help = "The exit code after `gradpipe ctl stop`, for a script that starts the run again only after a signal."},
    {0},
};
static const option data_options[] = {
    {"rows", AT(rows), .min = 1,
     .help = "How many rows to print: 5 unless this is set, or with --json the whole epoch."},
    {"json", AT(json), .fallback = "false",
     .help = "Print JSON lines of input_ids and labels (unshifted), with lengths if packed."},
    {0},
};
static const option eval_options[] = {
    {"json", AT(json), .fallback = "false", .help = "Print one JSON object."},
    {"step", AT(step), .fallback = "last",
     .help = "Of a run: a step that has a checkpoint, best (by validation loss) or last."},
    {"score", AT(score),
     .help = "In place of the loss, generate an answer for each record and score it. exact, contains and last_number "
             "compare it with the record's own; json and regex:PATTERN judge it alone."},
    {"program", AT(program),
     .help = "The same, with a command that reads a JSON line of record and completion, and prints a number or an "
             "object of named numbers."},
    {"program-timeout", AT(program_timeout), .min = 0.01,
     .help = "The seconds that the program has for one answer; 60 unless set."},
    {"tokens", AT(tokens), .min = 1, .max = 1 << 24, .help = "The most tokens in a scored answer; 512 unless set."},
    {"temperature", AT(temperature), .help = "Draws the scored answers, by run.seed. Unless set, they are greedy."},
    {"no-base", AT(skips_base), .fallback = "false", .help = "Do not score the model that this one was tuned from."},
    {0},
};

static pipeline line;

/* As options_command, for a command that takes overrides: a word that is another tool's setting is answered with ours.
 */
static text_list read_command(int argc, char **argv, const char *operands, const char *summary, const option *rows,
                              void *values) {
    for (int i = 1; i < argc; i++) {
        const char *advice = text_starts(argv[i], "--") || strchr(argv[i], '=') ? translation_advice(argv[i]) : NULL;
        error err;
        if (advice && !fail(&err, ERR_INPUT, "unknown setting %.*s; %s", (int)strcspn(argv[i], "="), argv[i], advice))
            exit(error_print("gradpipe", &err));
    }
    return options_command(argc, argv, operands, summary, rows, values);
}

/* For `data`: names the run in run.dir, if that has begun from the same model, so that its rows are shown as it is
 * trained on them. */
static void name_begun_run(json_t *arguments) {
    manifest begun = {0};
    if (run_folder_is(line.folder.text) &&
        manifest_read(&begun, path_join(line.folder.text, RUN_MANIFEST).text, &(error){0})) {
        const char *key = manifest_value(&begun, "run", "model") ? "model" : "from";
        if (text_equal(manifest_value(&begun, "run", key), manifest_value(&line.manifest, "run", key)))
            json_object_set_new(arguments, "run", json_text(line.folder.text));
    }
    manifest_free(&begun);
}

/* The manifest is in `line`; words after the first are overrides. Takes over the words and the arguments. */
static bool conduct(const char *command, text_list words, json_t *arguments, outcome *result, error *err) {
    bool ok = true;
    for (size_t i = 1; ok && i < words.count; i++)
        ok = manifest_override(&line.manifest, words.items[i], err);
    const bool is_run = text_equal(command, "run");
    ok = ok && pipeline_assemble(&line, is_run || text_equal(command, "check"), err);
    if (ok && text_equal(command, "data"))
        name_begun_run(arguments);
    ok = ok && (!is_run || (swap_file_apply(&line, err) && pipeline_settle_added_logger(&line, err))) &&
         pipeline_check_command(&line, command, err) && supervise(&line, command, arguments, result, err);
    text_list_free(&words);
    json_decref(arguments);
    return ok;
}

int run_main(int argc, char **argv) {
    command_settings settings = {0};
    text_list words = read_command(argc, argv, "PIPE [section.key=value]...",
                                   "Runs a manifest. The same command again resumes it.", run_options, &settings);
    placing_is_in_srun_shell();
    if (settings.detach)
        detach_begin();
    sigset_t held; /* a scheduler's signals wait until they can be answered */
    sigemptyset(&held);
    sigaddset(&held, SIGTERM);
    sigaddset(&held, SIGUSR1);
    sigprocmask(SIG_BLOCK, &held, NULL);
    outcome result;
    error err;
    if (!manifest_read(&line.manifest, words.items[0], &err) || !conduct("run", words, json_object(), &result, &err))
        return error_print("gradpipe", &err);
    const char *folder = line.folder.text;
    if (result.kind == OUTCOME_STOPPED) {
        text_print_line(stderr, "gradpipe: stopped by %s at step %" PRId64 "%s; the same command resumes %s",
                        result.stopped_by ? result.stopped_by : "a stage", result.step,
                        result.unsaved ? ", without saving, since a process died" : "", folder);
        return text_equal(result.stopped_by, STOPPED_BY_CTL) ? (int)settings.ctl_stop_code : EXIT_STOPPED;
    }
    closing_line_print(folder, result.step, result.kind == OUTCOME_WAS_FINISHED);
    return 0;
}

/* The fields of an inner object are named OBJECT/FIELD. */
static void print_figures(const char *prefix, const json_t *figures) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)figures, key, value) {
        const file_path name = path_format("%s%s", prefix, key);
        int64_t whole = json_integer_value(value);
        if (json_is_object(value))
            print_figures(path_format("%s/", name.text).text, value);
        else if (json_is_integer(value))
            text_print_line(stdout, "%-18s %s", name.text,
                            (text_ends(key, "_bytes") ? figure_bytes(whole) : figure_count(whole)).text);
        else if (json_is_string(value))
            text_print_line(stdout, "%-18s %s", name.text, json_string_value(value));
        else if (json_is_boolean(value))
            text_print_line(stdout, "%-18s %s", name.text, json_is_true(value) ? "yes" : "no");
        else if (json_is_real(value))
            text_print_line(stdout, "%-18s %.6g", name.text, json_real_value(value));
        else
            text_print_line(stdout, "%-18s -", name.text);
    }
}

static void print_report(const json_t *report, bool as_json) {
    if (as_json)
        json_print(report);
    else
        print_figures("", report);
}

int check_main(int argc, char **argv) {
    command_settings settings = {0};
    text_list words = read_command(argc, argv, "PIPE [section.key=value]...",
                                   "Validates a manifest, reads its data and plans its memory, without training.",
                                   json_options, &settings);
    outcome result;
    error err;
    if (!manifest_read(&line.manifest, words.items[0], &err) || !conduct("check", words, json_object(), &result, &err))
        return error_print("gradpipe", &err);
    print_report(result.report, settings.json);
    return 0;
}

int data_main(int argc, char **argv) {
    command_settings settings = {0};
    text_list words = read_command(argc, argv, "PIPE [section.key=value]...",
                                   "Prints the first epoch's rows as the trainer gets them. Targets are green on a "
                                   "terminal, and in [[ ]] elsewhere.",
                                   data_options, &settings);
    json_t *arguments = json_build("{sb so*}", "json", settings.json, "rows",
                                   settings.rows == OPTION_UNSET ? NULL : json_integer(settings.rows));
    outcome result;
    error err;
    if (!manifest_read(&line.manifest, words.items[0], &err) || !conduct("data", words, arguments, &result, &err))
        return error_print("gradpipe", &err);
    return 0;
}

/* How the run's own files are written says nothing about another. */
static bool describes_other_files(const char *key, const text_list *words) {
    bool names_file = false;
    EACH (word, words)
        names_file |= text_starts(*word, "loader.valid=") || text_starts(*word, "loader.data=");
    return names_file && text_is_among(key, strlen(key), "loader.encoding|loader.separator|loader.quoting");
}

/* The first word is a run, one of its models, or any other model. A run brings the settings that cut its rows. Of the
 * models that were moved out of theirs, a classifier does, and one that is scored. */
static bool read_eval_manifest(const text_list *words, const command_settings *settings, error *err) {
    file_path of_step;
    const bool has_step = !text_equal(settings->step, "last");
    if (has_step && !run_step_locate(path_expand(words->items[0]).text, settings->step, &of_step, err))
        return false;
    const char *target = has_step ? of_step.text : words->items[0], *key;
    run_keys keys;
    json_t *value;
    const bool ok =
        run_keys_read(path_expand(target).text, &keys, err) && manifest_parse(&line.manifest, "eval", "", 0, err);
    const bool scores = settings->score || settings->program;
    const bool applies =
        ok && (*keys.run.text || scores || text_equal(json_get_text(keys.values, "run.task"), "classify"));
    json_object_foreach (applies ? keys.values : NULL, key, value) {
        const size_t dot = strcspn(key, ".");
        if (!describes_other_files(key, words))
            manifest_set(&line.manifest,
                         (manifest_entry){text_trimmed(key, dot), text_copy(key + dot + 1),
                                          text_copy(json_string_value(value)), .origin = text_copy(keys.origin.text)});
    }
    json_decref(keys.values);
    return ok && manifest_override(&line.manifest, path_format("run.model=%s", target).text, err) &&
           (!scores || manifest_override(&line.manifest, "trainer.replicas=1", err));
}

static bool check_scoring(const command_settings *settings, error *err) {
    const char *idle = settings->tokens != OPTION_UNSET        ? "--tokens"
                       : settings->temperature != OPTION_UNSET ? "--temperature"
                       : settings->skips_base                  ? "--no-base"
                                                               : NULL;
    if (settings->score && settings->program)
        return fail(err, ERR_INPUT, "give --score or --program, not both");
    if (!settings->program && settings->program_timeout != OPTION_UNSET)
        return fail(err, ERR_INPUT, "--program-timeout needs --program");
    if (!settings->score)
        return settings->program || !idle || fail(err, ERR_INPUT, "%s needs --score or --program", idle);
    reward *trial;
    if (!reward_open(&(reward_settings){.score = settings->score}, &trial, err))
        return false;
    reward_free(trial);
    return true;
}

static json_t *eval_arguments(const command_settings *settings) {
    if (!settings->score && !settings->program)
        return json_object();
    const bool has_timeout = settings->program_timeout != OPTION_UNSET;
    return json_build("{so sf so* sf sb}", settings->score ? "score" : "program",
                      json_text(settings->score ? settings->score : settings->program), "program_timeout",
                      has_timeout ? settings->program_timeout : (double)REWARD_USUAL_TIMEOUT_SECONDS, "tokens",
                      settings->tokens == OPTION_UNSET ? NULL : json_integer(settings->tokens), "temperature",
                      MAX(settings->temperature, 0.0), "base", !settings->skips_base);
}

/* Each of the base's figures stands beside the model's. */
static void print_scores(const char *prefix, const json_t *own, const json_t *base, const char *base_prefix) {
    const char *key;
    json_t *value;
    json_object_foreach ((json_t *)own, key, value) {
        const json_t *other = json_object_get(base, path_format("%s%s", base_prefix, key).text);
        const file_path name = path_format("%s%s", prefix, key);
        if (json_is_object(value))
            print_scores(path_format("%s/", key).text, value, other, "");
        else if (other)
            text_print_line(stdout, "%-18s %-10.6g %.6g", name.text, json_number_value(value),
                            json_number_value(other));
        else if (*prefix || !text_starts(key, "base_"))
            text_print_line(stdout, "%-18s %.6g", name.text, json_number_value(value));
    }
}

/* A classifier's lists follow the figures, as tables. */
static void print_evaluation(json_t *report) {
    if (json_object_get(report, "base_score")) {
        printf("%-18s %-10s %s\n", "", "tuned", "base");
        print_scores("", report, report, "base_");
        return;
    }
    buffer tables = {0};
    scores_text_add(&tables, report, &scores_full);
    const char *key;
    json_t *value;
    void *next;
    json_object_foreach_safe(report, next, key, value) if (json_is_array(value)) json_object_del(report, key);
    print_figures("", report);
    if (tables.count)
        printf("%s\n", tables.items);
    free(tables.items);
}

int eval_main(int argc, char **argv) {
    command_settings settings = {0};
    text_list words = read_command(argc, argv, "MODEL_OR_RUN [loader.valid=FILE] [section.key=value]...",
                                   "Measures the loss on loader.valid, a classifier's scores, or a score of generated "
                                   "answers. A run defaults to its own validation split.",
                                   eval_options, &settings);
    outcome result;
    error err;
    if (!check_scoring(&settings, &err) || !read_eval_manifest(&words, &settings, &err) ||
        !conduct("eval", words, eval_arguments(&settings), &result, &err))
        return error_print("gradpipe", &err);
    if (settings.json)
        json_print(result.report);
    else
        print_evaluation(result.report);
    return 0;
}

int new_main(int argc, char **argv) {
    char *names = manifest_shipped_names();
    file_path summary = path_format("Prints a shipped manifest, to start your own from: %s.", names);
    text_list words = options_command(argc, argv, "NAME", summary.text, NULL, NULL);
    const char *name = words.items[0];
    file_path path =
        path_expand(path_format("share:pipelines/%s%s", name, text_ends(name, ".pipe") ? "" : ".pipe").text);
    buffer text = {0};
    error err;
    bool ok = path_exists(path.text)
                  ? file_read(path.text, &text, &err)
                  : fail(&err, ERR_INPUT, "there is no shipped manifest %s; there are: %s", name, names);
    if (ok)
        fputs(text.items, stdout);
    free(text.items);
    free(names);
    text_list_free(&words);
    return ok ? 0 : error_print("gradpipe", &err);
}
