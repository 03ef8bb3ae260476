/* Giving the model the tokens that the loader has added to its tokenizer. */
#include "models/adapters/vocabulary.h"
#include "startup.h"

typedef struct {
    json_t *ids;
    int64_t size_before, size; /* of the tokenizer */
} added_tokens;

static bool read_fact(const json_t *fact, added_tokens *out, error *err) {
    if (!json_take(fact, err, "the loader's fact `data`: added_tokens", "{so sI sI}", "ids", &out->ids, "size_before",
                   &out->size_before, "size", &out->size))
        return false;
    bool ok = out->size_before >= 1 && out->size >= out->size_before && out->size <= MOST_TUNED_VOCABULARY &&
              adapter_check_token_ids(out->ids, &(error){0});
    for (size_t i = 0; i < json_array_size(out->ids); i++)
        ok &= json_integer_value(json_array_get(out->ids, i)) < out->size;
    return ok || fail(err, ERR_INPUT, "the loader's fact `data`: added_tokens must list ids below its size, each once");
}

/* An adapter's tensors have their shapes, so it can take only the tokens that it already trains. */
static bool check_saved(const model *outline, const adapter_settings *adapter, const added_tokens *added, error *err) {
    for (size_t i = 0; i < json_array_size(added->ids); i++) {
        const int64_t id = json_integer_value(json_array_get(added->ids, i));
        bool trains = id < outline->architecture->vocabulary;
        for (token_table which = 0; which < TABLES; which++)
            trains &= !outline->tables[which].name || vocabulary_trains_token(outline, adapter, which, id);
        if (!trains)
            return fail(err, ERR_INPUT,
                        "has a token (id %" PRId64 ") that the adapter does not train; `gradpipe export --merge` the "
                        "adapter, and add the token to the result",
                        id);
    }
    return true;
}

static bool add(trainer *self, const added_tokens *added, const json_t *classes, error *err) {
    model_architecture *architecture = &self->architecture;
    adapter_settings *adapter = &self->adapter;
    if (!adapter->config && !vocabulary_resize(architecture, MAX(architecture->vocabulary, added->size), err))
        return false;
    if (!adapter->config && added->size > added->size_before)
        architecture->new_tokens = (token_range){added->size_before, added->size};
    if (adapter->kind == ADAPTER_NONE)
        return true;
    model *outline = model_outline(&(model_spec){architecture, .tuning = {.classes = classes}});
    if (!adapter->config)
        adapter->token_indices = vocabulary_token_indices(outline, adapter, added->ids);
    const bool ok =
        adapter->config ? check_saved(outline, adapter, added, err) : vocabulary_check(outline, adapter, err);
    model_free(outline);
    return ok;
}

bool trainer_add_tokens(trainer *self, const json_t *data, error *err) {
    const json_t *fact = json_object_get(data, "added_tokens");
    added_tokens added;
    if (!fact || self->architecture.input != INPUT_TOKENS)
        return true;
    if (!read_fact(fact, &added, err))
        return false;
    if (stage_command_is(self->stage, "eval"))
        return added.size == added.size_before || added.size <= self->architecture.vocabulary ||
               fail_key(err, "run.add_tokens", "has a token for which the model has no row; only training adds one");
    return add(self, &added, json_object_get(data, "classes"), err) || blame(err, "run.add_tokens");
}
