"""Runs every check that needs a GPU, each with a time limit and a log, and ends with a table.

Exits 0 if nothing failed, 1 if something did, and 2 if there is no GPU. With GRADPIPE_PLUGINS naming the host runner's
folder it is a rehearsal, at tiny sizes.
"""

import argparse
import importlib.util
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn
from xml.etree import ElementTree

SOURCE = Path(__file__).resolve().parent.parent
IN_BUNDLE = (SOURCE.parent / "lib/bundled").is_dir()
REHEARSAL = "GRADPIPE_PLUGINS" in os.environ
NO_GPU_RESULT = "REHEARSAL: the host runner stood in for the GPU. This is NOT a GPU result."
FEATURES = ("graphs", "cudnn", "pinning")
PASS, FAIL, SKIPPED = "pass", "FAIL", "skipped"
LEAST_SECONDS, RETRY_SECONDS = 5, 45
LOG_BYTES = 1 << 20
# PyTorch must keep its own copies of NVIDIA's libraries, so these steps pass the path on to gradpipe alone.
STEPS_WITH_PYTORCH, LIBRARIES_VARIABLE = ("parity", "bench"), "GRADPIPE_TEST_LIBRARIES"

Command = Sequence[str | Path]


@dataclass
class Result:
    verdict: str
    detail: str
    seconds: float = 0


@dataclass
class Finished:
    code: int | None  # None if it ran out of time
    output: str

    def failure(self) -> Result:
        lines = [line.strip() for line in self.output.splitlines() if line.strip()]
        last = f": {lines[-1][:160]}" if lines else ""
        if self.code is None:
            return Result(FAIL, f"out of time{last}")
        return Result(FAIL, f"signal {-self.code}{last}" if self.code < 0 else f"exit {self.code}{last}")


def refuse(cause: str) -> NoReturn:
    print(f"gpu-check: {cause}", file=sys.stderr)
    sys.exit(2)


def toolkit_folders() -> list[Path]:
    named = [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX") if os.environ.get(name)]
    named += [Path(nvcc).resolve().parent.parent for nvcc in [shutil.which("nvcc")] if nvcc]
    return [*named, *sorted(Path("/usr/local").glob("cuda*")), Path("/opt/cuda"), Path("/usr/local/nvidia")]


def library_folders() -> list[Path]:
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*/lib"))]
    return wheels + [root / name for root in [*toolkit_folders(), Path(sys.prefix)] for name in ("lib64", "lib")]


def find_libraries(plugins: Path) -> tuple[str, list[str]]:
    """LD_LIBRARY_PATH with the folders that the plug-ins need, and the libraries that are still missing."""
    path = [each for each in os.environ.get("LD_LIBRARY_PATH", "").split(":") if each]

    def resolve() -> tuple[str, list[str]]:
        environment = {**os.environ, "LD_LIBRARY_PATH": ":".join(path), "LC_ALL": "C"}
        listing = subprocess.run(["ldd", *plugins.glob("*.so")], env=environment, capture_output=True, text=True).stdout
        return listing, sorted(set(re.findall(r"(\S+) => not found", listing)))

    listing, missing = resolve()
    for folder in library_folders():
        if any((folder / name).exists() for name in missing):
            path.append(str(folder))
            listing, missing = resolve()
    # These two open their other parts by name, which the plug-ins' own search path does not serve.
    path += re.findall(r"lib(?:nvrtc|cudnn)\.so\S* => (/.*)/[^/]* \(0x", listing)
    return ":".join(dict.fromkeys(path)), missing


def ask_driver(fields: str) -> str:
    with suppress(OSError, subprocess.SubprocessError):
        command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]
        return subprocess.check_output(command, text=True, timeout=10, stderr=subprocess.DEVNULL).strip()
    return ""


def clipped(path: Path) -> str:
    raw = path.read_bytes()
    if len(raw) > LOG_BYTES:
        raw = raw[: LOG_BYTES // 2] + b"\n[...]\n" + raw[-LOG_BYTES // 2 :]
    return raw.decode(errors="replace")


class Node:
    """The machine under test: its programs, their environment, the time left, and the results so far."""

    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self.options, self.scratch = options, scratch
        self.build: Path = options.build.resolve()
        self.logs: Path = options.logs.resolve()
        self.deadline: float = time.monotonic() + options.seconds
        self.stopping, self.lock = threading.Event(), threading.Lock()
        self.results: dict[str, Result] = {}
        self.environment = {**os.environ, "GRADPIPE_BIN": str(self.build / "bin"), "HF_HUB_OFFLINE": "1"}
        self.environment |= {"PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1", "LC_ALL": "C.UTF-8"}
        # Plug-ins that happen to be installed beside pytest are slow to load, and may not load at all.
        self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        if REHEARSAL:
            self.environment["GRADPIPE_PLUGINS"] = os.path.abspath(os.environ["GRADPIPE_PLUGINS"])
            self.environment.pop("GRADPIPE_TEST_GPU", None)
        else:
            self.environment["GRADPIPE_TEST_GPU"] = "1"
        self.notes = [f"archive of {(SOURCE.parent / 'VERSION').read_text().strip()}"] if IN_BUNDLE else []
        if os.environ.get("GRADPIPE_CUDA_OFF"):
            self.notes.append(f"turned off throughout: {os.environ['GRADPIPE_CUDA_OFF']}")
        if not REHEARSAL:
            path, missing = find_libraries(self.build / "lib/gradpipe")
            if path != os.environ.get("LD_LIBRARY_PATH", ""):
                self.environment[LIBRARIES_VARIABLE] = path
                self.notes.append(f"gradpipe runs with LD_LIBRARY_PATH={shlex.quote(path)}")
            if missing:
                self.notes.append(f"libraries not found: {', '.join(missing)}")

    def seconds_left(self) -> float:
        return 0 if self.stopping.is_set() else self.deadline - time.monotonic()

    def run(self, name: str, command: Command, seconds: float, off: str = "", show: bool = False) -> Finished:
        start, log = time.monotonic(), self.scratch / f"{name}.log"
        environment = dict(self.environment)
        if LIBRARIES_VARIABLE in environment and not name.startswith(STEPS_WITH_PYTORCH):
            environment["LD_LIBRARY_PATH"] = environment[LIBRARIES_VARIABLE]
        if off:
            environment["GRADPIPE_CUDA_OFF"] = ",".join(filter(None, [os.environ.get("GRADPIPE_CUDA_OFF"), off]))
        with log.open("wb") as output, log.open(errors="replace") as follower:
            process = subprocess.Popen(
                command,
                cwd=SOURCE,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            while process.poll() is None and time.monotonic() < start + seconds and self.seconds_left() > 0:
                time.sleep(0.05)
                print(follower.read() if show else "", end="", flush=True)
            code = process.poll()
            # SIGINT lets pytest say where it was and write its report. A run's stages die with their supervisor.
            for number in (signal.SIGINT, signal.SIGKILL):
                with suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, number)
                    process.wait(3)
            print(follower.read() if show else "", end="", flush=True)
        finished = Finished(code, clipped(log))
        ending = "out of time" if code is None else f"exit {code}"
        with self.lock, (self.logs / "all.log").open("a", encoding="utf-8") as everything:
            print(f"===== {name}: {ending}\n$ {shlex.join(map(str, command))}\n{finished.output}", file=everything)
        return finished

    def narrow_down(self, name: str, command: Command) -> str:
        """Repeats what failed until it passes: as it was, lest a feature be blamed for chance or for a time limit,
        then with each feature off, then with all."""
        for off in ("", *FEATURES, ",".join(FEATURES)):
            if self.seconds_left() < LEAST_SECONDS:
                return "no time was left to narrow it down"
            label = f"{name}-without-{off.replace(',', '-')}" if off else f"{name}-repeated"
            if self.run(label, command, RETRY_SECONDS * self.options.patience, off).code == 0:
                return f"passes with GRADPIPE_CUDA_OFF={off}" if off else "passes when repeated alone"
        return f"also fails without {', '.join(FEATURES)}"

    def take_step(self, name: str) -> None:
        start, (step, seconds) = time.monotonic(), STEPS[name]
        try:
            if self.seconds_left() < LEAST_SECONDS:
                result = Result(FAIL, "not run: interrupted" if self.stopping.is_set() else "not run: no time was left")
            else:
                result = step(self, name, seconds * self.options.patience)
        except Exception as cause:  # the other steps are still worth their time
            result = Result(FAIL, f"{type(cause).__name__}: {cause}")
        result.seconds = time.monotonic() - start
        with self.lock:
            self.results[name] = result
            print(f"{name}: {result.verdict} after {result.seconds:.0f} s", flush=True)
            (self.logs / "summary.txt").write_text(self.table(), encoding="utf-8")

    def table(self) -> str:
        lines = [*self.notes, f"{'step':<11}{'result':<8}{'seconds':>7}  figure, or why"]
        for name in (name for name in STEPS if name in self.results):
            result = self.results[name]
            detail = result.detail.replace("\n", "\n" + " " * 28)
            lines.append(f"{name:<11}{result.verdict:<8}{result.seconds:>7.0f}  {detail}")
        return "\n".join([NO_GPU_RESULT, *lines, NO_GPU_RESULT] if REHEARSAL else lines) + "\n"

    def pack_logs(self) -> None:
        """Each step's log, and the logs and records of the runs that it left."""
        with tarfile.open(self.logs / "logs.tar.gz", "w:gz") as archive:
            for path in sorted(self.scratch.rglob("*")):
                wanted = path.suffix in (".log", ".xml", ".pipe") or path.name == "metrics.jsonl"
                if wanted and path.is_file() and path.stat().st_size < 8 * LOG_BYTES:
                    archive.add(path, Path("logs") / path.relative_to(self.scratch))


def lacks(*modules: str) -> Result | None:
    absent = [name for name in modules if not importlib.util.find_spec(name)]
    return Result(SKIPPED, f"{sys.executable} has no {' or '.join(absent)}; PYTHON names another") if absent else None


def doctor(node: Node, name: str, seconds: float) -> Result:
    command: Command = [node.build / "bin/gradpipe", "doctor", "--device", "cuda", "--json"]
    done = node.run(name, [*command, "--trials", "1" if REHEARSAL else "6"], seconds)
    if done.code == 2:
        refuse("\n".join([f"no usable GPU: {done.output.strip().removeprefix('gradpipe doctor: ')}", *node.notes]))
    opening = re.search(r"^\{", done.output, re.MULTILINE)
    if not opening:
        return done.failure()
    report = json.JSONDecoder().raw_decode(done.output, opening.start())[0]
    node.notes += [f"{each['device']}: {each['summary']}" for each in report["devices"]] + [f"NCCL: {report['nccl']}"]
    tables = [table for each in report["devices"] for table in each["precisions"]]
    wrong = [f"{table['precision']}: {text}" for table in tables for text in table["wrong"]]
    count = sum(table["kernels"] for table in tables)
    plans = [
        f"{sum(table.get('cudnn_plans', {}).get(kind, 0) for table in tables)} {kind}"
        for kind in ("trusted", "declined", "wrong")
    ]
    figure = f"{count - len(wrong)} of {count} kernels agree with ref; cuDNN's plans: {', '.join(plans)}"
    return Result(PASS if done.code == 0 and report["ok"] else FAIL, "\n".join([figure, *wrong[:3]]))


def kernels(node: Node, name: str, seconds: float) -> Result:
    chosen = [node.options.kernels] if node.options.kernels else []
    done = node.run(name, [node.build / "tests/test_kernels", "cuda", *chosen], seconds)
    passed = re.findall(r"^\[ +OK \] (\w+)", done.output, re.MULTILINE)
    failed = sorted(set(re.findall(r"^\[ +FAILED +\] (\w+)$", done.output, re.MULTILINE)))
    if failed:
        return Result(FAIL, f"{len(passed)} passed; failed: {', '.join(failed)}")
    if done.code != 0:
        return done.failure()
    return Result(PASS, f"{len(passed)} passed") if passed else Result(FAIL, "no test ran")


def sanitizer(node: Node, name: str, seconds: float) -> Result:
    if REHEARSAL and not node.options.sanitizer:
        return Result(SKIPPED, "compute-sanitizer needs a GPU")
    folders = [str(root / each) for root in toolkit_folders() for each in ("bin", "compute-sanitizer")]
    program = node.options.sanitizer or shutil.which("compute-sanitizer", path=":".join(os.get_exec_path() + folders))
    if not program:
        return Result(SKIPPED, "compute-sanitizer was not found; --sanitizer names it")
    command = [program, "--tool", name, "--error-exitcode", "99", "--print-limit", "20"]
    # Libraries probe with calls that are meant to fail, and their kernels' races are not ours to judge.
    command += ["--report-api-errors", "no"] if name == "memcheck" else ["--kernel-name", "kns=cuda_plugin"]
    # `gradpipe doctor` would only exec this program.
    command += [node.build / "bin/gradpipe-trainer", "doctor", "--device", "cuda"]
    trials = "1" if REHEARSAL else "3"
    done = node.run(name, [*command, "--trials", trials], seconds, off="cudnn" if name == "racecheck" else "")
    if "Device not supported" in done.output:
        return Result(SKIPPED, "compute-sanitizer does not support this device")
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (.*)", done.output)
    if summary and done.code in (0, 99):
        return Result(PASS if done.code == 0 else FAIL, summary[1])
    return Result(FAIL, "compute-sanitizer printed no summary") if done.code == 0 else done.failure()


def pytest_command(node: Node, name: str) -> Command:
    return [sys.executable, "-m", "pytest", "-vv", "-rfEs", "--tb=short", f"--basetemp={node.scratch / name}"]


def python_tests(paths: list[str], needs: list[str], node: Node, name: str, seconds: float) -> Result:
    """Tests give their key figure as a property of the suite."""
    if absence := lacks("pytest", *needs):
        return absence
    report = node.scratch / f"{name}.xml"
    done = node.run(name, [*pytest_command(node, name), f"--junitxml={report}", *paths], seconds)
    if not report.exists():
        return done.failure()
    tree = ElementTree.parse(report)
    cases = [case for case in tree.iter("testcase") if case.get("name")]
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    reasons = [each.get("message", "") for each in tree.iter("skipped")]
    passed = len(cases) - len(failed) - len(reasons)
    parts = [f"{passed} passed", *(each.get("value", "") for each in tree.iter("property"))]
    parts += [f"{len(reasons)} skipped ({reasons[0][:100]})"] if reasons else []
    if done.code == 0:
        return Result(PASS, "; ".join(parts)) if passed else Result(SKIPPED, "; ".join(sorted(set(reasons))))
    # The first that failed, or else the one that was running.
    culprit = re.search(r"^(\S+::.+?) (?:FAILED|ERROR|$)", done.output, re.MULTILINE)
    if not culprit:
        return done.failure()
    test = culprit[1]
    parts += [f"{len(failed)} failed"] * bool(failed) + ["out of time"] * (done.code is None)
    cure = node.narrow_down(name, [*pytest_command(node, f"{name}-again"), test])
    return Result(FAIL, f"{'; '.join(parts)}\n{test}: {cure}")


def bench(node: Node, name: str, _: float) -> Result:
    report = node.logs / "bench.json"
    command: Command = [sys.executable, SOURCE / "bench/gpu.py", f"--build={node.build}"]
    command = [*command, *shlex.split(node.options.bench)]
    seconds = node.seconds_left()
    limits = [f"--json={report}", f"--logs={node.scratch / name}", f"--seconds={seconds - LEAST_SECONDS:.0f}"]
    done = node.run(name, [*command, *limits], seconds, show=True)
    works = json.loads(report.read_text()) if report.exists() else []
    lines = [work["summary"] for work in works]
    if done.code == 0:
        return Result(PASS, "\n".join(lines))
    broken = [work["name"] for work in works if work["gradpipe_failed"]]
    if broken:
        lines.append(node.narrow_down(name, [*command, f"--only={broken[0]}", "--no-peer", "--steps=2"]))
    elif not any(work["failed"] for work in works):
        lines.append(done.failure().detail)
    return Result(FAIL, "\n".join(lines))


NCCL_TESTS = "tests/cuda/test_nccl.py"
# Each step, and its limit in seconds. The benchmark has the GPU to itself for the time that is left.
STEPS: dict[str, tuple[Callable[[Node, str, float], Result], float]] = {
    "doctor": (doctor, 90),
    "kernels": (kernels, 180),
    "training": (partial(python_tests, ["tests/cuda", f"--ignore={NCCL_TESTS}"], []), 210),
    "parity": (partial(python_tests, ["tests/node/test_live_parity.py"], ["torch", "transformers"]), 150),
    "nccl": (partial(python_tests, [NCCL_TESTS], []), 120),
    "memcheck": (sanitizer, 150),
    "racecheck": (sanitizer, 150),
    "bench": (bench, 0),
}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    build = SOURCE.parent if IN_BUNDLE else SOURCE / "build"
    parser.add_argument("--build", type=Path, default=build, help="the folder with bin/ and lib/")
    parser.add_argument("--logs", type=Path, help="the folder for summary.txt, all.log, bench.json and logs.tar.gz")
    parser.add_argument("--steps", default=",".join(STEPS), help="some of %(default)s; doctor always runs")
    parser.add_argument("--seconds", type=float, default=560, help="the limit for everything (%(default)s)")
    parser.add_argument("--patience", type=float, default=1, help="multiplies each step's own limit")
    parser.add_argument("--jobs", type=int, help="checks that run at once: one for every two cores, unless set")
    parser.add_argument("--kernels", metavar="PATTERN", help="which kernel tests to run, such as 'attention*'")
    parser.add_argument("--sanitizer", type=os.path.abspath, metavar="PROGRAM", help="where compute-sanitizer is")
    parser.add_argument("--bench", default="", metavar="OPTIONS", help="for bench/gpu.py, as --bench='--only NAME'")
    options = parser.parse_args()
    options.steps = options.steps.replace(",", " ").split()
    options.logs = options.logs or (Path() if IN_BUNDLE else options.build) / "gpu-check-logs"
    if unknown := [name for name in options.steps if name not in STEPS]:
        refuse(f"there is no step {unknown[0]}; the steps are {', '.join(STEPS)}")
    if not (options.build / "bin/gradpipe").exists():
        refuse(f"{options.build}/bin/gradpipe is not there; `make gpu-check` builds it")
    return options


def take_steps(node: Node) -> None:
    chosen = [name for name in STEPS if name in node.options.steps]
    node.take_step("doctor")
    shareable = "Exclusive" not in ask_driver("compute_mode")
    jobs = node.options.jobs or (len(os.sched_getaffinity(0)) // 2 if shareable else 1)
    with ThreadPoolExecutor(max(jobs, 1)) as pool:
        list(pool.map(node.take_step, [name for name in chosen if name not in ("doctor", "bench")]))
    if "bench" in chosen:
        node.take_step("bench")


def main() -> int:
    options = parse_options()
    try:
        options.logs.mkdir(parents=True, exist_ok=True)
        for name in ("summary.txt", "bench.json", "logs.tar.gz"):
            (options.logs / name).unlink(missing_ok=True)
        (options.logs / "all.log").write_text(f"{time.ctime()}\nPython {sys.version} at {sys.executable}\n")
    except OSError as cause:
        refuse(f"the logs cannot be written, and --logs names another folder: {cause}")
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        node = Node(options, Path(scratch))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: node.stopping.set())
        take_steps(node)
        print(f"\n{node.table()}logs: {node.logs}", flush=True)
        node.pack_logs()
    return int(any(result.verdict == FAIL for result in node.results.values()))


if __name__ == "__main__":
    sys.exit(main())
