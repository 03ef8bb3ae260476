#include "state.h"

#include <math.h>

#include "formats/published/towers.h"
#include "formats/run/checkpoint.h"
#include "models/load.h"
#include "nn/store/quantized_state.h"
#include "nn/store/weights.h"

#define NAMED(name, field) \
    { name, offsetof(run_state, field), _Generic((run_state){0}.field, double : true, int64_t : false) }
#define SCALAR(field) NAMED(#field, field)
static const struct {
    const char *name;
    size_t offset;
    bool is_real;
} scalars[] = {SCALAR(step),
               SCALAR(steps),
               SCALAR(updates),
               SCALAR(failed_in_a_row),
               SCALAR(recent_failures),
               SCALAR(owes_evaluation),
               SCALAR(valid_step),
               SCALAR(test_step),
               SCALAR(valid_loss),
               SCALAR(best_loss),
               NAMED("patience_best_loss", patience.best_loss),
               NAMED("patience_best_step", patience.best_step),
               NAMED("patience_misses", patience.misses),
               NAMED("patience_owed", patience.owed),
               SCALAR(told_to_finish),
               SCALAR(skipped),
               SCALAR(gpu_pass_tokens),
               SCALAR(norm_replicas),
               SCALAR(norm_rows),
               NAMED("loss_scale", scaling.scale),
               NAMED("clean_steps", scaling.clean_steps)};

static char *slot_name(const tensor_view *view, state_slot which) {
    return text_format("%s.%s", view->name, view_format(view, which).name);
}

void state_init(state_table *state, model *of) {
    *state = (state_table){
        .run = {.valid_step = -1,
                .test_step = -1,
                .valid_loss = NAN,
                .best_loss = NAN,
                .patience = {.best_loss = NAN},
                .task_losses = json_object(),
                .cursor = json_null()},
        .model = of,
    };
    EACH (view, &of->parameters.views)
        if (view_is_state(view))
            PUSH(&state->tensors, (state_tensor){text_copy(view->name), view, SLOT_WEIGHTS, DTYPE_F32});
    state->weights = state->tensors.count;
    for (state_slot which = SLOT_RULE; which < SLOT_COUNT; which++) {
        EACH (view, &of->parameters.views) {
            if (view_format(view, which).name)
                PUSH(&state->tensors,
                     (state_tensor){slot_name(view, which), view, which, view_saved_type(view, which)});
        }
    }
}

void state_note_step(run_state *run, bool failed) {
    run->failed_in_a_row = failed ? run->failed_in_a_row + 1 : 0;
    run->recent_failures = (run->recent_failures * 2 + failed) % (1 << RECENT_STEPS);
}

json_t *state_scalars(const state_table *state) {
    json_t *saved = json_build("{so so so*}", "cursor", json_deep_copy(state->run.cursor), "task_losses",
                               json_deep_copy(state->run.task_losses), "swarm", json_deep_copy(state->run.swarm));
    for (size_t i = 0; i < COUNT(scalars); i++) {
        const void *field = (const char *)&state->run + scalars[i].offset;
        json_object_set_new(saved, scalars[i].name,
                            scalars[i].is_real ? json_figure(*(const double *)field)
                                               : json_integer(*(const int64_t *)field));
    }
    return saved;
}

/* An entry that the checkpoint lacks keeps its starting value, so new entries need no migration. */
static void restore_scalars(run_state *run, const json_t *saved) {
    json_object_update(run->task_losses, json_object_get(saved, "task_losses"));
    if (json_is_object(json_object_get(saved, "swarm")))
        run->swarm = json_deep_copy(json_object_get(saved, "swarm"));
    if (json_object_get(saved, "cursor"))
        run->cursor = json_deep_copy(json_object_get(saved, "cursor"));
    for (size_t i = 0; i < COUNT(scalars); i++) {
        void *field = (char *)run + scalars[i].offset;
        if (!json_object_get(saved, scalars[i].name))
            continue;
        if (scalars[i].is_real)
            *(double *)field = json_get_figure(saved, scalars[i].name);
        else
            *(int64_t *)field = json_get_integer(saved, scalars[i].name, 0);
    }
}

/* A checkpoint may be anyone's, and its hash says only that it is whole. */
static bool check_counts(const run_state *run, const char *checkpoint, error *err) {
    for (size_t i = 0; i < COUNT(scalars); i++) {
        const void *field = (const char *)run + scalars[i].offset;
        const int64_t least = field == &run->valid_step || field == &run->test_step ? -1 : 0;
        const int64_t count = scalars[i].is_real ? 0 : *(const int64_t *)field;
        if (count < least || count > MOST_STEPS)
            return fail(err, ERR_INPUT, "%s: its state has %s = %" PRId64 ", which is no count", checkpoint,
                        scalars[i].name, count);
    }
    return true;
}

static bool read_saved(const void *files, const tensor_view *view, state_slot which, int64_t first, int64_t count,
                       float *out, error *err) {
    char *name = slot_name(view, which);
    const stored_tensor *saved = tensor_store_find(files, name);
    free(name);
    return weights_read_floats(view, files, saved, first, count, out, err);
}

static bool restore_optimizer_state(state_table *state, const tensor_store *files, bool *same_optimizer, error *err) {
    size_t count = 0;
    for (size_t i = 0; i < tensor_store_count(files); i++) /* a wrapped model's towers are no state */
        count += !text_equal(path_name(tensor_store_file(files, tensor_store_at(files, i))), TOWERS_FILE);
    *same_optimizer = count == state->tensors.count;
    EACH (entry, &state->tensors)
        *same_optimizer &= tensor_store_find(files, entry->name) != NULL;
    if (!*same_optimizer) {
        state->run.updates = 0;
        return true;
    }
    EACH (entry, &state->tensors)
        if (entry->which != SLOT_WEIGHTS && !weights_read_view(&state->model->parameters, entry->view, entry->which,
                                                               files, tensor_store_find(files, entry->name), err))
            return false;
    return quantized_state_fill(&state->model->parameters, read_saved, files, err);
}

bool state_restore(state_table *state, const char *checkpoint, bool *same_optimizer, error *err) {
    json_t *index;
    if (!checkpoint_read_index(checkpoint, &index, err))
        return false;
    restore_scalars(&state->run, json_object_get(index, "state"));
    json_decref(index);
    tensor_store *files = NULL;
    bool ok = check_counts(&state->run, checkpoint, err) && model_load_trained(state->model, checkpoint, err) &&
              tensor_store_open(checkpoint, &files, err) && restore_optimizer_state(state, files, same_optimizer, err);
    tensor_store_free(files);
    return ok;
}
