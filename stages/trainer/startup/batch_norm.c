/* Batch norm normalises each pass by itself, so for such a model the replicas and the micro-batch are part of the
 * maths, and a resume must keep them. */
#include "formats/run/checkpoint.h"
#include "startup.h"

typedef struct {
    int64_t replicas, rows;
} norm_groups;

static norm_groups present_groups(const trainer *self) {
    return (norm_groups){layout_replica_in_run(&self->layout).size, self->micro_rows};
}

static int64_t earlier_count(const trainer *self, const char *key, int64_t fallback) {
    const char *value = stage_earlier_value(self->stage, key);
    const int64_t count = value ? strtoll(value, NULL, 10) : 0;
    return count > 0 && count <= INT32_MAX ? count : fallback;
}

/* The first release's checkpoints do not state the groups, so they are worked out from the keys of its last start. */
static norm_groups earlier_groups(const trainer *self) {
    const char *name = self->stage->name;
    const file_path replicas_key = path_format("%.*s.replicas", (int)strcspn(name, "."), name);
    const int64_t replicas = earlier_count(self, replicas_key.text, layout_processes(&self->layout.shape)) *
                             earlier_count(self, "run.hosts", MAX(self->stage->hosts, 1));
    const int64_t share = divide_up(earlier_count(self, "loader.batch", INT32_MAX), replicas);
    return (norm_groups){replicas, MIN(earlier_count(self, "loader.micro_batch", self->micro_rows), share)};
}

bool trainer_check_norm_groups(trainer *self, error *err) {
    const json_t *start = stage_fact(self->stage, "start");
    json_t *index;
    if (!self->architecture.has.batch_norm || self->stage->host_rank > 0 || !json_get_text(start, "checkpoint") ||
        json_get_flag(start, "branch"))
        return true;
    if (!checkpoint_read_index(json_get_text(start, "checkpoint"), &index, err))
        return false;
    const json_t *state = json_object_get(index, "state");
    norm_groups saved = {json_get_integer(state, "norm_replicas", 0), json_get_integer(state, "norm_rows", 0)};
    json_decref(index);
    saved = saved.replicas ? saved : earlier_groups(self);
    const norm_groups now = present_groups(self);
    return (saved.replicas == now.replicas && saved.rows == now.rows) ||
           fail(err, ERR_INPUT,
                "cannot resume %s with other groups for batch norm: it was trained with loader.micro_batch=%" PRId64
                " and, over all hosts, trainer.replicas=%" PRId64 ", not %" PRId64 " and %" PRId64
                "; to resume, set those",
                self->stage->folder, saved.rows, saved.replicas, now.rows, now.replicas);
}

void trainer_record_norm_groups(trainer *self) {
    const norm_groups groups = self->architecture.has.batch_norm ? present_groups(self) : (norm_groups){0};
    self->state.run.norm_replicas = groups.replicas;
    self->state.run.norm_rows = groups.rows;
}
