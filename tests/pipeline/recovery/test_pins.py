"""A run, a branch and an adapter are pinned, by the hash of every byte, to what they started from."""

import json
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from group import Group
from harness import (
    TINY_LLAMA,
    Run,
    gradpipe,
    numbered_records,
    read_safetensors,
    refused,
    wait_until,
    write_records,
    write_safetensors,
)
from resnets import resnet_run
from tuning_models import answer, make_base, tuning

CONSTANT = {"trainer__schedule": "constant", "trainer__warmup": 0}
SELF_CONTAINED = {"run__model": None, "run__tokenizer": None}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Run(tmp_path_factory.mktemp("parent"), "parent", checkpointer__keep=1, **CONSTANT).run()


@pytest.fixture
def parent(trained, tmp_path):
    """A run at step 6, which a test may train on or delete."""
    shutil.copytree(trained.folder, tmp_path / "parent")
    return Run(tmp_path, "parent", checkpointer__keep=1, **CONSTANT)


def edit_one_value(folder):
    """In place, far from the middle of its tensor, and with the file's size and time of writing as they were."""
    path = folder / "model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        size = int.from_bytes(file.read(8), "little")
        offset = 8 + size + json.loads(file.read(size))["model.embed_tokens.weight"]["data_offsets"][0]
        file.seek(offset)
        file.write(b"\0\0\x80\x3f")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def loss(model, rows, *overrides):
    return answer("eval", model, f"loader.valid={rows}", *overrides)["loss"]


def test_a_rollback_before_the_first_save_starts_from_the_same_checkpoint(tmp_path, parent):
    settings = {"run__from": parent.folder, "run__steps": 1000000, **SELF_CONTAINED, **CONSTANT}
    branch = Run(tmp_path, "branch", **settings).start().wait_for_step(7)
    branch.ctl("pause")
    shutil.copytree(parent.folder, tmp_path / "as-it-was")
    assert parent.run("run.steps=9").checkpoints() == [9]
    os.kill(branch.pids()["trainer.0"], signal.SIGKILL)
    wait_until(lambda: len(branch.records("start")) == 2, "the rollback")
    assert [record["step"] for record in branch.records("start")] == [6, 6]
    branch.process.kill()
    branch.process.wait()
    shutil.rmtree(parent.folder)
    calm = Run(tmp_path, "calm", **settings).run(f"run.from={tmp_path / 'as-it-was'}", "run.steps=12")
    assert branch.run("run.steps=12").weights_hash() == calm.weights_hash()


@pytest.mark.parametrize(("kind", "inside"), [("full", "."), ("lora", "final"), ("lora", "checkpoints/step-000006")])
def test_a_model_in_a_run_folder_outlives_that_run(tmp_path, monkeypatch, parent, kind, inside):
    monkeypatch.chdir(tmp_path)
    model = Path("parent", inside)  # which reads as a hub id once the folder is gone
    unbroken = tuning(tmp_path, model, kind, "unbroken", **CONSTANT).run()
    run = tuning(tmp_path, model, kind, run__tokenizer=model, **CONSTANT).run("run.steps=2")
    parent.run("run.steps=9")
    run.run("run.steps=4")
    shutil.rmtree(parent.folder)
    assert run.run().weights_hash() == unbroken.weights_hash()


def test_an_adapter_keeps_its_base_wherever_its_run_goes(tmp_path, parent):
    run, rows = tuning(tmp_path, parent.folder / "final").run(), tmp_path / "rows.jsonl"
    weights, before = parent.weights(), loss(run.folder, rows)
    gradpipe("export", run.folder, tmp_path / "out")
    moved = run.folder.rename(tmp_path / "moved")
    assert loss(tmp_path / "out", rows) == before  # by the base where it came from
    parent.run("run.steps=9")
    naming = [parent.folder / "final", "does not hold the weights that the adapter was tuned on"]
    refused("generate", tmp_path / "out", naming=naming)
    refused("export", tmp_path / "out", tmp_path / "merged", "--merge", naming=naming)
    refused("eval", parent.folder, f"trainer.adapter={tmp_path / 'out'}", f"loader.valid={rows}", naming=naming[1:])
    assert loss(moved, rows) == before

    # The same manifest with run.from is a branch on the same base, and then needs neither of the two.
    branch = tuning(tmp_path, parent.folder / "final", name="branch", run__from=moved).run("run.steps=7")
    shutil.rmtree(moved)
    shutil.rmtree(parent.folder)
    named = json.loads((branch.run("run.steps=8").folder / "final/adapter_config.json").read_text())
    assert read_safetensors(Path(named["base_model_name_or_path"], "model.safetensors")) == weights


def test_a_pinned_final_shares_neither_its_bytes_nor_its_privacy(tmp_path, parent):
    parent.folder.chmod(0o700)
    final, rows = parent.folder / "final", tmp_path / "rows.jsonl"
    run = tuning(tmp_path, final).run("run.steps=2")
    (entry,), before = (run.folder / "origin").iterdir(), loss(run.folder, rows)
    assert entry.stat().st_mode & 0o777 == 0o700
    edit_one_value(final)
    (final / "config.json").write_text(json.dumps({**TINY_LLAMA, "rms_norm_eps": 0.1}))

    # An export names the base where it is now.
    moved = run.folder.rename(tmp_path / "moved")
    gradpipe("export", moved, tmp_path / "out")
    named = json.loads((tmp_path / "out/adapter_config.json").read_text())["base_model_name_or_path"]
    assert Path(named) == moved / "origin" / entry.name / "final"
    assert loss(tmp_path / "out", rows) == before


def test_only_a_checkpoints_large_tensor_files_are_links(tmp_path, parent):
    for folder in (parent.checkpoint(6), parent.folder / "final"):
        for name in ("large.safetensors", "large.json"):
            (folder / name).write_bytes(bytes(1 << 20))
    run = Run(tmp_path, run__from=parent.folder, run__model=None, run__tokenizer=parent.folder / "final")
    kept = list(run.run("run.steps=7").folder.glob("origin/*/*/*"))
    assert {path.parent.name for path in kept} == {"step-000006", "final"}
    assert [path.parts[-2:] for path in kept if path.stat().st_nlink > 1] == [("step-000006", "large.safetensors")]
    assert {path.stat().st_mode for path in run.folder.glob("origin/*")} == {parent.folder.stat().st_mode}


def test_one_changed_value_makes_another_base(tmp_path, trained):
    base, same = (shutil.copytree(trained.folder / "final", tmp_path / name) for name in ("base", "same"))
    run, rows = tuning(tmp_path, base).run(), tmp_path / "rows.jsonl"
    before = loss(run.folder, rows)
    edit_one_value(base)
    refused("run", run.manifest, "run.steps=7", naming=["run.model", "is not what it was trained with"])
    naming = [base, "does not hold the weights that the adapter was tuned on"]
    refused("eval", run.folder, f"loader.valid={rows}", naming=naming)
    refused(
        "run", run.manifest, f"run.dir={tmp_path / 'branch'}", f"run.from={run.folder}", "run.steps=7", naming=naming
    )
    assert not (tmp_path / "branch/origin").exists()

    # The refusal's two pieces of advice.
    assert loss(same, rows, f"trainer.adapter={run.folder}") == before
    gradpipe("export", base, tmp_path / "other")
    other = ["eval", tmp_path / "other", f"loader.valid={rows}"]
    refused(*other, f"trainer.adapter={run.folder}", naming=[naming[1], "trainer.other_base=true"])
    gradpipe(*other, f"trainer.adapter={run.folder}", "trainer.other_base=true")
    refused(*other, "trainer.other_base=true", naming=["needs trainer.adapter"])

    group = Group(tmp_path, run__tokenizer=None).start_host(0, f"run.model={same}").start_host(1, f"run.model={base}")
    assert "run.model" in group.end_host(1, 2)


def test_the_hash_is_of_values_and_not_of_files(tmp_path, trained):
    base = shutil.copytree(trained.folder / "final", tmp_path / "base")
    run = tuning(tmp_path, base).run()
    write_safetensors(base / "model.safetensors", dict(reversed(trained.weights().items())))
    assert run.run("run.steps=7").series("step")[-1] == 7


def test_a_large_model_is_hashed_once_and_again_when_it_changes(tmp_path, monkeypatch):
    base = make_base(tmp_path / "made", TINY_LLAMA | {"vocab_size": 40000}).rename(tmp_path / "base")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    run = tuning(tmp_path, base, run__steps=1).run()
    cache = tmp_path / "cache/gradpipe/tokens"
    (memo,) = cache.glob("*.hash")
    assert memo.stat().st_mode & 0o777 == 0o600
    remembered = memo.read_bytes()
    memo.write_bytes(bytes(len(remembered)))
    run.check()
    assert memo.read_bytes() == remembered
    edit_one_value(base)
    refused("check", run.manifest, naming=["run.model", "is not what it was trained with"])
    (other,) = set(cache.glob("*.hash")) - {memo}
    other.write_bytes(remembered)  # which shows that the next start goes by it
    run.check()
    assert memo.name in gradpipe("cache").stdout
    gradpipe("cache", "--clear")
    assert not list(cache.glob("*.hash"))


def test_a_name_that_has_moved_on_to_a_run_means_that_run(tmp_path, parent):
    latest = tmp_path / "latest"
    latest.symlink_to(parent.folder)
    second = Run(tmp_path, "second", run__model=latest).run()
    latest.unlink()
    latest.symlink_to(second.folder)
    third = Run(tmp_path, "third", run__model=latest, run__steps=1, trainer__lr=0).run()
    assert third.weights_hash() == second.weights_hash()


def test_a_start_that_is_refused_pins_nothing(tmp_path, parent):
    branch = Run(tmp_path, "branch", run__from=parent.folder, run__steps=3, **CONSTANT)
    (branch.folder / "origin/mine").mkdir(parents=True)
    refused("run", branch.manifest, naming=["already at step 6"])
    assert [path.name for path in (branch.folder / "origin").iterdir()] == ["mine"]
    parent.run("run.steps=9")
    assert branch.run("run.steps=10").series("step") == [10]


def test_a_parent_on_another_file_system_is_copied(tmp_path, trained):
    if Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("/dev/shm is on the same file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        far = shutil.copytree(trained.checkpoint(6), Path(folder, "step-000006"))
        branch = Run(tmp_path, run__from=far, checkpointer__at_end="false", **SELF_CONTAINED).run("run.steps=7")
    assert branch.run("run.steps=8").series("step") == [7, 8]


def test_a_runs_own_manifest_trains_the_folder_that_holds_it(parent, trained):
    gradpipe("run", parent.folder / "run.pipe", "run.steps=9")
    assert (parent.checkpoints(), trained.checkpoints()) == ([9], [6])


def test_a_resume_keeps_the_groups_of_batch_norm(tmp_path):
    run = resnet_run(tmp_path, run__steps=2).run("loader.micro_batch=2")
    longer = ["run.steps=3", "loader.micro_batch=2"]
    for change in ("loader.micro_batch=3", "loader.micro_batch=auto", "trainer.replicas=2"):
        refused("check", run.manifest, *longer, change, naming=["loader.micro_batch=2", "trainer.replicas=1"])
    run.check(*longer, "loader.micro_batch=3", f"run.dir={tmp_path / 'branch'}", f"run.from={run.folder}")
    assert run.run(*longer, "trainer.replicas=1").series("step") == [1, 2, 3]


def test_eval_does_not_split_other_data_than_the_run_did(tmp_path):
    data = write_records(tmp_path / "rows.jsonl", numbered_records(20))
    run = Run(tmp_path, run__steps=1, loader__data=data, loader__split="80/20").run()
    assert answer("eval", run.folder)["loss"] == pytest.approx(run.records("eval")[-1]["loss"], rel=1e-6)
    write_records(data, numbered_records(20)[::-1])
    refused("eval", run.folder, naming=[data, "could hold rows that were trained on", "loader.valid"])
    assert loss(run.folder, data) > 0
