/* Stands in for the part of NCCL that the plug-in uses. See collectives.cpp. */
#pragma once

#include "cuda_runtime.h"

enum ncclResult_t { ncclSuccess, ncclInvalidArgument, ncclInvalidUsage, ncclInProgress };
enum ncclDataType_t { ncclFloat32, ncclBfloat16, ncclFloat16 };
enum ncclRedOp_t { ncclSum };

struct ncclUniqueId {
    char internal[128];
};

struct ncclConfig_t {
    int blocking;
};
#define NCCL_CONFIG_INITIALIZER \
    { 1 }

using ncclComm_t = struct runner_communicator *;

const char *ncclGetErrorString(ncclResult_t status);
const char *ncclGetLastError(ncclComm_t communicator);
ncclResult_t ncclGetVersion(int *version);
ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config);
ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *state);
ncclResult_t ncclCommAbort(ncclComm_t communicator);

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t,
                           cudaStream_t);
ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t,
                               cudaStream_t);
ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t, cudaStream_t);
