/* The device and the precision, as options name them. */
#pragma once

#include "compute/device.h"

enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA };
enum { PRECISION_CHOICE_AUTO }; /* the other choices are a precision_kind plus 1 */

#define DEVICE_CHOICES "auto|cpu|cuda"
#define PRECISION_CHOICES "auto|" PRECISION_NAMES

precision_policy precision_on(bool gpu, int choice);
device_settings settings_on_gpu(device_settings settings, int precision_choice);

/* Opens the GPU of the process `rank`. *gpus is how many the driver offers, also when it fails. The precision `auto` is
 * bf16 if the GPUs of all the `processes` have it, and else fp16. */
bool device_open_gpu(device_settings settings, int precision_choice, int rank, int processes, int *gpus, device **out,
                     error *err);
/* Whether it failed only for the precision, so that `auto` should not take the CPU in its place. */
bool device_refused_precision(const error *err);
/* For a process that is alone. `threads` below 1 is all cores. */
bool device_open_chosen(int device_choice, int precision_choice, int threads, device **out, error *err);
