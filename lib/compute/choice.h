/* The device and the precision, as options name them. */
#pragma once

#include "compute/device.h"

enum { DEVICE_AUTO, DEVICE_CPU, DEVICE_CUDA };
enum { PRECISION_CHOICE_AUTO }; /* the other choices are a precision_kind plus 1 */

#define DEVICE_CHOICES "auto|cpu|cuda"
#define PRECISION_CHOICES "auto|" PRECISION_NAMES

precision_policy precision_on(bool gpu, int choice);
device_settings settings_on_gpu(device_settings settings, int precision_choice);

/* Opens the GPU of the process `rank`. *gpus is how many the driver offers, also when it fails. */
bool device_open_gpu(device_settings settings, int rank, int *gpus, device **out, error *err);
/* For a process that is alone. `threads` below 1 is all cores. */
bool device_open_chosen(int device_choice, int precision_choice, int threads, device **out, error *err);
