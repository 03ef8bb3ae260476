/* Asks the kernel how much memory there is. It also has the last three functions of memory.h. */
#include "base/memory_limit.h"

#include <unistd.h>

#include "base/file.h"

/* The number after `label` on the first line of `path` that starts with it, or -1. */
static int64_t read_figure(const char *path, const char *label) {
    FILE *file = fopen(path, "re");
    if (!file)
        return -1;
    int64_t found = -1;
    for (char line[256]; fgets(line, sizeof line, file);) {
        if (!text_starts(line, label))
            continue;
        char *end;
        const int64_t value = strtoll(line + strlen(label), &end, 10);
        found = end > line + strlen(label) ? value : -1;
        break;
    }
    fclose(file);
    return found;
}

typedef struct {
    const char *controllers; /* as a line of /proc/self/cgroup has them */
    const char *folder, *limit_file;
    const char *held[2]; /* the figures of memory.stat that cannot be dropped */
} hierarchy;

static const hierarchy hierarchies[] = {
    {"::", "", "memory.max", {"anon ", "shmem "}},
    {":memory:", "/memory", "memory.limit_in_bytes", {"total_rss ", "total_shmem "}},
};

/* A container may see its own group as the root, and then only the last of these folders is there. */
static void tighten(memory_limit *limit, const hierarchy *kind, const char *mount, char *group) {
    for (char *end = strchr(group, '\0'); end; end = strrchr(group, '/')) {
        *end = '\0';
        const file_path folder = path_format("%s%s%s", mount, kind->folder, group);
        const int64_t total = read_figure(path_join(folder.text, kind->limit_file).text, "");
        if (total <= 0 || total > INT64_C(1) << 60) /* version 1 writes a huge number for none */
            continue;
        int64_t left = total;
        for (size_t i = 0; i < COUNT(kind->held); i++) {
            const int64_t held = read_figure(path_join(folder.text, "memory.stat").text, kind->held[i]);
            left -= MAX(held, 0);
        }
        *limit = (memory_limit){MIN(limit->total_bytes, total), MIN(limit->left_bytes, left)};
    }
}

memory_limit memory_limit_read(const char *membership, const char *mount) {
    memory_limit limit = {INT64_MAX, INT64_MAX};
    buffer text = {0};
    text_list lines = file_read(membership, &text, &(error){0}) ? text_split(text.items, '\n') : (text_list){0};
    EACH (line, &lines) {
        char *controllers = strchrnul(*line, ':');
        for (const hierarchy *kind = hierarchies; kind < hierarchies + COUNT(hierarchies); kind++)
            if (text_starts(controllers, kind->controllers))
                tighten(&limit, kind, mount, controllers + strlen(kind->controllers));
    }
    text_list_free(&lines);
    free(text.items);
    return limit;
}

static memory_limit own_limit(void) {
    return memory_limit_read("/proc/self/cgroup", "/sys/fs/cgroup");
}

int64_t memory_total_bytes(void) {
    const int64_t machine = (int64_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE), group = own_limit().total_bytes;
    return MIN(machine, group);
}

int64_t memory_available_bytes(void) {
    const int64_t machine = read_figure("/proc/meminfo", "MemAvailable:") * 1024, group = own_limit().left_bytes;
    return MAX(MIN(machine, group), 0);
}

int64_t memory_resident_bytes(void) {
    const int64_t kibibytes = read_figure("/proc/self/status", "VmRSS:");
    return MAX(kibibytes, 0) * 1024;
}
