"""The record of a run and the commands that look at one."""

import fcntl
import json
import math
import os
import re
import shutil
import subprocess
import time

import pytest

from harness import BIN, GRADPIPE, ROOT, STORIES, Run, gradpipe, numbered_records, refused, write_records


def test_the_records(tmp_path):
    data = write_records(tmp_path / "rows.jsonl", numbered_records(20, length=7))
    before = time.time()
    run = Run(tmp_path, loader__data=data, loader__split="50/30/20", trainer__eval_every="epoch", run__steps=7).run()
    assert all(before <= record["time"] <= time.time() for record in run.records())
    assert run.series("epoch") == [1, 1, 1, 2, 2, 2, 3]
    assert [(r["rows"], r["tokens"], r["targets"]) for r in run.records("step")[:3]] == [
        (4, 28, 24),
        (4, 28, 24),
        (2, 14, 12),
    ]
    assert [(r["step"], r["split"], r["rows"]) for r in run.records("eval")] == [
        (0, "valid", 6),
        (3, "valid", 6),
        (6, "valid", 6),
        (7, "valid", 6),
        (7, "test", 4),
        (7, "best_test", 4),
    ]
    assert [record["event"] for record in run.records()][-3:] == ["checkpoint", "eval", "done"]
    for step in run.records("step"):
        parts = [step[f"{phase}_seconds"] for phase in ("forward", "backward", "optimizer")]
        assert min(parts) > 0 and sum(parts) + sum(step["wait_seconds"].values()) <= step["step_seconds"] + 1e-5
        assert step["wait_seconds"].keys() == {"loader", "averager", "checkpointer", "logger"}
        assert step["tokens_per_second"] == pytest.approx(step["tokens"] / step["step_seconds"], rel=0.02)
        assert step["host_bytes"] > step["device_bytes"] == max(step["phase_bytes"].values())


def test_tflops_counts_matmuls_and_visible_attention(tmp_path):
    step = Run(tmp_path, loader__data="synthetic", loader__batch=32).run().records("step")[-1]
    layer = 16 * 2 * 32 * (64 + 32 + 3 * 56) + 4 * 32 * (16 * 17 // 2)
    expected = 3 * 32 * (2 * layer + 15 * 2 * 32 * 257)
    assert step["tflops"] * 1e12 * step["step_seconds"] == pytest.approx(expected, rel=0.01)


def test_off_a_terminal_the_output_is_plain_lines(tmp_path):
    output = Run(tmp_path).run().output
    assert output.stderr == "" and "\r" not in output.stdout and "\033" not in output.stdout
    assert re.search(r"^step 6/6  loss \d\.\d{4}  [\d,]+ tokens/s", output.stdout, re.MULTILINE)


def test_a_viewer_that_never_reads_does_not_stop_the_run(tmp_path):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    run = Run(
        tmp_path,
        run__steps=10_000_000,
        loader__valid="synthetic",
        loader__rows=1,
        trainer__eval_every=1,
        checkpointer__every="never",
    )
    run.process = subprocess.Popen([GRADPIPE, "run", run.manifest], stdout=writer, stderr=subprocess.PIPE, text=True)
    Run.started.append(run.process)
    run.wait_for_step(300).process.terminate()
    run.end(75)
    os.close(reader)
    os.close(writer)


def test_tail(tmp_path):
    run = Run(tmp_path).run()
    metrics = (run.folder / "metrics.jsonl").read_text()
    assert (
        gradpipe("tail", run.folder, "--json").stdout == gradpipe("tail", run.folder, "-f", "--json").stdout == metrics
    )
    lines = gradpipe("tail", run.folder, "-n", 3).stdout.splitlines()
    assert len(lines) == 3 and lines[0].startswith(f"step 6/6  loss {run.series('loss')[-1]:.4f}")
    assert lines[2] == f"done at step 6; weights_hash {run.weights_hash()}"
    for command in ("tail", "status"):
        refused(command, tmp_path / "nowhere", naming=["nowhere", "No such file"])
        refused(command, tmp_path, naming=["not a run folder"])


def test_tail_follows_a_run_to_its_end(tmp_path):
    run = Run(tmp_path, run__steps=10_000_000).start().wait_for_step(1)
    with subprocess.Popen([GRADPIPE, "tail", "-f", "--json", run.folder], stdout=subprocess.PIPE, text=True) as tail:
        wanted, seen = run.series("step")[-1] + 200, []
        for line in tail.stdout:
            seen.append(json.loads(line))
            if seen[-1]["event"] == "step" and seen[-1]["step"] == wanted:
                run.process.terminate()
    run.end(75)
    assert tail.returncode == 0 and seen == run.records()


def test_text_from_data_cannot_steer_the_terminal(tmp_path):
    data = tmp_path / "rows\033[31m.jsonl"
    data.write_text('{"text": "fine"}\n{"\\u001b]0;title\\u0007": 1}\n')
    run = Run(tmp_path, loader__data=data, loader__on_bad_record="skip", run__steps=1).run()
    for shown in (run.output.stdout, gradpipe("tail", run.folder).stdout):
        assert "\\x1b]0;title" in shown and "\033" not in shown


def test_eval(tmp_path):
    run = Run(tmp_path, loader__split="99/1").run()
    last = run.records("eval")[-1]
    for overrides in ([], ["trainer.replicas=3"], ["loader.batch=7", "loader.micro_batch=2"]):
        result = json.loads(gradpipe("eval", run.folder, *overrides, "--json").stdout)
        assert result == {
            "loss": pytest.approx(last["loss"], rel=1e-6),
            "perplexity": pytest.approx(math.exp(last["loss"]), rel=1e-5),
            "rows": last["rows"],
            "targets": last["targets"],
        }
    (tmp_path / "other.txt").write_text("x" * 99)
    assert re.search(
        r"rows +7\ntargets +93\n", gradpipe("eval", run.folder, f"loader.valid={tmp_path / 'other.txt'}").stdout
    )
    for idle in ("trainer.lr=5", "checkpointer.keep=1", f"run.from={run.folder}"):
        refused("eval", run.folder, idle, naming=[idle.partition("=")[0], "no effect"])
    refused("eval", shutil.copytree(run.folder / "final", tmp_path / "moved"), naming=["loader.valid"])
    refused("eval", tmp_path / "nowhere", f"loader.valid={STORIES}", naming=["nowhere"])


def test_eval_runs_no_command_that_a_folder_names(tmp_path):
    run = Run(tmp_path, loader__split="99/1", trainer__command=f"touch {tmp_path}/ran; gradpipe-trainer").run()
    (tmp_path / "ran").unlink()
    gradpipe("eval", run.folder)
    assert not (tmp_path / "ran").exists()


def test_generate(tmp_path):
    (tmp_path / "rhyme.txt").write_text("the otter → the mill")
    run = Run(tmp_path, loader__data=tmp_path / "rhyme.txt", loader__seq_len=32, run__steps=150).run()

    def sample(*options):
        return gradpipe("generate", run.folder, "--prompt", "the o", *options).stdout

    assert sample("--temperature", 0) == sample("--temperature", 50, "--top-k", 1) == "the otter → the mill\n"
    assert sample("--temperature", 0, "--tokens", 3) == "the otte\n"
    wild = ["--temperature", 50, "--top-k", "all", "--tokens", 90]
    assert sample(*wild, "--seed", 1) == sample(*wild, "--seed", 1) != sample(*wild, "--seed", 2)
    assert not re.search("[\x00-\x08\x0b-\x1f]", sample(*wild))
    refused("generate", run.folder, "--tokens", "many", naming=["--tokens", "many"])
    refused("generate", tmp_path / "tiny/config.json", naming=["no weights"])


def test_the_option_reference_is_current():
    made = subprocess.check_output(["python3", ROOT / "scripts/option_reference.py", BIN], text=True)
    assert made == (ROOT / "docs/options.md").read_text(), "run `make docs`"
