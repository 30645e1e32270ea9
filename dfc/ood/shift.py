"""Whether most images of a batch have moved away from the calibration images, in one direction."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

FEWEST_IMAGES = 20
LEVEL = 0.01  # the most that chance may explain

_MOST_OF_A_BATCH = 0.6


class Sample(NamedTuple):
    """Images of distinct scenes."""

    points: Tensor  # [N, D]
    labels: Tensor  # [N] predicted. Images are compared within a label, so another mix of classes is no shift.


class Shift(NamedTuple):
    """How far a batch has moved."""

    share: float  # of its images, at least; f for a batch of which a share f has moved out of reach
    chance: float  # an upper bound on the probability of as much, for images from the calibrated source

    def is_whole(self, level: float = LEVEL) -> bool:
        """Whether it is neither chance nor the work of a few images."""
        return self.chance <= level and self.share >= _MOST_OF_A_BATCH


def measure_shift(calibration: Sample, batch: Sample) -> Shift:
    """Half of both sets gives a direction, along which the other halves are ranked; then they change places."""
    # The batch is cut in the middle, since neighbours in time may be alike.
    places = torch.arange(len(batch.labels))
    batch_halves = [Sample(*(part[rows] for part in batch)) for rows in places.tensor_split(2)]
    by_label = calibration.labels.argsort(stable=True)
    calibration_halves = [Sample(*(part[by_label[start::2]] for part in calibration)) for start in (0, 1)]
    shares, deviations = [], []
    for learning, tested in ((0, 1), (1, 0)):
        direction = _direction(calibration_halves[learning], batch_halves[learning])
        share, deviation = _rank_sum(calibration_halves[tested], batch_halves[tested], direction)
        shares.append(share)
        deviations.append(deviation)
    # A rank sum's tails are lighter than the Gaussian's of its variance, and so are those of a mean of two.
    return Shift(sum(shares) / 2, math.exp(-(max(0, sum(deviations) / 2) ** 2) / 2))


def level_of_test(number: int) -> float:
    """For the tests 1, 2, 3, ... of one stream. The levels add up to LEVEL, however many tests there are."""
    return LEVEL / (number * (number + 1))


def _direction(calibration: Sample, batch: Sample) -> Tensor:
    direction = torch.zeros(batch.points.shape[1])
    for label in batch.labels.unique():
        usual, new = calibration.points[calibration.labels == label], batch.points[batch.labels == label]
        if len(usual):
            direction += (new.mean(dim=0) - usual.mean(dim=0)) * len(new) * len(usual) / (len(new) + len(usual))
    return direction


def _rank_sum(calibration: Sample, batch: Sample, direction: Tensor) -> tuple[float, float]:
    """2 · AUROC − 1 within labels, and the same in standard deviations (van Elteren's test)."""
    usual_places, new_places = calibration.points @ direction, batch.points @ direction
    excess = most = variance = 0.0
    for label in batch.labels.unique():
        usual, new = usual_places[calibration.labels == label], new_places[batch.labels == label]
        pairs, ranks = len(usual) * len(new), len(usual) + len(new) + 1
        excess += (new[:, None] - usual).sign().sum().item() / ranks
        most += pairs / ranks
        variance += pairs / ranks / 3
    return (excess / most, excess / math.sqrt(variance)) if most else (0.0, 0.0)
