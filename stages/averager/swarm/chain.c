#include "chain.h"

#include "base/hash.h"

bool head_is_better(chain_head a, chain_head b) {
    return a.step != b.step ? a.step > b.step : a.targets != b.targets ? a.targets > b.targets : a.hash > b.hash;
}

json_t *head_write(chain_head head) {
    return json_build("{sI sI sI}", "step", head.step, "targets", head.targets, "hash", head.hash);
}

bool head_read(const json_t *written, chain_head *out) {
    *out = (chain_head){json_get_integer(written, "step", -1), json_get_integer(written, "targets", -1),
                        json_get_integer(written, "hash", -1)};
    return out->step >= 0 && out->step <= MOST_ROWS && out->targets >= 0 && out->targets <= MOST_NUMBER &&
           is_swarm_id(out->hash);
}

static bool is_count(int64_t value) {
    return value >= 0 && value <= MOST_ROWS;
}

/* Marks each owner with a `part.count` of 1. plan_read then sets the real parts. */
static bool read_members(const json_t *members, round_plan *out, int64_t *owners) {
    for (size_t i = 0; i < json_array_size(members); i++) {
        plan_member read = {0};
        int owns;
        if (json_unpack(json_array_get(members, i), "[IIIIb]", &read.id, &read.rows, &read.targets, &read.speed,
                        &owns) != 0 ||
            !is_swarm_id(read.id) || !is_count(read.rows) || !is_count(read.targets) || !is_count(read.speed) ||
            i == MOST_PEERS || plan_find(out, read.id))
            return false;
        read.part.count = owns;
        *owners += owns;
        out->targets += read.targets;
        PUSH(&out->members, read);
    }
    return *owners > 0;
}

bool plan_read(json_t *written, int64_t blocks, round_plan *out) {
    *out = (round_plan){.written = json_incref(written)};
    int64_t format, owners = 0, rank = 0;
    json_t *members;
    if (json_unpack(written, "{sI sI sI sI sI sI so s{}}", "id", &out->id, "leader", &out->leader, "parent",
                    &out->parent, "step", &out->step, "weights", &out->weights, "format", &format, "members", &members,
                    "sums") != 0 ||
        !is_swarm_id(out->id) || format < 0 || format >= CODEC_COUNT || !read_members(members, out, &owners)) {
        plan_free(out);
        return false;
    }
    out->format = (codec)format;
    EACH (each, &out->members) {
        const int64_t first = blocks * rank / owners;
        rank += each->part.count;
        each->part = (block_range){first, blocks * rank / owners - first};
    }
    return true;
}

void plan_free(round_plan *self) {
    json_decref(self->written);
    free(self->members.items);
    *self = (round_plan){0};
}

const plan_member *plan_find(const round_plan *self, int64_t id) {
    EACH (each, &self->members)
        if (each->id == id)
            return each;
    return NULL;
}

void chain_extend(chain *self, commit next) {
    CHECK(next.plan.parent == self->head.hash);
    const uint64_t hash = json_hash(hash_bytes(0, next.result, (size_t)next.bytes), next.plan.written);
    next.head = (chain_head){next.plan.step, MIN(self->head.targets + next.plan.targets, MOST_NUMBER), swarm_id(hash)};
    self->head = next.head;
    self->made_by = next.plan.id;
    self->log_bytes += next.bytes;
    PUSH(&self->log, next);
}

void chain_forget_oldest(chain *self) {
    commit *oldest = self->log.items;
    self->log_bytes -= oldest->bytes;
    plan_free(&oldest->plan);
    free(oldest->result);
    memmove(oldest, oldest + 1, --self->log.count * sizeof *oldest);
}

void chain_restart(chain *self, chain_head at) {
    EACH (each, &self->log) {
        plan_free(&each->plan);
        free(each->result);
    }
    free(self->log.items);
    *self = (chain){.head = at};
}

const commit *chain_after(const chain *self, int64_t parent) {
    EACH (each, &self->log)
        if (each->plan.parent == parent)
            return each;
    return NULL;
}

const commit *chain_made_by(const chain *self, int64_t plan_id) {
    EACH (each, &self->log)
        if (each->plan.id == plan_id)
            return each;
    return NULL;
}
