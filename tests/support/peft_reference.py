"""The cases under each kind of tuning, as transformers and peft run them."""

import contextlib
import ctypes
import functools
import itertools
import json
import logging
import re
import warnings
from dataclasses import dataclass, field

import numpy as np
import peft
import safetensors.torch
import torch
import transformers

from cases import CASES, Case, gradpipe_run, step_records
from harness import write_json, write_records
from torch_reference import batch_loss, load_strictly

LORA = {"peft_type": "LORA", "r": 3, "lora_alpha": 5, "target_modules": "all-linear"}
PROMPT = {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 5}
DEEP_PROMPT = {**PROMPT, "peft_type": "DEEP_PROMPT"}
DEEP = "deep_prompt_embeddings"
LABELS = ["bad", "fair", "good"]


def edit_json(path, **changes):
    write_json(path, {**json.loads(path.read_text()), **changes})


def read_tensors(folder):
    (path,) = folder.glob("*model.safetensors")
    return safetensors.torch.load_file(path)


@contextlib.contextmanager
def strictly():
    """Fails on any warning, of Python's or in transformers' log."""
    logged, handler = [], logging.Handler(logging.WARNING)
    handler.emit = logged.append
    transformers.logging.add_handler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            yield
    finally:
        transformers.logging.remove_handler(handler)
    assert not [record.getMessage() for record in logged]


def add_deep_prompts(model, values):
    """Before every layer, its rows are added to the prompt's positions."""
    model.register_parameter(DEEP, torch.nn.Parameter(values))
    body = model.base_model.base_model

    def add(index, _, arguments):
        x, rows = arguments[0], getattr(model, DEEP)[index]
        if x.shape[1] == 1:  # a new token, after a prompt that is in the cache
            return None
        return (x + torch.nn.functional.pad(rows, (0, 0, 0, x.shape[1] - len(rows))), *arguments[1:])

    for index, layer in enumerate(body.h if hasattr(body, "h") else body.layers):
        layer.register_forward_pre_hook(functools.partial(add, index))


def load_classifier(folder):
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def load_adapter(folder, classify):
    settings, tensors = json.loads((folder / "adapter_config.json").read_text()), read_tensors(folder)
    if settings["peft_type"] == "DEEP_PROMPT":
        plain = folder.with_name(f"{folder.name}-shallow")
        write_json(plain / "adapter_config.json", {**settings, "peft_type": "PROMPT_TUNING"})
        deep = tensors.pop(DEEP)
        safetensors.torch.save_file(tensors, plain / "adapter_model.safetensors")
        model = load_adapter(plain, classify)
        add_deep_prompts(model, deep)
        return model
    if classify:
        # peft's config has no place for the number of labels, and transformers reports a base that has no head.
        model = peft.AutoPeftModelForSequenceClassification.from_pretrained(folder, num_labels=len(LABELS))
    with strictly():
        if classify:
            base = transformers.AutoModelForSequenceClassification.from_config(model.config)
            peft.PeftModel.from_pretrained(base, folder)
        else:
            model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    loaded = peft.get_peft_model_state_dict(model)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0, check_dtype=False)
    return model


def load_tuned(folder, classify=False):
    """A model or an adapter, as its users would load it, with no key missing and no warning."""
    if (folder / "adapter_config.json").exists():
        return load_adapter(folder, classify)
    with strictly():
        return load_classifier(folder) if classify else load_strictly(folder)


def logits_of(model, ids):
    """[1, classes] of a classifier; else a row for each id, without those of a prompt."""
    with torch.no_grad():
        logits = model.eval()(input_ids=torch.tensor([ids])).logits
    return logits if logits.ndim == 2 else logits[0, -len(ids) :]


def generated(model, ids, count):
    ids = torch.tensor([ids])
    with warnings.catch_warnings(action="ignore"):  # that peft sets aside the position ids of a prompt
        text = model.eval().generate(
            input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, pad_token_id=0
        )
    return text[0, ids.shape[1] :].tolist()


@dataclass
class Tuning:
    family: str  # one of CASES
    adapter: dict | None = None
    classify: bool = False
    base_type: torch.dtype = torch.float32
    config: dict = field(default_factory=dict)

    def __post_init__(self):
        self.trainer = CASES[self.family].trainer
        self.pack = CASES[self.family].pack and not self.classify

    def steps(self):
        steps = step_records(self.pack)
        if not self.classify:
            return steps
        return [
            [{"input_ids": each["input_ids"], "label": sum(each["input_ids"]) % len(LABELS)} for each in step]
            for step in steps
        ]

    def start(self, folder):
        """The reference, and a run that starts from the files that transformers and peft save of it."""
        case = Case({**CASES[self.family].config, **self.config}, self.trainer, self.pack)
        task, adapter = "classify" if self.classify else None, folder / "adapter" if self.adapter else None
        run = gradpipe_run(folder, case, run__task=task, trainer__adapter=adapter)
        write_records(folder / "rows.jsonl", [record for step in self.steps() for record in step])
        torch.manual_seed(0)
        model = self.save_base(folder / "model")
        return (self.save_adapter(model, folder / "adapter") if self.adapter else model), run

    def save_base(self, folder):
        kind = transformers.AutoModelForSequenceClassification if self.classify else transformers.AutoModelForCausalLM
        labels = {"id2label": dict(enumerate(LABELS))} if self.classify else {}
        model = kind.from_pretrained(folder, dtype=self.base_type, attn_implementation="eager", **labels)
        (folder / "model.safetensors").unlink()  # it is mapped, so it cannot be written over
        model.save_pretrained(folder)
        return model.float()

    def save_adapter(self, base, folder):
        settings = {**self.adapter, "task_type": "SEQ_CLS" if self.classify else "CAUSAL_LM"}
        is_deep = self.adapter == DEEP_PROMPT
        if "r" in settings:
            settings["fan_in_fan_out"] = base.config.model_type == "gpt2"
        model = peft.get_peft_model(base, peft.get_peft_config({**settings, **(PROMPT if is_deep else {})}))
        for name, parameter in model.named_parameters():
            if parameter.requires_grad and "lora_A" not in name:
                torch.nn.init.normal_(parameter, std=0.1)
        model.save_pretrained(folder)
        if is_deep:
            shape = base.config.num_hidden_layers, PROMPT["num_virtual_tokens"], base.config.hidden_size
            add_deep_prompts(model, 0.1 * torch.randn(shape))
            safetensors.torch.save_file(self.tensors(model), folder / "adapter_model.safetensors")
            edit_json(folder / "adapter_config.json", peft_type="DEEP_PROMPT")
        return model

    def tensors(self, model):
        """A copy of what trains, by its names in the files."""
        tensors = peft.get_peft_model_state_dict(model) if self.adapter else dict(model.named_parameters())
        tensors |= {DEEP: getattr(model, DEEP)} if self.adapter == DEEP_PROMPT else {}
        return {name: value.detach().clone() for name, value in tensors.items()}

    def gradients(self, model, records):
        """They take the weights' place for a moment, to get the weights' names."""
        self.loss(model.train(), records)[0].backward()
        trained = [each for each in model.parameters() if each.grad is not None]
        weights = [each.data for each in trained]
        for each in trained:
            each.data, each.grad = each.grad, None
        gradients = self.tensors(model)
        for each, weight in zip(trained, weights, strict=True):
            each.data = weight
        return gradients

    def loss(self, model, records):
        """Rows are padded on the right. A classifier's would then be read at a padding id, or after a prompt at the
        padding itself, so those go one by one."""
        if self.classify:
            losses = [
                model(input_ids=torch.tensor([each["input_ids"]]), labels=torch.tensor([each["label"]])).loss
                for each in records
            ]
            return torch.stack(losses).mean(), len(records)
        return batch_loss(model, [{**each, "labels": [-100, *each["labels"][1:]]} for each in records])


def hash_text(seed, text):
    xxh3 = ctypes.CDLL("libxxhash.so.0").XXH3_64bits_withSeed
    xxh3.argtypes, xxh3.restype = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_uint64], ctypes.c_uint64
    return xxh3(text.encode(), len(text), seed)


def random_bits(key, counter):
    x = (key + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def dropout_bits(keys, counters):
    x = keys + np.array(counters, np.uint32, ndmin=1) * np.uint32(0x9E3779B9)
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


# From the module in which PyTorch drops, and whether that is of attention's weights, to the name of gradpipe's site.
SITES = {
    ("drop", False): "drop",
    ("attn", True): "attn.c_attn",
    ("attn.resid_dropout", False): "attn.c_proj",
    ("mlp.dropout", False): "mlp.c_proj",
    ("self_attention.attention_dropout", True): "self_attention.query_key_value",
    ("self_attention", False): "self_attention.dense",
    ("mlp", False): "mlp.dense_4h_to_h",
    ("self_attn", True): "self_attn",
}


def dropout_site(module, of_attention):
    module = re.sub(r"^base_model\.(model\.)?", "", module)
    if ".lora_dropout" in module:
        return hash_text(0, module.partition(".lora_dropout")[0]) % 2**32
    prefix, name = re.fullmatch(r"(.*\.\d+\.|transformer\.)(.*)", module).groups()
    return hash_text(hash_text(0, prefix), SITES[name, of_attention]) % 2**32


def inject_dropout(monkeypatch, model, tuning, seed):
    """Makes PyTorch drop by the masks of lib/compute/dropout.h, wherever and at whatever rate it drops. Returns the
    loss function, which counts the steps."""
    inside, record_keys, steps = [], [], itertools.count(1)
    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: inside.append(name))
        module.register_forward_hook(lambda *_: inside.__delitem__(-1))

    def dropout(x, p=0.5, training=True, inplace=False):
        if not p or not training:
            return x
        tokens, columns = x.shape[-2:]
        keys = np.array([[random_bits(key, at) >> 32 for at in range(tokens)] for key in record_keys], np.uint32)
        heads = np.arange(x.numel() // keys.size // columns)
        keys = dropout_bits(keys, dropout_site(inside[-1], x.shape[:-1] != keys.shape))
        bits = dropout_bits(dropout_bits(keys[:, None, :], heads[:, None])[..., None], np.arange(columns))
        return x * torch.from_numpy(bits >= int(np.float32(p) * 2.0**32)).reshape(x.shape) / (1 - p)

    def loss(model, records):
        step_key, per_row = random_bits(hash_text(seed, "dropout"), next(steps)), 2 if tuning.pack else 1
        record_keys[:] = [random_bits(random_bits(step_key, at // per_row), at % per_row) for at in range(len(records))]
        return tuning.loss(model, records)

    monkeypatch.setattr(torch.nn.functional, "dropout", dropout)
    return loss
