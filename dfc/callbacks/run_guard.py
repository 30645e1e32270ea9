"""The guard of a finished run, from the features that its evaluation already holds."""

import logging
from pathlib import Path

from dfc.callbacks.evaluation import FinalEvaluation
from dfc.datamodules.base import ImageDataModule
from dfc.errors import DfcError
from dfc.features import ranks
from dfc.guard import storage
from dfc.guard.contents import Contents
from dfc.guard.gallery import Gallery
from dfc.guard.judge import Judge
from dfc.guard.networks import Networks
from dfc.ood.conformal import check_enough
from dfc.ood.detectors.fused import Fused
from dfc.ood.suite import Suite

log = logging.getLogger(__name__)


def guard_of_run(evaluation: FinalEvaluation, suite: Suite, data: ImageDataModule, rate: float, folder: Path) -> str:
    """Save it, and say so or say why not. All ranks must call it."""
    try:
        check_enough(len(evaluation.sets.parts.get("calibration", ())), rate)
    except DfcError as error:
        log.warning(f"No guard is saved. {error} (--ood.false_alarm_rate; a tenth of the images calibrate.)")
        return str(error)
    train, val, calibration = (evaluation.part(name) for name in ("train", "val", "calibration"))
    if ranks.rank() == 0:
        fused, encoder = suite.detectors["fused"], evaluation.recorder.domain_encoder
        assert isinstance(fused, Fused) and encoder is not None
        judge = Judge(fused)
        judge.settle(val, calibration, has_classes=True)
        networks = Networks(
            encoder.network, evaluation.recorder.classifier, [encoder.preprocessing, data.preprocessing]
        )
        trained_on = data.splits.collection.take(evaluation.sets.parts["train"].indices)
        gallery = Gallery.of(trained_on.images, trained_on.labels, train.reading("domain").features)
        storage.save(Contents(networks, judge, data.classes, gallery, rate), folder / "guard")
    return "saved"
