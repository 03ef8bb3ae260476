"""The newer families whose published weights are small enough for a test."""

import json

import pytest
import torch
import transformers

from cases import TOLERANCE
from family_reference import step_loss
from harness import Run, gradpipe, hub_model, shared_file

pytestmark = pytest.mark.long
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize("name", [GRANITE, "ibm-granite/granite-4.0-350m"])
def test_real_weights_give_the_loss_of_transformers_on_wikitext(tmp_path, name):
    folder, text = hub_model(name), shared_file("text/wikitext2-valid.txt").read_text()[:4000]
    (tmp_path / "text.txt").write_text(text)
    rows = [f"loader.valid={tmp_path / 'text.txt'}", "loader.seq_len=2048"]
    ours = json.loads(gradpipe("eval", folder, *rows, "--json").stdout)
    words = transformers.AutoTokenizer.from_pretrained(folder)
    ids = words(text).input_ids + [words.eos_token_id]
    with torch.no_grad():
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        expected = step_loss(model, [{"input_ids": ids, "labels": ids}]).item()
    print(ours, expected)
    assert (ours["targets"], ours["loss"]) == (len(ids) - 1, pytest.approx(expected, rel=TOLERANCE))


def test_lora_on_real_weights_lowers_the_held_out_loss_on_gsm8k(tmp_path):
    for name, source, count in (("train", "train-first2000", 16), ("valid", "test", 6)):
        lines = shared_file(f"instruct/gsm8k-{source}.jsonl").read_text().splitlines(keepends=True)
        (tmp_path / f"{name}.jsonl").write_text("".join(lines[:count]))
    unset = dict.fromkeys(["run__tokenizer", "trainer__lr", "trainer__threads", "loader__seq_len"])
    data = {"loader__data": tmp_path / "train.jsonl", "loader__valid": tmp_path / "valid.jsonl", "loader__batch": 2}
    run = Run(tmp_path, run__model=hub_model(GRANITE), run__steps=8, trainer__tune="lora", **unset, **data)
    before, *_, after = (each["loss"] for each in run.run("trainer.eval_every=8").records("eval"))
    print(before, after, run.records("start")[0], run.records("step")[-1])
    assert after < 0.9 * before
