#include "nn/tape/blocks.h"

#include <string.h>

#include "nn/ops/ops.h"
#include "nn/store/shard_prefetch.h"

void blocks_carry(tape *t, carried_slot slot, tensor *x) {
    CHECK(slot > 0 && slot <= MOST_CARRIED && (t->repeating || !t->carried[slot - 1]));
    x->recipe = (tensor_recipe){0}, x->producer = NULL;
    t->carried[slot - 1] = x;
}

tensor *blocks_carried(const tape *t, carried_slot slot) {
    CHECK(slot > 0 && slot <= MOST_CARRIED && t->carried[slot - 1]);
    return t->carried[slot - 1];
}

/* The next block must not depend on this one's weights, which may be gone by then, so the result loses its recipe. If
 * ops of this block read the result, it keeps its values for them, and must be computed when the block runs again. */
static tensor *run_block(tape *t, const block *of, tensor *x) {
    tensor *out = of->forward(t, of->weights, x);
    out->recipe = (tensor_recipe){0};
    if (out->readers)
        out->saved = t->recording, out->producer = NULL;
    return out;
}

typedef struct {
    const block *of;
    tensor *x, *out;
    tensor *carried[MOST_CARRIED]; /* those that this block made */
} recomputed_saved;

static void release_values(tape *t, tensor *x) {
    device_release(t->device, x->data, x->bytes);
    x->data = NULL;
}

/* Dropout masks are pure functions, so the second run gives the first one's bits. */
static void recompute_backward(tape *t, const void *saved) {
    const recomputed_saved *s = saved;
    const size_t node_count = t->nodes.count;
    const double flops = t->flops;
    release_values(t, s->out);
    for (int i = 0; i < MOST_CARRIED; i++)
        if (s->carried[i])
            release_values(t, s->carried[i]);
    s->x->consumed_at = NULL, s->x->dead = false; /* the first run may have consumed it */
    t->skipped_producer = s->out->producer;
    t->repeating = true;
    tensor *again = s->of->forward(t, s->of->weights, s->x);
    t->repeating = false;
    t->skipped_producer = NULL;
    t->flops = flops; /* the count is of the model's work, which recomputation does not add to */
    tape_give_grad(t, again, &s->out->grad);
    for (int i = 0; i < MOST_CARRIED; i++)
        if (s->carried[i] && s->carried[i]->grad)
            tape_give_grad(t, t->carried[i], &s->carried[i]->grad);
    tape_unwind(t, node_count);
}

static tensor *forward_and_forget(tape *t, block *of, tensor *x) {
    const tape_mark before = tape_here(t);
    tape_save(t, x);
    recomputed_saved s = {.of = of, .x = x};
    memcpy(s.carried, t->carried, sizeof s.carried);
    if (of->offloads_input)
        host_input_begin_store(&of->input, t->device, x);
    s.out = run_block(t, of, x);
    for (int i = 0; i < MOST_CARRIED; i++) {
        s.carried[i] = s.carried[i] ? NULL : t->carried[i];
        CHECK(!s.carried[i] || !s.carried[i]->needs_grad || s.out->needs_grad); /* or backward would skip the block */
    }
    tape_rewind(t, before, s.out);
    s.out->saved = false; /* the ops that saved it are forgotten */
    RECORD(t, s.out->needs_grad, s.out, recompute_backward, s);
    if (of->offloads_input)
        host_input_end_store(&of->input, t->device, x, s.out->needs_grad);
    return s.out;
}

tensor *blocks_run(block_list *blocks, tape *t, size_t first, size_t end, tensor *x) {
    for (block *each = blocks->items + first; each < blocks->items + end; each++) {
        CHECK(x || !(each->prompt || each->deep_prompts));
        if (each->prompt)
            x = op_add_rows(t, consume(x), each->prompt, 0, &t->rows->prompt_places);
        if (each->remote)
            continue;
        if (each->deep_prompts)
            x = op_add_rows(t, consume(x), each->deep_prompts, each->deep_prompt_row, &t->rows->prompt_places);
        x = each->recomputed && t->recording ? forward_and_forget(t, each, x) : run_block(t, each, x);
        if (!t->recording)
            tape_forget(t, x);
    }
    return x;
}

tensor *blocks_forward(block_list *blocks, tape *t) {
    tensor *x = NULL;
    for (size_t index = 0; index < blocks->count; index++) {
        blocks->items[index].first_node = t->nodes.count;
        shard_prefetch_visit(t->shard_prefetch, index, false);
        if (t->rows->shape.targets)
            x = blocks_run(blocks, t, index, index + 1, x);
    }
    return x;
}

typedef struct {
    tensor *x;
    activation **gradient;
} entry_saved;

static void entry_backward(tape *t, const void *saved) {
    const entry_saved *s = saved;
    (void)t;
    *s->gradient = s->x->grad;
    s->x->grad = NULL;
}

tensor *blocks_enter(tape *t, int64_t width, activation **gradient) {
    const entry_saved s = {tape_tensor(t, t->rows->shape.tokens, width), gradient};
    RECORD(t, true, s.x, entry_backward, s);
    return s.x;
}

static void announce_block(const block_list *blocks, size_t index, const gradient_listener *listener) {
    EACH_GROUP (group, &blocks->items[index])
        if (listener && !(*group)->frozen && (*group)->first_user == index)
            listener->group_done(listener->context, *group);
}

void blocks_backward(block_list *blocks, tape *t, const gradient_listener *listener) {
    for (size_t index = blocks->count; index-- > 0;) {
        host_input_await(&blocks->items[index].input, t->device); /* first, so as not to wait for the next weights */
        shard_prefetch_visit(t->shard_prefetch, index, true);
        if (index > 0 && t->device->traits.has_streams)
            host_input_prefetch(&blocks->items[index - 1].input, t->device);
        tape_unwind(t, blocks->items[index].first_node);
        announce_block(blocks, index, listener);
    }
}

void blocks_announce(const block_list *blocks, const gradient_listener *listener) {
    for (size_t index = blocks->count; index-- > 0;)
        announce_block(blocks, index, listener);
}

void blocks_give_away(block_list *blocks, size_t first, size_t end) {
    for (block *each = blocks->items + first; each < blocks->items + end; each++) {
        each->remote = true;
        EACH_GROUP (group, each)
            (*group)->absent = true;
    }
    EACH (each, blocks)
        EACH_GROUP (group, each)
            (*group)->absent &= each->remote;
}

static bool is_frozen_table(const parameter_group *group) {
    return group->frozen && group->members.count == 1 && group->members.items[0]->role == ROLE_EMBEDDING;
}

void blocks_move_tables(const block_list *blocks, table_home home) {
    EACH (each, blocks)
        EACH_GROUP (group, each)
            (*group)->table_home = is_frozen_table(*group) ? home : TABLE_ON_DEVICE;
    EACH (each, blocks)
        EACH_GROUP (group, each)
            (*group)->table_home = each->only_looks_up ? (*group)->table_home : TABLE_ON_DEVICE;
}

void blocks_settle_groups(const block_list *blocks, const sharding *layout) {
    for (size_t index = blocks->count; index-- > 0;)
        EACH_GROUP (group, &blocks->items[index])
            (*group)->first_user = index;
    EACH (each, blocks) {
        const bool is_beyond = layout->offload_blocks > 0 && each - blocks->items >= layout->offload_blocks;
        const offload_level level = layout->offload - (is_beyond && layout->offload > OFFLOAD_NONE);
        EACH_GROUP (group, each)
            (*group)->offload = MAX((*group)->offload, level);
        if (each->prompt) /* its group also holds the deep prompts */
            each->prompt->group->stays = true;
    }
}
