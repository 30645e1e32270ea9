"""Variants' names, ablations and paired comparisons, against NumPy and SciPy on the runs' own files."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from dfc.configs import flatten
from dfc.experiments.formats import to_markdown
from dfc.experiments.grid import Grid
from dfc.experiments.labels import ALL, ALL_EACH_OWN, EIGHT, TEACHER_DATASETS
from dfc.experiments.model_tables import ABLATIONS
from dfc.experiments.study import load_study
from tests.experiments.test_tables import PACS, cell, far_fpr, tables

INSURE = {
    "model.class_path": "dfc.models.InsureModule",
    **{"model.training_mask": "hard", "model.inference_mask": "hard", "model.purification_head": "class"},
    **{"model.domain_weight": 1.0, "model.bottleneck_weight": 1e-7, "model.purification_weight": 1.0},
    **{"model.class_sufficiency_weight": 9.0, "model.domain_sufficiency_weight": 9.0, "model.sparsity_weight": 1.0},
    **{"data.source_domains": None, "data.target_domain": None},
}


@pytest.fixture
def add_pacs(add_run):
    """Returns the accuracy on each target."""

    def add(targets, seed=0, changes=None, method="insure", **record):
        changes = changes or {}
        about = {"sets": (), "targets": targets, "sources": [name for name in PACS if name not in targets]}
        about |= {"settings": repr(changes), "data_fingerprint": "pacs", "held_out_classes": []}
        folder = add_run("pacs", method, seed, config=INSURE | changes, **about | record)
        return pd.read_csv(folder / "accuracy.csv").set_index("domain").accuracy[targets].to_numpy()

    return add


def names(runs):
    return list(load_study([runs]).runs.sort_values("run")["method"])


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
        add_run(dataset, settings=str(length), config={"trainer": {"max_epochs": length}})
    assert names(runs) == ["ce_resnet" + (f" (max_epochs={length})" if length else "") for length in suffixes]


def test_what_one_methods_name_says_anothers_does_too_so_like_is_paired_with_like(add_run, runs):
    for method, length in [("ce_resnet", 300), ("ce_resnet", 510), ("tgt", 510), ("supcon", 510)]:
        add_run(method=method, settings=str(length), config={"trainer": {"max_epochs": length}})
    assert names(runs) == ["ce_resnet", "ce_resnet (max_epochs=510)", "tgt (max_epochs=510)", "supcon"]  # its recipe
    assert set(tables(runs)["teacher"].data["baseline"].dropna()) == {"ce_resnet (max_epochs=510)"}


def test_runs_that_no_name_tells_apart_are_still_never_averaged(add_run, runs):
    for number, folder in enumerate("ab"):
        add_run(settings=str(number), config={"model": {"weights": f"/{folder}/{'long/' * 9}w.pt"}})
    for number in range(2, 5):
        add_run("colon", settings=str(number))
    found = names(runs)
    assert len(set(found)) == 5 and found[2:] == ["ce_resnet", "ce_resnet (other data)", "ce_resnet (other data 2)"]
    assert "/b/long" in " ".join(load_study([runs]).notes)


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


def test_an_ablation_the_spread_and_the_gains(add_pacs, runs):
    def sweep(**options):
        return np.array([[add_pacs([name], seed, **options)[0] for name in PACS] for seed in range(3)])

    plain, ablated = sweep(), sweep(changes={"model.purification_head": "domain"})
    averaged = sweep(method="erm_sma", settings="sma")
    add_pacs(["sketch"], 3, {"model.purification_head": "domain"})  # it has no partner
    extra = add_pacs(["photo"], 4)  # nor has this
    found, name = tables(runs), "insure (purification_head=domain)"
    assert_paired(cell(found["purification"], domain="Change"), ablated.mean(1), plain.mean(1))
    assert_paired(cell(found["accuracy_gain"], method=name), ablated.mean(1), plain.mean(1))
    assert_paired(cell(found["accuracy_gain"], method="insure", baseline="erm_sma"), plain.mean(1), averaged.mean(1))
    assert cell(found["purification"], method="insure", domain="Average")["mean"] == pytest.approx(plain.mean())
    assert cell(found["domainbed"], method="insure", domain="Average")["published"] == 89.3
    assert np.isnan(cell(found["domainbed"], method=name, domain="Average")["published"])
    for domain, seeds in {"photo": np.append(plain[:, 2], extra), "Average": plain.mean(1)}.items():
        row = cell(found["seed_spread"], method="insure", domain=domain)
        assert [row[key] for key in ("min", "max", "mean", "sd")] == pytest.approx(
            [seeds.min(), seeds.max(), seeds.mean(), seeds.std(ddof=1)]
        )


def test_single_sources_are_rows_of_one_method(add_pacs, runs):
    targets = {source: [name for name in PACS if name != source] for source in PACS}
    means = {source: add_pacs(targets[source], changes={"data.source_domains": source}).mean() for source in PACS}
    averages = tables(runs)["single_source"].data.query("domain == 'Average'")
    assert set(averages["method"]) == {"insure"}
    assert dict(zip(averages["source"], averages["mean"], strict=True)) == pytest.approx(means)


def test_ours_against_the_strongest_baseline(add_run, runs):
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


def test_the_teachers_published_means_stand_only_beside_their_own_datasets(add_run, runs):
    def add(datasets):
        return {
            method: np.array(
                [far_fpr([add_run(name, method, seed, fpr=fpr) for seed in range(2)], "vim") for name in datasets]
            )
            for method in ("tgt", "ce_resnet")
        }

    fpr, far = {"vim": (60, 20)}, {"detector": "vim", "ood_kind": "out_of_domain"}
    few = add(TEACHER_DATASETS[:2])
    add_run("colon", "tgt", 2, fpr=fpr)
    add_run("colon", "ce_resnet", 2, fpr=fpr, held_out_classes=["another"])  # so these two are no pair
    table = tables(runs)["teacher"]
    assert_paired(cell(table, dataset="colon", **far), few["tgt"][0], few["ce_resnet"][0])
    assert np.isnan(cell(table, dataset=ALL, **far)["published"])
    assert cell(table, dataset="eurosat", ood_kind="in_domain")["published"] == 27.8
    assert "not run" in to_markdown(table) and "| KNN | – (22.7) | – (35.0) | – |" in to_markdown(table)

    rest = add(TEACHER_DATASETS[2:])
    row = cell(tables(runs)["teacher"], dataset=EIGHT, **far)
    assert_paired(row, *(np.concatenate([few[method], rest[method]]).mean(0) for method in few))
    assert (row["published"], row["baseline_published"]) == (15.65, 26.43)
