#include "admission.h"

#include "base/file.h"

static const double ALIVE_SECONDS = 0.25;
/* How long the server waits for a call's next piece, and for the receipt of an answer. */
static const double PIECE_SECONDS = 60, RECEIPT_SECONDS = 10;

call_shape admission_largest_call(int64_t layers, int64_t width, int64_t most_tokens, int64_t most_prompt_rows) {
    return (call_shape){{0, layers}, true, true, DTYPE_F32, width, most_tokens, most_tokens, most_prompt_rows};
}

/* A slot holds a call's body or its answer, which is smaller. Besides the unacknowledged replies, three more answers
 * may exist: one is being computed, one is being copied into pieces, and one has just left its slot. */
int64_t admission_plan_bytes(const call_shape *largest, int64_t slots) {
    return slots * call_body_bytes(largest) + (UNACKED_REPLIES_HARD_FACTOR * slots + 3) * call_answer_bytes(largest);
}

void admission_init(admission *self, admission_io io, server_card card, const call_shape *largest, int64_t slots) {
    *self = (admission){io, card, .width = largest->width,
                        .unacked_replies.bound_bytes = slots * call_answer_bytes(largest)};
    queue_init(&self->queue, slots);
}

/* Takes over the fields. */
static void reply(admission *self, const link_caller *to, const char *type, int64_t number, json_t *fields) {
    self->io.send(self->io.context, to, message_new(type, number, fields), (call_body){0});
}

static void log_refusal(admission *self, const char *what, const char *address, const char *cause) {
    self->refusals++;
    if (rate_limit_may_log(&self->rate_limit, what, address, self->now))
        self->io.warn(self->io.context,
                      path_format("refused %s from %s: %s", what, *address ? address : "a caller", cause).text);
}

/* With `retry`, the call is valid, and may be sent again later. */
static void send_refusal(admission *self, const link_caller *to, int64_t number, bool retry, const char *cause) {
    json_t *fields = json_build("{so sb sI}", "cause", json_text(cause), "retry", retry, "window",
                                queue_seen_by(&self->queue, to).window);
    reply(self, to, "refusal", number, fields);
}

/* Counts a message that brought no work. Past the limit, its sender is told once a second and otherwise ignored. */
static bool within_rate_limit(admission *self, const parcel *got) {
    static const char cause[] = "it sends too many messages that bring no work, and the rest are dropped";
    const int64_t count = rate_limit_count_idle(&self->rate_limit, &got->caller, self->now);
    if (count == RATE_LIMIT_PER_SECOND + 1) {
        log_refusal(self, "a flood", got->address.text, cause);
        send_refusal(self, &got->caller, message_step(got->message), true, cause);
    }
    return count <= RATE_LIMIT_PER_SECOND;
}

static void refuse(admission *self, const parcel *got, const char *what, bool retry, const char *cause) {
    if (!within_rate_limit(self, got))
        return;
    log_refusal(self, what, got->address.text, cause);
    send_refusal(self, &got->caller, message_step(got->message), retry, cause);
}

static void refuse_held(admission *self, call_slot *slot, const char *what, bool retry, const char *cause) {
    log_refusal(self, what, slot->address.text, cause);
    send_refusal(self, &slot->caller, slot->number, retry, cause);
    queue_release(slot);
}

/* Frees the slot of an answer that has had no receipt. */
static void release_sent(admission *self, call_slot *slot) {
    if (self->io.is_open(self->io.context, slot->connection))
        unacked_replies_add(&self->unacked_replies, slot);
    queue_release(slot);
}

static void on_describe(admission *self, const parcel *got) {
    if (!within_rate_limit(self, got))
        return;
    const queue_view view = queue_seen_by(&self->queue, &got->caller);
    server_card card = self->card;
    card.window = view.window;
    card.held = view.unanswered;
    card.backlog_seconds = card.speed > 0 ? view.work / card.speed : 0;
    json_t *fields = card_describe(&card);
    json_object_update_new(fields, self->io.describe_server(self->io.context, json_get_text(got->message, "endpoint")));
    reply(self, &got->caller, "card", message_step(got->message), fields);
}

static bool check_fits(const admission *self, const call_shape *call, const json_t *message, error *err) {
    const server_card *own = &self->card;
    if (own->state != SERVER_SERVING)
        return fail(err, ERR_INPUT, "the server is still %s", server_state_name(own->state));
    if (!text_equal(json_get_text(message, "weights"), own->weights.text))
        return fail(err, ERR_INPUT, "it is meant for other weights");
    if (!layers_cover(own->layers, call->layers))
        return fail(err, ERR_INPUT, "it is for layers %s, and the server has %s", layers_text(call->layers).text,
                    layers_text(own->layers).text);
    return call->width == self->width ||
           fail(err, ERR_INPUT, "its width is %" PRId64 ", and the model's is %" PRId64, call->width, self->width);
}

static void on_call(admission *self, const parcel *got) {
    call_shape call;
    error err;
    if (!call_read(got->message, &call, &err) || !check_fits(self, &call, got->message, &err)) {
        refuse(self, got, "a misshapen call", false, err.text);
        return;
    }
    if (!card_check_size(&self->card, &call, &err)) {
        refuse(self, got, "an oversized call", false, path_format("the server %s", err.text).text);
        return;
    }
    if (!unacked_replies_allow_call(&self->unacked_replies, &got->caller)) {
        refuse(self, got, "a call", true, "too many answers have been sent and not taken");
        return;
    }
    call_slot *room = queue_find_slot(&self->queue, &got->caller);
    call_slot *slot = room ? room : queue_find_stalled(&self->queue, &got->caller, self->now);
    const char *full = "the queue is full (server.queue), and it has had its share";
    if (!slot) {
        refuse(self, got, "a call", true, full);
        return;
    }
    if (!room)
        refuse_held(self, slot, "an unfinished call", true, "its body comes too slowly, and others wait");
    else if (slot->state == SLOT_SENT)
        release_sent(self, slot);
    else if (slot->state != SLOT_FREE)
        refuse_held(self, slot, "a call", true, full);
    queue_admit(&self->queue, slot, &got->caller, message_step(got->message), &call);
    slot->address = got->address;
    slot->connection = got->connection;
    slot->start_time = slot->time = self->now;
}

/* The pieces of a refused call still arrive, and have no slot. They must not count as a flood from an honest caller. */
static void on_stray_piece(admission *self, parcel *got) {
    if (zmq_msg_size(&got->payload) != CALL_PIECE_BYTES &&
        !rate_limit_allow_stray(&self->rate_limit, &got->caller, self->now))
        within_rate_limit(self, got);
}

/* Returns whether the piece completed a valid call. */
static bool on_piece(admission *self, parcel *got) {
    call_slot *slot = queue_find(&self->queue, &got->caller, message_step(got->message), SLOT_RECEIVING);
    error err;
    if (!slot) {
        on_stray_piece(self, got);
        return false;
    }
    slot->time = self->now;
    if (!call_body_add(&slot->body, got)) {
        error_set(&err, ERR_INPUT, "its pieces do not make the %" PRId64 " bytes that its shape has", slot->body.size);
    } else if (slot->body.filled < slot->body.size) {
        return false;
    } else if (call_check_outline(&slot->shape, (const int32_t *)slot->body.bytes, &err)) {
        slot->state = SLOT_WAITING;
        return true;
    }
    refuse_held(self, slot, "a misshapen call", false, err.text);
    return false;
}

static void on_receipt(admission *self, const parcel *got) {
    call_slot *slot = queue_find(&self->queue, &got->caller, message_step(got->message), SLOT_SENT);
    if (slot)
        queue_release(slot);
    else if (!unacked_replies_acknowledge(&self->unacked_replies, &got->caller, message_step(got->message)))
        within_rate_limit(self, got);
}

bool admission_take_parcel(admission *self, parcel *got, double now) {
    self->now = now;
    if (!got->message)
        refuse(self, got, "a message", false, "it cannot be read, or is of another version of the protocol");
    else if (message_is(got->message, "piece"))
        return on_piece(self, got);
    else if (message_is(got->message, "describe"))
        on_describe(self, got);
    else if (message_is(got->message, "call"))
        on_call(self, got);
    else if (message_is(got->message, "receipt"))
        on_receipt(self, got);
    else
        within_rate_limit(self, got);
    return false;
}

static void send_answer(admission *self, call_slot *slot) {
    json_t *fields =
        json_build("{sf sI}", "flops", slot->flops, "window", queue_seen_by(&self->queue, &slot->caller).window);
    self->io.send(self->io.context, &slot->caller, message_new("answer", slot->number, fields), slot->body);
    free(slot->body.bytes);
    slot->body = (call_body){0};
    slot->state = SLOT_SENT;
    slot->time = self->now;
}

/* A caller's request for a card may wait long behind its own calls, so the server sends it heartbeats. */
void admission_tick(admission *self, double now) {
    self->now = now;
    const bool says_alive = now >= self->alive_time + ALIVE_SECONDS;
    self->alive_time = says_alive ? now : self->alive_time;
    EACH (slot, &self->queue.slots) {
        if (says_alive && queue_is_callers_first(&self->queue, slot))
            reply(self, &slot->caller, "alive", 0, NULL);
        if (slot->state == SLOT_ANSWERED)
            send_answer(self, slot);
        else if (slot->state == SLOT_SENT && now - slot->time > RECEIPT_SECONDS)
            release_sent(self, slot);
        else if (slot->state == SLOT_RECEIVING && now - slot->time > PIECE_SECONDS)
            refuse_held(self, slot, "an unfinished call", true, "the rest of its body did not come");
    }
}

/* When a connection closes, its calls are dropped. */
void admission_take_incident(admission *self, const link_incident *incident, double now) {
    self->now = now;
    if (incident->kind == LINK_KEY_REFUSED)
        log_refusal(self, "a connection", incident->address.text, "it does not have this run.key");
    if (incident->kind == LINK_CUT_OFF)
        log_refusal(self, "a frame", incident->address.text,
                    "it is oversized or not sealed, so the connection is closed");
    if (incident->kind != LINK_CUT_OFF && incident->kind != LINK_CLOSED)
        return;
    unacked_replies_drop_connection(&self->unacked_replies, incident->connection);
    EACH (slot, &self->queue.slots)
        if (slot->connection == incident->connection && slot->state == SLOT_WORKING)
            slot->connection = -1; /* the connection's number will be reused */
        else if (slot->connection == incident->connection)
            queue_release(slot);
}
