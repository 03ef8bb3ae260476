#include "formats/gguf/blocks.h"

#include <float.h>
#include <math.h>
#include <string.h>
#include <xmmintrin.h>

#include "base/memory.h"
#include "base/system/cores.h"
#include "formats/dtype.h"

enum { GROUP = 32, SUPER_BLOCK = 256, SEARCH_STEPS = 8 };

/* Stores a scale, and gives it as a reader will see it. */
static float put_half(float value, uint8_t *to) {
    dtype_narrow(DTYPE_F16, &value, to, 1);
    dtype_widen(DTYPE_F16, to, &value, 1);
    return value;
}

static float inverse(float value) {
    return fabsf(value) > 1e-30F ? 1 / value : 0;
}

/* The compiler does not vectorise a clamp by itself, and the search spends its time here. */
static inline __m128 nearest_levels(__m128 values, float lowest, float highest) {
    return _mm_min_ps(_mm_max_ps(values, _mm_set1_ps(lowest)), _mm_set1_ps(highest)) + 0x1.8p23F - 0x1.8p23F;
}

static inline float nearest_level(float value, float lowest, float highest) {
    return nearest_levels(_mm_set1_ps(value), lowest, highest)[0];
}

static inline float total(__m128 parts) {
    return (parts[0] + parts[1]) + (parts[2] + parts[3]);
}

/* ---- Fitting a group of values to evenly spaced levels ---- */

typedef struct {
    const float *values;
    int count;
    float lowest, highest; /* of the levels */
    float weights[GROUP];  /* of the squared errors: a large value matters more to the model */
    float weight_sum, weighted_sum;
} group;

/* A value is step * level - offset. */
typedef struct {
    float step, offset;
} grid;

static group group_of(const float *values, int count, int lowest, int highest) {
    group made = {values, count, .lowest = (float)lowest, .highest = (float)highest};
    float squares = 0;
    for (int i = 0; i < count; i++)
        squares += values[i] * values[i];
    const float typical = sqrtf(squares / (float)count);
    for (int i = 0; i < count; i++) {
        made.weights[i] = typical + fabsf(values[i]);
        made.weight_sum += made.weights[i];
        made.weighted_sum += made.weights[i] * values[i];
    }
    return made;
}

static float grid_error(const group *of, grid on) {
    const float density = inverse(on.step);
    __m128 sum = {0};
    for (int i = 0; i < of->count; i += 4) {
        const __m128 shifted = _mm_loadu_ps(of->values + i) + on.offset;
        const __m128 miss = shifted - on.step * nearest_levels(shifted * density, of->lowest, of->highest);
        sum += _mm_loadu_ps(of->weights + i) * miss * miss;
    }
    return total(sum);
}

/* The grid with the least error, if each value keeps the level that it has on `start`. */
static grid refit(const group *of, grid start, bool has_offset) {
    const float density = inverse(start.step);
    __m128 of_levels = {0}, of_squares = {0}, of_products = {0};
    for (int i = 0; i < of->count; i += 4) {
        const __m128 value = _mm_loadu_ps(of->values + i);
        const __m128 level = nearest_levels((value + start.offset) * density, of->lowest, of->highest);
        const __m128 weighted = _mm_loadu_ps(of->weights + i) * level;
        of_levels += weighted;
        of_squares += weighted * level;
        of_products += weighted * value;
    }
    const float levels = total(of_levels), squares = total(of_squares), products = total(of_products);
    const float ones = of->weight_sum, values = of->weighted_sum;
    const float spread = ones * squares - levels * levels, excess = levels * products - squares * values;
    if (has_offset && spread > 0 && excess > 0 && ones * products > levels * values) /* neither is stored with a sign */
        return (grid){(ones * products - levels * values) / spread, excess / spread};
    return (grid){squares > 0 && (!has_offset || products > 0) ? products / squares : start.step, 0};
}

/* Tries grids that are up to one level finer or coarser than the one that just spans the values. Without an offset,
 * the value of the greatest magnitude takes the lowest level, which is the one that has no opposite. */
static grid fit(const group *of, bool has_offset) {
    float least = 0, greatest = -FLT_MAX;
    for (int i = 0; i < of->count; i++) {
        least = MIN(least, of->values[i]);
        greatest = MAX(greatest, of->values[i]);
    }
    const float span = has_offset ? greatest - least : greatest > -least ? -greatest : -least;
    const float levels = has_offset ? of->highest : -of->lowest, offset = has_offset ? -least : 0;
    grid best = {span / levels, offset};
    float least_error = grid_error(of, best);
    for (int trial = -SEARCH_STEPS; trial <= SEARCH_STEPS; trial++) {
        const grid found = refit(of, (grid){span / (levels + (float)trial / SEARCH_STEPS), offset}, has_offset);
        const float found_error = grid_error(of, found);
        if (found_error < least_error)
            best = found, least_error = found_error;
    }
    return best;
}

/* Counted from the lowest. */
static void find_levels(const group *of, grid on, uint8_t *out) {
    const float density = inverse(on.step);
    for (int i = 0; i < of->count; i++)
        out[i] = (uint8_t)(nearest_level((of->values[i] + on.offset) * density, of->lowest, of->highest) - of->lowest);
}

/* ---- The blocks ---- */

static void encode_q8_0(const float *from, uint8_t *to) {
    float greatest = 0;
    for (int i = 0; i < GROUP; i++)
        greatest = MAX(greatest, fabsf(from[i]));
    const float density = inverse(put_half(greatest / 127, to));
    for (int i = 0; i < GROUP; i++)
        to[2 + i] = (uint8_t)(int)nearest_level(from[i] * density, -127, 127);
}

static void encode_q5_0(const float *from, uint8_t *to) {
    const group all = group_of(from, GROUP, -16, 15);
    uint8_t levels[GROUP] = {0}, *fifth_bits = to + 2, *nibbles = to + 6;
    find_levels(&all, (grid){put_half(fit(&all, false).step, to), 0}, levels);
    for (int i = 0; i < GROUP; i++) {
        fifth_bits[i / 8] |= (uint8_t)(levels[i] >> 4 << i % 8);
        nibbles[i % 16] |= (uint8_t)((levels[i] & 15) << i / 16 * 4);
    }
}

/* A group's step and offset, as six-bit multiples of its super-block's. */
typedef struct {
    int step, offset;
} multiples;

static grid grid_at(multiples of, grid unit) {
    return (grid){(float)of.step * unit.step, (float)of.offset * unit.offset};
}

/* The nearest multiples are not always the best pair. */
static multiples choose_multiples(const group *of, grid wanted, grid unit) {
    const multiples nearest = {(int)nearest_level(wanted.step * inverse(unit.step), 0, 63),
                               (int)nearest_level(wanted.offset * inverse(unit.offset), 0, 63)};
    multiples best = nearest;
    float least_error = INFINITY;
    for (int step = MAX(nearest.step - 1, 0); step <= MIN(nearest.step + 1, 63); step++)
        for (int offset = MAX(nearest.offset - 1, 0); offset <= MIN(nearest.offset + 1, 63); offset++) {
            const float found_error = grid_error(of, grid_at((multiples){step, offset}, unit));
            if (found_error < least_error)
                best = (multiples){step, offset}, least_error = found_error;
        }
    return best;
}

static void put_multiples(multiples of, int index, uint8_t *to) {
    if (index < 4) {
        to[index] = (uint8_t)of.step;
        to[index + 4] = (uint8_t)of.offset;
        return;
    }
    to[index - 4] |= (uint8_t)(of.step >> 4 << 6);
    to[index] |= (uint8_t)(of.offset >> 4 << 6);
    to[index + 4] = (uint8_t)((of.step & 15) | (of.offset & 15) << 4);
}

/* Q4_K, or with `fifth_bits` Q5_K. */
static void encode_with_offsets(const float *from, uint8_t *to, uint8_t *fifth_bits, uint8_t *nibbles) {
    enum { GROUPS = SUPER_BLOCK / GROUP };
    group groups[GROUPS];
    grid wanted[GROUPS], unit = {0};
    for (int64_t g = 0; g < GROUPS; g++) {
        groups[g] = group_of(from + g * GROUP, GROUP, 0, fifth_bits ? 31 : 15);
        wanted[g] = fit(&groups[g], true);
        unit = (grid){MAX(unit.step, wanted[g].step / 63), MAX(unit.offset, wanted[g].offset / 63)};
    }
    unit = (grid){put_half(unit.step, to), put_half(unit.offset, to + 2)};
    for (int g = 0; g < GROUPS; g++) {
        const multiples chosen = choose_multiples(&groups[g], wanted[g], unit);
        uint8_t levels[GROUP] = {0};
        put_multiples(chosen, g, to + 4);
        find_levels(&groups[g], grid_at(chosen, unit), levels);
        for (int i = 0; i < GROUP; i++) {
            nibbles[g / 2 * GROUP + i] |= (uint8_t)((levels[i] & 15) << g % 2 * 4);
            if (fifth_bits)
                fifth_bits[i] |= (uint8_t)(levels[i] >> 4 << g);
        }
    }
}

static void encode_q4_k(const float *from, uint8_t *to) {
    encode_with_offsets(from, to, NULL, to + 16);
}

static void encode_q5_k(const float *from, uint8_t *to) {
    encode_with_offsets(from, to, to + 16, to + 48);
}

static void encode_q6_k(const float *from, uint8_t *to) {
    enum { WIDTH = 16, GROUPS = SUPER_BLOCK / WIDTH };
    uint8_t levels[SUPER_BLOCK] = {0}, *nibbles = to, *high_bits = to + 128, *steps = to + 192;
    group groups[GROUPS];
    float wanted[GROUPS], widest = 0;
    for (int64_t g = 0; g < GROUPS; g++) {
        groups[g] = group_of(from + g * WIDTH, WIDTH, -32, 31);
        wanted[g] = fit(&groups[g], false).step;
        widest = fabsf(wanted[g]) > fabsf(widest) ? wanted[g] : widest;
    }
    const float unit = put_half(widest / -128, to + 208);
    for (int64_t g = 0; g < GROUPS; g++) {
        const float multiple = nearest_level(wanted[g] * inverse(unit), -128, 127);
        steps[g] = (uint8_t)(int)multiple;
        find_levels(&groups[g], (grid){multiple * unit, 0}, levels + g * WIDTH);
    }
    for (int i = 0; i < SUPER_BLOCK; i++) {
        const int half = i / 128, within = i % 128;
        nibbles[half * 64 + within % 64] |= (uint8_t)((levels[i] & 15) << within / 64 * 4);
        high_bits[half * 32 + within % 32] |= (uint8_t)(levels[i] >> 4 << within / 32 * 2);
    }
}

static const struct {
    int64_t elements, bytes;
    void (*encode)(const float *from, uint8_t *to); /* into zeroed bytes */
    dtype plain;                                    /* without `encode` */
} traits[] = {
    [GGUF_F32] = {1, 4, .plain = DTYPE_F32},
    [GGUF_F16] = {1, 2, .plain = DTYPE_F16},
    [GGUF_BF16] = {1, 2, .plain = DTYPE_BF16},
    [GGUF_Q5_0] = {GROUP, 22, .encode = encode_q5_0},
    [GGUF_Q8_0] = {GROUP, 34, .encode = encode_q8_0},
    [GGUF_Q4_K] = {SUPER_BLOCK, 144, .encode = encode_q4_k},
    [GGUF_Q5_K] = {SUPER_BLOCK, 176, .encode = encode_q5_k},
    [GGUF_Q6_K] = {SUPER_BLOCK, 210, .encode = encode_q6_k},
};

int64_t gguf_block_elements(gguf_type type) {
    return traits[type].elements;
}

int64_t gguf_bytes(gguf_type type, int64_t count) {
    CHECK(count % traits[type].elements == 0);
    return count / traits[type].elements * traits[type].bytes;
}

float gguf_largest(gguf_type type) {
    return type == GGUF_F32 ? FLT_MAX : type == GGUF_BF16 ? 0x1.FEp127F : 65504;
}

void gguf_encode(gguf_type type, const float *from, void *to, int64_t count) {
    if (!traits[type].encode) {
        dtype_narrow(traits[type].plain, from, to, count);
        return;
    }
    const int64_t elements = traits[type].elements, bytes = traits[type].bytes;
    memset(to, 0, (size_t)gguf_bytes(type, count));
#pragma omp parallel for num_threads(cores_for_each(1)) if (count > 1 << 16)
    for (int64_t block = 0; block < count / elements; block++)
        traits[type].encode(from + block * elements, (uint8_t *)to + block * bytes);
}
