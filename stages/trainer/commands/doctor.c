#include "doctor.h"

#include <zmq.h>

#include "base/system/cores.h"
#include "compute/checks/trials.h"
#include "compute/nvidia/library_choice.h"
#include "parallel/nccl.h"
#include "stages/trainer/startup/placement.h"

typedef struct {
    int device;
    int64_t trials;
    bool json;
} doctor_settings;

#define AT(field) OPTION_AT(doctor_settings, field)
static const option options[] = {
    {"device", AT(device), .fallback = "auto", .choices = DEVICE_CHOICES,
     .help = "What to test; auto is the CPU and every GPU. With cuda, having none is an error."},
    {"trials", AT(trials), .fallback = "6", .max = 1000,
     .help = "How many sizes each kernel is tried at; with 0, only a GPU's libraries are tried."},
    {"json", AT(json), .fallback = "false", .help = "Print one JSON object."},
    {0},
};

static doctor_settings settings;
static int64_t failures;

/* Takes over the text, and shows it at once: the checks take a while. */
static void show(const char *label, char *text) {
    if (!settings.json)
        text_print_line(stdout, "%-10s %s", label, text);
    fflush(stdout);
    free(text);
}

static void say(json_t *report, const char *key, const char *label, char *text) {
    json_object_set_new(report, key, json_text(text));
    show(label, text);
}

static char *processor_name(void) {
    buffer info = {0};
    error ignored;
    const char *line = file_read("/proc/cpuinfo", &info, &ignored) ? strstr(info.items, "model name") : NULL;
    line = line ? strchr(line, ':') : NULL;
    char *name = line ? text_trimmed(line + 1, strcspn(line + 1, "\n")) : text_copy("unnamed");
    free(info.items);
    return name;
}

static bool trial_agrees(const kernel_trial *kernel, uint64_t seed, device *on, device *ref, error *err) {
    trial *expected = trial_run(kernel, ref, seed), *got = trial_run(kernel, on, seed);
    const bool agrees = trial_matches(got, expected, false, err);
    trial_free(got);
    trial_free(expected);
    return agrees;
}

static void add_failure(json_t *list, const char *label, char *text) {
    failures++;
    json_array_append_new(list, json_text(text));
    show(label, text);
}

/* Takes the slow paths so far out of the device's log; those of the kind `least` or worse are failures. */
static void take_slow_paths(device *on, slow_kind least, json_t *unserved) {
    for (const slow_path *slow = on->paths.slow; slow < on->paths.slow + on->paths.slow_count; slow++) {
        char *text = text_format("%s: %s. Cure: %s.", kernel_path_kernel(slow->path), slow->cause, slow->cure);
        if (slow->kind >= least)
            add_failure(unserved, "  SLOW", text);
        else if (slow->kind == SLOW_BY_SETTING && least == SLOW_DECLINED)
            show("  note", text);
        else
            free(text);
    }
    on->paths = (path_log){0};
}

static char *describe_calls(const path_counts *calls) {
    buffer line = {0};
    for (kernel_path path = 0; path < PATH_COUNT; path++)
        if (calls->of[path])
            buffer_print(&line, "%s%s %s %" PRId64,
                         line.count ? ", " : "calls like a model's: ", kernel_path_kernel(path), kernel_path_name(path),
                         calls->of[path]);
    return line.items;
}

/* The libraries may decline the trials' odd sizes. They must serve usual ones, in a fixed order and in any. */
static void try_libraries(device *on, device *ref, json_t *report) {
    json_t *unserved = json_array();
    take_slow_paths(on, SLOW_WRONG, unserved);
    const bool is_fp32 =
        !precision_is_mixed(on->settings.precision); /* in which only the first, cuBLASLt's, is tried */
    for (const kernel_trial *usual = usual_trials; usual->name && (usual == usual_trials || !is_fp32); usual++) {
        for (int may_vary = 0; may_vary < 2; may_vary++) {
            error err;
            on->settings.may_vary = may_vary;
            if (!trial_agrees(usual, USUAL_SEED, on, ref, &err))
                add_failure(json_object_get(report, "wrong"), "  WRONG", text_copy(err.text));
        }
    }
    json_object_set_new(report, "kernel_calls", path_counts_json(&on->paths.calls));
    show("", describe_calls(&on->paths.calls));
    take_slow_paths(on, SLOW_DECLINED, unserved);
    json_object_set_new(report, "unserved", unserved);
}

static json_t *try_kernels(device *on) {
    device *ref;
    error err;
    CHECK(device_open((device_settings){"ref", 1, .precision = on->settings.precision}, &ref, &err));
    json_t *wrong = json_array(),
           *report = json_build("{ss so}", "precision", precision_name(on->settings.precision), "wrong", wrong);
    int count = 0;
    for (const kernel_trial *kernel = kernel_trials; kernel->name && settings.trials; kernel++) {
        if (!trial_applies(kernel, on))
            continue;
        count++;
        bool agrees = true;
        for (uint64_t seed = 0; agrees && seed < (uint64_t)settings.trials; seed++)
            agrees = trial_agrees(kernel, seed, on, ref, &err);
        if (!agrees)
            add_failure(wrong, "  WRONG", text_copy(err.text));
    }
    show(path_format("  %s", precision_name(on->settings.precision)).text,
         text_format("%d of %d kernels agree with ref", count - (int)json_array_size(wrong), count));
    json_object_set_new(report, "kernels", json_integer(count));
    if (on->gpu)
        try_libraries(on, ref, report);
    device_free(ref);
    return report;
}

static char *device_title(device *on, json_t *report) {
    if (!on->gpu) {
        char *name = processor_name();
        char *title = text_format("%s, %d cores, %s, %s kernels", name, cores_for_each(1),
                                  figure_bytes(memory_total_bytes()).text, on->settings.table);
        free(name);
        return title;
    }
    gpu_facts facts;
    on->gpu->describe(on, &facts);
    json_object_set_new(report, "name", json_text(facts.name));
    return text_format("%s, sm_%d, %s free of %s; %s", facts.name, on->settings.capability,
                       figure_bytes(facts.free_bytes).text, figure_bytes(facts.total_bytes).text, facts.libraries);
}

static json_t *try_device(device_settings wanted, const char *label) {
    json_t *tables = json_array(), *report = json_build("{ss so}", "device", label, "precisions", tables);
    bool lacks_bf16 = false;
    for (precision_kind kind = 0; kind < PRECISION_COUNT; kind++) {
        if (kind == PRECISION_BF16 && lacks_bf16)
            continue;
        wanted.precision = precision_of(kind);
        device *on;
        error err;
        if (!device_open(wanted, &on, &err)) {
            failures++;
            say(report, "summary", label, text_format("UNUSABLE: %s", err.text));
            break;
        }
        if (kind == 0)
            say(report, "summary", label, device_title(on, report));
        lacks_bf16 = on->traits.lacks_bf16;
        json_array_append_new(tables, try_kernels(on));
        device_free(on);
    }
    return report;
}

static char *library_versions(void) {
    int major, minor, patch;
    zmq_version(&major, &minor, &patch);
    return text_format("ZeroMQ %d.%d.%d, Jansson %s", major, minor, patch, jansson_version_str());
}

static json_t *report_nvidia_libraries(void) {
    json_t *libraries = json_object();
    EACH (library, library_choice_loaded()) {
        json_object_set_new(
            libraries, library->name,
            json_build("{ss so}", "version", library->version.text, "folder", json_text(library->folder)));
        show(library->name, text_format("%s from %s", library->version.text, library->folder));
    }
    return libraries;
}

int doctor_main(int argc, char **argv) {
    text_list words =
        options_command(argc, argv, "",
                        "Names this machine's devices and libraries, and runs each kernel against the reference. It "
                        "fails if a kernel is wrong, or if cuBLASLt or cuDNN should serve and does not.",
                        options, &settings);
    text_list_free(&words);
    const gpu_backend *backend;
    int gpus = 0;
    error absence;
    bool found = settings.device != DEVICE_CPU && gpu_find(&backend, &gpus, &absence);
    if (!found && settings.device == DEVICE_CUDA)
        return error_print("gradpipe doctor", &absence);
    json_t *devices = json_array(), *report = json_build("{so}", "devices", devices);
    say(report, "libraries", "libraries", library_versions());
    if (settings.device != DEVICE_CUDA)
        json_array_append_new(devices, try_device((device_settings){"auto", .threads = cores_for_each(1)}, "cpu"));
    if (!found && settings.device != DEVICE_CPU)
        say(report, "gpu", "gpu", text_format("none: %s", absence.text));
    for (int ordinal = 0; ordinal < gpus; ordinal++)
        json_array_append_new(
            devices, try_device((device_settings){"cuda", 1, .ordinal = ordinal}, path_format("gpu %d", ordinal).text));
    figure version;
    if (found)
        say(report, "nccl", "nccl",
            nccl_find(&version, &absence) ? text_copy(version.text) : text_format("none: %s", absence.text));
    json_object_set_new(report, "nvidia_libraries", report_nvidia_libraries());
    json_object_set_new(report, "ok", json_boolean(failures == 0));
    if (settings.json)
        json_print(report);
    json_decref(report);
    if (failures)
        fprintf(stderr, "gradpipe doctor: %" PRId64 " check%s failed\n", failures, failures == 1 ? "" : "s");
    return failures ? ERR_SYSTEM : 0;
}
