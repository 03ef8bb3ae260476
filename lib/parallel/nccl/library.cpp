#include "parallel/nccl/library.h"

#include <nccl.h>

#include <cstdio>
#include <cstring>

namespace {

static_assert(sizeof(ncclUniqueId) == NCCL_ID_BYTES);

ncclComm_t native(nccl_communicator *communicator) {
    return reinterpret_cast<ncclComm_t>(communicator);
}

const char *cause_of(ncclResult_t status) {
    static char text[1024];
    if (status == ncclSuccess || status == ncclInProgress)
        return nullptr;
    snprintf(text, sizeof text, "%s %s", ncclGetErrorString(status), ncclGetLastError(nullptr));
    return text;
}

int version() {
    int number = 0;
    return ncclGetVersion(&number) == ncclSuccess ? number : 0;
}

const char *make_id(unsigned char *id) {
    ncclUniqueId made = {};
    const ncclResult_t status = ncclGetUniqueId(&made);
    memcpy(id, &made, sizeof made);
    return cause_of(status);
}

const char *join(const unsigned char *id, int rank, int ranks, nccl_communicator **out) {
    ncclUniqueId given;
    memcpy(&given, id, sizeof given);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return cause_of(ncclCommInitRankConfig(reinterpret_cast<ncclComm_t *>(out), ranks, given, rank, &config));
}

const char *queue(nccl_communicator *communicator, const nccl_call *call, void *on) {
    const ncclDataType_t types[] = {ncclFloat32, ncclBfloat16, ncclFloat16}, type = types[call->type];
    const size_t count = static_cast<size_t>(call->count);
    cudaStream_t stream = static_cast<cudaStream_t>(on);
    if (call->kind == NCCL_GATHER)
        return cause_of(ncclAllGather(call->from, call->to, count, type, native(communicator), stream));
    const auto sum = call->kind == NCCL_SUM ? ncclAllReduce : ncclReduceScatter;
    return cause_of(sum(call->from, call->to, count, type, ncclSum, native(communicator), stream));
}

const char *poll(nccl_communicator *communicator, int *busy) {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t status = ncclCommGetAsyncError(native(communicator), &state);
    *busy = state == ncclInProgress;
    return cause_of(status == ncclSuccess ? state : status);
}

const char *abort_all(nccl_communicator *communicator) {
    return cause_of(ncclCommAbort(native(communicator)));
}

} // namespace

extern "C" __attribute__((visibility("default")))
const nccl_library gradpipe_plugin = {version, make_id, join, queue, poll, abort_all};
