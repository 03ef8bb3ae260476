#include "nn/optim/optimizer.h"

static const optimizer_rule *rule_for(const optimizer_settings *settings, parameter_role role) {
    const optimizer_rule *rule = optimizer_rule_of(settings);
    return role != ROLE_MATRIX && rule->for_other_roles ? rule->for_other_roles : rule;
}

static int64_t largest_tensor(const parameter_store *store, const flat_buffer *flat) {
    int64_t elements = 0;
    EACH (view, &store->views)
        if (view->owner->flat_buffer == flat)
            elements = MAX(elements, view_whole_elements(view));
    return elements;
}

static void declare_state(const optimizer_settings *settings, const parameter_store *store, flat_buffer *flat) {
    const optimizer_rule *rule = rule_for(settings, flat->role);
    rule->declare_state(optimizer_rule_settings(settings, rule), flat->role, flat->formats + SLOT_RULE);
    for (slot_format *each = flat->formats + SLOT_RULE; each < flat->formats + SLOT_RULE + RULE_SLOTS; each++)
        if (!dtype_is_float(each->type) && largest_tensor(store, flat) < rule->least_quantized_elements)
            each->type = DTYPE_F32;
    if (settings->outer_momentum != 0)
        flat->formats[SLOT_OUTER_MOMENTUM] = (slot_format){"outer_momentum", DTYPE_F32};
}

void optimizer_allocate(const optimizer_settings *settings, parameter_store *store) {
    EACH (group, &store->groups)
        EACH_FLAT_BUFFER (flat, *group)
            if (!(*group)->frozen)
                declare_state(settings, store, flat);
    parameters_allocate_state(store);
}

/* `part` counts from the start of what this rank holds. */
static update_range range_of(const optimizer_settings *settings, const flat_buffer *flat, element_range part,
                             const optimizer_step *step) {
    float *own_gradient = flat_buffer_slot_at(flat, SLOT_GRADIENT, part.first);
    update_range range = {
        .on = flat->group->owner_device,
        .role = flat->role,
        .operands = {.count = part.count,
                     .weights = flat_buffer_slot_at(flat, SLOT_WEIGHTS, part.first),
                     .gradient = step->gradient ? step->gradient + flat->flat_offset + part.first : own_gradient,
                     .gradient_scale = (float)step->gradient_scale,
                     .cleared = own_gradient,
                     .narrowed = flat->rounded ? dtype_at(flat->type, flat->rounded, part.first) : NULL},
        .lr = step->lr,
        .weight_decay = flat->role == ROLE_VECTOR ? 0 : settings->weight_decay,
        .number = step->number,
    };
    for (int i = 0; i < RULE_SLOTS; i++) {
        range.state[i] = flat_buffer_slot_at(flat, SLOT_RULE + i, part.first);
        range.state_types[i] = flat->formats[SLOT_RULE + i].type;
    }
    return range;
}

static void update_each_matrix(const optimizer_settings *settings, const parameter_store *store,
                               const flat_buffer *flat, const optimizer_step *step) {
    CHECK(!flat->split && !flat->group->sharded);
    const optimizer_rule *rule = rule_for(settings, flat->role);
    EACH (view, &store->views) {
        if (view->owner->flat_buffer != flat)
            continue;
        update_range range = range_of(settings, flat, (element_range){view_offset(view), view_elements(view)}, step);
        range.rows = view->rows;
        range.columns = view->owner->columns;
        rule->update(optimizer_rule_settings(settings, rule), &range);
    }
}

static void update_flat_buffer(const optimizer_settings *settings, const parameter_store *store,
                               const flat_buffer *flat, const optimizer_step *step) {
    const optimizer_rule *rule = rule_for(settings, flat->role);
    const update_range all = range_of(settings, flat, (element_range){0, flat->held.count}, step);
    if (flat->role == ROLE_BUFFER) /* a lossy exchange may have left noise in its gradient */
        device_zero(all.on, all.operands.cleared, dtype_bytes(DTYPE_F32, all.operands.count));
    else if (step->is_outer)
        LAUNCH(all.on, sgd, .on = all.operands, .velocity = flat->slots[SLOT_OUTER_MOMENTUM],
               .lr = (float)settings->outer_lr, .momentum = (float)settings->outer_momentum, .nesterov = true);
    else if (rule->needs_whole_matrices && flat->role == ROLE_MATRIX)
        update_each_matrix(settings, store, flat, step);
    else
        rule->update(optimizer_rule_settings(settings, rule), &all);
}

void optimizer_update(const optimizer_settings *settings, const parameter_store *store, parameter_group *group,
                      const optimizer_step *step) {
    if (group->frozen)
        return;
    EACH_FLAT_BUFFER (flat, group)
        update_flat_buffer(settings, store, flat, step);
    if (group->count && (group->sharded || group->offload)) /* the update has cleared only SLOT_GRADIENT */
        device_zero(store->device, group->flat_buffers[0].gradient, dtype_bytes(DTYPE_F32, group->count));
}
