#include "placement.h"

#include "base/system/cores.h"
#include "compute/nvidia/gpu_peak.h"
#include "wire/events.h"

#define KERNEL_CHOICES "auto|cuda|avx512|avx2|sse2|ref"
enum { KERNELS_AUTO, KERNELS_CUDA };
enum { MOST_PROCESSES = 128 };

#define AT(field) OPTION_AT(placement_settings, field)
const option placement_options[] = {
    {"run.device", AT(device), .fallback = "auto", .choices = DEVICE_CHOICES, .resume = RESUME_FREE, .local = true,
     .help = "Where to compute; auto takes an NVIDIA GPU if one is usable, and says why if it does not."},
    {"replicas", AT(replicas), .fallback = "auto", .min = 1, .max = MOST_PROCESSES, .word = "auto",
     .resume = RESUME_FREE, .local = true,
     .help = "Data-parallel copies on this host, each of tensor_parallel processes; auto is as many as the GPUs hold, "
             "or else 1. More than there are GPUs share them; under zero or tensor_parallel only if reduce is set."},
    {"threads", AT(threads), .fallback = "auto", .min = 1, .max = 1024, .word = "auto", .resume = RESUME_FREE,
     .per_host = true, .local = true,
     .help = "CPU threads of each process; auto is OMP_NUM_THREADS, or shares out the cores."},
    {"precision", AT(precision), .fallback = "auto", .choices = PRECISION_CHOICES,
     .help = "The type of activations and matmuls; auto is bf16 on a GPU, fp16 on one without bf16, and fp32 on a CPU. "
             "Master weights and gradients are "
             "fp32."},
    {"deterministic", AT(deterministic), .fallback = "true", .resume = RESUME_FREE,
     .help = "With false a GPU's libraries may add in any order, which can be faster, and a run no longer repeats bit "
             "for bit."},
    {"kernels", AT(kernels), .fallback = "auto", .choices = KERNEL_CHOICES, .resume = RESUME_FREE, .per_host = true,
     .local = true,
     .help = "The kernel table, which implies its device. On a CPU auto takes the widest that runs, and ref "
             "is the slow specification."},
    {0},
};

static int wanted_device(const placement_settings *settings) {
    if (settings->device != DEVICE_AUTO || settings->kernels == KERNELS_AUTO)
        return settings->device;
    return settings->kernels == KERNELS_CUDA ? DEVICE_CUDA : DEVICE_CPU;
}

bool placement_check(const placement_settings *settings, const layout_settings *laid_out, int64_t *processes,
                     error *err) {
    const int wanted = wanted_device(settings);
    if (settings->kernels != KERNELS_AUTO && (settings->kernels == KERNELS_CUDA) != (wanted == DEVICE_CUDA))
        return fail_key(err, "kernels", "is not a table of run.device = %s; `trainer.kernels=` unsets it",
                        wanted == DEVICE_CUDA ? "cuda" : "cpu");
    const gpu_backend *backend;
    int gpus = 0;
    error absence; /* reported later, by the commands that need the device */
    if (settings->replicas == OPTION_UNSET && wanted != DEVICE_CPU)
        gpu_find(&backend, &gpus, &absence);
    const int64_t width = laid_out->tensor_parallel,
                  replicas = settings->replicas == OPTION_UNSET ? MAX(gpus / width, 1) : settings->replicas;
    *processes = replicas * width;
    return *processes <= MOST_PROCESSES ||
           fail_key(err, "tensor_parallel",
                    "%" PRId64 " replicas of %" PRId64 " processes make %" PRId64 ", and a host takes %d", replicas,
                    width, *processes, MOST_PROCESSES);
}

/* A GPU that only an earlier start asked for is taken if it is usable, as under auto. */
static int device_of_this_start(const stage *owner, const placement_settings *settings) {
    const int wanted = wanted_device(settings);
    const bool is_asked_for = (settings->device == DEVICE_CUDA && !stage_inherited(owner, "run.device")) ||
                              (settings->kernels == KERNELS_CUDA && !stage_inherited(owner, "kernels"));
    return wanted == DEVICE_CUDA && !is_asked_for ? DEVICE_AUTO : wanted;
}

static bool choose_device(stage *owner, const placement_settings *settings, device_settings cpu, placement *out,
                          error *err) {
    const int wanted = stage_command_is(owner, "data") ? DEVICE_CPU : device_of_this_start(owner, settings);
    const device_settings gpu = settings_on_gpu(cpu, settings->precision);
    int gpus = 0;
    if (wanted == DEVICE_CUDA && out->limit_bytes && stage_command_is(owner, "check")) { /* whatever is here */
        out->device = device_open_counting(gpu);
        return true;
    }
    if (wanted != DEVICE_CPU && device_open_gpu(cpu, settings->precision, owner->rank, owner->processes, &gpus,
                                                &out->device, &out->why_not_gpu)) {
        out->device->gpu->describe(out->device, &out->gpu);
        out->gpus = gpus;
        out->sharers = (int)divide_up(owner->processes, gpus);
        return true;
    }
    if (device_refused_precision(&out->why_not_gpu))
        return fail_key(err, "precision", "%s", out->why_not_gpu.text);
    if (wanted == DEVICE_CUDA && stage_command_is(owner, "check")) {
        if (owner->rank == 0)
            event_warn(
                owner,
                "the plan is for a GPU that cannot be asked for its memory, which trainer.device_memory can give: %s",
                out->why_not_gpu.text);
        out->device = device_open_counting(gpu);
        return true;
    }
    if (gpus > 0 && owner->rank >= gpus) /* as in a compute mode that is exclusive */
        return fail_key(err, "replicas", "%d processes must share %d GPU%s, and this one cannot: %s", owner->processes,
                        gpus, gpus == 1 ? "" : "s", out->why_not_gpu.text);
    /* Replicas must not end up on devices of different kinds. */
    if (wanted == DEVICE_CUDA || (gpus > 0 && owner->processes > 1))
        return fail_key(err, "run.device", "%s", out->why_not_gpu.text);
    out->might_plan_for_gpu = wanted == DEVICE_AUTO && out->limit_bytes && stage_command_is(owner, "check");
    if (device_open(cpu, &out->device, err))
        return true;
    cpu.table = "auto"; /* in place of a table that was given for another processor */
    return (stage_inherited(owner, "kernels") && device_open(cpu, &out->device, err)) || blame(err, "kernels");
}

/* A resumed run keeps its precision on any device. One that was saved without any was in fp32. */
static int resumed_precision(stage *owner) {
    const json_t *identity = json_object_get(stage_fact(owner, "start"), "identity");
    const char *saved =
        json_get_text(identity, path_format("%.*s.precision", (int)strcspn(owner->name, "."), owner->name).text);
    precision_kind found;
    if (!precision_from_name(saved, &found))
        found = PRECISION_FP32;
    return identity ? (int)found + 1 : PRECISION_CHOICE_AUTO;
}

bool placement_open(stage *owner, placement_settings *settings, const layout_settings *laid_out, placement *out,
                    error *err) {
    if (settings->precision == PRECISION_CHOICE_AUTO)
        settings->precision = resumed_precision(owner);
    const int64_t threads = settings->threads == OPTION_UNSET ? cores_for_each(owner->processes) : settings->threads;
    const device_settings cpu = {settings->kernels == KERNELS_CUDA ? "auto" : json_get_text(owner->values, "kernels"),
                                 (int)threads, precision_on(false, settings->precision),
                                 .may_vary = !settings->deterministic};
    *out = (placement){.sharers = 1,
                       .limit_bytes = laid_out->limit_bytes,
                       .resumes = json_object_get(stage_fact(owner, "start"), "identity") != NULL};
    if (!choose_device(owner, settings, cpu, out, err))
        return false;
    const device *on = out->device;
    stage_resolve(owner, "run.device", "%s", on->traits.name);
    stage_resolve(owner, "replicas", "%" PRId64, owner->processes / laid_out->tensor_parallel);
    stage_resolve(owner, "threads", "%" PRId64, threads);
    stage_resolve(owner, "kernels", "%s", on->settings.table);
    stage_resolve(owner, "precision", "%s", precision_name(on->settings.precision));
    return true;
}

const char *placement_libraries(const placement *self) {
    return self->gpu.libraries;
}

double placement_peak_flops(const placement *self) {
    return precision_is_mixed(self->device->settings.precision) ? gpu_peak_flops(self->gpu.name) : 0;
}

/* Trainers that share the GPU may or may not have taken their part yet. */
int64_t placement_free_bytes(const placement *self) {
    if (!self->device->gpu)
        return INT64_MAX;
    return MIN(self->gpu.free_bytes + self->device->held_bytes, self->gpu.total_bytes / self->sharers);
}

file_path placement_describe(const placement *self) {
    const device_settings *settings = &self->device->settings;
    if (self->device->traits.has_own_memory)
        return path_format("on %s with %s", self->gpu.name, figure_bytes(self->gpu.total_bytes).text);
    return path_format("on the CPU with %d thread%s and %s kernels%s%s%s", settings->threads,
                       settings->threads == 1 ? "" : "s", settings->table, *self->why_not_gpu.text ? " (" : "",
                       self->why_not_gpu.text, *self->why_not_gpu.text ? ")" : "");
}
