#include "nn/tape/tape.h"

#include <stdio.h>
#include <string.h>

void tape_declare_input(tape *t, tensor *x, bool saves, const char *op) {
    if (!x)
        return;
    if (x->dead) {
        char expected[512];
        snprintf(expected, sizeof expected, "no reader after the consume() at %s, but %s reads the tensor",
                 x->consumed_at, op);
        check_failed(__FILE__, __LINE__, expected);
    }
    CHECK(!x->producer || x->producer != t->skipped_producer);
    x->readers++;
    x->saved |= saves && t->recording;
    if (x->consumed_at)
        PUSH(&t->consumed, x);
}

static tensor *list_tensor(tape *t, tensor value) {
    tensor *made = t->spare.count ? t->spare.items[--t->spare.count] : NEW(tensor);
    *made = value;
    PUSH(&t->tensors, made);
    return made;
}

static tensor *add_tensor(tape *t, int64_t rows, int64_t width, int64_t bytes) {
    CHECK(rows <= t->rows->capacity.tokens);
    return list_tensor(t, (tensor){rows, width, .data = device_take(t->device, bytes), .bytes = bytes});
}

tensor *tape_tensor_reusing(tape *t, tensor *x) {
    tensor *made = list_tensor(t, (tensor){x->rows, x->width, .bytes = x->bytes, .side = x->side});
    if (tensor_is_expendable(x))
        made->data = x->data, x->data = NULL;
    else
        made->data = device_take(t->device, x->bytes);
    return made;
}

tensor *tape_tensor(tape *t, int64_t rows, int64_t width) {
    return add_tensor(t, rows, width, activation_bytes(t->device, t->rows->capacity.tokens * width));
}

void *tape_scratch(tape *t, int64_t row_bytes) {
    return tape_scratch_bytes(t, t->rows->capacity.tokens * row_bytes);
}

void *tape_scratch_bytes(tape *t, int64_t bytes) {
    return add_tensor(t, 0, 0, bytes)->data;
}

static tensor **slot_of(tape *t, const tensor *x) {
    for (tensor **slot = t->carried; slot < t->carried + MOST_CARRIED; slot++)
        if (*slot == x)
            return slot;
    return NULL;
}

/* If a tensor is `kept`, the pass goes on, and so the carried ones stay too. */
static void release_from(tape *t, size_t first, const tensor *kept) {
    CHECK(t->consumed.count == 0); /* every op ends with tape_record */
    tensor *staying[1 + MOST_CARRIED];
    int staying_count = 0;
    while (t->tensors.count > first) {
        tensor *last = t->tensors.items[--t->tensors.count];
        tensor **slot = slot_of(t, last);
        if (last == kept || (kept && slot)) {
            staying[staying_count++] = last;
            continue;
        }
        if (slot)
            *slot = NULL;
        device_release(t->device, last->data, last->bytes);
        device_release(t->device, last->grad, last->bytes);
        PUSH(&t->spare, last);
    }
    t->claimed = first;
    while (staying_count)
        PUSH(&t->tensors, staying[--staying_count]);
}

static void release_consumed(tape *t) {
    while (t->consumed.count) {
        tensor *x = t->consumed.items[--t->consumed.count];
        x->dead = true;
        if (x->saved)
            continue;
        device_release(t->device, x->data, x->bytes);
        x->data = NULL;
    }
}

void tape_record(tape *t, bool needed, tensor *out, void (*backward)(tape *, const void *), const void *saved,
                 size_t size) {
    release_consumed(t);
    if (!t->recording || !needed)
        return;
    if (out)
        out->needs_grad = true;
    tape_node node = {backward, out, t->claimed, {0}};
    CHECK(size <= sizeof node.saved);
    memcpy(node.saved, saved, size);
    PUSH(&t->nodes, node);
    t->claimed = t->tensors.count;
}

void tape_unwind(tape *t, size_t node_count) {
    while (t->nodes.count > node_count) {
        const tape_node node = t->nodes.items[--t->nodes.count]; /* a copy, since recomputation records more */
        if (!node.out || node.out->grad)
            node.backward(t, node.saved);
        release_from(t, node.first_tensor, NULL);
    }
}

void tape_forget(tape *t, tensor *kept) {
    CHECK(t->nodes.count == 0);
    release_from(t, 0, kept);
}

void tape_rewind(tape *t, tape_mark mark, tensor *kept) {
    t->nodes.count = mark.nodes;
    release_from(t, mark.tensors, kept);
    t->claimed = mark.claimed;
}

void tape_restore(tape *t, tensor *x) {
    if (x->data)
        return;
    CHECK(x->recipe.run);
    x->data = device_take(t->device, x->bytes);
    x->recipe.run(t, x);
}

activation *tape_grad(tape *t, tensor *x, bool *accumulate) {
    *accumulate = x->grad != NULL;
    if (!x->grad)
        x->grad = device_take(t->device, x->bytes);
    return x->grad;
}

void tape_give_grad(tape *t, tensor *x, activation **grad) {
    if (x->grad) {
        LAUNCH(t->device, add, .count = x->rows * x->width, .a = x->grad, .b = *grad, .out = x->grad);
        device_release(t->device, *grad, x->bytes);
    } else {
        x->grad = *grad;
    }
    *grad = NULL;
}

void tape_free(tape *t) {
    release_from(t, 0, NULL);
    EACH (spare, &t->spare)
        free(*spare);
    free(t->consumed.items);
    free(t->spare.items);
    free(t->tensors.items);
    free(t->nodes.items);
}
