"""Label smoothing for text, against PyTorch's cross_entropy."""

import pytest
import torch

from cases import TOLERANCE, assert_same_steps
from harness import write_records
from peft_reference import Tuning, read_tensors
from torch_reference import train_model

SMOOTHING = 0.2
# One such step moves the weights by exactly the gradient.
PLAIN = ["optimizer=sgd", "lr=1", "schedule=constant", "warmup=0", "weight_decay=0", "clip=0", "momentum=", "nesterov="]


class Smoothed(Tuning):
    def loss(self, model, records, smoothing=SMOOTHING):
        logits, labels = [], []
        for each in records:
            found = model(input_ids=torch.tensor([each["input_ids"]])).logits
            logits.append(found if self.classify else found[0, :-1])
            labels += [each["label"]] if self.classify else each["labels"][1:]
        loss = torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(labels), label_smoothing=smoothing)
        return loss, sum(label != -100 for label in labels)


@pytest.mark.parametrize(
    ("tuning", "layout"),
    [
        (Smoothed("llama"), "kernels=auto"),
        (Smoothed("gpt2"), "kernels=ref"),
        (Smoothed("gpt2"), "tensor_parallel=2"),
        (Smoothed("llama", classify=True), "replicas=2"),
    ],
    ids=["fused", "ref", "split-vocabulary", "classify"],
)
@pytest.mark.one_in(3)
def test_smoothed_training_follows_pytorch_and_evaluation_is_plain(tmp_path, tuning, layout):
    model, run = tuning.start(tmp_path)
    first, steps = tuning.tensors(model), tuning.steps()
    smoothed = [f"trainer.label_smoothing={SMOOTHING}", f"trainer.{layout}"]

    run.run(f"run.dir={tmp_path / 'one'}", "run.steps=1", *smoothed, *(f"trainer.{each}" for each in PLAIN))
    after = read_tensors(tmp_path / "one/final")
    for key, gradient in tuning.gradients(model, steps[0]).items():
        assert (first[key] - after[key] - gradient).norm() <= TOLERANCE * gradient.norm(), key

    held_out = [each | {"input_ids": each["input_ids"][::-1]} for each in steps[0]]
    run.run(*smoothed, f"loader.valid={write_records(tmp_path / 'valid.jsonl', held_out)}")
    assert_same_steps(run, train_model(model, tuning.trainer, steps, tuning.loss))
    plain, last = tuning.loss(model, held_out, smoothing=0)[0], run.records("eval")[-1]
    assert last["loss"] == pytest.approx(plain.item(), rel=TOLERANCE)
    assert last.get("perplexity") == (
        None if tuning.classify else pytest.approx(plain.exp().item(), rel=10 * TOLERANCE)
    )
