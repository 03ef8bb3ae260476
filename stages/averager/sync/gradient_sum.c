#include "gradient_sum.h"

#include "reduce.h"

enum { FLOAT_BYTES = sizeof(float) };

/* So that neither a sum of two nor its bytes overflow. */
static bool is_count(int64_t floats) {
    return floats >= 0 && floats < INT64_C(1) << 56;
}

static const float *view_range(const gradient_sum *self, int rank, const json_t *message, int64_t *first,
                               int64_t *count) {
    message_take(message, "{sI sI}", "first", first, "count", count);
    const float *range = is_count(*first) && is_count(*count) ? segment_view(&self->trainers->peers[rank].memory,
                                                                             *first * FLOAT_BYTES, *count * FLOAT_BYTES)
                                                              : NULL;
    if (!range)
        message_reject(message, "the bucket lies outside its segment");
    return range;
}

/* Where the sum of `count` floats goes. The first message's `extent` sizes the segment for good. */
static bool find_place(gradient_sum *self, const json_t *message, int64_t extent, int64_t place, int64_t count,
                       float **out, error *err) {
    segment *own = &self->trainers->memory;
    if (!is_count(extent) || !is_count(place) || place + count > extent)
        message_reject(message, "the bucket lies outside its extent");
    if (!own->base && !(segment_size(own, extent * FLOAT_BYTES, err) && segment_reserve(own, 0, own->bytes, err)))
        return false;
    if ((place + count) * FLOAT_BYTES > own->bytes)
        message_reject(message, "the bucket lies outside the extent of the first, which was %" PRId64 " floats",
                       own->bytes / FLOAT_BYTES);
    *out = (float *)own->base + place;
    return true;
}

/* The last sum is free to be overwritten: a trainer announces a step's bucket only after the update before it. */
bool gradient_sum_add_bucket(gradient_sum *self, const json_t *announced, error *err) {
    const int ranks = self->trainers->peer_count;
    const json_t *lead = json_array_get(announced, 0);
    const float *parts[ranks];
    int64_t first = 0, count = 0;
    for (int rank = 0; rank < ranks; rank++)
        parts[rank] = view_range(self, rank, json_array_get(announced, (size_t)rank), &first, &count);
    const int64_t extent = json_get_integer(lead, "extent", self->trainers->peers[0].memory.bytes / FLOAT_BYTES);
    float *sum;
    if (!find_place(self, lead, extent, first, count, &sum, err))
        return false;
    if (self->mesh && ranks == 1) {
        mesh_all_reduce(self->mesh, parts[0], sum, count);
        return true;
    }
    reduce_in_order(self->host, parts, ranks, count, sum, self->mesh ? NULL : &self->square_sum);
    if (self->mesh)
        mesh_all_reduce(self->mesh, sum, sum, count);
    return true;
}

bool gradient_sum_add_shards(gradient_sum *self, const json_t *announced, error *err) {
    for (int rank = 0; rank < self->trainers->peer_count; rank++) {
        const json_t *message = json_array_get(announced, (size_t)rank);
        int64_t first, count, place, extent;
        message_take(message, "{sI sI}", "place", &place, "extent", &extent);
        if (json_get_integer(message, "count", -1) == 0)
            continue;
        if (!self->mesh)
            message_reject(message, "a shard needs several hosts");
        const float *shard = view_range(self, rank, message, &first, &count);
        float *sum;
        if (!find_place(self, message, extent, place, count, &sum, err))
            return false;
        mesh_all_reduce(self->mesh, shard, sum, count);
    }
    return true;
}
