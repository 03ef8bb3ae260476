/* A batch's optional arrays: what arrives, and what a trainer rejects before it indexes anything. */
#include "unit.h"

#include <math.h>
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
    const data_batch batch = {3,
                              2,
                              rows,
                              in->records,
                              in->rows,
                              .arrays = {{&input_ids_array, in->ids},
                                         {&labels_array, in->ids},
                                         {&label_array, in->classes},
                                         {&files_array, in->files},
                                         {&lines_array, in->lines}}};
    json_t *arrays = batch_describe(&batch, &own);
    json_object_del(arrays, left_out);
    json_t *message = message_new("batch", 1, json_build("{ss so}", "from", "loader", "arrays", arrays));
    const batch_schema schema = {json_loads(fact, 0, NULL), .vocabulary = 4, .longest_row = 3,
                                 .needed = (const array_spec *const[]){&labels_array, NULL}};
    const data_batch seen = batch_view(message, &(segment){.descriptor = own.descriptor}, &schema);
    const int32_t *classes = batch_integers(&seen, &label_array);
    _exit(batch_integers(&seen, &tasks_array) || (classes && classes[0] != sent.classes[0]) ||
          batch_integers(&seen, &lines_array)[0] != sent.lines[0]);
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
    assert_false(arrives(good, 2, "labels", two));
    assert_false(arrives(good, 2, "", none));
    assert_false(arrives(good, 2, "files", "{\"classes\": [\"a\", \"b\"]}"));
}

/* Whether a trainer takes two images of 2 x 2 pixels, once `change` is merged into their arrays. */
static bool images_arrive(const char *change, const char *left_out, int64_t announced_size) {
    fflush(NULL);
    pid_t child = fork();
    if (child) {
        int status;
        return waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0;
    }
    close(STDERR_FILENO);
    const struct {
        int32_t classes[2];
        uint8_t pixels[24];
    } sent = {{1, 0}, {[23] = 200}}, *in;
    segment own = {0};
    error err;
    CHECK(segment_create(&own.descriptor, &err) && segment_size(&own, sizeof sent, &err));
    in = memcpy(own.base, &sent, sizeof sent);
    const data_batch batch = {2, 2, 2, .image_size = 2,
                              .arrays = {{&label_array, in->classes}, {&pixels_array, in->pixels}}};
    json_t *arrays = batch_describe(&batch, &own);
    json_object_update(json_object_get(arrays, "pixels"), json_loads(change, 0, NULL));
    json_object_del(arrays, left_out);
    json_t *message = message_new("batch", 1, json_build("{ss so}", "from", "loader", "arrays", arrays));
    const batch_schema schema = {json_build("{s[ss]}", "classes", "a", "b"), .image_size = announced_size};
    const data_batch seen = batch_view(message, &(segment){.descriptor = own.descriptor}, &schema);
    _exit(seen.row_count != 2 || seen.record_count != 2 || batch_bytes(&seen, &pixels_array)[23] != 200 ||
          batch_integers(&seen, &label_array)[0] != 1);
}

TEST(images_must_lie_in_the_segment_and_have_labels) {
    assert_true(images_arrive("{}", "", 2));
    assert_false(images_arrive("{}", "", 3));
    assert_false(images_arrive("{}", "label", 2));
    assert_false(images_arrive("{}", "pixels", 2));
    const char *const wrong[] = {"{\"offset\": 9}",
                                 "{\"offset\": -1}",
                                 "{\"dtype\": \"int32\"}",
                                 "{\"shape\": [2, 2, 2]}",
                                 "{\"shape\": [2, 2, 2, 1]}",
                                 "{\"shape\": [1, 2, 2, 3]}",
                                 "{\"shape\": [4611686018427387906, 2, 2, 3]}"};
    for (size_t i = 0; i < COUNT(wrong); i++)
        assert_false(images_arrive(wrong[i], "", 2));
}

/* Whether a trainer takes two records of one token each, with these token types and two values a record. */
static bool values_arrive(int32_t type, float value, const char *fact) {
    fflush(NULL);
    pid_t child = fork();
    if (child) {
        int status;
        return waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0;
    }
    close(STDERR_FILENO);
    const struct {
        int32_t ids[2], types[2], offsets[3];
        float values[4];
    } sent = {{1, 2}, {0, type}, {0, 1, 2}, {[3] = value}}, *in;
    segment own = {0};
    error err;
    CHECK(segment_create(&own.descriptor, &err) && segment_size(&own, sizeof sent, &err));
    in = memcpy(own.base, &sent, sizeof sent);
    data_batch batch = {2, 2, 2, in->offsets, in->offsets, .class_count = 2};
    batch_set(&batch, &input_ids_array, in->ids);
    batch_set(&batch, &token_types_array, in->types);
    batch_set(&batch, &label_values_array, in->values);
    json_t *message =
        message_new("batch", 1, json_build("{ss so}", "from", "loader", "arrays", batch_describe(&batch, &own)));
    const batch_schema schema = {json_loads(fact, 0, NULL), .vocabulary = 4, .longest_row = 1, .token_types = 2};
    const data_batch seen = batch_view(message, &(segment){.descriptor = own.descriptor}, &schema);
    _exit(batch_integers(&seen, &token_types_array)[1] != type || batch_floats(&seen, &label_values_array)[3] != value);
}

TEST(types_and_values_must_fit_the_model_and_the_fact) {
    const char *two = "{\"classes\": [\"a\", \"b\"], \"problem\": \"regression\"}";
    assert_true(values_arrive(1, 0.5f, two));
    assert_false(values_arrive(2, 0.5f, two));
    assert_false(values_arrive(-1, 0.5f, two));
    assert_false(values_arrive(1, INFINITY, two));
    assert_false(values_arrive(1, 0.5f, "{\"classes\": [\"a\"], \"problem\": \"regression\"}"));
    assert_false(values_arrive(1, 0.5f, "{\"classes\": [\"a\", \"b\"]}"));
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(optional_arrays_must_fit_the_fact),
                                       cmocka_unit_test(types_and_values_must_fit_the_model_and_the_fact),
                                       cmocka_unit_test(images_must_lie_in_the_segment_and_have_labels)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
