#include "nn/ops/experts.h"

typedef struct {
    const routing_rule *rule;
    tensor *logits;
    routing out;
} route_saved;

static route_args route_args_of(const route_saved *s) {
    return (route_args){s->out.groups, s->rule->rescales, s->logits->data, parameter_values(s->rule->scales),
                        s->out.weights->data};
}

static void route_backward(tape *t, const void *saved) {
    const route_saved *s = saved;
    route_grad_args args = {.forward = route_args_of(s),
                            .weights_grad = s->out.weights->grad,
                            .factor = tape_unscale(t),
                            .scales_grad = parameter_gradient(s->rule->scales)};
    if (s->logits->needs_grad)
        args.logits_grad = tape_grad(t, s->logits, &args.accumulate);
    args.workspace = tape_scratch(t, s->rule->top_k * (int64_t)sizeof(float));
    t->device->kernels.route_grad(t->device, &args);
}

static expert_groups take_groups(tape *t, int64_t tokens, int64_t experts, int64_t top_k) {
    const int64_t room = t->rows->capacity.tokens * top_k;
    CHECK(top_k > 0 && top_k <= experts && room <= INT32_MAX);
    int32_t *lists = tape_scratch_bytes(t, (4 * room + experts + 1) * (int64_t)sizeof(int32_t));
    return (expert_groups){tokens,
                           experts,
                           top_k,
                           .choices = lists,
                           .choice_rows = lists + room,
                           .row_choices = lists + 2 * room,
                           .row_tokens = lists + 3 * room,
                           .offsets = lists + 4 * room};
}

routing op_route(tape *t, tensor *logits, const routing_rule *rule) {
    CHECK(!rule->scales || rule->scales->rows == logits->width);
    const bool needs_grad = logits->needs_grad || parameter_trains(rule->scales);
    tape_save_if(t, logits, needs_grad);
    route_saved s = {rule, logits, .out.groups = take_groups(t, logits->rows, logits->width, rule->top_k)};
    s.out.weights = tape_tensor(t, logits->rows, rule->top_k);
    const route_args args = route_args_of(&s);
    t->device->kernels.route(t->device, &args);
    RECORD(t, needs_grad, s.out.weights, route_backward, s);
    return s.out;
}
