"""run.shard_across_hosts: one copy of the state between all hosts, each of which saves its part."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys

import pytest

from group import ENDLESS, Group, Network, assert_same_maths, assert_stopped_as_undisturbed, uneven, with_dropout
from harness import PLAIN_LAYOUT, STAND_INS, TINY_LLAMA, Run, gradpipe, read_safetensors, refused, write_json
from timeouts import growing_timeouts
from tuning_models import make_base

LONG = pytest.mark.long
ACROSS = {"run__shard_across_hosts": "true", "trainer__zero": 3}


def index_of(run, step):
    return json.loads((run.checkpoint(step) / "index.json").read_text())


def hash_of(tmp_path, model):
    """As one process reads it."""
    run = Run(tmp_path, "reread", run__model=model, run__steps=1, trainer__lr=0)
    shutil.rmtree(run.folder, ignore_errors=True)
    return run.run().weights_hash()


@pytest.mark.parametrize(
    ("hosts", "layout", "tune"),
    [
        (3, "zero=3 recompute=true", "full"),
        (2, "replicas=2 zero=1 offload=optimizer", "full"),
        (2, "replicas=2 tensor_parallel=2 zero=2", "full"),
        (2, "tensor_parallel=2 zero=3 offload=all", "lora"),
        pytest.param(3, "replicas=2 zero=2", "deep_prompt", marks=LONG),
        pytest.param(2, "replicas=3 zero=3", "lora", marks=LONG),
        pytest.param(2, "replicas=2 zero=1", "lora", marks=LONG),
        pytest.param(3, "zero=2", "lora", marks=LONG),
        pytest.param(7, "zero=3 offload=optimizer", "full", marks=LONG),
    ],
)
@pytest.mark.one_in(2)
def test_hosts_compute_what_one_process_does_and_either_resumes_the_other(tmp_path, hosts, layout, tune):
    settings = uneven(tmp_path, tune) | {"trainer__inspect_every": 6}
    keys = ["run.shard_across_hosts=true", *(f"trainer.{key}" for key in layout.split())]
    single, group = Run(tmp_path, **settings).run(), Group(tmp_path, hosts=hosts, **settings).run(*keys)
    assert_same_maths(group, single)
    assert group.records("start")[0]["shard_across_hosts"] and not group.records("warning")
    for ours, theirs in zip(*(each.records("inspect")[0]["tensors"] for each in (group, single)), strict=True):
        assert (ours.pop("name"), ours.pop("shape")) == (theirs.pop("name"), theirs.pop("shape"))
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-7)
    (final,) = [path.name for path in single.folder.glob("final/*.safetensors")]
    ours, theirs = (read_safetensors(each.folder / "final" / final) for each in (group, single))
    assert ours == {name: (shape, pytest.approx(values, abs=1e-6)) for name, (shape, values) in theirs.items()}
    assert sorted(os.listdir(group.folder / "final")) == sorted(os.listdir(single.folder / "final"))
    index = index_of(group, 6)
    assert sorted(os.listdir(group.checkpoint(6))) == sorted([*index["files"], "index.json"])
    assert index["version"] == (2 if "tensor_parallel" in layout else 1)

    (
        group.run(*keys, f"run.dir={single.folder}", "run.steps=8"),
        single.run(*PLAIN_LAYOUT, f"run.dir={group.folder}", "run.steps=8"),
    )
    for field in ("loss", "grad_norm"):
        assert single.series(field)[6:] == pytest.approx(group.series(field)[6:], rel=1e-4)


def test_each_host_holds_and_saves_a_third(tmp_path):
    """A bank is many times what one message takes."""
    config = TINY_LLAMA | {"hidden_size": 256, "intermediate_size": 790, "num_hidden_layers": 6}
    settings = {"run__model": write_json(tmp_path / "deep.json", config), "run__steps": 2, "trainer__lr": 1e-4}
    single, group = Run(tmp_path, **settings).run(), Group(tmp_path, hosts=3, **settings, **ACROSS)
    limit = single.series("device_bytes")[0] // 2
    line = refused(
        "check", group.manifest, "run.shard_across_hosts=false", f"trainer.device_memory={limit}", naming=[limit]
    )
    assert "trainer.zero=3 run.shard_across_hosts=true" in line
    group.run(f"trainer.device_memory={limit}")
    assert group.series("grad_norm") == pytest.approx(single.series("grad_norm"), rel=1e-4)
    assert max(group.series("device_bytes")) == pytest.approx(group.check()["device_bytes"], rel=0.01)
    whole = sum(path.stat().st_size for path in single.checkpoint(2).glob("*.safetensors"))
    shards = [path.stat().st_size for path in group.checkpoint(2).glob("*.safetensors")]
    assert len(shards) == 3 and sum(shards) == pytest.approx(whole, rel=1e-3) and max(shards) < 0.35 * whole
    gradpipe("export", group.folder, tmp_path / "exported", "--step", 2)
    assert hash_of(tmp_path, tmp_path / "exported") == hash_of(tmp_path, group.checkpoint(2)) == group.weights_hash()


@LONG
def test_shards_longer_than_their_rings_are_saved(tmp_path):
    """380 MB of state, where the rings of a last save hold 128 MiB on each host."""
    config = TINY_LLAMA | {"hidden_size": 512, "intermediate_size": 2039, "num_hidden_layers": 8}
    settings = {"run__model": write_json(tmp_path / "config.json", config), "run__steps": 1}
    group = Group(tmp_path, **settings, **ACROSS).run("trainer.tensor_parallel=2")
    assert hash_of(tmp_path, group.checkpoint(1)) == hash_of(tmp_path, group.folder / "final") == group.weights_hash()


def test_an_adapter_s_shards_are_merged_sampled_and_branched_from(tmp_path):
    settings = {"run__model": make_base(tmp_path / "base", TINY_LLAMA), "trainer__tune": "lora", "run__steps": 2}
    group = Group(tmp_path, **settings, **ACROSS).run("trainer.tensor_parallel=2")
    models = [group.checkpoint(2), group.folder / "final"]
    for number, model in enumerate(models):
        gradpipe("export", model, tmp_path / f"merged-{number}", "--merge")
    assert len({(tmp_path / f"merged-{number}/model.safetensors").read_bytes() for number in (0, 1)}) == 1
    assert (
        len({gradpipe("generate", model, "--prompt", "Once", "--tokens", 4, "--json").stdout for model in models}) == 1
    )
    branch = Run(tmp_path, **settings).run(f"run.from={models[0]}", "run.steps=3", "trainer.lr=0")
    assert branch.series("step") == [3] and branch.weights_hash() == group.weights_hash()


def test_a_damaged_shard_is_passed_over_and_final_needs_no_checkpoint(tmp_path):
    settings = ACROSS | {"trainer__schedule": "constant", "checkpointer__every": 3}
    group = Group(tmp_path, **settings).run()
    (group.checkpoint(6) / "shard-00001.safetensors").unlink()
    group.run("run.steps=7")
    assert group.records("start")[-1]["step"] == 3 and (group.folder / "rejected/step-000006").exists()
    unsaved = Group(tmp_path, "unsaved", **settings).run("run.steps=7", "checkpointer.every=never")
    assert unsaved.weights() == group.weights() and not unsaved.checkpoints()


def test_deaths_in_the_middle_of_a_save_change_no_bit(tmp_path):
    settings = ENDLESS | ACROSS | {"run__model": with_dropout(tmp_path), "checkpointer__every": 7}
    group = Group(tmp_path, **settings).start().wait_for_generation(0)
    for generation, victim in enumerate([(1, "checkpointer"), (0, "checkpointer"), (1, "trainer.0"), None], 1):
        late, doomed = group.pid(1, "checkpointer"), victim and group.pid(*victim)
        group.ctl("pause")
        group.ctl("save")  # so that none is under way
        group.ctl("eval", code=1)  # a vote, which a trainer casts only once it has heard the end of that save
        os.kill(late, signal.SIGSTOP)
        saved = group.checkpoints()
        group.ctl("continue")
        group.wait_for(lambda: list(group.folder.glob(".step-*.draft/host-0.json")), "host 0's part")
        assert group.checkpoints() == saved
        if victim:
            os.kill(doomed, signal.SIGKILL)
        else:
            group.kill_host(1)
            group.start_host(1)
        if victim and doomed != late:
            os.kill(late, signal.SIGCONT)
        group.wait_for_generation(generation)
    group.hosts[1].terminate()
    group.end(75)
    assert [each["rollback"] for each in group.records("restart")] == [True] * 4
    assert not list(group.folder.glob(".step-*")) and not (group.folder / "rejected").exists()
    assert_stopped_as_undisturbed(group, Group(tmp_path, "undisturbed", **settings))


@pytest.mark.parametrize("blocked", [0, 1])
def test_a_save_that_fails_on_one_host_fails_for_all_and_is_tried_again(tmp_path, blocked):
    group = Group(tmp_path, **ENDLESS | ACROSS | {"checkpointer__every": "1h"}).start()
    group.wait_for(lambda: group.records("step"), "a step")
    group.ctl("pause")
    checkpointer = group.pid(blocked, "checkpointer")
    resource.prlimit(checkpointer, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    line = group.ctl("save", code=1)
    assert f"shard-{blocked:05}" in line and ("host 1" in line) == (blocked == 1) and not group.checkpoints()
    resource.prlimit(checkpointer, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    group.wait_for(group.checkpoints, "the next attempt")
    group.ctl("stop"), group.end(75)
    assert not group.records("restart") and hash_of(tmp_path, group.folder) == group.records()[-1]["weights_hash"]


def test_a_full_disk_fails_the_last_save_on_all_hosts(tmp_path):
    """Host 0 sees that there is no room, and opens no draft."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces cannot be made here")
    small = f'mount -t tmpfs -o size=64k none {tmp_path}/group/checkpoints && exec "$@"'
    group = Group(tmp_path, entries=[["unshare", "--mount", "sh", "-c", small, "sh"], []], **ACROSS)
    (group.folder / "checkpoints").mkdir(parents=True)
    assert all("the disk is full" in line for line in group.start("checkpointer.every=1").end(1))
    assert group.series("step") == list(range(1, 7)) and not group.records("restart")


def test_what_cannot_shard_across_hosts_is_refused(tmp_path):
    group = Group(tmp_path, **ACROSS)
    refused("check", group.manifest, "trainer.zero=0", naming=["run.shard_across_hosts", "trainer.zero"])
    claimant = STAND_INS / "python_claimant.py"
    other = f"""checkpointer.command={sys.executable} {claimant} snapshots in saving '{{"merges": true}}'"""
    refused("run", group.manifest, "run.host_rank=1", other, naming=["`checkpointer`", "spans_hosts"])
    for line in group.start_host(0).start_host(1, "run.shard_across_hosts=false").end(2):
        assert "disagrees with host 0 on run.shard_across_hosts" in line


@LONG
def test_three_hosts_on_a_network_survive_a_cut(tmp_path):
    settings = ENDLESS | ACROSS | {"loader__batch": 5}
    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds), Network(3) as network:
            places = {"hosts": 3, "leader": "tcp://10.0.0.1:7000", "entries": network.entries}
            group = Group(folder, **places, **settings, run__host_timeout=f"{2 * seconds}s")
            group.start().wait_for_generation(0)
            network.cut(2)
            group.wait_for_words(0, "for it to come back").wait_for_words(2, "host 0 (")
            network.mend(2)
            group.wait_for_generation(1).hosts[2].terminate()
            group.end(75)
    assert_stopped_as_undisturbed(group, Group(tmp_path, "undisturbed", hosts=3, **settings))
