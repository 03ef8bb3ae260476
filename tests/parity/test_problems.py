"""Several labels a record and regression against transformers, and a classifier's scores against scikit-learn."""

import json
import random
from dataclasses import dataclass

import numpy as np
import peft
import pytest
import scipy.stats
import torch
import transformers
from sklearn import metrics

from cases import TOLERANCE, assert_same_steps, step_records
from harness import gradpipe, write_records
from peft_reference import LORA, Tuning, load_classifier, logits_of
from torch_reference import train_model

TYPES = {
    "single_label": "single_label_classification",
    "multi_label": "multi_label_classification",
    "regression": "regression",
}


@dataclass
class Problem(Tuning):
    classify: bool = True
    problem: str = "single_label"
    outputs: int = 3

    def names(self):
        return [f"class {number}" for number in range(self.outputs)]

    def labelled(self, ids):
        """The last class is no record's, so that some figures divide by zero."""
        draw, used = random.Random(sum(ids)), self.names()[:-1]
        if self.problem == "regression":
            numbers = [round(draw.gauss(1, 2), 3) for _ in range(self.outputs)]
            return {"input_ids": ids, "label": numbers if self.outputs > 1 else numbers[0]}
        several = [name for name in used if draw.random() < 0.4]
        return {"input_ids": ids, "label": several if self.problem == "multi_label" else draw.choice(used)}

    def steps(self):
        return [[self.labelled(each["input_ids"]) for each in step] for step in step_records(False)]

    def wanted(self, record):
        if self.problem == "single_label":
            return self.names().index(record["label"])
        if self.problem == "multi_label":
            return [float(name in record["label"]) for name in self.names()]
        return np.ravel(record["label"]).tolist()

    def save_base(self, folder):
        """One output has no problem_type, like the published cross-encoders."""
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            folder,
            dtype=torch.float32,
            attn_implementation="eager",
            id2label=dict(enumerate(self.names())),
            problem_type=TYPES[self.problem] if self.outputs > 1 else None,
        )
        (folder / "model.safetensors").unlink()  # it is mapped, so it cannot be written over
        model.save_pretrained(folder)
        return model

    def losses(self, model, records):
        return torch.stack(
            [
                model(input_ids=torch.tensor([each["input_ids"]]), labels=torch.tensor([self.wanted(each)])).loss
                for each in records
            ]
        )

    def loss(self, model, records):
        return self.losses(model, records).mean(), len(records)


def column(record, field):
    return [each[field] for each in record["per_class"]]


def assert_same_classes(record, wanted, predicted, count):
    figures = metrics.precision_recall_fscore_support(
        wanted, predicted, labels=range(count), average=None, zero_division=0
    )
    for field, expected in zip(("precision", "recall", "f1", "support"), figures, strict=True):
        assert column(record, field) == pytest.approx(expected, abs=1e-12), field
    assert record["macro_f1"] == pytest.approx(metrics.f1_score(wanted, predicted, average="macro", zero_division=0))
    assert record["accuracy"] == pytest.approx(metrics.accuracy_score(wanted, predicted))


def assert_same_scores(record, case, model, records):
    logits = torch.cat([logits_of(model, each["input_ids"]) for each in records]).numpy()
    wanted = np.array([case.wanted(each) for each in records])
    if case.problem == "single_label":
        predicted = logits.argmax(1)
        assert_same_classes(record, wanted, predicted, case.outputs)
        assert record["confusion"] == metrics.confusion_matrix(wanted, predicted, labels=range(case.outputs)).tolist()
        wrong = wanted != predicted
    elif case.problem == "multi_label":
        predicted = torch.tensor(logits).sigmoid().numpy() > 0.5
        assert_same_classes(record, wanted, predicted, case.outputs)
        assert record["micro_f1"] == pytest.approx(metrics.f1_score(wanted, predicted, average="micro"))
        assert record["confusion"] == metrics.multilabel_confusion_matrix(wanted, predicted).tolist()
        wrong = (wanted != predicted).any(1)
    else:
        assert record["rmse"] == pytest.approx(metrics.root_mean_squared_error(wanted, logits), rel=TOLERANCE)
        correlations = scipy.stats.pearsonr(wanted, logits).statistic
        assert record["pearson"] == pytest.approx(correlations.mean(), abs=TOLERANCE)
        assert case.outputs == 1 or column(record, "pearson") == pytest.approx(correlations, abs=TOLERANCE)
        wrong = np.full(len(records), True)
    with torch.no_grad():
        losses = case.losses(model, records).numpy()
    assert record["loss"] == pytest.approx(losses.mean(), rel=TOLERANCE)
    worst = sorted(losses[wrong], reverse=True)[:20]
    assert worst and [each["loss"] for each in record["mistakes"]] == pytest.approx(worst, rel=10 * TOLERANCE)
    assert [losses[each["line"] - 1] for each in record["mistakes"]] == pytest.approx(worst, rel=10 * TOLERANCE)


CASES = {
    "single": (Problem("llama", outputs=5), "replicas=3"),
    "multi": (Problem("llama", problem="multi_label", outputs=5), "replicas=2"),
    "multi-lora": (Problem("gpt2", LORA, problem="multi_label"), "kernels=ref"),
    "one-number": (Problem("llama", problem="regression", outputs=1), "tensor_parallel=2"),
    "numbers-lora": (Problem("llama", LORA, problem="regression"), "replicas=3"),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=pytest.mark.long) if "lora" in name else name for name in CASES]
)
def test_training_follows_transformers_and_the_scores_are_scikit_learns(tmp_path, name):
    case, layout = CASES[name]
    model, run = case.start(tmp_path)
    steps = case.steps()
    held_out = [case.labelled([*each["input_ids"][::-1], 3]) for step in steps for each in step][:47]
    valid = f"loader.valid={write_records(tmp_path / 'valid.jsonl', held_out)}"
    run.run(f"trainer.{layout}", valid)
    assert_same_steps(run, train_model(model, case.trainer, steps, case.loss))
    assert_same_scores(run.records("eval")[-1], case, model.eval(), held_out)

    gradpipe("export", run.folder, tmp_path / "out", *["--merge"] * isinstance(model, peft.PeftModel))
    exported = load_classifier(tmp_path / "out")
    assert exported.config.problem_type == TYPES[case.problem]
    assert_same_scores(
        json.loads(gradpipe("eval", run.folder / "final", valid, "--json").stdout), case, exported, held_out
    )
