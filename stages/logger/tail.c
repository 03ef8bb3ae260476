#include "tail.h"

#include <stdio.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/options.h"
#include "formats/run_folder.h"
#include "view.h"

typedef struct {
    bool follow, json;
    int64_t last;
} tail_settings;

#define AT(field) OPTION_AT(tail_settings, field)
static const option options[] = {
    {"follow", AT(follow), .fallback = "false", .help = "Or -f: go on printing until the run ends."},
    {"json", AT(json), .fallback = "false", .help = "Print the records as they are."},
    {"number", AT(last), .fallback = "all", .word = "all", .help = "Or -n: start this many records before the end."},
    {0},
};

typedef struct {
    tail_settings settings;
    file_path path;
    FILE *file;
    view view;
    double last_time; /* of the newest record printed */
    char *line;
    size_t capacity;
} follower;

/* The length of the next whole line; 0 if it is not all written yet. */
static size_t next_line(follower *self) {
    clearerr(self->file);
    ssize_t size = getline(&self->line, &self->capacity, self->file);
    if (size > 0 && self->line[size - 1] == '\n')
        return (size_t)size;
    if (size > 0)
        fseeko(self->file, -size, SEEK_CUR);
    return 0;
}

static int64_t count_lines(follower *self) {
    int64_t lines = 0;
    while (next_line(self))
        lines++;
    fseeko(self->file, 0, SEEK_SET);
    return lines;
}

/* Passes over the first `hidden` lines, and those that are not newer than `after`. */
static void print_lines(follower *self, int64_t hidden, double after) {
    for (size_t size; (size = next_line(self));) {
        bool hide = hidden-- > 0;
        if (hide && !strstr(self->line, "\"event\":\"start\""))
            continue;
        json_t *record = json_loadb(self->line, size, JSON_ALLOW_NUL, NULL);
        double time = json_get_figure(record, "time");
        view_follow(&self->view, record);
        if (record && !hide && !(time <= after)) {
            char *text = self->settings.json ? NULL : view_text(&self->view, record, false);
            printf("%s%s", text ? text : self->line, text ? "\n" : "");
            free(text);
        }
        self->last_time = time > self->last_time ? time : self->last_time;
        json_decref(record);
    }
    fflush(stdout);
}

/* A resume replaces the file when it drops the steps past its checkpoint. */
static bool was_replaced(const follower *self) {
    struct stat held, named;
    return fstat(fileno(self->file), &held) == 0 && stat(self->path.text, &named) == 0 && held.st_ino != named.st_ino;
}

static void catch_up(follower *self) {
    if (self->file) {
        bool replaced = was_replaced(self);
        print_lines(self, 0, 0);
        if (!replaced)
            return;
        fclose(self->file);
        fputs("gradpipe tail: the run went back to a checkpoint; the steps after it will come again\n", stderr);
    }
    self->file = fopen(self->path.text, "re");
    bool from_end = self->last_time == 0 && self->settings.last != OPTION_UNSET;
    if (self->file)
        print_lines(self, from_end ? count_lines(self) - self->settings.last : 0, self->last_time);
}

int tail_main(int argc, char **argv) {
    static follower self;
    text_list words = options_command(argc, argv, "RUN", "Prints a run's records.", options, &self.settings);
    file_path run = path_expand(words.items[0]);
    text_list_free(&words);
    const useconds_t pause_us = 100000;
    /* It may have been started together with the run. */
    for (double deadline = clock_seconds() + 2;
         self.settings.follow && !run_folder_is(run.text) && clock_seconds() < deadline;)
        usleep(pause_us);
    error err;
    if (!run_folder_require(run.text, &err))
        return error_print("gradpipe tail", &err);
    self.path = path_join(run.text, RUN_METRICS);
    for (;; usleep(pause_us)) {
        bool goes_on =
            self.settings.follow && run_folder_is_held(run.text); /* asked first, so the last records are not missed */
        catch_up(&self);
        if (!goes_on || ferror(stdout))
            return 0;
    }
}
