#include "strata.h"

#include "base/random.h"

typedef struct {
    int64_t left[SPLIT_COUNT]; /* records that each split has yet to get */
    uint64_t tie_break;
    int64_t remainder;
} stratum;

static int compare_remainders(const void *a, const void *b) {
    const stratum *one = *(stratum *const *)a, *other = *(stratum *const *)b;
    if (one->remainder != other->remainder)
        return one->remainder > other->remainder ? -1 : 1;
    return (one->tie_break > other->tie_break) - (one->tie_break < other->tie_break);
}

/* Moves `wanted` of the `whole` records of one split to another, by the largest remainders. Each stratum keeps `spared`
 * for as long as others have more. */
static void apportion(stratum **all, size_t count, data_split from, data_split to, int64_t wanted, int64_t whole,
                      int64_t spared) {
    if (!wanted)
        return;
    int64_t lacking = wanted;
    for (size_t i = 0; i < count; i++) {
        stratum *each = all[i];
        each->remainder = each->left[from] * wanted % whole;
        each->left[to] = each->left[from] * wanted / whole;
        each->left[from] -= each->left[to];
        lacking -= each->left[to];
    }
    qsort(all, count, sizeof *all, compare_remainders);
    while (lacking) {
        const int64_t before = lacking;
        for (size_t i = 0; lacking && i < count; i++) {
            const bool gives = all[i]->left[from] > spared;
            all[i]->left[from] -= gives;
            all[i]->left[to] += gives;
            lacking -= gives;
        }
        spared = lacking == before ? 0 : spared;
    }
}

uint8_t *strata_draw(const int32_t *strata, int64_t count, int32_t stratum_count, const int64_t sizes[SPLIT_COUNT],
                     uint64_t key) {
    stratum *by_number = NEW_ARRAY(stratum, stratum_count), **found = NEW_ARRAY(stratum *, stratum_count);
    size_t found_count = 0;
    for (int64_t record = 0; record < count; record++) {
        stratum *own = &by_number[strata[record]];
        if (own->left[SPLIT_TRAIN]++)
            continue;
        own->tie_break = random_bits(key, (uint64_t)record);
        found[found_count++] = own;
    }
    const int64_t held_out = sizes[SPLIT_VALID] + sizes[SPLIT_TEST];
    apportion(found, found_count, SPLIT_TRAIN, SPLIT_VALID, held_out, count, 1);
    apportion(found, found_count, SPLIT_VALID, SPLIT_TEST, sizes[SPLIT_TEST], held_out, 0);
    uint8_t *splits = NEW_ARRAY(uint8_t, count);
    for (int64_t place = 0; place < count; place++) {
        const int64_t record = random_permute(key, place, count);
        int64_t *left = by_number[strata[record]].left;
        const data_split split = left[SPLIT_TEST] ? SPLIT_TEST : left[SPLIT_VALID] ? SPLIT_VALID : SPLIT_TRAIN;
        left[split]--;
        splits[record] = (uint8_t)split;
    }
    free(found);
    free(by_number);
    return splits;
}
