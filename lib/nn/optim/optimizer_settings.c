/* The optimizer's options: the common ones, and those that the rules bring. */
#include "nn/optim/optimizer.h"

#define EACH_RULE(rule) for (const optimizer_rule *const *rule = optimizer_rules; *rule; rule++)

#define AT(field) OPTION_AT(optimizer_settings, field)
static const option rule_option = {"optimizer", AT(rule), .training_only = true, .peers_agree = true,
                                   .help = "The update rule. adamw and sgd follow PyTorch's formulas. adamw8bit keeps "
                                           "AdamW's moments in 8 bits, as bitsandbytes does."};
static const option common_options[] = {
    {"weight_decay", AT(weight_decay), .training_only = true, .peers_agree = true,
     .help = "Unless set, 0.1 for full tuning and else 0. Decoupled under AdamW, added to the gradient under SGD. "
             "Tensors of one dimension are spared."},
    {"clip", AT(clip), .fallback = "1", .training_only = true, .peers_agree = true,
     .help = "The greatest global norm of the gradient; 0 is no limit."},
    {0},
};

/* Rules that share a table of options also share the settings, which belong to the first of them. */
static size_t settings_index(const optimizer_rule *rule) {
    size_t index = 0;
    while (optimizer_rules[index]->options != rule->options)
        index++;
    CHECK(index < MOST_RULES && rule->settings_bytes <= MOST_RULE_SETTINGS_BYTES);
    return index;
}

static size_t settings_offset(const optimizer_rule *rule) {
    return offsetof(optimizer_settings, of_rules) + settings_index(rule) * MOST_RULE_SETTINGS_BYTES;
}

void *optimizer_rule_settings(const optimizer_settings *settings, const optimizer_rule *rule) {
    return (char *)settings + settings_offset(rule);
}

typedef VECTOR(option) option_list;

static void append_rows(option_list *list, const option *rows, size_t offset) {
    for (; rows && rows->name; rows++) {
        EACH (earlier, list)
            CHECK(!text_equal(earlier->name, rows->name));
        PUSH(list, *rows);
        list->items[list->count - 1].place.offset += offset;
    }
}

const option *optimizer_options(void) {
    static option_list list;
    if (list.count)
        return list.items;
    buffer names = {0};
    PUSH(&list, rule_option);
    EACH_RULE (rule) {
        buffer_print(&names, "%s%s", names.count ? "|" : "", (*rule)->name);
        if (optimizer_rules[settings_index(*rule)] == *rule)
            append_rows(&list, (*rule)->options, settings_offset(*rule));
    }
    list.items[0].choices = names.items;
    list.items[0].fallback = optimizer_rules[0]->name;
    append_rows(&list, common_options, 0);
    PUSH(&list, (option){0});
    return list.items;
}

static bool options_apply(const optimizer_settings *settings, const optimizer_rule *rule) {
    for (const optimizer_rule *used = optimizer_rule_of(settings); used; used = used->for_other_roles)
        if (used->options == rule->options)
            return true;
    return false;
}

/* The first changed option from `row` on, if the rule's options have no effect; else NULL. */
static const option *next_idle(const optimizer_settings *settings, const optimizer_rule *rule, const option *row) {
    for (; row && row->name && !options_apply(settings, rule); row++)
        if (option_is_changed(row, optimizer_rule_settings(settings, rule)))
            return row;
    return NULL;
}

static bool refuse_idle(const optimizer_rule *chosen, const optimizer_rule *owner, const option *idle, error *err) {
    buffer hint = {0};
    for (const option *row = chosen->options; row && row->name; row++)
        if (row == chosen->options)
            buffer_print(&hint, "; %s has %s", chosen->name, row->name);
        else
            buffer_print(&hint, "%s %s", row[1].name ? "," : " and", row->name);
    error_set(err, ERR_INPUT, "belongs to optimizer = %s%s", owner->name, hint.count ? hint.items : "");
    free(hint.items);
    return blame(err, idle->name);
}

bool optimizer_check(const optimizer_settings *settings, error *err) {
    const optimizer_rule *chosen = optimizer_rule_of(settings);
    EACH_RULE (rule) {
        const option *idle = next_idle(settings, *rule, (*rule)->options);
        if (idle && !(*rule)->options_may_idle)
            return refuse_idle(chosen, *rule, idle, err);
    }
    for (const optimizer_rule *used = chosen; used; used = used->for_other_roles)
        if (used->check && !used->check(optimizer_rule_settings(settings, used), err))
            return false;
    return true;
}

bool optimizer_check_sharded(const optimizer_settings *settings, error *err) {
    const optimizer_rule *rule = optimizer_rule_of(settings);
    return !rule->needs_whole_matrices ||
           fail(err, ERR_INPUT, "cuts matrices into shards, but optimizer = %s needs them whole", rule->name);
}

text_list optimizer_idle_keys(const optimizer_settings *settings) {
    text_list keys = {0};
    EACH_RULE (rule)
        for (const option *row = (*rule)->options;
             optimizer_rules[settings_index(*rule)] == *rule && (row = next_idle(settings, *rule, row)); row++)
            PUSH(&keys, text_copy(row->name));
    return keys;
}

double optimizer_usual_rate(const optimizer_settings *settings, double adamw_rate) {
    const optimizer_rule *rule = optimizer_rule_of(settings);
    return rule->usual_rate ? rule->usual_rate(adamw_rate) : adamw_rate;
}
