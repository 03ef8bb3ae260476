"""A plug-in for pytest that writes each outcome and each failure's traceback at once. pytest's own reports come at the
end, which a run that is cut off never reaches."""

import json
from pathlib import Path
from typing import Any


class Recorder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def record(self, test: str, outcome: str, why: str = "", figures: list[str] | None = None) -> None:
        with (self.folder / "outcomes.jsonl").open("a") as file:
            file.write(json.dumps({"test": test, "outcome": outcome, "why": why, "figures": figures or []}) + "\n")

    def record_report(self, report: Any) -> None:
        why = report.longrepr[2].removeprefix("Skipped: ") if report.skipped else ""
        if report.failed:
            errors = [line[1:].strip() for line in report.longreprtext.splitlines() if line.startswith("E ")]
            why = errors[0] if errors else report.longreprtext.strip().rpartition("\n")[2]
            with (self.folder / "failures.log").open("a", errors="replace") as file:
                file.write(f"--- {report.nodeid}\n{report.longreprtext}\n")
        figures = [value for name, value in getattr(report, "user_properties", []) if name == "figure"]
        self.record(report.nodeid, report.outcome, why, figures)

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self.record_report(report)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self.record(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.record_report(report)


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", type=Path, help="the folder for outcomes.jsonl and failures.log")


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers send their reports to the one that is not
        config.pluginmanager.register(Recorder(config.getoption("outcomes")))
