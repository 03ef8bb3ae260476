#include "base/system/proc.h"

#include <unistd.h>

#include "base/file.h"

static bool parse_stat(char *text, proc_status *out) {
    enum { STATE = 3, PARENT, GROUP, USER_TICKS = 14, CHILDREN_SYSTEM_TICKS = 17, RESIDENT_PAGES = 24 };
    char *at = strrchr(text, ')'); /* the end of its name, which may hold anything */
    if (!at || strlen(at) < strlen(") S "))
        return false;
    *out = (proc_status){.stopped = at[2] == 'T', .is_zombie = at[2] == 'Z'};
    at += strlen(") S");
    double fields[RESIDENT_PAGES + 1];
    for (int i = STATE + 1; i <= RESIDENT_PAGES; i++)
        fields[i] = strtod(at, &at);
    for (int i = USER_TICKS; i <= CHILDREN_SYSTEM_TICKS; i++)
        out->processor_seconds += fields[i] / (double)sysconf(_SC_CLK_TCK);
    out->parent = (pid_t)fields[PARENT];
    out->group = (pid_t)fields[GROUP];
    out->resident_bytes = fields[RESIDENT_PAGES] * (double)sysconf(_SC_PAGESIZE);
    return true;
}

bool proc_read(pid_t pid, proc_status *out) {
    buffer text = {0};
    const bool ok = file_read(path_format("/proc/%d/stat", (int)pid).text, &text, &(error){0}) && text.count &&
                    parse_stat(text.items, out);
    free(text.items);
    return ok;
}

void proc_sum_groups(proc_group_usage *groups, size_t count) {
    text_list names = {0};
    folder_list("/proc", &names, &(error){0});
    EACH (name, &names) {
        const pid_t pid = (pid_t)strtol(*name, NULL, 10), group = pid > 0 ? getpgid(pid) : -1;
        proc_status found;
        for (proc_group_usage *sum = groups; group > 0 && sum < groups + count; sum++) {
            if (sum->group != group || !proc_read(pid, &found))
                continue;
            sum->stopped |= found.stopped;
            sum->processor_seconds += found.processor_seconds;
            sum->resident_bytes += found.resident_bytes;
        }
    }
    text_list_free(&names);
}
