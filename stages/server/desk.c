#include "desk.h"

#include <sys/random.h>

#include "base/clock.h"
#include "base/hash.h"
#include "wire/link_endpoint.h"

static const double ALIVE_SECONDS = 0.25, PEER_SILENCE_SECONDS = 30;
/* How long a call's next piece, and the word that its answer has come, are waited for. */
static const double PIECE_SECONDS = 60, RECEIPT_SECONDS = 10;
enum { PARCELS_AT_A_TIME = 64 };

static void complain(desk *self, const char *what, const char *address, const char *cause) {
    self->refusals++;
    if (manners_may_log(&self->manners, what, address, clock_seconds()))
        attendant_warn(&self->thread, "refused %s from %s: %s", what, *address ? address : "a caller", cause);
}

/* With `retry`, nothing is wrong with the call but its time. */
static void send_refusal(desk *self, const link_caller *to, int64_t number, bool retry, const char *cause) {
    json_t *fields = json_build("{so sb sI}", "cause", json_text(cause), "retry", retry, "window",
                                queue_seen_by(&self->queue, to).window);
    link_send(&self->link, to, message_new("refusal", number, fields), NULL, 0);
}

/* Counts a message that brought no work. Past the limit, its sender is told once a second and otherwise ignored. */
static bool deserves_reply(desk *self, const parcel *got) {
    static const char cause[] = "it sends too many messages that bring no work, and the rest are dropped";
    const int64_t count = manners_count_idle(&self->manners, &got->caller, clock_seconds());
    if (count == MANNERS_MOST_A_SECOND + 1) {
        complain(self, "a flood", got->address.text, cause);
        send_refusal(self, &got->caller, message_step(got->message), true, cause);
    }
    return count <= MANNERS_MOST_A_SECOND;
}

static void refuse(desk *self, const parcel *got, const char *what, bool retry, const char *cause) {
    if (!deserves_reply(self, got))
        return;
    complain(self, what, got->address.text, cause);
    send_refusal(self, &got->caller, message_step(got->message), retry, cause);
}

static void refuse_held(desk *self, call_slot *slot, const char *what, bool retry, const char *cause) {
    complain(self, what, slot->address.text, cause);
    send_refusal(self, &slot->caller, slot->number, retry, cause);
    queue_release(slot);
}

/* Frees the place of an answer that has had no receipt. */
static void release_sent(desk *self, call_slot *slot) {
    if (link_watch_is_open(self->watch, slot->connection))
        debts_add(&self->debts, slot);
    queue_release(slot);
}

static void on_describe(desk *self, const parcel *got) {
    if (!deserves_reply(self, got))
        return;
    directory_meet(&self->others, json_get_text(got->message, "endpoint"));
    const queue_view view = queue_seen_by(&self->queue, &got->caller);
    server_card card = self->card;
    card.window = view.window;
    card.held = view.unanswered;
    card.backlog_seconds = card.speed > 0 ? view.work / card.speed : 0;
    json_t *fields = card_describe(&card);
    json_object_update_new(fields, json_build("{so so}", "model", likeness_describe(self->others.model), "servers",
                                              directory_endpoints(&self->others)));
    link_send(&self->link, &got->caller, message_new("card", message_step(got->message), fields), NULL, 0);
}

static bool check_fits(const desk *self, const call_shape *call, const json_t *message, error *err) {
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

static void on_call(desk *self, const parcel *got) {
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
    if (!debts_allow_call(&self->debts, &got->caller)) {
        refuse(self, got, "a call", true, "too many answers have been sent and not taken");
        return;
    }
    call_slot *room = queue_find_room(&self->queue, &got->caller);
    call_slot *slot = room ? room : queue_find_laggard(&self->queue, &got->caller, clock_seconds());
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
    slot->start_time = slot->time = clock_seconds();
}

/* The pieces of a call that was refused have no slot, and must not make a flood of an honest caller's. */
static void on_piece(desk *self, parcel *got) {
    call_slot *slot = queue_find(&self->queue, &got->caller, message_step(got->message), SLOT_RECEIVING);
    error err;
    if (!slot) {
        if (zmq_msg_size(&got->payload) != CALL_PIECE_BYTES &&
            !manners_excuse_stray(&self->manners, &got->caller, clock_seconds()))
            deserves_reply(self, got);
        return;
    }
    slot->time = clock_seconds();
    if (!call_body_add(&slot->body, got)) {
        error_set(&err, ERR_INPUT, "its pieces do not make the %" PRId64 " bytes that its shape has", slot->body.size);
        refuse_held(self, slot, "a misshapen call", false, err.text);
    } else if (slot->body.filled < slot->body.size) {
        return;
    } else if (call_check_outline(&slot->shape, (const int32_t *)slot->body.bytes, &err)) {
        slot->state = SLOT_WAITING;
        attendant_tell(&self->thread);
    } else {
        refuse_held(self, slot, "a misshapen call", false, err.text);
    }
}

static void on_parcel(desk *self, parcel *got) {
    call_slot *received = message_is(got->message, "receipt")
                              ? queue_find(&self->queue, &got->caller, message_step(got->message), SLOT_SENT)
                              : NULL;
    if (!got->message)
        refuse(self, got, "a message", false, "it cannot be read, or is of another version of the protocol");
    else if (message_is(got->message, "describe"))
        on_describe(self, got);
    else if (message_is(got->message, "call"))
        on_call(self, got);
    else if (message_is(got->message, "piece"))
        on_piece(self, got);
    else if (received)
        queue_release(received);
    else if (!message_is(got->message, "receipt") ||
             !debts_settle(&self->debts, &got->caller, message_step(got->message)))
        deserves_reply(self, got);
}

static void send_answer(desk *self, call_slot *slot) {
    json_t *fields =
        json_build("{sf sI}", "flops", slot->flops, "window", queue_seen_by(&self->queue, &slot->caller).window);
    link_send(&self->link, &slot->caller, message_new("answer", slot->number, fields), NULL, 0);
    call_send_pieces(&self->link, &slot->caller, slot->number, slot->body.bytes, slot->body.size);
    free(slot->body.bytes);
    slot->body = (call_body){0};
    slot->state = SLOT_SENT;
    slot->time = clock_seconds();
}

/* A caller's own questions may wait long behind its calls, so it is told unasked that this server lives. */
static void attend_slots(desk *self) {
    const double now = clock_seconds();
    const bool says_alive = now >= self->alive_time + ALIVE_SECONDS;
    self->alive_time = says_alive ? now : self->alive_time;
    EACH (slot, &self->queue.slots) {
        if (says_alive && queue_is_callers_first(&self->queue, slot))
            link_send(&self->link, &slot->caller, message_new("alive", 0, NULL), NULL, 0);
        if (slot->state == SLOT_ANSWERED)
            send_answer(self, slot);
        else if (slot->state == SLOT_SENT && now - slot->time > RECEIPT_SECONDS)
            release_sent(self, slot);
        else if (slot->state == SLOT_RECEIVING && now - slot->time > PIECE_SECONDS)
            refuse_held(self, slot, "an unfinished call", true, "the rest of its body did not come");
    }
}

/* Whoever hangs up has no more use for its calls. */
static void on_incident(desk *self, const link_incident *incident) {
    if (incident->kind == LINK_KEY_REFUSED)
        complain(self, "a connection", incident->address.text, "it does not have this run.key");
    if (incident->kind == LINK_CUT_OFF)
        complain(self, "a frame", incident->address.text, "it is oversized or not sealed, so the connection is closed");
    if (incident->kind != LINK_CUT_OFF && incident->kind != LINK_CLOSED)
        return;
    debts_drop_connection(&self->debts, incident->connection);
    EACH (slot, &self->queue.slots)
        if (slot->connection == incident->connection && slot->state == SLOT_WORKING)
            slot->connection = -1; /* the number will pass to another */
        else if (slot->connection == incident->connection)
            queue_release(slot);
}

static void attend(void *context, poll_list *wakers) {
    desk *self = context;
    for (link_incident incident; link_watch_next(self->watch, &incident);)
        on_incident(self, &incident);
    for (int count = 0; count < PARCELS_AT_A_TIME; count++) {
        parcel *got = link_receive(&self->link);
        if (!got)
            break;
        on_parcel(self, got);
        parcel_free(got);
    }
    attend_slots(self);
    directory_attend(&self->others, wakers);
    PUSH(wakers, (zmq_pollitem_t){self->link.socket, .events = ZMQ_POLLIN});
    PUSH(wakers, (zmq_pollitem_t){.fd = link_watch_descriptor(self->watch), .events = ZMQ_POLLIN});
}

static json_t *table(void *context) {
    return directory_table(&((desk *)context)->others);
}

call_shape desk_largest_call(int64_t layers, int64_t width, int64_t most_tokens, int64_t most_prompt_rows) {
    return (call_shape){{0, layers}, true, true, DTYPE_F32, width, most_tokens, most_tokens, most_prompt_rows};
}

/* A place holds a body or its smaller answer. Beside the debts, one answer is being made, one is being copied into
 * pieces, and one has just lost its place. */
int64_t desk_plan_bytes(const call_shape *largest, int64_t room) {
    return room * call_body_bytes(largest) + (DEBTS_HARD_FACTOR * room + 3) * call_answer_bytes(largest);
}

/* All that one caller may be owed. ZeroMQ learns late of what has left, hence twice as much. */
static int most_queued(const call_shape *largest, int64_t room) {
    const int64_t parcels = 2 + call_answer_bytes(largest) / CALL_PIECE_BYTES;
    return (int)MIN(2 * (room * parcels + MANNERS_MOST_A_SECOND), INT32_MAX);
}

bool desk_open(desk *self, stage *owner, const desk_settings *settings, server_card card, error *err) {
    *self = (desk){{owner, attend, table, .context = self}, .card = card, settings->width};
    if (getrandom(&self->card.id, sizeof self->card.id, 0) != sizeof self->card.id)
        return fail_errno(err, ERR_SYSTEM, "drawing the server's id");
    self->card.id = (self->card.id & ((INT64_C(1) << 52) - 1)) + 1;
    self->others =
        (directory){&self->thread,    call_hub_new(),       settings->key, settings->model,
                    settings->layers, PEER_SILENCE_SECONDS, &self->card,   .own_endpoint = settings->announce};
    const call_shape largest =
        desk_largest_call(settings->own_span, self->width, card.most_tokens, card.most_prompt_rows);
    self->debts.bound_bytes = settings->room * call_answer_bytes(&largest);
    link_endpoint at;
    if (!link_endpoint_parse(settings->listen, &at, err) ||
        !link_listen(&self->link, self->others.hub, settings->key, link_listen_address(at.host), &at.port,
                     most_queued(&largest, settings->room), err))
        return blame(err, "listen");
    self->watch = link_watch_new(self->others.hub, &self->link);
    queue_init(&self->queue, settings->room);
    EACH (peer, settings->peers)
        directory_add(&self->others, *peer, true);
    attendant_start(&self->thread);
    return true;
}

/* Two that choose at once would take the same layers. Each has the other's card before it chooses, since whoever told
 * it of the other, or the other's own question, came first. */
static bool may_choose(const desk *self, bool alone) {
    EACH (at, &self->others.servers) {
        const known_server *each = *at;
        alone |= each->standing == STANDING_PRESENT || each->standing == STANDING_REFUSED;
        if (each->standing == STANDING_PRESENT && each->card.state == SERVER_CHOOSING && each->card.id < self->card.id)
            return false;
    }
    return alone && directory_is_settled(&self->others);
}

layer_range desk_try_to_choose(desk *self, int64_t count, bool alone) {
    attendant_enter(&self->thread);
    if (may_choose(self, alone)) {
        holder_list holders = directory_holders(&self->others, SERVER_LOADING);
        self->card.layers = route_weakest(&holders, self->others.layers, count);
        self->card.state = SERVER_LOADING;
        free(holders.items);
    }
    attendant_leave(&self->thread, false);
    return self->card.layers;
}

void desk_begin_serving(desk *self, double speed, uint64_t weights) {
    attendant_enter(&self->thread);
    self->card.speed = speed;
    self->card.weights = hash_hex(weights);
    self->card.state = SERVER_SERVING;
    attendant_leave(&self->thread, false);
}

call_slot *desk_take_call(desk *self) {
    attendant_enter(&self->thread);
    call_slot *slot = queue_take_up(&self->queue);
    attendant_leave(&self->thread, false);
    return slot;
}

void desk_answer(desk *self, call_slot *slot, call_body answer, double flops) {
    free(slot->body.bytes);
    attendant_enter(&self->thread);
    slot->body = answer;
    slot->flops = flops;
    slot->state = SLOT_ANSWERED;
    attendant_leave(&self->thread, true);
}

int desk_count_sharers(desk *self) {
    int sharers = 1;
    attendant_enter(&self->thread);
    EACH (each, &self->others.servers)
        sharers += (*each)->standing == STANDING_PRESENT && self->card.cores && (*each)->card.cores == self->card.cores;
    attendant_leave(&self->thread, false);
    return sharers;
}

int64_t desk_take_refusals(desk *self) {
    attendant_enter(&self->thread);
    const int64_t refusals = self->refusals;
    self->refusals = 0;
    attendant_leave(&self->thread, false);
    return refusals;
}
