"""A record's variables for its template, and the ids at which a tuned model stops."""

import json
from pathlib import Path

import pytest

from chats import END, PLAIN_TEMPLATE, chatting, marked, tokenizer_with, turns
from harness import TINY_LLAMA, gradpipe, refused, write_json

MOODY = "{{ mood }}" + PLAIN_TEMPLATE


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chat(variables):
    return {"messages": turns("q", "a"), "chat_template_kwargs": variables}


def test_a_records_variables_reach_its_template():
    run = chatting(chat({"mood": "glad"}), chat('{"mood": "sad"}'), chat(None), chat({"moo": True}), template=MOODY)
    rows = [marked(json.loads(line)) for line in gradpipe("data", run.manifest, "--json").stdout.splitlines()]
    assert rows == [f"{mood}<user>q$<assistant>[a$]" for mood in ("glad", "sad", "", "")]
    assert run.check()["ignored_fields"] == "chat_template_kwargs.moo"


@pytest.mark.parametrize(
    ("variables", "cause"),
    [
        ({"advice": "Keep it short, and never mention the weather in the bay."}, "chat_template_kwargs.advice"),
        ({"messages": []}, "`messages` cannot be among"),
        ("glad", "must be a JSON object"),
    ],
)
def test_variables_that_would_be_lost_are_refused(variables, cause):
    refused("check", chatting(chat(variables), template=MOODY).manifest, naming=[cause])


def test_generate_takes_variables():
    template = "{{ raise_exception('so ' + mood) if mood }}" + PLAIN_TEMPLATE
    asking = ["generate", chatting(chat(None), template=template).run().folder, "--chat", "q", "--chat-template-kwargs"]
    refused(*asking, '{"mood": "glad"}', naming=["so glad"])
    refused(*asking, '{"humour": "dry"}', naming=["no variable `humour`"])
    refused(*asking, "mood=glad", naming=["must be a JSON object"])


@pytest.mark.parametrize("tune", ["lora", "full"])
def test_a_model_whose_tokenizer_alone_names_the_end_of_a_turn(tune):
    """As Qwen3.5 is published: its config has another end-of-text, and there is no generation_config.json."""
    base = chatting(chat(None), template=PLAIN_TEMPLATE).run().folder / "final"
    (base / "generation_config.json").unlink()
    write_json(base / "config.json", TINY_LLAMA | {"vocab_size": 259, "eos_token_id": END})
    tokenizer_with(PLAIN_TEMPLATE, base)
    run = chatting(chat(None), run__model=base, run__tokenizer=None, loader__seq_len=32, trainer__tune=tune)
    if tune == "lora":
        refused("check", run.manifest, "run.dir=tuned", naming=["may never end its turn"])
    write_json(base / "tokenizer_config.json", {"eos_token": "<|end|>", "chat_template": PLAIN_TEMPLATE})
    gradpipe("run", run.manifest, "run.dir=tuned")
    assert json.loads(Path("tuned/final/generation_config.json").read_text())["eos_token_id"] == [END, END + 1]
