#include "nn/span.h"

void span_forward(span *blocks, tape *t, const ragged_batch *rows) {
    tensor *x = NULL;
    EACH (each, blocks) {
        each->first_node = t->nodes.count;
        x = each->forward(t, each->weights, x, rows);
        if (!t->recording)
            tape_forget(t, x);
    }
}

static bool used_before(const span *blocks, size_t index, const parameter_group *group) {
    for (const block *earlier = blocks->items; earlier < blocks->items + index; earlier++)
        for (size_t i = 0; i < COUNT(earlier->groups); i++)
            if (earlier->groups[i] == group)
                return true;
    return false;
}

void span_backward(const span *blocks, tape *t, const gradient_listener *listener) {
    for (size_t index = blocks->count; index-- > 0;) {
        const block *current = &blocks->items[index];
        tape_unwind(t, current->first_node);
        for (size_t i = 0; listener && i < COUNT(current->groups); i++)
            if (current->groups[i] && !used_before(blocks, index, current->groups[i]))
                listener->group_done(listener->context, current->groups[i]);
    }
}
