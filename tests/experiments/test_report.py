import base64
import csv
import html
import re
import shutil
import subprocess
import sys
from itertools import islice, product
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from dfc.cli import report
from dfc.common.outputs import MANIFEST, digest_of
from dfc.errors import DfcError
from dfc.evaluation import distributions
from dfc.experiments.report import gallery
from dfc.experiments.report.glossary import glossary
from dfc.ood.suite import DEFAULT_NAMES, DETECTORS
from tests.studies import FPR, PACS

AWKWARD = r"""=1+1 <b x="'">a|b</b> $\frac$ 50% & _c_ [d](e) 猫"""


def write(runs, *options):
    out = runs.parent / "report"
    assert report.main([str(runs), "--out", str(out), *options]) == 0
    return out


@pytest.mark.slow
def test_the_page_is_self_contained_and_agrees_with_the_tables(add_run, runs):
    for seed in range(2):
        add_run(seed=seed, images=30)
    out = write(runs)
    page = (out / "index.html").read_text()
    assert {link.split(";")[0] for link in re.findall(r'src="(.*?)"', page)} == {"data:image/svg+xml"}
    others = {str(path.relative_to(out)) for path in out.rglob("*.*")} - {"index.html", MANIFEST}
    assert set(re.findall(r'href="([^#].*?)"', page)) == others
    assert str(runs) not in page
    row = pd.read_csv(out / "summary.csv").query(
        "detector == 'knn' and metric == 'fpr95' and ood_kind == 'out_of_domain'"
    )
    mean, sd = f"{row['mean'].item():.1f}", f"{row['sd'].item():.1f}"
    assert f"{mean} <small>±{sd}</small> <cite>published 31.3</cite>" in page and f"{mean} → " in page
    assert f"{mean} ±{sd} (31.3)" in (out / "report.md").read_text()
    assert rf"{mean} $\pm${sd} (31.3)" in (out / "summary.tex").read_text()


@pytest.mark.slow
def test_a_tables_own_file_warns_of_its_published_figures_and_the_report_gives_the_budget(add_run, runs):
    budget = {"model": {"backbone": "resnet18"}, "trainer": {"max_epochs": 2, "max_steps": -1}}
    add_run(config={"quick": True} | budget)
    out = write(runs)
    for name, is_warned in {"summary.tex": True, "summary.md": True, "accuracy.tex": False}.items():
        assert ("quick preset" in (out / name).read_text()) == is_warned
    for name in ("report.md", "index.html"):
        text = (out / name).read_text()
        assert "CE ResNet: resnet18, 2 epoch(s)." in text and text.count("quick preset") == 1


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
def test_users_names_stay_text(add_run, runs):
    add_run(
        AWKWARD, AWKWARD, sets=(AWKWARD,), fpr={AWKWARD: (5, 5), "other": (5, 5)}, images=10, held_out_classes=[AWKWARD]
    )
    out = write(runs, "--title", AWKWARD)
    page = (out / "index.html").read_text()
    assert "<b x" not in page and AWKWARD in html.unescape(page)
    drawings = [ElementTree.fromstring(base64.b64decode(text)) for text in re.findall(r'svg\+xml;base64,(.*?)"', page)]
    assert any(f"Scores of {AWKWARD}" in " ".join("".join(drawing.itertext()).split()) for drawing in drawings)
    rendered = MarkdownIt().enable("table").render((out / "per_ood_set.md").read_text())
    assert AWKWARD in map(html.unescape, re.findall(r"<td[^>]*>([^<]*)</td>", rendered))
    latex = (out / "per_ood_set.tex").read_text()
    assert r"a\textbar{}b" in latex and r"\$\textbackslash{}frac\$ 50\% \& \_c\_ {[}d{]}" in latex
    for path in out.glob("*.csv"):
        assert not any(cell.startswith("=") for row in csv.reader(path.read_text().splitlines()) for cell in row)


@pytest.mark.slow
def test_runs_without_ood_results_replace_an_earlier_report(add_run, runs):
    earlier = add_run()
    (write(runs) / "mine.csv").write_text("old")
    shutil.rmtree(earlier)
    add_run("pacs", "erm", sets=(), targets=["sketch"], sources=["photo", "cartoon", "art_painting"])
    kept = {path.stem for path in write(runs).rglob("[!.]*.*")}
    assert kept == {"index", "report", "runs", "per_seed", "domainbed", "test_sets", "mine"}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["summary.tex", "index.html", "report.md", "runs.csv"])
@pytest.mark.parametrize("over_a_report", [False, True])
def test_a_users_file_is_never_replaced(add_run, runs, name, over_a_report):
    add_run(sets=("adjacent",), fpr={"knn": (5, 5)})
    out = write(runs) if over_a_report else runs.parent / "report"
    out.mkdir(exist_ok=True)
    (out / name).write_text("by hand")
    before = {path: path.read_bytes() for path in out.rglob("*.*")}
    with pytest.raises(DfcError, match=name):
        write(runs)
    assert {path: path.read_bytes() for path in out.rglob("*.*")} == before


@pytest.mark.slow
def test_a_users_file_with_a_tables_name_is_never_deleted(add_run, runs):
    add_run()
    (write(runs) / "domainbed.tex").write_text("by hand")
    assert (write(runs) / "domainbed.tex").read_text() == "by hand"


@pytest.mark.parametrize("lists_digests", [False, True])
def test_a_report_from_before_manifests_is_replaced(add_run, runs, lists_digests):
    add_run(sets=())
    (out := runs.parent / "report").mkdir()
    for name in ("report.md", "accuracy.md", "teacher.md"):
        (out / name).write_text("old")
    (out / "teacher.tex").write_text("edited")
    page = '<input type="checkbox" id="published" checked><section id="accuracy"><section id="teacher">'
    (out / "index.html").write_text(page + f"<!-- dfc wrote: {digest_of(b'old')} -->" * lists_digests)
    assert "n = 1" in (write(runs) / "accuracy.md").read_text() and not (out / "teacher.md").exists()
    assert (out / "teacher.tex").exists() == lists_digests


@pytest.mark.slow
def test_figures_have_their_own_titles_and_show_the_winner_and_the_users_detector(add_run, runs):
    fpr = {"knn": (60, 30), "vim": (5, 40), "msp": (70, 70), "mine": (80, 80)}
    add_run(fpr=fpr, images=30, config={"ood": {"custom": {"mine": {}}}})
    page = (write(runs) / "index.html").read_text()
    drawings = dict(re.findall(r'href="(figures/.*?)"><img src="data:image/svg\+xml;base64,(.*?)"', page))
    assert all((runs.parent / "report" / name).read_bytes().startswith(b"%PDF") for name in drawings)
    words = set(
        ElementTree.fromstring(base64.b64decode(drawings["figures/eurosat-ce_resnet-roc-in_domain.pdf"])).itertext()
    )
    assert {"In-domain ROC, seed 0", "EuroSAT, CE ResNet", "KNN", "ViM", "mine"} <= words and "MSP" not in words


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles_with_labels_and_true_minus_signs(add_run, runs, monkeypatch):
    for seed, method, rate in product(range(2), ("ce_resnet", AWKWARD.removesuffix("猫")), (0.1, 0.2, 0.3, 0.4)):
        add_run(method=method, seed=seed, fpr=FPR | {"knn@z_prime": (9, 9)}, config={"model": {"lr": rate}})
        add_run("pacs", "erm", seed, sets=(), targets=["sketch"], sources=PACS[:3], config={"model": {"lr": rate}})
    add_run("colon", seed=0, sets=("adjacent",), fpr={"knn": (9, 9)})
    monkeypatch.setattr(gallery, "_charts", lambda *given, every=gallery._charts: islice(every(*given), 1))
    out = write(runs)
    tables = {path.name: path.read_text() for path in out.glob("*.tex")}
    labels = re.findall(r"\\label{(.*)}", "".join(tables.values()))
    assert len(set(labels)) == "".join(tables.values()).count(r"\begin{table}") and "tab:accuracy" in labels
    assert ", continued" in tables["comparison.tex"]
    assert "$-$" in tables["comparison.tex"] and not re.search(r"[ \[{]-\d", "".join(tables.values()))
    body = (
        "".join(rf"\input{{{name}}}\clearpage" for name in tables) + rf"\includegraphics{{{next(out.glob('*/*.pdf'))}}}"
    )
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    (out / "paper.tex").write_text(rf"{preamble}\begin{{document}}{body}\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    done = subprocess.run(command, cwd=out, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0 and "Float too large" not in done.stdout, done.stdout[-2000:]


def test_captions_mention_only_what_the_study_has(add_run, runs):
    add_run("mine", fpr={"knn": (60, 30), "layered": (5, 5)}, sets=("adjacent",))
    text = (write(runs) / "report.md").read_text()
    assert not re.search("Rock|Published|PT KNN|EuroSAT|†|INSURE", text) and "FPR@95 ↓" in text and "AUROC ↑" in text


@pytest.mark.slow
def test_the_markdown_says_how_its_figures_were_made(add_run, runs):
    add_run(
        config={"trainer": {"max_epochs": 2}}, versions={"dfc": "0.0.7"}, checkpoint_chosen_by="the lowest val/loss"
    )
    add_run("colon", config={"trainer": {"max_epochs": 300}})
    text = (write(runs) / "report.md").read_text()
    assert "dfc 0.0.7" in text and "OOD is the positive class" in text and "the lowest val/loss" in text
    assert "ce_resnet on eurosat has trainer.max_epochs 2, not 300." in text and "on colon has" not in text


@pytest.mark.slow
def test_every_built_in_detector_is_explained_unless_a_users_own_has_its_name(add_run, runs):
    assert [name for name in (*DEFAULT_NAMES, *DETECTORS) if not glossary([name], [])] == []
    add_run(fpr={"knn": (9, 9), "fused": (5, 5), "layered": (4, 4)}, config={"ood": {"custom": {"layered": {}}}})
    text = (write(runs) / "report.md").read_text()
    assert "**Fused**: dfc's own" in text and "**own_layered**: A detector of your own" in text and "MSP" not in text


@pytest.mark.parametrize(
    ("arguments", "answer"),
    [
        ("--help", "usage: dfc report"),
        ("runs --titel x", "Did you mean --title"),
        ("missing", "missing is not a folder"),
        ("empty", "No finished run"),
        ("runs --out file/report", "file is a file"),
    ],
)
def test_mistakes_are_answered_before_anything_slow_is_imported(add_run, arguments, answer):
    add_run()
    Path("empty").mkdir()
    Path("file").touch()
    command = [sys.executable, "-X", "importtime", "-m", "dfc", "report", *arguments.split()]
    output = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout
    imported = set(re.findall(r"^import time:.*\| +(\w+)", output, re.MULTILINE))
    assert answer in output and "dfc" in imported
    assert not imported & {"torch", "pandas", "numpy", "matplotlib", "scipy", "lightning"}


@pytest.mark.slow
def test_link_loops_are_entered_once(add_run, runs):
    add_run()
    for name in ("a", "b"):
        (runs / name).symlink_to(runs)
    assert len(pd.read_csv(write(runs) / "runs.csv")) == 1


def test_a_run_with_no_out_of_domain_set_and_no_scores(add_run, runs):
    add_run(sets=("adjacent",))
    out = write(runs)
    assert (out / "fused.csv").exists() and not (out / "wilcoxon.csv").exists()
    assert not re.search(r"\bnan\b", (out / "report.md").read_text())


def test_roc_weighs_sets_equally():
    scores = pd.DataFrame({"set": ["test", "small", *["large"] * 9, "adjacent"], "knn": [1.0, 2, *[0] * 9, 5]})
    flagged, caught = distributions.roc(scores, "knn", distributions.OUT_OF_DOMAIN)
    assert [*flagged, *caught] == pytest.approx([0, 0, 100, 100, 0, 50, 50, 100])


def test_a_report_refuses_bad_input(add_run, runs):
    with pytest.raises(DfcError, match="is not a folder"):
        write(runs)
    (add_run() / "scores.parquet").write_text("cut short")
    with pytest.raises(DfcError, match=r"Cannot read .*scores\.parquet"):
        write(runs)
