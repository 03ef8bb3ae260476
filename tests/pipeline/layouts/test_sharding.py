"""ZeRO, offload and recomputation: their memory, their plans, and what must go on working under them. test_layouts.py
has every pair of settings."""

import json
import os
import re
import shlex
import signal
import sys
from pathlib import Path

import pytest

from cases import CASES, TOLERANCE, gradpipe_run
from harness import ROOT, TINY_LLAMA, Run, gradpipe, refused, wait_until, write_json, write_records
from stored_reference import assert_follows_reference
from tuning_models import FAMILIES, answer, make_base, tuning

GRID = "replicas=2 tensor_parallel=2 zero=3 offload=all"
SEVEN_BILLION = {"model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
SEVEN_BILLION |= {"num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 4096}


def keys(layout):
    return [key if "." in key.partition("=")[0] else f"trainer.{key}" for key in layout.split()]


def resolved(run, key):
    return re.search(rf"^{key} *= *(\S+)", (run.folder / "run.pipe").read_text(), re.M)[1]


def deep_run(base, name, layers, **settings):
    """0.8 million parameters a layer, so that the state outweighs what any process needs to exist."""
    config = {**TINY_LLAMA, "hidden_size": 256, "intermediate_size": 790, "num_hidden_layers": layers}
    unsaved = {"checkpointer__every": "never", "checkpointer__at_end": "false"}
    return Run(base, name, run__model=write_json(base / "deep.json", config), run__steps=2, **unsaved, **settings)


# ---- The maths ----


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3-plain-sgd", "replicas=4 zero=1"),
        ("gpt2", "replicas=3 zero=2 loader.micro_batch=1 recompute=true"),
        ("qwen2-yarn-late-window", "replicas=4 zero=3 loader.micro_batch=1"),
        ("bloom-six-heads-post-norm-packed", "replicas=2 offload=all offload_blocks=3 loader.micro_batch=2"),
        ("llama", "offload=optimizer zero=2 loader.micro_batch=4"),
    ],
)
def test_a_layout_follows_pytorch(tmp_path, name, layout):
    assert_follows_reference(gradpipe_run(tmp_path, CASES[name]).run(*keys(layout)), name)


@pytest.mark.parametrize(
    ("family", "kind", "precision"),
    [("gpt2", "full", "fp32"), ("bloom", "deep_prompt", "fp16"), ("gpt2", "lora", "bf16")],
)
def test_recomputation_changes_no_bit_under_dropout(tmp_path, family, kind, precision):
    model = write_json(tmp_path / "config.json", FAMILIES[family])
    kept, again = (tuning(tmp_path, model, kind, name, trainer__precision=precision) for name in ("kept", "again"))
    assert again.run("trainer.recompute=true").weights_hash() == kept.run().weights_hash()
    assert again.series("grad_norm") == kept.series("grad_norm")
    assert again.series("device_bytes")[0] < kept.series("device_bytes")[0]


def test_random_weights_and_their_hash_do_not_depend_on_the_layout(tmp_path):
    runs = [Run(tmp_path, name, run__steps=1, trainer__lr=0) for name in ("plain", "zero", "grid")]
    for run, layout in zip(runs, ["", "replicas=3 zero=3", GRID], strict=True):
        run.run(*keys(layout))
    assert runs[0].weights_hash() == runs[1].weights_hash() == runs[2].weights_hash()


@pytest.mark.parametrize("layout", ["replicas=3 zero=1", "replicas=2 zero=3 offload=optimizer", GRID])
def test_an_overflow_is_skipped_everywhere_and_leaves_no_trace(tmp_path, layout):
    settings = {"run__steps": 12, "trainer__precision": "fp16", "trainer__loss_scale": 2**24, "loader__micro_batch": 1}
    plain, run = Run(tmp_path, "plain", **settings).run(), Run(tmp_path, **settings).run(*keys(layout))
    assert 0 < len(run.records("skip")) < 10 and run.series("loss_scale") == plain.series("loss_scale")
    assert run.series("loss") == pytest.approx(plain.series("loss"), rel=2e-3)


@pytest.mark.parametrize(("kind", "layout"), [("full", "replicas=3 zero=2"), ("lora", GRID)])
def test_inspection_and_the_tasks_losses_are_those_of_one_process(tmp_path, kind, layout):
    model = write_json(tmp_path / "config.json", TINY_LLAMA)
    settings = {"run__steps": 2, "trainer__optimizer": "sgd", "trainer__lr": 0.5, "trainer__inspect_every": 2}
    settings |= {"loader__data": f"chat={tmp_path / 'rows.jsonl'}", "loader__split": "85/15"}
    plain, run = (tuning(tmp_path, model, kind, name, **settings) for name in ("plain", "run"))
    (want,), (have,) = plain.run().records("inspect"), run.run(*keys(layout)).records("inspect")
    for ours, theirs in zip(have["tensors"], want["tensors"], strict=True):
        assert (ours.pop("name"), ours.pop("shape")) == (theirs.pop("name"), theirs.pop("shape"))
        assert ours == pytest.approx(theirs, rel=TOLERANCE, abs=1e-8)
    for event in ("step", "eval"):
        for ours, theirs in zip(run.records(event), plain.records(event), strict=True):
            assert ours["task_loss"] == pytest.approx(theirs["task_loss"], rel=TOLERANCE)
            assert (ours["rows"], ours["targets"]) == (theirs["rows"], theirs["targets"])


def test_a_spike_names_its_record_and_is_skipped(tmp_path):
    records = [{"input_ids": [1, 2] * 4}] * 140
    records[123] = {"input_ids": list(range(50, 66))}
    settings = {"loader__data": write_records(tmp_path / "rows.jsonl", records), "loader__shuffle": "false"}
    settings |= {"run__steps": 32, "trainer__schedule": "constant", "trainer__lr": 0.02, "trainer__on_spike": "skip"}
    run = Run(tmp_path, **settings).run(*keys(GRID))
    (spike,) = run.records("spike")
    assert (spike["step"], spike["skipped"], [each["line"] for each in spike["records"]]) == (31, True, [124])


def test_a_sharded_16_bit_base_is_evaluated_and_classifies(tmp_path):
    base = make_base(tmp_path / "base", TINY_LLAMA, "bf16")
    data = write_records(tmp_path / "rows.jsonl", [{"text": "ab" * (1 + i % 5), "label": i % 3} for i in range(7)])
    settings = {"run__model": base, "run__task": "classify", "run__steps": 3, "trainer__tune": "lora"}
    run = Run(tmp_path, loader__data=data, loader__valid=data, **settings).run(*keys("replicas=3 zero=3"))
    for layout in ("", "replicas=3 zero=3 offload=all loader.micro_batch=1"):
        report = answer("eval", run.folder, *keys(layout))
        assert report["loss"] == pytest.approx(run.records("eval")[-1]["loss"], rel=1e-5) and report["rows"] == 7


# ---- Memory ----


def proportional_bytes(pid):
    return 1024 * int(re.search(r"^Pss: *(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.M)[1])


def measure(run, layout):
    """The records' peak, and the operating system's count of the trainers between steps."""
    planned = run.check(*keys(layout))["device_bytes"]
    run.start("run.steps=100000", *keys(layout)).wait_for_step(2).ctl("pause")
    counted = sum(proportional_bytes(pid) for name, pid in run.pids().items() if name.startswith("trainer"))
    assert max(run.series("device_bytes")) == pytest.approx(planned, rel=0.01)
    return planned, counted


@pytest.mark.skipif("sanitized" in os.environ.get("GRADPIPE_BIN", ""), reason="the sanitizers have memory of their own")
def test_four_ranks_of_zero_3_with_recomputation_need_at_most_two_fifths(tmp_path):
    plain = measure(deep_run(tmp_path, "plain", 12), "replicas=4")
    sharded = measure(deep_run(tmp_path, "sharded", 12), "replicas=4 zero=3 recompute=true")
    assert sharded[0] <= 0.4 * plain[0] and sharded[1] <= 0.4 * plain[1]


@pytest.mark.parametrize(
    ("layout", "device", "host"),
    [
        ("zero=0", 18, 0),
        ("zero=1", 6 + 12 / 8, 0),
        ("zero=2", 2 + 16 / 8, 0),
        ("zero=3", 18 / 8, 0),
        ("offload=optimizer", 6, 18),
        ("offload=optimizer zero=2", 2, 18 / 8),
        ("offload=optimizer zero=3", 2 / 8, 18 / 8),
        ("offload=all zero=1", 0, 18 / 8),
        ("tune=lora lora_r=1 zero=3", 2 / 8, 0),
    ],
)
def test_the_bytes_of_a_parameter_are_the_manuals(tmp_path, layout, device, host):
    """What more layers add, with passes so short that their activations do not count. A GPU fills a pass up to
    dozens of tokens, so each layer keeps only its input."""
    short = {"loader__seq_len": 2, "loader__micro_batch": 1, "trainer__recompute": "true"}
    run = Run(tmp_path, loader__data="synthetic", run__tokenizer=None, **short)
    plans = []
    for layers in (2, 4):
        model = write_json(tmp_path / "config.json", SEVEN_BILLION | {"num_hidden_layers": layers})
        plans.append(run.check(f"run.model={model}", *keys(f"run.device=cuda device_memory=1T replicas=8 {layout}")))
    added = {
        key: plans[1].get(key, 0) - plans[0].get(key, 0) for key in ("parameters", "device_bytes", "offloaded_bytes")
    }
    assert added["device_bytes"] / added["parameters"] == pytest.approx(device, abs=0.01)
    assert added["offloaded_bytes"] / added["parameters"] == pytest.approx(host, abs=0.01)


def test_offload_trains_in_a_quarter_of_the_state_and_auto_keeps_what_fits(tmp_path):
    settings = {"trainer__clip": 0, "loader__micro_batch": 2}  # the same sums in the same order
    settings["trainer__recompute"] = "false"
    plain = deep_run(tmp_path, "plain", 6, **settings)
    state = 16 * plain.run().records("start")[0]["parameters"]
    refused(
        "run",
        plain.manifest,
        f"run.dir={tmp_path / 'none'}",
        f"trainer.device_memory={state // 4}",
        "trainer.offload=optimizer",
        naming=[state // 4, "trainer.offload=all"],
    )
    for offload, limit, level in [
        ("all", state // 4, "all"),
        ("auto", state * 2 // 5, "all"),
        ("auto", state * 3 // 4, "optimizer"),
        ("auto", 2 * state, "none"),
    ]:
        run = deep_run(
            tmp_path, f"{offload}-{level}", 6, trainer__offload=offload, trainer__device_memory=limit, **settings
        )
        planned = run.check()["device_bytes"]
        assert run.run().weights_hash() == plain.weights_hash()
        assert max(run.series("device_bytes")) == pytest.approx(planned, rel=0.01) and planned <= limit
        assert resolved(run, "offload") == level
        if offload == "auto" and level != "none":
            blocks = int(resolved(run, "offload_blocks"))
            fewer = keys(f"offload={level} offload_blocks={blocks - 1} device_memory=")
            assert run.check(*fewer)["device_bytes"] > limit


def test_an_automatic_micro_batch_keeps_to_the_limit(tmp_path):
    run = Run(tmp_path, loader__batch=32, loader__seq_len=64, run__steps=1)
    free = run.check()
    limit = free["device_bytes"] // 3
    assert run.check(f"trainer.device_memory={limit}")["micro_batch"] < free["micro_batch"]
    assert run.run(f"trainer.device_memory={limit}").series("device_bytes")[0] <= limit


def test_a_laptop_can_ask_whether_seven_billion_parameters_fit_eight_cards(tmp_path):
    model = write_json(tmp_path / "config.json", SEVEN_BILLION)
    run = Run(
        tmp_path,
        run__model=model,
        run__tokenizer=None,
        loader__data="synthetic",
        loader__seq_len=4096,
        loader__batch=64,
    )
    cards = keys("run.device=cuda replicas=8 device_memory=80G")
    plan = run.check(*cards, "trainer.zero=3")
    assert plan["fits"] and plan["parameters"] == 6_738_415_616
    assert 18 / 8 * plan["parameters"] < plan["device_bytes"] < (80 << 30) - plan["spare_bytes"]
    assert "a higher trainer.zero" in gradpipe("check", run.manifest, *cards).stderr
    cards += keys("recompute=false offload=none")
    line = refused("check", run.manifest, *cards, naming=["trainer.device_memory", 80 << 30, "trainer.zero=1"])
    assert int(re.search(r"\((\d+) bytes\)", line)[1]) > 18 * plan["parameters"]
    small = [*cards, "trainer.device_memory=8G", "loader.micro_batch=4"]
    line = refused("check", run.manifest, *small, naming=["trainer.offload=", "trainer.recompute=true"])
    for advice in line.partition("it fits with ")[2].split(", or "):
        assert run.check(*small, *advice.partition(" (")[0].split())["fits"]
    refused("run", run.manifest, "run.device=cpu", "trainer.device_memory=1M", naming=["makes it fit"])
    assert not run.records()


# ---- Refusals ----


@pytest.mark.parametrize(
    ("layout", "words"),
    [
        ("zero=4", ["trainer.zero"]),
        *(
            (f"device_memory={size}", ["trainer.device_memory", "12G"])
            for size in ("0", "12X", "G", "-1G", "inf", "9e99")
        ),
        ("offload_blocks=2", ["trainer.offload_blocks", "offload = optimizer or all"]),
        ("replicas=100 tensor_parallel=2", ["200", "128"]),
    ],
)
def test_a_bad_layout_is_refused(tmp_path, layout, words):
    refused("run", Run(tmp_path).manifest, *keys(layout), naming=words)


def claimant(port, direction, name, fact):
    return shlex.join(
        [sys.executable, str(ROOT / "tests/support/stages/python_claimant.py"), port, direction, name, json.dumps(fact)]
    )


@pytest.mark.parametrize(
    ("fact", "layout", "key"),
    [
        ({"changes_gradients": True, "shares": True}, "offload=optimizer", "trainer.offload"),
        ({}, "replicas=2 zero=1", "trainer.zero"),
        ({}, "tensor_parallel=2", "trainer.tensor_parallel"),
    ],
)
def test_an_averager_that_needs_the_gradients_is_refused(tmp_path, fact, layout, key):
    run = Run(tmp_path, averager__command=claimant("gradients", "both", "averaging", fact))
    refused("run", run.manifest, *keys(layout), naming=[key, "averager", "see the gradients"])


def test_a_loader_that_deals_by_peer_cannot_feed_a_split_model(tmp_path):
    fact = {"steps": 1, "micro_batch": 1, "longest_row": 4}
    unset = dict.fromkeys(["loader__data", "loader__batch", "loader__seq_len", "run__tokenizer", "run__steps"])
    run = Run(tmp_path, loader__command=claimant("batches", "out", "data", fact), run__epochs=None, **unset)
    gradpipe("check", run.manifest, *keys("replicas=2 zero=3"))
    refused("check", run.manifest, "trainer.tensor_parallel=2", naming=["trainer.tensor_parallel", "reads_replica"])


# ---- Recovery ----


def test_a_killed_trainer_and_averager_change_no_bit(tmp_path):
    settings = {"trainer__replicas": 3, "trainer__zero": 3, "trainer__schedule": "constant", "checkpointer__every": 5}
    run = Run(tmp_path, run__steps=100000, **settings).start()
    for count, victim in enumerate(["averager", "trainer.1", "trainer.0"], 1):
        run.wait_for_step(len(run.records("step")) + 7)
        os.kill(run.pids()[victim], signal.SIGKILL)
        wait_until(lambda: len(run.records("restart")) >= count, "a restart")  # noqa: B023
    run.wait_for_step(len(run.records("step")) + 7).process.send_signal(signal.SIGTERM)
    run.end(75)
    stopped = run.records()[-1]
    unbroken = Run(tmp_path, "unbroken", run__steps=stopped["step"], **settings).run()
    assert stopped["weights_hash"] == unbroken.weights_hash() and run.series("loss") == unbroken.series("loss")
