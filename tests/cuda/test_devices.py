"""Choosing a GPU, and fitting into it."""

import json
import re

import pytest

from harness import TINY_LLAMA, Run, gradpipe, refused, write_json

MIB = 1 << 20
WIDE = {**TINY_LLAMA, "hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8}
WIDE |= {"max_position_embeddings": 1024, "vocab_size": 32000}
LLAMA_8B = {**TINY_LLAMA, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
LLAMA_8B |= {"max_position_embeddings": 131072, "tie_word_embeddings": False}
NO_SAVINGS = {"trainer__recompute": "false", "trainer__offload": "none"}


def wide_run(tmp_path, **settings):
    model = write_json(tmp_path / "config.json", WIDE)
    return Run(tmp_path, run__model=model, loader__data="synthetic", loader__batch=64, loader__seq_len=1024, **settings)


def test_auto_takes_the_gpu_in_bf16_and_the_plan_is_the_real_peak(tmp_path):
    run = Run(tmp_path, run__steps=2, trainer__replicas=1)
    plan = run.check()
    assert max(run.run().series("device_bytes")) == pytest.approx(plan["device_bytes"], abs=64)
    resolved = (run.folder / "run.pipe").read_text()
    assert re.search(r"device\s+= cuda", resolved) and re.search(r"precision\s+= bf16", resolved)
    assert all(seconds > 0 for seconds in run.series("backward_seconds"))
    assert gradpipe("run", run.folder / "run.pipe").stdout.startswith("already finished")


def test_a_cpu_table_keeps_a_run_on_the_cpu(tmp_path):
    run = Run(tmp_path, run__steps=1, trainer__kernels="sse2")
    assert run.run().records("start")[0]["kernels"] == "sse2"
    refused("run", run.manifest, "run.device=cuda", naming=["trainer.kernels", "run.device = cuda"])


def test_each_gpu_gets_a_replica_and_without_nccl_the_host_sums(tmp_path, host_runner):
    host_runner(gpus=2)
    run = Run(tmp_path, run__steps=1).run()
    assert run.records("start")[0]["replicas"] == 2
    assert any("summed on the host" in each["message"] for each in run.records("warning"))
    other = Run(tmp_path, "other", trainer__reduce="nccl")
    refused("run", other.manifest, naming=["trainer.reduce", "no nccl plug-in"])


@pytest.mark.parametrize(("machine", "cause"), [({"gpus": 0}, "no GPU"), ({"major": 7}, "needs 7.5 or newer")])
def test_without_a_usable_gpu(tmp_path, host_runner, machine, cause):
    host_runner(**machine)
    run = Run(tmp_path, run__steps=1)
    refused("run", run.manifest, "run.device=cuda", naming=["run.device", cause])
    assert re.search(f"on the CPU .*{re.escape(cause)}", run.run().output.stdout)


def test_auto_picks_a_micro_batch_that_fits(tmp_path, host_runner):
    chosen = []
    for mebibytes in (80000, 4000, 2400):
        host_runner(bytes=mebibytes * MIB)
        done = gradpipe("check", wide_run(tmp_path).manifest, "--json")
        plan = json.loads(done.stdout)
        assert plan["device_bytes"] < mebibytes * MIB and "GPU memory" not in done.stderr
        chosen.append(plan["micro_batch"])
    assert chosen[0] == 32 > chosen[1] > chosen[2]


def test_a_resumed_run_keeps_its_micro_batch_on_a_larger_gpu(tmp_path, host_runner):
    run = Run(tmp_path, run__steps=1, loader__batch=9, loader__seq_len=64, loader__data="synthetic", **NO_SAVINGS)
    room = (1024 + 16) * MIB + run.check("loader.micro_batch=9", "trainer.precision=fp32")["device_bytes"]
    host_runner(bytes=room)
    before = run.check("trainer.precision=fp32")["micro_batch"]
    run.run("trainer.precision=fp32")
    host_runner(bytes=80000 * MIB)
    assert run.check("run.steps=2")["micro_batch"] == before < 9
    other = Run(
        tmp_path, "other", run__steps=1, loader__batch=9, loader__seq_len=64, loader__data="synthetic", **NO_SAVINGS
    )
    other.run("trainer.precision=fp32")
    host_runner(bytes=room)
    assert "not bit for bit" in gradpipe("check", other.manifest, "run.steps=2").stderr


@pytest.mark.parametrize(("mebibytes", "remedy"), [(4000, "loader.micro_batch="), (1700, "trainer.tune=lora")])
def test_too_little_memory_is_refused_before_step_1_with_what_would_fit(tmp_path, host_runner, mebibytes, remedy):
    host_runner(bytes=mebibytes * MIB)
    run = wide_run(tmp_path, loader__micro_batch=64, **NO_SAVINGS)
    line = refused("run", run.manifest, naming=["of GPU memory", remedy])
    needed, free = map(int, re.findall(r"\((\d+) bytes\)", line))
    assert needed > mebibytes * MIB > free > (mebibytes - 32) * MIB
    assert not run.records()
    for advice in line.partition("it fits with ")[2].split(", or "):
        assert "GPU memory" not in gradpipe("check", run.manifest, *advice.partition(" (")[0].split()).stderr


def test_auto_takes_nearly_all_the_rows_that_fit(tmp_path):
    run = wide_run(tmp_path, run__device="cuda")
    needed = (80 << 30) - run.check("trainer.device_memory=80G", "loader.micro_batch=12")["spare_bytes"]
    plan = run.check(f"trainer.device_memory={needed}", "loader.batch=48")
    assert (plan["micro_batch"], plan["remakes"]) == (12, False)


def test_results_are_made_again_only_where_memory_is_short_and_with_the_same_bits(tmp_path):
    model = write_json(tmp_path / "config.json", TINY_LLAMA | {"intermediate_size": 256})
    settings = {"run__model": model, "run__steps": 2, "run__device": "cuda", "loader__micro_batch": 4}
    roomy, tight = (Run(tmp_path, name, trainer__replicas=1, **settings) for name in ("roomy", "tight"))
    needed = (8 << 30) - roomy.check("trainer.device_memory=8G")["spare_bytes"]
    roomy.run(), tight.run(f"trainer.device_memory={needed - 1}")
    assert [run.records("start")[0]["remakes"] for run in (roomy, tight)] == [False, True]
    assert tight.series("device_bytes")[0] < roomy.series("device_bytes")[0]
    assert tight.weights_hash() == roomy.weights_hash()


def eight_billion_run(tmp_path, **settings):
    model = write_json(tmp_path / "config.json", LLAMA_8B)
    return Run(tmp_path, run__model=model, loader__data="synthetic", trainer__tune="lora", **settings)


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("recompute", [False, True])
def test_a_fixed_order_costs_little_memory_at_32768_tokens(tmp_path, rows, recompute):
    run = eight_billion_run(
        tmp_path,
        run__device="cuda",
        loader__batch=rows,
        loader__micro_batch=rows,
        loader__seq_len=32768 // rows,
        trainer__recompute=str(recompute).lower(),
        trainer__device_memory="1000G",
    )
    fixed, free = run.check(), run.check("trainer.deterministic=false")
    assert fixed["device_bytes"] <= 1.1 * free["device_bytes"]
    assert (1000 << 30) - fixed["spare_bytes"] <= 1.1 * ((1000 << 30) - free["spare_bytes"])


def test_no_scores_are_reserved_where_cudnn_keeps_no_order(tmp_path, host_runner):
    planned = {}
    for major in (8, 9):
        host_runner(major=major, bytes=80000 * MIB)
        planned[major] = wide_run(tmp_path, loader__micro_batch=32).check("trainer.device_memory=64G")
    assert planned[8]["spare_bytes"] > planned[9]["spare_bytes"] + 256 * MIB


def test_a_plan_without_a_gpu_says_so_and_finds_what_fits_one(tmp_path, host_runner):
    host_runner(gpus=0)
    run = eight_billion_run(tmp_path, loader__batch=8, loader__seq_len=4096, trainer__device_memory="24G")
    line = refused("check", run.manifest, naming=["of CPU memory in fp32", "run.device=cuda"])
    for advice in line.partition("it fits with ")[2].split(", or "):
        plan = run.check(*advice.partition(" (")[0].split())
        assert plan["fits"] and (plan["device"] == "cuda") == ("run.device=cuda" in advice)


def test_a_resumed_run_is_offered_only_what_it_may_change(tmp_path):
    run = Run(
        tmp_path, run__steps=1, run__device="cuda", trainer__replicas=1, loader__micro_batch=4, **NO_SAVINGS
    ).run()
    needed = (8 << 30) - run.check("run.steps=2", "trainer.device_memory=8G")["spare_bytes"]
    tight = ["run.steps=2", f"trainer.device_memory={needed - 50000}"]
    for advice in (
        refused("check", run.manifest, *tight, naming=["it fits with"]).split("it fits with ")[1].split(", or ")
    ):
        assert run.check(*tight, *advice.partition(" (")[0].split())["fits"]


def test_heads_that_are_too_wide_are_refused(tmp_path):
    def run(width):
        model = write_json(tmp_path / "config.json", TINY_LLAMA | {"head_dim": width, "num_hidden_layers": 1})
        return Run(tmp_path, run__model=model, run__steps=1, loader__batch=1, loader__seq_len=2, trainer__replicas=1)

    refused("run", run(1024).manifest, naming=["run.device", "heads are 1024 wide", "up to 512"])
    assert run(512).run("trainer.precision=fp32").records("start")[0]["kernels"] == "cuda"


def test_doctor_tries_each_kernel_in_each_precision():
    report = json.loads(gradpipe("doctor", "--device", "cuda", "--trials", 1, "--json").stdout)
    assert report["ok"] and "cuBLASLt" in report["devices"][0]["summary"]
    calls = report["devices"][0]["precisions"][1]["kernel_calls"]
    assert list(calls["matmul"]) == ["cublaslt"] and calls["attention"]["cudnn"] and calls["attention_grad"]["cudnn"]
    assert [(each["precision"], each["wrong"]) for each in report["devices"][0]["precisions"]] == [
        ("fp32", []),
        ("bf16", []),
        ("fp16", []),
    ]
