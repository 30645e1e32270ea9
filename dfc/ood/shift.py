"""Whether most images of a batch have moved away from the calibration images."""

import math
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

FEWEST_IMAGES = 20
LEVEL = 0.01  # the most that chance may explain

MOST_OF_A_BATCH = 0.6
_FELT_RISE = 0.5
_ENOUGH_OF_A_LABEL = 5  # images


class Sample(NamedTuple):
    """Images of distinct scenes."""

    points: Tensor  # [N, D]
    labels: Tensor  # [N] predicted. Images are compared within a label, so another mix of classes is no shift.
    scores: Tensor  # [N] the guard's


class Shift(NamedTuple):
    """How far a batch has moved."""

    share: float  # of its images, at least; f for a batch of which a share f has moved out of reach
    chance: float  # an upper bound on the probability of as much, for images from the calibrated source
    rise: float  # as `share`, for the guard's scores

    def is_whole(self, level: float = LEVEL) -> bool:
        """Whether it is neither chance nor the work of a few images."""
        return self.chance <= level and self.share >= MOST_OF_A_BATCH

    @property
    def is_felt(self) -> bool:
        """The features show even a grey level of noise, which need not trouble anyone while the scores stay put."""
        return self.rise >= _FELT_RISE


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
        usual, new = (
            part._replace(scores=part.points @ direction) for part in (calibration_halves[tested], batch_halves[tested])
        )
        share, deviation = _rank_sum(usual, new)
        shares.append(share)
        deviations.append(deviation)
    return Shift(sum(shares) / 2, _chance(sum(deviations) / 2), _rank_sum(calibration, batch)[0])


def shift_along(calibration: Sample, batch: Sample, witness: Tensor) -> Shift:
    """By a `witness`, which scores the calibration images and then the batch, and has treated them all alike."""
    usual, new = witness.split([len(calibration.labels), len(batch.labels)])
    share, deviation = _rank_sum(calibration._replace(scores=usual), batch._replace(scores=new))
    return Shift(share, _chance(deviation), _rank_sum(calibration, batch)[0])


def kept_variation(known: Tensor, batch: Tensor) -> float:
    """How much of a batch's variation runs along the directions in which the known images vary; about 1 for those.

    Both are points less their class's mean. A shift moves images and leaves that share, whereas another domain varies
    in ways of its own. Half of the known images give the directions, and the other half the usual share.
    """
    directions, usual = known[::2], known[1::2]
    usual_share, share = ((own @ directions.T).square().sum() / own.square().sum() for own in (usual, batch))
    return (share / usual_share).nan_to_num(1).item()


def level_of_test(number: int) -> float:
    """For the tests 1, 2, 3, ... of one stream. The levels add up to LEVEL, however many tests there are."""
    return LEVEL / (number * (number + 1))


def _chance(deviation: float) -> float:
    """A rank sum's tails are lighter than the Gaussian's of its variance, and so are those of a mean of two."""
    return math.exp(-(max(0, deviation) ** 2) / 2)


def _direction(calibration: Sample, batch: Sample) -> Tensor:
    """The sum, over labels, of the step between the two sets' means, weighed by how well that step is known."""
    labels = int(torch.cat([calibration.labels, batch.labels]).max()) + 1
    usual, new = (part.labels.bincount(minlength=labels) for part in (calibration, batch))
    both = (usual + new).clamp(min=1)
    return (usual / both)[batch.labels] @ batch.points - (new / both)[calibration.labels] @ calibration.points


def _rank_sum(calibration: Sample, batch: Sample) -> tuple[float, float]:
    """2 · AUROC − 1 of the scores within labels, and the same in standard deviations (van Elteren's test).

    The first is the lesser of its mean over the images and over the labels. A new class may fill most of either, but a
    shift moves both.
    """
    excess = variance = 0.0
    shares, by_image, by_label = [], [], []
    for label in batch.labels[torch.isin(batch.labels, calibration.labels)].unique():
        usual, new = calibration.scores[calibration.labels == label], batch.scores[batch.labels == label]
        pairs, ranks = len(usual) * len(new), len(usual) + len(new) + 1
        lead = (new[:, None] - usual).sign().sum().item()
        excess, variance = excess + lead / ranks, variance + pairs / ranks / 3
        shares.append(lead / pairs)
        by_image.append(len(new))
        by_label.append(len(usual) * min(len(new), _ENOUGH_OF_A_LABEL))
    if not shares:
        return 0.0, 0.0
    return min(fmean(shares, by_image), fmean(shares, by_label)), excess / math.sqrt(variance)
