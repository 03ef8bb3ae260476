"""Every field of a record is used, or is metadata that `check` lists, or stops the run with a key that settles it."""

import csv
import json
import re
import shutil
from pathlib import Path

import pytest

from chats import TEMPLATE, chatting, marked, turns
from harness import ROOT, Run, refused

PROSE = "The lamp was lit at dusk, and burned all night."
ROUND = {"question": "q", "answer": "a"}
ONE_ROUND = "<user>q$<assistant>[a$]"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shown(run, *overrides):
    return [marked(row) for row in run.rows(*overrides)]


def test_what_a_record_says_reaches_its_row():
    def asked(prompt):
        return f"<user>{prompt}$<assistant>[a$]"

    two_rounds = turns("p", "b", "q", "a")
    only_last = "<user>p$<assistant>b$" + ONE_ROUND
    squad = {"id": "7f", "title": "Lamp", "context": "c", "question": "q", "answers": {"text": ["a"], "start": [4]}}
    cases = [
        (ROUND | {"context": "c"}, asked("q\n\nc")),
        (ROUND | {"context": ["c", "d"], "input": "i"}, asked("q\n\ni\n\nc\n\nd")),
        ({"prompt": "q", "input": "i", "response": "a"}, asked("q\n\ni")),
        ({"prompt": f"Shorten: {PROSE}", "input": PROSE, "response": "a"}, asked(f"Shorten: {PROSE}")),
        (squad, asked("q\n\nc")),
        (
            {"instruction": "q", "input": "i", "output": "a", "text": "### Task:\nq\n### On:\ni\n### A:\na"},
            asked("q\n\ni"),
        ),
        (ROUND | {"label": True}, ONE_ROUND),
        ({"query": "q", "response": "a", "original_question": "q"}, ONE_ROUND),
        ({"problem": "q", "solution": "a", "level": "Level 1"}, ONE_ROUND),
        ({"messages": two_rounds[:3], "response": "a"}, only_last),
        (ROUND | {"text": "<s>[INST] q [/INST] a </s>"}, ONE_ROUND),
        (ROUND | {"text": "Below is an instruction that describes a task.\n\nUSER: q\nASSISTANT: a"}, ONE_ROUND),
        (squad | {"context": "a b", "answers": {"text": ["a", "a", "a b"]}}, asked("q\n\na b")),
        *[
            ({"messages": [two_rounds[0], two_rounds[1] | mark, *two_rounds[2:]]}, only_last)
            for mark in ({"train": False}, {"masked": True}, {"loss_mask": 0})
        ],
        ({"prompt": json.dumps(turns("q")), "completion": json.dumps(turns("a", roles=["assistant"]))}, ONE_ROUND),
        ({"question": "q", "answer": '{"from": "x", "value": 1}'}, '<user>q$<assistant>[{"from": "x", "value": 1}$]'),
    ]
    assert shown(chatting(*(record for record, _ in cases), template=TEMPLATE)) == [row for _, row in cases]


def test_a_float_is_learned_as_python_prints_it():
    values = [0.0, -0.0, 19.9, 1e5, 1e6, -2.5e6, 12345670.0, 1e15, 9.5e15, 1e16, 1.2345678901234568e16, 1e-4, 5e-5]
    run = chatting(*(ROUND | {"answer": value} for value in values), template=TEMPLATE)
    assert shown(run) == [f"<user>q$<assistant>[{value!r}$]" for value in values]


def test_paths_and_turns_in_the_cells_of_a_table():
    with open("a.csv", "w", newline="") as table:
        csv.writer(table).writerows([("ask", "said"), (json.dumps(turns("q")), json.dumps({"best": ["a"], "n": 1}))])
    run = chatting(template=TEMPLATE, loader__data="a.csv", loader__prompt_field="ask")
    assert shown(run, "loader.response_field=said.best.0") == [ONE_ROUND]
    refused("data", run.manifest, "loader.response_field=said.best.1", naming=["`said.best.1` is null or missing"])


def test_metadata_needs_no_key_and_is_listed():
    metadata = {
        "id": "urn:uuid:0b6f3c1e-55aa-4c21-9d7e-3f2a1b0c9d8e",
        "link": "https://example.org/a/very/long/path?with=" + "x" * 400,
        "score": 0.25,
        "source_dataset": "Harbour Logs of the North (second part)",
        "thread_id": "Ask the keeper thread 12 reply 2",
        "reasoning": "off",
        "has_answer": True,
        "num_choices": 4,
        "split": "test",
        "checked": False,
        "made": "Tue, 3 Mar 2026 10:00:00 GMT",
        "tags": ["sea travel", "boats"],
        "kind": "open question answering",
        "title": "Who Was the Keeper of the Northern Light, and Why?",
        "field": "海の旅",
        "maker": "Harbour Lamps Ltd.",
        "meta": json.dumps({"shard": 3, "site": "a.example.org"}),
    }
    chat = {"messages": [turns("q")[0] | {"name": "Ann"}, turns("q", "a")[1]], "prompt": "q", "note": None}
    run = chatting(ROUND | metadata, chat, {"text": "t"} | metadata, template=TEMPLATE)
    assert shown(run) == [ONE_ROUND, ONE_ROUND, "^[t$]"]
    listed = {*metadata, "meta.shard", "meta.site", "messages.name", "prompt"} - {"meta"}
    assert set(run.check()["ignored_fields"].split(", ")) == listed


def in_answer(**fields):
    return {"messages": [*turns("q"), {"role": "assistant", "content": "a"} | fields]}


@pytest.mark.parametrize(
    ("record", "name"),
    [
        (ROUND | {"choices": ["red", "green"]}, "choices"),
        (ROUND | {"extra": {"notes": [PROSE]}}, "extra.notes"),
        (ROUND | {"remark": "灯は夕暮れにともされ、一晩中燃えていた"}, "remark"),
        (ROUND | {"text": PROSE}, "text"),
        ({"messages": turns("s", "q", "a", roles=("system", "user", "assistant")), "system": "Other"}, "system"),
        (in_answer(critique=PROSE), "messages.critique"),
        (in_answer(content=[{"type": "text", "text": "a", "aside": PROSE}]), "messages.content.aside"),
        ({"input_ids": [1, 2, 3], "is_answer": [0, 0, 1]}, "is_answer"),
    ],
)
def test_any_other_field_stops_the_run_even_late_and_under_skip(record, name):
    run = chatting(*[ROUND] * 40, record, template=TEMPLATE, loader__on_bad_record="skip")
    line = refused("check", run.manifest, naming=["a.jsonl:41:", f"`{name}`"])
    assert line.endswith(f"loader.ignore_fields={name}")
    report = run.check(f"loader.ignore_fields={name}")
    assert (report["rows"], report["ignored_fields"]) == (41, name)


WORDS = [first + last for first in ("lamp", "oil ", "sea", "rock ") for last in ("light", "wick", "side", "house")]


@pytest.mark.parametrize("name", ["clue", "title", "extra.cue"])
def test_a_field_of_many_different_words_is_text(name):
    outer, _, inner = name.partition(".")
    records = [
        {"question": "q" * at, "answer": "a", outer: {inner: word} if inner else word}
        for at, word in enumerate(WORDS, 1)
    ]
    run = chatting(*records, template=TEMPLATE)
    line = refused("check", run.manifest, naming=["a.jsonl:1:", f"`{name}`", "16 of 16"])
    ignored, joined, _ = re.findall(r"loader\.\w+=[\w,.]*\w", line.partition("a.jsonl:1:")[2])
    assert shown(run, joined)[0] == "<user>q\n\nlamplight$<assistant>[a$]"
    assert shown(run, ignored)[0] == ONE_ROUND


def numbered(fields, prompts=1, count=24):
    return [{"instruction": f"Do {at % prompts}", "output": f"a{at}"} | fields(at) for at in range(count)]


INPUTS = {
    "expr": lambda at: f"{at}-3",
    "n": lambda at: at,
    "numbers": lambda at: [9, at],
    "grid": lambda at: [[1, 2], [at, 3]],
    "topic": lambda at: WORDS[at % 16],
    "keywords": lambda at: [WORDS[at % 5], WORDS[at // 5]],
    "product_name": lambda at: f"Lamp a{at}",
    "source": lambda at: f"第{at}家店",
}


@pytest.mark.parametrize("name", INPUTS)
def test_what_differs_beside_a_shared_prompt_is_the_input(name):
    run = chatting(*numbered(lambda at: {"id": at, name: INPUTS[name](at)}), template=TEMPLATE)
    line = refused("data", run.manifest, naming=["a.jsonl:1:", f"`{name}`", "24 records share their prompt"])
    assert line.endswith(f"loader.ignore_fields={name}")


@pytest.mark.parametrize(("prompts", "count"), [(1, 4), (3, 24), (2, 1100)])
def test_an_input_is_found_in_few_records_in_many_and_beside_several_prompts(prompts, count):
    run = chatting(*numbered(lambda at: {"nums": [at, 3]}, prompts, count), template=TEMPLATE)
    key = re.search(r"loader\.prompt_field=[\w,]*\w", refused("data", run.manifest, naming=["`nums`"]))[0]
    assert shown(run, key)[1] == f"<user>Do {1 % prompts}\n\n1\n\n3$<assistant>[a1$]"


def test_a_shared_prompt_with_metadata_and_samples_of_each_prompt_need_no_key():
    def metadata(at):
        fields = {"id": at, "score": 7 * at, "humour": at / 30, "wit": str(at / 30), "num_words": at, "ok": at > 3}
        fields |= {"ref": f"j-{at}", "page": f"https://example.org/?j={at}", "paper": f"10.1016/S01-67(20){at}-5"}
        fields |= {"day": f"2026-03-{at + 1:02}", "made": f"{at + 1} May 2026", "joke": f"a{at}", "task": "telling"}
        return fields | {"author": WORDS[at % 16], "tags": WORDS[at % 16 :], "source": WORDS[at % 5], "level": at % 5}

    assert chatting(*numbered(metadata), template=TEMPLATE).check()["rows"] == 24
    assert chatting(*numbered(lambda at: {"attempt": at}, 5, 50), template=TEMPLATE).check()["rows"] == 50


@pytest.mark.parametrize(
    "form", ["the lamp at {} was lit", "SELECT a FROM {} WHERE b > 3;", "f(x): return {}", "灯は夕暮れにともされた{}"]
)
def test_no_name_excuses_long_values_that_all_differ(form):
    run = chatting(*({"text": "t", "source": form.format(word)} for word in WORDS))
    assert refused("data", run.manifest, naming=["`source`", "16 of 16"]).endswith("ignore_fields=source")


def test_long_values_may_repeat_or_list_tags_or_name_a_file():
    def record(word):
        fields = {"source": "The Harbour Logs of the North", "tags": f"sea, boats, old maps, tides, {word}"}
        return {"text": "t", "file": f"notes on the old {word} fire.pdf"} | fields

    assert chatting(*map(record, WORDS), loader__pack="false").check()["rows"] == 16


def test_a_field_that_says_what_to_do_is_no_tag():
    content = {"task": "summary", "prefix": "shorten", "target_language": "French", "candidates": ["x"]}
    run = chatting({"input": "q", "output": "a", "alternatives": [1]} | content, template=TEMPLATE)
    assert refused("data", run.manifest, naming=[]).endswith(f"ignore_fields=alternatives,{','.join(content)}")
    refused("data", chatting(ROUND | {"task": "translate to French"}, template=TEMPLATE).manifest, naming=["`task`"])
    said = {"input": "In French: q", "output": "a", "target_language": "French", "task": "task12_translation"}
    assert chatting(said, template=TEMPLATE).check()["ignored_fields"] == "target_language, task"


def test_a_field_is_judged_late_in_a_file_and_in_a_source():
    many = ["".join(chr(ord("a") + int(digit)) for digit in str(number)) for number in range(1000)]
    run = chatting(*({"text": "T", "cue": word} for word in ["tag"] * 1000 + many), loader__seq_len=8)
    refused("check", run.manifest, naming=["a.jsonl:1001:", "`cue`"])
    refused(
        "check", run.manifest, "loader.source=tail -n 9 a.jsonl", "run.steps=1", "loader.batch=16", naming=["`cue`"]
    )


def test_metadata_may_differ_in_every_record():
    def record(at, word):
        fields = {
            "ref": f"ref-{at}x",
            "slug_": word.replace(" ", "") + "_a",
            "page": f"https://example.org/{word[-4:]}{at}",
        }
        fields |= {
            "made": f"{['Mon', 'Tue', 'Wed', 'Sat'][at % 4]}, {at} {['May', 'June', 'Aug', 'Oct'][at // 4]} 2026"
        }
        fields |= {"level": f"Level {at}", "kind": WORDS[at % 3], "author": word, "title": word, "stars": str(at / 2)}
        return {"text": f"On {word}"} | fields

    assert chatting(*(record(*each) for each in enumerate(WORDS)), loader__pack="false").check()["rows"] == len(WORDS)


def test_a_classifiers_long_text_is_cut_unless_most_of_it_would_go():
    def classifying(length):
        records = {"text": "a" * length, "label": 0}, {"text": "b", "label": 1}
        return chatting(*records, template=TEMPLATE, positions=32, run__task="classify", loader__seq_len=None)

    run = classifying(63).run("run.steps=1")
    assert "1 records of the train split are longer than 32" in run.records("note")[0]["message"]
    assert not run.records("warning")
    run = classifying(64)
    refused("check", run.manifest, "run.dir=new", naming=["most of the text", "loader.too_long=truncate"])
    assert run.check("run.dir=new", "loader.too_long=truncate")["truncated_records"] == 1


def test_a_separator_without_quotes_spills_into_no_named_column():
    run = chatting(ROUND, template=TEMPLATE)
    for rows, cause in (
        ("q,a,\nq,1,000,\n", "4 cells"),
        ("q,yes, it is,\n", "4 cells"),
        ("q,yes, it is\n", "`remark`"),
    ):
        Path("a.csv").write_text("question,answer,remark\n" + rows)
        refused("data", run.manifest, "loader.data=a.csv", naming=[cause, "must be in quotes"])
    Path("a.csv").write_text('question,answer,remark\nq,a,new,\nq,a," old",\nq,a,,\n')
    assert shown(run, "loader.data=a.csv") == [ONE_ROUND] * 3


def test_short_content_is_no_tag():
    content = {"B": "x", "option_c": "x", "choice2": "x", "opa": "x", "steps": ["x"], "final_answer": 4}
    content |= {"call": "f(x)", "sum": "2+2=4", "hint": "use", "text": "Q: q\nWhy: it is lit\nA: a"}
    line = refused("data", chatting(ROUND | content, template=TEMPLATE).manifest, naming=[])
    assert line.endswith(f"loader.ignore_fields={','.join(content)}")


def test_a_classifier_loses_no_heading_and_guesses_no_label():
    fields = {"title": "Lamp", "text": "good oil", "aspect": "oil", "category": "c"}
    run = chatting(*(fields | {"sentiment": label} for label in "ab"), run__task="classify")
    refused("data", run.manifest, naming=["loader.label_field=category", "loader.label_field=sentiment"])
    keys = "loader.label_field=sentiment", "loader.text_field=text,title,aspect"
    refused("data", run.manifest, keys[0], naming=[keys[1]])
    assert [bytes(row["input_ids"]) for row in run.rows(*keys)] == [b"good oil\n\nLamp\n\noil"] * 2


def test_a_path_drops_no_other_item_of_its_list():
    record = {"qas": [{"ask": "q", "id": "x1"}, {"ask": "p", "id": "x2"}], "said": ["a", "b"]}
    run = chatting(record, template=TEMPLATE, loader__prompt_field="qas.0.ask", loader__response_field="said.0")
    refused("data", run.manifest, naming=["flatten the file", "loader.ignore_fields=qas.ask,said"])
    assert shown(run, "loader.ignore_fields=qas.ask,said") == [ONE_ROUND]


def test_a_split_column_keeps_held_out_records_from_training():
    run = chatting(ROUND | {"split": "train"}, ROUND | {"split": "Validation"}, template=TEMPLATE, loader__seq_len=64)
    refused("data", run.manifest, "loader.on_bad_record=skip", naming=["a.jsonl:2: `split`", "a.jsonl:1"])
    refused("data", run.manifest, "loader.source=cat a.jsonl", "run.steps=1", naming=["source:2: `split`"])
    said = run.run("loader.ignore_fields=split", "run.steps=1").output
    assert "these fields of the data are not used: split" in said.stdout + said.stderr


def test_the_description_of_a_whole_set_needs_no_key():
    Path("a.json").write_text(json.dumps({"description": PROSE, "data": [ROUND]}))
    assert shown(chatting(template=TEMPLATE, loader__data="a.json")) == [ONE_ROUND]


def test_a_source_truncates_nothing_unasked():
    run = chatting({"input_ids": [5] * 70}, template=TEMPLATE, loader__seq_len=None)
    source = "loader.source=cat a.jsonl", "run.steps=1"
    for length in ("auto", 64):  # a resume has the number
        refused("check", run.manifest, *source, f"loader.seq_len={length}", naming=["source:1:", "has 70"])


def test_a_field_that_first_appears_in_record_5000():
    run = chatting(*[{"text": PROSE * 6}] * 4999, {"text": "t", "gloss": PROSE})
    refused("check", run.manifest, naming=["a.jsonl:5000:", "`gloss`"])


@pytest.mark.parametrize(
    ("record", "rows"),
    [
        (
            {"Question": "q", "Working": "Add them up.", "Response": "a"},
            [
                "<user>q\n\nAdd them up.$<assistant>[a$]",
                "<user>q$<assistant>[<think>\nAdd them up.\n</think>\n\na$]",
                ONE_ROUND,
            ],
        ),
        ({"prompt": "q", "text": "a"}, [ONE_ROUND, "^[q\n\na$]", "^[a$]"]),
        ({"question": "q", "answer": "b", "correct_answer": "a"}, [ONE_ROUND, "<user>q$<assistant>[b$]"]),
        (ROUND | {"A": "x", "choices": ["y", "z"]}, ["<user>q\n\nx\n\ny\n\nz$<assistant>[a$]", ONE_ROUND]),
        ({"text": "q", "summary": "a"}, [ONE_ROUND, "^[q\n\na$]", "^[q$]"]),
        ({"prompt": "q", "chosen": turns("q", "a"), "rejected": turns("q", "b")}, [ONE_ROUND]),
        ({"chosen": turns("q", "a"), "rejected": turns("q", "b")}, [ONE_ROUND]),
        (
            {
                "conversations": [{"from": "human", "value": "q"}],
                "chosen": {"from": "gpt", "value": "a"},
                "rejected": {"from": "gpt", "value": "b"},
            },
            [ONE_ROUND],
        ),
    ],
)
def test_each_way_out_of_a_refusal_works(record, rows):
    run = chatting(record, template=TEMPLATE)
    line = refused("data", run.manifest, naming=["preference data"] if "chosen" in record else [])
    ways = re.findall(r"(?:loader\.\w+=[\w,]*\w ?)+", line.partition("a.jsonl:1:")[2])
    assert [row for way in ways for row in shown(run, *way.split())] == rows


def test_an_answer_that_is_labelled_bad_is_not_learned():
    records = [{"prompt": "q", "completion": said, "label": said == "a"} for said in "ab"]
    run = chatting(*records, template=TEMPLATE)
    refused("data", run.manifest, naming=["a.jsonl:2:", "preference data", "loader.on_bad_record=skip"])
    assert shown(run, "loader.on_bad_record=skip") == [ONE_ROUND]


def test_masks_of_token_ids():
    ids = {"input_ids": [5, 6, 7, 8], "attention_mask": [1, 1, 1, 0], "text": PROSE}
    run = chatting(*(ids | {name: [0, 0, 1, 1]} for name in ("assistant_masks", "completion_mask")))
    assert run.rows() == [{"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}] * 2
    refused("data", chatting(ids | {"assistant_masks": [0] * 4}).manifest, naming=["assistant_masks leaves no target"])


def test_special_tokens_are_added_once():
    records = [
        {"text": "<s>t</s>"},
        {"text": "t</s>\n"},
        {"question": "<s>q", "answer": "a<|end|>"},
        {"prompt": "<s><user>q<|end|><assistant>", "completion": "a</s>"},
        {"prompt": "<user>q<|end|><assistant>", "completion": "a"},
    ]
    run = chatting(*records, template="{{ bos_token }}" + TEMPLATE)
    assert shown(run) == ["^[t$]", "^[t$\n]", *["^" + ONE_ROUND] * 3]


def test_auto_holds_the_longest_chat_and_no_answer_loses_its_end():
    long = {"question": "q", "answer": "a" * 3000}
    run = chatting(ROUND, long, long, template=TEMPLATE, positions=4096, loader__seq_len=None)
    assert shown(run)[1] == f"<user>q$<assistant>[{long['answer']}$]"
    refused("check", run.manifest, "loader.seq_len=2048", naming=["a.jsonl:2:", "2 of 3", "loader.seq_len=3020"])
    run = chatting(ROUND, long, long, template=TEMPLATE, positions=2500, loader__seq_len=None)
    refused("check", run.manifest, naming=["the model's limit, 2500", "2 of 3", "too_long=skip", "too_long=truncate"])
    assert shown(run, "loader.too_long=skip") == [ONE_ROUND]
    source = "loader.source=cat a.jsonl", "run.steps=1"
    refused("check", run.manifest, *source, naming=["source:2:", "has 3020", "too_long=skip"])


@pytest.fixture
def earlier(tmp_path):
    """Runs that the first release stopped at step 2; never write them again with a later build. That release left
    out `context`, cut the long chat at 32 tokens, made four classes of the labels 1 to 3, and read the `text`
    beside a chat. It also trained on a held-out record."""
    runs = {name: Run(tmp_path, name) for name in ("chats", "overlap", "stars", "stream", "texts")}
    shutil.copytree(ROOT / "tests/earlier_reading", tmp_path, dirs_exist_ok=True)
    return runs


def assert_follows_that_release(run):
    unbroken = json.loads(Path("unbroken.json").read_text())[run.folder.name]
    assert run.series("tokens") == [step["tokens"] for step in unbroken]
    assert run.series("loss") == pytest.approx([step["loss"] for step in unbroken], rel=1e-5)


def test_an_earlier_run_whose_rows_change_says_how_to_go_on(earlier):
    run = earlier["chats"]
    line = refused("run", run.manifest, naming=["reads some records and files differently"])
    assert "to resume, set `loader.ignore_fields=context`;" in line
    run.run("run.dir=chats-continued", *re.findall(r"`(.*?)`", line.partition("to branch")[2]))
    run.folder = Path("chats-continued")
    assert run.series("step") == [3, 4]
    assert "q\n\nc" in marked(run.rows("run.dir=other", "loader.too_long=skip")[0])


def test_an_earlier_run_on_the_text_beside_a_chat_is_told_to_ignore_the_chat(earlier):
    run = earlier["texts"]
    refused("check", run.manifest, naming=["to resume, set `loader.ignore_fields=messages`;", "`text` would not be"])
    assert run.check("loader.ignore_fields=messages", "run.steps=3")["steps"] == 3
    line = refused("check", run.manifest, "loader.ignore_fields=text", naming=["a run.steps above 2"])
    branch = ["run.dir=new", *re.findall(r"`(.*?)`", line.partition("to branch")[2]), "run.steps=3"]
    assert run.check("loader.ignore_fields=text", *branch)["steps"] == 3


def test_an_earlier_run_whose_rows_stay_resumes_as_it_was_trained(earlier):
    assert_follows_that_release(earlier["chats"].run("loader.ignore_fields=context"))
    assert_follows_that_release(earlier["stars"].run())


def test_an_earlier_run_from_a_source_goes_on_only_with_the_same_rows(earlier):
    run = earlier["stream"]
    refused("run", run.manifest, naming=["line 1", "to resume, set `loader.ignore_fields=context`;", "to branch"])
    before = run.records("warning")
    warnings = run.run("loader.ignore_fields=context").records("warning")[len(before) :]
    assert "loader" not in [each["stage"] for each in warnings]
    assert run.series("tokens") == [55] * 4


def test_an_earlier_run_that_trained_on_held_out_records_is_told_to_branch(earlier):
    run = earlier["overlap"]
    line = refused("run", run.manifest, naming=["cannot resume", "1 records that are also held out", "stars.jsonl:3"])
    report = run.check("run.dir=new", *re.findall(r"`(.*?)`", line.partition("to branch")[2]))
    assert (report["rows"], report["steps"]) == (2, 4)


def test_a_classifier_resumes_with_the_classes_that_it_found():
    run = chatting(*({"text": f"t{stars}", "label": stars} for stars in (1, 2, 3)), run__task="classify")
    config = json.loads((run.run("run.steps=1").run("run.steps=2").folder / "final/config.json").read_text())
    assert config["id2label"] == {"0": "1", "1": "2", "2": "3"}
