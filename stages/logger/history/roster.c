#include "roster.h"

#include <dirent.h>
#include <math.h>
#include <unistd.h>

#include "base/clock.h"
#include "formats/run/run_folder.h"

static const char *text_or(const json_t *object, const char *key, const char *fallback) {
    const char *text = json_get_text(object, key);
    return text ? text : fallback;
}

static roster_entry entry_from(const json_t *stage, bool live) {
    const json_t *now = live ? stage : NULL;
    return (roster_entry){.name = text_or(stage, "name", "?"),
                          .state = live ? text_or(stage, "state", "?") : "exited",
                          .doing = json_get_text(now, "doing"),
                          .waits_for = json_get_text(now, "waits_for"),
                          .command = json_get_text(stage, "command"),
                          .table = json_object_get(now, "table"),
                          .pid = json_get_integer(stage, "pid", 0),
                          .waited_seconds = json_get_figure(now, "waited"),
                          .queue = json_get_figure(now, "queue"),
                          .restarts = json_get_figure(stage, "restarts"),
                          .resident_bytes = NAN,
                          .processor_seconds = NAN,
                          .cores = NAN};
}

roster roster_read(const char *run_folder) {
    roster self = {0};
    error ignored;
    bool held = run_folder_is_held(run_folder); /* asked first: a run that ends in between has written its last state */
    json_read_file(path_join(run_folder, RUN_STATUS).text, &self.status, &ignored);
    self.state = text_or(self.status, "state", "unknown");
    self.cause = json_get_text(self.status, "cause");
    self.pid = json_get_integer(self.status, "pid", 0);
    self.live =
        text_equal(self.state, "starting") || text_equal(self.state, "running") || text_equal(self.state, "paused");
    if (self.live && !held && !run_folder_is_held(run_folder)) {
        self.live = false;
        self.state = "failed";
        self.cause = "its supervisor was killed; run it again to resume";
    }
    size_t index;
    const json_t *stage;
    json_array_foreach (json_object_get(self.status, "stages"), index, stage)
        PUSH(&self.entries, entry_from(stage, self.live));
    return self;
}

typedef struct {
    char state;
    double parent, group, processor_seconds, resident_bytes;
} process;

/* From /proc/PID/stat alone: the files that apportion shared memory lock the process's mappings while they are read. */
static bool read_process(int64_t pid, process *out) {
    enum { STATE = 3, PARENT, GROUP, USER_TICKS = 14, CHILDREN_SYSTEM_TICKS = 17, RESIDENT_PAGES = 24 };
    char text[1024];
    FILE *file = fopen(path_format("/proc/%" PRId64 "/stat", pid).text, "re");
    if (!file)
        return false;
    text[fread(text, 1, sizeof text - 1, file)] = '\0';
    fclose(file);
    char *at = strrchr(text, ')'); /* the end of its name, which may hold anything */
    if (!at || strlen(at) < strlen(") S "))
        return false;
    *out = (process){.state = at[2]};
    at += strlen(") S");
    double fields[RESIDENT_PAGES + 1];
    for (int i = STATE + 1; i <= RESIDENT_PAGES; i++)
        fields[i] = strtod(at, &at);
    for (int i = USER_TICKS; i <= CHILDREN_SYSTEM_TICKS; i++)
        out->processor_seconds += fields[i] / (double)sysconf(_SC_CLK_TCK);
    out->parent = fields[PARENT];
    out->group = fields[GROUP];
    out->resident_bytes = fields[RESIDENT_PAGES] * (double)sysconf(_SC_PAGESIZE);
    return true;
}

/* On another machine that shares the folder, the same pid is some other process. */
static bool is_here(const roster *self, const roster_entry *entry) {
    process leader;
    return entry->pid > 0 && read_process(entry->pid, &leader) && leader.state != 'Z' &&
           leader.parent == (double)self->pid && leader.group == (double)entry->pid;
}

static void add_process(roster *self, int64_t pid) {
    process found;
    pid_t group = pid > 0 ? getpgid((pid_t)pid) : -1;
    EACH (entry, &self->entries) {
        if (entry->pid != group || isnan(entry->resident_bytes) || !read_process(pid, &found))
            continue;
        entry->resident_bytes += found.resident_bytes;
        entry->processor_seconds += found.processor_seconds;
        entry->frozen |= found.state == 'T';
    }
}

void roster_measure(roster *self, const roster *earlier) {
    DIR *all = self->live ? opendir("/proc") : NULL;
    if (!all)
        return;
    self->measured_time = clock_seconds();
    EACH (entry, &self->entries)
        if (is_here(self, entry))
            entry->resident_bytes = entry->processor_seconds = 0;
    for (struct dirent *each; (each = readdir(all));)
        add_process(self, strtoll(each->d_name, NULL, 10));
    closedir(all);
    EACH (entry, &self->entries) {
        const roster_entry *before = roster_find(earlier, entry->name);
        double used = before && before->pid == entry->pid ? entry->processor_seconds - before->processor_seconds : NAN;
        entry->cores = used >= 0 ? used / (self->measured_time - earlier->measured_time) : NAN;
    }
}

void roster_free(roster *self) {
    json_decref(self->status);
    free(self->entries.items);
}

const roster_entry *roster_find(const roster *self, const char *name) {
    EACH (entry, &self->entries)
        if (text_equal(entry->name, name))
            return entry;
    return NULL;
}

bool process_is_of(const char *name, const char *stage) {
    return text_starts(name, stage) && (name[strlen(stage)] == '\0' || name[strlen(stage)] == '.');
}
