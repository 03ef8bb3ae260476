#include "objectives/label_values.h"

void choose_values(const data_batch *batch, int64_t record, batch_targets *out) {
    targets_add(out, batch_record_length(batch, record) - 1, 0, 1);
}

record_values values_of_record(const head_results *results, int64_t record) {
    const int64_t count = results->batch->class_count;
    return (record_values){count, batch_floats(results->batch, &label_values_array) + record * count,
                           results->outputs + record * count};
}
