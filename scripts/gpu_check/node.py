"""Running a step's programs within its time, and keeping the report up to date meanwhile."""

import argparse
import os
import shlex
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .machine import REHEARSAL, SOURCE, environment_without_secrets
from .report import FAIL, OUTPUT_BYTES, UNFINISHED, Report, Result, Row, clipped, read_logs

Command = Sequence[str | Path]

FEATURES = ("graphs", "cudnn", "pinning")
LEAST_SECONDS, RETRY_SECONDS, REPORT_SECONDS = 5, 60, 1
# Runs its arguments, and kills their process group when its input closes. So nothing keeps the GPU after a SIGKILL.
WITH_LIFELINE = ["sh", "-c", 'exec 3<&0; (read -r _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-', "sh"]


@dataclass
class Finished:
    code: int | None  # None if it was stopped
    output: str

    def ending(self) -> str:
        if self.code is None:
            return "out of time, or interrupted"
        return f"signal {-self.code}" if self.code < 0 else f"exit {self.code}"

    def failure(self) -> Result:
        lines = [line.strip() for line in self.output.splitlines() if line.strip()]
        return Result(FAIL, f"{self.ending()}: {lines[-1][:160]}" if lines else self.ending())


class Node:
    """The machine under test: its programs, their environment, and the time left."""

    def __init__(self, options: argparse.Namespace, report: Report, scratch: Path) -> None:
        self.options, self.report, self.scratch = options, report, scratch
        self.build: Path = options.build.resolve()
        self.deadline = 0.0
        self.stopping, self.lock = threading.Event(), threading.Lock()
        self.environment = environment_without_secrets()
        self.environment |= {"GRADPIPE_BIN": str(self.build / "bin"), "HF_HUB_OFFLINE": "1", "LC_ALL": "C.UTF-8"}
        self.environment["PYTHONUNBUFFERED"] = "1"
        # Plug-ins that happen to be installed beside pytest are slow to load, and may not load at all.
        self.environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        if REHEARSAL:
            self.environment["GRADPIPE_PLUGINS"] = os.path.abspath(os.environ["GRADPIPE_PLUGINS"])
            self.environment.pop("GRADPIPE_TEST_GPU", None)
        else:
            self.environment["GRADPIPE_TEST_GPU"] = "1"

    def seconds_left(self) -> float:
        return 0 if self.stopping.is_set() else self.deadline - time.monotonic()


class Step:
    """One step under way. Whatever it writes under `folder` in a file named *.log goes into the report."""

    def __init__(self, node: Node, name: str, seconds: float) -> None:
        self.node, self.name, self.seconds = node, name, seconds * node.options.patience
        self.options, self.build, self.folder = node.options, node.build, node.scratch / name
        self.folder.mkdir()
        turned_off = os.environ.get("GRADPIPE_CUDA_OFF", "")
        self.row = Row(Result(UNFINISHED, ""), node.report.build, REHEARSAL, turned_off, time.time())

    def publish(self, result: Result) -> None:
        logs = read_logs(self.folder)
        with self.node.lock:
            if self.row.result.verdict == UNFINISHED:
                self.row.seconds = time.time() - self.row.began
            self.row.result, self.row.logs = result, logs
            self.node.report.rows[self.name] = self.row
            self.node.report.write()

    def wait(self, process: subprocess.Popen[bytes], seconds: float, each_second: Callable[[], None]) -> int | None:
        end = time.monotonic() + seconds
        while process.poll() is None and (left := min(end - time.monotonic(), self.node.seconds_left())) > 0:
            try:
                process.wait(min(left, REPORT_SECONDS))
            except subprocess.TimeoutExpired:
                each_second()
        return process.poll()

    def run(
        self,
        command: Command,
        so_far: Callable[[], Result] | None = None,
        log_name: str = "output",
        off: str = "",
        show: bool = False,
        cwd: Path = SOURCE,
    ) -> Finished:
        """`so_far` gives what the report should say if the command were cut off now."""
        log, environment = self.folder / f"{log_name}.log", dict(self.node.environment)
        if off:
            environment["GRADPIPE_CUDA_OFF"] = ",".join(filter(None, [self.row.turned_off, off]))
        heading = f"$ {shlex.join(map(str, command))}\n".encode(errors="replace")
        log.write_bytes(heading)
        with log.open("ab") as output, log.open(errors="replace") as follower:
            follower.seek(len(heading))

            def catch_up() -> None:
                self.publish(so_far() if so_far else self.row.result)
                if show:
                    print(follower.read(), end="", flush=True)

            with subprocess.Popen(
                [*WITH_LIFELINE, *command],
                cwd=cwd,
                env=environment,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            ) as process:
                code = self.wait(process, self.seconds, catch_up)
                if code is None:  # SIGINT lets pytest say where it was
                    with suppress(subprocess.TimeoutExpired):
                        os.killpg(process.pid, signal.SIGINT)
                        process.wait(3)
            catch_up()
            finished = Finished(code, clipped(log, OUTPUT_BYTES).partition("\n")[2])
            output.write(f"[{finished.ending()}]\n".encode())
        return finished

    def cure(self, command: Command) -> str:
        """Repeats what failed until it passes: as it was, lest a feature be blamed for chance or for a time limit,
        then with each feature off, then with all."""
        self.seconds = max(RETRY_SECONDS * self.options.patience, min(self.seconds, 2 * self.row.seconds))
        for off in ("", *FEATURES, ",".join(FEATURES)):
            label = f"without-{off.replace(',', '-')}" if off else "repeated"
            if self.node.seconds_left() >= LEAST_SECONDS and self.run(command, log_name=label, off=off).code == 0:
                return f"passes with GRADPIPE_CUDA_OFF={off}" if off else "passes when repeated alone"
            if self.node.seconds_left() < LEAST_SECONDS:
                return "no time was left to narrow it down"
        return f"also fails without {', '.join(FEATURES)}"

    def narrow_down(self) -> None:
        result = self.row.result
        self.publish(Result(FAIL, f"{result.detail}\nthe first failure: {self.cure(result.repeat)}", result.works))
