"""A seeded property: each step trains on the same rows under any layout, also when that changes at a resume."""

import random

import pytest

from harness import Run, write_records


def random_layout(draw):
    replicas = draw.randint(1, 3)
    return [
        f"trainer.replicas={replicas}",
        f"trainer.tensor_parallel={draw.randint(1, 2)}",
        f"trainer.zero={draw.randrange(4) if replicas > 1 else 0}",
        f"loader.micro_batch={draw.randint(1, 3)}",
    ]


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 12))])
def test_each_step_has_the_same_rows_under_any_layout(tmp_path, seed):
    """With frozen weights a step's loss and count of targets are a signature of its rows."""
    draw = random.Random(seed)
    records = [{"input_ids": draw.choices(range(256), k=draw.randint(2, 16))} for _ in range(draw.randint(20, 30))]
    settings = {
        "run__seed": seed,
        "run__steps": 12,
        "loader__data": write_records(tmp_path / "data.jsonl", records),
        "loader__batch": draw.randint(3, 7),
        "loader__pack": draw.choice(["true", "false"]),
        "loader__drop_last": draw.choice(["true", "false"]),
        "trainer__lr": 0,
        "trainer__schedule": "constant",
    }
    alone = Run(tmp_path, "alone", **settings).run()
    spread = Run(tmp_path, **settings).run(f"run.steps={draw.randint(1, 8)}", *random_layout(draw))
    spread.run(*random_layout(draw))
    assert len(spread.records("start")) == 2 and alone.series("epoch")[-1] > 1
    assert spread.series("targets") == alone.series("targets")
    assert spread.series("loss") == pytest.approx(alone.series("loss"), abs=5e-6)
    assert spread.weights_hash() == alone.weights_hash()
