#include "nn/span.h"

#include "nn/ops.h"
#include "nn/traffic.h"

typedef struct {
    const block *of;
    tensor *x, *out;
} recomputed_saved;

/* Dropout masks are pure functions, so the second run gives the first one's bits. */
static void recompute_backward(tape *t, const void *saved) {
    const recomputed_saved *s = saved;
    const size_t node_count = t->nodes.count;
    const double flops = t->flops;
    device_release(t->device, s->out->data, s->out->bytes);
    s->out->data = NULL;
    t->unread = s->out->maker;
    t->repeating = true;
    tensor *again = s->of->forward(t, s->of->weights, s->x);
    t->repeating = false;
    t->unread = NULL;
    t->flops = flops; /* they count the model's work, not the layout's */
    tape_give_grad(t, again, &s->out->grad);
    tape_unwind(t, node_count);
}

static tensor *forward_and_forget(tape *t, const block *of, tensor *x) {
    const tape_mark before = tape_here(t);
    const recomputed_saved s = {of, x, of->forward(t, of->weights, x)};
    tape_rewind(t, before, s.out);
    RECORD(t, s.out->tracked, s.out, recompute_backward, s);
    return s.out;
}

void span_forward(span *blocks, tape *t) {
    tensor *x = NULL;
    EACH (each, blocks) {
        each->first_node = t->nodes.count;
        traffic_visit(t->traffic, (size_t)(each - blocks->items), false);
        if (!t->rows->shape.targets)
            continue;
        if (each->prompt)
            op_add_rows(t, x, each->prompt, 0, &t->rows->prompt_places);
        if (each->deep_prompts)
            op_add_rows(t, x, each->deep_prompts, each->deep_prompt_row, &t->rows->prompt_places);
        x = each->recomputed && t->recording ? forward_and_forget(t, each, x) : each->forward(t, each->weights, x);
        if (!t->recording)
            tape_forget(t, x);
    }
}

bool span_is_first_user(const span *blocks, size_t index, const parameter_group *group) {
    for (const block *earlier = blocks->items; earlier < blocks->items + index; earlier++)
        EACH_GROUP (each, earlier)
            if (*each == group)
                return false;
    return true;
}

void span_backward(const span *blocks, tape *t, const gradient_listener *listener) {
    for (size_t index = blocks->count; index-- > 0;) {
        const block *current = &blocks->items[index];
        traffic_visit(t->traffic, index, true);
        tape_unwind(t, current->first_node);
        EACH_GROUP (group, current)
            if (listener && !(*group)->frozen && span_is_first_user(blocks, index, *group))
                listener->group_done(listener->context, *group);
    }
}

void span_assign_homes(const span *blocks, const sharding *layout) {
    EACH (each, blocks) {
        const bool is_beyond = layout->offload_blocks > 0 && each - blocks->items >= layout->offload_blocks;
        const offload_level level = layout->offload - (is_beyond && layout->offload > OFFLOAD_NONE);
        EACH_GROUP (group, each)
            (*group)->offload = MAX((*group)->offload, level);
        if (each->prompt) /* its group also holds the deep prompts */
            each->prompt->group->stays = true;
    }
}
