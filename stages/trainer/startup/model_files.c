/* Opening the model and the adapter that the user named, and hashing them for the run's identity. */
#include "formats/run/origin.h"
#include "formats/run/run_folder.h"
#include "formats/weights_hash.h"
#include "hub/hub.h"
#include "models/adapters/apply.h"
#include "models/adapters/vocabulary.h"
#include "models/wrapped.h"
#include "startup.h"

/* Combines the hash of some weights with that of a JSON file which describes them. */
static bool hash_with_file(weights_hash weights, const char *config_path, weights_hash *out, error *err) {
    json_t *written;
    if (!json_read_file(config_path, &written, err))
        return false;
    *out = (weights_hash){json_hash(weights.whole, written), json_hash(weights.sampled, written)};
    json_decref(written);
    return true;
}

static bool hash_base(trainer *self, weights_hash *out, error *err) {
    const model_location *base = &self->source.base;
    weights_hash weights = {0};
    stage_progress(self->stage, 0, "hashing the weights");
    if ((base->has_weights && !weights_hash_of(base->folder.text, &weights, err)) ||
        !hash_with_file(weights, base->config_path.text, out, err))
        return false;
    if (base->has_weights)
        self->base_hash = hash_hex(weights.whole);
    const file_path preprocessor = path_join(base->folder.text, PREPROCESSOR_FILE);
    return self->architecture.input != INPUT_PIXELS || !path_exists(preprocessor.text) ||
           hash_with_file(*out, preprocessor.text, out, err);
}

static bool hash_adapter(const char *folder, weights_hash *out, error *err) {
    return weights_hash_of_adapter(folder, out, err) &&
           hash_with_file(*out, path_join(folder, ADAPTER_CONFIG).text, out, err);
}

/* The fingerprints let a resume refuse other weights. A branch without run.model has its weights in its checkpoints, so
 * only an adapter's base is hashed. Only rank 0 reports fingerprints, and `data` needs none. */
static bool report_fingerprints(trainer *self, error *err) {
    stage *owner = self->stage;
    const char *folder = self->source.adapter_folder.text;
    weights_hash of_base, of_adapter = {0};
    if (owner->rank > 0 || (!self->settings.model && !*folder) || stage_command_is(owner, "data") ||
        (stage_command_is(owner, "eval") && !self->settings.tune.adapter))
        return true;
    if (!hash_base(self, &of_base, err) || (self->settings.model && *folder && !hash_adapter(folder, &of_adapter, err)))
        return false;
    if (self->settings.tune.adapter)
        stage_fingerprint_or_former(owner, "adapter", of_adapter.whole, of_adapter.sampled);
    else
        of_base = (weights_hash){of_base.whole ^ of_adapter.whole, of_base.sampled ^ of_adapter.sampled};
    stage_fingerprint_or_former(owner, "run.model", of_base.whole, of_base.sampled);
    return true;
}

static bool allow_other_base(trainer *self, error *err) {
    const tune_settings *tune = &self->settings.tune;
    if (!json_get_text(self->stage->values, "other_base"))
        return true;
    if (tune->other_base)
        self->source.base_hash = (figure){0};
    return tune->adapter || fail_key(err, "other_base", "needs trainer.adapter; `trainer.other_base=` unsets it");
}

/* The checkpoint that a branch continues: run.from at first, and later its own. */
static const char *branch_source(trainer *self) {
    const json_t *start = stage_fact(self->stage, "start");
    if (json_get_text(start, "checkpoint"))
        return json_get_text(start, "checkpoint");
    return json_get_flag(start, "finished") ? self->stage->folder : self->settings.from;
}

/* A branch without run.model reads its config and tokenizer from the copy in origin/. Checkpoints are pruned, and a
 * stage that restarts must still find these files. */
static file_path parent_name(trainer *self) {
    file_path name = path_format("%s", branch_source(self));
    origin_recall(self->settings.from, &name);
    return name;
}

static file_path model_name(trainer *self) {
    return self->settings.model ? path_format("%s", self->settings.model) : parent_name(self);
}

bool trainer_locate_parent(trainer *self, file_path *out) {
    model_location found;
    if (!self->settings.from || !model_locate_on_disk(parent_name(self).text, &found, &(error){0}))
        return false;
    *out = found.folder;
    return true;
}

/* A branch takes these from its checkpoint, whatever run.model says: the adapter's shape and scale, the order of the
 * classes, and the base's hash or seed. */
static bool follow_checkpoint(trainer *self, error *err) {
    model_source *source = &self->source;
    model_architecture whole;
    model_location saved;
    if (!model_locate_on_disk(branch_source(self), &saved, err))
        return false;
    if (adapter_folder_is(saved.folder.text)) {
        adapter_free(&source->adapter);
        if (!adapter_read(saved.folder.text, &source->adapter, err))
            return false;
        source->base_seed = source->adapter.base_seed;
        source->base_hash = source->adapter.base_hash;
        if (source->adapter.classes)
            model_source_set_head(source, source->adapter.classes, source->adapter.problem);
        return wrapped_fit_adapter(&self->architecture, saved.folder.text, &source->adapter, err) &&
               vocabulary_fit_adapter(&self->architecture, saved.folder.text, &source->adapter, err) &&
               adapter_check(&source->adapter, &self->architecture, err);
    }
    if (source->adapter.config || tune_asks_for_adapter(self->stage, &self->settings.tune))
        return fail(
            err, ERR_INPUT,
            "%s trained every weight, and so does its branch; to adapt it, name it as run.model, and unset run.from",
            self->settings.from);
    if (!architecture_read(saved.config_path.text, &whole, err))
        return false;
    model_source_set_head(source, whole.classes, whole.problem);
    architecture_free(&whole);
    return true;
}

/* The weights that this start goes on from; empty if there are none. `data` runs no checkpointer, so there it is the
 * supervisor that names the run. */
static file_path saved_weights(trainer *self) {
    stage *owner = self->stage;
    if (stage_command_is(owner, "data")) {
        const char *runs[] = {json_get_text(owner->arguments, "run"), self->settings.from};
        model_location found;
        for (size_t i = 0; i < COUNT(runs); i++)
            if (runs[i] && model_locate_on_disk(runs[i], &found, &(error){0}))
                return found.folder;
    }
    const json_t *start = stage_fact(owner, "start");
    const char *checkpoint = json_get_text(start, "checkpoint");
    return json_get_flag(start, "finished") ? path_join(owner->folder, RUN_FINAL)
                                            : path_format("%s", checkpoint ? checkpoint : "");
}

/* A run, and a branch of it, keep the pixels that it began with, whatever a processor assumes by now. */
static bool read_preprocessor(trainer *self, error *err) {
    return preprocessor_read_trained(saved_weights(self).text, &self->source, &self->architecture, &self->preprocessor,
                                     err);
}

static const char *key_at_fault(const trainer *self) {
    const bool base_was_read = *self->source.base_name.text;
    if (self->settings.tune.adapter && base_was_read)
        return "adapter";
    return self->settings.model ? "run.model" : "run.from";
}

/* Only frozen weights can be quantised. */
static bool resolve_quantize(trainer *self, error *err) {
    model_source *source = &self->source;
    if (!frozen_base_choose(source, &self->architecture, (quantize_choice)self->settings.quantize, err))
        return blame(err, "quantize");
    if (source->to_nf4 || !source->filed_as)
        stage_resolve(self->stage, "quantize", "%s", source->to_nf4 ? "nf4" : "none");
    if (self->adapter.kind != ADAPTER_NONE || stage_command_is(self->stage, "eval") ||
        stage_command_is(self->stage, "data"))
        return true;
    if (source->filed_as)
        return fail_key(err, "tune",
                        "is full, but the files of %s hold %s weights, which cannot train; set trainer.tune = lora, or "
                        "name a model of floats, which `gradpipe export` makes from this one",
                        source->base_name.text, source->filed_as);
    return !source->to_nf4 || fail_key(err, "quantize",
                                       "is nf4, which holds only frozen weights, and tune is full; set trainer.tune = "
                                       "lora, or trainer.quantize = none");
}

bool trainer_open_model(trainer *self, error *err) {
    stage *owner = self->stage;
    const trainer_settings *settings = &self->settings;
    hub_join(owner);
    origin_join(owner);
    if (settings->from)
        origin_follow(path_expand(settings->from).text);
    *err->key = '\0';
    if (!model_source_open(model_name(self).text, settings->tune.adapter, !stage_command_is(owner, "data"),
                           &self->source, &self->architecture, err) ||
        !allow_other_base(self, err) || (self->architecture.input == INPUT_PIXELS && !read_preprocessor(self, err)) ||
        !report_fingerprints(self, err))
        return *err->key ? false : blame(err, key_at_fault(self));
    if (settings->from && !follow_checkpoint(self, err))
        return blame(err, "run.from");
    if (!tune_resolve(owner, &self->settings.tune, &self->architecture, &self->source.adapter, &self->adapter, err) ||
        !resolve_quantize(self, err) ||
        !remote_settle(&self->remote, owner, &settings->remote, &self->architecture, &self->adapter, err))
        return false;
    vocabulary_untie_for_training(&self->architecture, &self->adapter);
    return trainer_resolve_regularization(self, err);
}

model_tuning trainer_tuning(const trainer *self, const json_t *classes) {
    return (model_tuning){.classes = classes,
                          .saved_classes = self->source.classes,
                          .adapter = self->adapter,
                          .frozen = stage_command_is(self->stage, "eval"),
                          .router_balance = self->settings.router_balance,
                          .pixels = self->preprocessor.pixels};
}
