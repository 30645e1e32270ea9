"""Images of known identity as a guard judged them: labelled ones that a user brings, or a guard's own forecast."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import stats
from torch import Tensor

ALL = "(all)"
COLUMNS = ("class", "kind", "images", "accuracy", "rate", "alarms", "out_of_domain")
_INTERVALS = ("alarms_low", "alarms_high", "accuracy_low", "accuracy_high")


@dataclass(frozen=True)
class EvaluationResult:
    """Every tensor has one entry for each image."""

    names: list[str]
    classes: Tensor  # positions in `names`
    is_known: Tensor
    is_right: Tensor  # whether the label was
    is_foreign: Tensor  # whether an alarm would be `out_of_domain`
    p_values: Tensor
    scenes: Tensor | None = None  # None where each image is a scene of its own
    softmax_p_values: Tensor | None = None  # of a classifier's largest probability, calibrated as the guard is
    alone: dict[str, float] = field(default_factory=dict)  # with a classifier: its own accuracy, and the frozen one's
    has_labels: bool = True  # false for a domain filter, which has no accuracy
    labels: Tensor | None = None  # those that the guard gave, as positions in `names`; None in a forecast
    confidences: Tensor | None = None
    findings: list[str] = field(default_factory=list)  # whether the rate holds on these images, and why not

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
            for name, group in [(ALL, own), *own[own["name"] != ""].groupby("name")] if len(own) else []:
                rows += [{"class": name, "kind": kind, **self._figures(group, rate)} for rate in rates]
        softmax = [] if self.softmax_p_values is None else ["softmax_alarms"]
        return pd.DataFrame(rows, columns=[*COLUMNS, *_INTERVALS, *softmax])

    def _figures(self, group: pd.DataFrame, rate: float) -> dict[str, float]:
        draws, is_alarm = independent_draws(group), group["p_values"] <= rate
        shares = {"out_of_domain": group["is_foreign"][is_alarm].astype(float).mean()}
        shares |= with_interval("alarms", is_alarm.mean(), draws)
        if self.has_labels and "" not in self.names and group["is_known"].all():
            shares |= with_interval("accuracy", group["is_right"].mean(), draws)
        if "softmax_p_values" in group:
            shares["softmax_alarms"] = (group["softmax_p_values"] <= rate).mean()
        return {"images": len(group), "rate": rate} | {name: 100 * share for name, share in shares.items()}


def independent_draws(images: pd.DataFrame) -> float:
    """Related images are not independent: n scenes of equal size count as n images (Kish's effective size)."""
    sizes = images["scenes"].value_counts() if "scenes" in images else np.ones(len(images))
    return sizes.sum() ** 2 / max(1, (sizes**2).sum())


def with_interval(name: str, share: float, draws: float) -> dict[str, float]:
    """Clopper and Pearson's, at 95%."""
    hits, misses = share * draws, (1 - share) * draws
    low = stats.beta.ppf(0.025, hits, misses + 1) if hits else 0.0
    high = stats.beta.ppf(0.975, hits + 1, misses) if misses else 1.0
    return {name: share, f"{name}_low": low, f"{name}_high": high}
