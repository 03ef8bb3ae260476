#include "run_status.h"

#include <math.h>

#include "base/clock.h"
#include "base/system/proc.h"
#include "formats/run/run_folder.h"

static const char *text_or(const json_t *object, const char *key, const char *fallback) {
    const char *text = json_get_text(object, key);
    return text ? text : fallback;
}

static process_status entry_from(const json_t *stage, bool live) {
    const json_t *now = live ? stage : NULL;
    return (process_status){.name = text_or(stage, "name", "?"),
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

run_status run_status_read(const char *run_folder) {
    run_status self = {0};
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

/* On another machine that shares the folder, the same pid is some other process. */
static bool is_here(const run_status *self, const process_status *entry) {
    proc_status leader;
    return entry->pid > 0 && entry->pid <= INT_MAX && proc_read((pid_t)entry->pid, &leader) && !leader.is_zombie &&
           leader.parent == self->pid && leader.group == entry->pid;
}

static void measure_usage(run_status *self) {
    proc_group_usage *usage = NEW_ARRAY(proc_group_usage, self->entries.count);
    for (size_t i = 0; i < self->entries.count; i++)
        usage[i].group = is_here(self, &self->entries.items[i]) ? (pid_t)self->entries.items[i].pid : 0;
    proc_sum_groups(usage, self->entries.count);
    EACH (entry, &self->entries) {
        const proc_group_usage *own = &usage[entry - self->entries.items];
        entry->resident_bytes = own->group ? own->resident_bytes : NAN;
        entry->processor_seconds = own->group ? own->processor_seconds : NAN;
        entry->frozen = own->stopped;
    }
    free(usage);
}

void run_status_measure(run_status *self, const run_status *earlier) {
    if (!self->live)
        return;
    self->measured_time = clock_seconds();
    measure_usage(self);
    EACH (entry, &self->entries) {
        const process_status *before = run_status_find(earlier, entry->name);
        double used = before && before->pid == entry->pid ? entry->processor_seconds - before->processor_seconds : NAN;
        entry->cores = used >= 0 ? used / (self->measured_time - earlier->measured_time) : NAN;
    }
}

void run_status_free(run_status *self) {
    json_decref(self->status);
    free(self->entries.items);
}

const process_status *run_status_find(const run_status *self, const char *name) {
    EACH (entry, &self->entries)
        if (text_equal(entry->name, name))
            return entry;
    return NULL;
}

bool process_is_of(const char *name, const char *stage) {
    return text_starts(name, stage) && (name[strlen(stage)] == '\0' || name[strlen(stage)] == '.');
}
