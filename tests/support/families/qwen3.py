"""Qwen3, which stands for the families that tests/support/cases.py covers."""

from family_case import FAMILY_SHAPE, FamilyCase

CASES = {"qwen3": FamilyCase({**FAMILY_SHAPE, "model_type": "qwen3", "head_dim": 20}, pack=True, long=True)}
