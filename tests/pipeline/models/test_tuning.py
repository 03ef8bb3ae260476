"""LoRA and prompts through whole pipelines: what is kept, resuming and branching, and what is refused."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from harness import ROOT, TINY_LLAMA, gradpipe, read_safetensors, refused, write_json, write_records
from tuning_models import FAMILIES, GPT2, adapter_weights, answer, make_base, stored_types, tuning

KINDS = ["lora", "prompt", "deep_prompt"]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {name: make_base(tmp_path_factory.mktemp(name), config) for name, config in FAMILIES.items()}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, bases):
    """A finished run of each kind on GPT-2, with every checkpoint. Tests leave them as they are."""
    settings = {"loader__split": "80/20", "checkpointer__every": 3, "checkpointer__keep": "all"}
    return {
        kind: tuning(tmp_path_factory.mktemp(kind), bases["gpt2"], kind, **settings).run() for kind in [*KINDS, "full"]
    }


# ---- What is kept ----


@pytest.mark.parametrize("kind", KINDS)
def test_checkpoints_hold_only_what_trains(tuned, bases, kind):
    run = tuned[kind]
    weights = adapter_weights(run.checkpoint(6))
    layers = [f"base_model.model.transformer.h.{layer}" for layer in (0, 1)]
    modules = ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
    names = {
        "lora": {f"{layer}.{module}.lora_{side}.weight" for layer in layers for module in modules for side in "AB"},
        "prompt": {"prompt_embeddings"},
        "deep_prompt": {"prompt_embeddings", "deep_prompt_embeddings"},
    }[kind]
    assert set(weights) == names and weights == adapter_weights(run.folder / "final")
    moments = read_safetensors(run.checkpoint(6) / "optimizer.safetensors")
    assert set(moments) == {f"{name}.{moment}" for name in names for moment in ("exp_avg", "exp_avg_sq")}
    saved = [*run.folder.glob("checkpoints/*/*"), *run.folder.glob("final/*")]
    assert not {"model.safetensors", "config.json"} & {path.name for path in saved}
    trainable = sum(len(values) for _, values in weights.values())
    frozen = sum(len(values) for _, values in read_safetensors(bases["gpt2"] / "model.safetensors").values())
    start = run.records("start")[0]
    assert (start["trainable"], start["parameters"]) == (trainable, trainable + frozen)
    assert f"{trainable:,} trainable of {trainable + frozen:,} parameters" in run.output.stdout + run.output.stderr
    assert run.check()["checkpoint_bytes"] == 12 * trainable


def shared_mappings(pid):
    """Inode to (permissions, bytes)."""
    found = {}
    for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
        span, permissions, _, _, inode = line.split()[:5]
        first, end = (int(address, 16) for address in span.split("-"))
        if permissions.endswith("s"):
            found[inode] = (permissions, end - first)
    return found


def test_frozen_weights_stay_narrow_and_replicas_share_them(tmp_path):
    config = {**TINY_LLAMA, "hidden_size": 128, "intermediate_size": 512}
    narrow, wide = make_base(tmp_path / "narrow", config, "bf16"), make_base(tmp_path / "wide", config)
    assert stored_types(narrow / "model.safetensors") == {"BF16"}
    run = tuning(tmp_path, narrow, trainer__lora_r=1, loader__micro_batch=1, run__steps=10**6, trainer__replicas=2)
    two = run.check()
    frozen_bytes = pytest.approx(2 * (two["parameters"] - two["trainable"]), rel=0.02)
    assert run.check(f"run.model={wide}")["device_bytes"] - two["device_bytes"] == frozen_bytes
    third, wide_third = (
        run.check(model, "trainer.replicas=3") for model in (f"run.model={narrow}", f"run.model={wide}")
    )
    assert wide_third["host_bytes"] - third["host_bytes"] == frozen_bytes  # once, for all three

    pids = run.start().wait_for_step(1).pids()
    first, second = shared_mappings(pids["trainer.0"]), shared_mappings(pids["trainer.1"])
    common = [(first[inode][0], *second[inode]) for inode in first.keys() & second.keys()]
    assert common.count(("rw-s", "r--s", frozen_bytes)) == 1
    run.process.terminate()
    run.end(75)


def test_a_save_at_each_epochs_end(tmp_path, bases):
    settings = {"run__steps": None, "run__epochs": 3, "loader__batch": 8, "checkpointer__every": "epoch"}
    run = tuning(tmp_path, bases["llama"], **settings).run()
    assert (run.series("epoch"), run.checkpoints()) == ([1, 1, 1, 2, 2, 2, 3, 3, 3], [3, 6, 9])


# ---- Resuming and branching ----


@pytest.mark.parametrize(
    ("family", "kind", "replicas"),
    [("gpt2", "full", 1), ("llama", "lora", 2), ("gpt2", "prompt", 1), ("bloom", "deep_prompt", 1)],
)
def test_a_stop_and_a_kill_change_nothing(tmp_path, bases, family, kind, replicas):
    settings = {"trainer__schedule": "constant", "trainer__replicas": replicas, "checkpointer__every": 7}
    run = tuning(tmp_path, bases[family], kind, run__steps=10**6, **settings).stop_after(2)
    run.start("run.max_restarts=0").wait_for_step(run.checkpoints()[-1] + 10)
    os.kill(run.pids()[f"trainer.{replicas - 1}"], signal.SIGKILL)
    run.end(1)
    steps = run.series("step")[-1] + 20
    run.run(f"run.steps={steps}")
    unbroken = tuning(tmp_path, bases[family], kind, "unbroken", run__steps=steps, **settings)
    unbroken.run("checkpointer.every=never")
    assert (run.series("loss"), run.weights_hash()) == (unbroken.series("loss"), unbroken.weights_hash())


@pytest.mark.parametrize(("family", "kind"), [("llama", "lora"), ("gpt2", "full"), ("bloom", "deep_prompt")])
def test_dropout_does_not_depend_on_the_layout(tmp_path, bases, family, kind):
    def norms(name, *overrides):
        return tuning(tmp_path, bases[family], kind, name, loader__shuffle="false").run(*overrides).series("grad_norm")

    usual = pytest.approx(norms("usual"), rel=1e-4)
    assert norms("spread", "trainer.replicas=3", "loader.micro_batch=1") == usual
    assert norms("other", "trainer.lora_dropout=0" if kind == "lora" else "run.seed=1") != usual


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("names_model", [True, False])
def test_a_branch_takes_its_adapter_from_the_checkpoint(tmp_path, tuned, bases, kind, names_model):
    trunk = tuned[kind]
    base = bases["gpt2"] if names_model else None
    branch = tuning(tmp_path, base, None, run__from=trunk.checkpoint(3), loader__split="80/20").run()
    assert (branch.series("step"), branch.weights_hash()) == ([4, 5, 6], trunk.weights_hash())
    assert "already finished" in branch.run().output.stdout
    assert branch.run("run.steps=7").series("step") == [4, 5, 6, 7]


def test_a_branch_keeps_a_random_base(tmp_path):
    model = write_json(tmp_path / "gpt2/config.json", GPT2)
    settings = {"run__tokenizer": "bytes", "loader__valid": tmp_path / "rows.jsonl"}
    trunk = tuning(tmp_path, model, name="trunk", run__seed=5, **settings).run()
    branch = tuning(tmp_path, model, run__from=trunk.folder, run__steps=7, **settings).run()
    assert branch.records("eval")[0]["loss"] == pytest.approx(trunk.records("eval")[-1]["loss"], rel=1e-6)
    assert json.loads((branch.folder / "final/gradpipe_adapter.json").read_text()) == {"base_seed": 5}


def test_a_branch_cannot_change_what_its_weights_mean(tmp_path, tuned, bases):
    run = tuning(tmp_path, bases["gpt2"], None, run__from=tuned["lora"].checkpoint(3))
    refused("run", run.manifest, "trainer.lora_alpha=4", naming=["trainer.lora_alpha", "the adapter has 16"])
    refused("run", run.manifest, "trainer.tune=full", naming=["trainer.tune", "the adapter has lora"])
    whole = f"run.from={tuned['full'].checkpoint(3)}"
    refused("run", run.manifest, whole, "trainer.tune=lora", naming=["run.from", "name it as run.model"])


@pytest.mark.parametrize("names_model", [True, False])
def test_a_resume_notices_another_base(tmp_path, bases, names_model):
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    trunk = tuning(tmp_path, base, name="trunk").run()
    run = trunk if names_model else tuning(tmp_path, None, run__from=trunk.folder, run__steps=7).run()
    write_json(base / "config.json", {**TINY_LLAMA, "rms_norm_eps": 0.1})
    refused("run", run.manifest, "run.steps=9", naming=["run.model", "cannot resume"])


@pytest.mark.parametrize("kind", [*KINDS, "full"])
def test_the_resolved_manifest_runs_again(tmp_path, tuned, kind):
    again = tuning(tmp_path, None)
    again.manifest = tuned[kind].folder / "run.pipe"
    again.run(f"run.dir={again.folder}")
    assert (again.weights_hash(), again.records("warning")) == (tuned[kind].weights_hash(), [])


@pytest.mark.parametrize("as_model", [True, False])
def test_training_goes_on_from_an_adapter(tmp_path, tuned, bases, as_model):
    final = tuned["lora"].folder / "final"
    settings = {"loader__split": "80/20", "trainer__lora_dropout": 0.5, "trainer__adapter": None if as_model else final}
    run = tuning(tmp_path, final if as_model else bases["gpt2"], None, **settings).run()
    assert run.records("eval")[0]["loss"] == pytest.approx(tuned["lora"].records("eval")[-1]["loss"], rel=1e-6)
    before, after = (json.loads((each / "adapter_config.json").read_text()) for each in (final, run.folder / "final"))
    assert Path(after.pop("base_model_name_or_path")).is_relative_to(run.folder / "origin")
    del before["base_model_name_or_path"]
    assert after == before | {"lora_dropout": 0.5}
    gradpipe("run", run.folder / "run.pipe", "run.steps=7")
    assert run.series("step")[-1] == 7


# ---- Using the result ----


@pytest.mark.parametrize("kind", KINDS)
def test_a_result_works_from_any_folder(tmp_path, monkeypatch, bases, kind):
    shutil.copytree(bases["llama"], tmp_path / "home/base")
    monkeypatch.chdir(tmp_path / "home")
    run = tuning(Path(), "base", kind, loader__valid="rows.jsonl", trainer__lr=0.05).run()
    first, last = (record["loss"] for record in run.records("eval"))
    assert answer("eval", "run")["loss"] == pytest.approx(last, rel=1e-6) and last < first
    monkeypatch.chdir(tmp_path)
    gradpipe("export", "home/run", "out")
    assert adapter_weights(Path("out")) == adapter_weights(Path("home/run/final"))
    forms, valid = ["home/run", "home/run/final", "home/run/checkpoints/step-000006", "out"], "home/rows.jsonl"
    for form in [*([each] for each in forms), ["home/base", "trainer.adapter=out"]]:
        assert answer("eval", *form, f"loader.valid={valid}")["loss"] == pytest.approx(last, rel=1e-5)
    samples = [answer("generate", form, "--prompt", "abc", "--tokens", 70)["ids"] for form in [*forms, "home/base"]]
    assert samples[1:4] == [samples[0]] * 3 and samples[4] != samples[0]
    refused("eval", "home/run", naming=["loader.valid", "rows.jsonl"])
    refused("predict", "out", "--text", "a", naming=["no classification head"])


@pytest.mark.parametrize(("family", "kind"), [("llama", "lora"), ("gpt2", "prompt"), ("bloom", "deep_prompt")])
def test_the_cache_gives_what_a_whole_pass_does(tmp_path, family, kind):
    model = write_json(tmp_path / "m/config.json", {**FAMILIES[family], "vocab_size": 128, "initializer_range": 0.5})
    folder = tuning(tmp_path, model, kind, run__steps=2).run().folder

    def greedy(prompt, tokens):
        return answer(
            "generate", folder, "--tokenizer=bytes", "--temperature=0", "--prompt", prompt, "--tokens", tokens
        )

    whole = greedy("abc", 8)
    text = whole["text"].partition("\0")[0]
    assert list(whole["text"].encode()) == whole["ids"] and len(set(text)) > 2
    assert [greedy("abc" + text[:known], 1)["ids"][0] for known in range(1, len(text))] == whole["ids"][1 : len(text)]


def test_a_chat_is_answered_and_ends(tmp_path, bases):
    chats = write_records(tmp_path / "chats.jsonl", [{"prompt": "a", "completion": "yes"}] * 4)
    settings = {"loader__data": chats, "loader__seq_len": 40, "run__steps": 60, "trainer__lr": 0.02}
    run = tuning(tmp_path, bases["llama"], "full", **settings).run()
    asking = ["generate", run.folder, "--chat", "a", "--temperature", 0]
    assert answer(*asking) == {"text": "yes", "ids": list(b"yes"), "stopped": True}
    assert gradpipe(*asking).stdout == "yes\n"
    refused(*asking, "--prompt", "a", naming=["not both"])
    refused("generate", run.folder, "--system", "a", naming=["--system needs --chat"])


def test_an_adapter_without_generation_settings_stops_where_its_base_does(tmp_path, bases):
    base = shutil.copytree(bases["llama"], tmp_path / "base")
    final = tuning(tmp_path, base, run__steps=1).run().folder / "final"
    asking = ["generate", final, "--prompt", "a", "--tokens", 1, "--temperature", 0]
    write_json(base / "generation_config.json", {"eos_token_id": answer(*asking)["ids"]})
    assert not answer(*asking)["stopped"]
    (final / "generation_config.json").unlink()
    assert answer(*asking)["stopped"]


@pytest.mark.parametrize("kind", ["lora", "prompt"])
def test_a_base_model_that_cannot_end_its_turn(tmp_path, kind):
    model = write_json(tmp_path / "m/config.json", {**TINY_LLAMA, "eos_token_id": 0})
    chats = write_records(tmp_path / "chats.jsonl", [{"prompt": "a", "completion": "b"}])
    run = tuning(tmp_path, model, kind, run__tokenizer="bytes", loader__data=chats, loader__seq_len=40)
    refused("run", run.manifest, naming=["may never end its turn", "trainer.tune=full"])
    run = tuning(tmp_path, model, "full", run__tokenizer="bytes", loader__data=chats, loader__seq_len=40).run()
    assert json.loads((run.folder / "final/generation_config.json").read_text())["eos_token_id"] in (256, [256])


@pytest.mark.parametrize("name", ["finetune-lora", "finetune-full", "qlora", "prompt-tune", "classify"])
def test_the_shipped_manifests_run(tmp_path, name):
    model = write_json(tmp_path / "m/config.json", {**TINY_LLAMA, "max_position_embeddings": 256})
    run = tuning(tmp_path, None)
    run.manifest = name
    assert gradpipe("new", name).stdout == (ROOT / f"pipelines/{name}.pipe").read_text()
    run.run(f"run.dir={run.folder}", f"run.model={model}", "run.tokenizer=bytes", "run.steps=2", "trainer.threads=1")
    assert (run.series("step"), len(run.records("eval")), run.records("warning")) == ([1, 2], 2, [])


# ---- What is refused ----


@pytest.mark.parametrize(
    ("kind", "override", "cause"),
    [
        ("lora", "trainer.lora_r=4", "is 4, but the adapter has 8"),
        ("lora", "trainer.lora_alpha=8", "is 8, but the adapter has 16"),
        ("lora", "trainer.rslora=true", "is true, but the adapter has false"),
        ("lora", "trainer.lora_targets=c_attn", "not the layers that the adapter has"),
        ("lora", "trainer.tune=prompt", "is prompt, but the adapter has lora"),
        ("prompt", "trainer.prompt_len=4", "is 4, but the adapter has 3"),
        ("deep_prompt", "trainer.tune=prompt", "but the adapter has deep_prompt"),
    ],
)
def test_keys_that_conflict_with_an_adapter(tmp_path, tuned, bases, kind, override, cause):
    run = tuning(tmp_path, bases["gpt2"], None, trainer__adapter=tuned[kind].folder)
    refused("run", run.manifest, override, naming=[override.partition("=")[0], cause])


@pytest.mark.parametrize(
    ("overrides", "naming"),
    [
        ("trainer.lora_targets=q_proj", ["trainer.lora_targets", "`q_proj`", "c_attn, c_proj, c_fc"]),
        ("trainer.lora_targets=c_attn,attn", ["trainer.lora_targets", "`attn`"]),
        ("trainer.lora_targets=wpe", ["trainer.lora_targets", "`wpe`"]),
        ("trainer.tune=prompt trainer.prompt_len=64", ["trainer.prompt_len", "64 positions"]),
        ("trainer.tune=prompt trainer.prompt_len=63 loader.seq_len=", ["trainer.prompt_len", "64 positions"]),
        ("loader.pack=true loader.seq_len=65", ["65 tokens", "64 positions", "loader.seq_len"]),
        ("trainer.tune=prompt loader.pack=true loader.seq_len=49", ["49 tokens and the prompt", "loader.seq_len"]),
    ],
)
@pytest.mark.parametrize("command", ["run", "check"])
def test_settings_that_the_model_cannot_take(tmp_path, bases, command, overrides, naming):
    run = tuning(tmp_path, bases["gpt2"], trainer__lora_dropout=None, loader__data="synthetic")
    refused(command, run.manifest, *overrides.split(), naming=naming)


def test_a_key_of_another_kind_is_pointed_out(tmp_path, bases):
    run = tuning(tmp_path, bases["llama"], "prompt", trainer__lora_r=4, trainer__replicas=2).run()
    assert [each["message"] for each in run.records("warning")] == ["trainer.lora_r has no effect on tune = prompt"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"use_qalora": True}, "use_qalora is not supported"),
        ({"peft_type": "IA3"}, '"IA3" is not supported'),
        ({"r": 4}, "lora_A"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "/no/such/base"),
        (("adapter_config.json", b"{"), "adapter_config.json"),
        (("adapter_model.safetensors", b"short"), "adapter_model.safetensors"),
        (("adapter_model.safetensors", None), "safetensors"),
        (("gradpipe_adapter.json", b'{"classes": [1]}'), "classes must be a list of texts"),
    ],
)
def test_broken_adapter_folders(tmp_path, tuned, damage, cause):
    folder = shutil.copytree(tuned["lora"].folder / "final", tmp_path / "adapter")
    if isinstance(damage, dict):
        write_json(folder / "adapter_config.json", json.loads((folder / "adapter_config.json").read_text()) | damage)
    elif damage[1] is None:
        (folder / damage[0]).unlink()
    else:
        (folder / damage[0]).write_bytes(damage[1])
    refused("run", tuning(tmp_path, folder, None).manifest, naming=[cause])
    refused("generate", folder, naming=[cause])


def test_an_adapter_that_is_not_for_this_base(tmp_path, tuned, bases):
    run, lora = tuning(tmp_path, bases["llama"], None), tuned["lora"].folder
    refused("run", run.manifest, f"trainer.adapter={lora}", naming=["trainer.adapter", "llama model"])
    refused("run", run.manifest, f"trainer.adapter={bases['gpt2']}", naming=["trainer.adapter", "not an adapter"])
    refused("run", run.manifest, f"trainer.adapter={lora}", f"run.model={lora}", naming=["an adapter itself"])
    wider = write_json(tmp_path / "wider/config.json", {**GPT2, "n_embd": 64})
    on_wider = ["run", run.manifest, f"trainer.adapter={lora}", f"run.model={wider}"]
    refused(*on_wider, naming=["does not hold the weights that the adapter was tuned on"])
    refused(*on_wider, "trainer.other_base=true", naming=["[8, 32]", "[8, 64]"])
