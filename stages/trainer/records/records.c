#include "records.h"

#include <math.h>

static json_t *rounded(double value) {
    return json_figure(round(value * 1e6) / 1e6);
}

static int64_t target_count(const step_summary *total) {
    return fabs(total->targets) < 0x1p62 ? (int64_t)total->targets : 0;
}

static void add_results(json_t *record, const step_summary *total, const metric *metrics, json_t *task_losses) {
    for (const metric *each = metrics; each && each->field; each++) {
        const double count = each->per ? named_sums_get(&total->named, each->per) : total->targets;
        CHECK(!json_object_get(record, each->field)); /* a metric may not replace a field such as `loss` */
        if (named_sums_has(&total->named, each->sum))
            json_object_set_new(record, each->field, json_figure(named_sums_get(&total->named, each->sum) / count));
    }
    if (task_losses)
        json_object_set_new(record, "task_loss", task_losses);
}

static void add_shares(json_t *record, const step_facts *facts, const step_summary *total) {
    const double tokens = (double)total->tokens, rows = (double)total->rows;
    if (facts->of_images) {
        json_object_set_new(record, "images_per_second", rounded(rows / facts->seconds));
    } else if (!facts->classifies) {
        json_object_set_new(record, "real_share", rounded(tokens / rows / (double)facts->row_tokens));
        json_object_set_new(record, "target_share", rounded(total->targets / tokens));
    }
    if (facts->peak_flops > 0)
        json_object_set_new(record, "mfu", rounded(total->flops / facts->seconds / facts->peak_flops));
    if (facts->loss_scale > 0)
        json_object_set_new(record, "loss_scale", json_figure(facts->loss_scale));
}

json_t *record_of_step(const step_facts *facts, const step_verdict *verdict, json_t *task_losses) {
    const engine_tally *own = &facts->own;
    const step_summary *total = &verdict->total;
    const int64_t forward = total->forward_bytes, backward = total->backward_bytes;
    json_t *record = json_build("{sI sI so so so sI sI sI}", "step", facts->step, "epoch", facts->epoch, "loss",
                                json_figure(summary_mean_loss(total)), "grad_norm", json_figure(verdict->grad_norm),
                                "lr", json_figure(facts->lr), "rows", total->rows, "tokens", total->tokens, "targets",
                                target_count(total));
    json_object_update_new(
        record,
        json_build("{so so so so s{so so so so} so so}", "step_seconds", rounded(facts->seconds), "forward_seconds",
                   rounded(own->seconds[PHASE_FORWARD]), "backward_seconds", rounded(own->seconds[PHASE_BACKWARD]),
                   "optimizer_seconds", rounded(own->seconds[PHASE_OPTIMIZER]), "wait_seconds", "loader",
                   rounded(facts->loader_wait), "averager", rounded(facts->averager_wait), "checkpointer",
                   rounded(facts->checkpointer_wait), "logger", rounded(facts->logger_wait), "tokens_per_second",
                   rounded((double)total->tokens / facts->seconds), "tflops",
                   rounded(total->flops / facts->seconds / 1e12)));
    json_object_update_new(record, json_build("{sI s{sI sI sI} sI}", "device_bytes", MAX(forward, backward),
                                              "phase_bytes", "forward", forward, "backward", backward, "optimizer",
                                              own->peak_bytes[PHASE_OPTIMIZER], "host_bytes", total->host_bytes));
    if (facts->trainers_wait >= 0)
        json_object_set_new(json_object_get(record, "wait_seconds"), "trainers", rounded(facts->trainers_wait));
    if (facts->counts_kernel_calls)
        json_object_set_new(record, "kernel_calls", path_counts_json(&own->calls));
    add_shares(record, facts, total);
    add_results(record, total, facts->metrics, task_losses);
    return record;
}

json_t *record_of_evaluation(int64_t step, data_split split, const step_summary *total, bool classifies,
                             const metric *metrics, json_t *task_losses) {
    const double loss = summary_mean_loss(total);
    json_t *record = json_build("{sI ss so so* sI sI}", "step", step, "split", split_names[split], "loss",
                                json_figure(loss), "perplexity", classifies ? NULL : json_figure(exp(loss)), "rows",
                                total->rows, "targets", target_count(total));
    add_results(record, total, metrics, task_losses);
    return record;
}
