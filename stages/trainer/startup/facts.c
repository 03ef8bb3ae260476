/* The facts that a trainer publishes to the other stages. docs/protocol.md lists their fields. */
#include "formats/run/origin.h"
#include "models/adapters/apply.h"
#include "startup.h"

void trainer_publish_model(trainer *self) {
    const model_architecture *architecture = &self->architecture;
    json_t *fact = json_build(
        "{sI sI sI sI si so sO sO* sb sb}", "vocabulary", architecture->vocabulary, "max_positions",
        architecture->max_positions, "reserved_positions", adapter_prompt_rows(&self->adapter), "pass_tokens",
        self->pass_tokens, "replicas", layout_replica_in_run(&self->layout).size, "folder",
        json_text(self->source.companions.text), "config", architecture->json, "classes", self->source.classes,
        "trains_vocabulary", self->adapter.kind == ADAPTER_NONE, "learns_positions", architecture->learns_positions);
    if (*self->source.adapter_folder.text)
        json_object_update_new(fact, json_build("{so so}", "adapter_folder",
                                                json_text(self->source.adapter_folder.text), "generation_folder",
                                                json_text(model_source_generation_folder(&self->source))));
    if (*self->source.adapter_folder.text)
        json_object_set_new(fact, "base_folder", json_text(self->source.base.folder.text));
    file_path parent;
    if (trainer_locate_parent(self, &parent))
        json_object_set_new(fact, "parent_folder", json_text(parent.text));
    json_object_update_new(fact, json_build("{ss sb}", "tune", adapter_kind_name(self->adapter.kind), "pretrained",
                                            self->source.base.has_weights));
    if (tune_trains_head(architecture, &self->adapter))
        json_object_set_new(fact, "trains_head", json_true());
    if (self->source.classes && self->source.problem)
        json_object_set_new(fact, "problem", json_string(head_problem_name(self->source.problem)));
    if (architecture->is_encoder)
        json_object_update_new(
            fact, json_build("{sb sI}", "encoder", true, "token_types", MAX(architecture->token_types, 1)));
    if (architecture->wrapper)
        json_object_set_new(fact, "wrapper", json_string(architecture->wrapper->type));
    if (architecture->input == INPUT_PIXELS)
        json_object_update_new(fact, json_build("{sb sI sO*}", "images", true, "pass_images", self->pass_tokens,
                                                self->preprocessor.is_timm ? "timm_transform" : "preprocessor",
                                                self->preprocessor.json));
    if (architecture->image_size)
        json_object_set_new(fact, "image_size", json_integer(architecture->image_size));
    stage_publish(self->stage, "model", fact);
}

/* What PEFT's config has no field for. */
static json_t *adapter_extras(const trainer *self, const model_tuning *tuning) {
    json_t *extras = json_build("{sO* ss* ss*}", "classes", tuning->classes, "problem",
                                head_problem_name(tuning->problem), HEAD_TEXTS_KEY, head_texts_name(tuning->texts));
    if (!self->source.base.has_weights)
        json_object_set_new(extras, "base_seed",
                            json_integer(self->source.base_seed >= 0 ? self->source.base_seed : self->settings.seed));
    if (self->architecture.stored_vocabulary)
        json_object_set_new(extras, "vocabulary", json_integer(self->architecture.vocabulary));
    if (*self->base_hash.text)
        json_object_set_new(extras, "base_hash", json_string(self->base_hash.text));
    if (self->source.to_nf4)
        json_object_set_new(extras, "base_quantize", json_string("nf4"));
    file_path source;
    if (origin_source(self->source.base_name.text, &source))
        json_object_set_new(extras, "base_source", json_text(source.text));
    return extras;
}

static json_t *describe_adapter(const trainer *self, const model_tuning *tuning) {
    json_t *files = json_build("{so}", ADAPTER_CONFIG,
                               adapter_peft_config(&self->architecture, tuning, self->source.base_name.text));
    if (self->architecture.input == INPUT_PIXELS)
        json_object_update_new(files, preprocessor_export(&self->preprocessor, self->feed.schema.image_size, NULL));
    json_t *extras = adapter_extras(self, tuning);
    if (json_object_size(extras))
        json_object_set(files, ADAPTER_EXTRAS, extras);
    json_decref(extras);
    return json_build("{sn so}", "config", "files", files);
}

static json_t *describe_whole_model(const trainer *self, const model_tuning *tuning) {
    json_t *config = tuning_export_config(&self->architecture, tuning), *files = NULL;
    if (self->architecture.input == INPUT_PIXELS)
        files = preprocessor_export(&self->preprocessor, self->feed.schema.image_size, config);
    return json_build("{so so*}", "config", config, "files", files);
}

/* The folder with the towers' tensors that checkpoints must hold; or NULL. They go with the weights that train. */
static const char *towers_folder(trainer *self, const model_tuning *tuning) {
    const bool is_whole = tuning->adapter.kind == ADAPTER_NONE;
    if (is_whole ? !self->architecture.wrapper : !tuning->adapter.has_towers)
        return NULL;
    const char *checkpoint = json_get_text(stage_fact(self->stage, "start"), "checkpoint");
    return checkpoint ? checkpoint : is_whole ? self->source.base.folder.text : self->source.adapter_folder.text;
}

void trainer_publish_export(trainer *self, const model_tuning *tuning) {
    json_t *fact =
        tuning->adapter.kind == ADAPTER_NONE ? describe_whole_model(self, tuning) : describe_adapter(self, tuning);
    const char *towers = towers_folder(self, tuning);
    if (towers)
        json_object_set_new(fact, "towers", json_text(towers));
    stage_publish(self->stage, "export", fact);
}
