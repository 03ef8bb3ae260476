"""Ragged rows in the form that suits torch.compile best: no row is padded, and every pass has the same shapes.

A pass is one long row of records, which FlashAttention keeps apart by their offsets. A step's records are dealt so that
its passes have nearly equal numbers of tokens, and a few records without targets fill each up to the longest.
"""

import inspect
import math
from itertools import accumulate
from typing import Any

import torch
from torch.nn.attention.varlen import varlen_attn

from gsm8k import Row

FILLERS = 4  # a single one would be the longest record, by which FlashAttention sizes its grid
# Some versions of PyTorch take grouped heads without being told.
GROUPED_HEADS = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def attention(
    _module: Any, query: Any, key: Any, value: Any, _mask: None, cu_seq_lens_q: Any, max_length_q: int, **_: Any
) -> tuple[Any, None]:
    """For transformers' AttentionInterface. The tensors are [1, heads, tokens, width]."""
    if query.device.type == "cpu":  # which has no FlashAttention, and only rehearses
        record = torch.bucketize(torch.arange(query.shape[2]), cu_seq_lens_q.long(), right=True)
        mask = (record[:, None] == record).tril()
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, enable_gqa=True)
        return output.transpose(1, 2), None
    return flash_attention(query, key, value, cu_seq_lens_q, max_length_q), None


def flash_attention(query: Any, key: Any, value: Any, offsets: Any, longest: int) -> Any:
    # Under autocast, RoPE leaves the queries and keys in float32.
    query, key, value = (each[0].transpose(0, 1).to(value.dtype).contiguous() for each in (query, key, value))
    output: Any = varlen_attn(
        query, key, value, offsets, offsets, longest, longest, window_size=(-1, 0), **GROUPED_HEADS
    )
    return output[None]


def token_count(rows: list[Row]) -> int:
    return sum(len(row["input_ids"]) for row in rows)


def deal(rows: list[Row], count: int) -> list[list[Row]]:
    """To `count` passes by length, back and forth."""
    ordered = sorted(rows, key=lambda row: len(row["input_ids"]))
    return [ordered[at :: 2 * count] + ordered[2 * count - 1 - at :: 2 * count] for at in range(count)]


def joined(rows: list[Row], tokens: int, longest: int) -> dict[str, Any]:
    fillers = [(tokens - token_count(rows) + at) // FILLERS for at in range(FILLERS)]
    rows = rows + [{"input_ids": [0] * length, "labels": [-100] * length} for length in fillers]
    lengths = [len(row["input_ids"]) for row in rows]
    return {
        "input_ids": torch.tensor([[each for row in rows for each in row["input_ids"]]]),
        "labels": torch.tensor([[each for row in rows for each in [-100, *row["labels"][1:]]]]),
        "position_ids": torch.tensor([[at for length in lengths for at in range(length)]]),
        "cu_seq_lens_q": torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
        "max_length_q": longest,
    }


def flatten(steps: list[list[Row]], micro_batch: int) -> list[list[dict[str, Any]]]:
    """For each pass of each step, the model's keyword arguments."""
    dealt = [deal(rows, len(rows) // micro_batch) for rows in steps]
    counts = [token_count(rows) for step in dealt for rows in step]
    tokens = math.ceil((max(counts) + FILLERS) / 64) * 64
    longest = max(len(row["input_ids"]) for rows in steps for row in rows)
    longest = max(longest, math.ceil((tokens - min(counts)) / FILLERS))
    return [[joined(rows, tokens, longest) for rows in step] for step in dealt]
