"""What test_families.py leaves out of mixtures: the balancing loss, the load, their files, and LoRA's rules."""

import peft
import pytest
import safetensors.torch
import torch
import transformers
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

from cases import TOLERANCE
from family_case import FAMILY_CASES
from family_reference import (
    KEEPING_GRADIENTS,
    gradients_as_in_files,
    kept_gradients,
    load,
    save_random_model,
    step_loss,
)
from harness import gradpipe, write_json

LONG = pytest.mark.long
BALANCE = 0.7


def long(*values):
    return pytest.param(*values, marks=LONG)


def balance_and_load(model, records):
    """The mean over the targets of each record's own loss, and the choices by layer and expert."""
    loss, targets, load_by_layer = 0, 0, 0
    for each in records:
        if not (count := sum(label >= 0 for label in each["labels"][1:])):
            continue
        logits = model(torch.tensor([each["input_ids"]]), use_cache=False, output_router_logits=True).router_logits
        experts, top_k = logits[0].shape[-1], model.config.num_experts_per_tok
        loss, targets = loss + count * load_balancing_loss_func(logits, experts, top_k), targets + count
        load_by_layer += torch.stack(
            [layer.topk(top_k).indices.flatten().bincount(minlength=experts) for layer in logits]
        )
    return loss / targets, load_by_layer


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3_moe", "loader.micro_batch=2 trainer.recompute=true"),
        long("qwen3_moe-packed", "trainer.replicas=3"),
        long("gpt_oss", "trainer.tensor_parallel=2"),
        long("granitemoe", "trainer.replicas=2 trainer.zero=3"),
        long("mixtral", "loader.micro_batch=1"),
    ],
)
def test_the_balancing_loss_its_gradient_and_the_load(tmp_path, name, layout):
    case = FAMILY_CASES[name]
    base = save_random_model(case, tmp_path / "model")
    records = case.steps()[1]  # half of them have no target
    run = case.run(tmp_path, "run", base, records, run__steps=1, trainer__router_balance=BALANCE, **KEEPING_GRADIENTS)
    run.run(f"loader.pack={case.pack}".lower(), *layout.split())
    model = load(case, base)
    loss, (balance, choices) = step_loss(model, records), balance_and_load(model, records)
    (loss + BALANCE * balance).backward()
    step, ours = run.records("step")[0], kept_gradients(run, 1)
    assert (step["loss"], step["balance_loss"]) == pytest.approx((loss.item(), balance.item()), rel=1e-5)
    for tensor, expected in gradients_as_in_files(model).items():
        assert (ours[tensor] - expected).norm() <= TOLERANCE * expected.norm() + 1e-6, tensor
    assert run.records("experts")[0]["choices"] == choices.tolist()
    peak = (choices.amax(1) / choices.float().mean(1)).mean().item()
    idle = (choices == 0).float().mean().item()
    assert (step["peak_expert_load"], step["idle_expert_share"]) == pytest.approx((peak, idle), abs=1e-5)


@pytest.mark.parametrize("name", ["mixtral", long("qwen3_moe"), long("granitemoe")])
def test_fused_files_are_read_and_an_export_is_as_published(tmp_path, name):
    case = FAMILY_CASES[name]
    published = save_random_model(case, tmp_path / "model")
    load(case, published).save_pretrained(tmp_path / "fused", save_original_format=False)
    weights = [safetensors.torch.load_file(each / "model.safetensors") for each in (published, tmp_path / "fused")]
    assert set(weights[0]) != set(weights[1])
    run = case.run(tmp_path, model=tmp_path / "fused", run__steps=1, trainer__lr=1e-30).run()
    torch.testing.assert_close(safetensors.torch.load_file(run.folder / "final/model.safetensors"), weights[0])


def assert_means_the_same(case, base, adapter, tmp_path):
    """To peft, to `eval`, and merged."""
    model, records = peft.PeftModel.from_pretrained(load(case, base), adapter).eval(), case.steps()[0]
    gradpipe("export", adapter, tmp_path / "merged", "--merge")
    ours = case.run(tmp_path, "again", base, trainer__adapter=adapter, run__steps=1).run().series("loss")[0]
    with torch.no_grad():
        expected = step_loss(model, records).item()
        assert expected != pytest.approx(step_loss(load(case, base), records).item(), rel=2e-4)
        assert (ours, step_loss(load(case, tmp_path / "merged"), records).item()) == pytest.approx([expected] * 2, 1e-5)


def shapes(weights):
    return {name: tuple(value.shape) for name, value in weights.items()}


EXPERTS = ["experts.gate_up_proj", "experts.down_proj"]
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DENSE = ["mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"]


@pytest.mark.parametrize(
    ("name", "targets", "modules", "parameters"),
    [
        ("qwen3_moe", "all-linear", "all-linear", None),
        long("qwen3_moe", "", ATTENTION + DENSE, EXPERTS),
        long("qwen3_moe", "gate_proj,up_proj", ["gate_proj", "up_proj"], None),
        long("qwen3_moe", "down_proj,gate", ["down_proj", "gate"], None),
        long("mixtral", "q_proj,w1,w2,w3", ["q_proj", "w1", "w2", "w3"], None),
        long("granitemoe", "all-linear", "all-linear", None),
        long("granitemoe", "router,gate_up_proj", [], ["router.weight", "gate_up_proj"]),
        long("gpt_oss", "", ATTENTION, EXPERTS),
        long("gpt_oss", "1.mlp.experts.down_proj", [], ["1.mlp.experts.down_proj"]),
    ],
)
def test_targets_reach_what_they_reach_in_peft(tmp_path, name, targets, modules, parameters):
    case = FAMILY_CASES[name]
    base = save_random_model(case, tmp_path / "model")
    settings = {"trainer__lora_targets": targets or None, "trainer__lr": 0.5, "trainer__rslora": name == "mixtral"}
    final = case.run(tmp_path, model=base, trainer__tune="lora", **settings).run().folder / "final"
    theirs = peft.get_peft_model(
        load(case, base), peft.LoraConfig(target_modules=modules, target_parameters=parameters)
    )
    assert shapes(peft.load_peft_weights(str(final))) == shapes(peft.get_peft_model_state_dict(theirs))
    assert_means_the_same(case, base, final, tmp_path)


@pytest.mark.parametrize(
    ("name", "targets"),
    [("mixtral", ["v_proj", "gate", "w1", "w2", "w3"]), long("qwen3_moe", ["gate_proj", "up_proj", "down_proj"])],
)
def test_an_adapter_with_a_lora_for_each_expert_is_converted_as_peft_does(tmp_path, name, targets):
    case, folder, tensors = FAMILY_CASES[name], tmp_path / "adapter", {}
    base = save_random_model(case, tmp_path / "model")  # which also seeds torch
    for tensor, weight in safetensors.torch.load_file(base / "model.safetensors").items():
        module = "base_model.model." + tensor.removesuffix(".weight")
        if module.rpartition(".")[2] in targets:
            tensors[f"{module}.lora_A.weight"] = 0.2 * torch.randn(3, weight.shape[1])
            tensors[f"{module}.lora_B.weight"] = 0.2 * torch.randn(weight.shape[0], 3)
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 3, "lora_alpha": 5, "target_modules": targets}
    write_json(folder / "adapter_config.json", config | {"base_model_name_or_path": str(base)})
    safetensors.torch.save_file(tensors, folder / "adapter_model.safetensors")
    assert_means_the_same(case, base, folder, tmp_path)
    (tmp_path / "further").mkdir()
    assert_means_the_same(case, base, tmp_path / "again/final", tmp_path / "further")


@LONG
def test_an_adapter_of_a_wrapped_mixture_never_loads_by_half(tmp_path):
    """AutoModelForCausalLM gives the language model without its wrapper, which has none of the adapter's names."""
    case = FAMILY_CASES["wrapped_qwen3_5_moe"]
    base = save_random_model(case, tmp_path / "model")
    final = case.run(tmp_path, model=base, trainer__tune="lora").run().folder / "final"
    with pytest.raises(ValueError, match="not found"):
        peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), final)
