#include "wire/heartbeat.h"

#include <poll.h>
#include <pthread.h>
#include <sys/resource.h>

#include "base/clock.h"
#include "base/pulse.h"

static int interval_ms;

static json_t *queue_depths(const stage *owner) {
    json_t *depths = json_object();
    for (int i = 0; owner->spec->ports[i].type; i++) {
        const port *each = &owner->ports[i];
        for (int peer = 0; !each->socket && peer < each->peer_count; peer++)
            json_object_set_new(depths, each->peers[peer].name, json_integer(each->peers[peer].queued));
    }
    return depths;
}

/* Libraries have no pulse. But touching new memory is progress, and before go so is any work. */
static bool kernel_sees_progress(const stage *owner) {
    static long last_faults;
    static double last_seconds;
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    const long faults = usage.ru_minflt + usage.ru_majflt;
    const double seconds = clock_read(CLOCK_PROCESS_CPUTIME_ID);
    const bool moved = faults - last_faults > 16 || (!owner->going && seconds - last_seconds > 0.005);
    last_faults = faults;
    last_seconds = seconds;
    return moved;
}

static void *beat(void *context) {
    stage *owner = context;
    for (;;) {
        if (poll(&(struct pollfd){.fd = LIFELINE_DESCRIPTOR, .events = POLLRDHUP}, 1, interval_ms) > 0)
            die("the supervisor is gone");
        const bool pulsed = pulse_take(), moved = kernel_sees_progress(owner) || pulsed;
        const char *peer = owner->waits_for;
        if (!moved && !peer && !owner->asleep)
            continue;
        json_t *fields = json_build("{sb so}", "idle", !moved, "queues", queue_depths(owner));
        if (peer)
            json_object_update_new(
                fields, json_build("{ss sf}", "waits_for", peer, "waited", clock_seconds() - owner->wait_start));
        stage_tell(owner, message_new("alive", owner->progress_step, fields));
    }
    return NULL;
}

void heartbeat_start(stage *owner, double interval_seconds) {
    interval_ms = interval_seconds > 0 ? MAX((int)(MIN(interval_seconds, 60) * 1000), 1) : 1000;
    pthread_t thread;
    if (pthread_create(&thread, NULL, beat, owner) != 0)
        die("cannot start the heartbeat's thread");
}
