#include "parallel/named_sums.h"

#include <math.h>
#include <string.h>

#include "base/error.h"

/* `count` if the name is new. */
static int index_of(const named_sums *sums, const char *name) {
    int at = 0;
    while (at < sums->count && strcmp(sums->items[at].name, name) != 0)
        at++;
    return at;
}

void named_sums_add(named_sums *sums, const char *name, double value) {
    const int at = index_of(sums, name);
    if (at == sums->count) {
        CHECK(at < MOST_NAMED_SUMS && strlen(name) < SUM_NAME_BYTES);
        sums->items[sums->count++] = (named_sum){0};
        memcpy(sums->items[at].name, name, strlen(name) + 1);
    }
    sums->items[at].value += value;
}

void named_sums_merge(named_sums *total, const named_sums *more) {
    for (int at = 0; at < more->count; at++)
        named_sums_add(total, more->items[at].name, more->items[at].value);
}

double named_sums_get(const named_sums *sums, const char *name) {
    const int at = index_of(sums, name);
    return at < sums->count ? sums->items[at].value : NAN;
}

bool named_sums_has(const named_sums *sums, const char *name) {
    return index_of(sums, name) < sums->count;
}
