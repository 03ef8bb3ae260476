"""Memory as the operating system counts it: the summed proportional set size (PSS) of some processes."""

import threading
import time
from collections.abc import Callable
from pathlib import Path


def family(pid: int) -> list[int]:
    """A process and its descendants."""
    parents: dict[int, int] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
        except OSError:
            continue
    found = [pid]
    for member in found:
        found.extend(child for child, parent in parents.items() if parent == member)
    return found


def pss_bytes(pid: int) -> int:
    try:
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def peak_while(pids: list[int], work: Callable[[], object]) -> int:
    """The highest sum seen while `work` runs. Sampling slows the processes, so nothing is timed meanwhile."""
    worker = threading.Thread(target=work)
    worker.start()
    peak = 0
    while worker.is_alive():
        peak = max(peak, sum(map(pss_bytes, pids)))
        time.sleep(0.02)
    return peak
