#include "models/load.h"

#include "formats/run/origin.h"
#include "formats/vocab_file.h"
#include "formats/weights_hash.h"
#include "models/adapters/apply.h"
#include "models/adapters/first_values.h"
#include "models/adapters/vocabulary.h"
#include "models/frozen_base.h"
#include "models/wrapped.h"
#include "nn/store/host_table.h"
#include "nn/store/weights.h"

static const char language_head[] = "lm_head.weight";

static bool has_tokenizer(const char *folder) {
    return path_exists(vocab_file_or_tokenizer(folder).text);
}

/* A hub id gets its commit, which names the snapshot's folder. A path is made absolute, so that the adapter works from
 * any folder. */
static file_path lasting_name(const char *typed, const model_location *found) {
    file_path name;
    if (model_names_the_hub(typed))
        return path_format("%.*s@%s", (int)strcspn(typed, "@"), typed, path_name(found->folder.text));
    return realpath(found->has_weights ? found->folder.text : found->config_path.text, name.text)
               ? name
               : path_format("%s", typed);
}

/* Whether a wrapped model's head is tied may depend on its weights, so its config is read again once they are there. */
static bool fetch_weights(const char *typed, model_location *base, model_architecture *architecture, error *err) {
    if (!model_locate(typed, base, err))
        return false;
    if (!architecture->wrapper || !base->has_weights)
        return true;
    architecture_free(architecture);
    return architecture_read(base->config_path.text, architecture, err);
}

static bool open_base(const char *typed, bool with_weights, model_source *out, model_architecture *architecture,
                      error *err) {
    if (!model_locate_config(typed, &out->base, err) ||
        !architecture_read(out->base.config_path.text, architecture, err) ||
        (with_weights && !out->base.has_weights && !fetch_weights(typed, &out->base, architecture, err)))
        return false;
    if (architecture->wrapper && !out->base.has_weights && !model_names_the_hub(typed))
        wrapped_unwrap(architecture); /* a config alone has no towers to pass on */
    out->base_name = lasting_name(typed, &out->base);
    out->companions = out->base.folder;
    model_source_set_head(out, architecture->classes, architecture->problem);
    out->texts = architecture->texts;
    return frozen_base_survey(out, architecture, err);
}

static bool open_adapter(const char *typed, model_source *out, adapter_settings *settings, error *err) {
    model_location found;
    if (!model_locate(typed, &found, err) || !adapter_read(found.folder.text, settings, err))
        return false;
    out->adapter_folder = found.folder;
    out->base_seed = settings->base_seed;
    return true;
}

static bool find_kind(const char *typed, bool *is_adapter, error *err) {
    model_location named;
    if (!model_locate_config(typed, &named, err))
        return false;
    *is_adapter = !text_ends(typed, ".json") && adapter_folder_has(named.folder.text);
    return true;
}

/* peft loads such a base with its adapter on, and then puts the other in its place, module by module. */
static bool check_base_adapter(const model_source *source, const adapter_settings *settings, error *err) {
    const char *folder = source->base.folder.text;
    adapter_settings beneath;
    if (!source->base.has_weights || !adapter_folder_has(folder))
        return true;
    if (!adapter_read(folder, &beneath, err))
        return false;
    bool is_replaced = beneath.kind == settings->kind;
    EACH (module, &beneath.targets) {
        bool found = false;
        EACH (own, &settings->targets)
            found |= text_equal(*own, *module);
        is_replaced &= found;
    }
    adapter_free(&beneath);
    return is_replaced || fail(err, ERR_INPUT, "%s has an adapter of its own, and only one applies at a time", folder);
}

static bool open_named_base(const char *typed, const adapter_settings *settings, bool with_weights, model_source *out,
                            model_architecture *architecture, error *err) {
    file_path named, base;
    if (!adapter_base(settings, &named, err))
        return wrap(err, "%s", typed);
    if (!origin_resolve_base(out->adapter_folder.text, named.text, settings->base_source, &base, err) ||
        !open_base(base.text, with_weights, out, architecture, err))
        return wrap(err, "the base model of %s", typed);
    return true;
}

static bool fit_adapter(model_source *source, model_architecture *architecture, error *err) {
    adapter_settings *adapter = &source->adapter;
    const bool base_names_them =
        adapter->lacks_labels && json_array_size(source->classes) == json_array_size(adapter->classes);
    if (adapter->classes && !base_names_them)
        model_source_set_head(source, adapter->classes, adapter->problem);
    else if (adapter->classes && adapter->problem)
        source->problem = adapter->problem;
    if (adapter->classes)
        source->texts = adapter->texts;
    return (check_base_adapter(source, adapter, err) &&
            wrapped_fit_adapter(architecture, source->adapter_folder.text, adapter, err) &&
            vocabulary_fit_adapter(architecture, source->adapter_folder.text, adapter, err) &&
            adapter_check(adapter, architecture, err)) ||
           wrap(err, "%s", source->adapter_folder.text);
}

bool model_source_open(const char *typed, const char *adapter, bool with_weights, model_source *out,
                       model_architecture *architecture, error *err) {
    adapter_settings settings = {0};
    bool is_adapter;
    *out = (model_source){.base_seed = -1};
    *architecture = (model_architecture){0};
    if (!find_kind(typed, &is_adapter, err))
        return false;
    if (is_adapter && adapter)
        return fail(err, ERR_INPUT, "%s is an adapter itself, so it cannot be the base of %s", typed, adapter);
    if ((is_adapter || adapter) && !open_adapter(is_adapter ? typed : adapter, out, &settings, err))
        return is_adapter ? false : blame(err, "adapter");
    const bool has_base = is_adapter && adapter_folder_is(out->adapter_folder.text)
                              ? open_named_base(typed, &settings, with_weights, out, architecture, err)
                              : open_base(typed, with_weights, out, architecture, err);
    out->adapter = settings;
    if (*out->adapter_folder.text && has_tokenizer(out->adapter_folder.text))
        out->companions = out->adapter_folder;
    out->base_hash = settings.base_hash;
    if (has_base && (!*out->adapter_folder.text || fit_adapter(out, architecture, err)) &&
        frozen_base_choose(out, architecture, QUANTIZE_AUTO, err))
        return true;
    architecture_free(architecture);
    model_source_free(out);
    return false;
}

void model_source_free(model_source *source) {
    adapter_free(&source->adapter);
    json_decref(source->quantized_views);
    source->quantized_views = NULL;
    model_source_set_head(source, NULL, HEAD_UNSETTLED);
}

void model_source_set_head(model_source *source, json_t *classes, head_problem problem) {
    json_incref(classes);
    json_decref(source->classes);
    source->classes = classes;
    source->problem = !problem && json_array_size(classes) == 1 ? HEAD_REGRESSION : problem;
}

model_tuning model_source_tuning(const model_source *source) {
    return (model_tuning){
        source->classes,       source->classes, source->adapter, .frozen = true, .problem = source->problem,
        .texts = source->texts};
}

const char *model_source_generation_folder(const model_source *source) {
    const char *own = source->adapter_folder.text;
    return *own && path_exists(path_join(own, "generation_config.json").text) ? own : source->base.folder.text;
}

static const stored_tensor *find_wrapped(const model_architecture *architecture, const tensor_store *files,
                                         const char *name) {
    const file_path own = wrapped_name(architecture, name);
    const stored_tensor *found = wrapper_find_tensor(files, own.text);
    const bool is_tied =
        architecture->tied_source && text_equal(own.text, wrapped_name(architecture, architecture->tied_source).text);
    return !found && is_tied ? wrapper_find_tensor(files, language_head) : found;
}

/* The first BERTs' files have TensorFlow's names for a norm's weight and bias. */
static file_path former_norm_name(const char *name) {
    return path_format("%.*s.%s", (int)(strrchr(name, '.') - name), name, text_ends(name, ".bias") ? "beta" : "gamma");
}

const stored_tensor *model_find_tensor(const model_architecture *architecture, const tensor_store *files,
                                       const char *name) {
    if (architecture->unties_head && text_equal(name, language_head))
        name = architecture->tied_source;
    if (architecture->wrapper)
        return find_wrapped(architecture, files, name);
    const stored_tensor *found = tensor_store_find(files, name);
    const char *rest = text_starts(name, architecture->base_prefix) ? name + strlen(architecture->base_prefix) : NULL;
    if (!found && rest)
        found = tensor_store_find(files, rest);
    if (!found && rest) /* transformers saves a language model that it took out of a wrapper under its names there */
        found = tensor_store_find(files, path_format(WRAPPED_PREFIX "%s", rest).text);
    if (!found && (text_ends(name, ".LayerNorm.weight") || text_ends(name, ".LayerNorm.bias")))
        found = model_find_tensor(architecture, files, former_norm_name(name).text);
    if (!found && text_equal(name, architecture->tied_source))
        found = tensor_store_find(files, language_head);
    return found;
}

static bool check_tied_copy(const model_architecture *architecture, const tensor_store *files,
                            const stored_tensor *copy, error *err) {
    const stored_tensor *source = model_find_tensor(architecture, files, architecture->tied_source);
    bool same = json_equal(source->shape, copy->shape);
    uint32_t a[4096], b[COUNT(a)];
    for (int64_t first = 0; same && first < copy->elements; first += COUNT(a)) {
        int64_t count = MIN((int64_t)COUNT(a), copy->elements - first);
        if (!tensor_store_read(files, source, first, count, (float *)a, err) ||
            !tensor_store_read(files, copy, first, count, (float *)b, err))
            return false;
        same = memcmp(a, b, (size_t)count * sizeof *a) == 0;
    }
    return same ||
           fail(err, ERR_INPUT, "%s: %s differs from %s, yet the config ties them; set tie_word_embeddings to false",
                tensor_store_file(files, copy), copy->name, source->name);
}

typedef struct {
    const char *folder;
    bool of_adapter;    /* else of a base model */
    bool replaces_head; /* a classifier's */
    bool headers_only;  /* so no hash is verified either */
    bool of_base;       /* else of a checkpoint or an adapter */
    bool skips_head;    /* since an adapter brings its own, perhaps for other classes */
} reading;

static bool check_leftover(const model *self, const tensor_store *files, const stored_tensor *stored,
                           const reading *how, error *err) {
    const model_architecture *architecture = self->architecture;
    for (size_t i = 0; i < COUNT(architecture->buffer_suffixes); i++)
        if (architecture->buffer_suffixes[i] && text_ends(stored->name, architecture->buffer_suffixes[i]))
            return true;
    for (size_t i = 0; i < COUNT(architecture->unused_prefixes); i++)
        if (architecture->unused_prefixes[i] && text_starts(stored->name, architecture->unused_prefixes[i]))
            return true;
    if (how->of_adapter ? self->tuning.adapter.has_towers && wrapper_adapts_tower(stored->name)
                        : architecture->wrapper && wrapper_is_tower(stored->name))
        return true;
    if (how->of_adapter && vocabulary_knows_tensor(self, stored->name))
        return true;
    const bool is_head = text_equal(wrapper_name_in_memory(stored->name).text, language_head);
    if (!stored->is_weight || (is_head && self->tuning.classes))
        return true;
    if (is_head && architecture->tied_source && !how->of_adapter)
        return how->headers_only || check_tied_copy(architecture, files, stored, err);
    return fail(err, ERR_INPUT, "%s holds %s, for which %s has no place%s", tensor_store_file(files, stored),
                stored->name, how->of_adapter ? "this adapter" : "the model's config",
                text_ends(stored->name, "score.weight") ? "; it is a classifier's, so set run.task = classify" : "");
}

/* A head may have more layers, such as BERT's pooler, which serve any classes. */
static bool has_row_for_each_class(const model *self, const tensor_view *view) {
    return view->of_classifier && (view->owner == self->output.weight || view->owner == self->output.bias);
}

/* Of a head that is replaced, each class that the new one also has keeps its row. */
static bool keep_known_classes(model *self, const tensor_view *view, const tensor_store *files,
                               const stored_tensor *stored, error *err) {
    const json_t *saved = self->tuning.saved_classes, *classes = self->tuning.classes;
    json_t *rows = json_object();
    for (size_t row = json_array_size(saved); row-- > 0;) /* of two with one name, the first is meant */
        json_object_set_new(rows, json_string_value(json_array_get(saved, row)), json_integer((json_int_t)row));
    int64_t *sources = NEW_ARRAY(int64_t, json_array_size(classes));
    for (size_t id = 0; id < json_array_size(classes); id++)
        sources[id] = json_get_integer(rows, json_string_value(json_array_get(classes, id)), -1);
    const bool ok =
        weights_read_rows(&self->parameters, view, files, stored, sources, (int64_t)json_array_size(saved), err);
    free(sources);
    json_decref(rows);
    return ok;
}

static bool may_be_absent(const model *self, const tensor_view *view, const reading *how) {
    if (self->architecture->is_encoder)
        return view->of_classifier && !how->of_adapter && !self->architecture->classes;
    return view->is_counter ||
           (view->of_classifier &&
            (how->of_adapter || !(self->architecture->input == INPUT_PIXELS && self->tuning.saved_classes)));
}

/* The hashes take every byte, of which a rank may need few. A failure of the first one's fails them all. */
static bool checks_hashes(const model *self) {
    return self->parameters.place.rank == 0 && self->parameters.sharding.replica.rank == 0;
}

/* A tensor that is missing, misshapen or left over is an error. */
static bool read_folder(model *self, const reading *how, error *err) {
    const char *folder = how->folder;
    tensor_store *files;
    const bool verifies = !how->headers_only && checks_hashes(self);
    if ((verifies && !model_folder_verify(folder, err)) ||
        !(how->of_adapter ? tensor_store_open_adapter : tensor_store_open)(folder, &files, err))
        return false;
    bool ok = true, *used = NEW_ARRAY(bool, tensor_store_count(files));
    EACH (view, &self->parameters.views) {
        const char *name = !how->of_adapter ? view->base_name : view_trains(view) ? view->name : NULL;
        const stored_tensor *stored = name ? model_find_tensor(self->architecture, files, name) : NULL;
        if (stored)
            tensor_store_mark_used(files, stored, used);
        if ((how->skips_head && has_row_for_each_class(self, view)) || (how->of_base && first_values_amend(self, view)))
            continue;
        if (how->replaces_head && has_row_for_each_class(self, view))
            ok = ok && (!stored || !self->tuning.classes || keep_known_classes(self, view, files, stored, err));
        else if (ok && stored)
            ok = weights_read_view(&self->parameters, view, SLOT_WEIGHTS, files, stored, err);
        else if (ok && name && !may_be_absent(self, view, how))
            ok = fail(err, ERR_INPUT, "the weights in %s lack %s, which the %s's config needs", folder, name,
                      how->of_adapter ? "adapter" : "model");
    }
    EACH (name, &self->unused_names) {
        const stored_tensor *stored = model_find_tensor(self->architecture, files, *name);
        if (stored)
            tensor_store_mark_used(files, stored, used);
    }
    for (size_t i = 0; ok && i < tensor_store_count(files); i++)
        ok = used[i] || check_leftover(self, files, tensor_store_at(files, i), how, err);
    free(used);
    tensor_store_free(files);
    return ok;
}

static bool read_base(model *self, const model_source *source, bool headers_only, error *err) {
    const reading how = {source->base.folder.text,
                         false,
                         tuning_replaces_head(self->architecture, &self->tuning),
                         headers_only,
                         .of_base = true,
                         .skips_head = source->adapter.classes != NULL};
    return !source->base.has_weights || read_folder(self, &how, err);
}

bool model_check_base(const model_spec *spec, const model_source *source, error *err) {
    model *outline = model_outline(spec);
    const bool ok = read_base(outline, source, true, err);
    model_free(outline);
    return ok;
}

static bool check_base_hash(const model_source *source, error *err) {
    weights_hash found = {0};
    if (!*source->base_hash.text)
        return true;
    if (source->base.has_weights && !weights_hash_of(source->base.folder.text, &found, err))
        return false;
    file_path name = source->base_name;
    origin_source(source->base_name.text, &name);
    return text_equal(hash_hex(found.whole).text, source->base_hash.text) ||
           fail(err, ERR_INPUT,
                "%s does not hold the weights that the adapter was tuned on. Name those as run.model, and the adapter "
                "as trainer.adapter; to put it on other weights that you name so, set trainer.other_base=true",
                name.text);
}

/* For a base that has been read, so its files have the tensors. */
static bool leave_tables_in_files(model *self, const model_source *source, int64_t seed, error *err) {
    EACH (view, &self->parameters.views) {
        tensor_store *files;
        if (view->owner->group->table_home != TABLE_IN_FILES)
            continue;
        if (!source->base.has_weights)
            host_table_draw_from(view, source->base_seed >= 0 ? source->base_seed : seed,
                                 self->architecture->init_deviation);
        else if (tensor_store_open(source->base.folder.text, &files, err))
            host_table_read_from(view, files, model_find_tensor(self->architecture, files, view->base_name));
        else
            return false;
    }
    return true;
}

static bool start_from_base(model *self, const model_source *source, int64_t seed, error *err) {
    EACH (view, &self->parameters.views) {
        bool of_base = view->base_name && !view->of_classifier;
        if (!of_base || !source->base.has_weights)
            weights_randomize(&self->parameters, view, of_base && source->base_seed >= 0 ? source->base_seed : seed,
                              self->architecture->init_deviation);
    }
    return read_base(self, source, false, err) && leave_tables_in_files(self, source, seed, err) &&
           first_values_fill(self, source, source->base_seed >= 0 ? source->base_seed : seed, NULL, err) &&
           (!checks_hashes(self) || check_base_hash(source, err));
}

bool model_start(model *self, const model_source *source, int64_t seed, error *err) {
    const reading adapter = {source->adapter_folder.text, self->tuning.adapter.kind != ADAPTER_NONE,
                             .replaces_head = tuning_replaces_head(self->architecture, &self->tuning)};
    return start_from_base(self, source, seed, err) && (!*adapter.folder || read_folder(self, &adapter, err));
}

bool model_start_frozen(model *self, const model_source *source, int64_t seed, error *err) {
    return self->tuning.adapter.kind == ADAPTER_NONE || start_from_base(self, source, seed, err);
}

bool model_load_trained(model *self, const char *folder, error *err) {
    return read_folder(self, &(reading){folder, .of_adapter = self->tuning.adapter.kind != ADAPTER_NONE}, err);
}
