#include "nn/span.h"

#include "nn/ops.h"

void span_forward(span *blocks, tape *t) {
    tensor *x = NULL;
    EACH (each, blocks) {
        each->first_node = t->nodes.count;
        if (each->prompt)
            op_add_rows(t, x, each->prompt, 0, &t->rows->prompt_places);
        if (each->deep_prompts)
            op_add_rows(t, x, each->deep_prompts, each->deep_prompt_row, &t->rows->prompt_places);
        x = each->forward(t, each->weights, x);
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
            if (current->groups[i] && !current->groups[i]->frozen && !used_before(blocks, index, current->groups[i]))
                listener->group_done(listener->context, current->groups[i]);
    }
}
