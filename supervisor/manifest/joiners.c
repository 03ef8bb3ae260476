/* The part of pipeline.h that lets loggers join a pipeline which is already assembled. */
#include "pipeline.h"

bool pipeline_check_joiner_name(const pipeline *self, const char *name, error *err) {
    if (!manifest_is_name(name) || text_equal(name, "run") || text_equal(name, "wiring"))
        return fail(err, ERR_INPUT,
                    "`%.80s` cannot name a stage; use up to 40 letters, digits, _ and -, other than run and wiring",
                    name);
    if (pipeline_find(self, name))
        return fail(err, ERR_INPUT, "the run already has a stage `%s`; choose another name, or swap that stage", name);
    return self->joiners < PIPELINE_MOST_JOINERS ||
           fail(err, ERR_INPUT, "at most %d loggers can be added to a run", PIPELINE_MOST_JOINERS);
}

bool pipeline_check_joiner(const pipeline *self, const pipeline_stage *logger, error *err) {
    const json_t *description = logger->description, *port = stage_declared_port(logger, "events", "in");
    if (!json_get_flag(port, "serves") || !json_get_flag(port, "many") || json_get_flag(port, "segment") ||
        json_array_size(json_object_get(description, "ports")) != 1 ||
        json_array_size(json_object_get(description, "facts")) || logger->processes != 1)
        return fail(err, ERR_INPUT,
                    "only a logger can be added: one process without facts, whose one port serves the events of many");
    bool is_kept = pipeline_needs_added_logger(self);
    EACH (each, &self->stages)
        is_kept |= json_get_flag(each->description, "keeps_record");
    return !is_kept || !json_get_flag(description, "keeps_record") ||
           fail(err, ERR_INPUT, "that logger writes metrics.jsonl, which one of the run's loggers does already");
}

pipeline_stage *pipeline_join(pipeline *self, pipeline_stage logger) {
    CHECK(self->joiners++ < PIPELINE_MOST_JOINERS);
    const size_t place = self->stages.count - pipeline_has_added_logger(self);
    pipeline_stage *all = self->stages.items;
    memmove(all + place + 1, all + place, (self->stages.count++ - place) * sizeof *all);
    all[place] = logger;
    PUSH(&self->manifest.edges,
         (manifest_edge){text_copy("*"), text_copy(logger.name), .origin = text_copy(logger.origin)});
    return &all[place];
}

void pipeline_leave(pipeline *self) {
    CHECK(self->joiners-- > 0);
    const size_t place = self->stages.count - 1 - pipeline_has_added_logger(self);
    pipeline_stage *all = self->stages.items;
    memmove(all + place, all + place + 1, (--self->stages.count - place) * sizeof *all);
    manifest_edge *edge = &self->manifest.edges.items[--self->manifest.edges.count];
    free(edge->from), free(edge->to), free(edge->origin);
}
