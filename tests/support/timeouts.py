"""For tests of the product's own timeouts.

Such a test sets a short one, to see it fire on the process that is at fault. On a machine that is slow enough it also
fires on the others, and no event tells the two apart. So the test tries again with a longer one:

    for attempt in growing_timeouts(tmp_path):
        with attempt as (folder, seconds):
            run = Run(folder, run__stall_timeout=f"{seconds}s")
            ...
    assert_same_run(run, unbroken)

What must hold whoever timed out, such as the bits, is asserted after the loop, where it gets no second chance.
"""

import os
import shutil
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import kill_started_runs

SECONDS = (1, 5, 25)


@dataclass
class Attempt:
    folder: Path
    seconds: int
    passed: bool = False

    def __enter__(self) -> tuple[Path, int]:
        self.folder.mkdir()
        return self.folder, self.seconds

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> bool:
        self.passed = failure is None
        if not isinstance(failure, Exception) or self.seconds == SECONDS[-1]:
            return False
        warnings.warn(f"failed with a timeout of {self.seconds} s, and was tried again: {failure!r:.500}", stacklevel=2)
        kill_started_runs()
        for sockets in Path(os.environ["TMPDIR"]).glob("gradpipe-*"):
            shutil.rmtree(sockets, ignore_errors=True)
        return True


def growing_timeouts(base: Path) -> Iterator[Attempt]:
    for seconds in SECONDS:
        attempt = Attempt(base / f"timeout-{seconds}", seconds)
        yield attempt
        if attempt.passed:
            return
