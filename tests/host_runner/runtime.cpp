/* Memory, streams, events and graphs. Work is done as late as the rules allow, when something waits for it, so a
 * missing wait gives a wrong result. Device memory is readable only while that work runs. Events count work, not
 * time, so the shares in a profile are the same in every run.
 *
 * HOST_RUNNER_GPUS, _BYTES, _MAJOR and _MULTIPROCESSORS set how many devices there seem to be, and what they are like.
 * With HOST_RUNNER_LOG, each wait for a whole stream and each graph launch adds a line to standard error. With
 * HOST_RUNNER_LOG_MEMORY, each allocation does. */
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

#include "cuda_runtime.h"

using work = std::function<void()>;

struct runner_graph {
    std::vector<work> steps;
};

struct runner_stream {
    std::deque<work> waiting;
    size_t done = 0;
    runner_graph *recording = nullptr;
};

struct runner_event {
    bool timed;
    runner_stream *stream = nullptr;
    size_t place = 0;
    int queries = 0;
    std::shared_ptr<double> milliseconds;
};

namespace {

constexpr size_t ARENA_BYTES = size_t(16) << 30, PAGE = 2 << 20, GAP = 256;

std::recursive_mutex lock;
#define LOCKED std::lock_guard<std::recursive_mutex> held(lock)

using ranges = std::map<const char *, size_t>;
ranges blocks, pinned;
std::set<runner_stream *> streams;
std::map<const void *, size_t> shared_limits;
char *arena;
size_t arena_used, allocated;
int open_depth;
unsigned long works_done;

size_t setting(const char *name, size_t fallback) {
    return getenv(name) ? strtoull(getenv(name), nullptr, 10) : fallback;
}

size_t capacity() {
    return setting("HOST_RUNNER_BYTES", size_t(4) << 30);
}

int major() {
    return static_cast<int>(setting("HOST_RUNNER_MAJOR", 9));
}

int minor() {
    return static_cast<int>(setting("HOST_RUNNER_MINOR", 0));
}

/* As on Turing, on the data centre's later cards, or on GeForce's. */
size_t most_shared_bytes() {
    return (major() == 7 ? 64 : major() == 9 || major() == 10 ? 227 : 99) << 10;
}

void log(const char *what) {
    if (getenv("HOST_RUNNER_LOG"))
        fprintf(stderr, "host runner: %s\n", what);
}

/* On huge pages, whose rights change far faster. */
char *new_arena() {
    void *start = mmap(nullptr, ARENA_BYTES + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        host_runner::misuse("there is no address space for the device's memory");
    madvise(start, ARENA_BYTES + PAGE, MADV_HUGEPAGE);
    return static_cast<char *>(start) + (PAGE - reinterpret_cast<uintptr_t>(start) % PAGE) % PAGE;
}

struct opened_memory {
    static void protect(int rights) {
        if (arena && mprotect(arena, (arena_used + PAGE - 1) / PAGE * PAGE, rights) != 0)
            host_runner::misuse("mprotect failed");
    }

    opened_memory() {
        if (open_depth++ == 0)
            protect(PROT_READ | PROT_WRITE);
    }

    ~opened_memory() {
        if (--open_depth == 0)
            protect(PROT_NONE);
    }
};

/* How many of the bytes lie in the range that holds the first. */
size_t covered(const ranges &among, const void *start, size_t bytes) {
    const char *first = static_cast<const char *>(start);
    auto after = among.upper_bound(first);
    if (after == among.begin())
        return 0;
    const char *end = std::prev(after)->first + std::prev(after)->second;
    return first < end ? std::min(bytes, static_cast<size_t>(end - first)) : 0;
}

void run_until(runner_stream *stream, size_t place) {
    if (!stream || stream->done >= place)
        return;
    const opened_memory opened;
    while (stream->done < place) {
        const work next = std::move(stream->waiting.front());
        stream->waiting.pop_front();
        stream->done++;
        works_done++;
        next();
    }
}

cudaError_t finish(runner_stream *stream) {
    if (stream->recording)
        return cudaErrorStreamCaptureUnsupported;
    run_until(stream, stream->done + stream->waiting.size());
    return cudaSuccess;
}

} // namespace

void host_runner::enqueue(cudaStream_t stream, work next) {
    LOCKED;
    if (stream->recording)
        stream->recording->steps.push_back(std::move(next));
    else
        stream->waiting.push_back(std::move(next));
}

bool host_runner::is_device_memory(const void *start, size_t bytes) {
    LOCKED;
    return covered(blocks, start, bytes) == bytes;
}

cudaError_t host_runner::allow_shared_bytes(const void *kernel, int bytes) {
    LOCKED;
    shared_limits[kernel] = static_cast<size_t>(bytes);
    return static_cast<size_t>(bytes) <= most_shared_bytes() ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t host_runner::launch(const cudaLaunchConfig_t &config, const void *kernel, const work &thread) {
    LOCKED;
    const dim3 grid = config.gridDim, block = config.blockDim;
    const unsigned threads = block.x * block.y * block.z;
    if (!threads || threads > 1024 || !grid.x || !grid.y || !grid.z || grid.y > 65535 || grid.z > 65535 ||
        config.dynamicSmemBytes > shared_limits.try_emplace(kernel, 48 << 10).first->second)
        return cudaErrorInvalidValue;
    enqueue(config.stream, [=, turing = major() == 7] {
        is_turing = turing;
        run_grid(grid, block, config.dynamicSmemBytes, thread);
    });
    return cudaSuccess;
}

/* ---- The device ---- */

const char *cudaGetErrorString(cudaError_t status) {
    static const char *const texts[] = {"no error",
                                        "invalid argument",
                                        "out of memory",
                                        "no driver",
                                        "no device",
                                        "not ready",
                                        "not allowed while a graph is recorded"};
    return texts[status];
}

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    return cudaDriverGetVersion(version);
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = static_cast<int>(setting("HOST_RUNNER_GPUS", 1));
    return *count ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int ordinal) {
    return static_cast<size_t>(ordinal) < setting("HOST_RUNNER_GPUS", 1) ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int ordinal) {
    *properties = {"host runner (not a GPU)", major(), minor(), most_shared_bytes(),
                   static_cast<int>(setting("HOST_RUNNER_MULTIPROCESSORS", 2))};
    return cudaSetDevice(ordinal);
}

cudaError_t cudaSetDeviceFlags(unsigned) {
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    LOCKED;
    for (runner_stream *stream : streams)
        if (finish(stream) != cudaSuccess)
            return cudaErrorStreamCaptureUnsupported;
    return cudaSuccess;
}

/* ---- Memory ---- */

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total_bytes) {
    LOCKED;
    *total_bytes = capacity();
    *free_bytes = capacity() - allocated;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **block, size_t bytes) {
    LOCKED;
    const size_t taken = (bytes + 2 * GAP - 1) / GAP * GAP;
    if (!arena)
        arena = new_arena();
    if (allocated + bytes > capacity() || arena_used + taken > ARENA_BYTES)
        return cudaErrorMemoryAllocation;
    char *start = arena + arena_used;
    arena_used += taken;
    allocated += blocks[start] = bytes;
    if (setting("HOST_RUNNER_LOG_MEMORY", 0))
        fprintf(stderr, "host runner: %zu bytes are allocated\n", allocated);
    const opened_memory opened;
    memset(start, -1, std::min<size_t>(bytes, 1 << 20)); /* NaN in every type */
    ASAN_POISON_MEMORY_REGION(start + bytes, taken - bytes);
    *block = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *block) {
    LOCKED;
    auto found = blocks.find(static_cast<char *>(block));
    if (found == blocks.end())
        return cudaErrorInvalidValue;
    const cudaError_t status = cudaDeviceSynchronize();
    allocated -= found->second;
    blocks.erase(found);
    if (blocks.empty()) {
        ASAN_UNPOISON_MEMORY_REGION(arena, arena_used);
        madvise(arena, arena_used, MADV_DONTNEED);
        arena_used = 0;
    }
    return status;
}

cudaError_t cudaHostRegister(void *host, size_t bytes, unsigned) {
    LOCKED;
    if (covered(pinned, host, bytes) > 0)
        return cudaErrorInvalidValue;
    pinned[static_cast<char *>(host)] = bytes;
    return cudaSuccess;
}

cudaError_t cudaHostUnregister(void *host) {
    LOCKED;
    return pinned.erase(static_cast<char *>(host)) ? cudaDeviceSynchronize() : cudaErrorInvalidValue;
}

cudaError_t cudaHostAlloc(void **host, size_t bytes, unsigned flags) {
    *host = malloc(bytes);
    return *host ? cudaHostRegister(*host, bytes, flags) : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void *host) {
    const cudaError_t status = cudaHostUnregister(host);
    free(host);
    return status;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    if (!host_runner::is_device_memory(to, bytes))
        return cudaErrorInvalidValue;
    host_runner::enqueue(stream, [=] { memset(to, value, bytes); });
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    LOCKED;
    if (bytes == 0)
        return cudaSuccess;
    const void *host = kind == cudaMemcpyHostToDevice ? from : kind == cudaMemcpyDeviceToHost ? to : nullptr;
    const size_t pinned_bytes = host ? covered(pinned, host, bytes) : bytes;
    if (host_runner::is_device_memory(to, bytes) != (kind != cudaMemcpyDeviceToHost) ||
        host_runner::is_device_memory(from, bytes) != (kind != cudaMemcpyHostToDevice) || pinned_bytes % bytes != 0)
        return cudaErrorInvalidValue;
    host_runner::enqueue(stream, [=] { memcpy(to, from, bytes); });
    return pinned_bytes ? cudaSuccess : finish(stream); /* a copy of pageable memory may block */
}

/* ---- Streams and events ---- */

cudaError_t cudaDeviceGetStreamPriorityRange(int *lowest, int *highest) {
    *lowest = *highest = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
    LOCKED;
    streams.insert(*stream = new runner_stream());
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    LOCKED;
    streams.erase(stream);
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    LOCKED;
    log("wait");
    return finish(stream);
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    LOCKED;
    if (stream->recording)
        return cudaErrorStreamCaptureUnsupported;
    host_runner::enqueue(stream, [other = event->stream, place = event->place] { run_until(other, place); });
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = new runner_event();
    (*event)->timed = !(flags & cudaEventDisableTiming);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    LOCKED;
    if (stream->recording)
        return cudaErrorStreamCaptureUnsupported;
    auto when = std::make_shared<double>();
    host_runner::enqueue(stream, [when] {
        *when = static_cast<double>(works_done) * 1e-3 + static_cast<double>(host_runner::threads_resumed()) * 1e-5;
    });
    *event = {event->timed, stream, stream->done + stream->waiting.size(), 0, when};
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    LOCKED;
    run_until(event->stream, event->place);
    return cudaSuccess;
}

static bool has_passed(cudaEvent_t event) {
    return !event->stream || event->stream->done >= event->place;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    LOCKED;
    return !has_passed(event) && event->queries++ < 2 ? cudaErrorNotReady : cudaEventSynchronize(event);
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t from, cudaEvent_t to) {
    LOCKED;
    if (!from->timed || !to->timed || !from->stream || !to->stream)
        return cudaErrorInvalidValue;
    *milliseconds = static_cast<float>(*to->milliseconds - *from->milliseconds);
    return has_passed(from) && has_passed(to) ? cudaSuccess : cudaErrorNotReady;
}

/* ---- Graphs ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    LOCKED;
    if (stream->recording)
        return cudaErrorStreamCaptureUnsupported;
    stream->recording = new runner_graph();
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    LOCKED;
    *graph = stream->recording;
    stream->recording = nullptr;
    return *graph ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *runnable, cudaGraph_t graph, unsigned long long) {
    *runnable = new runner_graph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t runnable) {
    return cudaGraphDestroy(runnable);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
    log("graph");
    for (const work &step : runnable->steps)
        host_runner::enqueue(stream, step);
    return cudaSuccess;
}
