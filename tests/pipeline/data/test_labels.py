"""A classifier's data: pairs of texts, the kinds of problem, and splits that keep each class's share."""

import csv
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest

from harness import ROOT, Run, gradpipe, refused, write_json, write_records

BERT = {"model_type": "bert", "vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT |= {"intermediate_size": 16, "max_position_embeddings": 32}
LETTERS = "_CSab"  # the padding, what opens a row, what closes a text, and two words


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def classifier(records, **settings):
    usual = {"run__task": "classify", "run__steps": None, "loader__shuffle": "false"}
    return Run(Path.cwd(), **usual | {"loader__data": write_records(Path("a.jsonl"), records)} | settings)


def labelled(labels, **settings):
    return classifier([{"text": f"t{index}", "label": label} for index, label in enumerate(labels)], **settings)


def table(*rows):
    with open("a.csv", "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return "loader.data=a.csv"


def values_of(run, *keys):
    return [row.get("label_values", row.get("label")) for row in run.rows(*keys)]


def streamed(run, *keys):
    return run.rows("loader.source=cat a.jsonl", "run.epochs=", "run.steps=9", *keys)


# ---- Pairs ----


def encoder(records, config=BERT, **settings):
    words = {"model": {"type": "BPE", "vocab": {letter: id for id, letter in enumerate(LETTERS)}, "merges": []}}
    words["post_processor"] = {"type": "BertProcessing", "cls": ["C", 1], "sep": ["S", 2]}
    usual = {"run__model": write_json(Path("bert/config.json").absolute(), config)}
    usual["run__tokenizer"] = write_json(Path("words/tokenizer.json").absolute(), words)
    return classifier(records, **usual | settings)


def spelled(rows):
    """Each row's letters, with a bar where the token type changes."""
    texts = ["".join(LETTERS[id] for id in row["input_ids"]) for row in rows]
    cuts = [row["token_types"].count(0) for row in rows]
    assert all(row["token_types"] == sorted(row["token_types"]) for row in rows)
    return [f"{text[:cut]}|{text[cut:]}" for text, cut in zip(texts, cuts, strict=True)]


def test_the_usual_pairs_need_no_key():
    names = ["sentence1 sentence2", "Premise Hypothesis", "question sentence", "text text_pair", "question1 question2"]
    records = [dict(zip(pair.split()[::-1], ["bb", "a"], strict=True), label=i % 2) for i, pair in enumerate(names)]
    run = encoder([*records, {"text": "ab", "label": 0}])
    assert spelled(run.rows()) == ["CaS|bbS"] * 5 + ["CabS|"]
    assert run.check()["pairs"]
    assert "6 tokens, 3 of the second type, label 0" in gradpipe("data", run.manifest).stdout


def test_the_longer_text_is_cut_first_in_files_sources_and_ids():
    pairs = [("aaaaaaaa", "b"), ("a", "bbbbbbbb"), ("aaaa", "bbbb"), ("aaaaa", "bbbb"), ("aa", "bbb")]
    run = encoder([{"premise": a, "hypothesis": b, "label": len(a) % 2} for a, b in pairs])
    whole, cut = run.rows(), run.rows("loader.seq_len=8")
    assert spelled(cut) == ["CaaaaS|bS", "CaS|bbbbS", "CaaS|bbbS", "CaaaS|bbS", "CaaS|bbbS"]
    assert streamed(run, "loader.seq_len=8", "loader.classes=2") == cut
    padded = [
        {
            "premise": "What the ids were made of, in more words than a tag has.",
            "hypothesis": "And the second text, which is just as long.",
            "input_ids": row["input_ids"] + [0],
            "token_type_ids": row["token_types"] + [0],
            "attention_mask": [1] * len(row["input_ids"]) + [0],
            "label": row["label"],
        }
        for row in whole
    ]
    write_records(Path("a.jsonl"), padded)
    assert run.rows("loader.seq_len=8") == cut
    write_records(Path("a.jsonl"), [{"input_ids": [3, 4], "token_type_ids": [0, 2], "label": 0}])
    refused("data", run.manifest, naming=["a.jsonl:1:", "the token type 2"])


def test_a_model_of_one_token_type_gets_none():
    run = encoder([{"text": "a", "text_pair": "b", "label": i} for i in range(2)], BERT | {"type_vocab_size": 1})
    assert run.rows()[0] == {"input_ids": [1, 3, 2, 4, 2], "label": 0}


def test_a_text_that_could_be_one_of_several_is_asked_for():
    run, data = encoder([]), table(["id", "claim", "proof", "label"], [1, "a", "bb", "x"], [2, "aa", "b", "y"])
    refused(
        "data", run.manifest, data, naming=["could be `claim` or `proof`", "loader.text_field", "loader.pair_field"]
    )
    assert spelled(run.rows(data, "loader.pair_field=claim")) == ["CbbS|aS", "CbS|aaS"]
    assert spelled(run.rows(data, "loader.ignore_fields=proof")) == ["CaS|", "CaaS|"]
    write_records(Path("a.jsonl"), [{"sentence1": "a", "sentence2": None, "label": 0}])
    refused("data", run.manifest, naming=["a.jsonl:1: `sentence2` is null"])


# ---- Problems ----

SEVERAL = [[1, 0, 1], [0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("labels", "key", "values"),
    [
        ([["c", "a"], ["b"], []], "problem=", SEVERAL),
        ([[2, 0], [1], []], "problem=", SEVERAL),
        ([[1.0, 0.0, 1.0], [False, True, False], [0, 0, 0]], "problem=", SEVERAL),
        (["['a', \"c's\"]", '["b"]', "[]"], "problem=", SEVERAL),
        (["[1. 0. 1.]", "[0 1 0]", "[0, 0, 0]"], "problem=", SEVERAL),
        (["a, c", "b", ""], "problem=multi_label", SEVERAL),
        (["0 2", 1, " "], "problem=multi_label", SEVERAL),
        ([["x", "z"], [1], []], "classes=z,y,x", SEVERAL),
        ([[0, 1], [1, 1]], "problem=", [[0, 1], [1, 1]]),
        ([[0, 1], [1]], "problem=", [[1, 1], [0, 1]]),
        ([0.25, "-1.5", 3, 1e-7], "problem=", [[0.25], [-1.5], [3], [1e-7]]),
        ([1.0, 2.0, 3.0], "problem=regression", [[1], [2], [3]]),
        ([1.0, 2.0, 3.0], "problem=single_label", [0, 1, 2]),
        ([[0.5, 2], "[3, 4]"], "problem=regression", [[0.5, 2], [3, 4]]),
        ([[0, 1, 0], [0, 0, 1], [1, 0, 0]], "problem=single_label", [1, 2, 0]),
        ([[0, 1, 0], [0, 0, 1]], "problem=single_label", [1, 2]),
        (["a,b", "a"], "problem=single_label", [1, 0]),
        (["NA", "EU"], "classes=EU,NA", [1, 0]),
        ([0.5, None, "N/A", 1.5, 2.5], "on_bad_record=skip", [[0.5], [1.5], [2.5]]),
        ([1, -1, "nan", "", 0], "on_bad_record=skip", [1, 0]),
    ],
)
def test_labels_become_values(labels, key, values):
    assert values_of(labelled(labels), f"loader.{key}") == values


@pytest.mark.parametrize(
    ("labels", "key", "naming"),
    [
        (["a,b", "b,c"], "problem=", ["may be a list", "loader.problem=multi_label", "loader.problem=single_label"]),
        (["a", "a;b"], "on_bad_record=skip loader.classes=a,b", [":2:", "loader.problem=multi_label"]),
        ([1.0, 2.0, 3.0], "problem=", ["decimal point", "loader.problem=regression"]),
        (range(1950, 1980), "problem=", ["30 whole numbers from 1950 to 1979", "loader.problem=regression"]),
        ([0, 0.5, 1] * 2, "problem=", [":2: the label 0.5", "loader.problem=regression", "loader.classes"]),
        ([*range(77)] * 2 + [3.5] * 3, "problem=", [":155: the label 3.5 has a fraction, and 154 of the 157 labels"]),
        ([0, 1, 2, 3.5], "problem=", [":4: the label 3.5", "loader.problem=regression", "loader.on_bad_record=skip"]),
        ([[2], [0, 1], [3]], "problem=single_label", [":2: the label [0, 1]", "a.jsonl:1", "problem=multi_label"]),
        ([[0, 1, 0], [1, 0]], "problem=single_label", [":2: the label [1, 0] has 2 flags, and there are 3 classes"]),
        ([[1] * 65537], "problem=", [":1: `label` has 65,537 items", "at most 65,536 outputs"]),
        ([0.5, 1.5, -1], "problem=", [":3: the label -1 is the only negative one"]),
        ([["a"], ["b"]], "problem=", ["names one class", "loader.problem=single_label"]),
        ([[3, 5], [4, 2]], "problem=", ["loader.problem=multi_label", "loader.problem=regression"]),
        (["a", "N/A"], "problem=", [':2: `label` is "N/A"', "loader.on_bad_record=skip", "loader.classes"]),
        (["a", ""], "problem=", [":2: `label` is empty", "loader.on_bad_record=skip"]),
        ([0.5, float("nan")], "problem=regression", [":2: `label` is null or NaN", "loader.on_bad_record=skip"]),
        (["a", -1], "classes=a,b", [':2: `label` is "-1"', "loader.on_bad_record=skip"]),
        ([-1, -1], "problem=regression", ["every label of a.jsonl is -1"]),
        ([0.5, "high"], "problem=regression", [':2: the label "high" is no number']),
        ([[0.5, 1], [2]], "problem=regression", [":2: the label [2] has 1 numbers"]),
        ([[1, 1, 0], [1, 0, 0, 1]], "problem=", [":2:", "4 flags, and there are 3 classes"]),
        ([[1, 1, 0], [1, 0, 2]], "problem=multi_label", [":2: the label [1, 0, 2] lists classes", "a flag for each"]),
        ([["a", "b"], ["A"]], "problem=", ["differ only in letter case"]),
        ([["a", "c"], ["b"]], "classes=a,b", [':1: the label "c" is none of the 2 classes']),
        ([[], []], "problem=", ["no record has a label"]),
        ([["a", "b"]], "problem=single_label", ["a record has one label", "loader.problem=multi_label"]),
    ],
)
def test_a_doubtful_or_missing_label_is_named(labels, key, naming):
    refused("data", labelled(labels).manifest, *f"loader.{key}".split(), naming=naming)


def test_a_column_for_each_class():
    run = labelled([])
    data = table(["id", "comment", "rude", "angry"], ["x1", "a", 1, 1], ["x2", "b", "True", 0], ["x3", "c", 0, "0.0"])
    refused("data", run.manifest, data, naming=["loader.label_field", "if each class has a column"])
    keys = data, "loader.label_field=rude,angry"
    assert values_of(run, *keys) == [[1, 1], [1, 0], [0, 0]]
    assert values_of(run, *keys, "loader.classes=angry,rude") == [[1, 1], [0, 1], [0, 0]]
    assert values_of(run, *keys, "loader.classes=x,y") == [[1, 1], [1, 0], [0, 0]]
    refused("data", run.manifest, *keys, "loader.classes=anger,rude", naming=["column `rude`", "class `anger`"])
    shown = re.findall(r"tokens, (.*), from", gradpipe("data", run.manifest, *keys).stdout)
    assert (shown, run.check(*keys)["problem"]) == (["labels rude + angry", "labels rude", "no label"], "multi_label")
    table(["comment", "rude", "angry"], ["a", 0, 1], ["b", 1, 0], ["c", 1, ""])
    refused("data", run.manifest, *keys, naming=["a.csv:4: `angry` is empty"])
    assert values_of(run, *keys, "loader.problem=single_label", "loader.on_bad_record=skip") == [1, 0]


def test_an_empty_cell_of_labels_is_no_class():
    data = table(["text", "labels"], ["x", "a,b"], ["y", ""])
    assert values_of(labelled([]), data, "loader.problem=multi_label") == [[1, 1], [0, 0]]


def test_flags_for_a_single_label_count_the_classes():
    run = labelled([[0, 1, 0], [0, 0, 1]], loader__problem="single_label")
    valid = write_records(Path("b.jsonl"), [{"text": "v", "label": [1, 0, 0]}])
    assert run.check(f"loader.valid={valid}")["classes"] == 3
    assert [row["label"] for row in streamed(run, "loader.classes=3")] == [1, 2]


@pytest.mark.long
def test_labels_that_outgrow_their_memory_are_refused():
    run = labelled([[f"0.{number}{'1' * 2**20}"] for number in range(257)], loader__problem="regression")
    refused("data", run.manifest, naming=["a.jsonl:256: ", "256.0 MiB", "fewer digits", "loader.source"])
    run = labelled([[f"c{number}" for number in range(start, start + 40000)] for start in (0, 40000)])
    refused("data", run.manifest, naming=["80,000 classes", "at most 65,536 outputs"])


def test_a_source_gives_the_values_of_a_file():
    run = labelled([["c", "a"], ["b"], []], loader__classes="a,b,c")
    assert streamed(run, "loader.problem=multi_label") == run.rows()
    run = classifier([{"sentence1": "a", "sentence2": "b", "score": score} for score in (0.5, 1, 4.2)])
    assert [row["label_values"] for row in streamed(run, "loader.problem=regression")] == values_of(run)
    assert "score = 4.2" in gradpipe("data", run.manifest).stdout


def test_the_problem_follows_the_models_head():
    records = [{"text": "a", "text_pair": "b" * count, "label": float(count)} for count in (1, 2, 3)]
    model = encoder(records, loader__problem="regression", run__steps=1).run().folder / "final"
    run = encoder(records, run__model=model, run__dir=Path("second").absolute())
    assert values_of(run) == [[1], [2], [3]]
    assert [row["label"] for row in run.rows("loader.problem=single_label")] == [0, 1, 2]
    other_problem = ["loader.valid=" + str(next(Path().glob("*.jsonl"))), "loader.problem=single_label"]
    refused("eval", model, *other_problem, naming=["head was trained for regression"])


def test_several_labels_are_resumed_and_evaluated_with_the_same_rows():
    records = [{"text": "a" * (1 + n % 5), "text_pair": "b" * (1 + n), "label": [*"xyz"[n % 4 :]]} for n in range(20)]
    settings = {"loader__split": "80/20", "trainer__schedule": "constant", "trainer__warmup": 0, "run__steps": 3}
    whole = encoder(records, name="whole", **settings).run()
    resumed = encoder(records, **settings).run("run.steps=1").run()
    assert resumed.weights_hash() == whole.weights_hash()
    losses = [record["loss"] for record in resumed.records("eval")]
    measured = json.loads(
        gradpipe("eval", resumed.folder / "final", "loader.data=a.jsonl", "loader.split=80/20", "--json").stdout
    )
    assert measured["loss"] == pytest.approx(losses[-1])


def test_text_that_the_tokenizer_cannot_spell_is_refused():
    Path("pieces").mkdir()
    Path("pieces/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    records = [{"text": "a b a b a b 好", "label": 0}, {"text": "b a b a", "label": 1}]
    encoder(records, run__tokenizer="pieces/vocab.txt").check()
    run = encoder([{"text": "很好", "label": 0}, {"text": "不好", "label": 1}], run__tokenizer="pieces/vocab.txt")
    refused("run", run.manifest, naming=["50% of its tokens are unknown", "xlm-roberta"])
    assert [row["input_ids"] for row in run.rows()] == [[2, 1, 1, 3]] * 2


def test_such_text_is_not_evaluated_or_answered_either():
    Path("pieces").mkdir()
    Path("pieces/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n")
    run = encoder([{"text": "a b", "label": 0}, {"text": "b a", "label": 1}], run__tokenizer="pieces/vocab.txt")
    other = write_records(Path("other.jsonl"), [{"text": "很好", "label": 0}, {"text": "不好", "label": 1}])
    refused("check", run.manifest, f"loader.valid={other}", naming=["loader.valid", "50% of its tokens"])
    model = run.run().folder
    refused("eval", model, f"loader.valid={other}", naming=["50% of its tokens are unknown", "loader.max_unknown=1"])
    gradpipe("eval", model, f"loader.valid={other}", "loader.max_unknown=1")
    mixed = write_records(Path("mixed.jsonl"), [{"text": "a b a b 很好"}] * 40)
    for given in (["--text", "很好"], ["--input", other], ["--input", mixed, "--out", "answers.csv"]):
        refused("predict", model, *given, naming=["tokens are unknown", "--max-unknown"])
        assert not Path("answers.csv").exists()
        gradpipe("predict", model, *given, "--max-unknown", 1)
    assert not gradpipe("predict", model, input="很好\n不好\n", code=2).stdout
    gradpipe("predict", model, "--text", "a 好")


def test_a_long_text_is_cut_on_the_tokenizers_side_everywhere():
    records = [{"text": "aaaabab", "label": 0}, {"text": "aaabb", "text_pair": "bbbbbba", "label": 1}]
    records += [{"input_ids": [1, 3, 3, 3, 3, 4, 4, 4, 2], "label": 1}]
    run = encoder(records, loader__seq_len=7, run__steps=1)
    assert spelled(run.rows()) == ["CaaaabS|", "CaaS|bbS", "CaaaabS|"]
    write_json(Path("words/tokenizer_config.json"), {"truncation_side": "left"})
    assert spelled(run.rows()) == spelled(streamed(run, "loader.classes=2")) == ["CaababS|", "CbbS|baS", "CaabbbS|"]
    model = run.run().folder

    def answers(**record):
        path = write_records(Path("one.jsonl"), [record | {"label": 1}])
        scores = json.loads(gradpipe("eval", model, f"loader.valid={path}", "loader.seq_len=7", "--json").stdout)
        answer = json.loads(gradpipe("predict", model, "--input", path, "--json").stdout)
        return scores["loss"], {key: value for key, value in answer.items() if key not in record}

    assert answers(text="bbaabab") == answers(text="aabab") == answers(input_ids=[1, 4, 4, 3, 3, 4, 3, 4, 2])
    assert answers(text="aabab") != answers(text="bbaab")


def test_labels_that_differ_by_leading_zeros_are_not_joined_unasked():
    run = labelled(["01", "1", "2"])
    for keys in ([], [table(["text", "label"], ["a", "01"], ["b", "1"], ["c", "2"])], ["loader.problem=multi_label"]):
        refused("check", run.manifest, *keys, naming=['"01" and "1"', "leading zeros", "loader.classes"])
    assert values_of(run, "loader.classes=01,1,2") == [0, 1, 2]
    assert values_of(run, "loader.classes=1,2") == [0, 0, 1]
    assert values_of(labelled(["00", "01", "02"])) == [0, 1, 2]
    codes = labelled(["007", "010"], run__steps=1).run()
    assert [*json.loads((codes.folder / "final/config.json").read_text())["id2label"].values()] == ["007", "010"]
    labelled([7, 10], run__steps=2).run()  # the same data, to a resume


# ---- Splits ----


def numbered(labels, **settings):
    records = [{"input_ids": [number], "label": label} for number, label in enumerate(labels)]
    return classifier(records, **{"loader__split": "70/20/10"} | settings)


def trained_on(run, *keys):
    return [row["input_ids"][0] for row in run.rows(*keys)]


def test_a_split_keeps_each_classes_share():
    labels = ["a"] * 60 + ["b"] * 30 + ["c"] * 10
    run = numbered(labels)
    draws = [trained_on(run, f"loader.split_seed={seed}") for seed in range(3)]
    assert all(Counter(labels[number] for number in draw) == {"a": 42, "b": 21, "c": 7} for draw in draws)
    assert draws[0] != draws[1] != draws[2]
    assert [run.check()[name] for name in ("valid_rows", "test_rows", "stratified")] == [20, 10, True]
    labels = [["a"]] * 60 + [["a", "b"]] * 10 + [["b", "c"]] * 10 + [[]] * 20
    shares = Counter("".join(labels[number]) for number in trained_on(numbered(labels)))
    assert shares == {"a": 42, "ab": 7, "bc": 7, "": 14}
    assert set(range(6)) < set(trained_on(numbered([*"abcdef", *"z" * 6], loader__split="60/40")))
    refused("data", numbered([0.5, 1.5, 2.5]).manifest, "loader.stratify=true", naming=["no classes to share out"])


def test_further_training_on_the_same_data_keeps_a_random_split():
    run = numbered(["a"] * 20 + ["b"] * 10)
    further = f"run.model={run.run('run.steps=1', 'loader.stratify=false').folder / 'final'}", "run.dir=further"
    held = trained_on(run, *further, "loader.stratify=false")
    assert trained_on(run, *further) == held != trained_on(run, *further, "loader.stratify=true", "loader.split_seed=1")
    assert numbered(["a"] * 20 + ["b"] * 11).check(*further, "loader.split_seed=1")["stratified"]


def test_trained_weights_never_validate_on_their_own_training_records():
    parent = numbered(["a"] * 20 + ["b"] * 10).run("run.steps=1", "run.seed=42")
    further = f"run.model={parent.folder}", "run.dir=further", "run.steps=1"
    assert trained_on(parent, *further[:2]) == trained_on(parent, "run.seed=42") != trained_on(parent)
    gradpipe("run", parent.manifest, *further)
    last = parent.records("eval")[1]["loss"]
    assert Run(Path.cwd(), "further").records("eval")[0]["loss"] == last
    assert json.loads(gradpipe("eval", parent.folder, "run.seed=0", "--json").stdout)["loss"] == last
    for key in "loader.split=50/50", "loader.stratify=false":
        refused("eval", parent.folder, key, naming=["were trained on", "loader.split_seed=43"])
        refused("check", parent.manifest, further[0], "run.dir=third", key, naming=["were trained on"])
    write_records(Path("turned.jsonl"), map(json.loads, reversed(Path("a.jsonl").read_text().splitlines())))
    for model in parent.folder, parent.folder / "final":
        refused("eval", model, "loader.data=turned.jsonl", naming=["could hold rows that were trained on"])


def test_held_out_lists_are_ids_if_those_for_training_are():
    valid = write_records(Path("valid.jsonl"), [{"text": "v", "label": [0, 1]}, {"text": "w", "label": [1, 0]}])
    run = labelled([[0], [1], [0, 1]], loader__problem="multi_label", loader__valid=valid, run__steps=1).run()
    assert [each["support"] for each in run.records("eval")[-1]["per_class"]] == [2, 2]


def test_pythons_empty_set_and_a_spreadsheets_error_are_no_classes():
    assert values_of(labelled(["{'a', 'b'}", "set()", "{'b'}"])) == [[1, 1], [0, 0], [0, 1]]
    refused("data", labelled(["a", "b", "#VALUE!"]).manifest, naming=["a.jsonl:3", "#VALUE!", "has no label"])


def test_a_stored_run_keeps_its_random_split(tmp_path):
    """A version without loader.stratify and loader.problem took two steps in tests/random_split, with N/A as a class.
    The losses are that version's."""
    run, branch = Run(tmp_path, "split"), Run(tmp_path, "branch")
    shutil.copytree(ROOT / "tests/random_split", tmp_path, dirs_exist_ok=True)
    for words in [run.folder], [run.checkpoint(2), "loader.data=split.jsonl", "loader.split=70/30"]:
        assert json.loads(gradpipe("eval", *words, "--json").stdout)["loss"] == pytest.approx(0.698215, rel=1e-5)
    branching = f"run.from={run.folder}", "run.dir=branch", "run.steps=4"
    refused("check", run.manifest, *branching, "loader.stratify=true", naming=["is not the parent's"])
    refused("run", run.manifest, "run.steps=4", "loader.stratify=true", naming=["loader.stratify=false"])
    assert "stratified" not in run.check(f"run.model={run.checkpoint(2)}", "run.dir=further")
    pairs = write_records(Path("b.jsonl"), [{"premise": "a", "hypothesis": "b", "label": x} for x in ("N/A", "b")])
    assert run.check(*branching, f"loader.data={pairs}", "loader.split=")["pairs"]
    gradpipe("run", run.manifest, *branching)
    run.run("run.steps=3").run("run.steps=4")
    for each in run, branch:
        assert each.series("loss")[-2:] == pytest.approx([0.687407, 0.713668], rel=1e-5)
