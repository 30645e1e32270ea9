"""Which of a guard's images calibrate, and what to say if its scenes are too few."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dfc.data.collection import Collection
from dfc.data.manifest import Manifest
from dfc.data.splits.stratified import split_scenes
from dfc.errors import DfcError
from dfc.guard.junk import can_pay_for
from dfc.ood import kernel
from dfc.ood.conformal import images_for_ranks, images_needed
from dfc.ood.detectors.layered import Layered
from dfc.ood.precision import full_precision

_FOLDS, _MOST_TRIED = 5, 2000
_MOST_NAMED = 5
_MOST_UNUSED = 0.03  # of the rate


class Plan(NamedTuple):
    """How a pool of images is divided."""

    calibration_shares: tuple[float, ...]  # in the order of preference
    others: dict[str, float]  # shares of the rest


LEARNING = Plan((0.2, 0.25, 0.3, 0.35, 0.4), {"train": 1.0})
# A classifier has its scales set on `val`, which it has not been trained on either.
AROUND_A_CLASSIFIER = LEARNING._replace(others={"train": 0.75, "val": 0.25})
UNSEEN = Plan((0.5,), {"val": 1.0})


class TooFewScenes(DfcError):
    """No split of the scenes can promise the rate. `manifest` is the one that comes nearest."""

    def __init__(self, manifest: Manifest) -> None:
        super().__init__("There are too few scenes.")
        self.manifest = manifest


def split_for_rate(collection: Collection, plan: Plan, rate: float, seed: int) -> Manifest:
    """With the first share whose threshold is not the highest calibration score, which one stray image could be.

    If no share gives that, the one that comes nearest serves. The choice looks at counts alone.
    """
    tried = []
    for share in plan.calibration_shares:
        shares = {name: own * (1 - share) for name, own in plan.others.items()} | {"calibration": share}
        tried.append(_with_every_class_learnt(split_scenes(collection, seed, shares)))
        if _ranks_left(tried[-1], rate) >= 2:
            return _filling_the_rate(tried[-1], max(plan.calibration_shares), rate, seed)
    best = max(tried, key=lambda manifest: math.floor(_ranks_left(manifest, rate)))
    if _calibrating(best) < images_needed(rate) or not can_pay_for(
        _uncovered(best).mean(), _calibrating(best), rate, seed
    ):
        raise TooFewScenes(max(tried, key=lambda manifest: _ranks_left(manifest, rate)))
    return best


def check_size(images: int, plan: Plan, rate: float) -> None:
    """Refuse too few distinct images, before any network runs."""
    if round(max(plan.calibration_shares) * images) < images_needed(rate):
        raise DfcError(
            f"{_needs(plan, rate)}, and there are {images:,} distinct image(s). Add images of other subjects, or raise "
            "the rate."
        )


def explain_too_few(manifest: Manifest, frozen: Tensor, given_scenes: int, plan: Plan, rate: float) -> DfcError:
    """What is missing, what can be measured all the same, and the options. `given_scenes` is before the search."""
    scenes, calibrating, uncovered = len(set(manifest.scenes)), _calibrating(manifest), _uncovered(manifest)
    sentences = [f"These {len(uncovered):,} images show {scenes:,} scene(s), of which {calibrating:,} can calibrate."]
    if calibrating < images_needed(rate):
        sentences.append(f"{_needs(plan, rate)}.")
    if uncovered.any():
        names = sorted(set(manifest.collection.labels[uncovered]))
        named = ", ".join(names[:_MOST_NAMED]) + (", ..." if len(names) > _MOST_NAMED else "")
        sentences.append(
            f"{len(names):,} class(es), with {uncovered.mean():.1%} of the images, have too few scenes to give a "
            f"calibration image ({named}), so any of their images may be a false alarm. Each needs at least three."
        )
    sentences += _accuracy_by_scene(manifest, frozen)
    options = ["photograph other subjects or make more visits, since more frames of the same scenes add nothing"]
    options += ["merge or drop the classes that have too few"] if uncovered.any() else []
    lowest = math.ceil(100 * (uncovered.mean() + 2 / (calibrating + 1))) / 100
    options += [f"raise the rate, to about {lowest:g} (--false-alarm-rate)"] if lowest < 0.5 else []
    sentences.append(f"You can {'; or '.join(options)}.")
    if scenes < given_scenes:
        sentences.append(
            "Subjects that look alike, such as parts on one fixture, cannot be told from frames of one subject. If "
            "each image shows another subject, add --no-group-near-duplicates (`group_near_duplicates=False`). If some "
            "repeat, also name the subjects with --group-column or --group-pattern."
        )
    return DfcError(" ".join(sentences))


def _needs(plan: Plan, rate: float) -> str:
    needed = images_needed(rate)
    return (
        f"A false-alarm rate of {rate:g} needs at least {needed:,} calibration images from different scenes, so "
        f"{math.ceil(needed / max(plan.calibration_shares)):,} scenes or more in all"
    )


def _filling_the_rate(manifest: Manifest, most_share: float, rate: float, seed: int) -> Manifest:
    """With further calibration scenes, drawn at random, if too few for a whole rank would leave some rate unused.

    At 5%, 118 calibration images give five alarming ranks, or 4.2%, and 119 give six.
    """
    count, spare = _calibrating(manifest), np.unique(manifest.scenes[manifest.indices("train")])
    ranks = round(rate * (count + 1), 6)
    wanted = images_for_ranks(math.ceil(ranks), rate)
    if math.floor(ranks) >= (1 - _MOST_UNUSED) * ranks or wanted > most_share * len(set(manifest.scenes)):
        return manifest
    is_drawn = np.isin(manifest.scenes, np.random.RandomState(seed).permutation(spare)[: wanted - count])
    return _with_every_class_learnt(replace(manifest, parts=np.where(is_drawn, "calibration", manifest.parts)))


def _with_every_class_learnt(manifest: Manifest) -> Manifest:
    """Scenes that show several classes can leave one of them with nothing to learn from."""
    parts, labels = manifest.parts.copy(), manifest.collection.labels
    for name in sorted(set(labels) - set(labels[parts == "train"])) if "train" in parts else []:
        parts[manifest.scenes == manifest.scenes[labels == name][0]] = "train"
    return replace(manifest, parts=parts)


def _calibrating(manifest: Manifest) -> int:
    return len(set(manifest.scenes[manifest.indices("calibration")]))


def _uncovered(manifest: Manifest) -> np.ndarray:
    """[N] whether each image's class gives no calibration image."""
    labels = manifest.collection.labels
    covered = set(labels[manifest.indices("calibration")])
    return np.array([label not in covered for label in labels])


def _ranks_left(manifest: Manifest, rate: float) -> float:
    """How many of the calibration images' ranks raise an alarm, once the rate has paid for the uncovered classes."""
    return round((rate - _uncovered(manifest).mean()) * (_calibrating(manifest) + 1), 6)


@full_precision(torch.device("cpu"))
def _accuracy_by_scene(manifest: Manifest, frozen: Tensor) -> list[str]:
    """Cross-validated. An image counts only if other scenes of its class were learnt."""
    labels = torch.from_numpy(np.unique(manifest.collection.labels.astype(str), return_inverse=True)[1])
    if not labels.any():
        return []
    rows = kernel.choose_landmarks(labels, _MOST_TRIED)
    frozen, labels = frozen[rows], labels[rows]
    _, firsts, scene_of = np.unique(manifest.scenes[rows.numpy()], return_index=True, return_inverse=True)
    folds = (labels[firsts].argsort(stable=True).argsort() % _FOLDS)[scene_of]
    right = tested = 0
    for fold in folds.unique():
        learnt, is_tested = labels[folds != fold], (folds == fold) & torch.isin(labels, labels[folds != fold])
        if is_tested.any() and len(learnt.unique()) > 1:
            detector = Layered()
            detector.learn(frozen[folds != fold], learnt)
            right += int(
                (learnt.unique()[detector.outputs(frozen[is_tested]).argmax(dim=1)] == labels[is_tested]).sum()
            )
            tested += int(is_tested.sum())
    if not tested:
        return ["Accuracy cannot be measured either, since that needs classes with two scenes."]
    return [f"Accuracy, cross-validated by scene, is {right / tested:.1%} on {tested:,} images."]
