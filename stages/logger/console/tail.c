#include "tail.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/options.h"
#include "formats/run/run_folder.h"
#include "listing.h"
#include "stages/logger/journal/follower.h"
#include "step_text.h"
#include "view.h"

typedef struct {
    bool follow, json, table;
    int64_t last;
} tail_settings;

#define AT(field) OPTION_AT(tail_settings, field)
static const option options[] = {
    {"follow", AT(follow), .fallback = "false", .help = "Or -f: go on printing until the run ends."},
    {"json", AT(json), .fallback = "false", .help = "Print the records as they are."},
    {"table", AT(table), .fallback = "false",
     .help = "Print columns as on a terminal, COLUMNS wide, also into a pipe."},
    {"number", AT(last), .fallback = "all", .word = "all", .help = "Or -n: start this many records before the end."},
    {0},
};

typedef struct {
    tail_settings settings;
    file_path run;
    follower lines;
    step_line step;
    buffer text;
    view view;
    listing table;
    frame_style style;
} tail;

static void print_step(tail *self) {
    view_follow_step(&self->view, self->step.time, self->step.step_seconds);
    if (self->settings.table) {
        frame out = {.style = self->style};
        listing_put_step(&self->table, &out, &self->view, &self->step, false);
        frame_print(&out, stdout);
        return;
    }
    self->text.count = 0;
    step_text_add(&self->text, &self->step, self->view.steps, self->view.seconds_a_step);
    puts(self->text.items);
}

static void print_record(tail *self, const json_t *record) {
    view_follow(&self->view, record);
    if (self->settings.table) {
        frame out = {.style = self->style};
        listing_put_record(&self->table, &out, &self->view, record);
        frame_print(&out, stdout);
        return;
    }
    char *text = view_text(&self->view, record);
    puts(text);
    free(text);
}

/* A line that is no record is passed over. */
static void print_line(tail *self, const char *line, size_t size) {
    const bool is_step = step_line_read(&self->step, line, size);
    json_t *record = is_step ? NULL : json_loadb(line, size, JSON_ALLOW_NUL, NULL);
    if (self->settings.json && (is_step || record))
        fwrite(line, size, 1, stdout);
    else if (is_step)
        print_step(self);
    else if (record)
        print_record(self, record);
    json_decref(record);
}

static void print_new_lines(tail *self) {
    self->style = frame_style_of_output(); /* the terminal may have been resized */
    size_t size;
    for (const char *line; !ferror(stdout) && (line = follower_next(&self->lines, &size));)
        print_line(self, line, size);
    fflush(stdout);
}

/* Leaves only the last `kept` lines to be read. Of the others, those that give the run's length still count. */
static void pass_over_earlier_lines(tail *self, int64_t kept) {
    static const char start[] = "\"event\":\"start\"";
    int64_t count = 0;
    size_t size;
    while (follower_next(&self->lines, &size))
        count++;
    follower_rewind(&self->lines);
    for (const char *line; count-- > kept && (line = follower_next(&self->lines, &size));) {
        json_t *record = memmem(line, size, start, strlen(start)) ? json_loadb(line, size, JSON_ALLOW_NUL, NULL) : NULL;
        view_follow(&self->view, record);
        json_decref(record);
    }
}

static void print_rollback(tail *self, int64_t step) {
    json_t *record = json_build("{ss sf sI}", "event", "rollback", "time", clock_unix_seconds(), "step", step);
    buffer line = {0};
    json_append(&line, record, 0);
    buffer_append(&line, "\n", 1);
    print_line(self, line.items, line.count);
    free(line.items);
    json_decref(record);
}

/* Given a line that a rollback dropped, the highest step that the run can have gone back to. */
static int64_t step_before(const char *line, size_t size) {
    json_t *record = json_loadb(line, size, JSON_ALLOW_NUL, NULL);
    const char *event = json_get_text(record, "event");
    bool undoes_step = !text_equal(event, "done") && !text_equal(event, "finish") &&
                       !json_object_get(record, "best_step"); /* those may only be written anew */
    int64_t step = undoes_step ? json_get_integer(record, "step", -1) : -1;
    json_decref(record);
    return step < 0 ? INT64_MAX : MAX(step - 1, 0);
}

/* The new file starts with the lines of the old one that were kept, in their order. So reading the two side by side
 * finds the first line that is new, which the records' times cannot: those of different stages are not in order. */
static void change_files(tail *self) {
    follower fresh = follower_new(self->run.text);
    int64_t kept_step = INT64_MAX;
    size_t old_size, size;
    const char *line = follower_next(&fresh, &size);
    follower_rewind(&self->lines);
    for (const char *old; (old = follower_next(&self->lines, &old_size));) {
        if (line && size == old_size && memcmp(line, old, size) == 0) {
            line = follower_next(&fresh, &size);
        } else {
            int64_t before = step_before(old, old_size);
            kept_step = MIN(kept_step, before);
        }
    }
    if (kept_step != INT64_MAX)
        print_rollback(self, kept_step);
    if (line)
        print_line(self, line, size);
    follower_free(&self->lines);
    self->lines = fresh;
}

static void catch_up(tail *self) {
    for (;; change_files(self)) {
        bool stale = follower_is_stale(&self->lines); /* asked first, so that its last lines are not missed */
        print_new_lines(self);
        if (!stale || ferror(stdout))
            return;
    }
}

/* A reader that closes the pipe early, as `head` does, is no failure. */
static bool check_output(error *err) {
    return !ferror(stdout) || errno == EPIPE || fail_errno(err, ERR_SYSTEM, "writing the output");
}

int tail_main(int argc, char **argv) {
    static tail self;
    text_list words = options_command(argc, argv, "RUN", "Prints a run's records.", options, &self.settings);
    self.run = path_expand(words.items[0]);
    text_list_free(&words);
    const useconds_t pause_us = 100000;
    /* `tail` may have been started together with the run, before its folder exists. */
    for (double deadline = clock_seconds() + 2;
         self.settings.follow && !run_folder_is(self.run.text) && clock_seconds() < deadline;)
        usleep(pause_us);
    error err;
    if (self.settings.table && self.settings.json && !fail(&err, ERR_INPUT, "give --table or --json, not both"))
        return error_print("gradpipe tail", &err);
    if (!run_folder_require(self.run.text, &err))
        return error_print("gradpipe tail", &err);
    self.settings.table |= isatty(STDOUT_FILENO);
    self.lines = follower_new(self.run.text);
    if (self.settings.last != OPTION_UNSET)
        pass_over_earlier_lines(&self, self.settings.last);
    for (;; usleep(pause_us)) {
        /* Asked first, so that the last records are not missed. */
        bool goes_on = self.settings.follow && run_folder_is_held(self.run.text);
        catch_up(&self);
        if (!check_output(&err) || !follower_check(&self.lines, &err))
            return error_print("gradpipe tail", &err);
        if (!goes_on || ferror(stdout))
            return 0;
    }
}
