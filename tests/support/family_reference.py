"""A family's case as transformers and peft run it: record by record, so that no record can see another."""

import json
import re
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from cases import TOLERANCE
from family_case import PLAIN_SGD, EncoderCase
from harness import write_json

SPREAD = 0.15
# A checkpoint has a mixture's experts and its router as transformers has them in memory.
OF_A_MIXTURE = re.compile(r"\.(experts\.\w+|mlp\.gate\.weight|block_sparse_moe\.router\.weight)$")


def use_recurrent_delta_rule(modeling):
    """transformers has the rule in two forms. Where decay is strong, the chunked one's gradient of A_log is 4e-4 away
    from that of a float64 run, while the recurrent one's and gradpipe's are within 1e-5."""
    if hasattr(modeling, "torch_recurrent_gated_delta_rule"):
        modeling.torch_chunk_gated_delta_rule = modeling.torch_recurrent_gated_delta_rule


def load(case, folder, kind=None, **options):
    """With no key missing and none to spare. Only the eager code has every option, and experts of any width."""
    model, report = getattr(transformers, kind or case.loader).from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **options,
    )
    assert not any(report.values()), report
    use_recurrent_delta_rule(sys.modules[type(model).__module__])
    return model


def save_random_model(case, folder, kind=None, **changes):
    """Its weights are so large that attention and routing are far from uniform, and no norm or bias is neutral. Its
    config.json is the case's own, with its spellings and missing keys."""
    if isinstance(case, EncoderCase) and not kind:
        changes = {"id2label": {"0": "no", "1": "maybe", "2": "yes"}} | changes
    write_json(folder / "config.json", case.config | changes)
    torch.manual_seed(0)
    model = getattr(transformers, kind or case.loader).from_config(transformers.AutoConfig.from_pretrained(folder))
    with torch.no_grad():
        for name, value in model.state_dict().items():
            if value.is_floating_point():
                value += SPREAD * torch.randn_like(value)
            if name.endswith("A_log"):  # a new DeltaNet forgets within a few tokens; these heads remember across chunks
                value[::2] -= 7
    model.float().save_pretrained(folder)
    saved = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", {"architectures": saved["architectures"]} | case.config | changes)
    return folder


def save_random_adapter(case, base, folder):
    settings = {"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | case.lora
    model = peft.get_peft_model(base, peft.LoraConfig(**settings))
    for name, parameter in model.named_parameters():
        is_of_tower = "text_config" in case.config and "language_model" not in name  # text leaves those at zero
        if "lora_B" in name and not is_of_tower:
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    return model


def classifier_loss(model, record):
    """transformers chooses the loss by the config's problem_type, or else by the label."""
    inputs = {key: torch.tensor([value]) for key, value in record.items()}
    return model(labels=inputs.pop("label"), **inputs, use_cache=False).loss


def step_loss(model, records):
    if "label" in records[0]:
        return torch.stack([classifier_loss(model, each) for each in records]).mean()
    learned = [each for each in records if max(each["labels"][1:]) >= 0]
    logits = [model(input_ids=torch.tensor([each["input_ids"]]), use_cache=False).logits[0, :-1] for each in learned]
    labels = [label for each in learned for label in each["labels"][1:]]
    return torch.nn.functional.cross_entropy(torch.cat(logits), torch.tensor(labels))


def gradients_as_in_files(model):
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    if isinstance(model, peft.PeftModel):
        return peft.get_peft_model_state_dict(model, gradients, save_embedding_layers=False)
    kept = {name: gradients.pop(name) for name in list(gradients) if OF_A_MIXTURE.search(name)}
    return revert_weight_conversion(model, gradients) | kept


def descend(model, steps, lr=PLAIN_SGD["lr"]):
    """Yields each step's loss and gradients."""
    optimizer = torch.optim.SGD(model.train().parameters(), lr=lr)
    for records in steps:
        loss = step_loss(model, records)
        loss.backward()
        yield loss.item(), gradients_as_in_files(model)
        optimizer.step()
        optimizer.zero_grad()


# With next to no momentum, the velocity in each step's checkpoint is that step's gradient.
KEEPING_GRADIENTS = {"trainer__momentum": 1e-20, "checkpointer__every": 1, "checkpointer__keep": "all"}


def kept_gradients(run, step):
    state = safetensors.torch.load_file(run.checkpoint(step) / "optimizer.safetensors")
    return {name.removesuffix(".momentum_buffer"): value for name, value in state.items()}


def assert_follows(run, model, steps, lr=PLAIN_SGD["lr"]):
    """The loss, the norm and every gradient of each step. A gradient that is zero but for rounding, such as that of a
    bias on the keys, is held to a millionth of the whole."""
    records = run.records("step")
    for record, (loss, expected) in zip(records, descend(model, steps[: len(records)], lr), strict=True):
        ours, whole = kept_gradients(run, record["step"]), torch.nn.utils.get_total_norm(expected.values()).item()
        assert (record["loss"], record["grad_norm"]) == pytest.approx((loss, whole), rel=TOLERANCE)
        assert set(expected) <= set(ours)
        for name, gradient in ours.items():
            wanted = expected.get(name, torch.zeros_like(gradient))
            allowed = TOLERANCE * wanted.norm() if wanted.norm() > 1e-6 * whole else 1e-6 * whole
            assert (gradient - wanted).norm() <= allowed, (record["step"], name)


def assert_same_loss(model, other, records):
    with torch.no_grad():
        assert step_loss(model.eval(), records).item() == pytest.approx(step_loss(other.eval(), records).item(), 1e-5)
