#include "base/hash.h"
#include "swarm_client.h"

void swarm_client_read_settings(trainer *t) {
    const json_t *settings = json_object_get(stage_fact(t->stage, "averaging"), "swarm");
    if (!settings)
        return;
    t->swarm = NEW(swarm_client);
    *t->swarm = (swarm_client){settings, .is_diloco = json_object_get(settings, "local_steps")};
    if (t->swarm->is_diloco) {
        t->settings.optimizer.outer_lr = json_get_figure(settings, "outer_lr");
        t->settings.optimizer.outer_momentum = json_get_figure(settings, "outer_momentum");
    }
}

int64_t swarm_client_step_rows(const trainer *t, int64_t batch) {
    return t->swarm ? json_get_integer(t->swarm->settings, "target_batch", batch) : batch;
}

bool swarm_client_check(const trainer *t, error *err) {
    const layout_shape *shape = &t->layout.shape;
    if (!t->swarm)
        return true;
    if (layout_sums_itself(shape))
        return fail_key(err, layout_sharding_key(shape),
                        "does not go with a swarm, whose peers hold the whole state on each device");
    if (t->settings.remote.endpoints.count)
        return fail_key(err, "remote", "does not go with a swarm, whose peers compute every layer themselves");
    if (t->architecture.has.batch_norm)
        return fail_key(err, "run.model",
                        "a swarm cannot train a %s, since it does not average batch norm's statistics",
                        t->architecture.family->type);
    return json_get_integer(t->feed.schema.data, "batch", 0) > 0 ||
           fail(err, ERR_INPUT, "a swarm needs a loader that gives `batch` in its fact `data`");
}

static void add_term(json_t *terms, const char *name, const char *value) {
    json_object_set_new(terms, name, json_string(value ? value : "unset"));
}

/* Leaves out the keys that saving a checkpoint changes, and what depends on a peer's own data. */
static figure hash_config(const trainer *t) {
    json_t *kept = tuning_export_config(&t->architecture, &t->tuning);
    json_object_del(kept, "dtype");
    json_object_del(kept, "torch_dtype");
    json_object_del(kept, HEAD_TEXTS_KEY);
    const figure hash = hash_hex(json_hash(0, kept));
    json_decref(kept);
    return hash;
}

/* A peer is told of the first term that differs. So the keys whose defaults follow from other keys, as `lr` follows
 * from `optimizer`, are added last. */
static void add_options(json_t *terms, const stage *owner, bool derived) {
    const int section = (int)strcspn(owner->name, ".");
    EACH_OPTION (group, row, owner->options)
        if (row->peers_agree && (!row->fallback && !row->defines_weights) == derived)
            add_term(terms, path_format("trainer.%s", row->name).text,
                     json_get_text(owner->identity, path_format("%.*s.%s", section, owner->name, row->name).text));
}

json_t *swarm_client_terms(const trainer *t) {
    static const char *const of_run[] = {"run.model", "run.tokenizer", "run.add_tokens", "run.task"};
    const json_t *identity = t->stage->identity;
    json_t *terms = json_object();
    for (size_t i = 0; i < COUNT(of_run); i++)
        add_term(terms, of_run[i], json_get_text(identity, of_run[i]));
    add_term(terms, "the model of run.from", t->settings.model ? NULL : hash_config(t).text);
    add_options(terms, t->stage, false);
    add_options(terms, t->stage, true);
    const bool has_random_base = t->tuning.adapter.kind != ADAPTER_NONE && !t->source.base.has_weights;
    const int64_t base_seed = t->source.base_seed >= 0 ? t->source.base_seed : t->settings.seed;
    add_term(terms, "run.seed, which makes the frozen weights,", has_random_base ? figure_count(base_seed).text : NULL);
    add_term(terms, "loader.classes", t->tuning.classes ? hash_hex(json_hash(0, t->tuning.classes)).text : NULL);
    if (head_problem_has_values(t->tuning.problem)) /* peers of earlier releases have no such term */
        add_term(terms, "loader.problem", head_problem_name(t->tuning.problem));
    uint64_t tensors = 0;
    EACH (each, &t->state.tensors)
        tensors = hash_number(hash_text(tensors, each->name), (uint64_t)view_elements(each->view));
    add_term(terms, "what trains, as by trainer.lora_targets,", hash_hex(tensors).text);
    return terms;
}
