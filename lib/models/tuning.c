#include "models/tuning.h"

int64_t tuning_outputs(const model_architecture *architecture, const model_tuning *tuning) {
    return tuning->classes ? (int64_t)json_array_size(tuning->classes) : architecture->vocabulary;
}

bool tuning_replaces_head(const model_architecture *architecture, const model_tuning *tuning) {
    const json_t *saved = tuning->saved_classes;
    if ((architecture->input != INPUT_PIXELS && !tuning->classes) || !saved || json_equal(saved, tuning->classes))
        return false;
    bool unnamed = json_array_size(saved) == json_array_size(tuning->classes);
    for (size_t id = 0; id < json_array_size(saved); id++)
        unnamed &= text_starts(json_string_value(json_array_get(saved, id)), "LABEL_");
    return !unnamed;
}

json_t *tuning_export_config(const model_architecture *architecture, const model_tuning *tuning) {
    const model_wrapper *wrapper = architecture->wrapper;
    json_t *config = json_deep_copy(wrapper ? architecture->outer_json : architecture->json);
    if (architecture->unties_head) {
        json_object_set_new(config, "tie_word_embeddings", json_false());
        json_object_set_new(wrapper_text_config(config), "tie_word_embeddings", json_false());
        json_object_del(wrapper_text_config(config), "tie_embedding"); /* LFM2's spelling */
    }
    if (!tuning->classes)
        return config;
    json_t *names = json_object(), *ids = json_object(), *name;
    size_t id;
    json_array_foreach (tuning->classes, id, name) {
        json_object_set(names, path_format("%zu", id).text, name);
        json_object_set_new(ids, json_string_value(name), json_integer((json_int_t)id));
    }
    json_object_del(config, "num_labels");
    json_object_del(config, "_num_labels");
    json_object_update_new(config,
                           json_build("{so so ss}", "id2label", names, "label2id", ids, "problem_type",
                                      head_problem_type(tuning->problem ? tuning->problem : HEAD_SINGLE_LABEL)));
    if (tuning->texts)
        json_object_set_new(config, HEAD_TEXTS_KEY, json_string(head_texts_name(tuning->texts)));
    const char *classifier = wrapper ? wrapper->classifier : architecture->family->classifier;
    if (classifier) {
        json_object_set_new(config, "architectures", json_build("[s]", classifier));
    } else {
        json_object_del(config, "architectures");
        json_object_set_new(config, CLASSIFIER_KEY, json_string("score"));
    }
    if (architecture->respell_export)
        architecture->respell_export(config, tuning->classes);
    return config;
}
