import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dfc.errors import DfcError
from dfc.experiments.report.formats import to_markdown
from dfc.experiments.report.labels import DOMAIN_BENCH
from dfc.experiments.report.statistics import wilcoxon_less
from tests.studies import PACS, cell, far_fpr, load_study, tables

FAR = {"ood_kind": "out_of_domain", "metric": "fpr95"}


def test_ood_tables_against_numpy_and_scipy(add_run, runs):
    folders = {name: [add_run(name, seed=seed) for seed in range(5)] for name in ("colon", "eurosat", "rock")}
    knn = np.array([far_fpr(group, "knn") for group in folders.values()])  # (datasets, seeds)
    found = tables(runs)

    for name, where, seeds, quoted in [
        ("summary", {}, knn[:2].mean(0), (13.2 + 31.3) / 2),
        ("summary_with_rock", {}, knn.mean(0), (13.2 + 31.3 + 61.8) / 3),
        ("per_dataset", {"dataset": "eurosat"}, knn[1], 31.3),
        ("per_percentile", {"dataset": "All but Rock"}, knn[:2].mean(0), (13.2 + 31.3) / 2),
    ]:
        row = cell(found[name], detector="knn", **FAR, **where)
        assert [row[key] for key in ("mean", "sd", "n", "published")] == pytest.approx(
            [seeds.mean(), seeds.std(ddof=1), 5, quoted]
        )
    assert cell(found["per_ood_set"], dataset="colon", detector="knn", ood_set="mnist", **FAR)["published"] == 26.7
    assert cell(found["per_percentile"], dataset="rock", detector="df98_knn", **FAR)["published"] == 27.9
    best = found["summary"].data.query("best and ood_kind == 'out_of_domain' and metric in ['fpr95', 'auroc']")
    assert set(best["detector"]) == {"fused"}

    test = cell(found["wilcoxon"], dataset="eurosat", detector="df_knn")
    assert (test["p"], test["improved"], test["published"]) == (0.03125, 5, 0.03125)
    paired = stats.ttest_rel(far_fpr(folders["eurosat"], "df_knn"), knn[1]).confidence_interval()
    assert (test["low"], test["high"]) == pytest.approx(tuple(paired))
    assert "too few seeds" not in to_markdown(found["wilcoxon"])

    for baseline in ("df_knn", "df_mahalanobis_pp"):
        ours, theirs = (np.array([far_fpr(group, name) for group in folders.values()]) for name in ("fused", baseline))
        for dataset, pair in {"colon": (ours[0], theirs[0]), "All datasets": (ours.mean(0), theirs.mean(0))}.items():
            row = cell(found["fused"], dataset=dataset, baseline=baseline, **FAR)
            assert (row["low"], row["high"]) == pytest.approx(tuple(stats.ttest_rel(*pair).confidence_interval()))

    bits = [pd.read_csv(folder / "collapse.csv").bits[0] for folder in folders["rock"]]
    assert cell(found["collapse"], dataset="rock", features="classifier", reader="detector")["mean"] == pytest.approx(
        np.mean(bits)
    )


@pytest.mark.parametrize(
    ("differences", "p"),
    [
        ([-1, -2, -3, -4, -5], 1 / 32),
        ([1, -2, -3, -4, -5], 2 / 32),
        ([-1] * 5, 1 / 32),
        ([0, -1, -2], 1 / 4),
        ([0, -1e-14], 1),
        ([1, 2], 1),
    ],
)
def test_wilcoxon_is_exact_and_one_sided(differences, p):
    assert wilcoxon_less(np.array(differences, dtype=float)) == pytest.approx(p)


def test_the_effective_rank_is_shown_for_the_runs_that_have_it(add_run, runs):
    add_run(seed=2)
    assert "effective_rank" not in tables(runs)
    for seed, rank in enumerate((5, 8)):
        path = add_run(seed=seed) / "collapse.csv"
        pd.read_csv(path).assign(effective_rank=rank).to_csv(path, index=False)
    row = cell(tables(runs)["effective_rank"], features="classifier")
    assert (row["mean"], row["n"]) == (6.5, 2)


def test_the_papers_ten_datasets_get_its_own_summary(add_run, runs):
    for name in DOMAIN_BENCH:
        add_run(name, fpr={"pt_knn": (80, 1)})
    assert cell(tables(runs)["summary"], ood_kind="in_domain", metric="fpr95")["published"] == 79.7


def test_datasets_weigh_equally_whatever_their_seeds(add_run, runs):
    many, few = ([add_run(name, seed=seed) for seed in range(count)] for name, count in [("colon", 3), ("mine", 2)])
    add_run("colon", "supcon")
    many, few = far_fpr(many, "knn"), far_fpr(few, "knn")
    summary = tables(runs)["summary"]
    row = cell(summary, variant="ce_resnet", detector="knn", **FAR)
    assert (row["mean"], row["sd"]) == pytest.approx(
        ((many.mean() + few.mean()) / 2, ((many[:2] + few) / 2).std(ddof=1))
    )
    assert np.isnan(row["published"])
    assert {cell.note for cell in summary.panes[0].rows[0][1]} == {"", "1 of 2 datasets, n=1"}
    assert any("different seeds" in note for note in load_study([runs]).notes)


def test_unlike_runs_are_kept_apart_and_explained(add_run, runs):
    for seed in range(3):
        add_run(seed=seed, config={"quick": True, "trainer": {"max_epochs": 2}})
    for seed, sets in enumerate([("adjacent", "mnist"), ("adjacent", "mnist"), ("adjacent",)]):
        add_run(seed=seed, sets=sets, config={"quick": False, "trainer": {"max_epochs": 300}})
    add_run("colon")
    study = load_study([runs])
    counts = study.runs.query("dataset == 'eurosat'")["variant"].value_counts().to_dict()
    assert counts == {"ce_resnet": 2, "ce_resnet (other OOD sets)": 1, "ce_resnet (quick)": 3}
    notes = " ".join(study.notes)
    for words in ("sets are [adjacent], not [adjacent, mnist]", "trainer.max_epochs is 2, not 300"):
        assert words in notes
    assert "quick preset" in notes and "span different OOD sets" in notes and "published means are over" in notes


def test_a_seed_counts_once_and_only_when_finished(add_run, runs):
    add_run(command="test")
    fit = add_run()
    shutil.copytree(fit, runs / "z/deeper")
    add_run(seed=1, finished=False)
    study = load_study([runs, fit])
    assert list(study.runs["folder"]) == [fit]
    assert "unfinished" in study.notes[0] and "run000" in study.notes[1] and "deeper" in study.notes[1]


def test_linked_runs_are_found(add_run, tmp_path):
    (tmp_path / "chosen").mkdir()
    (tmp_path / "chosen/link").symlink_to(add_run())
    assert list(load_study([tmp_path / "chosen"]).runs["run"]) == ["chosen/link"]


def test_names_that_look_like_numbers_stay_text(add_run, runs):
    add_run("007", "NA", sets=("NA", "1e3"), fpr={"null": (1, 2)})
    row = cell(tables(runs)["per_ood_set"], ood_set="NA", metric="fpr95")
    assert (row["dataset"], row["variant"], row["detector"]) == ("007", "NA", "null")


def test_domainbed_table(add_run, runs):
    def accuracy(target, seed, method="erm"):
        sources = [name for name in PACS if name != target]
        folder = add_run("pacs", method, seed, sets=(), targets=[target], sources=sources)
        return pd.read_csv(folder / "accuracy.csv").set_index("domain").accuracy[target]

    grid = np.array([[accuracy(target, seed) for seed in range(3)] for target in PACS])
    accuracy("sketch", 0, "insure")
    add_run("pacs", "erm", sets=(), targets=PACS[1:], sources=PACS[:1])
    found = tables(runs)
    assert set(found) == {"domainbed", "seed_spread", "single_source", "comparison", "comparison_detail", "test_sets"}
    for domain, seeds, quoted in [("sketch", grid[3], 79.3), ("Average", grid.mean(0), 85.5)]:
        row = cell(found["domainbed"], variant="erm", domain=domain)
        assert (row["mean"], row["se"], row["published"]) == pytest.approx(
            (seeds.mean(), stats.sem(seeds, ddof=0), quoted)
        )
    assert list(found["domainbed"].data.query("variant == 'insure'")["domain"]) == ["sketch"]
    assert list(found["single_source"].data["domain"]) == [*PACS[1:], "Average"]


def test_runs_outside_domainbeds_protocol_are_not_set_beside_it_in_silence(add_run, runs):
    add_run("pacs", "erm", sets=(), targets=["sketch"], sources=["photo"], held_out_classes=[])
    assert set(tables(runs)) == {"single_source", "test_sets"} and not load_study([runs]).notes
    add_run("pacs", "insure", sets=(), targets=["sketch"], sources=PACS[:3], held_out_classes=["dog"])
    assert "hold out classes" in load_study([runs]).notes[0]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("run.json", '{"format_version": 2}', "format_version 2.*Upgrade"),
        ("run.json", '{"format_ver', "Cannot read .*run.json"),
        ("run.json", "[]", "not the record of a dfc run"),
        ("run.json", json.dumps({"format_version": 1, "finished": False}), r"No finished run .*\(1 unfinished\)"),
        ("run.json", json.dumps({"format_version": 1, "finished": True}), "lacks dataset"),
        ("results.csv", "detector\nknn\n", "Cannot read .*results.csv"),
        ("accuracy.csv", "domain,split,accuracy\na,val,1\na,val,2\n", "several rows"),
    ],
)
def test_damaged_runs_are_refused(add_run, runs, name, content, message):
    (add_run() / name).write_text(content)
    with pytest.raises(DfcError, match=message):
        load_study([runs])
