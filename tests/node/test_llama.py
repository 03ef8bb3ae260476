"""gpu-check's first question: does a Llama in bf16 follow PyTorch, and on which kernels?

Under plain SGD a tensor moves by the sum of its gradients, so each tensor's gradient is compared, over several steps.
PyTorch in float32 is the truth. Its own error under autocast is shown beside ours, to tell rounding from a fault.
"""

import copy

import pytest
import safetensors.torch
import torch
import transformers

from harness import Run, write_records
from node_runs import LONGEST, ON_GPU, assert_libraries_served, calls_by_path, llama, step_rows

DEVICE = "cuda" if ON_GPU else "cpu"
STEPS, RATE = 4, 0.01
TOLERANCES = {"loss": 2e-3, "gradient norm": 2e-2, "worst tensor": 5e-2}

pytestmark = pytest.mark.skipif(ON_GPU and not torch.cuda.is_available(), reason="this PyTorch cannot use the GPU")


def saved_model(folder, config, tune):
    """A frozen base is in bf16, as a published one is. Weights that train are not: from values that are exact in bf16,
    the first small updates would all be rounded away, and the errors would be larger than in any later step."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**config)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.to(torch.float32 if tune == "full" else torch.bfloat16).save_pretrained(folder / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    if tune == "full":
        return model
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # at zero, A would have no gradient
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder / "adapter")
    return model


def trained_tensors(model):
    """By their names in the files."""
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    return {name.replace(".default", ""): each.detach().cpu().clone() for name, each in trained.items()}


def summed_loss(model, record):
    ids, labels = (torch.tensor(record[key], device=DEVICE) for key in ("input_ids", "labels"))
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits.float(), labels[1:], reduction="sum")


def train_peer(model, steps, autocast):
    """A record at a time, so that nothing is padded."""
    model = copy.deepcopy(model).to(DEVICE).train()
    if not autocast:  # SDPA's float32 kernel makes its products from TF32 parts
        model.set_attn_implementation("eager")
    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer, losses, norms = torch.optim.SGD(parameters, lr=RATE), [], []
    for records in steps:
        targets = sum(label != -100 for record in records for label in record["labels"][1:])
        losses.append(0)
        for record in records:
            with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
                loss = summed_loss(model, record) / targets
            loss.backward()
            losses[-1] += loss.item()
        norms.append(torch.stack([each.grad.norm() for each in parameters]).norm().item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, trained_tensors(model)


def errors(got, truth, first):
    """The greatest relative error of each kind, which is NaN if any is; and the worst tensor's name."""

    def of_series(ours, theirs):
        return (torch.tensor([each or torch.nan for each in ours]) / torch.tensor(theirs) - 1).abs().max().item()

    assert got[2].keys() == truth[2].keys()
    tensors = torch.stack(
        [(got[2][name] - each).norm() / (each - first[name]).norm() for name, each in truth[2].items()]
    )
    worst = [of_series(got[0], truth[0]), of_series(got[1], truth[1]), tensors.max().item()]
    return dict(zip(TOLERANCES, worst, strict=True)), list(truth[2])[tensors.argmax()]


@pytest.mark.parametrize(("tune", "head_width"), [("full", 64), ("lora", 128)], ids=["full", "lora"])
@pytest.mark.parametrize("rows", ["equal", "ragged"])
def test_bf16_follows_pytorch(tmp_path, record_property, rows, tune, head_width):
    torch.set_num_threads(1)
    torch.set_float32_matmul_precision("highest")  # no TF32
    config = llama(head_width)
    model, steps = saved_model(tmp_path, config, tune), step_rows(rows, STEPS, config["vocab_size"])
    run = Run(
        tmp_path,
        run__model=tmp_path / "model",
        run__tokenizer=None,
        run__steps=STEPS,
        run__device="cuda",
        loader__data=write_records(tmp_path / "rows.jsonl", [record for step in steps for record in step]),
        loader__batch=len(steps[0]),
        loader__seq_len=LONGEST,
        loader__shuffle="false",
        trainer__adapter=tmp_path / "adapter" if tune == "lora" else None,
        trainer__lr=RATE,
    )
    settings = ["replicas=1", "precision=bf16", "optimizer=sgd", "schedule=constant", "clip=0", "weight_decay=0"]
    run.run(*(f"trainer.{each}" for each in settings))
    (weights,) = (run.folder / "final").glob("*model.safetensors")
    got = run.series("loss"), run.series("grad_norm"), safetensors.torch.load_file(weights)

    first, truth = trained_tensors(model), train_peer(model, steps, autocast=False)
    ours, tensor = errors(got, truth, first)
    theirs = errors(train_peer(model, steps, autocast=True), truth, first)[0]
    figures = ", ".join(f"{kind} {ours[kind]:.1e} ({theirs[kind]:.1e})" for kind in ours)
    record_property("figure", f"{rows}, {tune}: our error (autocast's): {figures}\n  {calls_by_path(run)}")
    assert run.records("start")[0]["kernels"] == "cuda"
    assert all(ours[kind] <= limit for kind, limit in TOLERANCES.items()), f"beyond {TOLERANCES}; the worst is {tensor}"
    assert_libraries_served(run)
