"""Saving, resuming, extending and branching."""

import json
import os
import resource
import shutil
import signal
import tempfile

import pytest

from cases import CASES, write_model
from harness import (
    TINY_LLAMA,
    Run,
    assert_same_run,
    gradpipe,
    numbered_records,
    read_safetensors,
    refused,
    write_json,
    write_records,
    write_safetensors,
)

# It cannot end before a test has acted, and its steps do not depend on its length.
ENDLESS = {"run__steps": 10_000_000, "trainer__schedule": "constant", "loader__split": "99/1", "loader__batch": 6}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def go_back_to(run, step):
    """As if the run had died after that step's checkpoint."""
    for later in run.checkpoints():
        if later > step:
            shutil.rmtree(run.checkpoint(later))
    shutil.rmtree(run.folder / "final")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"trainer__replicas": 3},
        {"trainer__optimizer": "sgd", "trainer__momentum": 0.9, "checkpointer__every": "never"},
    ],
)
def test_a_run_stopped_twice_ends_as_an_unbroken_one(tmp_path, settings):
    data = write_records(tmp_path / "rows.jsonl", numbered_records(200, 16))  # many epochs, each with a short last step
    settings = {**ENDLESS, **settings, "loader__data": data, "loader__split": "97/3", "trainer__eval_every": 50}
    run = Run(tmp_path, **settings).stop_after(5)
    stopped = run.records()[-1]
    assert (stopped["event"], run.checkpoints()[-1], run.status()["state"]) == ("stopped", stopped["step"], "stopped")
    assert stopped["step"] == run.series("step")[-1] == run.status()["step"]
    length = f"run.steps={run.stop_after(stopped['step'] + 40).last_step() + 60}"
    assert_same_run(run.run(length), Run(tmp_path, "unbroken", **settings).run(length))


@pytest.mark.parametrize(
    "victim",
    [
        "supervisor",
        "trainer.1",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("loader", "averager", "checkpointer", "logger")),
    ],
)
def test_a_killed_run_resumes_to_the_same_end(tmp_path, victim):
    settings = {**ENDLESS, "trainer__replicas": 2, "checkpointer__every": 25, "run__max_restarts": 0}
    run = Run(tmp_path, **settings).start().wait_for_step(60)
    os.kill({**run.pids(), "supervisor": run.process.pid}[victim], signal.SIGKILL)
    errors = run.end(-signal.SIGKILL if victim == "supervisor" else 1)
    assert victim == "supervisor" or errors.splitlines()[-1].startswith(f"gradpipe: {victim} was killed by signal 9")
    assert run.status()["state"] == "failed"
    length = f"run.steps={run.last_step() + 30}"
    assert_same_run(run.run(length), Run(tmp_path, "unbroken", **settings).run(length))


def test_a_rollback_leaves_each_step_once_and_no_torn_line(tmp_path):
    settings = {
        "checkpointer__every": 2,
        "loader__split": "99/1",
        "trainer__eval_every": 1,
        "checkpointer__keep": "all",
    }
    run = Run(tmp_path, **settings).run()
    go_back_to(run, 2)
    with open(run.folder / "metrics.jsonl", "a") as metrics:
        metrics.write('{"event":"step","ti')
    assert_same_run(run.run(), Run(tmp_path, "unbroken", **settings).run())


def test_a_resume_under_another_layout_agrees_up_to_rounding(tmp_path):
    run = Run(tmp_path, run__steps=12, checkpointer__every=6, trainer__replicas=4, loader__batch=12).run()
    expected = run.series("loss")
    for layout in (["trainer.replicas=1"], ["trainer.replicas=3", "loader.micro_batch=1"]):
        go_back_to(run, 6)
        assert run.run(*layout).series("loss") == pytest.approx(expected, rel=1e-5)


def test_a_slow_checkpointer_neither_stops_training_nor_mixes_steps(tmp_path):
    settings = {**ENDLESS, "checkpointer__every": 50, "checkpointer__keep": "all"}
    run = Run(tmp_path, **settings).start().wait_for_step(1)
    paused, checkpointer = int(run.ctl("pause").split()[-1]), run.pids()["checkpointer"]
    run.ctl("save")  # so that none is under way
    os.kill(checkpointer, signal.SIGSTOP)
    run.ctl("continue")
    assert run.wait_for_step(paused + 350).checkpoints()[-1] == paused
    os.kill(checkpointer, signal.SIGCONT)
    run.ctl("stop")
    unbroken = Run(tmp_path, "unbroken", **settings).run(f"run.steps={run.last_step()}")
    assert unbroken.checkpoints() == [*range(50, run.last_step(), 50), run.last_step()]
    assert run.checkpoints() == sorted({*unbroken.checkpoints(), paused})

    def saved(folder):
        index = json.loads((folder / "index.json").read_text())
        return index["state"] | {"steps": 0}, [path.read_bytes() for path in sorted(folder.glob("*.safetensors"))]

    for step in unbroken.checkpoints()[:-1]:
        assert saved(run.checkpoint(step)) == saved(unbroken.checkpoint(step))


def test_a_state_larger_than_the_short_ring_streams_through_it(tmp_path):
    config = {**TINY_LLAMA, "vocab_size": 50021, "hidden_size": 256}  # 160 MB with its moments
    settings = {
        "run__model": write_json(tmp_path / "config.json", config),
        "run__steps": 2,
        "trainer__schedule": "constant",
    }
    extended = Run(tmp_path, **settings).run().run("run.steps=3")
    assert extended.weights_hash() == Run(tmp_path, "unbroken", **settings).run("run.steps=3").weights_hash()


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", flip_a_byte),
        ("optimizer.safetensors", lambda path: os.truncate(path, 1000)),
        ("index.json", lambda path: path.write_text(path.read_text().replace('"updates": 4', '"updates": 3'))),
        ("index.json", os.unlink),
        ("config.json", os.unlink),
    ],
)
def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, name, damage):
    run = Run(tmp_path, checkpointer__every=2).run()
    expected = run.weights_hash()
    go_back_to(run, 4)
    damage(run.checkpoint(4) / name)
    refused("export", run.folder, tmp_path / "out", naming=[f"step-000004/{name}"])
    run.run()
    assert (run.records("start")[-1]["step"], run.weights_hash()) == (2, expected)
    assert f"step-000004/{name}" in run.records("warning")[0]["message"]
    assert (run.folder / "rejected/step-000004").is_dir()


def test_a_failed_save_names_its_cause_and_harms_no_checkpoint(tmp_path):
    run = Run(tmp_path).run()
    before = contents(run.folder / "checkpoints")
    run.start("run.steps=100000").wait_for_step(7)
    resource.prlimit(run.pids()["checkpointer"], resource.RLIMIT_FSIZE, (4096, 4096))
    run.process.terminate()
    cause = run.end(1).splitlines()[-1]
    assert "checkpointer" in cause and "model.safetensors: File too large" in cause
    assert contents(run.folder / "checkpoints") == before
    assert not list(run.folder.glob(".*"))


def test_retention(tmp_path):
    assert Run(tmp_path, "usual", checkpointer__every=1).run().checkpoints() == [4, 5, 6]
    assert Run(tmp_path, "all", checkpointer__every=4, checkpointer__keep="all").run("run.steps=9").checkpoints() == [
        4,
        8,
        9,
    ]
    data = write_records(tmp_path / "rows.jsonl", numbered_records(10))
    by_epoch = Run(tmp_path, "epochs", loader__data=data, checkpointer__every="2epochs").run("run.epochs=5")
    assert by_epoch.checkpoints() == [6, 12, 15]
    by_time = Run(tmp_path, "time", checkpointer__every="0.000001s", checkpointer__keep="all").run()
    assert (by_time.checkpoints()[0], by_time.checkpoints()[-1]) == (1, 6)
    never = Run(tmp_path, "never", checkpointer__every="never").run()
    assert never.checkpoints() == [] and never.weights() == Run(tmp_path, "usual").weights()


def test_the_best_checkpoint_is_kept_and_can_be_exported(tmp_path):
    (tmp_path / "train.txt").write_text("the fox ran to the mill. " * 8)
    (tmp_path / "valid.txt").write_text("the otter sat on the hill. " * 4)
    run = Run(
        tmp_path,
        loader__data=tmp_path / "train.txt",
        loader__valid=tmp_path / "valid.txt",
        run__steps=80,
        trainer__eval_every=3,
        checkpointer__every=20,
        checkpointer__keep=1,
    )
    best = min(run.run().records("eval")[1:], key=lambda record: record["loss"])
    assert best["step"] < 60, "the run should overfit"
    assert run.checkpoints() == [best["step"], 80]
    gradpipe("export", run.folder, tmp_path / "best", "--step", "best")
    measured = gradpipe(
        "eval", tmp_path / "best", f"loader.valid={tmp_path / 'valid.txt'}", "loader.seq_len=16", "--json"
    )
    assert json.loads(measured.stdout)["loss"] == pytest.approx(best["loss"], rel=1e-6)


def test_export(tmp_path):
    run = Run(tmp_path, checkpointer__every=3).run()
    gradpipe("export", run.folder, tmp_path / "last")
    gradpipe("export", run.folder, tmp_path / "third", "--step", 3)
    final = contents(run.folder / "final")
    assert contents(tmp_path / "last") == {
        name: content for name, content in final.items() if name.name != "gradpipe.json"
    }
    assert (
        read_safetensors(tmp_path / "third/model.safetensors")
        == read_safetensors(run.checkpoint(3) / "model.safetensors")
        != run.weights()
    )
    refused("export", run.folder, tmp_path / "last", naming=["already holds files"])
    refused("export", run.folder, tmp_path / "out", "--step", 4, naming=["--step 4", "3, 6"])
    refused("export", run.folder, tmp_path / "out", "--step", "best", naming=["validation loss"])
    refused("export", tmp_path, tmp_path / "out", naming=["not a run folder"])
    assert not (tmp_path / "out").exists()


def test_an_export_has_both_spellings(tmp_path):
    model = write_model(tmp_path / "model", CASES["qwen2-yarn-late-window"].config)
    run = Run(
        tmp_path, run__model=model, run__tokenizer=None, loader__data="synthetic", checkpointer__dtype="bf16"
    ).run()
    config = json.loads((run.folder / "final/config.json").read_text())
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}
    assert (config["rope_theta"], config["rope_scaling"]) == (1000, scaling)
    assert config["rope_parameters"] == {**scaling, "rope_theta": 1000}
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"


@pytest.mark.parametrize("every", ["10m", "never"])
def test_a_finished_run_is_left_as_it_is(tmp_path, every):
    run = Run(tmp_path, checkpointer__every=every).run()
    before = contents(run.folder)
    assert "already finished at step 6" in run.run("trainer.replicas=2").output.stdout
    assert {name: content for name, content in contents(run.folder).items() if name in before} == before


def test_run_pipe_finds_its_run_finished(tmp_path):
    run = Run(tmp_path, run__steps=None, loader__data="synthetic", loader__rows=8).run()
    assert "already finished at step 2" in gradpipe("run", run.folder / "run.pipe").stdout


def test_a_lost_final_folder_is_written_again(tmp_path):
    run = Run(tmp_path, loader__split="98/1/1").run()
    before = contents(run.folder / "final")
    shutil.rmtree(run.folder / "final")
    assert contents(run.run().folder / "final") == before
    assert [(record["step"], record["split"]) for record in run.records("eval")] == [
        (0, "valid"),
        (6, "valid"),
        (6, "test"),
    ]


def test_a_greater_length_continues_a_finished_run(tmp_path):
    run = Run(tmp_path, trainer__schedule="constant").run().run("run.steps=10")
    assert_same_run(run, Run(tmp_path, "unbroken", trainer__schedule="constant").run("run.steps=10"))
    assert not run.records("warning")
    cosine = Run(tmp_path, "cosine", trainer__schedule="cosine").run().run("run.steps=10")
    assert "from 6 to 10 steps, so the schedule moves" in cosine.records("warning")[0]["message"]
    refused("run", run.manifest, "run.steps=8", naming=["run.steps", "already at step 10"])
    never = Run(tmp_path, "never", checkpointer__every="never").run()
    refused("run", never.manifest, "run.steps=8", naming=["no whole checkpoint", "run.model="])


@pytest.mark.parametrize(
    "change",
    ["trainer.lr=0.02", "loader.batch=5", "run.seed=1", "loader.seq_len=", "trainer.warmup=3", "loader.split=90/10"],
)
@pytest.mark.parametrize("length", ["run.steps=6", "run.steps=9"])
def test_a_resume_with_other_settings_is_refused(tmp_path, change, length):
    run = Run(tmp_path).run()
    before = {name: content for name, content in contents(run.folder).items() if name.parts[0] != "logs"}
    way_on = "start afresh" if "split" in change else "run.from="
    for command in ("run", "check"):
        refused(command, run.manifest, change, length, naming=[change.partition("=")[0], way_on])
    assert {name: content for name, content in contents(run.folder).items() if name in before} == before


def test_a_resume_goes_by_the_content_of_its_files(tmp_path):
    config = CASES["llama"].config
    model, records = write_model(tmp_path / "model", config), [{"input_ids": [n, n + 1, n + 2]} for n in range(30)]
    data = write_records(tmp_path / "rows.jsonl", records)
    run = Run(tmp_path, run__model=model, run__tokenizer=None, loader__data=data).run()
    before = contents(run.folder / "checkpoints")

    write_records(data, records[::-1])
    refused("run", run.manifest, "run.steps=9", naming=[f"{run.manifest}:", "loader.data", data, "run.from="])
    write_records(data, records)
    write_json(model / "config.json", {**config, "rms_norm_eps": 1e-3})
    refused("run", run.manifest, "run.steps=9", naming=["run.model", model])
    write_json(model / "config.json", config)
    write_safetensors(model / "model.safetensors", run.weights())
    refused("run", run.manifest, "run.steps=9", naming=["run.model"])
    refused(
        "run", run.manifest, f"run.model={write_model(tmp_path / 'other', CASES['qwen3'].config)}", naming=["run.model"]
    )
    write_model(model, config)
    refused("run", run.manifest, "run.tokenizer=bytes", naming=["run.tokenizer"])
    assert contents(run.folder / "checkpoints") == before

    moved = [f"loader.data={data.rename(tmp_path / 'moved.jsonl')}", f"run.model={model.rename(tmp_path / 'moved')}"]
    assert run.run("run.steps=9", "trainer.lr=1e-2", *moved).series("step") == list(range(1, 10))


def test_a_run_that_saved_nothing_may_start_over_with_other_settings(tmp_path):
    run = Run(tmp_path, run__steps=100000).start().wait_for_step(3)
    run.process.kill()
    run.end(-signal.SIGKILL)
    assert run.run("run.steps=2", "trainer.lr=0.5").series("step") == [1, 2]


def test_a_branch_carries_on_from_its_checkpoint(tmp_path):
    trunk = Run(tmp_path, "trunk", checkpointer__every=3).run()
    before = contents(trunk.folder)
    same = Run(tmp_path, "same", run__from=trunk.checkpoint(3), run__model=None, run__tokenizer=None).run()
    assert (same.series("step"), same.weights_hash()) == ([4, 5, 6], trunk.weights_hash())
    slower = Run(tmp_path, "slower", run__from=trunk.checkpoint(3), trainer__lr=0.001).run()
    assert slower.series("loss")[0] == trunk.series("loss")[3] and slower.weights_hash() != trunk.weights_hash()
    assert contents(trunk.folder) == before
    shutil.rmtree(trunk.folder)
    assert "already finished" in same.run().output.stdout
    assert same.run("run.steps=8").series("step") == [4, 5, 6, 7, 8]


def test_a_branch_may_change_the_data_and_the_optimizer(tmp_path):
    trunk = Run(tmp_path, "trunk").run()
    data = write_records(tmp_path / "rows.jsonl", numbered_records(10))
    branch = Run(tmp_path, run__from=trunk.folder, loader__data=data, run__steps=None, trainer__optimizer="sgd").run()
    assert (branch.series("step"), branch.series("rows")) == ([7, 8, 9], [4, 4, 2])
    warnings = " ".join(record["message"] for record in branch.records("warning"))
    assert "start from their beginning" in warnings and "another optimizer" in warnings


def test_impossible_branches(tmp_path):
    trunk, run = Run(tmp_path, "trunk").run(), Run(tmp_path)
    refused("run", run.manifest, f"run.from={trunk.folder}", naming=["run.steps", "already at step 6"])
    refused("run", run.manifest, f"run.from={trunk.folder / 'final'}", naming=["run.from", "not a checkpoint"])
    wider = write_json(tmp_path / "wider.json", {**TINY_LLAMA, "hidden_size": 64})
    overrides = [f"run.from={trunk.folder}", "run.steps=9", f"run.model={wider}", "run.tokenizer=bytes"]
    refused("run", run.manifest, *overrides, naming=["run.from", "[257, 32]", "[257, 64]"])


def test_a_final_folder_that_is_not_ours_is_not_replaced(tmp_path):
    run = Run(tmp_path)
    thesis = write_json(run.folder / "final/thesis.json", {})
    refused("run", run.manifest, naming=["final", "move it away"])
    assert thesis.exists()


@pytest.mark.parametrize("name", ["run.pipe", "status.json", "metrics.jsonl", "model.safetensors"])
def test_a_folder_with_somebody_elses_files_is_refused(tmp_path, name):
    run = Run(tmp_path)
    write_json(run.folder / name, {"mine": 1})
    before = contents(run.folder)
    refused("run", run.manifest, naming=[name, "run.dir"])
    assert contents(run.folder) == before


def test_only_our_own_drafts_are_swept(tmp_path):
    run = Run(tmp_path)
    for name in (".paper.draft.md", ".blog.drafts/post", ".step-000003.draft/index.json", ".final.draft.old/x"):
        write_json(run.folder / name, {})
    assert sorted(path.name for path in run.run().folder.glob(".*")) == [".blog.drafts", ".paper.draft.md"]


def test_final_never_gives_way_to_an_earlier_step(tmp_path):
    run = Run(tmp_path, checkpointer__every=2, trainer__schedule="constant").run()
    shutil.rmtree(run.checkpoint(6))
    before = contents(run.folder / "final")
    refused("run", run.manifest, "run.steps=5", naming=["finished at step 6", "run.model="])
    assert contents(run.folder / "final") == before
    assert run.run("run.steps=7").series("step") == list(range(1, 8))
    assert any("after 4 are trained again" in record["message"] for record in run.records("warning"))


def test_a_damaged_checkpoint_still_guards_its_settings(tmp_path):
    run = Run(tmp_path).run()
    go_back_to(run, 6)
    flip_a_byte(run.checkpoint(6) / "model.safetensors")
    refused("run", run.manifest, "trainer.lr=0.5", naming=["trainer.lr"])
    assert run.checkpoints() == [6]


def test_another_dtype_rewrites_final(tmp_path):
    run = Run(tmp_path).run().run("checkpointer.dtype=fp16")
    assert json.loads((run.folder / "final/config.json").read_text())["dtype"] == "float16"


def test_checkpoints_and_exports_may_lie_on_another_disk(tmp_path):
    run = Run(tmp_path, checkpointer__every=1)
    run.folder.mkdir()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk, tempfile.TemporaryDirectory(dir="/dev/shm") as out:
        (run.folder / "checkpoints").symlink_to(disk)
        assert run.run().checkpoints() == [4, 5, 6]
        (tmp_path / "out").symlink_to(out)
        gradpipe("export", run.folder, tmp_path / "out")
        assert "model.safetensors" in os.listdir(out)
