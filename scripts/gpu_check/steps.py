"""The steps, and the parts that they make up, in the order of their value."""

import json
import os
import re
import shlex
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from .machine import REHEARSAL, SOURCE
from .node import LEAST_SECONDS, Command, Step
from .python_tests import python_tests
from .report import FAIL, PASS, SKIPPED, UNFINISHED, Result

PART_SECONDS = 560
TRIALS = "1" if REHEARSAL else "6"  # of each kernel; the sixth has attention's widest heads
NO_GPU = "no usable GPU"


def device(step: Step) -> Result:
    """One step of a small model, which takes far less time than doctor."""
    folder = step.folder / "run"
    settings = [
        f"run.dir={folder}",
        "run.device=cuda",
        "run.steps=1",
        f"run.model={SOURCE}/bench/models/rehearsal.json",
    ]
    settings += ["loader.data=synthetic", "loader.split=", "loader.batch=1", "loader.seq_len=2"]
    settings += ["trainer.replicas=1", "trainer.precision=fp32", "checkpointer.at_end=false"]
    done = step.run([step.build / "bin/gradpipe", "run", "pretrain", *settings])
    if done.code == 2:
        return Result(FAIL, f"{NO_GPU}: {done.output.strip().rpartition('run.device')[2].lstrip(': ')}")
    if done.code != 0:
        return done.failure()
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return Result(PASS, next(record["device"] for record in records if record["event"] == "start"))


def doctor(step: Step) -> Result:
    command: Command = [step.build / "bin/gradpipe", "doctor", "--device", "cuda", "--json"]
    done = step.run([*command, "--trials", TRIALS])
    opening = re.search(r"^\{", done.output, re.MULTILINE)
    if not opening:
        return done.failure()
    report = json.JSONDecoder().raw_decode(done.output, opening.start())[0]
    tables = [table for each in report["devices"] for table in each["precisions"]]
    wrong = [f"wrong in {table['precision']}: {text}" for table in tables for text in table["wrong"]]
    count = sum(table["kernels"] for table in tables)
    lines = [f"{count - len(wrong)} of {count} kernels agree with ref", *wrong[:6]]
    lines += [f"unserved in {table['precision']}: {text}" for table in tables for text in table["unserved"]]
    lines += [f"{each['device']}: {each['summary']}" for each in report["devices"]] + [f"NCCL: {report['nccl']}"]
    return Result(PASS if done.code == 0 and report["ok"] else FAIL, "\n".join(lines))


def kernels(step: Step) -> Result:
    chosen = [step.options.kernels] if step.options.kernels else []
    done = step.run([step.build / "tests/test_kernels", "cuda", *chosen])
    passed = re.findall(r"^\[ +OK \] (\w+)", done.output, re.MULTILINE)
    failed = sorted(set(re.findall(r"^\[ +FAILED +\] (\w+)$", done.output, re.MULTILINE)))
    if failed:
        return Result(FAIL, f"{len(passed)} passed; failed: {', '.join(failed)}")
    if done.code != 0:
        return done.failure()
    return Result(PASS, f"{len(passed)} passed") if passed else Result(FAIL, "no test ran")


def find_sanitizer() -> str | None:
    toolkits = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX") if os.environ.get(name)]
    toolkits += [Path(nvcc).resolve().parent.parent for nvcc in [shutil.which("nvcc")] if nvcc]
    toolkits += [*sorted(Path("/usr/local").glob("cuda*")), Path("/opt/cuda")]
    folders = [str(root / each) for root in toolkits for each in ("bin", "compute-sanitizer")]
    return shutil.which("compute-sanitizer", path=":".join(os.get_exec_path() + folders))


def sanitizer(step: Step) -> Result:
    if REHEARSAL and not step.options.sanitizer:
        return Result(SKIPPED, "compute-sanitizer needs a GPU")
    if not (program := step.options.sanitizer or find_sanitizer()):
        return Result(SKIPPED, "compute-sanitizer was not found; --sanitizer names it")
    command = [program, "--tool", step.name, "--error-exitcode", "99", "--print-limit", "20"]
    # Libraries probe with calls that are meant to fail, and their kernels' races are not ours to judge.
    command += ["--report-api-errors", "no"] if step.name == "memcheck" else ["--kernel-name", "kns=cuda_plugin"]
    # `gradpipe doctor` would only exec this program.
    command += [step.build / "bin/gradpipe-trainer", "doctor", "--device", "cuda"]
    done = step.run([*command, "--trials", TRIALS], off="cudnn" if step.name == "racecheck" else "")
    if "Device not supported" in done.output:
        return Result(SKIPPED, "compute-sanitizer does not support this device")
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (.*)", done.output)
    if summary and done.code in (0, 99):
        return Result(PASS if done.code == 0 else FAIL, summary[1])
    return Result(FAIL, "compute-sanitizer printed no summary") if done.code == 0 else done.failure()


def bench(options: str, step: Step) -> Result:
    figures = step.folder / "bench.json"

    def so_far() -> Result:
        works = json.loads(figures.read_text()) if figures.exists() else []
        return Result(UNFINISHED, "\n".join(work["summary"] for work in works), works)

    command = [sys.executable, str(SOURCE / "bench/gpu.py"), f"--build={step.build}", *options.split()]
    command += shlex.split(step.options.bench)
    seconds = min(step.seconds, step.node.seconds_left()) - LEAST_SECONDS
    limits = [f"--json={figures}", f"--logs={step.folder / 'runs'}", f"--seconds={seconds:.0f}"]
    done, result = step.run([*command, *limits], so_far, show=True, cwd=Path.cwd()), so_far()
    result.verdict = PASS if done.code == 0 else FAIL
    if done.code == 0 and not any(work["runs"] for work in result.works):
        result.verdict = SKIPPED
    elif broken := [work["name"] for work in result.works if work["gradpipe_failed"]]:
        result.repeat = [*command, f"--only={broken[0]}", "--no-peer", "--defaults-only", "--steps=3"]
    elif done.code != 0 and not any(work["failed"] for work in result.works):
        result.detail = f"{done.failure().detail}\n{result.detail}"
    return result


def training_files() -> list[str]:
    first = ["test_training.py", "test_devices.py"]
    with_own_steps = ["test_nccl.py", "test_families.py"]
    names = sorted(path.name for path in SOURCE.glob("tests/cuda/test_*.py") if path.name not in with_own_steps)
    return [f"tests/cuda/{name}" for name in dict.fromkeys([*first, *names])]


@dataclass(frozen=True)
class Check:
    take: Callable[[Step], Result]
    seconds: float  # its limit


@dataclass(frozen=True)
class Part:
    checks: dict[str, Check]
    side_by_side: bool = False  # or else each has the GPU to itself


REFERENCES = ["torch", "transformers"]
FAMILY_WORKS = "qwen3.5-0.8b,granite-1b-a400m,gemma3-1b"
DEVICE = Check(device, 90)
PARTS = {
    "first": Part(
        {
            "llama": Check(partial(python_tests, ["tests/node/test_llama.py"], 4, REFERENCES), 240),
            "speed": Check(partial(bench, "--only=qwen2.5-0.5b,lora,ragged --no-peer --defaults-only"), 300),
        }
    ),
    "checks": Part(
        {
            "doctor": Check(doctor, 300),
            "resume": Check(partial(python_tests, ["tests/node/test_resume.py"], 2, []), 300),
            "training": Check(partial(python_tests, training_files(), 8, []), 420),
            "kernels": Check(kernels, 420),
            "parity": Check(partial(python_tests, ["tests/node/test_live_parity.py"], 2, REFERENCES), 300),
            "nccl": Check(partial(python_tests, ["tests/cuda/test_nccl.py"], 1, []), 300),
        },
        side_by_side=True,
    ),
    "bench": Part({"bench": Check(partial(bench, "--only=qwen2.5-0.5b,lora,ragged"), float("inf"))}),
    "families": Part(
        {
            "families": Check(partial(python_tests, ["tests/cuda/test_families.py"], 8, []), 420),
            "shapes": Check(partial(bench, f"--only={FAMILY_WORKS} --no-peer --defaults-only"), float("inf")),
        }
    ),
    "sanitizers": Part({"memcheck": Check(sanitizer, 500), "racecheck": Check(sanitizer, 500)}, side_by_side=True),
    "models": Part({"models": Check(partial(bench, "--only=gpt2-124m,resnet-50,qwen2.5-1.5b"), float("inf"))}),
}
STEPS = ["device", *(name for part in PARTS.values() for name in part.checks)]
