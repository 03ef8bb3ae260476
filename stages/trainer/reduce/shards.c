#include "shards.h"

static const int64_t UNIT = sizeof(float);

static void list_group(void *context, const parameter_group *group) {
    shards *self = context;
    PUSH(&self->order, group);
    EACH_FLAT_BUFFER (each, group)
        self->count += each->held.count;
}

bool shards_prepare(shards *self, engine *of, layout *laid_out, averager_client *averager, error *err) {
    *self = (shards){of, .averager_client = averager};
    blocks_announce(&of->model->blocks, &(gradient_listener){list_group, self});
    if (!averager)
        return true;
    const layout_shape *shape = &laid_out->shape;
    const bool all_differ = shape->sharding.zero > 0;
    const int64_t greatest = layout_greatest(laid_out, self->count);
    self->sends = all_differ || shape->sharding.replica.rank == 0;
    self->place = greatest * (all_differ ? laid_out->stage->rank : shape->tensor.rank);
    self->extent = greatest * (all_differ ? laid_out->stage->processes : shape->tensor.size);
    segment *own = &averager_client_port(averager)->memory;
    return !self->sends ||
           (segment_size(own, self->count * UNIT, err) && segment_reserve(own, 0, self->count * UNIT, err));
}

static void send_next(shards *self, int64_t step) {
    const parameter_group *group = self->order.items[self->sent++];
    const int64_t first = self->sent_count;
    for (const flat_buffer *each = group->flat_buffers;
         self->sends && each < group->flat_buffers + group->flat_buffer_count; each++) {
        device_read(group->owner_device,
                    averager_client_port(self->averager_client)->memory.base + self->sent_count * UNIT,
                    each->slots[SLOT_GRADIENT], each->held.count * UNIT);
        self->sent_count += each->held.count;
    }
    averager_client_send(self->averager_client, "shard", step,
                         json_build("{sI sI sI sI}", "first", first, "count", self->sent_count - first, "place",
                                    self->place + first, "extent", self->extent));
}

/* A block's gradient is summed over the host when the next block is visited. */
void shards_send_before(shards *self, int64_t step, const parameter_group *group) {
    while (self->sent < self->order.count && self->order.items[self->sent]->first_user > group->first_user)
        send_next(self, step);
}

void shards_send_rest(shards *self, int64_t step) {
    device_wait(self->engine->device, STREAM_MAIN); /* for what is on its way to an offloaded state slot */
    while (self->sent < self->order.count)
        send_next(self, step);
}

void shards_take_sums(shards *self) {
    const float *sum = segment_view(&averager_client_port(self->averager_client)->peers[0].memory, self->place * UNIT,
                                    self->count * UNIT);
    if (!sum)
        protocol_broken("the averager's segment is too small for the sums of the shards");
    EACH (group, &self->order) {
        EACH_FLAT_BUFFER (each, *group) {
            device_write((*group)->owner_device, each->slots[SLOT_GRADIENT], sum, each->held.count * UNIT);
            sum += each->held.count;
        }
    }
    self->sent = 0;
    self->sent_count = 0;
}

bool shards_queue_sums(const shards *self, nccl_group *like_ranks, error *err) {
    EACH (group, &self->order)
        EACH_FLAT_BUFFER (each, *group)
            if (!nccl_all_reduce(like_ranks, each->slots[SLOT_GRADIENT], each->held.count, err))
                return false;
    return true;
}
