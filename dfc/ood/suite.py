"""Detectors by name, fitted and scored together so that nothing they share is computed twice."""

import copy
import re
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from dfc.errors import DfcError, suggestion
from dfc.ood.detector import Combination, Detector, Reading
from dfc.ood.detectors.ash import ASH
from dfc.ood.detectors.class_margin import ClassMargin
from dfc.ood.detectors.disagreement import Disagreement
from dfc.ood.detectors.domain_filter import PAPER_KS, DomainDistance, DomainFilter
from dfc.ood.detectors.energy import Energy
from dfc.ood.detectors.fused import Fused, frozen_space, fused_terms, layered_terms
from dfc.ood.detectors.gen import GEN
from dfc.ood.detectors.kernel_ridge import KernelRidge
from dfc.ood.detectors.knn import KNN
from dfc.ood.detectors.layered import Layered
from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.detectors.mahalanobis_pp import MahalanobisPP
from dfc.ood.detectors.msp import MSP
from dfc.ood.detectors.nci import NCI
from dfc.ood.detectors.react import ReAct
from dfc.ood.detectors.rmds import RMDS
from dfc.ood.detectors.scale import Scale
from dfc.ood.detectors.vim import ViM
from dfc.ood.features import Features

DETECTORS: dict[str, Callable[[], Detector]] = {
    "msp": MSP,
    "energy": Energy,
    "mahalanobis": Mahalanobis,
    "knn": KNN,
    "react": ReAct,
    "nci": NCI,
    "mahalanobis_pp": MahalanobisPP,
    "class_margin": ClassMargin,
    "kernel_ridge": KernelRidge,
    "vim": ViM,
    "ash": ASH,
    "scale": Scale,
    "gen": GEN,
    "rmds": RMDS,
    "layered": Layered,
    "disagreement": Disagreement,
}
DEFAULT_NAMES = (
    *("pt_knn", "msp", "energy", "mahalanobis", "nci", "knn", "react"),
    *("df_knn", "df_react", "df_mahalanobis", "mahalanobis_pp", "df_mahalanobis_pp", "fused"),
    *("layered", "layered_fused"),
)
_OF_SOME_METHODS = {"logits", "head", "student"}  # a detector that lacks only these is not applicable
_FILTERED = re.compile(r"df(\d+(?:\.\d+)?)?_(.+)")
_CHUNK = 8192  # images scored at a time


def make_detector(name: str) -> Detector:
    """`X`, or `X@space`."""
    base, _, space = name.partition("@")
    if base not in DETECTORS:
        known = [*DETECTORS, "pt_knn", "fused", "layered_fused"]
        raise DfcError(f"There is no detector {name!r}.{suggestion(base, known)} The detectors are {known}.")
    return Reading(DETECTORS[base](), space) if space else DETECTORS[base]()


class Suite:
    """Names are `X`, `df_X` (behind the filter), `df98_X` (at another percentile) and `X@space`.

    `offered` is what the features will hold, as `Features.offers` names it.
    """

    def __init__(
        self,
        names: Sequence[str] = DEFAULT_NAMES,
        *,
        offered: Collection[str] = ("features", "logits", "head", "domain"),
        custom: Mapping[str, Detector] | None = None,
        k: int = 50,
        p: float = 0.99,
        sweep_k: bool = False,
    ) -> None:
        custom = custom or {}
        if taken := [name for name in custom if name in ("set", "sample")]:  # the other columns of scores.parquet
            raise DfcError(f"The names {taken} are taken; give your detectors others.")
        self._p, self._offered, self._custom = p, set(offered), custom
        self._distance = DomainDistance(k, PAPER_KS if sweep_k else ())
        self._made: dict[str, Detector] = {"pt_knn": self._distance, **custom}
        named = {name: self._get(name) for name in (*names, *custom)}
        self.not_applicable = []
        for name, detector in named.items():
            if lacking := sorted(detector.needs - self._offered - _OF_SOME_METHODS):
                spaces = sorted(self._offered - {"head"})
                raise DfcError(f"The detector {name} reads the space {lacking[0]!r}, but there are only {spaces}.")
            if not detector.needs <= self._offered:
                self.not_applicable.append(name)
        self.detectors = {name: detector for name, detector in named.items() if name not in self.not_applicable}

    @property
    def uses_filter(self) -> bool:
        return self._distance in self._parts_first()

    def fit(self, train: Features, val: Features, tuning: Features | None = None) -> None:
        """Fit every detector and, given out-of-domain `tuning` features, choose its hyperparameters."""
        for detector in self._parts_first():
            detector.to(train.features.device)
            if isinstance(detector, Combination):
                detector.calibrate(val)
            else:
                detector.fit(train, val)
                if tuning is not None:
                    detector.tune(val, tuning)

    def score(self, record: Features) -> dict[str, Tensor]:
        """float64 [N] on the CPU, by name."""
        chunks = [self._score_chunk(record[start : start + _CHUNK]) for start in range(0, len(record), _CHUNK)]
        scores = {name: torch.cat([chunk[name] for chunk in chunks]) for name in self.detectors}
        for name, values in scores.items():
            if values.shape != (len(record),) or not values.isfinite().all():
                raise DfcError(f"The detector {name} did not give one finite score for each image.")
        return scores

    def hyperparameters(self) -> dict[str, dict[str, float]]:
        return {name: chosen for name, detector in self.detectors.items() if (chosen := detector.hyperparameters())}

    def _score_chunk(self, batch: Features) -> dict[str, Tensor]:
        scores: dict[Detector, Tensor] = {}
        for detector in self._parts_first():
            if isinstance(detector, Combination):
                scores[detector] = detector.combine([scores[part] for part in detector.parts])
            else:
                scores[detector] = detector(batch)
        return {name: scores[detector].detach().cpu().double() for name, detector in self.detectors.items()}

    def _parts_first(self) -> list[Detector]:
        def unfold(detector: Detector) -> list[Detector]:
            parts = detector.parts if isinstance(detector, Combination) else []
            return [*(inner for part in parts for inner in unfold(part)), detector]

        return list(dict.fromkeys(part for detector in self.detectors.values() for part in unfold(detector)))

    def _get(self, name: str) -> Detector:
        if name not in self._made:
            self._made[name] = self._make(name)
        return self._made[name]

    def _term(self, name: str) -> Detector:
        """A user's own detector takes the row of its name, and never becomes a term of a built-in one."""
        return make_detector(name) if name.partition("@")[0] in self._custom else self._get(name)

    def _make(self, name: str) -> Detector:
        if match := _FILTERED.fullmatch(name):
            return DomainFilter(self._distance, self._get(match[2]), float(match[1]) / 100 if match[1] else self._p)
        if name == "fused":
            return Fused(fused_terms(has_classifier=True, has_logits="logits" in self._offered), self._term)
        if name == "layered":
            return self._get(f"layered@{frozen_space(self._offered)}")
        if name == "layered_fused":
            return Fused(layered_terms(self._offered, has_classifier=True), self._term)
        base, _, space = name.partition("@")
        if base in self._custom:
            return Reading(copy.deepcopy(self._custom[base]), space)
        return make_detector(name)
