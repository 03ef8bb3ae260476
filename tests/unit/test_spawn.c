/* Asking a program a question: whatever it does, the wait ends, and nothing of it is left. */
#include "unit.h"

#include <errno.h>
#include <signal.h>
#include <sys/prctl.h>

#include "supervisor/run/spawn.h"

enum { PATIENCE_SECONDS = 300 };

static bool ask(const char *command, double seconds, json_t **answer, error *err) {
    int code;
    return spawn_ask((spawn_request){"mine", command, .mode = "--describe"}, seconds, answer, &code, err);
}

TEST(a_helper_that_holds_the_output_is_not_waited_for) {
    prctl(PR_SET_CHILD_SUBREAPER, 1); /* as a supervisor is, so that the helper is also reaped */
    json_t *answer;
    error err;
    assert_ok(ask("sleep 1000 & echo {\\\"helper\\\": $!}; true", PATIENCE_SECONDS, &answer, &err), &err);
    const pid_t helper = (pid_t)json_get_integer(answer, "helper", 0);
    assert_true(helper > 1 && kill(helper, 0) != 0 && errno == ESRCH);
    json_decref(answer);
}

TEST(a_program_that_does_not_end_is_given_up) {
    static const char *const commands[] = {"sleep 1000; true", "echo {}; exec >&-; sleep 1000; true",
                                           "while echo; do sleep 0.01; done; true"};
    json_t *answer;
    error err;
    for (size_t i = 0; i < COUNT(commands); i++)
        assert_refused(ask(commands[i], 0.1, &answer, &err), &err, "was still running after 0.1s");
    assert_refused(ask("yes; true", PATIENCE_SECONDS, &answer, &err), &err, "printed more than 1.0 MiB");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_helper_that_holds_the_output_is_not_waited_for),
        cmocka_unit_test(a_program_that_does_not_end_is_given_up),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
