"""Which images a guard must not use: those that it has seen before, and those that are alone in their class."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dfc.errors import DfcError
from dfc.guard.inputs import Encoded
from dfc.guard.state import GuardState
from dfc.ood import kernel
from dfc.ood.scenes import related_to

_SAME = 1e-5  # a squared distance, over the squared length, that only float16's rounding explains
_STRAY_SHARE = 0.005  # of the images, too few to move a figure


def are_copies(features: Tensor, others: Tensor) -> np.ndarray:
    """[N] whether each is one of the `others`, whatever the size and the origin of the features."""
    if not len(features) or not len(others):
        return np.zeros(len(features), dtype=bool)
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


def without_learnt(state: GuardState, batch: Encoded) -> Encoded:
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


def without_single_images(batch: Encoded, known: Sequence[str] = ()) -> Encoded:
    """One image cannot show how a new class varies, so nearly all of its other images would be alarms."""
    labels = batch.found.labels
    sizes = Counter(label for label, _ in set(zip(labels, batch.found.images.digests, strict=True)))
    is_single = np.array([sizes[label] < 2 and label not in known for label in labels])
    names = ", ".join(map(repr, labels[is_single][:5]))
    return batch.without(is_single, f"are the only ones of their classes ({names}), and a class needs two or more")
