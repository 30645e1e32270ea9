"""The tables about the networks themselves: accuracy, accuracy on unseen domains, and domain information."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from dfc.experiments.report import published
from dfc.experiments.report.labels import AVERAGE, CHANGE
from dfc.experiments.report.statistics import across_seeds, paired_change, pooled, shared_seeds
from dfc.experiments.report.study import KEYS, Study
from dfc.experiments.report.table import PAIRED, Cell, Row, Table, change_cell, figure_cell, mean_cell

GENERALISATION = "Accuracy ↑ on the target domain in percent, ± DomainBed's standard error across seeds."
SAME_TEST = ["dataset", "seed", "held_out_classes", "data_fingerprint", "splits_fingerprint"]  # what a pair shares
_SAME_TARGET = [*SAME_TEST, "target_domain", "domain"]
_GROUP = ["dataset", "variant", "method"]


@dataclass(frozen=True)
class Ablation:
    """A table of the variants that change some settings, each against the run that leaves them alone."""

    name: str  # of its grid in configs/sweep too
    title: str
    keys: tuple[str, ...]
    caption: str


_TERMS = ("domain", "bottleneck", "class_sufficiency", "domain_sufficiency", "purification", "sparsity")
ABLATIONS = (
    Ablation(
        "mask_kinds",
        "Mask kinds",
        ("model.training_mask", "model.inference_mask"),
        "INSURE's Table V. A mask is hard unless the row says soft.",
    ),
    Ablation(
        "purification",
        "Purification",
        ("model.purification_head",),
        "INSURE's Table X: purification through the class head, or through the domain head.",
    ),
    Ablation(
        "loss_terms",
        "Loss terms",
        tuple(f"model.{term}_weight" for term in _TERMS),
        "The terms of INSURE's loss. A weight of 0 drops a term.",
    ),
)


def model_tables(study: Study) -> list[Table]:
    """Some may have no rows."""
    chosen = study.is_chosen(study.accuracy["task"], study.accuracy["variant"])
    plain, unseen = _by_protocol(study.accuracy.assign(chosen=chosen))
    tables = [_collapse(study.collapse), _effective_rank(study.collapse), _accuracy(plain)]
    if len(unseen):
        one_out = unseen[unseen["is_one_out"]]
        tables += [_domainbed(one_out), _seed_spread(one_out), _single_source(unseen[~unseen["is_one_out"]])]
        tables += [_ablation(ablation, one_out) for ablation in ABLATIONS if _is_ablated(one_out, ablation.keys).any()]
    return [*tables, _test_sets(study)]


def accuracies_on_test(accuracy: pd.DataFrame) -> pd.DataFrame:
    """The `value` on each run's test images, or on each of its target domains, which are the dataset's `member`s."""
    plain, unseen = _by_protocol(accuracy.assign(source_dataset=accuracy["dataset"]))
    fewer = unseen["dataset"].where(unseen["is_one_out"], unseen["dataset"] + " (fewer sources)")
    rows = pd.concat([plain[plain["split"] == "test"], unseen.assign(dataset=fewer)], ignore_index=True)
    return rows.assign(member=rows["target_domain"] + "/" + rows["domain"])


def _by_protocol(accuracy: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    rows = accuracy.rename(columns={"accuracy": "value"}).dropna(subset="value")
    return rows[rows["target_domain"] == ""], _unseen(rows[rows["target_domain"] != ""])


def _test_sets(study: Study) -> Table:
    known = study.accuracy.query("split == 'test'").rename(columns={"n": "images"})
    known["ood_set"] = known["domain"].where(known["domain"] != known["dataset"], "")
    rows = pd.concat([known, study.results.rename(columns={"n_ood": "images"})]).dropna(subset="images")
    sizes = rows.assign(dataset=rows["task"]).groupby(["dataset", "ood_set"])
    data = sizes.agg(fewest=("images", "min"), most=("images", "max"), n=("seed", "nunique")).reset_index()

    def cell(row: Row) -> Cell:
        return Cell("–".join(dict.fromkeys(f"{row[end]:,.0f}" for end in ("fewest", "most"))))

    caption = "The images of each test set; a range if runs differ."
    return Table("test_sets", "Test sets", caption, data, ["dataset", "ood_set"], [], parts={"Images": cell})


def _accuracy(rows: pd.DataFrame) -> Table:
    names = rows["dataset"].where(rows["domain"] == rows["dataset"], rows["dataset"] + " → " + rows["domain"])
    data = across_seeds(rows.assign(dataset=names), ["dataset", "variant", "split", "chosen"])
    data = data[[*data.columns.drop("chosen"), "chosen"]]
    caption = "On the known classes. Mean ± standard deviation across seeds, in percent."
    return Table("accuracy", "Accuracy ↑", caption, data, ["dataset"], ["variant", "split"])


def _unseen(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows of target domains, with their `source`, the dataset's count of domains, and `is_one_out`."""
    sources = rows[rows["split"] == "val"].groupby(KEYS)["domain"].agg(frozenset).rename("sources")
    if sources.empty:
        return rows[:0].assign(is_one_out=False)
    rows = rows.join(sources, on=KEYS, how="inner").reset_index(drop=True)
    targets = rows[[domain not in seen for domain, seen in zip(rows["domain"], rows["sources"], strict=True)]]
    counts = [
        known[known["domain"] != AVERAGE].groupby("dataset")["domain"].nunique()
        for known in (rows, published.domainbed())
    ]
    domains = targets["dataset"].map(pd.concat(counts).groupby("dataset").max())
    return targets.assign(
        source=targets["sources"].map(lambda seen: ", ".join(sorted(seen))),
        all_domains=domains,
        # Leaving one domain out is DomainBed's protocol; any other choice of sources is compared only with itself.
        is_one_out=targets["sources"].map(len) == domains - 1,
    )


def _by_target(rows: pd.DataFrame) -> pd.DataFrame:
    """Each target's mean, and their average once every domain has been the target."""
    data = _with_average(rows, _GROUP)
    is_partial = data["domains"] < data["dataset"].map(rows.groupby("dataset")["all_domains"].first())
    return data[(data["domain"] != AVERAGE) | ~is_partial]


def _with_average(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    average = pooled(rows, keys, "domain")
    average = average.assign(domain=AVERAGE, domains=average["members"].map(len)).drop(columns="members")
    data = pd.concat([across_seeds(rows, [*keys, "domain"]).assign(domains=1), average], ignore_index=True)
    data["se"] = data["sd"] * np.sqrt(data["n"] - 1) / data["n"]
    return data.join(rows.groupby([*keys, "domain"])["chosen"].all(), on=[*keys, "domain"])


def _is_ablated(rows: pd.DataFrame, keys: tuple[str, ...]) -> pd.Series:
    return rows["definition"].map(lambda definition: definition.without(keys) != definition).astype("bool")


def _domainbed(rows: pd.DataFrame) -> Table:
    data = _by_target(rows).merge(published.domainbed(), how="left")
    ablated = rows["variant"][_is_ablated(rows, tuple(key for ablation in ABLATIONS for key in ablation.keys))]
    data.loc[data["variant"].isin(ablated), ["published", "published_source"]] = None  # those are of the whole method
    source = "; ".join(data["published_source"].dropna().unique()) + "."
    layout, cell = (["variant"], ["domain"], ["dataset"]), partial(mean_cell, spread="se")
    return Table("domainbed", "Unseen domains", GENERALISATION, data, *layout, cell, source=source)


def _single_source(rows: pd.DataFrame) -> Table:
    data = _with_average(rows, [*_GROUP, "source"])
    caption = f"A row is the source, and a column the target. {GENERALISATION}"
    cell = partial(mean_cell, spread="se")
    title = "Fewer source domains"
    return Table("single_source", title, caption, data, ["variant", "source"], ["domain"], ["dataset"], cell)


def _seed_spread(rows: pd.DataFrame) -> Table:
    has_every_target = rows.groupby(_GROUP)["domain"].transform("nunique") == rows["all_domains"]
    averages = shared_seeds(rows[has_every_target], _GROUP, "domain").assign(domain=AVERAGE)
    seeds = pd.concat([rows, averages]).groupby([*_GROUP, "domain"])["value"]
    data = seeds.agg(mean="mean", sd="std", n="count", min="min", max="max").reset_index()
    caption = "Accuracy ↑ on the target domain in percent. The deviation is the sample standard deviation."
    names = {"Least": "min", "Most": "max", "Mean": "mean", "Deviation": "sd"}
    parts = {name: figure_cell(column) for name, column in names.items()}
    data, title = data[data["n"] > 1], "Spread over seeds"
    return Table("seed_spread", title, caption, data, ["domain"], [], ["dataset", "variant"], parts=parts)


def _ablation(ablation: Ablation, rows: pd.DataFrame) -> Table:
    names = {"definition": "plain", "variant": "baseline", "value": "baseline_value"}
    plain = rows["definition"].map(lambda definition: definition.without(ablation.keys))
    pairs = rows.assign(plain=plain).merge(rows[[*_SAME_TARGET, *names]].rename(columns=names))
    pairs = pairs[pairs["variant"] != pairs["baseline"]]
    # A baseline's other seeds are left out, or its row and a variant's would not differ by the printed change.
    partners = pairs[[*_SAME_TARGET, "baseline"]].drop_duplicates().rename(columns={"baseline": "variant"})
    shown = pd.concat([rows[_is_ablated(rows, ablation.keys)], rows.merge(partners)], ignore_index=True)
    changes = paired_change(pairs, [*_GROUP, "baseline"], "domain").rename(columns={"members": "domains"})
    data = pd.concat([_by_target(shown), changes.assign(domain=CHANGE)], ignore_index=True)

    def cell(row: Row) -> Cell:
        if row["domain"] != CHANGE:
            return mean_cell(row, spread="se")
        change, targets = change_cell(row), f"{row['domains']} target{'s' * (row['domains'] != 1)}"
        return replace(change, note=", ".join(filter(None, [change.note, targets])))

    caption = f"{ablation.caption} {GENERALISATION} A change is from the plain row, over the targets of both. {PAIRED}"
    return Table(ablation.name, ablation.title, caption, data, ["variant"], ["domain"], ["dataset"], cell)


def _collapse(rows: pd.DataFrame) -> Table:
    keys = ["dataset", "variant", "reader", "features"]
    rows = rows.assign(dataset=rows["task"], value=rows["bits"]).dropna(subset="value")
    data = across_seeds(rows, keys).join(rows.groupby(keys)["error"].mean(), on=keys)

    def cell(row: Row) -> Cell:
        return mean_cell(row | {"note": f"error {row['error']:.1f}%"}, digits=2)

    caption = (
        "A lower bound on what the features say about the domain, in bits out of 1, from the balanced error of a KNN "
        "detector or a linear probe. A low bound does not prove that the information is gone. Mean ± standard "
        "deviation across seeds."
    )
    return Table(
        "collapse", "Domain information", caption, data, ["dataset"], ["reader", "features"], ["variant"], cell
    )


def _effective_rank(rows: pd.DataFrame) -> Table:
    keys = ["dataset", "variant", "features"]
    rows = rows.assign(dataset=rows["task"], value=rows["effective_rank"]).dropna(subset="value")
    data = across_seeds(rows.drop_duplicates([*keys, "seed"]), keys)  # both readers' rows hold it
    caption = (
        "How many directions the features spread over. A rank near the number of classes is a sign of collapse. "
        "Mean ± standard deviation across seeds."
    )
    return Table("effective_rank", "Effective rank", caption, data, ["dataset"], ["features"], ["variant"])
