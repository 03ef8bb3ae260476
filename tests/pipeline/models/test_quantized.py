"""A 4-bit base in whole runs. tests/parity/test_quantized.py has its values."""

import json
import os
import signal
import struct

import pytest

from harness import TINY_LLAMA, Run, gradpipe, refused, wait_until, write_json, write_records
from raw_tensors import read_raw, write_raw
from servers import serve, through, wait_for_warning
from tuning_models import answer, make_base, tuning

WIDE = TINY_LLAMA | {"hidden_size": 128, "intermediate_size": 384, "initializer_range": 0.1}
NF4 = {"trainer__quantize": "nf4"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("wide"), WIDE, "bf16")


def test_the_layers_take_just_over_four_bits_and_replicas_share_them(tmp_path, base):
    run = tuning(tmp_path, base, trainer__lora_r=1, loader__micro_batch=1, trainer__replicas=2)
    plain, quantized = run.check(), run.check("trainer.quantize=nf4")
    weights = 2 * 128 * (128 + 64 + 64 + 128 + 3 * 384)
    for field in ("device_bytes", "host_bytes"):  # a copy for each replica would double the host's saving
        assert plain[field] - quantized[field] == pytest.approx(weights * (16 - 4.14) / 8, rel=0.005)


def test_a_kill_changes_nothing_and_a_resume_keeps_the_base(tmp_path, base):
    settings = {"trainer__schedule": "constant", "trainer__replicas": 2, "checkpointer__every": 7}
    run = tuning(tmp_path, base, run__steps=10**6, **settings)
    run.start("trainer.quantize=nf4", "run.max_restarts=0")
    wait_until(lambda: run.records("checkpoint"), "a checkpoint")
    os.kill(run.pids()["trainer.0"], signal.SIGKILL)
    run.end(1)
    steps = run.series("step")[-1] + 5
    refused("run", run.manifest, "trainer.quantize=none", naming=["trainer.quantize", "nf4"])
    run.run(f"run.steps={steps}")
    unbroken = tuning(tmp_path, base, name="unbroken", run__steps=steps, **settings, **NF4).run()
    assert (run.series("loss"), run.weights_hash()) == (unbroken.series("loss"), unbroken.weights_hash())


def test_an_adapter_is_used_on_the_base_that_it_was_tuned_on(tmp_path, base):
    valid = write_records(tmp_path / "valid.jsonl", [{"input_ids": list(range(97, 105))[::-1]}])
    run = tuning(tmp_path, base, loader__valid=valid, **NF4).run()
    final, trained = run.folder / "final", run.records("eval")[-1]["loss"]

    def loss(model, *overrides):
        return answer("eval", model, f"loader.valid={valid}", *overrides)["loss"]

    on_floats = loss(final, "trainer.quantize=none")
    assert loss(run.folder) == loss(final) == trained != pytest.approx(on_floats, rel=1e-3)
    assert loss(base, "trainer.quantize=nf4") == run.records("eval")[0]["loss"]

    said = gradpipe("export", run.folder, tmp_path / "as-tuned", "--merge").stdout
    assert "quantized to nf4" in said and loss(tmp_path / "as-tuned") == pytest.approx(trained, rel=1e-5)
    said = gradpipe("export", run.folder, tmp_path / "on-floats", "--merge", "--base-quantize", "none").stdout
    assert "not quantized" in said and loss(tmp_path / "on-floats") == pytest.approx(on_floats, rel=1e-5)
    refused("export", run.folder, tmp_path / "no", "--base-quantize", "none", naming=["--merge"])

    def ids(model, *flags):
        return answer("generate", model, "--prompt", "abc", "--tokens", 40, "--temperature", 0, *flags)["ids"]

    assert ids(final) == ids(tmp_path / "as-tuned") != ids(final, "--quantize", "none") == ids(tmp_path / "on-floats")

    again = tuning(tmp_path, final, None, "again", loader__valid=valid, run__steps=1).run()
    branch = tuning(tmp_path, None, None, "branch", loader__valid=valid, run__from=run.folder, run__steps=7).run()
    assert again.records("eval")[0]["loss"] == trained
    for each in (again, branch):
        assert json.loads((each.folder / "final/gradpipe_adapter.json").read_text())["base_quantize"] == "nf4"


def test_servers_hold_their_layers_in_four_bits(tmp_path, base):
    servers = serve(tmp_path, base, "0:1", "1:2", server__quantize="nf4", server__max_tokens=64)
    local = tuning(tmp_path, base, "deep_prompt", "local", **NF4).run()
    remote = tuning(tmp_path, base, "deep_prompt", "remote", **NF4).run(*through(*servers), "trainer.remote_dtype=fp32")
    assert remote.series("grad_norm") == pytest.approx(local.series("grad_norm"), rel=1e-5)
    other = tuning(tmp_path, base, "deep_prompt", "other").start(*through(*servers))
    wait_for_warning(other, "in nf4", "quantize is none")
    other.process.terminate()
    other.process.wait()
    assert not other.series("loss")


@pytest.mark.parametrize(
    ("stated", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "gptq"),
        ({"quant_method": "awq"}, "awq"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}, "8 bits"),
    ],
)
def test_other_quantizations_are_refused_with_the_way_out(tmp_path, stated, named):
    run = tuning(tmp_path, write_json(tmp_path / "model/config.json", WIDE | {"quantization_config": stated}))
    refused("run", run.manifest, naming=[named, "16-bit model", "trainer.quantize = nf4"])


def test_only_frozen_weights_are_quantized(tmp_path):
    refused("run", Run(tmp_path, **NF4).manifest, naming=["trainer.quantize", "tune is full", "lora"])


def with_one_quantized(base, folder, **changes):
    """A copy whose first down_proj is stored as bitsandbytes would, with all weights 0."""
    name, count = "model.layers.0.mlp.down_proj.weight", 128 * 384
    state = {"quant_type": "fp4", "blocksize": 64, "dtype": "bfloat16", "shape": [128, 384]} | changes.pop("state", {})
    levels = [0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
    text = json.dumps(state).encode()
    parts = {
        "": ("U8", [count // 2, 1], bytes(count // 2)),
        ".absmax": ("F32", [count // 64], bytes(count // 16)),
        ".quant_map": ("F32", [16], struct.pack("<16f", *levels, *[-each for each in levels])),
        ".quant_state.bitsandbytes__fp4": ("U8", [len(text)], text),
    } | {f".{ending}": value for ending, value in changes.items()}
    write_json(folder / "config.json", WIDE | {"quantization_config": {"load_in_4bit": True}})
    tensors = read_raw(base / "model.safetensors") | {name + ending: each for ending, each in parts.items() if each}
    write_raw(folder / "model.safetensors", tensors)
    return folder


def test_a_quantized_folder_exports_as_floats_which_train(tmp_path, base):
    folder = with_one_quantized(base, tmp_path / "model")
    assert "in fp4" in gradpipe("export", folder, tmp_path / "floats").stdout
    assert "quantization_config" not in (tmp_path / "floats/config.json").read_text()
    full = tuning(tmp_path, tmp_path / "floats", "full", "full", run__steps=1, run__tokenizer="bytes").run()
    lora = tuning(tmp_path, folder, run__steps=1, run__tokenizer="bytes").run()
    assert full.series("loss") == pytest.approx(lora.series("loss"), rel=1e-6)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"absmax": None}, "lack model.layers.0.mlp.down_proj.weight.absmax"),
        ({"absmax": ("F32", [3], bytes(12))}, "768 values"),
        ({"quant_map": ("F32", [16], bytes(64))}, "quant_map"),
        ({"state": {"shape": [128, 768]}}, "size"),
        ({"state": {"shape": [384, 128]}}, "shape"),
        ({"state": {"blocksize": 0}}, "blocksize"),
        ({"state": {"nested_blocksize": 256}}, "nested_offset"),
    ],
)
def test_a_damaged_quantized_tensor_is_named(tmp_path, base, changes, named):
    run = tuning(tmp_path, with_one_quantized(base, tmp_path / "model", **changes), run__tokenizer="bytes")
    refused("run", run.manifest, naming=["down_proj", named])
