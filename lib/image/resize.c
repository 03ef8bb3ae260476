/* Both passes multiply two neighbours by their two weights in one instruction. SSE2 is enough: decoding takes several
 * times as long. */
#include "image/resize.h"

#include <emmintrin.h>
#include <math.h>
#include <string.h>

enum { WEIGHT_BITS = 14, GROUP = 4 /* pixels in a vector */ };

static double filter_at(image_filter filter, double distance) {
    const double x = fabs(distance);
    if (filter == IMAGE_BILINEAR)
        return x < 1 ? 1 - x : 0;
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? -0.5 * (((x - 5) * x + 8) * x - 4) : 0;
}

typedef struct {
    double centre;
    int first, end;
} tap_window;

static tap_window window_of(const resize_span *span, double reach, int index) {
    const double centre = span->start + (index + 0.5) * span->length / span->count;
    const int first = MIN(MAX((int)(centre - reach + 0.5), span->first), span->end - 1);
    return (tap_window){centre, first, MAX(MIN((int)(centre + reach + 0.5), span->end), first + 1)};
}

/* Rounds the running sum and not each weight, so that they add up to one however many there are. */
static void weigh_window(tap_window window, image_filter filter, double narrowing, int16_t *weights) {
    double total = 0, sum = 0;
    for (int at = window.first; at < window.end; at++)
        total += filter_at(filter, (at + 0.5 - window.centre) * narrowing);
    const double unit = (1 << WEIGHT_BITS) / total;
    for (int at = window.first, given = 0; at < window.end; at++) {
        sum += filter_at(filter, (at + 0.5 - window.centre) * narrowing);
        weights[at - window.first] = (int16_t)(_mm_cvtsd_si32(_mm_set_sd(sum * unit)) - given);
        given += weights[at - window.first];
    }
}

static resize_taps taps_new(const resize_span *span, image_filter filter) {
    const double stretch = MAX(span->length / span->count, 1), reach = stretch * (filter == IMAGE_BICUBIC ? 2 : 1);
    resize_taps taps = {window_of(span, reach, 0).first, window_of(span, reach, span->count - 1).end, span->count,
                        .width = 2};
    for (int i = 0; i < span->count; i++) {
        const tap_window window = window_of(span, reach, i);
        taps.width = MAX(taps.width, (int)round_up(window.end - window.first, 2));
    }
    taps.starts = NEW_ARRAY(int, round_up(span->count, GROUP));
    taps.weights = NEW_ARRAY(int16_t, round_up(span->count, GROUP) * taps.width);
    for (int i = 0; i < span->count; i++) {
        const tap_window window = window_of(span, reach, i);
        taps.starts[i] = window.first - taps.first;
        weigh_window(window, filter, 1 / stretch, taps.weights + (ptrdiff_t)i * taps.width);
    }
    return taps;
}

static __m128i spread_pair(const int16_t *weights) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return _mm_set1_epi32(both);
}

static ptrdiff_t row_groups(const resizer *self) {
    return divide_up(self->across.count, GROUP);
}

resizer resizer_new(resize_span across, resize_span down, image_filter filter) {
    resizer self = {.across = taps_new(&across, filter), .down = taps_new(&down, filter)};
    const ptrdiff_t weight_pairs = row_groups(&self) * GROUP * self.across.width / 2;
    __m128i *spread = self.spread_weights = NEW_ARRAY(__m128i, weight_pairs);
    for (ptrdiff_t i = 0; i < weight_pairs; i++)
        spread[i] = spread_pair(self.across.weights + 2 * i);
    /* With room for the taps of weight 0 that pass the end. */
    self.pairs = NEW_ARRAY(__m128i, self.across.end - self.across.first + self.across.width + GROUP);
    self.narrowed = NEW_ARRAY(__m128i, (self.down.end - self.down.first + self.down.width) * row_groups(&self));
    return self;
}

void resizer_free(resizer *self) {
    void *const owned[] = {self->across.starts,  self->across.weights, self->down.starts, self->down.weights,
                           self->spread_weights, self->pairs,          self->narrowed};
    for (size_t i = 0; i < COUNT(owned); i++)
        free(owned[i]);
}

/* For each of four pixels, its channels side by side with those of its partner in `second`, in 16 bits. */
static inline void pair_up(__m128i first, __m128i second, __m128i pairs[GROUP]) {
    const __m128i low = _mm_unpacklo_epi8(first, second), high = _mm_unpackhi_epi8(first, second);
    pairs[0] = _mm_unpacklo_epi8(low, _mm_setzero_si128());
    pairs[1] = _mm_unpackhi_epi8(low, _mm_setzero_si128());
    pairs[2] = _mm_unpacklo_epi8(high, _mm_setzero_si128());
    pairs[3] = _mm_unpackhi_epi8(high, _mm_setzero_si128());
}

static inline __m128i load_group(const uint8_t *pixels) {
    return _mm_loadu_si128((const __m128i *)pixels);
}

static inline __m128i add_product(__m128i sum, __m128i pair, __m128i weights) {
    return _mm_add_epi32(sum, _mm_madd_epi16(pair, weights));
}

static inline __m128i pack_sums(__m128i a, __m128i b, __m128i c, __m128i d) {
    return _mm_packus_epi16(_mm_packs_epi32(_mm_srai_epi32(a, WEIGHT_BITS), _mm_srai_epi32(b, WEIGHT_BITS)),
                            _mm_packs_epi32(_mm_srai_epi32(c, WEIGHT_BITS), _mm_srai_epi32(d, WEIGHT_BITS)));
}

static void pair_neighbours(const uint8_t *pixels, ptrdiff_t count, __m128i *pairs) {
    ptrdiff_t x = 0;
    for (; x + GROUP < count; x += GROUP)
        pair_up(load_group(pixels + 4 * x), load_group(pixels + 4 * x + 4), pairs + x);
    uint8_t last[4 * (GROUP + 1)] = {0};
    memcpy(last, pixels + 4 * x, (size_t)(4 * (count - x)));
    pair_up(load_group(last), load_group(last + 4), pairs + x);
}

void resizer_take_row(resizer *self, int row, const uint8_t *pixels) {
    CHECK(row >= self->down.first && row < self->down.end);
    pair_neighbours(pixels, self->across.end - self->across.first, self->pairs);
    const ptrdiff_t groups = row_groups(self), each = self->across.width / 2;
    const __m128i *pairs = self->pairs, *weights = self->spread_weights;
    const int *starts = self->across.starts;
    __m128i *out = (__m128i *)self->narrowed + (row - self->down.first) * groups;
    for (ptrdiff_t group = 0; group < groups; group++, starts += GROUP, weights += GROUP * each) {
        __m128i a = _mm_set1_epi32(1 << (WEIGHT_BITS - 1)), b = a, c = a, d = a;
        for (ptrdiff_t k = 0; k < each; k++) {
            a = add_product(a, pairs[starts[0] + 2 * k], weights[k]);
            b = add_product(b, pairs[starts[1] + 2 * k], weights[each + k]);
            c = add_product(c, pairs[starts[2] + 2 * k], weights[2 * each + k]);
            d = add_product(d, pairs[starts[3] + 2 * k], weights[3 * each + k]);
        }
        out[group] = pack_sums(a, b, c, d);
    }
}

static void blend_rows(const resizer *self, ptrdiff_t y, __m128i *out) {
    const ptrdiff_t groups = row_groups(self), width = self->down.width;
    const __m128i *rows = (const __m128i *)self->narrowed + self->down.starts[y] * groups;
    const int16_t *weights = self->down.weights + y * width;
    for (ptrdiff_t group = 0; group < groups; group++) {
        __m128i a = _mm_set1_epi32(1 << (WEIGHT_BITS - 1)), b = a, c = a, d = a, pairs[GROUP];
        for (ptrdiff_t k = 0; k < width; k += 2) {
            const __m128i both = spread_pair(weights + k);
            pair_up(rows[k * groups + group], rows[(k + 1) * groups + group], pairs);
            a = add_product(a, pairs[0], both);
            b = add_product(b, pairs[1], both);
            c = add_product(c, pairs[2], both);
            d = add_product(d, pairs[3], both);
        }
        out[group] = pack_sums(a, b, c, d);
    }
}

void resizer_finish(const resizer *self, uint8_t *out, ptrdiff_t across_bytes, ptrdiff_t down_bytes) {
    __m128i *row = NEW_ARRAY(__m128i, row_groups(self));
    const ptrdiff_t width = self->across.count;
    for (ptrdiff_t y = 0; y < self->down.count; y++) {
        blend_rows(self, y, row);
        for (ptrdiff_t x = 0; x < width; x++)
            memcpy(out + y * down_bytes + x * across_bytes, (const uint8_t *)row + 4 * x, 3);
    }
    free(row);
}
