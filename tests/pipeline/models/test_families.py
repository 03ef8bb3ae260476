"""Every case of tests/support/families, with each feature that is applied to a model from outside. tests/parity holds
the plain run to transformers, and these hold the others to the plain run."""

import os
import signal

import pytest

from cases import TOLERANCE
from family_case import ENCODER_CASES, FAMILY_CASES, each_case, is_first_of_its_family, never
from harness import assert_same_run, gradpipe, refused, write_json, write_records
from peers import PATIENT, SWARM, Swarm
from servers import make_key, new_endpoint, serve, through, wait_for
from tuning_models import answer

SHARDED = "replicas=2 zero=3 offload=all recompute=true chunk_tokens=24 offload_inputs=9"
LAYOUTS = ["tensor_parallel=2", "replicas=3 zero=2", "offload=optimizer", "recompute=true", "chunk_tokens=13", SHARDED]
LORA = {"trainer__tune": "lora", "trainer__lr": 0.5}


def lively(tmp_path, case):
    """A config whose random weights are large enough for every part of the model to matter."""
    inner = {"text_config": case.text_config | {"initializer_range": 0.15}} if "text_config" in case.config else {}
    return write_json(tmp_path / "lively/config.json", case.config | {"initializer_range": 0.15} | inner)


def assert_like(run, plain, tolerance=TOLERANCE):
    assert run.series("targets") == plain.series("targets")
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(plain.series(field), rel=tolerance)


def try_layouts(tmp_path, case, layouts, **settings):
    model = lively(tmp_path, case)
    plain = case.run(tmp_path, "plain", model, **settings).run()
    assert max(plain.series("device_bytes")) == pytest.approx(plain.check()["device_bytes"], rel=0.01)
    for number, layout in enumerate(layouts):
        run = case.run(tmp_path, f"run{number}", model, loader__micro_batch=2, **settings)
        keys = [f"trainer.{key}" for key in layout.split()]
        if "tensor_parallel" in layout and "tensor_parallel" in case.refuses:
            refused("check", run.manifest, *keys, naming=case.refuses["tensor_parallel"])
        else:
            assert_like(run.run(*keys), plain)


@each_case(is_first_of_its_family)
@pytest.mark.one_in(2)
def test_all_layouts_at_once_and_the_plan(tmp_path, name):
    case = FAMILY_CASES[name]
    try_layouts(tmp_path, case, [SHARDED + " tensor_parallel=2" * ("tensor_parallel" not in case.refuses)])


@each_case(never)
@pytest.mark.parametrize("tuning", [{}, LORA], ids=["full", "lora"])
def test_each_layout(tmp_path, name, tuning):
    try_layouts(tmp_path, FAMILY_CASES[name], LAYOUTS, **tuning)


@each_case(lambda name, case: is_first_of_its_family(name, case) and case.config["model_type"] == "gemma4_text")
def test_lora_takes_all_savings_for_long_rows(tmp_path, name):
    case = FAMILY_CASES[name]
    plain, run = (case.run(tmp_path, each, lively(tmp_path, case), **LORA) for each in ("plain", "run"))
    keys = [
        "trainer.recompute=true",
        "trainer.recompute_layers=2",
        "trainer.offload_inputs=1",
        "trainer.chunk_tokens=13",
    ]
    if case.text_config.get("hidden_size_per_layer_input") or not case.config.get("tie_word_embeddings", True):
        keys.append("trainer.offload_embedding=files")
    assert_like(run.run(*keys), plain.run())


@each_case(never)
def test_threads_and_recomputation_change_no_bit(tmp_path, name):
    case = FAMILY_CASES[name]
    one, other = (case.run(tmp_path, each, lively(tmp_path, case), trainer__precision="bf16") for each in "ab")
    assert_same_run(other.run("trainer.threads=3", "trainer.recompute=true"), one.run())


@each_case(never)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_follow_the_fp32_curve(tmp_path, name, precision):
    plain, run = (FAMILY_CASES[name].run(tmp_path, each) for each in ("plain", "run"))
    scale = ["trainer.loss_scale=128"] * (precision == "fp16")
    assert_like(run.run(f"trainer.precision={precision}", *scale), plain.run(), 0.02)


@each_case(never)
def test_a_killed_run_ends_with_the_same_hash(tmp_path, name):
    endless = {"run__steps": 1000000, "checkpointer__every": 2, "trainer__optimizer": "adamw", "trainer__lr": 1e-3}
    run, unbroken = (FAMILY_CASES[name].run(tmp_path, each, **endless) for each in ("run", "unbroken"))
    run.start().wait_for_step(3)
    os.kill(run.pids()["trainer.0"], signal.SIGKILL)
    wait_for(run, lambda: len(run.records("start")) > 1, "the rollback")
    run.ctl("stop")
    run.end(75)
    steps = f"run.steps={run.last_step() + 2}"
    assert_same_run(run.run(steps), unbroken.run(steps))


@each_case(never)
def test_the_peers_of_a_swarm_agree(tmp_path, name):
    case = FAMILY_CASES[name]
    model, labelled = lively(tmp_path, case), write_records(tmp_path / "labelled.jsonl", sum(case.steps(), []))
    data = {"loader__data": labelled, "loader__seq_len": 70} if name in ENCODER_CASES else {}
    peers = Swarm(tmp_path, **SWARM | PATIENT | data, run__model=model, run__steps=3).run(
        {}, {"trainer__kernels": "sse2"}
    )
    assert peers[0].series("peers") == [2] * 3 and len(set(peers[0].series("weights_hash"))) == 3


@each_case(never)
def test_through_block_servers(tmp_path, name):
    case = FAMILY_CASES[name]
    model, layers = lively(tmp_path, case), case.text_config.get("num_hidden_layers") or case.config["n_layers"]
    settings = {"trainer__tune": "deep_prompt", "trainer__prompt_len": 3, "loader__pack": False}
    local, run = (case.run(tmp_path, each, model, **settings) for each in ("local", "run"))
    if "remote" in case.refuses:
        keys = [f"run.key={make_key(tmp_path / 'key')}", f"trainer.remote={new_endpoint()}"]
        refused("check", run.manifest, *keys, naming=case.refuses["remote"])
    else:
        assert_like(run.run(*through(serve(tmp_path, model, "0:1", f"1:{layers}")[0])), local.run())


@each_case(never)
def test_a_classifier_learns_and_its_export_predicts(tmp_path, name):
    case, labels = FAMILY_CASES[name], {"a bad day": "no", "so it goes": "yes"}
    records = [{"text": text, "label": label} for text, label in labels.items()] * 6
    settings = {"run__task": "classify", "run__steps": 20, "trainer__optimizer": "adamw", "trainer__lr": 3e-3}
    run = case.run(tmp_path, records=records, **settings)
    if "classify" in case.refuses:
        refused("check", run.manifest, naming=case.refuses["classify"])
    else:
        gradpipe("export", run.run().folder, tmp_path / "export")
        assert {text: answer("predict", tmp_path / "export", "--text", text)["label"] for text in labels} == labels
