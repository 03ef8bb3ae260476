#include "generate/draw.h"

#include <math.h>

#include "base/memory.h"
#include "base/random.h"

typedef struct {
    float logit;
    int32_t id;
    double weight; /* what it adds to the amount that keep_leading asks for */
} candidate;

typedef VECTOR(candidate) candidates;

static bool precedes(const candidate *a, const candidate *b) {
    return a->logit != b->logit ? a->logit > b->logit : a->id < b->id;
}

static void swap(candidate *a, candidate *b) {
    const candidate first = *a;
    *a = *b, *b = first;
}

/* Keeps the fewest of the likeliest whose weights add up to `amount`, and at least one, by quickselect. The least
 * likely of them ends up last, unless they all fall short. */
static void keep_leading(candidates *all, double amount) {
    candidate *items = all->items;
    size_t low = 0, high = all->count; /* those before `low` are kept, and fall short */
    for (uint64_t round = 0; low < high; round++) {
        swap(&items[low + random_bits(0, round) % (high - low)], &items[high - 1]);
        size_t middle = low;
        double before = 0;
        for (size_t i = low; i + 1 < high; i++) {
            if (precedes(&items[i], &items[high - 1])) {
                before += items[i].weight;
                swap(&items[i], &items[middle++]);
            }
        }
        swap(&items[middle], &items[high - 1]);
        if (middle > low && before >= amount) {
            high = middle;
            continue;
        }
        amount -= before + items[middle].weight;
        low = middle + 1;
        if (amount <= 0)
            break;
    }
    all->count = low;
}

static int32_t likeliest(const float *logits, int32_t count) {
    int32_t best = 0;
    float highest = -INFINITY;
    for (int32_t id = 0; id < count; id++)
        if (__builtin_expect(logits[id] > highest, false))
            highest = logits[best = id];
    return best;
}

/* Each time that it holds twice too many it drops half, and then passes over whatever is no likelier than the rest. */
static void collect_top_k(const float *logits, int32_t count, int64_t top_k, candidates *out) {
    float bar = -INFINITY;
    for (int32_t id = 0; id < count; id++) {
        if (!(logits[id] > bar))
            continue;
        PUSH(out, (candidate){logits[id], id, 1});
        if ((int64_t)out->count == 2 * top_k) {
            keep_leading(out, (double)top_k);
            bar = out->items[out->count - 1].logit;
        }
    }
    keep_leading(out, (double)top_k);
}

/* The greatest of the logits, each with Gumbel noise added, is a draw from their softmax. */
typedef struct {
    double temperature, least_logit;
    uint64_t key;
    float highest;
    int32_t id;
} gumbel_race;

static inline void enter_race(gumbel_race *race, float logit, int32_t id) {
    /* The noise is below -log(1 - u), which u's leading ones bound. Few logits get as far as the logarithms. */
    const int ones = __builtin_clzll(~random_bits(race->key, (uint64_t)id) | 1);
    if (!(logit + race->temperature * 0.7 * (ones + 1) >= race->highest) || logit < race->least_logit)
        return;
    const float noisy = logit - (float)(race->temperature * log(-log(random_uniform(race->key, (uint64_t)id))));
    if (noisy > race->highest)
        race->highest = noisy, race->id = id;
}

static double relative_chance(const draw_rules *rules, float logit, float highest) {
    return expf((float)(((double)logit - highest) / rules->temperature));
}

/* Collects all that top-p could keep, and returns the sum of all relative chances. Those that it leaves out add up to
 * less than the share that top-p drops. */
static double collect_likely(const draw_rules *rules, const float *logits, int32_t count, float highest,
                             candidates *out) {
    const double least = (1 - rules->top_p) / count / 2;
    double total = 0;
    for (int32_t id = 0; id < count; id++) {
        const double chance = logits[id] > -INFINITY ? relative_chance(rules, logits[id], highest) : 0;
        total += chance;
        if (chance > least)
            PUSH(out, (candidate){logits[id], id, chance});
    }
    return total;
}

int32_t draw_token(draw_rules rules, const float *logits, int32_t count, uint64_t key) {
    const int32_t best = likeliest(logits, count);
    const float highest = logits[best];
    if (rules.temperature == 0 || !isfinite(highest))
        return best;
    gumbel_race race = {rules.temperature, highest + rules.temperature * log(rules.min_p), key, -INFINITY, best};
    enter_race(&race, highest, best);
    const bool has_top_k = rules.top_k > 0 && rules.top_k < count;
    if (!has_top_k && rules.top_p >= 1) {
        for (int32_t id = 0; id < count; id++)
            enter_race(&race, logits[id], id);
        return race.id;
    }
    candidates kept = {0};
    double total = 0;
    if (has_top_k) {
        collect_top_k(logits, count, rules.top_k, &kept);
        EACH (each, &kept)
            total += each->weight = relative_chance(&rules, each->logit, highest);
    } else {
        total = collect_likely(&rules, logits, count, highest, &kept);
    }
    if (rules.top_p < 1)
        keep_leading(&kept, rules.top_p * total);
    EACH (each, &kept)
        enter_race(&race, each->logit, each->id);
    free(kept.items);
    return race.id;
}
