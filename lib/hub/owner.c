#include "hub/owner.h"

#include <stdarg.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/system/meter.h"
#include "hub/hub.h"
#include "wire/events.h"

static const double REPORT_SECONDS = 0.1;

static struct {
    stage *stage;
    json_t *pins;
    meter bar;
    char doing[256];
    int64_t done_bytes, total_bytes;
    double report_time;
} self;

void hub_add_pins(json_t *pins) {
    if (!self.pins)
        self.pins = json_object();
    json_object_update_missing(self.pins, pins);
}

void hub_join(stage *owner) {
    self.stage = owner;
    hub_add_pins(json_object_get(owner->hello, "pins"));
}

static file_path pin_name(const hub_name *name) {
    return path_format("%s@%s", hub_name_text(name).text, name->revision);
}

const char *hub_owner_pinned(const hub_name *name) {
    const char *commit = json_get_text(self.pins, pin_name(name).text);
    return hub_is_hash(commit, HUB_COMMIT_DIGITS) ? commit : NULL;
}

void hub_owner_pin(const hub_name *name, const char *commit) {
    if (self.stage)
        stage_tell(self.stage,
                   message_new("pin", 0, json_build("{ss ss}", "name", pin_name(name).text, "value", commit)));
}

static void report(void) {
    self.report_time = clock_seconds();
    if (!self.stage) {
        meter_draw(&self.bar, self.doing, self.done_bytes, self.total_bytes);
        return;
    }
    stage_tell(self.stage, message_new("progress", 0,
                                       json_build("{so sI sI}", "doing", json_text(self.doing), "done_bytes",
                                                  self.done_bytes, "total_bytes", self.total_bytes)));
    stage_attend(self.stage);
}

void hub_owner_tick(void) {
    if (clock_seconds() - self.report_time >= REPORT_SECONDS)
        report();
}

void hub_owner_progress(const char *doing, int64_t done_bytes, int64_t total_bytes) {
    if (total_bytes != self.total_bytes)
        self.report_time = 0;
    snprintf(self.doing, sizeof self.doing, "%s", doing);
    self.done_bytes = done_bytes;
    self.total_bytes = total_bytes;
    hub_owner_tick();
}

void hub_owner_rest(void) {
    if (!self.total_bytes)
        return;
    self.done_bytes = self.total_bytes;
    report();
    self.done_bytes = self.total_bytes = 0;
}

void hub_owner_pause(double seconds) {
    for (double end = clock_seconds() + seconds; clock_seconds() < end; hub_owner_tick())
        usleep((useconds_t)(MIN(seconds, REPORT_SECONDS) * 1e6));
}

void hub_owner_warn(const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    meter_clear(&self.bar);
    if (!self.stage)
        text_print_line(stderr, "gradpipe: warning: %s", text);
    else if (self.stage->rank == 0)
        event_warn(self.stage, "%s", text);
}
