"""DoRA, patterns, LoRA on the embedding and the head, modules that train whole, and added tokens, against peft."""

import json
import re
import warnings
from dataclasses import dataclass, field

import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers.pytorch_utils import Conv1D

from cases import BATCH, CALM_ADAMW, CASES, STEPS, TOLERANCE, assert_same_steps, step_records
from family_case import FAMILY_CASES, EncoderCase, is_first_of_its_family
from family_reference import KEEPING_GRADIENTS, assert_follows, assert_same_loss, load, save_random_model
from harness import Run, gradpipe, hub_model, refused, write_records
from peft_reference import LORA, Tuning, generated, inject_dropout, logits_of, read_tensors
from torch_reference import batch_loss, load_strictly, train_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, of tied weights and of saving whole tables

BIASED, GPT2_UNTIED = "llama-biases-padding-linear-rope", "gpt2-scaled-by-layer-untied-packed"
VOCABULARY = 257  # of the bytes tokenizer
NEW = "<|end|>, <|tool|>"
TEXT = "\x11 &3;<7 - 12"
CONFIGS = {name: case.config for name, case in CASES.items()} | {
    name: {**CASES["qwen3"].config, "model_type": name, "tie_word_embeddings": tied, "pad_token_id": 3, **more}
    for name, tied, more in [
        ("gemma2", True, {"final_logit_softcapping": 5.0}),
        ("granite", False, {"logits_scaling": 3.0, "embedding_multiplier": 2.0}),
        ("phi3", False, {"head_dim": 12}),
        ("mixtral", False, {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 72}),
    ]
}


def save_base(folder, family, vocabulary=VOCABULARY):
    torch.manual_seed(0)
    ids = {"bos_token_id": 256, "eos_token_id": 256}
    config = transformers.AutoConfig.for_model(**{**CONFIGS[family], "vocab_size": vocabulary, **ids})
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for each in model.parameters():
            each += 0.05 * torch.randn_like(each)
    model.save_pretrained(folder)
    return folder


def steps_with(ids):
    """The cases' records, in which `ids` take the places of some frequent ones."""
    other = dict(zip([2, 5, 7], ids, strict=False))
    steps = step_records(pack=False)
    for record in (record for step in steps for record in step):
        record.update({key: [other.get(each, each) for each in values] for key, values in record.items()})
        record["labels"][0] = -100  # which peft would predict from a prompt
    return steps


def make_run(folder, steps, **settings):
    usual = {
        "run__model": folder / "base",
        "run__steps": STEPS,
        "loader__data": write_records(folder / "rows.jsonl", [record for step in steps for record in step]),
        "loader__batch": BATCH,
        "loader__seq_len": 70,
        "loader__shuffle": "false",
        "loader__pack": "false",
        **{f"trainer__{key}": value for key, value in CALM_ADAMW.items()},
    }
    return Run(folder, **usual | settings)


def trained_tensors(model):
    tensors = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    return {name: value.detach().clone() for name, value in tensors.items()}


def load_in_peft(folder, trainable=False):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword).*")
        model = peft.AutoPeftModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager", is_trainable=trainable
        )
    torch.testing.assert_close(trained_tensors(model), read_tensors(folder), rtol=0, atol=0)
    return model


def assert_same_gradients(run, model, records, folder):
    """One plain step at a rate of 1 moves the weights by exactly the gradient."""
    plain = ["optimizer=sgd", "lr=1", "schedule=constant", "warmup=0", "weight_decay=0", "clip=0", "eps="]
    run.run(f"run.dir={folder}", "run.steps=1", *(f"trainer.{each}" for each in plain))
    first, after = trained_tensors(model), read_tensors(folder / "final")
    batch_loss(model.train(), records)[0].backward()
    trained = [each for each in model.parameters() if each.grad is not None]
    weights = [each.data for each in trained]
    for each in trained:
        each.data, each.grad = each.grad, None
    gradients = trained_tensors(model)
    for each, weight in zip(trained, weights, strict=True):
        each.data = weight
    assert after.keys() == gradients.keys()
    for name, gradient in gradients.items():
        rounding = 6e-8 * first[name].norm()  # of the weights from which the step is read
        assert (first[name] - after[name] - gradient).norm() <= TOLERANCE * gradient.norm() + rounding, name


def assert_same_training(run, model, steps, *overrides):
    first = trained_tensors(model)
    assert_same_steps(run.run(*overrides), train_model(model, CALM_ADAMW, steps))
    ours = read_tensors(run.folder / "final")
    for name, value in trained_tensors(model).items():
        assert (ours[name] - value).norm() <= 1e-3 * (value - first[name]).norm(), name


def assert_same_use(folder, model, ids, scratch, merges=True):
    """eval, generate and export --merge."""
    valid = write_records(scratch / "valid.jsonl", [{"input_ids": ids}])
    measured = gradpipe("eval", folder, f"loader.valid={valid}", "loader.seq_len=64", "--json")
    expected = torch.nn.functional.cross_entropy(logits_of(model, ids)[:-1], torch.tensor(ids[1:]))
    assert json.loads(measured.stdout)["loss"] == pytest.approx(expected.item(), rel=1e-5)
    words = [] if (folder / "tokenizer.json").exists() else ["--tokenizer", "bytes"]
    asked = gradpipe("generate", folder, "--prompt", TEXT, "--tokens", 6, "--temperature", 0, "--json", *words)
    answer = json.loads(asked.stdout)["ids"]
    theirs = generated(model, list(TEXT.encode()), 6)
    known = next((at for at, each in enumerate(theirs) if words and each >= VOCABULARY), len(theirs))
    assert answer[:known] == theirs[: min(known, len(answer))]
    if merges:
        printed = gradpipe("export", folder, scratch / "merged", "--merge").stdout
        assert float(printed.partition("on a short probe: ")[2].partition(",")[0]) < 1e-4
        torch.testing.assert_close(
            logits_of(load_strictly(scratch / "merged"), ids), logits_of(model, ids), atol=2e-5, rtol=0
        )


@dataclass
class Ours:
    """A run that gradpipe starts from its keys."""

    family: str
    keys: dict
    layout: dict = field(default_factory=dict)
    tokens: str | None = None
    vocabulary: int = VOCABULARY
    in_ci: bool = False


TABLES = "embed_tokens, lm_head"
ATTENTION = "q_proj, k_proj, v_proj, o_proj"
PATTERNS = {"rank_pattern": r"k_proj:2, layers\.1\..*_proj:5", "alpha_pattern": "v_proj:3.5, (up|down)_proj:20"}
DORA = {"dora": "true"}
SPLIT, SHARDED = {"tensor_parallel": 2}, {"replicas": 2, "zero": 3}
OURS = {
    "dora-patterns-tables": Ours(
        "llama", {**DORA, **PATTERNS, "lora_targets": f"all-linear, {TABLES}"}, SPLIT, in_ci=True
    ),
    "tokens-modules": Ours(BIASED, {"train_modules": "norm, k_proj"}, SHARDED, NEW + ", a", in_ci=True),
    "dora": Ours(BIASED, DORA, {"replicas": 3, "zero": 2, "recompute": "true"}),
    "dora-of-some": Ours("qwen3", {**DORA, "rslora": "true", "lora_targets": "v_proj, up_proj"}, {"offload": "all"}),
    "dora-gpt2": Ours("gpt2", {**DORA, "lora_targets": "all-linear, wte, lm_head"}, SPLIT | SHARDED),
    "dora-bloom": Ours("bloom", {**DORA, "lora_targets": "all-linear, word_embeddings"}, {"replicas": 2}),
    "dora-phi3": Ours("phi3", DORA, SPLIT),
    "dora-granite": Ours("granite", {**DORA, "lora_targets": f"q_proj, {TABLES}"}, SHARDED),
    "patterns": Ours("qwen2", PATTERNS | {"rslora": "true"}, SPLIT),
    "patterns-mixtral": Ours("mixtral", {"rank_pattern": "q_proj:2, down_proj:3", "alpha_pattern": "o_proj:3"}),
    "embedding": Ours(BIASED, {"lora_targets": "embed_tokens"}, SHARDED),
    "head": Ours(GPT2_UNTIED, {"lora_targets": "lm_head"}, SPLIT),
    "tables-gemma2": Ours("gemma2", {"lora_targets": f"o_proj, {TABLES}"}, {"offload": "all"}),
    "modules-untied": Ours(BIASED, {"train_modules": f"{TABLES}, layers.1.mlp"}, SPLIT | SHARDED),
    "modules-tied-head": Ours("llama", {"train_modules": "lm_head, input_layernorm"}, SPLIT),
    "modules-tied-embedding": Ours("llama", {"train_modules": "embed_tokens"}, {"replicas": 2}),
    "modules-tied-both": Ours("gpt2", {"train_modules": "wte, lm_head, wpe, ln_1"}),
    "modules-stay-tied": Ours("llama", {"train_modules": "lm_head", "ensure_weight_tying": "true"}, SPLIT | SHARDED),
    "modules-stay-tied-gpt2": Ours("gpt2", {"train_modules": "wte", "ensure_weight_tying": "true"}, tokens=NEW),
    "modules-in-fused": Ours(
        BIASED, {**DORA, "train_modules": "q_proj, v_proj, up_proj"}, SPLIT | {"recompute": "true"}
    ),
    "modules-head-norms": Ours("qwen3", {"train_modules": "q_norm, k_norm"}, SPLIT),
    "modules-mixtral": Ours("mixtral", {"train_modules": "gate", "lora_targets": ATTENTION}),
    "modules-prompt": Ours("llama", {"tune": "prompt", "train_modules": "norm"}),
    "tokens-tied": Ours("llama", DORA, SPLIT | SHARDED, NEW),
    "tokens-untied": Ours("granite", {}, SPLIT | {"offload_embedding": "files"}, NEW),
    "tokens-on-host": Ours(BIASED, DORA, {"offload_embedding": "host", "chunk_tokens": 32}, NEW),
    "tokens-gemma2": Ours("gemma2", {}, {"offload": "all"}, NEW + ", a"),
    "tokens-in-spare-rows": Ours("gpt2", {}, {"replicas": 3, "zero": 1}, NEW, vocabulary=264),
    "tokens-and-whole-tables": Ours("llama", {"train_modules": TABLES}, SPLIT, NEW),
    "tokens-and-whole-head": Ours(BIASED, {"train_modules": "lm_head"}, {}, NEW),
}


def some_long(cases):
    return [pytest.param(name, marks=[] if case.in_ci else [pytest.mark.long]) for name, case in cases.items()]


def with_new_rows(folder, count):
    """The base with `count` more tokens, each at the mean of the old ones."""
    model = load_strictly(folder)
    model.resize_token_embeddings(max(model.config.vocab_size, VOCABULARY + count), mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[VOCABULARY : VOCABULARY + count] = table.weight.data[:VOCABULARY].mean(0)
    return model


@pytest.mark.parametrize("name", some_long(OURS))
def test_what_gradpipe_starts_follows_peft(tmp_path, name):
    case = OURS[name]
    new = [VOCABULARY, VOCABULARY + 1] if case.tokens else []
    base, steps, ids = save_base(tmp_path / "base", case.family, case.vocabulary), steps_with(new), [9, *new, 97, 3, 40]
    keys = {f"trainer__{key}": value for key, value in ({"tune": "lora"} | case.keys | case.layout).items()}
    run = make_run(tmp_path, steps, run__add_tokens=case.tokens, **keys)

    run.run(f"run.dir={tmp_path / 'start'}", "run.steps=1", "trainer.lr=1e-30", "trainer.warmup=0")
    model = load_in_peft(tmp_path / "start/final", trainable="tune" not in case.keys)
    if "tune" in case.keys:  # peft loads a prompt frozen
        for key, each in model.named_parameters():
            each.requires_grad = "prompt_encoder" in key or "modules_to_save" in key
    else:
        torch.testing.assert_close(logits_of(model, ids), logits_of(with_new_rows(base, len(new)), ids))
    if not case.in_ci:
        assert_same_gradients(run, model, steps[0], tmp_path / "one")
    assert_same_training(run, model, steps)
    assert_same_use(run.folder / "final", load_in_peft(run.folder / "final"), ids, tmp_path, "tune" not in case.keys)
    if new:
        assert transformers.AutoTokenizer.from_pretrained(run.folder / "final")("b<|tool|><|end|>").input_ids == [
            98,
            258,
            257,
        ]


@dataclass
class Theirs:
    """An adapter that peft has made, with no tensor at its first value."""

    family: str
    config: dict
    vocabulary: int = VOCABULARY  # after resize_token_embeddings
    refusal: str | None = None  # to train it further
    in_ci: bool = False


BOTH = ["embed_tokens", "lm_head"]
THEIRS = {
    "dora-patterns-tables": Theirs(
        BIASED,
        {"use_dora": True, "target_modules": ["q_proj", "v_proj", "down_proj", *BOTH], "rank_pattern": {"v_proj": 2}},
        in_ci=True,
    ),
    "dora-gpt2": Theirs("gpt2", {"use_dora": True, "alpha_pattern": {r"0\.mlp\.c_fc": 11}, "fan_in_fan_out": True}),
    "tied-tables": Theirs("llama", {"target_modules": BOTH}),
    "tied-lora": Theirs("llama", {"target_modules": BOTH, "ensure_weight_tying": True}, refusal="ensure_weight_tying"),
    "modules": Theirs("llama", {"modules_to_save": [*BOTH, "post_attention_layernorm", "k_proj"]}, 259),
    "modules-stay-tied": Theirs("llama", {"modules_to_save": BOTH, "ensure_weight_tying": True}, 259),
    "tokens-tied": Theirs("llama", {"trainable_token_indices": [258, 4, 257]}, 259),
    "tokens-untied": Theirs(BIASED, {"trainable_token_indices": {"embed_tokens": [3, 257], "lm_head": [257, 9]}}, 258),
    "tokens-of-embedding": Theirs(BIASED, {"trainable_token_indices": [1, 4]}),
    "tokens-apart": Theirs("llama", {"trainable_token_indices": {"embed_tokens": [1], "lm_head": [4, 9]}}),
    "grown": Theirs(BIASED, {}, 259, refusal="frozen model.embed_tokens"),
    "grown-tied-head": Theirs("llama", {"modules_to_save": ["lm_head"]}, 259, refusal="frozen model.embed_tokens"),
    "shrunk": Theirs("llama", {"target_modules": ["embed_tokens", "q_proj"]}, 200),
}


@pytest.mark.parametrize("name", some_long(THEIRS))
def test_what_peft_starts_is_followed(tmp_path, name):
    case, adapter = THEIRS[name], tmp_path / "adapter"
    base = transformers.AutoModelForCausalLM.from_pretrained(save_base(tmp_path / "base", case.family))
    base.resize_token_embeddings(case.vocabulary, mean_resizing=False)
    model = peft.get_peft_model(base, peft.get_peft_config({**LORA, "task_type": "CAUSAL_LM", **case.config}))
    with torch.no_grad():
        for each in model.parameters():
            each += 0.05 * torch.randn_like(each) * each.requires_grad
    model.save_pretrained(adapter)
    new = list(range(VOCABULARY, case.vocabulary))
    steps = steps_with(new)
    model.generation_config.eos_token_id = None
    assert_same_use(adapter, model, [9, *new, 4, 3, 1, 40], tmp_path)

    run = make_run(tmp_path, steps, run__model=adapter, run__tokenizer=None)
    if case.refusal:
        refused("run", run.manifest, naming=[case.refusal])
        return
    assert_same_gradients(run, model, steps[0], tmp_path / "one")
    assert_same_training(run, model, steps)
    (tmp_path / "after").mkdir()
    if not case.in_ci:
        assert_same_use(run.folder / "final", model, [9, *new, 4, 3, 1, 40], tmp_path / "after")


@pytest.mark.long
@pytest.mark.parametrize("layout", [["trainer.replicas=2", "loader.micro_batch=2"], ["trainer.tensor_parallel=2"]])
@pytest.mark.parametrize(("family", "dora"), [(BIASED, True), ("gpt2", True), ("llama", False)])
def test_dropout_stands_where_it_does_in_peft(tmp_path, monkeypatch, family, dora, layout):
    targets = ["c_attn", "c_proj", "lm_head"] if family == "gpt2" else ["q_proj", "v_proj", "down_proj", *BOTH]
    tuning = Tuning(family, {**LORA, "lora_dropout": 0.25, "use_dora": dora, "target_modules": targets})
    model, run = tuning.start(tmp_path)
    expected = train_model(model, tuning.trainer, tuning.steps(), inject_dropout(monkeypatch, model, tuning, seed=7))
    assert_same_steps(run.run("run.seed=7", *layout), expected)


@pytest.mark.long
@pytest.mark.parametrize(("family", "vocabulary"), [("llama", VOCABULARY), (BIASED, VOCABULARY), ("gpt2", 264)])
def test_full_tuning_with_added_tokens_follows_transformers(tmp_path, family, vocabulary):
    model, steps = with_new_rows(save_base(tmp_path / "base", family, vocabulary), 2), steps_with([257, 258])
    run = make_run(tmp_path, steps, run__add_tokens=NEW, trainer__tensor_parallel=2).run()
    assert_same_steps(run, train_model(model, CALM_ADAMW, steps))
    assert_same_use(run.folder / "final", load_strictly(run.folder / "final"), [9, 257, 258, 4], tmp_path, merges=False)


@pytest.mark.long
def test_a_prompt_with_added_tokens_follows_pytorch_and_peft_refuses_it(tmp_path):
    base, steps = with_new_rows(save_base(tmp_path / "base", "llama"), 2), steps_with([257, 258])
    run = make_run(tmp_path, steps, run__add_tokens=NEW, trainer__tune="prompt", trainer__prompt_len=4)
    run.run(f"run.dir={tmp_path / 'start'}", "run.steps=1", "trainer.lr=1e-30", "trainer.warmup=0")
    tokens = peft.get_peft_model(base, peft.TrainableTokensConfig(token_indices=[257, 258])).base_model.model
    model = peft.get_peft_model(
        load_strictly(tmp_path / "base"), peft.PromptTuningConfig(num_virtual_tokens=4, task_type="CAUSAL_LM")
    )
    model.base_model, model.word_embeddings = tokens, tokens.get_input_embeddings()
    start = safetensors.torch.load_file(tmp_path / "start/final/adapter_model.safetensors")
    model.prompt_encoder.default.embedding.weight.data = start["prompt_embeddings"]
    assert_same_steps(run.run(), train_model(model, CALM_ADAMW, steps))
    assert_same_use(run.folder / "final", model, [9, 257, 258, 4], tmp_path, merges=False)
    with pytest.raises(Exception, match="PROMPT_AND_TOKENS"):
        peft.AutoPeftModelForCausalLM.from_pretrained(run.folder / "final")


@pytest.mark.long
def test_a_real_tokenizer_gets_the_ids_that_transformers_adds(tmp_path):
    source, tokens = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct"), ["<|tool|>", "<|im_end|>", "hello", "<é>"]
    expected, text = transformers.AutoTokenizer.from_pretrained(source), "Say <|tool|>hello shello <é><|im_end|> now"
    save_base(tmp_path / "base", "llama", len(expected))
    expected.add_tokens(tokens, special_tokens=True)
    settings = {
        "run__tokenizer": source,
        "run__add_tokens": ", ".join(tokens),
        "trainer__tune": "lora",
        "run__steps": 1,
    }
    data = write_records(tmp_path / "text.jsonl", [{"text": text, "id": index} for index in range(4)])
    run = Run(tmp_path, run__model=tmp_path / "base", loader__data=data, **settings).run()
    ids = expected(text).input_ids
    assert run.rows()[0]["input_ids"][: len(ids)] == ids
    saved = transformers.AutoTokenizer.from_pretrained(run.folder / "final")
    assert saved(text).input_ids == ids and set(tokens) <= set(saved.all_special_tokens)
    indices = load_in_peft(run.folder / "final").peft_config["default"].trainable_token_indices
    assert indices == expected.convert_tokens_to_ids(tokens)


def keys_for_everything(model):
    """DoRA on the tables and on the linear modules of the first and last layer, and a module of each sort whole."""
    names = {module: name for name, module in model.named_modules() if name}
    tables = [names[each] for each in (model.get_input_embeddings(), model.get_output_embeddings()) if each]
    stack = tables[0].rpartition(".")[0].removesuffix(".embeddings")
    inner = {each: name for each, name in names.items() if name.startswith(stack) and re.search(r"\.\d+\.", name)}
    linear = [name for each, name in inner.items() if type(each) in (torch.nn.Linear, Conv1D) and "router" not in name]
    norms = [name for each, name in inner.items() if "Norm" in type(each).__name__ and list(each.parameters())]
    return {
        "dora": "true",
        "lora_targets": ", ".join(tables + linear[:6] + linear[-3:]),
        "rank_pattern": f"{linear[1]}:3",
        "train_modules": f"{linear[0]}, {norms[-1].rpartition('.')[2]}",
    }


@pytest.mark.long
@pytest.mark.parametrize("way", ["everything", "tokens"])
@pytest.mark.parametrize("name", [name for name, case in FAMILY_CASES.items() if is_first_of_its_family(name, case)])
def test_every_family(tmp_path, name, way):
    case = FAMILY_CASES[name]
    base, steps = save_random_model(case, tmp_path / "model"), case.steps()
    reference, grows = load(case, base), not case.text_config.get("hidden_size_per_layer_input")
    if way == "everything":
        settings = {f"trainer__{key}": value for key, value in keys_for_everything(reference).items()}
    else:
        settings = {"run__add_tokens": "!, A" + ", <x>" * grows}
        reference.resize_token_embeddings(max(case.text_config["vocab_size"], VOCABULARY + grows), mean_resizing=False)
    if isinstance(case, EncoderCase):
        settings["run__task"] = "classify"
    if "tensor_parallel" not in case.refuses:
        settings["trainer__tensor_parallel"] = 2
    run = case.run(tmp_path, model=base, trainer__tune="lora", trainer__lr=0.005, **settings, **KEEPING_GRADIENTS)
    run.run(f"run.dir={tmp_path / 'start'}", "run.steps=1", "trainer.lr=0")
    model = peft.PeftModel.from_pretrained(reference, tmp_path / "start/final", is_trainable=True)
    assert_follows(run.run(), model, steps, 0.005)
    gradpipe("export", run.folder, tmp_path / "merged", "--merge")
    assert_same_loss(load(case, tmp_path / "merged"), model, steps[0][:2])
