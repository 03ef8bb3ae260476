"""A folder's tokenizer against AutoTokenizer, as it is read and as it is exported."""

import json

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from downloads import download
from harness import TINY_LLAMA, Run, gradpipe, hub_model, shared_file, write_json, write_records
from tiny_tokenizers import (
    END,
    PAD,
    added,
    byte_level,
    gemma_like,
    gpt2_like,
    llama_like,
    qwen3_5_like,
    qwen_like,
    smollm_like,
    write_tokenizer,
)

TEXTS = [
    "a 12  123",
    " a<think> a</think> <b> a",
    f"a{END} a {PAD}<img>",
    "a<s>a </s>  a<unk>",
    "e\u0301 a<b>a ab",
    "12",
    "a\u0316<mask>\n▁▁a<eos>a",
]
GENERIC, GPT2, QWEN, LLAMA = (
    {"tokenizer_class": name}
    for name in ("PreTrainedTokenizerFast", "GPT2TokenizerFast", "Qwen2Tokenizer", "LlamaTokenizer")
)
THINKING = {"259": added(END), "261": added("</think>", False), "260": added("<think>", False)}

# A tokenizer.json, its tokenizer_config.json, and other files.
FOLDERS = {
    "decoder": (qwen_like(), QWEN | {"added_tokens_decoder": THINKING}, {"config": {"model_type": "qwen3"}}),
    "decoder-with-a-gap": (
        gpt2_like(),
        GENERIC | {"eos_token": END, "added_tokens_decoder": {"290": added("<b>")}},
        {},
    ),
    "decoder-changes-flags": (gpt2_like(), GPT2 | {"added_tokens_decoder": {"259": added(END, rstrip=True)}}, {}),
    "added-tokens-file": (gpt2_like(), GPT2, {"added_tokens": {"<b>": 261, "<think>": 260, END: 259}}),
    "files-that-a-new-folder-ignores": (
        gpt2_like(),
        GPT2 | {"added_tokens_decoder": THINKING},
        {"added_tokens": {"<b>": 262}, "special_tokens_map": {"eos_token": "<think>", "pad_token": PAD}},
    ),
    "extra-list": (gpt2_like(), GPT2 | {"extra_special_tokens": ["<b>", "<think>"], "pad_token": PAD}, {}),
    "extra-object": (gpt2_like(), GPT2 | {"extra_special_tokens": {"image_token": "<img>"}, "b_token": "<b>"}, {}),
    **{
        f"additional-beside-{name}": (
            gpt2_like(),
            GPT2 | {"extra_special_tokens": named, "b_token": "<b>", "additional_special_tokens": ["<think>"]},
            {},
        )
        for name, named in (("an-object", {"image_token": "<img>"}), ("an-empty-object", {}))
    },
    "additional": (gpt2_like(), GPT2 | {"additional_special_tokens": ["<think>", "12"]}, {}),
    "old-end-of-text": (
        gpt2_like([END, "</s>"]),
        GPT2 | {"eos_token": END},
        {
            "special_tokens_map": {
                "eos_token": "</s>",
                "additional_special_tokens": ["<b>"],
                "pad_token": added(PAD, lstrip=True),
            }
        },
    ),
    "assumed-by-the-class": (gpt2_like() | {"added_tokens": []}, {}, {"config": {"model_type": "gpt2"}}),
    "prefix": (gpt2_like(), GPT2 | {"add_prefix_space": True}, {}),
    "prefix-of-qwen": (qwen_like(), QWEN | {"add_prefix_space": True}, {}),
    "prefix-off": (gpt2_like(pre_tokenizer=byte_level(add_prefix_space=True)), GPT2 | {"add_prefix_space": False}, {}),
    "prefix-that-the-generic-class-ignores": (gpt2_like(), GENERIC | {"eos_token": END, "add_prefix_space": True}, {}),
    "prefix-off-in-llama": (llama_like(), LLAMA | {"add_prefix_space": False}, {}),
    "prefix-off-in-metaspace": (llama_like("first"), LLAMA | {"add_prefix_space": False}, {}),
    "legacy": (llama_like("first"), LLAMA | {"legacy": True}, {}),
    "legacy-that-mistral-ignores": (
        llama_like("first"),
        LLAMA | {"legacy": True, "eos_token": "</s>"},
        {"config": {"model_type": "mistral"}},
    ),
    "gemma": (gemma_like(), {"tokenizer_class": "GemmaTokenizer", "add_prefix_space": True}, {}),
    "gemma-by-its-type": (gemma_like(), {}, {"config": {"model_type": "gemma3_text"}}),
    "qwen3.5-named-as-qwen2": (
        qwen3_5_like(),
        QWEN | {"add_prefix_space": True},
        {"config": {"model_type": "qwen3_5"}},
    ),
    **{
        f"prefix-that-{name}-ignores": (
            gpt2_like(),
            GPT2 | {"eos_token": END, "add_prefix_space": True},
            {"config": {"model_type": name}},
        )
        for name in ("granite", "granitemoe", "granitemoehybrid", "olmo2", "olmo3")
    },
    **{
        f"prefix-off-that-{name}-ignores": (
            llama_like(),
            LLAMA | {"add_prefix_space": False, "eos_token": "</s>"},
            {"config": {"model_type": name}},
        )
        for name in ("phi3", "mixtral", "ministral", "ministral3", "mistral3")
    },
    "split": (qwen_like(), QWEN | {"added_tokens_decoder": THINKING, "split_special_tokens": True}, {}),
}


def our_ids(folder, texts=TEXTS):
    lines = "".join(json.dumps(text) + "\n" for text in texts)
    return [json.loads(line) for line in gradpipe("tokenize", folder, input=lines).stdout.splitlines()]


def auto_ids(folder, texts=TEXTS):
    return AutoTokenizer.from_pretrained(folder)(texts, add_special_tokens=False).input_ids


def assert_export_gives_the_rows(tmp_path, tokenizer, model_type="llama", vocabulary=300):
    model = write_json(
        tmp_path / "model/config.json", TINY_LLAMA | {"model_type": model_type, "vocab_size": vocabulary}
    )
    data = write_records(tmp_path / "texts.jsonl", [{"text": text} for text in TEXTS])
    settings = {"run__steps": 1, "loader__seq_len": 64, "loader__pack": "false", "loader__shuffle": "false"}
    run = Run(tmp_path, run__model=model, run__tokenizer=tokenizer, loader__data=data, **settings)
    final = run.run().folder / "final"
    exported = AutoTokenizer.from_pretrained(final)
    assert [row["input_ids"] for row in run.rows()] == [
        [*ids, exported.eos_token_id] for ids in exported(TEXTS).input_ids
    ]
    assert our_ids(final) == our_ids(tokenizer)
    return final, exported


@pytest.mark.parametrize("name", FOLDERS)
def test_settings_beside_the_file(tmp_path, name):
    tokenizer, config, files = FOLDERS[name]
    folder = write_tokenizer(tmp_path / "source", tokenizer, tokenizer_config=config, **files)
    assert our_ids(folder) == auto_ids(folder)


QUICK = ["decoder", "old-end-of-text", "prefix-off-in-llama", "additional-beside-an-object"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.long) for name in FOLDERS]
)
def test_settings_survive_an_export(tmp_path, name):
    tokenizer, config, files = FOLDERS[name]
    folder = write_tokenizer(tmp_path / "source", tokenizer, tokenizer_config=config, **files)
    final, exported = assert_export_gives_the_rows(tmp_path, folder)
    source = AutoTokenizer.from_pretrained(folder)
    assert exported.eos_token_id == source.eos_token_id
    assert getattr(exported, "image_token", None) == getattr(source, "image_token", None)
    if name != "split":
        alone = Tokenizer.from_file(str(final / "tokenizer.json"))
        assert [each.ids for each in alone.encode_batch(TEXTS, add_special_tokens=False)] == our_ids(folder)


@pytest.mark.parametrize(
    ("tokenizer", "config", "model_type"),
    [
        (smollm_like(), GPT2, "llama"),
        (llama_like(), LLAMA | {"legacy": False}, "llama"),
        (llama_like(), LLAMA, "qwen2"),
        (gpt2_like([END, PAD]), GPT2 | {"added_tokens_decoder": {"259": added(END)}}, "mistral"),
        (gpt2_like([END, PAD]), GPT2 | {"added_tokens_decoder": {"259": added(END)}}, "qwen3"),
    ],
)
def test_an_export_overrules_a_class_that_leaves_the_file(tmp_path, tokenizer, config, model_type):
    folder = write_tokenizer(tmp_path / "source", tokenizer, tokenizer_config=config)
    assert our_ids(folder) != auto_ids(folder)
    assert_export_gives_the_rows(tmp_path, folder, model_type)


@pytest.mark.long
@pytest.mark.parametrize(
    ("tokenizer", "model_type"),
    [(qwen3_5_like(), "qwen3"), (qwen3_5_like(), "qwen2"), (gemma_like(), "llama")],
)
def test_an_export_keeps_a_pipeline_that_the_named_class_lacks(tmp_path, tokenizer, model_type):
    folder = write_tokenizer(tmp_path / "source", tokenizer, tokenizer_config=QWEN | {"eos_token": "<pad>"})
    assert_export_gives_the_rows(tmp_path, folder, model_type)


@pytest.mark.long
@pytest.mark.parametrize("name", ["ibm-granite/granite-3.1-1b-a400m-instruct", "allenai/OLMo-2-0425-1B-Instruct"])
def test_published_tokenizers(name):
    folder = download(name, allow_patterns=["tokenizer*.json", "special_tokens_map.json", "config.json"])
    texts = [*TEXTS, shared_file("text/wikitext2-valid.txt").read_text(encoding="utf-8")[:100_000]]
    assert our_ids(folder, texts) == auto_ids(folder, texts)


def test_bytes_under_the_class_that_qwen2_imposes(tmp_path):
    assert_export_gives_the_rows(tmp_path, "bytes", "qwen2")


@pytest.mark.long
@pytest.mark.parametrize("name", ["smollm2", "llama2"])
def test_exports_of_real_tokenizers(tmp_path, name):
    folder = hub_model("HuggingFaceTB/SmolLM2-135M") if name == "smollm2" else shared_file("tokenizers/llama2")
    assert our_ids(folder) != auto_ids(folder)
    assert_export_gives_the_rows(tmp_path, folder, vocabulary=49152)
