"""`predict` on files, on pairs, and for each kind of problem."""

import csv
import gzip
import io
import json
import math
import os
import random
import signal
import subprocess

import pytest

from harness import GRADPIPE, TINY_LLAMA, Run, gradpipe, refused, wait_until, write_json, write_records

TINY_BERT = {
    "model_type": "bert",
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.5,
}


def train(folder, records, config=TINY_LLAMA, **settings):
    model, data = write_json(folder / "m/config.json", config), write_records(folder / "train.jsonl", records)
    usual = {"run__task": "classify", "run__steps": 2, "loader__seq_len": 48, "loader__data": data}
    return Run(folder, **{"run__model": model} | usual | settings).run()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    records = [{"text": f"text {number}", "label": ["good", "bad", "=ugly"][number % 3]} for number in range(9)]
    return train(tmp_path_factory.mktemp("model"), records).folder


def alone(model, text, *flags):
    return json.loads(gradpipe("predict", model, f"--text={text}", "--json", *flags).stdout)


def written(model, path, *flags):
    return gradpipe("predict", model, "--input", path, *flags).stdout


def records_of(model, path, *flags):
    return [json.loads(line) for line in written(model, path, "--json", *flags).splitlines()]


def rows_of(text, separator=","):
    return list(csv.reader(io.StringIO(text, newline=""), delimiter=separator))


def file_with(folder, name, text):
    (folder / name).write_text(text)
    return folder / name


def assert_answers(record, expected, label="label", probability="probability"):
    assert record[label] == expected["label"]
    assert float(record[probability]) == pytest.approx(expected["probabilities"][expected["label"]], rel=1e-5)


@pytest.mark.parametrize("config", [TINY_LLAMA, TINY_BERT], ids=["decoder", "encoder"])
def test_an_answer_does_not_depend_on_the_batch(tmp_path, config):
    """More records than a pass or a message takes, with empty ones and long ones among them."""
    run = train(tmp_path, [{"text": "ab", "label": "x"}, {"text": "cd", "label": "y"}], config)
    draw, kinds = random.Random(0), ["", "a", "é b", "some more words", "long " * 30]
    texts = draw.choices(kinds, [1, 9, 3, 2, 1], k=1300)
    path = write_records(tmp_path / "in.jsonl", [{"id": at, "text": text} for at, text in enumerate(texts)])
    expected = {text: alone(run.folder, text) for text in kinds[1:]}
    assert len({str(each) for each in expected.values()}) == 4
    records = records_of(run.folder, path)
    lines = gradpipe("predict", run.folder, "--json", input="\n".join(texts) + "\n").stdout.splitlines()
    for at, (text, record, line) in enumerate(zip(texts, records, map(json.loads, lines), strict=True)):
        assert (record["id"], record["text"]) == (at, text)
        if text:
            assert_answers(record, expected[text])
            assert line["logits"] == pytest.approx(expected[text]["logits"], abs=1e-5)
        else:
            assert record["label"] is record["probability"] is line["label"] is None


def test_a_table_keeps_every_cell(tmp_path, model):
    rows = [
        ["", "id", "Text", "n", "n", "label"],
        ["0", "007", 'a "b";\nc', "1.50", "2", "x"],
        ["1", "", "é", "", "", ""],
    ]
    with gzip.open(tmp_path / "in.csv.gz", "wt", encoding="utf-8", newline="") as table:
        csv.writer(table, delimiter=";").writerows(rows)
    out = rows_of(written(model, tmp_path / "in.csv.gz", "--verbatim"), ";")
    assert [row[:-2] for row in out] == rows and out[0][-2:] == ["predicted_label", "probability"]
    assert_answers(dict(zip(*out[:2], strict=True)), alone(model, rows[1][2]), "predicted_label")
    written(model, tmp_path / "in.csv.gz", "--out", tmp_path / "once.tsv", "--verbatim")
    again = rows_of(written(model, tmp_path / "once.tsv", "--verbatim"), "\t")
    assert [row[:-2] for row in again] == out and again[0][-2:] == ["predicted_label_2", "predicted_probability_2"]


def test_json_stays_as_it_was_written(tmp_path, model):
    first = '{"text": "=1+1", "big": 123456789012345678901234567890, "x": [1.10, {"y": "\\u00e9}"}]'
    path = file_with(tmp_path, "in.jsonl", first + '}\n\n{"text": "b", "LABEL": 3}\n')
    lines = written(model, path).splitlines()
    assert lines[0].startswith(first + ',"predicted_label":') and json.loads(lines[1])["LABEL"] == 3
    written(model, path, "--out", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == list(map(json.loads, lines))
    indented = write_json(tmp_path / "array.json", [{"text": "=1+1"}, {"text": "b"}])
    assert [each["label"] for each in records_of(model, indented)] == [json.loads(x)["predicted_label"] for x in lines]
    ids = write_records(tmp_path / "ids.jsonl", [{"input_ids": [*b"b", 0], "attention_mask": [1, 0]}])
    assert_answers(records_of(model, ids)[0], alone(model, "b"))


def test_what_looks_like_a_formula_stays_text(tmp_path, model):
    formulas, plain = ["=1+1", "+a", "-2+3", "@SUM(A1)", "\t=x", ' =A("b")'], ["-5", "+1.5e3", "a=b", "-", "'=x"]
    path = write_records(tmp_path / "in.jsonl", [{"text": text, "=head": -1} for text in formulas + plain])
    done = gradpipe("predict", model, "--input", path, "--out", tmp_path / "out.csv", "--top", 3)
    header, *rows = rows_of((tmp_path / "out.csv").read_text())
    assert header == ["text", "'=head", "label", "probability", "label_2", "probability_2", "label_3", "probability_3"]
    assert [row[:2] for row in rows] == [["'" + text, "-1"] for text in formulas] + [[text, "-1"] for text in plain]
    assert all(sorted(row[2::2]) == ["'=ugly", "bad", "good"] for row in rows) and "--verbatim" in done.stderr
    assert float(rows[0][3]) == pytest.approx(max(alone(model, "=1+1")["probabilities"].values()), rel=1e-5)


def test_which_column_is_the_text(tmp_path, model):
    expected = alone(model, "ab")
    for name, text in {"a.csv": "review\nab\n", "b.csv": "id;review\n1;ab\n", "c.tsv": "x\tsentence\ny\tab\n"}.items():
        assert_answers(records_of(model, file_with(tmp_path, name, text))[0], expected)
    several = file_with(tmp_path, "several.csv", "title,body\nab,cd\n")
    refused("predict", model, "--input", several, naming=["title", "body", "--text-field"])
    refused("predict", model, "--input", file_with(tmp_path, "bare.csv", "It is good\nIt is bad\n"), naming=["header"])
    refused("predict", model, "--input", several, "--text-field=nope", naming=["`nope`", "--text-field"])
    assert_answers(records_of(model, several, "--text-field=title")[0], expected)
    assert_answers(records_of(model, several, "--ignore-fields=body")[0], expected)
    assert_answers(records_of(model, file_with(tmp_path, "d.csv", "text,query,document\nab,c,d\n"))[0], expected)
    records = [{"title": "a", "body": "b", "label": label} for label in "xy"]
    run = train(tmp_path, records, loader__text_field="title, body")
    assert_answers(records_of(run.folder, several)[0], alone(run.folder, "ab\n\ncd"))
    refused("predict", run.folder, "--input", file_with(tmp_path, "part.csv", "body\nab\n"), naming=["`title`"])


def test_the_first_records_fields_hold_for_all(tmp_path, model):
    path = tmp_path / "in.jsonl"
    for first in ({"text": "ab", "author": "al"}, {"review": "ab"}, {"input_ids": [1]}):
        write_records(path, [first, {"author": "bob"}])
        refused("predict", model, "--input", path, naming=["in.jsonl:2", f"`{next(iter(first))}`"])
    write_records(path, [{"review": "cd"}, {"text": "x", "review": "ab"}, {"review": None, "text": "x"}])
    _, second, third = records_of(model, path)
    assert_answers(second, alone(model, "ab"))
    assert third["label"] is None


def test_advice_names_flags_and_leaves_the_users_words(tmp_path, model):
    path = file_with(tmp_path, "loader.encoding.csv", "loader.quoting,b\nx,y\n")
    refused("predict", model, "--input", path, naming=["loader.encoding.csv", "`loader.quoting`", "--text-field"])
    spilled = file_with(tmp_path, "spilled.csv", "text,\na,b\n")
    refused("predict", model, "--input", spilled, naming=["--ignore-fields"])
    refused("predict", model, "--input", file_with(tmp_path, "open.csv", 'text\n"a"b\n'), naming=["--quoting=false"])


def test_top_lists_labels_in_json(model):
    said = alone(model, "ab", "--top=2")
    assert said["labels"] == sorted(said["logits"], key=said["logits"].get, reverse=True)[:2]


def test_another_encoding_comes_out_as_utf8_that_excel_knows(tmp_path, model):
    (tmp_path / "in.csv").write_bytes("text\ncafé\n".encode("cp1252"))
    refused("predict", model, "--input", tmp_path / "in.csv", naming=["in.csv:2", "--encoding=windows-1252"])
    written(model, tmp_path / "in.csv", "--encoding=windows-1252", "--out", tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().startswith("\ufefftext,label,probability\ncafé,")


def test_no_file_is_harmed(tmp_path, model):
    path, out = file_with(tmp_path, "in.csv", "text\nab\n"), file_with(tmp_path, "out.csv", "earlier")
    (tmp_path / "link.csv").symlink_to(path)
    refused("predict", model, "--input", path, "--out", tmp_path / "link.csv", naming=["is the input file"])
    broken = file_with(tmp_path, "broken.jsonl", '{"text": "a"}\n{"text": \n')
    refused("predict", model, "--input", broken, "--out", out, naming=["broken.jsonl:2"])
    late = write_records(tmp_path / "late.jsonl", [{"input_ids": [1]}] * 1100 + [{"input_ids": [999]}])
    refused("predict", model, "--input", late, "--out", out, naming=["late.jsonl:1101", "999"])
    refused("predict", model, "--input", path, "--out", tmp_path / "out.parquet", naming=[".jsonl"])
    refused("predict", model, "--input", path, "--out", tmp_path / "no/out.csv", naming=["no/out.csv"])
    assert (path.read_text(), out.read_text(), len(list(tmp_path.iterdir()))) == ("text\nab\n", "earlier", 5)


@pytest.mark.parametrize("end", [lambda pid: os.killpg(pid, signal.SIGTERM), lambda pid: os.kill(pid, signal.SIGKILL)])
def test_a_stopped_command_leaves_nothing(tmp_path, model, end):
    with gzip.open(tmp_path / "in.csv.gz", "wt", compresslevel=1) as table:
        table.write("text\n" + ("word " * 9 + "\n") * 100_000)
    command = [GRADPIPE, "predict", model, "--input", tmp_path / "in.csv.gz", "--out", tmp_path / "out.csv"]
    with subprocess.Popen(command, start_new_session=True, stdin=subprocess.DEVNULL) as process:
        wait_until(lambda: any(path.stat().st_size for path in tmp_path.glob("out*")), "the first records")
        end(process.pid)
    wait_until(lambda: not list(tmp_path.glob("out*")), "the draft to go")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--out=x.csv"], "--out needs --input"),
        (["--text=a", "--input=x.csv"], "give one"),
        (["--pair=a"], "--pair needs --text"),
        (["--text=a", "--pair=b"], "trained on single texts"),
        (["--threshold=0.3"], "several labels"),
        (["--input=-"], "standard input"),
        (["--input=share:text/stories.txt"], "no table"),
    ],
)
def test_flags_that_do_not_go_together(model, flags, cause):
    refused("predict", model, *flags, naming=[cause])


def test_a_line_is_answered_before_the_next_is_written(model):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([GRADPIPE, "predict", model, "--json"], **options) as process:
        process.stdin.write(b"ab\nc")
        assert json.loads(process.stdout.readline())["label"] == alone(model, "ab")["label"]
        rest, errors = process.communicate(b"d\n\xff\nef\n")
    assert json.loads(rest)["logits"] == pytest.approx(alone(model, "cd")["logits"], abs=1e-5)
    assert process.returncode == 2 and b"line 3" in errors


def test_pairs_are_read_as_in_training(tmp_path):
    records = [{"a": "one two " * 9, "b": "x", "label": 0}, {"a": "y", "b": "three", "label": 1}]
    settings = {"loader__text_field": "a", "loader__pair_field": "b", "loader__too_long": "truncate"}
    valid = write_records(tmp_path / "valid.jsonl", [{**each, "b": each["b"] + "z"} for each in records])
    run = train(tmp_path, records, TINY_BERT, loader__valid=valid, **settings)
    said = records_of(run.folder, valid)
    right = [x["probability"] if x["predicted_label"] == str(x["label"]) else 1 - x["probability"] for x in said]
    assert -sum(map(math.log, right)) / 2 == pytest.approx(run.records("eval")[-1]["loss"], rel=1e-3)
    expected = alone(run.folder, "y", "--pair=threez")
    assert_answers(said[1], expected, "predicted_label")
    line = json.loads(gradpipe("predict", run.folder, "--json", input="y\tthreez\n").stdout)
    assert line["logits"] == pytest.approx(expected["logits"], abs=1e-5)
    assert "one tab" in gradpipe("predict", run.folder, input="y\n", code=2).stderr
    refused("predict", run.folder, "--text=y", naming=["--pair"])
    refused("predict", run.folder, "--input", file_with(tmp_path, "one.csv", "a\ny\n"), naming=["`b`", "--pair-field"])


@pytest.mark.parametrize("tune", ["full", "lora"])
def test_the_weights_say_that_they_read_pairs(tmp_path, model, tune):
    """They start from a model that was trained on single texts."""
    records = [{"premise": "a", "hypothesis": "b", "label": 0}, {"premise": "c", "hypothesis": "d", "label": 1}]
    run = train(tmp_path, records, run__model=model / "final", trainer__tune=tune).folder
    gradpipe("export", run, tmp_path / "out", *["--merge"] * (tune == "lora"))
    for weights in (run / "final", next(run.glob("checkpoints/step-*")), tmp_path / "out"):
        refused("predict", weights, "--text=a", naming=["pairs", "--pair"])
    line = json.loads(gradpipe("predict", run, "--json", input="a\tb\n").stdout)
    assert line["logits"] == pytest.approx(alone(run, "a", "--pair=b")["logits"], abs=1e-5)
    refused("predict", run, "--input", file_with(tmp_path, "one.csv", "text\na\n"), naming=["`text`", "--pair-field"])


def test_a_run_on_texts_and_pairs_takes_both_and_passes_on_what_it_ignored(tmp_path):
    records = [{"text": "a", "note": "x", "label": 0}, {"text": "c", "text_pair": "d", "label": 1}]
    run = train(tmp_path, records, TINY_BERT, loader__ignore_fields="note").folder
    single, path = alone(run, "ab"), file_with(tmp_path, "in.csv", "note,review\ncd,ab\n")
    assert single != alone(run, "ab", "--pair=cd")
    assert_answers(records_of(run, path)[0], single)
    assert_answers(records_of(run, path, "--text-field=note")[0], alone(run, "cd"))
    refused("predict", run, "--input", tmp_path / "train.jsonl", naming=["train.jsonl:2", "pair"])


def test_a_pair_of_ids_is_cut_as_in_training(tmp_path):
    def pair(first, second, label):
        return {"input_ids": [*first, *second], "token_type_ids": [0] * len(first) + [1] * len(second), "label": label}

    long, cut = pair(range(1, 61), range(100, 110), 0), pair(range(1, 39), range(100, 110), 1)
    run = train(tmp_path, [long, cut], TINY_BERT, loader__too_long="truncate")
    first, second = records_of(run.folder, tmp_path / "train.jsonl")
    assert first["probability"] == pytest.approx(second["probability"], rel=1e-5)
    refused("predict", run.folder, "--text=a", naming=["--pair"])


def test_several_labels(tmp_path):
    records = [{"text": "ab", "labels": ["x", "z"]}, {"text": "cd", "labels": ["y"]}]
    run = train(tmp_path, records, run__steps=30)
    path = file_with(tmp_path, "in.csv", "text\nab\ncd\n")
    said, expected = records_of(run.folder, path), alone(run.folder, "ab")
    assert [sorted(each["labels"]) for each in said] == [each["labels"] for each in records]
    assert said[0]["probabilities"] == pytest.approx(
        [1 / (1 + math.exp(-expected["logits"][x])) for x in said[0]["labels"]]
    )
    assert json.loads(rows_of(written(run.folder, path))[1][1]) == said[0]["labels"] == expected["labels"]
    assert [len(each["labels"]) for each in records_of(run.folder, path, "--threshold=0")] == [3, 3]
    lines = gradpipe("predict", run.folder, input="ab\n\ncd\n").stdout.splitlines()
    assert [line.count("0.") for line in lines] == [2, 0, 1]


def test_a_regression(tmp_path):
    records = [{"text": "ab", "label": -1.5}, {"text": "cd", "label": 0.5}]
    run = train(tmp_path, records, run__steps=60, loader__problem="regression")
    header, *rows = rows_of(written(run.folder, file_with(tmp_path, "in.csv", "text\nab\ncd\n")))
    assert header == ["text", "value"] and [float(row[1]) for row in rows] == pytest.approx([-1.5, 0.5], abs=0.2)
    assert alone(run.folder, "ab") == {"value": pytest.approx(float(rows[0][1]), rel=1e-5)}
    assert float(gradpipe("predict", run.folder, "--text=ab").stdout) == pytest.approx(float(rows[0][1]), rel=1e-4)
    refused("predict", run.folder, "--text=ab", "--top=2", naming=["numbers"])


def test_an_empty_row_of_a_sheet_keeps_its_place(tmp_path, model):
    (tmp_path / "a.csv").write_text("id,text\n1,a\n,\n\n3,b\n")
    records = records_of(model, tmp_path / "a.csv")
    assert [(each["id"], bool(each["label"])) for each in records] == [("1", True), ("", False), ("3", True)]


def test_half_a_pair_gets_no_answer(tmp_path):
    pairs = [{"text": "a", "text_pair": f"b{number}", "label": number % 2} for number in range(4)]
    (tmp_path / "a.csv").write_text("text,text_pair\na,b\na,\n,b\n")
    records = records_of(train(tmp_path, pairs).folder, tmp_path / "a.csv")
    assert [each["probability"] is None for each in records] == [False, True, True]


def test_an_export_cuts_no_later_than_its_positions_end(tmp_path):
    run = train(tmp_path, [{"text": "a", "label": number} for number in (0, 1)], TINY_BERT, loader__seq_len=600)
    assert json.loads((run.folder / "final/tokenizer_config.json").read_text())["model_max_length"] == 64
