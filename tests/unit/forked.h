/* A process group of forked processes, for a test. Include it after unit.h. */
#pragma once

#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "parallel/process_group.h"

/* Runs `member` in `size` processes, which use CHECK where a test would assert, and one thread each. */
static inline void run_forked(int size, void (*member)(process_group_settings settings, const void *context),
                              const void *context) {
    const size_t bytes = (size_t)process_group_shared_bytes(size) + 1;
    void *shared = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    assert_true(shared != MAP_FAILED);
    for (int rank = 0; rank < size; rank++) {
        const pid_t child = fork();
        assert_true(child >= 0);
        if (child > 0)
            continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL); /* one that waits for a failed member goes with the test */
        member((process_group_settings){rank, size, .shared = shared}, context);
        _exit(0);
    }
    for (int ended = 0, status; ended < size; ended++)
        assert_true(wait(&status) > 0 && status == 0);
    munmap(shared, bytes);
}
