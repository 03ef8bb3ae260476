"""A key that a resume leaves unset keeps the run's value."""

import configparser
import json
import shutil

from harness import TINY_LLAMA, Run, assert_same_run, gradpipe, numbered_records, refused, write_json, write_records


def resolved(run):
    keys = configparser.ConfigParser(allow_no_value=True, interpolation=None)
    keys.read(run.folder / "run.pipe")
    return {f"{section}.{key}": value for section in keys for key, value in keys[section].items()}


def test_overrides_of_every_kind_need_not_be_repeated(tmp_path):
    given = ["checkpointer.every=1", "checkpointer.keep=all", "trainer.clip=0.01", "trainer.schedule=constant"]
    given += ["loader.split=90/10", "run.seed=7", "run.max_restarts=4", "loader.micro_batch=1"]
    run = Run(tmp_path, run__steps=None, run__epochs=None).run("run.steps=5", *given)
    before = resolved(run)
    assert "already finished at step 5" in run.run().output.stdout
    assert run.check()["steps"] == 5
    run.run("run.steps=6")
    assert resolved(run) == {**before, "run.steps": "6"}
    assert run.checkpoints() == [1, 2, 3, 4, 5, 6]
    assert run.weights_hash() == Run(tmp_path, "unbroken").run(*given).weights_hash()

    refused("run", run.manifest, "trainer.clip=", naming=["trainer.clip", "trained with 0.01"])
    assert run.check("run.epochs=1")["steps"] > 6  # it displaces the run's `steps`
    assert run.run("run.steps=7", "checkpointer.keep=").checkpoints()[-3:] == [5, 6, 7]
    assert resolved(run)["checkpointer.keep"] == "3"


def test_auto_for_a_key_that_must_stay_is_what_the_run_has(tmp_path):
    run = Run(tmp_path, loader__seq_len="auto", trainer__schedule="constant").run("loader.seq_len=16", "run.steps=3")
    assert_same_run(run.run(), Run(tmp_path, "unbroken", trainer__schedule="constant").run())


def test_what_was_chosen_for_this_machine_is_chosen_again(tmp_path):
    run = Run(tmp_path).run(f"loader.cache={tmp_path / 'mine'}")
    assert resolved(run)["loader.micro_batch"] == "4"
    keys = resolved(run.run("run.steps=7", "trainer.replicas=2"))
    assert (keys["loader.micro_batch"], keys["loader.cache"]) == ("2", str(tmp_path / "mine"))

    copy = Run(tmp_path, "copy")
    shutil.copytree(run.folder, copy.folder)
    keys = resolved(copy.run("run.steps=8"))
    assert (keys["trainer.replicas"], keys.get("loader.cache")) == ("1", None)


def test_a_stages_command_is_kept_but_not_in_a_copy(tmp_path):
    said = tmp_path / "said"
    command = f"echo >>{said}; gradpipe-loader"
    run, copy = Run(tmp_path).run(f"loader.command={command}"), Run(tmp_path, "copy")
    assert resolved(run.run("run.steps=7"))["loader.command"] == command
    said.unlink()
    shutil.copytree(run.folder, copy.folder)
    refused("check", copy.manifest, "run.steps=8", naming=["loader.command", "a copy", "`loader.command=`"])
    copy.check("run.steps=8", "loader.command=")
    run.check("run.steps=8", "loader.command=")
    assert not said.exists()
    run.check("run.steps=8")
    assert said.exists()


def test_a_branch_holds_out_what_its_parent_did(tmp_path):
    def first_ids(run):
        rows = gradpipe("data", run.folder / "run.pipe", "--json").stdout.splitlines()
        return {json.loads(row)["input_ids"][0] for row in rows}

    data = write_records(tmp_path / "rows.jsonl", numbered_records(40))
    parent = Run(tmp_path, loader__data=data, run__steps=2).run("loader.split=80/20", "run.seed=7")
    branch = Run(tmp_path, "branch", loader__data=data, run__from=parent.folder, run__steps=4).run()
    assert (resolved(branch)["loader.split"], resolved(branch)["loader.split_seed"]) == ("80/20", "7")
    assert branch.records("eval")[0]["loss"] == parent.records("eval")[-1]["loss"]
    assert first_ids(branch) == first_ids(parent) and len(first_ids(parent)) == 32
    assert branch.run("run.steps=5").records("start")[-1]["step"] == 4
    other = Run(tmp_path, "other", loader__data=data, run__from=parent.folder)
    assert other.check("loader.split=")["rows"] == 40
    grown = write_records(tmp_path / "grown.jsonl", numbered_records(50))
    for keys in (["loader.split=50/50"], ["loader.split=80/20", f"loader.data={grown}"]):
        refused("check", other.manifest, *keys, naming=["trained on", "`loader.split=`", "`loader.split_seed=8`"])
        refused("check", other.manifest, *keys, "loader.split_seed=7", naming=["trained on"])
        other.check(*keys, "loader.split_seed=8")


def test_trained_weights_know_their_records_in_a_file_that_has_grown_or_is_sorted_anew(tmp_path):
    records = numbered_records(100)
    data = write_records(tmp_path / "rows.jsonl", records)
    parent = Run(tmp_path, loader__data=data, run__steps=1).run("loader.split=80/20")
    fresh = numbered_records(101)[1:]
    files = {"sorted": records[::-1], "grown": records + fresh, "new": fresh + records[:2]}
    keys = {name: f"loader.data={write_records(tmp_path / f'{name}.jsonl', each)}" for name, each in files.items()}
    for weights in (parent.folder, parent.checkpoint(1)):
        child = Run(tmp_path, "child", run__model=weights, run__tokenizer=None, loader__split="80/20")
        for name in ("sorted", "grown"):
            refused("check", child.manifest, keys[name], naming=["were trained on", "`loader.split_seed=1`"])
    refused("eval", parent.folder, keys["sorted"], "loader.split=80/20", naming=["were trained on"])
    child.check(keys["grown"], "loader.split_seed=1"), child.check(keys["grown"], "loader.split=")
    child.check(keys["new"])


def test_a_test_file_does_not_cost_a_branch_its_parents_split(tmp_path):
    data, test = (write_records(tmp_path / f"{count}.jsonl", numbered_records(count)) for count in (40, 5))
    parent = Run(tmp_path, loader__data=data, run__steps=1).run("loader.split=70/20/10")
    branch = Run(tmp_path, "branch", loader__data=data, loader__test=test, run__from=parent.folder)
    refused("check", branch.manifest, naming=["70/20/10", "`loader.test=`", "`loader.split=`"])
    assert (branch.check("loader.test=")["rows"], branch.check("loader.split=")["rows"]) == (28, 40)


def test_asking_for_the_default_outer_step_on_a_resume_is_a_change(tmp_path):
    run = Run(tmp_path, averager__mode="diloco", averager__local_steps=3)
    run.run("averager.outer_lr=0.4", "averager.outer_momentum=0.5")
    for key, value in (("averager.outer_lr", 0.4), ("averager.outer_momentum", 0.5)):
        refused("run", run.manifest, "run.steps=9", f"{key}=", naming=[f"`{key}={value}`"])


def test_a_run_that_saved_nothing_keeps_its_keys_and_is_held_to_none(tmp_path):
    run = Run(tmp_path, trainer__lr=None, loader__seq_len=None, run__steps=2)
    before = resolved(run.run("checkpointer.at_end=false", "run.seed=7", "trainer.tune=lora"))
    assert not run.checkpoints() and before["trainer.tune"] == "lora"
    assert resolved(run.run()) == before

    other = write_json(tmp_path / "other/config.json", {**TINY_LLAMA, "max_position_embeddings": 24})
    now = resolved(run.run(f"run.model={other}", "run.tokenizer=bytes", "trainer.tune=full"))
    assert (now["run.seed"], now["loader.seq_len"], now["trainer.weight_decay"]) == ("7", "24", "0.1")
    assert now["trainer.lr"] != before["trainer.lr"] and "trainer.lora_r" not in now


def test_an_empty_override_asks_for_a_default_that_is_derived(tmp_path):
    run = Run(tmp_path, trainer__lr=None, loader__batch=None).run("trainer.lr=0.01", "loader.batch=3")
    for key, value in ("trainer.lr", 0.01), ("loader.batch", 3):
        refused("check", run.manifest, "run.steps=7", f"{key}=", naming=[f"to resume, set `{key}={value}`"])


def test_a_kept_value_gives_way_to_a_new_key_that_it_does_not_go_with(tmp_path):
    run = Run(tmp_path).run("trainer.offload=optimizer", "trainer.offload_blocks=1")
    assert run.check("trainer.offload=")["steps"] == 6


def test_what_was_given_for_a_gpu_gives_way_where_there_is_none(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run = Run(tmp_path).run("trainer.replicas=2")
    local = json.loads((run.folder / "local.json").read_text())
    local["keys"] |= {"run.device": "cuda", "trainer.kernels": "cuda", "trainer.reduce": "nccl"}
    write_json(run.folder / "local.json", local)
    keys = resolved(run.run("run.steps=7"))
    assert (keys["run.device"], keys["trainer.reduce"], keys["trainer.replicas"]) == ("cpu", "host", "2")
    refused("run", run.manifest, "run.steps=8", "run.device=cuda", naming=["run.device"])
    refused("run", run.manifest, "run.steps=8", "trainer.reduce=nccl", naming=["trainer.reduce", "needs GPUs"])
