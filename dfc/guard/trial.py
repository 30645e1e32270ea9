"""Images of known identity as a guard judged them: labelled ones that a user brings, or a guard's own rehearsal."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

RATES = (0.01, 0.02, 0.05, 0.1, 0.2)
ALL = "(all)"


@dataclass(frozen=True)
class Trial:
    """Every tensor has one entry for each image."""

    names: list[str]
    classes: Tensor  # positions in `names`
    is_known: Tensor
    is_right: Tensor  # whether the label was
    is_foreign: Tensor  # whether an alarm would be `out_of_domain`
    p_values: Tensor
    alone: dict[str, float] = field(default_factory=dict)  # with a classifier: its own accuracy, and the frozen one's
    learnt_from: list[int] = field(default_factory=list)  # in a rehearsal, each class's distinct training scenes
    uncovered: float = 0.0  # in a rehearsal, the share of images in classes that gave no calibration image

    def images(self) -> pd.DataFrame:
        """A row for each image."""
        columns = {name: value.numpy() for name, value in vars(self).items() if isinstance(value, Tensor)}
        return pd.DataFrame(columns).assign(name=np.array(self.names, dtype=object)[columns["classes"]])

    def table(self, rates: Sequence[float]) -> pd.DataFrame:
        """A row for each rate and class, after one for all known and one for all unknown classes. In percent.

        `alarms` are false ones for a known class and catches for an unknown one; `out_of_domain` is a share of them.
        """
        rows, images = [], self.images()
        for kind, own in (("known", images[images["is_known"]]), ("unknown", images[~images["is_known"]])):
            groups = [(ALL, own), *own[own["name"] != ""].groupby("name")] if len(own) else []
            for name, group in groups:
                accuracy = 100 * group["is_right"].mean() if kind == "known" and self.has_labels else np.nan
                for rate in rates:
                    is_alarm = group["p_values"] <= rate
                    shares = 100 * is_alarm.mean(), 100 * group["is_foreign"][is_alarm].astype(float).mean()
                    rows.append((name, kind, len(group), accuracy, rate, *shares))
        return pd.DataFrame(rows, columns=["class", "kind", "images", "accuracy", "rate", "alarms", "out_of_domain"])

    @property
    def has_labels(self) -> bool:
        """False for a domain filter alone."""
        return "" not in self.names


def joined(trials: Sequence[Trial]) -> Trial:
    """The images of trials that share their names."""
    tensors = [name for name, value in vars(trials[0]).items() if isinstance(value, Tensor)]
    columns: dict[str, Any] = {name: torch.cat([getattr(trial, name).cpu() for trial in trials]) for name in tensors}
    return replace(trials[0], **columns)
