"""What an operator needs first: the share of images that a guard accepts, and how many of those are wrong.

An accepted image of an unknown class is wrong. Nothing here is promised: it is measured, on a sample of real use.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import stats

from dfc.errors import DfcError
from dfc.guard.results import EvaluationResult, independent_draws, with_interval

ACCEPTED_COLUMNS = (
    *("min_confidence", "images", "accepted_images", "wrong_images"),
    *("accepted", "accepted_low", "accepted_high", "wrong", "wrong_low", "wrong_high"),
)
CONFUSION_COLUMNS = ("class", "kind", "label", "images", "accepted_images", "share_of_class")

_THRESHOLDS = (0, 0.3, 0.4, 0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.9, 0.93, 0.95, 0.97, 0.98, 0.99, 0.995, 0.999)
_RISK = 0.05  # that a threshold is named although it does not keep the limit
_STRIDE = 4  # each further start of the search has this many times as many scenes
_GROWTHS = 1.05 ** np.arange(1, 190)  # of the sample, up to about 10,000 times
_MOST_PAIRS = 3


class _Tried(NamedTuple):
    """One threshold."""

    threshold: float
    draws: float  # accepted scenes
    wrong: float  # a share of the accepted images


@dataclass(frozen=True)
class Acceptance:
    """The tables, and the answer to a limit on wrong labels."""

    accepted: pd.DataFrame  # a row for each threshold on the confidence, in percent
    confusion: pd.DataFrame  # a row for each class and wrong label, the commonest first
    max_error: float | None
    min_confidence: float | None  # the laxest that keeps `max_error`
    more_scenes: int | None  # otherwise, that would show one, if they were like these
    scenes: int

    @classmethod
    def of(cls, result: EvaluationResult, rate: float, max_error: float | None) -> Self:
        """From labelled images, at that false-alarm rate."""
        images = result.images()
        images["is_wrong"] = ~images["is_known"] | (result.has_labels & ~images["is_right"])
        images["is_passed"] = images["p_values"] > rate
        rows, tried = [], []
        for threshold in _THRESHOLDS if result.has_labels else _THRESHOLDS[:1]:
            own = images[images["is_passed"] & (images["confidences"].astype(float) >= threshold)]
            rows.append({"min_confidence": threshold, **_figures(images, own)})
            tried += [_Tried(threshold, independent_draws(own), own["is_wrong"].mean())] if len(own) else []
        scenes, found, more = images["scenes"].nunique(), None, None
        if max_error is not None and (found := _laxest(tried, max_error)) is None:
            enough = (growth for growth in _GROWTHS if _laxest(tried, max_error, growth) is not None)
            more = next((math.ceil((growth - 1) * scenes) for growth in enough), None)
        table = pd.DataFrame(rows, columns=list(ACCEPTED_COLUMNS))
        return cls(table, _confusion(images, result), max_error, found, more, scenes)

    def as_records(self) -> dict[str, Any]:
        """For a DataFrame's `attrs`, which cannot hold others."""
        tables = {"accepted": self.accepted.to_dict("records"), "confusion": self.confusion.to_dict("records")}
        return tables | {"min_confidence": self.min_confidence}

    def lines(self) -> list[str]:
        """With no threshold, then the answer to any limit, and then the most confused pairs."""
        lines = [f"Accepted: {self._in_words(0)}, counting accepted images of unknown classes as wrong."]
        lines += [] if self.max_error is None else [self._answer(f"{100 * self.max_error:g}%")]
        pairs = [f"{row['class']} as {row['label']} ({row['images']:,})" for row in self.confusion.to_dict("records")]
        return [*lines, f"Most confused: {', '.join(pairs[:_MOST_PAIRS])}."] if pairs else lines

    def _in_words(self, threshold: float) -> str:
        row = self.accepted[self.accepted["min_confidence"] == threshold].to_dict("records")[0]
        share = f"{row['accepted']:.1f}% of {row['images']:,} images"
        if not row["accepted_images"]:
            return share
        interval = f"95% interval {row['wrong_low']:.1f}% to {row['wrong_high']:.1f}%"
        return f"{share}, of which {row['wrong']:.1f}% are wrong ({interval})"

    def _answer(self, limit: str) -> str:
        if self.min_confidence is not None:
            step = f"use --min-confidence {self.min_confidence:g}" if self.min_confidence else "no threshold is needed"
            return (
                f"For at most {limit} wrong, {step}. It accepts {self._in_words(self.min_confidence)}. The limit holds "
                "with 95% confidence, by a one-sided test, while the mix of images stays as it is here."
            )
        if self.more_scenes is None:
            return (
                f"No threshold keeps the wrong ones under {limit} here, so more labelled images would not show one. "
                "Teach the guard its mistakes with `dfc guard update`, or raise the limit."
            )
        return (
            f"These {self.scenes:,} scenes are too few to show that a threshold keeps the wrong ones under {limit}. "
            f"That would take about {self.more_scenes:,} more labelled scenes, if they are like these."
        )


def check_max_error(max_error: float | None, *, has_images: bool) -> None:
    """Refuse a limit that cannot be tried, before any network runs."""
    if max_error is not None and not 0 < max_error < 1:
        raise DfcError(f"The limit on wrong labels is a share between 0 and 1, such as 0.01, not {max_error}.")
    if max_error is not None and not has_images:
        raise DfcError("--max-error needs labelled images of real use, with unknown classes as often as they come.")


def _figures(images: pd.DataFrame, accepted: pd.DataFrame) -> dict[str, float]:
    shares = with_interval("accepted", len(accepted) / len(images), independent_draws(images))
    if len(accepted):
        shares |= with_interval("wrong", accepted["is_wrong"].mean(), independent_draws(accepted))
    counts = {"images": len(images), "accepted_images": len(accepted), "wrong_images": accepted["is_wrong"].sum()}
    return counts | {name: 100 * share for name, share in shares.items()}


def _confusion(images: pd.DataFrame, result: EvaluationResult) -> pd.DataFrame:
    """A known image counts whatever its verdict, and an unknown one only if it is accepted."""
    confused = images[images["is_wrong"] & (images["is_known"] | images["is_passed"]) & result.has_labels]
    sizes, rows = images["name"].value_counts(), []
    for (name, is_known, label), own in confused.groupby(["name", "is_known", "labels"]):
        pair = (name, "known" if is_known else "unknown", result.names[label])
        rows.append((*pair, len(own), int(own["is_passed"].sum()), 100 * len(own) / sizes[name]))
    table = pd.DataFrame(rows, columns=list(CONFUSION_COLUMNS))
    return table.sort_values("images", ascending=False, kind="stable", ignore_index=True)


def _laxest(tried: list[_Tried], limit: float, growth: float = 1.0) -> float | None:
    """Learn then Test (Angelopoulos et al. 2021), on a sample that has grown so many times.

    Thresholds are tested from strict to lax until one fails, so that choosing among them flatters none. The order
    starts at the strictest that accepts enough scenes to pass, which no label decides. A large sample has further
    starts, which share the risk, so that one early mistake does not end the search.
    """
    strictest_first = [one._replace(draws=growth * one.draws) for one in reversed(tried)]
    most = max((one.draws for one in strictest_first), default=0)
    if most < _scenes_needed(limit, _RISK):
        return None
    starts = 1 + math.floor(math.log(most / _scenes_needed(limit, _RISK), _STRIDE))
    risk, passed = _RISK / starts, []
    for start in range(starts):
        fewest = min(most, _scenes_needed(limit, risk) * _STRIDE**start)
        for one in (one for one in strictest_first if one.draws >= fewest):
            if one.wrong == 1 or stats.beta.isf(risk, one.wrong * one.draws + 1, (1 - one.wrong) * one.draws) > limit:
                break
            passed.append(one.threshold)
    return min(passed, default=None)


def _scenes_needed(limit: float, risk: float) -> float:
    """With no mistake among them: 299 for a limit of 1%."""
    return math.log(risk) / math.log(1 - limit)
