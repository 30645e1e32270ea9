import logging

import torch
from torch import Tensor
from torch.nn import functional

from dfc.errors import DfcError
from dfc.ood.class_residual import ClassResidual
from dfc.ood.detector import Detector
from dfc.ood.features import Features, required

log = logging.getLogger(__name__)

_LEAST_COSINE = 0.1  # unrelated features give about 0, and a briefly taught student 0.3 or more
_ADVICE = "Give --ood.filter_model, filter_weights and filter_image_size the values that the teacher had."


class Disagreement(Detector):
    """1 − cos of a teacher-guided student's guess and its target: the auxiliary loss of arXiv 2603.11269 as a score.

    The target comes from the filter's features, so the filter must be the teacher. A student whose guesses have
    unit length was taught on unit-length features, and is compared with those.
    """

    reads = ("student", "domain")
    is_normalised: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.residual = ClassResidual()
        self.register_buffer("is_normalised", torch.tensor(False))

    def fit(self, train: Features, val: Features) -> None:
        guessed, given = train.space("student").shape[1], train.space("domain").shape[1]
        if guessed != given:
            raise DfcError(f"The student's teacher had {guessed} features, and the filter has {given}. {_ADVICE}")
        self.is_normalised = ((train.space("student").norm(dim=1) - 1).abs() < 1e-3).all()
        self.residual.fit(self._teachers(train), required(train.labels, "labels"))
        if (cosine := 1 - self(train).mean().item()) < _LEAST_COSINE:
            log.warning(
                f"`disagreement` means little: even on training images, the student's cosine with the filter is "
                f"{cosine:.2f}. It has hardly been taught, or the filter is not its teacher. {_ADVICE}"
            )

    def forward(self, batch: Features) -> Tensor:
        return 1 - functional.cosine_similarity(batch.space("student"), self.residual(self._teachers(batch)))

    def _teachers(self, batch: Features) -> Tensor:
        return functional.normalize(batch.space("domain")) if self.is_normalised else batch.space("domain")
