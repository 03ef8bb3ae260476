"""Live comparisons with PyTorch and transformers."""

import json

import pytest
import torch
import transformers

from cases import CASES, LLAMA3, SHAPE, TOLERANCE, assert_same_steps, gradpipe_run, step_records, write_model
from harness import Run, gradpipe, hub_model, shared_file, write_json, write_records
from torch_reference import batch_loss, load_strictly, loss_in_double, train, train_case


def assert_same_weights(folder, start, reference):
    """Up to rounding: each tensor is off by under a thousandth of the way that it moved."""
    first, ours = load_strictly(start).state_dict(), load_strictly(folder).state_dict()
    for name, expected in reference.state_dict().items():
        assert (ours[name] - expected).norm() <= 1e-3 * (expected - first[name]).norm(), name


def evaluate(model, data, *overrides):
    return json.loads(gradpipe("eval", model, f"loader.valid={data}", *overrides, "--json").stdout)


def assert_same_loss(folder, tmp_path, records, tolerance=1e-5):
    with torch.no_grad():
        expected, targets = batch_loss(load_strictly(folder), records)
    result = evaluate(folder, write_records(tmp_path / "valid.jsonl", records), "loader.seq_len=20000", "loader.pack=")
    assert result["targets"] == targets
    assert result["loss"] == pytest.approx(expected.item(), rel=tolerance)


@pytest.mark.parametrize(
    "layouts", [[(2, 2)], pytest.param([(1, "auto"), (1, 1), (3, "auto")], marks=pytest.mark.long)]
)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(2)
def test_training_under_each_layout(tmp_path, name, layouts):
    expected, reference = train_case(tmp_path, CASES[name])
    for replicas, micro_batch in layouts:
        run = gradpipe_run(tmp_path, CASES[name], f"run-{replicas}-{micro_batch}")
        run.run(f"trainer.replicas={replicas}", f"loader.micro_batch={micro_batch}")
        assert_same_steps(run, expected)
        assert_same_weights(run.folder / "final", tmp_path / "model", reference)
    assert_same_loss(run.folder / "final", tmp_path, step_records(False)[0])


@pytest.mark.parametrize("name", CASES)
def test_every_gradient(tmp_path, name):
    """One plain step at a rate of 1 moves the weights by exactly the gradient."""
    plain = [
        "optimizer=sgd",
        "lr=1",
        "schedule=constant",
        "warmup=0",
        "weight_decay=0",
        "clip=0",
        "momentum=",
        "nesterov=",
    ]
    run = gradpipe_run(tmp_path, CASES[name]).run("run.steps=1", *(f"trainer.{each}" for each in plain))
    model = load_strictly(tmp_path / "model")
    batch_loss(model, step_records(CASES[name].pack)[0])[0].backward()
    after = load_strictly(run.folder / "final").state_dict()
    for key, parameter in model.named_parameters():
        assert (parameter.detach() - after[key] - parameter.grad).norm() <= TOLERANCE * parameter.grad.norm(), key


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_folders_that_transformers_saves(tmp_path, dtype, shard_size):
    model = load_strictly(write_model(tmp_path / "source", CASES["qwen2-yarn-late-window"].config), dtype)
    model.save_pretrained(tmp_path / "saved", max_shard_size=shard_size)
    assert (tmp_path / "saved/model.safetensors.index.json").exists() == (shard_size == "20KB")
    assert_same_loss(tmp_path / "saved", tmp_path, step_records(False)[0])


def test_a_model_saved_without_its_head(tmp_path):
    load_strictly(write_model(tmp_path / "source", CASES["llama"].config)).model.save_pretrained(tmp_path / "saved")
    assert_same_loss(tmp_path / "saved", tmp_path, step_records(False)[0])


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 4.0},
        {"rope_type": "llama3", **LLAMA3, "original_max_position_embeddings": 512},
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        YARN,
        {**YARN, "attention_factor": 1.5, "beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
@pytest.mark.one_in(2)
def test_rope_far_out_in_both_spellings(tmp_path, rope):
    ids = torch.randint(SHAPE["vocab_size"], (4000,), generator=torch.Generator().manual_seed(0)).tolist()
    records = [{"input_ids": ids, "labels": [-100] * 3980 + ids[3980:]}]
    base = {**SHAPE, "model_type": "llama", "max_position_embeddings": 4096}
    old = write_model(tmp_path / "v4", {**base, "rope_theta": 50000.0, "rope_scaling": rope, "torch_dtype": "float32"})
    new = write_model(tmp_path / "v5", {**base, "rope_parameters": {**rope, "rope_theta": 50000.0}, "dtype": "float32"})
    assert_same_loss(old, tmp_path, records)
    assert evaluate(old, tmp_path / "valid.jsonl", "loader.seq_len=4000") == evaluate(
        new, tmp_path / "valid.jsonl", "loader.seq_len=4000"
    )


@pytest.mark.parametrize("name", ["llama-2-7b", "llama-3.2-1b-instruct", "mistral-7b", "qwen2.5-0.5b", "qwen3-0.6b"])
def test_real_configs_give_the_same_parameters(tmp_path, name):
    path = shared_file(f"configs/{name}/config.json")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path))
    assert Run(tmp_path, run__model=path).check()["parameters"] == model.num_parameters()


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3", "smollm3"])
def test_missing_keys_take_each_familys_defaults(tmp_path, kind):
    path = write_json(tmp_path / "config.json", {"model_type": kind})
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(path))
    assert Run(tmp_path, run__model=path).check()["parameters"] == model.num_parameters()


@pytest.mark.parametrize(
    ("name", "dtype"), [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)]
)
def test_exports_round_as_pytorch_does(tmp_path, name, dtype):
    run = Run(tmp_path, checkpointer__dtype=name).run()
    gradpipe("export", run.folder, tmp_path / "out", "--dtype", name)
    exact = load_strictly(run.checkpoint(6)).state_dict()
    for folder in (run.folder / "final", tmp_path / "out"):
        model = load_strictly(folder, "auto")
        assert model.dtype == dtype
        assert all(torch.equal(value, exact[key].to(dtype)) for key, value in model.state_dict().items())


def greedy(folder, prompt, tokens):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = load_strictly(folder).generate(
        **tokenizer(prompt, return_tensors="pt"), max_new_tokens=tokens, do_sample=False
    )
    return tokenizer.decode(ids[0]) + "\n"


def test_transformers_continues_a_prompt_as_gradpipe_does(tmp_path):
    run = Run(tmp_path, run__steps=150, loader__seq_len=48).run()
    ours = gradpipe("generate", run.folder, "--prompt", "The old crow", "--tokens", 30, "--temperature", 0).stdout
    assert ours == greedy(run.folder / "final", "The old crow", 30)
    assert transformers.GenerationConfig.from_pretrained(run.folder / "final").eos_token_id == 256


SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"


@pytest.mark.long
def test_real_weights_give_the_loss_of_transformers_on_wikitext(tmp_path):
    folder = hub_model(SMOLLM2)
    text = shared_file("text/wikitext2-valid.txt").read_text()[:16000]
    (tmp_path / "text.txt").write_text(text)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(text).input_ids + [tokenizer.eos_token_id]
    rows = [{"input_ids": ids[at : at + 1024], "labels": ids[at : at + 1024]} for at in range(0, len(ids), 1024)]
    with torch.no_grad():
        expected, targets = batch_loss(load_strictly(folder), rows)
    result = evaluate(folder, tmp_path / "text.txt", "loader.seq_len=1024")
    assert (result["rows"], result["targets"]) == (len(rows), targets)
    assert result["loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.long
def test_real_weights_train_and_export_as_in_pytorch(tmp_path):
    folder, settings = hub_model(SMOLLM2), {**CASES["llama"].trainer, "lr": 1e-4}
    overrides = {f"trainer__{key}": value for key, value in settings.items()}
    run = Run(
        tmp_path,
        run__model=folder,
        run__tokenizer=None,
        run__steps=12,
        loader__batch=2,
        loader__seq_len=48,
        trainer__threads=None,
        checkpointer__every="never",
        **overrides,
    )
    rows = run.rows("--rows", 24)
    expected, reference = train(folder, settings, [rows[at : at + 2] for at in range(0, 24, 2)], loss_in_double)
    assert_same_steps(run.run(), expected)
    assert_same_weights(run.folder / "final", folder, reference)
    ours = gradpipe("generate", run.folder, "--prompt", "The old crow", "--tokens", 8, "--temperature", 0).stdout
    assert ours == greedy(run.folder / "final", "The old crow", 8)
