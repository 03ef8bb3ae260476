#include "probe.h"

#include <sys/mman.h>

#include "base/random.h"
#include "base/system/cores.h"
#include "generate/inference.h"
#include "models/adapters/first_values.h"
#include "nn/store/weights.h"

enum { PROBE_IDS = 8, PROBE_TOKENS = PROBE_IDS * (PROBE_IDS + 1) / 2, MARGIN_BYTES = 256 << 20 };

static bool is_streamed_by(const block *user, const tensor_view *view) {
    for (size_t i = 0; i < COUNT(user->groups); i++)
        if (user->groups[i] == view->owner->group)
            return !view_trains(view);
    return false;
}

/* Raises `needed_bytes` to what the largest block takes, and gives the size of all frozen weights. */
static bool measure(const char *folder, int64_t *needed_bytes, int64_t *frozen_bytes, error *err) {
    inference outline;
    const bool ok = inference_outline(&outline, folder, err);
    for (size_t index = 0; ok && index < outline.model->blocks.count; index++) {
        const parameter_store *store = &outline.model->parameters;
        int64_t bytes = MARGIN_BYTES + outline.device->used_bytes - store->frozen_bytes;
        EACH (view, &store->views)
            if (is_streamed_by(&outline.model->blocks.items[index], view))
                bytes += dtype_bytes(view->owner->type,
                                     round_up(view_elements(view), dtype_block_elements(view->owner->type)));
        *needed_bytes = MAX(*needed_bytes, bytes);
        *frozen_bytes = store->frozen_bytes;
    }
    inference_close(&outline);
    return ok;
}

static void load_noise(inference *self) {
    const int64_t tokens = architecture_image_tokens(&self->architecture), side = self->framing.size;
    uint8_t *pixels = NEW_ARRAY(uint8_t, side * side * PIXEL_CHANNELS);
    for (int64_t i = 0; i < side * side * PIXEL_CHANNELS; i++)
        pixels[i] = (uint8_t)random_bits(0, (uint64_t)i);
    ragged_init(&self->rows, self->device,
                model_capacity(&self->architecture, (ragged_capacity){tokens, tokens, .image_size = side}));
    ragged_load_image(&self->rows, self->device, pixels);
    free(pixels);
}

/* Loads each prefix of the ids as a record with one target, or one image. Returns the number of records. */
static int64_t load_rows(inference *self) {
    if (self->architecture.input == INPUT_PIXELS) {
        load_noise(self);
        return 1;
    }
    const int64_t count = MIN(PROBE_IDS, inference_context(self));
    int32_t ids[PROBE_TOKENS], records[PROBE_IDS + 1] = {0}, rows[] = {0, (int32_t)count};
    batch_targets targets = {0};
    for (int32_t record = 0; record < count; record++) {
        records[record + 1] = records[record] + record + 1;
        targets_add(&targets, record, 0, 1);
        targets_end_record(&targets);
        for (int32_t at = 0; at <= record; at++)
            ids[records[record] + at] =
                (int32_t)(random_bits(0, (uint64_t)at) % (uint64_t)self->architecture.vocabulary);
    }
    ragged_init(&self->rows, self->device,
                model_capacity(&self->architecture, (ragged_capacity){PROBE_TOKENS, .record_tokens = PROBE_IDS}));
    const data_batch batch = {records[count], count, 1, records, rows, .arrays = {{&input_ids_array, ids}}};
    ragged_load(&self->rows, self->device, &batch, &targets, (batch_place){0}, 0, count);
    targets_free(&targets);
    return count;
}

/* A block's frozen weights are read just before it runs, and their pages are given back after it. */
static bool run_blocks(inference *self, error *err) {
    parameter_store *store = &self->model->parameters;
    tensor_store *files;
    if (!tensor_store_open(self->source.base.folder.text, &files, err))
        return false;
    bool ok = true;
    tensor *x = NULL;
    store->frozen.read_only = false;
    const block_list *blocks = &self->model->blocks;
    EACH (each, blocks) {
        EACH (view, &store->views)
            if (ok && is_streamed_by(each, view))
                ok = first_values_amend(self->model, view)
                         ? first_values_fill(self->model, &self->source, 0, view, err)
                         : weights_read_view(store, view, SLOT_WEIGHTS, files,
                                             model_find_tensor(&self->architecture, files, view->base_name), err);
        x = ok ? each->forward(&self->tape, each->weights, x) : NULL;
        if (ok && each == &blocks->items[blocks->count - 1])
            op_logits(&self->tape, x, &self->model->output, self->device_logits);
        tape_forget(&self->tape, x);
        madvise(store->frozen.shared, (size_t)store->frozen_bytes, MADV_DONTNEED);
    }
    tensor_store_free(files);
    return ok;
}

typedef VECTOR(float) logit_list;

static bool run_model(inference *self, void *frozen, logit_list *out, error *err) {
    const model_spec spec = inference_spec(self);
    frozen_home home = frozen_base_home(&self->source, &self->architecture);
    home.shared = frozen, home.read_only = true;
    self->model = model_new(&spec, self->device, PROBE_IDS, home);
    const int64_t count = load_rows(self) * model_outputs(self->model), bytes = count * (int64_t)sizeof(float);
    self->device_logits = device_take(self->device, bytes);
    self->tape = (tape){self->device, &self->rows, .gradient_scale = 1};
    if (!model_start(self->model, &self->source, 0, err) || !run_blocks(self, err))
        return false;
    *out = (logit_list){.items = NEW_ARRAY(float, count), .count = (size_t)count};
    device_read(self->device, out->items, self->device_logits, bytes);
    return true;
}

static bool run_probe(const char *folder, int64_t frozen_bytes, logit_list *out, error *err) {
    void *frozen =
        mmap(NULL, (size_t)frozen_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (frozen == MAP_FAILED)
        return fail_errno(err, ERR_SYSTEM, "mapping %s of addresses", figure_bytes(frozen_bytes).text);
    inference probed;
    const bool ok =
        inference_open(&probed, folder, err) &&
        device_open((device_settings){.table = "auto", .threads = cores_for_each(1)}, &probed.device, err) &&
        run_model(&probed, frozen, out, err);
    inference_close(&probed);
    munmap(frozen, (size_t)frozen_bytes);
    return ok;
}

static double larger_or_nan(double so_far, double value) {
    return isnan(so_far) || so_far >= value ? so_far : value;
}

bool probe_compare(const char *before, const char *after, probe_result *out, error *err) {
    *out = (probe_result){.available_bytes = memory_available_bytes()};
    int64_t frozen_bytes[2] = {0};
    if (!measure(before, &out->needed_bytes, &frozen_bytes[0], err) ||
        !measure(after, &out->needed_bytes, &frozen_bytes[1], err))
        return false;
    out->ran = out->needed_bytes <= out->available_bytes;
    logit_list first = {0}, second = {0};
    bool ok = !out->ran ||
              (run_probe(before, frozen_bytes[0], &first, err) && run_probe(after, frozen_bytes[1], &second, err));
    for (size_t i = 0; i < MIN(first.count, second.count); i++) {
        out->largest_change = larger_or_nan(out->largest_change, fabs((double)second.items[i] - first.items[i]));
        out->largest_logit = larger_or_nan(out->largest_logit, fabs((double)first.items[i]));
    }
    free(first.items);
    free(second.items);
    return ok;
}
