#include "models/adapters/vocabulary.h"

#include "models/adapters/targets.h"
#include "models/load.h"

bool vocabulary_is_tied(const model *of) {
    return of->tables[TABLE_HEAD].name && of->head.weight == of->embedding.table.weight;
}

/* As the base's files have them, whatever the tuning has made of that. */
static bool was_tied(const model *of) {
    return of->tables[TABLE_HEAD].name && of->architecture->tied_source;
}

static bool is_listed(const model *of, const adapter_settings *adapter, token_table which) {
    return of->tables[which].name && adapter_trains_module(adapter, of->tables[which].name);
}

bool vocabulary_trains_whole(const model *of, const adapter_settings *adapter, token_table which) {
    return is_listed(of, adapter, which) ||
           (adapter->keeps_tied && was_tied(of) &&
            (is_listed(of, adapter, TABLE_EMBEDDING) || is_listed(of, adapter, TABLE_HEAD)));
}

static bool names_table(const model *of, const char *key, token_table which) {
    return of->tables[which].name && adapter_target_names(key, of->tables[which].name, false);
}

static const json_t *stated_ids(const model *of, const adapter_settings *adapter, token_table which) {
    const char *key;
    json_t *ids;
    json_object_foreach (adapter->token_indices, key, ids)
        if (names_table(of, key, which))
            return ids;
    return which == TABLE_EMBEDDING && json_is_array(adapter->token_indices) ? adapter->token_indices : NULL;
}

const json_t *vocabulary_token_ids(const model *of, const adapter_settings *adapter, token_table which) {
    const json_t *own = stated_ids(of, adapter, which), *of_embedding = stated_ids(of, adapter, TABLE_EMBEDDING);
    return was_tied(of) && (!own || json_equal(own, of_embedding)) ? of_embedding : own;
}

bool vocabulary_trains_token(const model *of, const adapter_settings *adapter, token_table which, int64_t id) {
    const json_t *ids = vocabulary_token_ids(of, adapter, which), *each;
    size_t index;
    json_array_foreach (ids, index, each)
        if (json_integer_value(each) == id)
            return true;
    return vocabulary_trains_whole(of, adapter, which);
}

json_t *vocabulary_token_indices(const model *of, const adapter_settings *adapter, const json_t *ids) {
    if (!vocabulary_trains_whole(of, adapter, TABLE_EMBEDDING) && (was_tied(of) || !of->tables[TABLE_HEAD].name))
        return json_deep_copy(ids);
    json_t *indices = json_object();
    for (token_table which = 0; which < TABLES; which++)
        if (of->tables[which].name && !vocabulary_trains_whole(of, adapter, which))
            json_object_set_new(indices, of->tables[which].name, json_deep_copy(ids));
    if (json_object_size(indices))
        return indices;
    json_decref(indices);
    return NULL;
}

static bool has_lora(const model *of, const adapter_settings *adapter, token_table which) {
    return adapter->kind == ADAPTER_LORA && targets_reach_table(of, adapter, which);
}

static bool check_table(const model *of, const adapter_settings *adapter, token_table which, error *err) {
    const json_t *ids = vocabulary_token_ids(of, adapter, which), *id;
    const char *name = of->tables[which].name;
    size_t index;
    json_array_foreach (ids, index, id)
        if (json_integer_value(id) >= of->architecture->vocabulary)
            return fail(err, ERR_INPUT, "trainable_token_indices has %" PRId64 ", outside the vocabulary of %" PRId64,
                        (int64_t)json_integer_value(id), of->architecture->vocabulary);
    if (ids && has_lora(of, adapter, which))
        return fail(err, ERR_INPUT,
                    "%s cannot have both LoRA and tokens' rows that train, as in peft; leave it out of "
                    "trainer.lora_targets, or name it in trainer.train_modules",
                    name);
    return !ids || !vocabulary_trains_whole(of, adapter, which) ||
           fail(err, ERR_INPUT,
                "%s cannot both train whole and have tokens' rows that train, as in peft; name both the embedding and "
                "the head in trainer.train_modules, or neither",
                name);
}

bool vocabulary_check(const model *of, const adapter_settings *adapter, error *err) {
    const char *key;
    json_t *ids;
    json_object_foreach (adapter->token_indices, key, ids)
        if (!names_table(of, key, TABLE_EMBEDDING) && !names_table(of, key, TABLE_HEAD))
            return fail(err, ERR_INPUT,
                        "trainable_token_indices names `%s`, which is not the token embedding or the head", key);
    return check_table(of, adapter, TABLE_EMBEDDING, err) && check_table(of, adapter, TABLE_HEAD, err);
}

/* ---- Tables in an adapter's files ---- */

static const stored_tensor *find_within(const model *of, const tensor_store *files, token_table which,
                                        const char *part) {
    if (!of->tables[which].name)
        return NULL;
    const file_path name = path_format("%s.%s", of->tables[which].name, part);
    return model_find_tensor(of->architecture, files, adapter_head_name(of->tuning.adapter.kind, name.text).text);
}

/* peft's wrappers each give the base's weight another name. */
static const stored_tensor *find_frozen(const model *of, const tensor_store *files, token_table which) {
    if (vocabulary_trains_whole(of, &of->tuning.adapter, which))
        return find_within(of, files, which, "original_module.weight");
    static const char *const parts[] = {"weight", "base_layer.weight", "token_adapter.base_layer.weight"};
    const stored_tensor *found = NULL;
    for (size_t i = 0; !found && i < COUNT(parts); i++)
        found = find_within(of, files, which, parts[i]);
    return found;
}

const stored_tensor *vocabulary_saved_table(const model *of, const tensor_store *files, token_table which) {
    if (!files || vocabulary_trains_whole(of, &of->tuning.adapter, which))
        return NULL;
    const stored_tensor *own = find_frozen(of, files, which);
    return own || !was_tied(of) ? own : find_frozen(of, files, which == TABLE_HEAD ? TABLE_EMBEDDING : TABLE_HEAD);
}

bool vocabulary_knows_tensor(const model *of, const char *name) {
    static const char *const parts[] = {"weight", "base_layer.weight", "original_module.weight", "modules_to_save.",
                                        "token_adapter."};
    for (token_table which = 0; which < TABLES; which++)
        for (size_t i = 0; i < COUNT(parts) && of->tables[which].name; i++)
            if (text_starts(name, adapter_head_name(of->tuning.adapter.kind,
                                                    path_format("%s.%s", of->tables[which].name, parts[i]).text)
                                      .text))
                return true;
    return false;
}

/* ---- Amending the architecture ---- */

static const tensor_view *other_token_table(const model *of) {
    EACH (view, &of->parameters.views)
        if (view->owner->role == ROLE_EMBEDDING && view->owner->is_splittable &&
            view->owner != of->embedding.table.weight)
            return view;
    return NULL;
}

bool vocabulary_resize(model_architecture *architecture, int64_t vocabulary, error *err) {
    if (vocabulary == architecture->vocabulary)
        return true;
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    const tensor_view *other = other_token_table(outline);
    const bool ok =
        !other || other->whole_rows >= vocabulary ||
        fail(err, ERR_INPUT,
             "the vocabulary cannot grow to %" PRId64 ", since %s also has a row for each token; use tokens "
             "that the tokenizer has and leaves unused",
             vocabulary, other->base_name);
    model_free(outline);
    if (!ok)
        return false;
    if (!architecture->stored_vocabulary)
        architecture->stored_vocabulary = architecture->vocabulary;
    architecture->vocabulary = vocabulary;
    json_object_set_new(architecture->json, "vocab_size", json_integer(vocabulary));
    if (json_object_get(architecture->outer_json, "vocab_size"))
        json_object_set_new(architecture->outer_json, "vocab_size", json_integer(vocabulary));
    return true;
}

static bool trains_apart(const model *of, const adapter_settings *adapter) {
    return !adapter->keeps_tied && (is_listed(of, adapter, TABLE_EMBEDDING) || is_listed(of, adapter, TABLE_HEAD));
}

static bool merges_apart(const model *of, const adapter_settings *adapter) {
    return has_lora(of, adapter, TABLE_EMBEDDING) || has_lora(of, adapter, TABLE_HEAD) ||
           vocabulary_token_ids(of, adapter, TABLE_EMBEDDING) != vocabulary_token_ids(of, adapter, TABLE_HEAD);
}

static void untie_if(bool (*differ)(const model *, const adapter_settings *), model_architecture *architecture,
                     const adapter_settings *adapter) {
    if (!architecture->tied_source || adapter->kind == ADAPTER_NONE || adapter->classes)
        return;
    model *outline = model_outline(&(model_spec){.architecture = architecture});
    architecture->unties_head |= differ(outline, adapter);
    model_free(outline);
}

void vocabulary_untie_for_training(model_architecture *architecture, const adapter_settings *adapter) {
    untie_if(trains_apart, architecture, adapter);
}

void vocabulary_untie_for_merging(model_architecture *architecture, const adapter_settings *adapter) {
    untie_if(merges_apart, architecture, adapter);
}

static int64_t size_along(const stored_tensor *stored, size_t axis) {
    return stored ? json_integer_value(json_array_get(stored->shape, axis)) : 0;
}

/* peft's config does not state it. Tensors that disagree are refused when they are read. */
static int64_t vocabulary_of_files(const model *of, const tensor_store *files) {
    const adapter_settings *adapter = &of->tuning.adapter;
    int64_t shown = MAX(size_along(find_within(of, files, TABLE_EMBEDDING, "lora_embedding_A"), 1),
                        size_along(find_within(of, files, TABLE_HEAD, "lora_B.weight"), 0));
    int64_t least = of->architecture->vocabulary;
    for (token_table which = 0; which < TABLES; which++) {
        shown = MAX(shown, MAX(size_along(find_within(of, files, which, "weight"), 0),
                               size_along(find_frozen(of, files, which), 0)));
        const json_t *ids = vocabulary_token_ids(of, adapter, which), *id;
        size_t index;
        json_array_foreach (ids, index, id)
            least = MAX(least, json_integer_value(id) + 1);
    }
    return shown ? shown : adapter->vocabulary ? adapter->vocabulary : least;
}

bool vocabulary_fit_adapter(model_architecture *architecture, const char *folder, adapter_settings *adapter,
                            error *err) {
    if (architecture->input != INPUT_TOKENS)
        return true;
    tensor_store *files;
    if (!tensor_store_open_adapter(folder, &files, err))
        return false;
    model *outline = model_outline(&(model_spec){architecture, .tuning = {.classes = adapter->classes}});
    outline->tuning.adapter = *adapter; /* for its names alone: it is not checked yet, so it cannot be built */
    const int64_t vocabulary = vocabulary_of_files(outline, files);
    adapter->has_tables =
        vocabulary_saved_table(outline, files, TABLE_EMBEDDING) || vocabulary_saved_table(outline, files, TABLE_HEAD);
    model_free(outline);
    tensor_store_free(files);
    vocabulary_untie_for_training(architecture, adapter);
    if (vocabulary > MOST_TUNED_VOCABULARY && vocabulary != architecture->vocabulary)
        return fail(err, ERR_INPUT, "its vocabulary of %" PRId64 " is over the limit of %d", vocabulary,
                    MOST_TUNED_VOCABULARY);
    return vocabulary_resize(architecture, vocabulary, err);
}
