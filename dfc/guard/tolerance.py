"""Teaching a guard which small changes of its images mean nothing."""

from collections.abc import Collection

import numpy as np
import torch

from dfc.data.changed import ChangedImages
from dfc.data.collection import fixed_sample
from dfc.data.pixels.changes import TOLERANCES
from dfc.errors import DfcError, suggestion
from dfc.features.encoder import Encoder
from dfc.features.indexed import encode
from dfc.features.sets import ImageSet
from dfc.ood.damping import Damping
from dfc.ood.detectors.fused import frozen_space
from dfc.ood.features import Features
from dfc.ood.precision import full_precision

_MOST_COPIES, _MOST_OF_AN_IMAGE = 600, 3


def tolerances_named(names: str | Collection[str] | None) -> tuple[str, ...]:
    """In their usual order. `none`, None and an empty list all give none."""
    given = {names} if isinstance(names, str) else set(names or ())
    if given == {"none"}:
        return ()
    if unknown := sorted(map(str, given - set(TOLERANCES))):
        raise DfcError(
            f"A guard can tolerate any of {', '.join(TOLERANCES)}, or `none` alone, but not {unknown[0]!r}."
            f"{suggestion(unknown[0], TOLERANCES)}"
        )
    return tuple(kind for kind in TOLERANCES if kind in given)


def fit_damping(
    encoder: Encoder, learnt: ImageSet, features: Features, kinds: Collection[str], device: torch.device
) -> Damping:
    """From varied copies of images that are learnt, and never of those that calibrate. `features` are theirs."""
    damping, space = Damping(), frozen_space(features.offers)
    rows = np.tile(fixed_sample(len(learnt), _MOST_COPIES), _MOST_OF_AN_IMAGE)[:_MOST_COPIES]
    copies = ChangedImages.varied(learnt.source, learnt.indices[rows], kinds, encoder.preprocessing.size)
    changed = encode(encoder, ImageSet.of("varied copies", copies), device)[space]
    with full_precision(torch.device("cpu")):
        damping.fit(features.space(space)[rows], changed)
    return damping
