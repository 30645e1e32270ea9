"""shift.csv: how the classifier and the detectors fare on shifted images of the known classes, in percent."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from dfc.ood.conformal import images_needed, p_values
from dfc.ood.results import Scores, compare, summarise

log = logging.getLogger(__name__)

UNCHANGED, CHANGE, SITE, TARGET = "none", "change", "site", "target"  # the kinds of shift
_AREAS = {"auroc_in_domain": "in_domain", "auroc_out_of_domain": "out_of_domain"}
FIGURES = ["false_alarms", *_AREAS]
COLUMNS = ["shift", "shift_kind", "detector", "n", "accuracy", "false_alarm_rate", *FIGURES]


class Shifted(NamedTuple):
    """One set of known images, as it was classified and scored."""

    name: str
    kind: str
    is_correct: np.ndarray
    scores: Scores  # empty if accuracy alone is measured

    @property
    def cells(self) -> dict[str, Any]:
        """Those that all its rows have."""
        place = {"shift": self.name, "shift_kind": self.kind, "detector": ""}
        return place | {"n": len(self.is_correct), "accuracy": 100 * self.is_correct.mean()}


def accuracy_by_shift(sets: Sequence[Shifted]) -> pd.DataFrame:
    """A row for each set, with no detector."""
    return pd.DataFrame([shifted.cells for shifted in sets], columns=COLUMNS)


def detection_by_shift(
    test: Shifted, sets: Sequence[Shifted], ood: Mapping[str, Scores], calibration: Scores | None, rate: float
) -> pd.DataFrame:
    """A row for each set and detector, after those of the unchanged `test` images.

    A threshold is the split-conformal one at `rate`. In AUROC the known images are the test and the shifted ones
    together, as in OpenOOD's full-spectrum protocol.
    """
    needed = images_needed(rate)
    if calibration is None or any(len(scores) < needed for scores in calibration.values()):
        calibration = None
        log.warning(f"False alarms under shift are left blank: a rate of {rate:g} needs {needed:,} calibration images.")
    rows = []
    for shifted in (test, *sets):
        pooled = {name: torch.cat([test.scores[name], scores]) for name, scores in shifted.scores.items()}
        areas = summarise(compare(test.scores if shifted is test else pooled, ood))
        for detector, scores in shifted.scores.items():
            row = shifted.cells | {"detector": detector, "false_alarm_rate": 100 * rate}
            if calibration is not None:
                row["false_alarms"] = 100 * (p_values(calibration[detector], scores) <= rate).double().mean().item()
            rows.append(row | {key: areas.get(f"{kind}/auroc/{detector}", math.nan) for key, kind in _AREAS.items()})
    return pd.DataFrame(rows, columns=COLUMNS)


def metrics_of(table: pd.DataFrame) -> dict[str, float]:
    """Its figures under the keys that are logged."""
    metrics = {}
    for row in table.to_dict("records"):
        prefix = f"test_shift/{row['shift']}"
        metrics[f"{prefix}/accuracy"] = row["accuracy"]
        metrics |= {f"{prefix}/{figure}/{row['detector']}": row[figure] for figure in FIGURES if pd.notna(row[figure])}
    return metrics
