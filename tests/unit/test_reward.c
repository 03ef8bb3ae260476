#include "unit.h"

#include <poll.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "reward/reward.h"
#include "text/slices.h"

static bool try_score(reward_settings settings, const char *completion, const char *answer, double *out, error *err) {
    reward *scoring;
    if (!reward_open(&settings, &scoring, err))
        return false;
    json_t *record = json_build("{si}", "n", 7), *wanted = answer ? json_string(answer) : NULL;
    reward_value value;
    const bool ok = reward_score(scoring, &(reward_sample){record, wanted, slice_from(completion)}, &value, err);
    *out = value.total;
    json_decref(value.parts);
    json_decref(record);
    json_decref(wanted);
    reward_free(scoring);
    return ok;
}

static const struct {
    const char *score, *completion, *answer;
    bool passes;
} cases[] = {
    {"exact", " Paris\n", "Paris", true},
    {"exact", "paris", "Paris", false},
    {"exact", "", "Paris", false},
    {"exact", "<think>Rome?</think>\nParis", "<think>Hm.</think> Paris", true},
    {"contains", "It is Paris.", "Paris", true},
    {"contains", "<think>Paris?</think>Rome", "Paris", false},
    {"last_number", "3 times 6 is $18.00.", "9 * 2 = 18\n#### 18", true},
    {"last_number", "18, or 19", "18", false},
    {"last_number", "1,250,000", "1250000", true},
    {"last_number", "1,25", "25", false},
    {"last_number", "100", "1", false},
    {"last_number", "it is .50", "0.5", true},
    {"last_number", "so...5", "5", true},
    {"last_number", "x = −4", "-4", true},
    {"last_number", "-$4", "4", false},
    {"last_number", "9-4", "-4", false},
    {"last_number", "-0.0", "0", true},
    {"last_number", "none", "0", false},
    {"last_number", "9007199254740993", "9007199254740992", false},
    {"last_number", "9-4", "4", false},
    {"last_number", "12", "3/12", false},
    {"last_number", "12", "\\frac{1}{12}", false},
    {"last_number", "so 3/12", "12", false},
    {"last_number", "so 3/12.", "0.25", true},
    {"last_number", "2/24", "It is $\\boxed{\\dfrac{1}{12}}$, by step 2.", true},
    {"last_number", "-\\frac{5}{2}", "-2.50", true},
    {"last_number", "24/2", "12", true},
    {"last_number", "1 1/2", "0.5", false},
    {"last_number", "1.5/12", "12", false},
    {"last_number", "2^{12}", "12", false},
    {"last_number", "\\sqrt{12}", "12", false},
    {"last_number", "\\frac{12}{x}", "12", false},
    {"last_number", "12\\pi", "12", false},
    {"last_number", "at 3:12", "12", false},
    {"last_number", "x + 12", "12", false},
    {"last_number", "Step 3: 12", "12", true},
    {"last_number", "5 + 7 = **12**", "12 eggs", true},
    {"last_number", "\\boxed{12}", "5 + 7. The answer is 12.", true},
    {"last_number", "$12/hour", "12", true},
    {"contains", "It is 12", "2", false},
    {"contains", "It is 12, or 2.", "2", true},
    {"contains", "2.5, 1/2 or -2", "2", false},
    {"contains", "Parisé", "Paris", false},
    {"contains", "是北京市", "北京", true},
    {"json", " {\"a\": [1, 123456789012345678901234567890]}\n", NULL, true},
    {"json", "{\"a\": 1} and more", NULL, false},
    {"json", "5", NULL, false},
    {"json", "", NULL, false},
    {"regex:^\\d+ é$", "12 é\n", NULL, true},
    {"regex:^\\d+$", "so:\n12", NULL, false},
    {"regex:(?i)yes", "Oh YES.", NULL, true},
};

TEST(built_in_scores) {
    for (size_t i = 0; i < COUNT(cases); i++) {
        double total = -1;
        error err;
        assert_true(
            try_score((reward_settings){.score = cases[i].score}, cases[i].completion, cases[i].answer, &total, &err));
        if (total != cases[i].passes)
            die("%s gives %g for %s", cases[i].score, total, cases[i].completion);
    }
}

static void assert_fails(reward_settings settings, const char *answer, const char *cause) {
    error err;
    assert_false(try_score(settings, "said", answer, &(double){0}, &err));
    if (!strstr(err.text, cause) || (settings.program && !strstr(err.text, "\"said\"")))
        die("the error was: %s", err.text);
}

TEST(a_score_that_cannot_be_taken_is_no_zero) {
    assert_fails((reward_settings){.score = "exact"}, NULL, "no answer");
    assert_fails((reward_settings){.score = "contains"}, " ", "no answer");
    assert_fails((reward_settings){.score = "last_number"}, "many", "no number");
    const char *const unclear[] = {"2^12", "1e12", "(3, 12)", "3 or 12", "1/0", "12x", "#### 2\\sqrt{3}"};
    for (size_t i = 0; i < COUNT(unclear); i++)
        assert_fails((reward_settings){.score = "last_number"}, unclear[i], "no number that stands alone");
    assert_fails((reward_settings){.score = "regex:("}, NULL, "no regular expression");
    assert_fails((reward_settings){.score = "regex:"}, NULL, "needs a pattern");
    static const char *const programs[][2] = {{"true", "printed nothing"},
                                              {"echo 1; echo 2", "printed `1"},
                                              {"echo NaN", "`NaN`"},
                                              {"echo true", "`true`"},
                                              {"echo {}", "`{}`"},
                                              {"echo '{\"a\": \"1\"}'", "must print"},
                                              {"echo 1e999", "must print"},
                                              {"yes", "printed over"},
                                              {"echo 1; kill -TERM $$", "signal 15"},
                                              {"./no-such-program", "code 127"}};
    for (size_t i = 0; i < COUNT(programs); i++)
        assert_fails((reward_settings){.program = programs[i][0], .timeout_seconds = 300}, NULL, programs[i][1]);
    assert_fails((reward_settings){.program = "sleep 1000", .timeout_seconds = 0.05}, NULL, "had not ended");
}

TEST(a_program_reads_one_line_and_prints_its_numbers) {
    const char *program = "[ \"$(cat)\" = '{\"record\":{\"n\":7},\"completion\":\"a\\nb\"}' ] && "
                          "head -c 200000 /dev/zero >&2 && echo '{\"x\": 2, \"y\": -0.5}'";
    double total = -1;
    error err;
    assert_true(try_score((reward_settings){.program = program, .timeout_seconds = 300}, "a\nb", NULL, &total, &err));
    assert_true(total == 1.5);
    assert_true(try_score((reward_settings){.program = "echo -.5", .timeout_seconds = 300}, "", NULL, &total, &err));
    assert_true(total == -0.5);
}

/* The pipe ends only once all that inherited it are gone. */
static void assert_leaves_nothing(const char *ending, bool is_killed) {
    int ends[2];
    assert_int_equal(pipe(ends), 0);
    const pid_t scorer = fork();
    if (scorer == 0) {
        dup2(ends[1], 9);
        const file_path program = path_format("sleep 1000 & cat >/dev/null; %s", ending);
        const reward_settings settings = {.program = program.text, .timeout_seconds = 300};
        _exit(!try_score(settings, "", NULL, &(double){0}, &(error){0}));
    }
    close(ends[1]);
    char byte;
    int status;
    if (is_killed && read(ends[0], &byte, 1) == 1)
        kill(scorer, SIGKILL);
    assert_true(waitpid(scorer, &status, 0) == scorer && status == (is_killed ? SIGKILL : 0));
    assert_int_equal(poll(&(struct pollfd){ends[0], .events = POLLIN}, 1, 300000), 1);
    assert_int_equal(read(ends[0], &byte, 1), 0);
    close(ends[0]);
}

TEST(nothing_outlives_the_program_or_its_caller) {
    assert_leaves_nothing("echo 1", false);
    assert_leaves_nothing("echo >&9; wait", true);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(built_in_scores),
        cmocka_unit_test(a_score_that_cannot_be_taken_is_no_zero),
        cmocka_unit_test(a_program_reads_one_line_and_prints_its_numbers),
        cmocka_unit_test(nothing_outlives_the_program_or_its_caller),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
