#include "cuda_graph.h"

#include <string.h>

/* Some 30 ms on an H100. The launches of a deep model take a third of that. */
static const double MOST_FLOPS = 1.5e13;

/* Recording costs as much as several passes, so a shape gives up its place only after this many without it. */
enum { IDLE_PASSES = 1000 };

static bool same_key(const cuda_graph_key *a, const cuda_graph_key *b) {
    return memcmp(&a->shape, &b->shape, sizeof a->shape) == 0 && a->trains == b->trains &&
           a->gradient_scale == b->gradient_scale && a->resting_bytes == b->resting_bytes;
}

/* NULL if it is new and there is no room. */
static cuda_graph *place_of(cuda_graph_cache *cache, device *on, const cuda_graph_key *key) {
    cuda_graph *idlest = cache->kept;
    for (cuda_graph *each = cache->kept; each < cache->kept + cache->count; each++) {
        if (same_key(&each->key, key))
            return each;
        idlest = each->last_pass < idlest->last_pass ? each : idlest;
    }
    if (cache->count < COUNT(cache->kept))
        idlest = &cache->kept[cache->count++];
    else if (cache->passes - idlest->last_pass < IDLE_PASSES)
        return NULL;
    for (size_t phase = 0; phase < COUNT(idlest->phases); phase++)
        if (idlest->phases[phase].graph)
            on->gpu->graph_release(on, idlest->phases[phase].graph);
    *idlest = (cuda_graph){.key = *key};
    return idlest;
}

/* Passes 4, 16, 64 and so on. */
static bool rechecks_plans(int64_t pass) {
    return pass > 1 && (pass & (pass - 1)) == 0 && __builtin_ctzll((uint64_t)pass) % 2 == 0;
}

void cuda_graph_begin_pass(cuda_graph_cache *cache, const tape *t, bool only_launches) {
    device *on = t->device;
    cache->current = NULL;
    cache->mode = GRAPH_OFF;
    cache->flops_before = t->flops;
    if (!on->traits.has_graphs || on->counting || !t->rows->shape.targets)
        return;
    const bool rechecks = rechecks_plans(++cache->passes);
    if (rechecks)
        on->gpu->recheck_plans(on);
    const cuda_graph_key key = {t->rows->shape, t->recording, t->gradient_scale, on->used_bytes};
    cuda_graph *same = cache->current = only_launches ? place_of(cache, on, &key) : NULL;
    if (same)
        same->last_pass = cache->passes;
    if (same && same->may_record && !rechecks && !on->profile)
        cache->mode = same->phases[0].graph ? GRAPH_REPLAYING : on->gpu->may_record(on) ? GRAPH_CAPTURING : GRAPH_OFF;
    device_note_call(on, cache->mode == GRAPH_OFF ? PATH_PASS_LAUNCHED : PATH_PASS_GRAPH);
}

void cuda_graph_end_pass(cuda_graph_cache *cache, const tape *t) {
    const bool settled = t->device->gpu && t->device->gpu->take_settled(t->device);
    if (cache->current && cache->mode == GRAPH_OFF)
        cache->current->may_record = settled && t->flops - cache->flops_before <= MOST_FLOPS;
}

void cuda_graph_begin_phase(cuda_graph_cache *cache, device *on, int phase) {
    if (cache->mode == GRAPH_CAPTURING) {
        cache->calls_before = on->paths.calls;
        on->gpu->record_begin(on);
    } else if (cache->mode == GRAPH_REPLAYING) {
        const cuda_graph_phase *part = &cache->current->phases[phase];
        on->gpu->replay(on, part->graph);
        path_counts_add(&on->paths.calls, &part->calls, 1);
        cache->kernels = device_mute(on);
    }
}

void cuda_graph_end_phase(cuda_graph_cache *cache, device *on, int phase) {
    if (cache->mode == GRAPH_CAPTURING) {
        cuda_graph_phase *part = &cache->current->phases[phase];
        *part = (cuda_graph_phase){on->gpu->record_end(on), on->paths.calls};
        path_counts_add(&part->calls, &cache->calls_before, -1);
        on->gpu->replay(on, part->graph);
    } else if (cache->mode == GRAPH_REPLAYING) {
        on->kernels = cache->kernels;
    }
}
