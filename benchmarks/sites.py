"""A guard that is fitted at one site and moved to another. Prints means in percent, as Markdown.

Each site is a folder of the same classes, of which a third are held out as unknown. At the new site, half of the known
classes' scenes are given to `calibrate`, and the other half and the unknown classes are tested.
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.guards import DRAWS, SIZE, Draw, Figures, listing_of, measure, print_tables, read
from dfc import DfcError, Guard
from dfc.data.collection import Collection
from dfc.data.images import texts
from dfc.data.readers.user_data import read_user_data
from dfc.data.splits.stratified import choose_held_out, split_scenes
from dfc.ood.scenes import find_scenes

IMAGES = 900  # of each site


def moved(first: Collection, later: Collection, seed: int, *, groups_first: bool) -> Iterator[tuple[str, Figures]]:
    """The guard as it was fitted, and after `calibrate` without labels and with them."""
    held_out = choose_held_out(first.classes, seed, 1 / 3)
    known_first, known, unknown = (
        found.take(np.flatnonzero(np.isin(found.labels, held_out) == is_held_out))
        for found, is_held_out in ((first, False), (later, False), (later, True))
    )
    guard = Draw(known_first, known, unknown, seed).fit(group_near_duplicates=groups_first, filter_image_size=SIZE)
    scenes = find_scenes(read(guard, known).space("layers"), known.labels, np.arange(len(known.labels)))
    halves = split_scenes(replace(known, groups=texts(list(map(str, scenes)))), seed, {"train": 0.5, "test": 0.5})
    batch, tested = (known.take(halves.indices(part)) for part in ("train", "test"))

    def figures(own: Guard) -> Figures:
        measured = measure(own, read(own, tested), read(own, unknown), [])
        shown = ("accuracy", "false alarms", "caught", "AUROC", "forecast")
        return {name: measured[name] for name in shown if name in measured}

    with tempfile.TemporaryDirectory() as scratch:
        listing = listing_of(batch, scratch)
        yield (
            "As fitted",
            figures(guard) | {"diagnosed": 100 * ("has changed" in guard.evaluate(listing).attrs["summary"])},
        )
        pd.read_csv(listing).assign(label="").to_csv(unlabelled := Path(scratch, "files.csv"), index=False)
        for name, images in (("Without labels", unlabelled), ("With labels", listing)):
            try:
                own = guard.calibrate(images, group_near_duplicates=True)
            except DfcError:
                yield name, {"refused": 100}
                continue
            result = figures(own) | {"moved": 100 * (own.state.site is not None), "refused": 0}
            if own.state.forecast is not None:
                card = own.evaluate().iloc[0]
                result["card holds"] = 100 * (card["accuracy_low"] <= result["accuracy"] <= card["accuracy_high"])
            yield name, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("first", type=Path)
    parser.add_argument("later", type=Path, nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=range(DRAWS), help="one for each draw")
    parser.add_argument("--few-visits", action="store_true", help="fit with no search for scenes, which finds too few")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    first, rows = read_user_data(arguments.first).sample(IMAGES), []
    for folder in arguments.later:
        later = read_user_data(folder).sample(IMAGES)
        for seed in arguments.seeds:
            for table, figures in moved(first, later, seed, groups_first=not arguments.few_visits):
                rows.append({"table": table, "dataset": folder.name, **figures})
    print_tables(rows)


if __name__ == "__main__":
    main()
