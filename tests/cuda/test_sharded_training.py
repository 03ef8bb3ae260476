"""ZeRO, offload and tensor parallelism on the CUDA back end, whose queues turn a missing wait into a wrong result."""

import os
import re
from pathlib import Path

import pytest

from group import Group, Network
from harness import TINY_LLAMA, Run, gradpipe, refused, write_json

MIB = 1 << 20


@pytest.fixture
def nccl(monkeypatch, tmp_path):
    """On the host runner, a stand-in that checks the calls."""
    if "GRADPIPE_TEST_GPU" not in os.environ:
        monkeypatch.setenv("GRADPIPE_PLUGINS", str(Path(os.environ["GRADPIPE_PLUGINS"]) / "with-nccl"))
        monkeypatch.setenv("HOST_RUNNER_NCCL", str(tmp_path))
        monkeypatch.setenv("HOST_RUNNER_GPUS", "4")


def short_run(base, name, kind=Run, **settings):
    """Three rows, so that two replicas have unequal numbers of passes."""
    model = write_json(base / "config.json", TINY_LLAMA | {"vocab_size": 61, "attention_dropout": 0.1})
    usual = {"run__model": model, "run__tokenizer": None, "run__steps": 3, "checkpointer__every": 2}
    usual |= {"loader__data": "synthetic", "loader__batch": 3, "loader__micro_batch": 1, "loader__seq_len": 8}
    usual |= {"trainer__optimizer": "sgd", "trainer__momentum": 0.9, "trainer__lr": 0.5, "trainer__clip": 0.5}
    return kind(base, name, **usual | settings)


@pytest.mark.usefixtures("nccl")
@pytest.mark.parametrize(
    ("layout", "tune", "precision", "tolerance"),
    [
        ("replicas=2 zero=3 recompute=true reduce=nccl", "full", "fp32", 1e-4),
        ("replicas=2 zero=1 offload=optimizer reduce=nccl", "full", "bf16", 2e-2),
        ("replicas=2 reduce=nccl", "full", "fp32", 1e-4),
        ("replicas=2 zero=2 tensor_parallel=2 offload=all offload_blocks=2 reduce=nccl", "lora", "fp16", 5e-3),
        ("replicas=2 zero=2 tensor_parallel=2 reduce=host", "full", "fp16", 5e-3),
        ("replicas=1 offload=all", "full", "fp32", 1e-4),
    ],
)
def test_a_layout_follows_one_cpu_process(tmp_path, layout, tune, precision, tolerance):
    here, there = (
        short_run(tmp_path, name, trainer__tune=tune, trainer__precision=precision) for name in ("cpu", "cuda")
    )
    keys = ["run.device=cuda", *(f"trainer.{key}" for key in layout.split())]
    here.run("run.device=cpu"), there.run(*keys)
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=tolerance)
    assert max(there.series("device_bytes")) == pytest.approx(there.check(*keys)["device_bytes"], abs=64)
    here.run("run.device=cpu", "run.steps=4"), there.run("run.device=cpu", "run.steps=4")
    assert there.series("grad_norm")[3] == pytest.approx(here.series("grad_norm")[3], rel=tolerance)


@pytest.mark.usefixtures("nccl")
@pytest.mark.parametrize(
    ("layout", "across"),
    [
        ("replicas=2 reduce=nccl", "false"),
        ("replicas=2 zero=2 reduce=nccl", "false"),
        ("replicas=2 zero=3 reduce=nccl", "true"),
        ("replicas=2 zero=1 offload=optimizer reduce=host", "true"),
        pytest.param("replicas=1 reduce=host", "false", marks=pytest.mark.long),
        pytest.param("replicas=2 zero=3 offload=all reduce=nccl", "false", marks=pytest.mark.long),
        pytest.param("replicas=1 zero=2 offload=all reduce=nccl", "true", marks=pytest.mark.long),
        pytest.param("replicas=2 tensor_parallel=2 zero=3 reduce=nccl", "true", marks=pytest.mark.long),
    ],
)
@pytest.mark.one_in(2)
def test_the_gpus_of_two_hosts_follow_one_cpu_process(tmp_path, layout, across):
    """Each host has a loopback of its own, so NCCL must not be kept to that."""
    here = short_run(tmp_path, "cpu").run("run.device=cpu")
    keys = ["run.device=cuda", "trainer.precision=fp32", *(f"trainer.{key}" for key in layout.split())]
    with Network(2) as network:
        there = short_run(tmp_path, "cuda", Group, leader="tcp://10.0.0.1:7000", entries=network.entries)
        there.run(*keys, f"run.shard_across_hosts={across}")
    assert not there.records("restart")
    here.run("run.device=cpu", "run.steps=4"), Run.run(there, "run.device=cpu", "run.steps=4", "run.hosts=1")
    for field in ("loss", "grad_norm"):
        assert there.series(field) == pytest.approx(here.series(field), rel=1e-4)


def test_graphs_do_not_change_a_bit_under_recomputation_and_offload(tmp_path, monkeypatch, host_runner):
    host_runner(log=1)
    keys = ["run.device=cuda", "trainer.recompute=true", "trainer.offload=optimizer"]
    replayed = short_run(tmp_path, "replayed").run(*keys)
    assert "host runner: graph" in (replayed.folder / "logs/trainer.0.log").read_text()
    monkeypatch.setenv("GRADPIPE_CUDA_OFF", "graphs")
    assert short_run(tmp_path, "launched").run(*keys[::2]).weights_hash() == replayed.weights_hash()


def test_auto_counts_the_gpus_and_a_resumed_run_keeps_its_offload(tmp_path, host_runner):
    host_runner(gpus=5)
    run = short_run(tmp_path, "grid", run__steps=1, trainer__tensor_parallel=2).run()
    assert (run.records("start")[0]["replicas"], sum(name.startswith("trainer") for name in run.pids())) == (2, 4)

    run = short_run(tmp_path, "run", run__steps=1, trainer__replicas=1, trainer__recompute="false")
    needed = (2 << 30) - run.check("run.device=cuda", "trainer.device_memory=2G")["spare_bytes"]
    chosen = []
    for steps, memory in enumerate([needed + 16 * MIB - 20000, 4000 * MIB], 1):
        host_runner(gpus=1, bytes=memory)
        run.run("trainer.offload=auto", f"run.steps={steps}")
        chosen.append(re.findall(r"^offload\w* *= *(\S+)", (run.folder / "run.pipe").read_text(), re.M))
    assert chosen[0] == chosen[1] and chosen[0][0] == "optimizer"


@pytest.mark.parametrize(
    "layout", ["trainer.replicas=4 trainer.zero=3", "trainer.replicas=2 trainer.tensor_parallel=2"]
)
def test_sharding_over_more_processes_than_gpus_is_refused_unless_insisted_on(tmp_path, host_runner, layout):
    host_runner(gpus=3)
    run = short_run(tmp_path, "run")
    refused("run", run.manifest, *layout.split(), naming=["4 processes", "3 GPUs", "trainer.reduce"])
    assert "2 processes share a GPU" in gradpipe("check", run.manifest, *layout.split(), "trainer.reduce=host").stderr


@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_8_bit_moments_resume_bit_for_bit(tmp_path, offload):
    """The layers' tensors are not whole blocks, so their moments pass through floats. The head's do not."""
    config = {"vocab_size": 64, "hidden_size": 72, "num_hidden_layers": 1, "tie_word_embeddings": False}
    settings = {"run__model": write_json(tmp_path / "wide/config.json", TINY_LLAMA | config), "run__device": "cuda"}
    settings |= {"trainer__optimizer": "adamw8bit", "trainer__momentum": None, "trainer__lr": 0.01}
    settings |= {"trainer__schedule": "constant", "trainer__offload": offload, "loader__batch": 1}
    unbroken = short_run(tmp_path, "unbroken", **settings).run()
    resumed = short_run(tmp_path, "resumed", **settings).run("run.steps=2").run()
    assert resumed.weights_hash() == unbroken.weights_hash()
    assert max(unbroken.series("device_bytes")) == pytest.approx(unbroken.check()["device_bytes"], abs=64)
