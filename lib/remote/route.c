#include "remote/route.h"

#include <math.h>

/* What any call costs in packing and encryption, so that a span is not cut for nothing. */
static const double CALL_SECONDS = 1e-3;

figure layers_text(layer_range range) {
    figure written;
    snprintf(written.text, sizeof written.text, "%d:%d", (int)range.first, (int)range.end);
    return written;
}

static double hop_seconds(const holder *by, layer_range layers, int64_t tokens) {
    return CALL_SECONDS + by->delay_seconds + (double)(layer_count(layers) * tokens) / by->speed;
}

/* For each layer of `wanted`, the best way on from it. */
typedef struct {
    bool is_cut; /* a span starts or ends here; a cut anywhere else gains nothing */
    double seconds;
    hop next;
} junction;

static void mark_cut(junction *junctions, layer_range wanted, int64_t layer) {
    if (layer >= wanted.first && layer <= wanted.end)
        junctions[layer - wanted.first].is_cut = true;
}

static void choose_hop(junction *junctions, const holder_list *holders, layer_range rest, int64_t tokens) {
    junctions->seconds = INFINITY;
    for (int64_t end = rest.end; junctions->is_cut && end > rest.first; end--) {
        const junction *then = &junctions[end - rest.first];
        for (size_t i = 0; then->is_cut && i < holders->count; i++) {
            const hop next = {i, {rest.first, end}};
            const double seconds = hop_seconds(&holders->items[i], next.layers, tokens) + then->seconds;
            if (layers_cover(holders->items[i].layers, next.layers) && seconds < junctions->seconds)
                *junctions = (junction){true, seconds, next};
        }
    }
}

route route_plan(const holder_list *holders, layer_range wanted, int64_t tokens, bool in_one_hop) {
    junction *junctions = NEW_ARRAY(junction, layer_count(wanted) + 1);
    bool one_has_all = false;
    EACH (each, holders)
        one_has_all |= layers_cover(each->layers, wanted);
    for (size_t i = 0; !(in_one_hop && one_has_all) && i < holders->count; i++) {
        mark_cut(junctions, wanted, holders->items[i].layers.first);
        mark_cut(junctions, wanted, holders->items[i].layers.end);
    }
    mark_cut(junctions, wanted, wanted.first);
    mark_cut(junctions, wanted, wanted.end);
    for (int64_t layer = wanted.end - 1; layer >= wanted.first; layer--)
        choose_hop(&junctions[layer - wanted.first], holders, (layer_range){layer, wanted.end}, tokens);
    route hops = {0};
    for (int64_t layer = wanted.first; isfinite(junctions->seconds) && layer < wanted.end;) {
        PUSH(&hops, junctions[layer - wanted.first].next);
        layer = junctions[layer - wanted.first].next.layers.end;
    }
    free(junctions);
    return hops;
}

static double *layer_throughputs(const holder_list *holders, int64_t layers) {
    double *throughputs = NEW_ARRAY(double, layers), speeds = 0, measured = 0;
    EACH (each, holders) {
        speeds += each->speed;
        measured += each->speed > 0;
    }
    EACH (each, holders) {
        const double speed = each->speed > 0 ? each->speed : measured > 0 ? speeds / measured : 1;
        for (int64_t layer = each->layers.first; layer < MIN(each->layers.end, layers); layer++)
            throughputs[layer] += speed / (double)layer_count(each->layers);
    }
    return throughputs;
}

char *route_gaps(const holder_list *holders, int64_t layers) {
    double *throughputs = layer_throughputs(holders, layers);
    buffer text = {0};
    for (int64_t first = 0, end; first < layers; first = end + 1) {
        for (end = first; end < layers && throughputs[end] == 0;)
            end++;
        if (end > first)
            buffer_print(&text, "%s%s", text.count ? ", " : "", layers_text((layer_range){first, end}).text);
    }
    free(throughputs);
    return text.items;
}

static int ascending(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

layer_range route_weakest(const holder_list *holders, int64_t layers, int64_t count) {
    CHECK(count >= 1 && count <= layers);
    double *throughputs = layer_throughputs(holders, layers), *weakest = NEW_ARRAY(double, 2 * count),
           *sorted = weakest + count;
    layer_range chosen = {0};
    for (int64_t first = 0; first + count <= layers; first++) {
        memcpy(sorted, throughputs + first, (size_t)count * sizeof *sorted);
        qsort(sorted, (size_t)count, sizeof *sorted, ascending);
        int64_t at = 0;
        while (at < count - 1 && sorted[at] == weakest[at])
            at++;
        if (first > 0 && sorted[at] >= weakest[at])
            continue;
        memcpy(weakest, sorted, (size_t)count * sizeof *sorted);
        chosen = (layer_range){first, first + count};
    }
    free(throughputs);
    free(weakest);
    return chosen;
}
