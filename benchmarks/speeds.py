"""Speed against detection: what each `--speed` costs from file to verdict on one thread, and what it catches."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from benchmarks.guards import Draw, untrained
from benchmarks.measure import in_turns, threads
from dfc import Guard
from dfc.data.collection import Collection
from dfc.data.readers.user_data import read_user_data
from dfc.data.sources.catalogue import DATASETS
from dfc.guard.speeds import SPEEDS
from dfc.networks import dinov2
from dfc.networks.backbone import Backbone
from dfc.networks.weights import find_weights

_ROWS = {name: [(name, speed.image_size)] for name, speed in SPEEDS.items()}
_ROWS["balanced"].insert(0, ("exact", SPEEDS["balanced"].image_size))  # which shows what int8 itself costs
_IMAGES, _OUTSIDERS, _TIMED, _DRAWS = 1200, 100, 40, 5
_DETECTION = ["accuracy", "false alarms", "caught", "FPR@95 in", "FPR@95 out"]
PLAIN_BATCH = 5


def plain_network() -> Backbone:
    """DINOv2 at 224 px, as timm runs it."""
    return Backbone(dinov2.NAME, 224, find_weights(dinov2.NAME, None)).eval().requires_grad_(False)


def plain_pass() -> Callable[[], object]:
    """Of `PLAIN_BATCH` ready tensors, which is its best batch on a CPU."""
    return partial(plain_network(), torch.rand(PLAIN_BATCH, 3, 224, 224))


def fitted(folder: Path, sample: Collection, speed: str, size: int | None = None) -> Guard:
    listing = Path(os.environ["DFC_CACHE"], "images.csv")
    pd.DataFrame({"file": sample.images.names, "label": sample.labels}).to_csv(listing, index=False)
    return Guard.fit(listing, image_root=folder, speed=speed, filter_image_size=size, device="cpu")


def one_at_a_time(guard: Callable[[Path], object], files: Sequence[Path]) -> None:
    for file in files:
        guard(file)


def speeds(folders: Sequence[Path] | None, chosen: Sequence[str]) -> Iterator[str]:
    samples = {folder: read_user_data(folder).sample(_IMAGES) for folder in folders or [DATASETS["eurosat"].folder]}
    plain, names = plain_pass(), ", ".join(folder.name for folder in samples)
    yield f"| Speed | Images a CPU s | Over PyTorch | One image, ms | {' | '.join(_DETECTION)} | In, for {names} |"
    for speed, size in (row for name in chosen for row in _ROWS[name]):
        figures = []
        for folder, sample in samples.items():
            drawn = pd.DataFrame(untrained(Draw.of(sample, seed), speed, size, _OUTSIDERS) for seed in range(_DRAWS))
            files = [folder / name for name in sample.sample(_TIMED).images.names]
            with threads(1):
                guard = fitted(folder, sample, speed, size)
                works = plain, partial(guard, files), partial(one_at_a_time, guard, files[:PLAIN_BATCH])
                bare, together, singly = in_turns(*works, clock=time.process_time)
            costs = {"bare": bare / PLAIN_BATCH, "together": together / len(files), "singly": singly / PLAIN_BATCH}
            figures.append({**drawn[_DETECTION].mean(), **costs})
        each = pd.DataFrame(figures)
        mean = each.mean()
        cells = [1 / mean["together"], mean["bare"] / mean["together"], 1000 * mean["singly"], *mean[_DETECTION]]
        by_folder = ", ".join(f"{figure:.1f}" for figure in each["FPR@95 in"])
        yield f"| `{speed}`, {size} px | {' | '.join(f'{cell:.1f}' for cell in cells)} | {by_folder} |"
