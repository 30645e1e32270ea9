"""A guard's evaluation as printed lines, a table, and a page with the trade-off drawn."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from dfc.common.outputs import render
from dfc.guard.accepting import Acceptance, check_max_error
from dfc.guard.evaluate import evaluate, summary, usable_rates
from dfc.guard.guard import Guard
from dfc.guard.report_card import cautions, report_card
from dfc.guard.results import COLUMNS, EvaluationResult
from dfc.guard.speeds import speed_line
from dfc.guard.state import GuardState
from dfc.review.page import PageFolder, public_name

_HIGHEST_RATE = 0.3  # of the drawing, unless the guard's own is higher
_POINTS = 120
_SHOWN_CONFIDENCES = (0, 0.5, 0.8, 0.9, 0.95, 0.99)


def evaluate_to_folder(
    guard: Guard,
    place: Path,
    images: str | None,
    out: Path,
    *,
    rate: float | None,
    known: Sequence[str] | None,
    image_root: str | None,
    max_error: float | None,
) -> list[str]:
    """Write the table and the page, and return the lines to print. `place` is the guard's folder."""
    folder = PageFolder(out, "Guard evaluation", "evaluation.csv", COLUMNS, ("accepted.csv", "confusion.csv"))
    check_max_error(max_error, has_images=images is not None)
    state = replace(guard.state, false_alarm_rate=guard.state.rate(rate))
    result = evaluate(state, images, None, known, {"image_root": image_root})
    table, is_forecast = result.table(usable_rates(state)), images is None
    accepting = None if is_forecast else Acceptance.of(result, state.false_alarm_rate, max_error)
    lines = [*report_card(state), *cautions(state)] if accepting is None else summary(state, result, accepting)
    values: dict[str, object] = {
        "guard": public_name(place),
        "images": None if images is None else public_name(Path(images)),
    }
    values |= _drawing(state, result)
    page = render("dfc.review", "evaluation.html", lines=lines, table=table, accepting=accepting, **values)
    headings = {
        "known": "False alarms on known classes" + (", among the calibration images" if is_forecast else ""),
        "unknown": "Forecast of catches, with each class left out" if is_forecast else "Unknown classes caught",
    }
    for kind, rows in table.groupby("kind"):
        lines += ["", f"{headings[kind]}, in percent with 95% intervals, at each false-alarm rate:", _wide(rows)]
    if accepting is not None and result.has_labels:
        lines += [
            "",
            "Accepted and wrong, in percent with 95% intervals, by --min-confidence:",
            _by_confidence(accepting),
        ]
    others = [] if accepting is None else [accepting.accepted, accepting.confusion]
    return [*lines, "", *speed_line(state), folder.write(table, page, others)]


def _by_confidence(accepting: Acceptance) -> str:
    table = accepting.accepted
    rows = table[table["min_confidence"].isin([*_SHOWN_CONFIDENCES, accepting.min_confidence])]
    shown = {"confidence": rows["min_confidence"].map("{:g}".format)}
    for name in ("accepted", "wrong"):
        cell = f"{{0.{name}:.1f}} ({{0.{name}_low:.1f}} to {{0.{name}_high:.1f}})"
        shown[name] = rows.apply(cell.format, axis=1).where(rows[name].notna(), "")
    return pd.DataFrame(shown).to_string(index=False)


def _wide(rows: pd.DataFrame) -> str:
    """A row for each class and a column for each rate, as text, with the intervals in brackets."""
    by_rate = {rate: part.reset_index(drop=True) for rate, part in rows.groupby("rate")}
    first = next(iter(by_rate.values()))
    wide = first[["class", "images"]].copy()
    if first["accuracy"].notna().any():
        wide["accuracy"] = first["accuracy"].map("{:.1f}".format)
    for rate, part in by_rate.items():
        wide[f"at {100 * rate:g}%"] = part.apply(
            "{0.alarms:.1f} ({0.alarms_low:.0f} to {0.alarms_high:.0f})".format, axis=1
        )
    return wide.to_string(index=False)


def _drawing(state: GuardState, result: EvaluationResult) -> dict[str, object]:
    """Curves as SVG points in a 300 × 220 frame: the share of alarms against the rate."""
    highest, images = max(_HIGHEST_RATE, state.false_alarm_rate), result.images()
    rates = np.linspace(state.scorer.lowest_rate, highest, _POINTS)

    def points(p_values: pd.Series) -> str:
        shares = np.searchsorted(np.sort(p_values), rates, side="right") / len(p_values)
        return " ".join(f"{300 * x / highest:.1f},{220 * (1 - y):.1f}" for x, y in zip(rates, shares, strict=True))

    known, unknown = images[images["is_known"]], images[~images["is_known"]]
    curves = [("each", points(group)) for _, group in unknown.groupby("name")["p_values"]]
    totals = {"softmax": unknown.get("softmax_p_values", []), "caught": unknown["p_values"], "false": known["p_values"]}
    curves += [(style, points(p_values)) for style, p_values in totals.items() if len(p_values)]
    return {"curves": curves, "highest": highest, "rate": state.false_alarm_rate}
