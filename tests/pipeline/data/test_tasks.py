"""Classes, named tasks and their mix, and what a trainer is told of them."""

import json
import shutil
import sys
from collections import Counter
from pathlib import Path

import pytest

from harness import STAND_INS, TINY_LLAMA, Run, gradpipe, refused, write_json, write_records


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def labelled(*labels, name="a.jsonl", **settings):
    data = write_records(Path(name), [{"text": f"t{index}", "label": label} for index, label in enumerate(labels)])
    usual = {"run__task": "classify", "run__steps": None, "loader__shuffle": "false", "loader__data": data}
    return Run(Path.cwd(), **usual | settings)


def labels_of(run, *overrides):
    return [row["label"] for row in run.rows(*overrides)]


def warnings_of(run, *overrides):
    return gradpipe("data", run.manifest, *overrides).stderr


# ---- Classes ----


@pytest.mark.parametrize(
    ("labels", "classes", "ids", "count"),
    [
        (["pos", "neg", " pos ", "Other"], None, [2, 1, 2, 0], 3),
        ([10, "2", 0.0, "1.0"], None, [3, 2, 0, 1], 4),
        ([1, 2, 3, 4, 5], None, [0, 1, 2, 3, 4], 5),
        ([2, 1], "2", [1, 0], 2),
        (["Pos", "neg", "pos\u00a0", "cafe\u0301"], "pos, neg, caf\u00e9", [0, 1, 0, 2], 3),
        (["a", "A", "[other]"], "A, a, [other]", [1, 0, 2], 3),
        ([True, False], None, [1, 0], 2),
        ([1, 1], "4", [1, 1], 4),
        (["pos", "neg", 2], "pos, neg, neutral", [0, 1, 2], 3),
        ([1, -1, 0.5], "-1, 0.5, 1", [2, 0, 1], 3),
    ],
)
def test_labels_become_class_ids(labels, classes, ids, count):
    run = labelled(*labels, loader__classes=classes)
    assert (labels_of(run), run.check()["classes"]) == (ids, count)


@pytest.mark.parametrize(
    ("labels", "override", "cause"),
    [
        ([0, -1], "loader.classes=", "a.jsonl:2: the label -1 is negative"),
        ([0, 0.5], "loader.classes=", "a.jsonl:2: the label 0.5 is no whole number"),
        ([0, None], "loader.classes=", "a.jsonl:2: `label` is null"),
        ([0, [0, 1]], "loader.classes=", "a.jsonl:2: the label [0, 1] is a list, and that of a.jsonl:1 is not"),
        ([0, "odd", 1], "loader.classes=", 'a.jsonl:2: the label "odd" is no number, and that of a.jsonl:3 is'),
        (["a", "a"], "loader.classes=", "every record has the label a"),
        ([0, 2, 1], "loader.classes=2", "a.jsonl:2: the label 2 is outside 0 to 1"),
        (["a", "['a', 'b']"], "loader.classes=", "a.jsonl:2: the label [a, b] is a list"),
        (["a", "b", "a|b"], "loader.classes=", 'the label "a|b" may be a list of labels'),
        (["pos", "neg", "Pos"], "loader.classes=", '"Pos" and "pos" differ only in letter case'),
        (["caf\u00e9", "cafe\u0301"], "loader.classes=", r'"cafe\xcc\x81" and "caf\xc3\xa9" differ only'),
        (["tea", "tea\u00a0"], "loader.classes=", r'"tea" and "tea\xc2\xa0" differ only'),
        (["a", "b"], "loader.classes=3", "the data has 2 labels"),
        ([1, 0], "loader.classes=1,2", 'a.jsonl:2: the label "0" is none of the 2 classes: 1, 2'),
        ([0, 1], "loader.classes=a,a", "lists a twice"),
        ([0, 1], "loader.classes=1", "must be a number from 2"),
        ([0, 1], "loader.pack=true", "cannot be packed"),
        ([0, 1], "loader.prompt_field=text", "is for chats"),
        ([0, 1], "loader.label_field=kind", "no `kind`, which loader.label_field names, only: text, label"),
        ([0, 1], "loader.split=34/33/33", "it has 2 records"),
        (
            [0, 1],
            "loader.data=share:text/stories.txt",
            "has no labels; run.task=classify reads files with one of the endings .parquet, .pq, .jsonl",
        ),
    ],
)
def test_bad_labels(labels, override, cause):
    refused("data", labelled(*labels).manifest, override, naming=[cause])


def test_held_out_labels_must_be_trained_ones():
    labelled("b", "c", name="valid.jsonl")
    run = labelled("a", "b", loader__valid="valid.jsonl")
    refused("data", run.manifest, naming=['valid.jsonl:2: the label "c" is none of the 2 classes: a, b'])
    assert run.check("loader.on_bad_record=skip")["valid_rows"] == 1


def test_doubtful_labels_are_pointed_out():
    run = labelled(1, 2, 3)
    assert "1 of the 4 classes have no record in loader.data, such as 0" in warnings_of(run, "loader.classes=4")
    refused("data", run.manifest, "run.task=", naming=["a.jsonl:1:", "run.task=classify", "loader.ignore_fields=label"])
    assert run.check("run.task=", "loader.ignore_fields=label")["usable_records"] == 3
    refused("data", run.manifest, "run.task=", "loader.label_field=label", naming=["needs run.task=classify"])


def test_a_classifier_reads_a_record_as_a_row():
    records = [
        {"input_ids": [5, 256, 6, 0], "attention_mask": [1, 1, 1, 0], "labels": 1},
        {"input_ids": [7], "label": 0},
    ]
    run = labelled(loader__seq_len=4)
    write_records(Path("a.jsonl"), [*records, {"sentence": "too long", "idx": 3, "label": 1}])
    assert [(row["input_ids"], row["label"]) for row in run.rows()] == [([5, 256, 6], 1), ([7], 0), (list(b"too "), 1)]
    assert run.check()["truncated_records"] == 1
    write_records(Path("a.jsonl"), [{"text": "ye", "body": "yes", "label": 0, "kind": kind} for kind in "ba"])
    shown = gradpipe("data", run.manifest, "loader.text_field=body", "loader.label_field=kind", "--rows", 1).stdout
    assert shown == "=== row 1: 3 tokens, label b (class 1), from a.jsonl:1\nyes\n"


def test_synthetic_labels():
    run = labelled(loader__data="synthetic", loader__rows=60)
    refused("data", run.manifest, naming=["loader.classes", "is needed"])
    assert set(labels_of(run, "loader.classes=3")) == {0, 1, 2}


# ---- Tasks ----


def two_tasks(**settings):
    """A row's first id says which it is, and so does its length."""
    write_records(Path("a.jsonl"), [{"input_ids": [index] * (2 + index)} for index in range(10)])
    write_records(Path("b.jsonl"), [{"input_ids": [index] * (2 + index)} for index in range(10, 12)])
    return Run(Path.cwd(), **{"loader__data": "big=a.jsonl, small=b.jsonl", "run__steps": None} | settings)


def numbers(run, *overrides):
    return [row["input_ids"][0] for row in run.rows(*overrides)]


def test_named_tasks_without_a_mix_are_each_row_once():
    run = two_tasks()
    rows = [(row["input_ids"][0], row["task"]) for row in run.rows()]
    assert rows != sorted(rows) == [(index, "big" if index < 10 else "small") for index in range(12)]
    assert Counter(row["task"] for row in run.rows("loader.data=x=a.jsonl,b.jsonl,x=b.jsonl")) == {"x": 12, "data": 2}


def test_a_folder_with_an_equals_sign_names_no_task():
    run = two_tasks()
    Path("year=2024").mkdir()
    shutil.copy("b.jsonl", "year=2024")
    for data in ("year=2024/b.jsonl", "year=*/*.jsonl"):
        assert [set(row) for row in run.rows(f"loader.data={data}")] == [{"input_ids", "labels"}] * 2


def test_each_task_is_packed_and_split_by_itself():
    run = two_tasks(loader__data="ids=a.jsonl, text=a.txt", loader__split="80/20")
    Path("a.txt").write_text("x" * 159)
    assert Counter(row["task"] for row in run.rows()) == {"ids": 8, "text": 8}
    assert (run.check()["valid_rows"], run.check()["truncated_records"]) == (4, 0)


def test_a_mix_takes_turns_by_weight():
    run = two_tasks(loader__mix="small=1, big=2")
    assert numbers(run, "loader.shuffle=false") == [0, 1, 10, 2, 3, 11, 4, 5, 10, 6, 7, 11]
    order = numbers(run)
    assert numbers(run, "loader.mix=2/1", "loader.batch=5", "trainer.replicas=2") == order != numbers(run, "run.seed=1")
    assert numbers(run, "loader.data=a.jsonl,b.jsonl", "loader.mix=0.5,0.25") == order
    assert sorted(numbers(run, "loader.mix=0,1")) == [10, 11]


def test_a_mix_goes_on_through_epochs_and_resumes():
    settings = {"loader__mix": "1, 1", "loader__batch": 1, "run__steps": 20, "trainer__schedule": "constant"}
    whole = two_tasks(**settings).run()
    assert sorted(whole.series("tokens")[::2]) == list(range(2, 12))
    resumed = two_tasks(name="resumed", **settings).run("run.steps=13").run()
    assert (resumed.series("tokens"), resumed.weights_hash()) == (whole.series("tokens"), whole.weights_hash())
    refused("run", resumed.manifest, "loader.mix=1,2", "run.steps=30", naming=["loader.mix", "cannot resume"])


@pytest.mark.parametrize(
    ("mix", "cause"),
    [
        ("1,2,3", "has 3 weights, and loader.data 2"),
        ("big=1", "small has no weight"),
        ("big=1,tiny=1", "names no task tiny"),
        ("big=1,2", "2 has no name"),
        ("1,-1", '"-1" is not a weight'),
        ("0/0", "every weight is 0"),
    ],
)
def test_bad_mixes(mix, cause):
    refused("data", two_tasks(loader__mix=mix).manifest, naming=["loader.mix", cause])


# ---- What a trainer is told ----


@pytest.fixture
def shown_to_trainer(monkeypatch):
    def show(loader, task="causal_lm", code=0, **model):
        usual = {"vocabulary": 257, "max_positions": 64, "pass_tokens": 64, "replicas": 1, "config": TINY_LLAMA}
        notes = write_json(Path("notes.json").resolve(), usual | model)
        monkeypatch.setenv("TRAINER_NOTES", str(notes))
        Path("a.pipe").write_text(
            f"[run]\ndir = run\ntokenizer = bytes\ntask = {task}\n[loader]\nshuffle = false\n{loader}\n"
            f"[trainer]\ncommand = {sys.executable} {STAND_INS / 'python_trainer.py'}\n"
            "[wiring]\nloader -> trainer\nloader -> logger\n"
        )
        shutil.rmtree("run", ignore_errors=True)
        done = gradpipe("run", "a.pipe", code=code)
        return json.loads(notes.read_text()) | {"said": done.stdout + done.stderr}

    return show


def test_batches_say_where_their_records_came_from(shown_to_trainer):
    Path("a.jsonl").write_text('{"text": "ab"}\n\n{"text": "cdef"}\n')
    Path("b.txt").write_text("gh")
    seen = shown_to_trainer("data = a.jsonl, b.txt", max_positions=16, reserved_positions=10)
    assert (seen["data"]["files"], seen["data"]["longest_row"]) == (["a.jsonl", "b.txt"], 6)
    assert (seen["arrays"]["files"], seen["arrays"]["lines"]) == ([0, 0, 0, 1], [1, 3, 3, 0])
    assert not {"tasks", "classes", "label", "stop_ids"} & {*seen["data"], *seen["arrays"], *seen["tokenizer"]}


@pytest.mark.parametrize("fact", [{"replicas": 0}, {"vocabulary": 0}])
def test_a_trainers_impossible_model_is_refused(shown_to_trainer, fact):
    assert "fact `model`" in shown_to_trainer("data = synthetic\nrows = 4", code=2, **fact)["said"]


def test_a_head_keeps_its_classes(shown_to_trainer):
    labelled("neg", "pos")
    labelled(2, name="b.jsonl")
    write_records(Path("c.jsonl"), [{"text": "other", "label": "pos"}])
    seen = shown_to_trainer(
        "data = x=a.jsonl, y=b.jsonl\nvalid = z=c.jsonl", "classify", classes=["pos", "neg", "so-so"]
    )
    assert (seen["data"]["classes"], seen["data"]["tasks"]) == (["pos", "neg", "so-so"], ["x", "y", "z"])
    arrays = seen["arrays"]
    assert (arrays["label"], arrays["tasks"], arrays["files"]) == ([1, 0, 2], [0, 0, 1], [0, 0, 1])
    assert (arrays["labels"], arrays["rows"]) == ([-100] * 6, [0, 1, 2, 3])
    said = shown_to_trainer("data = a.jsonl", "classify", code=2, classes=["pos", "other"])["said"]
    assert 'a.jsonl:1: the label "neg" is none of the 2 classes: pos, other' in said
    assert "a new head for other classes, list them all in loader.classes" in said
    seen = shown_to_trainer("data = a.jsonl\nclasses = neg, pos", "classify", classes=["pos", "neg"])
    assert seen["data"]["classes"] == ["neg", "pos"]


@pytest.mark.parametrize(("trains", "stops", "code"), [(False, 0, 2), (False, [0, 256], 0), (None, 0, 0)])
def test_a_frozen_vocabulary_that_cannot_end_a_turn(shown_to_trainer, trains, stops, code):
    write_records(Path("a.jsonl"), [{"prompt": "a", "completion": "b"}])
    model = {"config": {"eos_token_id": stops}} | ({} if trains is None else {"trains_vocabulary": trains})
    seen = shown_to_trainer("data = a.jsonl", code=code, **model)
    assert "may never end its turn" in seen["said"] if code else seen["tokenizer"]["stop_ids"] == [256]
