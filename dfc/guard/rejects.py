"""Images that a reviewer has rejected, and the score for more like them. Its tensors' paths are stored keys."""

import torch
from torch import Tensor

from dfc.ood.detector import StatefulModule
from dfc.ood.detectors.layered import Layered
from dfc.ood.surprise import Surprise

REJECT = "dfc:reject"  # the label with which a review page's table marks them

# A few rejects are a small class, whose outputs are small too, so the score counts theirs several times. The usual
# score keeps up the catch of what was never rejected. Both weights were chosen on Blood, Seedlings and PACS.
_REJECTS_WEIGHT, _USUAL_WEIGHT = 3.0, 0.75
_MOST_LANDMARKS = 2048
_PLAIN_LEAD = 0.5  # a rejected image has nearly 1, and a known one nearly −1


class Rejects(StatefulModule):
    """A second detector, in which the rejected images are one more class, however mixed they are.

    An image's lead is that class's output less its best known class's. Labels never come from this detector.
    """

    examples: Tensor  # [R, D]; or empty, and then it changes no score

    def __init__(self) -> None:
        super().__init__()
        self.detector, self.of_leads, self.of_scores = Layered(_MOST_LANDMARKS), Surprise(), Surprise()
        self._declare("examples")

    @classmethod
    def of(cls, examples: Tensor) -> "Rejects":
        """Not yet fitted."""
        rejects = cls()
        rejects.examples = examples
        return rejects

    def learn(self, known: Tensor, labels: Tensor) -> None:
        """Beside these images of the known classes."""
        if len(self.examples):
            own = labels.new_full((len(self.examples),), int(labels.max()) + 1)
            self.detector.learn(torch.cat([known, self.examples]), torch.cat([labels, own]))

    def fit_scales(self, val: Tensor, scores: Tensor) -> None:
        """From known images that were not learnt, with their usual scores."""
        if len(self.examples):
            self.of_leads.fit(_leads(self.detector.outputs(val), _REJECTS_WEIGHT))
            self.of_scores.fit(scores)

    def leads(self, features: Tensor) -> Tensor:
        """[N]."""
        return _leads(self.detector.outputs(features))

    def forward(self, features: Tensor, scores: Tensor) -> tuple[Tensor, Tensor]:
        """What takes the place of the usual `scores`, and which images are plainly like the rejected ones."""
        if not len(self.examples):
            return scores, torch.zeros_like(scores, dtype=torch.bool)
        outputs = self.detector.outputs(features)
        combined = self.of_leads(_leads(outputs, _REJECTS_WEIGHT)) + _USUAL_WEIGHT * self.of_scores(scores)
        return combined, _leads(outputs) > _PLAIN_LEAD


def _leads(outputs: Tensor, weight: float = 1.0) -> Tensor:
    return weight * outputs[:, -1] - outputs[:, :-1].amax(dim=1)
