"""The manual against the product."""

import json
import re
import shlex

import pytest

from harness import ROOT, TINY_LLAMA, gradpipe, write_json

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_keys_that_it_translates_to_exist():
    listed = (ROOT / "docs/options.md").read_text().split("\n## [")[1:]
    keys = {f"{part.partition(']')[0]}.{key}" for part in listed for key in re.findall(r"^\| `(\w+)`", part, re.M)}
    sections = "|".join({key.partition(".")[0] for key in keys})
    named = set(re.findall(rf"`((?:{sections})\.\w+)`", (ROOT / "docs/translating.md").read_text()))
    assert len(named) > 40 and named <= keys


def test_the_readmes_commands_work_on_a_tiny_model(tmp_path, monkeypatch):
    """Its two `scripts/setup` lines are what runs this test."""
    monkeypatch.chdir(tmp_path)
    model = write_json(tmp_path / "tiny/config.json", {**TINY_LLAMA, "max_position_embeddings": 512})
    gradpipe("run", "pretrain", "run.dir=base", f"run.model={model}", "run.tokenizer=bytes", "run.steps=1")
    (tmp_path / "tune.pipe").write_text(*blocks(PAGES[0], "ini"))
    (tmp_path / "chats.jsonl").write_bytes((ROOT / "share/tuning/chats.jsonl").read_bytes())
    lines = [shlex.split(line, comments=True) for block in blocks(PAGES[0], "sh") for line in block.splitlines()]
    commands = [words[1:] for words in lines if words[0] == "gradpipe"]
    assert len(commands) >= 4 and all(words[0] in ("gradpipe", "scripts/setup") for words in lines)
    for words in commands:
        smaller = ["run.model=base/final", "run.steps=2"] if words[0] in ("run", "check") else []
        assert gradpipe(*words, *smaller).stdout
    assert json.loads((tmp_path / "runs/tune/final/adapter_config.json").read_text())["peft_type"] == "LORA"
    assert "dir   = runs/chat\n" in gradpipe("new", "finetune-lora").stdout  # where the first release's runs of it are
