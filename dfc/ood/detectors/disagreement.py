import logging

from torch import Tensor
from torch.nn import functional

from dfc.errors import DfcError
from dfc.ood.class_residual import ClassResidual
from dfc.ood.detector import Detector
from dfc.ood.record import Features, required

log = logging.getLogger(__name__)

_LEAST_COSINE = 0.1  # unrelated features give about 0, and a briefly taught student 0.3 or more
_ADVICE = "Give --ood.filter_model, filter_weights and filter_image_size the values that the teacher had."


class Disagreement(Detector):
    """1 − cos of a teacher-guided student's guess and its target: the auxiliary loss of arXiv 2603.11269 as a score.

    The target comes from the filter's features, so the filter must be the teacher.
    """

    reads = ("student", "domain")

    def __init__(self) -> None:
        super().__init__()
        self.residual = ClassResidual()

    def fit(self, train: Features, val: Features) -> None:
        guessed, given = train.space("student").shape[1], train.space("domain").shape[1]
        if guessed != given:
            raise DfcError(f"The student's teacher had {guessed} features, and the filter has {given}. {_ADVICE}")
        self.residual.fit(train.space("domain"), required(train.labels, "labels"))
        if (cosine := 1 - self(train).mean().item()) < _LEAST_COSINE:
            log.warning(
                f"`disagreement` means little: even on training images, the student's cosine with the filter is "
                f"{cosine:.2f}. It has hardly been taught, or the filter is not its teacher. {_ADVICE}"
            )

    def forward(self, batch: Features) -> Tensor:
        return 1 - functional.cosine_similarity(batch.space("student"), self.residual(batch.space("domain")))
