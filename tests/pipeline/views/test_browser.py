"""The reports in a real browser: `make test-browser`. Each test leaves a screenshot in its folder."""

import random
import re

import pytest

from browser import Browser
from harness import Run, gradpipe
from run_files import HOSTILE, SHOWN_HOSTILE, RunFiles, hostile_run, record, scored_evaluation, step

pytestmark = pytest.mark.long

SAMPLE = record("sample", step=2, prompt=HOSTILE, answer=HOSTILE + "x" * 500 + "e" + "\u0301" * 300)
CUT_TEXTS = """[...document.querySelectorAll('h1, h2, h3, dt, dd, .key, .passage, svg text, summary, label')]
    .filter(each => !each.closest('.scrolls, .pane') && each.checkVisibility())
    .filter(each => (box => box.left < 0 || box.right > innerWidth)(each.getBoundingClientRect()))
    .map(each => each.textContent)"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    opened = Browser(tmp_path_factory.mktemp("profile"))
    yield opened
    opened.close()


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    base = tmp_path_factory.mktemp("runs")
    settings = {"run__steps": 60, "loader__split": "99/0.5/0.5", "trainer__eval_every": 15}
    runs = [Run(base, f"lr-{rate}", trainer__lr=rate, **settings).run().folder for rate in (0.001, 0.01, 0.03)]
    hostile = hostile_run(base / "hostile")
    hostile.append(SAMPLE, scored_evaluation(["spam", HOSTILE, "ham"], step=2))
    made = {"one": runs[:1], "several": runs, "hostile": [hostile.folder], "mixed": [*runs, hostile.folder]}
    for name, folders in made.items():
        gradpipe("report", *folders, "--out", base / f"{name}.html")
    return {name: base / f"{name}.html" for name in made}


@pytest.mark.parametrize(("width", "theme"), [(1200, "light"), (1200, "dark"), (375, "light"), (375, "dark")])
@pytest.mark.parametrize("name", ["one", "several", "hostile", "mixed"])
def test_a_page_fits_and_needs_nothing_else(browser, pages, tmp_path, name, width, theme):
    browser.open(pages[name], width, theme).screenshot(tmp_path / "page.png")
    browser.value("document.querySelectorAll('details').forEach(each => each.open = true)")
    assert browser.value("document.documentElement.scrollWidth") <= width and browser.value(CUT_TEXTS) == []
    red = int(re.search(r"\d+", browser.value("getComputedStyle(document.body).backgroundColor"))[0])
    assert (red < 64) == (theme == "dark")
    assert browser.value("document.querySelector('#loss .line').getBoundingClientRect().width") > 0
    assert browser.requests() == [pages[name].as_uri()] and browser.complaints() == []


def test_generated_text_stays_text(browser, pages):
    browser.open(pages["hostile"])
    assert browser.value("document.querySelector('.answer').innerText").startswith(SHOWN_HOSTILE.removesuffix(r"\x0a"))
    assert browser.value("[document.images.length, document.scripts.length]") == [0, 1]


def test_the_best_run_is_on_the_first_screen(browser, pages):
    browser.open(pages["several"], 375)
    badge = browser.value("document.querySelector('.badge').getBoundingClientRect().toJSON()")
    assert 0 < badge["right"] < 375 and badge["bottom"] < 667


def test_smoothing_finds_the_trend_and_the_pointer_shows_both(browser, tmp_path):
    draw = random.Random(0)
    losses = [5 - number / 200 + draw.uniform(-0.5, 0.5) for number in range(501)]
    RunFiles(tmp_path, [record("start", step=0, steps=500), *(step(n, loss=losses[n]) for n in range(1, 501))])
    gradpipe("report", tmp_path)
    browser.open(tmp_path / "report.html")

    def slide(value):
        browser.value(f"(each => (each.value = {value}, each.oninput()))(document.querySelector('#smoothing input'))")
        browser.point_at("#loss .plot", 0.5)
        return browser.value("document.querySelector('.tip').innerText")

    def length(selector):
        return browser.value(f"document.querySelector('{selector}').getTotalLength()")

    assert browser.value("document.querySelector('#smoothing').checkVisibility()")
    assert 0 < length("#loss .smooth") < length("#loss .line") / 10
    tip = slide(20)
    assert "step 250" in tip and f"{losses[250]:.4f}" in tip
    assert float(re.search(r"smoothed (\S+)", tip)[1]) == pytest.approx(5 - 250 / 200, abs=0.05)
    assert "smoothed" not in slide(0) and length("#loss .smooth") == 0 and browser.complaints() == []
