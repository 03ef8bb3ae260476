/* gradpipe-server: some frozen layers of a model, forward and backward, for trainers elsewhere. */
#include <sched.h>

#include "base/clock.h"
#include "base/hash.h"
#include "compute/choice.h"
#include "formats/run/origin.h"
#include "hub/hub.h"
#include "served_model.h"
#include "transport.h"
#include "wire/events.h"

static const double PEERS_SECONDS = 10, REPORT_SECONDS = 60, WAIT_SECONDS = 0.5;

typedef struct {
    int64_t calls, tokens;
    double start_time, busy_seconds;
} served_tally;

typedef struct {
    stage *stage;
    server_settings settings;
    link_key key;
    served_model model;
    layer_range served; /* once they are chosen */
    device *device;
    int cores; /* the threads that the device was opened with */
    transport transport;
    worker *worker;
    int64_t calls;
    served_tally tally; /* since the last `served` record */
} server;

static server self;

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

/* Equal for the servers that compute on the same cores of the same machine; 0 on a GPU. */
static int64_t hash_cores(void) {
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
                                       .model = &self.model.fingerprint,
                                       .layers = self.model.architecture.layers,
                                       .largest = served_model_largest_call(&self.model),
                                       .queue_slots = settings->queue};
    const server_card card = {.state = settings->chooses ? SERVER_CHOOSING : SERVER_LOADING,
                              settings->chooses ? (layer_range){0} : settings->span,
                              settings->max_tokens,
                              settings->max_prompt_len,
                              self.device->settings.precision,
                              .cores = hash_cores()};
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

static void announce(double speed) {
    const device_settings *on = &self.device->settings;
    const layer_range layers = self.served;
    event_send(self.stage, "serving",
               json_build("{ss ss sI ss ss sf}", "endpoint", self.settings.announce, "layers", layers_text(layers).text,
                          "model_layers", self.model.architecture.layers, "kernels", on->table, "precision",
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

/* A client repeats an interrupted call on another server, so a server can stop without finishing its queue. */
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
    hub_join(owner);
    origin_join(owner);
    if (!served_model_open(&self.model, settings, err) ||
        !served_model_check_fit(&self.model, self.device, &bytes, err))
        return false;
    warn_if_out_of_reach();
    if (stage_command_is(owner, "check")) /* no go follows */
        stage_ready(owner, json_build("{sI sI sI sI}", "layers", layer_count(settings->span), "model_layers",
                                      self.model.architecture.layers, "device_bytes", bytes, "host_bytes",
                                      served_model_queue_bytes(&self.model)));
    if (!open_transport(err))
        return false;
    self.served = settings->chooses ? choose_layers() : settings->span;
    stage_progress(owner, 0, "loading layers %s", layers_text(self.served).text);
    if (!served_model_load(&self.model, self.device, self.served, &self.worker, err))
        return false;
    const double speed = settings->speed == OPTION_UNSET ? worker_measure_speed(self.worker) : (double)settings->speed;
    stage_resolve(owner, "run.device", "%s", self.device->traits.name);
    stage_resolve(owner, "precision", "%s", precision_name(self.device->settings.precision));
    stage_ready(owner, NULL);
    transport_begin_serving(&self.transport, speed, fingerprint_of(&self.model.fingerprint, self.served));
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
