"""How often each kernel took each path, from the `kernel_calls` of a run's steps."""

from collections import Counter
from collections.abc import Iterable

Calls = dict[str, dict[str, int]]


def sum_calls(steps: Iterable[Calls]) -> Calls:
    sums: dict[str, Counter[str]] = {}
    for calls in steps:
        for kernel, paths in calls.items():
            sums.setdefault(kernel, Counter()).update(paths)
    return {kernel: dict(paths) for kernel, paths in sums.items()}


def describe_calls(calls: Calls) -> str:
    return "; ".join(
        f"{kernel} " + ", ".join(f"{count} {path}" for path, count in paths.items()) for kernel, paths in calls.items()
    )
