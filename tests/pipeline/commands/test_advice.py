"""Each piece of advice in a message is followed, and must then lead to no second error."""

import re

import pytest

from harness import ROOT, TINY_LLAMA, Run, gradpipe, refused
from tuning_models import make_base, tuning


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), TINY_LLAMA)


# ---- A resume that is refused ----


def ways_on(message, folder):
    """The overrides that the message gives for each thing that one may want."""
    ways = {}
    if found := re.search(r"to resume, set ([^;]*)", message):
        ways["resume"] = re.findall(r"`(.*?)`", found[1])
    if "to start afresh, set another run.dir" in message:
        ways["afresh"] = [f"run.dir={folder}/afresh"]
    if found := re.search(r"to branch, also set (.*?)(?: and a run\.steps above (\d+))?$", message):
        ways["branch"] = [
            f"run.dir={folder}/branch",
            *re.findall(r"`(.*?)`", found[1]),
            *([f"run.steps={int(found[2]) + 1}"] if found[2] else []),
        ]
    return ways


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("settings", "changes", "expected"),
    [
        ({}, "trainer.lr=0.02 trainer.clip=2", "resume afresh branch"),
        ({}, "trainer.lora_r=4 loader.batch=2", "resume afresh"),
        slow({"run__steps": None}, "trainer.lr=0.02", "resume afresh branch"),
        slow({"checkpointer__every": "never"}, "trainer.lr=0.02", "resume afresh"),
        slow({}, "trainer.lora_alpha=4", "resume afresh"),
        slow({}, "trainer.lora_targets=q_proj", "resume afresh"),
        slow({}, "trainer.rslora=true", "resume afresh"),
        slow({}, "trainer.tune=full", "resume afresh"),
        slow({}, "trainer.lora_dropout=0", "resume afresh branch"),
        slow({}, "trainer.optimizer=sgd", "resume afresh branch"),
        slow({}, "trainer.precision=bf16", "resume afresh branch"),
        slow({}, "run.seed=1", "resume afresh branch"),
        slow({}, "loader.split=80/20", "resume afresh"),
        slow({}, "loader.split=80/20 loader.split_seed=7", "resume afresh branch"),
        slow({"loader__split": "80/20"}, "loader.split=", "resume afresh branch"),
        slow({"loader__split": "80/20"}, "run.seed=1", "resume afresh branch"),
        slow({"loader__split": "80/20"}, f"loader.data={ROOT}/docs/limits.md", "resume afresh"),
        slow({}, f"loader.data={ROOT}/share/text/stories.txt", "resume afresh branch"),
    ],
)
def test_each_way_on_from_a_refused_resume_works(tmp_path, base, settings, changes, expected):
    run = tuning(tmp_path, base, **settings).run()
    ways = ways_on(refused("run", run.manifest, *changes.split(), naming=["cannot resume"]), tmp_path)
    assert list(ways) == expected.split()
    for name, overrides in ways.items():
        length = ["run.steps=2"] * (name == "afresh")
        said = run.run(*changes.split(), *overrides, *length).output.stdout
        assert ("already finished" in said) == (name == "resume")


def test_the_advised_branch_has_the_keys_that_the_run_kept(tmp_path):
    run = Run(tmp_path).run("run.seed=3", "loader.split=90/10", "trainer.schedule=constant", "trainer.weight_decay=0")
    changes = ["trainer.lr=0.02", "run.epochs=1"]
    run.run(*changes, *ways_on(refused("run", run.manifest, *changes, naming=["cannot resume"]), tmp_path)["branch"])
    parent, branch = ({*(tmp_path / name / "run.pipe").read_text().splitlines()} for name in ("run", "branch"))
    assert {line.split()[0] for line in parent ^ branch} == {"dir", "from", "steps", "lr"}


def test_a_model_that_was_an_override_is_named(tmp_path, base):
    run = Run(tmp_path, trainer__tune="lora").run(f"run.model={base}", "run.steps=1")
    ways = ways_on(refused("check", run.manifest, naming=["cannot resume"]), tmp_path)
    assert f"run.model={base}" in ways["resume"] and run.check(*ways["resume"])["steps"] == 6


@pytest.mark.long
def test_a_branch_of_a_stopped_run_needs_no_other_length(tmp_path):
    run = Run(tmp_path, run__steps=100000).stop_after(2)
    ways = ways_on(refused("run", run.manifest, "trainer.lr=0.02", naming=["cannot resume"]), tmp_path)
    assert len(ways["branch"]) == 2 and run.check("trainer.lr=0.02", *ways["branch"])["steps"] == 100000


# ---- The names of other tools ----


def translations():
    """Each of their names in the manual, with the keys of ours that its row gives."""
    for theirs, ours in re.findall(r"^\| (.*?) \|(.*)\|$", (ROOT / "docs/translating.md").read_text(), re.MULTILINE):
        for name in re.findall(r"`(?:--)?([a-z][a-z\d_.-]*)`", theirs):
            if name not in ("merge_and_unload", "zero_to_fp32.py"):  # code, and not settings
                yield name, re.findall(r"`([a-z]+\.\w+)`", ours.partition("|")[0])


def test_a_setting_of_another_tool_is_answered_with_ours():
    found = list(translations())
    assert len(found) > 55
    for name, keys in found:
        message = refused("check", "pretrain", f"{name}=1", naming=[f"unknown setting {name}; "])
        named = re.findall(r"\b[a-z]+\.[a-z]\w*", message.partition("; ")[2])
        assert named[0] in keys if keys else "leave it out" in message, message


@pytest.mark.parametrize(
    ("theirs", "value", "ours", "figure"),
    [
        ("trainer.learning_rate", 0.25, "trainer.lr", "lr"),
        ("trainer.num_train_epochs", 2, "run.epochs", "epochs"),
        ("loader.max_length", 12, "loader.seq_len", "longest_row"),
        ("--warmup-steps", 3, "trainer.warmup", "warmup"),
    ],
)
def test_the_key_that_is_named_takes_their_value(tmp_path, theirs, value, ours, figure):
    run = Run(tmp_path)
    assert refused("check", run.manifest, f"{theirs}={value}", naming=[theirs]).endswith(f"; use {ours}")
    assert run.check(f"{ours}={value}")[figure] == value


def test_a_flag_that_is_given_twice_is_refused(tmp_path, base):
    refused("generate", base, "--prompt", "a", "--prompt=b", naming=["--prompt", "twice"])
    refused("export", base, tmp_path / "out", "--dtype", "bf16", "--dtype", "fp16", naming=["--dtype", "twice"])
    refused("data", "pretrain", "--rows", 1, "-r", 2, naming=["--rows", "twice"])
    assert gradpipe("generate", base, "--prompt", "a", "--tokens", 1).stdout.startswith("a")
