"""A step that runs pytest. A test gives a line for the table with `record_property("figure", text)`."""

import importlib.util
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from .machine import REHEARSAL
from .node import Step
from .report import FAIL, PASS, SKIPPED, UNFINISHED, Result

Outcome = dict[str, Any]

NOTHING_SELECTED = 5  # pytest's exit code
FAILURES_SHOWN = 6


def pytest_command(folder: Path) -> list[str]:
    """Only the runs of tests that failed are kept for the report. The long tests are long only on the host runner."""
    options = ["-vv", "--tb=short", "--continue-on-collection-errors", "-o", "tmp_path_retention_policy=failed"]
    options += [] if REHEARSAL else ["-m", "long or not long"]
    return [sys.executable, "-m", "pytest", *options, f"--basetemp={folder}"]


def read_outcomes(folder: Path) -> list[Outcome]:
    """The last of each test, in the order in which they began."""
    path = folder / "outcomes.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list({outcome["test"]: outcome for outcome in map(json.loads, lines)}.values())


def describe(outcomes: list[Outcome]) -> str:
    def having(kind: str) -> list[Outcome]:
        return [each for each in outcomes if each["outcome"] == kind]

    counts = [f"{len(having(kind))} {kind}" for kind in ("passed", "failed", "skipped", UNFINISHED) if having(kind)]
    lines = [", ".join(counts), *sorted(figure for each in outcomes for figure in each["figures"])]
    reasons = Counter(each["why"] for each in having("skipped"))
    lines += [f"{count} skipped: {why[:120]}" for why, count in reasons.items()]
    lines += [f"failed: {each['test']}: {each['why'][:160]}" for each in having("failed")[:FAILURES_SHOWN]]
    return "\n".join(lines + [f"{UNFINISHED}: {each['test']}" for each in having(UNFINISHED)])


def python_tests(paths: list[str], most_workers: int, needs: list[str], step: Step) -> Result:
    if absent := [name for name in ("pytest", *needs) if not importlib.util.find_spec(name)]:
        return Result(SKIPPED, f"{sys.executable} has no {' or '.join(absent)}; PYTHON names another")
    command = [*pytest_command(step.folder / "runs"), "-p", f"{__package__}.outcomes", f"--outcomes={step.folder}"]
    if (workers := min(step.options.jobs, most_workers)) > 1 and importlib.util.find_spec("xdist"):
        command += ["-p", "xdist.plugin", f"--numprocesses={workers}", "--maxschedchunk=1"]
    command += ["-k", step.options.tests, *paths]
    done = step.run(command, lambda: Result(UNFINISHED, describe(read_outcomes(step.folder))))
    outcomes = read_outcomes(step.folder)
    if done.code in (0, NOTHING_SELECTED):
        verdict = PASS if any(each["outcome"] == "passed" for each in outcomes) else SKIPPED
        return Result(verdict, describe(outcomes) or "--tests selects none of its tests")
    culprits = [each["test"] for kind in ("failed", UNFINISHED) for each in outcomes if each["outcome"] == kind]
    if not culprits:
        return Result(FAIL, f"{done.failure().detail}\n{describe(outcomes)}")
    ending = f"{done.ending()}: " if done.code != 1 else ""
    return Result(FAIL, ending + describe(outcomes), repeat=[*pytest_command(step.folder / "again"), culprits[0]])
