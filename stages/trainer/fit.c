#include "fit.h"

#include "formats/image_framing.h"

/* With remote layers: short enough that a step is several passes to keep in flight, and long enough for the matmuls. */
enum { REMOTE_PASS_TOKENS = 512 };

/* Beside the plan, a GPU holds the libraries' kernels, which are loaded as they are first used, and NCCL's buffers. */
static const int64_t GPU_MARGIN_BYTES = INT64_C(1) << 30;

int64_t fit_device_bytes(const memory_plan *plan, const placement *where) {
    return where->device->is_gpu ? plan->held_bytes + GPU_MARGIN_BYTES : plan->device_bytes;
}

/* Those who share the GPU may or may not have taken their part yet. */
static int64_t gpu_free_bytes(const placement *where) {
    if (!where->device->gpu)
        return INT64_MAX;
    return MIN(where->gpu.free_bytes + where->device->held_bytes, where->gpu.total_bytes / where->sharers);
}

static int64_t device_room(const placement *where) {
    return MIN(gpu_free_bytes(where), where->limit_bytes ? where->limit_bytes : INT64_MAX);
}

static bool fits_device(const plan_subject *subject, const placement *where) {
    if (device_room(where) == INT64_MAX)
        return true;
    const memory_plan plan = plan_memory(subject);
    return fit_device_bytes(&plan, where) <= device_room(where);
}

/* As long rows as the model takes, which is the worst case. */
static const plan_subject *with_tokens(plan_subject *subject, int64_t tokens) {
    subject->row_tokens = MIN(tokens, subject->config->max_positions);
    subject->rows = divide_up(tokens, subject->row_tokens);
    return subject;
}

static int64_t usual_cpu_pass_tokens(const model_config *config, dtype frozen_type) {
    plan_subject plain = {config, {"sse2", .threads = 1}, frozen_type, &(optimizer_settings){0}, .rows = 1, 2048};
    while (plain.row_tokens > 512 && plan_memory(&plain).activation_bytes > INT64_C(700) << 20)
        plain.row_tokens /= 2;
    return plain.row_tokens;
}

/* Batch norm wants some 16 images in a pass, so only a device that cannot hold them gets fewer. */
static int64_t fit_pass_images(plan_subject subject, const placement *where, int64_t earlier, bool may_offload) {
    const int64_t least_good = 16;
    plan_subject plain = {subject.config,
                          {"sse2", .threads = 1},
                          .optimizer = &(optimizer_settings){0},
                          .rows = 64,
                          1,
                          .image_size = USUAL_IMAGE_SIZE};
    while (!where->device->is_gpu && plain.rows > least_good && plan_memory(&plain).activation_bytes > INT64_C(2) << 30)
        plain.rows /= 2;
    subject.rows = MIN(where->device->is_gpu ? 256 : plain.rows, earlier > 0 ? earlier : INT64_MAX);
    subject.row_tokens = 1;
    subject.image_size = USUAL_IMAGE_SIZE;
    for (; subject.rows > 1; subject.rows /= 2) {
        if (may_offload && subject.rows <= least_good)
            subject.shape.sharding.offload = OFFLOAD_ALL;
        if (fits_device(&subject, where))
            break;
    }
    return subject.rows;
}

int64_t fit_pass_tokens(plan_subject subject, const placement *where, int64_t earlier, bool may_offload) {
    if (subject.config->images)
        return fit_pass_images(subject, where, earlier, may_offload);
    /* Beyond the greatest sizes a pass is no faster, and only costs memory. */
    const bool is_gpu = where->device->is_gpu;
    int64_t tokens = is_gpu ? 32768 : usual_cpu_pass_tokens(subject.config, subject.frozen_type);
    tokens = subject.config->layers_are_remote ? REMOTE_PASS_TOKENS : tokens;
    const int64_t least = is_gpu ? 64 : 8, least_fast = is_gpu ? 4096 : 512;
    for (tokens = earlier > 0 ? MIN(earlier, tokens) : tokens; tokens > least; tokens /= 2) {
        if (fits_device(with_tokens(&subject, tokens), where))
            break;
        plan_subject offloaded = subject;
        offloaded.shape.sharding.offload = OFFLOAD_ALL;
        if (may_offload && tokens <= least_fast && fits_device(&offloaded, where))
            break;
    }
    return tokens;
}

static int64_t count_blocks(const plan_subject *subject) {
    model *outline = model_outline(subject->config);
    const int64_t blocks = (int64_t)outline->blocks.count;
    model_free(outline);
    return blocks;
}

static sharding at_rung(sharding at, int64_t blocks, int64_t rung) {
    at.offload = (offload_level)MIN(divide_up(rung, blocks), OFFLOAD_ALL);
    at.offload_blocks = rung < 2 * blocks ? rung % blocks : 0;
    return at;
}

sharding fit_offload_at(const plan_subject *subject, int64_t rung) {
    return at_rung(subject->shape.sharding, count_blocks(subject), rung);
}

/* A block that leaves frees at least what its window then takes, so no rung needs more than the one below. */
int64_t fit_offload_rung(plan_subject subject, const placement *where, int64_t least) {
    const int64_t blocks = count_blocks(&subject);
    int64_t low = MAX(least, 0), high = 2 * blocks;
    for (int64_t rung = low; low < high; rung = (low + high) / 2) {
        subject.shape.sharding = at_rung(subject.shape.sharding, blocks, rung);
        if (fits_device(&subject, where))
            high = rung;
        else
            low = rung + 1;
    }
    return high;
}

int64_t fit_host_bytes(const plan_subject *subject, const memory_plan *plan, bool through_host) {
    const int processes = MAX(layout_processes(&subject->shape), 1);
    const bool is_gpu = text_equal(subject->device.table, "cuda");
    if (layout_sums_itself(&subject->shape) && !plan_shares_frozen(subject))
        return processes * (plan->offloaded_bytes + (is_gpu ? 0 : plan->device_bytes));
    const int64_t sum = through_host && !layout_sums_itself(&subject->shape) ? plan->gradient_bytes : 0;
    if (is_gpu)
        return (processes + 1) * sum;
    return processes * (plan->offloaded_bytes + plan->device_bytes - plan->frozen_bytes) + plan->frozen_bytes + sum;
}

/* The remedies that have been found. Each is planned, and named only if it is enough. */
typedef struct {
    const placement *where;
    bool through_host;
    buffer text;
} advice;

/* The host of a GPU that is not here is not this machine either. */
static bool helps(const advice *self, const plan_subject *subject) {
    const memory_plan plan = plan_memory(subject);
    return fit_device_bytes(&plan, self->where) <= device_room(self->where) &&
           (self->where->device->counting ||
            fit_host_bytes(subject, &plan, self->through_host) <= memory_total_bytes());
}

static bool offer(advice *self, const plan_subject *subject, const char *keys, const char *more_keys) {
    const bool enough = helps(self, subject);
    if (enough)
        buffer_print(&self->text, "%s%s%s", self->text.count ? ", or " : "", keys, more_keys);
    return enough;
}

/* Returns whether a smaller micro-batch is enough. */
static bool offer_smaller_passes(advice *self, plan_subject subject) {
    while (subject.rows > 1 && !helps(self, &subject))
        subject.rows = subject.rows * 3 / 4;
    if (offer(self, &subject, path_format("loader.micro_batch=%" PRId64, subject.rows).text, ""))
        return true;
    while (subject.row_tokens >= 128 && !helps(self, &subject))
        subject.row_tokens /= 2;
    offer(self, &subject, path_format("loader.micro_batch=1 loader.seq_len=%" PRId64, subject.row_tokens).text, "");
    return false;
}

/* The mildest that is enough: more ZeRO, then more offload with it. */
static bool offer_less_state(advice *self, plan_subject subject, const char *more_keys) {
    sharding *state = &subject.shape.sharding;
    file_path zero = {""};
    while (state->replica.size > 1 && state->zero < 3) {
        zero = path_format("trainer.zero=%d", ++state->zero);
        if (offer(self, &subject, zero.text, more_keys))
            return true;
    }
    plan_subject spread = subject;
    spread.shape = layout_across(subject.shape);
    spread.shape.sharding.zero = 3;
    if (subject.shape.hosts > 1 && !subject.shape.across &&
        offer(self, &spread, "trainer.zero=3 run.shard_across_hosts=true", more_keys))
        return true;
    const char *whole = state->offload_blocks ? " trainer.offload_blocks=all" : "";
    state->offload -= state->offload_blocks > 0;
    state->offload_blocks = 0;
    while (state->offload < OFFLOAD_ALL) {
        const char *level = ++state->offload == OFFLOAD_ALL ? "all" : "optimizer";
        if (offer(self, &subject,
                  path_format("%s%strainer.offload=%s%s", zero.text, *zero.text ? " " : "", level, whole).text,
                  more_keys))
            return true;
    }
    return false;
}

static void offer_layouts(advice *self, plan_subject subject, const char *fewest) {
    if (subject.config->layers_are_remote)
        return;
    plan_subject recomputed = subject;
    recomputed.shape.recomputes = true;
    const bool may_recompute = subject.optimizer && !subject.shape.recomputes;
    const bool enough = may_recompute && offer(self, &recomputed, "trainer.recompute=true", fewest);
    if (!offer_less_state(self, subject, fewest) && may_recompute && !enough)
        offer_less_state(self, recomputed, path_format(" trainer.recompute=true%s", fewest).text);
}

static void offer_other_maths(advice *self, plan_subject subject, const char *fewest) {
    plan_subject narrow = subject;
    narrow.device.precision = DTYPE_BF16;
    if (self->where->device->is_gpu && subject.device.precision == DTYPE_F32)
        offer(self, &narrow, "trainer.precision=bf16", fewest);
    if (!subject.optimizer || subject.config->adapter.kind != ADAPTER_NONE || subject.config->images)
        return;
    model_config adapted = *subject.config;
    adapted.adapter = (adapter_settings){ADAPTER_LORA, 8, 16, .targets = {(char *[]){ADAPTER_ALL_LINEAR}, 1, 1}};
    subject.config = &adapted;
    offer(self, &subject, "trainer.tune=lora", fewest);
}

/* Ends the refusal that `err` begins. */
static bool advise(plan_subject subject, const placement *where, bool through_host, error *err) {
    advice found = {where, .through_host = through_host};
    const char *fewest = "";
    if (!offer_smaller_passes(&found, subject) && subject.rows > 1) {
        subject.rows = 1;
        fewest = " loader.micro_batch=1";
    }
    offer_layouts(&found, subject, fewest);
    offer_other_maths(&found, subject, fewest);
    const error begun = *err;
    error_set(err, ERR_INPUT, "%s; %s%s", begun.text,
              found.text.count ? "it fits with "
                               : "no micro_batch, seq_len, recompute, zero, offload, precision or tune makes it fit",
              found.text.count ? found.text.items : "");
    free(found.text.items);
    return false;
}

bool fit_check_device(const plan_subject *subject, const placement *where, error *err) {
    const memory_plan plan = plan_memory(subject);
    const int64_t needed = fit_device_bytes(&plan, where), have = device_room(where);
    if (needed <= have)
        return true;
    const bool limited = have == where->limit_bytes;
    const file_path holder =
        limited ? path_format("trainer.device_memory allows") : path_format("%s has", where->gpu.name);
    error_set(
        err, ERR_INPUT,
        "%s needs %s (%" PRId64 " bytes) of %s memory, and %s %s (%" PRId64 " bytes)%s%s; "
        "%s of that is for a micro-batch of %" PRId64 " %s",
        subject->shape.tensor.size > 1 ? "each process" : "a replica", figure_bytes(needed).text, needed,
        where->device->is_gpu ? "GPU" : "device", holder.text, figure_bytes(have).text, have, limited ? "" : " free",
        !limited && where->sharers > 1 ? path_format(" for each of the %d that share it", where->sharers).text : "",
        figure_bytes(plan.activation_bytes).text, subject->rows,
        subject->image_size ? "images" : path_format("x %" PRId64 " tokens", subject->row_tokens).text);
    return advise(*subject, where, false, err);
}

bool fit_check_host(const plan_subject *subject, const placement *where, bool through_host, error *err) {
    const memory_plan plan = plan_memory(subject);
    const int64_t needed = fit_host_bytes(subject, &plan, through_host), have = memory_total_bytes();
    if (needed <= have)
        return true;
    if (where->device->is_gpu && !plan.offloaded_bytes)
        return fail(err, ERR_INPUT,
                    "summing the gradients on the host needs %s of memory and this machine has %s; trainer.reduce = "
                    "nccl needs none",
                    figure_bytes(needed).text, figure_bytes(have).text);
    if (where->device->is_gpu)
        error_set(err, ERR_INPUT, "what is offloaded needs %s of memory and this machine has %s",
                  figure_bytes(needed).text, figure_bytes(have).text);
    else
        error_set(err, ERR_INPUT,
                  "the run needs %s of memory and this machine has %s; each of %d trainers takes %s, of which %s "
                  "shrink with loader.micro_batch and loader.%s",
                  figure_bytes(needed).text, figure_bytes(have).text, layout_processes(&subject->shape),
                  figure_bytes(plan.device_bytes + plan.offloaded_bytes).text, figure_bytes(plan.activation_bytes).text,
                  subject->image_size ? "image_size" : "seq_len");
    return !where->device->counting && advise(*subject, where, through_host, err);
}
