/* The NCCL plug-in's table. No call blocks, except `abort`. */
#pragma once

#include <stdint.h>

enum { NCCL_ID_BYTES = 128 };

typedef struct nccl_communicator nccl_communicator;

/* Each function that returns a text returns NULL, or the cause of its failure. */
typedef struct {
    int (*version)(void); /* 22809 for 2.28.9 */
    const char *(*make_id)(unsigned char *id);
    /* On the calling thread's current GPU. */
    const char *(*join)(const unsigned char *id, int rank, int ranks, nccl_communicator **out);
    /* In place, on a cudaStream_t. */
    const char *(*sum)(nccl_communicator *, float *data, int64_t count, void *stream);
    /* While *busy, the last call is still being set up, and no other may follow. */
    const char *(*poll)(nccl_communicator *, int *busy);
    const char *(*abort)(nccl_communicator *);
} nccl_library;
