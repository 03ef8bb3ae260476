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


@pytest.fixture
def unnamed(run, tmp_path):
    """The same model, from no run that named fields."""
    return shutil.copytree(run.folder / "final", tmp_path / "unnamed", ignore=shutil.ignore_patterns("gradpipe.json"))


def texts(*arguments, **options):
    return [line.get("text", line.get("error")) for line in answers(*arguments, **options)]


def test_every_form_of_record_is_answered_in_order(run, unnamed, tmp_path):
    row = run.rows("loader.shuffle=false")[0]
    cases = [
        ({"prompt": "b", "id": 7}, ANSWERS["b"]),
        ({"question": "é", "answer": 3, "solution": "It is 3."}, ANSWERS["é"]),
        ({"messages": turns(*FOLLOW_UP[:3])}, "again"),
        ({"conversations": turns(*FOLLOW_UP, keys=("from", "value"), roles=("human", "gpt"))}, "again"),
        ({"instruction": "a", "input": "", "system": "s"}, "sir"),
        ({"prompt": "a", "chosen": "x", "rejected": "y"}, "yes"),
        ({"instruction": "a", "output": "not this", "text": "Human: a\nAssistant: not this"}, "yes"),
        (row, "yes"),
    ]
    lines = answers(unnamed, "--input", write_records(tmp_path / "in.jsonl", [record for record, _ in cases]))
    assert lines == [
        {"text": text, "ids": list(text.encode()), "stopped": True, "line": line}
        for line, (_, text) in enumerate(cases, 1)
    ]


def test_a_field_that_the_prompt_would_lose_is_refused(run, unnamed):
    lossy = {
        "Passage": {"Question": "a", "Passage": "b"},
        "choices": {"question": "a", "choices": ["x", "y"], "answer": "x"},
        "A": {"question": "a", "A": "x", "B": "y"},
        "text": {"question": "a", "text": "A passage, and then a"},
    }
    found = texts(unnamed, "--input", write_records(Path("in.jsonl"), lossy.values()), code=2)
    for name, cause in zip(lossy, found, strict=True):
        assert f"`{name}`" in cause and "would not be used" in cause and f"--ignore-fields={name}" in cause
    Path("in.csv").write_text("q,hint,reply\na,x,This is the run's own answer.\n")
    assert "--prompt-field=q,hint" in texts(run.folder, "--input=in.csv", "--prompt-field=q", code=2)[0]
    assert texts(run.folder, "--input=in.csv", "--prompt-field=q", "--ignore-fields=hint") == ["yes"]
    Path("in.csv").write_text("q,reply\na,This is the run's own answer.\n")
    assert texts(run.folder, "--input=in.csv", "--prompt-field=q") == ["yes"]
    write_records(Path("in.jsonl"), [{"ask": "a", "number": 37 * n} for n in range(20)])
    done = gradpipe("generate", run.folder, "--input=in.jsonl", code=2)
    assert not done.stdout and "`number` would not be used" in done.stderr


def test_no_other_field_stands_in_for_the_runs_even_in_an_export(run, tmp_path):
    adapted = tuning(tmp_path, run.folder, run__steps=1, trainer__lr=0, loader__seq_len=60)
    data = write_records(Path("data.jsonl"), [{"ask": "a", "reply": "yes", "hint": "x"}] * 8)
    adapted.run(
        f"loader.data={data}", "loader.prompt_field=ask", "loader.response_field=reply", "loader.ignore_fields=hint"
    )
    gradpipe("export", adapted.folder, "merged", "--merge")
    gradpipe("export", adapted.folder, "plain")
    write_records(Path("in.jsonl"), [{"ask": "a", "hint": "x"}, {"aks": "a", "text": "b"}, {"input": "a"}])
    for model in (adapted.folder, "merged", "plain"):
        good, *bad = texts(model, "--input=in.jsonl", code=2)
        assert good == "yes" and len(bad) == 2
        assert all("no `ask`, which the run was" in cause and "--prompt-field" not in cause for cause in bad)


def test_standard_input_is_read_as_what_it_plainly_is(run):
    for given, lines in {
        "id,ask\n1,a\n2,a\n": [2, 3],
        "\nask\na\n": [3],
        "ask\tid\na\t1\n": [2],
        '[\n{"ask": "a"},\n{"ask": "a"}\n]\n': [2, 3],
        '{\n"ask": "a"\n}\n': [1],
        '\n{"ask": "a"}\n': [2],
    }.items():
        found = answers(run.folder, "--input=-", input=given)
        assert [(each["line"], each["text"]) for each in found] == [(line, "yes") for line in lines]
    assert "--lines" in gradpipe("generate", run.folder, "--input=-", input="headline,input\na,b\n", code=2).stderr
    for given, flags in [("id,ask\na\n", ["--lines"]), ("[1] x\na\n", []), ("Answer, if you can.\na\n", [])]:
        assert texts(run.folder, "--input=-", "--tokens=4", *flags, input=given)[1:] == ["yes"]


def test_a_long_table_in_a_pipe_loses_no_row(run):
    given = "ask\tnote\n" + f"a\t{'x' * 9999}\n" * 20
    assert texts(run.folder, "--input=/dev/stdin", "--ignore-fields=note", input=given) == ["yes"] * 20


def test_an_empty_prompt_keeps_its_line_and_trailing_blank_lines_are_none(run):
    Path("in.csv").write_text('ask\na\n\n""\n" "\na\n\n\n')
    Path("in.txt").write_text("a\n\n\n  \na\n\n \n")
    for name, first in [("in.csv", 2), ("in.txt", 1)]:
        found = answers(run.folder, "--input", name, code=2)
        assert [each["line"] for each in found] == list(range(first, first + 5))
        assert found[0]["text"] == found[4]["text"] == "yes" and all("empty" in each["error"] for each in found[1:4])


def test_an_answer_that_is_cut_off_says_so(run):
    for tokens, is_cut in [(2, True), (9, False)]:
        done = gradpipe("generate", run.folder, "--temperature=0", "--chat=a", f"--tokens={tokens}")
        assert ("cut off after 2 tokens" in done.stderr) == is_cut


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


def test_a_bad_record_gets_its_own_line_and_the_rest_are_answered(run, unnamed, tmp_path):
    bad = {
        b'{"ask": ': "cut short",
        b'{"other": "a"}': "no `ask`, which the run was trained to read, only: other",
        b'{"ask": ""}': "`ask` is empty",
        b'{"ask": "\xff"}': "invalid JSON",
        b'{"ask": "%s"}' % (b"a" * 96): "reads at most 96",
        b"[]": "JSON object",
    }
    good = b'{"ask": "a"}\n'
    path = tmp_path / "in.jsonl"
    path.write_bytes(good + b"".join(line + b"\n" + good for line in bad))
    lines = answers(run.folder, "--input", path, code=2)
    assert [line["text"] for line in lines[::2]] == ["yes"] * (len(bad) + 1)
    for number, (line, cause) in enumerate(zip(lines[1::2], bad.values(), strict=True), 1):
        assert (
            line.keys() == {"error", "line"}
            and line["error"].startswith(f"{path}:{2 * number}: ")
            and cause in line["error"]
        )
    assert "token id 999" in texts(unnamed, "--input=-", input='{"input_ids": [999]}', code=2)[0]
    assert "no prompt, only: other; --prompt-field" in texts(unnamed, "--input=-", input='{"other": "a"}', code=2)[0]
    done = gradpipe("generate", run.folder, "--temperature=0", "--input=-", input="b\n\na\n", code=2)
    assert done.stdout == "two\\nlines\nerror: standard input:2: the prompt is empty\nyes\n"
    assert "1 of 3 records" in done.stderr


def test_a_sample_follows_from_its_prompt_and_a_repeat_gets_another(run):
    flags = ["--json", "--temperature=3", "--tokens=12", "--seed=5"]

    def samples(*more, **options):
        return [
            json.loads(line)["ids"]
            for line in gradpipe("generate", run.folder, *more, *flags, **options).stdout.splitlines()
        ]

    _, first, second = samples("--input=-", input="b\na\na\n")
    assert [first] == samples("--chat=a") != [second]
    assert samples("--input=-", "--raw", input="a\n") == samples("--prompt=a") != [first]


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
    unsaved = Run(tmp_path, "unsaved", run__steps=1, checkpointer__every="never").run()
    refused("generate", unsaved.folder, "--step=best", naming=["has saved none", "checkpointer.every"])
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
