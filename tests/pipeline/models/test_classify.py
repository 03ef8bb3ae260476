"""Classifiers through whole pipelines, and `predict`."""

import json
import math
import random

import pytest

from harness import gradpipe, refused, write_records
from tuning_models import FAMILIES, answer, make_base, tuning

LETTERS = {"low": "abcd", "high": "wxyz", "digit": "0123"}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: make_base(tmp_path_factory.mktemp(name), config) for name, config in FAMILIES.items()}


def examples(count, labels=tuple(LETTERS)):
    draw = random.Random(count)
    kinds = list(zip(labels, LETTERS.values(), strict=False)) * count
    return [
        {"text": "".join(draw.choices(letters, k=draw.randrange(1, 9))), "label": label}
        for label, letters in kinds[:count]
    ]


def classifier(folder, base, kind, records, held_out, **settings):
    usual = {
        "run__task": "classify",
        "run__steps": 40,
        "loader__batch": 12,
        "loader__data": write_records(folder / "train.jsonl", records),
        "loader__valid": write_records(folder / "valid.jsonl", held_out),
    }
    return tuning(folder, base, kind, **usual | settings)


def predictions(model, records):
    lines = "".join(record["text"] + "\n" for record in records)
    return [json.loads(line) for line in gradpipe("predict", model, "--json", input=lines).stdout.splitlines()]


@pytest.mark.parametrize(
    ("family", "kind", "labels"),
    [
        ("gpt2", "lora", tuple(LETTERS)),
        ("llama", "full", (2, 0, 1)),
        ("bloom", "prompt", tuple(LETTERS)),
        ("llama", "deep_prompt", (1, 0)),
    ],
)
def test_accuracy_is_that_of_the_predictions(tmp_path, bases, family, kind, labels):
    held_out = examples(12, labels)
    held_out[0]["label"] = labels[1]  # which it cannot know
    run = classifier(tmp_path, bases[family], kind, examples(48, labels), held_out, trainer__replicas=2).run()
    last = run.records("eval")[-1]
    assert 0.6 < last["accuracy"] < 1 and (last["rows"], last["targets"]) == (12, 12)
    assert f"accuracy {last['accuracy']:.1%}" in run.output.stdout + run.output.stderr
    assert sum(run.series("accuracy")[-4:]) > sum(run.series("accuracy")[:4])
    gradpipe("export", run.folder, tmp_path / "out")
    for model in (run.folder, run.checkpoint(40), tmp_path / "out"):
        said = predictions(model, held_out)
        hits = [a["label"] == str(b["label"]) for a, b in zip(said, held_out, strict=True)]
        assert sum(hits) / 12 == pytest.approx(last["accuracy"])
        losses = [-math.log(a["probabilities"][str(b["label"])]) for a, b in zip(said, held_out, strict=True)]
        assert sum(losses) / 12 == pytest.approx(last["loss"], rel=1e-4)
        measured = answer("eval", model, f"loader.valid={tmp_path / 'valid.jsonl'}", cwd="/")
        assert (measured["accuracy"], measured["loss"]) == pytest.approx((last["accuracy"], last["loss"]), rel=1e-4)


def test_a_row_is_read_at_its_end_not_at_an_end_of_text(tmp_path, bases):
    records = [{"input_ids": [5, 256, *[7] * gap, 10 + label], "label": label} for gap in range(6) for label in (0, 1)]
    run = classifier(tmp_path, bases["gpt2"], "lora", records, records[::-1]).run()
    assert run.records("eval")[-1]["accuracy"] == 1


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_head_keeps_its_classes_in_a_resume_and_a_branch(tmp_path, bases, kind):
    def make(name, **settings):
        settings |= {"name": name, "run__steps": 6, "trainer__schedule": "constant"}
        return classifier(tmp_path, bases["gpt2"], kind, examples(48), examples(12), **settings)

    unbroken = make("unbroken", loader__classes="low, high, digit").run()
    trunk = make("trunk", loader__classes="low, high, digit").run("run.steps=3")
    assert make("branch", run__from=trunk.folder).run().weights_hash() == unbroken.weights_hash()
    assert trunk.run().weights_hash() == unbroken.weights_hash()


def test_an_adapter_on_a_classifier_starts_from_its_head(tmp_path, bases):
    whole = classifier(tmp_path, bases["llama"], "full", examples(48), examples(12), name="whole", run__steps=6).run()
    run = classifier(tmp_path, whole.folder, "lora", examples(48), examples(12), run__task=None, run__steps=1).run()
    assert run.records("eval")[0]["loss"] == pytest.approx(whole.records("eval")[-1]["loss"], rel=1e-5)
    refused("run", run.manifest, f"run.dir={tmp_path / 'other'}", "run.task=causal_lm", naming=["run.task"])


def test_measuring_a_head_that_is_not_there(tmp_path, bases):
    valid = write_records(tmp_path / "valid.jsonl", examples(6))
    refused("eval", bases["gpt2"], f"loader.valid={valid}", "run.task=classify", naming=["no classification head"])


def test_predict_takes_texts_as_people_give_them(tmp_path, bases):
    folder = classifier(tmp_path, bases["gpt2"], "prompt", examples(48), examples(12), run__steps=2).run().folder
    one, other = (gradpipe("predict", folder, "--text", text).stdout for text in ("ab", "xyz"))
    assert one.split()[0] in LETTERS and one != other
    assert gradpipe("predict", folder, input="\ufeffab\r\n\nxyz").stdout == one + "\n" + other
    assert gradpipe("predict", folder, "--text", "abxyz", "--seq-len", 2).stdout == one
    assert answer("predict", folder, "--text", "a" * 61 + "x" * 99) == answer("predict", folder, "--text", "a" * 61)
    refused("predict", folder, "--text", "", naming=["empty"])
    refused("generate", folder, naming=["is a classifier", "predict"])
