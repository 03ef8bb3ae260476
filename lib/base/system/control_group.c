/* Asks the kernel how much memory and processor time there is. The last three functions of memory.h are here too. */
#include "base/system/control_group.h"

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

/* Whether a line's list of controllers has this one. Version 2 lists none. */
static bool lists_controller(const char *line, const char *controller) {
    const char *list = strchrnul(line, ':') + (strchr(line, ':') != NULL);
    return strstr(path_format(",%.*s,", (int)strcspn(list, ":"), list).text, path_format(",%s,", controller).text);
}

/* The folders of the process's group and of all above it, for a controller of version 1, or with "" for version 2. A
 * container may see its own group as the root, and then only the last of them is there. */
static text_list group_folders(const char *groups_file, const char *mount, const char *controller) {
    buffer text = {0};
    text_list folders = {0},
              lines = file_read(groups_file, &text, &(error){0}) ? text_split(text.items, '\n') : (text_list){0};
    EACH (line, &lines) {
        char *group = lists_controller(*line, controller) ? strchr(*line, '/') : NULL;
        for (char *end = group ? strchr(group, '\0') : NULL; end; end = strrchr(group, '/')) {
            *end = '\0';
            PUSH(&folders, text_format("%s/%s%s", mount, controller, group));
        }
    }
    text_list_free(&lines);
    free(text.items);
    return folders;
}

static const struct {
    const char *controller, *limit_file;
    const char *held[2]; /* the figures of memory.stat that cannot be dropped */
} memory_files[] = {
    {"", "memory.max", {"anon ", "shmem "}},
    {"memory", "memory.limit_in_bytes", {"total_rss ", "total_shmem "}},
};

memory_limit memory_limit_read(const char *groups_file, const char *mount) {
    memory_limit limit = {INT64_MAX, INT64_MAX};
    for (size_t version = 0; version < COUNT(memory_files); version++) {
        text_list folders = group_folders(groups_file, mount, memory_files[version].controller);
        EACH (folder, &folders) {
            const int64_t total = read_figure(path_join(*folder, memory_files[version].limit_file).text, "");
            if (total <= 0 || total > INT64_C(1) << 60) /* version 1 writes a huge number for none */
                continue;
            int64_t left = total;
            for (size_t i = 0; i < COUNT(memory_files[version].held); i++) {
                const int64_t held = read_figure(path_join(*folder, "memory.stat").text, memory_files[version].held[i]);
                left -= MAX(held, 0);
            }
            limit = (memory_limit){MIN(limit.total_bytes, total), MIN(limit.left_bytes, left)};
        }
        text_list_free(&folders);
    }
    return limit;
}

static int64_t within_quota(int64_t cores, int64_t quota, int64_t period) {
    return quota > 0 && period > 0 ? MIN(cores, divide_up(quota, period)) : cores;
}

int64_t core_limit_read(const char *groups_file, const char *mount) {
    int64_t cores = INT64_MAX;
    text_list unified = group_folders(groups_file, mount, ""), own = group_folders(groups_file, mount, "cpu");
    EACH (folder, &unified) {
        const file_path path = path_join(*folder, "cpu.max"); /* QUOTA PERIOD */
        const int64_t quota = read_figure(path.text, "");
        cores = within_quota(cores, quota, read_figure(path.text, path_format("%" PRId64 " ", quota).text));
    }
    EACH (folder, &own)
        cores = within_quota(cores, read_figure(path_join(*folder, "cpu.cfs_quota_us").text, ""),
                             read_figure(path_join(*folder, "cpu.cfs_period_us").text, ""));
    text_list_free(&unified);
    text_list_free(&own);
    return cores;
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
