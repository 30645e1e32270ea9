"""Guards against truly held-out classes, other domains and camera faults. Prints means in percent, as Markdown.

A folder of classes gives several guards at 112 px, each with another third of the classes held out, on a sample of its
images of which a fifth of the known ones are tested. A folder of runs gives each run's own guard. The out-of-domain
sets come from DFC_DATA. `--show` chooses the table:

    untrained   the guard as `dfc guard fit` makes it
    shifts      false alarms under small changes, and the catch of camera faults, with and without tolerance
    rejects     the catch of later unknown images, after a few were rejected
    related     the rate of strict guards on related images, beside independent ones
    small       what it costs a strict guard to protect a small class and a taught one
    discover    what a strict guard discovers of one new class, on the images as they are and on augmented copies
    vetting     which batches without labels `calibrate` refuses
    recipes     ways of tuning, on equal splits
    tuned       `--tune` beside the frozen network, with `discover` and `update` on both
"""

import argparse
import logging
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageFilter

from benchmarks.related import augmented_copies
from dfc import DfcError, Guard, Run
from dfc.data.changed import ChangedImages
from dfc.data.collection import Collection, fixed_sample
from dfc.data.pixels.changes import SHIFTS, TOLERANCES
from dfc.data.readers.user_data import read_user_data
from dfc.data.sources.ood_sets import load_ood_set
from dfc.data.splits.stratified import choose_held_out, split_collection
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.guard.calibrate import calibrate
from dfc.guard.inputs import Encoded
from dfc.ood import Features
from dfc.ood.features import required
from dfc.ood.metrics import auroc, fpr95
from dfc.runs.folder import RunFolder

OUTSIDE = ("mnist", "cifar10", "cifar100", "tin", "texture", "chest")
IMAGES, OUTSIDE_IMAGES, SIZE, DRAWS = 2400, 100, 112, 3
SMALL_CLASS, TAUGHT, REJECTS, SHIFTED, FAULTY = 20, 30, 15, 50, 6  # images
_TOLERATING = {"Strict": (), "Tolerant": TOLERANCES}
_RECIPES = {
    "Half the patches": ("flip_zoom", 0.5),
    "Every patch": ("flip_zoom", 0.0),
    "Every patch, varied": ("flip_zoom_vary", 0.0),
}
Figures = dict[str, float]


class Draw(NamedTuple):
    """One choice of held-out classes and test images. Any groups stay whole, and are hidden from the guard."""

    given: Collection
    tested: Collection
    unknown: Collection
    seed: int

    @classmethod
    def of(cls, whole: Collection, seed: int) -> "Draw":
        is_known = ~np.isin(whole.labels, choose_held_out(whole.classes, seed, 1 / 3))
        splits = split_collection(whole.take(np.flatnonzero(is_known)), seed, shares={"train": 0.8, "test": 0.2})
        given, tested = (splits.collection.take(splits.indices(part)) for part in ("train", "test"))
        return cls(given, tested, whole.take(np.flatnonzero(~is_known)), seed)

    def fit(self, **options: Any) -> Guard:
        options.setdefault("filter_image_size", SIZE)
        with tempfile.TemporaryDirectory() as scratch:
            return Guard.fit(listing_of(self.given, scratch), seed=self.seed, device="cpu", **options)


def listing_of(found: Collection, folder: str) -> Path:
    files = [Path(ImageSet.of("", found.images).root or "", name).absolute() for name in found.images.names]
    pd.DataFrame({"file": files, "label": found.labels}).to_csv(listing := Path(folder, "images.csv"), index=False)
    return listing


def read(guard: Guard, found: Collection) -> Features:
    labels = np.array([guard.classes.index(label) if label in guard.classes else -1 for label in found.labels])
    images = ImageSet.of("the test images", found.images, labels=labels)
    return read_features(guard.state.image_encoders(), images, torch.device("cpu"))


def read_outside(guard: Guard, count: int) -> list[Features]:
    sets = (ImageSet.of(name, load_ood_set(name, count)) for name in OUTSIDE)
    return [read_features(guard.state.image_encoders(), images, torch.device("cpu")) for images in sets]


@torch.no_grad()
def alarms(guard: Guard, images: Features) -> float:
    return 100 * (guard.state.scorer(images, guard.false_alarm_rate).kinds > 0).double().mean().item()


@torch.no_grad()
def measure(guard: Guard, known: Features, unknown: Features, outside: list[Features]) -> Figures:
    tested, held_out, *others = (
        guard.state.scorer(part, guard.false_alarm_rate) for part in (known, unknown, *outside)
    )
    caught = (held_out.kinds > 0).double().mean()
    shares = {
        "accuracy": (tested.labels == known.labels).double().mean(),
        "false alarms": (tested.kinds > 0).double().mean(),
        "caught": caught,
        "caught at exactly 5%": (held_out.scores > tested.scores.quantile(0.95)).double().mean(),
        "AUROC": auroc(tested.scores.numpy(), held_out.scores.numpy()),
        "FPR@95 in": fpr95(tested.scores.numpy(), held_out.scores.numpy()),
        "known as foreign": (tested.kinds[tested.kinds > 0] == 2).double().mean(),
        "unknown as foreign": (held_out.kinds[held_out.kinds > 0] == 2).double().mean(),
    }
    if others:
        foreign = torch.cat([other.kinds for other in others])
        shares["outside as foreign"] = (foreign[foreign > 0] == 2).double().mean()
        shares["FPR@95 out"] = np.mean([fpr95(tested.scores.numpy(), other.scores.numpy()) for other in others])
    if guard.state.forecast is None:
        return {name: 100 * float(share) for name, share in shares.items()}
    forecast = guard.evaluate().query("kind == 'unknown' and rate == @guard.false_alarm_rate")["alarms"] / 100
    if len(forecast) and not guard.state.is_tuned:
        shares |= {"forecast": forecast.iloc[0], "its error": abs(forecast.iloc[0] - caught)}
        shares["in range"] = forecast.min() <= caught <= forecast.max()
    return {name: 100 * float(share) for name, share in shares.items()}


def camera_faults(image: Image.Image) -> list[np.ndarray]:
    """A dead sensor, a tenth of the light, heavy noise and lost focus."""
    small = image.resize((SIZE, SIZE))
    pixels = np.asarray(small, dtype=float)
    noisy = pixels + np.random.default_rng(0).normal(0, 40, pixels.shape)
    frames = [0 * pixels, pixels / 10, noisy, np.asarray(small.filter(ImageFilter.GaussianBlur(6)))]
    return [frame.clip(0, 255).astype(np.uint8) for frame in frames]


def untrained(draw: Draw, speed: str = "exact", size: int = SIZE, outsiders: int = OUTSIDE_IMAGES) -> Figures:
    guard = draw.fit(speed=speed, filter_image_size=size)
    rows = np.linspace(0, len(draw.tested.labels) - 1, 5, dtype=int)
    faults = guard([frame for row in rows for frame in camera_faults(draw.tested.images.open(row))])
    as_foreign = 100 * np.mean([verdict.verdict == "out_of_domain" for verdict in faults])
    figures = measure(guard, read(guard, draw.tested), read(guard, draw.unknown), read_outside(guard, outsiders))
    return figures | {"faults as foreign": as_foreign}


def under_shifts(draw: Draw, outsiders: int, tolerate: tuple[str, ...]) -> Figures:
    guard = draw.fit(tolerate=tolerate)
    outside = read_outside(guard, outsiders)
    measured = measure(guard, read(guard, draw.tested), read(guard, draw.unknown), outside)
    figures = {name: measured[name] for name in ("accuracy", "caught", "AUROC", "false alarms")}
    tested = draw.tested.sample(SHIFTED)
    for name in SHIFTS:
        figures[name] = alarms(guard, read(guard, replace(tested, images=ChangedImages.shifted(tested.images, name))))
    frames = [camera_faults(draw.tested.images.open(row)) for row in fixed_sample(len(draw.tested.labels), FAULTY)]
    for name, own in zip(("black", "very dark", "very noisy", "defocused"), zip(*frames, strict=True), strict=True):
        figures[name] = 100 * np.mean([verdict.is_alarm for verdict in guard(own)])
    return figures | {"other domains": fmean(alarms(guard, images) for images in outside)}


def refusals(draw: Draw, outsiders: int) -> Figures:
    """A new class is two sevenths of its batch, if it has so many images."""
    guard, tested, unknown = draw.fit(), draw.tested, draw.unknown

    def is_refused(*parts: Features) -> bool:
        spaces = {name: torch.cat([part.spaces[name] for part in parts]) for name in parts[0].spaces}
        batch = replace(Encoded.of_rows(spaces["domain"]), features=Features.of(spaces))
        try:
            calibrate(guard.state, batch, guard.false_alarm_rate, "alarm")
        except DfcError as error:
            return "--junk genuine" in str(error)  # and not for too few scenes
        return False

    known, new, sample = read(guard, tested), read(guard, unknown), tested.sample(SHIFTED)
    changed = (replace(sample, images=ChangedImages.shifted(sample.images, name)) for name in ("light", "jpeg", "blur"))
    size, are_of_one = round(0.4 * len(known)), [tested.labels == name for name in tested.classes[:3]]
    batches = {
        "known": [[known]],
        "mostly one known class": [[known[is_own], known[~is_own][::5]] for is_own in are_of_one],
        "slightly changed": [[read(guard, images)] for images in changed],
        "with a new class": [[known, new[unknown.labels == name][:size]] for name in unknown.classes],
        "another domain": [[images] for images in read_outside(guard, outsiders)],
    }
    return {name: 100 * fmean(is_refused(*parts) for parts in own) for name, own in batches.items()}


def with_rejects(draw: Draw, outsiders: int) -> Figures:
    """Unknown images are drawn at random to be rejected: from all held-out classes, and then from one alone."""
    guard = draw.fit()
    known, unknown, outside = read(guard, draw.tested), read(guard, draw.unknown), read_outside(guard, outsiders)
    order = np.random.RandomState(draw.seed).permutation(len(unknown))
    is_chosen = draw.unknown.labels[order] == draw.unknown.classes[0]

    def rejecting(rows: np.ndarray) -> Guard:
        return guard.update(reject=[draw.unknown.images.path(row) for row in rows])

    mixed, later = rejecting(order[:REJECTS]), unknown[order[REJECTS:]]
    of_one, same, others = rejecting(order[is_chosen][:REJECTS]), order[is_chosen][REJECTS:], order[~is_chosen]
    return {
        "caught before": alarms(guard, later),
        "caught after": alarms(mixed, later),
        "false alarms before": alarms(guard, known),
        "false alarms after": alarms(mixed, known),
        "other domains before": fmean(alarms(guard, images) for images in outside),
        "other domains after": fmean(alarms(mixed, images) for images in outside),
        "one class before": alarms(guard, unknown[same]),
        "one class after": alarms(of_one, unknown[same]),
        "the others before": alarms(guard, unknown[others]),
        "the others after": alarms(of_one, unknown[others]),
    }


def with_and_without_scenes(draw: Draw) -> Figures:
    figures: Figures = {}
    for name, is_grouped in (("scenes", True), ("no scenes", False)):
        guard = draw.fit(group_near_duplicates=is_grouped, tolerate="none")
        own = measure(guard, read(guard, draw.tested), read(guard, draw.unknown), [])
        figures |= {f"{figure}, {name}": own[figure] for figure in ("false alarms", "caught at exactly 5%")}
    return figures


def small_class(draw: Draw) -> Figures:
    """Each known class is as likely to be the small one. The catch is of the held-out classes."""
    name = draw.given.classes[draw.seed % len(draw.given.classes)]
    own, others = np.flatnonzero(draw.given.labels == name), np.flatnonzero(draw.given.labels != name)
    without = draw._replace(given=draw.given.take(others)).fit(tolerate="none")
    with tempfile.TemporaryDirectory() as scratch:
        taught = without.update(listing_of(draw.given.take(own[:SMALL_CLASS]), scratch))
    small = draw._replace(given=draw.given.take(np.concatenate([others, own[:SMALL_CLASS]]))).fit(tolerate="none")
    later, unknown = read(small, draw.given.take(own[SMALL_CLASS:])), read(small, draw.unknown)
    figures = {
        "caught, whole class": alarms(draw.fit(tolerate="none"), unknown),
        "caught, no such class": alarms(without, unknown),
    }
    for kind, guard in (("small", small), ("taught", taught)):
        figures |= {f"rejected, {kind}": alarms(guard, later), f"caught, {kind}": alarms(guard, unknown)}
    return figures


def tuned(draw: Draw, outsiders: int, **options: Any) -> Figures:
    """After the figures of `measure`, a batch with one new class is searched, and that class is then taught."""
    guard = draw.fit(**options)
    known, unknown = read(guard, draw.tested), read(guard, draw.unknown)
    figures = measure(guard, known, unknown, read_outside(guard, outsiders))
    is_new = draw.unknown.labels == draw.unknown.classes[0]
    first, later = np.split(np.flatnonzero(is_new), [min(TAUGHT, is_new.sum() // 2)])
    batch = [draw.unknown.images.open(row) for row in first]
    batch += [draw.tested.images.open(row) for row in np.linspace(0, len(known) - 1, 2 * len(first), dtype=int)]
    is_found = guard.discover(batch)["verdict"].ne("known")
    with tempfile.TemporaryDirectory() as scratch:
        taught = guard.update(listing_of(draw.unknown.take(first), scratch))
    decisions = taught.state.scorer(unknown[later], taught.false_alarm_rate)
    is_learnt = (decisions.kinds == 0) & (decisions.labels == len(guard.classes))
    return figures | {
        "discovered": 100 * is_found[: len(first)].mean(),
        "taught and accepted": 100 * is_learnt.double().mean().item(),
        "false alarms after": alarms(taught, known),
        "tuned": 100 * guard.state.is_tuned,
    }


def discovered(draw: Draw) -> Figures:
    """In a batch of all the known test images, and half as many of one new class. A refusal finds nothing."""
    guard, new = draw.fit(tolerate="none"), np.flatnonzero(draw.unknown.labels == draw.unknown.classes[0])
    known = len(draw.tested.labels)
    batch = [*map(draw.tested.images.path, range(known)), *map(draw.unknown.images.path, new[: known // 2])]
    try:
        is_found = guard.discover(batch)["verdict"].ne("known").to_numpy()
    except DfcError:
        return {"found": 0, "false discoveries": 0, "refused": 100}
    false_share = is_found[:known].sum() / max(1, is_found.sum())
    return {"found": 100 * is_found[known:].mean(), "false discoveries": 100 * false_share, "refused": 0}


def trained(path: Path) -> Figures:
    run = Run(path)
    known, unknown, *outside = (run.features(name) for name in ("test", "adjacent", *OUTSIDE))
    alone = 100 * known.space("logits").argmax(dim=1).eq(required(known.labels, "labels")).double().mean().item()
    return {"network alone": alone} | measure(Guard.load(path, device="cpu"), known, unknown, outside)


def measure_folder(folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, str, Figures]]:
    """The table, the row and the figures of each guard."""
    if runs := list(RunFolder.below(folder)):
        yield from (("Runs", str(run.record().dataset), trained(run.path)) for run in runs)
        return
    whole = read_user_data(folder, group_pattern=arguments.true_groups).sample(arguments.images)
    draws = [Draw.of(whole, seed) for seed in arguments.seeds]
    if arguments.show == "small":
        yield from (("A small class", folder.name, small_class(draw)) for draw in draws)
    elif arguments.show == "shifts":
        for draw in draws:
            yield from (
                (table, folder.name, under_shifts(draw, arguments.outside, kinds))
                for table, kinds in _TOLERATING.items()
            )
    elif arguments.show == "rejects":
        yield from (("Rejects", folder.name, with_rejects(draw, arguments.outside)) for draw in draws)
    elif arguments.show == "discover":
        yield from (("As they are", folder.name, discovered(draw)) for draw in draws)
        with tempfile.TemporaryDirectory() as scratch:
            copies = augmented_copies(whole, Path(scratch))
            yield from (("Copies", folder.name, discovered(Draw.of(copies, seed))) for seed in arguments.seeds)
    elif arguments.show == "vetting":
        yield from (("Refused", folder.name, refusals(draw, arguments.outside)) for draw in draws)
    elif arguments.show == "recipes":
        for draw, (name, (augmentation, dropout)) in product(draws, _RECIPES.items()):
            with patch.multiple("dfc.training.tuning", AUGMENTATION=augmentation, PATCH_DROPOUT=dropout):
                guard = draw.fit(tune=True)
            yield name, folder.name, measure(guard, read(guard, draw.tested), read(guard, draw.unknown), [])
    elif arguments.show == "tuned":
        for draw in draws:
            yield "Frozen, exact", folder.name, tuned(draw, arguments.outside, filter_image_size=arguments.size)
            for speed in arguments.speeds:
                options = {"tune": True, "speed": speed, "filter_image_size": arguments.size}
                yield f"Tuned, {speed}", folder.name, tuned(draw, arguments.outside, **options)
    elif arguments.show == "untrained":
        yield from (("Untrained", folder.name, untrained(draw, outsiders=arguments.outside)) for draw in draws)
    elif arguments.true_groups:
        yield from (("Related images", folder.name, with_and_without_scenes(draw)) for draw in draws)
    else:
        yield from (("Independent images", folder.name, with_and_without_scenes(draw)) for draw in draws)
        with tempfile.TemporaryDirectory() as scratch:
            copies = augmented_copies(whole, Path(scratch))
            for seed in arguments.seeds:
                yield "Related images", f"{folder.name}, copied", with_and_without_scenes(Draw.of(copies, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument(
        "--show",
        choices=("untrained", "shifts", "rejects", "related", "small", "discover", "vetting", "recipes", "tuned"),
        default="untrained",
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=range(DRAWS), help="one for each draw")
    parser.add_argument("--images", type=int, default=IMAGES, help="the most that are taken from a folder")
    parser.add_argument("--outside", type=int, default=OUTSIDE_IMAGES, help="images of each out-of-domain set")
    parser.add_argument("--true-groups", metavar="PATTERN", help="for related images: keeps test subjects apart")
    parser.add_argument("--speeds", nargs="+", default=["exact"], help="of the tuned guards")
    parser.add_argument("--size", type=int, default=SIZE, help="of the images, with `--show tuned`")
    parser.add_argument("--log", type=Path, help="a JSON Lines file, which gains each guard's figures")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rows = []
    for folder in arguments.folders:
        for table, name, figures in measure_folder(folder, arguments):
            rows.append({"table": table, "dataset": name, **figures})
            if arguments.log:
                pd.DataFrame(rows[-1:]).to_json(arguments.log, orient="records", lines=True, mode="a")
    print_tables(rows)


def print_tables(rows: list[dict[str, Any]]) -> None:
    """The means by `dataset`, for each `table`."""
    for table, own in pd.DataFrame(rows).groupby("table", sort=False):
        means = own.dropna(axis=1, how="all").groupby("dataset", sort=False).mean(numeric_only=True)
        means.loc["Mean"] = means.mean()
        print(f"\n| {table} |", " | ".join(means.columns), "|")
        for name, row in means.iterrows():
            print(f"| {name} |", " | ".join(f"{figure:.1f}" for figure in row), "|")


if __name__ == "__main__":
    main()
