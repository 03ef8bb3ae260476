"""Tiny models of each family, from the files in families/. The three test_families.py run every one of them."""

import importlib
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from cases import BATCH, SHAPE, step_records
from harness import Run, write_json, write_records

VOCABULARY = 257  # that of the bytes tokenizer
FAMILY_SHAPE = {**SHAPE, "vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": None, "eos_token_id": 256}
PLAIN_SGD = {"optimizer": "sgd", "lr": 0.05, "schedule": "constant", "warmup": 0, "weight_decay": 0.0, "clip": 0}


@dataclass
class FamilyCase:
    config: dict  # the whole config.json; start from FAMILY_SHAPE
    pack: bool = False
    long: bool = False  # CI leaves it out
    # From "remote", "tensor_parallel" or "classify" to words of the message that refuses it.
    refuses: dict = field(default_factory=dict)
    loader: str = "AutoModelForCausalLM"  # transformers' class
    lora: dict = field(default_factory=dict)  # keys of peft's LoraConfig, beside all-linear
    record_lengths: int = 1  # a multiple of the usual, which are under 70 tokens

    @property
    def text_config(self):
        return self.config.get("text_config", self.config)

    def steps(self):
        times = self.record_lengths
        return [[{key: ids * times for key, ids in each.items()} for each in step] for step in step_records(self.pack)]

    def run(self, base, name="run", model=None, records=None, **settings):
        """From random weights, unless a `model` folder is given."""
        usual = {
            "run__model": model or write_json(base / "start/config.json", self.config),
            "run__steps": 3,
            "loader__data": write_records(base / "rows.jsonl", records or sum(self.steps(), [])),
            "loader__batch": BATCH,
            "loader__seq_len": 70 * self.record_lengths,
            "loader__shuffle": "false",
            "loader__pack": self.pack and not records,
            "logger__tensorboard": "false",
            **{f"trainer__{key}": value for key, value in PLAIN_SGD.items()},
        }
        return Run(base, name, **usual | settings)


@dataclass
class EncoderCase(FamilyCase):
    """It can only classify, so each record has one of three labels."""

    loader: str = "AutoModelForSequenceClassification"
    lora: dict = field(default_factory=lambda: {"task_type": "SEQ_CLS"})

    def steps(self):
        return [
            [{"input_ids": each["input_ids"], "label": len(each["input_ids"]) % 3} for each in step]
            for step in super().steps()
        ]


FAMILY_CASES = {
    name: case
    for path in sorted(Path(__file__).with_name("families").glob("*.py"))
    for name, case in importlib.import_module(f"families.{path.stem}").CASES.items()
}


DECODER_CASES = {name: case for name, case in FAMILY_CASES.items() if not isinstance(case, EncoderCase)}
ENCODER_CASES = {name: case for name, case in FAMILY_CASES.items() if isinstance(case, EncoderCase)}


def each_case(in_ci=lambda name, case: True, among=FAMILY_CASES):
    """Parametrizes `name` by every case, and marks as long those that CI leaves out."""
    long = {name: case.long or not in_ci(name, case) for name, case in FAMILY_CASES.items()}
    return pytest.mark.parametrize(
        "name", [pytest.param(name, marks=[pytest.mark.long] * long[name]) for name in among]
    )


def is_first_of_its_family(name, case):
    kind = case.config["model_type"]
    return name == next(key for key, other in FAMILY_CASES.items() if other.config["model_type"] == kind)


def never(name, case):
    return False
