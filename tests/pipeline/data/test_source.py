"""loader.source: rows from the lines that a command prints."""

import json
import os
import random
import signal
import sys
from pathlib import Path

import pytest

from harness import ROOT, Run, gradpipe, is_alive, refused, wait_until, write_records
from timeouts import growing_timeouts

ENDLESS = """awk 'BEGIN { for (i = 0; ; i++) printf "{\\"text\\": \\"line %d\\"}\\n", i }'"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def streamed(command="cat a.jsonl", name="run", **settings):
    return Run(Path.cwd(), name, loader__data=None, loader__source=command, **settings)


def from_file(**settings):
    return Run(Path.cwd(), "file", loader__data="a.jsonl", loader__shuffle="false", **settings)


def write_data(form="text", count=23):
    draw = random.Random(count)

    def words(most):
        return "".join(draw.choices("abc déf", k=draw.randint(1, most)))

    make = {
        "text": lambda: {"text": words(40)},
        "ids": lambda: {"input_ids": [draw.randrange(256) for _ in range(draw.choice([1, 3, 7, 16, 17, 40]))]},
        "chat": lambda: {"prompt": words(50), "completion": words(20)},
        "label": lambda: {"text": words(30), "label": draw.choice(["no", "yes"])},
    }[form]
    return write_records(Path("a.jsonl"), [make() for _ in range(count)])


def descendants(pid):
    children = [int(word) for path in Path(f"/proc/{pid}/task").glob("*/children") for word in path.read_text().split()]
    return children + [each for child in children for each in descendants(child)]


# ---- Rows ----


@pytest.mark.parametrize(
    ("form", "settings"),
    [
        ("text", {}),
        ("text", {"loader__pack": "false"}),
        ("text", {"loader__drop_last": "true", "loader__batch": 5}),
        ("ids", {"loader__too_long": "skip"}),
        ("ids", {"loader__pack": "true"}),
        ("chat", {"loader__seq_len": 56, "loader__too_long": "truncate"}),
        ("chat", {"loader__seq_len": 64, "loader__pack": "true", "loader__too_long": "skip"}),
        ("label", {"run__task": "classify", "loader__classes": "yes, no"}),
    ],
)
def test_it_gives_the_rows_of_a_file_of_its_lines(form, settings):
    write_data(form)
    rows = streamed(run__steps=1000, **settings).rows()
    assert len(rows) > 4 and rows == from_file(**settings).rows()


@pytest.mark.parametrize("settings", [{"trainer__replicas": 3}, {"loader__drop_last": "true", "loader__batch": 5}])
def test_it_trains_as_that_file_does_over_epochs_and_resumes(settings):
    write_data()
    settings = {"loader__valid": "a.jsonl", "loader__test": "a.jsonl", "trainer__eval_every": "epoch", **settings}
    settings |= {"trainer__schedule": "constant", "run__steps": 25}
    expected, run = from_file(**settings).run(), streamed(**settings)
    first_epoch = expected.series("epoch").count(1)
    for steps in (3, first_epoch, 25):
        run.run(f"run.steps={steps}")
    assert run.weights_hash() == expected.weights_hash()
    assert run.series("epoch") == expected.series("epoch") and max(run.series("epoch")) > 2
    losses = [{each["step"]: each["loss"] for each in one.records("eval")} for one in (expected, run)]
    assert len(losses[0]) > 3 and losses[0].items() <= losses[1].items()


def test_an_export_knows_of_its_chats():
    write_data("chat")
    settings = {"loader__seq_len": 200, "run__steps": 1}
    ours, theirs = (one.run().folder / "final" for one in (streamed(**settings), from_file(**settings)))
    for name in ("chat_template.jinja", "generation_config.json"):
        assert (ours / name).read_text() == (theirs / name).read_text()


def test_an_endless_one_is_checked_and_shown():
    run = streamed(ENDLESS, loader__pack="false")
    assert run.check().items() >= {"rows": None, "steps": 6, "longest_row": 16}.items()
    assert len(run.rows()) == 6 * 4 and len(run.rows("--rows", 50)) == 50
    assert "from source:5\nl[[ine 4" in gradpipe("data", run.manifest).stdout


def test_it_replaces_data_on_the_command_line_and_eval_never_runs_it():
    write_data()
    run = Run(Path.cwd(), loader__valid="a.jsonl").run("loader.source=touch ran; cat a.jsonl")
    Path("ran").unlink()
    assert json.loads(gradpipe("eval", run.folder, "--json").stdout)["loss"] == run.records("eval")[-1]["loss"]
    run.run("loader.source=touch ran; cat a.jsonl")
    assert not Path("ran").exists()


# ---- Bad input ----


@pytest.mark.parametrize(
    ("override", "naming"),
    [
        ("run.steps=", ["loader.source", "needs run.steps"]),
        ("loader.split=90/10", ["loader.split", "loader.valid"]),
        ("loader.mix=1,2", ["loader.mix"]),
        ("run.task=classify", ["loader.classes", "is needed"]),
        ("loader.source=true", ["loader.source", "no usable record"]),
        ("loader.source=no-such-program", ["loader.source", "code 127", "no-such-program"]),
        ("loader.source=head -2 a.jsonl; echo; echo '{'", ["loader.source", "source:4:"]),
        ("loader.batch=100 loader.drop_last=true", ["drop_last", "leaves nothing"]),
        ("loader.pack=false loader.too_long=stop", ["loader.too_long", "source:"]),
    ],
)
def test_what_is_refused(override, naming):
    write_data()
    overrides = [override] if "source=" in override else override.split()
    lines = gradpipe("check", streamed().manifest, *overrides, code=2).stderr.splitlines()
    assert all(word in lines[-1] for word in naming), lines


def test_endless_bad_records_do_not_hang_it():
    refused("check", streamed("yes 1", loader__on_bad_record="skip").manifest, naming=["none of the 100,000 records"])


@pytest.mark.parametrize(
    ("command", "naming"), [("cat a.jsonl", "no record with a target"), ('yes "$(cat a.jsonl)"', "none of the 100,000")]
)
def test_records_without_a_target_are_not_trained_on_for_ever(command, naming):
    write_records(Path("a.jsonl"), [{"input_ids": [1, 2], "labels": [1, -100]}])
    run = streamed(command, loader__pack="true", loader__seq_len=64, loader__batch=4000)
    refused("check", run.manifest, naming=["loader.source", naming])


def test_a_bad_record_is_named_though_the_row_after_it_is_too_short_to_keep():
    write_records(Path("a.jsonl"), [{"text": "x" * 15}, {"text": None}, {"text": ""}])
    run = streamed(loader__on_bad_record="skip", run__steps=1).run()
    assert [each["line"] for each in run.records("bad_record")] == [2]


def test_each_skipped_record_is_named_once():
    lines = write_data(count=12).read_text().splitlines()
    lines[1:1], lines[10:10] = ["", "{"], ['{"text": 1}']
    Path("a.jsonl").write_text("\n".join([*lines, "[]"]))
    run = streamed(loader__on_bad_record="skip", loader__pack="false", run__steps=1).run().run("run.steps=7")
    assert [(each["file"], each["line"]) for each in run.records("bad_record")] == [("source", n) for n in (3, 11, 16)]
    assert run.series("rows") == [4] * 7


def test_a_crash_fails_the_run_with_its_traceback_and_is_no_end_of_the_data():
    write_data()
    Path("make.py").write_text("def deep():\n    return 1 / 0\nprint(open('a.jsonl').read(), end='{\"te')\ndeep()\n")
    run = streamed(f"{sys.executable} make.py", run__steps=50).run(code=1)
    assert "in deep" in run.output.stderr
    assert "loader.source: the command exited with code 1: ZeroDivisionError" in run.output.stderr.splitlines()[-1]
    assert set(run.series("epoch")) <= {1} and not run.records("restart")


@pytest.mark.parametrize("command", ["tac a.jsonl", "head -1 a.jsonl"])
def test_one_that_does_not_repeat_itself_is_refused_but_may_branch(command):
    write_data()
    run = streamed(run__steps=3).run()
    before = run.records()
    refused("run", run.manifest, "run.steps=5", f"loader.source={command}", naming=["does not repeat itself"])
    assert run.records() == before
    branch = streamed(command, "branch", run__from=run.folder, run__steps=5).run()
    assert any("start from their beginning" in each["message"] for each in branch.records("warning"))
    run.run("run.steps=5", "loader.source=sed G a.jsonl")  # blank lines do not count


# ---- Processes ----


def test_a_burst_is_trained_on_while_the_next_is_awaited():
    write_data()
    command = "head -9 a.jsonl; until [ -e more ]; do sleep 0.05; echo; done; tail -n +10 a.jsonl"
    settings = {"loader__pack": "false", "trainer__replicas": 2}
    run = streamed(command, **settings).start().wait_for_step(2)
    wait_until(lambda: "of loader.source" in gradpipe("status", run.folder).stdout, "the status to name it")
    Path("more").touch()
    run.end(0)
    assert run.weights_hash() == from_file(**settings).run().weights_hash()


def test_a_resume_between_epochs_starts_it_once():
    write_data(count=8)
    run = streamed("echo >>starts; cat a.jsonl", loader__pack="false", run__steps=2).run().run("run.steps=4")
    assert run.series("epoch") == [1, 1, 2, 2] and Path("starts").read_text() == "\n" * 2


def test_a_silent_one_does_not_hang_the_run(tmp_path):
    write_data()
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            run = streamed("cat a.jsonl; exec sleep 600", run__dir=folder, run__steps=50, run__max_restarts=0)
            last_line = run.run(f"run.stall_timeout={seconds}s", code=1).output.stderr.splitlines()[-1]
            assert f"loader.source has printed nothing for {seconds}s" in last_line


def test_it_is_held_back_survives_signals_and_has_nothing_of_the_loaders():
    run = streamed(f"{ENDLESS} | cat", run__steps=10**7, checkpointer__every="never").start().wait_for_step(5)
    loader = run.pids()["loader"]
    family = descendants(loader)
    assert len(family) == 3 and {os.getpgid(pid) for pid in family} == {loader}
    for pid in family:
        held = [os.readlink(path) for path in Path(f"/proc/{pid}/fd").iterdir()]
        assert os.readlink(f"/proc/{loader}/fd/3") not in held and not any("gradpipe-" in each for each in held)
        assert b"GRADPIPE_LIFELINE" not in Path(f"/proc/{pid}/environ").read_bytes()
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
            os.kill(pid, number)
    run.wait_for_step(run.series("step")[-1] + 20)
    written = max(int(Path(f"/proc/{pid}/io").read_text().split("wchar:")[1].split()[0]) for pid in family)
    assert all(map(is_alive, family)) and written < 2**19 + 1000 * run.series("step")[-1]
    run.process.terminate()
    run.end(75)
    wait_until(lambda: not any(map(is_alive, family)), "the command to go")


def test_it_does_not_outlive_a_killed_supervisor():
    write_data()
    run = streamed("cat a.jsonl; sleep 600 | cat", run__steps=1000).start().wait_for_step(1)
    loader = run.pids()["loader"]
    family = wait_until(lambda: len(found := descendants(loader)) == 3 and found, "the command to sleep")
    run.process.kill()
    wait_until(lambda: not any(map(is_alive, family)), "the command to go")
    run.end(-signal.SIGKILL)
    run.run("run.steps=1")  # which sweeps the old sockets


def test_killing_the_loader_or_the_command_changes_nothing():
    write_data(count=300)
    command = "head -60 a.jsonl; until [ -e more ]; do sleep 0.02; done; tail -n +61 a.jsonl"
    settings = {"trainer__replicas": 2, "run__steps": 60}
    run = streamed(command, **settings).start().wait_for_step(10)
    loader = run.pids()["loader"]
    os.kill(loader, signal.SIGKILL)
    loader = wait_until(lambda: (pid := run.pids()["loader"]) != loader and is_alive(pid) and pid, "a new loader")
    os.kill(wait_until(lambda: descendants(loader), "a new command")[0], signal.SIGKILL)
    wait_until(lambda: len(run.records("restart")) == 2, "a second restart")
    Path("more").touch()
    run.end(0)
    assert len(run.records("start")) == 1
    assert run.weights_hash() == from_file(**settings).run().weights_hash()


# ---- Lanes ----


@pytest.mark.parametrize("make", [streamed, from_file])
def test_a_peer_may_ask_for_any_replica_and_open_again_anywhere(make, monkeypatch):
    write_data(count=200)
    run = make(run__steps=40, loader__batch=5, checkpointer__every=None)
    rows = [row["input_ids"] for row in run.rows()]
    text = run.manifest.read_text()
    text = "".join(line for line in text.splitlines(True) if not line.startswith(("model", "lr", "threads")))
    command = f"{sys.executable} {ROOT}/tests/support/stages/odd_stages.py roaming"
    run.manifest.write_text(f"{text}command = {command}\n[wiring]\nloader -> trainer\nloader -> logger\n")
    run.run()
    answers = json.loads(Path("answers.json").read_text())
    assert len(answers) > 40
    for step, replica, first_row, ids in answers:
        first, end = [(0, 2), (2, 4), (4, 5)][replica]
        assert (first_row, ids) == (first, sum(rows[5 * (step - 1) :][first:end], []))


def test_a_run_that_met_a_long_record_goes_on_as_it_is_told():
    lines = [{"input_ids": [number, 1]} for number in range(40)]
    write_records(Path("a.jsonl"), [*lines, {"input_ids": [1] * 17}, *lines])
    run = streamed(loader__too_long="stop", loader__batch=1, run__steps=50, checkpointer__every=10)
    advice = run.run(code=2).output.stderr.partition("source:41:")[2]
    assert "loader.too_long=skip" in advice and "another run.dir" in advice
    branch = Run(Path.cwd(), "branch")
    run.run("loader.too_long=skip", advice.split("`")[1], f"run.dir={branch.folder}")
    assert branch.series("step") == [*range(run.checkpoints()[-1] + 1, 51)]
