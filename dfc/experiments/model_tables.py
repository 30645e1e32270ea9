"""The tables about the networks themselves: accuracy, accuracy on unseen domains, and domain information."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from dfc.experiments import published
from dfc.experiments.gain_tables import SAME_TEST, in_place_of, pair_methods, with_overall
from dfc.experiments.labels import AVERAGE, CHANGE, label
from dfc.experiments.statistics import across_seeds, paired_change, pooled, shared_seeds
from dfc.experiments.study import KEYS
from dfc.experiments.table import PAIRED, Cell, Row, Table, change_cell, figure_cell, mean_cell

GENERALISATION = (
    "Accuracy on the target domain in percent, at the checkpoint chosen on the sources' validation images. As in "
    "DomainBed, ± is the population standard deviation across seeds over √n."
)
_SAME_TARGET = [*SAME_TEST, "target_domain", "domain"]
_BUILDS_ON = (("tgt", "ce_resnet"), ("insure", "erm_sma"), ("insure", "erm"), ("erm_sma", "erm"))
_GROUP = ["dataset", "method", "recipe"]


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
        "INSURE's Table V. A mask is hard unless the row says soft. The paper finds the hard mask better in training, "
        "and the two about equal at inference.",
    ),
    Ablation(
        "purification",
        "Purification",
        ("model.purification_head",),
        "INSURE's Table X. Through the class head, z* keeps class information that is particular to a domain; through "
        "the domain head it loses it. The paper finds the class head better.",
    ),
    Ablation(
        "loss_terms",
        "Loss terms",
        tuple(f"model.{term}_weight" for term in _TERMS),
        "The terms of INSURE's loss. A weight of 0 drops a term.",
    ),
)


def model_tables(accuracy: pd.DataFrame, collapse: pd.DataFrame) -> list[Table]:
    """Those that the runs have rows for."""
    rows = accuracy.rename(columns={"accuracy": "value"}).dropna(subset="value")
    plain, unseen = rows[rows["target_domain"] == ""], _unseen(rows[rows["target_domain"] != ""])
    tables = [_collapse(collapse), _effective_rank(collapse), _accuracy(plain)]
    if len(unseen):
        one_out = unseen[unseen["is_one_out"]]
        tables += [_domainbed(one_out), _seed_spread(one_out), _single_source(unseen[~unseen["is_one_out"]])]
        tables += [_ablation(ablation, one_out) for ablation in ABLATIONS if _is_ablated(one_out, ablation.keys).any()]
    if rows["method"].nunique() > 1:
        tables.append(_accuracy_gain(plain[plain["split"] == "test"], unseen))
    return [table for table in tables if not table.data.empty]


def _accuracy(rows: pd.DataFrame) -> Table:
    names = rows["dataset"].where(rows["domain"] == rows["dataset"], rows["dataset"] + " → " + rows["domain"])
    data = across_seeds(rows.assign(dataset=names), ["dataset", "method", "split"])
    caption = "On the known classes. Mean ± standard deviation across seeds, in percent."
    return Table("accuracy", "Accuracy", caption, data, ["dataset"], ["method", "split"])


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
    return data.assign(se=data["sd"] * np.sqrt(data["n"] - 1) / data["n"])


def _is_ablated(rows: pd.DataFrame, keys: tuple[str, ...]) -> pd.Series:
    return rows["variant"].map(lambda variant: variant.without(keys) != variant).astype("bool")


def _domainbed(rows: pd.DataFrame) -> Table:
    data = _by_target(rows).merge(published.domainbed(), how="left")
    ablated = rows["method"][_is_ablated(rows, tuple(key for ablation in ABLATIONS for key in ablation.keys))]
    data.loc[data["method"].isin(ablated), ["published", "published_source"]] = None  # those are of the whole method
    caption = (
        f"{GENERALISATION} The average appears once every domain has been the target. Published: ERM from DomainBed, "
        "after its hyperparameter search; SMA from Ensemble of Averages; INSURE second-hand, from one seed."
    )
    cell = partial(mean_cell, spread="se")
    return Table("domainbed", "Unseen domains", caption, data, ["method"], ["domain"], ["dataset"], cell)


def _single_source(rows: pd.DataFrame) -> Table:
    data = _with_average(rows, [*_GROUP, "source"])
    caption = f"With one source, INSURE's Table IX. A row is the source, and a column the target. {GENERALISATION}"
    cell = partial(mean_cell, spread="se")
    title = "Fewer source domains"
    return Table("single_source", title, caption, data, ["method", "source"], ["domain"], ["dataset"], cell)


def _seed_spread(rows: pd.DataFrame) -> Table:
    has_every_target = rows.groupby(_GROUP)["domain"].transform("nunique") == rows["all_domains"]
    averages = shared_seeds(rows[has_every_target], _GROUP, "domain").assign(domain=AVERAGE)
    seeds = pd.concat([rows, averages]).groupby([*_GROUP, "domain"])["value"]
    data = seeds.agg(mean="mean", sd="std", n="count", min="min", max="max").reset_index()
    caption = (
        "INSURE's Tables VII and VIII: how accuracy on the target domain, in percent, varies with the seed. The "
        "deviation is the sample standard deviation. The average is taken for each seed that has every target."
    )
    names = {"Least": "min", "Most": "max", "Mean": "mean", "Deviation": "sd"}
    parts = {name: figure_cell(column) for name, column in names.items()}
    data, title = data[data["n"] > 1], "Spread over seeds"
    return Table("seed_spread", title, caption, data, ["domain"], [], ["dataset", "method"], parts=parts)


def _ablation(ablation: Ablation, rows: pd.DataFrame) -> Table:
    pairs = pair_methods(rows, _SAME_TARGET, lambda variant: variant.without(ablation.keys))
    # A baseline's other seeds are left out, or its row and a variant's would not differ by the printed change.
    partners = pairs[[*_SAME_TARGET, "baseline"]].drop_duplicates().rename(columns={"baseline": "method"})
    shown = pd.concat([rows[_is_ablated(rows, ablation.keys)], rows.merge(partners)], ignore_index=True)
    changes = paired_change(pairs, [*_GROUP, "baseline"], "domain").rename(columns={"members": "domains"})
    data = pd.concat([_by_target(shown), changes.assign(domain=CHANGE)], ignore_index=True)

    def cell(row: Row) -> Cell:
        if row["domain"] != CHANGE:
            return mean_cell(row, spread="se")
        change, targets = change_cell(row), f"{row['domains']} target{'s' * (row['domains'] != 1)}"
        return replace(change, note=", ".join(filter(None, [change.note, targets])))

    caption = (
        f"{ablation.caption} {GENERALISATION} The change is from the row that leaves these settings alone, over the "
        f"targets that both have. {PAIRED}"
    )
    return Table(ablation.name, ablation.title, caption, data, ["method"], ["domain"], ["dataset"], cell)


def _accuracy_gain(plain: pd.DataFrame, unseen: pd.DataFrame) -> Table:
    fewer = unseen["dataset"].where(unseen["is_one_out"], unseen["dataset"] + " (fewer sources)")
    rows = pd.concat([plain, unseen.assign(dataset=fewer)], ignore_index=True)
    baselines = [*(in_place_of(*pair) for pair in _BUILDS_ON), lambda variant: replace(variant, changes=())]
    pairs = pd.concat([pair_methods(rows, _SAME_TARGET, baseline_of) for baseline_of in baselines], ignore_index=True)
    pairs["tested"] = pairs["target_domain"] + "/" + pairs["domain"]
    keys = ["method", "baseline"]
    overall = with_overall(pairs[pairs["target_domain"] == ""], keys)
    data = pd.concat([paired_change(pairs, ["dataset", *keys], "tested"), overall], ignore_index=True)
    data["comparison"] = [
        " against ".join(label("method", name) for name in pair) for pair in data[keys].itertuples(index=False)
    ]
    caption = (
        "Test accuracy in percent of a method against the one that it builds on, and of a variant against its plain "
        "method, each with its own settings. With several domains it is the mean over the targets that both have. "
        f"{PAIRED} Positive favours the first."
    )
    parts = {"First": figure_cell("own_mean"), "Second": figure_cell("baseline_mean"), "Change": change_cell}
    return Table("accuracy_gain", "Gains in accuracy", caption, data, ["comparison", "dataset"], [], parts=parts)


def _collapse(rows: pd.DataFrame) -> Table:
    keys = ["dataset", "method", "reader", "features"]
    rows = rows.assign(dataset=rows["task"], value=rows["bits"]).dropna(subset="value")
    data = across_seeds(rows, keys).join(rows.groupby(keys)["error"].mean(), on=keys)

    def cell(row: Row) -> Cell:
        return mean_cell(row | {"note": f"error {row['error']:.1f}%"}, digits=2)

    caption = (
        "Fano lower bound on what the features say about the domain, in bits out of 1. It is taken at the 95% upper "
        "limit of the balanced error beside it, so few images give a low bound. The detector is label-free KNN and the "
        "probe is logistic regression. Untrained is the classifier before its first update, which is read only if "
        "curves are on. Mean ± standard deviation across seeds. A high bound proves that the information is there; a "
        "low one does not prove that it is gone."
    )
    return Table("collapse", "Domain information", caption, data, ["dataset"], ["reader", "features"], ["method"], cell)


def _effective_rank(rows: pd.DataFrame) -> Table:
    keys = ["dataset", "method", "features"]
    rows = rows.assign(dataset=rows["task"], value=rows["effective_rank"]).dropna(subset="value")
    data = across_seeds(rows.drop_duplicates([*keys, "seed"]), keys)  # both readers' rows hold it
    caption = (
        "How many directions the features spread over: the exponential of the entropy of their covariance's "
        "eigenvalues. A rank near the number of classes is a sign of collapse. Mean ± standard deviation across seeds."
    )
    return Table("effective_rank", "Effective rank", caption, data, ["dataset"], ["features"], ["method"])
