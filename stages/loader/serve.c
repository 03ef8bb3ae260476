/* Answers the trainers' requests for batches. Each answer is computed from the request and the cursor that the trainer
 * opened with, so the loader holds nothing that a checkpoint would need. */
#include "loader.h"

typedef struct {
    int64_t step; /* -1 until the trainer has opened */
    order_place place;
} anchor;

int64_t loader_share(const loader *self) {
    int64_t most = 0;
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        most = MAX(most, MIN(self->settings.batch, self->splits[split].count));
    return divide_up(most, self->replicas);
}

static int64_t slot_bytes(const loader *self) {
    return round_up(batch_builder_bytes(loader_share(self), self->shape), 64);
}

bool loader_prepare_ring(loader *self, error *err) {
    if (loader_share(self) > INT32_MAX / self->shape.longest_row)
        return fail_key(err, "batch", "gives one replica more than 2^31 tokens a step");
    segment *own = &stage_port(self->stage, "batches")->memory;
    int64_t bytes = self->replicas * BATCH_SLOTS * slot_bytes(self);
    return segment_size(own, bytes, err) && segment_reserve(own, 0, bytes, err);
}

static data_split split_named(const json_t *request, const char *name) {
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        if (text_equal(name, split_names[split]))
            return split;
    message_reject(request, "there is no split \"%s\"", name);
}

/* Without the arrays whose indices the fact `data` has no list for. */
static token_batch announced(const loader *self, const batch_builder *builder) {
    token_batch batch = batch_builder_view(builder);
    if (!self->classes.names.count)
        batch.classes = NULL;
    if (!self->tasks.count)
        batch.tasks = NULL;
    if (!self->files.count)
        batch.files = batch.lines = NULL;
    return batch;
}

static bool answer(loader *self, port *trainers, int rank, const anchor *opened, const json_t *request, error *err) {
    const char *split_name;
    int slot;
    message_take(request, "{ss si}", "split", &split_name, "slot", &slot);
    data_split split = split_named(request, split_name);
    const split_rows *set = &self->splits[split];
    int64_t number = message_step(request), batch = self->settings.batch;
    bool exists = split == SPLIT_TRAIN ? opened->step >= 0 && number > opened->step
                                       : number >= 0 && number < divide_up(set->count, batch);
    if (!exists || slot < 0 || slot >= BATCH_SLOTS)
        message_reject(request, "there is no such batch or slot");

    /* A held-out split is one epoch in file order. */
    const row_order *order = split == SPLIT_TRAIN ? &self->order : &(row_order){set->count, .batch = batch};
    order_place place = split == SPLIT_TRAIN ? order_advance(order, opened->place, number - opened->step - 1)
                                             : (order_place){1, number * batch};
    int64_t rows = order_step_rows(order, place);
    int64_t first = divide_up(rows * rank, self->replicas), end = divide_up(rows * (rank + 1), self->replicas);
    batch_builder builder = batch_builder_in(trainers->memory.base + (rank * BATCH_SLOTS + slot) * slot_bytes(self),
                                             loader_share(self), self->shape);
    for (int64_t index = first; index < end; index++)
        if (!split_rows_append(set, order_row(order, place, index), &builder, err))
            return false;

    token_batch filled = announced(self, &builder);
    json_t *fields = json_build("{ss si sI so}", "split", split_name, "slot", slot, "first_row", first, "arrays",
                                token_batch_describe(&filled, &trainers->memory));
    if (split == SPLIT_TRAIN) {
        order_place next = order_advance(order, place, 1);
        json_object_update_new(fields, json_build("{sI sb so}", "epoch", place.epoch, "ends_epoch",
                                                  next.epoch > place.epoch, "cursor", order_cursor(order, next)));
    }
    port_send(trainers, rank, message_new("batch", number, fields));
    return true;
}

bool loader_serve(loader *self, error *err) {
    port *trainers = stage_port(self->stage, "batches");
    CHECK(trainers->peer_count <= self->replicas);
    anchor *anchors = NEW_ARRAY(anchor, trainers->peer_count);
    for (int rank = 0; rank < trainers->peer_count; rank++)
        anchors[rank].step = -1;
    bool ok = true;
    int rank;
    for (json_t *message; ok && (message = stage_receive(self->stage, trainers, &rank)); json_decref(message)) {
        if (message_is(message, "open")) {
            anchors[rank].step = message_step(message);
            order_read_cursor(&self->order, json_object_get(message, "cursor"), &anchors[rank].place);
        } else if (message_is(message, "want")) {
            ok = answer(self, trainers, rank, &anchors[rank], message, err);
        }
    }
    free(anchors);
    return ok;
}
