"""What the final evaluation found, as files and as the paper's table."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import pandas as pd
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from dfc.common.csv_cells import from_cell
from dfc.common.outputs import csv_text
from dfc.evaluation import meter, shift_table
from dfc.ood.results import IN_TARGET, summarise
from dfc.runs.folder import RESULTS, RunFolder
from dfc.runs.record import KEYS

_KINDS = {"in_domain": "in-domain", "out_of_domain": "out-of-domain", IN_TARGET: "target"}


@dataclass
class Outcome:
    """A run's tables, each named as its file is."""

    accuracy: pd.DataFrame
    per_class: pd.DataFrame | None = None
    results: pd.DataFrame | None = None
    held_out: pd.DataFrame | None = None
    scores: pd.DataFrame | None = None
    collapse: pd.DataFrame | None = None
    shift: pd.DataFrame | None = None
    details: dict[str, Any] = field(default_factory=dict)  # fields of the run's record
    guard_card: list[str] = field(default_factory=list)  # of a guard that was fitted with it

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        """The tables of a run, as `files` gave them."""
        text = dict.fromkeys(["domain", "label", "detector", "ood_set", "features", "shift"], from_cell)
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
        return metrics | ({} if self.shift is None else shift_table.metrics_of(self.shift))

    def files(self, keys: Mapping[str, Any]) -> dict[str, bytes]:
        """The tables' contents by name, with the run's `keys` as the first columns of each CSV."""
        contents = {}
        for name in ("accuracy", "per_class", "results", "held_out", "collapse", "shift"):
            if (table := getattr(self, name)) is not None:
                contents[name] = csv_text(table.assign(**keys)[[*keys, *table.columns]]).encode()
        if self.scores is not None:
            contents["scores"] = self.scores.to_parquet(index=False)
        return contents

    def print(self) -> None:
        """Accuracy, the tables of detectors and of shifts, and the report card of a guard for the user's images."""
        console = Console(markup=False, highlight=False)
        console.print()
        for row in self.accuracy.itertuples():
            console.print(f"Accuracy on {row.domain}, {row.split}: {row.accuracy:.1f}% of {row.n:,} images")
        if self.results is not None and not self.results.empty:
            self._print_detectors(console, self.results)
        if self.shift is not None:
            _print_shifts(console, self.shift)
        if self.guard_card and self.held_out is None and self.shift is None:  # a study ends with its results
            console.print("\nThe run's guard", *self.guard_card, sep="\n", soft_wrap=True)

    def _print_detectors(self, console: Console, results: pd.DataFrame) -> None:
        summary = summarise(results)
        kinds = [kind for kind in _KINDS if kind != IN_TARGET or kind in set(results["ood_kind"])]
        columns = (Column(heading, justify="center") for heading in ("FPR@95 ↓", "AUROC ↑"))
        table = Table("Detector", *columns, title=" / ".join(map(_KINDS.__getitem__, kinds)) + ", in percent")
        for detector in results["detector"].unique():
            figures = [[summary.get(f"{kind}/{metric}/{detector}") for kind in kinds] for metric in ("fpr95", "auroc")]
            table.add_row(Text(detector), *(" / ".join(map(_percent, cell)) for cell in figures))
        for detector in self.details["not_applicable"]:
            table.add_row(Text(detector), "not applicable", "not applicable")
        console.print(table)
        console.print("FPR@95 is the share of known images flagged at the threshold that catches 95% of OOD images.")
        console.print("In-domain OOD images are the held-out classes.", end=" ")
        console.print(f"Out-of-domain sets: {', '.join(self.details['ood_sets']) or 'none'}")
        if IN_TARGET in kinds:
            console.print("Both are judged on the source domains. Target: the held-out classes in the unseen domain.")


def _print_shifts(console: Console, rows: pd.DataFrame) -> None:
    sets = rows.drop_duplicates(["shift", "shift_kind"])
    table = Table("", *(Column(Text(name), justify="right") for name in sets["shift"]), title="Shifts, in percent")
    table.add_row("Accuracy ↑", *map(_percent, sets["accuracy"]), end_section=True)
    alarms = rows.dropna(subset="false_alarms")
    for detector, own in alarms.groupby("detector", sort=False):
        table.add_row(Text(detector), *map(_percent, own["false_alarms"]))
    console.print(table)
    if len(alarms):
        rate = rows["false_alarm_rate"].max()
        console.print(f"A detector's row is its false alarms ↓, at a threshold that is set for {rate:g}%.")


def _percent(figure: float | None) -> str:
    return "    –" if figure is None else f"{figure:5.1f}"
