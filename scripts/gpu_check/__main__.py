"""Runs the checks that need a GPU, the most valuable first, and ends with a table.

Exits 0 if nothing failed, 1 if something did, and 2 if there is no GPU. With GRADPIPE_PLUGINS naming the host runner's
folder it is a rehearsal, at tiny sizes.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

from .machine import IN_BUNDLE, SOURCE, build_name, default_jobs, versions
from .node import LEAST_SECONDS, Node, Step
from .report import FAIL, UNFINISHED, Report, Result
from .steps import DEVICE, NO_GPU, PART_SECONDS, PARTS, STEPS, Check, Part


def refuse(cause: str) -> NoReturn:
    print(f"gpu-check: {cause}", file=sys.stderr)
    sys.exit(2)


def names_in(text: str, kind: str, known: Collection[str]) -> list[str]:
    names = text.replace(",", " ").split()
    if unknown := [name for name in names if name not in known]:
        refuse(f"there is no {kind} {unknown[0]}; the {kind}s are {', '.join(known)}")
    return names


def positive(text: str) -> float:
    if not float(text) > 0:
        raise argparse.ArgumentTypeError("it must be more than 0")
    return float(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-check", description=__doc__)
    build = SOURCE.parent if IN_BUNDLE else SOURCE / "build"
    parts = "; ".join(f"{name} ({', '.join(part.checks)})" for name, part in PARTS.items())
    parser.add_argument("--build", type=Path, default=build, help="the folder with bin/ and lib/")
    parser.add_argument("--logs", type=Path, help="the folder for the results, which keeps those of other steps")
    parser.add_argument("--parts", default="", help=f"some of these, or unless set all: {parts}")
    parser.add_argument("--steps", default="", help="single steps, named in the brackets above")
    parser.add_argument("--seconds", type=positive, help=f"the limit for everything; unset, {PART_SECONDS} for a part")
    parser.add_argument("--patience", type=positive, default=1, help="multiplies the limit of each step and each part")
    parser.add_argument("--jobs", type=int, help="checks at once: one for every 2 cores and 8 GiB of GPU, unless set")
    parser.add_argument("--tests", default="", metavar="WORDS", help="which Python tests to run, as for pytest's -k")
    parser.add_argument("--kernels", metavar="PATTERN", help="which kernel tests to run, such as 'attention*'")
    parser.add_argument("--sanitizer", type=os.path.abspath, metavar="PROGRAM", help="where compute-sanitizer is")
    parser.add_argument("--bench", default="", metavar="OPTIONS", help="for bench/gpu.py, as --bench='--only NAME'")
    options = parser.parse_args()
    in_parts = [name for part in names_in(options.parts, "part", PARTS) for name in PARTS[part].checks]
    options.steps = [*in_parts, *names_in(options.steps, "step", STEPS)] or STEPS
    options.logs = (options.logs or (Path() if IN_BUNDLE else options.build) / "gpu-check-logs").resolve()
    options.jobs = max(options.jobs or default_jobs(), 1)
    if not (options.build / "bin/gradpipe").exists():
        refuse(f"{options.build}/bin/gradpipe is not there; `make gpu-check` builds it")
    return options


def open_report(options: argparse.Namespace) -> Report:
    build = options.build.resolve()
    try:
        return Report(options.logs, STEPS, build_name(build), versions(build))
    except BlockingIOError:
        refuse(f"another gpu-check is writing to {options.logs}")
    except OSError as cause:
        refuse(f"the logs cannot be kept, and --logs names another folder: {cause}")


def take_step(node: Node, name: str, check: Check) -> Step:
    step = Step(node, name, check.seconds)
    if node.seconds_left() < LEAST_SECONDS:
        step.row.result = Result(
            FAIL, "not run: interrupted" if node.stopping.is_set() else "not run: no time was left"
        )
        if name not in node.report.rows:  # an earlier result says more
            step.publish(step.row.result)
        print(f"{name}: {step.row.result.detail}", flush=True)
        return step
    step.publish(Result(UNFINISHED, ""))
    try:
        result = check.take(step)
    except Exception as cause:  # the other steps are still worth their time
        result = Result(FAIL, f"{type(cause).__name__}: {cause}")
    step.publish(result)
    # A benchmark has shown its figures as they came.
    print(f"{name}: {result.verdict}" if result.works else node.report.lines_of(name), flush=True)
    return step


def take_part(node: Node, part: Part) -> list[Step]:
    """Failures are narrowed down last, so that they do not hold up an answer."""
    chosen = [name for name in part.checks if name in node.options.steps]
    with ThreadPoolExecutor(node.options.jobs if part.side_by_side else 1) as pool:
        steps = list(pool.map(lambda name: take_step(node, name, part.checks[name]), chosen))
        list(pool.map(Step.narrow_down, [step for step in steps if step.row.result.repeat]))
    return steps


def take_parts(node: Node) -> list[Step]:
    def renew_deadline() -> None:
        node.deadline = end or time.monotonic() + PART_SECONDS * node.options.patience

    end = node.options.seconds and time.monotonic() + node.options.seconds
    renew_deadline()
    steps = [take_step(node, "device", DEVICE)]
    if (detail := steps[0].row.result.detail).startswith(NO_GPU):
        refuse(f"{detail}\nFor a bug report, attach {node.report.folder / 'all.log'}")
    for part in PARTS.values():
        if taken := take_part(node, part):
            steps += taken
            renew_deadline()
    return steps


def main() -> int:
    options = parse_options()
    report = open_report(options)
    with tempfile.TemporaryDirectory(prefix="gpu-check-") as scratch:
        node = Node(options, report, Path(scratch))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: node.stopping.set())
        steps = take_parts(node)
    print(f"\n{report.table()}For a bug report, attach {report.folder / 'all.log'}", flush=True)
    return int(any(step.row.result.verdict == FAIL for step in steps))


if __name__ == "__main__":
    sys.exit(main())
