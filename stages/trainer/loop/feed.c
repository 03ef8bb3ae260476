#include "feed.h"

#include "base/clock.h"

enum { TRAINING_SLOTS = BATCH_SLOTS - 2 };

static void ask(feed *self, int slot) {
    port_send(self->loader, 0,
              message_new("want", self->slots[slot].number,
                          json_build("{ss si}", "split", split_names[self->slots[slot].split], "slot", slot)));
}

static void ask_ahead(feed *self, data_split split) {
    int first = split == SPLIT_TRAIN ? 0 : TRAINING_SLOTS, end = split == SPLIT_TRAIN ? TRAINING_SLOTS : BATCH_SLOTS;
    for (int slot = first; slot < end && self->wanted[split].next < self->wanted[split].end; slot++) {
        if (self->slots[slot].busy)
            continue;
        self->slots[slot].busy = true;
        self->slots[slot].split = split;
        self->slots[slot].number = self->wanted[split].next++;
        ask(self, slot);
    }
}

static void open_at_cursor(feed *self) {
    port_send(self->loader, 0,
              message_new("open", self->done,
                          json_build("{sO? sI so*}", "cursor", self->cursor, "replica", self->replica, "seat",
                                     self->data_rank ? json_integer(self->data_rank) : NULL)));
}

/* A new loader may lay its segment out otherwise, so the old one's answers go too. */
static void ask_anew(feed *self) {
    open_at_cursor(self);
    for (int slot = 0; slot < BATCH_SLOTS; slot++) {
        const data_split split = self->slots[slot].split;
        if (self->slots[slot].busy)
            self->wanted[split].next = MIN(self->wanted[split].next, self->slots[slot].number);
        json_decref(self->slots[slot].message);
        self->slots[slot].message = NULL;
        self->slots[slot].busy = false;
    }
    for (data_split split = 0; split < SPLIT_COUNT; split++)
        ask_ahead(self, split);
}

void feed_start_training(feed *self, int64_t done, const json_t *cursor, int64_t steps) {
    self->done = done;
    self->cursor = json_deep_copy(cursor);
    open_at_cursor(self);
    self->wanted[SPLIT_TRAIN].next = done + 1;
    self->wanted[SPLIT_TRAIN].end = steps + 1;
    ask_ahead(self, SPLIT_TRAIN);
}

void feed_start_held_out(feed *self, data_split split, int64_t batches) {
    self->wanted[split].next = 0;
    self->wanted[split].end = batches;
    ask_ahead(self, split);
}

static bool slot_awaits(const feed *self, int slot, data_split split, int64_t number) {
    return self->slots[slot].busy && self->slots[slot].split == split && self->slots[slot].number == number;
}

/* An answer that was not asked for, or came before, is dropped. */
static void file_answer(feed *self, json_t *message) {
    int slot;
    const char *split;
    if (message_is(message, PORT_REDIALLED))
        ask_anew(self);
    if (!message_is(message, "batch"))
        return;
    message_take(message, "{si ss}", "slot", &slot, "split", &split);
    if (slot < 0 || slot >= BATCH_SLOTS)
        message_reject(message, "there is no slot %d", slot);
    if (!self->slots[slot].message && text_equal(split, split_names[self->slots[slot].split]) &&
        slot_awaits(self, slot, self->slots[slot].split, message_step(message)))
        self->slots[slot].message = json_incref(message);
}

static int slot_of(const feed *self, data_split split, int64_t number) {
    int slot = 0;
    while (!slot_awaits(self, slot, split, number))
        CHECK(++slot < BATCH_SLOTS);
    return slot;
}

static void await_answer(feed *self, data_split split, int64_t number) {
    for (json_t *answer; (answer = port_receive(self->loader, NULL)); json_decref(answer))
        file_answer(self, answer);
    int ready = 0;
    for (int slot = 0; slot < BATCH_SLOTS; slot++)
        ready += self->slots[slot].message != NULL;
    self->loader->peers[0].queued = ready;
    if (self->slots[slot_of(self, split, number)].message)
        return;
    const double start = clock_seconds();
    self->awaits_held_out = split != SPLIT_TRAIN;
    while (!self->slots[slot_of(self, split, number)].message) {
        json_t *answer = stage_receive(self->stage, self->loader, NULL);
        CHECK(answer);
        file_answer(self, answer);
        json_decref(answer);
    }
    self->waited_seconds += clock_seconds() - start;
}

void feed_set_data_rank(feed *self, int64_t data_rank) {
    if (data_rank == self->data_rank)
        return;
    /* An answer that is still on its way could not be told from the new one. */
    for (int64_t number = self->done + 1; number < self->wanted[SPLIT_TRAIN].next; number++)
        await_answer(self, SPLIT_TRAIN, number);
    self->data_rank = data_rank;
    ask_anew(self);
}

fed_batch feed_take(feed *self, data_split split, int64_t number) {
    await_answer(self, split, number);
    fed_batch batch = {.slot = slot_of(self, split, number)};
    const json_t *message = self->slots[batch.slot].message;
    if (split == SPLIT_TRAIN)
        message_take(message, "{sI so}", "epoch", &batch.epoch, "cursor", &batch.cursor);
    batch.ends_epoch = json_get_flag(message, "ends_epoch");
    batch.data = batch_view(message, &self->loader->peers[0].memory, &self->schema);
    batch.first_row = json_get_integer(message, "first_row", 0);
    return batch;
}

void feed_release(feed *self, const fed_batch *batch) {
    if (batch->cursor) {
        json_decref(self->cursor);
        self->cursor = json_incref(batch->cursor);
        self->done = self->slots[batch->slot].number;
    }
    json_decref(self->slots[batch->slot].message);
    self->slots[batch->slot].message = NULL;
    self->slots[batch->slot].busy = false;
    ask_ahead(self, self->slots[batch->slot].split);
}
