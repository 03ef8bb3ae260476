"""Every case of tests/support/families, against transformers and peft."""

import json

import peft
import pytest
import torch
import transformers

from family_case import DECODER_CASES, FAMILY_CASES, each_case, is_first_of_its_family, never
from family_reference import (
    KEEPING_GRADIENTS,
    assert_follows,
    assert_same_loss,
    load,
    save_random_adapter,
    save_random_model,
)
from harness import Run, gradpipe, write_json
from peft_reference import LABELS, generated

PROMPT = "The old crow sat on the fence, and"
CLASSIFIER = "AutoModelForSequenceClassification"


def assert_same_greedy_ids(folder, model):
    """Alone, and in a batch with a shorter prompt that starts alike."""
    greedy, prompts = ["generate", folder, "--tokens", 12, "--temperature", 0, "--json"], [PROMPT, PROMPT[:17] + "!"]
    records = "".join(json.dumps({"text": prompt}) + "\n" for prompt in prompts)
    printed = gradpipe(*greedy, "--prompt", PROMPT).stdout + gradpipe(*greedy, "--input", "-", input=records).stdout
    expected = [generated(model, list(prompt.encode()), 12) for prompt in prompts]
    for ours, theirs in zip(map(json.loads, printed.splitlines()), [expected[0], *expected], strict=True):
        assert ours["ids"] == (theirs[:-1] if ours["stopped"] else theirs)  # which end with the stop token


def train_in_full(tmp_path, case, steps):
    base = save_random_model(case, tmp_path / "model")
    run, model = case.run(tmp_path, model=base, run__steps=steps, **KEEPING_GRADIENTS).run(), load(case, base)
    assert_follows(run, model, case.steps())
    exported = load(case, run.folder / "final")
    assert_same_loss(exported, model, case.steps()[0][:2])
    if exported.can_generate():
        assert_same_greedy_ids(run.folder / "final", exported)
    return run


@each_case()
def test_two_steps_the_export_and_greedy_ids(tmp_path, name):
    train_in_full(tmp_path, FAMILY_CASES[name], 2)


@each_case(never)
def test_twelve_steps_and_the_config_as_transformers_saves_it(tmp_path, name):
    case = FAMILY_CASES[name]
    run = train_in_full(tmp_path, case, 12)
    load(case, tmp_path / "model").save_pretrained(tmp_path / "saved")
    again = case.run(tmp_path, "again", tmp_path / "saved").run()
    assert again.series("loss") == run.series("loss")[:3]


@each_case(is_first_of_its_family)
@pytest.mark.one_in(2)
def test_lora_in_and_out(tmp_path, name):
    case = FAMILY_CASES[name]
    base = save_random_model(case, tmp_path / "model")
    model = save_random_adapter(case, load(case, base), tmp_path / "adapter")
    run = case.run(tmp_path, model=base, run__steps=2, trainer__adapter=tmp_path / "adapter", **KEEPING_GRADIENTS)
    assert_follows(run.run(), model, case.steps())
    records = case.steps()[0][:2]
    assert_same_loss(peft.PeftModel.from_pretrained(load(case, base), run.folder / "final"), model, records)
    gradpipe("export", run.folder, tmp_path / "merged", "--merge")
    assert_same_loss(load(case, tmp_path / "merged"), model, records)


@each_case(never, DECODER_CASES)
def test_a_new_adapter_means_the_same_in_peft(tmp_path, name):
    case = FAMILY_CASES[name]
    base = save_random_model(case, tmp_path / "model")
    run = case.run(tmp_path, model=base, trainer__tune="lora", trainer__lr=0.5).run()
    model = peft.PeftModel.from_pretrained(load(case, base), run.folder / "final")
    saved = peft.load_peft_weights(str(run.folder / "final"))
    torch.testing.assert_close(peft.get_peft_model_state_dict(model), saved, rtol=0, atol=0)
    assert_same_greedy_ids(run.folder / "final", model)


def has_classifier(name):
    config = transformers.CONFIG_MAPPING[FAMILY_CASES[name].config["model_type"]]
    return config in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


@pytest.mark.long
@pytest.mark.parametrize(
    "name", [name for name, case in DECODER_CASES.items() if has_classifier(name) and "classify" not in case.refuses]
)
def test_classification(tmp_path, name):
    case = FAMILY_CASES[name]
    steps = [
        [{"input_ids": each["input_ids"], "label": len(each["input_ids"]) % 3} for each in s] for s in case.steps()
    ]
    steps, classify = [step[:6] for step in steps], {"run__task": "classify", **KEEPING_GRADIENTS}
    base = save_random_model(case, tmp_path / "model", CLASSIFIER, id2label=dict(enumerate(LABELS)))
    run, model = case.run(tmp_path, "run", base, sum(steps, []), **classify).run(), load(case, base, CLASSIFIER)
    assert_follows(run, model, steps)
    assert_same_loss(load(case, run.folder / "final", CLASSIFIER), model, steps[0])


@pytest.mark.parametrize(
    "kind", sorted({case.config["model_type"] for case in DECODER_CASES.values() if "text_config" not in case.config})
)
def test_missing_keys_take_the_defaults_of_transformers(tmp_path, kind):
    needed = {
        "ministral": {"head_dim": 128},  # transformers cannot build it otherwise
        "granitemoehybrid": {"layer_types": ["attention"] * 6, "num_local_experts": 0},  # the rest is refused
    }.get(kind, {})
    path = write_json(tmp_path / "config.json", {"model_type": kind, "num_hidden_layers": 6} | needed)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path))
    assert Run(tmp_path, run__model=path).check()["parameters"] == model.num_parameters()
