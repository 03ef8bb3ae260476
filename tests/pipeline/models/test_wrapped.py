"""A language model that is published with towers: they reach every export byte for byte. tests/parity holds the
maths, and the names, to transformers and peft."""

import contextlib
import json
import os
import random
import shutil
import signal
import struct

import pytest

from cases import TOLERANCE
from harness import TINY_LLAMA, Run, assert_same_run, gradpipe, refused, write_json, write_records
from mock_hub import MockHub
from raw_tensors import WIDTHS, read_raw, write_raw
from servers import serve, through, wait_for
from tuning_models import answer, make_base, tuning

TEXT = TINY_LLAMA | {"model_type": "mistral", "tie_word_embeddings": False, "eos_token_id": 256}
OUTER = {"model_type": "mistral3", "text_config": TEXT, "vision_config": {"patch_size": 4}, "image_token_index": 9}
OLDER, NEWER = "language_model.model.", "model.language_model."
PROCESSOR = {name: {"file": name} for name in ("preprocessor_config.json", "processor_config.json")}
QUERY = "layers.0.self_attn.q_proj"
LONG = pytest.mark.long


def noise(kind, *shape):
    """Any bits, so also NaNs that would not survive a conversion."""
    count = WIDTHS[kind]
    for size in shape:
        count *= size
    return kind, list(shape), random.Random(count).randbytes(count)


TOWERS = {
    f"vision_tower.transformer.{QUERY}.weight": noise("BF16", 701, 801),  # more than is copied at once
    "vision_tower.mask": noise("BOOL", 7),
    "vision_tower.position_ids": noise("I64", 1, 5),
    "vision_tower.input_max": noise("F32"),
    "vision_tower.nothing": noise("F32", 0, 3),
    "multi_modal_projector.norm.weight": noise("F16", 3),
    "mtp.fc.weight": noise("F32", 3, 3),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The language model without a wrapper, which is what a wrapper's config alone gives."""
    return make_base(tmp_path_factory.mktemp("alone"), OUTER | {"tie_word_embeddings": False})


def wrap(alone, folder, prefix=OLDER, **changes):
    """In two shards, as large models are."""
    shutil.copytree(alone, folder, ignore=shutil.ignore_patterns("model.safetensors", "gradpipe.json"))
    head = "language_model.lm_head.weight" if prefix == OLDER else "lm_head.weight"
    text = {
        head if name == "lm_head.weight" else prefix + name.removeprefix("model."): tensor
        for name, tensor in read_raw(alone / "model.safetensors").items()
    }
    shards = {"text.safetensors": text, "towers.safetensors": TOWERS}
    for name, tensors in shards.items():
        write_raw(folder / name, tensors)
    index = {"weight_map": {name: file for file, tensors in shards.items() for name in tensors}}
    for name, value in (PROCESSOR | {"model.safetensors.index.json": index, "config.json": OUTER | changes}).items():
        write_json(folder / name, value)
    return folder


def assert_whole(folder, kind="F32"):
    """Returns the language model's tensors."""
    tensors = read_raw(folder / "model.safetensors")
    assert {name: tensors.pop(name, None) for name in TOWERS} == TOWERS
    assert {each[0] for each in tensors.values()} == {kind}
    assert all(name.startswith((OLDER, "language_model.lm_head.", "score.")) for name in tensors)
    config = json.loads((folder / "config.json").read_text())
    assert all(config[key] == OUTER[key] for key in ("model_type", "vision_config", "image_token_index"))
    assert {name: json.loads((folder / name).read_text()) for name in PROCESSOR} == PROCESSOR
    return tensors


def test_a_config_alone_gives_the_language_model_alone(alone):
    config = json.loads((alone / "config.json").read_text())
    assert config["architectures"] == ["MistralForCausalLM"] and config["model_type"] == "mistral"
    assert "vision_config" not in config and f"model.{QUERY}.weight" in read_raw(alone / "model.safetensors")


@pytest.mark.parametrize("prefix", [OLDER, pytest.param(NEWER, marks=LONG)])
def test_the_towers_reach_every_export_when_the_base_is_gone(tmp_path, alone, prefix):
    base = wrap(alone, tmp_path / "base", prefix)
    plain, run = (Run(tmp_path, name, run__model=model) for name, model in (("plain", alone), ("run", base)))
    run.run("run.steps=3", "trainer.schedule=constant", "trainer.warmup=0")
    for each in (plain, run):  # the second resumes, and must keep its optimizer's state
        each.run("trainer.schedule=constant", "trainer.warmup=0", "checkpointer.dtype=bf16")
    assert run.series("loss") == plain.series("loss")
    shutil.rmtree(base)
    trained = read_raw(plain.folder / "final/model.safetensors")[f"model.{QUERY}.weight"]
    assert assert_whole(run.folder / "final", "BF16")[f"{OLDER}{QUERY}.weight"] == trained
    branch = Run(tmp_path, "branch", run__model=None, run__from=run.folder, run__steps=8).run()
    shutil.rmtree(run.folder)
    assert_whole(branch.folder / "final")
    gradpipe("export", branch.folder, tmp_path / "export", "--dtype", "fp16")
    assert_whole(tmp_path / "export", "F16")


@LONG
def test_best_and_the_export_of_a_published_folder(tmp_path, alone):
    base = wrap(alone, tmp_path / "base")
    rising = {"loader__split": "80/20", "trainer__eval_every": 1, "trainer__lr": 3, "trainer__warmup": 6}
    assert_whole(Run(tmp_path, run__model=base, **rising).run().folder / "best")
    gradpipe("export", base, tmp_path / "export", "--dtype", "bf16")
    assert_whole(tmp_path / "export", "BF16")


@LONG
def test_a_run_outlives_its_base_and_its_checkpointer(tmp_path, alone):
    base = wrap(alone, tmp_path / "base")
    run = Run(tmp_path, run__model=base, run__steps=1000000, checkpointer__every=2, checkpointer__keep=1)
    wait_for(run.start(), lambda: len(run.records("checkpoint")) > 1, "a checkpoint that is pruned")
    (base / "towers.safetensors").unlink()
    os.kill(run.pids()["checkpointer"], signal.SIGKILL)
    run.wait_for_step(run.last_step() + 20)
    run.ctl("stop")
    run.end(75)
    gradpipe("export", run.folder, tmp_path / "export")
    assert_whole(tmp_path / "export")


def test_damage_to_the_towers_of_one_checkpoint_does_not_pass_into_the_next(tmp_path, alone):
    run = Run(tmp_path, run__model=wrap(alone, tmp_path / "base"), run__steps=1000000)
    run.start().wait_for_step(1)
    run.ctl("save")
    step = run.checkpoints()[-1]
    with (run.checkpoint(step) / "towers.safetensors").open("r+b") as file:
        file.seek(-100, os.SEEK_END)
        file.write(bytes(50))
    run.wait_for_step(step + 1)
    run.ctl("stop")
    run.end(75)
    gradpipe("export", run.folder, tmp_path / "export")
    assert_whole(tmp_path / "export")


@LONG
def test_a_killed_run_ends_the_same_and_other_towers_are_another_model(tmp_path, alone):
    base = wrap(alone, tmp_path / "base")
    endless = {"run__steps": 1000000, "checkpointer__every": 2, "trainer__schedule": "constant", "trainer__warmup": 0}
    run, unbroken = (Run(tmp_path, name, run__model=base, **endless) for name in "ab")
    run.start().wait_for_step(3)
    os.kill(run.pids()["trainer.0"], signal.SIGKILL)
    wait_for(run, lambda: len(run.records("start")) > 1, "the rollback")
    run.ctl("stop")
    run.end(75)
    steps = f"run.steps={run.last_step() + 2}"
    assert_same_run(run.run(steps), unbroken.run(steps))
    assert_whole(run.folder / "final")
    write_raw(base / "towers.safetensors", TOWERS | {"vision_tower.mask": ("BOOL", [7], bytes(7))})
    refused("run", run.manifest, f"run.steps={run.last_step() + 2}", naming=["run.model"])


@LONG
def test_sharded_and_split_and_through_block_servers(tmp_path, alone):
    base = wrap(alone, tmp_path / "base")
    plain, run = (Run(tmp_path, name, run__model=base) for name in ("plain", "run"))
    run.run("trainer.replicas=2", "trainer.zero=3", "trainer.tensor_parallel=2")
    assert run.series("loss") == pytest.approx(plain.run().series("loss"), rel=TOLERANCE)
    assert_whole(run.folder / "final")
    local, remote = (tuning(tmp_path, base, "prompt", name) for name in ("local", "remote"))
    remote.run(*through(serve(tmp_path, base, "0:1", "1:2")[0]))
    assert remote.series("loss") == pytest.approx(local.run().series("loss"), rel=TOLERANCE)


@LONG
def test_a_classifier_keeps_the_towers(tmp_path, alone):
    records = tmp_path / "labels.jsonl"
    records.write_text('{"text": "a bad day", "label": "no"}\n{"text": "so it goes", "label": "yes"}\n' * 4)
    settings = {"run__task": "classify", "loader__data": records, "run__steps": 20}
    final = Run(tmp_path, run__model=wrap(alone, tmp_path / "base"), **settings).run().folder / "final"
    assert "score.weight" in assert_whole(final)
    assert "architectures" not in json.loads((final / "config.json").read_text())  # transformers has no such class
    assert answer("predict", final, "--text", "so it goes")["label"] == "yes"


@contextlib.contextmanager
def published(folder, monkeypatch):
    with contextlib.closing(MockHub()) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HOME", str(folder.parent / "home"))
        monkeypatch.delenv("HF_HUB_OFFLINE")
        hub.push("acme/seeing", {path.name: path.read_bytes() for path in folder.iterdir()})
        yield "acme/seeing"


def test_weights_without_a_head_are_tied_at_their_first_download_too(tmp_path, alone, monkeypatch):
    base, head = wrap(alone, tmp_path / "base"), "language_model.lm_head.weight"
    tensors = read_raw(base / "text.safetensors")
    del tensors[head]
    write_raw(base / "model.safetensors", tensors)
    with published(base, monkeypatch) as name:
        gradpipe("generate", name, "--prompt", "a")


@LONG
def test_from_the_hub_with_a_template_that_only_the_processor_has(tmp_path, alone, monkeypatch):
    base = wrap(alone, tmp_path / "base")
    turns = "{% for m in messages %}{{ m.role[0] + '>' + m.content + eos_token }}{% endfor %}"
    template = {"chat_template": turns + "{{ 'a>' if add_generation_prompt }}"}
    write_json(base / "chat_template.json", template)
    chat = {"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "ho"}]}
    settings = {"run__tokenizer": None, "loader__data": write_records(tmp_path / "chats.jsonl", [chat] * 4)}
    settings["run__add_tokens"] = "<|endoftext|>"  # which the bytes tokenizer would spell out
    with published(base, monkeypatch) as name:
        final = Run(tmp_path, run__model=name, loader__seq_len=60, **settings).run().folder / "final"
    assert_whole(final)
    assert json.loads((final / "chat_template.json").read_text()) == template
    assert not (final / "chat_template.jinja").exists()  # which the default template would have left


def test_an_adapter_names_the_language_model_alone_and_merges(tmp_path, alone):
    base = wrap(alone, tmp_path / "base")
    final = tuning(tmp_path, base, trainer__lora_targets="q_proj").run().folder / "final"
    modules = [f"{NEWER}layers.{layer}.self_attn.q_proj" for layer in range(2)]
    assert json.loads((final / "adapter_config.json").read_text())["target_modules"] == modules
    names = {f"base_model.model.{module}.lora_{side}.weight" for module in modules for side in "AB"}
    assert set(read_raw(final / "adapter_model.safetensors")) == names
    gradpipe("export", final, tmp_path / "merged", "--merge", "--dtype", "bf16")
    assert_whole(tmp_path / "merged", "BF16")


def lora(module, width, value):
    def matrix(*shape):
        return "F32", list(shape), struct.pack("<f", value) * width

    return {
        f"base_model.model.{module}.lora_A.weight": matrix(1, width),
        f"base_model.model.{module}.lora_B.weight": matrix(width, 1),
    }


def write_adapter(folder, base, tensors):
    config = {"peft_type": "LORA", "r": 1, "target_modules": ["q_proj"], "base_model_name_or_path": str(base)}
    write_json(folder / "adapter_config.json", config)
    write_raw(folder / "adapter_model.safetensors", tensors)
    return folder


@LONG
def test_an_adapter_means_the_same_in_every_spelling(tmp_path, alone):
    base, merged = wrap(alone, tmp_path / "base"), []
    for prefix in (NEWER, OLDER, "model."):
        adapter = write_adapter(tmp_path / prefix, base, lora(prefix + QUERY, 32, 0.25))
        gradpipe("export", adapter, tmp_path / f"{prefix}merged", "--merge")
        merged.append(assert_whole(tmp_path / f"{prefix}merged"))
    assert merged[0] == merged[1] == merged[2]
    assert merged[0][f"{OLDER}{QUERY}.weight"] != read_raw(alone / "model.safetensors")[f"model.{QUERY}.weight"]
    final = Run(tmp_path, run__model=base, trainer__adapter=adapter).run().folder / "final"
    assert json.loads((final / "adapter_config.json").read_text())["target_modules"] == [NEWER + QUERY]


def test_what_an_adapter_has_for_a_tower_is_passed_on_but_not_merged(tmp_path, alone):
    base, tower = wrap(alone, tmp_path / "base"), lora(f"model.vision_tower.transformer.{QUERY}", 5, 0.5)
    adapter = write_adapter(tmp_path / "adapter", base, lora(NEWER + QUERY, 32, 0.25) | tower)
    final = Run(tmp_path, run__model=base, trainer__adapter=adapter).run().folder / "final"
    assert tower.items() < read_raw(final / "adapter_model.safetensors").items()
    assert json.loads((final / "adapter_config.json").read_text())["target_modules"] == ["q_proj"]
    refused("export", final, tmp_path / "merged", "--merge", naming=["changes a tower", "vision_tower"])
    for tensors, cause in ((tower, "only for the towers"), (lora(OLDER + QUERY, 32, 0.25) | tower, "older names")):
        refused("generate", write_adapter(tmp_path / "bad", base, tensors), "--prompt", "a", naming=[cause])


def test_an_embedding_in_an_adapter_of_the_text_class_is_not_taken_for_a_tower(tmp_path, alone):
    tensors = lora("model." + QUERY, 32, 0.25) | lora("model.embed_tokens", 32, 0.25)
    adapter = write_adapter(tmp_path / "adapter", wrap(alone, tmp_path / "base"), tensors)
    assert "tower" not in refused("generate", adapter, "--prompt", "a", naming=["embed_tokens"])


def test_a_prompt_with_a_tower_of_its_own_is_refused_since_that_would_be_lost(tmp_path, alone):
    base, adapter = wrap(alone, tmp_path / "base"), tmp_path / "adapter"
    config = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 1, "base_model_name_or_path": str(base)}
    write_json(adapter / "adapter_config.json", config)
    tower = "base_model.model.multi_modal_projector.norm.weight"
    tensors = {"prompt_embeddings": ("F32", [1, 32], bytes(128)), tower: noise("F32", 3)}
    write_raw(adapter / "adapter_model.safetensors", tensors)
    refused("run", Run(tmp_path, run__model=base, trainer__adapter=adapter).manifest, naming=[tower, "no place"])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"text_config": None}, "text_config must be an object"),
        ({"text_config": TINY_LLAMA}, '"llama", which is not supported in a mistral3'),
        ({"text_config": TEXT | {"layer_types": ["full_attention"] * 2}}, "layer_types is heeded by a mistral alone"),
        ({"quantization_config": {"quant_method": "fp8"}}, "says fp8, which is not supported"),
        ({"tie_word_embeddings": True}, "set tie_word_embeddings to false"),
        ({"text_config": TEXT | {"num_hidden_layers": 1}}, "has no place"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, alone, changes, cause):
    refused("generate", wrap(alone, tmp_path / "base", **changes), "--prompt", "a", naming=[cause])


def test_a_fault_in_the_language_models_config_is_not_blamed_on_a_towers_line(tmp_path):
    config = {"audio_config": {"hidden_act": "silu"}} | OUTER | {"text_config": TEXT | {"hidden_act": "relu"}}
    text = json.dumps(config, indent=1)
    (tmp_path / "config.json").write_text(text)
    line = text[: text.index('"relu"')].count("\n") + 1
    refused("generate", tmp_path / "config.json", "--prompt", "a", naming=[f"config.json:{line}: hidden_act"])
