#include "records.h"

#include <math.h>

json_t *summary_from_tally(const engine_tally *tally) {
    return json_build("{s{so sI sI sI sf sI} s{sI sI}}", "sums", "loss", json_figure(tally->loss), "targets",
                      tally->targets, "rows", tally->rows, "tokens", tally->tokens, "flops", tally->flops, "host_bytes",
                      memory_resident_bytes(), "peaks", "forward_bytes", tally->peak_bytes[PHASE_FORWARD],
                      "backward_bytes", tally->peak_bytes[PHASE_BACKWARD]);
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

json_t *record_of_step(const step_facts *facts, const engine_tally *own, const json_t *verdict) {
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
                   "optimizer_seconds", rounded(facts->optimizer_seconds), "wait_seconds", "loader",
                   rounded(facts->loader_wait), "averager", rounded(facts->averager_wait), "checkpointer",
                   rounded(facts->checkpointer_wait), "logger", rounded(facts->logger_wait), "tokens_per_second",
                   rounded(sum_of(verdict, "tokens") / facts->seconds), "tflops",
                   rounded(sum_of(verdict, "flops") / facts->seconds / 1e12)));
    json_object_update_new(record,
                           json_build("{sI s{sI sI sI} sI}", "device_bytes", MAX(forward, backward), "phase_bytes",
                                      "forward", forward, "backward", backward, "optimizer", facts->optimizer_bytes,
                                      "host_bytes", count_of(verdict, "sums", "host_bytes")));
    return record;
}

json_t *record_of_evaluation(int64_t step, data_split split, const json_t *total) {
    return json_build("{sI ss so so sI sI}", "step", step, "split", split_names[split], "loss",
                      json_figure(mean_loss(total)), "perplexity", json_figure(exp(mean_loss(total))), "rows",
                      count_of(total, "sums", "rows"), "targets", count_of(total, "sums", "targets"));
}
