/* Summaries and verdicts: as structs, through an averager's messages, and into the records. */
#include "unit.h"

#include <math.h>

#include "parallel/summary_json.h"
#include "stages/trainer/records/records.h"

enum { TASKS = 2 };

static step_summary summary_of(double loss, double targets, int task) {
    step_summary summary = summary_new(TASKS);
    summary.loss = loss;
    summary.targets = targets;
    summary.rows = 2;
    summary.tasks[task] = (task_sums){loss, targets};
    summary.forward_bytes = 7 - task;
    return summary;
}

/* What two trainers hear from an averager. The second votes to stop. Frees both summaries. */
static step_verdict through_averager(step_summary first, step_summary second, double square_sum) {
    json_t *total = json_object();
    step_summary *both[] = {&first, &second};
    for (size_t rank = 0; rank < COUNT(both); rank++) {
        json_t *fields = summary_to_json(both[rank]);
        json_object_update_new(json_object_get(fields, "sums"), votes_to_json((step_votes){.stop = rank == 1}));
        summary_merge_json(total, fields);
        json_decref(fields);
        summary_free(both[rank]);
    }
    json_t *fields = verdict_decide_json(total, square_sum, 1);
    const step_verdict verdict = verdict_from_json(fields, TASKS);
    json_decref(fields);
    json_decref(total);
    return verdict;
}

TEST(the_verdict_weighs_by_targets) {
    step_verdict verdict = through_averager(summary_of(4, 1, 0), summary_of(9, 9, 1), 400);
    const step_summary *total = &verdict.total;
    assert_true(verdict.apply && verdict.votes.stop && !verdict.votes.save && !verdict.votes.pause);
    assert_true(total->loss == 13 && total->rows == 4 && total->forward_bytes == 7 && total->named.count == 0);
    assert_true(total->tasks[0].loss == 4 && total->tasks[1].targets == 9);
    assert_true(verdict.grad_norm == 2 && fabs(verdict.scale - 0.05) <= 1e-7);
    summary_free(&verdict.total);
}

TEST(a_step_without_targets_or_with_a_figure_that_is_not_finite_is_refused) {
    step_verdict refused[] = {through_averager(summary_of(0, 0, 0), summary_of(0, 0, 1), 0),
                              through_averager(summary_of(NAN, 1, 0), summary_of(9, 9, 1), 1),
                              through_averager(summary_of(4, 1, 0), summary_of(9, 9, 1), INFINITY)};
    for (size_t i = 0; i < COUNT(refused); i++) {
        assert_true(!refused[i].apply && refused[i].scale == 0);
        summary_free(&refused[i].total);
    }
}

TEST(sums_under_new_names_reach_both_records) {
    static const metric metrics[] = {
        {"margin", "margins", "pairs"}, {"agreement", .sum = "agreed"}, {"unseen", .sum = "never_added"}, {0}};
    step_summary first = summary_of(4, 1, 0), second = summary_of(9, 9, 1);
    named_sums_add(&first.named, "margins", 0.5);
    named_sums_add(&first.named, "pairs", 1);
    named_sums_add(&second.named, "agreed", 4);
    named_sums_add(&second.named, "pairs", 3);
    named_sums_add(&second.named, "margins", 2.5);
    step_verdict verdict = through_averager(first, second, 1);
    json_t *records[] = {record_of_step(&(step_facts){.seconds = 1, .metrics = metrics}, &verdict, NULL),
                         record_of_evaluation(1, SPLIT_VALID, &verdict.total, false, metrics, NULL)};
    for (size_t i = 0; i < COUNT(records); i++) {
        assert_true(json_get_figure(records[i], "margin") == 0.75 && json_get_figure(records[i], "agreement") == 0.4);
        assert_null(json_object_get(records[i], "unseen"));
        json_decref(records[i]);
    }
    summary_free(&verdict.total);
}

TEST(an_averager_may_add_any_names) {
    json_t *sums =
        json_build("{si si si}", "hits", 3, "a name that is longer than any of ours can be", 1, "loss.99", 1);
    for (int i = 0; i < 2 * MOST_NAMED_SUMS; i++)
        json_object_set_new(sums, figure_count(i).text, json_integer(i));
    json_t *fields = json_build("{so}", "sums", sums);
    const step_summary total = summary_from_json(fields, 0);
    assert_true(named_sums_get(&total.named, "hits") == 3 && total.named.count == MOST_NAMED_SUMS);
    assert_false(named_sums_has(&total.named, "loss.99"));
    json_decref(fields);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_verdict_weighs_by_targets),
        cmocka_unit_test(a_step_without_targets_or_with_a_figure_that_is_not_finite_is_refused),
        cmocka_unit_test(sums_under_new_names_reach_both_records),
        cmocka_unit_test(an_averager_may_add_any_names),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
