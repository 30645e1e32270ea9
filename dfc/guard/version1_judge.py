"""The judge of guards that were stored in format version 1, which keep their scores. None is fitted any more."""

from torch import Tensor

from dfc.guard.judge import Finding, Judge
from dfc.ood.detector import Reading
from dfc.ood.detectors.fused import CLASSIFIER_TERM, DOMAIN_TERM, Fused
from dfc.ood.detectors.mahalanobis import Mahalanobis
from dfc.ood.record import Features


class Version1Judge(Judge):
    """The `fused` score. An alarm is out-of-domain when the domain term's surprise passes a level."""

    temperature: Tensor
    domain_level: Tensor

    def __init__(self, fused: Fused) -> None:
        super().__init__(fused)
        self._declare("temperature", "domain_level")

    def examine(self, batch: Features) -> Finding:
        parts = [part(batch) for part in self.fused.parts]
        domain = list(self.terms).index(DOMAIN_TERM)
        is_foreign = self.fused.surprises[domain](parts[domain]) > self.domain_level
        return Finding(self.fused.combine(parts), is_foreign, self._class_logits(batch) / self.temperature)

    def _class_logits(self, batch: Features) -> Tensor:
        """The classifier's own or, where it has none, those of the nearest class mean."""
        if batch.logits is not None:
            return batch.logits
        parts = dict(zip(self.terms, self.fused.parts, strict=True))
        detector = parts.get(CLASSIFIER_TERM, parts[DOMAIN_TERM])
        if isinstance(detector, Reading):
            batch = batch.reading(detector.space)
            detector = detector.detector
        assert isinstance(detector, Mahalanobis)
        return -detector.class_distances(batch.features).float() / 2
