"""The memory plan that picks itself, and the savings for long rows. test_families.py has them for every family."""

import os
import re
import shutil
import signal
from pathlib import Path

import pytest

from cases import TOLERANCE
from harness import TINY_LLAMA, Run, assert_same_run, gradpipe, refused, write_json
from tuning_models import FAMILIES, answer, make_base, tuning
from vision_models import VIT, vit_run

UNTIED = TINY_LLAMA | {"tie_word_embeddings": False, "attention_dropout": 0.1}
WIDE_MLP = UNTIED | {"intermediate_size": 512, "num_hidden_layers": 4, "max_position_embeddings": 256}


def keys(layout):
    return [key if "." in key.partition("=")[0] else f"trainer.{key}" for key in layout.split()]


def resolved(run):
    text = (run.folder / "run.pipe").read_text()
    return dict(re.findall(r"^((?:recompute|chunk|offload)\w*) *= *(\S+)", text, re.M))


def long_run(base, name="run", **settings):
    usual = {"run__model": write_json(base / "wide.json", WIDE_MLP), "run__steps": 2, "trainer__tune": "lora"}
    usual |= {"loader__batch": 1, "loader__seq_len": 256, "trainer__lora_dropout": 0.1}
    return Run(base, name, **usual | settings)


def needs(run, layout):
    return run.check(*keys(f"recompute=false offload=none {layout}"))["device_bytes"]


# ---- The savings ----


@pytest.mark.parametrize(
    ("family", "kind", "layout"),
    [
        ("gpt2", "full", "chunk_tokens=5"),
        ("gpt2", "lora", "chunk_tokens=7 recompute=true recompute_layers=1 tensor_parallel=2"),
        ("bloom", "deep_prompt", "chunk_tokens=1 recompute=true offload_inputs=2 replicas=2 zero=2"),
    ],
)
def test_chunks_keep_the_gradient_and_the_dropout_masks(tmp_path, family, kind, layout):
    model = write_json(tmp_path / "config.json", FAMILIES[family] | {"initializer_range": 0.15})
    settings = {"run__steps": 3, "trainer__optimizer": "sgd", "trainer__lr": 0.2, "trainer__inspect_every": 3}
    plain, run = (tuning(tmp_path, model, kind, name, **settings) for name in ("plain", "run"))
    (want,), (have,) = plain.run().records("inspect"), run.run(*keys(layout)).records("inspect")
    for ours, theirs in zip(have["tensors"], want["tensors"], strict=True):
        assert ours.get("grad_std", 0) == pytest.approx(theirs.get("grad_std", 0), rel=TOLERANCE, abs=1e-8)
    for field in ("loss", "grad_norm"):
        assert run.series(field) == pytest.approx(plain.series(field), rel=TOLERANCE)


@pytest.mark.parametrize(
    ("stored", "layout"),
    [
        (None, "precision=bf16"),
        ("bf16", "replicas=2"),
        ("fp32", "precision=fp16 tensor_parallel=2"),
        pytest.param("bf16", "replicas=3 zero=3", marks=pytest.mark.long),
    ],
)
def test_where_inputs_and_the_embedding_wait_changes_no_bit(tmp_path, stored, layout):
    base = make_base(tmp_path / "base", UNTIED, stored) if stored else write_json(tmp_path / "config.json", UNTIED)
    settings = {"run__steps": 3, "loader__split": "80/20", "run__tokenizer": "bytes"}
    settings |= {"trainer__sample_prompts": "a | bcd", "trainer__sample_tokens": 4}
    plain = tuning(tmp_path, base, name="plain", **settings).run(*keys(layout))
    for home in ("host", "files"):
        run = tuning(tmp_path, base, name=home, **settings)
        run.run(*keys(f"{layout} offload_embedding={home} recompute=true offload_inputs=2"))
        assert_same_run(run, plain)
        assert run.series("device_bytes")[0] < plain.series("device_bytes")[0]
        assert (
            [each["answer"] for each in run.records("sample")]
            == [each["answer"] for each in plain.records("sample")]
            != []
        )
    reports = [answer("eval", plain.folder, f"trainer.offload_embedding={home}") for home in ("none", "files")]
    assert reports[0]["loss"] == reports[1]["loss"]


@pytest.mark.long
@pytest.mark.parametrize("is_random", [False, True])
@pytest.mark.parametrize(
    "adapter",
    [
        {"run__add_tokens": "<|end|>, a"},
        {"trainer__quantize": "nf4"},
    ],
    ids=["tokens", "nf4"],
)
def test_an_embedding_off_the_device_can_be_adapted(tmp_path, adapter, is_random):
    base = write_json(tmp_path / "config.json", UNTIED) if is_random else make_base(tmp_path / "base", UNTIED)
    settings = adapter | {"run__tokenizer": "bytes", "run__steps": 3}
    plain = tuning(tmp_path, base, name="none", **settings).run()
    valid = f"loader.valid={tmp_path / 'rows.jsonl'}"
    for home in ("host", "files"):
        key = f"trainer.offload_embedding={home}"
        assert_same_run(tuning(tmp_path, base, name=home, **settings).run(key), plain)
        assert answer("eval", plain.folder, valid, key)["loss"] == answer("eval", plain.folder, valid)["loss"]


def test_a_base_that_changes_under_an_unloaded_embedding_is_not_trained_on(tmp_path):
    """A run would take its own copy of another run's weights."""
    base = shutil.copytree(
        make_base(tmp_path / "base", UNTIED), tmp_path / "model", ignore=lambda *_: ["gradpipe.json"]
    )
    run = tuning(tmp_path, base, run__steps=10**6, trainer__offload_embedding="files")
    run.start().wait_for_step(1)
    with open(base / "model.safetensors", "r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(bytes(4))
    assert "run.model" in run.end(2) and "model.safetensors has changed" in run.records("restart")[0]["cause"]


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("recompute_layers=1", ["trainer.recompute_layers", "recompute = true"]),
        ("recompute=false offload_inputs=1", ["trainer.offload_inputs", "recomputed"]),
        ("offload_embedding=host", ["trainer.offload_embedding", "frozen"]),
        ("offload_embedding=files tune=lora", ["trainer.offload_embedding", "tied"]),
        ("chunk_tokens=-1", ["trainer.chunk_tokens"]),
    ],
)
def test_a_saving_that_cannot_apply_is_refused(tmp_path, layout, words):
    refused("check", Run(tmp_path).manifest, *keys(layout), naming=words)


# ---- The choice ----


def test_each_saving_is_taken_only_as_far_as_it_is_needed(tmp_path):
    run = long_run(tmp_path, trainer__offload="auto")
    assert "plan" not in run.check(f"trainer.device_memory={needs(run, '')}")
    for layout, line in [
        ("offload_embedding=files", "the embedding not loaded"),
        ("recompute=true recompute_layers=2", "2 of 4 layers recomputed"),
        ("recompute=true chunk_tokens=128", "chunks of 128 tokens"),
        ("recompute=true chunk_tokens=64 offload_embedding=files offload_inputs=2", "inputs of 2 of 4 layers"),
    ]:
        plan = run.check(f"trainer.device_memory={needs(run, layout)}")
        assert line in plan["plan"] and plan["offload"] == "none" and plan["spare_bytes"] >= 0
        assert ("chunk_tokens" in plan, "offload_inputs" in plan) == ("chunk" in layout, "inputs" in layout)


def test_turning_the_two_keys_off_turns_all_savings_off(tmp_path):
    run = long_run(tmp_path, trainer__recompute="false", trainer__offload="none")
    limit = f"trainer.device_memory={needs(run, '') - 1}"
    assert "that is with" not in refused("check", run.manifest, limit, naming=["trainer.recompute=true"])


@pytest.mark.parametrize("written", [None, "auto"])
def test_a_plan_is_said_and_outlives_a_kill_and_a_resume_with_more_room(tmp_path, written):
    settings = {"trainer__recompute": written, "trainer__offload": written, "trainer__schedule": "constant"}
    run, unbroken = (long_run(tmp_path, name, **settings) for name in ("run", "unbroken"))
    limit = f"trainer.device_memory={needs(run, 'recompute=true chunk_tokens=64')}"
    run.start(limit, "run.steps=1000000").wait_for_step(1)
    chosen = resolved(run)
    os.kill(run.pids()["trainer.0"], signal.SIGKILL)
    run.wait_for_step(run.last_step() + 2).process.send_signal(signal.SIGTERM)
    run.end(75)
    steps = f"run.steps={run.last_step() + 2}"
    run.run("trainer.device_memory=", steps)
    assert resolved(run) == chosen and (chosen["recompute"], chosen["chunk_tokens"]) == ("true", "64")
    assert_same_run(run, unbroken.run(limit, steps))
    assert re.search(r"^ *to save memory: .* recomputed, chunks of 64 tokens", unbroken.output.stdout, re.M)
    assert "plan" not in run.check("trainer.recompute=", "run.steps=1000000")


def test_a_resume_with_less_room_keeps_its_bits_if_it_can_and_else_says_so(tmp_path):
    run, unbroken = (long_run(tmp_path, name, trainer__schedule="constant") for name in ("run", "unbroken"))
    recomputed, chunked = (needs(run, f"recompute=true chunk_tokens={tokens}") for tokens in (0, 64))
    run.run().run("run.steps=4", f"trainer.device_memory={recomputed}")
    assert resolved(run)["recompute"] == "true" and run.weights_hash() == unbroken.run("run.steps=4").weights_hash()
    assert "bit for bit" in gradpipe("check", run.manifest, "run.steps=5", f"trainer.device_memory={chunked}").stderr


def test_replicas_take_an_offload_that_they_were_not_started_for(tmp_path):
    plain, run = (Run(tmp_path, name, trainer__replicas=2, loader__micro_batch=1) for name in ("plain", "run"))
    limit = f"trainer.device_memory={needs(run, 'offload=optimizer')}"
    assert "offload" not in refused("run", run.manifest, limit, naming=["it fits with"])  # it saves a CPU nothing
    run.run(limit, "trainer.offload=auto")
    assert resolved(run)["offload"] == "optimizer"
    assert run.series("grad_norm") == pytest.approx(plain.run().series("grad_norm"), rel=TOLERANCE)


def test_a_cpu_plans_for_the_machines_memory_and_counts_every_replica(tmp_path):
    """Only `check` runs, so none of it is taken."""
    model = write_json(tmp_path / "config.json", WIDE_MLP | {"num_hidden_layers": 64, "max_position_embeddings": 2**17})
    run = Run(tmp_path, run__model=model, loader__data="synthetic", loader__batch=2**16, loader__seq_len=64)
    warning = gradpipe("check", run.manifest, "loader.micro_batch=65536", "trainer.recompute=false").stderr
    number, unit = re.search(r"this machine has ([\d.]+) (.)iB", warning).groups()
    total = float(number) * 1024 ** (" KMGT".index(unit))
    rows = f"loader.micro_batch={int(0.6 * total / run.check('loader.micro_batch=256')['host_bytes'] * 256)}"
    one, two = run.check(rows), run.check(rows, "trainer.replicas=2")
    assert "plan" not in one and 0 < two["recompute_layers"] < 32 and two["offload"] == "none"
    assert 0.85 * total < two["host_bytes"] < 0.92 * total


@pytest.mark.parametrize(
    ("tune", "enough", "remedy"),
    [
        ("lora", "quantize=nf4", "trainer.quantize=nf4"),
        ("full", "optimizer=adamw8bit", "trainer.optimizer=adamw8bit"),
        ("full", "tune=lora quantize=nf4", "trainer.tune=lora trainer.quantize=nf4"),
    ],
)
def test_what_changes_the_maths_is_offered_and_never_taken(tmp_path, tune, enough, remedy):
    model = write_json(tmp_path / "config.json", WIDE_MLP | {"hidden_size": 256})
    run = Run(tmp_path, run__model=model, trainer__tune=tune, loader__batch=1)
    limit = f"trainer.device_memory={needs(run, enough)}"
    remedies = refused("run", run.manifest, limit, naming=["all layers recomputed"]).split("it fits with ")[1]
    assert remedy in remedies.split(", or ") and not run.records()
    assert all(run.check(limit, *each.partition(" (")[0].split())["fits"] for each in remedies.split(", or "))


def test_shorter_rows_are_offered_with_their_cost(tmp_path):
    model = write_json(tmp_path / "config.json", TINY_LLAMA | {"max_position_embeddings": 2000})
    run = Run(tmp_path, run__model=model, loader__data="synthetic", loader__batch=1, loader__seq_len=2000)
    limit = f"trainer.device_memory={needs(run, 'recompute=true') // 3}"
    refused(
        "check", run.manifest, limit, *keys("recompute=false"), naming=["too_long=skip (which leaves out every longer"]
    )


def test_four_bits_are_offered_for_a_vit(tmp_path):
    run = vit_run(tmp_path, config=VIT | {"hidden_size": 256, "intermediate_size": 2048}, trainer__tune="lora")
    limit = f"trainer.device_memory={needs(run, 'quantize=nf4')}"
    refused("check", run.manifest, limit, naming=["trainer.quantize=nf4"])


@pytest.mark.parametrize(("tokens", "memory"), [(4096, "7.5G"), (100_000, "23G")])
def test_qlora_on_eight_billion_parameters_fits_a_small_gpu(tmp_path, tokens, memory):
    settings = {"run__model": "share:models/llama-8b/config.json", "run__tokenizer": None, "run__device": "cuda"}
    settings |= {"loader__data": "synthetic", "loader__seq_len": tokens, "trainer__device_memory": memory}
    plan = Run(tmp_path, trainer__tune="lora", trainer__lora_r=32, trainer__quantize="nf4", **settings).check()
    assert (plan["parameters"] - plan["trainable"], plan["trainable"]) == (8_030_261_248, 83_886_080)
    assert plan["fits"] and plan["longest_row"] == tokens
    assert plan["offload"] != "all"  # so no weight travels in every pass


# ---- The plan against what is measured ----


def proportional_bytes(pid):
    return 1024 * int(re.search(r"^Pss: *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)[1])


@pytest.mark.skipif("sanitized" in os.environ.get("GRADPIPE_BIN", ""), reason="the sanitizers have memory of their own")
@pytest.mark.parametrize(
    "layout",
    [
        "recompute=true chunk_tokens=128 offload_embedding=files",
        pytest.param("recompute=false", marks=pytest.mark.long),
        pytest.param("replicas=2 recompute=true offload_inputs=2 offload_embedding=host", marks=pytest.mark.long),
    ],
)
def test_the_plan_is_within_a_tenth_of_what_the_system_counts(tmp_path, layout):
    """For all of the run's processes. None gives memory back, so what they hold after a step is their peak."""
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "vocab_size": 32768, "max_position_embeddings": 512}
    model = write_json(tmp_path / "config.json", WIDE_MLP | sizes)
    settings = {"run__model": model, "run__tokenizer": None, "loader__data": "synthetic", "loader__seq_len": 256}
    run = long_run(tmp_path, loader__batch=1 + ("replicas" in layout), checkpointer__every="never", **settings)
    plan = run.check(*keys(layout))
    run.start("run.steps=100000", *keys(layout)).wait_for_step(1)
    counted = sum(map(proportional_bytes, [run.process.pid, *run.pids().values()]))
    assert plan["host_bytes"] == pytest.approx(counted, rel=0.1)
    assert plan["device_bytes"] == pytest.approx(max(run.series("device_bytes")), rel=0.01)
