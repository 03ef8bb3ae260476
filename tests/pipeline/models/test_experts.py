"""Mixtures of experts: their options, their records and their files. tests/parity holds their maths to transformers."""

import json

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from family_case import FAMILY_CASES
from harness import (
    Run,
    assert_same_run,
    gradpipe,
    read_safetensors,
    refused,
    write_json,
    write_safetensors,
)
from peers import ENDLESS, SWARM, Swarm
from raw_tensors import read_raw, write_raw
from servers import make_key, new_endpoint

CASE = FAMILY_CASES["qwen3_moe"]


def resolved(run, key):
    lines = (run.folder / "run.pipe").read_text().splitlines()
    return next(line.partition("=")[2].strip() for line in lines if line.partition("=")[0].strip() == key)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    settings = {"run__steps": 11, "logger__tensorboard": "true", "checkpointer__every": 10, "checkpointer__keep": "all"}
    return CASE.run(tmp_path_factory.mktemp("experts"), **settings).run()


def test_only_random_weights_are_balanced_by_default_and_a_branch_goes_on_so(tmp_path, trained):
    assert float(resolved(trained, "router_balance")) == CASE.config["router_aux_loss_coef"]
    tuned = CASE.run(tmp_path, "tuned", trained.folder / "final", run__steps=1).run()
    assert resolved(tuned, "router_balance") == "0"
    branch = CASE.run(tmp_path, "branch", run__model=None, run__from=trained.checkpoint(10), run__steps=11).run()
    assert branch.weights_hash() == trained.weights_hash()
    plain = CASE.run(tmp_path, "plain", trainer__router_balance=0, run__steps=1).run()
    assert plain.series("loss")[0] == trained.series("loss")[0]
    assert plain.series("grad_norm")[0] != trained.series("grad_norm")[0]


def test_no_layout_changes_the_balancing_loss_or_the_load(tmp_path, trained):
    layout = ["trainer.replicas=2", "trainer.tensor_parallel=2", "trainer.recompute=true", "loader.micro_batch=1"]
    run = CASE.run(tmp_path, run__steps=2).run(*layout)
    for field in ("balance_loss", "peak_expert_load", "idle_expert_share"):
        assert run.series(field) == pytest.approx(trained.series(field)[:2], rel=1e-5)
    assert run.records("experts")[0]["choices"] == trained.records("experts")[0]["choices"]


def test_the_load_is_in_the_records_the_report_and_tensorboard(trained):
    records = trained.records("experts")
    assert [(each["step"], each["layers"]) for each in records] == [(step, [0, 2]) for step in (1, 10, 11)]
    assert [sum(row) for row in records[0]["choices"]] == [3 * trained.series("tokens")[0]] * 2
    charts = EventAccumulator(str(trained.folder / "tensorboard"), {"histograms": 0}).Reload()
    for field in ("balance_loss", "peak_expert_load", "idle_expert_share"):
        assert [each.value for each in charts.Scalars(f"experts/{field}")] == pytest.approx(trained.series(field))
    drawn = [each.histogram_value.bucket for each in charts.Histograms("expert_load/layer_2")]
    assert drawn == [each["choices"][1] for each in records]
    gradpipe("report", trained.folder)
    page = (trained.folder / "report.html").read_text()
    assert "at step 11" in page and page.count("h1v1h-1z") == 2 * 7 and "Balancing loss" in page


def test_only_the_chosen_experts_count_as_active_and_as_work(tmp_path):
    """So it does the work of a dense model whose MLP is as wide as the chosen experts together, and its routers'."""
    config = FAMILY_CASES["mixtral"].config
    models = config, config | {"model_type": "mistral", "intermediate_size": 2 * config["intermediate_size"]}
    sparse, dense = (
        Run(tmp_path, f"run{n}", run__model=write_json(tmp_path / f"{n}/config.json", each))
        for n, each in enumerate(models)
    )
    routers = config["num_hidden_layers"] * 8 * config["hidden_size"]
    assert sparse.check()["parameters"] > sparse.check()["active_parameters"] == dense.check()["parameters"] + routers
    steps = [each.run("run.steps=1").records("step")[0] for each in (sparse, dense)]
    flops = [1e12 * step["tflops"] / step["tokens_per_second"] for step in steps]
    assert flops[0] == pytest.approx(flops[1] + 6 * routers, rel=0.01)


def test_an_expert_that_is_missing_or_misshapen_is_named(tmp_path, trained):
    folder, name = tmp_path / "model", "model.layers.2.mlp.experts.4.up_proj.weight"
    write_json(folder / "config.json", CASE.config)
    tensors = read_safetensors(trained.folder / "final/model.safetensors")
    shape, values = tensors.pop(name)
    for more in ({}, {name: (shape[::-1], values)}):
        write_safetensors(folder / "model.safetensors", tensors | more)
        refused("check", CASE.run(tmp_path, model=folder).manifest, naming=[name])


def test_experts_that_are_stored_in_both_ways_are_not_exported(tmp_path, trained):
    write_json(tmp_path / "model/config.json", CASE.config)
    fused, apart = (read_raw(each / "model.safetensors") for each in (trained.checkpoint(10), trained.folder / "final"))
    write_raw(tmp_path / "model/model.safetensors", fused | apart)
    refused(
        "export", tmp_path / "model", tmp_path / "out", naming=["experts.gate_up_proj twice", "experts.0.gate_proj"]
    )


def test_frozen_experts_are_not_rounded_to_the_type_of_the_other_matrices(tmp_path, trained):
    def cut_to_bf16(raw, filler):
        return b"".join(filler + raw[at + 2 : at + 4] for at in range(0, len(raw), 4))

    losses = []
    for kind, filler in (("BF16", b""), ("F32", b"\0\0")):
        tensors = read_raw(trained.checkpoint(10) / "model.safetensors")
        for name, (_, shape, raw) in tensors.items():
            if len(shape) == 2:
                tensors[name] = kind, shape, cut_to_bf16(raw, filler)
        base = write_json(tmp_path / kind / "config.json", CASE.config).parent
        write_raw(base / "model.safetensors", tensors)
        run = CASE.run(tmp_path, f"run-{kind}", base, trainer__tune="lora", run__steps=1).run()
        losses.append((run.series("loss"), run.series("grad_norm")))
    assert losses[0] == losses[1]


@pytest.mark.parametrize(
    ("name", "keys", "naming"),
    [
        ("mixtral", {"router_jitter_noise": 0.01}, ["router_jitter_noise"]),
        ("mixtral", {"num_experts_per_tok": 9}, ["num_experts_per_tok", "8 experts"]),
        ("qwen3_moe", {"num_local_experts": 5}, ["num_local_experts", "num_experts"]),
        ("qwen3_moe", {"mlp_only_layers": 1}, ["mlp_only_layers"]),
    ],
)
def test_a_config_that_is_not_built_is_refused(tmp_path, name, keys, naming):
    path = write_json(tmp_path / "config.json", FAMILY_CASES[name].config | keys)
    refused("check", Run(tmp_path, run__model=path).manifest, naming=naming)


def test_options_that_cannot_apply_are_refused(tmp_path):
    refused("check", Run(tmp_path, "dense").manifest, "trainer.router_balance=0.1", naming=["router_balance", "llama"])
    manifest, lora = CASE.run(tmp_path).manifest, "trainer.tune=lora"
    refused("check", manifest, lora, "trainer.lora_dropout=0.1", naming=["lora_dropout", "experts"])
    refused("check", manifest, lora, "trainer.lora_targets=up_proj", naming=["gate_proj", "both or neither"])
    refused("check", manifest, lora, "trainer.lora_targets=w1", naming=["`w1`", "experts.gate_up_proj"])
    remote = ["trainer.tune=prompt", f"run.key={make_key(tmp_path / 'key')}", f"trainer.remote={new_endpoint()}"]
    refused("check", manifest, *remote, "trainer.router_balance=0.1", naming=["router_balance", "trainer.remote"])
    odd = write_json(tmp_path / "odd/config.json", FAMILY_CASES["gpt_oss"].config | {"intermediate_size": 21})
    refused("check", manifest, f"run.model={odd}", "trainer.tensor_parallel=2", naming=["experts of width 21"])


@pytest.mark.long
def test_lora_on_experts_resumes_and_branches(tmp_path, trained):
    settings = {"trainer__tune": "lora", "trainer__optimizer": "adamw", "checkpointer__every": 1}
    for targets in (None, "all-linear"):
        unbroken, run, branch = (
            CASE.run(tmp_path, f"{name}-{targets}", trained.folder / "final", trainer__lora_targets=targets, **settings)
            for name in ("unbroken", "run", "branch")
        )
        run.run("run.steps=2")
        assert branch.run(f"run.from={run.checkpoint(2)}").weights_hash() == unbroken.run().weights_hash()
        assert_same_run(run.run(), unbroken)


@pytest.mark.long
def test_48_layers_of_128_experts_are_trained_saved_and_read_again(tmp_path):
    sizes = {"num_hidden_layers": 48, "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 4}
    model = write_json(tmp_path / "many/config.json", CASE.config | sizes | {"mlp_only_layers": []})
    run = Run(tmp_path, run__model=model, run__steps=2, trainer__replicas=2).run()
    with (run.folder / "final/model.safetensors").open("rb") as file:
        names = json.loads(file.read(int.from_bytes(file.read(8), "little")))
    assert sum(".experts." in name for name in names) == 48 * 128 * 3
    assert [len(row) for row in run.records("experts")[0]["choices"]] == [128] * 48
    again = Run(tmp_path, "again", run__model=run.folder / "final", run__steps=1, trainer__lr=1e-30).run()
    assert again.weights_hash() == run.weights_hash()


@pytest.mark.long
def test_a_swarm_records_the_load_and_its_peers_must_agree_on_the_balance(tmp_path):
    swarm = Swarm(tmp_path, **SWARM | ENDLESS, run__model=write_json(tmp_path / "moe/config.json", CASE.config))
    founder = swarm.add().start()
    founder.wait_for(lambda: founder.records("step"), "a step")
    assert "router_balance differs: it is 0.3 there" in swarm.add(trainer__router_balance=0.1).start().end(2)
    founder.ctl("stop")
    founder.end(75)
    step = founder.records("step")[0]
    assert step["balance_loss"] > 0 and step["peak_expert_load"] > 1
    assert sum(founder.records("experts")[0]["choices"][0]) == 3 * step["tokens"]
