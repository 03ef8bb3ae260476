#include "records.h"

#include <math.h>

json_t *summary_from_tally(const engine_tally *tally) {
    json_t *summary =
        json_build("{s{so sI sI sI sI sf sI} s{sI sI}}", "sums", "loss", json_figure(tally->loss), "targets",
                   tally->targets, "hits", tally->hits, "rows", tally->rows, "tokens", tally->tokens, "flops",
                   tally->flops, "host_bytes", memory_resident_bytes(), "peaks", "forward_bytes",
                   tally->peak_bytes[PHASE_FORWARD], "backward_bytes", tally->peak_bytes[PHASE_BACKWARD]);
    if (tally->images)
        json_object_set_new(json_object_get(summary, "sums"), "top5_hits", json_integer(tally->top5_hits));
    return summary;
}

static double sum_of(const json_t *total, const char *name) {
    return json_get_figure(json_object_get(total, "sums"), name);
}

static int64_t count_of(const json_t *total, const char *part, const char *name) {
    double count = json_get_figure(json_object_get(total, part), name);
    return fabs(count) < 0x1p62 ? (int64_t)count : 0;
}

static double mean_loss(const json_t *total) {
    return sum_of(total, "loss") / sum_of(total, "targets");
}

static json_t *rounded(double value) {
    return json_figure(round(value * 1e6) / 1e6);
}

static bool is_of_images(const json_t *total) {
    return isfinite(sum_of(total, "top5_hits"));
}

static void add_results(json_t *record, const json_t *total, bool classifies, json_t *task_losses) {
    if (classifies)
        json_object_set_new(record, "accuracy", json_figure(sum_of(total, "hits") / sum_of(total, "targets")));
    if (is_of_images(total))
        json_object_set_new(record, "top5_accuracy",
                            json_figure(sum_of(total, "top5_hits") / sum_of(total, "targets")));
    if (task_losses)
        json_object_set_new(record, "task_loss", task_losses);
}

static void add_shares(json_t *record, const step_facts *facts, const json_t *verdict) {
    const double tokens = sum_of(verdict, "tokens");
    if (is_of_images(verdict)) {
        json_object_set_new(record, "images_per_second", rounded(sum_of(verdict, "rows") / facts->seconds));
    } else {
        json_object_set_new(record, "real_share",
                            rounded(tokens / sum_of(verdict, "rows") / (double)facts->row_tokens));
        json_object_set_new(record, "target_share", rounded(sum_of(verdict, "targets") / tokens));
    }
    if (facts->peak_flops > 0)
        json_object_set_new(record, "mfu", rounded(sum_of(verdict, "flops") / facts->seconds / facts->peak_flops));
    if (facts->loss_scale > 0)
        json_object_set_new(record, "loss_scale", json_figure(facts->loss_scale));
}

json_t *record_of_step(const step_facts *facts, const json_t *verdict, json_t *task_losses) {
    const engine_tally *own = &facts->own;
    int64_t forward = count_of(verdict, "peaks", "forward_bytes"),
            backward = count_of(verdict, "peaks", "backward_bytes");
    json_t *record =
        json_build("{sI sI so so so sI sI sI}", "step", facts->step, "epoch", facts->epoch, "loss",
                   json_figure(mean_loss(verdict)), "grad_norm", json_figure(json_get_figure(verdict, "grad_norm")),
                   "lr", json_figure(facts->lr), "rows", count_of(verdict, "sums", "rows"), "tokens",
                   count_of(verdict, "sums", "tokens"), "targets", count_of(verdict, "sums", "targets"));
    json_object_update_new(
        record,
        json_build("{so so so so s{so so so so} so so}", "step_seconds", rounded(facts->seconds), "forward_seconds",
                   rounded(own->seconds[PHASE_FORWARD]), "backward_seconds", rounded(own->seconds[PHASE_BACKWARD]),
                   "optimizer_seconds", rounded(own->seconds[PHASE_OPTIMIZER]), "wait_seconds", "loader",
                   rounded(facts->loader_wait), "averager", rounded(facts->averager_wait), "checkpointer",
                   rounded(facts->checkpointer_wait), "logger", rounded(facts->logger_wait), "tokens_per_second",
                   rounded(sum_of(verdict, "tokens") / facts->seconds), "tflops",
                   rounded(sum_of(verdict, "flops") / facts->seconds / 1e12)));
    json_object_update_new(record, json_build("{sI s{sI sI sI} sI}", "device_bytes", MAX(forward, backward),
                                              "phase_bytes", "forward", forward, "backward", backward, "optimizer",
                                              own->peak_bytes[PHASE_OPTIMIZER], "host_bytes",
                                              count_of(verdict, "sums", "host_bytes")));
    if (facts->trainers_wait >= 0)
        json_object_set_new(json_object_get(record, "wait_seconds"), "trainers", rounded(facts->trainers_wait));
    if (facts->on_gpu)
        json_object_set_new(record, "kernel_calls", path_counts_json(&own->calls));
    add_shares(record, facts, verdict);
    add_results(record, verdict, facts->classifies, task_losses);
    return record;
}

json_t *record_of_evaluation(int64_t step, data_split split, const json_t *total, bool classifies,
                             json_t *task_losses) {
    json_t *record = json_build("{sI ss so so sI sI}", "step", step, "split", split_names[split], "loss",
                                json_figure(mean_loss(total)), "perplexity", json_figure(exp(mean_loss(total))), "rows",
                                count_of(total, "sums", "rows"), "targets", count_of(total, "sums", "targets"));
    add_results(record, total, classifies, task_losses);
    return record;
}
