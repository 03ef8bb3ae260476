"""Matrices of test cases, of which CI runs a part and `make test-long` the rest."""

from collections.abc import Iterable
from itertools import combinations, product

import pytest


def covering(*axes: Iterable[object]) -> list[object]:
    """Every combination, for `parametrize`. Those that are not marked long have each value of two axes, or each pair of
    values of three."""
    values = [list(axis) for axis in axes]
    cases = list(product(*(range(len(axis)) for axis in values)))
    parts = {case: set(combinations(enumerate(case), len(axes) - 1)) for case in cases}
    uncovered, short = set().union(*parts.values()), set()
    while uncovered:
        best = max(cases, key=lambda case: len(parts[case] & uncovered))
        short.add(best)
        uncovered -= parts[best]
    return [
        pytest.param(
            *(axis[index] for axis, index in zip(values, case, strict=True)),
            marks=[] if case in short else pytest.mark.long,
        )
        for case in cases
    ]
