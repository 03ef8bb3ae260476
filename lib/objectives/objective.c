#include "objectives/objective.h"

#define ROW(name) &name##_objective,
static const objective *const objectives[] = {OBJECTIVES(ROW)};

const objective *objective_choose(learning_problem problem) {
    size_t index = 0;
    while (!objectives[index]->applies(problem))
        CHECK(++index < COUNT(objectives));
    return objectives[index];
}

const option_group *objective_add_options(const option_group *groups) {
    static VECTOR(option_group) all;
    CHECK(all.count == 0);
    for (; groups->rows; groups++)
        PUSH(&all, *groups);
    for (size_t index = 0; index < COUNT(objectives); index++) {
        bool is_new = objectives[index]->options.rows != NULL;
        EACH (listed, &all)
            is_new &= listed->rows != objectives[index]->options.rows;
        if (is_new)
            PUSH(&all, objectives[index]->options);
    }
    PUSH(&all, (option_group){0});
    return all.items;
}

void objective_choose_targets(const objective *self, const data_batch *batch, batch_targets *out) {
    out->all.count = out->ends.count = 0;
    for (int64_t record = 0; record < batch->record_count; record++) {
        self->choose_targets(batch, record, out);
        targets_end_record(out);
    }
}

void objective_forward(const objective *self, tape *t, tensor *hidden, const output_layer *output) {
    if (hidden)
        self->forward(t, hidden, output);
    if (!t->recording)
        tape_forget(t, NULL);
}
