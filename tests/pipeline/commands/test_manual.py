"""The manual against the product."""

import glob
import json
import re
import shlex

import pytest

from harness import BIN, ROOT, TINY_LLAMA, Run, gradpipe, write_json

INSTALLED = ("lib/gradpipe", "lib/bundled", "tests/test_kernels")  # in an installation or a bundle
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_sources_that_it_names_exist(page):
    named = re.findall(r"`((?:lib|stages|supervisor|tests|bench|scripts|examples)/[\w./-]+)`", page.read_text())
    assert not [path for path in named if not (ROOT / path).exists() and not path.startswith(INSTALLED)]


def test_the_table_of_families_has_them_all(tmp_path):
    model = write_json(tmp_path / "config.json", {"model_type": "unheard-of"})
    message = gradpipe("check", Run(tmp_path, run__model=model).manifest, code=2).stderr
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/models.md").read_text(), re.MULTILINE)
    listed = set(re.findall(r"`([\w-]+)`", " ".join(rows))) - {"model_type"}
    assert listed == set(re.findall(r"[\w-]+", message.partition("these are:")[2].splitlines()[0]))


def test_the_recipes_quote_code_that_is_built():
    """Each block is from the last source file that the page names before it. The tests link all of tests/recipes."""
    pieces = re.split(r"^```c\n(.*?)^```", (ROOT / "docs/extending.md").read_text(), flags=re.M | re.S)
    source = None
    for prose, code in zip(pieces[::2], pieces[1::2], strict=False):
        source = [source, *re.findall(r"`(\w+/[\w/]+\.[ch])`", prose)][-1]
        assert code in (ROOT / source).read_text(), source
    assert len(pieces) > 20
    for recipe in ROOT.glob("tests/recipes/*.c"):
        assert str(recipe.relative_to(ROOT)) in (ROOT / "tests/tests.mk").read_text()


def test_the_recipes_stage_rings(tmp_path):
    run = Run(tmp_path, run__steps=3, bell__command=BIN.parent / "tests/gradpipe-bell", bell__below=100)
    with run.manifest.open("a") as manifest:
        manifest.write("[wiring]\nloader -> trainer <-> averager\ntrainer -> checkpointer\n* -> logger\n* -> bell")
    assert run.run().output.stdout.count("\a") == 3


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
        expanded = [name for word in words for name in (glob.glob(word) if "*" in word else [word])]
        assert gradpipe(*expanded, *smaller, input="Hello\n").stdout
    assert json.loads((tmp_path / "runs/tune/final/adapter_config.json").read_text())["peft_type"] == "LORA"
    assert "dir   = runs/chat\n" in gradpipe("new", "finetune-lora").stdout  # where the first release's runs of it are
