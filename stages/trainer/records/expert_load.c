#include "expert_load.h"

#include <math.h>

enum { RECORDS_IN_A_RUN = 20, FEWEST_STEPS_APART = 10, MOST_STEPS_APART = 1000 };

bool expert_load_is_known(const model *of, const step_summary *total) {
    int64_t choices = 0;
    EACH (count, &total->counts)
        choices |= *count;
    return of->experts.count && (int64_t)total->counts.count == of->sums.count_total && choices;
}

json_t *expert_load_figures(const model *of, const step_summary *total) {
    double peaks = 0, idle = 0;
    EACH (layer, &of->experts) {
        const int64_t *counts = total->counts.items + layer->load;
        double sum = 0, most = 0;
        for (int64_t expert = 0; expert < layer->count; expert++) {
            sum += (double)counts[expert];
            most = fmax(most, (double)counts[expert]);
            idle += counts[expert] ? 0 : 1 / (double)layer->count;
        }
        peaks += most * (double)layer->count / sum;
    }
    const double layers = (double)of->experts.count;
    return json_build("{so so}", "peak_expert_load", json_figure(round(peaks / layers * 1e6) / 1e6),
                      "idle_expert_share", json_figure(round(idle / layers * 1e6) / 1e6));
}

bool expert_load_is_due(int64_t step, int64_t steps) {
    const int64_t apart = MIN(MAX(divide_up(steps, RECORDS_IN_A_RUN), FEWEST_STEPS_APART), MOST_STEPS_APART);
    return step == 1 || step == steps || step % apart == 0;
}

json_t *expert_load_record(const model *of, const step_summary *total, int64_t step) {
    json_t *layers = json_array(), *choices = json_array();
    EACH (layer, &of->experts) {
        json_t *row = json_array();
        for (int64_t expert = 0; expert < layer->count; expert++)
            json_array_append_new(row, json_integer(total->counts.items[layer->load + expert]));
        json_array_append_new(layers, json_integer((json_int_t)(layer->block - of->first_layer)));
        json_array_append_new(choices, row);
    }
    json_t *record = json_build("{sI}", "step", step);
    json_object_update_new(record, expert_load_figures(of, total));
    json_object_update_new(record, json_build("{so so}", "layers", layers, "choices", choices));
    return record;
}
