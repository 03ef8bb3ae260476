/* What `gradpipe ctl add` does differently from a swap: the new logger has no predecessor, and no place yet. */
#include "supervisor.h"

bool joining_fits_in_place(const supervisor *self, const pipeline_stage *logger) {
    EACH (owner, &self->line->stages)
        if (stage_declared_port(owner, "events", "out") && !json_get_flag(owner->description, "dials_added"))
            return false;
    return !json_get_flag(logger->description, "common_segment");
}

static void move_processes(supervisor *self, const pipeline_stage *from, pipeline_stage *to) {
    EACH (each, &self->processes)
        if ((*each)->owner == from)
            (*each)->owner = to;
}

static bool wiring_is_open(const supervisor *self) {
    return self->wires.common_segments != NULL;
}

pipeline_stage *joining_install(supervisor *self, pipeline_stage logger) {
    pipeline_stage *place = pipeline_join(self->line, logger);
    move_processes(self, place, place + 1);
    if (wiring_is_open(self))
        wiring_add_logger(&self->wires, place);
    return place;
}

void joining_uninstall(supervisor *self, pipeline_stage *logger) {
    /* A process of it may not have been reaped yet, and its place can be taken before then. */
    static VECTOR(pipeline_stage *) departed;
    PUSH(&departed, memcpy(NEW(pipeline_stage), logger, sizeof *logger));
    move_processes(self, logger, departed.items[departed.count - 1]);
    move_processes(self, logger + 1, logger);
    if (wiring_is_open(self) && !self->swap.in_place) /* all are about to start again, with a new wiring */
        wiring_close(&self->wires);
    pipeline_leave(self->line);
    if (wiring_is_open(self))
        wiring_remove_logger(&self->wires);
}

void joining_announce(supervisor *self, const pipeline_stage *logger) {
    EACH (each, &self->processes)
        if (stage_declared_port((*each)->owner, "events", "out"))
            process_tell(*each, wiring_announce_logger(&self->wires, logger));
}
