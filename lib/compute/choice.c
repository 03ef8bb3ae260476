#include "compute/choice.h"

#include "base/system/cores.h"
#include "base/text.h"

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

bool device_open_gpu(device_settings settings, int precision_choice, int rank, int processes, int *gpus, device **out,
                     error *err) {
    const gpu_backend *backend;
    if (!gpu_find(&backend, gpus, err))
        return false;
    settings = settings_on_gpu(settings, precision_choice);
    for (int ordinal = 0; ordinal < MIN(processes, *gpus); ordinal++)
        if (precision_choice == PRECISION_CHOICE_AUTO && gpu_is_turing(backend->capability(ordinal)))
            settings.precision = precision_of(PRECISION_FP16);
    settings.ordinal = rank % *gpus;
    return device_open(settings, out, err);
}

bool device_refused_precision(const error *err) {
    return text_equal(err->key, "precision");
}

bool device_open_chosen(int device_choice, int precision_choice, int threads, device **out, error *err) {
    const device_settings cpu = {"auto", threads > 0 ? threads : cores_for_each(1),
                                 .precision = precision_on(false, precision_choice)};
    int gpus;
    if (device_choice != DEVICE_CPU && device_open_gpu(cpu, precision_choice, 0, 1, &gpus, out, err))
        return true;
    const bool takes_cpu =
        device_choice == DEVICE_CPU || (device_choice == DEVICE_AUTO && !device_refused_precision(err));
    return takes_cpu && device_open(cpu, out, err);
}
