"""What the final evaluation found, as files and as the paper's table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dfc.csv_cells import from_cell
from dfc.evaluation import meter
from dfc.ood.results import summarise
from dfc.outputs import csv_text
from dfc.runs.folder import RESULTS, RunFolder
from dfc.runs.record import KEYS

_KINDS = {"in_domain": "in-domain", "out_of_domain": "out-of-domain"}


@dataclass
class Outcome:
    """A run's tables, each named as its file is."""

    accuracy: pd.DataFrame
    per_class: pd.DataFrame | None = None
    results: pd.DataFrame | None = None
    held_out: pd.DataFrame | None = None
    scores: pd.DataFrame | None = None
    collapse: pd.DataFrame | None = None
    details: dict[str, Any] = field(default_factory=dict)  # fields of the run's record
    guard_card: list[str] = field(default_factory=list)  # of a guard that was fitted with it

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """The tables of a run, as `files` gave them."""
        text = dict.fromkeys(["domain", "label", "detector", "ood_set", "features"], from_cell)
        files = {name: file for name in RESULTS if (file := folder.checked_result(name))}
        scores = pd.read_parquet(files.pop("scores")) if "scores" in files else None
        tables = {name: pd.read_csv(file, converters=text).drop(columns=[*KEYS]) for name, file in files.items()}
        return cls(**tables, scores=scores)

    def metrics(self) -> dict[str, float]:
        """On a multi-source dataset, `test/accuracy` is the mean over the target domains."""
        tested = self.accuracy[self.accuracy["split"] == "test"]
        targets = tested[~tested["domain"].isin(self.accuracy.loc[self.accuracy["split"] == "val", "domain"])]
        metrics = {"test/accuracy": float((targets if len(targets) else tested)["accuracy"].mean())}
        if self.results is not None:
            metrics |= {f"test_ood/{key}": value for key, value in summarise(self.results).items()}
        metrics |= {f"test_{key}": value for key, value in meter.metrics_of(self.collapse).items()}
        return metrics

    def files(self, keys: Mapping[str, Any]) -> dict[str, bytes]:
        """The tables' contents by name, with the run's `keys` as the first columns of each CSV."""
        contents = {}
        for name in ("accuracy", "per_class", "results", "held_out", "collapse"):
            if (table := getattr(self, name)) is not None:
                contents[name] = csv_text(table.assign(**keys)[[*keys, *table.columns]]).encode()
        if self.scores is not None:
            contents["scores"] = self.scores.to_parquet(index=False)
        return contents

    def print(self) -> None:
        """Accuracy, the table of detectors, and the guard's report card."""
        console = Console(markup=False, highlight=False)
        console.print()
        for row in self.accuracy.itertuples():
            console.print(f"Accuracy on {row.domain}, {row.split}: {row.accuracy:.1f}% of {row.n:,} images")
        if self.results is not None and not self.results.empty:
            self._print_detectors(console, self.results)
        if self.guard_card:
            console.print("\nThe run's guard", *self.guard_card, sep="\n", soft_wrap=True)

    def _print_detectors(self, console: Console, results: pd.DataFrame) -> None:
        summary = summarise(results)
        columns = (Column(heading, justify="center") for heading in ("FPR@95 ↓", "AUROC ↑"))
        table = Table("Detector", *columns, title=" / ".join(_KINDS.values()) + ", in percent")
        for detector in results["detector"].unique():
            table.add_row(Text(detector), *(_both_kinds(summary, metric, detector) for metric in ("fpr95", "auroc")))
        for detector in self.details["not_applicable"]:
            table.add_row(Text(detector), "not applicable", "not applicable")
        console.print(table)
        console.print("FPR@95 is the share of known images flagged at the threshold that catches 95% of OOD images.")
        console.print("In-domain OOD images are the held-out classes.", end=" ")
        console.print(f"Out-of-domain sets: {', '.join(self.details['ood_sets']) or 'none'}")


def _both_kinds(summary: Mapping[str, float], metric: str, detector: str) -> str:
    figures = [summary.get(f"{kind}/{metric}/{detector}") for kind in _KINDS]
    return " / ".join("    –" if figure is None else f"{figure:5.1f}" for figure in figures)
