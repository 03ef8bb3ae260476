"""`eval --score` and `--program`. tests/unit/test_reward.c has the scores themselves."""

import json
import shlex
import sys
from pathlib import Path

import pytest

from harness import Run, gradpipe, refused, write_json, write_records
from tuning_models import answer, tuning
from tutored import ANSWERS, tutored


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(tmp_path_factory):
    return tutored(tmp_path_factory.getbasetemp())


def valid(*records):
    return f"loader.valid={write_records(Path('valid.jsonl'), records)}"


def seen_records(model, *keys):
    Path("seen").write_text("")
    answer("eval", model, *keys, "--program=cat >>seen; echo 1", "--tokens=1", "--no-base")
    return [json.loads(line)["record"] for line in Path("seen").read_text().splitlines()]


def test_the_bases_score_stands_beside_the_tuned_one(run):
    rows = valid(*({"ask": ask, "reply": reply} for ask, reply in [("a", "yes"), ("b", "lines"), ("c", "no")]))
    found = answer("eval", run.folder, rows, "--score=exact", "--tokens=12")
    assert found["records"] == 3 and found["score"] == 1 / 3 and found["base_score"] == 0
    assert found["completion_tokens"] == sum(len(ANSWERS[ask]) for ask in "abc") / 3 and found["unfinished"] == 0
    shown = gradpipe("eval", run.folder, rows, "--score=contains", "--tokens=12").stdout.splitlines()
    assert shown[0].split() == ["tuned", "base"] and shown[2].split() == ["score", "0.666667", "0"]
    cut = answer("eval", run.folder, rows, "--score=regex:^(ye|tw)$", "--tokens=2", "--no-base", "--step=200")
    assert cut == {"records": 3, "score": 2 / 3, "completion_tokens": 2, "unfinished": 3}


def test_any_of_several_answers_counts(run):
    rows = valid(*({"ask": "a", "answers": {"text": ["sure", last], "answer_start": [0, 9]}} for last in ("yes", "no")))
    flags = ["loader.response_field=answers.text.0", "--score=exact", "--no-base", "--tokens=4"]
    assert answer("eval", run.folder, rows, *flags)["score"] == 0.5


def test_a_field_that_the_prompt_would_lose_stops_the_score(run):
    record = {"ask": "a", "choices": ["x", "y"], "reply": "x"}
    for flag in ("--score=exact", "--program=echo 1"):
        done = gradpipe("eval", run.folder, valid(record), flag, "loader.on_bad_record=skip", code=2)
        assert "`choices` would not be used" in done.stderr and "loader.prompt_field=ask,choices" in done.stderr
    assert seen_records(run.folder, valid(record), "loader.ignore_fields=choices") == [record]


def test_an_adapters_base_is_scored_without_it(run, tmp_path):
    adapted = tuning(tmp_path, run.folder, trainer__lr=0.3).run()
    found = answer("eval", adapted.folder, valid({"question": "c", "answer": "#### 1250"}), "--score=last_number")
    assert (found["score"], found["base_score"]) == (0, 1)


def test_a_base_that_lacks_an_added_token_is_left_out(run, tmp_path):
    adapted = tuning(tmp_path, run.folder, run__add_tokens="<new>").run()
    flags = ["--score=regex:.", "--tokens=2", "--json"]
    done = gradpipe("eval", adapted.folder, valid({"input_ids": [257]}), *flags)
    assert json.loads(done.stdout).keys() == {"records", "score", "completion_tokens", "unfinished"}
    assert "no score for the base" in done.stderr and "valid.jsonl:1: the prompt has the token id 257" in done.stderr
    assert "base_score" in json.loads(gradpipe("eval", adapted.folder, valid({"input_ids": [97]}), *flags).stdout)


def test_a_program_gets_each_record_and_its_parts_are_summed(run):
    source = (
        "import json; s = json.load(open(0)); print(json.dumps({'n': s['record']['n'], 'size': len(s['completion'])}))"
    )
    rows = valid({"ask": "a", "n": 1}, {"ask": "b", "n": -4.5})
    found = answer("eval", run.folder, rows, "--program", shlex.join([sys.executable, "-Sc", source]), "--tokens=10")
    assert found["parts"] == {"n": -1.75, "size": 6} and found["score"] == 4.25 and found["base_parts"]["n"] == -1.75


@pytest.mark.parametrize(
    ("program", "code", "cause"),
    [
        ("echo 1; echo oh no >&2; exit 3", 1, "exited with code 3: oh no"),
        ("echo good", 2, "printed `good`"),
        ("exec sleep 1000", 1, "had not ended after 1s"),
    ],
)
def test_a_failing_program_fails_with_its_sample(run, program, code, cause):
    rows = valid({"ask": "a"}, {"ask": "c"})
    hangs = "sleep" in program
    flags = ["--program-timeout=1"] if hangs else []
    program = program if hangs else f"if grep -q yes; then echo 1; else {program}; fi"
    done = gradpipe("eval", run.folder, rows, "--program", program, *flags, code=code)
    place, completion = ("valid.jsonl:1", "yes") if hangs else ("valid.jsonl:2", ANSWERS["c"])
    assert not done.stdout and all(part in done.stderr.splitlines()[-1] for part in (place, cause, f'"{completion}"'))


@pytest.mark.parametrize("ending", ["jsonl", "json"])
def test_a_run_is_scored_on_its_own_split_alone(tmp_path, ending):
    records = [{"prompt": f"q{number:02}", "completion": "" if number % 7 == 3 else "x"} for number in range(40)]
    files = [tmp_path / f"{name}.{ending}" for name in "ab"]
    for path, share in zip(files, (records[:20], records[20:]), strict=True):
        path.write_text(json.dumps(share) if ending == "json" else "\n".join(map(json.dumps, share)))
    settings = {"loader__split": "70/30", "loader__on_bad_record": "skip", "loader__seq_len": 60, "run__steps": 1}
    run = Run(tmp_path, loader__data=",".join(map(str, files)), **settings).run()
    trained = [bytes(id % 256 for id in row["input_ids"]) for row in run.rows()]
    held_out = [
        each for each in records if each["completion"] and not any(each["prompt"].encode() in row for row in trained)
    ]
    assert len(held_out) == 10 and seen_records(run.folder) == held_out


def test_what_cannot_be_scored_is_refused(run):
    rows = valid({"ask": "a", "reply": "1"}, {"ask": "b"}, {"ask": "a" * 99})
    for flags, causes in [
        (["--score=exact"], ["valid.jsonl:3", "reads at most 96"]),
        (["--score=exact", "loader.on_bad_record=skip"], ["valid.jsonl:2", "no answer"]),
        (["--score=bleu"], ["no score bleu", "last_number"]),
        (["--score=json", "--program=true"], ["not both"]),
        (["--score=json", "trainer.offload_embedding=files"], ["offload_embedding", "one process"]),
        (["--tokens=3"], ["needs --score"]),
        (["--score=json", "trainer.replicas=2"], ["replicas", "one process"]),
    ]:
        last = gradpipe("eval", run.folder, rows, *flags, code=2).stderr.splitlines()[-1]
        assert all(cause in last for cause in causes), last
    refused(
        "eval",
        write_json(Path("config.json"), json.loads((run.folder / "final/config.json").read_text())),
        rows,
        "--score=json",
        naming=["no weights"],
    )
