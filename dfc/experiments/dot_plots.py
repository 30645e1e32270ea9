"""Each seed's FPR@95 as a dot. The page draws these itself, so that their text stays legible at any width."""

from dataclasses import dataclass

import pandas as pd

from dfc.experiments.labels import KINDS, label, rank

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_COLOURS = {"knn": "#D55E00", "pt_knn": "#CC79A7", "df_knn": "#0072B2", "fused": "#009E73", "layered_fused": "#000000"}
_OTHER = "#7a8591"


@dataclass(frozen=True)
class Strip:
    """One detector on one dataset."""

    dataset: str
    detector: str
    colour: str
    seeds: list[float]
    mean: float
    published: float | None


def featured(rows: pd.DataFrame) -> dict[str, str]:
    """Colours for the detectors that tell the story or, in a run without them, for the first few."""
    detectors = sorted(set(rows["detector"]), key=lambda name: rank("detector", name))
    known = {name: colour for name, colour in _COLOURS.items() if name in detectors}
    return known or dict(zip(detectors, _COLOURS.values(), strict=False))


def dot_plots(rows: pd.DataFrame) -> dict[str, list[Strip]]:
    """A plot for each kind of OOD, by its title. `rows` has one method's `value` by seed, and its `published` one."""
    colours, keys = featured(rows), ["dataset", "detector"]
    plots = {}
    for kind, title in KINDS.items():
        groups = dict(list(rows[rows["ood_kind"] == kind].groupby(keys)))
        order = sorted(groups, key=lambda names: list(map(rank, keys, names)))
        if order:
            plots[title] = [_strip(groups[names], colours) for names in order]
    return plots


def _strip(rows: pd.DataFrame, colours: dict[str, str]) -> Strip:
    first = rows.iloc[0]
    return Strip(
        dataset=label("dataset", first["dataset"]),
        detector=label("detector", first["detector"]),
        colour=colours.get(first["detector"], _OTHER),
        seeds=list(rows["value"]),
        mean=rows["value"].mean(),
        published=first["published"] if pd.notna(first["published"]) else None,
    )
