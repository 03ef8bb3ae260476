"""DoRA, patterns, LoRA on the tables, modules that train whole and added tokens: recovery, layouts and refusals."""

import json
import os
import shutil
import signal

import pytest

from harness import TINY_LLAMA, Run, gradpipe, refused, write_json, write_records
from tiny_tokenizers import END, gpt2_like, write_tokenizer
from tuning_models import GPT2, VARIANTS, adapter_weights, answer, make_base, tuning

CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}<|end|>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}a:{% endif %}"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"), {**TINY_LLAMA, "tie_word_embeddings": True})


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("variant", "replicas"), [("dora", 2), long("tokens", 2), long("tied", 1), long("prompt", 1), long("full", 2)]
)
def test_a_stop_and_a_kill_change_nothing(tmp_path, base, variant, replicas):
    own = {"kind": "full", "run__add_tokens": "<|end|>"} if variant == "full" else VARIANTS[variant]
    settings = own | {"trainer__replicas": replicas, "run__steps": 10**6, "trainer__schedule": "constant"}
    run = tuning(tmp_path, base, **settings, checkpointer__every=7).stop_after(3)
    run.start().wait_for_step(run.last_step() + 3)
    os.kill(next(pid for name, pid in run.pids().items() if name.startswith("trainer")), signal.SIGKILL)
    run.wait_for_step(run.last_step() + 10).process.send_signal(signal.SIGTERM)
    run.end(75)
    steps = f"run.steps={run.last_step() + 2}"
    assert run.run(steps).weights_hash() == tuning(tmp_path, base, name="calm", **settings).run(steps).weights_hash()


@pytest.mark.long
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("is_random", [False, True])
def test_layouts_and_branches_agree(tmp_path, base, variant, is_random):
    start = base / "config.json" if is_random else base
    settings = VARIANTS[variant] | {"run__tokenizer": "bytes", "checkpointer__every": 3, "trainer__eps": 1e-5}
    plain = tuning(tmp_path, start, **settings).run()
    layouts = [
        "replicas=3 trainer.zero=3 trainer.recompute=true",
        "tensor_parallel=2 loader.micro_batch=1",
        "offload=all",
        "chunk_tokens=8 trainer.recompute=true trainer.offload_inputs=2",
    ]
    for index, layout in enumerate(layouts):
        other = tuning(tmp_path, start, name=f"layout{index}", **settings).run(*f"trainer.{layout}".split())
        for field in ("loss", "grad_norm"):
            assert other.series(field) == pytest.approx(plain.series(field), rel=1e-4)
    for name, model in [("named", start), ("unnamed", None)]:
        branch = tuning(tmp_path, model, name=name, run__from=plain.checkpoint(3), **settings).run()
        assert branch.weights_hash() == plain.weights_hash()
    again = Run(tmp_path, "again")
    gradpipe("run", plain.folder / "run.pipe", f"run.dir={again.folder}")
    assert again.weights_hash() == plain.weights_hash()
    further = tuning(tmp_path, plain.folder, name="further", **settings | {"run__steps": 1}).run("trainer.lr=1e-30")
    assert adapter_weights(further.folder / "final") == adapter_weights(plain.folder / "final")
    valid = f"loader.valid={tmp_path / 'rows.jsonl'}"
    assert answer("eval", plain.folder, valid)["loss"] == answer("eval", further.folder / "final", valid)["loss"]


@pytest.mark.long
@pytest.mark.parametrize("variant", ["dora", "tied"])
def test_a_random_base_is_the_same_under_any_adapter(tmp_path, base, variant):
    settings = {"run__steps": 1, "run__tokenizer": "bytes", "trainer__lora_dropout": None}
    plain = tuning(tmp_path, base / "config.json", name="plain", **settings).run()
    changes = VARIANTS[variant] | {"run__add_tokens": None, "trainer__ensure_weight_tying": None}
    other = tuning(tmp_path, base / "config.json", **settings | changes).run()
    assert other.series("loss") == pytest.approx(plain.series("loss"), rel=1e-6)


@pytest.mark.parametrize("is_known", [False, long(True)])
def test_a_base_model_learns_to_end_its_turn(tmp_path, is_known):
    """A known token is one that the tokenizer and the table have, and that the base never trained."""
    base = make_base(tmp_path / "base", {**TINY_LLAMA, "tie_word_embeddings": True, "initializer_range": 0.3})
    if is_known:
        base = Run(tmp_path, "known", run__model=base, run__add_tokens="<|end|>", run__steps=1).run().folder / "final"
    start = shutil.copytree(base, tmp_path / "chatty")
    (start / "chat_template.jinja").write_text(TEMPLATE)
    data = write_records(tmp_path / "chats.jsonl", [CHAT] * 4)
    run = tuning(tmp_path, start, loader__data=data, run__steps=60, trainer__lr=0.02, trainer__lora_dropout=0)
    refused(
        "run",
        run.manifest,
        "loader.seq_len=32",
        naming=["run.add_tokens=<|end|>", "stop ids" if is_known else "plain text"],
    )
    run.run("run.add_tokens=<|end|>", "trainer.sample_prompts=a", "trainer.eval_every=60")
    assert run.records("sample")[-1]["answer"] == "b"
    assert json.loads((run.folder / "final/adapter_config.json").read_text())["trainable_token_indices"] == [257]
    gradpipe("export", run.folder, tmp_path / "merged", "--merge")
    for model in (run.folder, tmp_path / "merged"):
        said = answer("generate", model, "--chat", "a", "--temperature", 0)
        assert (said["text"], said["stopped"]) == ("b", True)


@pytest.mark.parametrize(
    ("kind", "rows", "tokenizer"), [("lora", 257, None), ("full", 264, None), long("full", 257, "bytes")]
)
def test_added_tokens_stay_with_the_weights(tmp_path, kind, rows, tokenizer):
    base = make_base(tmp_path / "base", {**TINY_LLAMA, "vocab_size": rows})
    data = write_records(tmp_path / "texts.jsonl", [{"text": "a<x>b<y>" * (1 + i % 3)} for i in range(8)])
    settings = {"loader__data": data, "checkpointer__every": 3, "run__tokenizer": tokenizer}
    parent = tuning(tmp_path, base, kind, run__add_tokens="<x>,<y>", **settings).run()
    branch = tuning(tmp_path, base, kind, "branch", run__from=parent.checkpoint(3), **settings)
    refused("run", branch.manifest, "run.add_tokens=<y>,<x>", naming=["run.add_tokens", "<x> as id 257", "id 258"])
    refused("run", branch.manifest, "run.add_tokens=<x>,<y>,<z>", naming=["<z>", "a branch cannot add"])
    assert branch.run().weights_hash() == parent.weights_hash()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (branch.folder / "final" / name).read_text() == (parent.folder / "final" / name).read_text()
    branch.run("run.steps=7")
    lack = ["<x> as id 257", "lacks it"]
    further = tuning(tmp_path, parent.folder, kind, "further", **settings)
    refused("run", further.manifest, f"run.tokenizer={base}", naming=["run.tokenizer", *lack])
    refused("eval", parent.folder, f"loader.valid={data}", f"run.tokenizer={base}", naming=lack)
    refused("generate", parent.folder, "--tokenizer", base, "--prompt", "a", naming=["--tokenizer", *lack])
    gradpipe("generate", parent.folder, "--tokenizer", branch.folder / "final", "--prompt", "<x>", "--tokens", 1)
    if rows == 257:
        refused("generate", parent.folder, "--base", "--prompt", "<y>", naming=["(<y>)", "the tuning added"])


def test_a_turn_that_ends_in_plain_text_needs_something_to_stop_at(tmp_path, base):
    words = write_tokenizer(tmp_path / "words", gpt2_like(), tokenizer_config={"eos_token": END})
    (words / "chat_template.jinja").write_text(TEMPLATE.replace("<|end|>", "### End"))
    data = write_records(tmp_path / "chats.jsonl", [CHAT] * 4)
    model = write_json(tmp_path / "config.json", {**TINY_LLAMA, "vocab_size": 264})
    run = tuning(tmp_path, model, "full", run__tokenizer=words, loader__data=data, loader__seq_len=32)
    refused("check", run.manifest, "run.add_tokens=<a>", naming=["plain text", "`run.add_tokens=<a>, ### End`"])
    refused("check", run.manifest, "run.add_tokens=<a> <b>", naming=["`<a> <b>`", "comma"])
    run.check("run.add_tokens=### End")
    write_records(data, [{"messages": [CHAT["messages"][0], {"role": "assistant", "content": "b" + END}]}] * 4)
    run.check()
    assert 259 in run.rows()[0]["input_ids"]
    run.run("run.steps=1")
    write_records(data, [CHAT] * 4)
    branch = [f"run.from={run.checkpoint(1)}", f"run.dir={tmp_path / 'branch'}", "run.steps=2"]
    assert "plain text" in gradpipe("run", run.manifest, *branch, code=2).stderr


@pytest.mark.long
def test_a_classifier_takes_them_too(tmp_path):
    data = write_records(
        tmp_path / "labelled.jsonl", [{"text": "a<x>" * (1 + i % 3), "label": i % 2} for i in range(8)]
    )
    settings = {"run__task": "classify", "run__add_tokens": "<x>", "trainer__train_modules": "score, ln_f"}
    run = tuning(tmp_path, make_base(tmp_path / "base", GPT2), loader__data=data, trainer__dora="true", **settings)
    refused("run", run.manifest, "trainer.lora_targets=lm_head", naming=["lora_targets", "lm_head"])
    gradpipe("export", run.run().folder, tmp_path / "merged", "--merge")
    tuned, merged = (
        answer("predict", model, "--text", "a<x>")["logits"] for model in (run.folder, tmp_path / "merged")
    )
    assert tuned == pytest.approx(merged, abs=1e-5)


@pytest.mark.parametrize(
    ("overrides", "naming"),
    [
        ("trainer.rank_pattern=q_proj", ["rank_pattern", "PATTERN:NUMBER"]),
        ("trainer.rank_pattern=q_proj:1.5", ["rank_pattern", "whole numbers"]),
        ("trainer.alpha_pattern=(q:2", ["alpha_pattern", "no regular expression"]),
        ("trainer.alpha_pattern=proj:2", ["alpha_pattern", "matches the end of no"]),
        ("trainer.train_modules=nrom", ["train_modules", "nrom"]),
        ("trainer.train_modules=layers", ["train_modules", "layers.0"]),
        ("trainer.train_modules=mlp trainer.lora_targets=up_proj", ["train_modules", "leaves it none"]),
        ("trainer.ensure_weight_tying=true", ["ensure_weight_tying", "train_modules"]),
        ("trainer.rank_pattern=[0-9]{1,2}.mlp.up_proj:4", ["rank_pattern", "comma"]),
        ("run.add_tokens=<a>,<a>", ["add_tokens", "twice"]),
        ("run.add_tokens=<a> trainer.lora_targets=lm_head", ["add_tokens", "both LoRA and"]),
        ("run.add_tokens=<a> trainer.train_modules=lm_head", ["add_tokens", "or neither"]),
    ],
)
def test_what_cannot_be_is_refused(tmp_path, base, overrides, naming):
    refused("check", tuning(tmp_path, base).manifest, *overrides.split(), naming=naming)


@pytest.mark.long
def test_an_adapter_keeps_its_own_settings(tmp_path, base):
    tuned = tuning(tmp_path, base, run__steps=1).run().folder
    further = tuning(tmp_path, tuned, name="further")
    for key in [
        "trainer.dora=true",
        "trainer.rank_pattern=q_proj:2",
        "trainer.train_modules=norm",
        "run.add_tokens=<a>",
    ]:
        refused("check", further.manifest, key, naming=[key.partition("=")[0], "the adapter"])
    config = json.loads((tuned / "final/adapter_config.json").read_text())
    shutil.copytree(tuned / "final", tmp_path / "edited", ignore=shutil.ignore_patterns(".*"))
    for indices, cause in [([1, 1], "each once"), ([-1], "each once"), ({"norm": [1]}, "`norm`"), ([1], "lack")]:
        write_json(tmp_path / "edited/adapter_config.json", {**config, "trainable_token_indices": indices})
        assert cause in gradpipe("generate", tmp_path / "edited", "--prompt", "a", code=2).stderr
