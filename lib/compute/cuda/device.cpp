/* The plug-in's table, and all of it that is not a kernel: memory, streams, marks and graphs. */
#include <cstdio>
#include <cstring>
#include <utility>

#include "compute/cuda/state.h"
#include "compute/delta_workspace.h"

namespace cuda_plugin {

cudaStream_t main_stream(const device *on) {
    return state_of(on).streams[STREAM_MAIN];
}

gpu_limits limits_of(const device *on) {
    const cudaDeviceProp &properties = state_of(on).properties;
    return {properties.sharedMemPerBlockOptin - 1024, properties.multiProcessorCount};
}

void note_own_call(device *on, kernel_path own, kernel_path fallback, const obstacle &met) {
    const int known = on->paths.slow_count;
    if (met.cure)
        device_note_slow_call(on, met.kind == SLOW_BY_SETTING ? own : fallback, met.kind, met.cause.c_str(), met.cure);
    else
        device_note_call(on, own);
    if (met.kind != SLOW_WRONG || on->paths.slow_count == known)
        return;
    /* This is news whatever it costs, and in whichever process. */
    std::lock_guard<std::mutex> held(state_of(on).lock);
    state_of(on).notices.push_back(met.cause + ". Our own kernel runs in its place. Cure: " + met.cure + ".");
}

std::string library_version(size_t number) {
    return std::to_string(number / 10000) + "." + std::to_string(number / 100 % 100) + "." +
           std::to_string(number % 100);
}

namespace {

constexpr int64_t SLOT_BYTES = GPU_UPLOAD_SLOT_BYTES;

/* For what other threads may call: the current device is a thread's own setting. */
state &enter(const device *on) {
    CUDA(cudaSetDevice(on->settings.ordinal));
    return state_of(on);
}

int capability(const cudaDeviceProp &properties) {
    return 10 * properties.major + properties.minor;
}

bool count(int *gpus, error *err) {
    cudaError_t status = cudaGetDeviceCount(gpus);
    if (status == cudaSuccess && *gpus > 0)
        return true;
    *gpus = 0;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (status == cudaErrorInsufficientDriver)
        return fail(err, ERR_INPUT, "the NVIDIA driver is missing, or is too old for this build's CUDA %d.%d",
                    CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    if (visible)
        return fail(err, ERR_INPUT, "no GPU is visible (CUDA_VISIBLE_DEVICES is \"%s\"): %s", visible,
                    cudaGetErrorString(status));
    return fail(err, ERR_INPUT, "the NVIDIA driver offers no GPU: %s", cudaGetErrorString(status));
}

int capability_of(int ordinal) {
    cudaDeviceProp properties;
    return cudaGetDeviceProperties(&properties, ordinal) == cudaSuccess ? capability(properties) : 0;
}

cudaEvent_t new_event(state &self, unsigned flags) {
    cudaEvent_t event;
    CUDA(cudaEventCreateWithFlags(&event, flags | cudaEventBlockingSync));
    self.events.push_back(event);
    return event;
}

void *allocate_block(device *on, int64_t bytes) {
    void *block;
    cudaError_t status = cudaMalloc(&block, static_cast<size_t>(std::max<int64_t>(bytes, 1)));
    if (status == cudaErrorMemoryAllocation)
        die("out of GPU memory: wanted %" PRId64 " bytes more than the %" PRId64 " held; another process may have "
            "taken some since the plan was made",
            bytes, on->held_bytes - gpu_block_bytes(bytes));
    CUDA(status);
    state_of(on).blocks.push_back(block);
    return block;
}

void *host_take(device *, int64_t bytes) {
    void *host;
    CUDA(cudaHostAlloc(&host, static_cast<size_t>(std::max<int64_t>(bytes, 1)), cudaHostAllocDefault));
    return host;
}

void host_release(device *, void *host) {
    if (host)
        CUDA(cudaFreeHost(host));
}

void add_upload_room(device *on, void *landing, int64_t bytes) {
    state &self = state_of(on);
    std::lock_guard<std::mutex> held(self.lock);
    char *pinned = static_cast<char *>(self.upload_blocks.emplace_back(host_take(on, bytes)));
    for (int64_t at = 0; at < bytes; at += SLOT_BYTES)
        self.uploads.push_back({pinned + at, static_cast<char *>(landing) + at, new_event(self, cudaEventDisableTiming),
                                new_event(self, cudaEventDisableTiming)});
}

void make_queues(device *on, state &self) {
    int lowest, highest;
    CUDA(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
    for (int stream = 0; stream < STREAM_COUNT; stream++) { /* peers wait for a reduction, so it goes first */
        CUDA(cudaStreamCreateWithPriority(&self.streams[stream], cudaStreamNonBlocking,
                                          stream == STREAM_REDUCE ? highest : lowest));
        self.orderings[stream] = new_event(self, cudaEventDisableTiming);
    }
    CUDA(cudaStreamCreateWithPriority(&self.upload_stream, cudaStreamNonBlocking, lowest));
    add_upload_room(on, allocate_block(on, GPU_UPLOAD_BYTES), GPU_UPLOAD_BYTES);
}

bool open_device(device *on, error *err) {
    const int ordinal = on->settings.ordinal;
    cudaDeviceProp properties;
    cudaError_t status = cudaGetDeviceProperties(&properties, ordinal);
    if (status == cudaSuccess && capability(properties) < OLDEST_CAPABILITY)
        return fail(err, ERR_INPUT, "GPU %d, %s, has compute capability %d.%d; %s needs %d.%d or newer", ordinal,
                    properties.name, properties.major, properties.minor,
                    gpu_is_turing(OLDEST_CAPABILITY) ? "gradpipe" : "this build, for its CUDA_ARCHS,",
                    OLDEST_CAPABILITY / 10, OLDEST_CAPABILITY % 10);
    if (status == cudaSuccess)
        status = cudaSetDevice(ordinal);
    if (status == cudaSuccess) /* a waiting trainer sleeps, and leaves its core to the loader */
        status = cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync);
    if (status != cudaSuccess)
        return fail(err, ERR_INPUT, "GPU %d cannot be used: %s", ordinal, cudaGetErrorString(status));
    state *self = new state();
    on->gpu_state = self;
    self->properties = properties;
    on->settings.capability = capability(properties);
    make_queues(on, *self);
    self->matmuls = matmul_plans_new();
    return true;
}

void close_device(device *on) {
    state &self = enter(on);
    CUDA(cudaDeviceSynchronize());
    for (cudaGraphExec_t graph : self.graphs)
        CUDA(cudaGraphExecDestroy(graph));
    convolution_plans_free(self.convolutions);
    fused_plans_free(self.fused);
    matmul_plans_free(self.matmuls);
    for (void *range : self.pinned)
        CUDA(cudaHostUnregister(range));
    for (void *block : self.upload_blocks)
        host_release(on, block);
    for (void *block : self.blocks)
        CUDA(cudaFree(block));
    for (cudaEvent_t event : self.events)
        CUDA(cudaEventDestroy(event));
    for (cudaStream_t stream : self.streams)
        CUDA(cudaStreamDestroy(stream));
    CUDA(cudaStreamDestroy(self.upload_stream));
    delete &self;
}

std::string cuda_version(int number) {
    return std::to_string(number / 1000) + "." + std::to_string(number % 1000 / 10);
}

void describe(device *on, gpu_facts *out) {
    const state &self = enter(on);
    int driver, runtime;
    const std::string fused = fused_describe(on);
    *out = {};
    CUDA(cudaDriverGetVersion(&driver));
    CUDA(cudaRuntimeGetVersion(&runtime));
    size_t free_bytes, total_bytes;
    CUDA(cudaMemGetInfo(&free_bytes, &total_bytes));
    snprintf(out->name, sizeof out->name, "%s", self.properties.name);
    snprintf(out->libraries, sizeof out->libraries, "driver for CUDA %s, runtime %s, %s, %s",
             cuda_version(driver).c_str(), cuda_version(runtime).c_str(), matmul_library().c_str(), fused.c_str());
    out->total_bytes = static_cast<int64_t>(total_bytes);
    out->free_bytes = static_cast<int64_t>(free_bytes);
}

char *take_notice(device *on) {
    state &self = state_of(on);
    std::lock_guard<std::mutex> held(self.lock);
    if (self.notices.empty())
        return nullptr;
    char *text = strdup(self.notices.front().c_str());
    self.notices.pop_front();
    return text;
}

void zero(device *on, device_stream stream, void *to, int64_t bytes) {
    CUDA(cudaMemsetAsync(to, 0, static_cast<size_t>(bytes), state_of(on).streams[stream]));
}

void copy(device *on, device_stream stream, void *to, const void *from, int64_t bytes) {
    CUDA(cudaMemcpyAsync(to, from, static_cast<size_t>(bytes), cudaMemcpyDeviceToDevice, state_of(on).streams[stream]));
}

void upload(device *on, void *to, const void *host, int64_t bytes) {
    state &self = enter(on);
    std::lock_guard<std::mutex> held(self.lock);
    for (int64_t at = 0; at < bytes; at += SLOT_BYTES) {
        const upload_slot &slot = self.uploads[self.next_upload++ % self.uploads.size()];
        const size_t size = static_cast<size_t>(std::min(SLOT_BYTES, bytes - at));
        CUDA(cudaEventSynchronize(slot.free));
        memcpy(slot.pinned, static_cast<const char *>(host) + at, size);
        CUDA(cudaMemcpyAsync(slot.landing, slot.pinned, size, cudaMemcpyHostToDevice, self.upload_stream));
        CUDA(cudaEventRecord(slot.landed, self.upload_stream));
        CUDA(cudaStreamWaitEvent(main_stream(on), slot.landed, 0));
        CUDA(cudaMemcpyAsync(static_cast<char *>(to) + at, slot.landing, size, cudaMemcpyDeviceToDevice,
                             main_stream(on)));
        CUDA(cudaEventRecord(slot.free, main_stream(on)));
    }
}

void send(device *on, device_stream stream, void *to, const void *host, int64_t bytes) {
    CUDA(cudaMemcpyAsync(to, host, static_cast<size_t>(bytes), cudaMemcpyHostToDevice, state_of(on).streams[stream]));
}

void fetch(device *on, device_stream stream, void *host, const void *from, int64_t bytes) {
    CUDA(cudaMemcpyAsync(host, from, static_cast<size_t>(bytes), cudaMemcpyDeviceToHost, enter(on).streams[stream]));
}

void wait_for(device *on, device_stream stream) {
    CUDA(cudaStreamSynchronize(enter(on).streams[stream]));
}

void order(device *on, device_stream earlier, device_stream later) {
    const state &self = state_of(on);
    CUDA(cudaEventRecord(self.orderings[later], self.streams[earlier]));
    CUDA(cudaStreamWaitEvent(self.streams[later], self.orderings[later], 0));
}

void pin(device *on, const void *host, int64_t bytes, bool read_only) {
    state &self = enter(on);
    if (plugin_feature_is_off("pinning"))
        return;
    void *range = const_cast<void *>(host);
    cudaError_t status = cudaHostRegister(range, static_cast<size_t>(bytes),
                                          read_only ? cudaHostRegisterReadOnly : cudaHostRegisterDefault);
    std::lock_guard<std::mutex> held(self.lock);
    if (status == cudaSuccess) {
        self.pinned.push_back(range);
        return;
    }
    cudaGetLastError(); /* or a library would take it for its own */
    if (!self.pinning_refused)
        self.notices.push_back(std::string("shared memory cannot be pinned, so copies to and from it are slower: ") +
                               cudaGetErrorString(status));
    self.pinning_refused = true;
}

void *native_stream(device *on, device_stream stream) {
    return state_of(on).streams[stream];
}

cudaEvent_t event_of(stream_mark *mark) {
    return reinterpret_cast<cudaEvent_t>(mark);
}

stream_mark *mark(device *on, device_stream stream) {
    state &self = state_of(on);
    if (self.spare_events.empty())
        self.spare_events.push_back(new_event(self, cudaEventDefault));
    cudaEvent_t event = self.spare_events.back();
    self.spare_events.pop_back();
    CUDA(cudaEventRecord(event, self.streams[stream]));
    return reinterpret_cast<stream_mark *>(event);
}

bool mark_passed(device *, stream_mark *mark, bool wait) {
    cudaError_t status = wait ? cudaEventSynchronize(event_of(mark)) : cudaEventQuery(event_of(mark));
    if (status == cudaErrorNotReady)
        cudaGetLastError();
    else
        CUDA(status);
    return status == cudaSuccess;
}

double mark_seconds(device *, stream_mark *from, stream_mark *to) {
    float milliseconds;
    CUDA(cudaEventElapsedTime(&milliseconds, event_of(from), event_of(to)));
    return milliseconds / 1e3;
}

void mark_release(device *on, stream_mark *mark) {
    state_of(on).spare_events.push_back(event_of(mark));
}

bool take_settled(device *on) {
    return !std::exchange(state_of(on).unsettled, false);
}

void recheck_plans(device *on) {
    state_of(on).check_round++;
}

/* A graph takes some of the GPU's memory, which no plan counts. */
bool may_record(device *) {
    size_t free_bytes, total_bytes;
    CUDA(cudaMemGetInfo(&free_bytes, &total_bytes));
    return free_bytes >= GPU_MARGIN_BYTES / 2 && !plugin_feature_is_off("graphs");
}

void record_begin(device *on) {
    /* Relaxed, since the thread that copies snapshots goes on waiting for its own stream. */
    CUDA(cudaStreamBeginCapture(main_stream(on), cudaStreamCaptureModeRelaxed));
    state_of(on).recording = true;
}

gpu_graph *record_end(device *on) {
    cudaGraph_t graph;
    cudaGraphExec_t runnable;
    state_of(on).recording = false;
    CUDA(cudaStreamEndCapture(main_stream(on), &graph));
    CUDA(cudaGraphInstantiateWithFlags(&runnable, graph, 0));
    CUDA(cudaGraphDestroy(graph));
    state_of(on).graphs.push_back(runnable);
    return reinterpret_cast<gpu_graph *>(runnable);
}

void replay(device *on, gpu_graph *graph) {
    CUDA(cudaGraphLaunch(reinterpret_cast<cudaGraphExec_t>(graph), main_stream(on)));
}

/* The driver lets a launch that is under way end first. */
void graph_release(device *on, gpu_graph *graph) {
    std::vector<cudaGraphExec_t> &graphs = state_of(on).graphs;
    graphs.erase(std::find(graphs.begin(), graphs.end(), reinterpret_cast<cudaGraphExec_t>(graph)));
    CUDA(cudaGraphExecDestroy(reinterpret_cast<cudaGraphExec_t>(graph)));
}

#define ENTRY(name) cuda_##name,
const kernel_table kernels = {KERNELS(ENTRY) GPU_WORKSPACE_BYTES / sizeof(float), gpu_attention_workspace_floats,
                              gpu_convolution_workspace_floats, gpu_delta_workspace_floats};

} // namespace

extern "C" PLUGIN_EXPORT const gpu_backend gradpipe_plugin = {
    .count = count,
    .capability = capability_of,
    .open = open_device,
    .close = close_device,
    .describe = describe,
    .take_notice = take_notice,
    .kernels = &kernels,
    .allocate = allocate_block,
    .zero = zero,
    .copy = copy,
    .send = send,
    .write = upload,
    .fetch = fetch,
    .wait = wait_for,
    .order = order,
    .host_take = host_take,
    .host_release = host_release,
    .add_upload_room = add_upload_room,
    .pin = pin,
    .native_stream = native_stream,
    .mark = mark,
    .mark_passed = mark_passed,
    .mark_seconds = mark_seconds,
    .mark_release = mark_release,
    .take_settled = take_settled,
    .recheck_plans = recheck_plans,
    .may_record = may_record,
    .record_begin = record_begin,
    .record_end = record_end,
    .replay = replay,
    .graph_release = graph_release,
};

} // namespace cuda_plugin
