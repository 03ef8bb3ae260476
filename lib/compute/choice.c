#include "compute/choice.h"

#include "base/system/cores.h"

precision_policy precision_on(bool gpu, int choice) {
    return precision_of(choice != PRECISION_CHOICE_AUTO ? (precision_kind)(choice - 1)
                        : gpu                           ? PRECISION_BF16
                                                        : PRECISION_FP32);
}

device_settings settings_on_gpu(device_settings settings, int precision_choice) {
    settings.table = "cuda";
    settings.precision = precision_on(true, precision_choice);
    return settings;
}

bool device_open_gpu(device_settings settings, int rank, int *gpus, device **out, error *err) {
    const gpu_backend *backend;
    if (!gpu_find(&backend, gpus, err))
        return false;
    settings.ordinal = rank % *gpus;
    return device_open(settings, out, err);
}

bool device_open_chosen(int device_choice, int precision_choice, int threads, device **out, error *err) {
    const device_settings cpu = {"auto", threads > 0 ? threads : cores_for_each(1),
                                 .precision = precision_on(false, precision_choice)};
    int gpus;
    if (device_choice != DEVICE_CPU && device_open_gpu(settings_on_gpu(cpu, precision_choice), 0, &gpus, out, err))
        return true;
    return device_choice != DEVICE_CUDA && device_open(cpu, out, err);
}
