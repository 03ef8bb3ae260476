#include "reporter.h"

#include "wire/events.h"

void report(reporter *self, const char *event, json_t *fields) {
    if (self->is_lead)
        self->logger_wait += event_send(self->stage, event, fields);
    else
        json_decref(fields);
}

void report_at_step(reporter *self, const char *event, int64_t step) {
    report(self, event, json_build("{sI}", "step", step));
}

void report_skip(reporter *self, int64_t step, const char *reason, int64_t total) {
    report(self, "skip", json_build("{sI ss sI}", "step", step, "reason", reason, "total", total));
}

void report_speed(reporter *self, int64_t step) {
    json_t *record = speed_record(&self->speed, step);
    if (record)
        report(self, "speed", record);
    else if (self->speed.steps_seen && self->is_lead)
        event_warn(self->stage, "no speed is reported: the %" PRId64 " steps since the run resumed were all warm-up",
                   self->speed.steps_seen);
}
