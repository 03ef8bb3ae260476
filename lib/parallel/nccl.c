#include "parallel/nccl.h"

#include <nettle/base16.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "compute/nvidia/nvidia_libraries.h"
#include "compute/plugin.h"

static const nccl_library *library;

struct nccl_group {
    device *on;
    nccl_settings settings;
    nccl_communicator *communicator;
};

bool nccl_suits(const device *on) {
    return text_equal(on->traits.name, "cuda");
}

bool nccl_find(figure *version, error *err) {
    if (!plugin_load("nccl", (const void **)&library, err))
        return false;
    const nvidia_version found = nvidia_version_of((size_t)library->version());
    snprintf(version->text, sizeof version->text, "%d.%d.%d", found.major, found.minor, found.patch);
    return true;
}

void nccl_keep_to_loopback(void) {
    setenv("NCCL_SOCKET_IFNAME", "lo", 0);
}

/* NCCL takes its settings from the environment. The user's values are kept, except those that we depend on. */
nccl_group *nccl_new(device *on, nccl_settings settings) {
    CHECK(library && on->gpu);
    unsetenv("NCCL_COMM_BLOCKING");
    if (!on->settings.may_vary) /* a switch that sums does so in no fixed order */
        setenv("NCCL_ALGO", "Ring", 0);
    if (settings.shares_gpu) {            /* NCCL refuses that, unless the ranks seem to be on different hosts */
        char machine[64] = "", host[128]; /* one name for all of this process's groups */
        gethostname(machine, sizeof machine - 1);
        snprintf(host, sizeof host, "gradpipe-%s-%d", machine, (int)getpid());
        setenv("NCCL_HOSTID", host, 1);
        setenv("NCCL_IB_DISABLE", "1", 0);
    }
    nccl_group *self = NEW(nccl_group);
    *self = (nccl_group){on, settings, NULL};
    return self;
}

static bool give_up(nccl_group *self, const char *doing, const char *cause, error *err) {
    error_set(err, ERR_SYSTEM,
              "NCCL failed while %s: %s; trainer.reduce = host does without it, and NCCL_DEBUG=INFO shows more", doing,
              cause);
    if (self->communicator)
        library->abort(self->communicator); /* the first cause is the one to report */
    self->communicator = NULL;
    return false;
}

/* Waits until NCCL has queued the last call, and until the mark `done`, if any, has been passed. */
static bool await(nccl_group *self, stream_mark *done, const char *doing, error *err) {
    const double start = clock_seconds();
    for (;;) {
        int busy;
        const char *cause = library->poll(self->communicator, &busy);
        if (cause)
            return give_up(self, doing, cause, err);
        if (!busy && (!done || device_mark_passed(self->on, done, false)))
            return true;
        double waited = clock_seconds() - start;
        if (waited > self->settings.patience_seconds)
            return give_up(self, doing, "another rank did not answer in time", err);
        self->settings.attend(self->settings.context);
        usleep((useconds_t)MIN(20 + waited * 1e4, 10000)); /* oversleeps by a hundredth at most */
    }
}

bool nccl_make_id(nccl_group *self, nccl_id *out, error *err) {
    unsigned char bytes[NCCL_ID_BYTES];
    const char *cause = library->make_id(bytes);
    *out = (nccl_id){0};
    base16_encode_update(out->text, sizeof bytes, bytes);
    return !cause || give_up(self, "making the group's id", cause, err);
}

bool nccl_join(nccl_group *self, const char *id, error *err) {
    const char *doing = "joining the group";
    unsigned char bytes[NCCL_ID_BYTES];
    struct base16_decode_ctx decoder;
    size_t size;
    base16_decode_init(&decoder);
    if (!id || strlen(id) != BASE16_ENCODE_LENGTH(sizeof bytes) ||
        !base16_decode_update(&decoder, &size, bytes, strlen(id), id) || size != sizeof bytes)
        return give_up(self, doing, "the id that the averager handed out is malformed", err);
    const char *cause = library->join(bytes, self->settings.rank, self->settings.ranks, &self->communicator);
    return cause ? give_up(self, doing, cause, err) : await(self, NULL, doing, err);
}

bool nccl_queue(nccl_group *self, device_stream stream, const nccl_call *call, error *err) {
    const char *doing = call->kind == NCCL_GATHER ? "starting a gather" : "starting a sum";
    const char *cause = library->queue(self->communicator, call, self->on->gpu->native_stream(self->on, stream));
    return cause ? give_up(self, doing, cause, err) : await(self, NULL, doing, err);
}

bool nccl_all_reduce(nccl_group *self, float *data, int64_t count, error *err) {
    device_order(self->on, STREAM_MAIN, STREAM_REDUCE);
    return nccl_queue(self, STREAM_REDUCE, &(nccl_call){NCCL_SUM, DTYPE_F32, data, data, count}, err);
}

bool nccl_wait(nccl_group *self, error *err) {
    stream_mark *done = device_mark(self->on, STREAM_REDUCE);
    bool ok = await(self, done, "summing the gradients", err);
    device_mark_release(self->on, done);
    return ok;
}

/* With nothing under way an abort loses nothing, and unlike a clean end it waits for no other rank. */
bool nccl_free(nccl_group *self, error *err) {
    const char *cause = self->communicator ? library->abort(self->communicator) : NULL;
    free(self);
    return !cause || fail(err, ERR_SYSTEM, "NCCL failed while leaving the group: %s", cause);
}
