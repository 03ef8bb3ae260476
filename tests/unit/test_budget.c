#include "unit.h"

#include "supervisor/run/budget.h"

TEST(restarts_back_off_and_run_out) {
    restart_budget budget = {.most = 10};
    const double expected[] = {0, 0.05, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 5, 5};
    double delay;
    for (size_t i = 0; i < COUNT(expected); i++)
        assert_true(budget_spend(&budget, false, &delay) && delay == expected[i]);
    assert_false(budget_spend(&budget, false, &delay));
    assert_false(budget_spend(&(restart_budget){.most = 0}, false, &delay));
}

TEST(only_a_new_highest_step_refills_the_budget) {
    restart_budget budget = {.most = 1};
    double delay;
    budget_see_step(&budget, 7);
    assert_true(budget_spend(&budget, true, &delay) && delay > 0);
    for (int64_t step = 0; step <= 7; step++)
        budget_see_step(&budget, step);
    assert_false(budget_spend(&budget, false, &delay));
    budget_see_step(&budget, 8);
    assert_true(budget_spend(&budget, false, &delay) && delay == 0 && budget.total == 2);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(restarts_back_off_and_run_out),
        cmocka_unit_test(only_a_new_highest_step_refills_the_budget),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
