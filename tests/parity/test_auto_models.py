"""What the files of a model or an adapter say, against what transformers and peft make of them."""

import json

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from harness import TINY_LLAMA, Run, gradpipe, hub_model, write_json, write_records
from tiny_tokenizers import END, PAD, gpt2_like, template, write_tokenizer

GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64}
PROMPT = "a 12 b"


def make_base(folder, config=TINY_LLAMA, tokenizer=None, settings=None):
    torch.manual_seed(0)
    usual = {"vocab_size": 261, "initializer_range": 0.3, "bos_token_id": None, "eos_token_id": 259}
    AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config | usual)).save_pretrained(folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, **(settings or {})}
    return write_tokenizer(folder, tokenizer or gpt2_like([END, PAD]), tokenizer_config=settings)


CLOSED = gpt2_like([END, PAD], post_processor=template(after=(END, 259)))
CLASSIFIERS = {
    "appends": (TINY_LLAMA, CLOSED, {"pad_token": PAD}),
    "appends-its-only-padding": (TINY_LLAMA, CLOSED, {}),
    "appends-the-config's-padding": (TINY_LLAMA | {"pad_token_id": 259}, CLOSED, {"pad_token": PAD}),
    "ends-in-padding": (GPT2 | {"pad_token_id": 260}, None, {"padding_side": "left", "truncation_side": "left"}),
}


@pytest.mark.parametrize("tune", ["full", "lora"])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifier_is_read_at_the_same_token(tmp_path, name, tune):
    config, tokenizer, settings = CLASSIFIERS[name]
    base = make_base(tmp_path / "base", config, tokenizer, settings)
    texts = ["a", "b 12 and", "more than the twelve tokens of a row", "c d"]
    if "pad_token_id" in config:
        texts += [f"a{PAD}{PAD}", f"b{END}"]
    records = [{"text": text, "label": at % 3} for at, text in enumerate(texts)]
    data, valid = write_records(tmp_path / "a.jsonl", records * 2), write_records(tmp_path / "b.jsonl", records)
    usual = {"run__task": "classify", "run__steps": 2, "loader__seq_len": 12, "loader__too_long": "truncate"}
    run = Run(
        tmp_path,
        run__model=base,
        run__tokenizer=None,
        loader__data=data,
        loader__valid=valid,
        trainer__tune=tune,
        **usual,
    )
    final = run.run().folder / "final"
    gradpipe("export", final, tmp_path / "export", *["--merge"] * (tune == "lora"))
    answers = gradpipe("predict", tmp_path / "export", "--json", input="\n".join(texts)).stdout.splitlines()
    ours = torch.tensor([list(json.loads(line)["logits"].values()) for line in answers])

    words = AutoTokenizer.from_pretrained(final)
    auto = peft.AutoPeftModelForSequenceClassification if tune == "lora" else AutoModelForSequenceClassification
    model = auto.from_pretrained(final, num_labels=3).eval()
    alone = torch.cat([model(**words(text, truncation=True, return_tensors="pt")).logits for text in texts])
    if tune == "lora" and "pad_token_id" not in config:
        model.config.pad_token_id = words.pad_token_id
    together = model(**words(texts, truncation=True, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(alone, ours, atol=2e-5, rtol=0)
    torch.testing.assert_close(together, ours, atol=2e-5, rtol=0)
    whole = AutoModelForSequenceClassification.from_pretrained(tmp_path / "export")
    batch = AutoTokenizer.from_pretrained(tmp_path / "export")(
        texts, truncation=True, padding=True, return_tensors="pt"
    )
    torch.testing.assert_close(whole(**batch).logits, ours, atol=2e-5, rtol=0)
    loss = torch.nn.functional.cross_entropy(together, torch.arange(len(texts)) % 3)
    assert run.records("eval")[-1]["loss"] == pytest.approx(loss.item(), abs=1e-5)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("base"))


def our_ids(folder, *options):
    return json.loads(gradpipe("generate", folder, "--prompt", PROMPT, "--json", *options).stdout)["ids"]


def their_ids(model, words, **options):
    prompt = words(PROMPT, return_tensors="pt")
    return model.generate(**prompt, **options)[0, prompt.input_ids.shape[1] :].tolist()


def test_generation_settings_are_the_defaults(base):
    words, path = AutoTokenizer.from_pretrained(base), base / "generation_config.json"
    write_json(path, {"do_sample": False, "max_new_tokens": 40})
    plain = their_ids(AutoModelForCausalLM.from_pretrained(base), words)
    assert our_ids(base) == plain
    for settings in [
        {"repetition_penalty": 1.5},
        {"repetition_penalty": 0.3, "no_repeat_ngram_size": 2},
        {"do_sample": False, "suppress_tokens": [plain[3]], "begin_suppress_tokens": [plain[0]]},
        {"do_sample": False, "bad_words_ids": [plain[1:3]]},
        {"do_sample": False, "eos_token_id": plain[1], "min_new_tokens": 40},
        {"do_sample": False, "max_new_tokens": None, "max_length": 12},
    ]:
        write_json(path, {"max_new_tokens": 40} | settings)
        assert our_ids(base) == their_ids(AutoModelForCausalLM.from_pretrained(base), words) != plain, settings


@pytest.mark.parametrize(
    "settings",
    [
        {"top_p": 0.1, "top_k": 20},
        *(pytest.param(each, marks=pytest.mark.long) for each in [{"top_k": 3}, {"min_p": 0.8, "top_k": 0}]),
    ],
)
def test_tokens_are_drawn_among_the_same(base, settings):
    write_json(base / "generation_config.json", {"do_sample": True, "temperature": 3.0, "max_new_tokens": 1} | settings)
    prompt = AutoTokenizer.from_pretrained(base)(PROMPT, return_tensors="pt")
    made = AutoModelForCausalLM.from_pretrained(base).generate(
        **prompt, output_scores=True, return_dict_in_generate=True
    )
    allowed = set(made.scores[0][0].isfinite().nonzero()[:, 0].tolist())
    assert 1 < len(allowed) < 8
    assert {our_ids(base, "--seed", seed)[0] for seed in range(40)} == allowed


def test_a_folder_with_a_model_and_an_adapter(tmp_path):
    folder = make_base(tmp_path / "both")
    bare = AutoModelForCausalLM.from_pretrained(folder)
    words, options = AutoTokenizer.from_pretrained(folder), {"max_new_tokens": 12}
    plain = their_ids(bare, words, **options)
    peft.get_peft_model(bare, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)).save_pretrained(folder)
    expected = their_ids(AutoModelForCausalLM.from_pretrained(folder), words, **options)
    assert our_ids(folder, "--temperature", 0, "--tokens", 12) == expected != plain


@pytest.mark.long
def test_adapters_on_gpt2_by_its_old_name_load_in_both(tmp_path):
    words = AutoTokenizer.from_pretrained(hub_model("gpt2"))
    settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, lora_alpha=1, fan_in_fan_out=True)
    theirs = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("gpt2"), settings).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    options = ["--temperature", 0, "--tokens", 6]
    assert our_ids(tmp_path / "theirs", *options) == their_ids(theirs, words, max_new_tokens=6)
    run = Run(tmp_path, run__model="hf://gpt2", run__tokenizer=None, run__steps=1, trainer__tune="lora")
    ours = run.run().folder / "final"
    assert our_ids(ours, *options) == their_ids(
        peft.AutoPeftModelForCausalLM.from_pretrained(ours), words, max_new_tokens=6
    )
