"""What the final evaluation found, as files and as the paper's table."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dfc.files import write_file
from dfc.ood.results import summarise
from dfc.sheets import as_cell

_KINDS = {"in_domain": "in-domain", "out_of_domain": "out-of-domain"}


@dataclass
class Outcome:
    accuracy: pd.DataFrame
    results: pd.DataFrame | None = None
    scores: pd.DataFrame | None = None
    collapse: pd.DataFrame | None = None
    details: dict[str, Any] = field(default_factory=dict)  # for run.json

    def metrics(self) -> dict[str, float]:
        """On a multi-source dataset, `test/accuracy` is the mean over the target domains."""
        tested = self.accuracy[self.accuracy["split"] == "test"]
        targets = tested[~tested["domain"].isin(self.accuracy.loc[self.accuracy["split"] == "val", "domain"])]
        metrics = {"test/accuracy": float((targets if len(targets) else tested)["accuracy"].mean())}
        if self.results is not None:
            metrics |= {f"test_ood/{key}": value for key, value in summarise(self.results).items()}
        if self.collapse is not None:
            metrics |= {f"test_collapse/{row.features}/{row.reader}": row.bits for row in self.collapse.itertuples()}
        return metrics

    def write(self, folder: Path, keys: dict[str, Any]) -> None:
        for name, table in {"accuracy": self.accuracy, "results": self.results, "collapse": self.collapse}.items():
            if table is not None:
                rows = table.assign(**keys)[[*keys, *table.columns]].map(as_cell)
                write_file(folder / f"{name}.csv", rows.to_csv(index=False))
        if self.scores is not None:
            write_file(folder / "scores.parquet", self.scores.to_parquet(index=False))

    def print(self) -> None:
        console = Console(markup=False, highlight=False)
        console.print()
        for row in self.accuracy.itertuples():
            console.print(f"Accuracy on {row.domain}, {row.split}: {row.accuracy:.1f}% of {row.n:,} images")
        if self.results is None or self.results.empty:
            return
        summary = summarise(self.results)
        table = Table("Detector", "FPR@95 ↓", "AUROC ↑", title=" / ".join(_KINDS.values()) + ", in percent")
        for column in table.columns[1:]:
            column.justify = "center"
        for detector in self.results["detector"].unique():
            cells = [
                " / ".join(
                    f"{summary[key]:5.1f}" if (key := f"{kind}/{metric}/{detector}") in summary else "    –"
                    for kind in _KINDS
                )
                for metric in ("fpr95", "auroc")
            ]
            table.add_row(Text(detector), *cells)
        for detector in self.details["not_applicable"]:
            table.add_row(Text(detector), "not applicable", "not applicable")
        console.print(table)
        console.print(f"Out-of-domain sets: {', '.join(self.details['ood_sets']) or 'none'}")
