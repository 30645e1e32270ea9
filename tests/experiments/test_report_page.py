"""The report, in a real browser: several datasets and methods, on a phone and on a desk."""

import base64
import re
from pathlib import Path

import pandas as pd
import pytest

from tests.studies import FPR, INSURE, PACS, write_run
from tests.support import dfc, wait_for

pytestmark = [pytest.mark.browser, pytest.mark.slow]
LONG = "my_own_dataset_with_a_name_that_has_no_place_to_break"
SMALLEST_TEXT, PAPER_WIDTH = 11, 700  # px; A4 less its margins is 718

# Shows every pane in turn by its buttons, and returns what an expression about `pane` gives for each.
EACH_PANE = """[...document.querySelectorAll(".pane")].map((pane) => {
  const groups = pane.closest("section").querySelectorAll(".switch div");
  JSON.parse(pane.dataset.choice).forEach((text, level) => {
    [...groups[level].children].find((button) => button.value === text).click();
  });
  if (!pane.checkVisibility()) throw Error(`no buttons lead to ${pane.dataset.choice}`);
  return %s;
})"""
# Each cell as a reader would say it: its group, its row, the headings that lie above it on the screen, and its text.
READ_CELLS = """[...pane.querySelectorAll("tbody td")].map((cell) => {
  const { left, right } = cell.getBoundingClientRect(), middle = (left + right) / 2;
  const above = [...cell.closest("table").tHead.querySelectorAll("th")].filter((heading) => {
    const box = heading.getBoundingClientRect();
    return box.left < middle && middle < box.right;
  });
  let group = cell.parentNode;
  while (group && !group.matches(".group")) group = group.previousElementSibling;
  return [group, cell.parentNode.cells[0], ...above, cell].map((node) => node?.textContent.trim()).join(" | ");
}).sort()"""


@pytest.fixture(scope="module")
def page(tmp_path_factory) -> Path:
    runs = tmp_path_factory.mktemp("page") / "runs"
    fpr = FPR | {"vim": (58, 25), "layered_fused": (40, 1)}
    for seed in range(3):
        for dataset in ("colon", "eurosat", "fashion", "rock", "tissue", LONG):
            for method in ("ce_resnet", "supcon", "tgt"):
                has_scores = dataset in ("colon", LONG) and method == "ce_resnet"
                shifts = ["blur"] if dataset == LONG else []
                write_run(runs, dataset, method, seed, fpr=fpr, images=200 * has_scores, shifts=shifts)
        for target in PACS:
            for changes in ({}, {"model.class_sufficiency_weight": 0, "model.domain_sufficiency_weight": 0}):
                domains = {"targets": [target], "sources": [name for name in PACS if name != target]}
                write_run(runs, "pacs", "insure", seed, sets=(), config=INSURE | changes, **domains)
    dfc("report", runs, "--out", runs.parent / "report")
    return runs.parent / "report/index.html"


@pytest.fixture(autouse=True)
def _patient(browser):
    browser.driver.set_script_timeout(180)  # one script lays out every pane, which takes long on a busy machine


@pytest.mark.parametrize("width", [390, 1200])
def test_no_cell_is_out_of_sight_and_all_text_is_legible(page, browser, width):
    browser.open(page, width)
    browser.find("summary")[0].click()
    hidden = """[...pane.querySelectorAll("td, th, img, i")].some((node) => node.getBoundingClientRect().right > %d)
        || [...pane.querySelectorAll(".fitted")].some((box) => box.scrollWidth > box.clientWidth)"""
    assert not any(browser.value(EACH_PANE % (hidden % width)))
    wait_for(
        lambda: browser.value("(box => box.scrollWidth <= box.clientWidth)(document.querySelector('#runs .fitted'))"),
        20,
    )
    assert browser.value("document.documentElement.scrollWidth") <= width and not browser.driver.get_log("browser")

    sizes = "[...document.querySelectorAll('main *')].map((node) => parseFloat(getComputedStyle(node).fontSize))"
    assert min(browser.value(sizes)) >= SMALLEST_TEXT
    pictures = "[...pane.querySelectorAll('img')].map((image) => [image.src, image.getBoundingClientRect().width])"
    charts = [chart for pane in browser.value(EACH_PANE % pictures) for chart in pane]
    assert len(charts) == len(list(page.parent.glob("figures/*.pdf"))) > 10
    for uri, shown_width in charts:
        drawing = base64.b64decode(uri.partition(",")[2]).decode()
        scale = shown_width / float(re.search(r'viewBox="0 0 ([\d.]+)', drawing)[1])
        assert scale * min(map(float, re.findall(r"font(?:-size)?: ([\d.]+)px", drawing))) >= SMALLEST_TEXT


def test_a_table_that_is_cut_to_fit_keeps_every_cell_under_its_headings(page, browser):
    count = "pane.querySelectorAll('table').length"
    browser.open(page, 2000)
    assert max(browser.value(EACH_PANE % count)) == 1
    whole = browser.value(EACH_PANE % READ_CELLS)
    browser.open(page, 390)
    assert max(browser.value(EACH_PANE % count)) > 2
    assert browser.value(EACH_PANE % READ_CELLS) == whole


def test_published_figures_are_named_in_words_and_all_go_when_unticked(page, browser):
    browser.open(page, 390)
    quoted = """[...pane.querySelectorAll("td cite")].filter((node) => node.checkVisibility()).length"""
    assert any(browser.value(EACH_PANE % quoted))
    assert all(
        cite.startswith("published ")
        for cite in browser.value("[...document.querySelectorAll('td cite')].map((c) => c.textContent)")
    )
    browser.find("#published")[0].click()
    assert not any(browser.value(EACH_PANE % quoted))


def test_the_winner_and_the_test_are_explained(page, browser):
    text = browser.open(page, 390)
    assert "Layered + classifier\ndfc's own" in text and "Fused\ndfc's own, not in the paper" in text
    row = pd.read_csv(page.with_name("wilcoxon.csv")).query("dataset == 'colon' and method == 'ce_resnet'").iloc[0]
    [cells] = browser.value(f"[...document.querySelectorAll('#wilcoxon .pane')].map((pane) => {READ_CELLS})")
    assert [cell.partition("Colon | CE ResNet | ")[2] for cell in cells if "Colon | CE ResNet" in cell] == [
        f"Change in FPR@95 ↓ | {row['mean_difference']:.1f} [{row['low']:+.1f}, {row['high']:+.1f}]".replace("-", "−"),
        "Seeds improved | 3 of 3",
        "p | 0.125 too few seeds published 0.03125",
    ]
    assert "Fewer than five seeds cannot reach 0.05" in text


def test_printing_cuts_tables_to_the_papers_width_and_loses_no_cell(page, browser):
    browser.open(page, 2000)
    shown = '[...document.querySelectorAll(".pane")].filter((pane) => pane.checkVisibility()).map((pane) => %s)'
    whole = browser.value(EACH_PANE % READ_CELLS)  # of every tab, and not only of those that are open
    widths = shown % "[...pane.querySelectorAll('table')].map((table) => table.offsetWidth)"
    widest = f"Math.max(...{widths}.flat())"
    assert browser.value(widest) > PAPER_WIDTH
    browser.value("dispatchEvent(new Event('beforeprint'))")
    assert browser.value(widest) <= PAPER_WIDTH and browser.value(shown % READ_CELLS) == whole
