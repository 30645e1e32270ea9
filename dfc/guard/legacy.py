"""Guards of format versions 1 to 3, brought to today's format as they are loaded. They keep their verdicts."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dfc.data.pixels.mapping import PixelMapping, without_tags
from dfc.errors import DfcError
from dfc.guard.allowances import Scored
from dfc.guard.networks import States
from dfc.guard.rejects import Rejects
from dfc.guard.scorer import Scorer
from dfc.ood import kernel
from dfc.ood.damping import Damping
from dfc.ood.detector import Reading
from dfc.ood.detectors.fused import CLASSIFIER_TERM, DOMAIN_TERM, Fused
from dfc.ood.detectors.layered import Layered
from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.features import Features
from dfc.ood.geometry import Geometry
from dfc.ood.neighbours import unit


class Version1Scorer(Scorer):
    """The `fused` score, with which no guard is fitted any more."""

    temperature: Tensor
    domain_level: Tensor  # the domain term's surprise beyond which an alarm is `out_of_domain`
    can_learn = False

    def __init__(self, fused: Fused) -> None:
        super().__init__(fused)
        self.gallery_geometry = Geometry()
        self._declare("temperature", "domain_level")

    @property
    def layered(self) -> Layered:
        raise DfcError("A guard of format version 1 cannot learn more. Fit a new one on the old and the new images.")

    @property
    def geometry(self) -> Geometry:
        return self.gallery_geometry

    def frozen(self, batch: Features) -> Tensor:
        return unit(batch.space("domain"))

    def examine(self, batch: Features) -> Scored:
        parts = [part(batch) for part in self.fused.parts]
        domain = list(self.fused.terms).index(DOMAIN_TERM)
        surprise: Any = self.fused.surprises[domain]
        logits, remoteness = self._class_logits(batch) / self.temperature, parts[domain] / surprise.usual_score
        return Scored(self.fused.combine(parts), logits, remoteness, surprise(parts[domain]) > self.domain_level)

    def _class_logits(self, batch: Features) -> Tensor:
        """The classifier's own or, where it has none, those of the nearest class mean."""
        if batch.logits is not None:
            return batch.logits
        parts = dict(zip(self.fused.terms, self.fused.parts, strict=True))
        detector = parts.get(CLASSIFIER_TERM, parts[DOMAIN_TERM])
        if isinstance(detector, Reading):
            batch, detector = batch.reading(detector.space), detector.detector
        assert isinstance(detector, Mahalanobis)
        return -detector.class_distances(batch.features).float() / 2


def upgrade(description: dict[str, Any], states: States) -> None:
    """Change both in place."""
    if description["format_version"] < 3:
        _to_version_3(description, states)
    scorer = states["scorer"]
    for name in ("held_out_scores", "held_out_labels"):
        scorer.pop(name, None)
    for name in ("takes_any_label", "takes_foreign"):
        scorer[f"class_ranks.{name}"] = torch.ones(len(scorer["class_ranks.classes"]), dtype=torch.bool)
    scorer["allowances.factors"], scorer["allowances.limits"] = torch.empty(0), torch.empty(0)
    for name, unfitted in (("damping", Damping()), ("rejects", Rejects())):
        scorer |= unfitted.state_dict(prefix=f"{name}.")
    description |= {"fixed_alarms": 0, "junk_shares": [], "tolerates": [], "site": None}
    _keep_reading_of_files(description)


def _keep_reading_of_files(description: dict[str, Any]) -> None:
    """These guards were calibrated on files whose tags were not followed."""
    views = [encoder["preprocessing"] for encoder in (description["encoders"] or {}).values()]
    mapping = next((PixelMapping(**view["mapping"]) for view in views if view.get("mapping")), None)
    for view in views:
        view["mapping"] = without_tags(mapping)


def _to_version_3(description: dict[str, Any], states: States) -> None:
    """The names of the training images are kept only until the guard is saved again."""
    if description["format_version"] == 1:
        _describe_encoders(description)
    scorer, memory, gallery = states["judge"], states["memory"], description["gallery"]
    if DOMAIN_TERM in description["terms"]:
        memory = _examples_from_gallery(description, states)
    ranked, fitted = scorer["class_ranks.classes"], int(memory["fitted_classes"])
    scorer["class_ranks.is_promised"] = torch.ones(len(ranked), dtype=torch.bool)
    states["scorer"], states["forecast"] = scorer, states["rehearsal"]
    states["learnt"] = {"labels": memory["landmark_labels"], "scenes": memory["landmark_scenes"]}
    states["learnt"]["is_tuned_on"] = torch.zeros_like(memory["landmark_labels"], dtype=torch.bool)
    packed = [key for key in memory if key.startswith("calibration.")]
    states["calibration"] = {key.removeprefix("calibration."): memory[key] for key in packed}

    root, rehearsal = gallery["root"] or "", description.get("rehearsal") or {}
    paths = [str(path) if (path := Path(root, name)).is_absolute() else "" for name in gallery["names"]]
    description["gallery"] = {"digests": [""] * len(paths), "labels": gallery["labels"], "given_paths": paths}
    description["forecast"] = rehearsal and {"names": rehearsal["names"], "alone": rehearsal["alone"]}
    description |= {"fitted_classes": fitted, "per_class": bool((ranked < fitted).any()), "groups_scenes": True}
    description |= {"is_tuned": False, "blank_rule": {}, "uncovered": rehearsal.get("uncovered", 0.0)}


def _describe_encoders(description: dict[str, Any]) -> None:
    """Version 1 listed the networks' preprocessing by position."""
    networks = {"domain": {"name": description["domain_network"], "architecture": None}}
    if description["classifier"] is not None:
        networks["classifier"] = description["classifier"]
    views = dict(zip(networks, description["preprocessing"], strict=True))
    description["encoders"] = {role: {"network": networks[role], "preprocessing": views[role]} for role in views}


def _examples_from_gallery(description: dict[str, Any], states: States) -> dict[str, Tensor]:
    """Version 1 kept nothing else of its images. Its scorer gains the tensors that it lacks."""
    places = {name: place for place, name in enumerate(description["classes"])}
    labels = torch.tensor([places.get(name, 0) for name in description["gallery"]["labels"]])
    rows, blank = kernel.choose_landmarks(labels, kernel.MOST_LANDMARKS), Version1Scorer(Fused({}, lambda _: Layered()))
    blank.geometry.fit(states["gallery"]["features"].float(), labels.unique(return_inverse=True)[1], rows)
    for name, tensor in blank.state_dict().items():
        states["judge"].setdefault(name, tensor)
    return {
        "fitted_classes": torch.tensor(max(1, len(places))),
        "landmark_labels": labels[rows],
        "landmark_scenes": rows,
    }
