"""A classifier's scores under every layout and in every view. tests/parity/test_problems.py checks their numbers."""

import json
import random
import re

import pytest

from group import Group
from harness import TINY_LLAMA, Run, gradpipe, refused, write_json, write_records
from peers import SWARM
from resnets import resnet_run, write_classes
from tuning_models import answer, assert_close

LETTERS = {"low": "abcd", "high": "wxyz", "digit": "0123"}
PROBLEMS = ["single_label", "multi_label", "regression"]


def examples(problem, count):
    """A text's letters tell its label, but the record on line 3 has that of other letters."""
    draw, records = random.Random(count), []
    for number in range(count):
        names = draw.sample(list(LETTERS), draw.randrange(1, 3) if problem == "multi_label" else 1)
        text = "".join("".join(draw.choices(LETTERS[name], k=draw.randrange(2, 6))) for name in names)
        names = [name for name in LETTERS if name not in names] if number == 2 else names
        labels = {"single_label": names[0], "multi_label": names, "regression": 0.5 + list(LETTERS).index(names[0])}
        records.append({"text": text, "label": labels[problem]})
    return records


def classifier(folder, problem, kind=Run, **settings):
    usual = {
        "run__task": "classify",
        "run__steps": 60,
        "loader__batch": 12,
        "loader__problem": problem,
        "loader__data": write_records(folder / "train.jsonl", examples(problem, 120)[3:]),
        "loader__valid": write_records(folder / "valid.jsonl", examples(problem, 31)),
    }
    return kind(folder, **usual | settings)


@pytest.fixture(scope="module", params=PROBLEMS)
def trained(request, tmp_path_factory):
    run = classifier(tmp_path_factory.mktemp(request.param), request.param).run()
    run.problem = request.param
    return run


def test_it_learns_and_finds_the_wrong_label(trained):
    first, last = trained.records("eval")
    assert last["rmse"] < first["rmse"] / 2 if trained.problem == "regression" else last["macro_f1"] > 0.8
    worst, printed = last["mistakes"][0], trained.output.stdout
    assert (worst["file"], worst["line"]) == (str(trained.folder.parent / "valid.jsonl"), 3)
    assert printed.count("worst mistakes:") == 1 and "valid.jsonl:3  " in printed
    assert "valid.jsonl:3  " in gradpipe("eval", trained.folder).stdout
    assert not re.search("perplexity|_share|real \\d|targets \\d", printed + b"".join(trained.lines()).decode())


def test_the_layout_changes_no_score(trained):
    expected = {
        key: value
        for key, value in trained.records("eval")[-1].items()
        if key not in ("event", "time", "step", "split")
    }
    for layout in (["trainer.replicas=3", "loader.micro_batch=1"], ["trainer.replicas=2", "trainer.tensor_parallel=2"]):
        assert_close(answer("eval", trained.folder, *layout), expected)


@pytest.mark.long
@pytest.mark.parametrize("problem", PROBLEMS[1:])
def test_a_head_with_values_trains_under_every_layout(tmp_path, problem):
    def make(name):
        settings = {"trainer__optimizer": "sgd", "trainer__schedule": "constant", "trainer__warmup": 0}
        return classifier(tmp_path, problem, name=name, run__steps=6, **settings)

    plain = make("plain").run()
    assert make("resumed").run("run.steps=3").run().weights_hash() == plain.weights_hash()
    for name, tolerance, layout in [
        ("zero", 1e-4, ["trainer.replicas=5", "trainer.zero=3", "trainer.recompute=true", "loader.micro_batch=2"]),
        ("offload", 1e-4, ["trainer.offload=all"]),
        ("bf16", 3e-2, ["trainer.precision=bf16"]),
        ("fp16", 3e-3, ["trainer.precision=fp16", "trainer.loss_scale=256"]),
    ]:
        run = make(name).run(*layout)
        for field in ("loss", "grad_norm"):
            assert run.series(field) == pytest.approx(plain.series(field), rel=tolerance), name


@pytest.mark.long
@pytest.mark.parametrize("problem", PROBLEMS)
def test_hosts_and_a_swarms_peer_give_the_same_scores(tmp_path, problem):
    def scores(**settings):
        run = classifier(tmp_path, problem, run__steps=4, trainer__optimizer="sgd", **settings).run()
        return run.records("eval")[-1] | {"time": 0}

    expected = scores()
    assert_close(scores(name="hosts", kind=Group), expected)
    assert_close(scores(name="peer", **SWARM | {"averager__target_batch": 12}), expected)


def test_a_head_keeps_its_problem(trained, tmp_path):
    types = {"single_label": "single_label_classification", "multi_label": "multi_label_classification"}
    final = trained.folder / "final"
    assert json.loads((final / "config.json").read_text())["problem_type"] == types.get(trained.problem, "regression")
    settings = {"run__model": final, "run__task": None, "loader__problem": None, "run__steps": 2}
    run = classifier(tmp_path, trained.problem, trainer__tune="lora", **settings).run()
    assert run.records("eval")[0]["loss"] == pytest.approx(trained.records("eval")[-1]["loss"], rel=1e-5)
    assert json.loads((run.folder / "final/gradpipe_adapter.json").read_text())["problem"] == trained.problem


@pytest.mark.long
def test_thousands_of_classes_give_a_bounded_record(tmp_path):
    """There are more cells than one round pools."""
    draw = random.Random(0)
    records = [{"input_ids": draw.sample(range(256), 2), "label": number % 3000} for number in range(24000)]
    data = write_records(tmp_path / "rows.jsonl", records)
    run = Run(tmp_path, run__task="classify", run__steps=1, loader__data=data, loader__batch=512).run()
    one, two = (answer("eval", run.folder, f"loader.valid={data}", f"trainer.replicas={count}") for count in (1, 2))
    assert (one["classes"], len(one["per_class"]), len(one["most_confused"])) == (3000, 1024, 50)
    assert "confusion" not in one and len(json.dumps(one)) < 150_000
    assert {each["support"] for each in one["per_class"]} == {8}
    for field in ("macro_f1", "per_class", "most_confused"):
        assert one[field] == two[field]
    settings = {"run__model": run.folder / "final", "run__steps": 1, "loader__data": data, "loader__valid": data}
    across = Group(tmp_path, **settings).run().records("eval")[0]
    assert (across["per_class"], across["most_confused"]) == (one["per_class"], one["most_confused"])


def test_images_have_the_same_scores(tmp_path):
    others = write_classes(tmp_path / "others", contrast=63)
    (others / "a/0.png").rename(others / "b/moved.png")
    last = resnet_run(tmp_path, run__steps=40, loader__valid=others).run().records("eval")[-1]
    assert last["confusion"] == [[3, 0, 0], [1, 4, 0], [0, 0, 4]]
    assert last["macro_f1"] == pytest.approx((6 / 7 + 8 / 9 + 1) / 3)
    (mistake,) = last["mistakes"]
    assert (mistake["file"], mistake["label"], mistake["predicted"]) == (str(others / "b/moved.png"), "b", "a")


def test_mistakes_that_share_a_line_stay_apart(tmp_path):
    (tmp_path / "valid.json").write_text(json.dumps([{"text": "abcd", "label": ["high", "digit"]}] * 24))
    settings = {"run__steps": 4, "loader__valid": tmp_path / "valid.json", "trainer__replicas": 2}
    run = classifier(tmp_path, "multi_label", **settings).run()
    assert [each["line"] for each in run.records("eval")[-1]["mistakes"]] == [1] * 20


def test_a_correlation_needs_labels_that_differ(tmp_path):
    """Far from 0, sums of squares would lose the labels' spread."""
    run = classifier(tmp_path, "regression", run__steps=1).run()
    texts = [each["text"] for each in examples("regression", 9)]

    def pearson(labels):
        records = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
        valid = write_records(tmp_path / "labels.jsonl", records)
        return answer("eval", run.folder, f"loader.valid={valid}", "trainer.replicas=2")["pearson"]

    assert pearson([0.3] * 9) is None
    assert pearson([1e7 + number for number in range(9)]) == pytest.approx(-pearson(range(9, 0, -1)), rel=1e-6)


def test_what_a_problem_rules_out(tmp_path):
    run = classifier(tmp_path, "regression")
    refused("check", run.manifest, "trainer.label_smoothing=0.1", naming=["label_smoothing"])
    for changes, cause in [
        ({"problem_type": "ranking"}, "ranking"),
        ({"problem_type": "single_label_classification", "num_labels": 1}, "two or more"),
    ]:
        config = TINY_LLAMA | {"architectures": ["LlamaForSequenceClassification"]} | changes
        refused("check", run.manifest, f"run.model={write_json(tmp_path / 'bad/config.json', config)}", naming=[cause])
