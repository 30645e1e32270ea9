"""The tables about the networks themselves: accuracy, accuracy on unseen domains, and domain information."""

from functools import partial

import numpy as np
import pandas as pd

from dfc.experiments import published
from dfc.experiments.labels import AVERAGE
from dfc.experiments.statistics import across_seeds, pooled
from dfc.experiments.study import KEYS
from dfc.experiments.table import Cell, Row, Table, mean_cell

GENERALISATION = (
    "Accuracy on the target domain in percent, at the checkpoint chosen on the sources' validation images. As in "
    "DomainBed, ± is the population standard deviation across seeds over √n."
)


def model_tables(accuracy: pd.DataFrame, collapse: pd.DataFrame) -> list[Table]:
    """Those that the runs have rows for."""
    rows = accuracy.rename(columns={"accuracy": "value"}).dropna(subset="value")
    plain, multi = rows[rows["target_domain"] == ""], rows[rows["target_domain"] != ""]
    tables = [_collapse(collapse), _accuracy(plain), *(_generalisation(multi) if len(multi) else [])]
    return [table for table in tables if not table.data.empty]


def _accuracy(rows: pd.DataFrame) -> Table:
    names = rows["dataset"].where(rows["domain"] == rows["dataset"], rows["dataset"] + " → " + rows["domain"])
    data = across_seeds(rows.assign(dataset=names), ["dataset", "method", "split"])
    caption = "On the known classes. Mean ± standard deviation across seeds, in percent."
    return Table("accuracy", "Accuracy", caption, data, ["dataset"], ["method", "split"])


def _generalisation(rows: pd.DataFrame) -> list[Table]:
    sources = rows[rows["split"] == "val"].groupby(KEYS)["domain"].agg(frozenset).rename("sources")
    rows = rows.join(sources, on=KEYS, how="inner").reset_index(drop=True)
    targets = rows[[domain not in seen for domain, seen in zip(rows["domain"], rows["sources"], strict=True)]]
    targets = targets.assign(source=targets["sources"].map(lambda seen: ", ".join(sorted(seen))))
    # Leaving one domain out is DomainBed's protocol; any other choice of sources is compared only with itself.
    counts = [
        known[known["domain"] != AVERAGE].groupby("dataset")["domain"].nunique()
        for known in (rows, published.domainbed())
    ]
    domains = pd.concat(counts).groupby("dataset").max()
    one_out = targets["sources"].map(len) == targets["dataset"].map(domains) - 1
    keys = ["dataset", "method", "recipe"]
    left_out = _with_average(targets[one_out], keys)
    partial_average = left_out["domains"] < left_out["dataset"].map(domains)
    left_out = left_out[(left_out["domain"] != AVERAGE) | ~partial_average].merge(published.domainbed(), how="left")
    cell = partial(mean_cell, spread="se")
    caption = (
        f"{GENERALISATION} The average appears once every domain has been the target. Published: ERM from DomainBed, "
        "after its hyperparameter search; SMA from Ensemble of Averages; INSURE second-hand, from one seed."
    )
    several = _with_average(targets[~one_out], [*keys, "source"])
    return [
        Table("domainbed", "Unseen domains", caption, left_out, ["method"], ["domain"], ["dataset"], cell),
        Table(
            "single_source",
            "Fewer source domains",
            GENERALISATION,
            several,
            ["method", "source"],
            ["domain"],
            ["dataset"],
            cell,
        ),
    ]


def _with_average(rows: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    average = pooled(rows, keys, "domain")
    average = average.assign(domain=AVERAGE, domains=average["members"].map(len)).drop(columns="members")
    data = pd.concat([across_seeds(rows, [*keys, "domain"]).assign(domains=1), average], ignore_index=True)
    return data.assign(se=data["sd"] * np.sqrt(data["n"] - 1) / data["n"])


def _collapse(rows: pd.DataFrame) -> Table:
    keys = ["dataset", "method", "reader", "features"]
    rows = rows.assign(dataset=rows["task"], value=rows["bits"]).dropna(subset="value")
    data = across_seeds(rows, keys).join(rows.groupby(keys)["error"].mean(), on=keys)

    def cell(row: Row) -> Cell:
        return mean_cell(row | {"note": f"error {row['error']:.1f}%"}, digits=2)

    caption = (
        "Fano lower bound on what the features say about the domain, in bits out of 1, with the balanced error behind "
        "it. Mean ± standard deviation across seeds. A high bound proves that the information is there; a low one "
        "does not prove that it is gone."
    )
    return Table("collapse", "Domain information", caption, data, ["dataset"], ["reader", "features"], ["method"], cell)
