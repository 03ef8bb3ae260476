/* What statements do. */
#include "text/jinja/evaluate.h"

/* A loop's condition is asked of an item only when that is needed, since the passes before may change the answer. */
struct jinja_loop {
    const jinja_node *node;
    jinja_scope *trial; /* where the condition runs */
    jinja_list source, accepted;
    size_t asked, index;
};

static void assign(jinja_run *run, jinja_scope *scope, const jinja_node *target, jinja_value value);

static void unpack(jinja_run *run, jinja_scope *scope, const jinja_node *first, jinja_value value) {
    jinja_list items = jinja_items(run, value);
    size_t wanted = 0;
    for (const jinja_node *target = first; target; target = target->next, wanted++)
        if (wanted < items.count)
            assign(run, scope, target, items.items[wanted]);
    if (wanted != items.count)
        jinja_fail(run, "%zu values cannot be unpacked into %zu names", items.count, wanted);
}

static void assign(jinja_run *run, jinja_scope *scope, const jinja_node *target, jinja_value value) {
    if (!jinja_spend(run, 1))
        return;
    if (target->kind == NODE_NAME) {
        jinja_store(run, &scope->names, jinja_string(target->name), value);
    } else if (target->kind == NODE_TUPLE) {
        unpack(run, scope, target->arguments, value);
    } else {
        jinja_value holder = jinja_evaluate(run, scope, target->subject);
        if (holder.kind == VALUE_NAMESPACE)
            jinja_store(run, holder.list, jinja_string(target->name), value);
        else
            jinja_misuse(run, holder, "given an attribute as a namespace can");
    }
}

static bool loop_reaches(jinja_run *run, jinja_loop *loop, size_t index) {
    while (loop->accepted.count <= index && loop->asked < loop->source.count && !run->failed) {
        jinja_value item = loop->source.items[loop->asked++];
        assign(run, loop->trial, loop->node->arguments, item);
        if (jinja_truth(jinja_evaluate(run, loop->trial, loop->node->condition)))
            jinja_push(run, &loop->accepted, item);
    }
    return index < loop->accepted.count;
}

static int64_t loop_length(jinja_run *run, jinja_loop *loop) {
    loop_reaches(run, loop, loop->source.count);
    return (int64_t)loop->accepted.count;
}

jinja_value jinja_loop_attribute(jinja_run *run, jinja_loop *loop, text_slice name) {
    int64_t index = (int64_t)loop->index;
    if (slice_is(name, "index0") || slice_is(name, "index"))
        return jinja_integer(index + slice_is(name, "index"));
    if (slice_is(name, "first"))
        return jinja_boolean(index == 0);
    if (slice_is(name, "last"))
        return jinja_boolean(!loop_reaches(run, loop, loop->index + 1));
    if (slice_is(name, "length"))
        return jinja_integer(loop_length(run, loop));
    if (slice_is(name, "revindex0") || slice_is(name, "revindex"))
        return jinja_integer(loop_length(run, loop) - index - slice_is(name, "revindex0"));
    if (slice_is(name, "depth0") || slice_is(name, "depth"))
        return jinja_integer(slice_is(name, "depth"));
    if (slice_is(name, "previtem") && index > 0)
        return loop->accepted.items[index - 1];
    if (slice_is(name, "nextitem") && loop_reaches(run, loop, loop->index + 1))
        return loop->accepted.items[index + 1];
    return jinja_undefined(name);
}

static jinja_loop *start_loop(jinja_run *run, jinja_scope *scope, const jinja_node *node) {
    jinja_list items = jinja_items(run, jinja_evaluate(run, scope, node->subject));
    jinja_loop *loop = jinja_allocate(run, sizeof *loop);
    *loop = node->condition ? (jinja_loop){.node = node, .trial = jinja_scope_new(run, scope), .source = items}
                            : (jinja_loop){.node = node, .source = items, .accepted = items, .asked = items.count};
    return loop;
}

static jinja_flow execute_pass(jinja_run *run, jinja_scope *inner, jinja_loop *loop, buffer *out) {
    jinja_value item = loop->accepted.items[loop->index];
    inner->names.count = 0;
    assign(run, inner, loop->node->arguments, item);
    jinja_store(run, &inner->names, jinja_string(SLICE("loop")), (jinja_value){.kind = VALUE_LOOP, .loop = loop});
    if (item.kind != VALUE_MAP || item.list->origin < 0 || out != &run->output->text)
        return jinja_execute(run, inner, loop->node->body, out);
    int64_t outer_item = run->item;
    size_t start = out->count;
    run->item = item.list->origin;
    jinja_flow flow = jinja_execute(run, inner, loop->node->body, out);
    if (out->count > start)
        PUSH(&run->output->regions, (jinja_region){start, out->count, run->item, false});
    run->item = outer_item;
    return flow;
}

/* As in Jinja, `else` runs unless some pass has reached the end of the body. */
static jinja_flow execute_for(jinja_run *run, jinja_scope *scope, const jinja_node *node, buffer *out) {
    jinja_loop *loop = start_loop(run, scope, node);
    jinja_scope *inner = jinja_scope_new(run, scope);
    jinja_flow flow = FLOW_ONWARD;
    bool completed = false;
    for (size_t index = 0; flow != FLOW_BREAK && !run->failed && loop_reaches(run, loop, index); index++) {
        loop->index = index;
        flow = execute_pass(run, inner, loop, out);
        completed |= flow == FLOW_ONWARD;
    }
    return completed ? FLOW_ONWARD : jinja_execute(run, jinja_scope_new(run, scope), node->otherwise, out);
}

/* A chain of elif is walked and not nested, so that its length is no depth. */
static jinja_flow execute_else(jinja_run *run, jinja_scope *scope, const jinja_node *node, buffer *out) {
    for (; node && node->kind == NODE_IF && !node->next; node = node->otherwise)
        if (jinja_truth(jinja_evaluate(run, scope, node->condition)))
            return jinja_execute(run, scope, node->body, out);
    return jinja_execute(run, scope, node, out);
}

static void execute_generation(jinja_run *run, jinja_scope *scope, const jinja_node *node, buffer *out) {
    size_t start = out->count;
    jinja_execute(run, jinja_scope_new(run, scope), node->body, out);
    if (out == &run->output->text)
        PUSH(&run->output->regions, (jinja_region){start, out->count, run->item, true});
    else
        run->hid_generation = true;
}

static jinja_flow execute_one(jinja_run *run, jinja_scope *scope, const jinja_node *node, buffer *out) {
    switch (node->kind) {
    case NODE_IF:
        return jinja_truth(jinja_evaluate(run, scope, node->condition))
                   ? jinja_execute(run, scope, node->body, out)
                   : execute_else(run, scope, node->otherwise, out);
    case NODE_FOR:
        return execute_for(run, scope, node, out);
    case NODE_BREAK:
        return FLOW_BREAK;
    case NODE_CONTINUE:
        return FLOW_CONTINUE;
    case NODE_SET:
        assign(run, scope, node->arguments, jinja_evaluate(run, scope, node->subject));
        break;
    case NODE_MACRO:
        jinja_store(run, &scope->names, jinja_string(node->name),
                    (jinja_value){.kind = VALUE_MACRO, .macro = {node, scope}});
        break;
    case NODE_GENERATION:
        execute_generation(run, scope, node, out);
        break;
    default:
        jinja_print(run, jinja_evaluate(run, scope, node->subject), out);
    }
    return FLOW_ONWARD;
}

jinja_flow jinja_execute(jinja_run *run, jinja_scope *scope, const jinja_node *first, buffer *out) {
    jinja_flow flow = FLOW_ONWARD;
    if (!first || !jinja_enter(run))
        return flow;
    for (const jinja_node *node = first; node && flow == FLOW_ONWARD && jinja_spend(run, 1); node = node->next) {
        run->line = node->line;
        flow = execute_one(run, scope, node, out);
    }
    jinja_leave(run);
    return flow;
}
