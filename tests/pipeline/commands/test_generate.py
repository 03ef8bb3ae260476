"""`generate --input`, and the flags that choose a run's weights."""

import gzip
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from chats import turns
from harness import GRADPIPE, TINY_LLAMA, Run, gradpipe, refused, write_json, write_records
from tuning_models import answer, make_base, tuning
from tutored import ANSWERS, FOLLOW_UP, answers, tutored


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(tmp_path_factory):
    return tutored(tmp_path_factory.getbasetemp())


def texts(*arguments, **options):
    return [line.get("text", line.get("error")) for line in answers(*arguments, **options)]


def test_every_form_of_record_is_answered_in_order(run, tmp_path):
    row = run.rows("loader.shuffle=false")[0]
    cases = [
        ({"ask": "c", "id": 7}, ANSWERS["c"]),
        ({"ask": "a", "reply": "not this"}, "yes"),
        ({"prompt": "b"}, ANSWERS["b"]),
        ({"question": "é", "answer": 3}, ANSWERS["é"]),
        ({"messages": turns(*FOLLOW_UP[:3])}, "again"),
        ({"conversations": turns(*FOLLOW_UP, keys=("from", "value"), roles=("human", "gpt"))}, "again"),
        ({"instruction": "a", "input": "", "system": "s"}, "sir"),
        ({"prompt": "a", "chosen": "x", "rejected": "y"}, "yes"),
        ({"instruction": "a", "text": "the same, with its answer"}, "yes"),
        (row, "yes"),
    ]
    lines = answers(run.folder, "--input", write_records(tmp_path / "in.jsonl", [record for record, _ in cases]))
    assert lines == [{"text": text, "ids": list(text.encode()), "stopped": True} for _, text in cases]


def test_files_of_other_kinds(run, tmp_path):
    (tmp_path / "a.csv").write_bytes("id;Frage\n1;é\n2;a\n".encode("cp1252"))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("é\r\na".encode()))
    write_json(tmp_path / "a.json", [{"ask": "é"}, {"ask": "a"}])
    expected = [ANSWERS["é"], "yes"]
    assert texts(run.folder, "--input", tmp_path / "a.csv", "--encoding=cp1252", "--prompt-field=frage") == expected
    assert texts(run.folder, "--input", tmp_path / "a.txt.gz") == expected
    assert texts(run.folder, "--input=-", input="é\na\n") == expected
    assert texts(run.folder, "--input=-", input='{"ask": "é"}\n\n{"ask": "a"}') == expected
    moved = shutil.copytree(run.folder / "final", tmp_path / "moved")
    assert texts(moved, "--input", tmp_path / "a.json") == expected
    assert texts(run.folder, "--input=-", "--system=s", input="a") == ["sir"]


def test_a_bad_record_gets_its_own_line_and_the_rest_are_answered(run, tmp_path):
    bad = {
        b'{"ask": ': "cut short",
        b'{"other": "a"}': "no prompt, only: other; --prompt-field",
        b'{"ask": ""}': "`ask` is empty",
        b'{"ask": "\xff"}': "invalid JSON",
        b'{"ask": "%s"}' % (b"a" * 96): "reads at most 96",
        b'{"input_ids": [999]}': "token id 999",
        b"[]": "JSON object",
    }
    good = b'{"ask": "a"}\n'
    path = tmp_path / "in.jsonl"
    path.write_bytes(good + b"".join(line + b"\n" + good for line in bad))
    lines = answers(run.folder, "--input", path, code=2)
    assert [line["text"] for line in lines[::2]] == ["yes"] * (len(bad) + 1)
    for number, (line, cause) in enumerate(zip(lines[1::2], bad.values(), strict=True), 1):
        assert (
            line.keys() == {"error"} and line["error"].startswith(f"{path}:{2 * number}: ") and cause in line["error"]
        )
    done = gradpipe("generate", run.folder, "--temperature=0", "--input=-", input="b\n\na\n", code=2)
    assert done.stdout == "two\\nlines\nerror: standard input:2: the prompt is empty\nyes\n"
    assert "1 of 3 records" in done.stderr


def test_a_sample_follows_from_its_prompt_and_a_repeat_gets_another(run):
    flags = ["--json", "--temperature=3", "--tokens=12", "--seed=5"]
    lines = gradpipe("generate", run.folder, "--input=-", *flags, input="b\na\na\n").stdout.splitlines(keepends=True)
    assert lines[1] == gradpipe("generate", run.folder, "--chat=a", *flags).stdout != lines[2]
    raw = gradpipe("generate", run.folder, "--input=-", "--raw", *flags, input="a\n").stdout
    assert raw == gradpipe("generate", run.folder, "--prompt=a", *flags).stdout != lines[1]


def test_a_line_is_answered_before_the_next_is_written(run):
    command = [GRADPIPE, "generate", run.folder, "--temperature=0", "--input=-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1) as process:
        for ask in "ac":
            print(ask, file=process.stdin)
            assert process.stdout.readline() == ANSWERS[ask] + "\n"
    assert process.returncode == 0


def test_an_answer_cannot_steer_the_terminal(run):
    for flags in (["--chat=d"], ["--input=-"]):
        shown = gradpipe("generate", run.folder, "--temperature=0", *flags, input="d").stdout
        assert shown == "\\x1b[2J\\xc2\\x9b\\x07!\n"
    line = gradpipe("generate", run.folder, "--temperature=0", "--chat=d", "--json").stdout
    assert line.strip().isprintable() and json.loads(line)["text"] == ANSWERS["d"]


def test_base_and_step_choose_the_weights(run, tmp_path):
    def sample(model, *flags):
        return answer("generate", model, "--prompt=ab", "--tokens=40", "--temperature=2", *flags)["ids"]

    base = run.folder.parent / "base/run/final"
    assert sample(run.folder, "--base") == sample(base) != sample(run.folder)
    assert sample(run.folder, "--step=100") == sample(run.checkpoint(100)) != sample(run.folder)
    refused("generate", run.folder, "--step=7", naming=["--step 7", "100, 200"])
    refused("generate", run.folder, "--step=best", naming=["needs a validation loss"])
    refused("generate", base, "--base", naming=["--base", "random weights"])
    adapted = tuning(tmp_path, run.folder, trainer__lr=0.1, loader__split="80/20").run()
    assert sample(adapted.folder, "--base") == sample(run.folder) != sample(adapted.folder, "--step=best")


def test_the_base_is_quantized_as_the_model_is(tmp_path):
    def sample(model, *flags):
        return answer("generate", model, "--prompt=ab", "--tokens=40", "--temperature=0", *flags)["ids"]

    base = make_base(
        tmp_path / "base", TINY_LLAMA | {"hidden_size": 64, "intermediate_size": 64, "initializer_range": 0.3}
    )
    adapted = tuning(tmp_path, base, trainer__quantize="nf4", run__steps=1).run().folder
    whole = Run(tmp_path, "whole", run__model=base, run__steps=1).run().folder
    assert sample(adapted, "--base") == sample(base, "--quantize=nf4") == sample(whole, "--base", "--quantize=nf4")
    assert sample(adapted, "--base", "--quantize=none") == sample(base) != sample(adapted, "--base")


def test_a_base_that_has_changed_is_refused(run, tmp_path):
    base = shutil.copytree(run.folder / "final", tmp_path / "base")
    tuned = Run(tmp_path, run__model=base, run__steps=1).run()
    assert texts(tuned.folder, "--base", "--chat=a") == ["yes"]
    shutil.copy(tuned.folder / "final/model.safetensors", base)
    refused("generate", tuned.folder, "--base", naming=["no longer holds the model"])


def test_flags_that_would_do_nothing_are_refused(run):
    Path("in.txt").write_text("a\n")
    for flags, cause in [
        (["--input=in.txt", "--chat=a"], "not both"),
        (["--raw"], "--raw needs --input"),
        (["--prompt-field=a"], "needs --input"),
        (["--input=-", "--encoding=latin1"], "with a file"),
        (["--input=in.txt", "--raw", "--system=s"], "--system needs"),
        (["--input=absent.jsonl"], "absent.jsonl"),
        (["--input=."], "is a folder"),
        (["--base", "--step=100"], "give one"),
    ]:
        refused("generate", run.folder, *flags, naming=[cause])
