/* The trials of adapter_kernels.h. Arrays are made in statements of their own, since their order picks their data. */
#include "base/random.h"
#include "compute/checks/shorthands.h"

/* One that a parameter may have on the device. */
static dtype stored_type(const trial *t) {
    const dtype usual = t->on->settings.precision.matrices;
    return usual == DTYPE_F32 ? (dtype)pick(t, 90, 3) : usual;
}

static int64_t some_width(const trial *t) {
    return t->seed % 3 ? t->b : 8 * t->c;
}

void try_load_values(trial *t) {
    load_values_args args = {t->a * some_width(t), .type = t->on->settings.precision.matrices};
    args.values = trial_random(t, (trial_storage)args.type, args.count, 1);
    args.out = output(t, args.count);
    t->exact = true;
    t->on->kernels.load_values(t->on, &args);
}

void try_dora_scales(trial *t) {
    const int64_t outputs = t->a, rank = MIN(t->b, 49);
    dora_scales_args args = {outputs, rank, .up_type = stored_type(t), .scale = 0.7F};
    float *squares = NEW_ARRAY(float, outputs), *gram = NEW_ARRAY(float, rank *rank);
    for (int64_t j = 0; j < outputs; j++)
        squares[j] = j % 5 == 4 ? -100 : 4 + (float)random_uniform(t->seed, (uint64_t)j);
    for (int64_t i = 0; i < rank * rank; i++)
        gram[i] = 1 / (float)(1 + llabs(i / rank - i % rank));
    args.squares = trial_copy(t, AS_FLOAT, outputs, squares);
    args.gram = trial_copy(t, AS_FLOAT, rank * rank, gram);
    args.cross = trial_random(t, AS_FLOAT, rank * outputs, 0.3F);
    args.up = trial_random(t, (trial_storage)args.up_type, outputs * rank, 0.2F);
    args.magnitudes = floats(t, outputs);
    args.inverse_norms = trial_random(t, AS_FLOAT, outputs, NAN);
    args.scales = trial_random(t, AS_FLOAT, outputs, NAN);
    t->on->kernels.dora_scales(t->on, &args);
    free(squares);
    free(gram);
}

void try_scale_columns(trial *t) {
    const int64_t width = some_width(t), stride = width + 8 * pick(t, 0, 2), count = t->a * stride;
    scale_columns_args args = {t->a, width, stride, .shift = (float)pick(t, 1, 2) - 1.5F,
                               .float_out = t->seed % 4 == 3};
    activation *x = input(t, count);
    args.x = x;
    args.scales = pick(t, 2, 4) ? floats(t, width) : NULL;
    args.bias = pick(t, 3, 2) ? floats(t, width) : NULL;
    args.addend = pick(t, 4, 2) ? input(t, count) : NULL;
    args.out = args.float_out ? floats(t, count) : pick(t, 5, 2) ? x : input(t, count);
    t->on->kernels.scale_columns(t->on, &args);
}

void try_column_dots(trial *t) {
    const int64_t width = some_width(t), stride = width + 8 * pick(t, 0, 2);
    column_dots_args args = {t->a, width, stride, .factor = 0.3F};
    args.a = input(t, t->a * stride);
    args.b = input(t, t->a * stride);
    args.weights = floats(t, width);
    args.out = floats(t, width);
    t->on->kernels.column_dots(t->on, &args);
}

/* `count` numbers from -1 to below `end`, and after them their row_order. */
static int32_t *ordered_indices(trial *t, uint64_t site, int64_t count, int64_t end) {
    int32_t *made = NEW_ARRAY(int32_t, 2 * count);
    for (int64_t i = 0; i < count; i++)
        made[i] = (int32_t)pick(t, site + (uint64_t)i, end + 1) - 1;
    row_order(made, count, made + count);
    int32_t *copy = trial_copy(t, AS_BITS, 2 * count, made);
    free(made);
    return copy;
}

/* Of a vocabulary of c + 3. */
static held_range some_held(const trial *t) {
    return (held_range){(int32_t)pick(t, 91, 3), (int32_t)t->c};
}

void try_gather_columns(trial *t) {
    gather_columns_args args = {t->a, t->b, .table_type = t->on->settings.precision.matrices, .held = some_held(t)};
    args.index = ordered_indices(t, 100, t->a, t->c + 3);
    args.table = trial_random(t, (trial_storage)args.table_type, t->b * t->c, 1);
    args.out = output(t, t->a * t->b);
    t->exact = true;
    t->on->kernels.gather_columns(t->on, &args);
}

void try_scatter_columns(trial *t) {
    scatter_columns_args args = {t->a, t->b, .skipped = pick(t, 0, 2) ? 2 : -1, .factor = 0.3F, .held = some_held(t)};
    args.index = ordered_indices(t, 100, t->a, t->c + 3);
    args.order = args.index + t->a;
    args.x = input(t, t->a * t->b);
    args.table = floats(t, t->b * t->c);
    t->on->kernels.scatter_columns(t->on, &args);
}

void try_replace_rows(trial *t) {
    replace_rows_args args = {t->a, some_width(t), .table_type = t->on->settings.precision.matrices};
    args.index = ordered_indices(t, 1000, t->a, t->c);
    args.slots = ordered_indices(t, 2000, t->c, 3);
    args.table = trial_random(t, (trial_storage)args.table_type, 3 * args.width, 1);
    args.out = input(t, t->a * args.width);
    args.places = ordered_indices(t, 3000, t->a, 9);
    t->exact = true;
    t->on->kernels.replace_rows(t->on, &args);
}

void try_move_columns(trial *t) {
    const int64_t count = (t->c + 4) / 2;
    move_columns_args args = {t->a, count, t->c + pick(t, 0, 9), .held = some_held(t), .takes = t->seed % 2};
    int32_t *ids = NEW_ARRAY(int32_t, count);
    for (int64_t i = 0; i < count; i++)
        ids[i] = (int32_t)(2 * (count - 1 - i));
    args.ids = trial_copy(t, AS_BITS, count, ids);
    args.few = input(t, t->a * count);
    args.all = input(t, t->a * args.stride);
    t->exact = true;
    t->on->kernels.move_columns(t->on, &args);
    free(ids);
}
