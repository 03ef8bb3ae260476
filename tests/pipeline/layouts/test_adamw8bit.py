"""AdamW with 8-bit moments: what it saves, and that its state survives every way that state moves."""

import os
import signal

import pytest

from harness import PLAIN_LAYOUT, ROOT, TINY_LLAMA, Run, assert_same_run, shared_file, write_json
from peers import DILOCO, ENDLESS, PATIENT, SWARM, Swarm, assert_agree, meet
from raw_tensors import read_raw

SHAPES = {
    # Every tensor is whole blocks, and so is each rank's half of one that is split by rows.
    "whole": {"hidden_size": 64, "intermediate_size": 96, "vocab_size": 264},
    # No tensor is, so blocks lie in two tensors, or in a tensor and its padding.
    "odd": {"hidden_size": 72, "intermediate_size": 67, "vocab_size": 257},
}
GATE = "model.layers.0.mlp.gate_proj.weight"


def model_of(base, shape):
    config = TINY_LLAMA | SHAPES[shape] | {"num_hidden_layers": 1, "tie_word_embeddings": False}
    return write_json(base / f"{shape}/config.json", config)


def run_of(base, name, shape, **settings):
    usual = {"run__model": model_of(base, shape), "trainer__optimizer": "adamw8bit", "trainer__schedule": "constant"}
    return Run(base, name, **usual | {"checkpointer__every": 3} | settings)


def state_of(run, step):
    return read_raw(run.checkpoint(step) / "optimizer.safetensors")


@pytest.mark.parametrize(
    ("shape", "layout", "saved_as"),
    [
        ("whole", "replicas=3 zero=3 offload=optimizer", "DYNAMIC8"),
        ("whole", "tensor_parallel=2", "F32"),
        ("odd", "replicas=2 zero=1 tensor_parallel=2", "F32"),
    ],
)
def test_it_resumes_bit_for_bit(tmp_path, shape, layout, saved_as):
    keys = [f"trainer.{key}" for key in layout.split()]
    unbroken = run_of(tmp_path, "unbroken", shape).run(*keys)
    resumed = run_of(tmp_path, "resumed", shape).run(*keys, "run.steps=3").run(*keys)
    assert_same_run(resumed, unbroken)
    assert state_of(resumed, 6) == state_of(unbroken, 6)
    assert state_of(resumed, 6)[f"{GATE}.exp_avg"][0] == saved_as


@pytest.mark.parametrize("shape", SHAPES)
def test_zero_and_offload_change_no_block(tmp_path, shape):
    """Three replicas add their gradients in one order under each of these layouts."""
    usual = {"loader__batch": 3, "loader__seq_len": 4, "trainer__clip": 0, "trainer__replicas": 3}
    plain = run_of(tmp_path, "plain", shape, **usual).run()
    moved = run_of(tmp_path, "moved", shape, **usual).run("run.steps=3", "trainer.zero=1", "trainer.offload=all")
    moved.run("trainer.zero=0", "trainer.offload=optimizer")
    assert moved.weights_hash() == plain.weights_hash() and state_of(moved, 6) == state_of(plain, 6)


def test_tensor_parallelism_takes_and_leaves_the_state(tmp_path):
    """Columns that are split make other blocks, and so round otherwise. Lost moments would show."""
    plain = run_of(tmp_path, "plain", "whole", run__steps=9).run()
    moved = run_of(tmp_path, "moved", "whole", run__steps=9).run("run.steps=3")
    moved.run("run.steps=6", "trainer.tensor_parallel=2").run(*PLAIN_LAYOUT)
    assert moved.series("loss") == pytest.approx(plain.series("loss"), rel=2e-3)
    assert state_of(moved, 6)["lm_head.weight.exp_avg_sq"][0] == "UDYNAMIC8"
    assert state_of(moved, 9)[f"{GATE}.exp_avg_sq"][0] == "UDYNAMIC8"


@pytest.mark.parametrize(
    ("shape", "layout", "processes"),
    [
        ("whole", "replicas=1", 1),
        ("odd", "replicas=1", 1),
        ("odd", "tensor_parallel=2", 2),
        ("odd", "replicas=2 zero=1", 2),
    ],
)
def test_every_layout_and_shape_gets_the_saving(tmp_path, shape, layout, processes):
    run, keys = run_of(tmp_path, "run", shape, run__steps=2), [f"trainer.{key}" for key in layout.split()]
    planned = run.check(*keys)["device_bytes"]
    width, inner, vocabulary = SHAPES[shape].values()
    matrices = width * (3 * width + 3 * inner + vocabulary) / processes
    saved = run.check(*keys, "trainer.optimizer=adamw")["device_bytes"] - planned
    assert saved == pytest.approx(matrices * 2 * (4 - 260 / 256), rel=0.06)
    assert max(run.run(*keys).series("device_bytes")) == pytest.approx(planned, rel=0.02)


def test_embeddings_vectors_and_small_tensors_keep_floats(tmp_path):
    types = {name: kind for name, (kind, _, _) in state_of(run_of(tmp_path, "full", "whole").run(), 6).items()}
    floats = {name for name, kind in types.items() if kind == "F32"}
    assert floats == {name for name in types if "norm" in name or "embed_tokens" in name}
    small = Run(tmp_path, "small", trainer__optimizer="adamw8bit").run()
    assert small.weights_hash() == Run(tmp_path, "floats").run().weights_hash()


@pytest.mark.parametrize(("shape", "mode"), [("odd", SWARM), pytest.param("whole", DILOCO, marks=pytest.mark.long)])
def test_a_peer_that_joins_a_swarm_gets_the_state(tmp_path, shape, mode):
    usual = {"run__model": model_of(tmp_path, shape), "trainer__optimizer": "adamw8bit", "averager__compress": "int8"}
    swarm = Swarm(tmp_path, **usual | mode | ENDLESS | PATIENT)
    founder = swarm.add().start()
    founder.wait_for_step(3)
    late = swarm.add(trainer__kernels="sse2").start()
    step = meet(founder, late)
    founder.wait_for_step(step + 6), late.wait_for_step(step + 6)
    assert_agree(founder, late)


def test_a_killed_trainer_changes_no_bit(tmp_path):
    run = run_of(tmp_path, "killed", "odd", run__steps=1000000).start().wait_for_step(5)
    os.kill(run.pids()["trainer.0"], signal.SIGKILL)
    run.wait_for_step(run.last_step() + 5).process.send_signal(signal.SIGTERM)
    run.end(75)
    steps = f"run.steps={run.last_step() + 1}"
    unbroken = run_of(tmp_path, "unbroken", "odd", checkpointer__every=None).run(steps)
    assert run.run(steps).weights_hash() == unbroken.weights_hash()


@pytest.mark.long
def test_it_ends_within_a_percent_of_adamw_on_shakespeare(tmp_path):
    data, losses = shared_file("text/tinyshakespeare.txt"), {}
    for optimizer in ("adamw", "adamw8bit"):
        run = Run(tmp_path, optimizer)
        run.manifest = ROOT / "pipelines/pretrain.pipe"
        keys = [f"trainer.optimizer={optimizer}", "trainer.eval_every=never", "trainer.threads=1"]
        losses[optimizer] = run.run(f"run.dir={run.folder}", f"loader.data={data}", *keys).records("eval")[-1]["loss"]
    assert losses["adamw8bit"] != losses["adamw"] and losses["adamw8bit"] == pytest.approx(losses["adamw"], rel=0.01)
