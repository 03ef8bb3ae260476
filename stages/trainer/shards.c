#include "shards.h"

static const int64_t UNIT = sizeof(float);

static size_t first_user(const shards *self, const parameter_group *group) {
    const span *blocks = &self->engine->model->blocks;
    for (size_t index = 0;; index++)
        EACH_GROUP (each, &blocks->items[index])
            if (*each == group)
                return index;
}

static void list_groups(shards *self) {
    const span *blocks = &self->engine->model->blocks;
    for (size_t index = blocks->count; index-- > 0;) {
        EACH_GROUP (group, &blocks->items[index]) {
            if ((*group)->frozen || !span_is_first_user(blocks, index, *group))
                continue;
            PUSH(&self->order, *group);
            EACH_BANK (each, *group)
                self->count += each->held.count;
        }
    }
}

bool shards_prepare(shards *self, engine *of, layout *laid_out, port *averager, error *err) {
    self->engine = of;
    self->averager = averager;
    list_groups(self);
    if (!averager)
        return true;
    const layout_shape *shape = &laid_out->shape;
    const bool all_differ = shape->sharding.zero > 0;
    const int64_t greatest = layout_greatest(laid_out, self->count);
    self->sends = all_differ || shape->sharding.replica.rank == 0;
    self->place = greatest * (all_differ ? laid_out->stage->rank : shape->tensor.rank);
    self->extent = greatest * (all_differ ? laid_out->stage->processes : shape->tensor.size);
    return !self->sends || (segment_size(&averager->memory, self->count * UNIT, err) &&
                            segment_reserve(&averager->memory, 0, self->count * UNIT, err));
}

static void send_next(shards *self) {
    const parameter_group *group = self->order.items[self->sent++];
    const int64_t first = self->sent_count;
    for (const bank *each = group->banks; self->sends && each < group->banks + group->bank_count; each++) {
        device_read(group->keeper, self->averager->memory.base + self->sent_count * UNIT, each->planes[PLANE_GRADIENT],
                    each->held.count * UNIT);
        self->sent_count += each->held.count;
    }
    self->tell(self->context, json_build("{sI sI sI sI}", "first", first, "count", self->sent_count - first, "place",
                                         self->place + first, "extent", self->extent));
}

/* A block's gradient is summed over the host when the next block is visited. */
void shards_send_before(shards *self, const parameter_group *group) {
    while (self->sent < self->order.count && first_user(self, self->order.items[self->sent]) > first_user(self, group))
        send_next(self);
}

void shards_send_rest(shards *self) {
    device_wait(self->engine->device, STREAM_MAIN); /* for what is on its way to an offloaded plane */
    while (self->sent < self->order.count)
        send_next(self);
}

void shards_take_sums(shards *self) {
    const float *sum = segment_view(&self->averager->peers[0].memory, self->place * UNIT, self->count * UNIT);
    if (!sum)
        protocol_broken("the averager's segment is too small for the sums of the shards");
    EACH (group, &self->order) {
        for (const bank *each = (*group)->banks; each < (*group)->banks + (*group)->bank_count; each++) {
            device_write((*group)->keeper, each->planes[PLANE_GRADIENT], sum, each->held.count * UNIT);
            sum += each->held.count;
        }
    }
    self->sent = 0;
    self->sent_count = 0;
}

bool shards_queue_sums(const shards *self, nccl_group *like_ranks, error *err) {
    EACH (group, &self->order)
        for (const bank *each = (*group)->banks; each < (*group)->banks + (*group)->bank_count; each++)
            if (!nccl_sum(like_ranks, each->planes[PLANE_GRADIENT], each->held.count, err))
                return false;
    return true;
}
