"""A swarm of a GPU and a CPU."""

import pytest

from harness import TINY_LLAMA, write_json
from peers import DILOCO, PATIENT, SWARM, Swarm, assert_agree

LEAST_LLAMA = TINY_LLAMA | {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("mode", "precision", "ahead"),
    [(SWARM | {"averager__target_batch": 2}, "fp32", "cuda"), (DILOCO | {"averager__local_steps": 1}, "bf16", "cpu")],
)
def test_a_gpu_and_a_cpu_keep_the_same_weights(tmp_path, mode, precision, ahead):
    """One has trained by itself, so the other takes its weights and moments."""
    model = write_json(tmp_path / "config.json", LEAST_LLAMA)
    small = {"run__model": model, "loader__batch": 1, "loader__seq_len": 4, "trainer__schedule": "constant"}
    devices = {"cuda": {"run__device": "cuda", "trainer__precision": precision}, "cpu": {"run__device": "cpu"}}
    swarm = Swarm(tmp_path, **mode | PATIENT | small, trainer__replicas=1, averager__compress="int8", run__steps=3)
    first = swarm.add(**devices.pop(ahead))
    first.start("run.steps=1").end()
    second = swarm.add(**devices.popitem()[1])
    for peer in [first.start("averager.min_peers=2"), second.start()]:
        peer.end()
    assert second.records("resync")[0]["step"] == 1 and list(second.hashes()) == [2, 3]
    assert first.weights_hash() == second.weights_hash() and all(peer.last_update()["own_rows"] for peer in swarm.peers)
    assert_agree(first, second)
