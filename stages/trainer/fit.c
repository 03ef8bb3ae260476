#include "fit.h"

/* Beside the plan, a GPU holds the libraries' kernels, which are loaded as they are first used, and NCCL's buffers. */
static const int64_t GPU_MARGIN_BYTES = INT64_C(1) << 30;

static int64_t gpu_needed_bytes(const plan_subject *subject) {
    return plan_memory(subject).held_bytes + GPU_MARGIN_BYTES;
}

/* Those who share the GPU may or may not have taken their part yet. */
static int64_t gpu_free_bytes(const placement *where) {
    return MIN(where->gpu.free_bytes + where->device->held_bytes, where->gpu.total_bytes / where->sharers);
}

static bool fits_gpu(const plan_subject *subject, const placement *where) {
    return !where->device->gpu || gpu_needed_bytes(subject) <= gpu_free_bytes(where);
}

/* As long rows as the model takes, which is the worst case. */
static const plan_subject *with_tokens(plan_subject *subject, int64_t tokens) {
    subject->row_tokens = MIN(tokens, subject->config->max_positions);
    subject->rows = divide_up(tokens, subject->row_tokens);
    return subject;
}

int64_t fit_pass_tokens(plan_subject subject, const placement *where, int64_t earlier) {
    /* Beyond the greatest sizes a pass is no faster, and only costs memory. */
    if (where->device->is_gpu) {
        int64_t tokens = earlier > 0 && earlier < 32768 ? earlier : 32768;
        while (tokens > 64 && !fits_gpu(with_tokens(&subject, tokens), where))
            tokens /= 2;
        return tokens;
    }
    subject.device = (device_settings){"sse2", .threads = 1};
    subject.optimizer = &(optimizer_settings){0};
    subject.rows = 1;
    for (subject.row_tokens = 2048;
         subject.row_tokens > 512 && plan_memory(&subject).activation_bytes > INT64_C(1) << 30;)
        subject.row_tokens /= 2;
    return subject.row_tokens;
}

int64_t fit_host_bytes(const memory_plan *plan, const placement *where, int replicas, bool through_host) {
    int64_t sum = through_host ? plan->gradient_bytes : 0;
    if (where->device->is_gpu)
        return (replicas + 1) * sum;
    return replicas * (plan->device_bytes - plan->frozen_bytes) + plan->frozen_bytes + sum;
}

static void offer(buffer *advice, const char *text) {
    buffer_print(advice, "%s%s", advice->count ? ", or " : "", text);
}

static void offer_smaller_passes(plan_subject subject, const placement *where, buffer *advice) {
    while (subject.rows > 1 && !fits_gpu(&subject, where))
        subject.rows = subject.rows * 3 / 4;
    if (fits_gpu(&subject, where)) {
        offer(advice, path_format("loader.micro_batch=%" PRId64, subject.rows).text);
        return;
    }
    while (subject.row_tokens >= 128 && !fits_gpu(&subject, where))
        subject.row_tokens /= 2;
    if (fits_gpu(&subject, where))
        offer(advice, path_format("loader.micro_batch=1 loader.seq_len=%" PRId64, subject.row_tokens).text);
}

/* Each remedy is planned, and named only if it is enough. */
static buffer advise(const plan_subject *subject, const placement *where) {
    buffer advice = {0};
    offer_smaller_passes(*subject, where, &advice);
    const char *fewest = subject->rows > 1 ? " loader.micro_batch=1" : "";
    bool needs_more = advice.count == 0;
    plan_subject other = *subject;
    other.rows = needs_more ? 1 : subject->rows;
    other.device.precision = DTYPE_BF16;
    if (subject->device.precision == DTYPE_F32 && fits_gpu(&other, where))
        offer(&advice, path_format("trainer.precision=bf16%s", needs_more ? fewest : "").text);
    model_config adapted = *subject->config;
    adapted.adapter = (adapter_settings){ADAPTER_LORA, 8, 16, .targets = {(char *[]){ADAPTER_ALL_LINEAR}, 1, 1}};
    other.config = &adapted;
    other.device = subject->device;
    if (subject->optimizer && subject->config->adapter.kind == ADAPTER_NONE && fits_gpu(&other, where))
        offer(&advice, path_format("trainer.tune=lora%s", needs_more ? fewest : "").text);
    return advice;
}

static bool refuse_gpu(const plan_subject *subject, const memory_plan *plan, const placement *where, error *err) {
    buffer advice = advise(subject, where);
    const int64_t needed = gpu_needed_bytes(subject), have = gpu_free_bytes(where);
    error_set(err, ERR_INPUT,
              "a replica needs %s (%" PRId64 " bytes) of GPU memory, and %s has %s (%" PRId64 " bytes) free%s; "
              "%s of that is for a micro-batch of %" PRId64 " x %" PRId64 " tokens; %s%s",
              figure_bytes(needed).text, needed, where->gpu.name, figure_bytes(have).text, have,
              where->sharers > 1 ? " for each that shares it" : "", figure_bytes(plan->activation_bytes).text,
              subject->rows, subject->row_tokens,
              advice.count ? "it fits with " : "no micro_batch, seq_len, precision or tune alone makes it fit",
              advice.count ? advice.items : "");
    free(advice.items);
    return false;
}

bool fit_check(const plan_subject *subject, const placement *where, int replicas, bool through_host, error *err) {
    const memory_plan plan = plan_memory(subject);
    if (!fits_gpu(subject, where))
        return refuse_gpu(subject, &plan, where, err);
    const int64_t needed = fit_host_bytes(&plan, where, replicas, through_host), have = memory_total_bytes();
    if (needed > have && where->device->is_gpu)
        return fail(err, ERR_INPUT,
                    "summing the gradients on the host needs %s of memory and this machine has %s; trainer.reduce = "
                    "nccl needs none",
                    figure_bytes(needed).text, figure_bytes(have).text);
    return needed <= have ||
           fail(err, ERR_INPUT,
                "the run needs %s of memory and this machine has %s; each of %d replicas takes %s, of which %s shrink "
                "with loader.micro_batch and loader.seq_len",
                figure_bytes(needed).text, figure_bytes(have).text, replicas, figure_bytes(plan.device_bytes).text,
                figure_bytes(plan.activation_bytes).text);
}
