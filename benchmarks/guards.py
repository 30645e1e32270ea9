"""Guards against truly held-out classes, other domains and camera faults. Prints means in percent, as Markdown.

usage: python -m benchmarks.guards FOLDER...

A folder of classes gives five untrained guards at 112 px, each with another third of the classes held out, on a sample
of 2,400 images of which a fifth of the known ones are tested. A folder of runs gives each run's own guard.
The out-of-domain sets come from DFC_DATA.
"""

import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageFilter

from dfc import Guard, Run
from dfc.data.collection import Collection
from dfc.data.readers.user_data import read_user_data
from dfc.data.sources.ood_sets import load_ood_set
from dfc.data.splits.stratified import choose_held_out, split_collection
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.ood import Features
from dfc.ood.features import required
from dfc.ood.metrics import fpr95
from dfc.runs.folder import RunFolder

OUTSIDE = ("mnist", "cifar10", "cifar100", "tin", "texture", "chest")
IMAGES, OUTSIDE_IMAGES, SIZE, DRAWS = 2400, 300, 112, 5
Figures = dict[str, float]


def measure(guard: Guard, known: Features, unknown: Features, outside: list[Features]) -> Figures:
    with torch.no_grad():
        tested, held_out, *others = (
            guard.state.scorer(part, guard.false_alarm_rate) for part in (known, unknown, *outside)
        )
    foreign = torch.cat([other.kinds for other in others])
    forecast = guard.evaluate().query("kind == 'unknown' and rate == @guard.false_alarm_rate")["alarms"] / 100
    expected = forecast.iloc[0]
    caught = (held_out.kinds > 0).double().mean()
    shares = {
        "accuracy": (tested.labels == known.labels).double().mean(),
        "false alarms": (tested.kinds > 0).double().mean(),
        "caught": caught,
        "caught at exactly 5%": (held_out.scores > tested.scores.quantile(0.95)).double().mean(),
        "forecast": expected,
        "its error": abs(expected - caught),
        "in range": forecast.min() <= caught <= forecast.max(),
        "FPR@95 in": fpr95(tested.scores.numpy(), held_out.scores.numpy()),
        "FPR@95 out": np.mean([fpr95(tested.scores.numpy(), other.scores.numpy()) for other in others]),
        "known as foreign": (tested.kinds[tested.kinds > 0] == 2).double().mean(),
        "unknown as foreign": (held_out.kinds[held_out.kinds > 0] == 2).double().mean(),
        "outside as foreign": (foreign[foreign > 0] == 2).double().mean(),
    }
    return {name: 100 * float(share) for name, share in shares.items()}


def camera_faults(image: Image.Image) -> list[np.ndarray]:
    """A dead sensor, a tenth of the light, heavy noise and lost focus."""
    small = image.resize((SIZE, SIZE))
    pixels = np.asarray(small, dtype=float)
    noisy = pixels + np.random.default_rng(0).normal(0, 40, pixels.shape)
    frames = [0 * pixels, pixels / 10, noisy, np.asarray(small.filter(ImageFilter.GaussianBlur(6)))]
    return [frame.clip(0, 255).astype(np.uint8) for frame in frames]


def untrained(
    folder: Path, whole: Collection, seed: int, speed: str = "exact", size: int = SIZE, outsiders: int = OUTSIDE_IMAGES
) -> Figures:
    held_out = choose_held_out(whole.classes, seed, 1 / 3)
    is_known = ~np.isin(whole.labels, held_out)
    splits = split_collection(whole.take(np.flatnonzero(is_known)), seed, shares={"train": 0.8, "test": 0.2})
    given, tested = (splits.collection.take(splits.indices(part)) for part in ("train", "test"))
    with tempfile.TemporaryDirectory() as scratch:
        listing = Path(scratch, "known.csv")
        pd.DataFrame({"file": given.images.names, "label": given.labels}).to_csv(listing, index=False)
        guard = Guard.fit(listing, image_root=folder, speed=speed, filter_image_size=size, seed=seed, device="cpu")

    def read(members: ImageSet) -> Features:
        return read_features(guard.state.image_encoders(), members, torch.device("cpu"))

    labels = np.array([guard.classes.index(label) for label in tested.labels])
    known = read(ImageSet.of("test", tested.images, labels=labels))
    unknown = read(ImageSet.of("held-out classes", whole.images.take(np.flatnonzero(~is_known))))
    outside = [read(ImageSet.of(name, load_ood_set(name, outsiders))) for name in OUTSIDE]
    rows = np.linspace(0, len(labels) - 1, 5, dtype=int)
    faults = guard([frame for row in rows for frame in camera_faults(tested.images.open(row))])
    named_rightly = 100 * np.mean([verdict.verdict == "out_of_domain" for verdict in faults])
    return measure(guard, known, unknown, outside) | {"faults as foreign": named_rightly}


def trained(path: Path) -> Figures:
    run = Run(path)
    known, unknown, *outside = (run.features(name) for name in ("test", "adjacent", *OUTSIDE))
    alone = 100 * known.space("logits").argmax(dim=1).eq(required(known.labels, "labels")).double().mean().item()
    return {"network alone": alone} | measure(Guard.load(path, device="cpu"), known, unknown, outside)


def rows_of(folder: Path) -> Iterator[dict[str, object]]:
    if runs := list(RunFolder.below(folder)):
        yield from ({"dataset": run.record().dataset, **trained(run.path)} for run in runs)
    else:
        whole = read_user_data(folder).sample(IMAGES)
        yield from ({"dataset": folder.name, **untrained(folder, whole, seed)} for seed in range(DRAWS))


if __name__ == "__main__":
    logging.disable(logging.INFO)
    rows = pd.DataFrame([row for folder in sys.argv[1:] for row in rows_of(Path(folder))])
    means = rows.groupby("dataset", sort=False).mean()
    means.loc["Mean"] = means.mean()
    print("| |", " | ".join(means.columns), "|")
    for name, figures in means.iterrows():
        print(f"| {name} |", " | ".join(f"{figure:.1f}" for figure in figures), "|")
