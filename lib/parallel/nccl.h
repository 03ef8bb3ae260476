/* Collectives of a fixed group of GPUs. Every wait has a deadline and watches for errors, and a failure
 * aborts the group first, since a dead rank would otherwise leave a kernel spinning for ever. */
#pragma once

#include "base/text.h"
#include "compute/device.h"
#include "parallel/nccl/library.h"

typedef struct nccl_group nccl_group;

/* Whether the device is of the kind that NCCL connects, or plans for one. */
bool nccl_suits(const device *on);
/* Loads the library, and gives its version. */
bool nccl_find(figure *version, error *err);

/* For a run whose processes all share this machine's loopback, before the first group: NCCL's sockets are not
 * encrypted. It chooses its interface once for the process, and by itself takes one that other hosts can reach. */
void nccl_keep_to_loopback(void);

/* In hexadecimal. One rank makes it, and all need it to join. */
typedef struct {
    char text[2 * NCCL_ID_BYTES + 1];
} nccl_id;

typedef struct {
    int rank, ranks;
    bool shares_gpu;
    double patience_seconds;
    void (*attend)(void *context); /* called again and again during a wait */
    void *context;
} nccl_settings;

nccl_group *nccl_new(device *on, nccl_settings settings);
bool nccl_make_id(nccl_group *self, nccl_id *out, error *err);
bool nccl_join(nccl_group *self, const char *id, error *err);

/* All ranks make the same calls in the same order. */
bool nccl_queue(nccl_group *self, device_stream stream, const nccl_call *call, error *err);
/* Queues an all-reduce in place on STREAM_REDUCE, after all that STREAM_MAIN has been given. */
bool nccl_all_reduce(nccl_group *self, float *data, int64_t count, error *err);
/* Waits for all that STREAM_REDUCE has been given. */
bool nccl_wait(nccl_group *self, error *err);

/* Call it once no rank has a collective under way. */
bool nccl_free(nccl_group *self, error *err);
