#include "replay.h"

#include <string.h>

/* Some 30 ms on an H100. The launches of a deep model take a third of that. */
static const double MOST_FLOPS = 1.5e13;

static bool same_key(const replay_key *a, const replay_key *b) {
    return memcmp(&a->shape, &b->shape, sizeof a->shape) == 0 && a->trains == b->trains &&
           a->gradient_scale == b->gradient_scale && a->resting_bytes == b->resting_bytes;
}

replay *replay_find(replay_cache *cache, const tape *t) {
    const replay_key key = {t->rows->shape, t->recording, t->gradient_scale, t->device->used_bytes};
    if (!t->device->gpu)
        return NULL;
    for (replay *each = cache->kept; each < cache->kept + cache->count; each++)
        if (same_key(&each->key, &key))
            return each;
    /* The pass before has built the libraries' plans and taken the memory, neither of which a graph may do. */
    bool repeats = same_key(&cache->last, &key);
    cache->last = key;
    if (!repeats || cache->last_flops > MOST_FLOPS || cache->count == COUNT(cache->kept) ||
        !t->device->gpu->may_record(t->device))
        return NULL;
    cache->kept[cache->count] = (replay){.key = key};
    return &cache->kept[cache->count++];
}

bool replay_begin(replay *self, tape *t, int phase) {
    if (!self || self->phases[phase].graph)
        return !self;
    self->phases[phase].flops = t->flops;
    t->device->gpu->record_begin(t->device);
    return true;
}

void replay_end(replay *self, tape *t, int phase) {
    if (!self)
        return;
    device *on = t->device;
    replay_phase *part = &self->phases[phase];
    if (part->graph) {
        t->flops += part->flops;
        on->peak_bytes = part->peak_bytes;
    } else {
        *part = (replay_phase){on->gpu->record_end(on), t->flops - part->flops, on->peak_bytes};
    }
    on->gpu->replay(on, part->graph);
}
