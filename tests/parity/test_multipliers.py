"""What the multipliers of Gemma and Granite reach: a tuned prompt, a smoothed label, and a classification head."""

import json

import peft
import pytest
import torch
import transformers
from transformers.modeling_layers import GenericForSequenceClassification

from cases import TOLERANCE
from family_case import FAMILY_CASES
from family_reference import KEEPING_GRADIENTS, kept_gradients, load, save_random_model
from harness import gradpipe
from peft_reference import LABELS, logits_of

pytestmark = pytest.mark.long
TEXT = "The old crow sat on the fence"
IDS = list(TEXT.encode())


class GraniteClassifier(GenericForSequenceClassification, transformers.GranitePreTrainedModel):
    """As the manual has it."""


@pytest.mark.parametrize("name", ["gemma2", "granite"])
def test_a_prompt_under_label_smoothing(tmp_path, name):
    case = FAMILY_CASES[name]
    base = save_random_model(case, tmp_path / "model")
    model = peft.get_peft_model(load(case, base), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))
    model.save_pretrained(tmp_path / "adapter")
    settings = {"run__steps": 1, "loader__batch": 1, "trainer__label_smoothing": 0.2, **KEEPING_GRADIENTS}
    run = case.run(tmp_path, "run", base, [{"input_ids": IDS}], trainer__adapter=tmp_path / "adapter", **settings).run()
    logits = model(input_ids=torch.tensor([IDS])).logits[0, 4:-1]
    loss = torch.nn.functional.cross_entropy(logits, torch.tensor(IDS[1:]), label_smoothing=0.2)
    loss.backward()
    assert run.series("loss") == pytest.approx([loss.item()], rel=TOLERANCE)
    (ours,), wanted = kept_gradients(run, 1).values(), model.prompt_encoder.default.embedding.weight.grad
    assert (ours - wanted).norm() <= TOLERANCE * wanted.norm()


@pytest.mark.parametrize("tune", ["full", "lora"])
def test_a_classifier_that_transformers_has_no_class_for(tmp_path, tune):
    case, records = FAMILY_CASES["granite"], [{"text": f"a {label} day", "label": label} for label in LABELS] * 4
    base = save_random_model(case, tmp_path / "model")
    run = case.run(tmp_path, "run", base, records, run__task="classify", trainer__tune=tune).run()
    gradpipe("export", run.folder, tmp_path / "export", *["--merge"] * (tune == "lora"))
    config = json.loads((tmp_path / "export/config.json").read_text())
    assert "architectures" not in config and config["classification_head"] == "score"
    model, report = GraniteClassifier.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values()), report
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")(TEXT, truncation=True).input_ids
    answer = json.loads(gradpipe("predict", tmp_path / "export", "--text", TEXT, "--json").stdout)
    assert list(answer["logits"].values()) == pytest.approx(logits_of(model, ids)[0].tolist(), abs=2e-5)
