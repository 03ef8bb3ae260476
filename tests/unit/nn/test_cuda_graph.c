/* Which passes become graphs, on a GPU that only counts. */
#include "tests/unit/unit.h"

#include "stages/trainer/loop/cuda_graph.h"

static struct {
    int recorded, released, rechecks;
    bool unsettled;
} seen;

static bool take_settled(device *on) {
    (void)on;
    return !seen.unsettled;
}

static void recheck_plans(device *on) {
    (void)on;
    seen.rechecks++;
}

static bool may_record(device *on) {
    return on != NULL;
}

static void record_begin(device *on) {
    (void)on;
    seen.recorded++;
}

static gpu_graph *record_end(device *on) {
    return (gpu_graph *)on;
}

static void launch_graph(device *on, gpu_graph *graph) {
    assert_ptr_equal(on, graph);
}

static void graph_release(device *on, gpu_graph *graph) {
    assert_ptr_equal(on, graph);
    seen.released++;
}

static const gpu_backend backend = {.take_settled = take_settled,
                                    .recheck_plans = recheck_plans,
                                    .may_record = may_record,
                                    .record_begin = record_begin,
                                    .record_end = record_end,
                                    .replay = launch_graph,
                                    .graph_release = graph_release};

static cuda_graph_cache cache;

static int start_afresh(void **state) {
    (void)state;
    memset(&seen, 0, sizeof seen);
    memset(&cache, 0, sizeof cache);
    return 0;
}

/* Returns whether it ran as a graph. */
static bool run_pass(int64_t tokens, double flops) {
    static device on = {.traits.has_graphs = true, .gpu = &backend};
    ragged_batch rows = {.shape = {tokens, 1, .targets = 1}};
    tape t = {&on, .rows = &rows};
    cuda_graph_begin_pass(&cache, &t, true);
    cuda_graph_begin_phase(&cache, &on, 0);
    t.flops += flops;
    cuda_graph_end_phase(&cache, &on, 0);
    cuda_graph_end_pass(&cache, &t);
    return on.paths.last == PATH_PASS_GRAPH;
}

TEST(a_shape_is_recorded_when_it_comes_again_unless_it_is_long_or_unsettled) {
    assert_false(run_pass(16, 1));
    assert_false(run_pass(32, 1e14));
    assert_true(run_pass(16, 1));
    assert_false(run_pass(16, 1)); /* the fourth pass compares the libraries' plans again */
    assert_int_equal(seen.rechecks, 1);
    assert_true(run_pass(16, 1));
    assert_false(run_pass(32, 1e14));
    seen.unsettled = true;
    assert_false(run_pass(48, 1));
    seen.unsettled = false;
    assert_false(run_pass(48, 1));
    assert_true(run_pass(48, 1));
    assert_int_equal(seen.recorded, 2);
}

TEST(too_many_shapes_take_only_the_places_of_idle_ones) {
    const int places = COUNT(cache.kept);
    for (int round = 0; round < 20; round++)
        for (int shape = 1; shape <= 2 * places; shape++)
            run_pass(shape, 1);
    assert_int_equal(seen.recorded, places);
    assert_int_equal(seen.released, 0);
    for (int pass = 0; pass < 1010; pass++)
        run_pass(1000, 1);
    assert_true(run_pass(1000, 1));
    assert_int_equal(seen.released, 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_shape_is_recorded_when_it_comes_again_unless_it_is_long_or_unsettled, start_afresh),
        cmocka_unit_test_setup(too_many_shapes_take_only_the_places_of_idle_ones, start_afresh)};
    return cmocka_run_group_tests_name("replay", tests, NULL, NULL);
}
