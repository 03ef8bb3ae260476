/* What a block server hears from its callers, and what a client hears from a server. Both inputs have `parcels`, each
 * with a `message` and a payload of its `ints`, as int32, and then `bytes` more, which all have the value `fill`. */
#include "remote/directory.h"
#include "stages/server/admission.h"
#include "stages/server/worker.h"
#include "tests/fuzz/fuzz.h"

enum { LAYERS = 3, WIDTH = 8, MOST_TOKENS = 12, MOST_PROMPT_ROWS = 2, ROOM = 3, MOST_PARCELS = 64 };

/* A message that cannot be read is left out, as link_receive does. Without `bytes`, the payload is `missing` long. */
static parcel *make_parcel(const json_t *spec, int64_t missing) {
    parcel *made = NEW(parcel);
    buffer bytes = {0};
    message_encode(json_object_get(spec, "message"), &bytes);
    message_decode(bytes.items, bytes.count, &made->message, &(error){0});
    bytes.count = 0;
    size_t index;
    const json_t *value;
    json_array_foreach (json_object_get(spec, "ints"), index, value)
        buffer_append(&bytes, &(int32_t){(int32_t)json_integer_value(value)}, sizeof(int32_t));
    const size_t size = json_object_get(spec, "bytes")
                            ? bytes.count + (size_t)fuzz_count(spec, "bytes", CALL_PIECE_BYTES)
                            : MAX(bytes.count, (size_t)missing);
    CHECK(zmq_msg_init_size(&made->payload, size) == 0);
    memset(zmq_msg_data(&made->payload), (int)fuzz_count(spec, "fill", 255), size);
    memcpy(zmq_msg_data(&made->payload), bytes.items, bytes.count);
    free(bytes.items);
    return made;
}

/* ---- A server: `family` chooses its model. A parcel also has its sender in `from`, and `wait`, the seconds before it;
 * after it, the server may `work` on a call, and the sender may `hang_up`. ---- */

typedef struct {
    model_architecture architecture;
    worker *worker;
} served_model;

static worker *worker_of(int64_t family) {
    static const char *const configs[] = {
        ("{'model_type': 'llama', 'vocab_size': 8, 'hidden_size': 8, 'intermediate_size': 8, 'num_hidden_layers': 3,"
         " 'num_attention_heads': 2, 'max_position_embeddings': 4, 'attention_dropout': 0.1}"),
        "{'model_type': 'gpt2', 'vocab_size': 8, 'n_embd': 8, 'n_layer': 3, 'n_head': 2, 'n_positions': 4}",
        "{'model_type': 'bloom', 'vocab_size': 8, 'hidden_size': 8, 'n_layer': 3, 'n_head': 2}"};
    static served_model models[COUNT(configs)];
    served_model *it = &models[family];
    if (it->worker)
        return it->worker;
    char *text = text_copy(configs[family]);
    for (char *quote; (quote = strchr(text, '\''));)
        *quote = '"';
    device *on;
    error err;
    CHECK(architecture_read(fuzz_write("call", "config.json", text, strlen(text)).text, &it->architecture, &err) &&
          device_open((device_settings){.table = "ref", .threads = 1}, &on, &err));
    free(text);
    const model_spec spec = {&it->architecture,
                             {.frozen = true},
                             {.savings.recomputed_layers = family == 2 ? ALL_LAYERS : 0, .served = {1, LAYERS}}};
    it->worker = worker_new(&spec, on, (ragged_capacity){MOST_TOKENS, MOST_TOKENS, .prompt_rows = MOST_PROMPT_ROWS},
                            (frozen_home){.type = DTYPE_F32});
    return it->worker;
}

static void check_reply(void *context, const link_caller *to, json_t *message, call_body body) {
    (void)context;
    CHECK(to->size == 1 && message_is(message, "answer") == (body.size > 0));
    CHECK(!message_is(message, "card") || card_read(message, &(server_card){0}, &(error){0}));
    CHECK(!message_is(message, "refusal") || *json_get_text(message, "cause"));
    json_decref(message);
}

static void check_warning(void *context, const char *text) {
    (void)context;
    CHECK(text_starts(text, "refused "));
}

static bool is_open(void *context, int connection) {
    (void)context;
    return connection > 0;
}

static json_t *describe_server(void *context, const char *endpoint) {
    (void)context;
    return json_build("{s[o]}", "servers", json_text(endpoint));
}

/* Nothing of a call may stay on the device. */
static void work(admission *server, worker *by) {
    call_slot *slot = queue_start_next(&server->queue);
    if (!slot)
        return;
    const int64_t used_bytes = by->tape.device->used_bytes;
    const call_body answer = call_body_new(call_answer_bytes(&slot->shape));
    const double flops = worker_answer(by, &slot->shape, slot->body.bytes, answer.bytes);
    CHECK(by->tape.device->used_bytes == used_bytes);
    queue_answer(slot, answer, flops);
}

static void call_in(admission *server, const json_t *spec, int from, double now) {
    const link_caller caller = {{(unsigned char)from}, 1};
    const call_slot *slot =
        queue_find(&server->queue, &caller, message_step(json_object_get(spec, "message")), SLOT_RECEIVING);
    parcel *got = make_parcel(spec, slot ? slot->body.size - slot->body.filled : 0);
    got->caller = caller;
    got->connection = from;
    admission_take_parcel(server, got, now);
    parcel_free(got);
}

void fuzz_call(const char *data, size_t size) {
    json_t *input = json_loadb(data, size, JSON_ALLOW_NUL, NULL);
    const json_t *parcels = json_object_get(input, "parcels");
    worker *by = worker_of(fuzz_count(input, "family", 2));
    const server_card card = {1, SERVER_SERVING, {1, LAYERS}, MOST_TOKENS, MOST_PROMPT_ROWS, .speed = 1, {"w"}};
    const call_shape largest = admission_largest_call(LAYERS - 1, WIDTH, MOST_TOKENS, MOST_PROMPT_ROWS);
    admission *server = NEW(admission);
    admission_init(server, (admission_io){NULL, check_reply, check_warning, is_open, describe_server}, card, &largest,
                   ROOM);
    double now = 1;
    for (size_t i = 0; i < MIN(json_array_size(parcels), (size_t)MOST_PARCELS); i++) {
        const json_t *spec = json_array_get(parcels, i);
        const int from = 1 + (int)fuzz_count(spec, "from", ROOM + 1);
        now += (double)fuzz_count(spec, "wait", 100);
        call_in(server, spec, from, now);
        if (json_get_flag(spec, "work"))
            work(server, by);
        if (json_get_flag(spec, "hang_up"))
            admission_take_incident(server, &(link_incident){LINK_CLOSED, .connection = from}, now);
        admission_tick(server, now);
    }
    for (int round = 1; round <= ROOM + 1; round++) { /* with time, every place comes free */
        work(server, by);
        admission_tick(server, now + 100 * round);
    }
    EACH (slot, &server->queue.slots)
        CHECK(slot->state == SLOT_FREE);
    free(server->queue.slots.items);
    free(server->unacked_replies.pending.items);
    free(server);
    json_decref(input);
}

/* ---- A client, which knows one server, always has asked for its card, and awaits the answer to `call` ---- */

typedef struct {
    directory servers;
    call_shape call;
    call_body answer;
} client;

static void unpack_answer(const client *self) {
    const call_shape *call = &self->call;
    float *sums = NEW_ARRAY(float, call->tokens * call->width);
    call_accumulate(self->answer.bytes, call->type, call->tokens * call->width, 1, sums);
    for (int64_t layer = 0; call->backward && call->prompt_rows && layer < layer_count(call->layers); layer++)
        call_accumulate(self->answer.bytes + call_tensor_bytes(call) + layer * call_prompt_bytes(call), call->type,
                        call->prompt_rows * call->width, 1, sums);
    free(sums);
}

static void on_parcel(void *context, known_server *from, parcel *got) {
    client *self = context;
    double flops = 0;
    const answer_progress progress = call_take_answer(&self->call, got, &self->answer, &flops);
    CHECK(flops >= 0);
    if (progress == ANSWER_UNDER_WAY)
        return;
    if (progress == ANSWER_WHOLE)
        unpack_answer(self);
    else
        directory_ban(&self->servers, from, "sent an answer of the wrong size");
    free(self->answer.bytes);
    self->answer = (call_body){0};
}

static bool suits(void *context, const server_card *card, error *err) {
    const client *self = context;
    fingerprint_of(self->servers.model, card->layers);
    return card_check_size(card, &self->call, err);
}

/* Whatever the card says, there is a route if and only if no layer is missing. */
static void use_cards(const directory *servers) {
    holder_list holders = directory_holders(servers, SERVER_SERVING);
    const route hops = route_plan(&holders, (layer_range){0, LAYERS}, MOST_TOKENS, false);
    char *gaps = route_gaps(&holders, LAYERS);
    CHECK(!gaps == (hops.count > 0) && layer_count(route_weakest(&holders, LAYERS, 2)) == 2);
    EACH (each, &servers->servers)
        CHECK((*each)->status != SERVER_PRESENT || ((*each)->card.id > 0 && (*each)->card.held >= 0));
    json_decref(directory_table(servers));
    free(gaps);
    free(hops.items);
    free(holders.items);
}

static void hear_server(const json_t *parcels, call_shape call) {
    const fingerprint alike = {json_build("{ss si}", "model_type", "llama", "hidden_size", WIDTH), -1, 1,
                               NEW_ARRAY(uint64_t, LAYERS)};
    client self = {.call = call};
    io_thread thread = {
        .context = &self, .wake_io = -1, .wake_main = -1, .records = json_array()}; /* it is never started */
    self.servers =
        (directory){.thread = &thread, .model = &alike, .layers = LAYERS, .suits = suits, .on_parcel = on_parcel};
    directory_add(&self.servers, "tcp://server:1", true);
    for (size_t i = 0; i < MIN(json_array_size(parcels), (size_t)MOST_PARCELS); i++) {
        parcel *got = make_parcel(json_array_get(parcels, i), self.answer.size - self.answer.filled);
        self.servers.servers.items[0]->card_is_pending = true;
        directory_receive(&self.servers, self.servers.servers.items[0], got);
        parcel_free(got);
        use_cards(&self.servers);
    }
    directory_clear(&self.servers);
    json_decref(thread.records);
    json_decref(alike.config);
    free(alike.layers);
    free(self.answer.bytes);
}

void fuzz_reply(const char *data, size_t size) {
    json_t *input = json_loadb(data, size, JSON_ALLOW_NUL, NULL);
    call_shape call;
    error err = {0};
    if (fuzz_accepted(call_read(json_object_get(input, "call"), &call, &err), &err) && call.layers.end <= LAYERS &&
        call.width <= WIDTH && call.tokens <= MOST_TOKENS)
        hear_server(json_object_get(input, "parcels"), call);
    json_decref(input);
}
