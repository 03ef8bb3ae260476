#include "fibers.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

dim3 threadIdx, blockIdx, blockDim, gridDim;

/* swapcontext makes a system call at each switch, which would take most of the time. */
extern "C" void host_runner_switch(void **save, void *resume);
asm(R"(
    .text
    .hidden host_runner_switch
    .globl host_runner_switch
host_runner_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    pop %rax
    jmp *%rax
)");

namespace host_runner {

void misuse(const char *what) {
    fprintf(stderr, "host runner: %s\n", what);
    abort();
}

namespace {

constexpr size_t MOST_THREADS = 1024, STACK_BYTES = (64 << 10) + 320; /* the odd part spreads them over the cache */

enum class waits { NOTHING, WARP, BLOCK, NEXT_BLOCK };

struct copy {
    void *to;
    const void *from;
    size_t bytes;
    int groups_ended; /* since it started */
};

/* A fiber lives for ever, and runs one thread of each block. */
struct fiber {
    void *stack_pointer;
    dim3 index;
    waits waiting;
    void *own;
    void (*combine)(void *const *);
    std::vector<copy> copies;
};

fiber fibers[MOST_THREADS], *current;
alignas(64) char stacks[MOST_THREADS][STACK_BYTES];
void *scheduler;
const std::function<void()> *kernel;
char *shared_memory;
unsigned long blocks_run, pauses;

struct handed_pair {
    float *to;
    float low, high;
};

/* On their way from one block to another: since the giver's last barrier, before it, behind a count, and awaited. */
std::vector<handed_pair> stored, settled, awaited;
std::map<const int *, std::vector<handed_pair>> published;

void move_pairs(std::vector<handed_pair> &from, std::vector<handed_pair> &to) {
    to.insert(to.end(), from.begin(), from.end());
    from.clear();
}

void pass_barrier() {
    move_pairs(stored, settled);
    for (const handed_pair &each : std::exchange(awaited, {}))
        each.to[0] = each.low, each.to[1] = each.high;
}

void pause(waits reason) {
    current->waiting = reason;
    pauses++;
    host_runner_switch(&current->stack_pointer, scheduler);
}

void serve() {
    for (;;) {
        (*kernel)();
        if (!current->copies.empty())
            misuse("a thread ended with copies under way");
        pause(waits::NEXT_BLOCK);
    }
}

void prepare(size_t number) {
    fiber &each = fibers[number];
    const auto place = static_cast<unsigned>(number);
    each.index = dim3(place % blockDim.x, place / blockDim.x % blockDim.y, place / blockDim.x / blockDim.y);
    if (each.stack_pointer)
        return;
    void **top = reinterpret_cast<void **>(stacks[number] + STACK_BYTES);
    top[-2] = reinterpret_cast<void *>(serve); /* which then finds its stack aligned as after a call */
    each.stack_pointer = top - 8;
}

/* Until all its lanes have ended, or wait for the block. */
void run_warp(fiber *lanes, bool backwards) {
    for (;;) {
        void *own[LANES];
        int gathered = 0;
        for (int turn = 0; turn < LANES; turn++) {
            const int lane = backwards ? LANES - 1 - turn : turn;
            current = &lanes[lane];
            threadIdx = current->index;
            if (current->waiting == waits::NOTHING)
                host_runner_switch(&scheduler, current->stack_pointer);
            gathered += current->waiting == waits::WARP;
            own[lane] = current->own;
        }
        if (gathered == 0)
            return;
        for (int lane = 0; lane < LANES; lane++) {
            if (lanes[lane].waiting != waits::WARP || lanes[lane].combine != lanes[0].combine)
                misuse("only a part of a warp reached a shuffle or a matrix instruction");
            lanes[lane].waiting = waits::NOTHING;
        }
        lanes[0].combine(own);
    }
}

void run_block(size_t threads) {
    const bool backwards = blocks_run++ % 2;
    for (size_t waiting = threads; waiting > 0;) {
        for (size_t i = 0; i < threads; i++)
            fibers[i].waiting = waits::NOTHING;
        for (size_t first = 0; first < threads; first += LANES)
            run_warp(fibers + (backwards ? threads - LANES - first : first), backwards);
        waiting = 0;
        for (size_t i = 0; i < threads; i++)
            waiting += fibers[i].waiting == waits::BLOCK;
        if (waiting > 0 && waiting < threads)
            misuse("only a part of a block reached __syncthreads");
        if (waiting > 0)
            pass_barrier();
    }
    if (!stored.empty() || !settled.empty() || !awaited.empty())
        misuse("a block ended in the middle of a handover");
}

} // namespace

void run_grid(dim3 grid, dim3 block, size_t shared_bytes, const std::function<void()> &thread) {
    const size_t threads = static_cast<size_t>(block.x) * block.y * block.z;
    if (threads % LANES)
        misuse("a block must be whole warps");
    std::vector<char> shared(shared_bytes);
    gridDim = grid;
    blockDim = block;
    kernel = &thread;
    shared_memory = shared.data();
    for (size_t i = 0; i < threads; i++)
        prepare(i);
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++) {
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++) {
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
                std::fill(shared.begin(), shared.end(), -1); /* NaN in every type */
                run_block(threads);
            }
        }
    }
    published.clear();
    kernel = nullptr;
    shared_memory = nullptr;
}

unsigned long threads_resumed() {
    return pauses;
}

void block_barrier() {
    pause(waits::BLOCK);
}

void warp_collective(void *own, void (*combine)(void *const *)) {
    current->own = own;
    current->combine = combine;
    pause(waits::WARP);
}

bool is_turing;

char *dynamic_shared() {
    return shared_memory;
}

void start_copy(void *to, const void *from, size_t bytes) {
    memset(to, -1, bytes);
    current->copies.push_back({to, from, bytes, 0});
}

void finish_copies() {
    for (const copy &each : current->copies)
        memcpy(each.to, each.from, each.bytes);
    current->copies.clear();
}

void end_copy_group() {
    for (copy &each : current->copies)
        each.groups_ended++;
}

void finish_copy_groups(int left) {
    auto each = current->copies.begin();
    for (; each != current->copies.end() && each->groups_ended > left; ++each)
        memcpy(each->to, each->from, each->bytes);
    current->copies.erase(current->copies.begin(), each);
}

void store_handed_pair(float *to, float low, float high) {
    to[0] = to[1] = NAN;
    stored.push_back({to, low, high});
}

void publish_count(int *counter, int count) {
    *counter = count;
    move_pairs(settled, published[counter]);
}

void await_count(const int *counter, int count) {
    if (*counter != count)
        misuse("a block waits for one that has not started, which can hang a GPU");
    move_pairs(published[counter], awaited);
}

} // namespace host_runner
