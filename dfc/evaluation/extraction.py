"""Features from networks, for an evaluation that has them at hand."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch

from dfc.evaluation.settings import EvaluationSettings
from dfc.features import ranks
from dfc.features.encoder import Encoders
from dfc.features.indexed import read_features
from dfc.features.sets import ImageSet
from dfc.ood.features import Features
from dfc.runs.features import FeatureStore, Origin


@dataclass(frozen=True)
class Extraction:
    """Calls are collective. With a `store`, the first rank keeps there all that is read."""

    encoders: Encoders
    settings: EvaluationSettings
    device: torch.device
    store: FeatureStore | None = None

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """By role."""
        return {role: encoder.fingerprint() for role, encoder in self.encoders.roles.items()}

    @property
    def unfiltered(self) -> Self:
        """The same, with the classifier alone."""
        return replace(self, encoders=Encoders(classifier=self.encoders.roles["classifier"]))

    def __call__(self, image_set: ImageSet) -> Features:
        features = read_features(self.encoders, image_set, self.device)
        if self.store is not None and ranks.rank() == 0:
            self.store.write(image_set, features, origin_of(image_set.name, features, self.settings, self.fingerprints))
        return features

    def for_detectors(self, image_set: ImageSet) -> Features:
        """The same, on the device where detectors work."""
        return self(image_set).to(detector_device(self.device))


def detector_device(device: torch.device) -> torch.device:
    """Detectors need float64, which Apple's GPUs lack."""
    return device if device.type == "cuda" else torch.device("cpu")


def origin_of(name: str, features: Features, settings: EvaluationSettings, fingerprints: dict[str, str]) -> Origin:
    """What is stored with a set that those encoders have just read."""
    filter_request = settings.filter_request if "domain" in fingerprints else None
    return Origin(settings.request_for(name), filter_request, fingerprints, sorted(features.offers))
