"""A pytest plug-in for CI: it fails a skip that is not allowed, and notes what each test costs."""

import os
import re
from collections.abc import Generator
from pathlib import Path
from typing import TypeVar

import pytest

Report = TypeVar("Report", pytest.TestReport, pytest.CollectReport)

LINES = (Path(__file__).parents[1] / "allowed_skips.txt").read_text().splitlines()
ALLOWED_SKIPS = [line for line in LINES if line and not line.startswith("#")]


def fail_unless_allowed(report: Report) -> Report:
    if os.environ.get("STRICT") and report.skipped and isinstance(report.longrepr, tuple):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if not any(re.search(pattern, reason) for pattern in ALLOWED_SKIPS):
            report.outcome = "failed"
            report.longrepr = f"It skipped for a reason that is not in tests/allowed_skips.txt: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    return fail_unless_allowed((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report() -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
    return fail_unless_allowed((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Adds a line to the file that TEST_TIMES names: its processor time, with that of the processes it waited for."""
    before = sum(os.times()[:4])
    result = yield
    if path := os.environ.get("TEST_TIMES"):
        with open(path, "a") as times:
            times.write(f"{sum(os.times()[:4]) - before:7.1f} s  {item.nodeid[:120]}\n")
    return result
