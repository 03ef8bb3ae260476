/* The dealing of a product's work, with its threads' turns drawn from a seed. */
#include "tests/unit/unit.h"

#include "base/random.h"
#include "compute/shares.h"

enum { MOST_THREADS = 9 };

typedef struct {
    share_cells band; /* under way */
    int64_t pace, busy_until;
    bool ended;
} worker;

static int64_t cell_count(const share_cells *band) {
    return (band->bottom - band->top) * (band->right - band->left);
}

/* A cell holds twice its finished layers, and one more while a layer is under way. */
static void advance_cells(int64_t *cells, const share_grid *grid, const share_cells *band, bool finishing) {
    for (int64_t strip = band->top; strip < band->bottom; strip++)
        for (int64_t panel = band->left; panel < band->right; panel++)
            assert_int_equal(cells[strip * grid->panels + panel]++, 2 * band->layer + finishing);
}

static worker *first_free(worker *process_group, int count) {
    worker *first = NULL;
    for (worker *each = process_group; each < process_group + count; each++)
        if (!each->ended && (!first || each->busy_until < first->busy_until))
            first = each;
    return first;
}

/* Gives the time that the process group takes, when a cell takes each worker its pace. */
static int64_t play(share_grid grid, worker *process_group, int count) {
    share each[MOST_THREADS];
    const shares all = {grid, count, each};
    int64_t *cells = calloc((size_t)(grid.strips * grid.panels + 1), sizeof *cells), now = 0;
    shares_start(&all);
    for (worker *next; (next = first_free(process_group, count));) {
        const share_cells last = next->band;
        share_cells *band = &next->band;
        now = next->busy_until;
        advance_cells(cells, &grid, &last, true);
        if ((next->ended = !shares_next(&all, (int)(next - process_group), band)))
            continue;
        assert_in_range(band->bottom - band->top, 1, grid.band_strips);
        assert_in_range(band->right - band->left, 1, grid.block_panels);
        advance_cells(cells, &grid, band, false);
        const int64_t packing = share_same_block(band, &last) ? 0 : grid.packing_strips * (band->right - band->left);
        next->busy_until += next->pace * (cell_count(band) + packing);
    }
    shares_end(&all);
    for (int64_t cell = 0; cell < grid.strips * grid.panels; cell++)
        assert_int_equal(cells[cell], 2 * grid.layers);
    free(cells);
    return now;
}

static int64_t draw(uint64_t seed, uint64_t site, uint64_t count) {
    return (int64_t)(random_bits(seed, site) % count);
}

TEST(each_layer_of_each_cell_is_dealt_once_and_in_order) {
    for (uint64_t seed = 0; seed < 2000; seed++) {
        const share_grid grid = {draw(seed, 0, 90),     draw(seed, 1, 40),    1 + draw(seed, 2, 6),
                                 1 + draw(seed, 3, 18), 1 + draw(seed, 4, 8), draw(seed, 5, 5)};
        worker process_group[MOST_THREADS];
        for (uint64_t i = 0; i < MOST_THREADS; i++)
            process_group[i] =
                (worker){.pace = INT64_C(1) << draw(seed, 10 + i, 6), .busy_until = draw(seed, 20 + i, 500)};
        play(grid, process_group, 1 + (int)draw(seed, 6, MOST_THREADS));
    }
}

/* With fixed halves, a core at half speed would make these take 1.5 times the even time. */
TEST(a_slow_thread_is_relieved) {
    const share_grid grids[] = {{342, 88, 1, 20, 8, 4}, {86, 36, 11, 18, 8, 4}, {43, 16, 8, 20, 8, 4}};
    for (size_t i = 0; i < COUNT(grids); i++) {
        worker even[] = {{.pace = 4}, {.pace = 4}}, uneven[] = {{.pace = 3}, {.pace = 6}};
        assert_true((double)play(grids[i], uneven, 2) < 1.1 * (double)play(grids[i], even, 2));
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_layer_of_each_cell_is_dealt_once_and_in_order),
                                       cmocka_unit_test(a_slow_thread_is_relieved)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
