/* Prints the speed of each table's matmul, over the three products of the benchmark models' linear layers. The tables
 * take turns call by call, and each call has weights that no cache holds, as in a step. */
#define FLOAT_ACTIVATIONS
#include <stdio.h>

#include "base/clock.h"
#include "base/memory.h"
#include "base/system/cores.h"
#include "compute/device.h"

enum { CALLS = 15, PRODUCTS = 3, ARRAY_FLOATS = 48 << 20 };

typedef struct {
    int64_t tokens, inputs, outputs;
} layer;

static const layer LAYERS[] = {{2048, 256, 1408}, {2048, 704, 256}, {510, 256, 4096}, {512, 576, 960},
                               {512, 576, 3072},  {512, 1536, 576}, {256, 768, 3072}, {256, 3072, 768}};

typedef struct {
    const char *table;
    precision_kind precision;
    device *on; /* NULL where this processor cannot run the table */
    double seconds[CALLS], total_seconds;
} entry;

typedef struct {
    float *x, *y, *weights;
    int64_t next_weight;
} arrays;

static float *filled(device *on) {
    float *array = device_take(on, ARRAY_FLOATS * sizeof(float));
    for (int64_t i = 0; i < ARRAY_FLOATS; i++)
        array[i] = (float)(i % 17 - 8) / 1024;
    return array;
}

/* The output, the input's gradient or the weight's. The small factors keep repeated sums in range. */
static matmul_args product_args(const layer *of, int product, arrays *in) {
    const int64_t tokens = of->tokens, inputs = of->inputs, outputs = of->outputs;
    in->next_weight = in->next_weight + inputs * outputs > ARRAY_FLOATS ? 0 : in->next_weight;
    float *w = in->weights + in->next_weight, *x = in->x, *y = in->y;
    in->next_weight += inputs * outputs;
    const matmul_args all[PRODUCTS] = {
        {tokens, outputs, inputs, {x, inputs, false}, {w, inputs, true}, DTYPE_F32, 1, .out = y, outputs},
        {tokens,
         inputs,
         outputs,
         {y, outputs, false},
         {w, inputs, false},
         DTYPE_F32,
         1e-9F,
         x,
         inputs,
         false,
         .addend = x},
        {outputs,
         inputs,
         tokens,
         {y, outputs, true},
         {x, inputs, false},
         DTYPE_F32,
         1e-9F,
         w,
         inputs,
         true,
         .addend = w}};
    return all[product];
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The kernel alone: in 16 bits, without the rounding of its result. */
static void race(entry *entries, size_t count, const layer *of, int product, arrays *in) {
    for (int call = 0; call < CALLS; call++) {
        for (entry *each = entries; each < entries + count; each++) {
            const matmul_args args = product_args(of, product, in);
            const double start = clock_seconds();
            if (each->on)
                each->on->unrounded->matmul(each->on, &args);
            each->seconds[call] = clock_seconds() - start;
        }
    }
    for (entry *each = entries; each < entries + count; each++) {
        qsort(each->seconds, CALLS, sizeof(double), by_value);
        each->total_seconds += each->seconds[CALLS / 2];
    }
}

int main(void) {
    entry entries[] = {{"sse2", .precision = PRECISION_FP32},
                       {"avx2", .precision = PRECISION_FP32},
                       {"avx512", .precision = PRECISION_FP32},
                       {"avx512", .precision = PRECISION_BF16}};
    for (entry *each = entries; each < entries + COUNT(entries); each++) {
        error unsupported;
        device_open((device_settings){each->table, cores_for_each(1), .precision = precision_of(each->precision)},
                    &each->on, &unsupported);
    }
    arrays in = {filled(entries[0].on), filled(entries[0].on), filled(entries[0].on), 0};
    double flops = 0;
    for (const layer *of = LAYERS; of < LAYERS + COUNT(LAYERS); of++) {
        for (int product = 0; product < PRODUCTS; product++)
            race(entries, COUNT(entries), of, product, &in);
        flops += 2.0 * PRODUCTS * (double)(of->tokens * of->inputs * of->outputs);
    }
    printf("\nmatmul                          GFLOP/s\n");
    for (const entry *each = entries; each < entries + COUNT(entries); each++)
        if (each->on)
            printf("  %-7s%-20s%10.0f\n", each->table, precision_name(precision_of(each->precision)),
                   flops / each->total_seconds / 1e9);
    return 0;
}
