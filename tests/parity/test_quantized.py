"""A 4-bit base, against bitsandbytes, transformers and peft."""

import bitsandbytes.functional as bnb
import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.pytorch_utils import Conv1D

from cases import CASES
from family_case import FAMILY_CASES, FAMILY_SHAPE, FamilyCase, is_first_of_its_family
from family_reference import (
    KEEPING_GRADIENTS,
    assert_follows,
    assert_same_loss,
    load,
    save_random_adapter,
    save_random_model,
)
from harness import gradpipe, refused
from peft_reference import edit_json, read_tensors
from wide_cases import SMALL_RATE, wide_case

WIDE = {**FAMILY_SHAPE, "hidden_size": 128, "intermediate_size": 192}
LLAMA = FamilyCase(WIDE | {"model_type": "llama"})
GPT2 = FamilyCase(CASES["gpt2"].config | WIDE, lora={"fan_in_fan_out": True})
BLOOM = FamilyCase(WIDE | {"model_type": "bloom"})
OLDER = {"llama": LLAMA, "gpt2": GPT2, "bloom": BLOOM}


@pytest.fixture(autouse=True)
def no_compiling():
    """bitsandbytes would take a minute to compile its decoder."""
    with torch.compiler.set_stance("force_eager"):
        yield


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def through_nf4(matrix):
    """bitsandbytes' own codes and its own decoder. Its scales differ from device to device: their mean by rounding, and
    on a CPU each by up to a step, since it goes through a table. So they are taken as the exact mean and the
    nearest level."""
    codes, state = bnb.quantize_4bit(matrix.contiguous(), quant_type="nf4", compress_statistics=True)
    magnitudes = bnb.quantize_4bit(matrix.contiguous(), quant_type="nf4")[1].absmax
    offset, levels = magnitudes.double().mean().float(), state.state2.code
    sets = (magnitudes - offset).split(256)
    factors = torch.stack([each.abs().max() for each in sets])
    scaled = [x * (1 / f) if len(x) == 256 else x / f for x, f in zip(sets, factors.clamp(1e-38), strict=True)]
    nearest = torch.bucketize(torch.cat(scaled), (levels[1:] + levels[:-1]) / 2)
    torch.testing.assert_close((offset, factors), (state.offset, state.state2.absmax), rtol=1e-6, atol=1e-6)
    assert len(magnitudes) < 4 or (levels[nearest] - levels[state.absmax.int()]).abs().max() < 0.015  # the widest step
    state.offset, state.state2.absmax, state.absmax = offset, factors, nearest.to(torch.uint8)
    return bnb.dequantize_4bit(codes, state)


def dequantized(model):
    """What load_in_4bit would quantise, and each expert, but not a classifier, which trains."""
    with torch.no_grad():
        for name, module in model.named_modules():
            is_of_tower = hasattr(model.config, "text_config") and "language_model" not in name
            if is_of_tower or "classifier" in name or module is model.get_output_embeddings():
                continue
            if type(module) is torch.nn.Linear:
                module.weight.copy_(through_nf4(module.weight))
            elif isinstance(module, Conv1D):
                module.weight.copy_(through_nf4(module.weight.T).T)
            elif name.endswith("experts"):
                for expert in [*module.gate_up_proj, *module.down_proj]:
                    turned = expert.T if model.config.model_type == "gpt_oss" else expert
                    turned.copy_(through_nf4(turned))
    return model


def assert_lora_follows(tmp_path, case, folder, reference, steps, *overrides):
    """From an adapter of peft's; and then its merged export, which must be the model that was trained."""
    model = save_random_adapter(case, reference, tmp_path / "adapter")
    settings = {"run__steps": steps, "trainer__adapter": tmp_path / "adapter", "trainer__lr": SMALL_RATE}
    run = case.run(tmp_path, model=folder, **settings, **KEEPING_GRADIENTS).run(*overrides)
    assert_follows(run, model, case.steps(), SMALL_RATE)
    gradpipe("export", run.folder, tmp_path / "merged", "--merge")
    assert_same_loss(load(case, tmp_path / "merged"), model, case.steps()[0][:2])
    return run


@pytest.mark.parametrize("case", [LLAMA, FamilyCase(FAMILY_SHAPE | {"model_type": "llama"})], ids=["wide", "odd"])
def test_the_codes_are_those_of_bitsandbytes(tmp_path, case):
    base = save_random_model(case, tmp_path / "model")
    tensors = read_tensors(base)
    awkward = tensors["model.layers.0.mlp.up_proj.weight"].view(-1)
    levels = bnb.get_4bit_type("nf4", device="cpu")
    awkward[:64] = 0
    awkward[64:128] = torch.cat([(levels[1:] + levels[:-1]) / 2, levels, torch.zeros(33)])  # ties
    awkward[130] = -40
    safetensors.torch.save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "edited")
    (tmp_path / "edited").replace(base / "model.safetensors")
    run = case.run(tmp_path, model=base, run__steps=1, trainer__tune="lora", trainer__lr=0, trainer__quantize="nf4")
    gradpipe("export", run.run().folder, tmp_path / "merged", "--merge")
    ours, expected = read_tensors(tmp_path / "merged"), dequantized(load(case, base)).state_dict()
    assert not torch.equal(ours["model.layers.0.mlp.up_proj.weight"], tensors["model.layers.0.mlp.up_proj.weight"])
    torch.testing.assert_close(ours, dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "steps", "layout"),
    [
        ("llama", 12, ""),
        ("gpt2", 2, "trainer.tensor_parallel=2"),
        long("gpt2", 12, "trainer.replicas=2 trainer.zero=3"),
        long("bloom", 12, "trainer.replicas=3 trainer.recompute=true"),
        long("llama", 12, "trainer.tensor_parallel=2 trainer.replicas=2 trainer.zero=3"),
        long("llama", 12, "trainer.offload=all trainer.kernels=avx2"),
    ],
)
def test_lora_follows_peft_on_the_dequantized_weights(tmp_path, name, steps, layout):
    case = OLDER[name]
    base = save_random_model(case, tmp_path / "model")
    assert_lora_follows(
        tmp_path, case, base, dequantized(load(case, base)), steps, "trainer.quantize=nf4", *layout.split()
    )


FIRSTS = [name for name, case in FAMILY_CASES.items() if is_first_of_its_family(name, case)]


@pytest.mark.parametrize("name", [name if name in ("gpt_oss", "mixtral") else long(name) for name in FIRSTS])
@pytest.mark.parametrize("width", ["wide", long("odd")])
def test_every_family_takes_nf4(tmp_path, name, width):
    """At odd widths the values are the same, though floats hold them."""
    case = wide_case(name) if width == "wide" else FAMILY_CASES[name]
    base = save_random_model(case, tmp_path / "model")
    assert_lora_follows(tmp_path, case, base, dequantized(load(case, base)), 2, "trainer.quantize=nf4")


def save_with_bitsandbytes(case, folder, **settings):
    """The folder, and a model of floats with its values."""
    floats = save_random_model(case, folder / "floats")
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **settings)
    model = getattr(transformers, case.loader).from_pretrained(floats, quantization_config=config, dtype=torch.float32)
    model.save_pretrained(folder / "model")
    reference = load(case, floats)
    with torch.no_grad():
        for name, module in model.named_modules():
            if state := getattr(getattr(module, "weight", None), "quant_state", None):
                target, values = reference.get_submodule(name), bnb.dequantize_4bit(module.weight.data, state)
                target.weight.copy_(values.T if isinstance(target, Conv1D) else values)
    return folder / "model", reference


NESTED = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}


@pytest.mark.parametrize(
    ("case", "settings", "layout"),
    [
        (LLAMA, NESTED | {"llm_int8_skip_modules": ["lm_head", "model.layers.1.self_attn.k_proj"]}, ""),
        (GPT2, {}, ""),  # transformers' default: fp4, with plain scales
        long(LLAMA, NESTED, "trainer.tensor_parallel=2 trainer.quantize=nf4"),
        long(LLAMA, {"bnb_4bit_quant_type": "nf4", "bnb_4bit_quant_storage": "bfloat16"}, "trainer.replicas=2"),
        long(LLAMA, NESTED | {"llm_int8_skip_modules": []}, ""),  # the head too
        long(GPT2, NESTED, "trainer.replicas=2 trainer.zero=3"),
        long(FamilyCase(FAMILY_SHAPE | {"model_type": "qwen2"}), {"bnb_4bit_use_double_quant": True}, ""),
        long(wide_case("qwen3_moe"), NESTED, ""),
    ],
)
def test_a_folder_that_bitsandbytes_quantized_is_read_as_it_is(tmp_path, case, settings, layout):
    folder, reference = save_with_bitsandbytes(case, tmp_path, **settings)
    run = assert_lora_follows(tmp_path, case, folder, reference, 2, *layout.split())
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "final", dtype=torch.float32)
    assert model.is_loaded_in_4bit
    full = case.run(tmp_path, "full", folder)
    refused("run", full.manifest, naming=["trainer.tune", "cannot train", "lora", "gradpipe export"])
    refused("run", run.manifest, f"run.dir={tmp_path / 'none'}", "trainer.quantize=none", naming=["hold", "16-bit"])


def save_as_mxfp4(case, folder):
    """Random codes, and exponents that give weights of the usual size."""
    floats = save_random_model(case, folder)
    reference, tensors = load(case, floats), {name: each.clone() for name, each in read_tensors(floats).items()}
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        reference.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    (floats / "model.safetensors").unlink()
    safetensors.torch.save_file(tensors, floats / "model.safetensors")
    edit_json(floats / "config.json", quantization_config={"quant_method": "mxfp4"})
    return reference


@pytest.mark.parametrize("layout", ["", long("trainer.tensor_parallel=2"), long("trainer.replicas=2 trainer.zero=3")])
def test_mxfp4_experts_are_read_as_they_are(tmp_path, layout):
    case = wide_case("gpt_oss")
    reference = save_as_mxfp4(case, tmp_path / "model")
    assert_lora_follows(tmp_path, case, tmp_path / "model", reference, 2, *layout.split())


@pytest.mark.parametrize(
    ("name", "dropout", "layout"),
    [
        long("llama", 0, ""),
        long("gpt2", 0, "trainer.tensor_parallel=2"),
        long("llama", 0.2, "trainer.tensor_parallel=2 trainer.replicas=2 trainer.zero=3"),
    ],
)
def test_dora_follows_peft_on_the_dequantized_weights(tmp_path, name, dropout, layout):
    case = FamilyCase(OLDER[name].config, lora=OLDER[name].lora | {"use_dora": True})
    base, keys = save_random_model(case, tmp_path / "model"), ["trainer.quantize=nf4", *layout.split()]
    assert_lora_follows(tmp_path, case, base, dequantized(load(case, base)), 12, *keys)
    losses = []
    for dora in ("false", "true"):  # a new one starts as its base
        run = case.run(tmp_path, model=base, run__steps=1, trainer__tune="lora", trainer__lora_dropout=dropout)
        run.folder = tmp_path / dora
        losses += run.run(*keys, f"trainer.dora={dora}", f"run.dir={run.folder}").series("loss")
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)


@pytest.mark.long
def test_modules_of_a_quantized_folder_train_whole(tmp_path):
    case = FamilyCase(LLAMA.config, lora={"use_dora": True, "modules_to_save": ["k_proj", "down_proj", "norm"]})
    folder, reference = save_with_bitsandbytes(case, tmp_path, bnb_4bit_quant_type="nf4")
    assert_lora_follows(tmp_path, case, folder, reference, 3)
    losses = []
    for name, modules in [("plain", ""), ("whole", "k_proj, down_proj")]:
        run = case.run(tmp_path, model=folder, run__steps=1, trainer__tune="lora")
        run.folder = tmp_path / name
        losses += run.run(f"trainer.train_modules={modules}", f"run.dir={run.folder}").series("loss")
    assert losses[1] == pytest.approx(losses[0], rel=1e-6)
