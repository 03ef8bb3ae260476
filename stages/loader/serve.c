/* Answers the trainers' requests for batches. Each answer is computed from the request and the cursor that the trainer
 * opened with, so the loader holds nothing that a checkpoint would need. */
#include <sys/stat.h>
#include <unistd.h>

#include "loader.h"

enum { MOST_LANES = 4096 };

/* One conversation, with BATCH_SLOTS slots of its own. A trainer has one; a filter has one for each trainer. */
typedef struct {
    int peer;
    int64_t number, replica;
    int64_t step;                 /* -1 until it is opened */
    json_t *cursor;               /* after that step */
    bool is_new;                  /* the source has not been compared with that cursor */
    int64_t awaited[BATCH_SLOTS]; /* by slot: the step that the source has yet to make, or 0 */
    int64_t data_rank;            /* `seat` in the protocol */
} lane;

typedef VECTOR(lane) lane_list;

/* One lane's share of a step's rows, on its way into a slot. */
typedef struct {
    int64_t first, end;
    batch_builder builder;
    uint8_t *pixels;   /* in the slot, after the builder's arrays */
    image_row *images; /* that have yet to be rendered there; NULL for text */
} portion;

int64_t loader_share(const loader *self) {
    int64_t most = self->source ? self->settings.batch : 0;
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        most = MAX(most, MIN(self->settings.batch, self->splits[split].count));
    return divide_up(most, self->replicas);
}

static int64_t builder_bytes(const loader *self) {
    return round_up(loader_batch_bytes(self, loader_share(self)), 64);
}

static int64_t slot_bytes(const loader *self) {
    return builder_bytes(self) + round_up(loader_share(self) * image_bytes(&self->framing), 64);
}

static int64_t slot_offset(const loader *self, const port *trainers, const lane *asker, int slot) {
    return self->ring_offset +
           ((asker->number * trainers->peer_count + asker->peer) * BATCH_SLOTS + slot) * slot_bytes(self);
}

/* The ring starts past whatever a predecessor wrote, which a trainer in the middle of a step is still reading. */
static bool reserve_lanes(loader *self, int64_t lanes, error *err) {
    port *trainers = stage_port(self->stage, "batches");
    int64_t bytes = lanes * trainers->peer_count * BATCH_SLOTS * slot_bytes(self);
    struct stat info;
    if (bytes <= self->ring_bytes)
        return true;
    if (!self->ring_bytes && fstat(trainers->memory.descriptor, &info) == 0)
        self->ring_offset = round_up(info.st_size, sysconf(_SC_PAGESIZE));
    self->ring_bytes = bytes;
    return segment_size(&trainers->memory, self->ring_offset + bytes, err) &&
           segment_reserve(&trainers->memory, self->ring_offset, bytes, err);
}

bool loader_prepare_ring(loader *self, error *err) {
    if (loader_share(self) > INT32_MAX / self->shape.longest_row)
        return fail_key(err, "batch", "gives one replica more than 2^31 tokens a step");
    int64_t ring_bytes = self->replicas * BATCH_SLOTS * slot_bytes(self);
    if (self->framing.size && ring_bytes > memory_total_bytes() / 2)
        return fail_key(err, "batch", "%d batches of images wait in memory, and would take %s of this machine's %s",
                        BATCH_SLOTS, figure_bytes(ring_bytes).text, figure_bytes(memory_total_bytes()).text);
    if (self->framing.size)
        self->pool = image_pool_new(&self->framing, (int)self->settings.workers);
    return self->stage->restarted /* its predecessor may still be at work */ || reserve_lanes(self, 1, err);
}

static data_split split_named(const json_t *request, const char *name) {
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        if (text_equal(name, split_names[split]))
            return split;
    message_reject(request, "there is no split \"%s\"", name);
}

/* Without the arrays whose indices the fact `data` has no list for. */
static data_batch announced(const loader *self, const batch_builder *builder) {
    data_batch batch = batch_builder_view(builder);
    if (!self->classes.names.count)
        batch_set(&batch, &label_array, NULL);
    if (!self->tasks.count)
        batch_set(&batch, &tasks_array, NULL);
    if (!self->files.count) {
        batch_set(&batch, &files_array, NULL);
        batch_set(&batch, &lines_array, NULL);
    }
    return batch;
}

static void replace_tokens_by_pixels(data_batch *batch, const uint8_t *pixels, int64_t image_size) {
    batch->records = batch->rows = NULL;
    batch->image_size = image_size;
    batch_set(batch, &input_ids_array, NULL);
    batch_set(batch, &labels_array, NULL);
    batch_set(batch, &pixels_array, pixels);
}

static portion portion_of(loader *self, const lane *asker, int slot, int64_t rows) {
    port *trainers = stage_port(self->stage, "batches");
    char *start = trainers->memory.base + slot_offset(self, trainers, asker, slot);
    return (portion){divide_up(rows * asker->replica, self->replicas),
                     divide_up(rows * (asker->replica + 1), self->replicas),
                     loader_batch_builder(self, start, loader_share(self)), (uint8_t *)start + builder_bytes(self),
                     self->pool ? NEW_ARRAY(image_row, loader_share(self)) : NULL};
}

/* Takes over `more`, the message's other fields. */
static void send_batch(loader *self, const lane *asker, int slot, int64_t number, const portion *filled, json_t *more) {
    port *trainers = stage_port(self->stage, "batches");
    data_batch batch = announced(self, &filled->builder);
    if (filled->images)
        replace_tokens_by_pixels(&batch, filled->pixels, self->framing.size);
    json_object_update_new(more, json_build("{si sI sI so}", "slot", slot, "lane", asker->number, "first_row",
                                            filled->first, "arrays", batch_describe(&batch, &trainers->memory)));
    json_t *message = message_new("batch", number, more);
    if (filled->images)
        image_pool_add(self->pool, (image_job){filled->images, batch.row_count, filled->pixels, asker->peer, message});
    else
        port_send(trainers, asker->peer, message);
}

static bool has_pending_images(const loader *self) {
    return self->pool && !image_pool_is_idle(self->pool);
}

/* Waits for the oldest batch. It is not asleep meanwhile, so a worker that hangs silences the heartbeat. */
static bool send_images(loader *self, port *trainers, error *err) {
    image_job done;
    if (!image_pool_take(self->pool, &done, err))
        return false;
    port_send(trainers, done.peer, done.message);
    stage_attend(self->stage);
    return true;
}

static bool answer_from_files(loader *self, const lane *asker, int slot, data_split split, int64_t number, error *err) {
    const split_rows *set = &self->splits[split];
    int64_t batch = self->settings.batch;
    /* A held-out split is one epoch in file order. */
    row_order own_order = self->order;
    own_order.data_rank = asker->data_rank;
    const row_order *order = split == SPLIT_TRAIN ? &own_order : &(row_order){set->count, .batch = batch};
    order_place place = {1, number * batch};
    if (split == SPLIT_TRAIN) {
        order_read_cursor(order, asker->cursor, &place);
        place = order_advance(order, place, number - asker->step - 1);
    }
    portion own = portion_of(self, asker, slot, order_step_rows(order, place));
    for (int64_t index = own.first; index < own.end; index++)
        if (!split_rows_append(set, order_row(order, place, index), &own.builder, err))
            return false;
    int augment = split == SPLIT_TRAIN ? self->settings.augment : AUGMENT_NONE;
    for (int64_t index = own.first; own.images && index < own.end; index++)
        own.images[index - own.first] = image_row_at(set, order, place, index, augment);
    json_t *fields = json_build("{ss}", "split", split_names[split]);
    if (split == SPLIT_TRAIN) {
        order_place next = order_advance(order, place, 1);
        json_object_update_new(fields, json_build("{sI sb so}", "epoch", place.epoch, "ends_epoch",
                                                  next.epoch > place.epoch, "cursor", order_cursor(order, next)));
    }
    send_batch(self, asker, slot, number, &own, fields);
    return true;
}

static void answer_from_source(loader *self, const lane *asker, int slot, const source_step *made) {
    portion own = portion_of(self, asker, slot, (int64_t)made->rows.count);
    for (int64_t index = own.first; index < own.end; index++)
        source_row_append(&made->rows.items[index], self->source_task, &own.builder);
    send_batch(self, asker, slot, asker->awaited[slot], &own,
               json_build("{ss sI sb sO}", "split", split_names[SPLIT_TRAIN], "epoch", made->epoch, "ends_epoch",
                          made->ends_epoch, "cursor", made->cursor));
}

/* The lane that waits for the earliest step, or NULL. */
static lane *most_behind(const lane_list *lanes, int *slot) {
    lane *found = NULL;
    EACH (each, lanes)
        for (int i = 0; i < BATCH_SLOTS; i++)
            if (each->awaited[i] && (!found || each->awaited[i] < found->awaited[*slot]))
                found = each, *slot = i;
    return found;
}

/* Does a little of what the lanes wait for. SOURCE_ENDED when that is nothing. */
static source_state serve_source(loader *self, const lane_list *lanes, error *err) {
    int slot = 0;
    lane *asker = most_behind(lanes, &slot);
    if (!asker)
        return SOURCE_ENDED;
    if (asker->is_new || source_has_passed(self->source, asker->awaited[slot]))
        source_seek(self->source, asker->step, asker->cursor);
    asker->is_new = false;
    const source_step *made = source_step_at(self->source, asker->awaited[slot]);
    if (!made)
        return source_advance(self->source, err);
    answer_from_source(self, asker, slot, made);
    asker->awaited[slot] = 0;
    return SOURCE_READY;
}

static bool take_want(loader *self, lane *asker, const json_t *request, error *err) {
    const char *split_name;
    int slot;
    message_take(request, "{ss si}", "split", &split_name, "slot", &slot);
    data_split split = split_named(request, split_name);
    int64_t number = message_step(request);
    bool exists = split == SPLIT_TRAIN
                      ? asker->step >= 0 && number > asker->step
                      : number >= 0 && number < divide_up(self->splits[split].count, self->settings.batch);
    if (!exists || slot < 0 || slot >= BATCH_SLOTS)
        message_reject(request, "there is no such batch or slot");
    if (asker->replica >= self->replicas)
        message_reject(request, "`open` must first name one of the %" PRId64 " replicas", self->replicas);
    asker->awaited[slot] = split == SPLIT_TRAIN && self->source ? number : 0;
    return reserve_lanes(self, asker->number + 1, err) &&
           (asker->awaited[slot] || answer_from_files(self, asker, slot, split, number, err));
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
    json_decref(opened->cursor);
    *opened = (lane){opened->peer,
                     opened->number,
                     index_field(message, "replica", opened->peer, self->replicas),
                     message_step(message),
                     json_incref(json_object_get(message, "cursor")),
                     .is_new = true,
                     .data_rank = index_field(message, "seat", 0, INT64_MAX)};
}

/* A peer that has opened reads nothing of a predecessor's any more. */
static void free_old_rings(const loader *self, port *trainers, const lane_list *lanes) {
    int opened = 0;
    EACH (each, lanes)
        opened += each->number == 0 && each->step >= 0;
    if (opened == trainers->peer_count && self->ring_offset)
        segment_discard(&trainers->memory, 0, self->ring_offset);
}

static bool take_requests(loader *self, port *trainers, lane_list *lanes, error *err) {
    bool ok = true;
    int peer;
    for (json_t *message; ok && (message = port_receive(trainers, &peer)); json_decref(message)) {
        if (message_is(message, "open")) {
            while (ok && has_pending_images(self)) /* lest they be written over what is asked for next */
                ok = send_images(self, trainers, err);
            open_lane(self, lane_of(lanes, peer, message), message);
            ok = ok && reserve_lanes(self, 1, err);
            free_old_rings(self, trainers, lanes);
        } else if (message_is(message, "want")) {
            ok = take_want(self, lane_of(lanes, peer, message), message, err);
        }
    }
    return ok;
}

bool loader_serve(loader *self, error *err) {
    port *trainers = stage_port(self->stage, "batches");
    lane_list lanes = {0};
    source_state state = SOURCE_ENDED;
    while (state != SOURCE_FAILED && !self->stage->finishing) {
        bool was_waiting = state == SOURCE_LATER || state == SOURCE_BUSY;
        state = take_requests(self, trainers, &lanes, err) ? serve_source(self, &lanes, err) : SOURCE_FAILED;
        if (state == SOURCE_ENDED && has_pending_images(self))
            state = send_images(self, trainers, err) ? SOURCE_READY : SOURCE_FAILED;
        if (state == SOURCE_LATER || state == SOURCE_BUSY)
            source_wait(self->source, state, trainers);
        else if (state == SOURCE_ENDED)
            stage_wait(self->stage, trainers, -1, -1);
        else if (was_waiting)
            stage_progress(self->stage, 0, "dealing rows");
    }
    free(lanes.items);
    return state != SOURCE_FAILED;
}
