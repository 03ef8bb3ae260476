/* Where a trainer computes, and in what precision. */
#pragma once

#include "base/file.h"
#include "compute/choice.h"
#include "layout.h"

typedef struct {
    int device, kernels, precision;
    int64_t replicas, threads;
    bool deterministic;
} placement_settings;

extern const option placement_options[];
/* Also gives the number of trainer processes. */
bool placement_check(const placement_settings *settings, const layout_settings *laid_out, int64_t *processes,
                     error *err);

typedef struct {
    device *device;          /* a counting one when planning for a GPU that is not here */
    gpu_facts gpu;           /* zeroed unless it is a real GPU */
    int gpus, sharers;       /* GPUs on this host, and trainers on the GPU that has most */
    error why_not_gpu;       /* under auto */
    int64_t limit_bytes;     /* of the device's memory, or 0 */
    bool resumes;            /* so the keys that decide the maths must stay */
    bool might_plan_for_gpu; /* `check` has a limit, and took the CPU only because there is no GPU here */
} placement;

/* Opens this trainer's device, and resolves the options. */
bool placement_open(stage *owner, placement_settings *settings, const layout_settings *laid_out, placement *out,
                    error *err);
/* The vendor's libraries with their versions, or why one is not used. */
const char *placement_libraries(const placement *self);
/* The device's rated speed in this precision; 0 if it is not known. */
double placement_peak_flops(const placement *self);
/* This trainer's share of the device's own memory; INT64_MAX on the CPU, and for a GPU that is only planned for. */
int64_t placement_free_bytes(const placement *self);
/* For people: the device, and why. */
file_path placement_describe(const placement *self);
