/* The three values that a model is built from. */
#include "tests/unit/unit.h"

#include "models/adapters/apply.h"

static const char llama[] = "{\"model_type\": \"llama\", \"vocab_size\": 16, \"hidden_size\": 8, \"num_labels\": 5,"
                            " \"num_hidden_layers\": 2, \"num_attention_heads\": 2, \"intermediate_size\": 8}";
static const char resnet[] = "{\"model_type\": \"resnet\", \"hidden_sizes\": [8], \"depths\": [1]}";

static model_architecture architecture_of(const char *text) {
    const file_path folder = scratch_folder(), path = path_join(folder.text, "config.json");
    model_architecture found;
    error err;
    assert_ok(file_replace(path.text, text, strlen(text), false, &err) && architecture_read(path.text, &found, &err),
              &err);
    folder_remove(folder.text);
    return found;
}

TEST(what_a_model_can_do_follows_from_what_it_declares) {
    model_architecture text = architecture_of(llama), vision = architecture_of(resnet);
    error err;
    assert_true(text.has.linear_modules && text.has.split_parameters && !text.has.batch_norm && !text.has.convolutions);
    assert_true(!vision.has.linear_modules && !vision.has.split_parameters && vision.has.batch_norm &&
                vision.has.convolutions);
    for (adapter_kind kind = ADAPTER_LORA; kind <= ADAPTER_DEEP_PROMPT; kind++)
        assert_true(adapter_kind_suits(kind, &text) && !adapter_kind_suits(kind, &vision));
    assert_refused(architecture_check_split(&vision, 2, &err), &err, "cannot split a resnet");

    /* Pixels by themselves rule out a prompt, and neither LoRA nor splitting. */
    text.input = INPUT_PIXELS;
    assert_true(adapter_kind_suits(ADAPTER_LORA, &text) && !adapter_kind_suits(ADAPTER_PROMPT, &text));
    assert_ok(architecture_check_split(&text, 2, &err), &err);
    architecture_free(&text);
    architecture_free(&vision);
}

TEST(one_architecture_serves_several_tunings_at_once) {
    model_architecture shared = architecture_of(llama);
    json_t *before = json_deep_copy(shared.json), *classes = json_build("[sss]", "a", "b", "c");
    model *classifier = model_outline(&(model_spec){&shared, .tuning = {.classes = classes}});
    model *frozen = model_outline(&(model_spec){&shared, .tuning = {.frozen = true}});
    json_t *exported = tuning_export_config(&shared, &classifier->tuning);
    assert_int_equal(model_outputs(classifier), 3);
    assert_int_equal(model_outputs(frozen), 16);
    assert_int_equal(parameters_count(&classifier->parameters, false), parameters_count(&classifier->parameters, true));
    assert_int_equal(parameters_count(&frozen->parameters, false), 0);
    assert_int_equal(json_object_size(json_object_get(exported, "id2label")), 3);
    assert_null(json_object_get(exported, "num_labels"));
    assert_true(json_equal(shared.json, before));
    model_free(classifier);
    model_free(frozen);
    json_decref(exported);
    json_decref(classes);
    json_decref(before);
    architecture_free(&shared);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_a_model_can_do_follows_from_what_it_declares),
        cmocka_unit_test(one_architecture_serves_several_tunings_at_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
