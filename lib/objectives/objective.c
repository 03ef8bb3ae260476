#include "objectives/objective.h"

#define EACH_OBJECTIVE(each) for (const objective *const *each = objective_table; *each; each++)

const objective *objective_choose(learning_problem problem) {
    const objective *const *each = objective_table;
    while (!(*each)->applies(problem))
        CHECK(*++each);
    return *each;
}

static bool lists_rows(const option_group *groups, const option *rows) {
    while (groups->rows && groups->rows != rows)
        groups++;
    return groups->rows != NULL;
}

const option_group *objective_add_options(const option_group *groups) {
    static VECTOR(option_group) all;
    CHECK(all.count == 0);
    for (; groups->rows; groups++)
        PUSH(&all, *groups);
    EACH_OBJECTIVE (each) {
        for (const option_group *group = (*each)->options; group->rows; group++) {
            bool is_new = true;
            EACH (listed, &all)
                is_new &= listed->rows != group->rows;
            if (is_new)
                PUSH(&all, *group);
        }
    }
    PUSH(&all, (option_group){0});
    return all.items;
}

bool objective_check_options(const objective *chosen, error *err) {
    EACH_OBJECTIVE (each)
        EACH_OPTION (group, row, (*each)->options)
            if (!lists_rows(chosen->options, group->rows) && option_is_changed(row, group->values))
                return fail_key(err, row->name,
                                "belongs to an objective that does not apply to this model and data. Its help says: %s",
                                row->help);
    return true;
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
