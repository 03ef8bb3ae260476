"""What a run gets for the keys that it leaves unset."""

import json
import math
import re

import pytest

from family_case import ENCODER_CASES
from harness import ROOT, TINY_LLAMA, Run, write_json, write_records
from peers import PATIENT, Swarm
from resnets import resnet_run
from tuning_models import make_base

UNSET = dict.fromkeys(["run__steps", "run__epochs", "loader__batch", "trainer__lr", "trainer__eval_every"])
KEYS = ["batch", "epochs", "steps", "lr", "warmup", "eval_every"]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), TINY_LLAMA)


def counting(folder, rows, name="run", **settings):
    """Rows that count on from some number, which any run can learn."""
    records = [{"input_ids": [(row + at) % 8 for at in range(4)]} for row in range(rows)]
    data = write_records(folder / "rows.jsonl", records)
    return Run(folder, name, **UNSET | {"run__tokenizer": None, "loader__data": data} | settings)


def chosen(report):
    return [report.get(key) for key in KEYS]


@pytest.mark.parametrize(
    ("rows", "keys", "expected"),
    [
        (40, "trainer.tune=lora loader.split=90/10", [4, 6, 54, 1.5e-3, 6, "6"]),
        (40, "trainer.tune=lora", [4, 5, 50, 1.5e-3, 5, None]),
        (3, "trainer.tune=lora", [4, 10, 10, 1.5e-3, 1, None]),
        (500, "trainer.tune=lora trainer.lora_alpha=64", [8, 1, 63, 7.5e-4, 7, None]),
        (4000, "trainer.tune=lora loader.split=90/10", [16, 1, 225, 1e-3, 23, "50"]),
        (40, "trainer.tune=lora loader.batch=20 trainer.schedule=constant", [20, 10, 20, 1.5e-3, 0, None]),
        (40, "run.steps=100000 loader.split=90/10", [4, None, 100000, 1e-4, 2000, "1000"]),
        (40, "trainer.optimizer=sgd", [4, 5, 50, 1e-2, 5, None]),
        (40, "trainer.tune=prompt", [4, 20, 200, 0.3, 20, None]),
        (40, "trainer.tune=deep_prompt", [4, 20, 200, 1e-2, 20, None]),
        (40, "run.model=tiny/config.json", [4, 10, 100, 3e-3, 10, None]),
        (40, "loader.data=synthetic loader.rows=40", [16, 1, 3, 1e-4, 1, None]),
        (40, "run.epochs=2 trainer.lr=0.5 trainer.warmup=50%", [4, 2, 20, 0.5, 10, None]),
    ],
)
def test_they_follow_the_tuning_and_the_data(tmp_path, monkeypatch, base, rows, keys, expected):
    monkeypatch.chdir(tmp_path)
    report = counting(tmp_path, rows, run__model=base).check(*keys.split())
    assert chosen(report) == expected
    assert (report["valid_rows"] > 0) == ("split" in keys)


def test_they_follow_the_width_and_the_task(tmp_path, base):
    wide = write_json(tmp_path / "wide.json", {**TINY_LLAMA, "hidden_size": 4096})
    run = counting(tmp_path, 40, run__model=wide, run__steps=1000)
    assert [run.check(f"trainer.tune={tune}")["lr"] for tune in ("full", "lora")] == [1.2e-4, 2.4e-4]
    reviews = {"run__model": base, "run__task": "classify", "loader__data": ROOT / "share/tuning/reviews.tsv"}
    classifier = Run(tmp_path, **UNSET | reviews, trainer__tune="lora")
    assert chosen(classifier.check()) == [4, 10, 120, 1e-3, 12, None]
    assert chosen(resnet_run(tmp_path, **UNSET).check()) == [16, 30, 30, 1e-3, 3, None]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """Its width times its layers is 6,144."""
    config = ENCODER_CASES["bert"].config | {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 24}
    folder = tmp_path_factory.mktemp("encoder")
    run = ENCODER_CASES["bert"].run(folder, model=write_json(folder / "config.json", config), run__steps=1)
    return run.run().folder / "final"


@pytest.mark.parametrize(
    ("rows", "tune", "expected"),
    [
        (24, "full", [8, 20, 60, 7.5e-5, 6, None]),
        (96, "full", [8, 10, 120, 7.5e-5, 12, None]),
        (3200, "full", [32, 5, 500, 7.5e-5, 50, None]),
        (3200, "lora", [32, 5, 500, 7.5e-4, 50, None]),
        (80000, "full", [32, 2, 5000, 7.5e-5, 100, None]),
    ],
)
def test_those_of_a_trained_encoder(tmp_path, encoder, rows, tune, expected):
    data = write_records(tmp_path / "rows.jsonl", [{"input_ids": [1, 2], "label": row % 3} for row in range(rows)])
    run = Run(tmp_path, **UNSET, run__model=encoder, run__tokenizer=None, loader__data=data, trainer__tune=tune)
    assert chosen(run.check()) == expected


def test_they_do_not_follow_the_layout(tmp_path):
    run = counting(tmp_path, 500, loader__split="90/10")
    layout = ["trainer.replicas=3", "trainer.zero=3", "trainer.threads=2", "loader.micro_batch=1", "loader.workers=3"]
    assert chosen(run.check(*layout, "trainer.precision=bf16", "trainer.device_memory=1G")) == chosen(run.check())


def test_they_teach_are_printed_and_stay(tmp_path):
    run = counting(tmp_path, 40, loader__split="90/10", checkpointer__every=45).run()
    assert "epochs = 10, batch = 4, lr = 0.003, warmup = 9, eval_every = 9" in run.output.stdout
    losses = {record["step"]: record["loss"] for record in run.records("eval")}
    assert list(losses) == list(range(0, 91, 9)) and losses[90] < losses[0] / 5
    assert run.series("lr")[:9] == pytest.approx([3e-3 * step / 9 for step in range(1, 10)])
    # Its checkpoint has trained weights, for which the defaults are others.
    branch = counting(tmp_path, 40, "branch", loader__split="90/10", run__model=None, run__from=run.checkpoint(45))
    assert branch.run("run.steps=90").weights_hash() == run.weights_hash()
    assert chosen(run.check("run.steps=5000")) == [4, None, 5000, 3e-3, 9, "9"]


def test_no_shipped_manifest_shares_its_folder_with_another_or_the_readme():
    folders = [re.search(r"^dir *= (\S+)", path.read_text(), re.M)[1] for path in ROOT.glob("pipelines/*.pipe")]
    folders.append("runs/" + re.search(r"gradpipe run (\w+)\.pipe", (ROOT / "README.md").read_text())[1])
    assert len(set(folders)) == len(folders) > 10


# ---- DiLoCo ----

DILOCO = {"averager__mode": "diloco", "averager__local_steps": 5}


def test_a_lone_diloco_peer_trains_as_it_would_by_itself(tmp_path):
    alone, peer = Run(tmp_path, "alone", run__steps=20).run(), Run(tmp_path, run__steps=20, **DILOCO).run()
    assert peer.series("loss") == pytest.approx(alone.series("loss"), rel=1e-5)
    assert "outer_lr = 1\nouter_momentum = 0\n" in (peer.folder / "run.pipe").read_text()


@pytest.mark.long
@pytest.mark.parametrize(("rounds", "local_steps"), [(20, 20), (200, 5)])
def test_four_diloco_peers_end_no_worse_than_one_alone(tmp_path, rounds, local_steps):
    settings = {"run__steps": rounds * local_steps, "trainer__lr": None, "loader__split": "95/5"}
    alone = Run(tmp_path, "alone", **settings).run()
    swarm = Swarm(tmp_path, **settings | DILOCO | PATIENT | {"averager__local_steps": local_steps})
    together, by_itself = (run.records("eval")[-1]["loss"] for run in (swarm.run({}, {}, {}, {})[0], alone))
    print(json.dumps({"together": together, "alone": by_itself}))
    assert together <= by_itself < math.log(257)
