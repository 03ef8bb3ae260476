"""Adapters and classifiers, against transformers and peft."""

import json

import pytest
import torch
import transformers

from cases import CASES, TOLERANCE, assert_same_steps
from harness import Run, gradpipe, hub_model, refused, write_json, write_records
from matrices import covering
from peft_reference import (
    DEEP_PROMPT,
    LABELS,
    LORA,
    PROMPT,
    Tuning,
    edit_json,
    generated,
    inject_dropout,
    load_tuned,
    logits_of,
    read_tensors,
)
from torch_reference import load_strictly, train_model

GPT2_UNTIED, BLOOM_POST_NORM = "gpt2-scaled-by-layer-untied-packed", "bloom-six-heads-post-norm-packed"
FAMILIES = ["llama", "mistral-window", "qwen2-yarn-late-window", "qwen3", "gpt2", GPT2_UNTIED, "bloom", BLOOM_POST_NORM]
WAYS = {
    "lora": {"adapter": LORA},
    "prompt": {"adapter": PROMPT},
    "deep-prompt": {"adapter": DEEP_PROMPT},
    "classify": {"classify": True},
    "classify-lora": {"adapter": LORA, "classify": True},
    "classify-prompt": {"adapter": PROMPT, "classify": True},
}
RSLORA = {**LORA, "r": 16, "lora_alpha": 16, "use_rslora": True}
TUNINGS = {
    **{f"{way}-{family}": Tuning(family, **settings) for way, settings in WAYS.items() for family in FAMILIES},
    "rslora-bf16": Tuning("qwen3", RSLORA, base_type=torch.bfloat16),
    "rslora-gpt2-fp16": Tuning("gpt2", RSLORA, base_type=torch.float16),
    "lora-q-and-v": Tuning("llama-biases-padding-linear-rope", {**LORA, "target_modules": ["q_proj", "v_proj"]}),
    "lora-by-pattern": Tuning("qwen2", {**LORA, "target_modules": r".*\.1\..*(k|up)_proj"}),
    "lora-smollm3": Tuning("smollm3", LORA, config={"no_rope_layer_interval": 2}),
    "classify-smollm3": Tuning("smollm3", classify=True),
    "lora-last-layer": Tuning("gpt2", {**LORA, "target_modules": ["c_proj"], "layers_to_transform": [1]}),
    "lora-bloom-bf16": Tuning("bloom", {**LORA, "target_modules": None}, base_type=torch.bfloat16),
    "prompt-packed-bf16": Tuning("llama-packed", PROMPT, base_type=torch.bfloat16),
    "classify-deep-prompt": Tuning("bloom", DEEP_PROMPT, classify=True),
}
TEXT = "\x11 &3;<7 - 12 + 5 = A0 \x03"  # its bytes are ids of the cases' vocabulary


@pytest.fixture(autouse=True)
def one_thread():
    """On models this small, more threads only wait for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def assert_same_tensors(folder, first, expected):
    """Up to rounding: each tensor is off by under a thousandth of the way that it moved."""
    ours = read_tensors(folder)
    assert ours.keys() == expected.keys()
    for name, value in expected.items():
        assert (ours[name] - value).norm() <= 1e-3 * (value - first[name]).norm(), name


def assert_same_answers(folder, model, ids, *options):
    """The logits of a classifier; else the greedy text, which also tries the cache of keys and values."""
    if hasattr(model, "score"):
        answer = json.loads(gradpipe("predict", folder, "--text", TEXT, "--json", *options).stdout)
        assert list(answer["logits"].values()) == pytest.approx(logits_of(model, ids)[0].tolist(), abs=2e-5)
    else:
        arguments = ["--prompt", TEXT, "--tokens", 8, "--temperature", 0, "--json", *options]
        answer = json.loads(gradpipe("generate", folder, *arguments).stdout)
        assert answer["ids"] == generated(model, ids, 8)[: len(answer["ids"])]
        assert len(answer["ids"]) == 8 or answer["stopped"]


def our_loss(folder, ids, tmp_path):
    valid = write_records(tmp_path / "valid.jsonl", [{"input_ids": ids}])
    return json.loads(gradpipe("eval", folder, f"loader.valid={valid}", "loader.seq_len=64", "--json").stdout)["loss"]


def their_loss(model, ids):
    return torch.nn.functional.cross_entropy(logits_of(model, ids)[:-1].double(), torch.tensor(ids[1:])).item()


# Each way runs on one Llama, one GPT-2 and one BLOOM. The variants of each take turns.
KIN = [FAMILIES[:4], FAMILIES[4:6], FAMILIES[6:]]
LEFT_TO_LONG = {
    f"{way}-{name}" for turn, way in enumerate(WAYS) for kin in KIN for name in kin if name != kin[turn % len(kin)]
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.long] * (name in LEFT_TO_LONG)) for name in TUNINGS]
)
@pytest.mark.one_in(2)
def test_tuning_follows_peft(tmp_path, name):
    tuning = TUNINGS[name]
    model, run = tuning.start(tmp_path)
    first, steps, ids = tuning.tensors(model), tuning.steps(), list(TEXT.encode())
    before = logits_of(model, ids)

    # One plain step at a rate of 1 moves the weights by exactly the gradient.
    plain = ["optimizer=sgd", "lr=1", "schedule=constant", "warmup=0", "weight_decay=0", "clip=0"]
    overrides = [f"trainer.{each}" for each in [*plain, "momentum=", "nesterov="]]
    run.run(f"run.dir={tmp_path / 'one'}", "run.steps=1", *overrides)
    after = read_tensors(tmp_path / "one/final")
    for key, gradient in tuning.gradients(model, steps[0]).items():
        assert (first[key] - after[key] - gradient).norm() <= TOLERANCE * gradient.norm(), key

    expected = train_model(model, tuning.trainer, steps, tuning.loss)
    replicas = list(TUNINGS).index(name) % 3 + 1  # so that each way and each family meets every layout
    run.run(f"trainer.replicas={replicas}", f"loader.micro_batch={[1, 'auto', 2][replicas - 1]}")
    assert_same_steps(run, expected)
    assert_same_tensors(run.folder / "final", first, tuning.tensors(model))

    loaded = load_tuned(run.folder / "final", tuning.classify)
    assert torch.allclose(logits_of(loaded, ids), logits_of(model, ids), atol=1e-3)
    assert not torch.allclose(logits_of(loaded, ids), before, atol=1e-2)
    assert_same_answers(run.folder, loaded, ids, "--tokenizer", "bytes")


@pytest.mark.parametrize(
    ("family", "rates", "adapter"),
    [
        (GPT2_UNTIED, {"embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.15}, None),
        ("gpt2", {"embd_pdrop": 0.1, "attn_pdrop": 0.2, "resid_pdrop": 0.15}, PROMPT),
        (BLOOM_POST_NORM, {"attention_dropout": 0.2, "hidden_dropout": 0.1}, {**LORA, "lora_dropout": 0.25}),
        ("qwen3", {"attention_dropout": 0.2}, {**LORA, "lora_dropout": 0.25}),
    ],
)
def test_dropout_stands_where_it_does_in_pytorch(tmp_path, monkeypatch, family, rates, adapter):
    tuning = Tuning(family, adapter, config=rates)
    model, run = tuning.start(tmp_path)
    first = tuning.tensors(model)
    expected = train_model(model, tuning.trainer, tuning.steps(), inject_dropout(monkeypatch, model, tuning, seed=7))
    assert_same_steps(run.run("run.seed=7", "trainer.replicas=2", "loader.micro_batch=2"), expected)
    assert_same_tensors(run.folder / "final", first, tuning.tensors(model))


def byte_run(tmp_path, family, classify=False, changes=None, **settings):
    """A short run on text, with no adapter to start from, so that gradpipe writes every setting itself."""
    config = transformers.AutoConfig.for_model(**{**CASES[family].config, "vocab_size": 257, **(changes or {})})
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    if classify:
        records = [{"text": f"{label} is number {n}", "label": label} for n in range(4) for label in LABELS]
        settings |= {"run__task": "classify", "loader__data": write_records(tmp_path / "labelled.jsonl", records)}
    return Run(tmp_path, run__model=tmp_path / "base", **settings).run()


@pytest.mark.parametrize(
    ("family", "tune", "classify"),
    covering(["qwen3", "gpt2", "bloom"], ["full", "lora", "prompt", "deep_prompt"], [False, True]),
)
@pytest.mark.one_in(2)
def test_they_load_what_gradpipe_starts(tmp_path, family, tune, classify):
    run = byte_run(tmp_path, family, classify, trainer__tune=tune)
    model = load_tuned(run.folder / "final", classify)
    # A classifier reads as much of a text as it was trained on, and its tokenizer says how much that is.
    ids = transformers.AutoTokenizer.from_pretrained(run.folder / "final")(TEXT, truncation=classify).input_ids
    assert_same_answers(run.folder, model, ids)
    if classify and tune == "full":
        assert list(model.config.id2label.values()) == LABELS
    if not classify:
        ours = our_loss(run.folder, ids, tmp_path)
        assert ours == pytest.approx(their_loss(model, ids), rel=1e-6)
        assert ours != pytest.approx(their_loss(load_strictly(tmp_path / "base"), ids), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("lora-gpt2", {"tensor_parallel": 2}),
        ("classify-lora-qwen3", {"replicas": 2, "tensor_parallel": 2, "zero": 3}),
        ("lora-bloom", {"replicas": 3, "zero": 2, "recompute": "true"}),
        ("prompt-llama", {"replicas": 2, "zero": 1, "offload": "optimizer"}),
        ("deep-prompt-gpt2", {"replicas": 3, "zero": 3, "offload": "all"}),
        ("classify-prompt-bloom", {"tensor_parallel": 4}),
    ],
)
@pytest.mark.one_in(2)
def test_peft_loads_what_any_layout_saves(tmp_path, name, layout):
    tuning = TUNINGS[name]
    model, run = tuning.start(tmp_path)
    first, ids = tuning.tensors(model), list(TEXT.encode())
    before = logits_of(model, ids)
    expected = train_model(model, tuning.trainer, tuning.steps(), tuning.loss)
    assert_same_steps(run.run(*(f"trainer.{key}={value}" for key, value in layout.items())), expected)
    assert_same_tensors(run.folder / "final", first, tuning.tensors(model))
    loaded = logits_of(load_tuned(run.folder / "final", tuning.classify), ids)
    assert torch.allclose(loaded, logits_of(model, ids), atol=1e-3) and not torch.allclose(loaded, before, atol=1e-2)


def test_an_adapter_keeps_the_labels_of_its_base(tmp_path):
    TUNINGS["classify-lora-llama"].start(tmp_path)
    answer = gradpipe("predict", tmp_path / "adapter", "--text", TEXT, "--tokenizer", "bytes", "--json").stdout
    assert list(json.loads(answer)["logits"]) == LABELS


@pytest.mark.parametrize(
    "setting",
    [
        {"bias": "all"},
        {"init_lora_weights": "pissa"},
        {"kasa_config": {"beta": 0.1}},
        {"monteclora_config": {"num_samples": 8}},
        {"velora_config": {"num_groups": 4}},
        {"use_what_comes_next": True},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_variants_of_lora_are_refused_by_name(tmp_path, setting):
    TUNINGS["lora-llama"].start(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", **setting)
    refused("generate", tmp_path / "adapter", "--tokenizer", "bytes", naming=list(setting))


def merge(source, out, *options):
    """Returns the largest change of a logit, as printed."""
    printed = gradpipe("export", source, out, "--merge", *options).stdout
    return float(printed.partition("on a short probe: ")[2].partition(",")[0])


MERGES = {
    **TUNINGS,  # and two with weights that are streamed in several pieces
    "wide-llama": Tuning("llama", LORA, config={"intermediate_size": 1400, "num_hidden_layers": 1}),
    "wide-gpt2": Tuning("gpt2", LORA, config={"n_inner": 1400, "num_hidden_layers": 1}),
}


@pytest.mark.parametrize(
    "name",
    [
        "wide-llama",
        "wide-gpt2",
        "rslora-bf16",
        "rslora-gpt2-fp16",
        "lora-q-and-v",
        "lora-last-layer",
        f"lora-{GPT2_UNTIED}",
        f"lora-{BLOOM_POST_NORM}",
        "classify-lora-gpt2",
        "classify-lora-mistral-window",
    ],
)
def test_merging_equals_pefts(tmp_path, name):
    tuning = MERGES[name]
    expected = tuning.start(tmp_path)[0].merge_and_unload().state_dict()
    assert merge(tmp_path / "adapter", tmp_path / "fp32") < 1e-4
    exact = load_tuned(tmp_path / "fp32", tuning.classify).state_dict()
    torch.testing.assert_close(exact, expected, rtol=0, atol=2e-7)
    assert 1e-4 < merge(tmp_path / "adapter", tmp_path / "bf16", "--dtype", "bf16") < 1
    assert transformers.AutoConfig.from_pretrained(tmp_path / "bf16").dtype == torch.bfloat16
    for key, value in read_tensors(tmp_path / "bf16").items():
        assert torch.equal(value, exact[key].bfloat16()), key


def test_a_merged_run_has_its_tokenizer_template_and_stop_ids(tmp_path):
    chat = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    data = write_records(tmp_path / "chats.jsonl", [chat] * 4)
    settings = {"trainer__tune": "lora", "loader__data": data, "loader__seq_len": 100, "checkpointer__every": 3}
    run = byte_run(tmp_path, "gpt2", changes={"eos_token_id": None}, **settings)  # so that the tokenizer's ends a turn
    merge(run.folder, tmp_path / "merged", "--step", 3)
    carried = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"}
    written = {"README.md", "config.json", "model.safetensors"}
    assert {path.name for path in (tmp_path / "merged").iterdir()} == written | carried
    for name in carried:
        assert (tmp_path / "merged" / name).read_bytes() == (run.folder / "final" / name).read_bytes()
    model, ids = load_strictly(tmp_path / "merged"), list(TEXT.encode())
    assert model.config.eos_token_id == 256
    assert torch.allclose(logits_of(model, ids), logits_of(load_tuned(run.checkpoint(3)), ids), atol=1e-5)


def test_a_merged_classifier_has_its_head_and_labels(tmp_path):
    run = byte_run(tmp_path, "qwen2", classify=True, trainer__tune="lora")
    merge(run.folder, tmp_path / "merged")
    model = load_tuned(tmp_path / "merged", classify=True)
    assert model.config.architectures == ["Qwen2ForSequenceClassification"]
    assert list(model.config.id2label.values()) == LABELS
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")(TEXT, truncation=True).input_ids
    assert_same_answers(run.folder, model, ids)


def test_what_cannot_be_merged_is_refused(tmp_path):
    out = tmp_path / "out"
    causes = {"full": "no adapter", "prompt": "a prompt adapter", "deep_prompt": "deep_prompt", "lora": "no weights"}
    for tune, cause in causes.items():
        run = Run(tmp_path, tune, run__steps=1, trainer__tune=tune).run()
        refused("export", run.folder, out, "--merge", naming=[run.folder, cause])
    TUNINGS["lora-llama"].start(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", r=2)
    refused("export", tmp_path / "adapter", out, "--merge", naming=["lora_A", "shape"])
    (tmp_path / "model/model.safetensors").unlink()
    refused("export", tmp_path / "adapter", out, "--merge", naming=[tmp_path / "model", "no model.safetensors"])
    assert not list(tmp_path.glob("*out*"))


def test_export_takes_a_model_or_an_adapter(tmp_path):
    TUNINGS["lora-gpt2"].start(tmp_path)
    (tmp_path / "model/pytorch_model.bin").write_text("the weights again")
    write_json(tmp_path / "model/pytorch_model.bin.index.json", {})
    for name in ("model", "adapter"):
        gradpipe("export", tmp_path / name, tmp_path / f"{name}-out", "--dtype", "fp16")
        expected = {key: value.half() for key, value in read_tensors(tmp_path / name).items()}
        torch.testing.assert_close(read_tensors(tmp_path / f"{name}-out"), expected, rtol=0, atol=0)
        load_tuned(tmp_path / f"{name}-out")
    assert not list((tmp_path / "model-out").glob("pytorch*"))


@pytest.mark.parametrize("name", ["distilbert/distilgpt2", "openai-community/gpt2"])
@pytest.mark.one_in(2)
def test_real_gpt2_gives_the_loss_and_text_of_transformers(tmp_path, name):
    folder, prompt = hub_model(name), "The old crow sat on the fence, and"
    model, ids = load_strictly(folder), transformers.AutoTokenizer.from_pretrained(folder)(prompt).input_ids
    answer = gradpipe("generate", folder, "--prompt", prompt, "--tokens", 6, "--temperature", 0, "--json").stdout
    assert json.loads(answer)["ids"] == generated(model, ids, 6)
    assert our_loss(folder, ids, tmp_path) == pytest.approx(their_loss(model, ids), rel=1e-5)
