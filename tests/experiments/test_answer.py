"""The report's first lines, its one comparison table, and shifts, against NumPy and SciPy on the runs' own files."""

import base64
import re
import shutil
import subprocess
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from dfc.errors import DfcError
from dfc.experiments.report.findings import findings
from dfc.experiments.report.formats import to_latex, to_markdown
from dfc.experiments.report.labels import ALL
from dfc.ood.suite import DEFAULT_NAMES
from tests.experiments.test_comparisons import assert_paired
from tests.experiments.test_report import write
from tests.studies import PACS, cell, load_study, tables

LEVELS = {"pt_knn": (80, 1), "knn": (60, 30), "msp": (20, 40)}


def answers(runs, **choices):
    return findings(load_study([runs]), list(tables(runs, **choices).values()))


def drawings(out):
    found = re.findall(r'href="figures/(.*?).pdf"><img src=".*?base64,(.*?)"', (out / "index.html").read_text())
    return {name: base64.b64decode(text).decode() for name, text in found}


def words(drawing):
    return " ".join(" ".join(ElementTree.fromstring(drawing).itertext()).split())


@pytest.mark.slow
def test_the_first_lines_say_where_a_method_is_better_worse_or_unclear(add_run, runs):
    for dataset, seed in product(("colon", "eurosat"), range(4)):
        theirs = add_run(dataset, seed=seed, fpr=LEVELS)
        own = add_run(dataset, "mine", seed, fpr=LEVELS)
        # Exact changes: the last alternates in sign, and so has a mean of zero.
        rows = pd.read_csv(theirs / "results.csv")
        is_far, is_knn = rows["ood_kind"] == "out_of_domain", rows["detector"] == "knn"
        rows["fpr95"] += np.select([is_knn & is_far, is_knn], [-20 - seed, 7], (-1) ** seed)
        rows.to_csv(own / "results.csv", index=False)
        accuracy = pd.read_csv(theirs / "accuracy.csv")
        accuracy.assign(accuracy=accuracy["accuracy"] - 2).to_csv(own / "accuracy.csv", index=False)
    [found] = answers(runs)
    assert (found.title, found.summary) == (
        "mine against CE ResNet",
        "over 2 datasets, with 4 seeds: 1 better, 2 worse and 2 unclear.",
    )
    assert found.lines["Better"] == "out-of-domain FPR@95 with KNN (−21.5)."
    assert found.lines["Worse"] == "in-domain FPR@95 with KNN (+7.0); accuracy for the test images (−2.0)."
    assert found.lines["Unclear"].count("MSP (+0.0)") == 2
    assert "Colon: 1 better, 2 worse" in found.lines["By dataset"]


def test_a_study_of_one_method_answers_for_its_detectors(add_run, runs):
    for seed in range(3):
        add_run(seed=seed, fpr={"knn": (60, 30), "df_knn": (60, 3), "layered": (10, 30)})
    [found] = answers(runs)
    assert re.search(r"out-of-domain FPR@95, compared with KNN, for DF \+ KNN \(−2\d", found.lines["Better"])
    assert re.search(
        r"^out-of-domain FPR@95, compared with the strongest baseline, for Layered \(\+", found.lines["Worse"]
    )


@pytest.mark.slow
def test_the_comparison_lists_every_setting_in_which_its_sides_differ(add_run, runs):
    shared = {"trainer": {"max_epochs": 2}, "data": {"image_size": 64}}
    for dataset, rate in {"colon": 0.003, "eurosat": 0.1}.items():
        add_run(dataset, config=shared | {"model": {"optimizer": "sgd", "lr": 0.1}})
        add_run(dataset, "mine", config=shared | {"model": {"optimizer": "adam", "lr": rate, "temperature": 0.04}})
    table = tables(runs)["comparison"]
    assert [difference[1:] for difference in table.differences] == [
        ("model.lr (on Colon)", "0.003", "0.1"),
        ("model.optimizer", "adam", "sgd"),
        ("model.temperature", "0.04", "not set"),
    ]
    assert "| model.optimizer | adam | sgd |" in to_markdown(table)
    for text in (to_latex(table), answers(runs)[0].lines["Settings that differ"]):
        assert "model.optimizer is adam, against sgd; only the method has model.temperature (0.04)" in text


def test_frozen_detectors_are_compared_only_if_the_frozen_network_differs(add_run, runs):
    fpr = LEVELS | dict.fromkeys(["layered", "df_knn@domain", "layered@features", "mine"], (50, 5))
    custom = {"custom": {"mine": {}}}
    theirs = add_run(fpr=fpr, config={"ood": custom})
    shutil.copy(theirs / "results.csv", add_run(method="same", fpr=fpr, config={"ood": custom}))
    add_run(method="other", fpr=fpr, config={"ood": custom | {"filter_image_size": 112}})
    compared = tables(runs)["comparison"].data.groupby("variant")["detector"].agg(set)
    assert compared["same"] == {"", "knn", "msp", "layered@features"} and compared["other"] == {"", *fpr}


def test_chosen_detectors_and_metrics_leave_the_strongest_baseline_its_rivals(add_run, runs):
    for method, seed in product(("ce_resnet", "tgt"), range(2)):
        add_run(method=method, seed=seed, fpr=LEVELS | {"fused": (9, 9)})
    found = tables(runs, detectors=["knn", "fused"], metrics=["aupr_in"])
    [pane] = found["comparison"].panes
    groups = ["AUPR-In ↑, In-domain", "AUPR-In ↑, Out-of-domain"]
    assert [names for names, _ in pane.rows] == list(map(list, product(groups, ["KNN", "Fused"])))
    assert [pane.choice for pane in found["summary"].panes] == [["AUPR-In ↑"]]
    assert set(found["summary"].data["detector"]) == {"knn", "fused"}
    assert set(found["strongest_baseline"].data["baseline"]) == {"msp", "pt_knn"}
    with pytest.raises(DfcError, match="Did you mean knn"):
        tables(runs, detectors=["knnn"])
    with pytest.raises(DfcError, match="none of those --metrics"):
        tables(runs, metrics=["false_alarms"])


def test_shifts_are_averaged_and_paired_by_seed(add_run, runs):
    def figures(method, column):
        rows = [pd.read_csv(folder / "shift.csv").set_index(["shift", "detector"]) for folder in folders[method]]
        return np.array([own.loc[("blur", "knn"), column] for own in rows])

    folders = {
        method: [add_run(method=method, seed=seed, fpr=LEVELS, shifts=["blur", "jpeg"]) for seed in range(3)]
        for method in ("ce_resnet", "tgt")
    }
    found = tables(runs)
    for column, where in {
        "accuracy": {"metric": "accuracy"},
        "false_alarms": {"metric": "false_alarms", "detector": "knn"},
        "auroc_in_domain": {"metric": "shift_auroc", "detector": "knn", "ood_kind": "in_domain"},
    }.items():
        own, theirs = figures("tgt", column), figures("ce_resnet", column)
        row = cell(found["shift"], variant="tgt", shift="blur", **where)
        assert (row["mean"], row["sd"]) == pytest.approx((own.mean(), own.std(ddof=1)))
        assert_paired(cell(found["comparison"], shift="blur", **where), own, theirs)


def test_other_images_or_rates_under_one_name_are_never_averaged(add_run, runs):
    for seed, (images, rate) in enumerate([("aaaaaaaa", 5), ("bbbbbbbb", 5), ("aaaaaaaa", 1), ("aaaaaaaa", 5)]):
        add_run(seed=seed, fpr=LEVELS, shifts=["site"], rate=rate, set_fingerprints={"shift:site": images})
    rows = tables(runs)["shift"].data.query("metric == 'false_alarms' and detector == 'knn'")
    seeds = {name: count for name, count in zip(rows["shift"], rows["n"], strict=True) if name.startswith("site")}
    assert seeds == {
        "site (images aaaaaa) (at 5%)": 2,
        "site (images aaaaaa) (at 1%)": 1,
        "site (images bbbbbb) (at 5%)": 1,
    }


def test_unknown_classes_in_the_target_are_compared_over_the_targets(add_run, runs):
    def value(method, seed, target):
        domains = {"targets": [target], "sources": [name for name in PACS if name != target], "shifts": [target]}
        folder = add_run("pacs", method, seed, fpr=LEVELS, sets=("adjacent", f"adjacent:{target}"), **domains)
        return (
            pd.read_csv(folder / "results.csv").query("detector == 'knn' and ood_kind == 'in_target'")["fpr95"].item()
        )

    erm, insure = (
        np.array([[value(m, seed, name) for name in PACS[:2]] for seed in range(2)]) for m in ("erm", "insure")
    )
    table, where = tables(runs)["comparison"], {"detector": "knn", "ood_kind": "in_target", "metric": "fpr95"}
    assert_paired(cell(table, dataset="pacs", **where), insure.mean(1), erm.mean(1))
    assert_paired(cell(table, dataset="pacs → cartoon", **where), insure[:, 1], erm[:, 1])
    assert set(table.printed["dataset"]) == {"pacs"} and "span different" not in " ".join(load_study([runs]).notes)
    assert cell(table, dataset="pacs", detector="knn", metric="false_alarms", shift="target")["members"] == 2


@pytest.mark.slow
def test_datasets_that_share_no_seed_are_printed_one_by_one(add_run, runs):
    for method, (seed, dataset) in product(("ce_resnet", "tgt"), enumerate(("colon", "eurosat"))):
        add_run(dataset, method, seed, fpr=LEVELS)
    printed = set(tables(runs)["comparison"].printed["dataset"])
    assert printed == {"colon", "eurosat"} and ALL not in printed
    assert "accuracy on Colon for the test images" in answers(runs)[0].lines["Unclear"]


@pytest.mark.slow
def test_a_method_and_its_baseline_share_a_chart_and_a_detector_keeps_its_colour(add_run, runs):
    levels = {"ce_resnet": {"msp": (5, 50), "vim": (50, 5)}, "tgt": {"msp": (50, 50), "vim": (5, 5)}}
    for method, fpr in levels.items():
        add_run(method=method, fpr=fpr, images=20)
    charts = drawings(write(runs))
    shared, alone = charts["eurosat-tgt-roc-in_domain"], charts["eurosat-ce_resnet-roc-in_domain"]
    assert "TGT CE ResNet" in words(shared) and "TGT" not in words(alone)

    def colour(drawing):  # of the legend's line before that name
        return re.findall(r"stroke: (#\w+); stroke-width: 3", drawing[: drawing.index(">ViM<")])[-1]

    assert colour(shared) == colour(alone)
    assert len(re.findall(rf"stroke-dasharray[^>]*stroke: {colour(shared)}", shared)) == 1
    assert (
        colour(shared) in charts["eurosat-tgt-seeds-in_domain"] and colour(shared) in charts["eurosat-tgt-comparison"]
    )


@pytest.mark.slow
def test_published_marks_carry_their_source_or_are_left_out(add_run, runs):
    add_run(fpr={"knn": (60, 30)}, sets=("adjacent",))
    chart = "eurosat-ce_resnet-seeds-in_domain"
    assert "arXiv 2512.04034, Tables 4 and 5" in words(drawings(write(runs))[chart])
    out = write(runs, "--no-published")
    assert "Published" not in words(drawings(out)[chart]) and "48.4" not in (out / "summary.tex").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_comparison_is_one_table_that_fits_a_page_at_nine_points(add_run, runs, tmp_path):
    for dataset, method, seed in product(("colon", "eurosat"), ("ce_resnet", "logit_norm"), range(3)):
        config = {"model": {"class_path": f"mine.{method}"}, "method": method}
        add_run(
            dataset, method, seed, fpr=dict.fromkeys(DEFAULT_NAMES, (70, 40)), shifts=["blur", "jpeg"], config=config
        )
    latex = to_latex(tables(runs)["comparison"])
    assert latex.count(r"\begin{table}") == 1 and r"\fontsize{9}" in latex
    # Never scaled here, so that a table that is too wide shows as an overfull line.
    preamble = r"\documentclass{article}\usepackage{booktabs}\newcommand{\resizebox}[3]{\mbox{#3}}"
    (tmp_path / "paper.tex").write_text(rf"{preamble}\begin{{document}}{latex}\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and not re.search("Overfull|too large", done.stdout), done.stdout[-2000:]
