#include "fit.h"

#include "advice.h"
#include "image/framing.h"
#include "savings.h"
#include "stages/trainer/loop/snapshots.h"

/* With remote layers: short enough that a step is several passes to keep in flight, and long enough for the matmuls. */
enum { REMOTE_PASS_TOKENS = 512 };

/* A CPU's allowance for the programs themselves: for each trainer, and for the supervisor and the other stages
 * together. */
enum { TRAINER_BYTES = 8 << 20, OTHER_STAGES_BYTES = 16 << 20 };

int64_t fit_device_bytes(const memory_plan *plan, const placement *where) {
    const device_traits *traits = &where->device->traits;
    return traits->has_own_memory ? plan->held_bytes + traits->margin_bytes : plan->device_bytes;
}

int64_t fit_device_room(const placement *where) {
    return MIN(placement_free_bytes(where), where->limit_bytes ? where->limit_bytes : INT64_MAX);
}

/* What a plan must keep to. */
typedef struct {
    const placement *where;
    int64_t host_bytes; /* for a CPU's run, with the short ring of a save; or INT64_MAX */
    layout *ranks;      /* which must all find that it fits; or NULL */
} target;

static bool fits_here(const plan_inputs *inputs, const target *aim) {
    if (fit_device_room(aim->where) == INT64_MAX && aim->host_bytes == INT64_MAX)
        return true;
    const memory_plan plan = plan_memory(inputs);
    const bool through_host = layout_processes(&inputs->shape) * inputs->shape.hosts > 1;
    return fit_device_bytes(&plan, aim->where) <= fit_device_room(aim->where) &&
           fit_host_bytes(inputs, &plan, through_host) + MIN(plan.state_bytes, SHORT_RING_BYTES) <= aim->host_bytes;
}

static bool fits(const plan_inputs *inputs, const void *context) {
    const target *aim = context;
    const bool fails = !fits_here(inputs, aim);
    return !(aim->ranks ? layout_greatest(aim->ranks, fails) : fails);
}

static bool fits_device(const plan_inputs *inputs, const placement *where) {
    return fits_here(inputs, &(target){where, .host_bytes = INT64_MAX});
}

/* A CPU's run leaves a tenth of the memory to the system if it can. With device_memory, `check` may be planning for
 * another machine, so in the end this one's does not count. Returns false after the last. */
static bool next_target(target *aim) {
    const int64_t total = memory_total_bytes();
    if (aim->host_bytes == INT64_MAX || (aim->host_bytes == total && !aim->where->limit_bytes))
        return false;
    aim->host_bytes = aim->where->device->traits.has_own_memory || aim->host_bytes == total ? INT64_MAX
                      : aim->host_bytes                                                     ? total
                                                                                            : total - total / 10;
    return true;
}

bool fit_savings(plan_inputs *inputs, const placement *where, layout *ranks) {
    for (target aim = {where, .ranks = ranks}; next_target(&aim);)
        if (savings_choose(inputs, fits, &aim))
            return true;
    return false;
}

bool fit_as_is(const plan_inputs *inputs, const placement *where, layout *ranks) {
    return fits(inputs,
                &(target){where, where->device->traits.has_own_memory ? INT64_MAX : memory_total_bytes(), ranks});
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

/* `size` counts tokens, or images for a vision model. The open savings among `taken` are at their most. */
static bool pass_fits(plan_inputs inputs, const target *aim, int64_t size, saving_set taken) {
    if (inputs.architecture->input == INPUT_TOKENS) {
        with_tokens(&inputs, size);
    } else {
        inputs.rows = size;
        inputs.row_tokens = 1;
        inputs.image_size = planned_image_size(inputs.architecture);
    }
    inputs = savings_at_most(inputs, taken);
    return fits_here(&inputs, aim);
}

bool fit_pass_is_possible(plan_inputs inputs, const placement *where, int64_t size) {
    return pass_fits(inputs, &(target){where, .host_bytes = INT64_MAX}, size, 0);
}

/* A GPU tries eight sizes for each halving. That comes close to the most that fits, and a little more or less free
 * memory seldom changes the choice. A CPU only halves, since a few more rows make its pass no faster. */
static int64_t next_smaller(const placement *where, int64_t size) {
    int64_t unit = 1;
    while (16 * unit < size)
        unit *= 2;
    return where->device->traits.wants_long_passes ? (size - 1) / unit * unit : size / 2;
}

/* Returns whether some size from *size down to `least` fits, and leaves the greatest, or else `least`. */
static bool shrink_pass(const plan_inputs *inputs, const target *aim, int64_t *size, int64_t least, saving_set taken) {
    for (; !pass_fits(*inputs, aim, *size, taken); *size = next_smaller(aim->where, *size))
        if (*size <= least)
            return false;
    return true;
}

typedef struct {
    int64_t least;
    int64_t least_fast; /* a shorter pass costs more than recomputing does */
    int64_t offloaded;  /* long enough to hide the transfers of offloaded state */
} pass_sizes;

static bool fit_pass_to(const plan_inputs *inputs, const target *aim, int64_t *size, pass_sizes sizes) {
    const saving_set cheap = saving_alone(SAVING_EMBEDDING),
                     all_but_state = ALL_SAVINGS & ~saving_alone(SAVING_OFFLOAD);
    const int64_t most = *size;
    if (shrink_pass(inputs, aim, size, sizes.least_fast, cheap) || pass_fits(*inputs, aim, *size, all_but_state))
        return true;
    *size = saving_is_in(inputs->open, SAVING_OFFLOAD) ? MIN(most, sizes.offloaded) : *size;
    return shrink_pass(inputs, aim, size, sizes.least, ALL_SAVINGS);
}

/* If no size fits a machine's memory, the answer is for a larger machine. */
static int64_t largest_pass(const plan_inputs *inputs, const placement *where, int64_t most, pass_sizes sizes) {
    int64_t size = most;
    for (target aim = {.where = where}; next_target(&aim);) {
        size = most;
        if (fit_pass_to(inputs, &aim, &size, sizes))
            return size;
    }
    return fit_device_room(where) == INT64_MAX ? most : size;
}

/* Batch norm wants some 16 images in a pass, so only a device that cannot hold them gets fewer. */
static int64_t fit_pass_images(const plan_inputs *inputs, const placement *where, int64_t earlier) {
    const int64_t least_good = 16;
    plan_inputs plain = on_plain_cpu(inputs);
    plain.rows = 64;
    plain.row_tokens = 1;
    plain.image_size = planned_image_size(inputs->architecture);
    const bool wants_long = where->device->traits.wants_long_passes;
    while (!wants_long && plain.rows > least_good && plan_memory(&plain).activation_bytes > INT64_C(2) << 30)
        plain.rows /= 2;
    const int64_t most = MIN(wants_long ? 256 : plain.rows, earlier > 0 ? earlier : INT64_MAX);
    return largest_pass(inputs, where, most, (pass_sizes){1, least_good, least_good});
}

int64_t fit_pass_tokens(plan_inputs inputs, const placement *where, int64_t earlier) {
    if (inputs.architecture->input == INPUT_PIXELS)
        return fit_pass_images(&inputs, where, earlier);
    /* Beyond the greatest sizes a pass is no faster, and only costs memory. */
    const bool wants_long = where->device->traits.wants_long_passes;
    int64_t tokens = wants_long ? 32768 : usual_cpu_pass_tokens(&inputs);
    tokens = inputs.layers_are_remote ? REMOTE_PASS_TOKENS : tokens;
    const pass_sizes sizes = wants_long ? (pass_sizes){64, 1024, 4096} : (pass_sizes){8, 128, 512};
    if (earlier > 0) {
        tokens = MIN(earlier, tokens);
    } else if (wants_long) { /* past this size, a longer pass gains less than making results again costs */
        plan_inputs keeping = inputs;
        keeping.keeps_results = true;
        shrink_pass(&keeping, &(target){where, .host_bytes = INT64_MAX}, &tokens, 2 * sizes.offloaded, 0);
    }
    return largest_pass(&inputs, where, tokens, sizes);
}

int64_t fit_host_bytes(const plan_inputs *inputs, const memory_plan *plan, bool through_host) {
    const int processes = MAX(layout_processes(&inputs->shape), 1);
    const bool has_own_memory = device_traits_of(inputs->device.table)->has_own_memory;
    const int64_t shared = plan_shares_frozen(inputs) ? plan->frozen_bytes : 0;
    const int64_t sum = through_host && !layout_sums_itself(&inputs->shape) ? plan->gradient_bytes : 0;
    if (has_own_memory)
        return processes * (plan->offloaded_bytes + sum) + sum;
    return processes * (TRAINER_BYTES + plan->offloaded_bytes + plan->held_bytes - shared) + shared + sum +
           OTHER_STAGES_BYTES;
}

/* For a refusal. */
static file_path savings_taken(const plan_inputs *inputs) {
    const file_path taken = savings_describe(inputs);
    return *taken.text ? path_format("; that is with %s", taken.text) : taken;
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
              "%s of that is for a micro-batch of %" PRId64 " %s%s",
              inputs->shape.tensor.size > 1 ? "each process" : "a replica", figure_bytes(needed).text, needed,
              where->device->traits.label, precision_name(inputs->device.precision), holder.text,
              figure_bytes(have).text, have, limited ? "" : " free",
              !limited && where->sharers > 1 ? path_format(" for each of the %d that share it", where->sharers).text
                                             : "",
              figure_bytes(plan.activation_bytes).text, inputs->rows,
              inputs->image_size ? "images" : path_format("x %" PRId64 " tokens", inputs->row_tokens).text,
              savings_taken(inputs).text);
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
        error_set(err, ERR_INPUT, "what is offloaded needs %s of memory and this machine has %s%s",
                  figure_bytes(needed).text, figure_bytes(have).text, savings_taken(inputs).text);
    else
        error_set(err, ERR_INPUT,
                  "the run needs %s of memory and this machine has %s; each of %d trainers takes %s, of which %s "
                  "shrink with loader.micro_batch and loader.%s%s",
                  figure_bytes(needed).text, figure_bytes(have).text, layout_processes(&inputs->shape),
                  figure_bytes(plan.held_bytes + plan.offloaded_bytes).text, figure_bytes(plan.activation_bytes).text,
                  inputs->image_size ? "image_size" : "seq_len", savings_taken(inputs).text);
    return !where->device->counting && advice_add(*inputs, where, through_host, err);
}
