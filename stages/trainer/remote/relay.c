#include "relay.h"

#include "base/clock.h"
#include "base/hash.h"

static const double FIRST_BACKOFF_SECONDS = 0.05, LONGEST_BACKOFF_SECONDS = 1;

static cut *last_cut(const trip *self) {
    return &self->cuts.items[self->cuts.count - 1];
}

/* ---- Calls ---- */

static int64_t calls_at(const relay *self, const known_server *server, double before_time, double *work) {
    int64_t calls = 0;
    EACH (each, &self->trips) {
        const bool counts = (*each)->at == server && (*each)->sent_time < before_time;
        calls += counts;
        *work += counts ? call_work(&(*each)->shape) : 0;
    }
    return calls;
}

static void send_call(relay *self, trip *one, known_server *to) {
    const call_shape *shape = &one->shape;
    one->at = to;
    one->number = ++self->numbers;
    one->sent_time = clock_seconds();
    json_t *fields = call_describe(shape);
    json_object_set_new(fields, "weights", json_string(to->card.weights.text));
    link_send(&to->link, NULL, message_new("call", one->number, fields), NULL, 0);
    call_send_pieces(&to->link, NULL, one->number, one->outline, call_outline_bytes(shape));
    call_send_pieces(&to->link, NULL, one->number, last_cut(one)->input, call_tensor_bytes(shape));
    if (shape->backward)
        call_send_pieces(&to->link, NULL, one->number, one->gradient, call_tensor_bytes(shape));
    if (shape->prompt_rows)
        call_send_pieces(&to->link, NULL, one->number, one->prompts + shape->layers.first * call_prompt_bytes(shape),
                         layer_count(shape->layers) * call_prompt_bytes(shape));
    self->tally.calls++;
    self->tally.sent_bytes += call_body_bytes(shape);
}

/* Where no one server has all of a span that is to run backward, its first part runs forward again, and is a new cut.
 * Returns whether there is a route. */
static bool dispatch(relay *self, trip *one) {
    known_server *servers[DIRECTORY_MOST_SERVERS];
    bool has_room[DIRECTORY_MOST_SERVERS];
    holder_list holders = {0};
    const double now = clock_seconds();
    EACH (at, &self->servers.servers) {
        known_server *each = *at;
        if (each->status != SERVER_PRESENT || each->card.state != SERVER_SERVING)
            continue;
        double work = 0;
        servers[holders.count] = each;
        has_room[holders.count] = calls_at(self, each, INFINITY, &work) < each->card.window && now >= each->busy_time;
        PUSH(&holders, (holder){each->card.layers, each->card.speed,
                                each->round_trip + each->card.backlog_seconds + work / each->card.speed +
                                    MAX(each->busy_time - now, 0)});
    }
    const layer_range wanted = {last_cut(one)->layer, one->gradient ? one->reached : self->settings.layers};
    const route hops = route_plan(&holders, wanted, one->shape.tokens, one->gradient != NULL);
    if (hops.count && has_room[hops.items[0].holder]) {
        one->shape.layers = hops.items[0].layers;
        one->shape.backward = one->gradient && hops.count == 1;
        send_call(self, one, servers[hops.items[0].holder]);
    }
    free(hops.items);
    free(holders.items);
    return hops.count > 0;
}

static void dispatch_all(relay *self) {
    bool is_stranded = false;
    EACH (each, &self->trips)
        is_stranded |= !(*each)->at && !dispatch(self, *each);
    self->dispatch_time = clock_seconds();
    self->stranded_time = !is_stranded ? 0 : self->stranded_time > 0 ? self->stranded_time : self->dispatch_time;
    self->may_move = false;
}

/* ---- Answers ---- */

static void end_call(relay *self, trip *one) {
    one->at = NULL;
    one->answer = (call_body){0};
    self->may_move = true;
}

static void recall(relay *self, trip *one) {
    free(one->answer.bytes);
    end_call(self, one);
    self->tally.repeated_calls++;
}

static void arrive(relay *self, trip *one) {
    size_t kept = 0;
    EACH (each, &self->trips)
        if (*each != one)
            self->trips.items[kept++] = *each;
    self->trips.count = kept;
    one->travels = false;
    io_thread_wake_main(&self->thread);
}

static void take_answer(relay *self, trip *one) {
    const call_shape *shape = &one->shape;
    char *answer = one->answer.bytes;
    link_send(&one->at->link, NULL, message_new("receipt", one->number, NULL), NULL, 0);
    one->at->busy_seconds = 0;
    EACH (each, &self->trips)
        if (*each == one || (*each)->refuser == one->at)
            (*each)->refuser = NULL;
    self->tally.received_bytes += one->answer.size;
    one->flops += shape->backward || !one->gradient ? one->answer_flops : 0; /* the model's work, not the route's */
    end_call(self, one);
    if (shape->backward) {
        free(one->gradient);
        free(last_cut(one)->input);
        one->cuts.count--;
        one->gradient = answer;
        one->reached = shape->layers.first;
        if (shape->prompt_rows)
            memcpy(one->prompt_gradients + shape->layers.first * call_prompt_bytes(shape),
                   answer + call_tensor_bytes(shape), (size_t)(layer_count(shape->layers) * call_prompt_bytes(shape)));
    } else {
        PUSH(&one->cuts, (cut){shape->layers.end, answer});
    }
    if (shape->backward ? one->reached == 0 : !one->gradient && shape->layers.end == self->settings.layers)
        arrive(self, one);
}

static void on_refusal(relay *self, trip *one, const json_t *message) {
    known_server *server = one->at;
    const char *cause = json_get_text(message, "cause");
    if (!json_get_flag(message, "retry")) {
        directory_ban(&self->servers, server, path_format("refused a call: %.300s", cause ? cause : "?").text);
        return;
    }
    const double now = clock_seconds();
    if (now >= server->busy_time)
        server->busy_seconds = MIN(MAX(2 * server->busy_seconds, FIRST_BACKOFF_SECONDS), LONGEST_BACKOFF_SECONDS);
    server->busy_time = now + server->busy_seconds;
    one->first_refusal_time = one->refuser ? one->first_refusal_time : now;
    one->last_refusal_time = now;
    one->refuser = server;
    self->refusal = path_format("%.300s: %.300s", server->endpoint, cause ? cause : "?");
    recall(self, one);
}

static void on_reply(relay *self, trip *one, parcel *got) {
    const json_t *message = got->message;
    one->at->card.window = MAX(json_get_integer(message, "window", one->at->card.window), 1);
    const answer_progress progress = call_take_answer(&one->shape, got, &one->answer, &one->answer_flops);
    if (message_is(message, "refusal"))
        on_refusal(self, one, message);
    else if (progress == ANSWER_MISSHAPEN)
        directory_ban(&self->servers, one->at, "sent an answer of the wrong size");
    else if (progress == ANSWER_WHOLE)
        take_answer(self, one);
}

/* A card is written after the calls that went before its question, and comes after the answers that it leaves out. */
static void on_parcel(void *context, known_server *from, parcel *got) {
    relay *self = context;
    if (message_is(got->message, "card")) {
        self->may_move = true;
        if (calls_at(self, from, from->asked_time, &(double){0}) > from->card.held)
            directory_lose(&self->servers, from, "it dropped a call, or a part of its answer");
        return;
    }
    EACH (each, &self->trips) {
        if ((*each)->at == from && (*each)->number == message_step(got->message)) {
            on_reply(self, *each, got);
            return;
        }
    }
}

static void on_loss(void *context, known_server *lost) {
    relay *self = context;
    EACH (each, &self->trips)
        if ((*each)->at == lost)
            recall(self, *each);
}

static bool suits(void *context, const server_card *card, error *err) {
    const relay_settings *settings = &((relay *)context)->settings;
    if (!text_equal(card->weights.text, hash_hex(fingerprint_of(settings->model, card->layers)).text))
        return fail(err, ERR_INPUT, "has other weights than run.model in layers %s", layers_text(card->layers).text);
    if (card->precision.scales_loss && !settings->precision.scales_loss)
        return fail(err, ERR_INPUT, "computes in fp16, and so needs the loss scale of trainer.precision = fp16");
    if (card_check_size(card, &settings->largest, err))
        return true;
    const error size = *err;
    return fail(err, ERR_INPUT, "%s; lower %s", size.text,
                settings->largest.tokens > card->most_tokens ? "loader.micro_batch or loader.seq_len"
                                                             : "trainer.prompt_len");
}

static void poll_sockets(void *context, poll_list *polled) {
    relay *self = context;
    directory_poll(&self->servers, polled);
    if (self->may_move || clock_seconds() >= self->dispatch_time + FIRST_BACKOFF_SECONDS)
        dispatch_all(self);
}

static json_t *table(void *context) {
    return directory_table(&((relay *)context)->servers);
}

/* ---- The main thread ---- */

relay *relay_new(stage *owner, const relay_settings *settings) {
    relay *self = NEW(relay);
    *self = (relay){{owner, poll_sockets, table, .context = self}, .settings = *settings};
    self->servers = (directory){&self->thread,   call_hub_new(),         settings->key,
                                settings->model, settings->layers,       settings->silence_seconds,
                                .suits = suits,  .on_parcel = on_parcel, .on_loss = on_loss};
    EACH (endpoint, settings->endpoints)
        directory_add(&self->servers, *endpoint, true);
    io_thread_start(&self->thread);
    return self;
}

void relay_send(relay *self, trip *one) {
    io_thread_lock(&self->thread);
    one->travels = self->may_move = true;
    PUSH(&self->trips, one);
    io_thread_unlock(&self->thread, true);
}

void trip_clear(trip *self) {
    EACH (each, &self->cuts)
        free(each->input);
    free(self->cuts.items);
    free(self->outline);
    free(self->gradient);
    free(self->prompt_gradients);
    free(self->answer.bytes);
    *self = (trip){0};
}

relay_tally relay_take_tally(relay *self) {
    io_thread_lock(&self->thread);
    const relay_tally tally = self->tally;
    self->tally = (relay_tally){0};
    io_thread_unlock(&self->thread, false);
    return tally;
}
