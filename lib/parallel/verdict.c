#include "parallel/verdict.h"

#include <math.h>

static void merge_part(json_t *total, const json_t *summary, const char *part, bool adds) {
    if (!json_object_get(total, part))
        json_object_set_new(total, part, json_object());
    json_t *merged = json_object_get(total, part), *figures = json_object_get(summary, part), *value;
    const char *name;
    json_object_foreach (figures, name, value) {
        double before = json_object_get(merged, name) ? json_get_figure(merged, name) : 0;
        double figure = json_get_figure(figures, name);
        json_object_set_new(merged, name, json_figure(adds ? before + figure : fmax(before, figure)));
    }
}

void summary_merge(json_t *total, const json_t *summary) {
    merge_part(total, summary, "sums", true);
    merge_part(total, summary, "peaks", false);
}

json_t *verdict_decide(const json_t *total, double square_sum, double clip) {
    const json_t *sums = json_object_get(total, "sums");
    double targets = json_get_figure(sums, "targets"), norm = sqrt(square_sum) / targets;
    bool apply = targets > 0 && isfinite(norm) && isfinite(json_get_figure(sums, "loss"));
    double kept = clip > 0 ? fmin(1, clip / (norm + 1e-6)) : 1; /* as PyTorch's clip_grad_norm_ */
    json_t *verdict = json_build("{sb sf so sb sb sb}", "apply", apply, "scale", apply ? kept / targets : 0.0,
                                 "grad_norm", json_figure(norm), "save", json_get_figure(sums, "save") > 0, "evaluate",
                                 json_get_figure(sums, "evaluate") > 0, "stop", json_get_figure(sums, "stop") > 0);
    json_object_set_new(verdict, "square_sum", json_figure(square_sum));
    json_object_update(verdict, (json_t *)total);
    return verdict;
}
