/* Drawing a token, against a version that sorts the vocabulary and gives every kept token its noise. */
#include "tests/unit/unit.h"

#include <math.h>

#include "base/memory.h"
#include "base/random.h"
#include "generate/draw.h"

enum { MOST = 600 };

typedef struct {
    float logit;
    int32_t id;
} ranked;

static int likeliest_first(const void *a, const void *b) {
    const ranked *x = a, *y = b;
    return x->logit != y->logit ? (x->logit < y->logit) - (x->logit > y->logit) : x->id - y->id;
}

static int32_t draw_by_sorting(draw_rules rules, const float *logits, int32_t count, uint64_t key) {
    ranked all[MOST];
    double chances[MOST] = {0}, total = 0, before = 0;
    for (int32_t id = 0; id < count; id++)
        all[id] = (ranked){isnan(logits[id]) ? -INFINITY : logits[id], id};
    qsort(all, (size_t)count, sizeof *all, likeliest_first);
    const int64_t most = rules.top_k ? MIN(rules.top_k, count) : count;
    for (int64_t i = 0; rules.temperature > 0 && i < most; i++)
        total += chances[i] = exp(((double)all[i].logit - all[0].logit) / rules.temperature);
    ranked best = {-INFINITY, all[0].id};
    for (int64_t i = 0; i < most && (rules.top_p == 1 || before < rules.top_p * total) && chances[i] >= rules.min_p;
         i++) {
        const float noisy =
            all[i].logit - (float)(rules.temperature * log(-log(random_uniform(key, (uint64_t)all[i].id))));
        best = noisy > best.logit ? (ranked){noisy, all[i].id} : best;
        before += chances[i];
    }
    return best.id;
}

TEST(a_draw_is_that_of_the_sorted_vocabulary) {
    static const double temperatures[] = {1, 0.3, 5, 0, 40}, shares[] = {1, 0.93, 0.41, 0, 0.999, 1, 0.0007},
                        floors[] = {0, 0, 0.3};
    static const int64_t tops[] = {0, 1, 2, 50, 0, 7, 400, 0, 100000, 0, 3};
    for (uint64_t key = 0; key < 5 * 7 * 3 * 11 * 2; key++) {
        const draw_rules rules = {temperatures[key % 5], tops[key % 11], shares[key % 7], floors[key % 3]};
        const int32_t count = 1 + (int32_t)(random_bits(key, 1000) % MOST);
        float logits[MOST];
        random_normals(~key, 0, count, 2, logits);
        for (int32_t id = 0; key % 2 && id < count; id++) /* ties, and tokens that are forbidden */
            logits[id] = id % 5 == 1 ? -INFINITY : id % 17 == 2 ? NAN : roundf(logits[id]);
        assert_int_equal(draw_token(rules, logits, count, key), draw_by_sorting(rules, logits, count, key));
    }
}

TEST(draws_follow_the_softmax) {
    enum { DRAWS = 40000 };
    const double chances[] = {0.05, 0.5, 0.002, 0.298, 0.15};
    float logits[COUNT(chances)];
    int64_t counts[COUNT(chances)] = {0};
    for (size_t id = 0; id < COUNT(chances); id++)
        logits[id] = (float)(0.7 * log(chances[id]));
    for (uint64_t i = 0; i < DRAWS; i++)
        counts[draw_token((draw_rules){0.7, .top_p = 1}, logits, COUNT(logits), random_bits(1, i))]++;
    for (size_t id = 0; id < COUNT(chances); id++)
        assert_true(fabs((double)counts[id] - DRAWS * chances[id]) < 4 * sqrt(DRAWS * chances[id]));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_draw_is_that_of_the_sorted_vocabulary),
        cmocka_unit_test(draws_follow_the_softmax),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
