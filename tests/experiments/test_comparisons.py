"""Variants' names, ablations and paired comparisons, against NumPy and SciPy on the runs' own files."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dfc.errors import DfcError
from dfc.experiments.report.comparisons import comparison
from dfc.experiments.report.formats import to_markdown
from dfc.experiments.report.labels import ALL, ALL_EACH_OWN, TEACHER_DATASETS
from dfc.experiments.report.model_tables import ABLATIONS
from dfc.experiments.sweep.grid import Grid
from dfc.runs.configs import flatten
from tests.studies import INSURE, PACS, cell, far_fpr, load_study, tables


@pytest.fixture
def add_pacs(add_run):
    """Returns the accuracy on each target."""

    def add(targets, seed=0, changes=None, method="insure", **record):
        changes = changes or {}
        about = {"sets": (), "targets": targets, "sources": [name for name in PACS if name not in targets]}
        about |= {"data_fingerprint": "pacs", "held_out_classes": []}
        folder = add_run("pacs", method, seed, config=INSURE | changes, **about | record)
        return pd.read_csv(folder / "accuracy.csv").set_index("domain").accuracy[targets].to_numpy()

    return add


def names(runs):
    return list(load_study([runs]).runs.sort_values("run")["variant"])


def assert_paired(row, ours, theirs):
    interval = stats.ttest_rel(ours, theirs).confidence_interval()
    found = [row[key] for key in ("own_mean", "baseline_mean", "mean", "low", "high", "n")]
    assert found == pytest.approx([ours.mean(), theirs.mean(), (ours - theirs).mean(), *interval, len(ours)])


def test_the_recipes_own_settings_keep_the_plain_name_however_few_their_runs(add_pacs, runs):
    for seed in range(2):
        add_pacs(["sketch"], seed, {"model.training_mask": "soft", "trainer.devices": 2})
    add_pacs(["sketch"])
    assert names(runs) == ["insure (training_mask=soft)"] * 2 + ["insure"]


@pytest.mark.parametrize(
    ("lengths", "suffixes"),
    [
        ([("a", 2), ("a", 5)], [2, 5]),  # neither is the recipe's
        ([("a", 2), ("a", 5), ("b", 5)], [2, None, None]),
        ([("a", 2), ("a", 300), ("b", 2), ("c", 7)], [2, None, 2, None]),  # c's own length is no variant
    ],
)
def test_a_name_means_the_same_on_every_dataset(add_run, runs, lengths, suffixes):
    for dataset, length in lengths:
        add_run(dataset, config={"trainer": {"max_epochs": length}})
    assert names(runs) == ["ce_resnet" + (f" (max_epochs={length})" if length else "") for length in suffixes]


@pytest.mark.slow
def test_a_setting_in_one_methods_name_is_in_the_others_too(add_run, runs):
    for method, length in [("ce_resnet", 300), ("ce_resnet", 510), ("tgt", 510), ("supcon", 510)]:
        add_run(method=method, config={"trainer": {"max_epochs": length}})
    assert names(runs) == ["ce_resnet", "ce_resnet (max_epochs=510)", "tgt (max_epochs=510)", "supcon"]  # its recipe
    for baseline in (None, "ce_resnet (max_epochs=510)"):
        assert set(tables(runs, baseline)["comparison"].data["baseline"]) == {baseline or "ce_resnet"}


def test_runs_that_no_name_tells_apart_are_still_never_averaged(add_run, runs):
    for folder in "ab":
        add_run(config={"model": {"weights": f"/{folder}/{'long/' * 9}w.pt"}})
    for number in range(2, 5):
        add_run("colon", data_fingerprint=str(number))
    found = names(runs)
    assert len(set(found)) == 5 and found[2:] == ["ce_resnet", "ce_resnet (other data)", "ce_resnet (other data 2)"]
    assert "/b/long" in " ".join(load_study([runs]).notes)


@pytest.mark.slow
@pytest.mark.parametrize("ablation", ABLATIONS, ids=lambda ablation: ablation.name)
def test_each_ablations_grid_fills_its_table(ablation, add_pacs, add_run, runs):
    grid = Grid.read(ablation.name)
    variants = [flatten(variant | test) for variant in grid.variants for test in [{}, *grid.tests]]
    for changes in variants:
        add_pacs(["sketch"], changes=changes)
    other_dataset = INSURE | {"model.bottleneck_weight": 1e-5}  # the class's default, which pacs.yaml changes
    add_run("vlcs", "insure", sets=(), targets=["a"], sources=["b", "c", "d"], config=other_dataset)
    found = tables(runs)
    [pane] = found[ablation.name].panes
    assert {other.name for other in ABLATIONS} & found.keys() == {ablation.name}
    assert len(pane.rows) == len(variants) and pane.rows[0][0] == ["INSURE"]
    assert all(cells[-1].note == "no interval, 1 target" for _, cells in pane.rows[1:])


@pytest.mark.slow
def test_an_ablation_the_spread_and_the_gains(add_pacs, runs):
    def sweep(**options):
        return np.array([[add_pacs([name], seed, **options)[0] for name in PACS] for seed in range(3)])

    plain, ablated = sweep(), sweep(changes={"model.purification_head": "domain"})
    averaged = sweep(method="erm_sma")
    add_pacs(["sketch"], 3, {"model.purification_head": "domain"})  # it has no partner
    extra = add_pacs(["photo"], 4)  # nor has this
    found, name = tables(runs), "insure (purification_head=domain)"
    assert_paired(cell(found["purification"], domain="Change"), ablated.mean(1), plain.mean(1))
    assert_paired(cell(tables(runs, "insure")["comparison"], variant=name), ablated.mean(1), plain.mean(1))
    assert_paired(cell(found["comparison"], variant="insure", baseline="erm_sma"), plain.mean(1), averaged.mean(1))
    assert cell(found["purification"], variant="insure", domain="Average")["mean"] == pytest.approx(plain.mean())
    assert cell(found["domainbed"], variant="insure", domain="Average")["published"] == 89.3
    assert np.isnan(cell(found["domainbed"], variant=name, domain="Average")["published"])
    for domain, seeds in {"photo": np.append(plain[:, 2], extra), "Average": plain.mean(1)}.items():
        row = cell(found["seed_spread"], variant="insure", domain=domain)
        assert [row[key] for key in ("min", "max", "mean", "sd")] == pytest.approx(
            [seeds.min(), seeds.max(), seeds.mean(), seeds.std(ddof=1)]
        )


def test_single_sources_are_rows_of_one_method(add_pacs, runs):
    targets = {source: [name for name in PACS if name != source] for source in PACS}
    means = {source: add_pacs(targets[source], changes={"data.source_domains": source}).mean() for source in PACS}
    averages = tables(runs)["single_source"].data.query("domain == 'Average'")
    assert set(averages["variant"]) == {"insure"}
    assert dict(zip(averages["source"], averages["mean"], strict=True)) == pytest.approx(means)


def test_dfcs_detectors_are_compared_with_the_strongest_baseline(add_run, runs):
    levels = {"colon": {"knn": 10, "vim": 30}, "mine": {"knn": 70, "vim": 20}}
    ours = {"layered_fused": (9, 9), "fused": (1, 1), "df_fused": (1, 1)}  # no one of these is a baseline
    folders = {
        dataset: [
            add_run(dataset, seed=seed, fpr=ours | {name: (50, far) for name, far in own.items()} | lucky)
            for seed, lucky in enumerate([{"msp": (1, 1)}, {}, {}])  # nor is one that a single seed has
        ]
        for dataset, own in levels.items()
    }
    fpr = {name: np.array([far_fpr(group, name) for group in folders.values()]) for name in ("knn", "vim")}
    own = np.array([far_fpr(group, "layered_fused") for group in folders.values()])  # (datasets, seeds)
    table, where = tables(runs)["strongest_baseline"], {"detector": "layered_fused", "ood_kind": "out_of_domain"}
    assert_paired(cell(table, dataset="colon", baseline="knn", **where), own[0], fpr["knn"][0])
    assert_paired(cell(table, dataset="mine", baseline="vim", **where), own[1], fpr["vim"][1])
    assert_paired(cell(table, dataset=ALL, baseline="vim", **where), own.mean(0), fpr["vim"].mean(0))
    assert_paired(cell(table, dataset=ALL_EACH_OWN, **where), own.mean(0), (fpr["knn"][0] + fpr["vim"][1]) / 2)


def test_a_users_detector_is_compared_behind_the_filter_too_and_never_with_itself(add_run, runs):
    fpr = {"knn": (60, 30), "own": (20, 9), "df_own": (20, 2)}
    for seed in range(2):
        add_run(seed=seed, fpr=fpr, config={"ood": {"custom": {"own": {"class_path": "mine.Own"}}}})
    compared = tables(runs)["strongest_baseline"].data
    assert set(zip(compared["detector"], compared["baseline"], strict=True)) == {("own", "knn"), ("df_own", "knn")}


@pytest.mark.slow
def test_every_method_is_paired_with_the_baseline_on_the_seeds_that_tested_the_same_images(add_run, runs):
    methods, datasets = ("ce_resnet", "tgt", "mine"), ("colon", "eurosat")
    folders = {m: [[add_run(name, m, seed) for seed in range(3)] for name in datasets] for m in methods}
    fpr = {method: np.array([far_fpr(seeds, "knn") for seeds in groups]) for method, groups in folders.items()}
    add_run("colon", "mine", 3)
    add_run("colon", "ce_resnet", 3, splits_fingerprint="other")  # so these two are no pair
    add_run("colon", "supcon", 0, ood_fingerprint="other")
    add_run("colon", "lone", 9)
    far = {"detector": "knn", "ood_kind": "out_of_domain", "metric": "fpr95"}
    study = load_study([runs])
    for baseline, method in [("mine", "ce_resnet"), (None, "tgt"), (None, "mine")]:
        table, theirs = comparison(study, baseline), fpr[baseline or "ce_resnet"]
        assert_paired(cell(table, dataset="colon", variant=method, **far), fpr[method][0], theirs[0])
        assert_paired(cell(table, dataset=ALL, variant=method, **far), fpr[method].mean(0), theirs.mean(0))
    accuracy = {m: np.array([pd.read_csv(run / "accuracy.csv").accuracy[1] for run in folders[m][0]]) for m in methods}
    assert_paired(
        cell(table, dataset="colon", variant="mine", metric="accuracy"), accuracy["mine"], accuracy["ce_resnet"]
    )
    assert set(table.data.query("variant == 'supcon'")["ood_kind"]) == {"", "in_domain"}
    assert "the seed and the splits of lone" in to_markdown(table)
    with pytest.raises(DfcError, match="Did you mean mine"):
        comparison(study, "mien")


def test_the_variant_that_validates_best_is_marked_whatever_it_tests_at(add_run, runs):
    for rate, seeds in {0.1: [(80, 99), (82, 99), (99, 99)], 0.01: [(83, 70), (81, 70)]}.items():
        for seed, figures in enumerate(seeds):  # the third has no partner, and so does not count
            path = add_run(seed=seed, config={"model": {"lr": rate}}) / "accuracy.csv"
            pd.read_csv(path).assign(accuracy=figures).to_csv(path, index=False)
    add_run(method="supcon")
    found = tables(runs)
    for name in ("accuracy", "comparison"):
        assert set(found[name].data.query("chosen")["variant"]) == {"ce_resnet (lr=0.01)"}
        assert "70.0†" in to_markdown(found[name]) and "† marks" in to_markdown(found[name])


@pytest.mark.slow
def test_the_teachers_published_means_stand_only_beside_their_own_datasets(add_run, runs):
    for datasets, quoted in [(TEACHER_DATASETS[:6], np.nan), (TEACHER_DATASETS[6:], 15.65)]:
        for name in datasets:
            add_run(name, "tgt", fpr={"vim": (60, 20)})
        row = cell(tables(runs)["summary_with_rock"], ood_kind="out_of_domain", metric="fpr95")
        assert row["published"] == pytest.approx(quoted, nan_ok=True)
