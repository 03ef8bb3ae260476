"""What the GPU benchmark trains: the models, the rows, and the marks to reach."""

import json
import os
import random
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import gsm8k
from corpus import STORIES

HERE = Path(__file__).resolve().parent
REHEARSAL = "GRADPIPE_PLUGINS" in os.environ
QWEN = HERE / "models/qwen2.5-0.5b.json"
RECORDS = gsm8k.FOLDER / "gsm8k-train-first2000.jsonl"
TOKENIZER = gsm8k.FOLDER.parent / "tokenizers/gpt2"


@dataclass(frozen=True)
class Work:
    config: Path
    seconds: float  # a guess at what it takes on an H100; it is not begun with less left
    kind: Literal["equal", "ragged", "lora", "images"] = "equal"
    batch: int = 128
    micro_batch: int = 32  # on ragged rows only the peer's; gradpipe chooses its own, as it does for a user
    seq_len: int = 1024  # for images, their side
    steps: int = 8
    ratio_mark: float = 0
    h100_mark: int = 0  # tokens a second
    peer_bytes: float = 0  # with less than this, a compilation at the full micro-batch would be wasted
    compiles_peer: bool = True  # on equal rows. If not, it runs as transformers does by default

    @property
    def has_real_rows(self) -> bool:
        return self.kind in ("ragged", "lora")


def tiny(work: Work) -> Work:
    """What stands for the work in a rehearsal."""
    config, length = ("models/rehearsal-resnet.json", 8) if work.kind == "images" else ("models/rehearsal.json", 16)
    return replace(work, config=HERE / config, seconds=0, batch=4, micro_batch=2, seq_len=length, steps=3)


WORKS = {
    "qwen2.5-0.5b": Work(QWEN, 150, ratio_mark=1.1, h100_mark=160_000),
    "lora": Work(QWEN, 110, "lora", batch=16, micro_batch=16, seq_len=2048, steps=300, ratio_mark=1.5),
    "ragged": Work(QWEN, 150, "ragged", batch=768, micro_batch=192, seq_len=2048, steps=12, ratio_mark=1.1),
    "gpt2-124m": Work(HERE / "models/gpt2-124m.json", 80, batch=256, ratio_mark=1.1, h100_mark=500_000),
    "resnet-50": Work(HERE.parent / "share/models/resnet-50/config.json", 150, "images", 1024, 256, seq_len=224),
    "qwen2.5-1.5b": Work(HERE / "models/qwen2.5-1.5b.json", 240, ratio_mark=1.1, peer_bytes=100e9),
    "qwen3.5-0.8b": Work(HERE / "models/qwen3.5-0.8b.json", 120, batch=64, micro_batch=16, compiles_peer=False),
    "granite-1b-a400m": Work(HERE / "models/granite-1b-a400m.json", 90, batch=64, micro_batch=16, compiles_peer=False),
    "gemma3-1b": Work(HERE / "models/gemma3-1b.json", 90, batch=64, micro_batch=16, compiles_peer=False),
}


@dataclass
class Texts:
    """The files that real rows come from. Each is None if it is not there."""

    records: Path | None
    text: Path | None
    tokenizer: Path | None

    def source(self, work: Work, scratch: Path) -> Path | None:
        if work.kind == "lora":
            return self.records
        return self.text or self.records or write_paragraphs(scratch / "stories.jsonl")


def write_paragraphs(path: Path) -> Path:
    path.write_text("".join(json.dumps({"text": each}) + "\n" for each in STORIES.read_text().split("\n\n")))
    return path


def tokenize(build: Path, work: Work, source: Path, tokenizer: Path | None, scratch: Path) -> list[gsm8k.Row]:
    command = [str(build / "bin/gradpipe"), "data", "pretrain", "--json", "--rows=20000", f"run.model={QWEN}"]
    command += [f"run.tokenizer={tokenizer or 'bytes'}", f"loader.data={source}", f"loader.cache={scratch}"]
    command += ["loader.split=", "loader.pack=false", f"loader.seq_len={2048 if REHEARSAL else work.seq_len}"]
    command += ["loader.too_long=truncate"]
    return [json.loads(line) for line in subprocess.check_output(command).splitlines()]


def shortened(row: gsm8k.Row, work: Work) -> gsm8k.Row:
    """For a rehearsal: the row's end, which has targets, in the tiny model's vocabulary."""
    length = 2 + len(row["input_ids"]) % (work.seq_len - 1)
    return {key: [each if each < 0 else each % 256 for each in values[-length:]] for key, values in row.items()}


def write_rows(rows: list[gsm8k.Row], work: Work, path: Path) -> Path:
    """The token ids that both sides train on, in order. Under full tuning every token is a target, so that both sides
    run the head on as many rows."""
    draw, wanted = random.Random(0), work.batch * (work.steps + 1)
    rows = [shortened(row, work) for row in rows[:wanted]] if REHEARSAL else rows
    rows = rows if work.kind == "lora" else [{**row, "labels": row["input_ids"]} for row in rows]
    lines: list[str] = []
    while len(lines) < wanted:
        lines += map(json.dumps, draw.sample(rows, len(rows)))
    path.write_text("\n".join(lines[:wanted]) + "\n")
    return path
