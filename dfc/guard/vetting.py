"""Images without labels are said to be of known classes. These checks refuse a batch that shows otherwise."""

import numpy as np
import torch
from torch import Tensor

from dfc.data.collection import fixed_sample
from dfc.data.manifest import are_junk
from dfc.errors import DfcError
from dfc.guard.diagnosis import MOST_SCENES, Change, Seen
from dfc.guard.discover import Finds, search
from dfc.guard.inputs import Encoded, list_names
from dfc.guard.state import GuardState
from dfc.ood.conformal import chance_of_alarms
from dfc.ood.kernel import choose_landmarks
from dfc.ood.remoteness import OTHER_DOMAIN
from dfc.ood.shift import LEVEL, kept_variation

ORDINARY = 0.25  # this quantile of a batch stands for its ordinary images, even if most of it is junk
_DISCOVERY_RATE = 0.1  # as `discover` has by default, so that it shows the same images
_LEAST_KEPT = 0.4  # of photographs' variation; sketches of their subjects keep a little more, and digits less
_IF_KNOWN = "If they are of its classes, give their labels, or add `--junk genuine` (in Python the argument is `junk`)."


def check_is_same_domain(state: GuardState, batch: Encoded) -> None:
    """Refuse a batch that is foreign as a whole, unless a shift of the known images explains it."""
    scored = state.scorer.examine(batch.features)
    if scored.remoteness.quantile(ORDINARY) <= OTHER_DOMAIN or are_junk(batch.manifest.flags).mean() > 0.5:
        return
    if not _is_a_shift(state, state.scorer.frozen(batch.features), scored.labels):
        raise DfcError(
            "These images are unlike those that the guard knows, and no shift of the whole batch explains it. "
            f"Calibrating on them would make it accept foreign images. {_IF_KNOWN} "
            "If they are something else that you mean to guard, fit anew."
        )


def _is_a_shift(state: GuardState, features: Tensor, labels: Tensor) -> bool:
    """Whether the images of each label, once moved onto that class, lie near it and vary as its images do.

    Nearness alone would pass any domain that is narrower than the guard's, such as digits or X-rays.
    """
    scorer, learnt = state.scorer, state.learnt
    means = learnt.class_means()
    residuals = features.clone()
    for label in labels.unique():
        residuals[labels == label] -= features[labels == label].mean(dim=0)
    if scorer.examine_frozen(residuals + means[labels]).remoteness.median() > OTHER_DOMAIN:
        return False
    known = learnt.take(learnt.one_of_each_scene())
    known = known.take(choose_landmarks(known.labels, 2 * MOST_SCENES))
    usual, new = known.features - means[known.labels], residuals[fixed_sample(len(residuals), MOST_SCENES)]
    return kept_variation(usual / scorer.geometry.spread, new / scorer.geometry.spread) >= _LEAST_KEPT


def find_strangers(state: GuardState, batch: Encoded, change: Change, rate: float) -> np.ndarray:
    """The rows that a search for new images finds, the plainest first, if the `rate` cannot pay for so many.

    After a change of source every image would be found, so none is.
    """
    if state.calibration is None or change is Change.SHIFT:
        return np.empty(0, dtype=int)
    scored = state.scorer.examine(batch.features)
    seen = Seen(state.scorer.frozen(batch.features), scored.labels, scored.scores)
    # The calibration images lack these classes, which is a reason to calibrate.
    lacking = torch.tensor([state.classes.index(name) for name in state.uncalibrated], dtype=torch.long)
    is_comparable = ~torch.isin(scored.labels, lacking)
    # Images of one class give each other away, whereas a mixed bag shows better image by image.
    for singly in [True] if change is Change.SLIGHT else [False, True]:
        finds = search(state, seen, batch.manifest.scenes, is_comparable, _DISCOVERY_RATE, singly=singly)
        if _are_too_many(finds, len(state.calibration), rate):
            plainest_first = finds.p.numpy()[finds.scene_of].argsort(kind="stable")
            return plainest_first[finds.is_found.numpy()[finds.scene_of[plainest_first]]]
    return np.empty(0, dtype=int)


def _are_too_many(finds: Finds, calibration_images: int, rate: float) -> bool:
    found, scenes = int(finds.is_found.sum()), len(finds.firsts)
    if found <= rate * scenes:
        return False
    return chance_of_alarms(found, scenes, calibration_images, finds.p[finds.is_found].max().item()) < LEVEL


def too_many_strangers(batch: Encoded, rows: np.ndarray) -> DfcError:
    """The refusal, which names the first files."""
    finding = (
        f"{len(rows):,} of these {len(batch):,} images, and perhaps more, stand out from the guard's known ones, as if "
        "they were of a new class or from a second source"
    )
    remedy = (
        "Calibrating on them would make the guard accept their like. `discover` and `score` show them with `--html`. "
        f"If they are new to it, take out all of their kind, or teach it with `dfc guard update`. {_IF_KNOWN}"
    )
    return DfcError(f"{list_names(finding, batch.found.images.names[rows])}\n{remedy}")
