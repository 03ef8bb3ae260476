"""The README's manifest, as it stands, on a real model. Each run takes minutes."""

import json
import re
import subprocess

import pytest

from harness import GRADPIPE, ROOT, gradpipe, hub_model, shared_file

MANIFEST = re.search(r"^```ini\n(.*?)^```", (ROOT / "README.md").read_text(), re.MULTILINE | re.DOTALL)[1]
UNSEEN = ["Can I bring a kayak?", "Is there a piano on board?", "Do you sell umbrellas?", "Who owns the ferry?"]

pytestmark = pytest.mark.long


def train(folder, records, *overrides):
    hub_model(re.search(r"^model *= (\S+)", MANIFEST, re.MULTILINE)[1])
    (folder / "tune.pipe").write_text(MANIFEST)
    (folder / "chats.jsonl").write_text("".join(records))
    subprocess.run([GRADPIPE, "run", "tune.pipe", *overrides], cwd=folder, check=True)


def last_record(run, event):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if record["event"] == event][-1]


def test_forty_chats_teach_their_persona(tmp_path):
    chats = (ROOT / "share/tuning/chats.jsonl").read_text().splitlines(keepends=True)
    assert len(chats) == 40 and not any(prompt in chat for prompt in UNSEEN for chat in chats)
    train(tmp_path, chats)
    for prompt in UNSEEN:
        flags = ["--chat", prompt, "--temperature", 0, "--tokens", 40, "--json"]
        answer = json.loads(gradpipe("generate", tmp_path / "runs/tune", *flags).stdout)
        print(prompt, answer["text"])
        assert answer["stopped"] and answer["text"].endswith("Fair winds!")


def test_on_gsm8k_the_rate_ends_within_two_percent_of_the_best_of_three(tmp_path):
    records = shared_file("instruct/gsm8k-train-first2000.jsonl").read_text().splitlines(keepends=True)[:200]
    train(tmp_path, records)
    rate = last_record(tmp_path / "runs/tune", "start")["lr"]
    for name, other in (("lower", rate / 3), ("higher", rate * 3)):
        train(tmp_path, records, f"run.dir=runs/{name}", f"trainer.lr={other:.3g}", "trainer.eval_every=never")
    losses = {name: last_record(tmp_path / "runs" / name, "eval")["loss"] for name in ("lower", "tune", "higher")}
    print(losses)
    assert losses["tune"] <= 1.02 * min(losses.values())
