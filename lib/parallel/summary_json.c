#include "parallel/summary_json.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

static figure task_key(const char *kind, size_t task) {
    figure key;
    snprintf(key.text, sizeof key.text, "%s.%zu", kind, task);
    return key;
}

static bool is_protocols_own(const char *name) {
    static const char *const own[] = {
        "loss",     "targets", "rows",  "tokens",  "flops",     "host_bytes", "save",   "save_was_asked",
        "evaluate", "stop",    "pause", "inspect", "abandoned", "timed_out",  "finish", "evaluation_was_due"};
    for (size_t i = 0; i < COUNT(own); i++)
        if (text_equal(name, own[i]))
            return true;
    return text_starts(name, "loss.") || text_starts(name, "targets.");
}

static bool is_countable(double value) {
    return fabs(value) < 0x1p62;
}

static json_t *integer_if_whole(double value) {
    return is_countable(value) && value == trunc(value) ? json_integer((int64_t)value) : json_figure(value);
}

static double figure_or_zero(const json_t *figures, const char *name) {
    return json_object_get(figures, name) ? json_get_figure(figures, name) : 0;
}

static int64_t count_of(const json_t *figures, const char *name) {
    const double count = json_get_figure(figures, name);
    return is_countable(count) ? (int64_t)count : 0;
}

/* Anything but a count that cannot overflow a sum is 0. */
static int64_t count_at(const json_t *counts, size_t place) {
    const int64_t count = json_integer_value(json_array_get(counts, place));
    return count > 0 && count < INT64_C(1) << 48 ? count : 0;
}

static bool is_set(const json_t *sums, const char *name) {
    return json_get_figure(sums, name) > 0;
}

json_t *summary_to_json(const step_summary *summary) {
    json_t *sums = json_build("{so so sI sI so sI}", "loss", json_figure(summary->loss), "targets",
                              integer_if_whole(summary->targets), "rows", summary->rows, "tokens", summary->tokens,
                              "flops", json_figure(summary->flops), "host_bytes", summary->host_bytes);
    for (const named_sum *each = summary->named.items; each < summary->named.items + summary->named.count; each++) {
        CHECK(!is_protocols_own(each->name));
        json_object_set_new(sums, each->name, integer_if_whole(each->value));
    }
    for (size_t task = 0; task < summary->task_count; task++) {
        if (summary->tasks[task].targets == 0)
            continue;
        json_object_set_new(sums, task_key("loss", task).text, json_figure(summary->tasks[task].loss));
        json_object_set_new(sums, task_key("targets", task).text, json_figure(summary->tasks[task].targets));
    }
    if (summary->inspect)
        json_object_set_new(sums, "inspect", json_integer(1));
    if (summary->abandoned)
        json_object_update_new(sums, json_build("{si si}", "abandoned", 1, "timed_out", summary->timed_out));
    json_t *counts = summary->counts.count ? json_array() : NULL;
    EACH (count, &summary->counts)
        json_array_append_new(counts, json_integer(*count));
    return json_build("{so s{sI sI} so*}", "sums", sums, "peaks", "forward_bytes", summary->forward_bytes,
                      "backward_bytes", summary->backward_bytes, "counts", counts);
}

void named_sums_add_json(named_sums *total, const json_t *sums) {
    const char *name;
    json_t *value;
    json_object_foreach ((json_t *)sums, name, value) {
        const bool fits =
            strlen(name) < SUM_NAME_BYTES && (total->count < MOST_NAMED_SUMS || named_sums_has(total, name));
        if (fits && !is_protocols_own(name))
            named_sums_add(total, name, json_is_number(value) ? json_number_value(value) : NAN);
    }
}

step_summary summary_from_json(const json_t *fields, size_t task_count) {
    const json_t *sums = json_object_get(fields, "sums"), *peaks = json_object_get(fields, "peaks");
    step_summary summary = summary_new(task_count);
    summary.loss = json_get_figure(sums, "loss");
    summary.targets = figure_or_zero(sums, "targets");
    summary.rows = count_of(sums, "rows");
    summary.tokens = count_of(sums, "tokens");
    named_sums_add_json(&summary.named, sums);
    for (size_t task = 0; task < task_count; task++)
        summary.tasks[task] = (task_sums){figure_or_zero(sums, task_key("loss", task).text),
                                          figure_or_zero(sums, task_key("targets", task).text)};
    const json_t *counts = json_object_get(fields, "counts");
    for (size_t place = 0; place < json_array_size(counts); place++)
        summary_add_count(&summary, place, count_at(counts, place));
    summary.flops = figure_or_zero(sums, "flops");
    summary.host_bytes = count_of(sums, "host_bytes");
    summary.forward_bytes = count_of(peaks, "forward_bytes");
    summary.backward_bytes = count_of(peaks, "backward_bytes");
    summary.inspect = is_set(sums, "inspect");
    summary.abandoned = is_set(sums, "abandoned");
    summary.timed_out = is_set(sums, "timed_out");
    return summary;
}

json_t *votes_to_json(step_votes votes) {
    return json_build("{si si si si si si si}", "save", votes.save, "save_was_asked", votes.save_was_asked, "evaluate",
                      votes.evaluate, "stop", votes.stop, "pause", votes.pause, "finish", votes.finish,
                      "evaluation_was_due", votes.evaluation_was_due);
}

step_votes votes_from_json(const json_t *sums) {
    return (step_votes){.save = is_set(sums, "save"),
                        .evaluate = is_set(sums, "evaluate"),
                        .stop = is_set(sums, "stop"),
                        .pause = is_set(sums, "pause"),
                        .save_was_asked = is_set(sums, "save_was_asked"),
                        .evaluation_was_due = is_set(sums, "evaluation_was_due"),
                        .finish = is_set(sums, "finish")};
}

step_verdict verdict_from_json(const json_t *fields, size_t task_count) {
    step_votes votes = votes_from_json(json_object_get(fields, "sums"));
    votes.save = json_get_flag(fields, "save");
    votes.evaluate = json_get_flag(fields, "evaluate");
    votes.stop = json_get_flag(fields, "stop");
    return (step_verdict){.total = summary_from_json(fields, task_count),
                          .votes = votes,
                          .apply = json_get_flag(fields, "apply"),
                          .scale = json_get_figure(fields, "scale"),
                          .grad_norm = json_get_figure(fields, "grad_norm"),
                          .square_sum = json_get_figure(fields, "square_sum")};
}

static void merge_part(json_t *total, const json_t *summary, const char *part, bool adds) {
    if (!json_object_get(total, part))
        json_object_set_new(total, part, json_object());
    json_t *merged = json_object_get(total, part), *figures = json_object_get(summary, part), *value;
    const char *name;
    json_object_foreach (figures, name, value) {
        const double before = figure_or_zero(merged, name), more = json_get_figure(figures, name);
        json_object_set_new(merged, name, json_figure(adds ? before + more : fmax(before, more)));
    }
}

static void merge_counts(json_t *total, const json_t *more) {
    if (!json_array_size(more))
        return;
    const json_t *before = json_object_get(total, "counts");
    json_t *merged = json_array();
    for (size_t place = 0; place < MAX(json_array_size(before), json_array_size(more)); place++)
        json_array_append_new(merged, json_integer(count_at(before, place) + count_at(more, place)));
    json_object_set_new(total, "counts", merged);
}

void summary_merge_json(json_t *total, const json_t *summary) {
    merge_counts(total, json_object_get(summary, "counts"));
    merge_part(total, summary, "sums", true);
    merge_part(total, summary, "peaks", false);
}

json_t *verdict_decide_json(const json_t *total, double square_sum, double clip) {
    step_verdict verdict =
        verdict_decide(summary_from_json(total, 0), votes_from_json(json_object_get(total, "sums")), square_sum, clip);
    json_t *fields =
        json_build("{sb sf so sb sb sb so}", "apply", verdict.apply, "scale", verdict.scale, "grad_norm",
                   json_figure(verdict.grad_norm), "save", verdict.votes.save, "evaluate", verdict.votes.evaluate,
                   "stop", verdict.votes.stop, "square_sum", json_figure(square_sum));
    json_object_update(fields, (json_t *)total);
    summary_free(&verdict.total);
    return fields;
}
