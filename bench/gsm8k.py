"""The GSM8K records and the model that is tuned on them, as gradpipe and its peer both get them."""

import argparse
import json
import subprocess
from pathlib import Path

FOLDER = Path(__file__).resolve().parents[2] / "shared/data/instruct"
SEQ_LEN = 1024  # longer than any record

Row = dict[str, list[int]]


class Missing(Exception):
    pass


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="to tune and to generate with")
    parser.add_argument("--records", type=Path, default=FOLDER / "gsm8k-train-first2000.jsonl")


def find(model: str, records: Path) -> tuple[Path, Path]:
    if not records.exists():
        raise Missing(f"{records} is not here; --records names it")
    return find_model(model), records


def find_model(model: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(model).is_dir():
        return Path(model)
    try:
        return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    except Exception as cause:
        raise Missing(f"{model} cannot be downloaded: {type(cause).__name__}") from cause


def settings(model: Path, records: Path, batch: int) -> list[str]:
    """Overrides for the manifest `pretrain`."""
    loader = [f"data={records}", "split=", "pack=false", f"batch={batch}", f"seq_len={SEQ_LEN}", "too_long=truncate"]
    return [f"run.model={model}", "run.tokenizer=", "run.device=cpu", *(f"loader.{each}" for each in loader)]


def write_rows(build: Path, overrides: list[str], path: Path) -> list[Row]:
    """The first epoch's token ids and labels, in the order that the trainer gets them."""
    command = [str(build / "bin/gradpipe"), "data", "pretrain", *overrides, f"loader.cache={path.parent}", "--json"]
    path.write_bytes(subprocess.check_output(command))
    return [json.loads(line) for line in path.read_text().splitlines()]
