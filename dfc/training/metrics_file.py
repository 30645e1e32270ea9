"""metrics.csv. Lightning's CSVLogger would erase it on resuming, and could be killed in mid-row."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from lightning.pytorch.loggers import Logger
from lightning_utilities.core.rank_zero import rank_zero_only

from dfc.common.files import write_file


class MetricsFile(Logger):
    """A row for each step at which something was logged."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._rows: dict[int, dict[str, Any]] = {}  # by step

    name = "metrics"
    version = ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    @rank_zero_only
    def keep_steps_before(self, step: int) -> None:
        """On resuming: take over the rows that the checkpoint stands on."""
        if self.path.exists():
            rows = pd.read_csv(self.path, dtype=str).to_dict("records")  # as text, so that no digit changes
            self._rows = {int(row["step"]): row for row in rows if int(row["step"]) < step}

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in config.yaml."""

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        step = max(self._rows, default=0) if step is None else step
        self._rows.setdefault(step, {"epoch": None, "step": step}).update(metrics)
        write_file(self.path, pd.DataFrame(self._rows.values()).to_csv(index=False))
