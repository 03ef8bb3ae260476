"""Every form of chat record becomes the same turns, of which the assistant's are the targets."""

import json
from pathlib import Path

import pytest

from chats import END, PLAIN_TEMPLATE, TEMPLATE, chatting, marked, turns
from harness import gradpipe, refused, shared_file, write_records

CALL = {"name": "add", "arguments": {"a": 1}}
FUNCTION = {"name": "add", "parameters": {}}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def warnings_of(run, *overrides):
    return gradpipe("data", run.manifest, *overrides).stderr


def test_every_form_of_chat():
    one_round, two_rounds = "<user>q $<assistant>[a$]", "<user>p$<assistant>[b$]<user>q $<assistant>[a$]"
    context = two_rounds.replace("[b$]", "b$")
    cases = [
        ({"messages": turns("q ", "a"), "prompt": "q"}, one_round),
        ({"messages": json.dumps(turns("q ", [{"type": "text", "text": "a"}])), "tools": ""}, one_round),
        ({"conversations": turns("p", "b", "q ", "a", keys=("from", "value"), roles=("human", "GPT"))}, two_rounds),
        ({"prompt": "q ", "completion": "a", "text": None}, one_round),
        ({"Question": "q ", "Answer": 42}, one_round.replace("a$", "42$")),
        ({"instruction": "q ", "input": "", "output": "a", "system": "s"}, "<system>s$" + one_round),
        ({"instruction": "q", "input": "i", "output": "a"}, "<user>q\n\ni$<assistant>[a$]"),
        ({"instruction": "q ", "output": "a", "history": [["p", "b"]]}, two_rounds),
        ({"prompt": turns("p", "b", "q "), "completion": turns("a", roles=["assistant"])}, context),
        (
            {"messages": [turn | {"weight": int(turn["content"] == "a")} for turn in turns("p", "b", "q ", "a")]},
            context,
        ),
    ]
    rows = chatting(*(record for record, _ in cases), template=TEMPLATE).rows()
    assert [marked(row) for row in rows] == [expected for _, expected in cases]


def test_tools_and_calls():
    tool = {"type": "function", "function": FUNCTION}
    call = {"type": "function", "function": CALL | {"arguments": '{"a":1}'}}
    openai = [
        *turns("q"),
        {"role": "assistant", "content": None, "tool_calls": [call]},
        *turns("2", "a", roles=("tool", "assistant")),
    ]
    roles = ("human", "function_call", "observation", "gpt")
    sharegpt = turns("q", json.dumps(CALL), "2", "a", keys=("from", "value"), roles=roles)
    records = [{"messages": openai, "tools": [tool]}, {"conversations": sharegpt, "tools": json.dumps([FUNCTION])}]
    expected = f"<user>q$<assistant>[{json.dumps(CALL)}$]<tool>2$<assistant>[a$]"
    run = chatting(*records, template=TEMPLATE)
    assert [marked(row) for row in run.rows()] == [json.dumps([tool]) + expected] * 2
    run = chatting(records[1], template=PLAIN_TEMPLATE)
    refused("data", run.manifest, naming=["a.jsonl:1:", "no place for `tools`", "loader.ignore_fields=tools"])
    assert [marked(row) for row in run.rows("loader.ignore_fields=tools")] == [expected]


def test_naming_the_fields():
    record = {"body": "t", "instruction": "q", "input": "i", "output": "a", "ask": "p", "dialogue": turns("d", "e")}
    run = chatting(record | {"a, b": "c"}, template=TEMPLATE)
    for named, ignored, expected in [
        ("response_field=output", "body,dialogue", "<user>q\n\ni$<assistant>[a$]"),
        ("prompt_field=ask", "body,dialogue,instruction,input", "<user>p$<assistant>[a$]"),
        (
            "prompt_field=input,a, b,dialogue.1.content",
            "body,instruction,dialogue",
            "<user>i\n\nc\n\ne$<assistant>[a$]",
        ),
        ("text_field=dialogue", "body,instruction,input,output", "<user>d$<assistant>[e$]"),
    ]:
        assert [marked(row) for row in run.rows(f"loader.{named}", f"loader.ignore_fields={ignored}")] == [expected]
    refused("data", run.manifest, "loader.prompt_field=ask,aks", naming=["a.jsonl:1:", "no `aks`"])
    refused("data", run.manifest, "loader.prompt_field=ask", "loader.ignore_fields=ask", naming=["leaves out `ask`"])
    write_records(Path("a.jsonl"), [{"ask": "p", "question": None, "answer": "a"}])
    write_records(Path("b.jsonl"), [{"question": "x", "answer": "y"}])
    both = "loader.data=a=a.jsonl,b=b.jsonl"
    assert [marked(row)[6] for row in run.rows(both, "loader.prompt_field=ask")] == ["p", "x"]
    for key in ("response_field", "reasoning_field"):
        keys = both, "loader.prompt_field=ask", f"loader.{key}=aks"
        refused("data", run.manifest, *keys, naming=["no record is read by a field `aks`"])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": turns("q", None)}, "messages[1]: `content` is null"),
        ({"messages": turns("q", "a", roles=("user", "asistant"))}, 'messages[1]: the role "asistant"'),
        ({"messages": ["q", "a"]}, "messages[0]: a turn must be an object"),
        ({"messages": turns([{"type": "image"}], "a")}, "`content`[0] is not text"),
        ({"messages": turns("q")}, "no turn of the assistant's"),
        ({"messages": turns("q", "a"), "tools": "[{"}, "`tools` must be a list"),
        ({"instruction": None, "input": "", "output": "a"}, "`input` is empty, and there is no `instruction`"),
        ({"question": "q", "answer": None}, "`answer` is null"),
        ({"question": "q", "answer": ""}, "`answer` is empty"),
        ({"messages": turns("p", "", "q", "a")}, "message 2, the assistant's, is empty"),
    ],
)
def test_bad_chats(record, cause):
    refused("data", chatting({"question": "q", "answer": "a"}, record).manifest, naming=["a.jsonl:2:", cause])


def test_a_template_that_cannot_be_rendered_stops_only_chats():
    run = chatting({"text": "t"}, template="{% made_up %}", loader__on_bad_record="skip")
    assert run.check()["usable_records"] == 1
    write_records(Path("a.jsonl"), [{"text": "t"}, {"question": "q", "answer": "a"}])
    refused("data", run.manifest, naming=["a.jsonl:2:", "made_up"])


def test_long_chats_are_truncated_or_dropped_on_request_and_never_cut():
    pairs = [("q", "a"), ("q", "b"), ("q" * 200, "a"), ("q", "a" * 200)]
    records = ({"prompt": p, "completion": c} for p, c in pairs)
    run = chatting(*records, template=TEMPLATE, loader__seq_len=64, loader__too_long="truncate")
    report = run.check()
    assert [report[f"{kind}_records"] for kind in ("usable", "truncated", "dropped")] == [3, 1, 1]
    assert "left them no target; the first is a.jsonl:3" in warnings_of(run)
    assert [row["lengths"] for row in run.rows("loader.pack=true")] == [[21, 21], [64]]
    refused("data", run.manifest, "loader.seq_len=16", naming=["no record keeps a target"])


def test_an_export_can_end_its_turn():
    record = {"question": "q", "answer": "a"}
    final = chatting(record, template=TEMPLATE).run().folder / "final"
    assert json.loads((final / "generation_config.json").read_text())["eos_token_id"] == [END, 257]
    plain = chatting(record, name="plain")
    assert marked(plain.rows()[0]).count("[a$]") == 1
    assert plain.run().series("targets") == [2]
    assert plain.rows(f"run.tokenizer={plain.folder}/final") == plain.rows()
    assert (plain.folder / "final/chat_template.jinja").exists()
    assert not (chatting({"text": "t"}, name="text").run().folder / "final/chat_template.jinja").exists()


@pytest.mark.parametrize(
    ("name", "count"),
    [("alpaca-style-seed-tasks.json", 175), ("messages-toy-chat.jsonl", 5), ("sharegpt-glaive-toolcall.json", 300)],
)
def test_published_chats(name, count):
    report = chatting(loader__data=shared_file(f"instruct/{name}"), loader__seq_len=30_000).check()
    assert (report["rows"], report["truncated_records"], report["dropped_records"]) == (count, 0, 0)
