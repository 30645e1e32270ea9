"""Which images a guard must not use: those that it has seen before, and those that are foreign to the rest."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dfc.errors import DfcError
from dfc.guard.inputs import Batch
from dfc.guard.state import Examples, GuardState
from dfc.ood import kernel, suspects
from dfc.ood.features import Features
from dfc.ood.precision import full_precision
from dfc.ood.scenes import related_to

log = logging.getLogger(__name__)

_SAME = 1e-5  # a squared distance, over the squared length, that only float16's rounding explains
_STRAY_SHARE = 0.005  # of the images, too few to move a figure
_MOST_SUSPECTS = 3
_MOST_JUNK = 1 / 3
_TAIL = 1.5  # times the remoteness that all but 2% of the present calibration images stay below


def are_copies(features: Tensor, others: Tensor) -> np.ndarray:
    """[N] whether each is one of the `others`, whatever the size and the origin of the features."""
    larger = max(features, others, key=len)
    centre, spread = larger.mean(dim=0), larger.std(dim=0, correction=0)
    spread = spread.clamp(min=0.1 * spread.mean().item() + 1e-30)
    known, found = (others - centre) / spread, []
    for chunk in features.split(kernel.CHUNK):
        points = (chunk - centre) / spread
        nearest = torch.stack(
            [kernel.distances_between(points, some).amin(dim=1) for some in known.split(kernel.CHUNK)]
        )
        found.append(nearest.amin(dim=0) <= _SAME * points.square().sum(dim=1))
    return torch.cat(found).numpy()


def are_seen(features: Tensor, known: Tensor, labels: Tensor | None, *, groups_scenes: bool) -> np.ndarray:
    """[N] whether each is a `known` image or, if scenes are grouped, shows the subject of one."""
    classes = np.zeros(len(known)) if labels is None else labels.numpy()
    is_seen = are_copies(features, known)
    if groups_scenes and not is_seen.all():  # without the copies, which would make the others look related too
        is_seen[~is_seen] = related_to(features[~is_seen], known, classes)
    return is_seen


def without_learnt(state: GuardState, batch: Batch) -> Batch:
    """Images that were learnt score lower than new ones, so they can neither set a rate nor test one."""
    features, gallery = state.scorer.frozen(batch.features), state.gallery
    is_listed = np.isin(batch.found.images.digests.astype(str), gallery.digests)
    # Of some training images it may keep only digests, or nothing.
    if gallery.is_sample or len(gallery.labels) > len(state.learnt.labels):
        is_doubtful = is_listed if gallery.is_sample else are_copies(features, state.learnt.features) & ~is_listed
        if is_doubtful.mean() > _STRAY_SHARE:
            raise DfcError(
                f"At least {is_doubtful.sum():,} of these {len(batch):,} images are ones that the guard was fitted on, "
                "which would flatter it, and it cannot tell which of the others are. Give images that it never saw."
            )
    is_seen = are_seen(features, state.learnt.features, state.learnt.labels, groups_scenes=state.groups_scenes)
    return batch.without(is_listed | is_seen, "are ones that the guard was fitted on, or show the same scenes")


def without_foreign(batch: Batch, learnt: Examples | None = None) -> Batch:
    """A guard accepts anything that resembles what it has learnt. Doubtful labels are named too, and kept.

    Beside `learnt` examples, the batch's classes count as further ones, since it may teach a class quite a new look.
    """
    classes, numbers = np.unique(batch.found.labels.astype(str), return_inverse=True)
    features, labels, scenes = batch.frozen, torch.from_numpy(numbers), torch.from_numpy(batch.scenes)
    outputs = batch.features.space("domain")
    if learnt is not None:
        outputs = features = torch.cat([features, learnt.features])
        labels = torch.cat([labels, learnt.labels + len(classes)])
        scenes = torch.cat([scenes, learnt.scenes + len(batch)])
    if len(scenes.unique()) < suspects.FEWEST_IMAGES:
        return batch
    with full_precision(features.device):
        found = suspects.find_suspects(features, outputs, labels, scenes)
        is_foreign = suspects.clearly_foreign(features, labels, scenes, found)[: len(batch)]
    if learnt is None and len(worst := found.mislabelled[:_MOST_SUSPECTS]):
        names = batch.found.images.names
        lines = [f"{names[row]} looks like {classes[found.likelier[row]]}, not {classes[labels[row]]}" for row in worst]
        log.warning("\n  ".join(["Some labels are doubtful; `dfc data audit` lists them all. The worst are:", *lines]))
    return batch.without(is_foreign.numpy(), "are clearly foreign to the others")


def without_single_images(batch: Batch, known: Sequence[str] = ()) -> Batch:
    """One image cannot show how a new class varies, so nearly all of its other images would be alarms."""
    labels = batch.found.labels
    sizes = Counter(label for label, _ in set(zip(labels, batch.found.images.digests, strict=True)))
    is_single = np.array([sizes[label] < 2 and label not in known for label in labels])
    names = ", ".join(map(repr, labels[is_single][:5]))
    return batch.without(is_single, f"are the only ones of their classes ({names}), and a class needs two or more")


def without_junk(state: GuardState, batch: Batch) -> Batch:
    """For calibration. A new camera may move every image, so junk is what is remote beside the batch's own images.

    Images that are merely unusual stay: without them the threshold would be too low.
    """
    scored = state.scorer.examine(batch.features)
    level = suspects.OTHER_DOMAIN
    if state.calibration is not None:
        level = max(level, _TAIL * state.scored_calibration.remoteness.quantile(0.98).item())
    usual = max(1, scored.remoteness.quantile(0.25).item())
    if usual > level and _remoteness_without_shift(state, batch, scored.labels) > level:
        raise DfcError(
            "These images are unlike those that the guard knows, and no shift of the whole batch explains it. "
            "Calibrating on them would make it accept foreign images. If they are what you mean to guard, fit anew."
        )
    is_junk = scored.remoteness > level * usual
    if is_junk.double().mean() > _MOST_JUNK:
        raise DfcError(
            f"{int(is_junk.sum()):,} of these {len(batch):,} images are foreign to the guard, and unlike the others. "
            "Calibrate on images of known classes from one source."
        )
    return batch.without(is_junk.numpy(), "are clearly foreign to the guard, and will stay alarms")


def _remoteness_without_shift(state: GuardState, batch: Batch, labels: Tensor) -> float:
    """The median, once the images that get each label are moved onto that class's centre."""
    features, learnt = state.scorer.frozen(batch.features).clone(), state.learnt
    for label in labels.unique():
        own = labels == label
        features[own] += learnt.features[learnt.labels == label].mean(dim=0) - features[own].mean(dim=0)
    spaces = batch.features.spaces | {state.scorer.space: features}
    return state.scorer.examine(Features.of(spaces)).remoteness.median().item()
