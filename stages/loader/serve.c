/* Answers the trainers' requests for batches. Each answer is computed from the request and the cursor that the trainer
 * opened with, so the loader holds nothing that a checkpoint would need. */
#include "loader.h"

enum { MOST_LANES = 4096 };

/* One conversation, with BATCH_SLOTS slots of its own. A trainer has one; a filter has one for each trainer. */
typedef struct {
    int peer;
    int64_t number, replica;
    int64_t step; /* -1 until it is opened */
    order_place place;
} lane;

typedef VECTOR(lane) lane_list;

int64_t loader_share(const loader *self) {
    int64_t most = 0;
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        most = MAX(most, MIN(self->settings.batch, self->splits[split].count));
    return divide_up(most, self->replicas);
}

static int64_t slot_bytes(const loader *self) {
    return round_up(batch_builder_bytes(loader_share(self), self->shape), 64);
}

/* Where a lane's slots lie follows from its peer and number alone, so a restarted loader leaves alone the batches that
 * trainers still hold. */
static int64_t slot_offset(const loader *self, const port *trainers, const lane *asker, int slot) {
    return ((asker->number * trainers->peer_count + asker->peer) * BATCH_SLOTS + slot) * slot_bytes(self);
}

static bool reserve_lanes(loader *self, int64_t lanes, error *err) {
    port *trainers = stage_port(self->stage, "batches");
    int64_t bytes = lanes * trainers->peer_count * BATCH_SLOTS * slot_bytes(self);
    if (bytes <= self->ring_bytes)
        return true;
    self->ring_bytes = bytes;
    return segment_size(&trainers->memory, bytes, err) && segment_reserve(&trainers->memory, 0, bytes, err);
}

bool loader_prepare_ring(loader *self, error *err) {
    if (loader_share(self) > INT32_MAX / self->shape.longest_row)
        return fail_key(err, "batch", "gives one replica more than 2^31 tokens a step");
    return reserve_lanes(self, 1, err);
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

static bool answer(loader *self, port *trainers, const lane *opened, const json_t *request, error *err) {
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
    if (opened->replica >= self->replicas)
        message_reject(request, "`open` must first name one of the %" PRId64 " replicas", self->replicas);
    if (!reserve_lanes(self, opened->number + 1, err))
        return false;

    /* A held-out split is one epoch in file order. */
    const row_order *order = split == SPLIT_TRAIN ? &self->order : &(row_order){set->count, .batch = batch};
    order_place place = split == SPLIT_TRAIN ? order_advance(order, opened->place, number - opened->step - 1)
                                             : (order_place){1, number * batch};
    int64_t rows = order_step_rows(order, place), rank = opened->replica;
    int64_t first = divide_up(rows * rank, self->replicas), end = divide_up(rows * (rank + 1), self->replicas);
    batch_builder builder = batch_builder_in(trainers->memory.base + slot_offset(self, trainers, opened, slot),
                                             loader_share(self), self->shape);
    for (int64_t index = first; index < end; index++)
        if (!split_rows_append(set, order_row(order, place, index), &builder, err))
            return false;

    token_batch filled = announced(self, &builder);
    json_t *fields = json_build("{ss si sI sI so}", "split", split_name, "slot", slot, "lane", opened->number,
                                "first_row", first, "arrays", token_batch_describe(&filled, &trainers->memory));
    if (split == SPLIT_TRAIN) {
        order_place next = order_advance(order, place, 1);
        json_object_update_new(fields, json_build("{sI sb so}", "epoch", place.epoch, "ends_epoch",
                                                  next.epoch > place.epoch, "cursor", order_cursor(order, next)));
    }
    port_send(trainers, opened->peer, message_new("batch", number, fields));
    return true;
}

static int64_t index_field(const json_t *message, const char *name, int64_t fallback, int64_t end) {
    const json_t *given = json_object_get(message, name);
    if (!given)
        return fallback;
    if (!json_is_integer(given) || json_integer_value(given) < 0 || json_integer_value(given) >= end)
        message_reject(message, "%s must be a number from 0 to %" PRId64, name, end - 1);
    return json_integer_value(given);
}

static lane *lane_of(lane_list *lanes, int peer, const json_t *message) {
    int64_t number = index_field(message, "lane", 0, MOST_LANES);
    EACH (each, lanes)
        if (each->peer == peer && each->number == number)
            return each;
    PUSH(lanes, (lane){peer, number, .replica = peer, .step = -1});
    return &lanes->items[lanes->count - 1];
}

static void open_lane(const loader *self, lane *opened, const json_t *message) {
    opened->replica = index_field(message, "replica", opened->peer, self->replicas);
    opened->step = message_step(message);
    order_read_cursor(&self->order, json_object_get(message, "cursor"), &opened->place);
}

bool loader_serve(loader *self, error *err) {
    port *trainers = stage_port(self->stage, "batches");
    lane_list lanes = {0};
    bool ok = true;
    int peer;
    for (json_t *message; ok && (message = stage_receive(self->stage, trainers, &peer)); json_decref(message)) {
        if (message_is(message, "open"))
            open_lane(self, lane_of(&lanes, peer, message), message);
        else if (message_is(message, "want"))
            ok = answer(self, trainers, lane_of(&lanes, peer, message), message, err);
    }
    free(lanes.items);
    return ok;
}
