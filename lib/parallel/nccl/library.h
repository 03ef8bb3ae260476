/* The NCCL plug-in's table. No call blocks, except `abort`. */
#pragma once

#include "formats/dtype.h"

enum { NCCL_ID_BYTES = 128 };

typedef struct nccl_communicator nccl_communicator;

typedef enum { NCCL_SUM, NCCL_GATHER, NCCL_SCATTER_SUMS } nccl_kind;

/* A gather's `to` and a scatter's `from` hold `count` elements for each rank. */
typedef struct {
    nccl_kind kind;
    dtype type;
    const void *from;
    void *to;
    int64_t count;
} nccl_call;

/* Each function that returns a text returns NULL, or the cause of its failure. */
typedef struct {
    int (*version)(void); /* 22809 for 2.28.9 */
    const char *(*make_id)(unsigned char *id);
    /* On the calling thread's current GPU. */
    const char *(*join)(const unsigned char *id, int rank, int ranks, nccl_communicator **out);
    /* On a cudaStream_t. */
    const char *(*queue)(nccl_communicator *, const nccl_call *, void *stream);
    /* While *busy, the last call is still being set up, and no other may follow. */
    const char *(*poll)(nccl_communicator *, int *busy);
    const char *(*abort)(nccl_communicator *);
} nccl_library;
