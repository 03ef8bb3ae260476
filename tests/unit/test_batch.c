/* A batch's optional arrays: what arrives, and what a trainer rejects before it indexes anything. */
#include "unit.h"

#include <sys/wait.h>
#include <unistd.h>

#include "wire/batch.h"

typedef struct {
    int32_t ids[3], records[3], rows[3], classes[2], files[2], lines[2];
} sample;

static const sample good = {{1, 2, 3}, {0, 2, 3}, {0, 1, 2}, {1, 0}, {0, 0}, {7, 0}};

/* Whether a trainer takes the batch, as it was sent, when the fact `data` is `fact`. Rejecting ends a process. */
static bool arrives(sample sent, int64_t rows, const char *left_out, const char *fact) {
    fflush(NULL);
    pid_t child = fork();
    if (child) {
        int status;
        return waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0;
    }
    close(STDERR_FILENO);
    segment own = {0};
    error err;
    CHECK(segment_create(&own.descriptor, &err) && segment_size(&own, sizeof sent, &err));
    const sample *in = memcpy(own.base, &sent, sizeof sent);
    const token_batch batch = {3,        2,           rows, in->ids,   in->ids,  in->records,
                               in->rows, in->classes, NULL, in->files, in->lines};
    json_t *arrays = token_batch_describe(&batch, &own);
    json_object_del(arrays, left_out);
    json_t *message = message_new("batch", 1, json_build("{ss so}", "from", "loader", "arrays", arrays));
    token_batch seen = token_batch_view(message, &(segment){.descriptor = own.descriptor}, 4, 3);
    token_batch_check_indices(&seen, message, json_loads(fact, 0, NULL));
    _exit(seen.tasks || (seen.classes && seen.classes[0] != sent.classes[0]) || seen.lines[0] != sent.lines[0]);
}

TEST(optional_arrays_must_fit_the_fact) {
    const char *two = "{\"classes\": [\"a\", \"b\"], \"files\": [\"f\"]}", *none = "{\"files\": [\"f\"]}";
    sample negative = good, packed = good;
    negative.classes[1] = -1;
    packed.rows[1] = 2;
    assert_true(arrives(good, 2, "", two));
    assert_true(arrives(packed, 1, "label", none));
    assert_false(arrives(packed, 1, "", two));
    assert_false(arrives(negative, 2, "", two));
    assert_false(arrives(good, 2, "", "{\"classes\": [\"a\"], \"files\": [\"f\"]}"));
    assert_false(arrives(good, 2, "label", two));
    assert_false(arrives(good, 2, "files", "{\"classes\": [\"a\", \"b\"]}"));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(optional_arrays_must_fit_the_fact)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
