#include "fit.h"

#include "advice.h"
#include "image/framing.h"

/* With remote layers: short enough that a step is several passes to keep in flight, and long enough for the matmuls. */
enum { REMOTE_PASS_TOKENS = 512 };

int64_t fit_device_bytes(const memory_plan *plan, const placement *where) {
    const device_traits *traits = &where->device->traits;
    return traits->has_own_memory ? plan->held_bytes + traits->margin_bytes : plan->device_bytes;
}

int64_t fit_device_room(const placement *where) {
    return MIN(placement_free_bytes(where), where->limit_bytes ? where->limit_bytes : INT64_MAX);
}

static bool fits_device(const plan_inputs *inputs, const placement *where) {
    if (fit_device_room(where) == INT64_MAX)
        return true;
    const memory_plan plan = plan_memory(inputs);
    return fit_device_bytes(&plan, where) <= fit_device_room(where);
}

/* Lays the tokens out in the longest rows that the model takes, which is the worst case. */
static const plan_inputs *with_tokens(plan_inputs *inputs, int64_t tokens) {
    inputs->row_tokens = MIN(tokens, inputs->architecture->max_positions);
    inputs->rows = divide_up(tokens, inputs->row_tokens);
    return inputs;
}

/* The same model in one process of a CPU, whatever the machine and the options are. */
static plan_inputs on_plain_cpu(const plan_inputs *inputs) {
    static const optimizer_settings plain_optimizer;
    return (plan_inputs){inputs->architecture, inputs->tuning,   {"sse2", .threads = 1},
                         inputs->frozen,       &plain_optimizer, .layers_are_remote = inputs->layers_are_remote};
}

static int64_t usual_cpu_pass_tokens(const plan_inputs *inputs) {
    plan_inputs plain = on_plain_cpu(inputs);
    plain.rows = 1;
    plain.row_tokens = 2048;
    while (plain.row_tokens > 512 && plan_memory(&plain).activation_bytes > INT64_C(700) << 20)
        plain.row_tokens /= 2;
    return plain.row_tokens;
}

bool fit_keeps_results(plan_inputs inputs, const placement *where) {
    inputs.keeps_results = true;
    return where->device->traits.has_own_memory && fits_device(&inputs, where);
}

/* Passes are sized before the loader has said how large its images are. */
static int64_t planned_image_size(const model_architecture *architecture) {
    return architecture->image_size ? architecture->image_size : USUAL_IMAGE_SIZE;
}

/* `size` counts tokens, or images for a vision model. */
static bool pass_fits(plan_inputs inputs, const placement *where, int64_t size) {
    if (inputs.architecture->input == INPUT_TOKENS)
        return fits_device(with_tokens(&inputs, size), where);
    inputs.rows = size;
    inputs.row_tokens = 1;
    inputs.image_size = planned_image_size(inputs.architecture);
    return fits_device(&inputs, where);
}

/* A GPU tries eight sizes for each halving. That comes close to the most that fits, and a little more or less free
 * memory seldom changes the choice. A CPU only halves, since a few more rows make its pass no faster. */
static int64_t next_smaller(const placement *where, int64_t size) {
    int64_t unit = 1;
    while (16 * unit < size)
        unit *= 2;
    return where->device->traits.wants_long_passes ? (size - 1) / unit * unit : size / 2;
}

/* The greatest size that fits, or else `least`. From `may_offload_from` down, it is enough to fit with offload. */
static int64_t largest_pass(const plan_inputs *inputs, const placement *where, int64_t size, int64_t least,
                            int64_t may_offload_from) {
    plan_inputs offloaded = *inputs;
    offloaded.shape.sharding.offload = OFFLOAD_ALL;
    while (size > least && !pass_fits(*inputs, where, size) &&
           !(size <= may_offload_from && pass_fits(offloaded, where, size)))
        size = next_smaller(where, size);
    return size;
}

/* Batch norm wants some 16 images in a pass, so only a device that cannot hold them gets fewer. */
static int64_t fit_pass_images(const plan_inputs *inputs, const placement *where, int64_t earlier, bool may_offload) {
    const int64_t least_good = 16;
    plan_inputs plain = on_plain_cpu(inputs);
    plain.rows = 64;
    plain.row_tokens = 1;
    plain.image_size = planned_image_size(inputs->architecture);
    const bool wants_long = where->device->traits.wants_long_passes;
    while (!wants_long && plain.rows > least_good && plan_memory(&plain).activation_bytes > INT64_C(2) << 30)
        plain.rows /= 2;
    const int64_t most = MIN(wants_long ? 256 : plain.rows, earlier > 0 ? earlier : INT64_MAX);
    return largest_pass(inputs, where, most, 1, may_offload ? least_good : 0);
}

int64_t fit_pass_tokens(plan_inputs inputs, const placement *where, int64_t earlier, bool may_offload) {
    if (inputs.architecture->input == INPUT_PIXELS)
        return fit_pass_images(&inputs, where, earlier, may_offload);
    /* Beyond the greatest sizes a pass is no faster, and only costs memory. */
    const bool wants_long = where->device->traits.wants_long_passes;
    int64_t tokens = wants_long ? 32768 : usual_cpu_pass_tokens(&inputs);
    tokens = inputs.layers_are_remote ? REMOTE_PASS_TOKENS : tokens;
    const int64_t least = wants_long ? 64 : 8, least_fast = wants_long ? 4096 : 512;
    if (earlier > 0) {
        tokens = MIN(earlier, tokens);
    } else if (wants_long) { /* past this size, a longer pass gains less than making results again costs */
        plan_inputs keeping = inputs;
        keeping.keeps_results = true;
        tokens = largest_pass(&keeping, where, tokens, 2 * least_fast, 0);
    }
    return largest_pass(&inputs, where, tokens, least, may_offload ? least_fast : 0);
}

static int64_t count_blocks(const plan_inputs *inputs) {
    model *outline = model_outline(&(model_spec){inputs->architecture, .tuning = inputs->tuning});
    const int64_t blocks = (int64_t)outline->blocks.count;
    model_free(outline);
    return blocks;
}

static sharding at_rung(sharding at, int64_t blocks, int64_t rung) {
    at.offload = (offload_level)MIN(divide_up(rung, blocks), OFFLOAD_ALL);
    at.offload_blocks = rung < 2 * blocks ? rung % blocks : 0;
    return at;
}

sharding fit_offload_at(const plan_inputs *inputs, int64_t rung) {
    return at_rung(inputs->shape.sharding, count_blocks(inputs), rung);
}

/* A binary search. Offloading a block frees at least as much as its transfer buffer takes, so no rung needs more
 * memory than the one below. */
int64_t fit_offload_rung(plan_inputs inputs, const placement *where, int64_t least) {
    const int64_t blocks = count_blocks(&inputs);
    int64_t low = MAX(least, 0), high = 2 * blocks;
    for (int64_t rung = low; low < high; rung = (low + high) / 2) {
        inputs.shape.sharding = at_rung(inputs.shape.sharding, blocks, rung);
        if (fits_device(&inputs, where))
            high = rung;
        else
            low = rung + 1;
    }
    return high;
}

int64_t fit_host_bytes(const plan_inputs *inputs, const memory_plan *plan, bool through_host) {
    const int processes = MAX(layout_processes(&inputs->shape), 1);
    const bool has_own_memory = device_traits_of(inputs->device.table)->has_own_memory;
    if (layout_sums_itself(&inputs->shape) && !plan_shares_frozen(inputs))
        return processes * (plan->offloaded_bytes + (has_own_memory ? 0 : plan->device_bytes));
    const int64_t sum = through_host && !layout_sums_itself(&inputs->shape) ? plan->gradient_bytes : 0;
    if (has_own_memory)
        return (processes + 1) * sum;
    return processes * (plan->offloaded_bytes + plan->device_bytes - plan->frozen_bytes) + plan->frozen_bytes + sum;
}

bool fit_check_device(const plan_inputs *inputs, const placement *where, error *err) {
    const memory_plan plan = plan_memory(inputs);
    const int64_t needed = fit_device_bytes(&plan, where), have = fit_device_room(where);
    if (needed <= have)
        return true;
    const bool limited = have == where->limit_bytes;
    const file_path holder =
        limited ? path_format("trainer.device_memory allows") : path_format("%s has", where->gpu.name);
    error_set(err, ERR_INPUT,
              "%s needs %s (%" PRId64 " bytes) of %s memory in %s, and %s %s (%" PRId64 " bytes)%s%s; "
              "%s of that is for a micro-batch of %" PRId64 " %s",
              inputs->shape.tensor.size > 1 ? "each process" : "a replica", figure_bytes(needed).text, needed,
              where->device->traits.label, precision_name(inputs->device.precision), holder.text,
              figure_bytes(have).text, have, limited ? "" : " free",
              !limited && where->sharers > 1 ? path_format(" for each of the %d that share it", where->sharers).text
                                             : "",
              figure_bytes(plan.activation_bytes).text, inputs->rows,
              inputs->image_size ? "images" : path_format("x %" PRId64 " tokens", inputs->row_tokens).text);
    return advice_add(*inputs, where, false, err);
}

bool fit_check_host(const plan_inputs *inputs, const placement *where, bool through_host, error *err) {
    const memory_plan plan = plan_memory(inputs);
    const int64_t needed = fit_host_bytes(inputs, &plan, through_host), have = memory_total_bytes();
    if (needed <= have)
        return true;
    if (where->device->traits.has_own_memory && !plan.offloaded_bytes)
        return fail(err, ERR_INPUT,
                    "summing the gradients on the host needs %s of memory and this machine has %s; trainer.reduce = "
                    "nccl needs none",
                    figure_bytes(needed).text, figure_bytes(have).text);
    if (where->device->traits.has_own_memory)
        error_set(err, ERR_INPUT, "what is offloaded needs %s of memory and this machine has %s",
                  figure_bytes(needed).text, figure_bytes(have).text);
    else
        error_set(err, ERR_INPUT,
                  "the run needs %s of memory and this machine has %s; each of %d trainers takes %s, of which %s "
                  "shrink with loader.micro_batch and loader.%s",
                  figure_bytes(needed).text, figure_bytes(have).text, layout_processes(&inputs->shape),
                  figure_bytes(plan.device_bytes + plan.offloaded_bytes).text, figure_bytes(plan.activation_bytes).text,
                  inputs->image_size ? "image_size" : "seq_len");
    return !where->device->counting && advice_add(*inputs, where, through_host, err);
}
