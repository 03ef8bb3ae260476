/* NCCL's collectives between host runners, through files in the folder HOST_RUNNER_NCCL. Like all queued work they run
 * as late as they may. They check what NCCL leaves undefined: device pointers, overlap only in place, the same calls on
 * all ranks, and no call while the last is in progress. An id that was made for the loopback cannot be joined from
 * another network namespace. */
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string>
#include <vector>

#include "nccl.h"

extern "C" {
#include "formats/dtype.h"
}

struct runner_communicator {
    std::string prefix;
    size_t rank, ranks;
    size_t calls;
    bool in_progress;
};

namespace {

enum class kind { sum, scatter, gather };

struct call {
    kind what;
    const char *from;
    char *to;
    size_t count;
    dtype type;
};

size_t part_bytes(const call &c) {
    return static_cast<size_t>(dtype_bytes(c.type, static_cast<int64_t>(c.count)));
}

/* Who can reach this process's sockets. */
std::string reach() {
    const char *interface = getenv("NCCL_SOCKET_IFNAME");
    struct stat network = {};
    stat("/proc/self/ns/net", &network);
    return interface && std::string(interface) == "lo" ? "-lo" + std::to_string(network.st_ino) : "-any";
}

std::string file_of(const runner_communicator &group, size_t number, size_t rank) {
    return group.prefix + "." + std::to_string(number) + "." + std::to_string(rank);
}

/* What each rank gave to this call. */
std::vector<std::string> exchange(const runner_communicator &group, const call &c) {
    const std::string own = file_of(group, group.calls, group.rank);
    const std::string header =
        std::to_string(static_cast<int>(c.what)) + " " + std::to_string(c.count) + " " + std::to_string(c.type) + "\n";
    const size_t bytes = part_bytes(c) * (c.what == kind::scatter ? group.ranks : 1);
    std::ofstream(own + ".new", std::ios::binary) << header << std::string(c.from, bytes);
    if (rename((own + ".new").c_str(), own.c_str()) != 0)
        host_runner::misuse("HOST_RUNNER_NCCL must name a folder");
    std::vector<std::string> given;
    for (size_t rank = 0; rank < group.ranks; rank++) {
        const std::string name = file_of(group, group.calls, rank);
        while (access(name.c_str(), F_OK) != 0)
            usleep(200);
        std::ifstream file(name, std::ios::binary);
        std::string text(header.size() + bytes, '\0');
        file.read(text.data(), static_cast<std::streamsize>(text.size()));
        if (text.compare(0, header.size(), header) != 0)
            host_runner::misuse("the ranks made different NCCL calls");
        given.push_back(text.substr(header.size()));
    }
    unlink(file_of(group, group.calls - 1, group.rank).c_str());
    return given;
}

void run(const runner_communicator &group, const call &c) {
    const std::vector<std::string> given = exchange(group, c);
    const int64_t count = static_cast<int64_t>(c.count);
    if (c.what == kind::gather) {
        for (size_t rank = 0; rank < group.ranks; rank++)
            given[rank].copy(c.to + rank * part_bytes(c), part_bytes(c));
        return;
    }
    std::vector<float> sum(c.count), term(c.count);
    for (const std::string &each : given) {
        dtype_widen(c.type, each.data() + (c.what == kind::scatter ? group.rank * part_bytes(c) : 0), term.data(),
                    count);
        for (size_t i = 0; i < c.count; i++)
            sum[i] += term[i];
    }
    dtype_narrow(c.type, sum.data(), c.to, count);
}

ncclResult_t queue(kind what, const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t group,
                   cudaStream_t stream) {
    const call c = {what, static_cast<const char *>(from), static_cast<char *>(to), count,
                    type == ncclFloat32    ? DTYPE_F32
                    : type == ncclBfloat16 ? DTYPE_BF16
                                           : DTYPE_F16};
    const size_t bytes = part_bytes(c), own = group->rank * bytes;
    const size_t from_bytes = bytes * (what == kind::scatter ? group->ranks : 1),
                 to_bytes = bytes * (what == kind::gather ? group->ranks : 1);
    const bool apart = c.from + from_bytes <= c.to || c.to + to_bytes <= c.from;
    const bool in_place = c.from + (what == kind::scatter ? own : 0) == c.to + (what == kind::gather ? own : 0);
    if (!host_runner::is_device_memory(from, from_bytes) || !host_runner::is_device_memory(to, to_bytes) ||
        !(apart || in_place))
        return ncclInvalidArgument;
    if (group->in_progress)
        return ncclInvalidUsage;
    group->in_progress = group->calls++ == 0;
    host_runner::enqueue(stream, [now = *group, c] { run(now, c); });
    return group->in_progress ? ncclInProgress : ncclSuccess;
}

} // namespace

const char *ncclGetErrorString(ncclResult_t status) {
    static const char *const texts[] = {"no error", "invalid argument", "invalid usage", "in progress"};
    return texts[status];
}

const char *ncclGetLastError(ncclComm_t) {
    return "(the host runner's stand-in)";
}

ncclResult_t ncclGetVersion(int *version) {
    *version = 0;
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    static int made;
    snprintf(id->internal, sizeof id->internal, "nccl-%d-%d%s", static_cast<int>(getpid()), made++, reach().c_str());
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *out, int ranks, ncclUniqueId id, int rank, ncclConfig_t *config) {
    const char *folder = getenv("HOST_RUNNER_NCCL");
    if (!folder || config->blocking || rank < 0 || rank >= ranks || reach() != strrchr(id.internal, '-'))
        return ncclInvalidArgument;
    *out = new runner_communicator{std::string(folder) + "/" + id.internal, static_cast<size_t>(rank),
                                   static_cast<size_t>(ranks), 0, true};
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t *state) {
    *state = communicator->in_progress ? ncclInProgress : ncclSuccess;
    communicator->in_progress = false;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
    delete communicator;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t, ncclComm_t group,
                           cudaStream_t stream) {
    return queue(kind::sum, from, to, count, type, group, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t,
                               ncclComm_t group, cudaStream_t stream) {
    return queue(kind::scatter, from, to, count, type, group, stream);
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t group,
                           cudaStream_t stream) {
    return queue(kind::gather, from, to, count, type, group, stream);
}
