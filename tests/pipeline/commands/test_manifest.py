"""Manifests: their syntax, overrides, wiring, and what is refused before anything starts."""

import configparser
import json
from pathlib import Path

import pytest

from harness import ROOT, TINY_LLAMA, gradpipe, numbered_records, refused, write_json, write_records

PLAIN = """[run]
model = config.json
[loader]
data = rows.jsonl
batch = 4
[trainer]
threads = 1
"""
WIRING = ["loader -> trainer", "trainer <-> averager", "trainer -> checkpointer", "* -> logger"]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_json(tmp_path / "config.json", TINY_LLAMA)
    write_records(tmp_path / "rows.jsonl", numbered_records(20))


def manifest(text=PLAIN):
    Path("my.pipe").write_bytes(text.encode() if isinstance(text, str) else text)
    return "my.pipe"


def with_line(section, line):
    """The plain manifest, with `line` as its line 2."""
    rest = PLAIN.partition(f"[{section}]\n")
    return manifest(f"[{section}]\n{line}\n{rest[2]}{rest[0]}")


def wired(*edges, more=""):
    """The first edge is on line 9."""
    return manifest(PLAIN + "[wiring]\n" + "".join(f"{edge}\n" for edge in edges) + more)


def check(*arguments):
    return json.loads(gradpipe("check", *arguments, "--json").stdout)


def weights_hash(folder):
    return json.loads(Path(folder, "metrics.jsonl").read_text().splitlines()[-1])["weights_hash"]


# ---- Syntax ----


@pytest.mark.parametrize(
    "text",
    [
        PLAIN.replace(" = ", "="),
        PLAIN.replace(" = ", "\t=\t").replace("\n", " \t\n\n  "),
        "# first\n" + PLAIN.replace("\n", " # a = comment\n#[run]\n"),
        PLAIN.replace("[", "[ ").replace("]", " ]").rstrip(),
        PLAIN.replace("rows.jsonl", '"rows.jsonl" # quoted'),
        PLAIN + "lr =\nwarmup = # the default\n",
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
    ],
    ids=["tight", "loose", "comments", "brackets", "quotes", "empty-values", "bom-crlf", "utf-16"],
)
def test_ways_to_write_one_manifest(text):
    report = check(manifest(text))
    assert (report["rows"], report["batch"], report["steps"]) == (20, 4, 50)


def test_a_hash_inside_a_value_and_commas_outside_lists():
    write_records(Path("a#1.jsonl"), numbered_records(3))
    write_json(Path("x, y/config.json"), TINY_LLAMA)
    text = PLAIN.replace("rows.jsonl", "rows.jsonl,a#1.jsonl # two").replace("config.json", "x, y/config.json")
    assert check(manifest(text))["rows"] == 23


@pytest.mark.parametrize(
    ("text", "naming"),
    [
        ("steps = 3\n" + PLAIN, ["my.pipe:1:", "before any [section]"]),
        (PLAIN + "lr: 3\n", ["my.pipe:8:", "key = value"]),
        (PLAIN + "weight decay = 3\n", ["my.pipe:8:", "weight decay"]),
        (PLAIN + "= 3\n", ["my.pipe:8:", "cannot be a key"]),
        (PLAIN + "[logger\n", ["my.pipe:8:", "[logger"]),
        (PLAIN + "[]\n", ["my.pipe:8:", "[section]"]),
        (PLAIN + "[run]\n", ["my.pipe:8:", "[run] is repeated"]),
        (PLAIN + "threads = 2\n", ["my.pipe:8:", "trainer.threads is repeated", "my.pipe:7"]),
        (PLAIN.encode() + b"# caf\xe9\n", ["my.pipe:8:", "UTF-8"]),
        (b"\x7fELF\0\0\0", ["my.pipe:1:", "UTF-8"]),
        ("", ["my.pipe", "run.model", "is needed"]),
        (PLAIN.replace("data = rows.jsonl\n", ""), ["my.pipe", "loader.data", "is needed"]),
        (PLAIN.replace("[trainer]", "[trainr]"), ["my.pipe:6:", "`trainr`", "did you mean `trainer`"]),
        (PLAIN.replace("[run]", "[Run]"), ["my.pipe:1:", "did you mean `run`"]),
        (PLAIN + "[wirring]\n", ["my.pipe:8:", "did you mean `wiring`"]),
        (PLAIN + "[mailer]\n", ["my.pipe:8:", "no stage `mailer`", "`command`"]),
    ],
)
def test_faults_of_syntax(text, naming):
    refused("check", manifest(text), naming=naming)


# ---- Keys and values ----


@pytest.mark.parametrize(
    ("section", "line", "naming"),
    [
        ("loader", "seq_length = 8", ["unknown key loader.seq_length", "loader.seq_len?"]),
        ("loader", "batch_size = 8", ["use loader.batch"]),
        ("loader", "batch_rows = 8", ["loader.batch?"]),
        ("loader", "lr = 1", ["trainer.lr?"]),
        ("trainer", "steps = 1", ["run.steps?"]),
        ("trainer", "LR = 1", ["trainer.lr?"]),
        ("run", "epoch = 1", ["run.epochs?"]),
        ("checkpointer", "dir = x", ["run.dir?"]),
        ("run", "steps = 0", ["run.steps", "a whole number from 1", '"0"']),
        ("run", "steps = 2.5", ["run.steps", '"2.5"']),
        ("run", "steps = 1,000", ["run.steps", '"1,000"']),
        ("run", "seed = -1", ["run.seed", '"-1"']),
        ("trainer", "lr = 0,001", ["trainer.lr", '"0,001"']),
        ("trainer", "lr = nan", ["trainer.lr", '"nan"']),
        ("trainer", "warmup = 110%", ["trainer.warmup", '"110%"']),
        ("loader", "shuffle = maybe", ["loader.shuffle", "true or false"]),
        ("loader", "too_long = cut", ["truncate, skip, stop"]),
        ("loader", "split = 95", ["loader.split", "TRAIN/VALID"]),
        ("loader", "split = 0.9/0.1", ["loader.split", "add up to 100"]),
        ("loader", "split = 0/100", ["loader.split", "leave some"]),
        ("loader", "valid = rows.jsonl\nsplit = 90/10", ["loader.valid", "loader.split"]),
        ("loader", "rows = 5", ["loader.rows", "not synthetic"]),
        ("run", "epochs = 1\nsteps = 1", ["run.epochs", "run.steps"]),
        ("checkpointer", "every = often", ["checkpointer.every", '"often"']),
        ("run", "device = tpu", ["run.device", '"tpu"']),
        ("run", "task = video", ["run.task", '"video"']),
        ("run", "max_restart = 3", ["did you mean run.max_restarts"]),
        ("run", "stall_timeout = 30", ["run.stall_timeout", "must be a time"]),
        ("loader", "source = cat rows.jsonl", ["loader.source", "keep one"]),
        ("trainer", "zero = 4", ["trainer.zero", "3"]),
    ],
)
def test_faults_of_keys_and_values(section, line, naming):
    refused("run", with_line(section, line), naming=["my.pipe:2:", *naming])
    assert not Path("runs").exists()


# ---- Overrides ----


def test_overrides_replace_and_restore():
    assert check(manifest(), "loader.batch=7", "loader.batch=10")["batch"] == 10
    assert check(with_line("trainer", "lr = 0.5"), "trainer.lr=")["lr"] == 3e-3
    assert check(with_line("trainer", "lr = fast"), "trainer.lr=1")["lr"] == 1


def test_an_override_clears_its_rival():
    write_records(Path("valid.jsonl"), numbered_records(3))
    assert check(with_line("run", "steps = 7"), "run.epochs=2")["steps"] == 10
    assert check(with_line("run", "steps = 7"), "run.epochs=")["steps"] == 7
    assert check(with_line("run", "epochs = 2"), "run.steps=7")["steps"] == 7
    assert check(with_line("loader", "split = 50/50"), "loader.valid=valid.jsonl")["valid_rows"] == 3
    assert check(with_line("loader", "valid = valid.jsonl"), "loader.split=50/50")["valid_rows"] == 10


def test_overriding_the_model_clears_the_tokenizer():
    Path("a.txt").write_text("some text")
    arguments = [with_line("run", "tokenizer = bytes"), "loader.data=a.txt", "run.model=config.json"]
    refused("check", *arguments, naming=["a.txt", "needs a tokenizer"])
    assert check(*arguments, "run.tokenizer=bytes")["tokens"] == 10


@pytest.mark.parametrize(
    ("overrides", "naming"),
    [
        (["lr=1"], ["trainer.lr=1e-3", '"lr=1"']),
        (["trainer.lr"], ['"trainer.lr"']),
        (["trainer.lrr=1"], ["the command line", "trainer.lr?"]),
        (["trainr.lr=1"], ["the command line", "did you mean `trainer`"]),
        (["wiring.loader=trainer"], ["[wiring] is not a stage"]),
        (["trainer.lr=x"], ["trainer.lr", '"x"']),
        (["run.dir=a\nb"], ["one line"]),
        (["run.steps=1", "run.epochs=1"], ["keep one"]),
        (["loader.data=synthetic"], ["endless", "run.steps"]),
        (["loader.data=synthetic", "run.steps=1", "loader.split=90/10"], ["endless", "loader.rows"]),
        (["--detached"], ["--detached"]),
    ],
)
def test_faults_of_overrides(overrides, naming):
    refused("run", manifest(), *overrides, naming=naming)


# ---- Names of manifests and commands ----


def test_shipped_manifests():
    printed = gradpipe("new", "pretrain").stdout
    assert printed == (ROOT / "pipelines/pretrain.pipe").read_text()
    Path("pretrain").mkdir()  # a folder of that name does not hide it
    reports = [check(name) for name in ("pretrain", "share:pipelines/pretrain.pipe", manifest(printed))]
    assert reports[0]["steps"] == 400
    assert reports[0] == reports[1] == reports[2]


@pytest.mark.parametrize(
    ("arguments", "naming"),
    [
        (["new", "pretrian"], ["pretrian", "pretrain"]),
        (["run", "pretrian"], ["pretrian", "pretrain"]),
        (["run", "absent.pipe"], ["absent.pipe", "No such file"]),
        (["run", "."], ["Is a directory"]),
        (["run"], ["usage: gradpipe run PIPE"]),
        (["chek", "pretrain"], ["chek", "did you mean check"]),
        (["nurse"], ["unknown command nurse"]),
        (["check", "pretrain", "--jsno"], ["--jsno", "--json"]),
        (["data", "pretrain", "--rows", "0"], ["--rows", '"0"']),
    ],
)
def test_faults_of_commands(arguments, naming):
    refused(*arguments, naming=naming)


# ---- Wiring ----


@pytest.mark.parametrize(
    ("edges", "more"),
    [
        (WIRING[::-1] + WIRING, ""),
        (["loader->trainer->checkpointer  # a chain", "averager<->trainer", "*->logger"], ""),
        ([WIRING[0], *WIRING[2:]], ""),
        (WIRING[:3] + [f"{stage} -> logger" for stage in ("loader", "trainer", "averager", "checkpointer")], ""),
        ([*WIRING[:2], "trainer -> saver", WIRING[3]], "[saver]\ncommand = gradpipe-checkpointer\nkeep = 1\n"),
    ],
    ids=["repeated", "chain", "no-averager", "no-star", "own-stage"],
)
def test_other_wirings_give_the_same_weights(edges, more):
    gradpipe("run", manifest(), "run.dir=usual")
    gradpipe("run", wired(*edges, more=more))
    assert weights_hash("runs/my") == weights_hash("usual")


@pytest.mark.parametrize(
    ("edges", "overrides", "naming"),
    [
        (["trainer -> loader", *WIRING[1:]], [], ["my.pipe:9:", "goes the other way"]),
        (["loader <-> trainer", *WIRING[1:]], [], ["my.pipe:9:", "write ->"]),
        (["trainer -> averager", *WIRING], [], ["my.pipe:9:", "write <->"]),
        (["loader -> checkpointer", *WIRING], [], ["my.pipe:9:", "no port of loader fits -> checkpointer"]),
        (["trainer -> trainer", *WIRING], [], ["my.pipe:9:", "impossible wiring"]),
        (["loader -> traner", *WIRING], [], ["my.pipe:9:", "did you mean `trainer`"]),
        (["run -> logger", *WIRING], [], ["my.pipe:9:", "[run] is not a stage"]),
        (["loader trainer"], [], ["my.pipe:9:", "expected an edge"]),
        (["loader ->"], [], ["my.pipe:9:", "a stage's name"]),
        (["logger -> *"], [], ["my.pipe:9:", '"*"']),
        (WIRING[1:], [], ["my.pipe", "batches of loader are not wired"]),
        (WIRING[:3], [], ["my.pipe", "events of loader are not wired"]),
        ([*WIRING[:2], WIRING[3]], [], ["my.pipe", "snapshots of trainer are not wired"]),
        ([WIRING[0], *WIRING[2:]], ["trainer.replicas=2"], ["my.pipe", "gradients of trainer are not wired"]),
        ([*WIRING[:2], WIRING[3]], ["checkpointer.keep=1"], ["[wiring] of my.pipe leaves out the checkpointer"]),
        ([*WIRING, "more -> trainer", "[more]", "command = gradpipe-loader"], [], ["my.pipe:13:", "already wired"]),
    ],
)
def test_impossible_wiring(edges, overrides, naming):
    refused("run", wired(*edges), *overrides, naming=naming)
    assert not Path("runs").exists()


BATCHES = {"type": "batches", "direction": "out", "serves": True, "segment": True}


def answering(**fields):
    """A command that gives one answer to both --describe and --check."""
    answer = {"protocol": 1, "commands": ["run", "check"], "options": [], "ports": [BATCHES], **fields}
    return f"echo '{json.dumps(answer)}' && true"


@pytest.mark.parametrize(("command", "listed"), [("run", "check"), ("check", "run"), ("data", "run")])
def test_a_command_is_refused_if_the_loader_takes_no_part_in_it(command, listed):
    path = manifest(f"[loader]\ncommand = {answering(commands=[listed], facts=['data'])}\n[run]\nmodel = config.json\n")
    refused(command, path, naming=["my.pipe:2:", "loader", f"`{command}`", "commands"])


def test_a_value_that_is_no_text_is_refused():
    """A resume could change it unnoticed."""
    path = manifest(f"[loader]\ncommand = {answering(options=[{'name': 'size'}], values={'size': 8})}\n")
    refused("check", path, "run.model=config.json", naming=["my.pipe:2:", "--check", "size", "as text"])


def test_a_command_is_refused_if_no_stage_takes_part_in_it():
    path = manifest(f"[mine]\ncommand = {answering(ports=[])}\n[wiring]\n")
    refused("data", path, naming=["my.pipe", "none of its stages", "`data`"])


@pytest.mark.parametrize(
    ("command", "naming"),
    [
        ("./absent", ["did not answer --describe", "not found"]),
        ("true", ["did not answer --describe"]),
        ("echo {} && true", ["its description", "protocol"]),
        ("echo Loading; gradpipe-loader", ["did not answer --describe", 'its output begins "Loading"']),
        (answering(ports={}), ["its description", "array"]),
        (answering(ports=[{**BATCHES, "direction": "output"}]), ["direction", "output"]),
        (answering(ports=[BATCHES, BATCHES]), ["two ports", "batches"]),
        (answering(facts="data"), ["`facts`", "list of texts"]),
        (answering(options=[{"name": "size", "resume": "Fixed"}]), ["resume", "size", "Fixed"]),
        (answering(options=[{"name": "command"}]), ["`command`", "option"]),
    ],
)
def test_a_command_that_is_no_stage(command, naming):
    refused("check", with_line("loader", f"command = {command}"), naming=["my.pipe:2:", "loader", *naming])


# ---- run.pipe ----


def test_the_resolved_manifest_gives_the_same_run():
    gradpipe("run", with_line("loader", "split = 80/20"), "trainer.lr=1e-2", "run.seed=3", "loader.batch=16")
    resolved = configparser.ConfigParser(interpolation=None, allow_no_value=True)
    resolved.read("runs/my/run.pipe")
    assert (resolved["run"]["dir"], resolved["run"]["epochs"], resolved["run"]["device"]) == ("runs/my", "10", "cpu")
    assert (resolved["loader"]["seq_len"], resolved["trainer"]["lr"]) == ("64", "0.01")
    assert "finished at step 10" in gradpipe("run", "runs/my/run.pipe").stdout
    gradpipe("run", "runs/my/run.pipe", "run.dir=again")
    assert weights_hash("again") == weights_hash("runs/my")
    assert Path("again/run.pipe").read_text() == Path("runs/my/run.pipe").read_text().replace("runs/my", "again")


@pytest.mark.parametrize("name", ["é #1.jsonl", '"quoted"', 'a "b" #c'])
def test_the_resolved_manifest_keeps_awkward_values(name):
    Path(name).write_text(json.dumps({"text": "some text"}))
    gradpipe("run", manifest(), f"loader.data={name}", "run.tokenizer=bytes", "run.steps=1")
    assert "already finished" in gradpipe("run", "runs/my/run.pipe").stdout
    assert check("runs/my/run.pipe", "run.dir=again")["rows"] == 1
