"""A trial as a printed table, a CSV file, and a page with the trade-off drawn."""

from pathlib import Path

import jinja2
import numpy as np
import pandas as pd

from dfc.errors import DfcError
from dfc.files import refuse_foreign, write_file
from dfc.guard.evaluating import usable_rates
from dfc.guard.report_card import cautions, report_card
from dfc.guard.state import GuardState
from dfc.guard.trial import Trial
from dfc.sheets import as_cell

TABLE, PAGE = "evaluation.csv", "index.html"
_MARKS = {TABLE: b"class,kind,images,accuracy,rate,alarms", PAGE: b"<title>Guard evaluation</title>"}
_HIGHEST_RATE = 0.3  # of the drawing, unless the guard's own is higher
_POINTS = 120


def check_folder(out: Path) -> None:
    """Refuse a place where a user's file would be replaced."""
    if out.exists() and not out.is_dir():
        raise DfcError(f"{out} is a file. --out names the folder for {TABLE} and {PAGE}.")
    for name, mark in _MARKS.items():
        refuse_foreign(out / name, mark, "a guard's evaluation")


def write_trial(guard: GuardState, trial: Trial, out: Path) -> list[str]:
    """Write both files, and return the lines to print."""
    check_folder(out)
    table, is_forecast = trial.table(usable_rates(guard)), trial is guard.rehearsal
    lines = [*report_card(guard), *cautions(guard)] if is_forecast else _summary(table, guard.false_alarm_rate)
    headings = {
        "known": "False alarms on known classes" + (", among the calibration images" if is_forecast else ""),
        "unknown": "Forecast of catches, with each class left out" if is_forecast else "Unknown classes caught",
    }
    sections = {headings[kind]: _wide(rows) for kind, rows in table.groupby("kind")}
    templates = jinja2.Environment(loader=jinja2.PackageLoader("dfc.guard", "."), autoescape=True)
    page = templates.get_template("trial.html").render(lines=lines, sections=sections, **_drawing(guard, trial))
    write_file(out / TABLE, table.map(as_cell).to_csv(index=False, lineterminator="\n"))
    write_file(out / PAGE, page)
    for heading, rows in sections.items():
        lines += ["", f"{heading}, in percent, at each false-alarm rate:", rows.to_string(index=False)]
    return lines


def _summary(table: pd.DataFrame, rate: float) -> list[str]:
    lines = []
    for row in table[table["rate"] == rate].drop_duplicates("kind").itertuples():
        found = f"{row.alarms:.1f}% of {row.images:,} images, at a rate of {100 * rate:g}%"
        kinds = f"; {row.out_of_domain:.0f}% of those were called out_of_domain" if row.alarms else ""
        if pd.notna(row.accuracy):
            lines.append(f"Accuracy: {row.accuracy:.1f}% on {row.images:,} images of known classes.")
        lines.append(f"{'False alarms' if row.kind == 'known' else 'Unknown classes caught'}: {found}{kinds}.")
    if "unknown" not in set(table["kind"]):
        lines.append("No catches were measured: every class here is one that the guard knows.")
    return lines


def _wide(rows: pd.DataFrame) -> pd.DataFrame:
    """A row for each class and a column for each rate, as text."""
    by_rate = {rate: part.reset_index(drop=True) for rate, part in rows.groupby("rate")}
    first = next(iter(by_rate.values()))
    wide = first[["class", "images"]].copy()
    if first["accuracy"].notna().any():
        wide["accuracy"] = first["accuracy"].map("{:.1f}".format)
    for rate, part in by_rate.items():
        wide[f"at {100 * rate:g}%"] = part["alarms"].map("{:.1f}".format)
    return wide


def _drawing(guard: GuardState, trial: Trial) -> dict[str, object]:
    """Curves as SVG points in a 500 × 300 frame: the share of alarms against the rate."""
    highest, images = max(_HIGHEST_RATE, guard.false_alarm_rate), trial.images()
    rates = np.linspace(guard.judge.lowest_rate, highest, _POINTS)

    def points(group: pd.DataFrame) -> str:
        shares = np.searchsorted(np.sort(group["p_values"]), rates, side="right") / len(group)
        return " ".join(f"{500 * x / highest:.1f},{300 * (1 - y):.1f}" for x, y in zip(rates, shares, strict=True))

    known, unknown = images[images["is_known"]], images[~images["is_known"]]
    curves = [("each", name, points(group)) for name, group in unknown.groupby("name")]
    for style, name, group in (("caught", "Unknown classes", unknown), ("false", "Known classes", known)):
        curves += [(style, name, points(group))] if len(group) else []
    return {"curves": curves, "highest": highest, "rate": guard.false_alarm_rate}
