/* gradpipe-server: some frozen layers of a model, forward and backward, for trainers elsewhere. */
#include <sched.h>

#include "base/clock.h"
#include "base/hash.h"
#include "compute/choice.h"
#include "formats/run/origin.h"
#include "hub/hub.h"
#include "settings.h"
#include "transport.h"
#include "wire/events.h"
#include "worker.h"

static const double PEERS_SECONDS = 10, REPORT_SECONDS = 60, WAIT_SECONDS = 0.5;

typedef struct {
    int64_t calls, tokens;
    double start_time, busy_seconds;
} served_tally;

typedef struct {
    stage *stage;
    server_settings settings;
    link_key key;
    model_source source;
    model_architecture architecture;
    layer_range served; /* once they are chosen */
    fingerprint fingerprint;
    device *device;
    int cores; /* the threads that the device was opened with */
    dtype frozen_type;
    transport transport;
    worker *worker;
    int64_t calls;
    served_tally tally; /* since the last record of it */
} server;

static server self;

static ragged_capacity capacity(void) {
    return (ragged_capacity){self.settings.max_tokens, self.settings.max_tokens,
                             .prompt_rows = self.settings.max_prompt_len};
}

static model_spec spec_for(layer_range layers) {
    return (model_spec){&self.architecture,
                        model_source_tuning(&self.source),
                        {.recomputes = self.settings.recompute, .served = layers}};
}

static bool read_model(error *err) {
    const model_architecture *architecture = &self.architecture;
    hub_join(self.stage);
    origin_join(self.stage);
    if (!model_source_open(self.settings.model, NULL, true, &self.source, &self.architecture, err))
        return blame(err, "run.model");
    if (architecture->input != INPUT_TOKENS)
        return fail_key(err, "run.model", "is a %s, and only language models are served", architecture->family->type);
    if (*self.source.adapter_folder.text)
        return fail_key(err, "run.model", "is an adapter; serve its base, %s", self.source.base_name.text);
    if (self.settings.span.end > architecture->layers)
        return fail_key(err, "blocks", "is %s, and the model has %" PRId64 " layers", self.settings.blocks,
                        architecture->layers);
    self.frozen_type = model_source_type(&self.source);
    return fingerprint_sample(architecture, &self.source, self.settings.seed, &self.fingerprint, err) ||
           blame(err, "run.model");
}

static call_shape largest_call(void) {
    const server_settings *settings = &self.settings;
    return admission_largest_call(layer_count(settings->span), self.architecture.width, settings->max_tokens,
                                  settings->max_prompt_len);
}

static int64_t host_bytes(void) {
    const call_shape largest = largest_call();
    return admission_plan_bytes(&largest, self.settings.queue);
}

/* All layers are of one size, so it does not matter which it will take. */
static bool check_fit(int64_t *bytes, error *err) {
    device *on = self.device;
    if (!model_check_device(&self.architecture, on, err))
        return blame(err, "run.device");
    const device_room room = device_find_room(on);
    const model_spec spec = spec_for(self.settings.span);
    *bytes = worker_plan_bytes(&spec, on->settings, capacity(), self.frozen_type);
    if (*bytes > room.bytes)
        return fail_key(
            err, "blocks", "%" PRId64 " layers need %s, and %s has %s; take fewer, or lower server.max_tokens%s",
            layer_count(self.settings.span), figure_bytes(*bytes).text, room.holder, figure_bytes(room.bytes).text,
            self.settings.recompute ? "" : ", or set server.recompute = true");
    const int64_t left = memory_total_bytes() - (on->traits.has_own_memory ? 0 : *bytes);
    return host_bytes() <= left ||
           fail_key(err, "queue",
                    "%" PRId64 " calls and their answers need %s, and this machine has %s for them; "
                    "lower it, or server.max_tokens",
                    self.settings.queue, figure_bytes(host_bytes()).text, figure_bytes(left).text);
}

static bool is_loopback(const char *endpoint) {
    return text_starts(endpoint, "tcp://127.") || text_starts(endpoint, "tcp://localhost:");
}

static void warn_if_out_of_reach(void) {
    bool has_distant_peer = false;
    EACH (peer, &self.settings.peers)
        has_distant_peer |= !is_loopback(*peer);
    if (has_distant_peer && is_loopback(self.settings.announce))
        event_warn(self.stage, "other machines cannot dial %s; set server.listen to an address that they reach",
                   self.settings.announce);
}

static int64_t name_of_cores(void) {
    buffer boot = {0};
    cpu_set_t cores = {0};
    const bool is_known = file_read("/proc/sys/kernel/random/boot_id", &boot, &(error){0}) &&
                          sched_getaffinity(0, sizeof cores, &cores) == 0;
    const uint64_t name = hash_bytes(hash_bytes(0, boot.items, boot.count), &cores, sizeof cores);
    free(boot.items);
    return is_known && !self.device->traits.has_streams ? (int64_t)(name >> 12) : 0;
}

/* Threads that outnumber the cores wait for each other, and servers come and go. Buffers are sized for all cores. */
static void share_cores(void) {
    if (self.settings.threads == OPTION_UNSET)
        self.device->settings.threads = MAX(self.cores / transport_count_sharers(&self.transport), 1);
}

static bool open_transport(error *err) {
    const server_settings *settings = &self.settings;
    const transport_settings wanted = {.key = &self.key,
                                       .listen = settings->listen,
                                       .announce = settings->announce,
                                       .peers = &settings->peers,
                                       .model = &self.fingerprint,
                                       .layers = self.architecture.layers,
                                       .largest = largest_call(),
                                       .queue_slots = settings->queue};
    const server_card card = {.state = settings->chooses ? SERVER_CHOOSING : SERVER_LOADING,
                              settings->chooses ? (layer_range){0} : settings->span,
                              settings->max_tokens,
                              settings->max_prompt_len,
                              self.device->settings.precision,
                              .cores = name_of_cores()};
    return transport_open(&self.transport, self.stage, &wanted, card, err);
}

static layer_range choose_layers(void) {
    const double deadline = clock_seconds() + PEERS_SECONDS;
    bool alone = true;
    EACH (peer, &self.settings.peers)
        alone &= text_equal(*peer, self.settings.announce);
    for (;; io_thread_wait(&self.transport.thread, IO_THREAD_TICK_SECONDS)) {
        stage_progress(self.stage, 0, "asking the other servers which layers they have");
        const layer_range chosen = transport_try_to_choose(&self.transport, layer_count(self.settings.span),
                                                           alone || clock_seconds() > deadline);
        if (chosen.end)
            return chosen;
    }
}

static bool load(error *err) {
    const layer_range layers = self.served;
    stage_progress(self.stage, 0, "loading layers %s", layers_text(layers).text);
    const model_spec spec = spec_for(layers);
    self.worker = worker_new(&spec, self.device, capacity(), self.frozen_type);
    return (model_start(self.worker->model, &self.source, self.settings.seed, err) &&
            fingerprint_hash(&self.fingerprint, &self.architecture, &self.source, layers, err)) ||
           blame(err, "run.model");
}

static void announce(double speed) {
    const device_settings *on = &self.device->settings;
    const layer_range layers = self.served;
    event_send(self.stage, "serving",
               json_build("{ss ss sI ss ss sf}", "endpoint", self.settings.announce, "layers", layers_text(layers).text,
                          "model_layers", self.architecture.layers, "kernels", on->table, "precision",
                          precision_name(on->precision), "tokens_per_second", speed / (double)layer_count(layers)));
}

static void report(void) {
    const served_tally *tally = &self.tally;
    const double now = clock_seconds();
    const int64_t refusals = transport_take_refusals(&self.transport);
    if (tally->calls || refusals)
        event_send(self.stage, "served",
                   json_build("{si sf sI sI sI sf sI sI}", "threads", self.device->settings.threads, "seconds",
                              now - tally->start_time, "calls", tally->calls, "tokens", tally->tokens, "refusals",
                              refusals, "busy_seconds", tally->busy_seconds, "device_bytes", self.device->peak_bytes,
                              "host_bytes", memory_resident_bytes()));
    self.tally = (served_tally){.start_time = now};
}

static void answer(call_slot *slot) {
    const double start = clock_seconds();
    const call_body body = call_body_new(call_answer_bytes(&slot->shape));
    share_cores();
    const double flops = worker_answer(self.worker, &slot->shape, slot->body.bytes, body.bytes);
    self.calls++;
    self.tally.calls++;
    self.tally.tokens += slot->shape.tokens;
    self.tally.busy_seconds += clock_seconds() - start;
    transport_answer(&self.transport, slot, body, flops);
    for (char *notice; (notice = device_take_notice(self.device)); free(notice))
        event_warn(self.stage, "%s", notice);
}

/* A client does a call that was cut short again elsewhere, so there is nothing to wind down. */
static void serve(void) {
    stage *owner = self.stage;
    self.tally.start_time = clock_seconds();
    while (!owner->stop_requested && !owner->finishing) {
        call_slot *slot = transport_take_call(&self.transport);
        if (slot)
            answer(slot);
        stage_progress(owner, 0, "serving layers %s; %s calls so far", layers_text(self.served).text,
                       figure_count(self.calls).text);
        if (clock_seconds() >= self.tally.start_time + REPORT_SECONDS)
            report();
        io_thread_wait(&self.transport.thread, slot ? 0 : WAIT_SECONDS);
    }
    report();
    if (owner->finishing)
        return;
    event_send_once(owner, "stopped", json_build("{si}", "step", 0), EVENT_LAST);
    events_flush(owner, -1);
    stage_tell(owner, message_new("end", 0, json_build("{ss}", "outcome", "stopped")));
}

static bool run(stage *owner, error *err) {
    const server_settings *settings = &self.settings;
    int64_t bytes;
    self.stage = owner;
    if (!link_key_read(path_expand(settings->key).text, &self.key, err))
        return blame(err, "run.key");
    if (!device_open_chosen(settings->device, settings->precision, (int)settings->threads, &self.device, err))
        return blame(err, "run.device");
    self.cores = self.device->settings.threads;
    if (!read_model(err) || !check_fit(&bytes, err))
        return false;
    warn_if_out_of_reach();
    if (stage_command_is(owner, "check")) /* no go follows */
        stage_ready(owner, json_build("{sI sI sI sI}", "layers", layer_count(settings->span), "model_layers",
                                      self.architecture.layers, "device_bytes", bytes, "host_bytes", host_bytes()));
    if (!open_transport(err))
        return false;
    self.served = settings->chooses ? choose_layers() : settings->span;
    if (!load(err))
        return false;
    const double speed = settings->speed == OPTION_UNSET ? worker_measure_speed(self.worker) : (double)settings->speed;
    stage_resolve(owner, "run.device", "%s", self.device->traits.name);
    stage_resolve(owner, "precision", "%s", precision_name(self.device->settings.precision));
    stage_ready(owner, NULL);
    transport_begin_serving(&self.transport, speed, fingerprint_of(&self.fingerprint, self.served));
    announce(speed);
    serve();
    return true;
}

static bool check(int64_t *processes, error *err) {
    (void)processes;
    return server_check(&self.settings, err);
}

int main(int argc, char **argv) {
    const stage_spec spec = {
        .name = "server",
        .summary = "Serves some frozen layers of a model, forward and backward, to trainers that have `remote` set.",
        .options = (const option_group[]){{server_options, &self.settings}, {0}},
        .ports = (const port_spec[]){EVENTS_PORT, {0}},
        .commands = "run|check",
        .check = check,
        .run = run,
    };
    return stage_main(argc, argv, &spec);
}
