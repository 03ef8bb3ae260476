#include "compute/nvidia/nvidia_libraries.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include "base/file.h"

/* Earlier ones read a stale workspace in the ragged backward, or copy from the host inside a CUDA graph. Neither shows
 * in a plan's first result. */
enum { OLDEST_CUDNN = 91801 };

static bool load_file(const nvidia_copy *copy, const char *name, void **handle, error *err) {
    const file_path path = path_join(copy->folder, name);
    if (!path_exists(path.text))
        return fail(err, ERR_INPUT, "it lacks %s", name);
    *handle = dlopen(path.text, RTLD_LAZY);
    return *handle || fail(err, ERR_INPUT, "%s", dlerror());
}

static bool load_function(const nvidia_copy *copy, const char *name, const char *symbol, void *function, error *err) {
    void *handle;
    if (!load_file(copy, name, &handle, err))
        return false;
    void *address = dlsym(handle, symbol);
    memcpy(function, &address, sizeof address);
    return address || fail(err, ERR_INPUT, "%s", dlerror());
}

nvidia_version nvidia_version_of(size_t number) {
    return (nvidia_version){(int)(number / 10000), (int)(number / 100 % 100), (int)(number % 100)};
}

static bool load_cudart(const nvidia_copy *copy, nvidia_version *version, error *err) {
    int (*get)(int *), number = 0;
    if (!load_function(copy, copy->soname, "cudaRuntimeGetVersion", &get, err))
        return false;
    get(&number);
    *version = (nvidia_version){number / 1000, number % 1000 / 10, 0};
    return true;
}

static bool load_cublas(const nvidia_copy *copy, nvidia_version *version, error *err) {
    size_t (*get)(void);
    if (!load_function(copy, copy->soname, "cublasLtGetVersion", &get, err))
        return false;
    *version = nvidia_version_of(get());
    return true;
}

/* NVRTC opens its builtins by their bare name, which finds a copy that is loaded but not one that lies beside it. */
static bool load_nvrtc(const nvidia_copy *copy, nvidia_version *version, error *err) {
    int (*get)(int *, int *);
    void *builtins;
    if (!load_function(copy, copy->soname, "nvrtcVersion", &get, err))
        return false;
    get(&version->major, &version->minor);
    return load_file(copy, path_format("libnvrtc-builtins.so.%d.%d", version->major, version->minor).text, &builtins,
                     err);
}

/* cuDNN opens its parts by name as it needs them, takes them from any folder, and aborts if one is missing. */
static bool load_cudnn_parts(const nvidia_copy *copy, const char *suffix, error *err) {
    const char *parts[] = {"ops", "cnn", "heuristic", "engines_precompiled", "engines_runtime_compiled"};
    void *part;
    bool ok = true;
    for (size_t i = 0; ok && i < COUNT(parts); i++)
        ok = load_file(copy, path_format("libcudnn_%s%s", parts[i], suffix).text, &part, err);
    text_list names = {0}; /* later releases have more parts */
    ok = ok && folder_list(copy->folder, &names, err);
    EACH (name, &names)
        if (ok && text_starts(*name, "libcudnn_") && text_ends(*name, suffix))
            ok = load_file(copy, *name, &part, err);
    text_list_free(&names);
    return ok;
}

static bool load_cudnn(const nvidia_copy *copy, nvidia_version *version, error *err) {
    const char *suffix = strstr(copy->soname, ".so");
    const file_path graph = path_format("libcudnn_graph%s", suffix);
    size_t (*get)(void), (*get_cuda)(void), (*get_cuda_in_use)(void);
    if (!load_function(copy, graph.text, "cudnnGetVersion", &get, err) ||
        !load_function(copy, graph.text, "cudnnGetCudartVersion", &get_cuda, err))
        return false;
    *version = nvidia_version_of(get());
    if (copy->cuda_major && get_cuda() / 1000 != (size_t)copy->cuda_major)
        return fail(err, ERR_INPUT, "it is for CUDA %zu", get_cuda() / 1000);
    if (get() < OLDEST_CUDNN)
        return fail(err, ERR_INPUT, "%d.%d.%d is too old", version->major, version->minor, version->patch);
    if (!load_cudnn_parts(copy, suffix, err) ||
        !load_function(copy, copy->soname, "cudnnGetCudartVersion", &get_cuda_in_use, err))
        return false;
    /* It looks for libcudnn_graph.so.9.19.0 before .so.9, and a wheel has only the latter. */
    return get_cuda_in_use() == get_cuda() ||
           fail(err, ERR_INPUT, "it takes its parts from the same release for CUDA %zu in another folder",
                get_cuda_in_use() / 1000);
}

/* No function tells it. The banner, such as "NCCL version 2.28.9+cuda13.0", lies before the kernels. 0 if not found. */
static int nccl_cuda_major(const nvidia_copy *copy) {
    const size_t most_bytes = 16 << 20;
    const int file = open(path_join(copy->folder, copy->soname).text, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return 0;
    char *start = allocate(most_bytes + 1, 1);
    const ssize_t size = read(file, start, most_bytes);
    const char *mark = memmem(start, (size_t)MAX(size, 0), "+cuda", strlen("+cuda"));
    const int major = mark ? (int)strtol(mark + strlen("+cuda"), NULL, 10) : 0;
    free(start);
    close(file);
    return major;
}

/* NCCL has a CUDA runtime of its own inside. An older one does no harm, but a newer one may need a newer driver. */
static bool load_nccl(const nvidia_copy *copy, nvidia_version *version, error *err) {
    int (*get)(int *), number = 0;
    const int cuda_major = nccl_cuda_major(copy);
    if (copy->cuda_major && cuda_major > copy->cuda_major)
        return fail(err, ERR_INPUT, "it is for CUDA %d", cuda_major);
    if (!load_function(copy, copy->soname, "ncclGetVersion", &get, err))
        return false;
    get(&number);
    *version = nvidia_version_of((size_t)number);
    return true;
}

const nvidia_library nvidia_libraries[] = {
    {"cudart", "libcudart.so.", "nvidia-cuda-runtime", true, load_cudart},
    {"cuBLASLt", "libcublasLt.so.", "nvidia-cublas", true, load_cublas},
    {"NVRTC", "libnvrtc.so.", "nvidia-cuda-nvrtc", true, load_nvrtc},
    {"cuDNN", "libcudnn.so.", "nvidia-cudnn", false, load_cudnn},
    {"NCCL", "libnccl.so.", "nvidia-nccl", false, load_nccl},
    {0},
};

void nvidia_library_requirement(const nvidia_library *library, int cuda_major, buffer *out) {
    const nvidia_version oldest = nvidia_version_of(OLDEST_CUDNN);
    if (library->load == load_cudnn)
        buffer_print(out, " '%s-cu%d>=%d.%d.%d,<%d'", library->package, cuda_major, oldest.major, oldest.minor,
                     oldest.patch, oldest.major + 1);
    else if (library->soname_has_cuda_major && cuda_major > 12) /* the toolkit's packages lost their suffix then */
        buffer_print(out, " '%s==%d.*'", library->package, cuda_major);
    else
        buffer_print(out, " %s-cu%d", library->package, cuda_major);
}
