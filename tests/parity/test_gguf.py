"""llama.cpp runs each family's GGUF file, and gives the logits of transformers."""

import json
import random
from dataclasses import replace

import gguf
import numpy
import pytest
import torch

import llama_cpp
from cases import CASES
from family_case import DECODER_CASES, FAMILY_SHAPE, FamilyCase
from family_reference import load, save_random_adapter, save_random_model
from gguf_servers import ollama
from harness import gradpipe, hub_model, refused, shared_file, write_records
from tiny_tokenizers import ALPHABET, END, byte_level, spec, write_tokenizer

IDS = random.Random(0).choices(range(256), k=60)
SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
# llama.cpp rounds weights, keys and values to 16 bits.
TOLERANCE = 0.005


def changed(name, **keys):
    case = ALL[name]
    config = case.config | ({"text_config": case.text_config | keys} if "text_config" in case.config else keys)
    return replace(case, config=config)


ALL = DECODER_CASES | {
    name: FamilyCase(case.config | {"vocab_size": 257, "bos_token_id": None, "eos_token_id": 256})
    for name, case in CASES.items()
    if name not in DECODER_CASES
}
EVEN_HEADS = {"linear_value_head_dim": 8}
EVERY_OTHER = {"num_hidden_layers": 4, "layer_types": ["linear_attention", FULL] * 2}
GEMMA4_SHARING = {"layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL]}
ALL |= {
    "llama-yarn": changed("llama", rope_parameters=YARN),
    "llama-odd-yarn": changed("llama", rope_parameters=YARN | {"beta_fast": 3.0, "truncate": False}),
    "llama-wide-heads": changed("llama", head_dim=20, tie_word_embeddings=False),
    "qwen2-plain": FamilyCase(
        FAMILY_SHAPE | {"model_type": "qwen2", "rope_parameters": YARN | {"attention_factor": 1.4}}
    ),
    "smollm3-plain": FamilyCase(FAMILY_SHAPE | {"model_type": "smollm3", "num_hidden_layers": 5}),
    "ministral3-plain": changed(
        "ministral3", rope_parameters=YARN | {"llama_4_scaling_beta": 0.6, "mscale": 1.0, "mscale_all_dim": 1.0}
    ),
    "phi3-plain": FamilyCase(FAMILY_SHAPE | {"model_type": "phi3"}),
    "phi3-short": changed("phi3", original_max_position_embeddings=256, max_position_embeddings=1024),
    "gemma2-27b": changed("gemma2", num_hidden_layers=46, rms_norm_eps=1.0),
    "gemma3-27b": changed("gemma3", num_hidden_layers=62, sliding_window_pattern=6, rms_norm_eps=1.0),
    "gemma3-untied": changed("gemma3-capped", layer_types=[SLIDING, SLIDING, FULL], attention_bias=False),
    "gemma4-shared": changed("gemma4", **GEMMA4_SHARING),
    "gemma4-scaled": changed(
        "gemma4_by_layer", attention_bias=False, hidden_activation="gelu_pytorch_tanh", num_kv_shared_layers=0
    ),
    "wrapped_gemma4-shared": changed("wrapped_gemma4", **GEMMA4_SHARING),
    "granite-biases": changed("granite-biased", hidden_act="silu"),
    "olmo2-one-head": changed("olmo2", tie_word_embeddings=True),
    "qwen3_moe-plain": changed("qwen3_moe", mlp_only_layers=[], norm_topk_prob=True),
    "mixtral-full": changed("mixtral", sliding_window=None),
    "gpt_oss-plain": changed("gpt_oss", swiglu_limit=7.0, swiglu_alpha=1.702, rope_scaling=YARN, rope_theta=500.0),
    "lfm2-plain": changed("lfm2", conv_bias=False),
    "qwen3_5-plain": changed("qwen3_5", **EVEN_HEADS, **EVERY_OTHER),
    "qwen3_5_moe-plain": changed("qwen3_5_moe_packed", **EVEN_HEADS, linear_num_value_heads=6),
    "wrapped_qwen3_5-plain": changed("wrapped_qwen3_5", **EVEN_HEADS),
}
# What llama.cpp would load, and compute in another way; by a word of the refusal.
REFUSALS = {
    "attention_bias": "gemma3-capped olmo2-tied qwen3_moe-packed gpt_oss-packed qwen3-plain-sgd smollm3-attention-bias",
    "activation": "granite-biased granite-exact-gelu mixtral-all-chosen",
    "tie_word_embeddings": "gemma2-untied",
    "rope_theta": "olmo3-patterned",
    "share keys and values": "gemma4 gemma4_by_layer wrapped_gemma4",
    "value_head_dim": "qwen3_5 qwen3_5_chunks qwen3_5_moe qwen3_5_moe_packed wrapped_qwen3_5 wrapped_qwen3_5_moe",
    "conv_bias": "lfm2",
    "mlp_only_layers": "qwen3_moe",
    "norm_topk_prob": "qwen3_moe-unscaled",
    "swiglu_limit": "gpt_oss",
    "no_rope_layers": "smollm3-listed-layers",
    "layer_types": "gemma3-irregular",
    "rope_parameters": "qwen2-llama3-rope",
    "head_dim": "qwen2-wide-heads",
    "scale_attn_weights": "gpt2-scaled-by-layer-untied-packed",
    "apply_residual_connection_post_layernorm": "bloom-six-heads-post-norm-packed",
}
ALL |= {
    "qwen3_moe-unscaled": changed("qwen3_moe-plain", norm_topk_prob=False),
    "gemma3-irregular": changed("gemma3-capped", attention_bias=False),
    "qwen2-llama3-rope": changed("qwen2", rope_scaling=ALL["llama3-rope"].config["rope_scaling"]),
    "qwen2-wide-heads": changed("qwen2", head_dim=20),
}
REFUSED = {name: word for word, names in REFUSALS.items() for name in names.split()}
IN_CI = {"llama3-rope", "gemma4-shared", "gpt_oss-plain", "qwen3_5_moe-plain", "bloom"}


def each(names, in_ci=IN_CI):
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[] if name in in_ci else [pytest.mark.long]) for name in names]
    )


def save(case, folder):
    parts = {"pre_tokenizer": byte_level(), "decoder": byte_level()}
    return write_tokenizer(save_random_model(case, folder), spec(ALPHABET, [], [END], **parts))


def distance(path, model):
    """Between llama.cpp's logits and the model's, within the context that the file states, as a share of their size.
    Where two experts nearly tie, rounding chooses the other one, so a mixture's two worst positions are left out."""
    answer = llama_cpp.ask(path, ids=IDS)
    with torch.no_grad():
        expected = model.eval()(input_ids=torch.tensor([IDS]), use_cache=False).logits[0]
    got = torch.tensor(answer["logits"]).reshape(expected.shape)
    assert answer["context"] > 5
    by_position = ((got - expected).norm(dim=1) / expected.norm(dim=1))[: answer["context"]].sort().values
    is_mixture = any(".experts." in name for name in model.state_dict())
    return by_position[: -2 if is_mixture else None].square().mean().sqrt().item()


@each([name for name in ALL if name not in REFUSED])
def test_logits(tmp_path, name):
    folder = save(ALL[name], tmp_path / "model")
    gradpipe("export", folder, tmp_path / "m.gguf", "--quant", "f16")
    assert distance(tmp_path / "m.gguf", load(ALL[name], folder)) < TOLERANCE


@each(REFUSED, {"gemma3-irregular"})
def test_what_llama_cpp_would_compute_otherwise_is_refused(tmp_path, name):
    folder = save(ALL[name], tmp_path / "model")
    refused("export", folder, tmp_path / "m.gguf", naming=[ALL[name].text_config["model_type"], REFUSED[name]])
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@each(["llama3-rope", "phi3-plain", "gpt2", "bloom", "gpt_oss-plain", "wrapped_qwen3_5-plain"], {"gpt2"})
def test_an_adapter_is_merged(tmp_path, name):
    base = save(ALL[name], tmp_path / "model")
    model = save_random_adapter(ALL[name], load(ALL[name], base), tmp_path / "adapter")
    gradpipe("export", tmp_path / "adapter", tmp_path / "m.gguf", "--quant", "f16")
    assert distance(tmp_path / "m.gguf", model) < TOLERANCE
    with model.disable_adapter():
        assert distance(tmp_path / "m.gguf", model) > 20 * TOLERANCE


TUNINGS = {
    "dora": {"trainer__dora": "true"},
    "tables": {"trainer__lora_targets": "all-linear, embed_tokens, lm_head"},
    "added-tokens": {"run__add_tokens": "<think>, <done>"},
    "nf4": {"trainer__quantize": "nf4"},
    "all": {"trainer__dora": "true", "trainer__quantize": "nf4", "run__add_tokens": "<think>, <done>"},
}


@each(TUNINGS, {"all"})
def test_a_runs_file_has_the_loss_of_the_run(tmp_path, name):
    case = changed("llama", hidden_size=64, intermediate_size=128)
    ids = IDS[:30] + [257, 258] * ("run__add_tokens" in TUNINGS[name]) + IDS[30:]
    settings = {"run__tokenizer": None, "trainer__tune": "lora", "trainer__optimizer": "adamw", "trainer__lr": 0.003}
    base = save(case, tmp_path / "model")
    run = case.run(tmp_path, model=base, records=[{"input_ids": ids}] * 18, **settings | TUNINGS[name]).run()
    data = write_records(tmp_path / "one.jsonl", [{"input_ids": ids}])
    expected = json.loads(gradpipe("eval", run.folder, f"loader.valid={data}", "--json").stdout)["loss"]
    gradpipe("export", run.folder, tmp_path / "m.gguf", "--quant", "f16")
    answer = llama_cpp.ask(tmp_path / "m.gguf", ["a<done>"], ids)
    logits = torch.tensor(answer["logits"]).reshape(len(ids), -1)
    assert torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])) == pytest.approx(expected, abs=0.003)
    assert run.series("loss")[0] > expected + 0.3
    assert answer["ids"] == [[97, 258] if 258 in ids else list(b"a<done>")]


UNWINDOWED = {"sliding_window": 64}  # Ollama's windows are one token wider
IN_OLLAMA = {
    **{name: ALL[name] for name in ("llama3-rope", "qwen3", "qwen3_moe-plain", "qwen3_5-plain", "ministral3-plain")},
    "gemma3": changed("gemma3", num_hidden_layers=6, sliding_window_pattern=6, rope_scaling=None, **UNWINDOWED),
    "gemma4": changed("gemma4-shared", **UNWINDOWED),
    "gpt_oss": changed("gpt_oss-plain", **UNWINDOWED),
    "lfm2": ALL["lfm2-plain"],
}


@each(IN_OLLAMA, ())
def test_ollamas_own_code_for_a_family_reads_the_file_alike(tmp_path, name):
    """Ollama gives log-probabilities only for a token that is whole text."""
    folder = save(IN_OLLAMA[name], tmp_path / "model")
    gradpipe("export", folder, tmp_path / "m.gguf", "--quant", "f16")
    model = load(IN_OLLAMA[name], folder).eval()
    for prompt in (f"Theoldcrowsatonthefenceandlookedatthefield{number}" for number in range(200)):
        logits = model(input_ids=torch.tensor([list(prompt.encode())]), use_cache=False).logits[0, -1]
        expected = logits.log_softmax(-1).topk(3)
        if 32 < expected.indices[0] < 127:
            break
    options = {"num_predict": 1, "num_thread": 1, "temperature": 0}
    with ollama(tmp_path / "m.gguf") as ask:
        answer = ask("/api/generate", prompt=prompt, raw=True, logprobs=True, top_logprobs=3, options=options)
    got = [each["logprob"] for each in answer["logprobs"][0]["top_logprobs"]]
    assert got == pytest.approx(expected.values.tolist(), abs=0.02)


def read_tensors(path):
    return {each.name: each for each in gguf.GGUFReader(path).tensors}


def values(tensor):
    return gguf.dequantize(tensor.data, tensor.tensor_type)


WIDE = {"hidden_size": 256, "head_dim": 64, "num_hidden_layers": 8}
QUANTISED = {
    "llama": changed("llama", **WIDE, intermediate_size=96),
    "untied": changed("llama", **WIDE, intermediate_size=256, tie_word_embeddings=False),
    "fused": FamilyCase(ALL["gpt2"].config | {"hidden_size": 256}),
    "experts": changed("mixtral-full", **WIDE | {"num_hidden_layers": 2}, intermediate_size=32),
}


@each(QUANTISED, {"experts"})
def test_the_types_are_llama_cpps_and_the_errors_no_greater(tmp_path, name):
    folder = save(QUANTISED[name], tmp_path / "model")
    gradpipe("export", folder, tmp_path / "bf16.gguf", "--quant", "bf16")
    gradpipe("export", folder, tmp_path / "rounded", "--dtype", "bf16")
    exact = read_tensors(tmp_path / "bf16.gguf")
    for quant in ("q8_0", "q4_k_m"):
        gradpipe("export", tmp_path / "rounded", tmp_path / f"{quant}.gguf", "--quant", quant)
        llama_cpp.program("llama-quantize", tmp_path / "bf16.gguf", tmp_path / "theirs.gguf", quant, 1)
        ours, theirs = read_tensors(tmp_path / f"{quant}.gguf"), read_tensors(tmp_path / "theirs.gguf")
        assert {key: each.tensor_type for key, each in ours.items()} == {
            key: each.tensor_type for key, each in theirs.items()
        }
        for key in (key for key in ours if ours[key].tensor_type != gguf.GGMLQuantizationType.F32):
            errors = [numpy.linalg.norm(values(each[key]) - values(exact[key])) for each in (ours, theirs)]
            assert errors[0] < 1.02 * errors[1], (key, ours[key].tensor_type)
        assert numpy.isfinite(llama_cpp.ask(tmp_path / f"{quant}.gguf", ids=IDS)["logits"]).all()


@pytest.mark.long
def test_perplexity_of_smollm2(tmp_path):
    """llama.cpp scores the second half of each window, but for its first token."""
    folder, window = hub_model("HuggingFaceTB/SmolLM2-135M"), 256
    text = tmp_path / "text.txt"
    text.write_text(shared_file("text/wikitext2-test.txt").read_text()[:9000].strip())
    found = {}
    for quant in ("f16", "q8_0", "q4_k_m"):
        gradpipe("export", folder, tmp_path / f"{quant}.gguf", "--quant", quant)
    llama_cpp.program("llama-quantize", tmp_path / "f16.gguf", tmp_path / "theirs.gguf", "q4_k_m", 1)
    for quant in ("f16", "q8_0", "q4_k_m", "theirs"):
        found[quant] = llama_cpp.perplexity(tmp_path / f"{quant}.gguf", text, window)
    ids = llama_cpp.ask(tmp_path / "f16.gguf", [text.read_text()])["ids"][0]
    rows = [ids[start : start + window] for start in range(0, len(ids) - window + 1, window)]
    scored = window // 2 + 1
    data = write_records(
        tmp_path / "rows.jsonl", [{"input_ids": r, "labels": [-100] * scored + r[scored:]} for r in rows]
    )
    found["ours"] = numpy.exp(
        json.loads(gradpipe("eval", folder, f"loader.valid={data}", f"loader.seq_len={window}", "--json").stdout)[
            "loss"
        ]
    )
    print(found, len(rows))
    assert found["f16"] == pytest.approx(found["ours"], rel=0.005)
    assert found["q8_0"] == pytest.approx(found["ours"], rel=0.005)
    assert found["q4_k_m"] < 1.01 * found["theirs"]
