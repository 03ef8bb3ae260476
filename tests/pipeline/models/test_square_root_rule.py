"""trainer.base_batch: the same run as with the optimizer's settings worked out by hand."""

import math

import pytest

from harness import Run, refused

BETAS = (0.875, 0.96875)  # exact in binary, so that both sides work with the same bits


@pytest.mark.parametrize(("batch", "base_batch"), [(8, 2), (2, 8), (6, 4)])
def test_it_scales_the_rate_epsilon_and_betas(tmp_path, batch, base_batch):
    k = batch / base_batch
    run = Run(tmp_path, "ruled", loader__batch=batch, trainer__eps=1e-3, trainer__betas=f"{BETAS[0]},{BETAS[1]}")
    run.run(f"trainer.base_batch={base_batch}", "trainer.replicas=2")
    scaled = {
        "trainer__lr": 0.01 * math.sqrt(k),
        "trainer__eps": 1e-3 / math.sqrt(k),
        "trainer__betas": ",".join(str(1 - k * (1 - beta)) for beta in BETAS),
    }
    by_hand = Run(tmp_path, "by-hand", loader__batch=batch, **scaled).run("trainer.replicas=2")
    assert run.series("lr") == by_hand.series("lr")
    assert run.weights_hash() == by_hand.weights_hash()


def test_at_the_base_batch_it_changes_nothing(tmp_path):
    plain, ruled = (Run(tmp_path, name, trainer__betas="0,0.9") for name in ("plain", "ruled"))
    assert ruled.run("trainer.base_batch=4").weights_hash() == plain.run().weights_hash()


def test_sgd_has_only_its_rate_scaled(tmp_path):
    settings = {"loader__batch": 16, "trainer__optimizer": "sgd", "trainer__momentum": 0.9}
    ruled = Run(tmp_path, "ruled", trainer__base_batch=1, **settings).run()
    assert ruled.weights_hash() == Run(tmp_path, "by-hand", trainer__lr=0.04, **settings).run().weights_hash()
    assert not ruled.records("warning")


@pytest.mark.parametrize(
    ("betas", "batch", "words"),
    [
        ("0.9,0.95", 20, ["10 times 2", "beta 0.9 to 0,", "at most 19"]),
        ("0.9,0.95", 64, ["beta 0.9 to -2.2,", "at most 19"]),
        ("0.99,0.95", 39, ["beta 0.95 to 0.025,", "at most 38"]),
    ],
)
def test_a_beta_that_would_vanish_is_refused(tmp_path, betas, batch, words):
    run = Run(tmp_path, loader__batch=batch, trainer__base_batch=2, trainer__betas=betas, run__steps=1)
    for command in ("run", "check"):
        refused(command, run.manifest, naming=["trainer.base_batch", "0.05", *words])
    run.run(f"loader.batch={words[-1].split()[-1]}")


def test_a_resumed_run_keeps_its_rule(tmp_path):
    run = Run(tmp_path, trainer__base_batch=1, trainer__schedule="constant").run("run.steps=3")
    refused("run", run.manifest, "trainer.base_batch=2", naming=["trainer.base_batch", "cannot resume"])
    unbroken = Run(tmp_path, "unbroken", trainer__base_batch=1, trainer__schedule="constant").run()
    assert run.run().weights_hash() == unbroken.weights_hash()
