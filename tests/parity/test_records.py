"""The loader's rows for published data sets, against transformers."""

import csv
import json

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from harness import TINY_LLAMA, Run, hub_model, shared_file, write_json

INSTRUCT = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}


def loading(base, tokenizer, data, **settings):
    model = write_json(base / "wide/config.json", TINY_LLAMA | {"vocab_size": 50257})
    usual = {"run__steps": None, "loader__shuffle": "false", "loader__seq_len": 100_000}
    return Run(base, run__model=model, run__tokenizer=tokenizer, loader__data=data, **usual | settings)


def records_of(path):
    text = path.read_text()
    return json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.splitlines()]


def one_round(prompt, response):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def sharegpt(record):
    def message(turn):
        if turn["from"] != "function_call":
            return {"role": ROLES[turn["from"]], "content": turn["value"]}
        return {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": json.loads(turn["value"])}],
        }

    return [message(turn) for turn in record["conversations"]]


CHATS = {
    "gsm8k-test.jsonl": lambda record: one_round(record["question"], record["answer"]),
    "alpaca-style-seed-tasks.json": lambda record: one_round(
        "\n\n".join(filter(None, [record["instruction"], record["input"]])), record["output"]
    ),
    "messages-toy-chat.jsonl": lambda record: record["messages"],
    "sharegpt-fastchat-dummy.json": sharegpt,
}


@pytest.mark.parametrize("name", CHATS)
def test_chats_with_the_models_template(tmp_path, name):
    path, folder = shared_file(f"instruct/{name}"), hub_model(INSTRUCT)
    reference = PreTrainedTokenizerFast.from_pretrained(folder)  # AutoTokenizer drops the file's split at digits
    for row, record in zip(loading(tmp_path, folder, path).rows("--rows", 200), records_of(path)[:200], strict=True):
        messages = CHATS[name](record)
        assert row["input_ids"] == reference.apply_chat_template(messages, return_dict=False)
        answers = "".join(turn["content"] + "<|im_end|>" for turn in messages if turn["role"] == "assistant")
        assert reference.decode([label for label in row["labels"] if label != -100]) == answers


def test_sharegpt_tool_calls(tmp_path):
    path, folder = shared_file("instruct/sharegpt-glaive-toolcall.json"), tmp_path / "tokenizer"
    reference = PreTrainedTokenizerFast.from_pretrained(hub_model(INSTRUCT))
    reference.chat_template = shared_file("templates/Qwen-Qwen2.5-7B-Instruct.jinja").read_text()
    reference.save_pretrained(folder)
    for row, record in zip(loading(tmp_path, folder, path).rows("--rows", 60), records_of(path)[:60], strict=True):
        tools = [{"type": "function", "function": function} for function in json.loads(record["tools"])]
        assert row["input_ids"] == reference.apply_chat_template(
            sharegpt(record), tools=tools or None, return_dict=False
        )


def test_the_exported_default_template_gives_the_trained_ids(tmp_path):
    path = shared_file("instruct/alpaca-style-identity.json")
    run = loading(tmp_path, shared_file("tokenizers/gpt2"), path, run__steps=1, loader__batch=1).run()
    reference = AutoTokenizer.from_pretrained(run.folder / "final")
    chats = [one_round(record["instruction"], record["output"]) for record in records_of(path)]
    assert [row["input_ids"] for row in run.rows()] == reference.apply_chat_template(chats, return_dict=False)


def test_a_classifiers_text_is_tokenized_as_for_a_prediction(tmp_path):
    path, folder = shared_file("classify/banking77-test.csv"), shared_file("tokenizers/llama2")
    with path.open(encoding="utf-8") as lines:
        texts = [record["text"] for record in csv.DictReader(lines)]
    reference = PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    rows = loading(tmp_path, folder, path, run__task="classify").rows()
    assert [row["input_ids"] for row in rows] == reference(texts)["input_ids"]
